"""Allocations that might be requested: the classes to choose from, and how a proposal grows with its jobs."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from snakemake_gpu_executor.fit.shape import within_site_limits
from snakemake_gpu_executor.model.cluster import Size
from snakemake_gpu_executor.model.job import JobClass
from snakemake_gpu_executor.model.scheduling import AllocationSpec
from snakemake_gpu_executor.model.shapes import NodeSet
from snakemake_gpu_executor.planner.caps import Holdings
from snakemake_gpu_executor.planner.snapshot import Snapshot

# The seconds added to a job's runtime, for start-up and for the grace that an overrunning job gets.
TIME_MARGIN = 120.0

# Among other users, a request waits in proportion to this power of its width.
WIDTH_POWER = 0.8

# Likewise for its time.
TIME_POWER = 0.6

# Requests well under this many seconds backfill alike, so it is added to both times before they are compared.
SHORT_REQUEST = 1800.0


class AllocationClass(NamedTuple):
    """How the new allocations of one node set are sized. The search tries several classes."""

    # The most width on each node. A wider job gets its own width.
    width: int = 1
    # The most wall time, as a multiple of what one job needs.
    stretch: float = math.inf
    # Beyond this many allocations, a job waits if one of them could take it.
    max_allocations: float = math.inf
    # Groups of waiting jobs that get one allocation each, whatever `width` says.
    groups: tuple[tuple[JobClass, ...], ...] = ()


@dataclass(frozen=True)
class ProposedAllocation:
    """An allocation that has not been requested, sized for the jobs that would start in it first."""

    nodeset: NodeSet
    nodes: int
    asked: Size  # What those jobs need on each node. `size` is what they would get.
    job_classes: tuple[JobClass, ...]  # While the proposal grows, this has only its first job.

    @staticmethod
    @lru_cache(maxsize=1 << 12)
    def for_one(job_class: JobClass) -> "ProposedAllocation":
        """Return the smallest allocation for one job."""
        nodes = max(len(job_class.shape.parts), job_class.nodeset.min_nodes)
        return ProposedAllocation(job_class.nodeset, nodes, job_class.shape.largest, (job_class,))

    def grown_for(self, job_class: JobClass, max_width: float) -> "ProposedAllocation | None":
        """Return the proposal with space for one more job, or None if `max_width` or the nodes do not allow that."""
        nodeset = self.nodeset
        if nodeset.solo or len(job_class.shape.parts) > self.nodes:
            return None
        asked = self.asked.plus(job_class.shape.largest)
        has_fixed_width = nodeset.fixed_gpus or nodeset.whole_nodes
        if nodeset.width(asked) > max_width and not has_fixed_width:
            return None
        if not nodeset.node.holds(asked):
            return None
        return ProposedAllocation(nodeset, self.nodes, asked, self.job_classes)

    @cached_property
    def size(self) -> Size:
        """What the allocation would get on each node."""
        nodeset = self.nodeset
        if nodeset.whole_nodes:
            return nodeset.node.at_least(self.asked)
        if nodeset.fixed_gpus:
            return self.asked._replace(gpus=max(nodeset.node.gpus, self.asked.gpus))
        return self.asked

    @property
    def held(self) -> Holdings:
        """What the allocation would take of the user's caps, at most."""
        size = self.size
        gpus = max(size.gpus, self.nodeset.whole_node_gpus) if size.gpus else 0
        return Holdings(self.nodes * gpus, self.nodes * size.cpus)

    def is_within_limits(self, snapshot: Snapshot, newest: JobClass) -> bool:
        """Return whether the site's limits allow this size, now that the job `newest` has joined.

        Width must not shorten the time that a job would get by itself.
        """
        nodeset = self.nodeset
        alone = ProposedAllocation.for_one(self.job_classes[0])
        if self.size == alone.size:  # Whole nodes are as large either way.
            return True
        queue = snapshot.queues[nodeset]
        if nodeset.width(self.asked) > max(queue.widest, nodeset.width(alone.asked)):
            return False
        wanted_seconds = max(job_class.limit for job_class in (*self.job_classes, newest))
        seconds_alone = queue.limits.longest(alone.size.times(alone.nodes))
        return queue.limits.hold(self.size.times(self.nodes), min(wanted_seconds, seconds_alone))

    def with_headroom(self, snapshot: Snapshot, width: int, max_needs: tuple[float, ...]) -> "ProposedAllocation":
        """Return the proposal with the width, CPUs and memory that later jobs may take, or itself if it stays.

        `max_needs` is the most GPUs, CPUs and memory that any such job needs for each unit
        of width. Headroom is given up to that width's part of a node.
        """
        nodeset = self.nodeset
        node_width = nodeset.width(nodeset.node)
        width = min(max(width, nodeset.width(self.size)), node_width)
        amounts = (
            int(width * min(need, on_node / node_width)) for need, on_node in zip(max_needs, nodeset.node, strict=True)
        )
        wanted = Size(*amounts)
        if self.size.holds(wanted) or nodeset.solo or snapshot.queues[nodeset].is_tight:
            return self
        asked = within_site_limits(wanted, snapshot.config).at_least(self.size)
        larger = ProposedAllocation(nodeset, self.nodes, asked, self.job_classes)
        return larger if larger.is_within_limits(snapshot, self.job_classes[0]) else self

    def walltimes(self, snapshot: Snapshot, stretch: float, size: Size | None = None) -> tuple[float, float]:
        """Return the time that the first jobs need by themselves, and the time that `stretch` and the limits give.

        Limits on size times time are reckoned with `size`, if that is given.
        """
        nodeset = self.nodeset
        config = snapshot.config
        if nodeset.node.gpus and config.walltime:
            return config.walltime, config.walltime
        longest = self._longest_job()
        if not longest.runtime:
            return longest.limit, longest.limit

        queue = snapshot.queues[nodeset]
        total = (size or self.size).times(self.nodes)
        allowed = min(queue.limits.longest(total), queue.affordable, nodeset.max_time)
        if not math.isinf(allowed):
            allowed = allowed // 60 * 60  # `spec` rounds up to whole minutes.
        # A job's own runtime is asked for even above a limit. Refusing it is left to the scheduler.
        max_time = max(allowed, longest.limit)
        needed = min(longest.limit + TIME_MARGIN, max_time)
        if nodeset.solo:
            return needed, needed
        return needed, max(needed, min(stretch * needed, max_time, config.max_lifetime))

    def wait_factor(self, size: Size, needed_time: float, walltime: float) -> float:
        """Return how many times longer this request waits among other users than that of its widest job alone."""
        nodeset = self.nodeset
        width_alone = max(nodeset.width(ProposedAllocation.for_one(job_class).size) for job_class in self.job_classes)
        wider = nodeset.width(size) / (width_alone or 1)
        longer = 1.0 if walltime <= needed_time else (walltime + SHORT_REQUEST) / (needed_time + SHORT_REQUEST)
        return float(wider**WIDTH_POWER * longer**TIME_POWER)

    def spec(self, snapshot: Snapshot, size: Size, walltime: float) -> AllocationSpec:
        """Return what to ask the scheduler for."""
        nodeset = self.nodeset
        queue = snapshot.queues[nodeset]
        exclude = nodeset.options.exclude
        if len(nodeset.node_names - snapshot.avoided_nodes) >= self.nodes:
            exclude = exclude | snapshot.avoided_nodes
        options = replace(nodeset.options, partition=nodeset.partition, exclude=exclude)

        if not math.isinf(walltime):
            walltime = math.ceil(walltime / 60) * 60.0
        is_declared = self._longest_job().runtime or (size.gpus and snapshot.config.walltime)
        if not is_declared and walltime > queue.limits.longest(size.times(self.nodes)):
            walltime = math.inf  # No time is asked for, and the site gives what it can.

        if nodeset.whole_nodes and queue.is_tight:
            # After a refusal, the request names only its jobs' memory and does not ask for whole nodes.
            return AllocationSpec(options, self.nodes, size._replace(mem_mb=self.asked.mem_mb), walltime)
        return AllocationSpec(options, self.nodes, size, walltime, whole_nodes=nodeset.whole_nodes)

    def _longest_job(self) -> JobClass:
        return max(self.job_classes, key=lambda job_class: job_class.limit)
