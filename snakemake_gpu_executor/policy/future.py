"""The part of the run that can be foreseen, with a few samples of how long everything in it will take."""

import itertools
import math
import random
from collections import Counter, defaultdict, deque
from collections.abc import Collection
from typing import Any

from snakemake_gpu_executor.model.allocation import BEFORE_START, Stage
from snakemake_gpu_executor.model.job import Job, Kind, Task, Vertex
from snakemake_gpu_executor.model.shapes import NodeSet
from snakemake_gpu_executor.policy.cost import is_counted
from snakemake_gpu_executor.policy.estimates import SAMPLES, Duration
from snakemake_gpu_executor.policy.room import NOTHING, room_of
from snakemake_gpu_executor.policy.snapshot import Snapshot

FEWEST_TASKS, MOST_TASKS = 64, 1000  # in sight: of those waiting, and again of those coming
ROUNDS = 4
# Many jobs average out by themselves, so they get fewer samples: about this many runs in all.
RUNS = 1000
# Until one of a rule's jobs has ended, their common length is the great unknown, and they differ by this much. Where
# later jobs follow in their shares, the plan can still be mended when more is known, so less of it counts.
SPREAD, MENDABLE_SPREAD = 0.8, 0.3


class Future:
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot, now = snapshot, snapshot.now
        live = (
            a for a in snapshot.allocations if a.stage is Stage.RUNNING or (a.stage in BEFORE_START and a.takes_work)
        )
        self.rooms = [room_of(allocation, snapshot) for allocation in live]
        running = [job for allocation in snapshot.allocations for job in allocation.jobs.values()]
        in_hand = len(running) + sum(map(len, snapshot.waiting.values()))
        self.slots = snapshot.terms.max_jobs - in_hand
        self.out_of_sight: dict[NodeSet, Counter[Kind]] = {}  # further ready jobs
        self.deep: set[NodeSet] = set()  # with jobs for several rounds waiting
        self.waiting: list[Job] = sorted(self._some(dict(snapshot.waiting)), key=lambda job: job.rank)
        self.withheld: list[Vertex] = self._some({k: v for k, v in snapshot.withheld.items() if not k.is_local})
        local = (vertex for kind, vertices in snapshot.withheld.items() if kind.is_local for vertex in vertices)
        self.local = list(itertools.islice(local, MOST_TASKS))
        self.feeds: dict[Task, list[Vertex]] = {}
        ready: list[Task] = [*self.waiting, *self.withheld]
        self.coming = self._follow([*running, *self.local, *ready])
        seen = [*ready, *self.coming]

        self.ready = sum(self.out_of_sight.values(), Counter(task.kind for task in ready))
        widths = defaultdict[NodeSet, float](float)
        for job in self.waiting:
            widths[job.nodeset] += job.shape.weight
        self._one_round = {
            v for v in widths if widths[v] <= snapshot.queues[v].most_width and not is_counted(snapshot, v)
        }
        self._one_round -= {vertex.kind.nodeset for vertex in (*self.withheld, *self.coming)}
        self.hungriest: defaultdict[NodeSet, tuple[float, ...]] = defaultdict(lambda: NOTHING)  # for each unit of width
        for nodeset, shape in {(task.kind.nodeset, task.kind.shape) for task in seen if not task.kind.is_local}:
            needs = (need / shape.weight for need in shape.need)
            self.hungriest[nodeset] = tuple(map(max, self.hungriest[nodeset], needs))

        elapsed: dict[Task, float] = dict.fromkeys(seen, 0.0)
        elapsed |= {job: now - job.placed_at for job in running} | {v: now - v.ready_at for v in self.local}
        self.samples = max(2, min(SAMPLES, RUNS // max(len(elapsed), 1)))
        self._draw, self._orders = random.Random(0), dict[str, list[int]]()
        self._quantiles: dict[tuple[Duration, float], list[float]] = {}
        self.seconds = {task: self._seconds(task.kind, at) for task, at in elapsed.items()}

    def quantiles(self, duration: Duration, elapsed: float = 0.0) -> list[float]:
        if (duration, elapsed) not in self._quantiles:
            self._quantiles[duration, elapsed] = duration.samples(self.samples, elapsed)
        return self._quantiles[duration, elapsed]

    def _seconds(self, kind: Kind, elapsed: float) -> list[float]:
        """Every job meets each of its quantiles once, so that like jobs look alike over all samples."""
        duration, count = self.snapshot.runtimes[kind], self.samples
        values, order = self.quantiles(duration, elapsed), self._draw.sample(range(count), count)
        if not duration.is_guess:
            return [values[index] for index in order]
        common = self._orders.setdefault(kind.rule, self._draw.sample(range(count), count))
        spread = SPREAD if kind.nodeset in self._one_round else MENDABLE_SPREAD
        return [values[c] * (1 + spread * ((2 * i + 1) / count - 1)) for c, i in zip(common, order, strict=True)]

    def work_out_of_sight(self, nodeset: NodeSet, sample: int) -> float:
        def usual(kind: Kind) -> float:
            duration = self.snapshot.runtimes[kind]
            return self.quantiles(duration)[self._orders[kind.rule][sample]] if duration.is_guess else duration.mean

        return sum(count * kind.shape.weight * usual(kind) for kind, count in self.out_of_sight[nodeset].items())

    def _some(self, ready: dict[Kind, Collection[Any]]) -> list[Any]:
        """Of each node set's jobs as many as could run at once and some to follow, and of each kind its part."""
        snapshot = self.snapshot
        jobs, widths = Counter[NodeSet](), dict[NodeSet, float]()
        for kind, tasks in ready.items():
            jobs[kind.nodeset] += len(tasks)
            widths[kind.nodeset] = widths.get(kind.nodeset, 0) + len(tasks) * kind.shape.weight
        queued = sum(len(a.sized_for) for a in snapshot.allocations if a.stage in BEFORE_START)
        chosen = []
        for kind, tasks in itertools.islice(ready.items(), MOST_TASKS):
            count = jobs[kind.nodeset]
            at_once = min(
                snapshot.queues[kind.nodeset].most_width * count / widths[kind.nodeset], snapshot.terms.max_jobs
            )
            if count >= ROUNDS * at_once:
                self.deep.add(kind.nodeset)
            part = min(max(at_once + min(at_once, 2 * FEWEST_TASKS), queued, FEWEST_TASKS), MOST_TASKS) / count
            first = list(itertools.islice(tasks, math.ceil(part * len(tasks))))
            if len(first) < len(tasks):
                self.out_of_sight.setdefault(kind.nodeset, Counter())[kind] += len(tasks) - len(first)
            chosen += first
        return chosen

    def _follow(self, tasks: list[Task]) -> dict[Vertex, int]:
        """The jobs that only these lead to, nearest first, with the number of jobs that each waits for."""
        vertices, met, todo = self.snapshot.vertices, Counter[Vertex](), deque(tasks)
        coming: dict[Vertex, int] = {}
        while todo and len(coming) < MOST_TASKS:
            task = todo.popleft()
            members = [task] if isinstance(task, Vertex) else [vertices[n] for n in task.spec.members if n in vertices]
            self.feeds[task] = [v for member in members for v in member.feeds[:MOST_TASKS] if not v.handed_over]
            for later in self.feeds[task]:
                met[later] += 1
                if met[later] == later.unmet:
                    coming[later] = later.unmet
                    todo.append(later)
        return coming
