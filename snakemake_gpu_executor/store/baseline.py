"""What the same jobs would have taken with one allocation each, estimated from a run's journal."""

import bisect
import heapq
import math
from statistics import fmean
from typing import NamedTuple

from snakemake_gpu_executor.model.units import format_duration
from snakemake_gpu_executor.store.records import RunRecord

START_UP = 2.0  # of a Snakemake for each job
LEVEL = 0.02


class Estimate(NamedTuple):
    seconds: float
    gpu_hours: float


def estimate(record: RunRecord, now: float) -> Estimate | None:
    """Each job waits as this run's allocations did, within the same limits. None if nothing was submitted or ran.

    The journal has no DAG, so a job is taken to follow whichever ended last before it was handed over.
    """
    jobs = sorted((job for job in record.jobs.values() if job.starts), key=lambda job: job.queued)
    if record.header.embedded or not any(job.gpus for job in jobs):
        return None
    began, waits = record.header.time, {for_gpus: _wait(record, for_gpus) for for_gpus in (False, True)}
    max_gpus, max_jobs = _limits(record)
    by_end = sorted(jobs, key=lambda job: job.starts[-1].ended or now)
    real_ends = [job.starts[-1].ended or now for job in by_end]
    ends: dict[str, float] = {}
    running: list[tuple[float, int]] = []
    billed, held = 0.0, 0
    for job in jobs:
        ready = job.queued
        if earlier := bisect.bisect(real_ends, job.queued):
            ready += ends.get(by_end[earlier - 1].key, real_ends[earlier - 1]) - real_ends[earlier - 1]
        start, seconds = ready + waits[job.gpus > 0], START_UP + job.starts[-1].seconds(now)
        while job.gpus and running and (held + job.gpus_alone > max_gpus or len(running) >= max_jobs):
            end, gpus = heapq.heappop(running)
            start, held = max(start, end), held - gpus
        if job.gpus:
            heapq.heappush(running, (start + seconds, job.gpus_alone))
            held += job.gpus_alone
        ends[job.key], billed = start + seconds, billed + job.gpus_alone * seconds
    return Estimate(max(ends.values()) + (now - real_ends[-1]) - began, billed / 3600)


def in_words(record: RunRecord, now: float) -> list[str]:
    if not (plain := estimate(record, now)):
        return []
    totals = record.totals(now)
    return [
        f"One allocation for each job, an estimate: {format_duration(plain.seconds)} and {plain.gpu_hours:.3f} "
        f"GPU-hours. This run took {_versus(totals['seconds'], plain.seconds)} time and held "
        f"{_versus(totals['gpu_hours_held'], plain.gpu_hours)} GPU-hours."
    ]


def _versus(ours: float, plain: float) -> str:
    change = ours / plain - 1
    return "about the same" if abs(change) < LEVEL else f"{abs(change):.0%} {'more' if change > 0 else 'less'}"


def _wait(record: RunRecord, for_gpus: bool) -> float:
    waits = [queue.wait for queue in record.queues if queue.for_gpus == for_gpus and queue.wait is not None]
    # Failing that, the shortest is the one least likely to have waited for our own allocations.
    started = (a.started - a.requested for a in record.allocations.values() if a.started is not None)
    return fmean(waits) if waits else min(started, default=0.0)


def _limits(record: RunRecord) -> tuple[float, float]:
    """The most GPUs and GPU jobs at once. A journal that does not say shows at least what was held together."""
    if queues := [queue for queue in record.queues if queue.for_gpus]:
        return queues[-1].max_gpus or math.inf, queues[-1].max_jobs or math.inf
    spans = [(a.started, a.held_until(math.inf), a.gpus) for a in record.allocations.values() if a.started is not None]
    return max((sum(g for start, end, g in spans if start <= at < end) for at, _, _ in spans), default=0), math.inf
