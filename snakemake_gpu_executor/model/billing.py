"""What a site charges for an allocation."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import assert_never


class Combination(enum.StrEnum):
    """How the charges for an allocation's resources make its bill."""

    SUM = "sum"
    LARGEST = "largest"  # Slurm calls this MAX_TRES.
    LARGEST_PLUS_GPUS = "largest_plus_gpus"  # Slurm calls this MAX_TRES_GRES.


@dataclass(frozen=True)
class Billing:
    """A partition's published weights. Each is the charge for holding one unit, in the site's own currency."""

    gpu: float = 0
    cpu: float = 0
    mem_mb: float = 0
    node: float = 0
    combination: Combination = Combination.SUM

    def rate(self, amounts: Sequence[float], nodes: int = 1) -> float:
        """Return the charge for holding these GPUs, CPUs and megabytes, which are totals over all nodes."""
        gpus, cpus, mem_mb = amounts
        for_gpus = gpus * self.gpu
        others = (cpus * self.cpu, mem_mb * self.mem_mb, nodes * self.node)
        match self.combination:
            case Combination.SUM:
                return for_gpus + sum(others)
            case Combination.LARGEST:
                return max(for_gpus, *others)
            case Combination.LARGEST_PLUS_GPUS:
                return for_gpus + max(others)
            case _:
                assert_never(self.combination)

    def memory_included(self, gpus: float, cpus: float) -> float:
        """Return the megabytes on one node that add nothing to the charge for its GPUs and CPUs."""
        if not self.mem_mb:
            return math.inf
        if self.combination is Combination.SUM:
            return 0
        if self.combination is Combination.LARGEST_PLUS_GPUS:
            gpus = 0
        return max(gpus * self.gpu, cpus * self.cpu) / self.mem_mb
