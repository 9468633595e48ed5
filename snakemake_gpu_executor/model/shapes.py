"""A job's needs in a site's terms. A `Shape` says what it takes of each node, and a `Layout` names the nodes too."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from fractions import Fraction
from functools import cached_property, reduce
from typing import NamedTuple

from snakemake_gpu_executor.model.billing import Billing
from snakemake_gpu_executor.model.cluster import Size
from snakemake_gpu_executor.model.limits import NO_LIMITS, Amounts, Limits
from snakemake_gpu_executor.model.request import SubmitOptions
from snakemake_gpu_executor.model.results import Device
from snakemake_gpu_executor.model.scheduling import AllocationSpec

# The price of a CPU on a node without GPUs, roughly as sites and clouds bill it.
GPUS_PER_CPU = 1 / 50

# A place that costs anything counts as this many times as dear as one that is free.
MAX_PRICE_RATIO = 10.0

# An allocation counts as no dearer than another up to this multiple of its price.
SAME_PRICE = 1.01

# The tolerance for comparing amounts, since parts of a GPU do not add up exactly.
EPSILON = 1e-6


@dataclass(frozen=True)
class Shape:
    """What a job takes. Jobs of one shape can follow each other in the same step.

    For a job that shares a GPU, `parts` describes the whole step. With gpus="1/4" and
    2 CPUs, that is one part of 1 GPU and 8 CPUs, with 4 seats.
    """

    parts: tuple[Size, ...]  # One for each node, largest first.
    tasks: tuple[int, ...] = (1,)  # On each node.
    cpus_per_task: int = 1
    gpus_per_task: int | None = None
    launched: bool = False  # The job's command starts its tasks itself.
    fraction: Fraction | None = None  # The job's part of a shared GPU, or None for whole GPUs.
    seats: int = 1  # How many jobs like this one the step holds.
    # For a job that is placed by GPU memory, the usable memory of the card that it
    # was fitted to, or 0 if that is unknown. None for any other job.
    card_mb: int | None = None

    @cached_property
    def gpus(self) -> int:
        """The GPUs of the job's step, over all nodes."""
        return sum(part.gpus for part in self.parts)

    @cached_property
    def width(self) -> int:
        """What the job's step is billed for: its GPUs, or without any, its CPUs."""
        return self.gpus or sum(part.cpus for part in self.parts)

    @cached_property
    def weight(self) -> float:
        """The job's own part of `width`."""
        return self.width / self.seats

    @cached_property
    def need(self) -> Amounts:
        """The job's own GPUs, CPUs and memory, over all its nodes."""
        gpus, cpus, mem_mb = reduce(Size.plus, self.parts)
        return gpus / self.seats, cpus / self.seats, mem_mb / self.seats

    @cached_property
    def placement_order(self) -> tuple[int, int]:
        """A key that is lowest for the shape that is hardest to place, and so should be placed first."""
        return -len(self.parts), -self.gpus

    @cached_property
    def seat(self) -> Size:
        """The CPUs and memory of one of the jobs that share a GPU."""
        step = self.parts[0]
        return Size(0, step.cpus // self.seats, step.mem_mb // self.seats)

    @cached_property
    def largest(self) -> Size:
        """The smallest size that holds each of the parts."""
        return reduce(Size.at_least, self.parts)

    def paid_in_cpus(self, mb_per_cpu: int, threads_per_core: int = 1) -> "Shape":
        """Return the shape with enough CPUs for its memory, at a site where each CPU brings `mb_per_cpu`."""
        parts_and_tasks = list(zip(self.parts, self.tasks, strict=True))
        mb_per_task = max(part.mem_mb / tasks / self.seats for part, tasks in parts_and_tasks)
        cores_per_task = math.ceil(mb_per_task / mb_per_cpu / threads_per_core)
        cpus_per_task = cores_per_task * threads_per_core
        if cpus_per_task <= self.cpus_per_task:
            return self
        parts = tuple(part._replace(cpus=cpus_per_task * tasks * self.seats) for part, tasks in parts_and_tasks)
        return replace(self, parts=parts, cpus_per_task=cpus_per_task)


@dataclass(frozen=True, eq=False)
class NodeSet:
    """The nodes that a job's allocations may get, and the limits that hold there.

    Node sets compare by identity, which is fast. Fitting returns the same object for equal ones.
    """

    options: SubmitOptions  # With the partition as declared, which may be None.
    partition: str | None  # The one to ask for, or a list with commas.
    # The most that an allocation asks of one node: what the eligible nodes commonly
    # offer. For jobs that use no GPU, it has none.
    node: Size
    node_names: frozenset[str] = field(repr=False)
    capacity: int  # The width of all eligible nodes together.
    max_time: float = math.inf
    default_time: float = math.inf  # What a job that declares no runtime gets.
    min_nodes: int = 1
    site_min_nodes: int = 1  # What `min_nodes` would be without --gpu-nodes.
    whole_nodes: bool = False  # Nodes are granted and billed whole.
    whole_node_gpus: int = 0  # The most GPUs that a whole node may bring, whatever is asked for.
    solo: bool = False  # Each job gets an allocation of its own.
    fixed_gpus: bool = False  # Every allocation has all the GPUs of `node`.
    models: frozenset[str] = frozenset()  # The GPU models that a job may get.
    limits: Limits = NO_LIMITS  # As far as the site publishes them.
    why_solo: str = ""
    billing: Billing | None = None  # None if the site publishes no weights.
    # What the commonest eligible node has, whatever the user's caps. An amount that the site does not say is 0.
    hardware: Size = field(default_factory=Size)
    # The kinds of GPU that a job may get. Unlike `models`, this tells apart those that the site gives no name.
    cards: frozenset[str] = frozenset()
    preemptible: bool = False
    usage_factor: float = 1.0  # The site multiplies the charge by this.

    @cached_property
    def partitions(self) -> tuple[str, ...]:
        """The names in `partition`."""
        return tuple(self.partition.split(",")) if self.partition else ()

    @property
    def is_list(self) -> bool:
        """Whether one request waits in several partitions."""
        return len(self.partitions) > 1

    @property
    def longest_time(self) -> float:
        """The most wall time that an allocation can have."""
        return min(self.max_time, self.limits.seconds or math.inf)

    @cached_property
    def label(self) -> str:
        """The node set's name in messages, such as "gpu (h100, QOS scavenge)"."""
        details = [self.options.gpu_model, self.options.qos and f"QOS {self.options.qos}"]
        name = self.partition or "the default queue"
        return f"{name} ({', '.join(filter(None, details))})" if any(details) else name

    def includes(self, other: "NodeSet") -> bool:
        """Return whether this is a list of partitions, and `other` is one of them alone."""
        return (
            self.is_list
            and other.partition in self.partitions
            and (other.options.gpu_model, other.options.qos) == (self.options.gpu_model, self.options.qos)
        )

    def has_only_cards_of(self, other: "NodeSet") -> bool:
        """Return whether every GPU here is of a kind that a job could also have got there."""
        if self.cards <= other.cards:
            return True
        return self.options.gpu_model == other.options.gpu_model and self.node_names <= other.node_names

    @property
    def has_min_size(self) -> bool:
        """Whether an allocation may have to be larger than its only job."""
        return self.whole_nodes or self.fixed_gpus or (self.min_nodes > 1 and self.node.gpus > 0)

    def price(self, amounts: Amounts, nodes: int = 1) -> float:
        """Return how many GPUs would be billed as much as these amounts. A whole node has the price of its GPUs.

        Where the site publishes no weights, the amounts count as the largest part of a node that they keep from others.
        """
        if self._rate_of_one_gpu:
            assert self.billing
            return self.billing.rate(amounts, nodes) / self._rate_of_one_gpu
        return self._blocked(amounts)

    def costs_no_more(self, larger: Size, size: Size) -> bool:
        """Return whether the larger size on a node is no dearer, and keeps no more of the node from other jobs."""
        return all(measure(larger) <= measure(size) + EPSILON for measure in (self.price, self._blocked))

    def _blocked(self, amounts: Amounts) -> float:
        """Return the largest part of a node that the amounts keep from others, in GPUs."""
        gpus, cpus, mem_mb = amounts
        part = max(cpus / (self.hardware.cpus or math.inf), mem_mb / (self.hardware.mem_mb or math.inf))
        return max(gpus or cpus * GPUS_PER_CPU, part * self._node_price)

    @cached_property
    def _node_price(self) -> float:
        return self.hardware.gpus or self.hardware.cpus * GPUS_PER_CPU

    @cached_property
    def _rate_of_one_gpu(self) -> float:
        """The site's charge for one GPU's part of a node, or 0 if that is not known."""
        if not self.billing or not self._node_price:
            return 0.0
        return self.billing.rate(self.hardware) / self._node_price

    @cached_property
    def queue_name(self) -> str:
        """The key under which queue waits are stored. It is the same from run to run."""
        names = [self.options.cluster, self.partition, self.options.qos, *sorted(self.models)]
        return "/".join(name or "" for name in names)

    @property
    def cluster_and_partition(self) -> tuple[str | None, str | None]:
        return self.options.cluster, self.partition

    def width(self, size: Size) -> int:
        """Return the GPUs of `size`, or in a node set for CPU jobs its CPUs."""
        return size.gpus if self.node.gpus else size.cpus

    def max_gpus(self, spec: AllocationSpec) -> int:
        """Return the most GPUs that the allocation may turn out to have."""
        return spec.nodes * max(spec.size.gpus, self.whole_node_gpus)


_nodesets: dict[tuple[object, ...], NodeSet] = {}


def shared_nodeset(nodeset: NodeSet) -> NodeSet:
    """Return the one object that stands for all node sets with these fields."""
    key = (*(getattr(nodeset, each.name) for each in fields(nodeset)), nodeset.options.any_partition)
    return _nodesets.setdefault(key, nodeset)


class Candidate(NamedTuple):
    """One place where a job can run: the nodes that it may get, and what it takes of each."""

    nodeset: NodeSet
    shape: Shape

    def price_over(self, other: "Candidate") -> float:
        """Return how many times as much the site charges here as there, for each second of the job by itself."""
        # Where only one of the two has weights, Slurm bills the other's CPUs.
        by_default = Billing(cpu=1) if self.nodeset.billing or other.nodeset.billing else Billing(gpu=1)
        own_rate = self.rate(by_default)
        other_rate = other.rate(by_default)
        if own_rate == other_rate:
            return 1.0
        return min(own_rate / other_rate, MAX_PRICE_RATIO) if other_rate else MAX_PRICE_RATIO

    def rate(self, by_default: Billing) -> float:
        """Return the site's charge for the job by itself, by these weights if the partition has none."""
        nodeset = self.nodeset
        nodes = max(len(self.shape.parts), nodeset.min_nodes)
        amounts: Sequence[float] = nodeset.hardware.times(nodes)
        if not nodeset.whole_nodes:
            amounts = [amount * nodes / len(self.shape.parts) for amount in self.shape.need]
        return nodeset.usage_factor * (nodeset.billing or by_default).rate(amounts, nodes)


def seats_in(step: Size, cpus: int, mem_mb: int, max_seats: int) -> int:
    """Return how many jobs with these CPUs and memory a step holds, from 1 to `max_seats`."""
    seats = max_seats
    if cpus:
        seats = min(seats, step.cpus // cpus)
    if mem_mb:
        seats = min(seats, step.mem_mb // mem_mb)
    return max(1, seats)


def need_per_width(counts: Iterable[tuple[Shape, int]]) -> Amounts:
    """Return the GPUs, CPUs and memory that so many jobs of each shape need for one unit of their width."""
    totals = [[count * amount for amount in (shape.weight, *shape.need)] for shape, count in counts]
    width, gpus, cpus, mem_mb = map(sum, zip(*totals, strict=True))
    return gpus / width, cpus / width, mem_mb / width


def round_up(amount: float, steps_per_doubling: int) -> int:
    """Round up to one of a few values between two powers of two, so that similar amounts become equal.

    With 4 steps, the values from 16 on are 16, 20, 24, 28, 32, 40 and so on. That adds less than a quarter.
    """
    whole = max(math.ceil(amount), 1)
    power_of_two = 1 << (whole.bit_length() - 1)
    step = max(power_of_two // steps_per_doubling, 1)
    return (whole + step - 1) // step * step


@dataclass(frozen=True)
class Part:
    """A job's share of one node."""

    node: str
    gpus: int
    cpus: int
    mem_mb: int
    tasks: int = 1
    devices: tuple[str, ...] | None = None  # None where the scheduler picks the GPUs.

    @property
    def size(self) -> Size:
        return Size(self.gpus, self.cpus, self.mem_mb)


@dataclass(frozen=True)
class Layout:
    """A job's shares of all its nodes. Rank 0 is on the first."""

    parts: tuple[Part, ...]
    cpus_per_task: int = 1
    gpus_per_task: int | None = None
    launched: bool = False  # The job's command starts its tasks itself.
    fraction: float | None = None  # The job's part of a shared GPU, or None for whole GPUs.

    @property
    def gpus(self) -> int:
        """The GPUs of the job's step, over all nodes."""
        return sum(part.gpus for part in self.parts)

    @property
    def nodes(self) -> list[str]:
        return [part.node for part in self.parts]

    def ranks(self) -> list[tuple[Part, int]]:
        """Return each task's part and local rank, in the order of global ranks."""
        return [(part, local_rank) for part in self.parts for local_rank in range(part.tasks)]


def describe_devices(devices: Sequence[Device], nodes: Sequence[str]) -> str:
    """Return a text such as "a GPU 0,1, b", in which node b holds none of the job's GPUs."""
    descriptions = []
    for node in dict.fromkeys(nodes):
        ids = [device for device_node, device in devices if device_node == node]
        descriptions.append(f"{node} GPU {','.join(ids)}" if ids else node)
    return ", ".join(descriptions)
