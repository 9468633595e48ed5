"""Hypothetical allocations: the classes to choose from, and how one grows with the jobs that claim it."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from snakemake_gpu_executor.fit.shape import within_site_limits
from snakemake_gpu_executor.model.cluster import Size
from snakemake_gpu_executor.model.job import JobClass
from snakemake_gpu_executor.model.scheduling import AllocationSpec
from snakemake_gpu_executor.model.shapes import NodeSet
from snakemake_gpu_executor.planner.caps import Held
from snakemake_gpu_executor.planner.snapshot import Snapshot

MARGIN = 120.0  # for start-up, and the grace that an overrunning job gets
# Among other users, a request waits in proportion to these powers of its width and time. Short ones backfill alike.
WIDTH_POWER, TIME_POWER, SHORT_REQUEST = 0.8, 0.6, 1800.0


class Offer(NamedTuple):
    """A class of allocation."""

    width: int = 1  # a wider job gets its own width
    stretch: float = math.inf  # its time, over what one job needs
    most: float = math.inf  # allocations; beyond those, a job waits if one of them could take it
    first: tuple[
        tuple[JobClass, ...], ...
    ] = ()  # groups of waiting jobs to get one allocation each, whatever the class


@dataclass(frozen=True)
class Draft:
    nodeset: NodeSet
    nodes: int
    asked: Size  # on each node, by its first jobs
    job_classes: tuple[JobClass, ...]

    @staticmethod
    @lru_cache(maxsize=1 << 12)
    def for_one(job_class: JobClass) -> "Draft":
        return Draft(
            job_class.nodeset,
            max(len(job_class.shape.parts), job_class.nodeset.min_nodes),
            job_class.shape.largest,
            (job_class,),
        )

    def grown_for(self, job_class: JobClass, width: float) -> "Draft | None":
        """With room for one more such job, if its class and the nodes allow."""
        nodeset, asked = self.nodeset, self.asked.plus(job_class.shape.largest)
        is_too_wide = nodeset.width(asked) > width and not (nodeset.fixed_gpus or nodeset.whole_nodes)
        if is_too_wide or nodeset.solo or len(job_class.shape.parts) > self.nodes or not nodeset.node.holds(asked):
            return None
        return Draft(nodeset, self.nodes, asked, self.job_classes)

    @cached_property
    def size(self) -> Size:
        nodeset = self.nodeset
        if nodeset.whole_nodes:
            return nodeset.node.at_least(self.asked)
        return self.asked._replace(gpus=max(nodeset.node.gpus, self.asked.gpus)) if nodeset.fixed_gpus else self.asked

    @property
    def held(self) -> Held:
        gpus = self.size.gpus and max(self.size.gpus, self.nodeset.whole_node_gpus)
        return self.nodes * gpus, self.nodes * self.size.cpus

    def is_within_limits(self, snapshot: Snapshot, newest: JobClass) -> bool:
        """Width must not shorten the time that a job would get by itself. Whole nodes are as large either way."""
        queue, alone = snapshot.queues[self.nodeset], Draft.for_one(self.job_classes[0])
        if self.size == alone.size:
            return True
        if self.nodeset.width(self.asked) > max(queue.widest, self.nodeset.width(alone.asked)):
            return False
        limits = queue.limits
        seconds = min(
            max(job_class.limit for job_class in (*self.job_classes, newest)),
            limits.longest(alone.size.times(alone.nodes)),
        )
        return limits.hold(self.size.times(self.nodes), seconds)

    def with_leeway(self, snapshot: Snapshot, width: int, hungriest: tuple[float, ...]) -> "Draft":
        """With what later jobs may take for each unit of width, up to that width's part of a node."""
        nodeset, size = self.nodeset, self.size
        part, whole = min(max(width, nodeset.width(size)), nodeset.width(nodeset.node)), nodeset.width(nodeset.node)
        wanted = Size(
            *(int(part * min(need, have / whole)) for need, have in zip(hungriest, nodeset.node, strict=True))
        )
        if size.holds(wanted) or nodeset.solo or snapshot.queues[nodeset].is_tight:
            return self
        roomy = Draft(nodeset, self.nodes, within_site_limits(wanted, snapshot.config).at_least(size), self.job_classes)
        return roomy if roomy.is_within_limits(snapshot, self.job_classes[0]) else self

    def walltimes(self, snapshot: Snapshot, stretch: float, size: Size | None = None) -> tuple[float, float]:
        """What its first jobs need by themselves, and what it gets."""
        nodeset, config = self.nodeset, snapshot.config
        longest = max(self.job_classes, key=lambda job_class: job_class.limit)
        if nodeset.node.gpus and config.walltime:
            return config.walltime, config.walltime
        if not longest.runtime:
            return longest.limit, longest.limit
        queue = snapshot.queues[nodeset]
        allowed = min(queue.limits.longest((size or self.size).times(self.nodes)), queue.affordable, nodeset.max_time)
        most = max(allowed if math.isinf(allowed) else allowed // 60 * 60, longest.limit)
        least = min(longest.limit + MARGIN, most)
        return least, least if nodeset.solo else max(least, min(stretch * least, most, config.max_lifetime))

    def bulk(self, size: Size, least: float, walltime: float) -> float:
        narrowest = max(self.nodeset.width(Draft.for_one(job_class).size) for job_class in self.job_classes) or 1
        longer = 1.0 if walltime <= least else (walltime + SHORT_REQUEST) / (least + SHORT_REQUEST)
        return float((self.nodeset.width(size) / narrowest) ** WIDTH_POWER * longer**TIME_POWER)

    def spec(self, snapshot: Snapshot, size: Size, walltime: float) -> AllocationSpec:
        nodeset = self.nodeset
        avoided = (
            snapshot.avoided_nodes if len(nodeset.node_names - snapshot.avoided_nodes) >= self.nodes else frozenset()
        )
        options = replace(nodeset.options, partition=nodeset.partition, exclude=nodeset.options.exclude | avoided)
        queue, minutes = snapshot.queues[nodeset], walltime if math.isinf(walltime) else math.ceil(walltime / 60) * 60.0
        is_ours = max(self.job_classes, key=lambda job_class: job_class.limit).runtime or (
            size.gpus and snapshot.config.walltime
        )
        if not is_ours and minutes > queue.limits.longest(size.times(self.nodes)):
            minutes = math.inf  # the site gives what it can
        if nodeset.whole_nodes and queue.is_tight:
            return AllocationSpec(options, self.nodes, size._replace(mem_mb=self.asked.mem_mb), minutes)
        return AllocationSpec(options, self.nodes, size, minutes, nodeset.whole_nodes)
