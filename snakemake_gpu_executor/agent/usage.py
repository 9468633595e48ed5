"""Measures what a job or task really uses: its main memory, its CPU time and its GPUs."""

import contextlib
import itertools
import math
import re
import resource
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

from snakemake_gpu_executor.agent import processes
from snakemake_gpu_executor.agent.memory import KIB, MIB, unreclaimable_bytes
from snakemake_gpu_executor.protocol.gpu_load import LoadFile
from snakemake_gpu_executor.protocol.messages import TaskExited

# The bounds of the seconds between samples. Between them, it is a tenth of the job's age.
MIN_SAMPLE_INTERVAL = 1
MAX_SAMPLE_INTERVAL = 30
# A job whose result depends on the samples has its GPU sampled this many times as often, which takes a millisecond.
CLOSE_WATCH_FACTOR = 4
# The memory of a large process takes long to add up, so sampling pauses this many times the CPU time that it took.
PAUSE_FACTOR = 50

# A GPU's load is written to the shared file system at most once in so many seconds, and never for a shorter job.
MIN_SHOW_INTERVAL = 5

# A job's start-up lasts until its GPU has done this part of all that it does for the job.
WORK_AT_END_OF_STARTUP = 0.25

# The keys are those of a journal's `usage`, which docs/contributing/formats.md lists.
Usage = dict[str, int | float]


# GPUs


class NvmlGpu:
    """One GPU, as NVIDIA's management library shows it. Nothing here changes a GPU."""

    def __init__(self, nvml: Any, token: str) -> None:
        self._nvml = nvml
        if token.isdigit():
            self._handle = nvml.nvmlDeviceGetHandleByIndex(int(token))
        else:
            self._handle = nvml.nvmlDeviceGetHandleByUUID(token)
        self.total_mb: int = nvml.nvmlDeviceGetMemoryInfo(self._handle).total // MIB

    def uuid(self) -> str:
        return str(self._nvml.nvmlDeviceGetUUID(self._handle))

    def bytes_by_pid(self) -> dict[int, int | None]:
        """Return the GPU memory of each process, clients of MPS included. It is None where the driver does not tell."""
        running = self._nvml.nvmlDeviceGetComputeRunningProcesses(self._handle)
        return {process.pid: process.usedGpuMemory for process in running}

    def used_mb(self) -> int:
        return int(self._nvml.nvmlDeviceGetMemoryInfo(self._handle).used) // MIB

    def percent_busy(self) -> int:
        return int(self._nvml.nvmlDeviceGetUtilizationRates(self._handle).gpu)


def _open_gpus(tokens: Sequence[str]) -> list[NvmlGpu]:
    """Return those GPUs, or an empty list where NVML cannot be used. No job may fail for NVML's sake."""
    if not tokens:
        return []
    try:
        import pynvml

        pynvml.nvmlInit()
        return [NvmlGpu(pynvml, token) for token in tokens]
    except Exception:
        return []


@contextlib.contextmanager
def opened_gpus(tokens: Sequence[str]) -> Iterator[list[NvmlGpu]]:
    """Open those GPUs for the block only, since NVML does not survive a fork. The list is empty without NVML."""
    gpus = _open_gpus(tokens)
    yield gpus
    _close_gpus(gpus)


def _close_gpus(gpus: Sequence[NvmlGpu]) -> None:
    if gpus:
        import pynvml

        pynvml.nvmlShutdown()


# Usage


class MeanLoad:
    """A GPU's utilisation, as the mean over time."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._percent_seconds = 0.0

    def add(self, percent: float, seconds: float) -> None:
        self.seconds += seconds
        self._percent_seconds += percent * seconds

    def percent(self) -> float:
        return round(self._percent_seconds / self.seconds, 1)


class UsageSampler:
    """Samples the descendants of this process, for the report and for gpus="auto".

    `is_watched_closely` is for a job that may share its GPU.
    `load_files` has a file for each token, in which `snakemake-gpu status` finds that GPU's load.
    `further_processes` finds those of the job's processes that are no descendants.
    """

    def __init__(
        self,
        tokens: Sequence[str],
        *,
        shares_gpu: bool,
        is_watched_closely: bool = False,
        load_files: Sequence[LoadFile] = (),
        further_processes: Callable[[], list[psutil.Process]] = list,
    ) -> None:
        self.pids_on_gpu: set[int] = set()  # The job's processes that used a GPU at the latest sample.
        self.has_seen_further_processes = False
        self._tokens = tokens
        self._shares_gpu = shares_gpu
        self._load_files = load_files
        self._further_processes = further_processes
        self._began = time.monotonic()
        self._sample_memory_at = self._began + MIN_SAMPLE_INTERVAL
        self._is_watched_closely = is_watched_closely
        self._sample_gpus_at = self._began + self._gpu_interval(age=0) if tokens else math.inf
        self._gpus_sampled_at = self._began
        self._show_load_at = self._began + MIN_SHOW_INTERVAL
        self._gpus: list[NvmlGpu] | None = None  # They are opened at the first sample, after the job's fork.
        self._is_own: dict[int, bool] = {}  # This has each process on the GPUs, by its id.
        self._load = MeanLoad()
        self._load_at_work = MeanLoad()  # This counts only while the job holds GPU memory.
        self._peaks: dict[str, int] = {}
        self._work: list[
            tuple[float, float]
        ] = []  # Each sample with the job on its GPU has its age and the work since the last.
        self._cpu_seconds_before = _cpu_seconds_of_children()

    def seconds_to_next_sample(self) -> float:
        return max(min(self._sample_memory_at, self._sample_gpus_at) - time.monotonic(), 0)

    def sample_if_due(self) -> None:
        now = time.monotonic()
        if now >= self._sample_gpus_at:
            self._sample_gpus()
            self._show_load(now)
            self._sample_gpus_at = now + self._gpu_interval(now - self._began) if self._gpus else math.inf
        now = time.monotonic()
        if now >= self._sample_memory_at:
            cpu_seconds_before = time.process_time()
            self._sample_memory()
            pause = min(PAUSE_FACTOR * (time.process_time() - cpu_seconds_before), MAX_SAMPLE_INTERVAL)
            self._sample_memory_at = now + max(pause, _interval(now - self._began))

    def _gpu_interval(self, age: float) -> float:
        return _interval(age) / CLOSE_WATCH_FACTOR if self._is_watched_closely else _interval(age)

    def _sample_memory(self) -> None:
        further = self._further_processes()
        self.has_seen_further_processes |= bool(further)
        self._raise_peak("mem_mb", sum(map(unreclaimable_bytes, {*processes.descendants(), *further})) // MIB)

    def _sample_gpus(self) -> None:
        if self._gpus is None:
            self._gpus = _open_gpus(self._tokens)
        now = time.monotonic()
        self.pids_on_gpu = set()
        for gpu in self._gpus:
            with contextlib.suppress(Exception):  # No job may fail for NVML's sake.
                self._sample_gpu(gpu, now - self._gpus_sampled_at)
        self._gpus_sampled_at = now

    def _show_load(self, now: float) -> None:
        if now < self._show_load_at:
            return
        self._show_load_at = now + MIN_SHOW_INTERVAL
        for gpu, file in zip(self._gpus or [], self._load_files, strict=False):
            with contextlib.suppress(Exception):  # No job may fail for the sake of a display.
                file.write(gpu.percent_busy(), gpu.used_mb(), gpu.total_mb)

    def _sample_gpu(self, gpu: NvmlGpu, seconds: float) -> None:
        self._raise_peak("gpu_total_mb", gpu.total_mb)
        bytes_by_pid = gpu.bytes_by_pid()
        for pid in bytes_by_pid.keys() - self._is_own.keys():
            self._is_own[pid] = processes.is_descendant(pid)
        own_pids = {pid for pid in bytes_by_pid if self._is_own[pid]}
        self.pids_on_gpu |= own_pids
        known_sizes = {pid: size for pid, size in bytes_by_pid.items() if size}
        own_sizes = [size for pid, size in known_sizes.items() if pid in own_pids]
        self._raise_peak("gpu_processes", len(own_sizes))

        counted_sizes = own_sizes
        if not own_sizes and not self._shares_gpu:
            # In a container NVML may give the host's process ids, so a job that is alone counts all processes.
            counted_sizes = list(known_sizes.values())
        # If the GPU has processes but none can be counted, the job's use is unknown rather than 0.
        if counted_sizes or not bytes_by_pid:
            self._raise_peak("gpu_mem_mb", sum(counted_sizes) // MIB)
        percent = gpu.percent_busy()
        self._load.add(percent, seconds)
        if own_sizes:
            self._load_at_work.add(percent, seconds)
            self._work.append((time.monotonic() - self._began, 0 if self._shares_gpu else percent * seconds))

    def _raise_peak(self, name: str, amount: int) -> None:
        self._peaks[name] = max(self._peaks.get(name, 0), amount)

    def summary(self) -> Usage:
        """Return the peaks and means. Call this after the job's processes have been reaped."""
        if self._show_load_at > self._began + MIN_SHOW_INTERVAL:
            for file in self._load_files:
                file.remove()
        # Even a job that ends before the first sample shows whether NVML works.
        if self._gpus is None and self._is_watched_closely:
            self._sample_gpus()
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        self._raise_peak("mem_mb", children.ru_maxrss * KIB // MIB)
        summary: Usage = dict(self._peaks)
        summary["cpu_seconds"] = round(_cpu_seconds_of_children() - self._cpu_seconds_before, 3)
        if self._work:
            summary["startup_seconds"] = round(self._startup_seconds(), 1)
        if self._load.seconds:
            summary["gpu_percent"] = self._load.percent()
        if self._load_at_work.seconds:
            summary["gpu_percent_at_work"] = self._load_at_work.percent()
        return summary

    def _startup_seconds(self) -> float:
        """Return when the job's work began. A shared GPU's load is not the job's, so there it is when the job came."""
        threshold = WORK_AT_END_OF_STARTUP * sum(work for _, work in self._work)
        if not threshold and not self._shares_gpu:  # The work was so short that no sample has seen it.
            return time.monotonic() - self._began
        done = itertools.accumulate(work for _, work in self._work)
        return next(age for (age, _), so_far in zip(self._work, done, strict=True) if so_far >= threshold)

    def close(self) -> None:
        """Call this before the process forks again, which NVML does not survive."""
        with contextlib.suppress(Exception):
            _close_gpus(self._gpus or [])


class ResidentUsage:
    """Adds to a job's usage what its resident process has used, which no reaped child accounts for."""

    def __init__(self, find: Callable[[], psutil.Process | None]) -> None:
        self._find = find
        self._before_job: tuple[psutil.Process | None, float] = (None, 0.0)  # This is the process and its CPU seconds.
        self._peaks_when_cold: Usage = {}

    def begin_job(self) -> None:
        process = self._find()
        self._before_job = (process, _cpu_seconds_of(process))

    def added_to(self, job: Usage) -> Usage:
        """Any job may come to start a process, so each has at least the peaks of the one that started its own."""
        process = self._find()
        earlier_process, earlier_cpu_seconds = self._before_job
        # An earlier process that has ended during the job is among the reaped children, with all its time.
        cpu_seconds = job["cpu_seconds"] + _cpu_seconds_of(process) - earlier_cpu_seconds
        usage = job | {
            "cpu_seconds": round(max(cpu_seconds, 0), 3),
            "mem_mb": max(job["mem_mb"], _peak_mb_of(process)),
        }
        if process and process != earlier_process:
            self._peaks_when_cold = {name: usage[name] for name in ("gpu_mem_mb", "gpu_processes") if name in usage}
        elif process:
            usage |= {name: max(usage.get(name, 0), peak) for name, peak in self._peaks_when_cold.items()}
        return usage


def _cpu_seconds_of_children() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return children.ru_utime + children.ru_stime


def _cpu_seconds_of(process: psutil.Process | None) -> float:
    with contextlib.suppress(psutil.Error):
        if process:
            times = process.cpu_times()
            return times.user + times.system + times.children_user + times.children_system
    return 0.0


def _peak_mb_of(process: psutil.Process | None) -> int:
    with contextlib.suppress(OSError):
        if process and (peak := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())):
            return int(peak[1]) * KIB // MIB
    return 0


def _interval(age: float) -> float:
    return min(max(age / 10, MIN_SAMPLE_INTERVAL), MAX_SAMPLE_INTERVAL)


def with_tasks(own: Usage, tasks: Iterable[TaskExited], own_node: str) -> Usage:
    """Return a job's usage, given that of its command and of the tasks that it has launched.

    Main memory is that of the fullest node. Launches that run one after the other do not add up.
    """
    mem_mb = Counter[tuple[str, str]]()  # The key is a launch and a node.
    values: dict[str, list[float]] = defaultdict(list)
    for task in tasks:
        mem_mb[task.launch, task.node] += int(task.usage["mem_mb"])
        for name, value in task.usage.items():
            values[name].append(value)
    usage: Usage = {name: max(found) for name, found in values.items()}
    for name in values.keys() & {"gpu_percent", "gpu_percent_at_work"}:
        usage[name] = round(sum(values[name]) / len(values[name]), 1)
    usage["cpu_seconds"] = round(own["cpu_seconds"] + sum(values["cpu_seconds"]), 3)
    on_nodes = [mb + own["mem_mb"] if node == own_node else mb for (_, node), mb in mem_mb.items()]
    usage["mem_mb"] = max([own["mem_mb"], *on_nodes])
    return usage
