"""What this run and earlier ones have shown of how long jobs take.

A runtime is kept as a multiple of each of its job's scales (`JobClass.scales`). So a job that
declares twice the time, took twice as long last time or has twice the input is expected
to take twice as long, by whichever of these fits its rule best.
"""

import math
import statistics
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from snakemake_gpu_executor.model.job import Job, JobClass, PastRuntime
from snakemake_gpu_executor.planner.estimates import Evidence, Runtimes

# A rule's estimate rests on at most so many of its latest jobs.
MAX_SAMPLES = 512

# A job is expected to repeat its own earlier runtime to within this part of it.
REPEAT_SPREAD = 0.2
# That expectation weighs as much as so many finished jobs.
REPEAT_SAMPLES = 24

# A rule's history is refuted by one job that takes this many times as long as before, or this many times less.
REFUTING_FACTOR = 2

# A key is a rule and the name of a scale.
Key = tuple[str, str]


def latest(earlier: Sequence[float], seen: Sequence[float]) -> list[float]:
    """Join two lists of samples. Each of this run's displaces one of an earlier run's, which may be stale."""
    return [*earlier[len(seen) :], *seen]


class Estimates(NamedTuple):
    """The runtimes by all that is known, and by this run's jobs alone. See `Snapshot`."""

    expected: Runtimes
    observed: Runtimes


class RuntimeStats:
    def __init__(self) -> None:
        self.successes = Counter[str]()  # The key is the rule.
        self._earlier: dict[Key, list[float]] = {}
        self._seen: defaultdict[Key, deque[float]] = defaultdict(lambda: deque(maxlen=MAX_SAMPLES))

    def recall(self, rule: str, runs: Sequence[PastRuntime]) -> None:
        """Take in the rule's jobs of earlier runs."""
        self._earlier[rule, "declared"] = [seconds / declared for seconds, declared in runs if declared]
        self._earlier[rule, "seconds"] = [seconds for seconds, declared in runs if not declared]
        spread = REPEAT_SPREAD
        if len(runs) > 1:  # A job differs from its own earlier run by no more than from its rule's other jobs.
            spread = min(statistics.pstdev(math.log(seconds + 1) for seconds, _ in runs), spread)
        self._earlier[rule, "remembered"] = [1 + step * spread for step in _even_steps()]

    def record(self, job_class: JobClass, seconds: float) -> None:
        """Learn from a job that has succeeded."""
        for name, scale in job_class.scales:
            self._seen[job_class.rule, name].append(seconds / scale)
        self.successes[job_class.rule] += 1

    def estimate(self, running: Iterable[Job], now: float) -> Estimates:
        """Running jobs count too, since the first jobs to end are the short ones."""
        ages = defaultdict(list)
        for job in running:
            for name, scale in job.job_class.scales:
                ages[job.job_class.rule, name].append(job.age(now) / scale)
        observed = {key: Evidence.of(self._seen.get(key, ()), ages[key]) for key in {*self._seen, *ages}}
        expected = dict(observed)
        for key, earlier in self._earlier.items():
            repeats = (key[0], "remembered")
            if _are_as_before(self._seen.get(repeats, ()), ages[repeats]):
                expected[key] = Evidence.of(latest(earlier, self._seen.get(key, ())), ages[key])
        return Estimates(expected=Runtimes(expected), observed=Runtimes(observed))


def _are_as_before(ended: Sequence[float], ages: Sequence[float]) -> bool:
    """Return whether a rule's jobs bear out its history. The values are multiples of each job's earlier runtime."""
    none_too_short = min(ended, default=1) > 1 / REFUTING_FACTOR
    none_too_long = max([*ended, *ages], default=1) < REFUTING_FACTOR
    return none_too_short and none_too_long


def _even_steps() -> list[float]:
    """Return evenly spaced values from -1 to 1, shuffled so that what `latest` leaves is still spread out."""
    shuffled = (7 * index % REPEAT_SAMPLES for index in range(REPEAT_SAMPLES))
    return [2 * position / (REPEAT_SAMPLES - 1) - 1 for position in shuffled]
