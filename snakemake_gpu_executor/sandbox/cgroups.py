"""The cgroups of a sandbox that confines jobs. They are named after the sandbox's folder, so sandboxes do not meet.

Under version 1 they lie below this process's own, so that its limits hold. Version 2 allows no limits below a cgroup
that has processes, so there they lie below the root.
"""

import contextlib
import os
import tempfile
from pathlib import Path

MOUNT_POINT = Path("/sys/fs/cgroup")
# The controllers that Slurm needs to track jobs and confine them. Version 2 confines devices without one.
V1_CONTROLLERS = ("devices", "freezer", "memory")
V2_CONTROLLERS = ("cpu", "cpuset", "memory")

_ENABLE_CONTROLLERS = " ".join(f"+{name}" for name in V2_CONTROLLERS)

# These scripts take one path, and then the command that they become. The first enters that cgroup.
_ENTER_CGROUP = 'echo $$ > "$0/cgroup.procs" && exec "$@"'
# The second runs in a new cgroup namespace, and prepares it as systemd would. Slurm finds the root of the tree through
# process 1, which is outside of the namespace, so the file at that path answers for it.
_PREPARE_NAMESPACE = f"""
set -e
umount {MOUNT_POINT}
mount -t cgroup2 cgroup2 {MOUNT_POINT}
mkdir {MOUNT_POINT}/daemon {MOUNT_POINT}/system.slice
echo $$ > {MOUNT_POINT}/daemon/cgroup.procs
echo {_ENABLE_CONTROLLERS} > {MOUNT_POINT}/cgroup.subtree_control
echo {_ENABLE_CONTROLLERS} > {MOUNT_POINT}/system.slice/cgroup.subtree_control
mount --bind "$0" /proc/1/cgroup
exec "$@"
"""


def is_v2() -> bool:
    """Return whether this machine has only version 2. Slurm cannot use that beside version 1."""
    return (MOUNT_POINT / "cgroup.controllers").exists()


def _own_v1_cgroups() -> dict[str, Path]:
    """Return the folder of this process's cgroup under each controller that is mounted."""
    folders = {}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controller, path = line.split(":", 2)
        if controller in V1_CONTROLLERS:
            folders[controller] = Path(f"{MOUNT_POINT}/{controller}{path}")
    return folders


def obstacle() -> str | None:
    """Return why jobs cannot be confined here, or None if they can."""
    if os.geteuid() != 0:
        return "Confining jobs needs root."
    if is_v2():
        control = MOUNT_POINT / "cgroup.subtree_control"
        if not os.access(control, os.W_OK):
            return f"Confining jobs needs {MOUNT_POINT} to be writable."
        if not set(V2_CONTROLLERS) <= set(control.read_text().split()):
            return f"Confining jobs needs more cgroup controllers. Run: echo {_ENABLE_CONTROLLERS} > {control}"
        return None
    writable = [name for name, path in _own_v1_cgroups().items() if os.access(path, os.W_OK)]
    missing = [name for name in V1_CONTROLLERS if name not in writable]
    if missing:
        return f"Confining jobs needs cgroup v2, or v1 with these controllers writable: {', '.join(missing)}."
    return None


def create(folder: Path) -> None:
    """Make a sandbox's cgroups, with a link to each in `folder`/cgroup."""
    links = folder / "cgroup"
    links.mkdir()
    parents = {"unified": MOUNT_POINT} if is_v2() else _own_v1_cgroups()
    for name, parent in parents.items():
        cgroup = parent / folder.name
        cgroup.mkdir()
        (links / name).symlink_to(cgroup)
    if is_v2():
        (links / "unified" / "cgroup.subtree_control").write_text(_ENABLE_CONTROLLERS)
        (folder / "init-cgroup").write_text("0::/\n")


def conf_lines(folder: Path) -> list[str]:
    """Return the lines of cgroup.conf that lead Slurm to the sandbox's cgroups."""
    if is_v2():
        return ["CgroupPlugin=cgroup/v2", "IgnoreSystemd=yes"]
    # Slurm takes the links for the controllers' mount points.
    return ["CgroupPlugin=cgroup/v1", f"CgroupMountpoint={folder}/cgroup"]


def slurmd_prefix(folder: Path) -> list[str]:
    """Return what to put before the command of a slurmd.

    Under version 2, Slurm's cgroups have a fixed place below the root. So each slurmd gets a root of its own.
    """
    if not is_v2():
        return []
    cgroup = tempfile.mkdtemp(prefix="slurmd-", dir=folder / "cgroup" / "unified")
    return [
        *("sh", "-c", _ENTER_CGROUP, cgroup),
        *("unshare", "--cgroup", "--mount"),
        *("sh", "-c", _PREPARE_NAMESPACE, str(folder / "init-cgroup")),
    ]


def remove(folder: Path) -> None:
    """Remove a sandbox's cgroups, if it has any, and those that Slurm has made inside them."""
    for link in folder.glob("cgroup/*"):
        # The kernel removes only a cgroup that has no children, and with it its files.
        for cgroup, _, _ in os.walk(link.resolve(), topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(cgroup)
