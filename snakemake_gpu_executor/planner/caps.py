"""The user's caps, and what running and requested allocations take of them."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from snakemake_gpu_executor.model.allocation import BEFORE_START, Allocation
from snakemake_gpu_executor.model.config import PlannerConfig
from snakemake_gpu_executor.model.shapes import NodeSet
from snakemake_gpu_executor.planner.snapshot import Order, Snapshot


class Holdings(NamedTuple):
    """What one allocation takes of the caps, over all its nodes."""

    gpus: int
    cpus: int


NONE_HELD = Holdings(0, 0)


def held_by(allocation: Allocation) -> Holdings:
    # An allocation for CPU jobs takes nothing of the cap on GPUs, even if its whole nodes have some.
    gpus = allocation.held_gpus if allocation.for_gpus else 0
    return Holdings(gpus, allocation.held_cpus)


class Caps:
    """Adds up what allocations hold. A holder is any object that stands for one allocation."""

    def __init__(self, config: PlannerConfig, allocations: Iterable[Allocation] = ()) -> None:
        self._config = config
        self._held: dict[object, Holdings] = {}
        self._gpus = 0
        self._cpus = 0
        self._gpu_allocations = 0
        for allocation in allocations:
            self.set_held(allocation, held_by(allocation))

    def set_held(self, holder: object, held: Holdings) -> None:
        """Count `held` for the holder, in place of what it held before."""
        before = self._held.get(holder, NONE_HELD)
        self._held[holder] = held
        self._gpus += held.gpus - before.gpus
        self._cpus += held.cpus - before.cpus
        if held.gpus and not before.gpus:
            self._gpu_allocations += 1
        elif before.gpus and not held.gpus:
            self._gpu_allocations -= 1

    def exceeded_by(self, held: Holdings, holder: object = None) -> str | None:
        """Return the setting that forbids the holder to have so much, or None.

        Without a holder, the question is about a new allocation.
        """
        config = self._config
        before = self._held.get(holder, NONE_HELD)
        if held.gpus:
            if self._gpus - before.gpus + held.gpus > (config.max_gpus or math.inf):
                return "max_gpus"
            if not before.gpus and self._gpu_allocations >= (config.max_allocations or math.inf):
                return "max_allocations"
        if self._cpus - before.cpus + held.cpus > (config.max_cpus or math.inf):
            return "max_cpus"
        return None

    def full_queue(self, nodeset: NodeSet, pending: Counter[NodeSet]) -> str | None:
        """Return "max_pending" if that setting forbids one more request in the node set, or None.

        Requests for GPU jobs and for CPU jobs are counted apart.
        """
        max_pending = self._config.max_pending
        if not max_pending:
            return None
        for_gpus = bool(nodeset.node.gpus)
        counts = [count for other, count in pending.items() if count and bool(other.node.gpus) == for_gpus]
        # A full queue in one partition must not keep out another. So for a node set's
        # first request, each other node set counts only once.
        queued = sum(counts) if pending[nodeset] else len(counts)
        return "max_pending" if queued >= max_pending else None


def within_caps(snapshot: Snapshot, orders: Iterable[Order]) -> Iterator[Order]:
    """Yield the orders that the caps allow, in turn.

    An allocation that is given back counts until it has gone, and one that is asked for ahead counts from now.
    """
    caps = Caps(snapshot.config, snapshot.allocations)
    pending = Counter(allocation.nodeset for allocation in snapshot.allocations if allocation.stage in BEFORE_START)
    for order in orders:
        spec = order.spec
        gpus = order.nodeset.max_gpus(spec) if spec.gpus else 0
        held = Holdings(gpus, spec.nodes * spec.size.cpus)
        if caps.exceeded_by(held) or caps.full_queue(order.nodeset, pending):
            continue
        caps.set_held(object(), held)
        pending[order.nodeset] += 1
        yield order
