"""Digests of what a job's runtime depends on. With any of it changed, earlier runs are not found."""

import hashlib
import json
from collections.abc import Mapping
from types import CodeType, FunctionType
from typing import Any

from snakemake_gpu_executor.compat import internals
from snakemake_gpu_executor.model.job import Fingerprint
from snakemake_gpu_executor.model.shapes import NodeSet


class Fingerprints:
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
    """A form that is the same in the next process, which the addresses of functions and the order of sets are not."""
    if isinstance(value, FunctionType):
        return value.__code__
    if isinstance(value, CodeType):
        return value.co_code.hex(), value.co_consts, value.co_names
    return sorted(map(str, value)) if isinstance(value, set | frozenset) else str(value)
