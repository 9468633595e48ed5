"""What a job really used, for the report and for gpus="auto"."""

import contextlib
import resource
import statistics
import time
from collections.abc import Sequence

import psutil

from snakemake_gpu_executor.agent import nvml, processes


class Usage:
    def __init__(self, tokens: Sequence[str], shares_gpu: bool) -> None:
        self._tokens, self._shares_gpu = tokens, shares_gpu
        self._began = self._sampled_at = time.monotonic()
        self._due = self._began + 1
        self._gpus: list[nvml.Gpu] | None = None
        self._busy: list[tuple[int, float, bool]] = []  # per cent, for how long, and whether the job held GPU memory
        self._peaks: dict[str, int] = {}
        self.on_gpu: set[int] = set()  # the job's processes, at the latest sample

    def sample(self) -> bool:
        """Often at first, for the sake of short jobs, then twice a minute. Returns whether it was time."""
        now = time.monotonic()
        if now < self._due:
            return False
        self._due = now + min(max((now - self._began) / 10, 1), 30)
        tree, self.on_gpu = processes.descendants(), set()
        with contextlib.suppress(psutil.Error):
            self._peak("mem_mb", sum(process.memory_info().rss for process in tree) >> 20)
        if self._gpus is None:
            self._gpus = nvml.open_gpus(self._tokens)
        for gpu in self._gpus:
            with contextlib.suppress(Exception):  # no job may fail for NVML's sake
                self._sample(gpu, {process.pid for process in tree}, now - self._sampled_at)
        self._sampled_at = now
        return True

    def _sample(self, gpu: nvml.Gpu, pids: set[int], seconds: float) -> None:
        self._peak("gpu_total_mb", gpu.total_mb)
        users = gpu.users()
        ours = {pid: size for pid, size in users.items() if pid in pids and size}
        self.on_gpu |= users.keys() & pids
        self._peak("gpu_processes", len(ours))
        # In a container NVML may give the host's process ids, so a job alone counts all users.
        counted = ours or ({} if self._shares_gpu else users)
        if not users or any(counted.values()):
            self._peak("gpu_mem_mb", sum(filter(None, counted.values())) >> 20)
        self._busy.append((gpu.percent_busy(), seconds, bool(ours)))

    def _peak(self, name: str, amount: int) -> None:
        self._peaks[name] = max(self._peaks.get(name, 0), amount)

    def summary(self) -> dict[str, float]:
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        self._peak("mem_mb", children.ru_maxrss >> 10)
        summary = {**self._peaks, "cpu_seconds": round(children.ru_utime + children.ru_stime, 3)}
        at_work = [sample for sample in self._busy if sample[2]]
        for name, samples in (("gpu_percent", self._busy), ("gpu_percent_at_work", at_work)):
            if samples:
                percents, seconds, _ = zip(*samples, strict=True)
                summary[name] = round(statistics.fmean(percents, seconds), 1)
        return summary
