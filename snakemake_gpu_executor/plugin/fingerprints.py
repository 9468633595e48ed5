"""Digests by which a later Snakemake knows a job again: which it is, what it does, and what its runtime depends on."""

import contextlib
import functools
import hashlib
import json
import os
import re
import stat
import zlib
from collections.abc import Mapping
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from snakemake_gpu_executor.compat import internals
from snakemake_gpu_executor.model.job import Fingerprint
from snakemake_gpu_executor.model.shapes import NodeSet
from snakemake_gpu_executor.plugin.requests import members

SMALL_FILE = 100_000
_PARTS = ("code", "software", "params", "inputs", "outputs")


def identity(job: Any) -> str:
    return _digest(job.name, sorted((job.wildcards_dict or {}).items()))


def identities(job: Any) -> tuple[str, ...]:
    return tuple(sorted(map(identity, members(job))))


class Signatures:
    """Of what would make Snakemake run a job again. Each file is read once, so keep this only briefly."""

    def __init__(self) -> None:
        self._code = functools.cache(lambda rule: _digest(internals.code_of(rule)))
        self._stamp = functools.cache(_stamp)

    def of(self, job: Any) -> str:
        """A digest for each of `_PARTS`."""
        jobs = sorted(members(job), key=identity)
        own = {path for member in jobs for path in member.output}
        return "-".join(map(_digest, zip(*(self._parts(member, own) for member in jobs), strict=True)))

    def _parts(self, job: Any, own: set[Any]) -> tuple[object, ...]:
        params = software = None
        with contextlib.suppress(Exception):  # as for a fingerprint
            params = _as_text(internals.own_params(job)).replace(internals.source_cache(job), "")
            software = internals.software_of(job)
        inputs = {
            internals.lasting_name(path): None if path in own else self._stamp(internals.watched_file(path))
            for path in job.input
        }
        return (
            self._code(job.rule),
            software,
            params,
            sorted(inputs.items()),
            sorted(map(internals.lasting_name, job.output)),
        )


def changes(signature: str, other: str) -> list[str]:
    return [
        part for part, *both in zip(_PARTS, signature.split("-"), other.split("-"), strict=True) if len(set(both)) > 1
    ]


def _stamp(path: str | None) -> object:
    """A small file may be touched. Of a time, some file systems show the fraction only to the writer."""
    with contextlib.suppress(OSError):
        if path and 0 < (status := os.stat(path)).st_size <= SMALL_FILE and stat.S_ISREG(status.st_mode):
            return zlib.crc32(Path(path).read_bytes()), status.st_size
        return path and (int(status.st_mtime), status.st_size)
    return None


class Fingerprints:
    """Of what a job's runtime depends on. With any of it changed, earlier runs are not found."""

    def __init__(self, config: object) -> None:
        self._config = config
        self._rules: dict[tuple[str, frozenset[str]], str] = {}

    def of(self, job: Any, nodeset: NodeSet) -> Fingerprint | None:
        """None for a group, and for a job whose params cannot be worked out yet."""
        if job.is_group():
            return None
        try:
            if (rule := (job.name, nodeset.models)) not in self._rules:
                self._rules[rule] = _digest(*rule, _without_lists(self._config), internals.written_as(job.rule))
            return Fingerprint(
                self._rules[rule], _digest(self._rules[rule], job.wildcards_dict, internals.own_params(job))
            )
        except Exception:  # it runs the user's functions, and Snakemake reports their errors where they matter
            return None


def _without_lists(config: object) -> object:
    """Lists mostly name the samples, and other samples say something of the same rule."""
    if not isinstance(config, Mapping):
        return config
    return {str(key): _without_lists(value) for key, value in config.items() if not isinstance(value, list)}


def _digest(*parts: object) -> str:
    return hashlib.blake2b(_as_text(parts).encode(), digest_size=8).hexdigest()


def _as_text(value: object) -> str:
    return json.dumps(value, default=_lasting, skipkeys=True)


def _lasting(value: object) -> object:
    """A form that is the same in the next process, which the addresses of objects and the order of sets are not."""
    if isinstance(value, FunctionType):
        return value.__code__
    if isinstance(value, CodeType):
        return value.co_code.hex(), value.co_consts, value.co_names
    return sorted(map(str, value)) if isinstance(value, set | frozenset) else re.sub(r" at 0x\w+", "", str(value))
