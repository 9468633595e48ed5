"""The user's caps, and what running and requested allocations take of them."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator

from snakemake_gpu_executor.model.allocation import BEFORE_START, Allocation
from snakemake_gpu_executor.model.shapes import NodeSet
from snakemake_gpu_executor.model.terms import Terms
from snakemake_gpu_executor.policy.snapshot import Order, Snapshot


class Caps:
    def __init__(self, terms: Terms, allocations: Iterable[Allocation] = ()) -> None:
        self._terms = terms
        self._held: dict[object, int] = {a: a.held_gpus for a in allocations if a.for_gpus}
        self._gpus = sum(self._held.values())

    def count(self, holder: object, gpus: int) -> None:
        self._gpus += gpus - self._held.pop(holder, 0)
        if gpus:
            self._held[holder] = gpus

    def passed_by(self, gpus: int, holder: object = None) -> str | None:
        """The setting that forbids a new allocation, or one that is counted already, to have so many."""
        if gpus and self._gpus - self._held.get(holder, 0) + gpus > (self._terms.max_gpus or math.inf):
            return "max_gpus"
        if gpus and holder not in self._held and len(self._held) >= (self._terms.max_allocations or math.inf):
            return "max_allocations"
        return None

    def full_queue(self, nodeset: NodeSet, pending: Counter[NodeSet]) -> str | None:
        if not (most := self._terms.max_pending):
            return None
        alike = [
            count for other, count in pending.items() if count and bool(other.node.gpus) == bool(nodeset.node.gpus)
        ]
        # A full queue in one partition must not shut out another.
        return "max_pending" if (sum(alike) if pending[nodeset] else len(alike)) >= most else None


def within_caps(snapshot: Snapshot, orders: Iterable[Order]) -> Iterator[Order]:
    """What is given back counts until it has gone, and what is asked for ahead counts from now."""
    caps, pending = Caps(snapshot.terms, snapshot.allocations), Counter[NodeSet]()
    pending.update(a.nodeset for a in snapshot.allocations if a.stage in BEFORE_START)
    for order in orders:
        gpus = order.spec.gpus and order.nodeset.most_gpus(order.spec)
        if not (caps.passed_by(gpus) or caps.full_queue(order.nodeset, pending)):
            caps.count(object(), gpus)
            pending[order.nodeset] += 1
            yield order
