"""An allocation that might be requested: its size, its time, and the request that follows from them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, reduce

from snakemake_gpu_executor.fit.shape import within_site_limits
from snakemake_gpu_executor.model.cluster import Size
from snakemake_gpu_executor.model.job import TIME_MARGIN, JobClass
from snakemake_gpu_executor.model.ledger import Ledger
from snakemake_gpu_executor.model.limits import times_in
from snakemake_gpu_executor.model.scheduling import AllocationSpec, GrantedNode
from snakemake_gpu_executor.model.shapes import EPSILON, NodeSet
from snakemake_gpu_executor.planner.snapshot import Order, Snapshot

# After so many jobs that do not fit an allocation, no further ones are tried.
MAX_LOOKAHEAD = 32

# Among other users, a request waits in proportion to this power of its width.
WIDTH_POWER = 0.8

# Likewise for its time.
TIME_POWER = 0.6

# Requests well under this many seconds backfill alike, so it is added to both times before they are compared.
SHORT_REQUEST = 1800.0


@dataclass(frozen=True)
class Proposal:
    """An allocation that has not been requested, sized for the jobs that would start in it first."""

    nodeset: NodeSet
    nodes: int
    asked: Size  # What those jobs need on each node. `size` is what they would get.
    job_classes: tuple[JobClass, ...]  # There is one entry for each job.

    @staticmethod
    @lru_cache(maxsize=1 << 12)
    def for_one(job_class: JobClass) -> "Proposal":
        """Return the smallest allocation for one job."""
        nodes = max(len(job_class.shape.parts), job_class.nodeset.min_nodes)
        return Proposal(job_class.nodeset, nodes, job_class.shape.largest, (job_class,))

    @cached_property
    def size(self) -> Size:
        """What the allocation would get on each node."""
        if self.nodeset.whole_nodes:
            return self.nodeset.node.at_least(self.asked)
        if self.nodeset.fixed_gpus:
            return self.asked._replace(gpus=max(self.nodeset.node.gpus, self.asked.gpus))
        return self.asked

    @property
    def width(self) -> int:
        return self.nodes * self.nodeset.width(self.size)

    @cached_property
    def price(self) -> float:
        size = self.size._replace(gpus=max(self.size.gpus, self.nodeset.whole_node_gpus))
        return self.nodeset.price(size.times(self.nodes), self.nodes)

    @property
    def longest(self) -> JobClass:
        """The job that may take the most time."""
        return max(self.job_classes, key=lambda job_class: job_class.limit)

    def is_full(self, max_size: Size) -> bool:
        """Return whether no further job can join, if each node has at most `max_size`."""
        used = sum(job_class.shape.weight for job_class in self.job_classes)
        return self.nodeset.solo or used + EPSILON > self.nodes * self.nodeset.width(max_size)

    def with_job(self, snapshot: Snapshot, job_class: JobClass, max_size: Size) -> "Proposal | None":
        """Return the proposal with one more job, or None if `max_size` on each node or the site's limits forbid it."""
        job_classes = (*self.job_classes, job_class)
        options = self.nodeset.options
        ledger = Ledger(GrantedNode("", max_size, options.gpu_model) for _ in range(self.nodes))
        shapes = sorted((other.shape for other in job_classes), key=lambda shape: shape.placement_order)
        if not all(ledger.place(shape, options) for shape in shapes):
            return None
        asked = reduce(Size.at_least, (node.size.minus(node.free) for node in ledger.nodes))
        larger = Proposal(self.nodeset, self.nodes, asked, job_classes)
        return larger if larger.is_within_limits(snapshot) else None

    def widened(self, snapshot: Snapshot, width: float) -> "Proposal":
        """Return the proposal with room for more jobs like its own, up to this width on each node."""
        own_width = self.nodeset.width(self.asked)
        factor = int(min(width, own_width * times_in(self.nodeset.node, self.asked))) / own_width
        return self._enlarged(snapshot, Size(*(math.ceil(amount * factor - EPSILON) for amount in self.asked)))

    def with_headroom(self, snapshot: Snapshot, followers: Iterable[JobClass]) -> "Proposal":
        """Return the proposal with the CPUs and memory for jobs that may follow, as far as that costs nothing."""
        nodeset = self.nodeset
        if nodeset.solo or snapshot.queues[nodeset].is_tight or snapshot.config.max_cpus:
            return self
        proposal = self
        for job_class in followers:
            part = job_class.shape.largest
            wanted = proposal.asked.at_least(part.times(nodeset.width(self.size) // nodeset.width(part)))
            if wanted != proposal.asked and nodeset.costs_no_more(wanted.at_least(self.size), self.size):
                proposal = proposal._enlarged(snapshot, wanted)
        return proposal

    def _enlarged(self, snapshot: Snapshot, wanted: Size) -> "Proposal":
        asked = within_site_limits(wanted.at_most(self.nodeset.node), snapshot.config).at_least(self.asked)
        larger = replace(self, asked=asked)
        return larger if larger.is_within_limits(snapshot) else self

    def is_within_limits(self, snapshot: Snapshot) -> bool:
        """Return whether the site's limits allow this size. It must not shorten the time that a job would get alone."""
        alone = Proposal.for_one(self.job_classes[0])
        queue = snapshot.queues[self.nodeset]
        seconds = min(self.longest.limit, queue.limits.longest(alone.size.times(alone.nodes)))
        return self.size == alone.size or (  # Whole nodes are as large either way.
            self.nodeset.width(self.asked) <= max(queue.widest, self.nodeset.width(alone.asked))
            and self.width <= max(queue.max_width, alone.width)
            and self.nodes * self.size.cpus <= (snapshot.config.max_cpus or math.inf)
            and queue.limits.hold(self.size.times(self.nodes), seconds)
            and self._is_within_idle_limit(snapshot)
        )

    def _is_within_idle_limit(self, snapshot: Snapshot) -> bool:
        """Return whether each job that may outlast the site's limit on idle GPUs has all of the GPUs."""
        gpus = self.nodes * self.size.gpus
        return all(job.shape.gpus >= gpus or snapshot.config.allows_idle_gpu(job.limit) for job in self.job_classes)

    def wait_factor(self, needed_time: float = 0, walltime: float = 0) -> float:
        """Return how many times longer this request waits among other users than that of its widest job alone."""
        width_alone = max(Proposal.for_one(job_class).width for job_class in self.job_classes)
        wider = self.width / (width_alone or 1)
        longer = 1.0 if walltime <= needed_time else (walltime + SHORT_REQUEST) / (needed_time + SHORT_REQUEST)
        return float(wider**WIDTH_POWER * longer**TIME_POWER)

    def order(self, snapshot: Snapshot, why: str = "", walltime: float = 0) -> Order:
        """Return the order, with as much of the wall time as is allowed, and at least what the first jobs need."""
        needed, most = self._walltimes(snapshot)
        walltime = max(min(walltime, most), needed)
        spec = self._spec(snapshot, walltime)
        return Order(self.nodeset, spec, self.job_classes, why, self.wait_factor(needed, walltime))

    def _walltimes(self, snapshot: Snapshot) -> tuple[float, float]:
        """Return the time that the first jobs need, and how far it may be stretched for later jobs, if at all."""
        config = snapshot.config
        if self.nodeset.node.gpus and config.walltime:
            return config.walltime, 0
        limit = self.longest.limit
        if not self.longest.runtime:
            return limit, 0
        queue = snapshot.queues[self.nodeset]
        allowed = min(queue.limits.longest(self.size.times(self.nodes)), queue.affordable, self.nodeset.max_time)
        if not math.isinf(allowed):
            allowed = allowed // 60 * 60  # `_spec` rounds up to whole minutes.
        # A job's own runtime is asked for even above a limit. Refusing it is left to the scheduler.
        needed = min(limit + TIME_MARGIN, max(allowed, limit))
        return needed, 0 if self.nodeset.solo else min(allowed, config.max_lifetime)

    def _spec(self, snapshot: Snapshot, walltime: float) -> AllocationSpec:
        nodeset = self.nodeset
        queue = snapshot.queues[nodeset]
        exclude = nodeset.options.exclude
        if len(nodeset.node_names - snapshot.avoided_nodes) >= self.nodes:
            exclude = exclude | snapshot.avoided_nodes
        options = replace(nodeset.options, partition=nodeset.partition, exclude=exclude)

        if not math.isinf(walltime):
            walltime = math.ceil(walltime / 60) * 60.0
        is_declared = self.longest.runtime or (self.size.gpus and snapshot.config.walltime)
        if not is_declared and walltime > queue.limits.longest(self.size.times(self.nodes)):
            walltime = math.inf  # No time is asked for, and the site gives what it can.

        if nodeset.whole_nodes and queue.is_tight:
            # After a refusal, the request names only its jobs' memory and does not ask for whole nodes.
            return AllocationSpec(options, self.nodes, self.size._replace(mem_mb=self.asked.mem_mb), walltime)
        return AllocationSpec(options, self.nodes, self.size, walltime, whole_nodes=nodeset.whole_nodes)
