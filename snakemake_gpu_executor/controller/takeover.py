"""Takes a dead run over: brings its journal up to date, and sorts its jobs into adopted, ended and stopped."""

import socket
import time
from collections import defaultdict
from collections.abc import Collection, Mapping

from snakemake_gpu_executor.controller import housekeeping, local_jobs
from snakemake_gpu_executor.controller.aftermath import Aftermath
from snakemake_gpu_executor.controller.inheritance import Inheritance
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.job import JobSpec, Outcome, PastRuntime, Result
from snakemake_gpu_executor.pool.events import Adopted
from snakemake_gpu_executor.pool.jobs import FENCE_WAIT
from snakemake_gpu_executor.protocol import jsonl
from snakemake_gpu_executor.protocol.messages import Kill, Superseded
from snakemake_gpu_executor.store import journal, lease
from snakemake_gpu_executor.store.journal import JournalWriter
from snakemake_gpu_executor.store.records import PLACED, JobRecord, RunRecord

ASK_EVERY = 10.0


class Takeover:
    def __init__(self, record: RunRecord) -> None:
        self.lease = lease.RunLease.claim(record)
        self.record = record = RunRecord(record.folder)
        if record.finished and not record.holds_lock:
            raise GpuError(f"Run {record.folder.name} has just finished, so there is nothing to resume.")
        inboxes = [record.folder.allocation(allocation.number).to_agent for allocation in record.unended()]
        for inbox in inboxes:
            jsonl.drop_torn_tail(inbox)
            jsonl.append(inbox, Superseded(self.lease.session))
        self._aftermath, self._journal = Aftermath(record), JournalWriter(record.folder.journal)
        self.lease.waiting_agents = inboxes  # a DAG can take longer to build than an idle agent waits
        self._alive: Collection[int] = ()
        (record.folder.path / housekeeping.SETTLED).unlink(missing_ok=True)
        local_jobs.end(record.folder)

    def catch_up(self) -> None:
        record, header = self.record, self.record.header
        survivors = housekeeping.survivors(record)
        if survivors and header.embedded and header.host != socket.gethostname():
            raise GpuError(f"The jobs of run {record.folder.name} run on {header.host} itself. Resume it there.")
        # One that never spoke may be on its way, or left out by mistake. The pool has the patience to find out.
        silent = [a for a in record.unended() if not (header.embedded or a.started or self._has_spoken(a.number))]
        self._alive = {allocation.number for allocation in (*survivors, *silent)}
        gone = [allocation for allocation in record.unended() if allocation.number not in self._alive]
        for allocation in gone:
            housekeeping.shut_out(record.folder.allocation(allocation.number))
        news = self._aftermath.catch_up(self._alive)
        if (
            any(isinstance(event, journal.DoneEntry) and event.outcome is Outcome.INTERRUPTED for event in news)
            and gone
        ):
            time.sleep(FENCE_WAIT + max(record.round_trips, default=0))
        self._write([*news, *(self._applied(journal.EndedEntry(allocation.number, "")) for allocation in gone)])

    def stop(self, jobs: Collection[JobRecord]) -> None:
        """Returns once none of their processes is left."""
        for job in jobs:
            jsonl.append(self.record.folder.allocation(job.starts[-1].allocation).from_user, Kill(job.key))
        began = asked_at = time.monotonic()
        while left := [job.label for job in jobs if job.state in PLACED]:
            if time.monotonic() > began + housekeeping.CANCEL_TIMEOUT:
                raise GpuError(f"{', '.join(left)} did not stop. Resume again, or first run `snakemake-gpu cancel`.")
            time.sleep(0.2)
            self._write(self._aftermath.catch_up(self._alive))
            if time.monotonic() > asked_at + ASK_EVERY:
                self.catch_up()
                asked_at = time.monotonic()

    def begin(self) -> None:
        self._write([self._applied(journal.ResumedEntry(self.lease.session, *lease.this_process()))])

    def result(self, job: JobRecord) -> Result:
        start = job.starts[-1]
        journalled = Result(Outcome(job.state), start.seconds(time.time()), job.cause, start.devices)
        return self._aftermath.results.get(job.key, journalled)

    def runtimes(self) -> dict[str, list[PastRuntime]]:
        runs = defaultdict(list)
        for job in (job for job in self.record.jobs.values() if job.state == "succeeded" and len(job.starts) == 1):
            runs[job.rule].append((max(self.result(job).seconds, 0.1), job.runtime))
        return runs

    def bequeath(self, heir: Inheritance, running: Mapping[str, JobSpec]) -> None:
        record, adopted = self.record, defaultdict(list)
        for key, spec in running.items():
            starts = record.jobs[key].starts
            order, began = self._aftermath.mail[starts[-1].allocation].orders[key][-1], starts[-1].began
            age = max(time.time() - (began or starts[-1].placed), 0)
            adopted[starts[-1].allocation].append(
                Adopted(spec, order.share, order.layout, len(starts), age, bool(began), order.memory.mb)
            )
        # A folder is made before its allocation is journalled.
        folders = (int(path.name.rpartition("-")[2]) for path in record.folder.path.glob("allocation-*"))
        heir.numbers_used = max([*record.allocations, *folders], default=0)
        for allocation in record.unended():
            heir.go_on_with(allocation, self._aftermath.mail[allocation.number], adopted[allocation.number])
        self.lease.waiting_agents = ()

    def wind_up(self) -> None:
        """If no job is left to do."""
        self.begin()
        self.lease.waiting_agents = ()
        housekeeping.cancel(self.record)
        self._write([journal.FinishedEntry()])
        self.lease.close()

    def _has_spoken(self, allocation: int) -> bool:
        return bool(jsonl.whole_lines(self.record.folder.allocation(allocation).to_pool))

    def _applied(self, event: journal.Entry) -> journal.Entry:
        self.record.apply(event)
        return event

    def _write(self, news: list[journal.Entry]) -> None:
        for event in news:
            self._journal.add(event)
        self._journal.flush()
