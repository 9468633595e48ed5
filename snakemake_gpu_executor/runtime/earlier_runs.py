"""Runtimes and queue waits of earlier runs in this directory. docs/architecture.md describes the file."""

import contextlib
import itertools
import json
import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from snakemake_gpu_executor.model.shapes import NodeSet
from snakemake_gpu_executor.pool.experience import QueueState, Run

FORMAT = 1
MOST_JOBS, MOST_RULES, MOST_QUEUES = 20_000, 500, 50
RUNS_OF_A_RULE, WAITS_OF_A_QUEUE = 48, 8

Value = TypeVar("Value")


class Keys(NamedTuple):
    """Digests of all that a runtime depends on, so that a stale one is simply not found."""

    rule: str
    job: str


class EarlierRuns:
    def __init__(self) -> None:
        self._jobs: dict[str, float] = {}  # in each of the three, the latest come last
        self._rules: dict[str, list[Run]] = {}
        self._waits: dict[str, list[float]] = {}
        self._is_from_later_release = False

    def load(self, path: Path) -> str | None:
        """Returns a notice if there is a file that cannot be used."""
        try:
            stored = json.loads(path.read_bytes())
            if stored["format"] > FORMAT:
                self._is_from_later_release = True
                return f"{path} is from a later release, so this run neither uses nor changes it."
            jobs = {key: _seconds(seconds) for key, seconds in stored["jobs"].items()}
            rules = {k: [(_seconds(s), d and _seconds(d)) for s, d in runs] for k, runs in stored["rules"].items()}
            waits = {key: list(map(_seconds, waits)) for key, waits in stored["waits"].items()}
        except FileNotFoundError:
            return None
        except (OSError, ValueError, TypeError, LookupError, AttributeError):
            return f"{path} cannot be read, so this run plans without the runtimes of earlier ones, and replaces it."
        self._jobs, self._rules, self._waits = jobs, rules, waits
        return None

    def save(self, path: Path) -> None:
        """It is only a help, so a failure to write it is no error."""
        stored = {
            "format": FORMAT,
            "jobs": _latest(self._jobs, MOST_JOBS),
            "rules": _latest(self._rules, MOST_RULES),
            "waits": _latest(self._waits, MOST_QUEUES),
        }
        if not self._is_from_later_release:
            with contextlib.suppress(OSError):
                draft = path.with_suffix(f".{os.getpid()}")
                draft.write_text(json.dumps(stored, separators=(",", ":")))
                draft.replace(path)

    def of_job(self, keys: Keys) -> float | None:
        return self._jobs.get(keys.job)

    def of_rule(self, keys: Keys) -> Sequence[Run]:
        return self._rules.get(keys.rule, ())

    def of_queue(self, nodeset: NodeSet) -> Sequence[float]:
        return self._waits.get(_queue_key(nodeset), ())

    def note_run(self, keys: Keys, seconds: float, declared: float | None) -> None:
        self._jobs.pop(keys.job, None)
        self._jobs[keys.job] = seconds = max(round(seconds, 1), 0.1)
        runs = [*self._rules.pop(keys.rule, ()), (seconds, declared)]
        # The last to end are the longest, so thinning keeps a fairer sample than cutting would.
        self._rules[keys.rule] = runs[1::2] if len(runs) > RUNS_OF_A_RULE else runs

    def note_waits(self, queues: Iterable[QueueState]) -> None:
        for queue in (queue for queue in queues if queue.waits):
            step, key = math.ceil(len(queue.waits) / WAITS_OF_A_QUEUE), _queue_key(queue.nodeset)
            self._waits.pop(key, None)
            self._waits[key] = [max(round(wait, 1), 0.1) for wait in list(queue.waits)[step // 2 :: step]]


def _queue_key(nodeset: NodeSet) -> str:
    options = nodeset.options
    return "/".join(part or "" for part in (options.cluster, nodeset.partition, options.qos, *sorted(nodeset.models)))


def _seconds(number: float) -> float:
    if not 0 < number < 1e9:
        raise ValueError(number)
    return float(number)


def _latest(entries: dict[str, Value], most: int) -> dict[str, Value]:
    return dict(itertools.islice(entries.items(), max(len(entries) - most, 0), None))
