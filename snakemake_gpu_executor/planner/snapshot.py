"""What the policy is given, and what it answers. It changes nothing that it is given."""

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
    """What is known of the scheduler's queue for one node set."""

    wait: Duration  # of a request for one job
    crowded: bool  # other users are in the way, so larger requests wait longer
    max_jobs: float  # running allocations
    max_width: float  # their GPUs, or for CPU jobs their CPUs
    limits: Limits  # on each allocation, whether read or inferred
    affordable: float  # the seconds for which a budget lets all that could run at once be booked
    widest: float  # on each node, as far as refusals have shown
    is_tight: bool  # only the CPUs and memory that jobs declare are asked for
    broken: bool  # its allocations keep failing
    width: int  # that the latest plan chose for them
    is_at_limit: bool  # one keeps a request out right now
    is_inferred: bool  # `most_width` is, and may owe more to other jobs than to the limit itself


@dataclass(frozen=True)
class Snapshot:
    now: float
    config: PlannerConfig
    runtimes: Runtimes
    queues: Mapping[NodeSet, QueueEstimate]
    allocations: Collection[Allocation]
    waiting: Mapping[JobClass, Sequence[Job]]  # each by rank
    dag_nodes: Mapping[int, DagNode]  # the unfinished part of the DAG
    withheld: Mapping[JobClass, Collection[DagNode]]  # ready, but local, on their way, or kept from us by --jobs
    coming: Collection[JobClass]  # of all jobs that have not been handed over
    dag_is_changing: bool  # a checkpoint has ended, and nobody knows yet what follows
    avoided_nodes: frozenset[str]
    review: bool  # also decide what to request and give back, which takes far longer than what to start


@dataclass(frozen=True)
class Order:
    """An allocation to request."""

    nodeset: NodeSet
    spec: AllocationSpec
    sized_for: tuple[JobClass, ...]
    why: str
    bulk: float = 1.0


@dataclass(frozen=True)
class Plan:
    """Starts come alone: what to request is decided once they are made."""

    starts: Sequence[tuple[Job, Allocation]] = ()
    orders: Sequence[Order] = ()
    releases: Sequence[tuple[Allocation, str]] = ()
    binding: Collection[str] = ()  # the settings whose caps keep jobs waiting
    widths: Mapping[NodeSet, int] = field(default_factory=dict)
    review_in: float = math.inf  # unless something happens first
    rest: float = 0.0  # for which ordinary news can wait
