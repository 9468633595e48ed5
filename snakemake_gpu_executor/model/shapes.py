"""A job's needs in a site's terms: where it runs, and what it takes of each node."""

import math
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property, reduce
from typing import NamedTuple

from snakemake_gpu_executor.model.cluster import Size
from snakemake_gpu_executor.model.limits import NO_LIMITS, Limits
from snakemake_gpu_executor.model.request import SubmitOptions
from snakemake_gpu_executor.model.scheduling import AllocationSpec

# What a CPU and a megabyte count for beside a GPU, roughly as sites and clouds bill them.
GPUS_PER_CPU, GPUS_PER_MB = 1 / 50, 1e-6


def gpu_equivalents(gpus: float, cpus: float, mem_mb: float) -> float:
    return gpus + cpus * GPUS_PER_CPU + mem_mb * GPUS_PER_MB


@dataclass(frozen=True)
class Shape:
    """What a job takes. Jobs of one shape can follow each other in the same step."""

    parts: tuple[Size, ...]  # one for each node, largest first
    tasks: tuple[int, ...] = (1,)
    cpus_per_task: int = 1
    gpus_per_task: int | None = None
    launched: bool = False
    # For part of a GPU, `parts` is the whole step, which has `seats` for jobs like this one.
    fraction: Fraction | None = None
    seats: int = 1
    card_mb: int | None = None  # for a job placed by GPU memory, the usable amount that it was fitted to; 0 if unknown

    @cached_property
    def gpus(self) -> int:
        return sum(part.gpus for part in self.parts)

    @cached_property
    def width(self) -> int:
        """What the job's step is billed for: GPUs, or without any, CPUs."""
        return self.gpus or sum(part.cpus for part in self.parts)

    @cached_property
    def weight(self) -> float:
        """The job's own part of `width`."""
        return self.width / self.seats

    @cached_property
    def need(self) -> tuple[float, float, float]:
        """The job's own GPUs, CPUs and memory, over all its nodes."""
        gpus, cpus, mem_mb = reduce(Size.plus, self.parts)
        return gpus / self.seats, cpus / self.seats, mem_mb / self.seats

    @cached_property
    def gpu_equivalents(self) -> float:
        return gpu_equivalents(*self.need)

    @cached_property
    def seat(self) -> Size:
        """The CPUs and memory of one of the jobs that share a GPU."""
        return Size(0, self.parts[0].cpus // self.seats, self.parts[0].mem_mb // self.seats)

    @cached_property
    def largest(self) -> Size:
        return reduce(Size.at_least, self.parts)

    def paid_in_cpus(self, mb_per_cpu: int, threads_per_core: int = 1) -> "Shape":
        """With the CPUs that its memory takes, where each brings so much."""
        per_task = max(part.mem_mb / tasks / self.seats for part, tasks in zip(self.parts, self.tasks, strict=True))
        cpus = math.ceil(per_task / mb_per_cpu / threads_per_core) * threads_per_core
        if cpus <= self.cpus_per_task:
            return self
        parts = (p._replace(cpus=cpus * tasks * self.seats) for p, tasks in zip(self.parts, self.tasks, strict=True))
        return replace(self, parts=tuple(parts), cpus_per_task=cpus)


@dataclass(frozen=True, eq=False)
class NodeSet:
    """The nodes that a job's allocations may get, and the limits that hold there. Equal ones are one object."""

    options: SubmitOptions  # as declared
    partition: str | None  # as declared, or as chosen
    node: Size  # the most that eligible nodes commonly offer; no GPUs for jobs that use none
    node_names: frozenset[str] = field(repr=False)
    capacity: int  # the GPUs, or CPUs, of all eligible nodes
    max_time: float = math.inf
    default_time: float = math.inf
    min_nodes: int = 1
    whole_nodes: bool = False
    whole_node_gpus: int = 0  # the most that a whole node may bring, whatever is asked for
    solo: bool = False  # each job gets an allocation of its own
    fixed_gpus: bool = False  # every allocation has all the GPUs of `node`
    models: frozenset[str] = frozenset()  # of the GPUs that a job may get
    limits: Limits = NO_LIMITS  # as far as the site publishes them
    why_solo: str = ""

    @cached_property
    def min_gpu_equivalents(self) -> float:
        """What even the smallest allocation is billed for."""
        if self.whole_nodes:
            return self.min_nodes * gpu_equivalents(*self.node._replace(gpus=self.whole_node_gpus))
        return self.min_nodes * (self.node.gpus if self.fixed_gpus else self.min_nodes > 1 and self.node.gpus > 0)

    @cached_property
    def queue_name(self) -> str:
        """The same from run to run."""
        options = self.options
        return "/".join(part or "" for part in (options.cluster, self.partition, options.qos, *sorted(self.models)))

    @property
    def place(self) -> tuple[str | None, str | None]:
        return self.options.cluster, self.partition

    def width(self, size: Size) -> int:
        return size.gpus if self.node.gpus else size.cpus

    def max_gpus(self, spec: AllocationSpec) -> int:
        return spec.nodes * max(spec.size.gpus, self.whole_node_gpus)


class Candidate(NamedTuple):
    """One place where a job can run: the nodes that it may get, and what it takes of each."""

    nodeset: NodeSet
    shape: Shape


def seats_in(step: Size, cpus: int, mem_mb: int, most: int) -> int:
    """CPUs or memory may leave a GPU fewer seats than the jobs' parts of it would."""
    room = [have // need for have, need in ((step.cpus, cpus), (step.mem_mb, mem_mb)) if need]
    return max(1, min([most, *room]))


def round_up(amount: float, steps_per_doubling: int) -> int:
    """Round up to one of a few values for each power of two, wasting under 1/steps."""
    whole = max(math.ceil(amount), 1)
    step = max((1 << (whole.bit_length() - 1)) // steps_per_doubling, 1)
    return -(-whole // step) * step
