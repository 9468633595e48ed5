"""All that went into the pool and came out, from which it can be rebuilt. docs/formats.md describes the file."""

from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import msgspec

from snakemake_gpu_executor.model.config import PlannerConfig
from snakemake_gpu_executor.model.job import JobClass, job_class_of
from snakemake_gpu_executor.model.shapes import NodeSet, Shape
from snakemake_gpu_executor.pool.actions import Action
from snakemake_gpu_executor.pool.events import Event
from snakemake_gpu_executor.pool.pool import Pool
from snakemake_gpu_executor.protocol import jsonl

FORMAT = 1


class Base(msgspec.Struct, frozen=True, tag=str.lower, omit_defaults=True):
    pass


class Begun(Base, frozen=True):
    format: int
    config: PlannerConfig
    earlier_waits: dict[str, list[float]]


class NewNodeSet(Base, frozen=True):
    """Thousands of jobs share a node set or a kind. Each is written once, and then named by its position."""

    nodeset: NodeSet


class NewKind(Base, frozen=True):
    rule: str
    nodeset: int
    shape: Shape
    runtime: float | None
    remembered: float | None
    priority: float


class Turn(Base, frozen=True):
    now: float
    events: tuple[Event, ...] = ()
    actions: tuple[Action, ...] = ()


Line = Begun | NewNodeSet | NewKind | Turn


class RecordedPool:
    """A pool that writes down each of its turns."""

    def __init__(self, path: Path, config: PlannerConfig, earlier_waits: dict[str, list[float]]) -> None:
        self.pool, self._path = Pool(config, earlier_waits), path
        self._nodesets: dict[NodeSet, int] = {}
        self._kinds: dict[JobClass, int] = {}
        self._unwritten: list[bytes] = []
        self._add(Begun(FORMAT, config, earlier_waits))

    def handle(self, now: float, events: list[Event]) -> list[Action]:
        actions: list[Action] = []
        try:
            actions = self.pool.handle(now, events)
        finally:  # a turn that fails is the one most worth having
            self._add(Turn(now, tuple(events), tuple(actions)))
        return actions

    def flush(self) -> None:
        if self._unwritten:
            jsonl.append_lines(self._path, self._unwritten)
            self._unwritten.clear()

    def _add(self, line: Line) -> None:
        self._unwritten.append(jsonl.encode(line, self._name))

    def _name(self, value: JobClass | Fraction) -> int | str:
        if isinstance(value, Fraction):
            return str(value)
        if value not in self._kinds:
            if value.nodeset not in self._nodesets:
                self._nodesets[value.nodeset] = len(self._nodesets)
                self._add(NewNodeSet(value.nodeset))
            self._kinds[value], nodeset = len(self._kinds), self._nodesets[value.nodeset]
            self._add(NewKind(value.rule, nodeset, value.shape, value.runtime, value.remembered, value.priority))
        return self._kinds[value]


def read(path: Path) -> tuple[Begun, list[Turn]]:
    nodesets: list[NodeSet] = []
    job_classes: list[JobClass] = []

    def named(wanted: type, name: Any) -> object:
        return job_classes[name] if wanted is JobClass else Fraction(name)

    first, *lines = jsonl.whole_lines(path)
    jsonl.check_format(first, FORMAT, path)
    turns = []
    for line in lines:
        match jsonl.decode(line, Line, path, named):
            case NewNodeSet(nodeset):
                nodesets.append(nodeset)
            case NewKind(rule, nodeset, shape, runtime, remembered, priority):
                job_classes.append(job_class_of(rule, (nodesets[nodeset], shape), runtime, remembered, priority))
            case Turn() as turn:
                turns.append(turn)
    return jsonl.decode(first, Begun, path), turns


def replay(path: Path) -> Iterator[tuple[Turn, list[Action]]]:
    """Each recorded turn, with what a new pool does on its events."""
    begun, turns = read(path)
    pool = Pool(begun.config, begun.earlier_waits)
    return ((turn, pool.handle(turn.now, turn.events)) for turn in turns)
