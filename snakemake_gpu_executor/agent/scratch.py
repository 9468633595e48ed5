"""A job's own temporary folders on one node, which last for as long as the job.

The job's supervisor and each of its tasks make the same ones, and list them in a record in /tmp. The supervisor has
them removed on every node when the job ends. It holds a lock on its own node's record, so that a later worker can tell
what a killed one has left. On further nodes nothing holds a lock, and the record's name says when it has expired.
"""

import contextlib
import fcntl
import json
import math
import os
import shutil
import socket
import sys
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

from snakemake_gpu_executor.agent import site_folders
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.protocol import visibility
from snakemake_gpu_executor.protocol.messages import Cleanup, JobShare
from snakemake_gpu_executor.schedulers import job_ids

NODE_TMP = Path("/tmp")
DAY = 86400


def _short(text: str) -> str:
    return f"{zlib.crc32(os.fsencode(text)):08x}"


def _record_prefix() -> str:
    """It differs for each host, in case /tmp is shared."""
    return f".snakemake-gpu-{_short(f'{socket.gethostname()} {os.getuid()}')}-"


class Scratch:
    def __init__(self, number: int, allocation: str = "", ends_at: float | None = None) -> None:
        """`ends_at` is for a further node, and is the latest that the job can end."""
        self.name = job_ids.folder_name(number)
        last_day = 0 if ends_at is None else int(min(ends_at, time.time() + 365 * DAY) // DAY) + 1
        self._record = NODE_TMP / f"{_record_prefix()}{self.name}-{_short(allocation)}-{last_day}"
        self._made: list[tuple[str, Cleanup]] = []
        self.lock: int | None = None

    @staticmethod
    def of(share: JobShare, node: str) -> "Scratch":
        return Scratch(share.number, share.allocation, None if node == share.layout.nodes[0] else share.ends_at)

    def hold(self) -> None:
        """Keep sweeps away for as long as this process lives."""
        unlocked = self._record.with_name(f".new{self._record.name}")
        # Where locks do not work, sweeps leave everything alone. Where /tmp is full, `remove` knows enough.
        with contextlib.suppress(OSError):
            self.lock = os.open(unlocked, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            with contextlib.suppress(OSError):
                fcntl.flock(self.lock, fcntl.LOCK_EX)
            unlocked.rename(self._record)

    def folder_in(self, parent: str, cleanup: Cleanup = Cleanup.REMOVED, staged_before: float = 0.0) -> str:
        """The job's folder in that one. It shows what was put there for all jobs before the time `staged_before`."""
        folder = os.path.join(parent, self.name)
        self._note(folder, cleanup)
        try:
            os.mkdir(folder, 0o700)
        except FileExistsError:  # A task has made it, or another variable names the same.
            if os.lstat(folder).st_uid != os.getuid():
                raise GpuError(f"{folder} is another user's, so the job cannot have it. Run the job again.") from None
        else:
            if staged_before:
                _link_staged(parent, folder, staged_before)
        return folder

    def shortened(self, folder: str) -> str:
        """A shorter path to the job's folder, if there is one, since a socket's path may have only 107 bytes.

        The link leads to the parent, because `find` and `cp` would not follow one that is the last part of the path.
        """
        link, parent = NODE_TMP / self.name, os.path.dirname(folder)
        if len(short := str(link / self.name)) >= len(folder):
            return folder
        with contextlib.suppress(OSError):
            with contextlib.suppress(FileExistsError):
                link.symlink_to(parent)
            if link.lstat().st_uid == os.getuid() and link.readlink() == Path(parent):
                self._note(str(link), Cleanup.REMOVED)
                return short
        return folder

    def remove(self) -> None:
        for path, cleanup in self._made:
            _remove(path, cleanup)
        _remove_listed(self._record)

    def _note(self, path: str, cleanup: Cleanup) -> None:
        self._made.append((path, cleanup))
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW
        with contextlib.suppress(OSError), open(os.open(self._record, flags, 0o600), "a") as record:
            record.write(json.dumps([path, cleanup.name]) + "\n")


def sweep() -> None:
    """Remove the folders of jobs that were killed along with their supervisor."""
    for record, is_held in _records():
        if not is_held and int(record.name.rpartition("-")[2]) < time.time() // DAY:
            _remove_listed(record)


def oldest_start(allocation: str) -> float:
    """When the first of the allocation's jobs that still run on this node began."""
    starts = []
    for record, is_held in _records():
        *_, its_allocation, last_day = record.name.split("-")
        with contextlib.suppress(OSError):
            if its_allocation == _short(allocation) and (is_held or last_day != "0"):
                starts.append(created_or_changed(record))
    return min(starts, default=math.inf)


def created_or_changed(path: Path) -> float:
    return visibility.created_at(path) or path.lstat().st_ctime


def _records() -> Iterator[tuple[Path, bool]]:
    """Each of this user's records on this node, and whether it may still be locked."""
    for record in NODE_TMP.glob(f"{_record_prefix()}*"):
        try:
            with record.open("r+") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield record, False
        except FileNotFoundError:
            continue
        except OSError:
            yield record, True


def _link_staged(parent: str, folder: str, before: float) -> None:
    """An empty folder is made anew, since a job would write there."""
    for entry in Path(parent).iterdir():
        with contextlib.suppress(OSError):
            if job_ids.FOLDER_NAME.search(entry.name):
                continue
            if entry.is_dir() and site_folders.is_empty(str(entry)):
                os.mkdir(os.path.join(folder, entry.name))
            elif created_or_changed(entry) < before:
                os.symlink(entry, os.path.join(folder, entry.name))


def _remove_listed(record: Path) -> None:
    with contextlib.suppress(OSError, ValueError):
        if record.lstat().st_uid == os.getuid():  # Anybody can write a file in /tmp.
            for line in record.read_text().splitlines():
                path, cleanup = json.loads(line)
                _remove(path, Cleanup[cleanup])
            record.unlink()


def _remove(path: str, cleanup: Cleanup) -> None:
    with contextlib.suppress(OSError):
        if os.path.islink(path):
            os.unlink(path)
        else:
            os.rmdir(path)
    if cleanup is Cleanup.KEPT or os.path.islink(path):
        return
    shutil.rmtree(path, ignore_errors=True)
    for folder, inner, _ in os.walk(path):  # What is left lies in read-only folders.
        for name in (".", *inner):
            if not os.path.islink(target := os.path.join(folder, name)):
                with contextlib.suppress(OSError):
                    os.chmod(target, 0o700)
    shutil.rmtree(path, ignore_errors=True)


if __name__ == "__main__":  # on a further node, when the job with that number has ended
    for left in NODE_TMP.glob(f"{_record_prefix()}{job_ids.folder_name(int(sys.argv[1]))}-*"):
        _remove_listed(left)
