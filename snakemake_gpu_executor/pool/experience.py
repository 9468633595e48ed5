"""What this run and earlier ones have shown of runtimes and queues."""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from snakemake_gpu_executor.model.allocation import Allocation
from snakemake_gpu_executor.model.job import Job, Kind
from snakemake_gpu_executor.model.shapes import NodeSet
from snakemake_gpu_executor.policy.estimates import Duration, Evidence, Runtimes
from snakemake_gpu_executor.policy.snapshot import Concession, QueueEstimate

MOST_RUNS, MOST_WAITS = 512, 64
# A job is taken to repeat its earlier runtime to within this part, with the weight of so many runs.
REPEATS_WITHIN, REPEATS = 0.2, 24
# Before any request has started, it may wait a few times what it has, or among other users for hours.
FIRST_WAIT, CROWDED_WAIT, LONGEST_WAIT = 10.0, 7200.0, 7 * 86400.0
LIMITS_LAST = 3600.0

Run = tuple[float, float | None]  # seconds, and the runtime that was declared


def _latest(earlier: Sequence[float], seen: Sequence[float]) -> list[float]:
    """Each case of this run's displaces one of an earlier run's, which may be stale."""
    return [*earlier[len(seen) :], *seen]


class Experience:
    def __init__(self) -> None:
        self._earlier: dict[tuple[str, str], list[float]] = {}
        self._seen: defaultdict[tuple[str, str], deque[float]] = defaultdict(lambda: deque(maxlen=MOST_RUNS))
        self.runs: dict[str, int] = {}

    def recall(self, rule: str, runs: Sequence[Run]) -> None:
        self._earlier[rule, "declared"] = [seconds / declared for seconds, declared in runs if declared]
        self._earlier[rule, "seconds"] = [seconds for seconds, declared in runs if not declared]
        # A job differs from its own earlier run by no more than from its rule's other jobs.
        spread = statistics.pstdev(math.log(seconds + 1) for seconds, _ in runs) if len(runs) > 1 else math.inf
        steps = (2 * (7 * index % REPEATS) / (REPEATS - 1) - 1 for index in range(REPEATS))  # spread out, in any part
        self._earlier[rule, "remembered"] = [1 + step * min(spread, REPEATS_WITHIN) for step in steps]

    def record(self, kind: Kind, seconds: float) -> int:
        """Learn from a successful run. Returns how many the rule has had."""
        for basis, scale in kind.scales:
            self._seen[kind.rule, basis].append(seconds / scale)
        runs = self.runs[kind.rule] = self.runs.get(kind.rule, 0) + 1
        return runs

    def runtimes(self, running: Iterable[Job], now: float) -> Runtimes:
        ages = defaultdict(list)
        for job in running:
            for basis, scale in job.kind.scales:
                ages[job.rule, basis].append((now - job.placed_at) / scale)
        ends = {
            key: _latest(self._earlier.get(key, ()), self._seen.get(key, ()))
            for key in {*self._earlier, *self._seen, *ages}
        }
        return Runtimes({key: Evidence.of(ended, ages[key]) for key, ended in ends.items()})


@dataclass(eq=False)
class QueueState:
    """What the run has seen of the scheduler's queue for one node set."""

    nodeset: NodeSet
    earlier_waits: Sequence[float] = ()
    waits: deque[float] = field(default_factory=lambda: deque(maxlen=MOST_WAITS))
    crowded: bool = False
    most_jobs: float = math.inf
    most_width: float = math.inf
    limited_at: float = -math.inf  # when a limit last kept a request pending
    peak: tuple[int, int] = (0, 0)  # the most allocations, and the most width, that ran at once
    concessions: set[Concession] = field(default_factory=set)
    width: int = 1
    failed_starts: float = 0
    last_failure: Allocation | None = None

    def waited(self, allocation: Allocation, now: float) -> float:
        """As a request for one job would have."""
        return (now - allocation.stage_since) / (allocation.bulk if self.crowded else 1)

    def estimate(self, pending: Sequence[Allocation], now: float, is_broken: bool) -> QueueEstimate:
        if any(allocation.held_up for allocation in pending):
            self.limited_at = now
        elif now - self.limited_at > LIMITS_LAST:
            self.most_jobs = self.most_width = math.inf
        ages = [self.waited(allocation, now) for allocation in pending if not allocation.was_held_up]
        evidence = Evidence.of(_latest(self.earlier_waits, self.waits), ages)
        guess = max(4 * evidence.longest, CROWDED_WAIT if self.crowded else FIRST_WAIT)
        wait = Duration(evidence, 1, 1, LONGEST_WAIT if evidence.ends else guess)
        most_jobs, most_width = max(self.most_jobs, self.peak[0]), max(self.most_width, self.peak[1])
        return QueueEstimate(
            wait,
            self.crowded,
            most_jobs,
            min(most_width, self.nodeset.capacity),
            frozenset(self.concessions),
            is_broken,
            self.width,
        )
