"""The unfinished part of the DAG: what lies behind each job, and what is ready that we have not been given."""

from collections import Counter
from collections.abc import Iterable, Mapping

from snakemake_gpu_executor.model.job import Job, Kind, Vertex
from snakemake_gpu_executor.policy.estimates import Runtimes
from snakemake_gpu_executor.pool.events import Foreseen


class Dag:
    def __init__(self) -> None:
        self.vertices: dict[int, Vertex] = {}  # in topological order
        self.withheld: dict[Kind, dict[Vertex, None]] = {}
        self.coming = Counter[Kind]()
        self.is_changing = False
        self._gone: set[int] = set()  # a snapshot may be older than our own news

    def replace(self, vertices: Iterable[Foreseen], in_hand: Iterable[Job], now: float) -> None:
        """Take a new snapshot, whose vertices come after those that they need."""
        self.vertices = {
            v.number: Vertex(v.number, v.kind, v.needs, v.checkpoint) for v in vertices if v.number not in self._gone
        }
        self.withheld, self.coming, self.is_changing = {}, Counter(), False
        for vertex in self.vertices.values():
            for needed in self._needed_by(vertex):
                needed.feeds.append(vertex)
                vertex.unmet += 1
            self._give_back(vertex, now)
        for job in in_hand:
            self.hand_over(job, now)

    def refit(self, kinds: Mapping[int, Kind]) -> None:
        for number, kind in kinds.items():
            if vertex := self.vertices.get(number):
                is_coming = not vertex.handed_over
                self._take_over(vertex)
                vertex.kind = kind
                if is_coming:
                    self._give_back(vertex, vertex.ready_at)

    def measure(self, runtimes: Runtimes) -> None:
        for vertex in reversed(self.vertices.values()):
            vertex.tail = vertex.chain = 0.0
            for later in vertex.feeds:
                seconds = runtimes[later.kind].mean
                vertex.tail = max(vertex.tail, later.tail + seconds)
                if later.unmet == 1 and later.kind.nodeset == vertex.kind.nodeset:
                    vertex.chain = max(vertex.chain, later.chain + seconds)

    def of(self, job: Job) -> list[Vertex]:
        return [self.vertices[number] for number in job.spec.members if number in self.vertices]

    def hand_over(self, job: Job, now: float) -> None:
        members = self.of(job)
        # Local jobs end unseen, but whatever a ready job needed must be done.
        done = [needed for vertex in members for needed in self._needed_by(vertex) if needed not in members]
        while done:
            vertex = done.pop()
            if vertex.number in self.vertices:
                done += self._needed_by(vertex)
                self._finish(vertex, now)
        for vertex in members:
            self._take_over(vertex)

    def succeeded(self, job: Job, now: float) -> None:
        for vertex in self.of(job):
            self._finish(vertex, now)
            self.is_changing |= vertex.checkpoint

    def failed(self, members: tuple[int, ...], will_retry: bool, now: float) -> None:
        doomed = [self.vertices[number] for number in members if number in self.vertices]
        while doomed:
            vertex = doomed.pop()
            if will_retry:
                self._give_back(vertex, now)
            elif self.vertices.pop(vertex.number, None):
                self._take_over(vertex)
                self._gone.add(vertex.number)
                doomed += vertex.feeds

    def _needed_by(self, vertex: Vertex) -> list[Vertex]:
        return [self.vertices[number] for number in vertex.needs if number in self.vertices]

    def _finish(self, vertex: Vertex, now: float) -> None:
        self._take_over(vertex)
        del self.vertices[vertex.number]
        self._gone.add(vertex.number)
        for later in vertex.feeds:
            later.unmet -= 1
            self._note_if_ready(later, now)

    def _take_over(self, vertex: Vertex) -> None:
        """From here on the vertex is no longer part of the future."""
        if not vertex.handed_over:
            vertex.handed_over, kind = True, vertex.kind
            self.coming[kind] -= 1
            if not self.coming[kind]:
                del self.coming[kind]
            if vertex in self.withheld.get(kind, ()):
                del self.withheld[kind][vertex]
                if not self.withheld[kind]:
                    del self.withheld[kind]

    def _give_back(self, vertex: Vertex, now: float) -> None:
        self.coming[vertex.kind] += 1
        vertex.handed_over = False
        self._note_if_ready(vertex, now)

    def _note_if_ready(self, vertex: Vertex, now: float) -> None:
        if not vertex.unmet and not vertex.handed_over:
            vertex.ready_at = now
            self.withheld.setdefault(vertex.kind, {})[vertex] = None
