"""What a site lets one user have, as numbers."""

import enum
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace

from snakemake_gpu_executor.model.units import format_duration, plural

Amounts = tuple[float, float, float]  # GPUs, CPUs and megabytes, over all nodes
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
    """They bound packing, and never refuse a job: a submit filter may move it to where others hold."""

    seconds: float = math.inf
    running_jobs: float = math.inf
    submitted_jobs: float = math.inf
    steps: float = math.inf  # in one allocation
    least: Amounts = (0, 0, 0)  # for each job
    job: Amounts = ANY
    user: Amounts = ANY  # at once
    # These are amounts times seconds.
    job_time: Amounts = ANY
    booked_time: Amounts = ANY  # that all running jobs have left
    budget: Amounts = ANY  # what is left of it, which running jobs must not be able to overdraw
    # The figures above are the tightest of these.
    sources: tuple[ScopedLimits, ...] = field(default=(), compare=False)

    @property
    def largest(self) -> Amounts:
        return each(min, self.job, self.user)

    def longest(self, amounts: Sequence[float]) -> float:
        """For one job of this size."""
        return min(self.seconds, times_in(each(min, self.job_time, self.booked_time, self.budget), amounts))

    def hold(self, amounts: Sequence[float], seconds: float) -> bool:
        return times_in(self.largest, amounts) >= 1 and seconds <= self.longest(amounts)

    def admit(self, amounts: Sequence[float], seconds: float) -> bool:
        is_enough = all(have >= least for have, least in zip(amounts, self.least, strict=True))
        return is_enough and self.hold(amounts, seconds) and min(self.running_jobs, self.submitted_jobs) > 0

    def or_else(self, other: "Limits") -> "Limits":
        """For a job that may run under either."""
        common = tuple(source for source in self.sources if source in other.sources)
        pairs = {f.name: (getattr(self, f.name), getattr(other, f.name)) for f in fields(self) if f.compare}
        looser = {name: each(max, *pair) if isinstance(pair[0], tuple) else max(pair) for name, pair in pairs.items()}
        return replace(Limits(**looser), least=each(min, self.least, other.least), sources=common)  # type: ignore[arg-type]

    def in_words(self) -> Iterator[str]:
        if self.seconds < math.inf:
            yield f"{format_duration(self.seconds)} for each job"
        counts = {"running job": self.running_jobs, "submitted job": self.submitted_jobs, "step": self.steps}
        yield from (plural(count, noun) for noun, count in counts.items() if count < math.inf)
        yield from (f"at least {words} for each job" for words in _named(each(lambda n: n or math.inf, self.least)))
        for amounts, scope in ((self.job, "for each job"), (self.user, "at once")):
            yield from (f"{words} {scope}" for words in _named(amounts))
        for amounts, scope in ((self.job_time, "for each job"), (self.booked_time, "at once"), (self.budget, "left")):
            yield from (f"{words} {scope}" for words in _named(each(lambda n: n / 60, amounts), "-minute"))


NO_LIMITS = Limits()


def each(combine: Callable[..., float], *amounts: Sequence[float]) -> Amounts:
    gpus, cpus, mem_mb = map(combine, *amounts)
    return gpus, cpus, mem_mb


def times_in(most: Sequence[float], amounts: Sequence[float]) -> float:
    """How often `amounts` goes into `most`."""
    return min((limit / amount for limit, amount in zip(most, amounts, strict=True) if amount), default=math.inf)


def _named(amounts: Amounts, suffix: str = "") -> Iterator[str]:
    for amount, noun in zip(amounts, ("GPU", "CPU", "MB"), strict=True):
        if amount < math.inf:
            yield f"{int(amount)} {noun}{suffix}" + "s" * (int(amount) != 1 and noun + suffix != "MB")
