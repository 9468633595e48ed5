"""Typed records to lines of JSON and back.

The standard library does the JSON, since it keeps infinity and file names that are not UTF-8.
"""

import contextlib
import json
import os
import typing
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.protocol import visibility

UPGRADE = "Upgrade snakemake-executor-plugin-gpu, on every host."


class NewerRecord(GpuError):
    """A record of a type that this release does not know."""


class _Header(msgspec.Struct):
    format: int


def encode(record: object, hook: Callable[[Any], object] | None = None) -> bytes:
    return json.dumps(msgspec.to_builtins(record, enc_hook=hook), separators=(",", ":")).encode() + b"\n"


def as_variable(record: object) -> str:
    """The record as the value of an environment variable."""
    return encode(record).decode().strip()


def decode(line: bytes | str, types: Any, source: object, hook: Callable[[type, Any], object] | None = None) -> Any:
    """`types` is a tagged struct or a union of them, and `source` names the line's origin in errors."""
    fields = None
    try:
        return msgspec.convert(fields := json.loads(line), types, strict=False, dec_hook=hook)
    except (ValueError, msgspec.ValidationError) as error:
        known = [struct.__struct_config__ for struct in typing.get_args(types) or [types]]
        tag = fields.get(known[0].tag_field) if isinstance(fields, dict) else None
        if tag and all(config.tag != tag for config in known):
            raise NewerRecord(f"{source} holds a record of type {tag!r}, from a newer release. {UPGRADE}") from None
        raise GpuError(f"{source} holds a damaged record ({error}). Check the file system.") from None


def decode_versioned(
    line: bytes, types: Any, readable: int, source: object, hook: Callable[[type, Any], object] | None = None
) -> Any:
    """A record that gives its own format."""
    check_format(line, readable, source)
    return decode(line, types, source, hook)


def check_format(header: bytes, readable: int, source: object) -> None:
    """Before the header is decoded, since a later format may have changed its other fields."""
    with contextlib.suppress(msgspec.MsgspecError):  # decoding will say what is wrong
        if (found := msgspec.json.decode(header, type=_Header).format) > readable:
            raise GpuError(f"{source} has format {found}, and this release reads formats up to {readable}. {UPGRADE}")


Record = TypeVar("Record")


def append(path: Path, *records: object) -> None:
    """With no record, create the file."""
    append_lines(path, map(encode, records))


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
        records = [decode(line, self._types, self._path) for line in lines]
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
