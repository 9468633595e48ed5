"""What went on after a run's journal stopped, from its agents' mailboxes."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterator

from msgspec import structs

from snakemake_gpu_executor.model.job import CANCELLED, Outcome, Result
from snakemake_gpu_executor.model.scheduling import Grant
from snakemake_gpu_executor.protocol import jsonl, messages, visibility
from snakemake_gpu_executor.protocol.paths import AllocationFolder
from snakemake_gpu_executor.store import invocation, journal, lease
from snakemake_gpu_executor.store.records import PLACED, AllocationRecord, JobRecord, RunRecord

_STATES: dict[Outcome, journal.JobState] = {Outcome.SUCCEEDED: "succeeded", Outcome.FAILED: "failed"}


class Mail:
    """All that a run and one of its agents have told each other."""

    def __init__(self, folder: AllocationFolder) -> None:
        self.folder, self.inbox = folder, jsonl.Reader[messages.FromAgent](folder.to_pool, messages.FromAgent)
        self.grant: Grant | None = None
        self.is_draining = False
        self.leaves_because: str | None = None
        sent = jsonl.Reader[messages.ToAgent](folder.to_agent, messages.ToAgent).read()
        self.is_released = any(isinstance(message, messages.Release | messages.HandOver) for message in sent)
        self.orders = defaultdict[str, list[messages.RunJob]](list)
        session = 1
        for message in sent:
            if isinstance(message, messages.Superseded):
                session = message.session
            elif isinstance(message, messages.RunJob) and message.session >= session:
                self.orders[message.job].append(message)
        self._results = defaultdict[str, list[Result]](list)
        self._started: dict[tuple[str, int], messages.Started] = {}  # by job, and how often it had ended before

    def read(self) -> None:
        for message in self.inbox.read():
            match message:
                case messages.Hello(grant):
                    self.grant = grant
                case messages.Leaving(why):
                    self.is_draining, self.leaves_because = True, why
                case messages.Started(job):
                    self._started[job, len(self._results[job])] = message
                case messages.Ended(job, result):
                    self._results[job].append(result)
                    self.is_draining |= result.parked

    def started(self, job: str) -> messages.Started | None:
        """Of the job's latest order."""
        return self._started.get((job, len(self.orders[job]) - 1))

    def result(self, job: str) -> Result | None:
        return next(iter(self._results[job][len(self.orders[job]) - 1 :]), None)

    def last_word(self) -> float:
        return min(self.folder.to_pool.stat().st_mtime, time.time())


class Aftermath:
    """Keeps a record up to date. Whoever holds the run may add the same events to its journal."""

    def __init__(self, record: RunRecord) -> None:
        self.record = record
        readable = record.unended() if invocation.read(record.folder) else []
        self.mail = {a.number: Mail(record.folder.allocation(a.number)) for a in readable}
        self.results: dict[str, Result] = {}
        self._cancelled = lease.cancelled_in(record.folder)

    def catch_up(self, alive: Collection[int]) -> list[journal.Entry]:
        """Find out which allocations are alive first, since an agent's last words come before its end."""
        visibility.refresh([str(mail.folder.to_pool) for mail in self.mail.values()])
        caught: list[journal.Entry] = []
        for event in self._missing(alive):
            self.record.apply(event)
            caught.append(event)
        return caught

    def _missing(self, alive: Collection[int]) -> Iterator[journal.Entry]:
        for number, mail in self.mail.items():
            mail.read()
            yield from self._of_allocation(self.record.allocations[number], mail, number in alive)
        for job in [job for job in self.record.jobs.values() if job.state in PLACED]:
            if (number := job.starts[-1].allocation) in self.mail:
                yield from self._of_job(job, self.mail[number], number in alive)

    def _of_allocation(self, allocation: AllocationRecord, mail: Mail, is_alive: bool) -> Iterator[journal.Entry]:
        if mail.grant and allocation.started is None:
            # It has had no job, so it stayed only for a few beats.
            began = mail.last_word() - messages.BEAT_INTERVAL * len(jsonl.whole_lines(mail.folder.to_pool)[2:])
            yield structs.replace(
                journal.granted_entry(allocation.number, mail.grant), time=max(began, allocation.requested)
            )
        if not is_alive and allocation.started is not None and allocation.released is None:
            why = "no run came while it lingered" if allocation.lingers_until else "its run had died"
            yield journal.ReleasedEntry(allocation.number, why, time=max(mail.last_word(), allocation.started))

    def _of_job(self, job: JobRecord, mail: Mail, is_alive: bool) -> Iterator[journal.Entry]:
        start = job.starts[-1]
        was_sent = len(mail.orders[job.key]) >= sum(other.allocation == start.allocation for other in job.starts)
        if was_sent and start.began is None and (started := mail.started(job.key)):
            yield journal.RunningEntry(job.key, started.devices, started.step, time=start.placed)
        result = mail.result(job.key) if was_sent else Result(Outcome.UNSTARTED, cause="its run died first")
        if not result and not is_alive:
            outcome = Outcome.UNSTARTED if start.began is None else Outcome.INTERRUPTED
            result = Result(outcome, cause="its allocation ended")
        if result:
            if job.members in self._cancelled and result.outcome is not Outcome.SUCCEEDED:
                result = structs.replace(result, outcome=Outcome.FAILED, cause=CANCELLED)
            self.results[job.key] = result
            done = journal.done_entry(job.key, _STATES.get(result.outcome, "waiting"), result)
            yield structs.replace(done, time=max(mail.last_word(), start.began or start.placed))
