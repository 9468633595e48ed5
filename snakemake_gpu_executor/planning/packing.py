"""Packs jobs that should start now into single-node allocations, greedily."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from snakemake_gpu_executor.cluster import Size

# What one more allocation is worth, in GPU-seconds: it is another queue wait to lose and
# another job for the scheduler. Without a price, every job would get its own.
ALLOCATION_PRICE = 300.0


class Item(NamedTuple):
    size: Size
    horizon: float  # for how long it, and the jobs that follow it, keep their place busy
    number: int = 0


Bin = list[Item]


def total(sizes: Iterable[Size]) -> Size:
    return reduce(Size.plus, sizes, Size())


@dataclass(frozen=True)
class Problem:
    items: Sequence[Item]
    node: Size
    whole_nodes: bool = False  # a bin costs the whole node, however little it holds

    def width(self, size: Size) -> int:
        billed = self.node if self.whole_nodes else size
        return billed.gpus if self.node.gpus else billed.cpus

    def bin_cost(self, size: Size, horizon: float) -> float:
        return self.width(size) * horizon + ALLOCATION_PRICE

    def cost(self, bins: Iterable[Bin]) -> float:
        """GPU-seconds held, plus the price of the allocations."""
        return sum(self.bin_cost(total(i.size for i in bin), max(i.horizon for i in bin)) for bin in bins)

    def is_valid(self, bins: Sequence[Bin]) -> bool:
        packed = sorted(item for bin in bins for item in bin)
        return packed == sorted(self.items) and all(self.node.holds(total(i.size for i in bin)) for bin in bins)


def greedy(problem: Problem) -> list[Bin]:
    """Longest first; each item goes where it adds the least cost."""
    bins: list[Bin] = []
    loads: list[Size] = []
    for item in sorted(problem.items, key=lambda item: (item.horizon, item.size), reverse=True):
        best, least = None, problem.bin_cost(item.size, item.horizon)
        for index, load in enumerate(loads):
            grown = load.plus(item.size)
            if problem.node.holds(grown):
                added = (problem.width(grown) - problem.width(load)) * bins[index][0].horizon
                if added < least:
                    best, least = index, added
        if best is None:
            bins.append([item])
            loads.append(item.size)
        else:
            bins[best].append(item)
            loads[best] = loads[best].plus(item.size)
    return bins
