"""Cgroups for one sandbox. They lie below this process's own, so its limits hold and sandboxes do not meet."""

import contextlib
import os
from pathlib import Path

CONTROLLERS = ("devices", "freezer", "memory")


def _own() -> dict[str, Path]:
    rows = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    return {name: Path(f"/sys/fs/cgroup/{name}{path}") for _, name, path in rows if name in CONTROLLERS}


def obstacle() -> str | None:
    """Why jobs cannot be confined here."""
    if os.geteuid():
        return "Confining jobs needs root."
    writable = {name for name, path in _own().items() if os.access(path, os.W_OK)}
    missing = ", ".join(name for name in CONTROLLERS if name not in writable)
    return f"Confining jobs needs cgroup v1, with these controllers writable: {missing}." if missing else None


def create(folder: Path) -> None:
    """Slurm takes the links in `cgroup` for the controllers' mount points."""
    (folder / "cgroup").mkdir()
    for name, own in _own().items():
        (own / folder.name).mkdir()
        (folder / "cgroup" / name).symlink_to(own / folder.name)


def remove(folder: Path) -> None:
    for link in folder.glob("cgroup/*"):
        for group, _, _ in os.walk(link.resolve(), topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(group)
