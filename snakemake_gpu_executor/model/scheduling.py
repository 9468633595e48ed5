"""What is asked of a scheduler, and what it answers."""

import enum
import math
from dataclasses import dataclass, replace

from snakemake_gpu_executor.model.cluster import UNLIMITED, Size
from snakemake_gpu_executor.model.limits import Limits, each
from snakemake_gpu_executor.model.request import SubmitOptions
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

    @property
    def total(self) -> Size:
        return self.size.times(self.nodes)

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
    gpu_mb: int | None = None  # the memory of the smallest, where the agent can tell
    gpus_differ: bool = False  # in memory


@dataclass(frozen=True)
class Grant:
    """What an allocation really holds."""

    job_id: str
    nodes: tuple[GrantedNode, ...]
    seconds_left: float = math.inf


class Phase(enum.StrEnum):
    PENDING = enum.auto()
    BOOTING = enum.auto()  # it has its nodes, which are not ready yet
    RUNNING = enum.auto()
    SUSPENDED = enum.auto()
    ENDING = enum.auto()  # its processes may still be alive
    ENDED = enum.auto()


class PendingReason(enum.StrEnum):
    """Why an allocation is pending."""

    OTHER = enum.auto()
    BUSY = enum.auto()  # others hold what it needs
    LIMIT = enum.auto()  # a quota that a smaller request might pass
    JOB_LIMIT = enum.auto()  # a quota on running jobs, whatever their size
    NEVER = enum.auto()  # it cannot start as requested


class Excess(enum.StrEnum):
    """What a request has too much of, if the scheduler's own words leave no doubt."""

    UNCLEAR = enum.auto()
    TIME = enum.auto()
    GPUS = enum.auto()
    MEMORY = enum.auto()  # or a sum that it may be part of
    SIZE = enum.auto()  # CPUs or nodes
    BUDGET = enum.auto()  # size times time
    NOTHING = enum.auto()  # it is too small, or not allowed at any size


@dataclass(frozen=True)
class Status:
    job_id: str
    phase: Phase
    reason: str = ""
    pending_reason: PendingReason = PendingReason.OTHER
    taken_away: bool = False  # ended by a person, a preemption or a failing node
    excess: Excess = Excess.UNCLEAR
    limits: Limits | None = None  # if the site has moved it to where others hold than we thought
    was_cancelled: bool = False  # by somebody's order


class SubmitFailure(enum.StrEnum):
    """How a submission failed."""

    UNSURE = enum.auto()  # it may have gone through
    QUEUE_FULL = enum.auto()
    WRONG_OPTIONS = enum.auto()  # the account, partition or an option is refused, at any size
    TOO_LARGE = enum.auto()  # a smaller request might be accepted
    MISSPELLED = enum.auto()  # the back end will now spell it another way
    UNKNOWN = enum.auto()  # it may pass, or be a filter's own words


@dataclass(frozen=True)
class DefaultMemory:
    """The megabytes that an allocation gets where it may not ask for any."""

    per_cpu: int | None = None
    per_node: int | None = None

    def bounding(self, limits: Limits) -> Limits:
        """Jobs that would each get a node's default must not have to share it."""
        return replace(limits, job=each(min, limits.job, (math.inf, math.inf, self.per_node or math.inf)))


@dataclass(frozen=True)
class Refusal:
    failure: SubmitFailure
    words: str
    excess: Excess = Excess.UNCLEAR
    default_memory: DefaultMemory | None = None  # from now on, no other can be had
