"""The user's caps, and what running and requested allocations take of them."""

import math
from collections import Counter
from collections.abc import Iterable

from snakemake_gpu_executor.model.allocation import BEFORE_START, Allocation
from snakemake_gpu_executor.model.config import PlannerConfig
from snakemake_gpu_executor.model.shapes import NodeSet
from snakemake_gpu_executor.planner.snapshot import Order, Snapshot


class Caps:
    """Adds up what allocations take of the caps. One counts from when it is requested until it has gone."""

    def __init__(self, config: PlannerConfig, allocations: Iterable[Allocation]) -> None:
        self._config = config
        self._taken = Counter[str]()  # The key is a cap's setting.
        self._pending = Counter[NodeSet]()
        for allocation in allocations:
            self.add(allocation)

    def add(self, allocation: Allocation) -> None:
        self._taken.update(_taken_by(allocation))
        if allocation.stage in BEFORE_START:
            self._pending[allocation.nodeset] += 1

    def exceeded_by(self, request: Allocation) -> str | None:
        """Return the setting that forbids one more request, or None."""
        for setting, amount in _taken_by(request).items():
            if self._taken[setting] + amount > (getattr(self._config, setting) or math.inf):
                return setting
        # Requests for GPU jobs and for CPU jobs are counted apart. A full queue in one partition must not keep out
        # another, so for a node set's first request each other node set counts only once.
        counts = [count for nodeset, count in self._pending.items() if bool(nodeset.node.gpus) == request.for_gpus]
        queued = sum(counts) if self._pending[request.nodeset] else len(counts)
        return "max_pending" if queued >= (self._config.max_pending or math.inf) else None


def _taken_by(allocation: Allocation) -> dict[str, int]:
    """Return what an allocation takes of each cap, by the cap's setting."""
    # An allocation for CPU jobs takes nothing of the caps on GPUs, even if its whole nodes have some.
    of_gpu_caps = {"max_gpus": allocation.held_gpus, "max_allocations": 1} if allocation.for_gpus else {}
    return of_gpu_caps | {"max_cpus": allocation.held_cpus}


def within_caps(snapshot: Snapshot, orders: Iterable[Order]) -> tuple[list[Order], set[str]]:
    """Return the orders that the caps allow, and the settings that forbid the others."""
    caps = Caps(snapshot.config, snapshot.allocations)
    allowed = []
    binding = set()
    for order in orders:
        request = order.as_request()
        if setting := caps.exceeded_by(request):
            binding.add(setting)
        else:
            caps.add(request)
            allowed.append(order)
    return allowed, binding
