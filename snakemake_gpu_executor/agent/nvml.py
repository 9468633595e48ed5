"""One GPU, as NVIDIA's management library shows it. Nothing here changes a GPU."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any


class Gpu:
    def __init__(self, nvml: Any, token: str) -> None:
        self._nvml = nvml
        by_index, by_uuid = nvml.nvmlDeviceGetHandleByIndex, nvml.nvmlDeviceGetHandleByUUID
        self._handle = by_index(int(token)) if token.isdigit() else by_uuid(token)
        self.total_mb: int = nvml.nvmlDeviceGetMemoryInfo(self._handle).total >> 20

    def uuid(self) -> str:
        return str(self._nvml.nvmlDeviceGetUUID(self._handle))

    def users(self) -> dict[int, int | None]:
        """Each process's bytes, where the driver tells them. Clients of MPS are among them."""
        return {user.pid: user.usedGpuMemory for user in self._nvml.nvmlDeviceGetComputeRunningProcesses(self._handle)}

    def percent_busy(self) -> int:
        return int(self._nvml.nvmlDeviceGetUtilizationRates(self._handle).gpu)


def open_gpus(tokens: Sequence[str]) -> list[Gpu]:
    """None where NVML cannot be used, since no job may fail for its sake."""
    with contextlib.suppress(Exception):
        if tokens:
            import pynvml

            pynvml.nvmlInit()
            return [Gpu(pynvml, token) for token in tokens]
    return []


@contextlib.contextmanager
def looking_at(tokens: Sequence[str]) -> Iterator[list[Gpu]]:
    """For a process that goes on to fork, which the library does not survive."""
    yield (gpus := open_gpus(tokens))
    if gpus:
        import pynvml

        pynvml.nvmlShutdown()
