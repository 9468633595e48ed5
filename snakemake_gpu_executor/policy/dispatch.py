"""The list scheduler: jobs in order of rank, each to the free share where it costs least."""

import bisect
import heapq
import math
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

from snakemake_gpu_executor.model.job import Kind, Rank, Task
from snakemake_gpu_executor.model.shapes import NodeSet
from snakemake_gpu_executor.policy import cost
from snakemake_gpu_executor.policy.room import CRUMB, Room
from snakemake_gpu_executor.policy.snapshot import Snapshot

# Behind so many kinds of job that a free share does not take, no more are tried.
DEPTH = 32

Entry = tuple[Rank, Task]


class Line:
    """The jobs that are ready. Only the first of each kind needs looking at."""

    def __init__(self) -> None:
        self.queues: dict[Kind, list[Entry]] = {}
        self.heads: list[Entry] = []

    def add(self, rank: Rank, task: Task) -> None:
        queue = self.queues.setdefault(task.kind, [])
        if not queue or rank < queue[0][0]:
            if queue:
                del self.heads[bisect.bisect_left(self.heads, queue[0])]
            bisect.insort(self.heads, (rank, task))
        heapq.heappush(queue, (rank, task))

    def pop(self, kind: Kind) -> Entry:
        queue = self.queues[kind]
        entry = heapq.heappop(queue)
        del self.heads[bisect.bisect_left(self.heads, entry)]
        if queue:
            bisect.insort(self.heads, queue[0])
        else:
            del self.queues[kind]
        return entry


class Dispatcher:
    """Makes the real starts, and those of each future that is played through."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot, self.now = snapshot, snapshot.now
        self.line = Line()
        self.loads: defaultdict[NodeSet, cost.Load] = defaultdict(cost.Load)
        self._reserved: dict[NodeSet, Room] = {}

    def start(self, kind: Kind, room: Room) -> None:
        """Take the kind's first job out of the line, and run it."""
        raise NotImplementedError

    def is_shut_out(self, kind: Kind) -> bool:
        """Whether no allocation could take the job, and the limits leave none to be had for it."""
        raise NotImplementedError

    def fits(self, kind: Kind, room: Room) -> bool:
        return room.fits(kind.shape.need)

    def count_in(self, kind: Kind, jobs: float) -> None:
        load, worth = self.loads[kind.nodeset], jobs * kind.shape.worth
        load.worth += worth
        load.work += worth * self.snapshot.runtimes[kind].mean
        if jobs > 0:
            (gpus, cpus, mem_mb), need = load.needs, kind.shape.need
            load.needs = gpus + jobs * need[0], cpus + jobs * need[1], mem_mb + jobs * need[2]

    def hold(self, nodeset: NodeSet, worth: float, width: int, sign: int = 1) -> None:
        load = self.loads[nodeset]
        load.held += sign * worth
        load.width += sign * width
        load.allocations += sign

    def occupy(self, room: Room, task: Task) -> None:
        room.take(task.kind.shape.need)
        room.running[task] = self.now + self.snapshot.runtimes[task.kind].mean + task.chain
        if room.nodeset.solo:
            room.closes_at = -math.inf

    def keep_promise(self, room: Room) -> None:
        """A new allocation first takes the jobs that it was sized for, unless the plan behind it has lapsed."""
        queues = self.line.queues
        is_whole = all(len(queues.get(kind, ())) >= room.promised.count(kind) for kind in set(room.promised))
        if is_whole or room.nodeset.least_worth or cost.is_counted(self.snapshot, room.nodeset):
            for kind in sorted(room.promised, key=lambda kind: -kind.shape.gpus):
                rivals = (task.kind for _, task in self.line.heads[:DEPTH] if task.kind.priority > kind.priority)
                yields = any(room.suits(other) and self.cost_of(other, room) <= 0 for other in rivals)
                if kind in queues and not yields and room.suits(kind) and self.fits(kind, room):
                    self.start(kind, room)

    def dispatch(self, rooms: list[Room], only: Kind | None = None) -> None:
        heads, index, tried, refused = self.line.heads, 0, 0, set[object]()
        while rooms and tried < DEPTH and (only in self.line.queues if only else index < len(heads)):
            rank, task = self.line.queues[only][0] if only else heads[index]
            kind = task.kind
            suited = [room for room in rooms if room.suits(kind)]
            if best := self._cheapest(kind, rank, suited, refused):
                self.start(kind, best)
                if best.is_full:
                    rooms = [room for room in rooms if room is not best]
                continue
            if only:
                return
            index, tried = index + 1, tried + bool(suited)
            if kind.shape.gpus and suited:
                if (kind.nodeset, kind.shape.gpus) not in refused:
                    refused.add((kind.nodeset, kind.shape.gpus))
                    self._reserve(kind, suited)
            elif kind.shape.gpus and any(room.size[0] for room in rooms) and self.is_shut_out(kind):
                rooms = [room for room in rooms if not room.size[0] or room.promised]  # the others drain, to make way

    def _cheapest(self, kind: Kind, rank: Rank, rooms: Iterable[Room], refused: set[object]) -> Room | None:
        """Of equals the fullest, so that the others drain. A shared GPU is filled before another is opened."""
        best, least = None, (True, math.inf, 0.0)
        for room in rooms:
            # A wide allocation that drains says the same to jobs that differ only in memory.
            question = room, kind.rule, kind.shape.gpus, kind.limit, kind.remembered
            if question not in refused and self.fits(kind, room) and not self._is_spoken_for(kind, rank, room):
                extra = self.cost_of(kind, room)
                opens_a_gpu = not (kind.shape.fraction and CRUMB < room.free[0] % 1 < 1 - CRUMB)
                if extra <= 0 and (merit := (opens_a_gpu, round(extra), room.free[0])) < least:
                    best, least = room, merit
                elif extra > 0 and room.size[0] > kind.shape.gpus > 0:
                    refused.add(question)
        return best

    def cost_of(self, kind: Kind, room: Room) -> float:
        snapshot = self.snapshot
        if not kind.shape.gpus and room.size[0] and room.running and not self.leaves_gpus_usable(kind, room):
            return math.inf
        if snapshot.terms.embedded:
            return 0.0
        if self.now > room.closes_at:
            return math.inf
        return cost.of_starting(snapshot, self.now, kind, room, self.loads[kind.nodeset], self._wider(kind, room))

    def widest(self, nodeset: NodeSet) -> float:
        """The widest allocation that would be asked for."""
        return self.snapshot.queues[nodeset].width

    def _wider(self, kind: Kind, room: Room) -> float | None:
        terms, queue, load = self.snapshot.terms, self.snapshot.queues[room.nodeset], self.loads[room.nodeset]
        most_jobs, most_width = queue.most_jobs, queue.most_width
        if kind.shape.gpus:
            most_jobs = min(most_jobs, terms.max_allocations or math.inf)
            most_width = min(most_width, terms.max_gpus or math.inf)
        if load.allocations < most_jobs or kind.nodeset.solo:
            return None
        width = min(self.widest(kind.nodeset), most_width - load.width + room.width)
        fitting = (have // need for have, need in zip(kind.nodeset.node, kind.shape.need, strict=True) if need)
        return kind.shape.worth * max(min(width / kind.shape.weight, *fitting), 1)

    def _is_spoken_for(self, kind: Kind, rank: Rank, room: Room) -> bool:
        if not room.reserved or not (queue := self.line.queues.get(room.reserved[0])) or queue[0][0] >= rank:
            return False
        return bool(room.running) and self.now + self.snapshot.runtimes[kind].mean > room.reserved[1]

    def _reserve(self, kind: Kind, rooms: list[Room]) -> None:
        """Set the emptiest allocation aside for the node set's first job that lacks room, lest it starve."""
        held = self._reserved.get(kind.nodeset)
        if held and held.reserved and held.running and (queue := self.line.queues.get(held.reserved[0])):
            if queue[0][0] <= self.line.queues[kind][0][0]:
                return
            held.reserved = None
        cramped = (room for room in rooms if room.running and not self.fits(kind, room))
        room = max(cramped, key=lambda room: room.free[0], default=None)
        if room and self.cost_of(kind, room) <= 0:
            free, at = room.free, self.now
            for task in sorted(room.running, key=room.running.__getitem__):
                room.take(task.kind.shape.need, -1)
                at = room.running[task] - task.chain
                if room.fits(kind.shape.need):
                    break
            room.free, room.reserved, self._reserved[kind.nodeset] = free, (kind, at), room

    @cached_property
    def _gpu_kinds(self) -> list[Kind]:
        """One for each way in which the jobs that are yet to start use GPUs."""
        kinds = (*self.snapshot.waiting, *self.snapshot.coming)
        return list({(id(kind.nodeset), id(kind.shape)): kind for kind in kinds if kind.shape.gpus}.values())

    def leaves_gpus_usable(self, kind: Kind, room: Room) -> bool:
        """Whether a job without GPUs leaves each free GPU the CPUs and memory that it will need."""
        if self.snapshot.terms.gpu_jobs_first_cpu_free:
            return True
        _, cpus, mem_mb = kind.shape.need
        needs = (other.shape.need for other in self._gpu_kinds if room.suits(other))
        return all(room.fits((0, cpus + c * room.free[0] / g, mem_mb + m * room.free[0] / g)) for g, c, m in needs)
