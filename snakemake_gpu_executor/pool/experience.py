"""What this run and earlier ones have shown of runtimes."""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence

from snakemake_gpu_executor.model.job import Job, JobClass, PastRuntime
from snakemake_gpu_executor.planner.estimates import Evidence, Runtimes

MAX_RUNS = 512
# A job is taken to repeat its earlier runtime to within this part, with the weight of so many runs.
REPEATS_WITHIN, REPEATS = 0.2, 24


def latest(earlier: Sequence[float], seen: Sequence[float]) -> list[float]:
    """Each case of this run's displaces one of an earlier run's, which may be stale."""
    return [*earlier[len(seen) :], *seen]


class RuntimeStats:
    def __init__(self) -> None:
        self._earlier: dict[tuple[str, str], list[float]] = {}
        self._seen: defaultdict[tuple[str, str], deque[float]] = defaultdict(lambda: deque(maxlen=MAX_RUNS))
        self.runs: dict[str, int] = {}

    def recall(self, rule: str, runs: Sequence[PastRuntime]) -> None:
        self._earlier[rule, "declared"] = [seconds / declared for seconds, declared in runs if declared]
        self._earlier[rule, "seconds"] = [seconds for seconds, declared in runs if not declared]
        # A job differs from its own earlier run by no more than from its rule's other jobs.
        spread = statistics.pstdev(math.log(seconds + 1) for seconds, _ in runs) if len(runs) > 1 else math.inf
        steps = (2 * (7 * index % REPEATS) / (REPEATS - 1) - 1 for index in range(REPEATS))  # spread out, in any part
        self._earlier[rule, "remembered"] = [1 + step * min(spread, REPEATS_WITHIN) for step in steps]

    def record(self, job_class: JobClass, seconds: float) -> int:
        """Learn from a successful run. Returns how many the rule has had."""
        for basis, scale in job_class.scales:
            self._seen[job_class.rule, basis].append(seconds / scale)
        runs = self.runs[job_class.rule] = self.runs.get(job_class.rule, 0) + 1
        return runs

    def runtimes(self, running: Iterable[Job], now: float) -> Runtimes:
        ages = defaultdict(list)
        for job in running:
            for basis, scale in job.job_class.scales:
                ages[job.job_class.rule, basis].append((now - job.placed_at) / scale)
        ends = {
            key: latest(self._earlier.get(key, ()), self._seen.get(key, ()))
            for key in {*self._earlier, *self._seen, *ages}
        }
        return Runtimes({key: Evidence.of(ended, ages[key]) for key, ended in ends.items()})
