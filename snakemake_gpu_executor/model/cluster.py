"""A site's nodes and partitions."""

import math
import re
from dataclasses import dataclass
from typing import NamedTuple

from snakemake_gpu_executor.model.limits import NO_LIMITS, Limits

_SLICE = re.compile(r"(?<![a-z0-9])\d+g[._-]?\d+g|(?<![a-z])mig(?![a-z])", re.IGNORECASE)  # as in a100_3g.20gb
UNLIMITED = 10**12  # CPUs or megabytes of a node that does not say
# Of a site that does not say. Too few would hold jobs back, while requests for too many only wait.
ASSUMED_NODES = frozenset(f"host{number}" for number in range(2048))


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

    def times(self, nodes: int) -> "Size":
        return Size(self.gpus * nodes, self.cpus * nodes, self.mem_mb * nodes)

    def at_most(self, other: "Size") -> "Size":
        return Size(*map(min, self, other))

    def at_least(self, other: "Size") -> "Size":
        return Size(*map(max, self, other))


def is_slice(model: str) -> bool:
    """Whether the name is that of a MIG slice, which sites count as a GPU."""
    return bool(_SLICE.search(model))


class Gres(NamedTuple):
    """Something other than GPUs that a node offers."""

    name: str  # with its type, if it has one
    amount: int
    only_selects: bool = False  # jobs do not use it up

    def is_called(self, name: str) -> bool:
        return name in (self.name, self.name.partition(":")[0])


@dataclass(frozen=True)
class NodeType:
    """Nodes with the same hardware."""

    names: frozenset[str]
    cpus: int
    mem_mb: int
    gpus: tuple[tuple[str, int], ...] = ()  # by model; "" where the site names none
    threads_per_core: int = 1
    features: frozenset[str] | None = frozenset()  # None if the site does not say
    gres: tuple[Gres, ...] = ()

    def gpu_count(self, model: str | None = None) -> int:
        return sum(count for name, count in self.gpus if model is None or name.lower() == model.lower())

    def amount_of(self, name: str) -> int:
        return sum(gres.amount for gres in self.gres if gres.is_called(name))


@dataclass(frozen=True)
class Partition:
    name: str | None  # None: whatever the scheduler picks
    nodes: tuple[NodeType, ...]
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
    shunned: str | None = None  # why it is not for us to choose, though it may take jobs
    default_cpus_per_gpu: int | None = None
    max_mem_per_cpu: int | None = None  # more is paid for with more CPUs
    limits: Limits = NO_LIMITS
    hides_gpus: bool = False  # a setting says how many a node has, and any part of them can be asked for
    guesses_memory: bool = False  # the defaults are ours, and a plain job would ask for none

    @property
    def gpus(self) -> int:
        return sum(node_type.gpu_count() * len(node_type.names) for node_type in self.nodes)
