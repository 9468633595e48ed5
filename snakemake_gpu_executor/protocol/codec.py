"""Typed records to lines of JSON and back.

The standard library does the JSON, since it keeps infinity and file names that are not UTF-8.
"""

import contextlib
import json
import typing
from collections.abc import Callable
from typing import Any

import msgspec

from snakemake_gpu_executor.model.errors import GpuError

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
