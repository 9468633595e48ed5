"""Everything the pool knows, and the small changes that all its parts make to it."""

import bisect
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import attrgetter

from snakemake_gpu_executor.model.allocation import Allocation, Stage
from snakemake_gpu_executor.model.config import PlannerConfig
from snakemake_gpu_executor.model.job import Job, JobClass
from snakemake_gpu_executor.model.scheduling import DefaultMemory
from snakemake_gpu_executor.model.shapes import NodeSet
from snakemake_gpu_executor.planner.room import serves
from snakemake_gpu_executor.planner.snapshot import Order
from snakemake_gpu_executor.pool.actions import Action, CancelAction, GoneAction, NoticeAction, ReleaseAction
from snakemake_gpu_executor.pool.dag import Dag
from snakemake_gpu_executor.pool.experience import RuntimeStats
from snakemake_gpu_executor.pool.queues import QueueState

BY_RANK = attrgetter("rank")


class State:
    def __init__(self, config: PlannerConfig, earlier_waits: Mapping[str, Sequence[float]]) -> None:
        self.config, self._earlier_waits = config, earlier_waits
        self.now = 0.0
        self.queues: dict[NodeSet, QueueState] = {}
        self.waiting: dict[JobClass, list[Job]] = {}  # each by rank
        self.allocations: dict[int, Allocation] = {}
        self.experience = RuntimeStats()
        self.dag = Dag()
        self.actions: list[Action] = []
        self.halted = False  # nothing more starts
        self.should_place = False  # a waiting job may have found room
        self.avoided_nodes: dict[str, float] = {}  # until when
        self.default_memory: dict[object, DefaultMemory] = {}  # by place, where it turns out that none may be asked for
        self.review_at = self.awaits_answer_until = self.gathers_until = 0.0
        self._said: set[str] = set()
        self.numbers_used = 0

    def queue(self, nodeset: NodeSet) -> QueueState:
        if (queue := self.queues.get(nodeset)) is None:
            queue = self.queues[nodeset] = QueueState(nodeset, self._earlier_waits.get(nodeset.queue_name, ()))
            queue.limits = self.default_memory.get(nodeset.place, DefaultMemory()).bounding(queue.limits)
        return queue

    def queues_served_by(self, allocation: Allocation) -> Iterable[QueueState]:
        return self.queues.values() if self.config.is_single_allocation else [self.queue(allocation.nodeset)]

    def say_once(self, text: str, warning: bool = False, holds_jobs: bool = False, topic: str = "") -> None:
        """With a topic, texts that differ only in their figures count as one."""
        if (said := topic or text) not in self._said:
            self._said.add(said)
            self.actions.append(NoticeAction(text, warning, holds_jobs))

    def review_within(self, seconds: float) -> None:
        self.review_at = min(self.review_at, self.now + seconds)

    def waiting_jobs(self, nodeset: NodeSet | None = None) -> list[Job]:
        return [job for job_class, jobs in self.waiting.items() if nodeset in (None, job_class.nodeset) for job in jobs]

    def running_jobs(self) -> Iterator[Job]:
        return (job for allocation in self.allocations.values() for job in allocation.jobs.values())

    def line_up(self, job: Job) -> None:
        bisect.insort(self.waiting.setdefault(job.job_class, []), job, key=BY_RANK)

    def take_out(self, job: Job) -> None:
        jobs = self.waiting[job.job_class]
        del jobs[bisect.bisect_left(jobs, job.rank, key=BY_RANK)]
        if not jobs:
            del self.waiting[job.job_class]

    def has_host(self, job: Job, stages: Sequence[Stage]) -> bool:
        return any(
            a.stage in stages
            and a.takes_work
            and serves(a.nodeset, job.job_class, a.stage is Stage.RUNNING)
            and a.ledger.could_hold(job.shape, job.nodeset.options)
            for a in self.allocations.values()
        )

    def limit(self, nodeset: NodeSet, jobs: float = math.inf, width: float = math.inf) -> None:
        """Note a limit of the site's. What was requested without knowing it may do better in another shape."""
        queue = self.queue(nodeset)
        queue.limited_at, queue.limited_since = self.now, min(queue.limited_since, self.now)
        if jobs < queue.max_jobs or width < queue.max_width:
            # One that has begun is not too wide, but under a limit on jobs it may be too narrow.
            ours = (a for a in self.allocations.values() if a.nodeset is nodeset)
            self.doubt(a for a in ours if jobs < math.inf or (a.bulk > 1 and not a.has_begun))
            queue.max_jobs, queue.max_width = min(jobs, queue.max_jobs), min(width, queue.max_width)

    def doubt(self, allocations: Iterable[Allocation]) -> None:
        for allocation in allocations:
            allocation.outdated = not allocation.placements
        self.review_within(0)

    def plan(self, order: Order) -> None:
        revision = self.queue(order.nodeset).inferred.revision
        self.numbers_used += 1
        allocation = Allocation(
            self.numbers_used, order.nodeset, order.spec, order.sized_for, order.why, order.bulk, revision
        )
        self.move(allocation, Stage.PLANNED)
        self.allocations[allocation.number] = allocation
        ours = sum(a.width for a in self.allocations.values() if a.nodeset is order.nodeset)
        allocation.was_held_up = ours > order.nodeset.capacity

    def move(self, allocation: Allocation, stage: Stage) -> None:
        allocation.stage, allocation.stage_since = stage, self.now

    def release(self, allocation: Allocation, reason: str) -> None:
        """Give an allocation back. While its submission is under way, that has to wait."""
        allocation.draining = True
        if allocation.stage is Stage.PLANNED:
            del self.allocations[allocation.number]
        elif allocation.stage in (Stage.PENDING, Stage.RUNNING):
            self.actions.append(ReleaseAction(allocation.number, reason, bool(allocation.fault)))
            if allocation.stage is Stage.PENDING or allocation.fault:
                self.actions.append(CancelAction(allocation.number))
            self.move(allocation, Stage.RELEASED)

    def disown(self, allocation: Allocation, reason: str = "") -> None:
        """For one that seems not to exist. Should it turn up after all, it is cancelled or its agent exits."""
        if allocation.stage is not Stage.RELEASED:
            self.actions.append(ReleaseAction(allocation.number, allocation.fault or reason, is_faulty=True))
        self.actions.append(CancelAction(allocation.number))

    def forget(self, allocation: Allocation) -> None:
        del self.allocations[allocation.number]
        self.actions.append(GoneAction(allocation.number, allocation.fault))
        config = self.config
        if allocation.started_at is not None:
            self.queue(allocation.nodeset).spend(allocation.spec.total, self.now - allocation.started_at)
        is_capped = config.max_gpus or config.max_cpus or config.max_allocations or config.max_pending
        if allocation.fault or is_capped or config.is_single_allocation:
            self.review_within(0)
