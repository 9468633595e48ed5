"""Holds a job to its memory where neighbours share its limit, and tells whose fault a kill was."""

import contextlib
import math
import os
import re
import signal
import time
from pathlib import Path

import psutil

from snakemake_gpu_executor.agent import processes
from snakemake_gpu_executor.agent.cgroup import MemoryCgroup
from snakemake_gpu_executor.protocol.messages import Blame, Memory
from snakemake_gpu_executor.schedulers.host import Host

WATCH_POLL = 0.02  # a program takes about a gigabyte a second
FIRST_VICTIM = 1000  # the largest oom_score_adj
OUR_LARGEST_PROCESS = 200 << 20


class MemoryGuard:
    """It acts only where the site limits memory. Elsewhere a plain job may exceed its own, too."""

    def __init__(self, host: Host, memory: Memory, shares_step: bool) -> None:
        self._cgroup, self._memory = MemoryCgroup(), memory
        self._limit, self._kills = self._cgroup.limit(), self._cgroup.kills()
        self._is_limited = host.owns_cgroup(self._cgroup.name) and self._limit < psutil.virtual_memory().total - (
            1 << 20
        )
        self._has_own_limit = self._is_limited and host.limits_steps and not shares_step
        self.is_watching = self._is_limited and not self._has_own_limit and memory.mb > 0
        self._is_over = self._was_stopped = False
        self._count_at, self._count_above = 0.0, 0

    def offer_as_victim(self, first: bool = False) -> None:
        """In the job's process. The kernel picks the largest, which among many small ones would be one of ours."""
        if self._is_limited:
            _rank("self", FIRST_VICTIM if first else math.ceil(FIRST_VICTIM * OUR_LARGEST_PROCESS / self._limit))

    def stops_job(self) -> bool:
        """Kills a job that exceeds what it declared. One that declared nothing just becomes the kernel's choice."""
        if not self.is_watching:
            return False
        held, began = self._cgroup.held(), time.monotonic()
        if held > self._count_above or began > self._count_at:
            tree = processes.descendants()
            room = (self._memory.mb << 20) - sum(map(_own_bytes, tree))
            # Counting is slow for large processes, so it waits until the cgroup has grown enough to matter.
            self._count_above = held + (room if room >= 0 else self._memory.mb << 20)
            self._count_at = began + max(1, 100 * (time.monotonic() - began))
            self._is_over = room < 0
            if self._is_over and self._memory.is_declared:
                self._was_stopped = True
                processes.send_signal(tree, signal.SIGKILL)
            for process in tree if self._is_over else ():
                _rank(process.pid, FIRST_VICTIM)
        return self._was_stopped

    def blame(self, code: int) -> Blame | None:
        """Under a limit of its own, a job that lost any process has failed, as the scheduler would say too."""
        if self._was_stopped:
            return Blame.OWN
        if self._cgroup.kills() == self._kills:
            return None
        if self._has_own_limit or self._is_over:
            return Blame.OWN
        if code not in (-signal.SIGKILL, 128 + signal.SIGKILL):
            return None
        return Blame.NEIGHBOUR if self.is_watching else Blame.MACHINE

    def left_mb(self) -> int:
        """Once the job is over. It includes what running neighbours under the same limit hold."""
        return self._cgroup.shared() >> 20 if self._is_limited else 0

    def left_in_files_mb(self) -> int:
        """For a task, whose peers may still use what it shared with them. That has no name, and goes with them."""
        size = 0
        for file in Path("/dev/shm").rglob("*") if (left := self.left_mb()) else ():
            with contextlib.suppress(OSError):
                size += file.lstat().st_blocks * 512 * (file.lstat().st_uid == os.getuid())
        return min(left, size >> 20)


def _rank(pid: int | str, adjustment: int) -> None:
    with contextlib.suppress(OSError):
        Path(f"/proc/{pid}/oom_score_adj").write_text(str(min(adjustment, FIRST_VICTIM)))


def _own_bytes(process: psutil.Process) -> int:
    """Without mapped files, which the kernel can drop, and with pages that forks share counted once."""
    try:
        rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
    except OSError:
        return 0
    kb = {name: int(size) for name, size in re.findall(r"^(\w+): +(\d+) kB", rollup, re.MULTILINE)}
    if "Pss_Anon" in kb:  # since Linux 5.3
        return (kb["Pss_Anon"] + kb["Pss_Shmem"]) << 10
    return min(kb.get("Pss", 0), kb.get("Anonymous", 0)) << 10
