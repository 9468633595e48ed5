"""The list scheduler: jobs in order of rank, each to the free share where it costs least."""

import bisect
import heapq
import math
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

from snakemake_gpu_executor.model.job import JobClass, Rank, Task
from snakemake_gpu_executor.model.shapes import NodeSet
from snakemake_gpu_executor.planner import cost
from snakemake_gpu_executor.planner.room import EPSILON, Room
from snakemake_gpu_executor.planner.snapshot import Snapshot

# Behind so many kinds of job that a free share does not take, no more are tried.
DEPTH = 32

Entry = tuple[Rank, Task]


class Line:
    """The jobs that are ready. Only the first of each kind needs looking at."""

    def __init__(self) -> None:
        self.queues: dict[JobClass, list[Entry]] = {}
        self.heads: list[Entry] = []

    def add(self, rank: Rank, task: Task) -> None:
        queue = self.queues.setdefault(task.job_class, [])
        if not queue or rank < queue[0][0]:
            if queue:
                del self.heads[bisect.bisect_left(self.heads, queue[0])]
            bisect.insort(self.heads, (rank, task))
        heapq.heappush(queue, (rank, task))

    def pop(self, job_class: JobClass) -> Entry:
        queue = self.queues[job_class]
        entry = heapq.heappop(queue)
        del self.heads[bisect.bisect_left(self.heads, entry)]
        if queue:
            bisect.insort(self.heads, queue[0])
        else:
            del self.queues[job_class]
        return entry


class Dispatcher:
    """Makes the real starts, and those of each future that is played through."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot, self.now = snapshot, snapshot.now
        self.line = Line()
        self.loads: defaultdict[NodeSet, cost.Load] = defaultdict(cost.Load)
        self._reserved: dict[NodeSet, Room] = {}

    def start(self, job_class: JobClass, room: Room) -> None:
        """Take the kind's first job out of the line, and run it."""
        raise NotImplementedError

    def is_shut_out(self, job_class: JobClass) -> bool:
        """Whether no allocation could take the job, and the limits leave none to be had for it."""
        raise NotImplementedError

    def fits(self, job_class: JobClass, room: Room) -> bool:
        return room.fits(job_class.shape.need)

    def count_in(self, job_class: JobClass, jobs: float) -> None:
        load, gpu_equivalents = self.loads[job_class.nodeset], jobs * job_class.shape.gpu_equivalents
        load.gpu_equivalents += gpu_equivalents
        load.work += gpu_equivalents * self.snapshot.runtimes[job_class].mean
        if jobs > 0:
            (gpus, cpus, mem_mb), need = load.needs, job_class.shape.need
            load.needs = gpus + jobs * need[0], cpus + jobs * need[1], mem_mb + jobs * need[2]

    def hold(self, nodeset: NodeSet, gpu_equivalents: float, width: int, sign: int = 1) -> None:
        load = self.loads[nodeset]
        load.held += sign * gpu_equivalents
        load.width += sign * width
        load.allocations += sign

    def occupy(self, room: Room, task: Task) -> None:
        room.take(task.job_class.shape.need)
        room.running[task] = self.now + self.snapshot.runtimes[task.job_class].mean + task.chain
        if room.nodeset.solo:
            room.closes_at = -math.inf

    def keep_promise(self, room: Room) -> None:
        """A new allocation first takes the jobs that it was sized for, unless the plan behind it has lapsed."""
        queues = self.line.queues
        is_whole = all(
            len(queues.get(job_class, ())) >= room.promised.count(job_class) for job_class in set(room.promised)
        )
        if is_whole or room.nodeset.min_gpu_equivalents or cost.has_job_limit(self.snapshot, room.nodeset):
            for job_class in sorted(room.promised, key=lambda job_class: -job_class.shape.gpus):
                rivals = (
                    task.job_class
                    for _, task in self.line.heads[:DEPTH]
                    if task.job_class.priority > job_class.priority
                )
                yields = any(room.suits(other) and self.cost_of(other, room) <= 0 for other in rivals)
                if job_class in queues and not yields and room.suits(job_class) and self.fits(job_class, room):
                    self.start(job_class, room)

    def dispatch(self, rooms: list[Room], only: JobClass | None = None) -> None:
        heads, index, tried, refused = self.line.heads, 0, 0, set[object]()
        while rooms and tried < DEPTH and (only in self.line.queues if only else index < len(heads)):
            rank, task = self.line.queues[only][0] if only else heads[index]
            job_class = task.job_class
            suited = [room for room in rooms if room.suits(job_class)]
            if best := self._cheapest(job_class, rank, suited, refused):
                self.start(job_class, best)
                if best.is_full:
                    rooms = [room for room in rooms if room is not best]
                continue
            if only:
                return
            index, tried = index + 1, tried + bool(suited)
            if job_class.shape.gpus and suited:
                if (job_class.nodeset, job_class.shape.gpus) not in refused:
                    refused.add((job_class.nodeset, job_class.shape.gpus))
                    self._reserve(job_class, suited)
            elif job_class.shape.gpus and any(room.size[0] for room in rooms) and self.is_shut_out(job_class):
                rooms = [room for room in rooms if not room.size[0] or room.promised]  # the others drain, to make way

    def _cheapest(self, job_class: JobClass, rank: Rank, rooms: Iterable[Room], refused: set[object]) -> Room | None:
        """Of equals the fullest, so that the others drain. A shared GPU is filled before another is opened."""
        best, least = None, (True, math.inf, 0.0)
        for room in rooms:
            # A wide allocation that drains says the same to jobs that differ only in memory.
            question = room, job_class.rule, job_class.shape.gpus, job_class.limit, job_class.remembered
            if (
                question not in refused
                and self.fits(job_class, room)
                and not self._is_spoken_for(job_class, rank, room)
            ):
                extra = self.cost_of(job_class, room)
                opens_a_gpu = not (job_class.shape.fraction and EPSILON < room.free[0] % 1 < 1 - EPSILON)
                if extra <= 0 and (merit := (opens_a_gpu, round(extra), room.free[0])) < least:
                    best, least = room, merit
                elif extra > 0 and room.size[0] > job_class.shape.gpus > 0:
                    refused.add(question)
        return best

    def cost_of(self, job_class: JobClass, room: Room) -> float:
        snapshot = self.snapshot
        if not job_class.shape.gpus and room.size[0] and room.running and not self.leaves_gpus_usable(job_class, room):
            return math.inf
        if snapshot.config.is_single_allocation:
            return 0.0
        if self.now > room.closes_at:
            return math.inf
        return cost.of_starting(
            snapshot, self.now, job_class, room, self.loads[job_class.nodeset], self._wider(job_class, room)
        )

    def widest(self, nodeset: NodeSet) -> float:
        """The widest allocation that would be asked for."""
        return self.snapshot.queues[nodeset].width

    def _wider(self, job_class: JobClass, room: Room) -> float | None:
        config, queue, load = self.snapshot.config, self.snapshot.queues[room.nodeset], self.loads[room.nodeset]
        max_jobs, max_width = queue.max_jobs, queue.max_width
        if job_class.shape.gpus:
            max_jobs = min(max_jobs, config.max_allocations or math.inf)
            max_width = min(max_width, config.max_gpus or math.inf)
        if load.allocations < max_jobs or job_class.nodeset.solo:
            return None
        width = min(self.widest(job_class.nodeset), max_width - load.width + room.width)
        fitting = (
            have // need for have, need in zip(job_class.nodeset.node, job_class.shape.need, strict=True) if need
        )
        return job_class.shape.gpu_equivalents * max(min(width / job_class.shape.weight, *fitting), 1)

    def _is_spoken_for(self, job_class: JobClass, rank: Rank, room: Room) -> bool:
        if not room.reserved or not (queue := self.line.queues.get(room.reserved[0])) or queue[0][0] >= rank:
            return False
        return bool(room.running) and self.now + self.snapshot.runtimes[job_class].mean > room.reserved[1]

    def _reserve(self, job_class: JobClass, rooms: list[Room]) -> None:
        """Set the emptiest allocation aside for the node set's first job that lacks room, lest it starve."""
        held = self._reserved.get(job_class.nodeset)
        if held and held.reserved and held.running and (queue := self.line.queues.get(held.reserved[0])):
            if queue[0][0] <= self.line.queues[job_class][0][0]:
                return
            held.reserved = None
        cramped = (room for room in rooms if room.running and not self.fits(job_class, room))
        room = max(cramped, key=lambda room: room.free[0], default=None)
        if room and self.cost_of(job_class, room) <= 0:
            free, at = room.free, self.now
            for task in sorted(room.running, key=room.running.__getitem__):
                room.take(task.job_class.shape.need, -1)
                at = room.running[task] - task.chain
                if room.fits(job_class.shape.need):
                    break
            room.free, room.reserved, self._reserved[job_class.nodeset] = free, (job_class, at), room

    @cached_property
    def _gpu_classes(self) -> list[JobClass]:
        """One for each way in which the jobs that are yet to start use GPUs."""
        job_classes = (*self.snapshot.waiting, *self.snapshot.coming)
        return list(
            {
                (id(job_class.nodeset), id(job_class.shape)): job_class
                for job_class in job_classes
                if job_class.shape.gpus
            }.values()
        )

    def leaves_gpus_usable(self, job_class: JobClass, room: Room) -> bool:
        """Whether a job without GPUs leaves each free GPU the CPUs and memory that it will need."""
        if self.snapshot.config.gpu_jobs_first_cpu_free:
            return True
        _, cpus, mem_mb = job_class.shape.need
        needs = (other.shape.need for other in self._gpu_classes if room.suits(other))
        return all(room.fits((0, cpus + c * room.free[0] / g, mem_mb + m * room.free[0] / g)) for g, c, m in needs)
