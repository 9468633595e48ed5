"""Append-only JSON Lines files, the only channel between hosts.

NFS caches directory listings and "no such file", but reads a file afresh on open. So a file is
created before its reader starts, is written from one host, and is reopened at each poll.
"""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from snakemake_gpu_executor.model.errors import GpuError

Record = dict[str, Any]


def encode(record: Record) -> bytes:
    return json.dumps(record, separators=(",", ":")).encode() + b"\n"


def append(path: Path, *records: Record) -> None:
    """Add the records whole or, if the disk is full, not at all. With none, create the file."""
    data = b"".join(map(encode, records))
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


def drop_torn_tail(path: Path) -> None:
    """Make a dead writer's file fit for appending."""
    os.truncate(path, path.read_bytes().partition(b"\0")[0].rfind(b"\n") + 1)


class Reader:
    """Returns each record of a growing file once."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0

    def read(self) -> list[Record]:
        with open(self._path, "rb", buffering=0) as file:
            file.seek(self._offset)
            data = file.read()
        # A network file system shows zeros where a write has not arrived yet.
        *lines, _unfinished = data.partition(b"\0")[0].split(b"\n")
        try:
            records = [json.loads(line) for line in lines]
        except ValueError as error:
            raise GpuError(f"{self._path} holds a damaged record ({error}). Check the file system.") from None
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
