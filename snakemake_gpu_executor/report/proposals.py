"""Proposes each rule's `mem_mb` and `runtime` from what its jobs used, and writes them as a Snakemake profile.

Memory and time go through the same steps, so an *amount* is in MB for one and in minutes for the other.

1. All attempts of one job become one `_Usage`.
2. A rule gets no proposal if too few of its jobs were measured, or if the others may need more.
3. The proposal covers every job's amount with a margin. It is a constant, or a line over the size of the inputs.
4. It is dropped if the declared amounts suffice and it would save little.
"""

import hashlib
import math
import shlex
import statistics
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import msgspec

from snakemake_gpu_executor.fit.shape import WORKER_MB
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.results import FailureCause, Outcome
from snakemake_gpu_executor.model.shapes import round_up
from snakemake_gpu_executor.model.units import format_duration, plural, printable
from snakemake_gpu_executor.protocol import versioned
from snakemake_gpu_executor.store.records import JobRecord, RunRecord, StartRecord


class Resource(NamedTuple):
    """A resource that can be proposed."""

    name: str
    margin: float  # A proposal is at least so many times what a job used.
    floor: int  # No proposal is smaller.


# Memory is sampled, so a short job's peak can be missed. A busy file system can delay a job's start by a minute.
MEMORY = Resource("mem_mb", margin=1.5, floor=512)
RUNTIME = Resource("runtime", margin=2, floor=2)

# Suggested sizes are rounded up to one of this many values for each doubling.
ROUNDING_STEPS = 4
# Two amounts or input sizes count as alike unless one is more than this many times the other.
TOLERANCE = 1.1
# A proposal needs so many measured jobs, and they must be this part of the rule's jobs.
MIN_JOBS = 3
MIN_MEASURED_FRACTION = 0.5

# A line needs measurements at so many different input sizes.
MIN_SIZES_FOR_LINE = 5
# The largest input must be so many times the smallest, and the largest amount so many times the smallest.
MIN_SIZE_RATIO = 2
MIN_AMOUNT_RATIO = 1.25
# Smaller inputs, such as files of settings, are unlikely to be the cause of what a job uses.
MIN_LARGEST_INPUT_MB = 10
MIN_CORRELATION = 0.95

# Snakemake's `input.size_mb` counts in these.
_BYTES_PER_MB = 2**20


class Proposal(NamedTuple):
    """What is proposed for one resource of one rule. The fields are the keys in `snakemake-gpu report --json`."""

    rule: str
    resource: str
    value: int | str | None  # A string is an expression for Snakemake. None means that nothing is proposed.
    reason: str  # What the value rests on, or why there is none.
    turns_off: tuple[str, ...] = ()  # These resources would win over the value, so the profile sets them to 0.
    ran_out: bool = False  # A job failed for lack of this resource.
    # What the jobs that succeeded asked for, and would have with the value: GB-hours of memory, or hours of runtime.
    before: float | None = None
    after: float | None = None


class _Usage(NamedTuple):
    """What one job, over all its attempts, shows about one resource."""

    label: str
    input_mb: float | None
    declared: float | None  # This is the first attempt's, since a retry may be given more.
    amount: float  # The job needs at least this much.
    is_measured: bool  # A successful start has shown all that the job needs.
    ran_out: bool
    succeeded: bool
    weight: float  # The amount times this is the job's part of `Proposal.before`.


class _Line(NamedTuple):
    """An amount that grows with the size of the inputs. With a slope of 0 it is a constant."""

    base: int
    slope: float = 0

    def at(self, input_mb: float | None) -> float:
        return self.base + self.slope * (input_mb or 0)

    @property
    def value(self) -> int | str:
        return f"{self.base} + {self.slope} * input.size_mb" if self.slope else self.base


def propose(record: RunRecord, now: float) -> list[Proposal]:
    """Return a proposal of memory and one of runtime for each rule, in the order of their first jobs."""
    jobs_by_rule = defaultdict(list)
    grouped: set[str] = set()
    for job in record.jobs.values():
        if job.is_placeholder:
            continue
        jobs_by_rule[job.rule].append(job)
        # A group is named after its rules, as in "a+b".
        if "+" in job.rule or len(job.members) > 1:
            grouped.update([job.rule, *job.rule.split("+")])

    proposals = []
    for rule, jobs in jobs_by_rule.items():
        for resource in (MEMORY, RUNTIME):
            if rule in grouped:
                proposals.append(Proposal(rule, resource.name, None, "the jobs of a group are not measured one by one"))
            else:
                proposals.append(_propose(rule, resource, jobs, now))
    return proposals


def suggest(resource: Resource, jobs: list[JobRecord], now: float) -> int | None:
    """Return a constant for a sentence of advice. Unlike a proposal, it may rest on a single job."""
    usages = _usages(resource, jobs, now)
    if not any(usage.is_measured for usage in usages) or _why_misleading(resource, jobs, usages):
        return None
    return _constant(resource, usages).base


def _propose(rule: str, resource: Resource, jobs: list[JobRecord], now: float) -> Proposal:
    usages = _usages(resource, jobs, now)
    ran_out = any(usage.ran_out for usage in usages)
    if reason := _why_too_few(usages) or _why_misleading(resource, jobs, usages):
        return Proposal(rule, resource.name, None, reason, ran_out=ran_out)

    line = _line(resource, usages) or _constant(resource, usages)
    # A value that is raised needlessly may exceed the site's limit, and then no job of the rule runs.
    if not _is_worth_changing(line, usages):
        return Proposal(rule, resource.name, None, "its current value fits what its jobs used")

    turns_off: set[str] = set()
    if resource is MEMORY:
        turns_off.update(name for job in jobs for name in job.mem_overrides)
    before, after = _totals(line, usages)
    return Proposal(
        rule=rule,
        resource=resource.name,
        value=line.value,
        reason=_describe_basis(resource, usages, turns_off),
        turns_off=tuple(sorted(turns_off)),
        ran_out=ran_out,
        before=before,
        after=after,
    )


# What the jobs used


def _usages(resource: Resource, jobs: list[JobRecord], now: float) -> list[_Usage]:
    attempts_by_job = defaultdict(list)
    for job in jobs:
        attempts_by_job[job.members or job.label].append(job)
    usage_of = _memory_usage if resource is MEMORY else _time_usage
    return [usage_of(attempts, now) for attempts in attempts_by_job.values()]


def _memory_usage(attempts: list[JobRecord], now: float) -> _Usage:
    amounts = [0.0]
    ran_out = False
    for attempt in attempts:
        for start in attempt.starts:
            amounts.append(start.usage.get("mem_mb", 0))
            if start.failure == FailureCause.MAIN_MEMORY:
                # The samples may have missed the peak that killed the job.
                amounts += [attempt.mem_mb or 0, attempt.held_mem_mb or 0]
                ran_out = True

    success = _success(attempts)
    return _Usage(
        label=attempts[0].label,
        input_mb=_input_mb(attempts),
        declared=_declared_memory(attempts[0]),
        amount=max(amounts),
        is_measured=bool(success and success.usage.get("mem_mb")),
        ran_out=ran_out,
        succeeded=success is not None,
        weight=len(success.nodes) * success.seconds(now) / 3600 / 1000 if success else 0,
    )


def _declared_memory(job: JobRecord) -> int | None:
    """Return the job's `mem_mb`, or else the `mem_mb` that would give it about what it held."""
    if job.held_mem_mb and (job.mem_overrides or not job.mem_mb):
        return max(job.held_mem_mb - WORKER_MB, 1)
    return job.mem_mb


def _time_usage(attempts: list[JobRecord], now: float) -> _Usage:
    amounts = [0.0]
    ran_out = False
    # A job may go on from a checkpoint, so the time of its interrupted starts counts toward the next one.
    interrupted_seconds = 0.0
    for attempt in attempts:
        for start in attempt.starts:
            amounts.append(interrupted_seconds + start.seconds(now))
            if start.outcome == Outcome.INTERRUPTED:
                interrupted_seconds += start.seconds(now)
            elif start.failure == FailureCause.TIME:
                amounts.append(attempt.runtime or 0)
                ran_out = True

    succeeded = _success(attempts) is not None
    declared = attempts[0].runtime
    return _Usage(
        label=attempts[0].label,
        input_mb=_input_mb(attempts),
        declared=declared / 60 if declared else None,
        amount=max(amounts) / 60,
        is_measured=succeeded and not interrupted_seconds and max(amounts) > 0,
        ran_out=ran_out,
        succeeded=succeeded,
        weight=1 / 60,
    )


def _success(attempts: list[JobRecord]) -> StartRecord | None:
    """Return the job's last successful start."""
    successes = [start for attempt in attempts for start in attempt.starts if start.outcome == Outcome.SUCCEEDED]
    return successes[-1] if successes else None


def _input_mb(attempts: list[JobRecord]) -> float | None:
    size = attempts[-1].input_bytes
    return None if size is None else size / _BYTES_PER_MB


# Reasons to propose nothing. Each function returns "" if it finds none.


def _why_too_few(usages: list[_Usage]) -> str:
    measured = sum(usage.is_measured for usage in usages)
    if measured < MIN_JOBS:
        return f"{plural(measured, 'job')} measured, and {MIN_JOBS} are needed"
    # Small jobs end first, so the first few of a rule understate what it needs.
    if measured < MIN_MEASURED_FRACTION * len(usages):
        return f"only {measured} of its {len(usages)} jobs were measured"
    return ""


def _why_misleading(resource: Resource, jobs: list[JobRecord], usages: list[_Usage]) -> str:
    """Return why the measured jobs, of which there must be one, do not speak for the rule."""
    if resource is RUNTIME and (reason := _why_times_differ(jobs)):
        return reason

    measured = [usage for usage in usages if usage.is_measured]
    max_input_mb = max(usage.input_mb or 0 for usage in measured)
    max_declared = max(usage.declared or math.inf for usage in measured)
    max_amount = max(usage.amount for usage in measured)
    for usage in usages:
        if (usage.input_mb or 0) > TOLERANCE * max_input_mb:
            return f"{usage.label} has larger inputs than any measured job"
        if (usage.declared or 0) > max_declared:
            return f"{usage.label} declares more than any measured job"
        if not usage.succeeded and not usage.ran_out and usage.amount > TOLERANCE * max_amount:
            return f"{usage.label} has used more than any measured job, and has not succeeded"
    return ""


def _why_times_differ(jobs: list[JobRecord]) -> str:
    """Return why the same jobs may be much slower in the next run."""
    if any(job.is_auto or job.gpu_mb or 0 < job.gpus < 1 for job in jobs):
        return "its jobs may share a GPU, so their times depend on the other jobs there"
    # The journal does not name a card's model, but most models differ in their memory.
    card_sizes = [start.usage["gpu_total_mb"] for job in jobs for start in job.starts if "gpu_total_mb" in start.usage]
    if card_sizes and max(card_sizes) > TOLERANCE * min(card_sizes):
        return "its jobs ran on several kinds of GPU"
    return ""


def _is_worth_changing(line: _Line, usages: list[_Usage]) -> bool:
    """Return whether a job declares nothing, or too little, or whether the jobs together would ask for less."""
    declared = 0.0
    for usage in usages:
        if not usage.declared or usage.declared < TOLERANCE * usage.amount:
            return True
        declared += usage.declared
    proposed = sum(line.at(usage.input_mb) for usage in usages)
    return declared > TOLERANCE * proposed


# The value


def _constant(resource: Resource, usages: list[_Usage]) -> _Line:
    needed = max(resource.margin * max(usage.amount for usage in usages), resource.floor)
    return _Line(round_up(needed, ROUNDING_STEPS) if resource is MEMORY else math.ceil(needed))


def _line(resource: Resource, usages: list[_Usage]) -> _Line | None:
    """Return a line that covers every job with the margin, or None unless the amounts clearly follow the inputs."""
    if any(usage.input_mb is None for usage in usages):
        return None
    points = sorted((usage.input_mb or 0, usage.amount) for usage in usages if usage.is_measured)
    sizes = [size for size, _ in points]
    amounts = [amount for _, amount in points]
    if len(set(sizes)) < MIN_SIZES_FOR_LINE or sizes[-1] < max(MIN_SIZE_RATIO * sizes[0], MIN_LARGEST_INPUT_MB):
        return None
    if max(amounts) < MIN_AMOUNT_RATIO * min(amounts) or resource.margin * max(amounts) <= resource.floor:
        return None
    # One job that is far larger than the others would make any data look like a line.
    if not _is_correlated(sizes, amounts) or not _is_correlated(sizes[:-1], amounts[:-1]):
        return None

    exact_slope = resource.margin * statistics.linear_regression(sizes, amounts).slope
    slope = float(f"{exact_slope:.3g}")
    base = max(resource.margin * usage.amount - slope * (usage.input_mb or 0) for usage in usages)
    # Snakemake rounds the expression's result to the nearest whole number, which may be half a unit down.
    return _Line(max(math.ceil(base + 0.5), resource.floor), slope)


def _is_correlated(sizes: list[float], amounts: list[float]) -> bool:
    return len(set(amounts)) > 1 and statistics.correlation(sizes, amounts) >= MIN_CORRELATION


def _describe_basis(resource: Resource, usages: list[_Usage], turns_off: Iterable[str]) -> str:
    """Return what a value rests on, and what the user should know before using it."""
    amounts = [usage.amount for usage in usages if usage.is_measured]
    largest = f"{max(amounts):.0f} MB" if resource is MEMORY else format_duration(60 * max(amounts))
    parts = [f"{plural(len(amounts), 'job')} used up to {largest}"]
    if any(usage.ran_out and not usage.succeeded for usage in usages):
        parts.append("another ran out, and may need still more")
    if len({usage.declared for usage in usages}) > 1:
        parts.append("its jobs had different values, so this may replace a function")
    parts += [f"{name} is set to 0" for name in turns_off]
    return "; ".join(parts)


# Savings


def _totals(line: _Line, usages: list[_Usage]) -> tuple[float | None, float | None]:
    """Return `Proposal.before` and `Proposal.after`."""
    counted = [usage for usage in usages if usage.succeeded and usage.declared]
    if not counted:
        return None, None
    before = sum(usage.weight * (usage.declared or 0) for usage in counted)
    after = sum(usage.weight * line.at(usage.input_mb) for usage in counted)
    return before, after


def savings(proposals: list[Proposal]) -> dict[str, dict[str, float]]:
    """Return the sums of `before` and `after` for each resource that has any."""
    sums: dict[str, dict[str, float]] = {}
    for proposal in proposals:
        if proposal.before and proposal.after:
            total = sums.setdefault(proposal.resource, {"before": 0, "after": 0})
            total["before"] += proposal.before
            total["after"] += proposal.after
    return sums


def savings_in_words(proposals: list[Proposal]) -> list[str]:
    if all(proposal.value is None for proposal in proposals):
        return ["Nothing is proposed."]
    lines = []
    for resource, total in savings(proposals).items():
        before = total["before"]
        after = total["after"]
        change = f"{abs(1 - after / before):.0%} {'less' if after < before else 'more'}"
        if resource == MEMORY.name:
            digits = 1 if before >= 1 else 4
            amounts = f"{after:.{digits}f} GB-hours of memory in place of {before:.{digits}f}"
        else:
            amounts = f"{format_duration(3600 * after)} of runtime in place of {format_duration(3600 * before)}"
        lines.append(f"With these values, their jobs would have asked for {amounts}, which is {change}.")
    return lines


# The profile

# Maps each rule to its resources, and those to their values.
_Settings = dict[str, dict[str, int | str]]

_KEY = "set-resources"
_FIRST_LINE = "# Written by `snakemake-gpu report --resources`, which updates this file until you edit it. Checksum: "
_EXPLANATION = """\
# The values hold for inputs, settings and hardware like those that were measured.
# Each replaces the rule's own, even a function of the wildcards, the inputs or `attempt`.
# Remove a value if the rule also gives it in a scheduler's raw options, since the two would disagree.
# Before Snakemake 9.16, a rule's `mem` can win over `mem_mb`.
"""


def write_profile(path: Path, proposals: list[Proposal]) -> list[str]:
    """Write or update the profile, and return sentences on that and on how to use it.

    Earlier values stay unless there is news of them. Otherwise a run with the profile, in which they fit, would lose
    them all.
    """
    settings = _earlier_settings(path)
    lines = []
    for proposal in proposals:
        resources = settings.setdefault(proposal.rule, {})
        if proposal.value is not None:
            resources[proposal.resource] = proposal.value
            resources.update(dict.fromkeys(proposal.turns_off, 0))
        elif proposal.ran_out and proposal.resource in resources:
            # The names that `turns_off` gives begin with the resource's.
            settings[proposal.rule] = {
                name: value for name, value in resources.items() if not name.startswith(proposal.resource)
            }
            lines.append(f"Removed {proposal.resource} of {printable(proposal.rule)}, since a job ran out of it.")

    settings = {rule: resources for rule, resources in settings.items() if resources}
    body = _EXPLANATION.encode() + msgspec.yaml.encode({_KEY: settings} if settings else {})
    path.parent.mkdir(parents=True, exist_ok=True)
    with versioned.atomic_write(path) as file:
        file.write(_first_line(body) + b"\n" + body)
    return [*lines, *_how_to_use(path)]


def _first_line(body: bytes) -> bytes:
    return (_FIRST_LINE + hashlib.blake2b(body, digest_size=4).hexdigest()).encode()


def _earlier_settings(path: Path) -> _Settings:
    """Return what an earlier report wrote to the file. Raises `GpuError` if the file has anything else."""
    content = path.read_bytes() if path.exists() else b""
    if not content:
        return {}
    first_line, _, body = content.partition(b"\n")
    if first_line != _first_line(body):
        raise GpuError(
            f"{path} was not written by this command, or has been edited, so it is left as it is. "
            "Name another file, such as profiles/measured/config.yaml."
        )
    return msgspec.yaml.decode(body, type=dict[str, _Settings]).get(_KEY, {})


def _how_to_use(path: Path) -> list[str]:
    if path.name == "config.yaml":
        usage = (
            f"Wrote {path}. To use it, add to Snakemake's command: --workflow-profile {shlex.quote(str(path.parent))}"
        )
    else:
        usage = (
            f"Wrote {path}. To use it, copy it to profiles/measured/config.yaml, since older releases of Snakemake "
            "need that name, and add to Snakemake's command: --workflow-profile profiles/measured"
        )
    caveat = (
        f"Snakemake then skips profiles/default, and takes {_KEY} from one place only. "
        "If you use either, copy the values there instead."
    )
    return [usage, caveat]
