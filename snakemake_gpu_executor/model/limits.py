"""What a site lets one user have, as numbers. Infinity means that no limit is known."""

import enum
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

from snakemake_gpu_executor.model.units import format_duration, plural

# GPUs, CPUs and megabytes, over all nodes.
Amounts = tuple[float, float, float]
ANY: Amounts = (math.inf, math.inf, math.inf)


class Scope(enum.StrEnum):
    """Whose jobs a limit counts."""

    USER = "user"  # The user's jobs, wherever they run.
    ACCOUNT = "account"  # The jobs that are charged to one account or project.
    QOS = "QOS"  # The jobs under one QOS, which several partitions may have in common.
    PARTITION = "partition"  # The jobs in one partition or queue.


@dataclass(frozen=True)
class ScopedLimits:
    """The limits that one source sets. Partitions that list the same scope and name draw on the same allowance."""

    scope: Scope
    name: str
    limits: "Limits"


@dataclass(frozen=True)
class Limits:
    """The limits that hold in one place. A "job" here is the scheduler's, and so one allocation.

    Limits bound packing, but the plugin refuses no job for them: a submit filter may
    move the job to where other limits hold.
    """

    seconds: float = math.inf  # The wall time of each job.
    running_jobs: float = math.inf
    submitted_jobs: float = math.inf  # Running and pending together.
    steps: float = math.inf  # In one job.
    least: Amounts = (0, 0, 0)  # What each job must ask for.
    job: Amounts = ANY  # What each job may have.
    user: Amounts = ANY  # What all running jobs may have at once.

    # The next three are amounts times seconds.
    job_time: Amounts = ANY  # For each job.
    booked_time: Amounts = ANY  # For the time that all running jobs have left.
    budget: Amounts = ANY  # What is left of a budget. Running jobs must not be able to overdraw it.

    # These say where the figures above come from. A back end may list a source whose figure it applies elsewhere.
    sources: tuple[ScopedLimits, ...] = field(default=(), compare=False)

    @property
    def largest(self) -> Amounts:
        """The most that one job can have, if the user runs no other."""
        return each(min, self.job, self.user)

    def longest(self, amounts: Sequence[float]) -> float:
        """Return the longest wall time for one job of this size."""
        max_amount_seconds = each(min, self.job_time, self.booked_time, self.budget)
        return min(self.seconds, times_in(max_amount_seconds, amounts))

    def hold(self, amounts: Sequence[float], seconds: float) -> bool:
        """Return whether such a job is neither too large nor too long."""
        return times_in(self.largest, amounts) >= 1 and seconds <= self.longest(amounts)

    def admit(self, amounts: Sequence[float], seconds: float) -> bool:
        """Return whether such a job could run: as `hold`, but it must not be too small, and jobs must be allowed."""
        is_large_enough = all(amount >= minimum for amount, minimum in zip(amounts, self.least, strict=True))
        allows_jobs = min(self.running_jobs, self.submitted_jobs) > 0
        return is_large_enough and allows_jobs and self.hold(amounts, seconds)

    def or_else(self, other: "Limits") -> "Limits":
        """Return the limits for a job that may run under either: the looser of each figure."""
        return Limits(
            seconds=max(self.seconds, other.seconds),
            running_jobs=max(self.running_jobs, other.running_jobs),
            submitted_jobs=max(self.submitted_jobs, other.submitted_jobs),
            steps=max(self.steps, other.steps),
            least=each(min, self.least, other.least),
            job=each(max, self.job, other.job),
            user=each(max, self.user, other.user),
            job_time=each(max, self.job_time, other.job_time),
            booked_time=each(max, self.booked_time, other.booked_time),
            budget=each(max, self.budget, other.budget),
            sources=tuple(source for source in self.sources if source in other.sources),
        )

    def less(
        self, sources: Sequence[ScopedLimits], running_jobs: int, submitted_jobs: int, amounts: Sequence[float]
    ) -> "Limits":
        """Return what is left beside other jobs of the user's, which count against these sources."""
        counted = {(source.scope, source.name) for source in sources}
        left = replace(self, sources=())
        for source in self.sources:
            limits = source.limits
            if (source.scope, source.name) in counted:
                limits = replace(
                    limits,
                    running_jobs=max(limits.running_jobs - running_jobs, 0),
                    submitted_jobs=max(limits.submitted_jobs - submitted_jobs, 0),
                    user=each(lambda limit, amount: max(limit - amount, 0), limits.user, amounts),
                )
                left = replace(
                    left,
                    running_jobs=min(left.running_jobs, limits.running_jobs),
                    submitted_jobs=min(left.submitted_jobs, limits.submitted_jobs),
                    user=each(min, left.user, limits.user),
                )
            left = replace(left, sources=(*left.sources, replace(source, limits=limits)))
        return left

    def in_words(self) -> Iterator[str]:
        """Yield a phrase for each limit that is set, such as "8 GPUs at once"."""
        if self.seconds < math.inf:
            yield f"{format_duration(self.seconds)} for each job"
        counts = {
            "running job": self.running_jobs,
            "submitted job": self.submitted_jobs,
            "step": self.steps,
        }
        for noun, count in counts.items():
            if count < math.inf:
                yield plural(count, noun)
        # A minimum of 0 is not set, and `_phrases` leaves out what is infinite.
        minimums = each(lambda minimum: minimum or math.inf, self.least)
        yield from _phrases("at least {} for each job", minimums)
        yield from _phrases("{} for each job", self.job)
        yield from _phrases("{} at once", self.user)
        yield from _phrases_in_minutes("{} for each job", self.job_time)
        yield from _phrases_in_minutes("{} at once", self.booked_time)
        yield from _phrases_in_minutes("{} left", self.budget)

    def in_words_by_source(self) -> Iterator[str]:
        """Yield a line for each source that sets a limit, such as "QOS normal: 4 running jobs, 8 GPUs at once"."""
        for source in self.sources:
            phrases = ", ".join(source.limits.in_words())
            if phrases:
                label = f"{source.scope} {source.name}".strip()
                yield f"{label}: {phrases}"


NO_LIMITS = Limits()


def across(partitions: Sequence[Limits]) -> Limits:
    """Return the limits for requests that may start in any of several partitions.

    What may run at once adds up, except where the partitions draw on one allowance.
    """
    if len(partitions) == 1:
        return partitions[0]

    def total(figure: Callable[[Limits], float]) -> float:
        bounds = [sum(map(figure, partitions))]
        for source in {source for limits in partitions for source in limits.sources}:
            others = (limits for limits in partitions if source not in limits.sources)
            bounds.append(figure(source.limits) + sum(map(figure, others)))
        return min(bounds)

    return replace(
        reduce(Limits.or_else, partitions),
        running_jobs=total(lambda limits: limits.running_jobs),
        # A larger request could start in only some of the partitions.
        job=each(min, *(limits.largest for limits in partitions)),
        user=(
            total(lambda limits: limits.user[0]),
            total(lambda limits: limits.user[1]),
            total(lambda limits: limits.user[2]),
        ),
    )


def each(combine: Callable[..., float], *amounts: Sequence[float]) -> Amounts:
    """Apply `combine` to the GPUs of all arguments, then to their CPUs, and then to their memory."""
    gpus, cpus, mem_mb = map(combine, *amounts)
    return gpus, cpus, mem_mb


def times_in(limits: Sequence[float], amounts: Sequence[float]) -> float:
    """Return how often `amounts` goes into `limits`, by the resource that runs out first."""
    ratios = (limit / amount for limit, amount in zip(limits, amounts, strict=True) if amount)
    return min(ratios, default=math.inf)


def _phrases(template: str, amounts: Amounts, units: Sequence[str] = ("GPU", "CPU", "MB")) -> Iterator[str]:
    """Yield the template for each finite amount, filled in with a text such as "8 GPUs"."""
    for amount, unit in zip(amounts, units, strict=True):
        if amount < math.inf:
            count = int(amount)
            ending = "" if count == 1 or unit == "MB" else "s"
            yield template.format(f"{count} {unit}{ending}")


def _phrases_in_minutes(template: str, amount_seconds: Amounts) -> Iterator[str]:
    amount_minutes = each(lambda seconds: seconds / 60, amount_seconds)
    return _phrases(template, amount_minutes, ("GPU-minute", "CPU-minute", "MB-minute"))
