"""With --gpu-linger, an allocation that no job needs any more waits for the run's end, and then for the next run."""

import math

from snakemake_gpu_executor.model.allocation import Allocation, Stage
from snakemake_gpu_executor.pool.allocations import Allocations
from snakemake_gpu_executor.pool.jobs import Jobs
from snakemake_gpu_executor.pool.queues import Queues
from snakemake_gpu_executor.pool.turn import Turn


class Lingering:
    def __init__(self, turn: Turn, allocations: Allocations, queues: Queues, jobs: Jobs) -> None:
        self._turn = turn
        self._allocations = allocations
        self._queues = queues
        self._jobs = jobs

    def is_worth_keeping(self, allocation: Allocation) -> bool:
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

    def after_run(self, allocation: Allocation) -> float:
        """Return for how many seconds the allocation waits for the next run, if this one ends now."""
        return min(self._turn.config.linger, min(allocation.ends_at, self._idle_limit_at(allocation)) - self._turn.now)

    def keep_or_release(self, allocation: Allocation, reason: str) -> None:
        if self.is_worth_keeping(allocation):
            self._allocations.linger(allocation)
        else:
            self._allocations.release(allocation, reason)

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
                self._allocations.release(allocation, "waiting jobs need its place")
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
