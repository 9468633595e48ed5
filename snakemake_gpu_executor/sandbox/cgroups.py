"""The cgroups of a sandbox that confines jobs.

The cgroups lie below this process's own, so that its limits hold, and are named
after the sandbox's folder, so that sandboxes do not meet.
"""

import contextlib
import os
from pathlib import Path

# The controllers of cgroup v1 that Slurm needs to track jobs and confine them.
CONTROLLERS = ("devices", "freezer", "memory")


def _own_cgroups() -> dict[str, Path]:
    """Return the folder of this process's cgroup under each controller that is mounted."""
    folders = {}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controller, path = line.split(":", 2)
        if controller in CONTROLLERS:
            folders[controller] = Path(f"/sys/fs/cgroup/{controller}{path}")
    return folders


def obstacle() -> str | None:
    """Return why jobs cannot be confined here, or None if they can."""
    if os.geteuid() != 0:
        return "Confining jobs needs root."
    writable = [name for name, path in _own_cgroups().items() if os.access(path, os.W_OK)]
    missing = [name for name in CONTROLLERS if name not in writable]
    if missing:
        return f"Confining jobs needs cgroup v1, with these controllers writable: {', '.join(missing)}."
    return None


def create(folder: Path) -> None:
    """Make a sandbox's cgroups, with links in `folder`/cgroup that Slurm takes for the controllers' mount points."""
    links = folder / "cgroup"
    links.mkdir()
    for controller, parent in _own_cgroups().items():
        cgroup = parent / folder.name
        cgroup.mkdir()
        (links / controller).symlink_to(cgroup)


def remove(folder: Path) -> None:
    """Remove a sandbox's cgroups, if it has any, and those that Slurm has made inside them."""
    for link in folder.glob("cgroup/*"):
        # The kernel removes only a cgroup that has no children, and with it its files.
        for cgroup, _, _ in os.walk(link.resolve(), topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(cgroup)
