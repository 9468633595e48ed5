"""What is asked of a scheduler, and what it answers."""

import enum
import math
from dataclasses import dataclass

from snakemake_gpu_executor.model.request import SubmitOptions
from snakemake_gpu_executor.model.site import UNLIMITED, Size
from snakemake_gpu_executor.model.units import format_duration, plural


@dataclass(frozen=True)
class AllocationSpec:
    """One allocation to ask for. Every client renders this same description."""

    options: SubmitOptions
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
        where = f" in {self.options.partition}" if self.options.partition else ""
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


class Phase(enum.StrEnum):
    PENDING = enum.auto()
    RUNNING = enum.auto()
    SUSPENDED = enum.auto()
    ENDING = enum.auto()  # its processes may still be alive
    ENDED = enum.auto()


class Obstacle(enum.StrEnum):
    """Why an allocation is pending."""

    OTHER = enum.auto()
    BUSY = enum.auto()  # others hold what it needs
    LIMIT = enum.auto()  # a quota that a smaller request might pass
    JOB_LIMIT = enum.auto()  # a quota on running jobs, whatever their size
    NEVER = enum.auto()  # it cannot start as requested


class Excess(enum.StrEnum):
    """What the scheduler's words say that a request has too much of."""

    UNCLEAR = enum.auto()
    TIME = enum.auto()
    GPUS = enum.auto()


@dataclass(frozen=True)
class Status:
    job_id: str
    phase: Phase
    reason: str = ""
    obstacle: Obstacle = Obstacle.OTHER
    taken_away: bool = False  # ended by a person, a preemption or a failing node
    excess: Excess = Excess.UNCLEAR


class Trouble(enum.StrEnum):
    """How a submission failed."""

    UNSURE = enum.auto()  # it may have gone through
    QUEUE_FULL = enum.auto()
    WRONG_OPTIONS = enum.auto()  # the account, partition or an option is refused, at any size
    TOO_LARGE = enum.auto()  # a smaller request might be accepted
    UNKNOWN = enum.auto()  # it may pass, or be a filter's own words


@dataclass(frozen=True)
class Refusal:
    trouble: Trouble
    words: str
    excess: Excess = Excess.UNCLEAR
