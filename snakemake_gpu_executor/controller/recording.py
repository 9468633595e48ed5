"""Writes down all that goes into the pool and comes out, so that a run's decisions can be replayed.

The file is private to a release. docs/contributing/formats.md describes it.
"""

from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import msgspec

from snakemake_gpu_executor.model.cluster import Partition
from snakemake_gpu_executor.model.config import PlannerConfig
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.job import JobClass, PartitionList, job_class_of
from snakemake_gpu_executor.model.shapes import Candidate, NodeSet, Shape, shared_nodeset
from snakemake_gpu_executor.pool.actions import Action
from snakemake_gpu_executor.pool.events import Event
from snakemake_gpu_executor.pool.pool import Pool, SiteKnowledge
from snakemake_gpu_executor.protocol import jsonl
from snakemake_gpu_executor.protocol.versioned import PROTOCOL, protocol_of


class BaseLine(msgspec.Struct, frozen=True, tag=True, omit_defaults=True):
    pass


class HeaderLine(BaseLine, frozen=True):
    protocol: int
    config: PlannerConfig
    known: SiteKnowledge


# Thousands of jobs share a node set, a class or a list of partitions.
# So each is written once, and later lines name it by its position among those of its type.


class NodeSetLine(BaseLine, frozen=True):
    nodeset: NodeSet


class JobClassLine(BaseLine, frozen=True):
    rule: str
    candidates: tuple[tuple[int, Shape], ...]
    runtime: float | None
    remembered: float | None
    priority: float
    input_bytes: int | None
    resumes: bool


class PartitionsLine(BaseLine, frozen=True):
    partitions: tuple[Partition, ...]


class TurnLine(BaseLine, frozen=True):
    now: float
    events: tuple[Event, ...] = ()
    actions: tuple[Action, ...] = ()


RecordingLine = HeaderLine | NodeSetLine | JobClassLine | PartitionsLine | TurnLine


class RecordedPool:
    """A pool that writes down each of its turns."""

    def __init__(self, path: Path, config: PlannerConfig, known: SiteKnowledge) -> None:
        self.pool = Pool(config, known)
        self._path = path
        self._nodesets: dict[NodeSet, int] = {}
        self._job_classes: dict[JobClass, int] = {}
        self._partition_lists: dict[PartitionList, int] = {}
        self._unwritten: list[bytes] = []
        self._add(HeaderLine(PROTOCOL, config, known))

    def handle(self, now: float, events: list[Event]) -> list[Action]:
        actions: list[Action] = []
        try:
            actions = self.pool.handle(now, events)
        finally:  # A turn that fails is the one most worth having.
            self._add(TurnLine(now, tuple(events), tuple(actions)))
        return actions

    def flush(self) -> None:
        if self._unwritten:
            jsonl.append_lines(self._path, self._unwritten)
            self._unwritten.clear()

    def _add(self, line: RecordingLine) -> None:
        self._unwritten.append(jsonl.encode(line, self._encode))

    def _encode(self, value: JobClass | PartitionList | Fraction) -> int | str:
        if isinstance(value, JobClass):
            return self._position_of_class(value)
        if isinstance(value, PartitionList):
            if value not in self._partition_lists:
                self._partition_lists[value] = len(self._partition_lists)
                self._add(PartitionsLine(value.partitions))
            return self._partition_lists[value]
        return str(value)

    def _position_of_class(self, job_class: JobClass) -> int:
        if job_class not in self._job_classes:
            self._job_classes[job_class] = len(self._job_classes)
            candidates = tuple((self._position_of_nodeset(nodeset), shape) for nodeset, shape in job_class.candidates)
            line = JobClassLine(
                rule=job_class.rule,
                candidates=candidates,
                runtime=job_class.declared,
                remembered=job_class.remembered,
                priority=job_class.priority,
                input_bytes=job_class.input_bytes,
                resumes=job_class.resumes,
            )
            self._add(line)
        return self._job_classes[job_class]

    def _position_of_nodeset(self, nodeset: NodeSet) -> int:
        if nodeset not in self._nodesets:
            self._nodesets[nodeset] = len(self._nodesets)
            self._add(NodeSetLine(nodeset))
        return self._nodesets[nodeset]


def read(path: Path) -> tuple[HeaderLine, list[TurnLine]]:
    first, *lines = jsonl.whole_lines(path)
    if protocol_of(first) != PROTOCOL:
        raise GpuError(f"{path} was written by another release, and only that release can replay it.")
    nodesets: list[NodeSet] = []
    job_classes: list[JobClass] = []
    partition_lists: list[PartitionList] = []

    def decode(wanted: type, value: Any) -> object:
        if wanted is JobClass:
            return job_classes[value]
        if wanted is PartitionList:
            return partition_lists[value]
        return Fraction(value)

    turns = []
    for text in lines:
        line = jsonl.decode(text, RecordingLine, path, decode)
        match line:
            case NodeSetLine():
                # The pool fits sharers itself, and must get the very node sets that their first classes have.
                nodesets.append(shared_nodeset(line.nodeset))
            case JobClassLine():
                candidates = tuple(Candidate(nodesets[position], shape) for position, shape in line.candidates)
                job_class = job_class_of(
                    line.rule,
                    candidates,
                    line.runtime,
                    line.remembered,
                    line.priority,
                    input_bytes=line.input_bytes,
                    resumes=line.resumes,
                )
                job_classes.append(job_class)
            case PartitionsLine():
                partition_lists.append(PartitionList(line.partitions))
            case TurnLine():
                turns.append(line)
    return jsonl.decode(first, HeaderLine, path), turns


def replay(path: Path) -> Iterator[tuple[TurnLine, list[Action]]]:
    """Yield each recorded turn, with what a new pool does on its events. The pool is validated after each."""
    header, turns = read(path)
    pool = Pool(header.config, header.known)
    for turn in turns:
        actions = pool.handle(turn.now, turn.events)
        pool.validate()
        yield turn, actions
