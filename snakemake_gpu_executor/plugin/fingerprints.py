"""Digests by which a later Snakemake knows a job again: which it is, what it does, and what its runtime depends on."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Mapping
from types import CodeType, FunctionType
from typing import Any

from snakemake_gpu_executor.compat import internals
from snakemake_gpu_executor.model.job import Fingerprint
from snakemake_gpu_executor.model.shapes import NodeSet
from snakemake_gpu_executor.plugin.requests import members


def identity(job: Any) -> str:
    return _digest(job.name, sorted((job.wildcards_dict or {}).items()))


def identities(job: Any) -> tuple[str, ...]:
    return tuple(sorted(map(identity, members(job))))


class Signatures:
    """Of what would make Snakemake run a job again. Each rule's script is read once, so keep this only briefly."""

    def __init__(self) -> None:
        self._rules: dict[str, str] = {}

    def of(self, job: Any) -> str:
        jobs = sorted(members(job), key=identity)
        own = {path for member in jobs for path in member.output}
        return _digest(*(self._of_member(member, own) for member in jobs))

    def _of_member(self, job: Any, own: set[Any]) -> list[object]:
        if job.name not in self._rules:
            self._rules[job.name] = _digest(internals.code_of(job.rule))
        params: object = None
        with contextlib.suppress(Exception):  # as for a fingerprint
            params = _digest(internals.own_params(job))
        stamps = [_stamp(internals.watched_file(path)) for path in job.input if path not in own]
        names = [sorted(map(internals.lasting_name, paths)) for paths in (job.input, job.output)]
        return [self._rules[job.name], params, names, sorted(stamps)]


def _stamp(path: str | None) -> tuple[int, ...]:
    """In whole seconds, since some file systems show fractions only to the writer."""
    with contextlib.suppress(OSError):
        if path:
            status = os.stat(path)
            return int(status.st_mtime), status.st_size
    return ()


class Fingerprints:
    """Of what a job's runtime depends on. With any of it changed, earlier runs are not found."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config = _without_lists(config)
        self._rules: dict[tuple[str, frozenset[str]], str] = {}

    def of(self, job: Any, nodeset: NodeSet) -> Fingerprint | None:
        """None for a group, and for a job whose params cannot be worked out yet."""
        if job.is_group():
            return None
        try:
            if (rule := (job.name, nodeset.models)) not in self._rules:
                self._rules[rule] = _digest(*rule, self._config, internals.written_as(job.rule))
            return Fingerprint(
                self._rules[rule], _digest(self._rules[rule], job.wildcards_dict, internals.own_params(job))
            )
        except Exception:  # it runs the user's functions, and Snakemake reports their errors where they matter
            return None


def _without_lists(config: Mapping[str, Any]) -> dict[str, Any]:
    """Lists mostly name the samples, and other samples say something of the same rule."""
    kept = ((str(key), value) for key, value in config.items() if not isinstance(value, list))
    return {key: _without_lists(value) if isinstance(value, Mapping) else value for key, value in kept}


def _digest(*parts: object) -> str:
    return hashlib.blake2b(json.dumps(parts, default=_lasting, skipkeys=True).encode(), digest_size=8).hexdigest()


def _lasting(value: object) -> object:
    """A form that is the same in the next process, which the addresses of objects and the order of sets are not."""
    if isinstance(value, FunctionType):
        return value.__code__
    if isinstance(value, CodeType):
        return value.co_code.hex(), value.co_consts, value.co_names
    return sorted(map(str, value)) if isinstance(value, set | frozenset) else re.sub(r" at 0x\w+", "", str(value))
