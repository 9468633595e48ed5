"""The list scheduler: jobs in order of rank, each to the free share where it costs least.

`ListScheduler` has the rules. `starts` applies them to the running allocations, and the
search applies them to each sample of the future, so that it predicts what will be done.
`dispatch` and `_cheapest` are the search's inner loop.
"""

import bisect
import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

from snakemake_gpu_executor.model.allocation import Allocation, Stage
from snakemake_gpu_executor.model.job import Job, JobClass, Rank, Task
from snakemake_gpu_executor.model.ledger import Ledger
from snakemake_gpu_executor.model.shapes import NodeSet
from snakemake_gpu_executor.planner import cost
from snakemake_gpu_executor.planner.caps import Caps
from snakemake_gpu_executor.planner.proposals import ProposedAllocation
from snakemake_gpu_executor.planner.simulated_allocation import (
    EPSILON,
    BackfillReservation,
    SimulatedAllocation,
    serves,
    simulated_from,
)
from snakemake_gpu_executor.planner.snapshot import Snapshot

# After this many job classes that suit an allocation but cannot start, no further ones are tried.
MAX_LOOKAHEAD = 32

RankedTask = tuple[Rank, Task]


class ReadyQueue:
    """The jobs that are ready. Jobs of one class are alike, so only the first of each needs looking at."""

    def __init__(self) -> None:
        self.by_class: dict[JobClass, list[RankedTask]] = {}  # Heaps, none of which is empty.
        self.heads: list[RankedTask] = []  # The first job of each class, sorted by rank.

    def add(self, rank: Rank, task: Task) -> None:
        heap = self.by_class.setdefault(task.job_class, [])
        if not heap or rank < heap[0][0]:
            if heap:
                del self.heads[bisect.bisect_left(self.heads, heap[0])]
            bisect.insort(self.heads, (rank, task))
        heapq.heappush(heap, (rank, task))

    def pop(self, job_class: JobClass) -> RankedTask:
        """Remove and return the first job of a class."""
        heap = self.by_class[job_class]
        entry = heapq.heappop(heap)
        del self.heads[bisect.bisect_left(self.heads, entry)]
        if heap:
            bisect.insort(self.heads, heap[0])
        else:
            del self.by_class[job_class]
        return entry

    def first_rank(self, job_class: JobClass) -> Rank | None:
        """Return the rank of a class's first job, or None if none of its jobs is ready."""
        heap = self.by_class.get(job_class)
        return heap[0][0] if heap else None


class ListScheduler:
    """Decides which ready job starts in which allocation. A subclass says what starting a job means."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.now = snapshot.now  # A simulation moves this on.
        self.ready = ReadyQueue()
        self.loads: defaultdict[NodeSet, cost.Load] = defaultdict(cost.Load)
        self._reserved: dict[NodeSet, SimulatedAllocation] = {}  # The latest reservation of each node set.

    # What subclasses provide

    def start(self, job_class: JobClass, allocation: SimulatedAllocation, /) -> None:
        """Take the class's first job out of the ready queue, and run it."""
        raise NotImplementedError

    def is_blocked_by_limits(self, job_class: JobClass) -> bool:
        """Return whether no allocation could take the job, and the limits leave none to be had for it."""
        raise NotImplementedError

    def fits(self, job_class: JobClass, allocation: SimulatedAllocation) -> bool:
        """Return whether enough is free for the job right now."""
        return allocation.fits(job_class.shape.need)

    def planned_width(self, nodeset: NodeSet) -> float:
        """Return the width of the widest allocation that would be asked for."""
        return self.snapshot.queues[nodeset].width

    # Bookkeeping

    def count_jobs(self, job_class: JobClass, jobs: float) -> None:
        """Add ready jobs to their node set's load, or with a negative number take them off."""
        load = self.loads[job_class.nodeset]
        gpu_equivalents = jobs * job_class.shape.gpu_equivalents
        load.gpu_equivalents += gpu_equivalents
        load.work += gpu_equivalents * self.snapshot.runtimes[job_class].mean
        if jobs > 0:
            gpus, cpus, mem_mb = load.needs
            need = job_class.shape.need
            load.needs = gpus + jobs * need[0], cpus + jobs * need[1], mem_mb + jobs * need[2]

    def count_allocation(self, nodeset: NodeSet, gpu_equivalents: float, width: int, sign: int = 1) -> None:
        """Add a running allocation to its node set's load, or with a sign of -1 take it off."""
        load = self.loads[nodeset]
        load.held += sign * gpu_equivalents
        load.width += sign * width
        load.allocations += sign

    def occupy(self, allocation: SimulatedAllocation, task: Task) -> None:
        """Note that a job runs in the allocation from now on."""
        allocation.take(task.job_class.shape.need)
        allocation.running[task] = self.now + self.snapshot.runtimes[task.job_class].mean + task.chain
        if allocation.nodeset.solo:
            allocation.closes_at = -math.inf

    # Starting jobs

    def start_intended_jobs(self, allocation: SimulatedAllocation) -> None:
        """Let a new allocation first take the jobs that it was sized for, widest first, whatever they cost."""
        if not self._still_serves_its_plan(allocation):
            return
        for job_class in sorted(allocation.intended_jobs, key=lambda job_class: -job_class.shape.gpus):
            if self._is_wanted_by_higher_priority(allocation, job_class.priority):
                continue
            if job_class in self.ready.by_class and allocation.suits(job_class) and self.fits(job_class, allocation):
                self.start(job_class, allocation)

    def _still_serves_its_plan(self, allocation: SimulatedAllocation) -> bool:
        """Return whether all intended jobs still wait, or else a smaller allocation is not to be had."""
        intended = allocation.intended_jobs
        by_class = self.ready.by_class
        if all(len(by_class.get(job_class, ())) >= intended.count(job_class) for job_class in set(intended)):
            return True
        nodeset = allocation.nodeset
        return nodeset.min_gpu_equivalents > 0 or cost.has_job_limit(self.snapshot, nodeset)

    def _is_wanted_by_higher_priority(self, allocation: SimulatedAllocation, priority: float) -> bool:
        for _, task in self.ready.heads[:MAX_LOOKAHEAD]:
            other = task.job_class
            if other.priority > priority and allocation.suits(other) and self.cost_of(other, allocation) <= 0:
                return True
        return False

    def dispatch(self, allocations: list[SimulatedAllocation], only: JobClass | None = None) -> None:
        """Start ready jobs in these allocations until none can start. With `only`, start just jobs of that class."""
        by_class = self.ready.by_class
        heads = self.ready.heads  # Starting a job changes this list in place.
        index = 0  # The classes before this one in `heads` cannot start.
        passed_over = 0
        too_costly: set[object] = set()
        tried_reserving: set[tuple[NodeSet, int]] = set()
        while allocations and passed_over < MAX_LOOKAHEAD:
            if only is None and index < len(heads):
                rank, task = heads[index]
            elif only in by_class:
                rank, task = by_class[only][0]
            else:
                return
            job_class = task.job_class
            suited = [allocation for allocation in allocations if allocation.suits(job_class)]
            if best := self._cheapest(job_class, rank, suited, too_costly):
                self.start(job_class, best)
                if best.is_full:
                    allocations = [allocation for allocation in allocations if allocation is not best]
                continue
            if only:
                return

            # The job stays behind. If it needs GPUs, later jobs must not starve it.
            index += 1
            gpus = job_class.shape.gpus
            if suited:
                passed_over += 1
                if gpus and (job_class.nodeset, gpus) not in tried_reserving:
                    tried_reserving.add((job_class.nodeset, gpus))
                    self._reserve(job_class, suited)
            elif gpus and any(other.size[0] for other in allocations) and self.is_blocked_by_limits(job_class):
                # The GPU allocations that are not new drain, to make way for the job's own.
                allocations = [other for other in allocations if not other.size[0] or other.intended_jobs]

    def _cheapest(
        self, job_class: JobClass, rank: Rank, allocations: Iterable[SimulatedAllocation], too_costly: set[object]
    ) -> SimulatedAllocation | None:
        """Return the best allocation for the job, or None if a new one would be cheaper than each.

        A shared GPU is filled before another is opened. Then cost decides, and of equals
        the fullest is taken, so that the others drain.
        """
        shape = job_class.shape
        best = None
        best_key = (True, math.inf, 0.0)
        for allocation in allocations:
            # A wide allocation that drains gives the same answer to jobs that differ only in memory.
            question = allocation, job_class.rule, shape.gpus, job_class.limit, job_class.remembered
            if question in too_costly or not self.fits(job_class, allocation):
                continue
            if allocation.reserved and self._would_delay_reservation(job_class, rank, allocation):
                continue
            extra_cost = self.cost_of(job_class, allocation)
            if extra_cost <= 0:
                free_gpus = allocation.free[0]
                opens_a_gpu = not (shape.fraction and EPSILON < free_gpus % 1 < 1 - EPSILON)
                key = opens_a_gpu, round(extra_cost), free_gpus
                if key < best_key:
                    best = allocation
                    best_key = key
            elif extra_cost > 0 and allocation.size[0] > shape.gpus > 0:
                too_costly.add(question)
        return best

    # The cost of one start

    def cost_of(self, job_class: JobClass, allocation: SimulatedAllocation) -> float:
        """Return how much more the job costs here than in a new allocation. Infinity forbids the start."""
        snapshot = self.snapshot
        is_cpu_job_among_gpu_jobs = not job_class.shape.gpus and allocation.size[0] and allocation.running
        if is_cpu_job_among_gpu_jobs and not self.leaves_gpus_usable(job_class, allocation):
            return math.inf
        if snapshot.config.is_single_allocation:
            return 0.0
        if self.now > allocation.closes_at:
            return math.inf
        load = self.loads[job_class.nodeset]
        replacement = self._replacement_size(job_class, allocation)
        return cost.of_starting(snapshot, self.now, job_class, allocation, load, replacement)

    def _replacement_size(self, job_class: JobClass, allocation: SimulatedAllocation) -> float | None:
        """Return the GPU equivalents of such jobs that a new allocation could run in place of this one.

        None means that the limit on allocations is not reached, so that a new one need not replace any.
        """
        config = self.snapshot.config
        queue = self.snapshot.queues[allocation.nodeset]
        load = self.loads[allocation.nodeset]
        shape = job_class.shape
        max_allocations = queue.max_jobs
        max_width = queue.max_width
        if shape.gpus:
            max_allocations = min(max_allocations, config.max_allocations or math.inf)
            max_width = min(max_width, config.max_gpus or math.inf)
        if load.allocations < max_allocations or job_class.nodeset.solo:
            return None
        width = min(self.planned_width(job_class.nodeset), max_width - load.width + allocation.width)
        jobs = width / shape.weight
        for on_node, need in zip(job_class.nodeset.node, shape.need, strict=True):
            if need:
                jobs = min(jobs, on_node // need)
        return shape.gpu_equivalents * max(jobs, 1)

    def leaves_gpus_usable(self, job_class: JobClass, allocation: SimulatedAllocation) -> bool:
        """Return whether a job without GPUs leaves each free GPU the CPUs and memory that it will need."""
        if self.snapshot.config.gpu_jobs_first_cpu_free:
            return True
        _, own_cpus, own_mem_mb = job_class.shape.need
        free_gpus = allocation.free[0]
        for other in self._gpu_classes:
            if allocation.suits(other):
                gpus, cpus, mem_mb = other.shape.need
                together = 0, own_cpus + cpus * free_gpus / gpus, own_mem_mb + mem_mb * free_gpus / gpus
                if not allocation.fits(together):
                    return False
        return True

    @cached_property
    def _gpu_classes(self) -> list[JobClass]:
        """One class for each node set and shape among the GPU jobs that have yet to start."""
        classes = {}
        for job_class in itertools.chain(self.snapshot.waiting, self.snapshot.coming):
            if job_class.shape.gpus:
                # Equal shapes are one object here, and an id is quicker to hash.
                classes[id(job_class.nodeset), id(job_class.shape)] = job_class
        return list(classes.values())

    # Reservations

    def _would_delay_reservation(self, job_class: JobClass, rank: Rank, allocation: SimulatedAllocation) -> bool:
        """Return whether the allocation is reserved for an earlier job, which this one would probably delay."""
        assert allocation.reserved
        reserved_rank = self.ready.first_rank(allocation.reserved.job_class)
        if reserved_rank is None or reserved_rank >= rank or not allocation.running:
            return False
        return self.now + self.snapshot.runtimes[job_class].mean > allocation.reserved.fits_at

    def _reserve(self, job_class: JobClass, allocations: list[SimulatedAllocation]) -> None:
        """Reserve the allocation with the most free GPUs for a job that does not fit yet.

        Each node set has one reservation, which belongs to the earliest such job.
        """
        current = self._reserved.get(job_class.nodeset)
        if current and current.reserved and current.running:
            current_rank = self.ready.first_rank(current.reserved.job_class)
            if current_rank is not None:
                rank, _ = self.ready.by_class[job_class][0]
                if current_rank <= rank:
                    return
                current.reserved = None
        too_full = (other for other in allocations if other.running and not self.fits(job_class, other))
        allocation = max(too_full, key=lambda other: other.free[0], default=None)
        if allocation and self.cost_of(job_class, allocation) <= 0:
            allocation.reserved = BackfillReservation(job_class, self._fits_at(job_class, allocation))
            self._reserved[job_class.nodeset] = allocation

    def _fits_at(self, job_class: JobClass, allocation: SimulatedAllocation) -> float:
        """Return when enough of the allocation's jobs should have ended for this one to fit."""
        free_now = allocation.free
        time = self.now
        for task in sorted(allocation.running, key=allocation.running.__getitem__):
            allocation.take(task.job_class.shape.need, sign=-1)
            time = allocation.running[task] - task.chain
            if allocation.fits(job_class.shape.need):
                break
        allocation.free = free_now
        return time


def starts(snapshot: Snapshot) -> list[tuple[Job, Allocation]]:
    """Return the jobs to start now, each with its allocation, in the order in which the pool must place them."""
    if not snapshot.waiting:
        return []
    has_cpu_jobs = any(not job_class.shape.gpus for job_class in snapshot.waiting)
    usable = []
    for allocation in snapshot.allocations:
        ledger = allocation.ledger
        has_space = ledger.free_gpus or ledger.shared or (has_cpu_jobs and ledger.free_cpus)
        if has_space and allocation.stage is Stage.RUNNING and not (allocation.draining or allocation.outdated):
            usable.append(allocation)
    return _RealStarts(snapshot, usable).run() if usable else []


class _RealStarts(ListScheduler):
    """Finds the starts to make now. Unlike a simulation, it counts node by node, on copies of the ledgers."""

    def __init__(self, snapshot: Snapshot, usable: list[Allocation]) -> None:
        super().__init__(snapshot)
        self._ledgers = {simulated_from(real, snapshot): real.ledger.copy() for real in usable}
        self._starts: list[tuple[Job, Allocation]] = []
        # Thousands of jobs may wait, so they enter the ready queue only as they are needed.
        self._not_queued = {job_class: iter(jobs) for job_class, jobs in snapshot.waiting.items()}

        for job_class, jobs in snapshot.waiting.items():
            self.count_jobs(job_class, len(jobs))
        for job_class, dag_nodes in snapshot.withheld.items():
            self.count_jobs(job_class, len(dag_nodes))
        new_allocations = [allocation for allocation in self._ledgers if allocation.intended_jobs]
        for job_class in snapshot.waiting:
            intended = sum(allocation.intended_jobs.count(job_class) for allocation in new_allocations)
            self._enqueue(job_class, 1 + intended)
        for real in snapshot.allocations:
            if real.stage is Stage.RUNNING:
                self.count_allocation(real.nodeset, real.ledger.gpu_equivalents, real.width)

    def run(self) -> list[tuple[Job, Allocation]]:
        for allocation in self._ledgers:
            self.start_intended_jobs(allocation)
        self.dispatch(list(self._ledgers))
        return self._starts

    def _enqueue(self, job_class: JobClass, count: int) -> None:
        for job in itertools.islice(self._not_queued[job_class], count):
            self.ready.add(job.rank, job)

    def fits(self, job_class: JobClass, allocation: SimulatedAllocation) -> bool:
        if self._ledgers[allocation].find(job_class.shape, job_class.nodeset.options):
            return True
        return self._rearranged(job_class, allocation) is not None

    def _rearranged(self, job_class: JobClass, allocation: SimulatedAllocation) -> Ledger | None:
        """Place this job and those about to start beside it anew, widest first. Return the ledger if all fit.

        Narrow jobs that were placed first may have left a wide one no node with enough free.
        """
        real = allocation.real
        assert real
        if len(real.ledger.nodes) == 1 or not allocation.fits(job_class.shape.need):
            return None
        job_classes = [job.job_class for job, target in self._starts if target is real]
        job_classes.append(job_class)
        ledger = real.ledger.copy()
        for other in sorted(job_classes, key=_placement_order, reverse=True):
            if not _place(ledger, other):
                return None
        return ledger

    def start(self, job_class: JobClass, allocation: SimulatedAllocation, /) -> None:
        _, job = self.ready.pop(job_class)
        real = allocation.real
        assert real
        assert isinstance(job, Job)
        rearranged = None
        if not _place(self._ledgers[allocation], job_class):
            rearranged = self._rearranged(job_class, allocation)
        self._starts.append((job, real))
        if rearranged:
            self._ledgers[allocation] = rearranged
            self._sort_starts(real)
        self.occupy(allocation, job)
        self.count_jobs(job_class, -1)
        self._enqueue(job_class, 1)

    def _sort_starts(self, real: Allocation) -> None:
        """Put an allocation's starts in the order of `_rearranged`, in which the pool finds the same places."""

        def key(start: tuple[Job, Allocation]) -> tuple[int, ...]:
            job, target = start
            return _placement_order(job.job_class) if target is real else ()

        self._starts.sort(key=key, reverse=True)

    def is_blocked_by_limits(self, job_class: JobClass) -> bool:
        snapshot = self.snapshot
        if snapshot.config.is_single_allocation:
            return False
        nodeset = job_class.nodeset
        gpu_allocations = [real for real in snapshot.allocations if real.for_gpus]
        suited = [
            real
            for real in gpu_allocations
            if real.takes_work
            and real.ledger.could_hold(job_class.shape, nodeset.options)
            and serves(real.nodeset, job_class, nodes_are_known=True)
        ]
        if suited:
            return all(real.waits_for_us for real in suited)
        if self.loads[nodeset].width + job_class.shape.gpus > snapshot.queues[nodeset].max_width:
            return True
        caps = Caps(snapshot.config, gpu_allocations)
        return caps.exceeded_by(ProposedAllocation.for_one(job_class).held) is not None


def _placement_order(job_class: JobClass) -> tuple[int, ...]:
    """Return a key that is highest for the job that is hardest to place: by nodes, then by size on each."""
    return len(job_class.shape.parts), *job_class.shape.largest


def _place(ledger: Ledger, job_class: JobClass) -> bool:
    """Put a job into the ledger, and return whether it fitted."""
    share = ledger.find(job_class.shape, job_class.nodeset.options)
    if share is None:
        return False
    ledger.take(share, job_class.shape)
    return True
