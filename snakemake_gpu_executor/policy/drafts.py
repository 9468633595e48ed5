"""Hypothetical allocations: the classes to choose from, and how one grows with the jobs that claim it."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from snakemake_gpu_executor.cluster import AllocationSpec, Size
from snakemake_gpu_executor.policy.fitting import within_site_limits
from snakemake_gpu_executor.policy.model import Kind
from snakemake_gpu_executor.policy.shapes import Venue
from snakemake_gpu_executor.policy.snapshot import Concession, Snapshot

MARGIN = 120.0  # for start-up, and the grace that an overrunning job gets
# Among other users, a request waits in proportion to these powers of its width and time. Short ones backfill alike.
WIDTH_POWER, TIME_POWER, SHORT_REQUEST = 0.8, 0.6, 1800.0


class Offer(NamedTuple):
    """A class of allocation."""

    width: int = 1  # a wider job gets its own width
    stretch: float = math.inf  # its time, over what one job needs
    most: float = math.inf  # allocations; beyond those, a job waits if one of them could take it
    first: tuple[tuple[Kind, ...], ...] = ()  # groups of waiting jobs to get one allocation each, whatever the class


@dataclass(frozen=True)
class Draft:
    venue: Venue
    nodes: int
    asked: Size  # on each node, by its first jobs
    kinds: tuple[Kind, ...]

    @staticmethod
    @lru_cache(maxsize=1 << 12)
    def for_one(kind: Kind) -> "Draft":
        return Draft(kind.venue, max(len(kind.shape.parts), kind.venue.min_nodes), kind.shape.largest, (kind,))

    def grown_for(self, kind: Kind, width: float) -> "Draft | None":
        """With room for one more such job, if its class and the nodes allow."""
        venue, asked = self.venue, self.asked.plus(kind.shape.largest)
        is_too_wide = venue.width(asked) > width and not (venue.fixed_gpus or venue.whole_nodes)
        if is_too_wide or venue.solo or len(kind.shape.parts) > self.nodes or not venue.node.holds(asked):
            return None
        return Draft(venue, self.nodes, asked, self.kinds)

    @cached_property
    def size(self) -> Size:
        venue = self.venue
        if venue.whole_nodes:
            return venue.node.at_least(self.asked)
        return self.asked._replace(gpus=max(venue.node.gpus, self.asked.gpus)) if venue.fixed_gpus else self.asked

    @property
    def held_gpus(self) -> int:
        return self.nodes * max(self.size.gpus, self.venue.whole_node_gpus) if self.size.gpus else 0

    def with_leeway(self, snapshot: Snapshot, width: int, hungriest: tuple[float, ...]) -> "Draft":
        """With what later jobs may take for each unit of width, up to that width's part of a node."""
        venue, size = self.venue, self.size
        part, whole = min(max(width, venue.width(size)), venue.width(venue.node)), venue.width(venue.node)
        wanted = Size(*(int(part * min(need, have / whole)) for need, have in zip(hungriest, venue.node, strict=True)))
        if size.holds(wanted) or venue.solo or Concession.MEMORY in snapshot.queues[venue].concessions:
            return self
        return Draft(venue, self.nodes, within_site_limits(wanted, snapshot.terms).at_least(size), self.kinds)

    def walltimes(self, snapshot: Snapshot, stretch: float) -> tuple[float, float]:
        """What its first jobs need by themselves, and what it gets."""
        venue, terms = self.venue, snapshot.terms
        longest = max(self.kinds, key=lambda kind: kind.limit)
        if venue.node.gpus and terms.walltime:
            return terms.walltime, terms.walltime
        if Concession.TIME in snapshot.queues[venue].concessions or not longest.runtime:
            return longest.limit, longest.limit
        least = min(longest.limit + MARGIN, venue.max_time)
        return least, least if venue.solo else max(least, min(stretch * least, venue.max_time, terms.max_lifetime))

    def bulk(self, size: Size, least: float, walltime: float) -> float:
        narrowest = max(self.venue.width(Draft.for_one(kind).size) for kind in self.kinds) or 1
        longer = 1.0 if walltime <= least else (walltime + SHORT_REQUEST) / (least + SHORT_REQUEST)
        return float((self.venue.width(size) / narrowest) ** WIDTH_POWER * longer**TIME_POWER)

    def spec(self, snapshot: Snapshot, size: Size, walltime: float) -> AllocationSpec:
        venue = self.venue
        avoided = (
            snapshot.avoided_nodes if len(venue.node_names - snapshot.avoided_nodes) >= self.nodes else frozenset()
        )
        route = replace(venue.route, partition=venue.partition, exclude=venue.route.exclude | avoided)
        minutes = walltime if math.isinf(walltime) else math.ceil(walltime / 60) * 60.0
        return AllocationSpec(route, self.nodes, size, minutes, venue.whole_nodes)
