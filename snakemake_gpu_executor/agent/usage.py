"""What a job really used, for the report."""

import contextlib
import resource
import time
from collections.abc import Sequence
from typing import Any

import psutil

from snakemake_gpu_executor.agent import processes


class Usage:
    def __init__(self, tokens: Sequence[str], shares_gpu: bool) -> None:
        self._tokens, self._shares_gpu = tokens, shares_gpu
        self._began = time.monotonic()
        self._due = self._began + 1
        self._nvml: Any = None
        self._handles: list[Any] | None = None
        self._utilisations: list[int] = []
        self._peaks: dict[str, int] = {}

    def sample(self) -> None:
        """Often at first, for the sake of short jobs, then twice a minute."""
        now = time.monotonic()
        if now < self._due:
            return
        self._due = now + min(max((now - self._began) / 10, 1), 30)
        tree = processes.descendants()
        with contextlib.suppress(psutil.Error):
            self._peak("mem_mb", sum(process.memory_info().rss for process in tree))
        with contextlib.suppress(Exception):  # NVML is optional, and no job may fail for its sake
            self._sample_gpus({process.pid for process in tree})

    def _sample_gpus(self, pids: set[int]) -> None:
        if self._handles is None:
            self._handles = []
            if self._tokens:
                import pynvml

                pynvml.nvmlInit()
                by_index, by_uuid = pynvml.nvmlDeviceGetHandleByIndex, pynvml.nvmlDeviceGetHandleByUUID
                self._nvml = pynvml
                self._handles = [by_index(int(t)) if t.isdigit() else by_uuid(t) for t in self._tokens]
        for handle in self._handles:
            memory = self._nvml.nvmlDeviceGetMemoryInfo(handle)
            self._peak("gpu_total_mb", memory.total)
            users = self._nvml.nvmlDeviceGetComputeRunningProcesses(handle)
            # In a container NVML may give the host's process ids, so a job alone counts all users.
            ours = [user for user in users if user.pid in pids or not self._shares_gpu]
            if ours or not users:
                self._peak("gpu_mem_mb", sum(user.usedGpuMemory or 0 for user in ours))
            self._utilisations.append(self._nvml.nvmlDeviceGetUtilizationRates(handle).gpu)

    def _peak(self, name: str, size: int) -> None:
        self._peaks[name] = max(self._peaks.get(name, 0), size >> 20)

    def summary(self) -> dict[str, float]:
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        self._peak("mem_mb", children.ru_maxrss << 10)
        summary = {**self._peaks, "cpu_seconds": round(children.ru_utime + children.ru_stime, 3)}
        if self._utilisations:
            summary["gpu_percent"] = round(sum(self._utilisations) / len(self._utilisations), 1)
        return summary
