"""Holds a job to its main memory, and tells whose lack of memory got it killed."""

import contextlib
import math
import os
import re
import signal
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from snakemake_gpu_executor.agent import processes
from snakemake_gpu_executor.protocol.messages import Blame, Memory
from snakemake_gpu_executor.schedulers.host import Host

KIB = 1 << 10
MIB = 1 << 20
# Seconds between checks of a job that shares a memory limit. A program can take about a gigabyte a second.
MEMORY_POLL_INTERVAL = 0.02
# The largest oom_score_adj. Each point counts like a thousandth of the memory limit in the kernel's choice.
MAX_OOM_SCORE = 1000
# No agent, worker or supervisor takes more memory than this.
MAX_PLUGIN_PROCESS_BYTES = 200 * MIB


class MemoryCgroup:
    """Reads the kernel's counts for this process's memory cgroup, of version 1 or 2.

    Without a cgroup, every count is 0 and the limit is infinite.
    """

    def __init__(self, membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> None:
        # A line is "4:memory:/path" in version 1, and "0::/path" in version 2.
        paths = dict(re.findall(r"^\d+:([^:]*):/(.*)$", _read_if_possible(membership), re.MULTILINE))
        self._is_v1 = "memory" in paths
        if self._is_v1:
            path = paths["memory"]
            self._folder = root / "memory" / path
        else:
            path = paths.get("", "")
            self._folder = root / path
        self.name = f"/{path}"

    def limit(self) -> float:
        """Return the limit in bytes, which may be that of a cgroup above."""
        if self._is_v1:
            return self._sum("memory.stat", "hierarchical_memory_limit") or math.inf
        limit = math.inf
        for folder in (self._folder, *self._folder.parents):
            text = _read_if_possible(folder / "memory.max").strip()
            if text.isdigit():
                limit = min(limit, int(text))
        return limit

    def kills(self) -> int:
        """Return how many of the cgroup's processes the kernel has killed for memory."""
        return self._sum("memory.oom_control" if self._is_v1 else "memory.events", "oom_kill")

    def held(self) -> int:
        """Return the bytes that the kernel cannot take back."""
        return self._sum("memory.stat", "total_rss|total_shmem" if self._is_v1 else "anon|shmem")

    def shared(self) -> int:
        """Return the bytes in /dev/shm and its like, which outlive the process that wrote them."""
        return self._sum("memory.stat", "total_shmem" if self._is_v1 else "shmem")

    def _sum(self, file: str, name_pattern: str) -> int:
        text = _read_if_possible(self._folder / file)
        return sum(map(int, re.findall(rf"^(?:{name_pattern}) (\d+)", text, re.MULTILINE)))


class MemoryGuard:
    """Holds a job to its memory where neighbours share its limit, and tells whose fault a kill was.

    The guard acts only where the site limits memory. Elsewhere a plain job may exceed what it declared, too.
    """

    def __init__(self, host: Host, memory: Memory, *, shares_step: bool) -> None:
        self._memory = memory
        self._cgroup = MemoryCgroup()
        self._limit = self._cgroup.limit()
        self._kills_at_start = self._cgroup.kills()
        # A limit as large as the machine's memory is none.
        self._is_limited = host.owns_cgroup(self._cgroup.name) and self._limit < psutil.virtual_memory().total - MIB
        self._has_own_limit = self._is_limited and host.limits_steps and not shares_step
        self.is_watching = self._is_limited and not self._has_own_limit and memory.mb > 0
        self._is_over = False
        self._has_killed = False
        # The job's processes are measured again at that time, or when the cgroup holds more bytes than that.
        self._measure_at = 0.0
        self._measure_above = 0

    def raise_oom_score(self, *, kill_first: bool = False) -> None:
        """Have the kernel kill the job before any process of the plugin's. Call this in the job's process.

        The kernel picks the largest process, which among many small ones would be a worker or supervisor.
        """
        if not self._is_limited:
            return
        if kill_first:
            _set_oom_score("self", MAX_OOM_SCORE)
        else:
            _set_oom_score("self", math.ceil(MAX_OOM_SCORE * MAX_PLUGIN_PROCESS_BYTES / self._limit))

    def has_lost_a_process(self) -> bool:
        """Return whether the kernel has killed under the job's own limit. The other processes might wait for ever."""
        return self._has_own_limit and self._cgroup.kills() > self._kills_at_start

    def enforce(self, before_killing: Callable[[], None]) -> bool:
        """Kill the job if it exceeds the memory that it declared, and return whether it has failed for memory.

        A job that declared none only becomes the kernel's first choice.
        """
        if not self.is_watching:
            return self.has_lost_a_process()
        held = self._cgroup.held()
        if held > self._measure_above or time.monotonic() > self._measure_at:
            self._measure(held)
        if self._is_over and self._memory.is_declared and not self._has_killed:
            self._has_killed = True
            before_killing()
            # TERM and its grace time would let the job take its neighbours' memory meanwhile.
            processes.send_signal(processes.descendants(), signal.SIGKILL)
        return self._has_killed

    def _measure(self, held_by_cgroup: int) -> None:
        began = time.monotonic()
        tree = processes.descendants()
        allowed = self._memory.mb * MIB
        room = allowed - sum(map(unreclaimable_bytes, tree))
        self._is_over = room < 0
        # Measuring is slow for large processes. So it waits until the cgroup has grown enough to matter, and
        # otherwise takes at most a hundredth of the time.
        self._measure_above = held_by_cgroup + (allowed if self._is_over else room)
        self._measure_at = began + max(1, 100 * (time.monotonic() - began))
        if self._is_over:
            for process in tree:
                _set_oom_score(process.pid, MAX_OOM_SCORE)

    def blame(self, code: int) -> Blame | None:
        """Return whose lack of memory got the job killed, or None if it was not killed for memory."""
        if self._has_killed:
            return Blame.OWN
        if self._cgroup.kills() == self._kills_at_start:
            return None
        # Under a limit of its own, a job that lost any process has failed, as the scheduler would say too.
        if self._has_own_limit or self._is_over:
            return Blame.OWN
        if code not in (-signal.SIGKILL, 128 + signal.SIGKILL):
            return None
        return Blame.NEIGHBOUR if self.is_watching else Blame.MACHINE

    def left_mb(self) -> int:
        """Return the shared memory that is in use after the job, with that of neighbours under the same limit."""
        return self._cgroup.shared() // MIB if self._is_limited else 0

    def left_in_files_mb(self) -> int:
        """Return as much of `left_mb` as the user's files in /dev/shm account for.

        This is for a task, whose peers may still use memory that it shared with them. That has no name, and goes
        when they end.
        """
        left_mb = self.left_mb()
        if not left_mb:
            return 0
        size = 0
        for file in Path("/dev/shm").rglob("*"):
            with contextlib.suppress(OSError):
                status = file.lstat()
                if status.st_uid == os.getuid():
                    size += status.st_blocks * 512
        return min(left_mb, size // MIB)


def _read_if_possible(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _set_oom_score(pid: int | str, score: int) -> None:
    with contextlib.suppress(OSError):
        Path(f"/proc/{pid}/oom_score_adj").write_text(str(min(score, MAX_OOM_SCORE)))


def unreclaimable_bytes(process: psutil.Process) -> int:
    """Return a process's memory without mapped files, which the kernel can drop. Pages that forks share count once."""
    rollup = _read_if_possible(Path(f"/proc/{process.pid}/smaps_rollup"))
    kib = {name: int(size) for name, size in re.findall(r"^(\w+): +(\d+) kB", rollup, re.MULTILINE)}
    if "Pss_Anon" in kib:  # since Linux 5.3
        return (kib["Pss_Anon"] + kib["Pss_Shmem"]) * KIB
    return min(kib.get("Pss", 0), kib.get("Anonymous", 0)) * KIB
