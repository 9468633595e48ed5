"""What all parts of a live run share: its folder, its journal, and the way to its owner."""

import contextlib
import secrets
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import tenacity

from snakemake_gpu_executor.controller.site import Site
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.job import JobSpec
from snakemake_gpu_executor.model.results import Result, Retries
from snakemake_gpu_executor.model.units import format_moment, plural
from snakemake_gpu_executor.protocol import jsonl
from snakemake_gpu_executor.protocol.messages import Command
from snakemake_gpu_executor.protocol.paths import RUNS, RunFolder
from snakemake_gpu_executor.store import baseline, journal
from snakemake_gpu_executor.store.invocation import Invocation
from snakemake_gpu_executor.store.journal import JournalWriter
from snakemake_gpu_executor.store.lease import RunLease, this_process
from snakemake_gpu_executor.store.liveness import pid_space
from snakemake_gpu_executor.store.progress import last_attempts
from snakemake_gpu_executor.store.records import AllocationRecord, RunRecord
from snakemake_gpu_executor.store.totals import run_summary

# At its end, a run waits these seconds for the scheduler to confirm that its allocations are gone.
EXIT_TIMEOUT = 20.0
# After Ctrl-C it waits only these.
HURRIED_EXIT_TIMEOUT = 3.0


@dataclass(slots=True)
class TrackedJob:
    """A job that the owner has handed over, with all that the pool need not know about it."""

    handle: Any  # This is the owner's own object for the job.
    spec: JobSpec
    command: Command
    rule_logs: tuple[str, ...]
    members: tuple[str, ...]  # See `JobEntry` for this and the next.
    signature: str
    member_rules: tuple[str, ...] = ()

    # These describe its latest start.
    log: str = ""
    nodes: Sequence[str] = ()
    allocation_id: str = ""  # This is the scheduler's job id.
    may_have_resumed: bool = False  # It may have gone on from a checkpoint, so its runtime says little.
    quantities: dict[str, int] = field(default_factory=dict)  # See `StartAction`.
    retries: Retries = field(default_factory=Retries)  # This is set when the job has failed.


class Owner(Protocol):
    """Whoever hands the jobs over. The loop calls `say` and `is_stopping`, which must be quick. The rest may block."""

    def say(self, text: str, warning: bool = False) -> None: ...
    def is_stopping(self) -> bool: ...
    def placed(self, job: TrackedJob, allocation_id: str) -> None: ...
    def succeeded(self, job: TrackedJob, result: Result) -> None: ...
    def failed(self, job: TrackedJob, result: Result, message: str) -> None: ...
    def rejected(self, job: TrackedJob, message: str) -> None: ...
    def withdrawn(self, job: TrackedJob) -> None: ...
    def crashed(self, error: Exception) -> None: ...


def new_run_folder() -> RunFolder:
    """Name the folder of a new run. The names sort by age."""
    now = time.strftime("%Y%m%d-%H%M%S", time.gmtime())
    return RunFolder(Path.cwd() / RUNS / f"{now}-{secrets.token_hex(2)}")


def create_folder(folder: RunFolder, invocation: Invocation) -> None:
    folder.path.parent.mkdir(parents=True, exist_ok=True)
    folder.path.mkdir(mode=0o700)
    folder.logs.mkdir(mode=0o700)
    jsonl.append(folder.control)
    invocation.write(folder)


def run_header(site: Site, folder: RunFolder) -> journal.RunEntry:
    """Return the first line of the journal of a run that this process begins."""
    return journal.RunEntry(
        site.backend.name,
        not site.scheduler.has_queue,
        *this_process(),
        keep_logs=bool(site.settings.keep_successful_logs or site.settings.logdir),
        directory=str(folder.workdir),
        pid_space=pid_space(),
    )


class LiveRun:
    def __init__(self, site: Site, owner: Owner, lease: RunLease, earlier_starts: int = 0) -> None:
        self.site = site
        self.owner = owner
        self.say = owner.say
        self.lease = lease
        self.folder = lease.folder
        self.journal = JournalWriter(self.folder.journal)
        self.earlier_starts = earlier_starts  # So many jobs were started before the run was resumed.
        self.holds_lock = False  # This is Snakemake's lock on the directory.
        self.exit_timeout: float | None = None  # This is set when the run is to end.
        self.final_record: RunRecord | None = None
        # A shared file system may fail for a while, and giving up would kill every running job.
        self.retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda error: isinstance(error, OSError) and not self.is_ending),
            stop=tenacity.stop_after_delay(site.settings.orphan_timeout),
            wait=tenacity.wait_fixed(0.25),
            before_sleep=self._warn_of_failed_write,
            reraise=True,
        )

    @staticmethod
    def begin(site: Site, owner: Owner, folder: RunFolder, invocation: Invocation) -> "LiveRun":
        create_folder(folder, invocation)
        jsonl.append(folder.heartbeat)
        run = LiveRun(site, owner, RunLease(folder))
        run.journal.add(run_header(site, folder))
        run.journal.flush()
        return run

    @property
    def is_ending(self) -> bool:
        return self.exit_timeout is not None

    def flush_journal(self) -> None:
        self.retrying(self.journal.flush)

    def _warn_of_failed_write(self, state: tenacity.RetryCallState) -> None:
        if state.attempt_number == 1 and state.outcome:
            timeout = self.site.settings.orphan_timeout
            self.say(
                f"The run's files cannot be written ({state.outcome.exception()}). Trying for {timeout:g} s.", True
            )

    def end_within(self, seconds: float) -> None:
        if not self.is_ending:
            self.exit_timeout = seconds

    def fail(self, error: Exception) -> None:
        """End the run for an error. Any thread may call this."""
        if isinstance(error, OSError):
            where = error.filename or self.folder.path
            error = GpuError(f"The run cannot go on: {where}: {error.strerror}. Fix that, then start Snakemake again.")
        if not self.is_ending:
            self.end_within(EXIT_TIMEOUT)
            threading.Thread(target=self.owner.crashed, args=[error], daemon=True).start()

    def heartbeat(self) -> None:
        """Show life now. A resume takes an output that was recorded after the last heartbeat for another run's."""
        with contextlib.suppress(OSError):
            self.lease.heartbeat()

    def finish(self) -> None:
        """Close the journal, and sum the run up for the user."""
        self.lease.stop_listening()
        self.journal.add(journal.FinishedEntry(self.holds_lock))
        self.journal.flush()
        record = RunRecord(self.folder)
        self.final_record = record
        now = time.time()
        for line in [*run_summary(record, now), *baseline.in_words(record, now)]:
            self.say(line)
        if any(job.state == "failed" for job in last_attempts(record.jobs.values())):
            self.say("For the jobs that failed: snakemake-gpu status")
        self.say("For the timeline and advice: snakemake-gpu report")
        for allocation in record.lingering():
            self.say(_describe_lingering(allocation, self.folder))

    def note_unlocked(self) -> None:
        self.journal.add(journal.UnlockedEntry())
        with contextlib.suppress(OSError):
            self.journal.flush()
        self.release_lease()

    def release_lease(self) -> None:
        self.lease.close()
        if self.final_record and not self.final_record.unended():  # Nothing is left for a later session.
            with contextlib.suppress(OSError):
                self.folder.invocation.unlink()
                self.folder.control.unlink()


def _describe_lingering(allocation: AllocationRecord, run: RunFolder) -> str:
    assert allocation.lingers_until
    count = sum(allocation.nodes.values())
    gpus = plural(count, "GPU") if count else "no GPU"
    return (
        f"Allocation {allocation.job_id}, with {gpus} on {', '.join(allocation.nodes)}, is held for the next run here "
        f"until {format_moment(allocation.lingers_until)}. To give it back now: snakemake-gpu cancel --run {run.name}"
    )
