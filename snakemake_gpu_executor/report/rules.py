"""For each rule, what it asked for against what it used, and the advice that follows."""

import math
import statistics
from collections import defaultdict
from typing import Any

from snakemake_gpu_executor.model.gpu_memory import CONTEXT_MB
from snakemake_gpu_executor.model.shapes import round_up
from snakemake_gpu_executor.model.units import format_duration, format_gpu_memory
from snakemake_gpu_executor.model.usage import MARGIN
from snakemake_gpu_executor.store.records import JobRecord, RunRecord

HEADROOM = 1.5
BUSY_PERCENT = 50
WELL_SAMPLED = 10  # seconds; a shorter job may do all its work between two samples
MUCH_IDLE = 0.1


def summarise(record: RunRecord, now: float) -> list[dict[str, Any]]:
    by_rule = defaultdict(list)
    for job in record.jobs.values():
        by_rule[job.rule].append(job)
    summaries = [_summary(rule, jobs, now) for rule, jobs in by_rule.items()]
    return [summary | {"advice": advice(summary)} for summary in summaries]


def _summary(rule: str, jobs: list[JobRecord], now: float) -> dict[str, Any]:
    starts = [start for job in jobs for start in job.starts]
    good = [start for start in starts if start.outcome == "succeeded"]
    seconds = [start.seconds(now) for start in good]

    def measured(name: str) -> list[float]:
        return [start.usage[name] for start in good if name in start.usage]

    return {
        "rule": rule,
        "jobs": len(jobs),
        "failed": sum(job.state in ("failed", "rejected") for job in jobs),
        "gpus": max(job.gpus for job in jobs),
        "gpu_hours": sum(start.gpus * start.seconds(now) for start in starts) / 3600,
        "runtime_requested": max((job.runtime for job in jobs if job.runtime), default=None),
        "runtime_median": statistics.median(seconds) if seconds else None,
        "runtime_longest": max(seconds, default=None),
        "mem_mb_requested": max((job.mem_mb for job in jobs if job.mem_mb), default=None),
        "mem_mb_peak": max(measured("mem_mb"), default=None),
        "gpu_percent": statistics.mean(measured("gpu_percent")) if measured("gpu_percent") else None,
        "gpu_mem_mb_peak": max(measured("gpu_mem_mb"), default=None),
        "gpu_mem_mb_requested": max((job.gpu_mb for job in jobs if job.gpu_mb), default=None),
        "gpus_auto": any(job.is_auto for job in jobs),
        "gpu_mem_mb_total": min(measured("gpu_total_mb"), default=None),
    }


def advice_on_idleness(record: RunRecord, now: float) -> list[str]:
    """Names the largest part of the GPU time that was held and not used, if that is much."""
    totals, starts = record.totals(now), defaultdict(list)
    held, used = 3600 * totals["gpu_hours_held"], 3600 * totals["gpu_hours_used"]
    if held - used <= MUCH_IDLE * held:
        return []
    for job in record.jobs.values():
        for start in job.starts:
            starts[start.allocation].append((start, start.gpus))
    starting = sum(gpus * ((s.began or s.ended or now) - s.placed) for alike in starts.values() for s, gpus in alike)
    empty = 0.0
    for allocation in (a for a in record.allocations.values() if a.started is not None):
        gpus, at = sum(allocation.nodes.values()), allocation.started or 0.0
        for placed, ended in sorted((start.placed, start.ended or now) for start, _ in starts[allocation.number]):
            empty, at = empty + gpus * max(placed - at, 0), max(at, ended)
        empty += gpus * max(allocation.held_until(now) - at, 0)
    lingered = record.gpu_seconds_lingered(now)
    causes = {
        "jobs were starting. Fewer and longer jobs would use more of it": starting,
        "allocations were empty, between jobs. --gpu-prefer cost gives them back at once": empty - lingered,
        "allocations lingered for a next run. Shorten --gpu-linger, or end it with `snakemake-gpu cancel`": lingered,
        "other jobs of the allocation still ran. On shared nodes, --gpu-prefer cost asks for narrower ones": (
            held - used - starting - empty
        ),
    }
    return [
        f"{1 - used / held:.0%} of the GPU time held was idle, most of all while {max(causes, key=causes.__getitem__)}."
    ]


def advice(rule: dict[str, Any]) -> list[str]:
    found = []
    asked, longest = rule["runtime_requested"], rule["runtime_longest"]
    if longest is not None:
        minutes = max(math.ceil(2 * longest / 60), 1)
        ran = f"longest run {format_duration(longest)}"
        if asked is None and rule["gpus"]:
            found.append(f"{ran}, and no runtime declared: try runtime={minutes}, which queues sooner.")
        elif asked and (asked > max(4 * longest, 60 * minutes) or asked < 1.1 * longest):
            found.append(f"{ran} of {format_duration(asked)} declared: try runtime={minutes}.")
    asked, peak = rule["mem_mb_requested"], rule["mem_mb_peak"]
    if asked and peak and (asked > max(3 * peak, 2000) or asked < peak):
        found.append(f"peak memory {peak:.0f} MB of {asked}: try mem_mb={round_up(HEADROOM * peak, 4)}.")
    peak, total, busy = rule["gpu_mem_mb_peak"], rule["gpu_mem_mb_total"], rule["gpu_percent"]
    if peak == 0 and not busy and longest >= WELL_SAMPLED:
        found.append("no work was seen on its GPU: check that the program finds it, or drop the GPU.")
    elif peak and total and rule["gpus"] == 1 and not rule["gpus_auto"]:
        asked, used = rule["gpu_mem_mb_requested"], f"peak GPU memory {format_gpu_memory(peak)}"
        gigabytes = round_up(MARGIN * peak * 2**20 / 1e9, 4)
        if asked and asked > 2 * (gigabytes << 10):
            found.append(f'{used} of {format_gpu_memory(asked)} declared: try gpus="{gigabytes}GB".')
        elif not asked and (busy or 0) <= BUSY_PERCENT and 2 * ((gigabytes << 10) + CONTEXT_MB) < total:
            fix = f'try gpus="auto", or gpus="{gigabytes}GB"'
            found.append(f"{used} of {format_gpu_memory(total)}, {busy or 0:.0f} % busy: {fix}.")
    return found
