"""A site's nodes and partitions."""

import math
from dataclasses import dataclass
from typing import NamedTuple

UNLIMITED = 10**12  # CPUs or megabytes of a node that does not say


class Size(NamedTuple):
    """An amount of one node."""

    gpus: int = 0
    cpus: int = 0
    mem_mb: int = 0  # 0 where memory is not tracked

    def plus(self, other: "Size") -> "Size":
        return Size(self.gpus + other.gpus, self.cpus + other.cpus, self.mem_mb + other.mem_mb)

    def minus(self, other: "Size") -> "Size":
        return Size(self.gpus - other.gpus, self.cpus - other.cpus, self.mem_mb - other.mem_mb)

    def holds(self, other: "Size") -> bool:
        return self.gpus >= other.gpus and self.cpus >= other.cpus and self.mem_mb >= other.mem_mb

    def at_most(self, other: "Size") -> "Size":
        return Size(*map(min, self, other))

    def at_least(self, other: "Size") -> "Size":
        return Size(*map(max, self, other))


@dataclass(frozen=True)
class NodeKind:
    """Nodes with the same hardware."""

    names: frozenset[str]
    cpus: int
    mem_mb: int
    gpus: tuple[tuple[str, int], ...] = ()  # by model; "" where the site names none
    threads_per_core: int = 1
    features: frozenset[str] = frozenset()

    def gpu_count(self, model: str | None = None) -> int:
        return sum(count for name, count in self.gpus if model is None or name.lower() == model.lower())


@dataclass(frozen=True)
class Partition:
    name: str | None  # None: whatever the scheduler picks
    nodes: tuple[NodeKind, ...]
    default: bool = True
    max_time: float = math.inf
    default_time: float | None = None
    min_nodes: int = 1
    max_nodes: int = UNLIMITED
    whole_nodes: bool = False
    preemptible: bool = False
    restricted: bool = False  # to some QOS, which the user's default may not be
    tracks_memory: bool = True
    default_mem_per_gpu: int | None = None
    default_mem_per_cpu: int | None = None
    default_mem_per_node: int | None = None
    closed: str | None = None  # why this user cannot use it, as far as can be told
