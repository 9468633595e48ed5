"""The files in which a running job shows how busy its GPUs are, for `snakemake-gpu status`.

A load is soon out of date, so it replaces the one before, and is in no mailbox or journal.
"""

import contextlib
from collections import defaultdict

from snakemake_gpu_executor.model.results import Device
from snakemake_gpu_executor.protocol import versioned, visibility
from snakemake_gpu_executor.protocol.messages import Message
from snakemake_gpu_executor.protocol.paths import AllocationFolder, safe_name


class GpuLoad(Message, frozen=True):
    """The figures are the whole GPU's, also where several jobs share it."""

    job: str
    device: Device
    percent: int
    used_mb: int
    total_mb: int


class LoadFile:
    """The file for one GPU of one job."""

    def __init__(self, folder: AllocationFolder, job: str, device: Device) -> None:
        self._job = job
        self._device = device
        self._path = folder.loads / f"{'-'.join(map(safe_name, (job, *device)))}.json"

    def write(self, percent: int, used_mb: int, total_mb: int) -> None:
        self._path.parent.mkdir(exist_ok=True)
        versioned.write_private(self._path, GpuLoad(self._job, self._device, percent, used_mb, total_mb))

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()


def read_loads(folder: AllocationFolder) -> dict[str, list[GpuLoad]]:
    """Return the loads of an allocation's GPUs, by the job's key."""
    visibility.refresh([str(folder.loads)])
    loads = defaultdict(list)
    for path in sorted(folder.loads.glob("*.json")):
        if load := versioned.read_private(path, GpuLoad):
            loads[load.job].append(load)
    return loads
