"""Whether files written on one host can be seen on another yet, and getting past the caches that hide them."""

import contextlib
import ctypes
import os
import struct
import time
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

# The most seconds by which the clocks of this host and a file server are taken to disagree.
MAX_CLOCK_SKEW = 3600.0

# Python has no binding of statx(2), and glibc has the function since 2.28. The constants are from the kernel's headers.
_statx = getattr(ctypes.CDLL(None), "statx", None)
_AT_FDCWD = -100
_AT_SYMLINK_NOFOLLOW = 0x100
_AT_STATX_FORCE_SYNC = 0x2000
_STATX_MTIME_AND_SIZE = 0x240
_STATX_BTIME = 0x800
_STATX_BYTES = 256  # The size of `struct statx`.
_BTIME_OFFSET = 80  # Where `stx_btime` is in that struct.


def created_at(path: str | os.PathLike[str]) -> float | None:
    """Return when a file or folder was made, if its file system keeps that. Python's `stat` does not say on Linux."""
    if not _statx:
        return None
    answer = ctypes.create_string_buffer(_STATX_BYTES)
    if _statx(_AT_FDCWD, os.fsencode(path), _AT_SYMLINK_NOFOLLOW, _STATX_BTIME, answer) != 0:
        return None
    (filled_fields,) = struct.unpack_from("I", answer)
    if not filled_fields & _STATX_BTIME:
        return None
    seconds, nanoseconds = struct.unpack_from("qI", answer, _BTIME_OFFSET)
    return float(seconds + nanoseconds / 1e9)


def forget_attributes(path: str | os.PathLike[str]) -> None:
    """Have the kernel ask for the file's size anew. FUSE keeps an old size across `open`, and reads stop there."""
    if _statx:
        answer = ctypes.create_string_buffer(_STATX_BYTES)
        _statx(_AT_FDCWD, os.fsencode(path), _AT_STATX_FORCE_SYNC, _STATX_MTIME_AND_SIZE, answer)


def is_long_unchanged(path: Path) -> bool:
    """Return whether the file's last change is so long ago that no difference between clocks explains it."""
    return time.time() - path.stat().st_mtime > MAX_CLOCK_SKEW


def stamps(paths: Iterable[str]) -> dict[str, float]:
    """Return the modification times, by the file server's clock, of the paths that exist."""
    found = {}
    for path in paths:
        with contextlib.suppress(OSError):
            found[path] = os.lstat(path).st_mtime
    return found


def unseen(expected: Mapping[str, float]) -> dict[str, float]:
    """Return the entries of `expected` whose file is missing on this host, or is older here than the given time."""
    seen = stamps(expected)
    # Some file systems keep whole seconds on the server and fractions on the writer.
    return {path: mtime for path, mtime in expected.items() if path not in seen or seen[path] < mtime - 1}


def refresh(paths: Collection[str]) -> None:
    """Drop what this host has cached about the files.

    NFS remembers "no such file" until it sees that the folder has changed, and any folder on the way may be new. So
    each is looked at anew, from the top down.
    """
    folders = {folder for path in paths for folder in Path(path).parents}
    for folder in sorted(folders, key=lambda folder: len(folder.parts)):
        # Opening asks the server, except for the working directory, a mount point, or under the option `nocto`.
        forget_attributes(folder)
        with contextlib.suppress(OSError):
            os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
    for path in paths:
        forget_attributes(path)


def read_tail(path: Path | str, max_bytes: int) -> str:
    """Return the end of a file as text."""
    with open(path, "rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - max_bytes))
        return file.read().decode(errors="replace")
