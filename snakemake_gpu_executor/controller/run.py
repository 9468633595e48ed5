"""What all parts of a live run share: its folder, its journal, and the way to the user."""

import contextlib
import threading
import time

from snakemake_gpu_executor.controller import housekeeping, retrying
from snakemake_gpu_executor.controller.owner import Owner
from snakemake_gpu_executor.controller.site import Site
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.units import format_moment, plural
from snakemake_gpu_executor.protocol.paths import RunFolder
from snakemake_gpu_executor.store import baseline, journal, lease
from snakemake_gpu_executor.store.invocation import Invocation
from snakemake_gpu_executor.store.journal import JournalWriter
from snakemake_gpu_executor.store.records import RunRecord

HURRIED_EXIT, CALM_EXIT = 3.0, 20.0


class LiveRun:
    def __init__(self, site: Site, owner: Owner, held: lease.RunLease, earlier_starts: int = 0) -> None:
        self.earlier_starts = earlier_starts  # of jobs, before the run was resumed
        self.site, self.owner, self.say, settings = site, owner, owner.say, site.settings
        self.exit_timeout: float | None = None  # set when the run is to end
        self.retrying = retrying.for_writes(
            settings.orphan_timeout, lambda: self.exit_timeout is not None, lambda text: owner.say(text, True)
        )
        self.lease, self.folder = held, held.folder
        self.journal = JournalWriter(self.folder.journal)
        self.holds_lock = False  # Snakemake's, on the directory
        self.final_record: RunRecord | None = None

    @staticmethod
    def begin(site: Site, owner: Owner, folder: RunFolder, invocation: Invocation) -> "LiveRun":
        housekeeping.create(folder)
        invocation.write(folder)
        run = LiveRun(site, owner, lease.RunLease(folder))
        keep_logs = site.settings.keep_successful_logs or bool(site.settings.logdir)
        backend, is_embedded = site.backend.name, site.config.is_single_allocation
        run.journal.add(journal.RunEntry(backend, is_embedded, *lease.this_process(), keep_logs, str(folder.workdir)))
        run.journal.flush()
        return run

    def fail(self, error: Exception) -> None:
        """From any thread."""
        if isinstance(error, OSError):
            where = error.filename or self.folder.path
            error = GpuError(f"The run cannot go on: {where}: {error.strerror}. Fix that, then start Snakemake again.")
        if self.exit_timeout is None:
            self.exit_timeout = CALM_EXIT
            threading.Thread(target=self.owner.crashed, args=[error], daemon=True).start()

    def show_life(self) -> None:
        """A resume takes an output that was recorded after the run's last sign of life for another run's."""
        with contextlib.suppress(OSError):
            self.lease.heartbeat()

    def unlocked(self) -> None:
        self.journal.add(journal.UnlockedEntry())
        with contextlib.suppress(OSError):
            self.journal.flush()
        self.let_go()

    def let_go(self) -> None:
        self.lease.close()
        if self.final_record and not self.final_record.unended():  # there is nothing left to take over
            with contextlib.suppress(OSError):
                self.folder.invocation.unlink()
                self.folder.control.unlink()

    def finish(self) -> None:
        self.lease.stop_listening()
        self.journal.add(journal.FinishedEntry(self.holds_lock))
        self.journal.flush()
        self.final_record = record = RunRecord(self.folder)
        now = time.time()
        for line in [*record.summary(now), *baseline.in_words(record, now)]:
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
