"""What is free in an allocation."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, field
from fractions import Fraction

from snakemake_gpu_executor.model.cluster import Size
from snakemake_gpu_executor.model.request import SubmitOptions
from snakemake_gpu_executor.model.scheduling import GrantedNode
from snakemake_gpu_executor.model.shapes import Shape, gpu_equivalents


@dataclass(eq=False)
class HeldNode:
    name: str
    size: Size
    free: Size
    gpu_model: str | None = None
    closed: bool = False

    def suits(self, options: SubmitOptions) -> bool:
        model = options.gpu_model
        if model and model.lower() != (self.gpu_model or "").lower():
            return False
        return not self.closed and self.name not in options.exclude


@dataclass(eq=False)
class Share:
    """The room of one step: one job's, or that of the jobs that share a GPU."""

    shape: Shape
    nodes: list[HeldNode]  # one for each part of the shape
    number: int = 0
    occupants: list[Shape] = field(default_factory=list)

    def gpu_left(self) -> Fraction:
        return Fraction(1) - sum(shape.fraction or 1 for shape in self.occupants)

    def has_seat_for(self, shape: Shape) -> bool:
        room = self.shape.parts[0].minus(shape.seat)
        for occupant in self.occupants:
            room = room.minus(occupant.seat)
        return (shape.fraction or 1) <= self.gpu_left() and min(room) >= 0


class Ledger:
    def __init__(self, nodes: Iterable[GrantedNode]) -> None:
        self.nodes = [HeldNode(node.name, node.size, node.size, node.gpu_model) for node in nodes]
        self.gpus = self.free_gpus = sum(node.size.gpus for node in self.nodes)
        self.cpus = self.free_cpus = sum(node.size.cpus for node in self.nodes)
        self.gpu_equivalents = sum(gpu_equivalents(*node.size) for node in self.nodes)
        self.shared: list[Share] = []
        self._last_number = 0

    def copy(self) -> "Ledger":
        twin, nodes = copy.copy(self), {node: copy.copy(node) for node in self.nodes}
        twin.nodes = list(nodes.values())
        twin.shared = [Share(s.shape, [nodes[s.nodes[0]]], s.number, s.occupants.copy()) for s in self.shared]
        return twin

    def find(self, shape: Shape, options: SubmitOptions) -> Share | None:
        """The tightest place for the job. A shared GPU is filled before another is opened."""
        if shape.fraction:
            seats = [share for share in self.shared if share.nodes[0].suits(options) and share.has_seat_for(shape)]
            if seats:
                return min(seats, key=Share.gpu_left)
        if shape.gpus > self.free_gpus:
            return None
        nodes = match(shape, [(node.free, node) for node in self.nodes if node.suits(options)])
        return Share(shape, nodes) if nodes else None

    def could_hold(self, shape: Shape, options: SubmitOptions) -> bool:
        if len(self.nodes) == 1:  # the usual case, and asked very often
            return len(shape.parts) == 1 and self.nodes[0].size.holds(shape.parts[0]) and self.nodes[0].suits(options)
        return bool(match(shape, [(node.size, node) for node in self.nodes if node.suits(options)]))

    def take(self, share: Share, shape: Shape) -> None:
        if not share.occupants:
            share.number = share.number or self._last_number + 1
            self._last_number = max(self._last_number, share.number)
            for node, part in zip(share.nodes, share.shape.parts, strict=True):
                node.free = node.free.minus(part)
                self.free_gpus -= part.gpus
                self.free_cpus -= part.cpus
            if shape.fraction:
                self.shared.append(share)
        share.occupants.append(shape)

    def give_back(self, share: Share, shape: Shape, for_good: bool = False) -> None:
        """With `for_good` the share is broken, and the allocation shrinks by it."""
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


def match(shape: Shape, rooms: list[tuple[Size, HeldNode]]) -> list[HeldNode] | None:
    """A different node for each part. Parts come largest first, so the tightest fit never misses."""
    rooms.sort(key=lambda room: room[0])
    chosen = []
    for part in shape.parts:
        for index, (room, node) in enumerate(rooms):
            if room.holds(part):
                chosen.append(node)
                del rooms[index]
                break
        else:
            return None
    return chosen
