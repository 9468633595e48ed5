"""An allocation as the list scheduler sees it, and which jobs an allocation may serve."""

import functools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from snakemake_gpu_executor.model.allocation import Allocation
from snakemake_gpu_executor.model.cluster import Size
from snakemake_gpu_executor.model.job import JobClass, Task
from snakemake_gpu_executor.model.ledger import Ledger
from snakemake_gpu_executor.model.limits import Amounts
from snakemake_gpu_executor.model.scheduling import GrantedNode
from snakemake_gpu_executor.model.shapes import NodeSet, gpu_equivalents
from snakemake_gpu_executor.planner.snapshot import Snapshot

NOTHING = Size(0, 0, 0)

# The tolerance for comparing amounts, since parts of a GPU do not add up exactly.
EPSILON = 1e-6


class BackfillReservation(NamedTuple):
    """An allocation's reservation for a job that does not fit yet. Later jobs may use it if they end in time."""

    job_class: JobClass
    fits_at: float  # When enough running jobs should have ended.


@dataclass(eq=False, slots=True)
class SimulatedAllocation:
    """A running, pending or proposed allocation, in a form that the planner may change.

    For speed, resources are counted over all nodes together, in plain tuples.
    """

    nodeset: NodeSet
    suits: Callable[[JobClass], bool]  # Whether a job could run here if the allocation were empty.
    size: Amounts
    free: Amounts
    gpu_equivalents: float  # What the allocation is billed for.
    width: int  # What it takes of the site's limits.
    ends_at: float = math.inf
    default_time: float = math.inf  # What the site granted, if no time was asked for.
    closes_at: float = math.inf  # From then on, it takes no new job.
    # The jobs that it was sized for, until it has started them.
    intended_jobs: list[JobClass] = field(default_factory=list)
    # The running jobs, each with the time when it and the jobs that follow it should leave its share.
    running: dict[Task, float] = field(default_factory=dict)
    has_long_idle_gpu: bool = False  # A GPU has been idle for --gpu-drain-after.
    reserved: BackfillReservation | None = None
    real: Allocation | None = None  # None for a proposed allocation.

    @property
    def is_full(self) -> bool:
        """Whether neither a GPU nor a CPU is free."""
        gpus, cpus, _ = self.free
        return gpus < EPSILON and cpus < EPSILON

    def copy(self) -> "SimulatedAllocation":
        """Return a copy for one simulation, which works out the intended jobs anew."""
        return replace(self, intended_jobs=[], running=self.running.copy())

    def fits(self, need: Amounts) -> bool:
        free = self.free
        return free[0] + EPSILON >= need[0] and free[1] + EPSILON >= need[1] and free[2] + EPSILON >= need[2]

    def take(self, need: Amounts, sign: int = 1) -> None:
        """Take resources, or with a sign of -1 give them back."""
        gpus, cpus, mem_mb = self.free
        self.free = gpus - sign * need[0], cpus - sign * need[1], mem_mb - sign * need[2]


def simulated_from(real: Allocation, snapshot: Snapshot) -> SimulatedAllocation:
    """Return the list scheduler's view of a running or requested allocation."""
    now = snapshot.now
    config = snapshot.config
    nodes_are_known = real.started_at is not None

    @functools.cache
    def suits(job_class: JobClass) -> bool:
        is_served = config.is_single_allocation or serves(real.nodeset, job_class, nodes_are_known)
        return is_served and real.ledger.could_hold(job_class.shape, job_class.nodeset.options)

    size = functools.reduce(Size.plus, (node.size for node in real.ledger.nodes))
    simulated = SimulatedAllocation(
        nodeset=real.nodeset,
        suits=suits,
        size=size,
        free=size,
        gpu_equivalents=max(gpu_equivalents(*size), real.nodeset.min_gpu_equivalents),
        width=real.width,
        real=real,
    )
    if real.started_at is not None:
        simulated.ends_at = real.ends_at
        simulated.closes_at = real.started_at + config.max_lifetime
        simulated.default_time = real.default_time
        if real.gpu_idle_since is not None:
            simulated.has_long_idle_gpu = now - real.gpu_idle_since > config.drain_after
    if not real.takes_work or (real.nodeset.solo and real.placements):
        simulated.closes_at = -math.inf
    elif real.is_fresh(now):
        started = Counter(job.job_class for job in real.jobs.values())
        simulated.intended_jobs = list((Counter(real.sized_for) - started).elements())
    for job in real.jobs.values():
        simulated.take(job.shape.need)
        seconds_left = snapshot.runtimes[job.job_class].left(now - job.placed_at)
        simulated.running[job] = now + seconds_left + job.chain
    return simulated


@functools.lru_cache(maxsize=1 << 14)
def would_suit(nodeset: NodeSet, nodes: int, size: Size, job_class: JobClass) -> bool:
    """Return whether a job could run in a proposed allocation with `size` on each node, if that were empty."""
    if not serves(nodeset, job_class, nodes_are_known=False):
        return False
    ledger = Ledger(GrantedNode("", size, nodeset.options.gpu_model) for _ in range(nodes))
    return ledger.could_hold(job_class.shape, job_class.nodeset.options)


def serves(held: NodeSet, job_class: JobClass, nodes_are_known: bool) -> bool:
    """Return whether an allocation in the node set `held` may run the job, as far as options go.

    The caller's ledger checks the job's size, GPU model and excluded nodes, node by node.
    """
    wanted = job_class.nodeset
    if held == wanted:
        return True
    if held.solo or wanted.solo:
        return False
    if wanted.node.gpus and not held.node.gpus:
        return False

    # A job is not bound to a partition that fitting chose for it, unless it was
    # placed by GPU memory: another partition may have other cards.
    may_move = wanted.options.partition == held.options.partition and job_class.shape.card_mb is None
    if wanted.partition != held.partition and not may_move:
        return False
    # Until there are nodes to check, the request must exclude all that the job does.
    if not nodes_are_known and not wanted.options.exclude <= held.options.exclude:
        return False

    # All other options must be equal. Those for GPUs do not matter to a job without any.
    remaining = replace(
        wanted.options,
        partition=held.options.partition,
        gpu_model=held.options.gpu_model,
        exclude=held.options.exclude,
        gpu_options=wanted.options.gpu_options if wanted.node.gpus else held.options.gpu_options,
    )
    return remaining == held.options
