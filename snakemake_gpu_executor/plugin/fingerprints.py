"""Digests by which a later Snakemake knows a job again.

- The *identity* tells which job it is: its rule and wildcards. Snakemake's job ids differ from process to process.
- The *signature* tells what the job computes. `resume` adopts a job only if that is unchanged.
- The *fingerprint* tells what the job's runtime depends on. The history is kept under it.

All three are stored, so a change to what goes into one makes the stored ones useless.
"""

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
from typing import Any, NamedTuple

from snakemake_gpu_executor.compat import internals, rule_text
from snakemake_gpu_executor.model.job import Fingerprint
from snakemake_gpu_executor.model.shapes import NodeSet

# An input of up to this many bytes counts by its content, so that touching it changes nothing. A larger one would take
# too long to read, and counts by its size and time.
MAX_HASHED_FILE_SIZE = 100_000


def identity(job: Any) -> str:
    """Return the identity of a single job."""
    wildcards = job.wildcards_dict or {}
    return _digest(job.name, sorted(wildcards.items()))


def identities(job: Any) -> tuple[str, ...]:
    """Return the identities of a job's members, sorted."""
    return tuple(sorted(identity(member) for member in internals.members(job)))


class _SignatureParts(NamedTuple):
    """What would make Snakemake run a job again. Users are shown the names of the parts that have changed."""

    code: object
    software: object
    params: object
    inputs: object
    outputs: object


class Signatures:
    """Computes signatures. An instance reads each file once and misses later changes, so keep it only briefly."""

    def __init__(self) -> None:
        self._code_digest = functools.cache(lambda rule: _digest(rule_text.code_of(rule)))
        self._file_stamp = functools.cache(_file_stamp)

    def of(self, job: Any) -> str:
        """Return the signature of a job or group: a digest for each part over all members, joined by dashes."""
        members = sorted(internals.members(job), key=identity)
        own_outputs = {path for member in members for path in member.output}
        by_member = [self._parts(member, own_outputs) for member in members]
        by_part = zip(*by_member, strict=True)
        return "-".join(_digest(part) for part in by_part)

    def _parts(self, job: Any, own_outputs: set[Any]) -> _SignatureParts:
        params = None
        software = None
        # This runs the user's functions, and Snakemake reports their errors where they matter.
        with contextlib.suppress(Exception):
            params = _as_text(internals.own_params(job)).replace(internals.source_cache(job), "")
            software = internals.software_of(job)

        inputs: dict[str, object] = {}
        for path in job.input:
            # An input that the group makes itself changes while the group runs.
            stamp = None if path in own_outputs else self._file_stamp(internals.watched_file(path))
            inputs[internals.stable_name(path)] = stamp

        return _SignatureParts(
            code=self._code_digest(job.rule),
            software=software,
            params=params,
            inputs=sorted(inputs.items()),
            outputs=sorted(internals.stable_name(path) for path in job.output),
        )


def changed_parts(old_signature: str, new_signature: str) -> list[str]:
    """Return the names of the parts in which two signatures differ, such as ["code", "inputs"]."""
    parts = zip(_SignatureParts._fields, old_signature.split("-"), new_signature.split("-"), strict=True)
    return [name for name, old, new in parts if old != new]


def _file_stamp(path: str | None) -> tuple[int, int] | None:
    """Return a value that changes when the file does, or None if there is no file to read."""
    if not path:
        return None
    try:
        status = os.stat(path)
        if 0 < status.st_size <= MAX_HASHED_FILE_SIZE and stat.S_ISREG(status.st_mode):
            return zlib.crc32(Path(path).read_bytes()), status.st_size
    except OSError:
        return None
    # Some file systems show the fraction of a second only to the writer.
    return int(status.st_mtime), status.st_size


def size_of_inputs(job: Any) -> int | None:
    """Return the bytes of a ready job's input files together, or None if it has none that can be seen from here.

    Folders are left out, since adding up their files could take minutes.
    """
    sizes = []
    for path in set(filter(internals.is_plain_file, job.input)):
        with contextlib.suppress(OSError):  # A group makes some of its inputs itself.
            status = os.stat(path)
            if stat.S_ISREG(status.st_mode):
                sizes.append(status.st_size)
    return sum(sizes) if sizes else None


class Fingerprints:
    """Computes fingerprints. With a change to anything that goes into one, earlier runs are no longer found."""

    def __init__(self, config: object) -> None:
        self._config = config
        # The key is the rule's name and the GPU models that its jobs may get.
        self._rule_digests: dict[tuple[str, frozenset[str]], str] = {}

    def of(self, job: Any, nodeset: NodeSet) -> Fingerprint | None:
        """Return the fingerprint, or None for a group and for a job whose params cannot be worked out yet."""
        if job.is_group():
            return None
        try:
            rule_digest = self._rule_digest(job, nodeset.models)
            job_digest = _digest(rule_digest, job.wildcards_dict, internals.own_params(job))
        except Exception:
            # This runs the user's functions, and Snakemake reports their errors where they matter.
            return None
        return Fingerprint(rule_digest, job_digest)

    def _rule_digest(self, job: Any, models: frozenset[str]) -> str:
        key = (job.name, models)
        if key not in self._rule_digests:
            config = _without_lists(self._config)
            self._rule_digests[key] = _digest(job.name, models, config, rule_text.runtime_factors(job.rule))
        return self._rule_digests[key]


def _without_lists(config: object) -> object:
    """Return the config less its lists. Lists mostly name the samples, and other samples say something of a rule."""
    if not isinstance(config, Mapping):
        return config
    return {str(key): _without_lists(value) for key, value in config.items() if not isinstance(value, list)}


def _digest(*parts: object) -> str:
    return hashlib.blake2b(_as_text(parts).encode(), digest_size=8).hexdigest()


def _as_text(value: object) -> str:
    return json.dumps(value, default=_stable_form, skipkeys=True)


def _stable_form(value: object) -> object:
    """Return a form for JSON that is the same in the next process, unlike an object's address or a set's order."""
    if isinstance(value, FunctionType):
        return value.__code__
    if isinstance(value, CodeType):
        return value.co_code.hex(), value.co_consts, value.co_names
    if isinstance(value, set | frozenset):
        return sorted(str(item) for item in value)
    return re.sub(r" at 0x\w+", "", str(value))
