"""Compares what each rule declared with what it used, finds why GPUs were idle, and gives advice."""

import statistics
from collections import defaultdict
from typing import NamedTuple

from snakemake_gpu_executor.model.gpu_memory import CONTEXT_MB, USAGE_MARGIN
from snakemake_gpu_executor.model.results import ProcessUse
from snakemake_gpu_executor.model.shapes import round_up
from snakemake_gpu_executor.model.units import format_duration, format_gpu_memory
from snakemake_gpu_executor.report.proposals import MEMORY, ROUNDING_STEPS, RUNTIME, TOLERANCE, suggest
from snakemake_gpu_executor.store.progress import last_attempts
from snakemake_gpu_executor.store.records import AllocationRecord, JobRecord, RunRecord, StartRecord
from snakemake_gpu_executor.store.totals import failures_by_cause, gpu_seconds_lingered, run_totals

# A rule that keeps its GPU busier than this is not advised to share it.
MAX_BUSY_PERCENT_TO_SHARE = 50
# A shorter job may do all its work between two samples, so it is never called idle.
MIN_SECONDS_TO_JUDGE = 10
# A resident process is advised for at least so many jobs, whose start-up takes between these seconds. A GPU that is
# unused for longer more likely waits for work on the CPU, which every job must do.
MIN_JOBS_FOR_RESIDENT = 4
MIN_STARTUP_SECONDS = 2
MAX_STARTUP_SECONDS = 300
# Up to this part of the GPU time held may be idle without any advice.
MAX_IDLE_FRACTION = 0.1


class RuleSummary(NamedTuple):
    """What a rule's jobs declared and used.

    The fields are the keys in `snakemake-gpu report --json`. Times are in seconds.
    Measurements come from successful starts only. None means that no job declared
    the value, or that it was never measured.
    """

    rule: str
    jobs: int
    failed: int
    failures: dict[str, int]  # the failed attempts, by cause
    gpus: float  # of the largest job
    gpu_hours: float  # of all starts, successful or not
    runtime_requested: float | None
    runtime_median: float | None
    runtime_longest: float | None
    mem_mb_requested: int | None
    mem_mb_peak: float | None
    gpu_percent: float | None  # the mean over the starts
    gpu_mem_mb_peak: float | None
    gpu_mem_mb_requested: int | None
    gpus_auto: bool
    gpu_mem_mb_total: float | None  # of the smallest card
    startup_median: float | None  # until a job's work on its GPU began
    resident_cold: int  # the starts in a new resident process
    resident_warm: int  # and in one that had served another job
    # These two are None also if the measurements do not speak for all of the rule's jobs.
    runtime_suggested: float | None
    mem_mb_suggested: int | None

    @property
    def advice(self) -> list[str]:
        """The suggested changes to the rule's resources, worded to follow its name."""
        sentences = [_advice_on_runtime(self), _advice_on_memory(self), _advice_on_startup(self), _advice_on_gpu(self)]
        return [sentence for sentence in sentences if sentence]


def summarise_rules(record: RunRecord, now: float) -> list[RuleSummary]:
    """Return a summary of each rule, in the order of their first jobs."""
    jobs_by_rule = defaultdict(list)
    for job in record.jobs.values():
        jobs_by_rule[job.rule].append(job)
    return [_summarise_rule(record, rule, jobs, now) for rule, jobs in jobs_by_rule.items()]


def _summarise_rule(record: RunRecord, rule: str, jobs: list[JobRecord], now: float) -> RuleSummary:
    starts: list[StartRecord] = []
    for job in jobs:
        starts += job.starts
    successes = [start for start in starts if start.outcome == "succeeded"]
    failed_jobs = [job for job in last_attempts(jobs) if job.state in ("failed", "rejected")]

    def measured(name: str) -> list[float]:
        return [start.usage[name] for start in successes if name in start.usage]

    runtimes = [start.seconds(now) for start in successes]
    busy_percents = measured("gpu_percent")
    startups = measured("startup_seconds")
    suggested_minutes = suggest(RUNTIME, jobs, now)
    # A retry may be given more than the rule declares.
    first_attempt = min(job.attempt for job in jobs)
    first_jobs = [job for job in jobs if job.attempt == first_attempt]
    return RuleSummary(
        rule=rule,
        jobs=len(last_attempts(jobs)),
        failed=len(failed_jobs),
        failures=failures_by_cause(jobs),
        gpus=max(job.gpus for job in jobs),
        gpu_hours=sum(record.gpu_seconds_used(start, now) for start in starts) / 3600,
        runtime_requested=max((job.runtime for job in first_jobs if job.runtime), default=None),
        runtime_median=statistics.median(runtimes) if runtimes else None,
        runtime_longest=max(runtimes, default=None),
        mem_mb_requested=max((job.mem_mb for job in first_jobs if job.mem_mb), default=None),
        mem_mb_peak=max(measured("mem_mb"), default=None),
        gpu_percent=statistics.mean(busy_percents) if busy_percents else None,
        gpu_mem_mb_peak=max(measured("gpu_mem_mb"), default=None),
        gpu_mem_mb_requested=max((job.gpu_mb for job in jobs if job.gpu_mb), default=None),
        gpus_auto=any(job.is_auto for job in jobs),
        gpu_mem_mb_total=min(measured("gpu_total_mb"), default=None),
        startup_median=statistics.median(startups) if startups else None,
        resident_cold=sum(start.process == ProcessUse.COLD for start in starts),
        resident_warm=sum(start.process == ProcessUse.WARM for start in starts),
        runtime_suggested=60 * suggested_minutes if suggested_minutes else None,
        mem_mb_suggested=suggest(MEMORY, jobs, now),
    )


def _advice_on_runtime(rule: RuleSummary) -> str | None:
    """Suggest a runtime, if the declared one is missing, far too long or too tight."""
    declared = rule.runtime_requested
    longest = rule.runtime_longest
    if longest is None or rule.runtime_suggested is None:
        return None
    minutes = round(rule.runtime_suggested / 60)
    observed = f"longest run {format_duration(longest)}"
    if declared is None and rule.gpus:
        return f"{observed}, and no runtime declared: try runtime={minutes}, which queues sooner."
    if not declared:
        return None
    # A floor or a failed job can raise the suggestion, so it must also be an improvement.
    is_too_long = declared > 4 * longest and declared > 60 * minutes
    is_too_tight = declared < TOLERANCE * longest
    if is_too_long or is_too_tight:
        return f"{observed} of {format_duration(declared)} declared: try runtime={minutes}."
    return None


def _advice_on_memory(rule: RuleSummary) -> str | None:
    """Suggest a mem_mb, if the declared one is far above the peak or below it."""
    declared = rule.mem_mb_requested
    peak = rule.mem_mb_peak
    suggested = rule.mem_mb_suggested
    if not declared or not peak or not suggested:
        return None
    is_too_large = declared > max(3 * peak, 2000, suggested)
    if is_too_large or declared < peak:
        return f"peak memory {peak:.0f} MB of {declared} MB declared: try mem_mb={suggested}."
    return None


def _advice_on_startup(rule: RuleSummary) -> str | None:
    """Suggest a resident process for a rule of many jobs that mostly start up."""
    startup = rule.startup_median or 0
    runtime = rule.runtime_median or 0
    if rule.resident_cold or rule.resident_warm or rule.jobs < MIN_JOBS_FOR_RESIDENT:
        return None
    if not MIN_STARTUP_SECONDS <= startup <= MAX_STARTUP_SECONDS or startup < runtime / 2:
        return None
    observed = f"its jobs spend {format_duration(min(startup, runtime))} of {format_duration(runtime)} starting up"
    return f"{observed}: for a Python script try gpu_resident=1, and for a command `snakemake-gpu resident`."


def _advice_on_gpu(rule: RuleSummary) -> str | None:
    """Point out an unused GPU, or suggest a size for a rule that needs only part of one."""
    peak_mb = rule.gpu_mem_mb_peak
    card_mb = rule.gpu_mem_mb_total
    busy_percent = rule.gpu_percent or 0
    is_long_enough = (rule.runtime_longest or 0) >= MIN_SECONDS_TO_JUDGE
    if peak_mb == 0 and busy_percent == 0 and is_long_enough:
        return "no work was seen on its GPU: check that the program finds it, or drop the GPU."
    if not peak_mb or not card_mb or rule.gpus != 1 or rule.gpus_auto:
        return None

    # Measurements are in MiB, while the "GB" in `gpus` are powers of 1000. The
    # comparisons below count a GB as 1024 MiB, which errs towards giving no advice.
    suggested_gb = round_up(USAGE_MARGIN * peak_mb * 2**20 / 1e9, ROUNDING_STEPS)
    suggested_mb = suggested_gb * 1024
    observed = f"peak GPU memory {format_gpu_memory(peak_mb)}"

    declared_mb = rule.gpu_mem_mb_requested
    if declared_mb:
        if declared_mb > 2 * suggested_mb:
            return f'{observed} of {format_gpu_memory(declared_mb)} declared: try gpus="{suggested_gb}GB".'
        return None
    two_jobs_fit = 2 * (suggested_mb + CONTEXT_MB) < card_mb
    if two_jobs_fit and busy_percent <= MAX_BUSY_PERCENT_TO_SHARE:
        fix = f'try gpus="auto", or gpus="{suggested_gb}GB"'
        return f"{observed} of {format_gpu_memory(card_mb)}, {busy_percent:.0f} % busy: {fix}."
    return None


def advice_on_idleness(record: RunRecord, now: float) -> list[str]:
    """Return a sentence on the largest cause of idle GPU time, or none if little was idle."""
    totals = run_totals(record, now)
    held = 3600 * totals["gpu_hours_held"]
    used = 3600 * totals["gpu_hours_used"]
    idle = held - used
    if idle <= MAX_IDLE_FRACTION * held:
        return []

    starting = 0.0
    starts_by_allocation = defaultdict(list)
    for job in record.jobs.values():
        for start in job.starts:
            starts_by_allocation[start.allocation].append(start)
            starting_until = start.began or start.ended or now
            starting += start.gpus * (starting_until - start.placed)

    empty = 0.0
    for allocation in record.allocations.values():
        empty += _gpu_seconds_empty(allocation, starts_by_allocation[allocation.number], now)
    # A lingering allocation is empty too, but calls for other advice.
    lingered = gpu_seconds_lingered(record, now)
    between_jobs = empty - lingered
    partly_used = idle - starting - empty

    causes = {
        "jobs were starting. Fewer and longer jobs would use more of it": starting,
        "allocations were empty, between jobs. --gpu-prefer cost gives them back at once": between_jobs,
        "allocations lingered for a next run. Shorten --gpu-linger, or end it with `snakemake-gpu cancel`": lingered,
        "allocations were only partly in use. On shared nodes, --gpu-prefer cost asks for smaller ones": (partly_used),
    }
    largest = max(causes, key=lambda cause: causes[cause])
    return [f"{1 - used / held:.0%} of the GPU time held was idle, most of all while {largest}."]


def _gpu_seconds_empty(allocation: AllocationRecord, starts: list[StartRecord], now: float) -> float:
    """Return the GPU-seconds for which the allocation was held with no job placed in it."""
    if allocation.started is None:
        return 0.0
    seconds = 0.0
    occupied_until = allocation.started
    for placed, ended in sorted((start.placed, start.ended or now) for start in starts):
        seconds += max(placed - occupied_until, 0)
        occupied_until = max(occupied_until, ended)
    seconds += max(allocation.held_until(now) - occupied_until, 0)
    return seconds * sum(allocation.nodes.values())
