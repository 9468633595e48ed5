"""Gathers the allocations that a new pool starts with: a dead session's, and those that earlier runs left lingering.

Both kinds come from a `Recovery`, and reach the pool in one `TookOverEvent`. A dead session's
allocation stays in its folder. A lingering one moves to the new run: its agent becomes the new
run's script, so that code, setup and environment are as in a new allocation.
"""

import contextlib
import math
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from msgspec import structs

from snakemake_gpu_executor.controller import cleanup
from snakemake_gpu_executor.controller.connection import AgentConnection
from snakemake_gpu_executor.controller.recovery import MailboxLog, Recovery, recover
from snakemake_gpu_executor.controller.run import LiveRun
from snakemake_gpu_executor.controller.submission import read_manifest, write_files
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.job import JobSpec
from snakemake_gpu_executor.model.scheduling import Grant
from snakemake_gpu_executor.model.units import format_duration
from snakemake_gpu_executor.pool.events import AdoptedAllocation, AdoptedJob, AllocationRequest, TookOverEvent
from snakemake_gpu_executor.pool.inferred_limits import SavedLimits
from snakemake_gpu_executor.protocol import jsonl
from snakemake_gpu_executor.protocol.messages import NEXT_RUN_TAKES_IT, Changes, HandOver, Release
from snakemake_gpu_executor.protocol.variables import digests
from snakemake_gpu_executor.schedulers.scheduler import Submission
from snakemake_gpu_executor.store import invocation, journal
from snakemake_gpu_executor.store.lease import RunLease
from snakemake_gpu_executor.store.records import AllocationRecord, Location, RunRecord

# A lingering agent has these seconds, besides its mailbox's round trip, to agree to a handover.
HANDOVER_TIMEOUT = 15.0


@dataclass(frozen=True)
class _Handover:
    """A lingering allocation whose agent has been asked to serve this run."""

    earlier: AllocationRecord
    mailbox: MailboxLog
    number: int
    submission: Submission
    request: AllocationRequest
    grant: Grant


class Adoption:
    def __init__(self, run: LiveRun, environ: Mapping[str, str]) -> None:
        self._run = run
        self._environ = environ
        self._numbers_used = 0
        self._allocations: list[AdoptedAllocation] = []
        self._avoided_nodes: dict[str, float] = {}
        self._limits: tuple[SavedLimits, ...] = ()
        self.connections: dict[int, AgentConnection] = {}

    def event(self) -> TookOverEvent | None:
        if not self._numbers_used:
            return None
        return TookOverEvent(tuple(self._allocations), self._numbers_used, self._avoided_nodes, self._limits)

    def _add_what_was_learned(self, recovery: Recovery) -> None:
        self._avoided_nodes.update(recovery.avoided_nodes())
        self._limits += recovery.inferred_limits()

    # This run's own allocations

    def add_own(self, recovery: Recovery, running: Mapping[str, JobSpec]) -> None:
        """Adopt a dead session's allocations. `running` has the new Snakemake's spec for each job in them."""
        record = recovery.record
        # A folder is made before its allocation is journalled, so it may have a higher number.
        folders = [int(path.name.rpartition("-")[2]) for path in record.folder.path.glob("allocation-*")]
        self._numbers_used = max([*record.allocations, *folders], default=0)
        self._add_what_was_learned(recovery)
        for allocation in record.unended():
            specs = [
                spec for key, spec in running.items() if record.jobs[key].starts[-1].allocation == allocation.number
            ]
            self._add_allocation(recovery, allocation, specs)

    def _add_allocation(self, recovery: Recovery, allocation: AllocationRecord, specs: Sequence[JobSpec]) -> None:
        mailbox = recovery.mailboxes[allocation.number]
        manifest = read_manifest(mailbox.folder)
        submission = Submission(
            allocation.name, manifest.request.spec, mailbox.folder, self._environ, manifest.spelling
        )
        connection = AgentConnection(allocation.number, submission, self._run.retrying, mailbox.inbox)
        connection.job_id = allocation.job_id
        connection.has_greeted = mailbox.grant is not None
        connection.is_released = mailbox.is_released
        self.connections[allocation.number] = connection

        jobs = []
        for spec in specs:
            job = recovery.record.jobs[spec.key]
            order = recovery.order_of(job)
            assert order
            connection.open_orders[spec.key] = order
            start = job.starts[-1]
            jobs.append(
                AdoptedJob(
                    spec=spec,
                    share=order.share,
                    layout=order.layout,
                    retry_policy=order.retry_policy,
                    starts=job.start_count,
                    age=_age(start.began or start.placed),
                    has_started=start.began is not None,
                    mem_mb=order.memory.mb,
                )
            )
        grant = mailbox.grant or manifest.grant
        self._allocations.append(
            AdoptedAllocation(
                number=allocation.number,
                request=manifest.request,
                age=_age(allocation.started or allocation.requested),
                grant=_as_of_now(grant, allocation) if grant else None,
                jobs=tuple(jobs),
                placements=len(mailbox.orders),
                is_confirmed=allocation.job_id is not None,
                is_draining=mailbox.is_draining,
                is_released=mailbox.is_released,
            )
        )

    # Other runs' lingering allocations

    def add_lingering(self) -> None:
        run = self._run
        if not run.site.scheduler.has_queue:
            return
        for record in map(RunRecord, cleanup.unsettled_runs()):
            is_usable = record.location is Location.ORIGINAL and record.header.backend == run.site.backend.name
            if is_usable and record.lingering():
                try:
                    self._take_from(record)
                except (GpuError, OSError) as error:
                    run.say(f"The allocations that run {record.folder.name} has kept are not used: {error}", True)

    def _take_from(self, record: RunRecord) -> None:
        if not invocation.read(record.folder):
            raise GpuError("they are of another release. `snakemake-gpu cancel` gives them back.")
        with contextlib.closing(RunLease.claim(record)):
            record.refresh()
            recovery = recover(record)
            self._add_what_was_learned(recovery)
            handovers = []
            for number in sorted(recovery.alive):
                allocation = record.allocations[number]
                mailbox = recovery.mailboxes[number]
                if mailbox.grant and allocation.lingers_until and not (mailbox.is_released or mailbox.is_draining):
                    handovers.append(self._ask_for(allocation, mailbox, _as_of_now(mailbox.grant, allocation)))
            give_up_at = time.monotonic() + HANDOVER_TIMEOUT + max(record.round_trips, default=0)
            for handover in handovers:
                if _agent_agrees(handover.mailbox, give_up_at):
                    self._complete(handover, record)
                else:
                    self._withdraw(handover)

    def _ask_for(self, allocation: AllocationRecord, mailbox: MailboxLog, grant: Grant) -> _Handover:
        run = self._run
        manifest = read_manifest(mailbox.folder)
        self._numbers_used += 1
        folder = run.folder.allocation(self._numbers_used)
        request = structs.replace(manifest.request, sized_for=())
        spec = replace(request.spec, walltime=grant.seconds_left)
        submission = Submission(allocation.name, spec, folder, self._environ, manifest.spelling)
        write_files(submission, request, run.folder, run.site, grant)
        jsonl.append(folder.changes, self._environment_changes(manifest.variables))
        jsonl.append(mailbox.folder.to_agent, HandOver(str(folder.path)))
        return _Handover(allocation, mailbox, self._numbers_used, submission, request, grant)

    def _environment_changes(self, digests_before: Mapping[str, str]) -> Changes:
        environ = self._run.site.scheduler.environment(self._environ)
        changed = {
            name: environ[name] for name, digest in digests(environ).items() if digests_before.get(name) != digest
        }
        umask = os.umask(0o077)  # The umask can only be read by setting it.
        os.umask(umask)
        return Changes(changed, tuple(digests_before.keys() - environ.keys()), umask)

    def _withdraw(self, handover: _Handover) -> None:
        """Leave the allocation to the earlier run. Should its agent come after all, it finds a release and exits."""
        jsonl.append(handover.submission.folder.to_agent, Release())
        handover.submission.folder.changes.unlink(missing_ok=True)
        self._run.say(
            f"Allocation {handover.grant.job_id} is not taken over, since it does not answer. "
            "If it is still there, `snakemake-gpu cancel` gives it back.",
            True,
        )

    def _complete(self, handover: _Handover, earlier_run: RunRecord) -> None:
        run = self._run
        earlier = handover.earlier
        number = handover.number
        grant = handover.grant
        # The earlier journal is written first, so that the allocation never belongs to both runs.
        jsonl.append(earlier_run.folder.journal, journal.HandedOverEntry(earlier.number, run.folder.name))
        run.journal.add(
            journal.RequestedEntry(number, earlier.name, earlier.description, earlier.gpus, earlier.cluster)
        )
        run.journal.add(journal.granted_entry(number, grant, earlier.billing))
        waits = [entry for entry in earlier_run.queues if entry.for_gpus == (earlier.gpus > 0)]
        if waits:  # The report's baseline needs a wait, and a plain submission would wait as long again.
            run.journal.add(structs.replace(waits[-1], time=time.time()))
        run.flush_journal()

        self.connections[number] = AgentConnection(number, handover.submission, run.retrying)
        self.connections[number].job_id = grant.job_id
        idle_for = _age(earlier.gpu_idle_since) if earlier.gpu_idle_since else None
        self._allocations.append(AdoptedAllocation(number, handover.request, age=0, grant=grant, gpu_idle_for=idle_for))
        left = format_duration(grant.seconds_left)
        run.say(f"Allocation {grant.job_id} taken over from run {earlier_run.folder.name}; time left: {left}.")


def _agent_agrees(mailbox: MailboxLog, give_up_at: float) -> bool:
    """Wait for the agent's answer. An agent that leaves for another reason never becomes this run's."""
    mailbox.read()
    while not mailbox.leaves_because and time.monotonic() < give_up_at:
        time.sleep(0.02)
        mailbox.read()
    return mailbox.leaves_because == NEXT_RUN_TAKES_IT


def _age(unix_time: float) -> float:
    return max(time.time() - unix_time, 0)


def _as_of_now(grant: Grant, allocation: AllocationRecord) -> Grant:
    return replace(grant, seconds_left=(allocation.expires or math.inf) - time.time())
