"""What schedulers and the planner tell each other: nodes, partitions and allocations."""

import enum
import math
from dataclasses import dataclass
from typing import NamedTuple

from snakemake_gpu_executor.resources.request import Route
from snakemake_gpu_executor.units import format_duration, plural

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


@dataclass(frozen=True)
class AllocationSpec:
    """One allocation to ask for. Every client renders this same description."""

    route: Route
    nodes: int
    size: Size  # on each node
    walltime: float
    whole_nodes: bool = False

    @property
    def gpus(self) -> int:
        return self.nodes * self.size.gpus

    def describe(self) -> str:
        size = self.size
        amounts = [plural(size.gpus, "GPU")] * (size.gpus > 0) + [plural(size.cpus, "CPU")]
        amounts += [f"{size.mem_mb} MB"] * (0 < size.mem_mb < UNLIMITED)
        where = f" in {self.route.partition}" if self.route.partition else ""
        return f"{plural(self.nodes, 'node')} with {', '.join(amounts)} for {format_duration(self.walltime)}{where}"


@dataclass(frozen=True)
class GrantedNode:
    name: str
    size: Size
    gpu_model: str | None = None  # None unless all its granted GPUs are known to be of one model


@dataclass(frozen=True)
class Grant:
    """What an allocation really holds."""

    job_id: str
    nodes: tuple[GrantedNode, ...]
    seconds_left: float = math.inf


class Phase(enum.Enum):
    PENDING = enum.auto()
    RUNNING = enum.auto()
    SUSPENDED = enum.auto()
    ENDING = enum.auto()  # its processes may still be alive
    ENDED = enum.auto()


class Obstacle(enum.Enum):
    """Why an allocation is pending."""

    OTHER = enum.auto()
    BUSY = enum.auto()  # others hold what it needs
    LIMIT = enum.auto()  # a quota that a smaller request might pass
    JOB_LIMIT = enum.auto()  # a quota on running jobs, whatever their size
    NEVER = enum.auto()  # it cannot start as requested


@dataclass(frozen=True)
class Status:
    job_id: str
    phase: Phase
    reason: str = ""
    obstacle: Obstacle = Obstacle.OTHER
    taken_away: bool = False  # ended by a person, a preemption or a failing node


class Trouble(enum.Enum):
    """How a submission failed."""

    UNSURE = enum.auto()  # it may have gone through
    QUEUE_FULL = enum.auto()
    WRONG_ROUTE = enum.auto()  # the account, partition or an option is refused, at any size
    REFUSED = enum.auto()  # a smaller request might be accepted
