"""What all parts of a live run share: its folder, its journal, and the way to the user."""

import contextlib
import threading
import time

from snakemake_gpu_executor.journal import events, yardstick
from snakemake_gpu_executor.journal.reader import RunRecord
from snakemake_gpu_executor.journal.writer import Journal
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.units import format_moment, plural
from snakemake_gpu_executor.protocol.folders import RunFolder
from snakemake_gpu_executor.protocol.invocation import Invocation
from snakemake_gpu_executor.runtime import housekeeping, retrying, tenure
from snakemake_gpu_executor.runtime.owner import Owner
from snakemake_gpu_executor.runtime.site import Site

HURRIED_EXIT, CALM_EXIT = 3.0, 20.0


class Run:
    def __init__(self, site: Site, owner: Owner, held: tenure.Tenure, earlier_starts: int = 0) -> None:
        self.earlier_starts = earlier_starts  # of jobs, before the run was resumed
        self.site, self.owner, self.say, settings = site, owner, owner.say, site.settings
        self.exit_patience: float | None = None  # set when the run is to end
        self.retrying = retrying.for_writes(
            settings.orphan_timeout, lambda: self.exit_patience is not None, lambda text: owner.say(text, True)
        )
        self.tenure, self.folder = held, held.folder
        self.journal = Journal(self.folder.journal)
        self.holds_lock = False  # Snakemake's, on the directory
        self.final_record: RunRecord | None = None

    @staticmethod
    def begin(site: Site, owner: Owner, folder: RunFolder, invocation: Invocation) -> "Run":
        housekeeping.create(folder)
        invocation.write(folder)
        run = Run(site, owner, tenure.Tenure(folder))
        keep_logs = site.settings.keep_successful_logs or bool(site.settings.logdir)
        backend, is_embedded = site.backend.name, site.terms.embedded
        run.journal.add(events.Run(backend, is_embedded, *tenure.this_process(), keep_logs, str(folder.workdir)))
        run.journal.flush()
        return run

    def fail(self, error: Exception) -> None:
        """From any thread."""
        if isinstance(error, OSError):
            where = error.filename or self.folder.path
            error = GpuError(f"The run cannot go on: {where}: {error.strerror}. Fix that, then start Snakemake again.")
        if self.exit_patience is None:
            self.exit_patience = CALM_EXIT
            threading.Thread(target=self.owner.crashed, args=[error], daemon=True).start()

    def show_life(self) -> None:
        """A resume takes an output that was recorded after the run's last sign of life for another run's."""
        with contextlib.suppress(OSError):
            self.tenure.pulse()

    def unlocked(self) -> None:
        self.journal.add(events.Unlocked())
        with contextlib.suppress(OSError):
            self.journal.flush()
        self.let_go()

    def let_go(self) -> None:
        self.tenure.close()
        if self.final_record and not self.final_record.unended():  # there is nothing left to take over
            with contextlib.suppress(OSError):
                self.folder.invocation.unlink()
                self.folder.control.unlink()

    def finish(self) -> None:
        self.tenure.stop_listening()
        self.journal.add(events.Finished(self.holds_lock))
        self.journal.flush()
        self.final_record = record = RunRecord(self.folder)
        now = time.time()
        for line in [*record.summary(now), *yardstick.in_words(record, now)]:
            self.say(line)
        self.say("For the timeline and advice: snakemake-gpu report")
        for allocation in record.lingering():
            assert allocation.lingers_until
            gpus = sum(allocation.nodes.values())
            self.say(
                f"Allocation {allocation.job_id}, with {plural(gpus, 'GPU') if gpus else 'no GPU'} on "
                f"{', '.join(allocation.nodes)}, is held for the next run here until "
                f"{format_moment(allocation.lingers_until)}. To give it back now: snakemake-gpu cancel"
            )
