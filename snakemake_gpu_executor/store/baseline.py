"""Estimates from a run's journal what the same jobs would have taken with one allocation each."""

import bisect
import heapq
import math
from collections import defaultdict
from statistics import fmean
from typing import NamedTuple

from snakemake_gpu_executor.model.results import FailureCause
from snakemake_gpu_executor.model.units import format_duration
from snakemake_gpu_executor.store.records import JobRecord, RunRecord, StartRecord
from snakemake_gpu_executor.store.totals import run_totals

# Seconds that the baseline adds to each job, for starting a Snakemake in the job's allocation.
START_UP_SECONDS = 2.0

# A start that ends within these seconds of its allocation's time limit has been ended by that limit.
MAX_EXPIRY_ERROR = 60.0

# A relative difference below this is called "about the same".
MIN_NOTABLE_CHANGE = 0.02


class Estimate(NamedTuple):
    seconds: float
    gpu_hours: float
    billing_hours: float | None  # This is by the site's weights, and None if it publishes none.


class _RunningJob(NamedTuple):
    end: float
    gpus: int


class _GpuQueue:
    """Delays GPU jobs so that they stay within the user's limits on GPUs and on GPU jobs at once."""

    def __init__(self, max_gpus: float, max_jobs: float) -> None:
        self._max_gpus = max_gpus
        self._max_jobs = max_jobs
        self._running: list[_RunningJob] = []  # A heap, with the first job to end on top.
        self._gpus_held = 0

    def start(self, earliest: float, seconds: float, gpus: int) -> float:
        """Add a job, and return when it starts."""
        start = earliest
        while self._running and not self._has_room_for(gpus):
            ended = heapq.heappop(self._running)
            self._gpus_held -= ended.gpus
            start = max(start, ended.end)
        heapq.heappush(self._running, _RunningJob(start + seconds, gpus))
        self._gpus_held += gpus
        return start

    def _has_room_for(self, gpus: int) -> bool:
        return self._gpus_held + gpus <= self._max_gpus and len(self._running) < self._max_jobs


def estimate(record: RunRecord, now: float) -> Estimate | None:
    """Return the baseline's wall time and GPU-hours. None means that nothing was submitted or no GPU job ran.

    Each job waits as this run's allocations did, within the same limits. The journal has no DAG, so a job is taken to
    follow whichever job ended last before it was handed over.
    """
    jobs = [job for job in record.jobs.values() if job.starts]
    if record.header.embedded or not any(job.gpus for job in jobs):
        return None

    def real_end(job: JobRecord) -> float:
        return job.starts[-1].ended or now

    jobs.sort(key=lambda job: job.queued)
    jobs_by_end = sorted(jobs, key=real_end)
    real_ends = [real_end(job) for job in jobs_by_end]
    gpu_wait = _queue_wait(record, for_gpus=True)
    cpu_wait = _queue_wait(record, for_gpus=False)
    gpu_queue = _queue_with_limits(record)

    ends: dict[str, float] = {}  # When each job ends in the baseline.
    gpu_seconds = 0.0
    billing_seconds = 0.0
    for job in jobs:
        ready = job.queued
        ended_before = bisect.bisect(real_ends, job.queued)
        if ended_before:
            # The job becomes ready as much later as its predecessor ends later.
            predecessor = jobs_by_end[ended_before - 1]
            if predecessor.key in ends:
                ready += ends[predecessor.key] - real_end(predecessor)
        for real_start in _starts_without_packing(record, job):
            seconds = START_UP_SECONDS + real_start.seconds(now)
            start = gpu_queue.start(ready + gpu_wait, seconds, job.gpus_alone) if job.gpus else ready + cpu_wait
            ready = start + seconds
            gpu_seconds += job.gpus_alone * seconds
            billing_seconds += (job.billing_alone or 0) * seconds
        ends[job.key] = ready

    after_last_job = now - real_ends[-1]
    run_end = max(ends.values()) + after_last_job
    return Estimate(run_end - record.header.time, gpu_seconds / 3600, billing_seconds / 3600 or None)


def _starts_without_packing(record: RunRecord, job: JobRecord) -> list[StartRecord]:
    """Return the job's last start, and the earlier ones that were preempted or lost their node.

    A start that reached the end of its allocation counts against us, unless the job went on from its checkpoint.
    """
    starts = []
    for start in job.starts[:-1]:
        expires = record.allocations[start.allocation].expires or math.inf
        was_cut_off = (start.ended or 0) > expires - MAX_EXPIRY_ERROR and not job.worked
        if start.failure == FailureCause.ALLOCATION_LOST and not was_cut_off:
            starts.append(start)
    return starts + job.starts[-1:]


def _is_baseline(record: RunRecord) -> bool:
    """Return whether each start had an allocation of just its own size, and no other allocation was held."""
    starts_in = defaultdict(list)
    for job in record.jobs.values():
        if len(_starts_without_packing(record, job)) < len(job.starts):
            return False
        for start in job.starts:
            starts_in[start.allocation].append(job)
    for allocation in record.allocations.values():
        jobs = starts_in[allocation.number]
        is_for_one_job = len(jobs) == 1 and allocation.granted_gpus <= jobs[0].gpus_alone
        if allocation.started is not None and (allocation.lingers_until or not is_for_one_job):
            return False
    return True


def in_words(record: RunRecord, now: float) -> list[str]:
    """Return a line that compares the run with the baseline, or no line if the run was no different."""
    baseline = estimate(record, now)
    if not baseline or _is_baseline(record):
        return []
    totals = run_totals(record, now)
    time_taken = _compare(totals["seconds"], baseline.seconds)
    if baseline.billing_hours and "billing_hours" in totals:
        bill = f"{baseline.billing_hours:.3f} billing-hours"
        our_bill = f"was billed {_compare(totals['billing_hours'], baseline.billing_hours)}"
    else:
        bill = f"{baseline.gpu_hours:.3f} GPU-hours"
        our_bill = f"held {_compare(totals['gpu_hours_held'], baseline.gpu_hours)} GPU-hours"
    return [
        f"With one allocation for each job, it would have taken about {format_duration(baseline.seconds)} and {bill}. "
        f"This run took {time_taken} time and {our_bill}."
    ]


def _compare(ours: float, baseline: float) -> str:
    change = ours / baseline - 1
    if abs(change) < MIN_NOTABLE_CHANGE:
        return "about the same"
    direction = "more" if change > 0 else "less"
    return f"{abs(change):.0%} {direction}"


def _queue_wait(record: RunRecord, *, for_gpus: bool) -> float:
    """Return the mean of the waits that the run's own allocations did not cause."""
    waits = [queue.wait for queue in record.queues if queue.for_gpus == for_gpus and queue.wait is not None]
    if waits:
        return fmean(waits)
    # Of all waits, the shortest is the least likely to be due to the run's own allocations.
    for allocation in record.allocations.values():
        if allocation.started is not None:
            waits.append(allocation.started - allocation.requested)
    return min(waits, default=0.0)


def _queue_with_limits(record: RunRecord) -> _GpuQueue:
    """Return a queue with the latest limits. If the journal gives none, it shows at least what was held together."""
    gpu_queues = [queue for queue in record.queues if queue.for_gpus]
    if not gpu_queues:
        return _GpuQueue(max_gpus=_peak_gpus_held(record), max_jobs=math.inf)
    latest = gpu_queues[-1]
    return _GpuQueue(max_gpus=latest.max_gpus or math.inf, max_jobs=latest.max_jobs or math.inf)


def _peak_gpus_held(record: RunRecord) -> int:
    spans = []
    for allocation in record.allocations.values():
        if allocation.started is not None:
            spans.append((allocation.started, allocation.held_until(math.inf), allocation.gpus))
    peak = 0
    for moment, _, _ in spans:
        held = sum(gpus for start, end, gpus in spans if start <= moment < end)
        peak = max(peak, held)
    return peak
