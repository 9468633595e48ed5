"""Whether files written on one host can be seen on another yet."""

import contextlib
import ctypes
import os
import struct
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

_statx = getattr(ctypes.CDLL(None), "statx", None)  # since glibc 2.28
_AT_FDCWD, _AT_STATX_FORCE_SYNC, _STATX_MTIME_AND_SIZE, _STATX_BYTES = -100, 0x2000, 0x240, 256
_AT_SYMLINK_NOFOLLOW, _STATX_BTIME, _BTIME_OFFSET = 0x100, 0x800, 80


def created_at(path: str | os.PathLike[str]) -> float | None:
    """When the file or folder was made, if its file system keeps that. Python's `stat` does not say on Linux."""
    answer = ctypes.create_string_buffer(_STATX_BYTES)
    if not _statx or _statx(_AT_FDCWD, os.fsencode(path), _AT_SYMLINK_NOFOLLOW, _STATX_BTIME, answer):
        return None
    (answered,) = struct.unpack_from("I", answer)
    seconds, nanoseconds = struct.unpack_from("qI", answer, _BTIME_OFFSET)
    return seconds + nanoseconds / 1e9 if answered & _STATX_BTIME else None


def forget_attributes(path: str | os.PathLike[str]) -> None:
    """Have the kernel ask for the file's size anew. On FUSE it keeps an old one across `open`, and reads stop there."""
    if _statx:
        answer = ctypes.create_string_buffer(_STATX_BYTES)
        _statx(_AT_FDCWD, os.fsencode(path), _AT_STATX_FORCE_SYNC, _STATX_MTIME_AND_SIZE, answer)


def stamps(paths: Iterable[str]) -> dict[str, float]:
    """The modification times, by the file server's clock, of the paths that exist."""
    found = {}
    for path in paths:
        with contextlib.suppress(OSError):
            found[path] = os.lstat(path).st_mtime
    return found


def unseen(expected: Mapping[str, float]) -> dict[str, float]:
    """The files that are missing here, or older here than expected."""
    seen = stamps(expected)
    # Some file systems keep whole seconds on the server and fractions on the writer.
    return {path: mtime for path, mtime in expected.items() if path not in seen or seen[path] < mtime - 1}


def refresh(paths: Collection[str]) -> None:
    """Open the files' folders, which makes an NFS client drop its cached "no such file"."""
    for folder in {os.path.dirname(path) or "." for path in paths}:
        with contextlib.suppress(OSError):
            os.close(os.open(folder, os.O_RDONLY))
    for path in paths:
        forget_attributes(path)


def read_tail(path: Path | str, max_bytes: int) -> str:
    with open(path, "rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - max_bytes))
        return file.read().decode(errors="replace")
