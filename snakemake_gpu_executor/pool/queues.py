"""What the run has learned of the scheduler's queue for each node set. What it only inferred expires."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from snakemake_gpu_executor.model.allocation import Allocation
from snakemake_gpu_executor.model.scheduling import AllocationSpec
from snakemake_gpu_executor.model.shapes import NodeSet
from snakemake_gpu_executor.policy.estimates import Duration, Evidence
from snakemake_gpu_executor.policy.snapshot import Concession, QueueEstimate
from snakemake_gpu_executor.pool.experience import latest

MOST_WAITS = 64
# Before any request has started, it may wait a few times what it has, or among other users for hours.
FIRST_WAIT, CROWDED_WAIT, LONGEST_WAIT = 10.0, 7200.0, 7 * 86400.0
INFERENCES_LAST = 3600.0
MAX_FAILED_STARTS = 3
FAILURES_LAST = 30.0  # on an idle cluster, any number of starts can fail within one short outage


@dataclass
class Refusals:
    """Submissions that failed one after the other, in words that we do not know."""

    since: float
    unchanged_since: float = math.inf  # the first of them after the latest concession
    specs: set[AllocationSpec] = field(default_factory=set)
    concessions: set[Concession] = field(default_factory=set)


@dataclass(eq=False)
class QueueState:
    nodeset: NodeSet
    earlier_waits: Sequence[float] = ()
    waits: deque[float] = field(default_factory=lambda: deque(maxlen=MOST_WAITS))
    crowded: bool = False
    most_jobs: float = math.inf
    most_width: float = math.inf
    limited_at: float = -math.inf  # when a limit last kept a request pending
    peak: tuple[int, int] = (0, 0)  # the most allocations, and the most width, that ran at once
    width: int = 1
    concessions: set[Concession] = field(default_factory=set)
    concessions_end: float = math.inf
    refusals: Refusals | None = None
    not_before: float = -math.inf  # for its next submission
    failed_starts: float = 0
    failing_since: float = 0.0
    failed_at: float = -math.inf
    last_failure: Allocation | None = None

    @property
    def is_broken(self) -> bool:
        return self.failed_starts >= MAX_FAILED_STARTS

    def expire(self, now: float) -> None:
        if now > self.concessions_end:
            self.concessions.clear()
        if self.is_broken and now > self.failed_at + INFERENCES_LAST:
            self.failed_starts = MAX_FAILED_STARTS - 1

    def concede(self, concession: Concession) -> None:
        self.concessions.add(concession)
        self.concessions_end = math.inf

    def settle_concessions(self, now: float) -> None:
        """Their time runs only once they have helped or failed, since a queue may take hours to say which."""
        self.concessions_end = min(self.concessions_end, now + INFERENCES_LAST)

    def note_failed_start(self, allocation: Allocation, was_taken_away: bool, now: float) -> None:
        """Only one that was still to start after the last failure is a new trial. The others fell with that one."""
        self.last_failure = allocation
        if allocation.queued_at >= self.failed_at:
            self.failing_since, self.failed_at = self.failing_since if self.failed_starts else now, now
            # Cancelling is usually an accident, but a site that always does it must not cause a loop.
            self.failed_starts += 0.25 if was_taken_away else 1
            if self.failed_starts >= MAX_FAILED_STARTS - 1 and now < self.failing_since + FAILURES_LAST:
                self.failed_starts, self.not_before = MAX_FAILED_STARTS - 1, self.failing_since + FAILURES_LAST

    def waited(self, allocation: Allocation, now: float) -> float:
        """As a request for one job would have."""
        return (now - allocation.stage_since) / (allocation.bulk if self.crowded else 1)

    def estimate(self, pending: Sequence[Allocation], now: float) -> QueueEstimate:
        if any(allocation.held_up for allocation in pending):
            self.limited_at = now
        elif now - self.limited_at > INFERENCES_LAST:
            self.most_jobs = self.most_width = math.inf
        ages = [self.waited(allocation, now) for allocation in pending if not allocation.was_held_up]
        evidence = Evidence.of(latest(self.earlier_waits, self.waits), ages)
        guess = max(4 * evidence.longest, CROWDED_WAIT if self.crowded else FIRST_WAIT)
        wait = Duration(evidence, 1, 1, LONGEST_WAIT if evidence.ends else guess)
        most_jobs, most_width = max(self.most_jobs, self.peak[0]), max(self.most_width, self.peak[1])
        return QueueEstimate(
            wait,
            self.crowded,
            most_jobs,
            min(most_width, self.nodeset.capacity),
            frozenset(self.concessions),
            self.is_broken,
            self.width,
        )
