"""What the run has learned of the scheduler's queue for each node set. What it only inferred expires."""

import math
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from snakemake_gpu_executor.model.allocation import Allocation
from snakemake_gpu_executor.model.limits import Amounts, Limits, each, times_in
from snakemake_gpu_executor.model.scheduling import AllocationSpec
from snakemake_gpu_executor.model.shapes import NodeSet, Shape
from snakemake_gpu_executor.planner.estimates import Duration, Evidence
from snakemake_gpu_executor.planner.room import EPSILON
from snakemake_gpu_executor.planner.snapshot import QueueEstimate
from snakemake_gpu_executor.pool.concessions import Concession, InferredLimits
from snakemake_gpu_executor.pool.experience import latest

MAX_WAITS = 64
FIRST_TRUST = 300.0
# Before any request has started, it may wait a few times what it has, or among other users for hours.
FIRST_WAIT, CROWDED_WAIT, LONGEST_WAIT = 10.0, 7200.0, 7 * 86400.0
INFERENCES_LAST = 3600.0
MAX_FAILED_STARTS = 3
FAILURES_LAST = 30.0  # on an idle cluster, any number of starts can fail within one short outage


@dataclass
class Refusals:
    """Submissions that failed one after the other."""

    since: float
    before: dict[Concession, float]  # what had been conceded
    specs: set[AllocationSpec] = field(default_factory=set)
    latest: Concession | None = None


@dataclass(eq=False)
class QueueState:
    nodeset: NodeSet
    earlier_waits: Sequence[float] = ()
    waits: deque[float] = field(default_factory=lambda: deque(maxlen=MAX_WAITS))
    crowded: bool = False
    max_jobs: float = math.inf
    max_width: float = math.inf
    limited_at: float = -math.inf  # when a limit last kept a request pending
    limited_since: float = math.inf  # when one first did
    peak: tuple[int, int] = (0, 0)  # the most allocations, and the most width, that ran at once
    width: int = 1
    limits: Limits = field(init=False)  # as published, less what the run has spent
    is_held_up: bool = False  # a limit keeps a request pending
    is_full: bool = False  # a limit keeps one from being submitted
    inferred: InferredLimits = field(default_factory=InferredLimits)
    refusals: Refusals | None = None
    not_before: float = -math.inf  # for its next submission
    failed_starts: float = 0
    next_trial_from: float = -math.inf
    last_failure: Allocation | None = None

    def __post_init__(self) -> None:
        self.limits = self.nodeset.limits

    @property
    def is_broken(self) -> bool:
        return self.failed_starts >= MAX_FAILED_STARTS

    def expire(self, now: float) -> None:
        if now > self.inferred.end:
            self.inferred = InferredLimits(revision=self.inferred.revision + 1)
        # The user's other jobs may have filled the limit, so it is trusted for as long again as it has been seen.
        if now > self.limited_at + min(max(self.limited_at - self.limited_since, FIRST_TRUST), INFERENCES_LAST):
            self.max_jobs = self.max_width = math.inf
        if self.is_broken and now > self.next_trial_from + INFERENCES_LAST:
            self.failed_starts = MAX_FAILED_STARTS - 1

    def spend(self, amounts: Amounts, seconds: float) -> None:
        budget = each(lambda left, amount: max(left - amount * seconds, 0), self.limits.budget, amounts)
        self.limits = replace(self.limits, budget=budget)

    def settle_concessions(self, now: float) -> None:
        """Their time runs only once they have helped or failed, since a queue may take hours to say which."""
        self.inferred.end = min(self.inferred.end, now + INFERENCES_LAST)

    def note_failed_start(self, allocation: Allocation, was_taken_away: bool, now: float) -> None:
        """Only one that was still to start after the last failure is a new trial. The others fell with that one."""
        self.last_failure = allocation
        if allocation.queued_at >= self.next_trial_from:
            self.next_trial_from = now
            # Cancelling is usually an accident, but a site that always does it must not cause a loop.
            self.failed_starts += 0.25 if was_taken_away else 1
            if MAX_FAILED_STARTS - 1 <= self.failed_starts < MAX_FAILED_STARTS:  # the next trial may be the last
                self.next_trial_from = self.not_before = now + FAILURES_LAST

    def waited(self, allocation: Allocation, now: float) -> float:
        """As a request for one job would have."""
        return (now - allocation.stage_since) / (allocation.bulk if self.crowded else 1)

    def estimate(self, pending: Sequence[Allocation], unfinished: Mapping[Shape, int], now: float) -> QueueEstimate:
        ages = [self.waited(allocation, now) for allocation in pending if not allocation.was_held_up]
        evidence = Evidence.of(latest(self.earlier_waits, self.waits), ages)
        guess = max(4 * evidence.longest, CROWDED_WAIT if self.crowded else FIRST_WAIT)
        wait = Duration(evidence, 1, 1, LONGEST_WAIT if evidence.ends else guess)
        limits = replace(self.limits, seconds=min(self.limits.seconds, self.inferred.longest))
        max_jobs, max_width = self.at_once(unfinished)
        weight = sum(count * shape.weight for shape, count in unfinished.items())
        part = min(max_width / weight, 1) if weight else 0
        demand = [part * sum(n * shape.need[index] for shape, n in unfinished.items()) for index in range(3)]
        return QueueEstimate(
            wait=wait,
            crowded=self.crowded,
            max_jobs=max_jobs,
            max_width=max_width,
            limits=limits,
            affordable=times_in(each(min, limits.budget, limits.booked_time), demand),
            widest=self.inferred.widest,
            is_tight=self.inferred.is_tight,
            broken=self.is_broken,
            width=self.width,
            is_at_limit=self.is_held_up or self.is_full,
            is_inferred=self.max_width < math.inf and not self.is_broken,
        )

    def at_once(self, shapes: Collection[Shape] = ()) -> tuple[float, float]:
        """The most allocations, and the most width. What has run at once is allowed, whatever we have read."""
        limits, (jobs, width) = self.limits, self.peak
        # A limit on CPUs or memory comes to the most width with the leanest jobs.
        leanest = max((times_in(limits.user, shape.need) * shape.weight for shape in shapes), default=math.inf)
        allowed = min(leanest, limits.user[0 if self.nodeset.node.gpus else 1])
        allowed = allowed if math.isinf(allowed) else max(int(allowed + EPSILON), 1)
        max_jobs = min(self.max_jobs, limits.running_jobs, limits.submitted_jobs)
        return max(max_jobs, jobs, 1), min(max(min(self.max_width, allowed), width), self.nodeset.capacity)
