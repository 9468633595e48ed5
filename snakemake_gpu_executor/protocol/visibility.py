"""Whether files written on one host can be seen on another yet."""

import contextlib
import os
from collections.abc import Iterable, Mapping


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


def refresh(paths: Iterable[str]) -> None:
    """Open the files' folders, which makes an NFS client drop its cached "no such file"."""
    for folder in {os.path.dirname(path) or "." for path in paths}:
        with contextlib.suppress(OSError):
            os.close(os.open(folder, os.O_RDONLY))
