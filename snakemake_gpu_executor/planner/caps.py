"""The user's caps, and what running and requested allocations take of them."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator

from snakemake_gpu_executor.model.allocation import BEFORE_START, Allocation
from snakemake_gpu_executor.model.config import PlannerConfig
from snakemake_gpu_executor.model.shapes import NodeSet
from snakemake_gpu_executor.planner.snapshot import Order, Snapshot

Held = tuple[int, int]  # GPUs and CPUs
NONE_HELD = (0, 0)


def held_by(allocation: Allocation) -> Held:
    return allocation.for_gpus * allocation.held_gpus, allocation.held_cpus


class Caps:
    def __init__(self, config: PlannerConfig, allocations: Iterable[Allocation] = ()) -> None:
        self._config = config
        self._held: dict[object, Held] = {}
        self._gpus = self._cpus = self._with_gpus = 0
        for allocation in allocations:
            self.count(allocation, held_by(allocation))

    def count(self, holder: object, held: Held) -> None:
        gpus, cpus = self._held.get(holder, NONE_HELD)
        self._held[holder] = held
        self._gpus += held[0] - gpus
        self._cpus += held[1] - cpus
        self._with_gpus += bool(held[0]) - bool(gpus)

    def passed_by(self, held: Held, holder: object = None) -> str | None:
        """The setting that forbids a new allocation, or one that is counted already, to have so much."""
        config, (gpus, cpus) = self._config, self._held.get(holder, NONE_HELD)
        if held[0] and self._gpus - gpus + held[0] > (config.max_gpus or math.inf):
            return "max_gpus"
        if held[0] and not gpus and self._with_gpus >= (config.max_allocations or math.inf):
            return "max_allocations"
        return "max_cpus" if self._cpus - cpus + held[1] > (config.max_cpus or math.inf) else None

    def full_queue(self, nodeset: NodeSet, pending: Counter[NodeSet]) -> str | None:
        if not (most := self._config.max_pending):
            return None
        alike = [
            count for other, count in pending.items() if count and bool(other.node.gpus) == bool(nodeset.node.gpus)
        ]
        # A full queue in one partition must not shut out another.
        return "max_pending" if (sum(alike) if pending[nodeset] else len(alike)) >= most else None


def within_caps(snapshot: Snapshot, orders: Iterable[Order]) -> Iterator[Order]:
    """What is given back counts until it has gone, and what is asked for ahead counts from now."""
    caps, pending = Caps(snapshot.config, snapshot.allocations), Counter[NodeSet]()
    pending.update(a.nodeset for a in snapshot.allocations if a.stage in BEFORE_START)
    for order in orders:
        spec = order.spec
        held = spec.gpus and order.nodeset.max_gpus(spec), spec.nodes * spec.size.cpus
        if not (caps.passed_by(held) or caps.full_queue(order.nodeset, pending)):
            caps.count(object(), held)
            pending[order.nodeset] += 1
            yield order
