"""What the planner is given, and what it answers."""

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from snakemake_gpu_executor.model.allocation import Allocation, Balance
from snakemake_gpu_executor.model.config import PlannerConfig
from snakemake_gpu_executor.model.job import DagNode, Job, JobClass
from snakemake_gpu_executor.model.limits import Limits
from snakemake_gpu_executor.model.scheduling import AllocationSpec
from snakemake_gpu_executor.model.shapes import NodeSet
from snakemake_gpu_executor.planner.estimates import Duration, Runtimes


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


@dataclass(frozen=True)
class Snapshot:
    """The pool's state at one moment. The collections are the pool's own, and must not be changed."""

    now: float
    config: PlannerConfig
    # These runtimes rest on earlier runs too. They decide only what costs little if they are wrong, such as order.
    expected: Runtimes
    # These runtimes rest on this run's jobs alone. They decide whether jobs share an allocation.
    observed: Runtimes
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
    review: bool  # Also decide what to request and give back, which takes far longer than what to start.

    def first_waiting(self, count: int) -> list[Job]:
        """Return up to so many waiting jobs, in order of rank."""
        return list(itertools.islice(heapq.merge(*self.waiting.values(), key=lambda job: job.rank), count))

    def ready_width(self, nodeset: NodeSet) -> float:
        """Return the width of the node set's waiting and withheld jobs together."""
        ready = itertools.chain(self.waiting.items(), self.withheld.items())
        return sum(len(jobs) * job_class.shape.weight for job_class, jobs in ready if job_class.nodeset is nodeset)

    def unstarted(self, nodeset: NodeSet) -> Counter[JobClass]:
        """Count the node set's waiting and coming jobs."""
        counts = Counter({job_class: len(jobs) for job_class, jobs in self.waiting.items()}) + Counter(self.coming)
        return Counter({job_class: count for job_class, count in counts.items() if job_class.nodeset is nodeset})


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


@dataclass(frozen=True)
class Plan:
    """What the pool should do now.

    A plan with a start has nothing else. What to request is decided once no further job can start.
    """

    start: tuple[Job, Allocation] | None = None
    orders: Sequence[Order] = ()
    releases: Sequence[tuple[Allocation, str]] = ()  # Each with its reason.
    binding: Collection[str] = ()  # The settings whose caps keep jobs waiting.
    widths: Mapping[NodeSet, int] = field(default_factory=dict)  # These come back as `QueueEstimate.width`.
    review_in: float = math.inf  # The seconds until the next review, unless something happens first.
    rest: float = 0.0  # The seconds for which ordinary events should not cause a review.
