"""Gives each job its own temporary folders, which last for as long as the job.

The module has three parts: telling which of the site's folders are scratch, making and removing a job's folders inside
them, and noticing what a job leaves at fixed paths. As a program, it removes a job's folders on a further node.
"""

import contextlib
import fcntl
import getpass
import json
import math
import os
import re
import shutil
import socket
import subprocess
import sys
import time
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import NamedTuple

from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.shapes import Part
from snakemake_gpu_executor.protocol import variables, visibility
from snakemake_gpu_executor.protocol.messages import Cleanup, JobIds, JobShare, Origins
from snakemake_gpu_executor.protocol.paths import AllocationFolder
from snakemake_gpu_executor.schedulers import job_ids
from snakemake_gpu_executor.schedulers.host import NAMES_A_FILE, NOT_SCRATCH, Host

NODE_TMP = Path("/tmp")
SHARED_MEMORY = Path("/dev/shm")
DAY = 86400
# Seconds that further nodes get to remove their folders.
CLEANUP_TIMEOUT = 60.0
# The most files at fixed paths that a message names.
MAX_NAMED_PATHS = 3
# Seconds by which a file's time may lag, since the kernel takes it from a coarse clock.
_FILE_TIME_LAG = 0.05
# A lingering allocation passes this variable on to the next run's agent, with the time of its first submission.
_SUBMITTED_AT = "SNAKEMAKE_GPU_SUBMITTED_AT"


# Which folders are scratch
#
# A site gives a plain job its scratch through variables with names of its own choice. So a folder counts by where it
# came from: the submission did not have it. The site may also export folders that all jobs share, such as reference
# data. Those hold something and are older than the allocation, and they are left alone.


def find_origins(host: Host, folder: AllocationFolder, first_environment: dict[str, str]) -> Origins:
    """Work out, in the agent, which of the folders in its environment are the user's.

    `first_environment` is the one before any --gpu-setup. The submission's time is added to it, for a handover.
    """
    present = set(variables.folder_digests(os.environ))
    if host.config.is_single_allocation:  # There was no submission to compare with.
        unclear = present - set(variables.folder_digests(host.site_variables()))
        return Origins(unclear=tuple(unclear), agent_started_at=time.time())
    submitted_at = first_environment.setdefault(_SUBMITTED_AT, str(folder.config.stat().st_mtime))
    os.environ.pop(_SUBMITTED_AT, None)
    from_setup = present - set(variables.folder_digests(first_environment))
    return Origins(
        users=host.config.folders,
        unclear=tuple(from_setup),
        submitted_at=float(submitted_at),
        agent_started_at=time.time(),
    )


def find_scratch_variables(
    environ: Mapping[str, str], origins: Origins, ids: JobIds | None, job_files: Collection[str] = ()
) -> dict[str, Cleanup]:
    """Return the variables that name scratch, and what is to become of the job's folder in each.

    `job_files` are the job's inputs, outputs and logs.
    """
    allocation_id = ids.allocation if ids else None
    found: dict[str, Cleanup] = {}
    unclear: list[str] = []
    for name, value in environ.items():
        digest = variables.digest(name, value)
        if digest in origins.users or NOT_SCRATCH.fullmatch(name) or not value.startswith("/"):
            continue
        if _is_for_the_job_to_make(name, value, allocation_id):
            with contextlib.suppress(OSError):
                os.makedirs(value, exist_ok=True)
        if not (os.path.isdir(value) and os.access(value, os.W_OK | os.X_OK)):
            continue
        if digest in origins.unclear:
            unclear.append(name)
        elif cleanup := _classify_site_folder(value, origins, allocation_id):
            found[name] = cleanup

    site_scratch = [environ[name] for name, cleanup in found.items() if cleanup is Cleanup.REMOVED]
    for name in unclear:
        cleanup = _classify_unclear_folder(
            name, environ[name], site_scratch=site_scratch, allocation_id=allocation_id, job_files=job_files
        )
        if cleanup:
            found[name] = cleanup
    return found


def _is_named_after(path: str, allocation_id: str | None) -> bool:
    if not allocation_id:
        return False
    return job_ids.is_named_after(path, allocation_id)


def _is_for_the_job_to_make(name: str, path: str, allocation_id: str | None) -> bool:
    """Return whether the path is a missing folder for this allocation, which each job would make and then share."""
    may_be_file = NAMES_A_FILE.search(name) or ":" in path or re.search(r"\.[a-z]+$", path)
    return not may_be_file and _is_named_after(path, allocation_id) and not os.path.lexists(path)


def _classify_site_folder(folder: str, origins: Origins, allocation_id: str | None) -> Cleanup | None:
    """Return the cleanup for a folder that the site has exported, or None if it is no scratch."""
    if _is_made_for_allocation(folder, origins, allocation_id):
        # A site makes the user's lasting folder in the same way, for their first job.
        is_named_after_user = os.path.basename(folder.rstrip("/")) in (user_name(), str(os.getuid()))
        if is_named_after_user and not _is_named_after(folder, allocation_id):
            return Cleanup.KEPT
        return Cleanup.REMOVED
    if _is_empty(folder) and not _has_outlasted_an_allocation(folder, origins):
        return Cleanup.KEPT
    return None


def _classify_unclear_folder(
    name: str, folder: str, *, site_scratch: Collection[str], allocation_id: str | None, job_files: Collection[str]
) -> Cleanup | None:
    """Return the cleanup for a folder that a script of the user's may have exported, or None if it is no scratch.

    Such a script also names software, data and results, so it takes more to show that a folder is scratch.
    """
    is_in_site_scratch = any(PurePath(folder).is_relative_to(parent) for parent in site_scratch)
    if not is_in_site_scratch and not _is_named_after(folder, allocation_id):
        return None
    if re.search("TMP|TEMP|SCRATCH", name):
        return Cleanup.REMOVED
    if not _is_empty(folder) or any(PurePath(file).is_relative_to(folder) for file in job_files):
        return None
    return Cleanup.REMOVED if is_in_site_scratch else Cleanup.KEPT


def _is_made_for_allocation(folder: str, origins: Origins, allocation_id: str | None) -> bool:
    """Return whether the folder is younger than the submission. Where either time is unknown, its name decides."""
    created_at = visibility.created_at(os.path.realpath(folder))
    if created_at is not None and origins.submitted_at < math.inf:
        return created_at >= origins.submitted_at - _FILE_TIME_LAG
    return _is_named_after(folder, allocation_id)


def _has_outlasted_an_allocation(folder: str, origins: Origins) -> bool:
    """Return whether a job's folder from an earlier allocation is there. The site then does not clear the folder."""
    try:
        with os.scandir(folder) as entries:
            times = [entry.stat().st_ctime for entry in entries if job_ids.FOLDER_NAME.fullmatch(entry.name)]
    except OSError:
        return False
    return min(times, default=math.inf) < origins.submitted_at < math.inf


def _is_empty(folder: str) -> bool:
    """Return whether the folder holds nothing but jobs' own folders."""
    try:
        with os.scandir(folder) as entries:
            return all(job_ids.FOLDER_NAME.search(entry.name) or entry.name == "lost+found" for entry in entries)
    except OSError:
        return False


def node_tmpdir(share: JobShare) -> str:
    """Return the temporary folder that a plain job would have, or /tmp on a node that lacks it."""
    return share.tmpdir if os.path.isdir(share.tmpdir) else str(NODE_TMP)


def user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # The node does not know the user's name.
        return f"uid_{os.getuid()}"


# A job's own folders
#
# The job's supervisor and each of its tasks make the same folders, and list them in a *record* in /tmp, whose name is
# PREFIX-FOLDER_NAME-ALLOCATION-LAST_DAY. The supervisor has them removed on every node when the job ends. It holds a
# lock on its own node's record, so that a later worker can tell what a killed supervisor has left. On further nodes
# nothing holds a lock, and the record expires after LAST_DAY, counted from 1970. On the first node that number is 0.


class JobScratch:
    """The folders of one job on this node."""

    def __init__(self, number: int, allocation: str = "", ends_at: float | None = None) -> None:
        """`number` is the job's own id. `ends_at` is for a further node, and is the latest that the job can end."""
        self.name = job_ids.folder_name(number)
        self.lock: int | None = None  # The descriptor of the locked record.
        last_day = 0
        if ends_at is not None:
            last_day = int(min(ends_at, time.time() + 365 * DAY) // DAY) + 1
        self._record = NODE_TMP / f"{_record_prefix()}{self.name}-{_short_hash(allocation)}-{last_day}"
        self._made: list[tuple[str, Cleanup]] = []

    @staticmethod
    def for_share(share: JobShare, node: str) -> "JobScratch":
        is_first_node = node == share.layout.nodes[0]
        return JobScratch(share.number, share.allocation, ends_at=None if is_first_node else share.ends_at)

    def hold(self) -> None:
        """Keep sweeps away for as long as this process lives."""
        # The record gets its name only once it is locked.
        new_record = self._record.with_name(f".new{self._record.name}")
        with contextlib.suppress(OSError):  # Where /tmp is full, `remove` still knows what this process has made.
            self.lock = os.open(new_record, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            with contextlib.suppress(OSError):  # Where locks do not work, sweeps leave everything alone.
                fcntl.flock(self.lock, fcntl.LOCK_EX)
            new_record.rename(self._record)

    def let_go(self) -> None:
        """Close the lock, in a fork or once the folders are removed."""
        if self.lock is not None:
            os.close(self.lock)

    def folder_in(self, parent: str, cleanup: Cleanup = Cleanup.REMOVED, staged_before: float = 0.0) -> str:
        """Make and return the job's folder in `parent`.

        What was put into `parent` before the time `staged_before` is meant for all jobs, and is linked into it.
        """
        folder = os.path.join(parent, self.name)
        self._add_to_record(folder, cleanup)
        try:
            os.mkdir(folder, 0o700)
        except FileExistsError:  # A task has made it, or another variable names the same.
            if not _is_own(folder):
                raise GpuError(f"{folder} is another user's, so the job cannot have it. Run the job again.") from None
        else:
            if staged_before:
                _link_staged_files(parent, folder, staged_before)
        return folder

    def shortened(self, folder: str) -> str:
        """Return a shorter path to the job's folder if a link in /tmp gives one. A socket's path has 107 bytes at most.

        The link leads to the parent, because `find` and `cp` would not follow one that is the last part of the path.
        """
        parent = os.path.dirname(folder)
        link = NODE_TMP / self.name
        short_path = str(link / self.name)
        if len(short_path) >= len(folder):
            return folder
        with contextlib.suppress(OSError):
            with contextlib.suppress(FileExistsError):
                link.symlink_to(parent)
            if _is_own(link) and link.readlink() == Path(parent):
                self._add_to_record(str(link), Cleanup.REMOVED)
                return short_path
        return folder

    def remove(self) -> None:
        """Remove what this process has made, and what the job's tasks on this node have added to the record."""
        for path, cleanup in self._made:
            _remove_path(path, cleanup)
        _remove_recorded(self._record)

    def _add_to_record(self, path: str, cleanup: Cleanup) -> None:
        self._made.append((path, cleanup))
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW
        with contextlib.suppress(OSError), open(os.open(self._record, flags, 0o600), "a") as record:
            record.write(json.dumps([path, cleanup.name]) + "\n")


class ScratchRecord(NamedTuple):
    path: Path
    may_be_locked: bool

    @property
    def allocation_hash(self) -> str:
        return self.path.name.split("-")[-2]

    @property
    def last_day(self) -> int:
        return int(self.path.name.split("-")[-1])


def sweep() -> None:
    """Remove the folders of jobs that were killed along with their supervisor."""
    today = time.time() // DAY
    for record in _records():
        if not record.may_be_locked and record.last_day < today:
            _remove_recorded(record.path)


def _records() -> Iterator[ScratchRecord]:
    """Yield each of this user's records on this node."""
    for path in NODE_TMP.glob(f"{_record_prefix()}*"):
        try:
            with path.open("r+") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except FileNotFoundError:
            continue
        except OSError:
            yield ScratchRecord(path, may_be_locked=True)
        else:
            yield ScratchRecord(path, may_be_locked=False)


def _record_prefix() -> str:
    """Return the start of the records' names. It differs for each user and host, in case /tmp is shared."""
    owner = f"{socket.gethostname()} {os.getuid()}"
    return f".snakemake-gpu-{_short_hash(owner)}-"


def _short_hash(text: str) -> str:
    return f"{zlib.crc32(os.fsencode(text)):08x}"


def _is_own(path: str | Path) -> bool:
    return os.lstat(path).st_uid == os.getuid()


def _created_or_changed_at(path: Path) -> float:
    return visibility.created_at(path) or path.lstat().st_ctime


def _link_staged_files(parent: str, folder: str, staged_before: float) -> None:
    for entry in Path(parent).iterdir():
        if job_ids.FOLDER_NAME.search(entry.name):
            continue
        own_entry = os.path.join(folder, entry.name)
        with contextlib.suppress(OSError):
            if entry.is_dir() and _is_empty(str(entry)):
                os.mkdir(own_entry)  # An empty folder is made anew, since a job would write there.
            elif _created_or_changed_at(entry) < staged_before:
                os.symlink(entry, own_entry)


def _remove_recorded(record: Path) -> None:
    """Remove the paths that a record lists, and then the record."""
    with contextlib.suppress(OSError, ValueError):
        if not _is_own(record):  # Anybody can write a file in /tmp.
            return
        for line in record.read_text().splitlines():
            path, cleanup = json.loads(line)
            _remove_path(path, Cleanup[cleanup])
        record.unlink()


def _remove_path(path: str, cleanup: Cleanup) -> None:
    """Remove a link or an empty folder. A folder that holds something goes only if it is not to be kept."""
    with contextlib.suppress(OSError):
        if os.path.islink(path):
            os.unlink(path)
        else:
            os.rmdir(path)
    if cleanup is not Cleanup.KEPT:
        remove_whole(path)


def remove_whole(path: str) -> None:
    """Remove a file, a link, or a folder with all that is in it, as far as that can be done."""
    if os.path.islink(path) or not os.path.isdir(path):
        with contextlib.suppress(OSError):
            os.unlink(path)
        return
    shutil.rmtree(path, ignore_errors=True)
    _make_folders_writable(path)  # Whatever is left lies in read-only folders.
    shutil.rmtree(path, ignore_errors=True)


def _make_folders_writable(top: str) -> None:
    for folder, subfolders, _ in os.walk(top):
        for name in (".", *subfolders):
            path = os.path.join(folder, name)
            if not os.path.islink(path):
                with contextlib.suppress(OSError):
                    os.chmod(path, 0o700)


# Fixed paths
#
# Some sites mount a /tmp or /dev/shm for each allocation. A plain job finds both empty there, so programs may use fixed
# paths. Giving each packed job mounts of its own would take a user namespace, which breaks setuid programs and shows
# root's files as nobody's. So an allocation in which a job has left something takes no further job.


def fixed_paths_left(share: JobShare) -> tuple[str, ...]:
    """Return a few of the files that jobs have left in such a mount. Call this once the job is over."""
    if share.is_solo or not share.ids:
        return ()
    since = share.origins.agent_started_at
    left = []
    if _is_private_mount(NODE_TMP, share.origins):
        left += _own_files_in(NODE_TMP, since=since, until=math.inf)
    if _is_private_mount(SHARED_MEMORY, share.origins):
        # Libraries keep files in /dev/shm for as long as they run, so what a running job may have made is left out.
        left += _own_files_in(SHARED_MEMORY, since=since, until=_oldest_running_start(share.allocation))
    return tuple(sorted(left)[:MAX_NAMED_PATHS])


def _is_private_mount(folder: Path, origins: Origins) -> bool:
    # A bind mount is on its parent's device, so only the table of mounts shows it.
    mounts = Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()
    is_mounted = any(mount.split()[4] == str(folder) for mount in mounts)
    return is_mounted and _is_made_for_allocation(str(folder), origins, allocation_id=None)


def _own_files_in(folder: Path, *, since: float, until: float) -> list[str]:
    """Return what this user has made in the folder between those times, other than jobs' folders and records."""
    found = []
    for entry in folder.iterdir():
        if job_ids.FOLDER_NAME.search(entry.name):
            continue
        with contextlib.suppress(OSError):
            if _is_own(entry) and since <= _created_or_changed_at(entry) < until:
                found.append(str(entry))
    return found


def has_running_job(allocation: str) -> bool:
    return _oldest_running_start(allocation) < math.inf


def _oldest_running_start(allocation: str) -> float:
    """Return when the first of the allocation's jobs that still run on this node began."""
    starts = []
    for record in _records():
        if record.allocation_hash != _short_hash(allocation):
            continue
        if record.may_be_locked or record.last_day != 0:
            with contextlib.suppress(OSError):
                starts.append(_created_or_changed_at(record.path))
    return min(starts, default=math.inf)


def remove_on(parts: Sequence[Part], number: int, host: Host) -> None:
    """Have the folders of this number removed on further nodes. Where that fails, a later worker there sweeps them."""
    command = [sys.executable, "-m", __name__, str(number)]
    environ = host.step_environment(os.environ)
    removers = [
        subprocess.Popen(argv, env=environ, stdin=subprocess.DEVNULL)
        for argv in host.commands_for_each_node(parts, "cleanup", command)
    ]
    give_up_at = time.monotonic() + CLEANUP_TIMEOUT
    for remover in removers:
        with contextlib.suppress(subprocess.TimeoutExpired):
            remover.wait(max(give_up_at - time.monotonic(), 0))
        remover.terminate()


def remove_folders_of(number: int) -> None:
    for record in NODE_TMP.glob(f"{_record_prefix()}{job_ids.folder_name(number)}-*"):
        _remove_recorded(record)


if __name__ == "__main__":
    remove_folders_of(int(sys.argv[1]))
