"""What all parts of a live run share: its folder, its journal, and the way to the user."""

import os
import socket
import threading
import time

import psutil

from snakemake_gpu_executor.journal import events, yardstick
from snakemake_gpu_executor.journal.reader import RunRecord
from snakemake_gpu_executor.journal.writer import Journal
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.runtime import housekeeping, retrying
from snakemake_gpu_executor.runtime.owner import Owner
from snakemake_gpu_executor.runtime.site import Site

HURRIED_EXIT, CALM_EXIT = 3.0, 20.0


class Run:
    def __init__(self, site: Site, owner: Owner) -> None:
        self.site, self.owner, self.say, settings = site, owner, owner.say, site.settings
        self.exit_patience: float | None = None  # set when the run is to end
        self.retrying = retrying.for_writes(
            settings.orphan_timeout, lambda: self.exit_patience is not None, lambda text: owner.say(text, True)
        )
        self.folder = housekeeping.new_folder()
        housekeeping.create(self.folder)
        self.journal = Journal(self.folder.journal)
        self.final_record: RunRecord | None = None
        process = socket.gethostname(), os.getpid(), psutil.Process().create_time()
        keep_logs = settings.keep_successful_logs or bool(settings.logdir)
        self.journal.add(events.Run(site.backend.name, site.terms.embedded, *process, keep_logs))
        self.journal.flush()

    def fail(self, error: Exception) -> None:
        """From any thread."""
        if isinstance(error, OSError):
            where = error.filename or self.folder.path
            error = GpuError(f"The run cannot go on: {where}: {error.strerror}. Fix that, then start Snakemake again.")
        if self.exit_patience is None:
            self.exit_patience = CALM_EXIT
            threading.Thread(target=self.owner.crashed, args=[error], daemon=True).start()

    def finish(self) -> None:
        self.journal.add(events.Finished())
        self.journal.flush()
        self.final_record = record = RunRecord(self.folder)
        now = time.time()
        for line in [*record.summary(now), *yardstick.in_words(record, now)]:
            self.say(line)
        self.say("For the timeline and advice: snakemake-gpu report")
