"""What this run and earlier ones have shown of how long jobs take.

A runtime is kept as a multiple of each of its job's scales (`JobClass.scales`). So a job that
declares twice the time, took twice as long last time or has twice the input is expected
to take twice as long, by whichever of these fits its rule best.
"""

import math
import statistics
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from snakemake_gpu_executor.model.job import Job, PastRuntime
from snakemake_gpu_executor.model.speed import Speed
from snakemake_gpu_executor.planner.estimates import Evidence, Runtimes, speed_of
from snakemake_gpu_executor.pool.speeds import SpeedStats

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
    def __init__(self, earlier_speeds: Mapping[str, Speed]) -> None:
        self._speed_stats = SpeedStats(earlier_speeds)
        self.speeds = self._speed_stats.estimate((), 0)  # These are as of the latest job that has succeeded.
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

    def record(self, job: Job, seconds: float, running: Iterable[Job], now: float) -> None:
        """Learn from a job whose last start has succeeded after these seconds."""
        job_class = job.job_class
        if not job.retries.worked:  # Its earlier starts may have been on other cards.
            self._speed_stats.record(job_class, seconds)
            self.speeds = self._speed_stats.estimate(running, now)
        seconds = self.whole_runtime(job, seconds)
        for name, scale in job_class.scales:
            self._seen[job_class.rule, name].append(seconds / scale)
        self.successes[job_class.rule] += 1

    def whole_runtime(self, job: Job, seconds: float) -> float:
        """Return how long a job would have run in its first place, given the seconds of its latest start."""
        return job.retries.worked + seconds * speed_of(job.job_class, self.speeds).mean

    def estimate(self, running: Iterable[Job], now: float) -> Estimates:
        """Running jobs count too, since the first jobs to end are the short ones."""
        ages = defaultdict(list)
        for job in running:
            age = self.whole_runtime(job, job.age(now))
            for name, scale in job.job_class.scales:
                ages[job.job_class.rule, name].append(age / scale)
        observed = {key: Evidence.of(self._seen.get(key, ()), ages[key]) for key in {*self._seen, *ages}}
        expected = dict(observed)
        for key, earlier in self._earlier.items():
            repeats = (key[0], "remembered")
            if _are_as_before(self._seen.get(repeats, ()), ages[repeats]):
                expected[key] = Evidence.of(latest(earlier, self._seen.get(key, ())), ages[key])
        return Estimates(expected=Runtimes(expected, self.speeds), observed=Runtimes(observed, self.speeds))


def _are_as_before(ended: Sequence[float], ages: Sequence[float]) -> bool:
    """Return whether a rule's jobs bear out its history. The values are multiples of each job's earlier runtime."""
    none_too_short = min(ended, default=1) > 1 / REFUTING_FACTOR
    none_too_long = max([*ended, *ages], default=1) < REFUTING_FACTOR
    return none_too_short and none_too_long


def _even_steps() -> list[float]:
    """Return evenly spaced values from -1 to 1, shuffled so that what `latest` leaves is still spread out."""
    shuffled = (7 * index % REPEAT_SAMPLES for index in range(REPEAT_SAMPLES))
    return [2 * position / (REPEAT_SAMPLES - 1) - 1 for position in shuffled]
