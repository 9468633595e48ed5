"""What the run has learned of the scheduler's queue for each node set: waits, limits and failures."""

import math
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import NamedTuple

from msgspec import structs

from snakemake_gpu_executor.model.allocation import BEFORE_START, Allocation, Balance, Stage
from snakemake_gpu_executor.model.config import PlannerConfig
from snakemake_gpu_executor.model.job import JobClass
from snakemake_gpu_executor.model.limits import Amounts, Limits, each, times_in
from snakemake_gpu_executor.model.scheduling import AllocationSpec, DefaultMemory
from snakemake_gpu_executor.model.shapes import EPSILON, NodeSet, Shape, need_per_width
from snakemake_gpu_executor.planner.estimates import Duration, Evidence
from snakemake_gpu_executor.planner.snapshot import QueueEstimate
from snakemake_gpu_executor.pool.inferred_limits import (
    INFERENCE_LIFETIME,
    MIN_LIMIT_LIFETIME,
    Dimension,
    InferredLimits,
    SavedLimits,
)
from snakemake_gpu_executor.pool.runtimes import latest
from snakemake_gpu_executor.pool.turn import Turn

# The estimate of a queue's wait rests on at most so many of the latest waits.
MAX_WAITS = 64

# Before any request has started, one is taken to wait up to four times as long as it has, or at least so long.
FIRST_WAIT = 10.0
FIRST_WAIT_AMONG_OTHER_USERS = 7200.0
# Once some have started, no wait is taken to exceed this.
MAX_WAIT = 7 * 86400.0

# A queue is broken once so many allocations in a row have ended before they ran a job.
MAX_FAILED_STARTS = 3
# A cancellation counts only so much. It is usually an accident, but a site that always cancels must not cause a loop.
TAKEN_AWAY_WEIGHT = 0.25
# The last try waits these seconds, since on an idle cluster any number of starts can fail within one short outage.
OUTAGE_DURATION = 30.0

# A refusal in unknown words is final once it has lasted these seconds.
REFUSAL_TIMEOUT = 60.0

# A queue is slow once a request has not started for these seconds, less a little, so that the review then sees it.
SLOW_AFTER = 9.0

# The scheduler's expected start assumes that every job takes all its time, so only this part of it is counted on.
PART_OF_EXPECTED_START = 0.5


class Concurrency(NamedTuple):
    """A number of allocations that run at once, and their GPUs, or their CPUs in a queue without GPUs."""

    allocations: float
    width: float


@dataclass
class RefusalStreak:
    """Submissions that were refused one after the other."""

    since: float
    refused_before: dict[Dimension, float]  # These were the inferred limits when the streak began.
    specs: set[AllocationSpec] = field(default_factory=set)
    last_reduced: Dimension | None = None


class QueueState:
    """One node set's queue. Only this module assigns to these fields."""

    def __init__(self, nodeset: NodeSet, earlier_waits: Sequence[float]) -> None:
        self.nodeset = nodeset
        self.planned_width = 1  # The latest plan chose this width for the queue's allocations.

        self._balance = Balance()  # This is the sum over the allocations that have gone.

        self._earlier_waits = earlier_waits
        self.waits: deque[float] = deque(maxlen=MAX_WAITS)
        self._withdrawn_after = 0.0  # The longest-waiting request that was withdrawn had waited so long.
        self._has_started = False
        self.is_crowded = False  # Other users are in the way, so a larger request waits longer.

        self.limits = nodeset.limits  # The site publishes these. The budget shrinks as the run spends it.
        self.inferred = InferredLimits()  # These limit each allocation.
        self.max_jobs = math.inf  # This and the next are inferred too, and limit what runs at once.
        self.max_width = math.inf
        self.peak = Concurrency(0, 0)  # So much has run at once, and so is allowed whatever we have read.
        self._first_limited_at = math.inf
        self._last_limited_at = -math.inf
        self.pends_at_limit = False  # A limit keeps a request pending.
        self.is_full = False  # A limit keeps a request from being submitted.

        self.closed_because = ""  # The site refuses the queue at any size, so jobs that have other places go there.
        self._closed_until = math.inf
        self._streak: RefusalStreak | None = None
        self.next_submission_at = -math.inf
        self.failed_in_a_row = 0  # So many allocations have ended since a job last started.
        self._failed_starts = 0.0  # This is how much they count.
        self._next_try_from = -math.inf
        self.last_failure: Allocation | None = None

    def expire(self, now: float) -> None:
        """Forget what was inferred too long ago."""
        self.inferred.expire(now)
        if now > self._closed_until:
            self.closed_because = ""
        # The user's other jobs may have filled the limit, so it is trusted for as long again as it has been seen.
        seen_for = self._last_limited_at - self._first_limited_at
        trusted_for = min(max(seen_for, MIN_LIMIT_LIFETIME), INFERENCE_LIFETIME)
        if now > self._last_limited_at + trusted_for and not self.pends_at_limit:
            self.max_jobs = self.max_width = math.inf
        if self.is_broken and now > self._next_try_from + INFERENCE_LIFETIME:
            self._failed_starts = MAX_FAILED_STARTS - 1  # The queue gets one more try.

    def set_planned_width(self, width: int) -> None:
        self.planned_width = width

    def add_balance(self, balance: Balance) -> None:
        self._balance = self._balance.plus(balance)

    # Waits

    def note_start(self, allocation: Allocation, granted_seconds: float, now: float) -> None:
        """Learn from an allocation that is about to run."""
        self._has_started = True
        if not allocation.has_skewed_wait:
            self.waits.append(self._wait_of(allocation, now))
        self.inferred.start_expiring(now)
        # The agent has taken some seconds to start, so its time left is rounded up to the minute.
        self.inferred.note_granted_time(min(allocation.spec.walltime, granted_seconds + 60) // 60 * 60)

    def note_withdrawal(self, allocation: Allocation, now: float) -> None:
        """Remember a request that never started, or a queue that was left for its long wait would look quick again."""
        if not allocation.has_skewed_wait:
            self._withdrawn_after = max(self._withdrawn_after, self._wait_of(allocation, now))

    def note_crowded(self) -> None:
        self.is_crowded = True

    def _wait_of(self, allocation: Allocation, now: float) -> float:
        """Return how long a request for one job would have waited in the allocation's place."""
        waited = now - allocation.stage_since
        return waited / allocation.wait_factor if self.is_crowded else waited

    # Limits

    def set_published_limits(self, limits: Limits) -> None:
        self.limits = limits

    def spend(self, amounts: Amounts, seconds: float) -> None:
        budget = each(lambda left, amount: max(left - amount * seconds, 0), self.limits.budget, amounts)
        self.limits = replace(self.limits, budget=budget)

    def note_running(self, running: Concurrency) -> bool:
        """Learn from what runs at once. Return whether that disproves an inferred limit."""
        self.peak = Concurrency(max(self.peak.allocations, running.allocations), max(self.peak.width, running.width))
        # The user's other jobs must have taken part of what is allowed when the limit was inferred.
        is_disproved = running.allocations > self.max_jobs or running.width > self.max_width
        if is_disproved:
            self.max_jobs = self.max_width = math.inf
        return is_disproved

    def infer_limit(self, now: float, max_jobs: float, max_width: float) -> bool:
        """Note a limit on what runs at once. Return whether it is lower than was known."""
        self._last_limited_at = now
        self._first_limited_at = min(self._first_limited_at, now)
        is_lower = max_jobs < self.max_jobs or max_width < self.max_width
        self.max_jobs = min(max_jobs, self.max_jobs)
        self.max_width = min(max_width, self.max_width)
        return is_lower

    def confirm_limit(self, now: float) -> None:
        self._last_limited_at = now

    def set_pends_at_limit(self, pends_at_limit: bool) -> None:
        self.pends_at_limit = pends_at_limit

    def set_full(self, is_full: bool) -> None:
        self.is_full = is_full

    def max_concurrency(self, shapes: Collection[Shape] = ()) -> Concurrency:
        """Return how much may run at once, by the published and the inferred limits together."""
        limits = self.limits
        width = _width_within(limits.user, self.nodeset, shapes)
        width = max(min(self.max_width, width), self.peak.width)
        allocations = min(self.max_jobs, limits.running_jobs, limits.submitted_jobs)
        return Concurrency(max(allocations, self.peak.allocations, 1), min(width, self.nodeset.capacity))

    # Refusals

    def close(self, reason: str, now: float) -> None:
        self.closed_because = reason
        self._closed_until = now + INFERENCE_LIFETIME

    def note_refusal(self, allocation: Allocation, now: float) -> float:
        """Return for how many seconds submissions have been refused without a break."""
        if not self._streak or allocation.submitted_at > self.next_submission_at + REFUSAL_TIMEOUT:
            self._streak = RefusalStreak(now, dict(self.inferred.refused))
        self._streak.specs.add(allocation.spec)
        self.next_submission_at = now
        return now - self._streak.since

    def note_reduction(self, dimension: Dimension) -> None:
        if self._streak:
            self._streak.last_reduced = dimension

    def pause_until(self, time: float) -> None:
        self.next_submission_at = time

    def delay_submission(self, seconds: float) -> None:
        self.next_submission_at += seconds

    def end_refusals(self, accepted: AllocationSpec | None) -> bool:
        """Undo the streak's reductions that are not known to help. Return whether requests must be planned anew.

        Only the last reduction can be known to help, and only if it led to the `accepted` request.
        If that very request was refused before, its size was never the cause.
        """
        streak = self._streak
        self._streak = None
        if not streak or not streak.last_reduced:
            return False
        refused = dict(streak.refused_before)
        has_helped = accepted is not None and accepted not in streak.specs
        if has_helped and streak.last_reduced in self.inferred.refused:
            refused[streak.last_reduced] = self.inferred.refused[streak.last_reduced]
        if refused == self.inferred.refused and not self.inferred.is_guessing:
            return False
        self.inferred.reset_to(refused)
        return True

    # Allocations that end before they run a job

    @property
    def is_broken(self) -> bool:
        return self._failed_starts >= MAX_FAILED_STARTS

    def note_failed_start(self, allocation: Allocation, was_taken_away: bool, now: float) -> None:
        self.last_failure = allocation
        self.failed_in_a_row += 1
        if allocation.queued_at < self._next_try_from:
            return  # This allocation may have started before the last failure, and fallen to the same fault.
        self._next_try_from = now
        self._failed_starts += TAKEN_AWAY_WEIGHT if was_taken_away else 1
        if MAX_FAILED_STARTS - 1 <= self._failed_starts < MAX_FAILED_STARTS:
            self._next_try_from = self.next_submission_at = now + OUTAGE_DURATION

    def note_job_started(self) -> None:
        self.failed_in_a_row = 0
        self._failed_starts = 0

    # For the planner, and for a later Snakemake

    def estimate(
        self, allocations: Sequence[Allocation], unfinished: Mapping[Shape, int], config: PlannerConfig, now: float
    ) -> QueueEstimate:
        """Sum the queue up for the planner. `unfinished` counts the jobs of each shape that are yet to end."""
        limits = replace(self.limits, seconds=min(self.limits.seconds, self.inferred.max_time))
        concurrency = self.max_concurrency(unfinished)
        capped_width = _width_within(
            (config.max_gpus or math.inf, config.max_cpus or math.inf, math.inf), self.nodeset, unfinished
        )
        capped_allocations = config.max_allocations if self.nodeset.node.gpus else None
        demand = _demand(unfinished, concurrency.width)
        pending = [allocation for allocation in allocations if allocation.stage is Stage.PENDING]
        unstarted = [one for one in allocations if one.stage in BEFORE_START and not one.has_begun]
        stalled_for = max((now - request.stage_since for request in unstarted), default=0)
        if self._streak and unstarted:
            stalled_for = max(stalled_for, now - self._streak.since)
        expected_start = min((request.expected_at - now for request in pending if request.expected_at), default=0)
        expected_start = min(max(expected_start, 0), MAX_WAIT)
        # While our own allocations run here, a request may wait only for those, and the planner counts their work.
        has_running = any(allocation.has_begun for allocation in allocations)
        return QueueEstimate(
            wait=self._wait(pending, now),
            crowded=self.is_crowded,
            max_jobs=min(concurrency.allocations, capped_allocations or math.inf),
            max_width=min(concurrency.width, capped_width),
            limits=limits,
            affordable=times_in(each(min, limits.budget, limits.booked_time), demand),
            widest=self.inferred.max_width,
            is_tight=self.inferred.is_tight,
            broken=self.is_broken,
            width=self.planned_width,
            balance=reduce(Balance.plus, (allocation.balance(now) for allocation in allocations), self._balance),
            is_at_limit=self.pends_at_limit or self.is_full,
            needs_probe=min(self.max_width, self.max_jobs, capped_width, capped_allocations or math.inf) < math.inf,
            is_slow=self.is_crowded or self.pends_at_limit or self.is_full or stalled_for > SLOW_AFTER,
            has_started=self._has_started,
            is_filled_by_us=sum(one.width for one in allocations if one.has_begun) >= self.nodeset.capacity,
            expected_start=0 if has_running else expected_start,
            min_wait=0 if has_running else max(stalled_for, PART_OF_EXPECTED_START * expected_start),
        )

    def _wait(self, pending: Sequence[Allocation], now: float) -> Duration:
        ages = [self._wait_of(allocation, now) for allocation in pending if not allocation.has_skewed_wait]
        if self.is_crowded and not self.waits and not self._earlier_waits:
            # Only the oldest request says anything yet. Many new ones would make the queue look quick.
            ages = [max([self._withdrawn_after, *ages])]
        evidence = Evidence.of(latest(self._earlier_waits, self.waits), ages)
        if evidence.ends:
            longest = MAX_WAIT
        elif self.is_crowded:
            longest = max(4 * evidence.longest, FIRST_WAIT_AMONG_OTHER_USERS)
        else:
            longest = max(4 * evidence.longest, FIRST_WAIT)
        return Duration(evidence, 1, 1, longest)

    @property
    def saved_name(self) -> str:
        """The name by which another process finds this queue's limits."""
        nodeset = self.nodeset
        parts = [
            nodeset.queue_name,
            nodeset.options.account or "",
            nodeset.options.constraint or "",
            "gpus" if nodeset.node.gpus else "cpus",
            "solo" if nodeset.solo else "packed",
        ]
        return "/".join(parts)

    def saved_limits(self) -> SavedLimits | None:
        if not self.inferred.refused and math.isinf(self.max_jobs) and math.isinf(self.max_width):
            return None
        return SavedLimits(
            queue=self.saved_name,
            refused=dict(self.inferred.refused),
            enough_time=_finite(self.inferred.enough_time),
            is_guessing=self.inferred.is_guessing,
            max_jobs=_finite(self.max_jobs),
            max_width=_finite(self.max_width),
        )

    def restore(self, saved: SavedLimits, now: float) -> None:
        self.inferred.restore(saved, now)
        if saved.max_jobs or saved.max_width:
            self.infer_limit(now, saved.max_jobs or math.inf, saved.max_width or math.inf)


def _width_within(allowed: Amounts, nodeset: NodeSet, shapes: Collection[Shape]) -> float:
    """Return the most width that jobs of these shapes can have within so many GPUs, CPUs and megabytes."""
    max_gpus, max_cpus, _ = allowed
    # A limit on CPUs or memory allows the most width when the leanest jobs fill it.
    with_leanest = max((times_in(allowed, shape.need) * shape.weight for shape in shapes), default=math.inf)
    width = min(with_leanest, max_gpus if nodeset.node.gpus else max_cpus)
    return width if math.isinf(width) else max(int(width + EPSILON), 1)


def _finite(number: float) -> float | None:
    return None if math.isinf(number) else number


def _demand(unfinished: Mapping[Shape, int], max_width: float) -> list[float]:
    """Return the GPUs, CPUs and memory that the unfinished jobs would hold if they filled `max_width`."""
    width = sum(count * shape.weight for shape, count in unfinished.items())
    if not width:
        return [0, 0, 0]
    return [min(width, max_width) * amount for amount in need_per_width(unfinished.items())]


class Queues:
    """All queues. Each is made when a node set is first looked up."""

    def __init__(self, turn: Turn, earlier_waits: Mapping[str, Sequence[float]]) -> None:
        self._turn = turn
        self._earlier_waits = earlier_waits
        self._queues: dict[NodeSet, QueueState] = {}
        self._restored: dict[str, SavedLimits] = {}
        self._restored_at = -math.inf
        # These partitions have turned out to refuse any request for memory. The key is a `cluster_and_partition`.
        self._default_memory: dict[object, DefaultMemory] = {}

    def __iter__(self) -> Iterator[QueueState]:
        return iter(self._queues.values())

    def __len__(self) -> int:
        return len(self._queues)

    def of(self, nodeset: NodeSet) -> QueueState:
        if nodeset not in self._queues:
            queue = QueueState(nodeset, self._earlier_waits.get(nodeset.queue_name, ()))
            queue.set_published_limits(self.default_memory(nodeset).bounding(queue.limits))
            self._restore(queue)
            self._queues[nodeset] = queue
        return self._queues[nodeset]

    def add_for(self, job_class: JobClass) -> None:
        """Make the queues of all the places of a job."""
        for place in job_class.places:
            self.of(place.nodeset)

    def is_tight(self, nodeset: NodeSet) -> bool:
        """Whether requests go without padding. A queue that only stands by is not made for this question."""
        return (nodeset in self._queues or bool(self._restored)) and self.of(nodeset).inferred.is_tight

    def why_closed(self, nodeset: NodeSet) -> str:
        queue = self._queues.get(nodeset)
        return queue.closed_because if queue else ""

    def without_closed(self, job_class: JobClass) -> JobClass:
        """Return the class without the places that are closed. If all are, it tries them again."""
        if len(job_class.candidates) == 1:
            return job_class
        candidates = tuple(one for one in job_class.candidates if not self.why_closed(one.nodeset))
        return job_class.narrowed(candidates or job_class.candidates, job_class.needs_full_time)

    def served_by(self, allocation: Allocation) -> Iterable[QueueState]:
        if self._turn.config.is_single_allocation:
            return self._queues.values()
        return [self.of(allocation.nodeset)]

    def default_memory(self, nodeset: NodeSet) -> DefaultMemory:
        return self._default_memory.get(nodeset.cluster_and_partition, DefaultMemory())

    def set_default_memory(self, nodeset: NodeSet, memory: DefaultMemory) -> None:
        self._default_memory[nodeset.cluster_and_partition] = memory
        for queue in self:
            if queue.nodeset.cluster_and_partition == nodeset.cluster_and_partition:
                queue.set_published_limits(memory.bounding(queue.limits))

    def saved_limits(self) -> tuple[SavedLimits, ...]:
        saved = []
        for queue in self:
            limits = queue.saved_limits()
            restored = self._restored.get(queue.saved_name)
            if restored and limits == structs.replace(restored, as_of=None):
                saved.append(restored)  # This run has added nothing, so the limits keep their age.
            elif limits:
                saved.append(limits)
        return tuple(saved)

    def restore(self, limits: Iterable[SavedLimits]) -> None:
        """Start from what an earlier Snakemake inferred, also in queues that are made later."""
        self._restored = {saved.queue: saved for saved in limits}
        self._restored_at = self._turn.now
        for queue in self:
            self._restore(queue)

    def _restore(self, queue: QueueState) -> None:
        if queue.saved_name in self._restored:
            queue.restore(self._restored[queue.saved_name], self._restored_at)
            queue.expire(self._turn.now)
