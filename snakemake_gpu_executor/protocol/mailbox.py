"""Append-only JSON Lines files, the only channel between hosts.

NFS caches directory listings and "no such file", but reads a file afresh on open. So a file is
created before its reader starts, is written from one host, and is reopened at each poll.
"""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Generic, TypeVar

from snakemake_gpu_executor.protocol import codec, visibility

Record = TypeVar("Record")


def append(path: Path, *records: object) -> None:
    """With no record, create the file."""
    append_lines(path, map(codec.encode, records))


def append_lines(path: Path, lines: Iterable[bytes]) -> None:
    """Add them all or, if the disk is full, none."""
    data = b"".join(lines)
    file = open(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "ab", buffering=0)  # noqa: SIM115
    size = file.tell()
    try:
        with file:  # NFS may report a failed write only on closing
            while data:
                data = data[file.write(data) :]
    except OSError:
        with contextlib.suppress(OSError):
            os.truncate(path, size)
        raise


def whole_lines(path: Path, offset: int = 0) -> list[bytes]:
    """A last line that is torn, or still on its way, is left out."""
    visibility.forget_attributes(path)
    with open(path, "rb", buffering=0) as file:
        file.seek(offset)
        # A network file system shows zeros where a write has not arrived yet.
        return file.read().partition(b"\0")[0].split(b"\n")[:-1]


def drop_torn_tail(path: Path) -> None:
    """Make a dead writer's file fit for appending."""
    os.truncate(path, sum(len(line) + 1 for line in whole_lines(path)))


class Reader(Generic[Record]):
    """Returns each record of a growing file once."""

    def __init__(self, path: Path, types: object) -> None:
        self._path, self._types = path, types
        self._offset = 0

    def read(self) -> list[Record]:
        lines = whole_lines(self._path, self._offset)
        records = [codec.decode(line, self._types, self._path) for line in lines]
        self._offset += sum(len(line) + 1 for line in lines)
        return records

    def poll(self) -> list[Record]:
        """Like `read`, but a file system that fails for a moment just has no news."""
        try:
            return self.read()
        except OSError:
            return []


def poll_interval(quiet_seconds: float) -> float:
    """Poll fast after activity, when an answer is likely, and slowly at rest."""
    return min(0.2, max(0.01, quiet_seconds / 20))
