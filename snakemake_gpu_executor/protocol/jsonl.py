"""Files with one typed record on each line, as JSON: encoding, appending, and reading while the file grows.

The standard library writes the JSON, since it keeps infinity and file names that are not UTF-8.
"""

import contextlib
import functools
import json
import os
import re
import time
import typing
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.protocol import visibility

UPGRADE = "Upgrade snakemake-executor-plugin-gpu, on every host."

# How many seconds a hole may last after a later line has arrived. After that its data counts as lost. Nothing behind
# the hole is read meanwhile, so this must stay well below the time for which an agent waits for a silent run.
HOLE_TIMEOUT = 10.0

# Seconds between two reads while `Reader.read` waits for a hole to be filled.
HOLE_POLL_INTERVAL = 0.1

# A line that is intact from its opening brace to its newline, after a hole or after another line.
_WHOLE_LINE = re.compile(rb'[\0\n]\{"[^\0\n]*\n')

Record = TypeVar("Record")

# msgspec calls these for the types that it does not know, such as Fraction.
EncodeHook = Callable[[Any], object]
DecodeHook = Callable[[type, Any], object]

# What bad bytes can raise. Deep nesting overflows the stack, and a hook may divide by zero.
DECODING_ERRORS = (ValueError, msgspec.MsgspecError, RecursionError, ArithmeticError)


class NewerRecord(GpuError):
    """A record of a type that this release does not know."""


def encode(record: object, hook: EncodeHook | None = None) -> bytes:
    """Return the record as one line, with its newline."""
    fields = msgspec.to_builtins(record, enc_hook=hook)
    return json.dumps(fields, separators=(",", ":")).encode() + b"\n"


def as_variable(record: object) -> str:
    """Return the record as the value of an environment variable."""
    return encode(record).decode().strip()


def decode(line: bytes | str, types: Any, source: object, hook: DecodeHook | None = None) -> Any:
    """Return the record on a line, or raise `NewerRecord` or another `GpuError`.

    `types` is a tagged struct or a union of them, and `source` names the line's origin in errors.
    """
    fields = None
    try:
        fields = json.loads(line)
        return msgspec.convert(fields, types, strict=False, dec_hook=hook)
    except DECODING_ERRORS as error:
        if tag := _unknown_tag(fields, types):
            raise NewerRecord(f"{source} holds a record of type {tag!r}, from a newer release. {UPGRADE}") from None
        raise GpuError(f"{source} holds a damaged record ({error}). Check the file system.") from None


def _struct_configs(types: Any) -> list[Any]:
    structs = typing.get_args(types) or [types]
    return [struct.__struct_config__ for struct in structs]


def _unknown_tag(fields: object, types: Any) -> str | None:
    """Return the type name that a line gives itself, if none of `types` has that name."""
    if not isinstance(fields, dict):
        return None
    configs = _struct_configs(types)
    tag = fields.get(configs[0].tag_field)
    if isinstance(tag, str) and all(config.tag != tag for config in configs):
        return tag
    return None


def append(path: Path, *records: object) -> None:
    """Add records to a file. With no record, only create the file."""
    append_lines(path, map(encode, records))


def append_lines(path: Path, lines: Iterable[bytes]) -> None:
    """Add all of the lines or, if the disk is full, none."""
    data = b"".join(lines)
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    file = open(descriptor, "ab", buffering=0)  # noqa: SIM115
    size_before = file.tell()
    try:
        with file:  # NFS may report a failed write only on closing.
            while data:
                written = file.write(data)
                data = data[written:]
    except OSError:
        with contextlib.suppress(OSError):
            os.truncate(path, size_before)
        raise


def _read_from(path: Path, offset: int) -> bytes:
    visibility.forget_attributes(path)
    with open(path, "rb", buffering=0) as file:
        file.seek(offset)
        return file.read()


def whole_lines(path: Path) -> list[bytes]:
    """Return the file's lines without their newlines, leaving out a torn line and lines with a hole."""
    lines = _read_from(path, 0).split(b"\n")[:-1]
    return [line for line in lines if b"\0" not in line]


def drop_torn_tail(path: Path) -> None:
    """Cut off what a dead writer left after its last newline, so that the next record starts on a line of its own."""
    data = _read_from(path, 0)
    os.truncate(path, data.rfind(b"\n") + 1)


@functools.cache
def _fast_decoder(types: Any) -> msgspec.json.Decoder[Any]:
    """Return a decoder that is much faster than `decode`, but refuses infinity and names that are not UTF-8."""
    return msgspec.json.Decoder(types, strict=False)


class Reader(Generic[Record]):
    """Returns each record of a growing file once, in order, and skips the lines that it cannot decode.

    A torn line is left for a later call. So is a hole, with everything behind it, until whole lines have followed the
    hole for `HOLE_TIMEOUT`. From then on the hole is one damaged line.
    """

    def __init__(self, path: Path, types: object) -> None:
        self.damaged = 0  # Lines skipped so far.
        self.newer: list[str] = []  # A notice for each of those lines that names a type unknown to this release.
        self._path = path
        self._types = types
        self._offset = 0
        self._unreturned: list[Record] = []  # Kept here so that an error halfway through `read` loses none.
        # While the reader waits at a hole: the monotonic time at which it gives up, and the file's size when the wait
        # began. All holes within that size are given up together, so that several cost only one wait.
        self._hole_deadline: float | None = None
        self._holes_end = 0

    def read(self) -> list[Record]:
        """Return the new records. If some are behind a hole, wait until the hole is filled or given up.

        This suits a caller that acts on the whole file after one call.
        """
        self._read_available()
        while self._hole_deadline is not None:
            time.sleep(HOLE_POLL_INTERVAL)
            self._read_available()
        return self._take_records()

    def poll(self) -> list[Record]:
        """Return the new records without waiting. A file system that fails for a moment just has none."""
        with contextlib.suppress(OSError):
            self._read_available()
        return self._take_records()

    def _take_records(self) -> list[Record]:
        records = self._unreturned
        self._unreturned = []
        return records

    def _read_available(self) -> None:
        data = _read_from(self._path, self._offset)
        end = data.rfind(b"\n", 0, self._arrived_length(data)) + 1
        self._offset += end
        for line in data[:end].split(b"\n")[:-1]:
            record = self._decode_or_skip(line)
            if record is not None:
                self._unreturned.append(record)

    def _arrived_length(self, data: bytes) -> int:
        """Return how many of the new bytes come before the first hole that may still be filled."""
        hole = data.find(b"\0")
        while hole >= 0:
            next_line = _WHOLE_LINE.search(data, hole)
            if not next_line:  # The hole is at the file's tail, where it may last any time.
                break
            if not self._is_lost(self._offset + hole, file_size=self._offset + len(data)):
                return hole
            hole = data.find(b"\0", next_line.end())
        self._hole_deadline = None
        return hole if hole >= 0 else len(data)

    def _is_lost(self, position: int, file_size: int) -> bool:
        """Return whether to give up a hole that whole lines follow. The first call for a hole starts the wait."""
        if visibility.is_long_unchanged(self._path):
            return True
        if self._hole_deadline is None or position >= self._holes_end:
            self._hole_deadline = time.monotonic() + HOLE_TIMEOUT
            self._holes_end = file_size
        return time.monotonic() >= self._hole_deadline

    def _decode_or_skip(self, line: bytes) -> Record | None:
        try:
            return self._decode(line)
        except NewerRecord as error:
            self.damaged += 1
            self.newer.append(str(error))
            return None
        except GpuError:
            self.damaged += 1
            return self._record_after_damage(line)

    def _decode(self, line: bytes) -> Record:
        record: Record
        try:
            record = _fast_decoder(self._types).decode(line)
        except DECODING_ERRORS:
            record = decode(line, self._types, self._path)
        return record

    def _record_after_damage(self, line: bytes) -> Record | None:
        """Return the intact record at the end of a line, which is there if damage took the newline before it."""
        tag_field = _struct_configs(self._types)[0].tag_field
        start = line.rfind(f'{{"{tag_field}":'.encode())
        if start > 0:
            with contextlib.suppress(GpuError):
                return self._decode(line[start:])
        return None


def poll_interval(quiet_seconds: float) -> float:
    """Return how long to sleep between polls: briefly after activity, when an answer is likely, and longer at rest."""
    return min(0.2, max(0.01, quiet_seconds / 20))
