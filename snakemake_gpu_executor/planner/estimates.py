"""How long jobs run and requests wait, as distributions."""

import bisect
import math
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from snakemake_gpu_executor.model.job import JobClass

SAMPLES = 8
# Before any run has ended, a job is as likely to take any order of magnitude between this and its limit.
MIN_OF_DECLARED = 1 / 50
MIN_UNDECLARED = 10.0
UNLIMITED_RUN = 86400.0
LOCAL_RUN = 60.0  # Snakemake's local jobs end unseen, so they never teach us better


@dataclass(frozen=True)
class Evidence:
    """Kaplan and Meier's estimate. One more case than was seen is taken to outlast all the others."""

    ends: tuple[float, ...] = ()
    outlasting: tuple[float, ...] = (1.0,)  # the share that outlasts none of the ends, the first, and so on
    longest: float = 0.0  # how long that last share is known to take

    @staticmethod
    def of(ended: Iterable[float], going_on: Iterable[float]) -> "Evidence":
        """What is still going on counts too, since the first to end are the short ones."""
        ends, ages = sorted(ended), sorted(going_on)
        outlasting = [1.0]
        for index, end in enumerate(ends):
            at_risk = 1 + len(ends) - index + len(ages) - bisect.bisect_left(ages, end)
            outlasting.append(outlasting[-1] * (1 - 1 / at_risk))
        last = ends[-1] if ends else 0.0
        beyond = ages[bisect.bisect(ages, last) :]
        return Evidence(tuple(ends), tuple(outlasting), statistics.median(beyond) if beyond else last)


class Duration:
    """The evidence times a scale, and from where it ends a heavy tail up to a limit."""

    def __init__(self, evidence: Evidence, scale: float, least: float, limit: float) -> None:
        self._evidence, self._scale, self._limit = evidence, scale, limit
        self.is_guess = not evidence.ends
        self._tail_from = min(max(evidence.longest * scale, least if self.is_guess else 0.01), 0.999 * limit)
        # Pareto's tail, whose exponent of almost 0 makes the guess uniform in the logarithm.
        self._exponent = 0.001 if self.is_guess else 1.0
        self._cut = math.pow(self._tail_from / limit, self._exponent)

    def exceeds(self, seconds: float) -> float:
        evidence = self._evidence
        if seconds <= self._tail_from:
            return evidence.outlasting[bisect.bisect(evidence.ends, seconds / self._scale)]
        beyond = math.pow(self._tail_from / seconds, self._exponent)
        return evidence.outlasting[-1] * max(beyond - self._cut, 0) / (1 - self._cut)

    def samples(self, count: int = SAMPLES, elapsed: float = 0.0) -> list[float]:
        """Equally likely values of the time that is left, shortest first."""
        share = self.exceeds(elapsed)
        lengths = (self._exceeded_by(share * (count - index - 0.5) / count) for index in range(count))
        return [max(length - elapsed, elapsed / 100) for length in lengths]

    def left(self, elapsed: float) -> float:
        return sum(self.samples(SAMPLES, elapsed)) / SAMPLES

    @cached_property
    def mean(self) -> float:
        return self.left(0.0)

    @cached_property
    def median(self) -> float:
        return self._exceeded_by(0.5)

    @cached_property
    def spread(self) -> float:
        """The deviation over the mean, up to 1."""
        return min(math.dist(self.samples(), [self.mean] * SAMPLES) / math.sqrt(SAMPLES) / max(self.mean, 0.01), 1)

    def _exceeded_by(self, share: float) -> float:
        evidence = self._evidence
        if share >= evidence.outlasting[-1]:
            index = bisect.bisect_left(evidence.outlasting, -share, lo=1, key=float.__neg__)
            return min(max(evidence.ends[index - 1] * self._scale, 0.01), self._limit)
        beyond = self._cut + (1 - self._cut) * share / evidence.outlasting[-1]
        return float(self._tail_from / beyond ** (1 / self._exponent))


class Runtimes(dict[JobClass, Duration]):
    """Each kind's runtime, worked out when it is first looked up."""

    def __init__(self, evidence: Mapping[tuple[str, str], Evidence]) -> None:
        self._evidence = evidence

    def __missing__(self, job_class: JobClass) -> Duration:
        least, limit = MIN_UNDECLARED, UNLIMITED_RUN if math.isinf(job_class.limit) else job_class.limit
        if job_class.runtime:
            least = job_class.runtime * MIN_OF_DECLARED
        elif job_class.is_local:
            least, limit = LOCAL_RUN * MIN_OF_DECLARED, LOCAL_RUN
        basis, scale = job_class.scales[0]
        self[job_class] = duration = Duration(
            self._evidence.get((job_class.rule, basis), Evidence()), scale, least, limit
        )
        return duration
