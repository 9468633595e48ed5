"""What the planner is given, and what it answers."""

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from snakemake_gpu_executor.model.allocation import Allocation, Balance
from snakemake_gpu_executor.model.config import PlannerConfig
from snakemake_gpu_executor.model.job import DagNode, Job, JobClass
from snakemake_gpu_executor.model.limits import Limits
from snakemake_gpu_executor.model.scheduling import AllocationSpec
from snakemake_gpu_executor.model.shapes import NodeSet
from snakemake_gpu_executor.planner.estimates import Duration, Runtimes

# If cold and warm jobs differ by more than these seconds, that more likely comes from their inputs than from starting.
MAX_COLD_START = 120.0


@dataclass(frozen=True)
class QueueEstimate:
    """What the pool knows of the scheduler's queue for one node set."""

    wait: Duration  # How long a request for one job waits.
    crowded: bool  # Other users are in the way, so larger requests wait longer.
    # These two follow from the site's limits and the user's caps together.
    max_jobs: float  # The most allocations that may run at once.
    max_width: float  # The most GPUs that they may have together, or for CPU jobs the most CPUs.
    limits: Limits  # The limits on each allocation, whether read or inferred.
    affordable: float  # The wall time for which a budget lets all that could run at once be booked.
    widest: float  # The most width on each node, as far as refusals have shown.
    is_tight: bool  # Requests ask only for the CPUs and memory that their jobs declare.
    broken: bool  # Allocations here keep failing, so none is requested.
    width: int  # The width that the latest plan chose for new allocations.
    balance: Balance  # What this run's allocations here have gained and lost by their width.
    is_at_limit: bool  # A limit keeps a request out right now.
    # Only one more request can show that an inferred limit has risen, or that a cap of the user's keeps jobs waiting.
    needs_probe: bool
    is_slow: bool  # Requests do not start at once here, for whatever reason.
    has_started: bool  # One of this run's requests has started here.
    is_filled_by_us: bool  # Our own allocations hold all of its nodes.
    expected_start: float  # The scheduler expects the next request to start in these seconds, or 0 if it has not said.
    # A new request waits at least these seconds, by what the scheduler expects and by how long nothing has started.
    min_wait: float


@dataclass(frozen=True)
class PlaceChoice:
    """Where the jobs of one class should run. Each place is given as the jobs' class there."""

    planned: tuple[JobClass, ...]  # There is one entry for each job, the next job's first.
    allowed: tuple[JobClass, ...]  # A job starts in any of these once a share is free there.
    in_reserve: tuple[JobClass, ...]  # These would be allowed if the planned places turned out much slower.
    why: Mapping[NodeSet, str]  # The user is shown these reasons.
    holds_for: float  # The choice is good for so many seconds, unless something happens.


class ResidentTimes(NamedTuple):
    """The seconds that a resident rule's jobs have taken in this run."""

    cold: float
    warm: float | None  # This is None until a warm job has ended.

    @property
    def cold_start(self) -> float:
        """How much longer a job takes in a new process. Until `warm` is known, that may be its whole time."""
        return min(max(self.cold - (self.warm or 0), 0), MAX_COLD_START)


@dataclass(frozen=True)
class Snapshot:
    """The pool's state at one moment. The collections are the pool's own, and must not be changed."""

    now: float
    config: PlannerConfig
    # These runtimes rest on earlier runs too. They decide only what costs little if they are wrong, such as order.
    expected: Runtimes
    # These runtimes rest on this run's jobs alone. They decide whether jobs share an allocation.
    observed: Runtimes
    resident_times: Mapping[str, ResidentTimes]  # The key is the rule.
    queues: Mapping[NodeSet, QueueEstimate]
    allocations: Collection[Allocation]
    waiting: Mapping[JobClass, Sequence[Job]]  # Each class's jobs are sorted by rank.
    dag_nodes: Mapping[int, DagNode]  # The unfinished part of the DAG.
    # The jobs that are ready but not handed over: local, on their way, or kept back by --jobs.
    withheld: Mapping[JobClass, Collection[DagNode]]
    coming: Mapping[JobClass, int]  # This counts all jobs that have not been handed over.
    is_capped: bool  # A cap of the user's kept jobs waiting in the latest plan.
    dag_is_changing: bool  # A checkpoint has ended, and nobody knows yet what follows.
    avoided_nodes: frozenset[str]  # New requests exclude these, if enough other nodes are left.
    choices: Mapping[JobClass, PlaceChoice]  # A class that is not here has only its first place.
    keeps_widths: bool  # Too little has changed to simulate the run anew for the width of allocations.
    review: bool  # Also decide what to request and give back, which takes far longer than what to start.

    def first_waiting(self, count: int) -> list[Job]:
        """Return up to so many waiting jobs, in order of rank."""
        return list(itertools.islice(heapq.merge(*self.waiting.values(), key=lambda job: job.rank), count))

    def planned(self, jobs: Iterable[JobClass]) -> list[JobClass]:
        """Return each job's class in its planned place. Like jobs take the planned places in turn."""
        turns = {job_class: itertools.cycle(choice.planned) for job_class, choice in self.choices.items()}
        return [next(turns[job_class]) if job_class in turns else job_class for job_class in jobs]

    def _planned_in(self, nodeset: NodeSet, counts: Iterable[tuple[JobClass, int]]) -> Counter[JobClass]:
        """Count those of the jobs that are planned for the node set, by their class there."""
        found = Counter[JobClass]()
        for job_class, count in counts:
            if choice := self.choices.get(job_class):
                places = itertools.islice(itertools.cycle(choice.planned), count)
                found.update(place for place in places if place.nodeset is nodeset)
            elif job_class.nodeset is nodeset:
                found[job_class] += count
        return found

    def ready_width(self, nodeset: NodeSet) -> float:
        """Return the width of the node set's waiting and withheld jobs together."""
        ready = itertools.chain(self.waiting.items(), self.withheld.items())
        counts = self._planned_in(nodeset, ((job_class, len(jobs)) for job_class, jobs in ready))
        return sum(count * job_class.shape.weight for job_class, count in counts.items())

    def unstarted(self, nodeset: NodeSet) -> Counter[JobClass]:
        """Count the node set's waiting and coming jobs."""
        counts = Counter({job_class: len(jobs) for job_class, jobs in self.waiting.items()}) + Counter(self.coming)
        return self._planned_in(nodeset, counts.items())


@dataclass(frozen=True)
class Order:
    """An allocation to request."""

    nodeset: NodeSet
    spec: AllocationSpec
    sized_for: tuple[JobClass, ...]  # One entry for each job that should start in it first.
    why: str  # The reason for its shape, as shown to the user.
    wait_factor: float = 1.0  # How many times longer than a request for one job it may wait among other users.

    def as_request(self) -> Allocation:
        """Return the allocation as it would be once the pool has taken the order."""
        return Allocation(0, self.nodeset, self.spec, self.sized_for)


class Start(NamedTuple):
    job: Job
    allocation: Allocation
    place: JobClass  # This is the job's class in the place that the allocation belongs to.


@dataclass(frozen=True)
class Plan:
    """What the pool should do now.

    A plan with a start has nothing else. What to request is decided once no further job can start.
    """

    start: Start | None = None
    orders: Sequence[Order] = ()
    releases: Sequence[tuple[Allocation, str]] = ()  # Each with its reason.
    binding: Collection[str] = ()  # The settings whose caps keep jobs waiting.
    widths: Mapping[NodeSet, int] = field(default_factory=dict)  # These come back as `QueueEstimate.width`.
    review_in: float = math.inf  # The seconds until the next review, unless something happens first.
    rest: float = 0.0  # The seconds for which ordinary events should not cause a review.
    recheck_in: float = math.inf  # Jobs wait for warm processes, which must be checked again after these seconds.
