"""Where a placed job and its tasks run. A `Shape` gives amounts, and a `Layout` names the nodes too."""

from collections.abc import Sequence
from dataclasses import dataclass

from snakemake_gpu_executor.model.cluster import Size
from snakemake_gpu_executor.model.results import Device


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
