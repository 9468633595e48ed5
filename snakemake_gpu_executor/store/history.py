"""Runtimes, queue waits and GPU memory of earlier runs in this directory. docs/formats.md describes the file."""

import contextlib
import itertools
import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

from snakemake_gpu_executor.model.job import Fingerprint, PastRuntime
from snakemake_gpu_executor.model.usage import ObservedUsage

FORMAT = 1
MAX_JOBS, MAX_RULES, MAX_QUEUES, MAX_NODES = 20_000, 500, 50, 5000
RUNS_OF_A_RULE, WAITS_OF_A_QUEUE = 48, 8

Value = TypeVar("Value")


class History:
    def __init__(self) -> None:
        self._jobs: dict[str, float] = {}  # in each of these, the latest come last
        self._rules: dict[str, list[PastRuntime]] = {}
        self.waits: dict[str, list[float]] = {}
        self.cards: dict[str, int] = {}
        self.usage_by_rule: dict[str, ObservedUsage] = {}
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
            cards = msgspec.convert(stored.get("cards", {}), dict[str, Annotated[int, msgspec.Meta(gt=0)]])
            usage_by_rule = msgspec.convert(stored.get("appetites", {}), dict[str, ObservedUsage])
        except FileNotFoundError:
            return None
        except (OSError, ValueError, TypeError, LookupError, AttributeError, msgspec.ValidationError):
            return f"{path} cannot be read, so this run plans without the runtimes of earlier ones, and replaces it."
        self._jobs, self._rules, self.waits, self.cards, self.usage_by_rule = jobs, rules, waits, cards, usage_by_rule
        return None

    def save(self, path: Path) -> None:
        """It is only a help, so a failure to write it is no error."""
        stored = {
            "format": FORMAT,
            "jobs": _latest(self._jobs, MAX_JOBS),
            "rules": _latest(self._rules, MAX_RULES),
            "waits": _latest(self.waits, MAX_QUEUES),
        }
        if self.cards or self.usage_by_rule:
            stored["cards"] = _latest(self.cards, MAX_NODES)
            stored["appetites"] = msgspec.to_builtins(_latest(self.usage_by_rule, MAX_RULES))
        if not self._is_from_later_release:
            with contextlib.suppress(OSError):
                draft = path.with_suffix(f".{os.getpid()}")
                draft.write_text(json.dumps(stored, separators=(",", ":")))
                draft.replace(path)

    def of_job(self, fingerprint: Fingerprint) -> float | None:
        return self._jobs.get(fingerprint.job)

    def of_rule(self, fingerprint: Fingerprint) -> Sequence[PastRuntime]:
        return self._rules.get(fingerprint.rule, ())

    def note_run(self, fingerprint: Fingerprint, seconds: float, declared: float | None) -> None:
        self._jobs.pop(fingerprint.job, None)
        self._jobs[fingerprint.job] = seconds = max(round(seconds, 1), 0.1)
        runs = [*self._rules.pop(fingerprint.rule, ()), (seconds, declared)]
        # The last to end are the longest, so thinning keeps a fairer sample than cutting would.
        self._rules[fingerprint.rule] = runs[1::2] if len(runs) > RUNS_OF_A_RULE else runs

    def note_waits(self, waits_by_queue: Mapping[str, Sequence[float]]) -> None:
        for key, waits in waits_by_queue.items():
            step = math.ceil(len(waits) / WAITS_OF_A_QUEUE)
            self.waits.pop(key, None)
            self.waits[key] = [max(round(wait, 1), 0.1) for wait in waits[step // 2 :: step]]


def _seconds(number: float) -> float:
    if not 0 < number < 1e9:
        raise ValueError(number)
    return float(number)


def _latest(entries: dict[str, Value], most: int) -> dict[str, Value]:
    return dict(itertools.islice(entries.items(), max(len(entries) - most, 0), None))
