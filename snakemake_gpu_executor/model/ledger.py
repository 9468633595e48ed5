"""What is free in an allocation, node by node, and how much of it the user's caps leave."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import reduce

from snakemake_gpu_executor.model.cluster import UNLIMITED, Size
from snakemake_gpu_executor.model.request import SubmitOptions
from snakemake_gpu_executor.model.scheduling import GrantedNode
from snakemake_gpu_executor.model.shapes import Shape


@dataclass(eq=False)
class HeldNode:
    """An allocation's part of one node."""

    name: str
    size: Size
    free: Size
    gpu_model: str | None = None
    gpu_mb: int | None = None  # The memory of its smallest GPU, where the agent can tell.
    closed: bool = False  # The pool suspects the node, and starts no more jobs on it.

    def suits(self, options: SubmitOptions) -> bool:
        """Return whether a job with these options may run here, whatever its size."""
        model = options.gpu_model
        if model and model.lower() != (self.gpu_model or "").lower():
            return False
        return not self.closed and self.name not in options.exclude


@dataclass(eq=False)
class Share:
    """What one step holds: the resources of one job, or of all the jobs that share a GPU."""

    shape: Shape  # That of the job which opened the share.
    nodes: list[HeldNode]  # One for each part of the shape.
    number: int = 0  # Unique in the allocation, and 0 until the share is taken.
    occupants: list[Shape] = field(default_factory=list)

    def gpu_left(self) -> Fraction:
        """Return the part of a shared GPU that no job has taken."""
        return Fraction(1) - sum(shape.fraction or 1 for shape in self.occupants)

    def has_seat_for(self, shape: Shape) -> bool:
        """Return whether the GPU, CPUs and memory of the step hold one more job."""
        left = self.shape.parts[0].minus(shape.seat)
        for occupant in self.occupants:
            left = left.minus(occupant.seat)
        return (shape.fraction or 1) <= self.gpu_left() and min(left) >= 0


class Ledger:
    """Counts what the jobs in one allocation hold. Which devices they get is the agent's matter."""

    def __init__(self, nodes: Iterable[GrantedNode]) -> None:
        self.nodes = [HeldNode(node.name, node.size, node.size, node.gpu_model, node.gpu_mb) for node in nodes]
        # These totals are as granted. They do not shrink when a share is lost.
        self.total = reduce(Size.plus, (node.size for node in self.nodes), Size())
        self.gpus = self.total.gpus
        self.cpus = self.total.cpus
        self.free_gpus = self.gpus
        self.free_cpus = self.cpus
        self.shared: list[Share] = []  # The shares that further jobs may join.
        self._last_number = 0

    @property
    def free(self) -> Size:
        """What no share holds, over all nodes."""
        return reduce(Size.plus, (node.free for node in self.nodes))

    @property
    def has_space(self) -> bool:
        """Whether a GPU, a CPU or a seat may be free."""
        return bool(self.free_gpus or self.free_cpus or self.shared)

    def copy(self) -> "Ledger":
        """Return a ledger on which placements can be tried without changing this one."""
        copied_nodes = {node: copy.copy(node) for node in self.nodes}
        copied = copy.copy(self)
        copied.nodes = list(copied_nodes.values())
        copied.shared = [
            Share(share.shape, [copied_nodes[share.nodes[0]]], share.number, share.occupants.copy())
            for share in self.shared
        ]
        return copied

    def find(self, shape: Shape, options: SubmitOptions) -> Share | None:
        """Return the tightest free place for a job, without taking it.

        A shared GPU is filled before another is opened.
        """
        if shape.fraction:
            joinable = [share for share in self.shared if share.nodes[0].suits(options) and share.has_seat_for(shape)]
            if joinable:
                return min(joinable, key=Share.gpu_left)
        if shape.gpus > self.free_gpus:
            return None
        available = [(node.free, node) for node in self.nodes if node.suits(options)]
        nodes = _assign_nodes(shape, available)
        return Share(shape, nodes) if nodes else None

    def could_hold(self, shape: Shape, options: SubmitOptions) -> bool:
        """Return whether the job would fit if the allocation were empty."""
        if len(self.nodes) == 1:  # The planner asks this usual case very often.
            node = self.nodes[0]
            return len(shape.parts) == 1 and node.size.holds(shape.parts[0]) and node.suits(options)
        available = [(node.size, node) for node in self.nodes if node.suits(options)]
        return bool(_assign_nodes(shape, available))

    def take(self, share: Share, shape: Shape) -> None:
        """Put a job into a share. The first job takes the whole share from its nodes."""
        if not share.occupants:
            if not share.number:
                share.number = self._last_number + 1
            self._last_number = max(self._last_number, share.number)
            for node, part in zip(share.nodes, share.shape.parts, strict=True):
                node.free = node.free.minus(part)
                self.free_gpus -= part.gpus
                self.free_cpus -= part.cpus
            if shape.fraction:
                self.shared.append(share)
        share.occupants.append(shape)

    def place(self, shape: Shape, options: SubmitOptions) -> bool:
        """Put a job into the tightest free place, and return whether there was one."""
        share = self.find(shape, options)
        if share:
            self.take(share, shape)
        return share is not None

    def close(self, share: Share) -> None:
        """Let no further job join a share."""
        self.shared.remove(share)

    def give_back(self, share: Share, shape: Shape, for_good: bool = False) -> None:
        """Take a job out of its share. The last job frees the share.

        With `for_good` the share is broken: no job may join it, and the allocation shrinks by it.
        """
        share.occupants.remove(shape)
        if share in self.shared and (for_good or not share.occupants):
            self.shared.remove(share)
        if share.occupants:
            return
        for node, part in zip(share.nodes, share.shape.parts, strict=True):
            if for_good:
                node.size = node.size.minus(part)
            else:
                node.free = node.free.plus(part)
                self.free_gpus += part.gpus
                self.free_cpus += part.cpus


def _assign_nodes(shape: Shape, available: list[tuple[Size, HeldNode]]) -> list[HeldNode] | None:
    """Return a different node for each part of the shape, or None. This uses up `available`.

    Parts come largest first, so giving each the tightest node never misses a solution.
    """
    available.sort(key=lambda entry: entry[0])
    chosen = []
    for part in shape.parts:
        for index, (size, node) in enumerate(available):
            if size.holds(part):
                chosen.append(node)
                del available[index]
                break
        else:
            return None
    return chosen


def capped(nodes: Sequence[GrantedNode], max_gpus: int | None, max_cpus: int | None) -> tuple[GrantedNode, ...]:
    """Trim an existing allocation's nodes to --gpu-max-gpus and --gpu-max-cpus.

    The GPUs are kept on as few nodes as possible, and the CPUs go where the GPUs are.
    Of three nodes with 4 GPUs and 32 CPUs each, caps of 6 and 24 leave one with 4 and
    16, and one with 2 and 8. A node that keeps no CPU is left out. Memory is not trimmed.

    Fitting and the pool both call this and must agree, so what a node keeps does not
    depend on the order of `nodes`. The result is in that order.
    """
    gpu_cap = UNLIMITED if max_gpus is None else max_gpus
    by_name = sorted(nodes, key=lambda node: node.name)
    largest_first = sorted(by_name, key=lambda node: node.size, reverse=True)
    if max_cpus is None or max_cpus >= sum(node.size.cpus for node in nodes):
        gpus = _gpus_to_keep(largest_first, gpu_cap, UNLIMITED)
        return tuple(replace(node, size=node.size._replace(gpus=gpus[node.name])) for node in nodes)
    gpus = _gpus_to_keep(largest_first, gpu_cap, max_cpus)
    cpus = _cpus_to_keep(largest_first, gpus, max_cpus)
    return tuple(
        replace(node, size=Size(gpus[node.name], cpus[node.name], node.size.mem_mb))
        for node in nodes
        if cpus[node.name]
    )


def _gpus_to_keep(nodes: Sequence[GrantedNode], max_gpus: int, max_cpus: int) -> dict[str, int]:
    """Fill the nodes in turn. No further node is used once there is a GPU for every CPU."""
    kept = {}
    total = 0
    for node in nodes:
        kept[node.name] = min(node.size.gpus, max_gpus - total) if total < max_cpus else 0
        total += kept[node.name]
    return kept


def _cpus_to_keep(nodes: Sequence[GrantedNode], gpus: dict[str, int], max_cpus: int) -> dict[str, int]:
    """Divide the CPUs in proportion to the GPUs that are kept, and fill the nodes in turn with the rest."""
    total_gpus = sum(gpus.values())
    kept = dict.fromkeys(gpus, 0)
    left = max_cpus
    for node in nodes:
        if gpus[node.name]:
            proportional = max(max_cpus * gpus[node.name] // total_gpus, 1)
            kept[node.name] = min(proportional, node.size.cpus, left)
            left -= kept[node.name]
    for node in nodes:
        more = min(node.size.cpus - kept[node.name], left)
        kept[node.name] += more
        left -= more
    return kept
