"""Files that say which version they have: checking that version, and writing a file atomically.

A stored file has a `format` of its own, and every release reads all formats up to its own. A private file has the
`protocol` of the release that wrote it, and no release with another number reads it.
docs/contributing/formats.md lists both kinds.
"""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, TypeVar

import msgspec

from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.protocol import jsonl

# The version of all messages and private files. Raise it with any change to one of their types.
PROTOCOL = 14

Record = TypeVar("Record")


class LaterFormat(GpuError):
    """A stored file was written by a later release, in a format that this release cannot read."""


class DamagedFile(GpuError):
    """A stored file does not hold what its format prescribes."""


@contextlib.contextmanager
def atomic_write(path: Path, *, draft: Path | None = None, sync: bool = False) -> Iterator[IO[bytes]]:
    """Yield a file that replaces `path` once it is complete. After an error `path` is as it was.

    The draft is named after this process by default, since two runs may write the same file. With `sync` the data is
    on disk when the block ends.
    """
    draft = draft or path.with_suffix(f".{os.getpid()}")
    try:
        with draft.open("wb") as file:
            yield file
            if sync:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _parse_object(data: bytes) -> dict[str, object]:
    """Return the fields of a JSON object, and no fields for anything else."""
    try:
        fields = json.loads(data)
    except jsonl.DECODING_ERRORS:
        return {}
    return fields if isinstance(fields, dict) else {}


def _version(fields: Mapping[str, object], key: str) -> int:
    version = fields.get(key)
    return version if isinstance(version, int) else 0


# Stored files


def check_format(header: bytes, max_format: int, source: Path) -> None:
    """Raise `LaterFormat` if a JSON object gives a format above `max_format`. A damaged header passes.

    Call this before using the header, since a later format may have changed its other fields.
    """
    _refuse_later_format(_parse_object(header), max_format, source)


def _refuse_later_format(fields: Mapping[str, object], max_format: int, source: Path) -> None:
    found = _version(fields, "format")
    if found > max_format:
        raise LaterFormat(
            f"{source} has format {found}, and this release reads formats up to {max_format}. {jsonl.UPGRADE}"
        )


def read_stored(path: Path, type: type[Record], max_format: int) -> Record:
    """Return what a stored file holds, or raise `LaterFormat`, `DamagedFile` or `OSError`."""
    fields = _parse_object(path.read_bytes())
    _refuse_later_format(fields, max_format, path)
    if not _version(fields, "format"):
        raise DamagedFile(f"{path} gives no format.")
    try:
        return msgspec.convert(fields, type)
    except jsonl.DECODING_ERRORS as error:
        raise DamagedFile(f"{path} is damaged ({error}).") from None


def write_stored(path: Path, record: object, format: int) -> None:
    """Write a struct atomically, as one JSON object with `format` as its first key."""
    fields = {"format": format, **msgspec.to_builtins(record)}
    with atomic_write(path) as file:
        file.write(jsonl.encode(fields))


# Private files


def protocol_of(data: bytes) -> int | None:
    """Return the protocol that a private file gives: 0 if it gives none, and None if it is no JSON object."""
    fields = _parse_object(data)
    return _version(fields, "protocol") if fields else None


def encode_private(record: object, hook: jsonl.EncodeHook | None = None) -> bytes:
    """Return a struct as one line of JSON, with this release's `protocol` added."""
    fields = msgspec.to_builtins(record, enc_hook=hook)
    return jsonl.encode({**fields, "protocol": PROTOCOL})


def decode_private(data: bytes, type: type[Record], hook: jsonl.DecodeHook | None = None) -> Record | None:
    """Return what `encode_private` encoded. None means that the data is damaged or another release's."""
    fields = _parse_object(data)
    if fields.pop("protocol", None) != PROTOCOL:
        return None
    try:
        return msgspec.convert(fields, type, strict=False, dec_hook=hook)
    except jsonl.DECODING_ERRORS:
        return None


def write_private(path: Path, record: object, hook: jsonl.EncodeHook | None = None) -> None:
    """Write a struct atomically, for this release alone to read."""
    with atomic_write(path) as file:
        file.write(encode_private(record, hook))


def read_private(path: Path, type: type[Record], hook: jsonl.DecodeHook | None = None) -> Record | None:
    """Return what `write_private` wrote. None means that the file is missing, unreadable or another release's."""
    try:
        data = path.read_bytes()
    except OSError:
        return None
    return decode_private(data, type, hook)
