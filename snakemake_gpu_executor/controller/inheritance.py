"""The allocations that a driver starts with: those of a dead session, and those that earlier runs left lingering."""

import contextlib
import math
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from msgspec import structs

from snakemake_gpu_executor.controller import booking, housekeeping, submissions
from snakemake_gpu_executor.controller.aftermath import Aftermath, Mail
from snakemake_gpu_executor.controller.connection import AgentConnection
from snakemake_gpu_executor.controller.run import LiveRun
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.scheduling import Grant
from snakemake_gpu_executor.model.units import format_duration
from snakemake_gpu_executor.pool.events import Adopted, Inherited
from snakemake_gpu_executor.protocol import jsonl
from snakemake_gpu_executor.protocol.messages import NEXT_RUN_TAKES_IT, Changes, HandOver, Release
from snakemake_gpu_executor.protocol.variables import digests
from snakemake_gpu_executor.schedulers.scheduler import Submission
from snakemake_gpu_executor.store import invocation, journal
from snakemake_gpu_executor.store.lease import RunLease
from snakemake_gpu_executor.store.records import AllocationRecord, RunRecord

HANDOVER_TIMEOUT = 15.0


@dataclass(frozen=True)
class _Offer:
    """A lingering allocation whose agent has been asked to serve this run."""

    allocation: AllocationRecord
    mail: Mail
    submission: Submission
    inherited: Inherited
    grant: Grant


@dataclass
class Inheritance:
    run: LiveRun
    environ: Mapping[str, str]
    numbers_used: int = 0
    allocations: list[Inherited] = field(default_factory=list)
    connections: list[AgentConnection] = field(default_factory=list)

    def go_on_with(self, allocation: AllocationRecord, mail: Mail, jobs: Sequence[Adopted]) -> None:
        """One of this run's own."""
        stored, number = booking.read(mail.folder), allocation.number
        submission = Submission(allocation.name, stored.booked.spec, mail.folder, self.environ, stored.spelling)
        connection = AgentConnection(number, submission, self.run.retrying, mail.inbox)
        connection.job_id, connection.has_greeted = allocation.job_id, bool(mail.grant)
        connection.is_released, connection.jobs = mail.is_released, {job.spec.key for job in jobs}
        grant = mail.grant or stored.grant
        self.connections.append(connection)
        self.allocations.append(
            Inherited(
                *(number, stored.booked, max(time.time() - (allocation.started or allocation.requested), 0)),
                *(grant and _as_of_now(grant, allocation), tuple(jobs), sum(map(bool, mail.orders.values()))),
                is_confirmed=allocation.job_id is not None,
                is_draining=mail.is_draining,
                is_released=mail.is_released,
            )
        )

    def add_lingering(self) -> None:
        run = self.run
        for record in () if run.site.config.is_single_allocation else housekeeping.lingering():
            if record.header.backend == run.site.backend.name:
                try:
                    self._take_from(record)
                except (GpuError, OSError) as error:
                    run.say(f"The allocations that run {record.folder.name} has kept are not used: {error}", True)

    def _take_from(self, record: RunRecord) -> None:
        if not invocation.read(record.folder):
            raise GpuError("they are of another release. `snakemake-gpu cancel` gives them back.")
        with contextlib.closing(RunLease.claim(record)):
            earlier = Aftermath(record := RunRecord(record.folder))
            alive = housekeeping.survivors(record)
            earlier.catch_up([allocation.number for allocation in alive])
            offers = []
            for allocation in alive:
                mail = earlier.mail[allocation.number]
                if mail.grant and allocation.lingers_until and not (mail.is_released or mail.is_draining):
                    offers.append(self._offer(allocation, mail, _as_of_now(mail.grant, allocation)))
            give_up_at = time.monotonic() + HANDOVER_TIMEOUT + max(record.round_trips, default=0)
            for offer in offers:
                if _is_acknowledged(offer.mail, give_up_at):
                    self._take(offer, record)
                else:
                    self._withdraw(offer)

    def _offer(self, allocation: AllocationRecord, mail: Mail, grant: Grant) -> _Offer:
        """The agent is to become this run's script, so that code, setup and environment are as in a new allocation."""
        run, stored, number = self.run, booking.read(mail.folder), self.numbers_used + 1
        self.numbers_used, booked = number, structs.replace(stored.booked, sized_for=())
        spec = replace(booked.spec, walltime=grant.seconds_left)
        submission = Submission(allocation.name, spec, run.folder.allocation(number), self.environ, stored.spelling)
        submissions.prepare(submission, booked, run.folder, run.site, grant)
        jsonl.append(submission.folder.changes, self._changes(stored.variables))
        jsonl.append(mail.folder.to_agent, HandOver(str(submission.folder.path)))
        return _Offer(allocation, mail, submission, Inherited(number, booked, 0, grant), grant)

    def _withdraw(self, offer: _Offer) -> None:
        """The allocation stays the earlier run's. Should its agent come after all, it finds this and exits."""
        jsonl.append(offer.submission.folder.to_agent, Release())
        offer.submission.folder.changes.unlink(missing_ok=True)
        self.run.say(
            f"Allocation {offer.grant.job_id} is not taken over, since its agent does not answer. "
            "If it is still there, `snakemake-gpu cancel` gives it back.",
            True,
        )

    def _take(self, offer: _Offer, earlier: RunRecord) -> None:
        run, allocation, grant, number = self.run, offer.allocation, offer.grant, offer.inherited.number
        jsonl.append(
            earlier.folder.journal, journal.HandedOverEntry(allocation.number, run.folder.name)
        )  # never in both
        described = allocation.name, allocation.description, allocation.gpus, allocation.cluster
        run.journal.add(journal.RequestedEntry(number, *described))
        run.journal.add(journal.granted_entry(number, grant))
        for queue in [queue for queue in earlier.queues if queue.for_gpus == (allocation.gpus > 0)][-1:]:
            run.journal.add(structs.replace(queue, time=time.time()))  # a plain submission would wait as long again
        run.retrying(run.journal.flush)
        connection = AgentConnection(number, offer.submission, run.retrying)
        connection.job_id = grant.job_id
        self.connections.append(connection)
        self.allocations.append(offer.inherited)
        left = format_duration(grant.seconds_left)
        run.say(f"Allocation {grant.job_id} taken over from run {earlier.folder.name}; time left: {left}.")

    def _changes(self, before: Mapping[str, str]) -> Changes:
        environ = self.run.site.scheduler.environment(self.environ)
        changed = {name: environ[name] for name, digest in digests(environ).items() if before.get(name) != digest}
        os.umask(umask := os.umask(0o077))
        return Changes(changed, tuple(before.keys() - environ.keys()), umask)


def _is_acknowledged(mail: Mail, give_up_at: float) -> bool:
    """An agent that leaves for another reason never becomes this run's."""
    mail.read()
    while not mail.leaves_because and time.monotonic() < give_up_at:
        time.sleep(0.02)
        mail.read()
    return mail.leaves_because == NEXT_RUN_TAKES_IT


def _as_of_now(grant: Grant, allocation: AllocationRecord) -> Grant:
    return replace(grant, seconds_left=(allocation.expires or math.inf) - time.time())
