"""The unfinished part of the DAG: what lies behind each job, and what is coming soon."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from snakemake_gpu_executor.planning.shapes import Shape, Venue
from snakemake_gpu_executor.pool.estimates import Estimates
from snakemake_gpu_executor.pool.lane import Lane
from snakemake_gpu_executor.pool.model import Job

# Looking ahead stops here; that many jobs about to be ready would fill any allocation anyway.
MAX_SOURCES = 500


@dataclass(eq=False, slots=True)
class Vertex:
    number: int
    rule: str
    needs: tuple[int, ...] = ()
    runtime: float | None = None
    fitted: tuple[Venue, Shape] | None = None  # None for a local job, or if its needs are not known yet
    checkpoint: bool = False

    unmet: int = 0
    feeds: list["Vertex"] = field(default_factory=list)
    handed_over: bool = False
    tail: float = 0.0  # the longest chain of work after it
    gpu_tail: float = 0.0  # the same, counting GPU jobs only
    gpu_time_needed: float = 0.0  # the longest declared runtime among those

    @property
    def uses_gpus(self) -> bool:
        return self.fitted is not None and self.fitted[1].gpus > 0


class Coming(NamedTuple):
    vertex: Vertex
    withheld: bool  # it is ready, but --jobs or --resources keeps it from us, or it is on its way


class Outlook:
    def __init__(self, estimates: Estimates, lane_of: Callable[[Venue], Lane]) -> None:
        self._estimates = estimates
        self._lane_of = lane_of
        self.vertices: dict[int, Vertex] = {}  # in topological order
        self._ready: dict[Vertex, None] = {}
        self._gone: set[int] = set()  # a snapshot may be older than our own news
        self._dag_is_changing = False

    def replace(self, vertices: Iterable[Vertex], in_hand: Iterable[Job]) -> None:
        """Take a new snapshot, whose vertices come after those that they need."""
        for vertex in self.vertices.values():
            self._take_over(vertex)
        self.vertices = {vertex.number: vertex for vertex in vertices if vertex.number not in self._gone}
        for vertex in self.vertices.values():
            for needed in self._needed_by(vertex):
                needed.feeds.append(vertex)
                vertex.unmet += 1
            self._give_back(vertex)
        for job in in_hand:
            self.hand_over(job)
        self._dag_is_changing = False
        self.measure()

    def measure(self) -> None:
        for vertex in reversed(self.vertices.values()):
            vertex.tail = vertex.gpu_tail = 0.0
            for later in vertex.feeds:
                seconds = self._estimates.expected(later.rule, later.runtime) if later.fitted else 0.0
                vertex.tail = max(vertex.tail, later.tail + seconds)
                vertex.gpu_tail = max(vertex.gpu_tail, later.gpu_tail + seconds * later.uses_gpus)
                declared = (later.runtime or 0) * later.uses_gpus
                vertex.gpu_time_needed = max(vertex.gpu_time_needed, later.gpu_time_needed, declared)

    def of(self, job: Job) -> list[Vertex]:
        return [self.vertices[number] for number in job.members if number in self.vertices]

    def hand_over(self, job: Job) -> None:
        members = self.of(job)
        # Local jobs end unseen, but whatever a ready job needed must be done.
        done = [needed for vertex in members for needed in self._needed_by(vertex) if needed not in members]
        while done:
            vertex = done.pop()
            if vertex.number in self.vertices:
                done += self._needed_by(vertex)
                self._finish(vertex)
        for vertex in members:
            self._take_over(vertex)

    def succeeded(self, job: Job) -> None:
        for vertex in self.of(job):
            self._finish(vertex)
            self._dag_is_changing |= vertex.checkpoint

    def failed(self, members: tuple[int, ...], will_retry: bool) -> None:
        doomed = [self.vertices[number] for number in members if number in self.vertices]
        while doomed:
            vertex = doomed.pop()
            if will_retry:
                self._give_back(vertex)
            elif self.vertices.pop(vertex.number, None):
                self._take_over(vertex)
                self._gone.add(vertex.number)
                doomed += vertex.feeds

    def coming(
        self, for_gpus: bool, within: float, in_hand: Iterable[tuple[Job, float]], hopeful: bool = True
    ) -> Iterator[Coming]:
        """The GPU (or CPU) jobs and the checkpoints that should be ready within so many seconds.

        `in_hand` gives the pool's jobs with the time that each has left. A job that can take
        over the share of its own predecessor needs no further room, and is left out.
        """
        estimate = self._estimates.hopeful if hopeful else self._estimates.expected
        finishing: list[tuple[Vertex, float, Job | None]] = [
            (vertex, left, job if (job.shape.gpus > 0) == for_gpus else None)
            for job, left in in_hand
            if left <= within
            for vertex in self.of(job)
        ]
        ready: list[tuple[Vertex, float, Job | None]] = [
            (vertex, 0.0, None) for vertex in itertools.islice(self._ready, MAX_SOURCES)
        ]
        if self._dag_is_changing:
            yield Coming(Vertex(-1, "", checkpoint=True), withheld=True)
        met: dict[Vertex, tuple[int, float, Job | None]] = {}
        inherited: set[Job] = set()
        while ready or finishing:
            if ready:
                vertex, at, holder = ready.pop()
                if not vertex.fitted or vertex.uses_gpus != for_gpus:
                    finishing.append((vertex, at + estimate(vertex.rule, vertex.runtime), holder))
                elif holder and holder not in inherited and holder.shape.weight >= vertex.fitted[1].weight:
                    inherited.add(holder)
                else:
                    yield Coming(vertex, withheld=not vertex.unmet)
                continue
            vertex, at, holder = finishing.pop()
            if at > within:
                continue
            if vertex.checkpoint and holder is None:
                yield Coming(Vertex(-1, "", checkpoint=True), withheld=True)
            for later in vertex.feeds[:MAX_SOURCES]:
                count, latest, earlier_holder = met.get(later, (0, 0.0, None))
                met[later] = count + 1, max(latest, at), holder or earlier_holder
                if count + 1 == later.unmet and not later.handed_over:
                    ready.append((later, *met[later][1:]))

    def _needed_by(self, vertex: Vertex) -> list[Vertex]:
        return [self.vertices[number] for number in vertex.needs if number in self.vertices]

    def _finish(self, vertex: Vertex) -> None:
        self._take_over(vertex)
        del self.vertices[vertex.number]
        self._gone.add(vertex.number)
        for later in vertex.feeds:
            later.unmet -= 1
            if not later.unmet and not later.handed_over:
                self._ready[later] = None

    def _take_over(self, vertex: Vertex) -> None:
        """From here on the vertex is no longer part of the future."""
        if not vertex.handed_over:
            self._count(vertex, -1)
        vertex.handed_over = True
        self._ready.pop(vertex, None)

    def _give_back(self, vertex: Vertex) -> None:
        self._count(vertex, 1)
        vertex.handed_over = False
        if not vertex.unmet:
            self._ready[vertex] = None

    def _count(self, vertex: Vertex, count: int) -> None:
        if vertex.fitted:
            venue, shape = vertex.fitted
            self._lane_of(venue).expect(vertex.rule, vertex.runtime, shape, count)
