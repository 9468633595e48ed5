"""What the kernel counts for this process's memory cgroup, under either version. Without one, nothing."""

import contextlib
import math
import re
from pathlib import Path


class MemoryCgroup:
    def __init__(self, membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> None:
        paths = dict(re.findall(r"^\d+:([^:]*):/(.*)$", _read(membership), re.MULTILINE))
        self.name = "/" + paths.get("memory", paths.get("", ""))
        self._is_v1 = "memory" in paths
        self._path = root / "memory" / paths["memory"] if self._is_v1 else root / paths.get("", "")

    def limit(self) -> float:
        """In bytes, its own or one from above."""
        if self._is_v1:
            return self._sum("memory.stat", "hierarchical_memory_limit") or math.inf
        limits = (_read(folder / "memory.max").strip() for folder in (self._path, *self._path.parents))
        return min((int(limit) for limit in limits if limit.isdigit()), default=math.inf)

    def kills(self) -> int:
        """How many of its processes the kernel has killed for memory."""
        return self._sum("memory.oom_control" if self._is_v1 else "memory.events", "oom_kill")

    def held(self) -> int:
        """The bytes that the kernel cannot take back."""
        return self._sum("memory.stat", "total_rss|total_shmem" if self._is_v1 else "anon|shmem")

    def shared(self) -> int:
        """The bytes in /dev/shm and its like, which outlive the process that wrote them."""
        return self._sum("memory.stat", "total_shmem" if self._is_v1 else "shmem")

    def _sum(self, file: str, names: str) -> int:
        return sum(map(int, re.findall(rf"^(?:{names}) (\d+)", _read(self._path / file), re.MULTILINE)))


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text()
    return ""
