"""How long jobs run and requests wait, as distributions.

A distribution is a survival function: for each time, the probability of lasting longer.
It follows the cases that were seen as far as they reach, and a heavy tail from there to the limit.
"""

import bisect
import math
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from snakemake_gpu_executor.model.job import JobClass
from snakemake_gpu_executor.model.speed import SAME_SPEED, Speed

# The most values that stand for one distribution.
SAMPLES = 8

# Before any of a rule's jobs has ended, every order of magnitude is equally likely
# between this part of the declared runtime and all of it.
MIN_OF_DECLARED = 1 / 50

# The lower end of that guess, in seconds, for a job that declares no runtime.
MIN_UNDECLARED = 10.0

# The upper end for a job that has no time limit at all.
UNLIMITED_RUN = 86400.0

# The upper end for Snakemake's local jobs. They end unseen, so the guess is never improved.
LOCAL_RUN = 60.0

# A scale other than the declared runtime is used only once so many jobs have shown that it fits better.
MIN_ENDS_TO_COMPARE = 3

# No estimate is shorter than this many seconds, so that it can be divided by.
MIN_SECONDS = 0.01


@dataclass(frozen=True)
class Evidence:
    """Kaplan and Meier's estimate of a survival function.

    One more case than was seen is taken to outlast all the others. So after ends at 60
    and 70 seconds, the probability of lasting longer falls from 1 to 2/3 and then to 1/3.
    """

    ends: tuple[float, ...] = ()  # The lengths of the cases that have ended, sorted.
    # The probability of lasting longer: before the first end, after it, after the second and so on.
    outlasting: tuple[float, ...] = (1.0,)
    longest: float = 0.0  # How long the cases that outlast all ends are known to take.

    @staticmethod
    def of(ended: Iterable[float], going_on: Iterable[float]) -> "Evidence":
        """Estimate from the lengths of ended cases and the ages of the others.

        The others count too, since the first to end are the short ones.
        """
        ends = sorted(ended)
        ages = sorted(going_on)
        outlasting = [1.0]
        for index, end in enumerate(ends):
            not_ended_yet = len(ends) - index
            older = len(ages) - bisect.bisect_left(ages, end)
            at_risk = 1 + not_ended_yet + older
            outlasting.append(outlasting[-1] * (1 - 1 / at_risk))
        last_end = ends[-1] if ends else 0.0
        beyond_last_end = ages[bisect.bisect(ages, last_end) :]
        longest = statistics.median(beyond_last_end) if beyond_last_end else last_end
        return Evidence(tuple(ends), tuple(outlasting), longest)

    @property
    def median(self) -> float | None:
        """The length by which half of the cases end, or None if they have not been seen to."""
        return next((end for end, left in zip(self.ends, self.outlasting[1:], strict=True) if left <= 0.5), None)

    @cached_property
    def scatter(self) -> float:
        """The standard deviation of the logarithms of the ends, or infinity if there are too few to tell."""
        if len(self.ends) < MIN_ENDS_TO_COMPARE:
            return math.inf
        logarithms = [math.log(end or MIN_SECONDS) for end in self.ends]
        return math.dist(logarithms, [statistics.fmean(logarithms)] * len(logarithms)) / math.sqrt(len(logarithms))


class Duration:
    """A distribution of seconds: the evidence times `scale`, and from where that ends a Pareto tail up to `limit`.

    While no case has ended, the distribution is a guess that begins at `least` or later.
    """

    def __init__(self, evidence: Evidence, scale: float, least: float, limit: float) -> None:
        self._evidence = evidence
        self._scale = scale
        self._limit = limit
        self.is_guess = not evidence.ends
        min_seconds = least if self.is_guess else MIN_SECONDS
        self._tail_from = min(max(evidence.longest * scale, min_seconds), 0.999 * limit)
        # Up to this quantile the distribution rests on what was seen.
        self.known_part = 1.0 if self.is_guess else 1 - evidence.outlasting[-1]
        # An exponent of almost 0 makes the guess uniform in the logarithm.
        self._exponent = 0.001 if self.is_guess else 1.0
        # The part of the tail that lies beyond the limit, and is cut off.
        self._cut = math.pow(self._tail_from / limit, self._exponent)

    def exceeds(self, seconds: float) -> float:
        """Return the probability of lasting longer than this."""
        evidence = self._evidence
        if seconds <= self._tail_from:
            return evidence.outlasting[bisect.bisect(evidence.ends, seconds / self._scale)]
        beyond = math.pow(self._tail_from / seconds, self._exponent)
        return evidence.outlasting[-1] * max(beyond - self._cut, 0) / (1 - self._cut)

    def samples(self, elapsed: float = 0.0) -> list[float]:
        """Return equally likely values of the time that is left after `elapsed`, shortest first."""
        outlasts = self.exceeds(elapsed)
        lengths = (self._exceeded_with(outlasts * (1 - (index + 0.5) / SAMPLES)) for index in range(SAMPLES))
        return [max(length - elapsed, elapsed / 100) for length in lengths]

    def quantile(self, probability: float, elapsed: float = 0.0) -> float:
        """Return the time that is left after `elapsed`, such that less is left with this probability."""
        length = self._exceeded_with(self.exceeds(elapsed) * (1 - probability))
        return max(length - elapsed, elapsed / 100)

    @cached_property
    def mean(self) -> float:
        return statistics.fmean(self.samples())

    @cached_property
    def median(self) -> float:
        return self.quantile(0.5)

    def _exceeded_with(self, probability: float) -> float:
        """Return the time that is exceeded with this probability. This is the inverse of `exceeds`."""
        evidence = self._evidence
        if probability >= evidence.outlasting[-1]:
            # The probabilities fall, and bisect needs values that rise.
            index = bisect.bisect_left(evidence.outlasting, -probability, lo=1, key=float.__neg__)
            return min(max(evidence.ends[index - 1] * self._scale, MIN_SECONDS), self._limit)
        beyond = self._cut + (1 - self._cut) * probability / evidence.outlasting[-1]
        return float(self._tail_from / beyond ** (1 / self._exponent))


def speed_key(job_class: JobClass, in_first_place: bool = False) -> str:
    """Return the key of a rule's speed in a place. It is the same from run to run."""
    reference = job_class.reference.cards
    cards = job_class.nodeset.cards if job_class.on_other_cards and not in_first_place else reference
    return f"{job_class.rule}/{'|'.join(sorted(cards))}/{'|'.join(sorted(reference))}"


def speed_of(job_class: JobClass, speeds: Mapping[str, Speed]) -> Speed:
    """Return the speed in a job's place, with that in its first place as 1."""
    if not job_class.on_other_cards:
        return SAME_SPEED
    return speeds.get(speed_key(job_class), job_class.guessed_speed)


class Runtimes(dict[JobClass, Duration]):
    """Each job class's runtime, worked out when it is first looked up.

    The evidence is keyed by a rule and the name of one of `JobClass.scales`, such as the
    declared runtime, and is in multiples of that. The scale with the least scatter is used.
    The evidence is for the cards of a job's first place, and `speeds` converts it to others.
    """

    def __init__(self, evidence: Mapping[tuple[str, str], Evidence], speeds: Mapping[str, Speed] | None = None) -> None:
        self._evidence = evidence
        self.speeds = speeds or {}

    def speed(self, job_class: JobClass) -> Speed:
        return speed_of(job_class, self.speeds)

    def __missing__(self, job_class: JobClass) -> Duration:
        limit = job_class.declared or job_class.limit
        if math.isinf(limit):
            limit = UNLIMITED_RUN
        if job_class.declared:
            min_guess = job_class.declared * MIN_OF_DECLARED
        elif job_class.is_local:
            min_guess = LOCAL_RUN * MIN_OF_DECLARED
            limit = LOCAL_RUN
        else:
            min_guess = MIN_UNDECLARED
        choices = [(self._evidence.get((job_class.rule, name), Evidence()), scale) for name, scale in job_class.scales]
        evidence, scale = min(choices, key=lambda choice: choice[0].scatter)
        speed = self.speed(job_class).mean
        return self.setdefault(job_class, Duration(evidence, scale / speed, min_guess / speed, limit / speed))
