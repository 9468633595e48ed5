"""With --gpu-linger, an allocation that no job needs any more waits for the run's end, and then for the next run."""

import math
from typing import NamedTuple

from snakemake_gpu_executor.model.allocation import Allocation, Stage
from snakemake_gpu_executor.model.job import JobClass
from snakemake_gpu_executor.model.units import format_duration, plural
from snakemake_gpu_executor.pool.allocations import Allocations
from snakemake_gpu_executor.pool.jobs import Jobs
from snakemake_gpu_executor.pool.queues import Queues
from snakemake_gpu_executor.pool.turn import Turn


class Kept(NamedTuple):
    """What becomes of the idle allocations when the run ends. The keys are their numbers."""

    seconds: dict[int, float]  # These wait so long for the next run.
    reasons_against: dict[int, str]  # These are given back, although the user may expect them to wait.


class Lingering:
    def __init__(self, turn: Turn, allocations: Allocations, queues: Queues, jobs: Jobs) -> None:
        self._turn = turn
        self._allocations = allocations
        self._queues = queues
        self._jobs = jobs
        self._shortest_job: dict[int, JobClass] = {}  # Of the jobs that each allocation has run, by its number.

    def note_job(self, allocation: Allocation, job_class: JobClass) -> None:
        shortest = self._shortest_job.get(allocation.number, job_class)
        self._shortest_job[allocation.number] = min(shortest, job_class, key=JobClass.min_time)

    def at_run_end(self) -> Kept:
        kept = Kept({}, {})
        gpus_kept = 0
        candidates = [allocation for allocation in self._allocations if self._may_linger(allocation)]
        for allocation in sorted(candidates, key=lambda allocation: -allocation.held_gpus):
            if reason := self._reason_against(allocation, gpus_kept):
                kept.reasons_against[allocation.number] = reason
            else:
                kept.seconds[allocation.number] = self._seconds_after_run(allocation)
                gpus_kept += allocation.held_gpus
        return kept

    def _reason_against(self, allocation: Allocation, gpus_kept: int) -> str | None:
        """Return why an idle allocation is not kept beside so many other GPUs, or None if it is."""
        max_gpus = self._turn.config.linger_gpus
        if max_gpus and gpus_kept + allocation.held_gpus > max_gpus:
            return (
                f"with its {plural(allocation.held_gpus, 'GPU')}, more than --gpu-linger-gpus {max_gpus} would be kept"
            )
        job_class = self._shortest_job.get(allocation.number)
        time_left = allocation.ends_at - self._turn.now
        if job_class and time_left < job_class.min_time(allocation.default_time):
            return (
                f"it has {format_duration(time_left)} left, which is less than another job of rule {job_class.rule} "
                "may need. To keep GPUs after long jobs, ask for more time with --gpu-walltime"
            )
        return None

    def _may_linger(self, allocation: Allocation) -> bool:
        if not self._turn.config.linger or allocation.stage is not Stage.RUNNING or allocation.jobs:
            return False
        is_used_up = allocation.nodeset.solo and allocation.placements
        has_time = self._turn.now < self._idle_limit_at(allocation)
        return has_time and not (allocation.draining or allocation.outdated or is_used_up)

    def _idle_limit_at(self, allocation: Allocation) -> float:
        """Return when --gpu-site-idle-limit ends the allocation's wait."""
        if allocation.gpu_idle_since is None:
            return math.inf
        return allocation.gpu_idle_since + self._turn.config.max_idle_wait

    def _seconds_after_run(self, allocation: Allocation) -> float:
        """Return for how many seconds the allocation waits for the next run, if this one ends now."""
        return min(self._turn.config.linger, min(allocation.ends_at, self._idle_limit_at(allocation)) - self._turn.now)

    def keep_or_release(self, allocation: Allocation, reason: str) -> None:
        if not self._may_linger(allocation):
            self._allocations.release(allocation, reason)
            return
        others = (other for other in self._allocations if other is not allocation and self._may_linger(other))
        gpus_kept = sum(other.held_gpus for other in others if other.is_lingering)
        if reason_against := self._reason_against(allocation, gpus_kept):
            self._allocations.release(allocation, reason_against)
        else:
            self._allocations.linger(allocation)

    def release_if_due(self) -> float:
        """Release what has lingered long enough, or keeps waiting jobs from running. Return when to call again."""
        due = math.inf
        if not self._turn.config.linger:
            return due
        for allocation in self._allocations:
            if not allocation.is_lingering or allocation.draining:
                continue
            until = allocation.empty_since + self._turn.config.linger
            if self._turn.now >= until:
                self._allocations.release(allocation, "it has been idle for as long as --gpu-linger")
            elif self._turn.now >= self._idle_limit_at(allocation):
                self._allocations.release(allocation, "it has been idle for half of --gpu-site-idle-limit")
            elif self._is_in_the_way(allocation):
                self._allocations.release(allocation, "waiting jobs need another allocation instead")
            else:
                due = min(due, until, self._idle_limit_at(allocation))
        return due

    def _is_in_the_way(self, lingering: Allocation) -> bool:
        """Whether jobs wait under a cap or a limit that the allocation may count against."""
        config = self._turn.config
        if not self._jobs.waiting:
            return False
        if config.max_cpus:
            return True
        takes_gpu_cap = lingering.for_gpus and (config.max_gpus or config.max_allocations)
        for job_class in self._jobs.waiting:
            queue = self._queues.of(job_class.nodeset)
            if queue.is_full or queue.pends_at_limit or (takes_gpu_cap and queue.nodeset.node.gpus):
                return True
        return any(other.waits_for_us or self._is_over_submit_limit(other) for other in self._allocations)

    def _is_over_submit_limit(self, allocation: Allocation) -> bool:
        return allocation.stage is Stage.PLANNED and self._allocations.is_at_submit_limit(allocation.nodeset)
