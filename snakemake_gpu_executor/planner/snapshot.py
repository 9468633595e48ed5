"""What the planner is given, and what it answers."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from snakemake_gpu_executor.model.allocation import Allocation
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
    max_jobs: float  # The most allocations that may run at once.
    max_width: float  # The most GPUs that they may have together, or for CPU jobs the most CPUs.
    limits: Limits  # The limits on each allocation, whether read or inferred.
    affordable: float  # The wall time for which a budget lets all that could run at once be booked.
    widest: float  # The most width on each node, as far as refusals have shown.
    is_tight: bool  # Requests ask only for the CPUs and memory that their jobs declare.
    broken: bool  # Allocations here keep failing, so none is requested.
    width: int  # The width that the latest plan chose for new allocations.
    is_at_limit: bool  # A limit keeps a request out right now.
    # `max_width` is an inferred limit, which may owe more to the user's other jobs than to the site.
    is_inferred: bool


@dataclass(frozen=True)
class Snapshot:
    """The pool's state at one moment. The collections are the pool's own, and must not be changed."""

    now: float
    config: PlannerConfig
    runtimes: Runtimes
    queues: Mapping[NodeSet, QueueEstimate]
    allocations: Collection[Allocation]
    waiting: Mapping[JobClass, Sequence[Job]]  # Each class's jobs are sorted by rank.
    dag_nodes: Mapping[int, DagNode]  # The unfinished part of the DAG.
    # The jobs that are ready but not handed over: local, on their way, or kept back by --jobs.
    withheld: Mapping[JobClass, Collection[DagNode]]
    coming: Collection[JobClass]  # The classes of all jobs that have not been handed over.
    dag_is_changing: bool  # A checkpoint has ended, and nobody knows yet what follows.
    avoided_nodes: frozenset[str]  # New requests exclude these, if enough other nodes are left.
    review: bool  # Also decide what to request and give back, which takes far longer than what to start.


@dataclass(frozen=True)
class Order:
    """An allocation to request."""

    nodeset: NodeSet
    spec: AllocationSpec
    sized_for: tuple[JobClass, ...]  # One entry for each job that should start in it first.
    why: str  # The reason for its shape, as shown to the user.
    wait_factor: float = 1.0  # How many times longer than a request for one job it may wait among other users.


@dataclass(frozen=True)
class Plan:
    """What the pool should do now.

    A plan with starts has nothing else. What to request is decided once those are made.
    """

    starts: Sequence[tuple[Job, Allocation]] = ()  # The pool must make them in this order.
    orders: Sequence[Order] = ()
    releases: Sequence[tuple[Allocation, str]] = ()  # Each with its reason.
    binding: Collection[str] = ()  # The settings whose caps keep jobs waiting.
    widths: Mapping[NodeSet, int] = field(default_factory=dict)  # These come back as `QueueEstimate.width`.
    review_in: float = math.inf  # The seconds until the next review, unless something happens first.
    rest: float = 0.0  # The seconds for which ordinary events should not cause a review.
