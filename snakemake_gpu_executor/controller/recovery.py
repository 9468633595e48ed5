"""Finds out what has happened to a run since its journal stopped.

Agents outlive their Snakemake, and go on reporting to their mailboxes. `recover` asks the
scheduler which allocations are left, reads the mailboxes, and brings the run's record up to date
with the entries that its controller would have written. `status` only looks at the result.
`cancel` and `resume` hold the run's lease, and also write those entries to the journal.
"""

import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import structs

from snakemake_gpu_executor.model import quantities
from snakemake_gpu_executor.model.cluster import Partition
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.results import FailureCause, Need, Result, Retries, RetryPolicy
from snakemake_gpu_executor.model.scheduling import Grant, Phase, Status
from snakemake_gpu_executor.pool.inferred_limits import SavedLimits
from snakemake_gpu_executor.pool.retries import next_attempt
from snakemake_gpu_executor.protocol import jsonl, messages, visibility
from snakemake_gpu_executor.protocol.paths import AllocationFolder, RunFolder
from snakemake_gpu_executor.schedulers import registry
from snakemake_gpu_executor.schedulers.embedded import Embedded
from snakemake_gpu_executor.schedulers.scheduler import JobRef, Scheduler
from snakemake_gpu_executor.schedulers.settings import SchedulerSettings
from snakemake_gpu_executor.store import invocation, journal, lease
from snakemake_gpu_executor.store.liveness import UNKNOWN_HOST
from snakemake_gpu_executor.store.records import PLACED, AllocationRecord, JobRecord, Location, RunRecord


class MailboxLog:
    """All that a run and one of its agents have told each other. Orders and reports are kept by start id."""

    def __init__(self, folder: AllocationFolder) -> None:
        self.folder = folder
        self.inbox = jsonl.Reader[messages.FromAgent](folder.to_pool, messages.FromAgent)
        self._outbox = jsonl.Reader[messages.ToAgent](folder.to_agent, messages.ToAgent)
        self._session = 1
        self.orders: dict[str, messages.RunJob] = {}
        self.started: dict[str, messages.Started] = {}
        self.results: dict[str, Result] = {}
        self._latest_starts: dict[str, str] = {}  # Each job has the id of its latest start here.
        self.grant: Grant | None = None
        self.beats = 0
        self.is_released = False
        self.is_lingering = False
        self.handed_to: RunFolder | None = None  # That run has asked for the allocation, but may not have got it.
        self.is_draining = False
        self.leaves_because: str | None = None

    def read(self) -> None:
        for sent in self._outbox.read():
            match sent:
                case messages.Release():
                    self.is_released = True
                case messages.HandOver(folder):
                    self.is_released = True
                    self.handed_to = RunFolder(Path(folder).parent)
                case messages.Linger():
                    self.is_lingering = True
                case messages.Superseded(session):
                    self._session = session
                case messages.RunJob() if sent.session >= self._session:
                    self.is_lingering = False
                    self.orders[sent.id] = sent
                    self.note_start(sent.job, sent.id)
        for message in self.inbox.read():
            self._note_report(message)

    def _note_report(self, message: messages.FromAgent) -> None:
        match message:
            case messages.Hello(grant):
                self.grant = self.grant or grant
            case messages.Beat():
                self.beats += 1
            case messages.Leaving(why):
                self.is_draining = True
                self.leaves_because = why
            case messages.Started():
                self.started[message.start] = message
                self.note_start(message.job, message.start)
            case messages.Ended():
                self.results[message.start] = message.result
                self.is_draining |= message.result.parked

    def note_start(self, job: str, start: str) -> None:
        """Count any trace of a start, since the others may be damaged. A later start ends the job's earlier ones."""
        self._latest_starts[job] = max(self._latest_starts.get(job, start), start, key=messages.start_count)

    def open_starts(self) -> dict[str, str]:
        """Return the jobs that may still run here, each with the id of its start."""
        return {job: start for job, start in self._latest_starts.items() if start not in self.results}

    def last_report_at(self) -> float:
        return min(self.folder.to_pool.stat().st_mtime, time.time())


class Recovery:
    """Keeps the record of a run without a controller up to date."""

    def __init__(self, record: RunRecord) -> None:
        self.record = record
        self.alive: set[int] = set()  # These allocations still exist.
        self.results: dict[str, Result] = {}  # These jobs have ended since the journal stopped.
        self._unwritten: list[journal.Entry] = []
        self.mailboxes: dict[int, MailboxLog] = {}
        if invocation.read(record.folder):  # Another release's messages cannot be read.
            # A job is still placed in an allocation that has ended only if the journal has lost the job's end.
            numbers = {job.starts[-1].allocation for job in record.jobs.values() if job.state in PLACED}
            numbers = {number for number in numbers if record.folder.allocation(number).to_pool.exists()}
            numbers.update(allocation.number for allocation in record.unended())
            self.mailboxes = {number: MailboxLog(record.folder.allocation(number)) for number in sorted(numbers)}

    def update(self) -> None:
        """Ask the scheduler first, since an agent's last reports come before its end."""
        self.alive = {allocation.number for allocation in find_survivors(self.record)}
        self.read_mailboxes()

    def read_mailboxes(self) -> None:
        visibility.refresh([str(mailbox.folder.to_pool) for mailbox in self.mailboxes.values()])
        for number, mailbox in self.mailboxes.items():
            mailbox.read()
            for entry in self._allocation_entries(self.record.allocations[number], mailbox):
                self.add(entry)
        cancelled = lease.cancelled_in(self.record.folder)
        for job in self.record.jobs.values():
            if job.state in PLACED and job.starts[-1].allocation in self.mailboxes:
                for entry in self._job_entries(job, is_cancelled=job.members in cancelled):
                    self.add(entry)

    def add(self, entry: journal.Entry) -> None:
        self.record.apply(entry)
        self._unwritten.append(entry)

    def write(self) -> None:
        """Append what was found to the journal. Only the holder of the run's lease may."""
        if self._unwritten:
            jsonl.append(self.record.folder.journal, *self._unwritten)
            self._unwritten.clear()

    def start_id(self, job: JobRecord) -> str:
        return messages.start_id(self.record.folder.name, job.key, job.start_count)

    def order_of(self, job: JobRecord) -> messages.RunJob | None:
        mailbox = self.mailboxes.get(job.starts[-1].allocation)
        return mailbox.orders.get(self.start_id(job)) if mailbox else None

    def _allocation_entries(self, allocation: AllocationRecord, mailbox: MailboxLog) -> Iterator[journal.Entry]:
        if allocation.ended is not None:
            return
        if mailbox.grant and allocation.started is None:
            # The agent started after the run died, and has only sent beats since.
            began = mailbox.last_report_at() - messages.BEAT_INTERVAL * max(mailbox.beats - 1, 0)
            granted = journal.granted_entry(allocation.number, mailbox.grant)
            yield structs.replace(granted, time=max(began, allocation.requested))
        if allocation.number not in self.alive and allocation.started is not None and allocation.released is None:
            why = "no run came while it lingered" if allocation.lingers_until else "its run had died"
            yield journal.ReleasedEntry(allocation.number, why, time=max(mailbox.last_report_at(), allocation.started))

    def _job_entries(self, job: JobRecord, is_cancelled: bool) -> Iterator[journal.Entry]:
        start = job.starts[-1]
        mailbox = self.mailboxes[start.allocation]
        started = mailbox.started.get(self.start_id(job))
        if started and start.began is None:
            yield journal.RunningEntry(job.key, started.devices, started.step, time=start.placed)
        result = self._result_of(job, mailbox)
        if not result:
            return
        order = self.order_of(job)
        # Without its order the limit on reruns is not known, and the next pool applies it.
        policy = order.retry_policy if order else RetryPolicy(job.reruns + 1, retries_of(job))
        began = start.began or start.placed
        expires = self.record.allocations[start.allocation].expires
        had_full_time = not (job.runtime and expires and began + job.runtime > expires)
        if result.cause is FailureCause.ALLOCATION_LOST and had_full_time and self._was_packed(job, mailbox):
            # The scheduler may have forgotten why the allocation ended, and a cancellation must not happen again.
            result = structs.replace(result, cause=FailureCause.ALLOCATION_CANCELLED)
        verdict = next_attempt(result, policy, is_cancelled=is_cancelled, had_full_time=had_full_time)
        self.results[job.key] = verdict.result
        yield structs.replace(journal.done_entry(job.key, verdict), time=max(mailbox.last_report_at(), began))

    def _was_packed(self, job: JobRecord, mailbox: MailboxLog) -> bool:
        """Return whether the job's allocation has had other jobs, or more GPUs than the job."""
        if self.record.header.embedded:
            return False
        has_other_jobs = any(order.job != job.key for order in mailbox.orders.values())
        order = self.order_of(job)
        own_gpus = order.layout.gpus if order else 0
        return has_other_jobs or self.record.allocations[job.starts[-1].allocation].granted_gpus > own_gpus

    def _result_of(self, job: JobRecord, mailbox: MailboxLog) -> Result | None:
        """Return how the job's latest start ended, or None if it may still run."""
        start_id = self.start_id(job)
        if start_id in mailbox.results:
            return mailbox.results[start_id]
        has_started = job.starts[-1].began is not None
        if has_started:
            mailbox.note_start(job.key, start_id)
        elif start_id not in mailbox.orders:
            return Result(FailureCause.NOT_STARTED, message="its run died first")
        if job.starts[-1].allocation in self.alive:
            return None
        cause = FailureCause.ALLOCATION_LOST if has_started else FailureCause.NOT_STARTED
        return Result(cause, message="its allocation ended")

    # What the dead run's pool had inferred about the site

    def avoided_nodes(self) -> dict[str, float]:
        """Return the nodes that are still to be avoided, each with the seconds that are left."""
        learned = self.record.learned
        if not learned:
            return {}
        now = time.time()
        return {node: until - now for node, until in learned.avoided_nodes.items() if until > now}

    def inferred_limits(self) -> tuple[SavedLimits, ...]:
        learned = self.record.learned
        if not learned:
            return ()
        try:
            saved = msgspec.convert(learned.limits, tuple[SavedLimits, ...])
        except msgspec.ValidationError:  # They are only a help, and the pool will infer them again.
            return ()
        dated = (msgspec.structs.replace(limits, as_of=limits.as_of or self.record.died_at()) for limits in saved)
        trusted = (limits.trusted_at(time.time()) for limits in dated)
        return tuple(limits for limits in trusted if limits)


def recover(record: RunRecord) -> Recovery:
    """Bring the record of a run without a controller up to date. Nothing is written."""
    recovery = Recovery(record)
    recovery.update()
    return recovery


def retries_of(job: JobRecord) -> Retries:
    needs = tuple(need for need in sorted(Need) if need in job.next_needs)
    lacked = {name: amount for name, amount in job.lacked.items() if name in quantities.NAMES}
    return Retries(job.reruns, needs, job.worked, lacked)


# Which allocations are left


def scheduler_of(record: RunRecord) -> Scheduler:
    if record.header.embedded:
        return Embedded(Partition(None, ()))
    return registry.BACKENDS[record.header.backend](SchedulerSettings()).client()


def job_ref(allocation: AllocationRecord, record: RunRecord) -> JobRef:
    """A project may have moved to another cluster, where the id is another job's. The name is unique everywhere."""
    job_id = allocation.job_id if record.location is Location.ORIGINAL else None
    return JobRef(allocation.name, job_id, allocation.cluster)


def _sees_processes_of(record: RunRecord) -> bool:
    """Whether the process ids in the run's journal mean the same here."""
    return record.header.host == socket.gethostname() and record.pids_are_ours


def can_reach(record: RunRecord, allocations: list[AllocationRecord]) -> bool:
    """Whether this process could watch and end these allocations. Without a queue, it must see their agents."""
    if not record.header.embedded or not allocations:
        return True
    if record.header.host not in (socket.gethostname(), UNKNOWN_HOST):
        return False
    statuses = scheduler_of(record).status([job_ref(allocation, record) for allocation in allocations])
    return _sees_processes_of(record) or all(status.phase is not Phase.ENDED for status in statuses.values())


def find_survivors(record: RunRecord) -> list[AllocationRecord]:
    """Return the run's allocations that still exist.

    The scheduler may leave one out by mistake. Such an allocation is gone only if its agent is
    silent, and the scheduler leaves it out again.
    """
    if record.location is Location.COPY:
        return []
    unended = record.unended()
    statuses = _ask_scheduler(record, unended)
    missing = [allocation for allocation in unended if allocation.name not in statuses]
    for allocation in _still_speaking(record.folder, missing):
        statuses[allocation.name] = Status(allocation.job_id or "", Phase.RUNNING)
    statuses.update(_ask_scheduler(record, missing))
    alive = {name for name, status in statuses.items() if status.phase is not Phase.ENDED}
    return [allocation for allocation in unended if allocation.name in alive]


def _ask_scheduler(record: RunRecord, allocations: list[AllocationRecord]) -> dict[str, Status]:
    is_by_process_id = record.header.embedded
    if not allocations or (is_by_process_id and record.header.host != socket.gethostname()):
        return {}
    try:
        statuses = scheduler_of(record).status([job_ref(allocation, record) for allocation in allocations])
    except GpuError as error:
        raise GpuError(
            f"Run {record.folder.name} may have left allocations, and the scheduler does not say: {error} "
            f"Try again later or, if you know that they are gone, delete {record.folder.path}."
        ) from None
    if is_by_process_id and not _sees_processes_of(record):  # A process that is not found here may live all the same.
        return {name: status for name, status in statuses.items() if status.phase is not Phase.ENDED}
    return statuses


def _still_speaking(run: RunFolder, allocations: list[AllocationRecord]) -> list[AllocationRecord]:
    """Watch the mailboxes for one beat. Only their size counts, since the agents may be of another release."""
    by_path = {str(run.allocation(allocation.number).to_pool): allocation for allocation in allocations}
    visibility.refresh(by_path)
    recent = [path for path in visibility.stamps(by_path) if not visibility.is_long_unchanged(Path(path))]
    if not recent:
        return []
    sizes = {path: os.stat(path).st_size for path in recent}
    time.sleep(messages.BEAT_INTERVAL + 2)
    visibility.refresh(recent)
    return [by_path[path] for path in recent if os.stat(path).st_size > sizes[path]]
