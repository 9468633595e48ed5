"""Makes this process the next session of a dead run, for `snakemake-gpu resume`.

The plugin calls these in order: `Takeover(record)` before Snakemake builds its DAG, and then
`catch_up`, `stop_all_but` and `begin`. After that, adoption.py hands the allocations to a new pool.
"""

import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Collection, Iterator

from snakemake_gpu_executor.agent import sweeper
from snakemake_gpu_executor.controller import cleanup
from snakemake_gpu_executor.controller.recovery import Recovery, can_reach, find_survivors
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.job import PastRuntime
from snakemake_gpu_executor.model.results import FailureCause, Result
from snakemake_gpu_executor.pool.jobs import FENCE_WAIT
from snakemake_gpu_executor.protocol import jsonl
from snakemake_gpu_executor.protocol.messages import Kill, Repeat, Superseded
from snakemake_gpu_executor.protocol.paths import RunFolder
from snakemake_gpu_executor.store import journal
from snakemake_gpu_executor.store.lease import RunLease, this_process
from snakemake_gpu_executor.store.liveness import pid_space
from snakemake_gpu_executor.store.records import PLACED, AllocationRecord, JobRecord, RunRecord

# While jobs are being stopped, we read the mailboxes at the first interval, and ask the scheduler at the second.
READ_INTERVAL = 0.2
ASK_INTERVAL = 10.0


class Takeover:
    def __init__(self, record: RunRecord) -> None:
        self.lease = RunLease.claim(record)
        record.refresh()
        self.record = record
        self.is_first = not record.has_begun
        if record.finished and not record.holds_lock:
            raise GpuError(f"Run {record.folder.name} has just finished, so there is nothing to resume.")
        mailboxes = [record.folder.allocation(allocation.number).to_agent for allocation in record.unended()]
        for path in mailboxes:
            jsonl.drop_torn_tail(path)
            jsonl.append(path, Superseded(self.lease.session))
        self.lease.waiting_agents = mailboxes  # A DAG can take longer to build than an idle agent waits.
        self.recovery = Recovery(record)
        record.folder.settled.unlink(missing_ok=True)
        _end_local_jobs(record.folder)

    def catch_up(self) -> None:
        """Bring the journal up to date. When this returns, the jobs of allocations that are gone are surely dead."""
        record = self.record
        recovery = self.recovery
        survivors = find_survivors(record)
        if not can_reach(record, survivors):
            raise GpuError(f"The jobs of run {record.folder.name} run on {record.header.host} itself. Resume it there.")
        unended = record.unended()
        gone = [allocation for allocation in unended if allocation not in survivors and not self._may_come(allocation)]
        recovery.alive = {allocation.number for allocation in unended if allocation not in gone}
        for allocation in gone:
            cleanup.fence(record.folder.allocation(allocation.number))
        recovery.read_mailboxes()
        if any(recovery.mailboxes[allocation.number].open_starts() for allocation in gone):
            time.sleep(FENCE_WAIT + max(record.round_trips, default=0))
        for allocation in gone:
            recovery.add(journal.EndedEntry(allocation.number, ""))
        recovery.write()

    def _may_come(self, allocation: AllocationRecord) -> bool:
        """An allocation that never spoke may be on its way, or left out by mistake. The pool will find out."""
        if self.record.header.embedded or allocation.started:
            return False
        return not jsonl.whole_lines(self.record.folder.allocation(allocation.number).to_pool)

    def can_adopt(self, job: JobRecord) -> bool:
        """Whether the mailbox still says where a placed job runs, which a damaged line can prevent."""
        if not self.recovery.order_of(job):
            return False
        return self.recovery.mailboxes[job.starts[-1].allocation].grant is not None

    def stop_all_but(self, kept: Collection[JobRecord]) -> None:
        """Have every other job killed, and return once none of their processes is left.

        The mailboxes say what runs, so this also finds a job whose start the journal has lost.
        """
        kept_starts = {self.recovery.start_id(job) for job in kept if job.state in PLACED}
        began = time.monotonic()
        ask_at = began
        while unwanted := self._open_starts(kept_starts):
            now = time.monotonic()
            if now > began + cleanup.CANCEL_TIMEOUT:
                labels = ", ".join(self._label(job) for starts in unwanted.values() for job in starts)
                raise GpuError(f"{labels} did not stop. Resume again, or first run `snakemake-gpu cancel`.")
            if now >= ask_at:
                self._kill(unwanted)
                if now > began + ASK_INTERVAL:
                    self.catch_up()
                ask_at = time.monotonic() + ASK_INTERVAL
            time.sleep(READ_INTERVAL)
            self.recovery.read_mailboxes()
            self.recovery.write()

    def _open_starts(self, kept_starts: Collection[str]) -> dict[int, dict[str, str]]:
        """Return the starts that may still run and are not kept, by allocation and job."""
        found = {}
        for number in self.recovery.alive:
            starts = self.recovery.mailboxes[number].open_starts()
            unwanted = {job: start for job, start in starts.items() if start not in kept_starts}
            if unwanted:
                found[number] = unwanted
        return found

    def _kill(self, starts_by_allocation: dict[int, dict[str, str]]) -> None:
        for number, starts in starts_by_allocation.items():
            folder = self.record.folder.allocation(number)
            jsonl.append(folder.from_user, *map(Kill, starts))
            # A job may have ended long ago, with its report on a damaged line.
            jsonl.append(folder.to_agent, Repeat(tuple(starts.values())))

    def _label(self, key: str) -> str:
        return self.record.jobs[key].label if key in self.record.jobs else f"job {key}"

    def begin(self) -> None:
        self.recovery.add(journal.ResumedEntry(self.lease.session, *this_process(), pid_space=pid_space()))
        self.recovery.write()

    def stop_sending_beats(self) -> None:
        """Call this once the controller has the connections, since a mailbox has one writer."""
        self.lease.waiting_agents = ()

    def finish(self) -> None:
        """End the run at once, if Snakemake finds no job left to do."""
        self.begin()
        self.stop_sending_beats()
        cleanup.cancel_run(self.record)
        self.recovery.add(journal.FinishedEntry())
        self.recovery.write()
        self.lease.close()

    def result_of(self, job: JobRecord) -> Result:
        """Return how a job ended. The agent's own report is preferred, since it also lists the outputs."""
        if job.key in self.recovery.results:
            return self.recovery.results[job.key]
        start = job.starts[-1]
        cause = None if job.state == "succeeded" else FailureCause.ERROR
        return Result(cause, start.seconds(time.time()), job.message, start.devices)

    def runtimes(self) -> dict[str, list[PastRuntime]]:
        """Return what each rule's jobs took. A job that started twice may have gone on from a checkpoint."""
        runtimes = defaultdict(list)
        for job in self.record.jobs.values():
            if job.state == "succeeded" and len(job.starts) == 1:
                runtimes[job.rule].append((max(self.result_of(job).seconds, 0.1), job.runtime))
        return runtimes


# Snakemake's local jobs survive its `kill -9`. They carry a mark, so that a takeover can end them first.


def mark_local_jobs(run: RunFolder) -> None:
    """Every process that Snakemake starts from now on inherits the mark."""
    os.environ[sweeper.STEP] = run.name


def unmark_local_jobs() -> None:
    os.environ.pop(sweeper.STEP, None)


@contextlib.contextmanager
def without_local_job_mark() -> Iterator[None]:
    """Spare what is meant to last as long as the run, such as a monitor that `onstart:` starts."""
    name = os.environ.pop(sweeper.STEP)
    yield
    os.environ[sweeper.STEP] = name


def _end_local_jobs(run: RunFolder) -> None:
    """Kill the run's marked processes on this host."""
    sweeper.end(run.name)
