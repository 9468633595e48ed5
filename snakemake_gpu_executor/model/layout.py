"""Where a placed job and its tasks run."""

from collections.abc import Sequence
from dataclasses import dataclass

from snakemake_gpu_executor.model.cluster import Size
from snakemake_gpu_executor.model.job import Device


@dataclass(frozen=True)
class Part:
    """A job's share of one node."""

    node: str
    gpus: int
    cpus: int
    mem_mb: int
    tasks: int = 1
    devices: tuple[str, ...] | None = None  # None where the scheduler picks them

    @property
    def size(self) -> Size:
        return Size(self.gpus, self.cpus, self.mem_mb)


@dataclass(frozen=True)
class Layout:
    parts: tuple[Part, ...]
    cpus_per_task: int = 1
    gpus_per_task: int | None = None
    launched: bool = False  # the job's command starts its tasks
    fraction: float | None = None  # of the GPU that it shares

    @property
    def nodes(self) -> list[str]:
        return [part.node for part in self.parts]

    def ranks(self) -> list[tuple[Part, int]]:
        """Each task's part and local rank, in rank order."""
        return [(part, local) for part in self.parts for local in range(part.tasks)]


def describe_devices(devices: Sequence[Device], nodes: Sequence[str]) -> str:
    by_node = {node: [device for where, device in devices if where == node] for node in nodes}
    return ", ".join(f"{node} GPU {','.join(ids)}" if ids else node for node, ids in by_node.items())
