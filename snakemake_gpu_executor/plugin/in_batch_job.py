"""The Snakemake in a batch job of `snakemake-gpu submit`: it resumes the run, and makes way for its successor.

To make way is to die at once, as after `kill -9`. Any orderly end would give up the run's allocations.
"""

import os
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any

from snakemake_gpu_executor.compat import internals
from snakemake_gpu_executor.controller.batch import BatchConfig
from snakemake_gpu_executor.controller.batch_job import MADE_WAY
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.plugin.resume import resume
from snakemake_gpu_executor.plugin.session import Session
from snakemake_gpu_executor.protocol.paths import RunFolder
from snakemake_gpu_executor.store.batch_log import BatchLog
from snakemake_gpu_executor.store.records import RunRecord

# Seconds between two looks for a successor or a cancellation.
POLL_INTERVAL = 0.5


class BatchWatch:
    """Watches the batch log on a thread of its own."""

    def __init__(self, run: RunFolder, number: int, config: BatchConfig) -> None:
        self._log = BatchLog(run)
        self._number = number
        self._config = config
        self._resumed: tuple[Session, Any] | None = None
        self._is_cancelled = False

    def start(self) -> None:
        self._die_of_signals()
        threading.Thread(target=self._watch, name="gpu-batch", daemon=True).start()

    def prepare(self, session: Session, workflow: Any) -> None:
        """Call this when Snakemake has its scheduler, and before any job is handed over."""
        self._die_of_signals()  # Snakemake has set a handler of its own by now.
        session.site.count_batch_job(self._config.spec)
        self._resumed = (session, workflow)

    def _die_of_signals(self) -> None:
        """A scheduler sends these at the time limit, and Snakemake would then cancel or withdraw its jobs."""
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, self._handle_interrupt)

    def _handle_interrupt(self, *_: object) -> None:
        if self._is_cancelled:
            raise KeyboardInterrupt
        os._exit(MADE_WAY)

    def _watch(self) -> None:
        while not (self._log.outcome and self._log.outcome.state == "cancelled"):
            time.sleep(POLL_INTERVAL)
            self._log.refresh()
            if self._resumed and max(self._log.began, default=0) > self._number:
                self._make_way_unless_busy(*self._resumed)
        self._is_cancelled = True
        os.killpg(0, signal.SIGINT)

    def _make_way_unless_busy(self, session: Session, workflow: Any) -> None:
        """A local job would have to start again, and a run that is ending needs no successor."""
        with internals.holding_local_jobs(workflow) as has_local_job:
            if not has_local_job and not session.is_closing:
                session.reporter.say("The next batch job has started, and goes on with the run.")
                os._exit(MADE_WAY)


def main(run_path: str, number: str) -> int:
    run = RunFolder(Path(run_path))
    try:
        config = BatchConfig.read(run)
        watch = BatchWatch(run, int(number), config)
        watch.start()
        has_succeeded = resume(RunRecord(run), config.keeps_changed, may_stop=lambda: True, prepare=watch.prepare)
    except (GpuError, OSError) as error:
        print(f"[gpu] {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 1
    return 0 if has_succeeded else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
