"""An allocation's life. This is the only module that changes an `Allocation`.

    PLANNED ─► SUBMITTING ─► PENDING ─► RUNNING ─► RELEASED ─► GONE
                   └► UNSURE ──┘           └─► ENDED ◄─┘

An allocation passes through ENDED only if it still holds jobs when the scheduler ends it.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from snakemake_gpu_executor.model.allocation import BEFORE_START, Allocation, Stage
from snakemake_gpu_executor.model.cluster import Size
from snakemake_gpu_executor.model.job import Job, JobClass
from snakemake_gpu_executor.model.ledger import Ledger, Share, capped
from snakemake_gpu_executor.model.scheduling import Grant, Status
from snakemake_gpu_executor.model.shapes import NodeSet
from snakemake_gpu_executor.model.units import format_duration
from snakemake_gpu_executor.planner.snapshot import Order
from snakemake_gpu_executor.pool import actions
from snakemake_gpu_executor.pool.events import AdoptedAllocation
from snakemake_gpu_executor.pool.queues import Queues
from snakemake_gpu_executor.pool.turn import Turn

# Each stage has the stages that may follow it.
TRANSITIONS: dict[Stage, set[Stage]] = {
    Stage.PLANNED: {Stage.SUBMITTING, Stage.GONE},
    # On an idle cluster the agent may say hello before the submission has returned.
    Stage.SUBMITTING: {Stage.UNSURE, Stage.PENDING, Stage.RUNNING, Stage.GONE},
    Stage.UNSURE: {Stage.PENDING, Stage.RUNNING, Stage.GONE},
    Stage.PENDING: {Stage.RUNNING, Stage.RELEASED, Stage.GONE},
    Stage.RUNNING: {Stage.RELEASED, Stage.ENDED, Stage.GONE},
    Stage.RELEASED: {Stage.ENDED, Stage.GONE},
    Stage.ENDED: {Stage.GONE},
    Stage.GONE: set(),
}

# In these stages we wait to learn whether the scheduler has accepted the submission.
UNCONFIRMED = (Stage.SUBMITTING, Stage.UNSURE)

# No site is taken to cancel a job whose GPU has been idle for fewer seconds than these.
MIN_SITE_IDLE_LIMIT = 600.0

# Replacing a step leaves its GPU partly idle for a while, so the new one must have this many times the seats.
MIN_GROWTH_OF_STEP = 1.5


class Allocations:
    """Every allocation that is not gone, oldest first."""

    def __init__(self, turn: Turn, queues: Queues) -> None:
        self._turn = turn
        self._queues = queues
        self._by_number: dict[int, Allocation] = {}
        # Most turns ask only for the few allocations in one stage. The inner dicts are ordered sets.
        self._by_stage: dict[Stage, dict[Allocation, None]] = {stage: {} for stage in Stage}
        self._numbers_used = 0
        self._has_idle_limit = turn.config.site_idle_limit < math.inf

    # Reading

    def __iter__(self) -> Iterator[Allocation]:
        return iter(self._by_number.values())

    def __len__(self) -> int:
        return len(self._by_number)

    def __contains__(self, allocation: object) -> bool:
        return allocation in self._by_number.values()

    def get(self, number: int) -> Allocation | None:
        return self._by_number.get(number)

    def of(self, nodeset: NodeSet) -> list[Allocation]:
        return [allocation for allocation in self if allocation.nodeset is nodeset]

    def in_stage(self, stage: Stage) -> Collection[Allocation]:
        """Return the allocations in a stage, in the order in which they reached it."""
        return self._by_stage[stage].keys()

    def count_submitted(self, nodeset: NodeSet) -> int:
        return sum(allocation.stage is not Stage.PLANNED for allocation in self.of(nodeset))

    def is_at_submit_limit(self, nodeset: NodeSet) -> bool:
        """Whether a published limit on submitted jobs is reached, by this queue or with those that share the limit."""
        limits = self._queues.of(nodeset).limits
        submitted = [allocation.nodeset for allocation in self if allocation.stage is not Stage.PLANNED]
        return submitted.count(nodeset) >= max(limits.submitted_jobs, 1) or any(
            sum(source in other.limits.sources for other in submitted) >= max(source.limits.submitted_jobs, 1)
            for source in limits.sources
            if source.limits.submitted_jobs < math.inf
        )

    def placed_jobs(self) -> Iterator[Job]:
        for allocation in self:
            yield from allocation.jobs.values()

    def could_host(self, job: Job, stages: Sequence[Stage]) -> bool:
        """Whether an allocation in one of the stages could run the job once it has room."""
        return any(
            allocation.stage in stages
            and allocation.takes_work
            and place.may_run_in(allocation.nodeset, allocation.stage is Stage.RUNNING)
            and allocation.ledger.could_hold(place.shape, place.nodeset.options)
            for allocation in self
            for place in job.job_class.places
        )

    # From the plan to the start

    def plan(self, order: Order) -> None:
        self._numbers_used += 1
        allocation = Allocation(
            number=self._numbers_used,
            nodeset=order.nodeset,
            spec=order.spec,
            sized_for=order.sized_for,
            why=order.why,
            wait_factor=order.wait_factor,
            revision=self._queues.of(order.nodeset).inferred.revision,
            stage_since=self._turn.now,
        )
        self._by_number[allocation.number] = allocation
        self._by_stage[allocation.stage][allocation] = None
        total_width = sum(other.width for other in self.of(order.nodeset))
        allocation.has_skewed_wait = total_width > order.nodeset.capacity

    def submit(self, allocation: Allocation) -> None:
        self._move(allocation, Stage.SUBMITTING)
        allocation.submitted_at = allocation.queued_at = self._turn.now
        self._turn.act(actions.SubmitAction(allocation.number, allocation.spec, allocation.for_one_job()))

    def note_unsure(self, allocation: Allocation) -> None:
        self._move(allocation, Stage.UNSURE)

    def note_accepted(self, allocation: Allocation) -> None:
        if allocation.stage in UNCONFIRMED:
            self._move(allocation, Stage.PENDING)

    def start(self, allocation: Allocation, grant: Grant) -> None:
        """Take in what the agent says was granted, which may be more or less than was asked for."""
        now = self._turn.now
        self._move(allocation, Stage.RUNNING)
        self._set_grant(allocation, grant, started_at=now)
        if allocation.for_gpus and self._has_idle_limit:  # Its first job may be long in coming.
            self._note_idle_gpu(allocation)
        allocation.waits_for_us = False
        allocation.ends_at = now + min(grant.seconds_left, allocation.spec.walltime)
        if math.isinf(allocation.spec.walltime):
            allocation.default_time = grant.seconds_left
        if self._turn.config.is_single_allocation:
            allocation.spec = replace(allocation.spec, size=allocation.ledger.nodes[0].size)

    def adopt(self, adopted: AdoptedAllocation, nodeset: NodeSet, sized_for: tuple[JobClass, ...]) -> Allocation:
        """Take in an earlier Snakemake's allocation, at the stage that it has reached."""
        now = self._turn.now
        since = now - adopted.age
        allocation = Allocation(
            number=adopted.number,
            nodeset=nodeset,
            spec=adopted.request.spec,
            sized_for=sized_for,
            wait_factor=adopted.request.wait_factor,
            stage=Stage.PENDING,
            stage_since=since,
            submitted_at=since,
            queued_at=since,
        )
        self._by_number[allocation.number] = allocation
        self._queues.of(nodeset)
        if adopted.grant:
            self._set_grant(allocation, adopted.grant, started_at=since)
            allocation.stage = Stage.RUNNING
            allocation.ends_at = now + adopted.grant.seconds_left
            allocation.heard_at = now
            allocation.has_run_a_job = True
            allocation.placements = adopted.placements
            allocation.draining = adopted.is_draining
            if allocation.for_gpus and self._has_idle_limit:
                # At worst a GPU has been idle since this run got the allocation, and while that lingered before.
                at_worst = adopted.age + self._turn.config.max_idle_wait
                allocation.gpu_idle_since = now - (at_worst if adopted.gpu_idle_for is None else adopted.gpu_idle_for)
        elif not adopted.is_confirmed and not adopted.is_released:
            allocation.stage = Stage.UNSURE
            allocation.stage_since = now
            # Nothing else is submitted while this is in doubt. The takeover has asked the
            # scheduler twice already, so one more answer that leaves it out is enough.
            allocation.missing_since = -math.inf
        self._by_stage[allocation.stage][allocation] = None
        if adopted.is_released:
            allocation.draining = True
            self._move(allocation, Stage.RELEASED)
            self._turn.act(actions.CancelAction(allocation.number))
        return allocation

    def skip_numbers(self, numbers_used: int) -> None:
        self._numbers_used = max(self._numbers_used, numbers_used)

    def _set_grant(self, allocation: Allocation, grant: Grant, started_at: float) -> None:
        config = self._turn.config
        nodes = grant.nodes
        if config.is_single_allocation:  # Nothing was requested, so the user's caps can only hold here.
            nodes = capped(nodes, config.max_gpus, config.max_cpus)
        allocation.ledger = Ledger(nodes)
        allocation.started_at = started_at
        allocation.empty_since = self._turn.now

    # What the scheduler and the agent report

    def note_status(self, allocation: Allocation, status: Status) -> None:
        allocation.status = status
        allocation.expected_at = None if status.starts_in is None else self._turn.now + status.starts_in
        allocation.missing_since = math.inf

    def note_still_queued(self, allocation: Allocation, asked_at: float) -> None:
        allocation.queued_at = asked_at

    def note_missing(self, allocation: Allocation, asked_at: float) -> None:
        allocation.missing_since = min(allocation.missing_since, asked_at)

    def clear_missing(self, allocation: Allocation) -> None:
        allocation.missing_since = math.inf

    def set_waits_for_us(self, allocation: Allocation, waits_for_us: bool) -> None:
        allocation.waits_for_us = waits_for_us
        if waits_for_us:
            self.note_skewed_wait(allocation)

    def note_skewed_wait(self, allocation: Allocation) -> None:
        allocation.has_skewed_wait = True

    def note_heard(self, allocation: Allocation) -> None:
        allocation.heard_at = self._turn.now

    def note_round_trip(self, allocation: Allocation, seconds: float) -> None:
        allocation.lag = min(seconds, self._turn.config.agent_timeout)

    def note_leaving(self, allocation: Allocation, why: str) -> None:
        """Note that the agent takes no further job, and exits when its jobs have ended."""
        if allocation.stage not in (Stage.RELEASED, Stage.ENDED):
            allocation.fault = why
            allocation.stage_since = self._turn.now  # The scheduler is now asked often, as after a change of stage.
            self.drain(allocation)

    # Limits that turn up after a request was made

    def note_limit(self, nodeset: NodeSet, max_jobs: float = math.inf, max_width: float = math.inf) -> None:
        """Infer a limit on what runs at once, and have the planner look again at what it requested without that."""
        if not self._queues.of(nodeset).infer_limit(self._turn.now, max_jobs, max_width):
            return
        if max_jobs < math.inf:  # Under a limit on jobs, even an allocation that has begun may be too narrow.
            self.mark_outdated(self.of(nodeset))
        else:
            self.mark_outdated(other for other in self.of(nodeset) if other.wait_factor > 1 and not other.has_begun)

    def mark_outdated(self, allocations: Iterable[Allocation]) -> None:
        for allocation in allocations:
            allocation.outdated = not allocation.placements
        self._turn.review_within(0)

    def clear_outdated(self) -> None:
        """Call this after a review, which has released the outdated allocations that it does not want."""
        for allocation in self:
            if allocation.outdated and allocation.stage is Stage.RUNNING:
                self._turn.try_placing()
            allocation.outdated = False

    # Jobs and their shares

    def place(self, allocation: Allocation, job: Job) -> Share:
        """Give a job its share. The planner has checked that there is one."""
        share = allocation.ledger.find(job.shape, job.nodeset.options)
        assert share
        self.put_in_share(allocation, job, share)
        if allocation.idle_processes:
            _drop_crowded_out(allocation)
        allocation.placements += 1
        allocation.is_lingering = False
        return share

    def take_idle_process(self, allocation: Allocation, job: Job) -> bool:
        """Give a job the resident process that waits for it, and return whether there is one."""
        suited = [idle for idle in allocation.idle_processes if idle.can_serve(job.job_class)]
        if suited:
            allocation.idle_processes.remove(suited[0])
        return bool(suited)

    def put_in_share(self, allocation: Allocation, job: Job, share: Share) -> None:
        allocation.ledger.take(share, job.shape)
        allocation.jobs[job.key] = job
        if allocation.ledger.free_gpus:
            self._note_idle_gpu(allocation)
        else:
            allocation.gpu_idle_since = None

    def note_job_started(self, allocation: Allocation) -> None:
        if not allocation.has_run_a_job:
            allocation.has_run_a_job = True
            for queue in self._queues.served_by(allocation):
                queue.note_job_started()

    def free_share(self, allocation: Allocation, job: Job, is_parked: bool, keeps_process: bool) -> None:
        """Take a job out. A parked share stays with the agent, so the allocation shrinks by it."""
        assert job.share
        del allocation.jobs[job.key]
        allocation.worked += job.job_class.price * job.age(self._turn.now)
        allocation.ledger.give_back(job.share, job.shape, for_good=is_parked)
        if keeps_process:
            allocation.idle_processes.append(job.job_class)
        allocation.empty_since = self._turn.now
        if allocation.ledger.free_gpus:
            self._note_idle_gpu(allocation)
        if is_parked and self._has_idle_limit:  # To the site, the parked GPU is idle from now on.
            self.drain(allocation)

    def close_small_shares(self, job_classes: Collection[JobClass]) -> None:
        """Let the steps run empty in which a rule's jobs have far fewer seats than they now should.

        A step cannot grow, and jobs that keep joining it would hold its GPU to the old number for good.
        """
        for allocation in self:
            ledger = allocation.ledger
            for job in allocation.jobs.values():
                if not job.share or job.share not in ledger.shared or not job.spec.request.is_auto:
                    continue
                larger = (one for one in job_classes if one.shape.seats >= MIN_GROWTH_OF_STEP * job.share.shape.seats)
                if any(
                    one.rule == job.job_class.rule and ledger.could_hold(one.shape, one.nodeset.options)
                    for one in larger
                ):
                    ledger.close(job.share)

    def close_node(self, name: str) -> None:
        """Place no further job on the node, in any allocation."""
        for allocation in self:
            for node in allocation.ledger.nodes:
                if node.name == name:
                    node.closed = True

    def _note_idle_gpu(self, allocation: Allocation) -> None:
        if allocation.gpu_idle_since is None:
            allocation.gpu_idle_since = self._turn.now

    # The end

    def drain(self, allocation: Allocation) -> None:
        allocation.draining = True
        self._turn.review_within(0)

    def linger(self, allocation: Allocation) -> None:
        allocation.is_lingering = True

    def release(self, allocation: Allocation, reason: str) -> None:
        """Give an allocation back. While its submission is unconfirmed it only drains, and a later turn releases it."""
        allocation.draining = True
        if allocation.stage is Stage.PLANNED:
            self._remove(allocation)
        elif allocation.stage in (Stage.PENDING, Stage.RUNNING):
            self._turn.act(actions.ReleaseAction(allocation.number, reason, is_faulty=bool(allocation.fault)))
            if allocation.stage is Stage.PENDING:
                self._queues.of(allocation.nodeset).note_withdrawal(allocation, self._turn.now)
            # A healthy agent exits by itself, and the site's accounting then shows a completed job.
            if allocation.stage is Stage.PENDING or allocation.fault:
                self._turn.act(actions.CancelAction(allocation.number))
            self._move(allocation, Stage.RELEASED)

    def abandon(self, allocation: Allocation, fault: str) -> None:
        """Give up on an allocation that may still run jobs, and have them killed."""
        allocation.fault = fault
        self._turn.act(actions.FenceAction(allocation.number))
        self.release(allocation, fault)
        self._turn.review_within(0)

    def disown(self, allocation: Allocation, reason: str) -> None:
        """Make sure that an allocation which seems not to exist ends, should it turn up after all."""
        if allocation.stage is not Stage.RELEASED:
            self._turn.act(actions.ReleaseAction(allocation.number, allocation.fault or reason, is_faulty=True))
        self._turn.act(actions.CancelAction(allocation.number))

    def set_fault(self, allocation: Allocation, fault: str) -> None:
        allocation.fault = fault

    def note_ended(self, allocation: Allocation, status: Status) -> None:
        """Take in the scheduler's word that the allocation is over."""
        was_released = allocation.stage is Stage.RELEASED
        allocation.was_cancelled = status.was_cancelled and not was_released
        if allocation.fault or not was_released:
            allocation.fault = allocation.explain_end(status)
            if not allocation.has_run_a_job:
                for queue in self._queues.served_by(allocation):
                    queue.note_failed_start(allocation, status.taken_away, self._turn.now)
        if allocation.was_cancelled and status.taken_away:
            self._advise_on_idle_limit(allocation)
        if allocation.jobs:  # Their processes may live on, as on a node that the scheduler has lost.
            self._turn.act(actions.FenceAction(allocation.number))
            self._move(allocation, Stage.ENDED)
        else:
            self.forget(allocation)

    def _advise_on_idle_limit(self, cancelled: Allocation) -> None:
        idle_for = cancelled.gpu_idle_for(self._turn.now)
        if cancelled.jobs and idle_for >= MIN_SITE_IDLE_LIMIT and not self._has_idle_limit:
            self._turn.say_once(
                f"An allocation was cancelled when one of its GPUs had been idle for {format_duration(idle_for)}. "
                "If your site cancels jobs for that, give its limit as --gpu-site-idle-limit.",
                warning=True,
                topic="site idle limit",
            )

    def forget(self, allocation: Allocation) -> None:
        turn = self._turn
        self._remove(allocation)
        turn.act(actions.GoneAction(allocation.number, allocation.fault))
        if allocation.started_at is not None:
            queue = self._queues.of(allocation.nodeset)
            queue.spend(allocation.spec.total, turn.now - allocation.started_at)
            queue.add_balance(allocation.balance(turn.now))
        config = turn.config
        has_cap = config.max_gpus or config.max_cpus or config.max_allocations or config.max_pending
        # The allocation may need replacing, or may have kept another from being requested.
        if allocation.fault or has_cap or config.is_single_allocation:
            turn.review_within(0)

    def _remove(self, allocation: Allocation) -> None:
        self._move(allocation, Stage.GONE)
        del self._by_number[allocation.number]
        del self._by_stage[Stage.GONE][allocation]

    def _move(self, allocation: Allocation, stage: Stage) -> None:
        assert stage in TRANSITIONS[allocation.stage], f"allocation {allocation.number}: {allocation.stage} to {stage}"
        del self._by_stage[allocation.stage][allocation]
        self._by_stage[stage][allocation] = None
        allocation.stage = stage
        allocation.stage_since = self._turn.now

    def validate(self) -> None:
        assert sum(allocation.stage is Stage.SUBMITTING for allocation in self) <= 1
        assert sum(map(len, self._by_stage.values())) == len(self)
        for allocation in self:
            assert allocation.stage is not Stage.GONE
            assert allocation in self.in_stage(allocation.stage)
            if allocation.stage in BEFORE_START:
                assert allocation.started_at is None
            if allocation.stage is Stage.RUNNING:
                assert allocation.started_at is not None and allocation.heard_at is not None
            if allocation.stage is Stage.RELEASED:
                assert allocation.draining
            if allocation.jobs:
                assert allocation.started_at is not None and not allocation.is_lingering
            _validate_ledger(allocation)


def _validate_ledger(allocation: Allocation) -> None:
    ledger = allocation.ledger
    shares = [job.share for job in allocation.jobs.values() if job.share]
    held = dict.fromkeys(ledger.nodes, Size())
    for share in set(shares):
        assert len(share.occupants) == shares.count(share)
        for node, part in zip(share.nodes, share.shape.parts, strict=True):
            held[node] = held[node].plus(part)
    for node in ledger.nodes:
        assert node.free == node.size.minus(held[node])
        assert node.free.gpus >= 0
    assert ledger.free_gpus == sum(node.free.gpus for node in ledger.nodes)


def _drop_crowded_out(allocation: Allocation) -> None:
    """Forget the resident processes for which the jobs leave no room. The agent ends those, the oldest first."""
    ledger = allocation.ledger.copy()
    latest_first = reversed(allocation.idle_processes)
    kept = [idle for idle in latest_first if ledger.place(idle.shape, idle.nodeset.options)]
    allocation.idle_processes = kept[::-1]
