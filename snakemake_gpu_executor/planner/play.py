"""Plays one sample of the future through the list scheduler, over running, pending and hypothetical allocations."""

import heapq
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Mapping
from typing import Any

from snakemake_gpu_executor.model.allocation import Allocation
from snakemake_gpu_executor.model.job import DagNode, Job, JobClass, Rank, Task
from snakemake_gpu_executor.model.shapes import NodeSet, gpu_equivalents
from snakemake_gpu_executor.planner import cost
from snakemake_gpu_executor.planner.caps import NONE_HELD, held_by
from snakemake_gpu_executor.planner.claims import PLAIN, Claims, Story
from snakemake_gpu_executor.planner.future import Future
from snakemake_gpu_executor.planner.proposals import AllocationClass, ProposedAllocation
from snakemake_gpu_executor.planner.simulated_allocation import SimulatedAllocation

MAX_EVENTS = 1_000_000  # far beyond what any future needs


class Play(Claims):
    def __init__(
        self,
        future: Future,
        sample: int,
        offers: Mapping[NodeSet, AllocationClass],
        without: Collection[Allocation] = (),
    ) -> None:
        super().__init__(future.snapshot, offers)
        self._future, self._sample = future, sample
        self._finish, self._waited, self.checkpoint_at = self.now, 0.0, math.inf
        self._events: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._numbers = itertools.count()
        self._slots, self._unmet = future.slots, dict(future.coming)
        self._unseen = {nodeset: future.work_out_of_sight(nodeset, sample) for nodeset in future.out_of_sight}
        self._shifts: dict[NodeSet, float] = {}
        self._withheld: deque[DagNode] = deque()
        self._ready_at: dict[Task, float] = {}
        self._open: dict[SimulatedAllocation, None] = {}  # live, with a free share
        self._held_up: defaultdict[NodeSet, list[SimulatedAllocation]] = defaultdict(list)
        self._queue_clears_at = defaultdict[NodeSet, float](float)  # with no other user, requests start in their order
        for job_class, count in future.ready.items():
            self.count_jobs(job_class, count)
        for job in future.waiting:
            self.ready.add(job.rank, job)
        for dag_node in future.local:
            self._at(self.now + future.seconds[dag_node][sample], self._succeeded, dag_node)
        for room in future.rooms:
            if room.real and room.real not in without:
                self._take_in(room.copy(), room.real)
        for offer in offers.values():
            for group in offer.groups:
                self.cover_together(group)
        for job in future.waiting:
            self.cover(job.job_class)

    def run(self) -> cost.Totals:
        self._take_on(self._future.withheld)
        for room in list(self._open):
            self._at(self.now, self._wait_for_work, room)
        while self._events:
            self.now, number, event, arguments = heapq.heappop(self._events)
            if number > MAX_EVENTS:
                raise RuntimeError("a plan does not come to an end")
            event(*arguments)
        used = [story for story in self.stories.values() if story.worked]
        billed, new = sum(story.billed for story in used), sum(story.draft is not None for story in used)
        return cost.Totals(billed, sum(s.worked for s in used), new, self._finish - self.snapshot.now, self._waited)

    def _at(self, time: float, event: Callable[..., None], *arguments: object) -> None:
        heapq.heappush(self._events, (time, next(self._numbers), event, arguments))

    def _take_in(self, room: SimulatedAllocation, allocation: Allocation) -> None:
        story = self.stories[room] = Story(room, walltime=allocation.spec.walltime)
        self.caps.set_held(room, held_by(allocation))
        if allocation.started_at is not None:
            self._go_live(story)
            for task in room.running:
                self._run(task, task.rank if isinstance(task, Job) else None, room, self._length(task))
            return
        queue = self.snapshot.queues[room.nodeset]
        wait_factor = allocation.wait_factor if queue.crowded else 1.0
        age = 0 if allocation.has_skewed_wait else round((self.now - allocation.stage_since) / wait_factor)
        wait = wait_factor * self._future.quantiles(queue.wait, age)[self._sample]
        self._at(arrival := self.now + wait * (queue.crowded or not allocation.waits_for_us), self._arrive, room)
        if not queue.crowded:
            self._queue_clears_at[room.nodeset] = max(self._queue_clears_at[room.nodeset], arrival)
        self.join_queue(room)
        for job_class in allocation.sized_for:
            if self.lacks_claim(job_class) and room.fits(job_class.shape.need):
                self.claim(job_class, room)

    # Jobs

    def _length(self, task: Task) -> float:
        return min(self._future.seconds[task][self._sample], task.job_class.limit - 1)

    def start(self, job_class: JobClass, room: SimulatedAllocation) -> None:
        (rank, task), story, runtime = self.ready.pop(job_class), self.stories[room], self.snapshot.runtimes[job_class]
        self.drop_needless_claim(job_class)
        self.occupy(room, task)
        if filler := self._fill(job_class, room):
            room.running[task] = self.now + filler
        else:
            self._waited += job_class.shape.gpu_equivalents * min(
                self.now - self._ready_at.get(task, self.snapshot.now), runtime.mean
            )
            self.count_jobs(job_class, -1)
        story.first_start, story.last_start = min(story.first_start, self.now), self.now + filler
        if story.draft:
            size, free, most = room.size, room.free, story.peak
            story.peak = (
                max(most[0], size[0] - free[0]),
                max(most[1], size[1] - free[1]),
                max(most[2], size[2] - free[2]),
            )
            story.longest_limit = max(story.longest_limit, job_class.limit)
            if not story.largest.holds(job_class.shape.largest):
                story.largest = story.largest.at_least(job_class.shape.largest)
        self._run(task, rank, room, filler or self._length(task), is_last=not filler)

    def _fill(self, job_class: JobClass, room: SimulatedAllocation) -> float:
        """The jobs out of sight run first, in shifts that end together. Returns how long this share's part takes."""
        nodeset, weight, mean = job_class.nodeset, job_class.shape.weight, self.snapshot.runtimes[job_class].mean
        if (work := self._unseen.get(nodeset, 0)) < 1:
            return 0.0
        if self._shifts.get(nodeset, 0) <= self.now:
            possible = min(self.snapshot.queues[nodeset].max_width, self.snapshot.config.max_jobs * weight)
            self._shifts[nodeset] = self.now + work / (
                max(self.loads[nodeset].width, weight) if nodeset in self._shifts else possible
            )
        until = min(self._shifts[nodeset], room.ends_at - job_class.limit, room.closes_at)
        seconds = min(max(until - self.now, mean), work / weight)
        self._unseen[nodeset] -= seconds * weight
        self.count_jobs(job_class, -seconds / mean)
        return seconds

    def _run(
        self, task: Task, rank: Rank | None, room: SimulatedAllocation, seconds: float, is_last: bool = True
    ) -> None:
        end = min(self.now + seconds, max(room.ends_at, self.now + 1))
        self.stories[room].worked += task.job_class.shape.gpu_equivalents * (end - self.now)
        if is_last and end < self.now + seconds:
            is_last = False
            self.count_jobs(task.job_class, 1)
        if room.is_full:
            self._open.pop(room, None)
        self._at(end, self._ended, task, None if is_last else rank, room)

    def _ended(self, task: Task, again: Rank | None, room: SimulatedAllocation) -> None:
        del room.running[task]
        room.take(task.job_class.shape.need, -1)
        self._open[room] = None
        if again:
            self.ready.add(again, task)
            self._place({task.job_class: False}, room)
        else:
            self._slots += 1
            self._succeeded(task, room)
        self._wait_for_work(room)

    def _succeeded(self, task: Task, room: SimulatedAllocation | None = None) -> None:
        self._finish, ready = self.now, []
        if isinstance(task, DagNode) and task.checkpoint:
            self.checkpoint_at = min(self.checkpoint_at, self.now)
        for later in self._future.feeds.get(task, ()):
            if later in self._unmet:
                self._unmet[later] -= 1
                if not self._unmet[later] and later.job_class.is_local:
                    self._at(self.now + self._length(later), self._succeeded, later)
                elif not self._unmet[later]:
                    self.count_jobs(later.job_class, 1)
                    ready.append(later)
        self._take_on(ready, room)

    def _take_on(self, ready: list[DagNode], room: SimulatedAllocation | None = None) -> None:
        """As Snakemake does, within --jobs."""
        self._withheld += ready
        job_classes = {}
        while self._withheld and self._slots > 0:
            dag_node, self._slots = self._withheld.popleft(), self._slots - 1
            path = self.snapshot.runtimes[dag_node.job_class].mean + dag_node.tail
            self.ready.add(dag_node.job_class.rank(self.now, path, -1 - dag_node.number), dag_node)
            self._ready_at[dag_node], job_classes[dag_node.job_class] = self.now, dag_node not in self._unmet
        self._place(job_classes, room)

    def _place(self, job_classes: dict[JobClass, bool], room: SimulatedAllocation | None) -> None:
        """Kinds with a new job, and whether Snakemake withholds that for reasons that we may not know."""
        if room and self.ready.heads and room in self._open:
            self.dispatch([room])
        for job_class, is_withheld in job_classes.items():
            if self._open and job_class in self.ready.by_class:
                self.dispatch(list(self._open), only=job_class)
            while self.cover(job_class, is_withheld):
                pass

    def is_blocked_by_limits(self, job_class: JobClass) -> bool:
        is_limited = job_class in self.uncovered or self._held_up[job_class.nodeset]
        return bool(is_limited) and not any(self.is_home(job_class, room) for room in self.live)

    # Allocations

    def drafted(self, story: Story, job_class: JobClass) -> None:
        self._at(self.now, self._submit, story, max(self.now - cost.lead(self.snapshot, job_class), self.snapshot.now))

    def _submit(self, story: Story, asked_at: float) -> None:
        """Its first jobs are known now. It gets what later ones may need, and is billed for what they do."""
        room, draft, snapshot = story.room, story.draft, self.snapshot
        assert draft
        nodeset, offer, queue = room.nodeset, self.offers.get(room.nodeset, PLAIN), snapshot.queues[room.nodeset]
        draft = ProposedAllocation(nodeset, draft.nodes, draft.asked, tuple(room.intended_jobs) or draft.job_classes)
        width = min(offer.width, self.width_left(room)) if cost.has_job_limit(snapshot, nodeset) else 0
        hungriest = self._future.hungriest[nodeset]
        roomy = draft.with_headroom(snapshot, int(width), hungriest)
        if self.caps.exceeded_by(roomy.held, room):
            roomy = draft.with_headroom(snapshot, 0, hungriest)
        if roomy is not draft:
            billed = room.gpu_equivalents * roomy.nodes * nodeset.width(roomy.size) / room.width
            unused = roomy.nodes * gpu_equivalents(*roomy.size) - billed
            seconds = max(snapshot.runtimes[job_class].mean for job_class in draft.job_classes)
            if width or unused * seconds < cost.of_queueing(snapshot, nodeset, billed):
                self.reshape(story, roomy)
                room.gpu_equivalents = max(billed, nodeset.min_gpu_equivalents)
        story.draft, (least, story.walltime) = draft, draft.walltimes(snapshot, offer.stretch)
        wait_factor = (
            draft.wait_factor(roomy.size if width else draft.size, least, story.walltime) if queue.crowded else 1.0
        )
        arrival = asked_at + wait_factor * self._future.quantiles(queue.wait)[self._sample]
        self._at(max(arrival, self._queue_clears_at[nodeset], self.now), self._arrive, room)

    def _arrive(self, room: SimulatedAllocation) -> None:
        if room.intended_jobs or room.real:
            self._held_up[room.nodeset].append(room)
            self._admit(room.nodeset)
        else:
            self.leave_queue(room)
            self.caps.set_held(room, NONE_HELD)

    def _admit(self, nodeset: NodeSet) -> None:
        """Starts the allocations that have waited their time, as far as the site's limits allow."""
        queue, load, held_up = self.snapshot.queues[nodeset], self.loads[nodeset], self._held_up[nodeset]
        while held_up and load.allocations < queue.max_jobs and load.width < queue.max_width:
            room = next((r for r in held_up if not load.width or load.width + r.width <= queue.max_width), None)
            if room is None:
                return
            held_up.remove(room)
            story, promised = self.stories[room], room.intended_jobs.copy()
            self.leave_queue(room)
            room.ends_at, room.closes_at = self.now + story.walltime, self.now + self.snapshot.config.max_lifetime
            self._go_live(story)
            room.intended_jobs = promised
            self.start_intended_jobs(room)
            self._place({}, room)
            self._cover_anew(promised)
            room.intended_jobs = []
            self._wait_for_work(room)

    def _cover_anew(self, job_classes: list[JobClass]) -> None:
        job_classes, self.uncovered = [*job_classes, *self.uncovered], {}
        for job_class in job_classes:
            while self.cover(job_class):
                pass

    def _go_live(self, story: Story) -> None:
        room = story.room
        story.began = story.emptied = self.now
        self.live[room] = self._open[room] = None
        self.count_allocation(room.nodeset, room.gpu_equivalents, room.width)

    def _wait_for_work(self, room: SimulatedAllocation) -> None:
        """An empty allocation is billed for its wait only if a job comes, as if we knew beforehand."""
        if room.running:
            return
        story, snapshot = self.stories[room], self.snapshot
        story.emptied = self.now
        if story.worked:
            story.billed = max(room.gpu_equivalents, gpu_equivalents(*story.peak)) * (self.now - story.began)
        is_in_the_way = self.uncovered or any(other.intended_jobs for other in self._held_up[room.nodeset])
        timeout = min(cost.longest_hold(snapshot, room.nodeset), cost.worthwhile_hold(snapshot, room))
        self._at(self.now + (0 if is_in_the_way else timeout), self._give_back, room, self.now)

    def _give_back(self, room: SimulatedAllocation, emptied: float) -> None:
        if room in self.live and not room.running and self.stories[room].emptied == emptied:
            del self.live[room], self._open[room]
            self.count_allocation(room.nodeset, room.gpu_equivalents, room.width, -1)
            self.caps.set_held(room, NONE_HELD)
            self._cover_anew([])
            self._admit(room.nodeset)
