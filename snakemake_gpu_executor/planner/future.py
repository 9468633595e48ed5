"""The part of the run that can be foreseen, with a few samples of how long everything in it will take."""

import itertools
import math
import random
from collections import Counter, defaultdict, deque
from collections.abc import Collection
from typing import Any

from snakemake_gpu_executor.model.allocation import BEFORE_START, Stage
from snakemake_gpu_executor.model.job import DagNode, Job, JobClass, Task
from snakemake_gpu_executor.model.shapes import NodeSet
from snakemake_gpu_executor.planner.cost import has_job_limit
from snakemake_gpu_executor.planner.estimates import SAMPLES, Duration
from snakemake_gpu_executor.planner.simulated_allocation import NOTHING, simulated_from
from snakemake_gpu_executor.planner.snapshot import Snapshot

FEWEST_TASKS, MAX_TASKS = 64, 1000  # in sight: of those waiting, and again of those coming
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
        self.rooms = [simulated_from(allocation, snapshot) for allocation in live]
        running = [job for allocation in snapshot.allocations for job in allocation.jobs.values()]
        in_hand = len(running) + sum(map(len, snapshot.waiting.values()))
        self.slots = snapshot.config.max_jobs - in_hand
        self.out_of_sight: dict[NodeSet, Counter[JobClass]] = {}  # further ready jobs
        self.deep: set[NodeSet] = set()  # with jobs for several rounds waiting
        self.waiting: list[Job] = sorted(self._some(dict(snapshot.waiting)), key=lambda job: job.rank)
        self.withheld: list[DagNode] = self._some({k: v for k, v in snapshot.withheld.items() if not k.is_local})
        local = (
            dag_node
            for job_class, dag_nodes in snapshot.withheld.items()
            if job_class.is_local
            for dag_node in dag_nodes
        )
        self.local = list(itertools.islice(local, MAX_TASKS))
        self.feeds: dict[Task, list[DagNode]] = {}
        ready: list[Task] = [*self.waiting, *self.withheld]
        self.coming = self._follow([*running, *self.local, *ready])
        seen = [*ready, *self.coming]

        self.ready = sum(self.out_of_sight.values(), Counter(task.job_class for task in ready))
        widths = defaultdict[NodeSet, float](float)
        for job in self.waiting:
            widths[job.nodeset] += job.shape.weight
        self._one_round = {
            v for v in widths if widths[v] <= snapshot.queues[v].max_width and not has_job_limit(snapshot, v)
        }
        self._one_round -= {dag_node.job_class.nodeset for dag_node in (*self.withheld, *self.coming)}
        self.hungriest: defaultdict[NodeSet, tuple[float, ...]] = defaultdict(lambda: NOTHING)  # for each unit of width
        for nodeset, shape in {
            (task.job_class.nodeset, task.job_class.shape) for task in seen if not task.job_class.is_local
        }:
            needs = (need / shape.weight for need in shape.need)
            self.hungriest[nodeset] = tuple(map(max, self.hungriest[nodeset], needs))

        elapsed: dict[Task, float] = dict.fromkeys(seen, 0.0)
        elapsed |= {job: now - job.placed_at for job in running} | {v: now - v.ready_at for v in self.local}
        self.samples = max(2, min(SAMPLES, RUNS // max(len(elapsed), 1)))
        self._draw, self._orders = random.Random(0), dict[str, list[int]]()
        self._quantiles: dict[tuple[Duration, float], list[float]] = {}
        self.seconds = {task: self._seconds(task.job_class, at) for task, at in elapsed.items()}

    def quantiles(self, duration: Duration, elapsed: float = 0.0) -> list[float]:
        if (duration, elapsed) not in self._quantiles:
            self._quantiles[duration, elapsed] = duration.samples(self.samples, elapsed)
        return self._quantiles[duration, elapsed]

    def _seconds(self, job_class: JobClass, elapsed: float) -> list[float]:
        """Every job meets each of its quantiles once, so that like jobs look alike over all samples."""
        duration, count = self.snapshot.runtimes[job_class], self.samples
        values, order = self.quantiles(duration, elapsed), self._draw.sample(range(count), count)
        if not duration.is_guess:
            return [values[index] for index in order]
        common = self._orders.setdefault(job_class.rule, self._draw.sample(range(count), count))
        spread = SPREAD if job_class.nodeset in self._one_round else MENDABLE_SPREAD
        return [values[c] * (1 + spread * ((2 * i + 1) / count - 1)) for c, i in zip(common, order, strict=True)]

    def work_out_of_sight(self, nodeset: NodeSet, sample: int) -> float:
        def usual(job_class: JobClass) -> float:
            duration = self.snapshot.runtimes[job_class]
            return (
                self.quantiles(duration)[self._orders[job_class.rule][sample]] if duration.is_guess else duration.mean
            )

        return sum(
            count * job_class.shape.weight * usual(job_class) for job_class, count in self.out_of_sight[nodeset].items()
        )

    def _some(self, ready: dict[JobClass, Collection[Any]]) -> list[Any]:
        """Of each node set's jobs as many as could run at once and some to follow, and of each kind its part."""
        snapshot = self.snapshot
        jobs, widths = Counter[NodeSet](), dict[NodeSet, float]()
        for job_class, tasks in ready.items():
            jobs[job_class.nodeset] += len(tasks)
            widths[job_class.nodeset] = widths.get(job_class.nodeset, 0) + len(tasks) * job_class.shape.weight
        queued = sum(len(a.sized_for) for a in snapshot.allocations if a.stage in BEFORE_START)
        chosen = []
        for job_class, tasks in itertools.islice(ready.items(), MAX_TASKS):
            count = jobs[job_class.nodeset]
            at_once = min(
                snapshot.queues[job_class.nodeset].max_width * count / widths[job_class.nodeset],
                snapshot.config.max_jobs,
            )
            if count >= ROUNDS * at_once:
                self.deep.add(job_class.nodeset)
            part = min(max(at_once + min(at_once, 2 * FEWEST_TASKS), queued, FEWEST_TASKS), MAX_TASKS) / count
            first = list(itertools.islice(tasks, math.ceil(part * len(tasks))))
            if len(first) < len(tasks):
                self.out_of_sight.setdefault(job_class.nodeset, Counter())[job_class] += len(tasks) - len(first)
            chosen += first
        return chosen

    def _follow(self, tasks: list[Task]) -> dict[DagNode, int]:
        """The jobs that only these lead to, nearest first, with the number of jobs that each waits for."""
        dag_nodes, met, todo = self.snapshot.dag_nodes, Counter[DagNode](), deque(tasks)
        coming: dict[DagNode, int] = {}
        while todo and len(coming) < MAX_TASKS:
            task = todo.popleft()
            members = (
                [task] if isinstance(task, DagNode) else [dag_nodes[n] for n in task.spec.members if n in dag_nodes]
            )
            self.feeds[task] = [v for member in members for v in member.feeds[:MAX_TASKS] if not v.handed_over]
            for later in self.feeds[task]:
                met[later] += 1
                if met[later] == later.unmet:
                    coming[later] = later.unmet
                    todo.append(later)
        return coming
