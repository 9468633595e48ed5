"""An allocation as the list scheduler sees it, whether it runs, is pending or is only thought of."""

import functools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from snakemake_gpu_executor.model.allocation import Allocation
from snakemake_gpu_executor.model.cluster import Size
from snakemake_gpu_executor.model.job import JobClass, Task
from snakemake_gpu_executor.model.ledger import Ledger
from snakemake_gpu_executor.model.limits import Amounts
from snakemake_gpu_executor.model.scheduling import GrantedNode
from snakemake_gpu_executor.model.shapes import NodeSet, gpu_equivalents
from snakemake_gpu_executor.planner.snapshot import Snapshot

NOTHING = Size(0, 0, 0)
EPSILON = 1e-6  # parts of a GPU do not add up exactly


@dataclass(eq=False, slots=True)
class Room:
    nodeset: NodeSet
    suits: Callable[[JobClass], bool]  # whether the job could run there if it were empty
    size: Amounts
    free: Amounts
    gpu_equivalents: float
    width: int  # what it takes of the site's limits
    ends_at: float = math.inf
    default_time: float = math.inf  # as for `Allocation`
    closes_at: float = math.inf  # to new jobs
    promised: list[JobClass] = field(default_factory=list)  # the jobs that it is for, until it has started them
    running: dict[Task, float] = field(default_factory=dict)  # with the time when each should leave its share
    is_neglected: bool = False  # a GPU has been idle for --gpu-drain-after
    reserved: tuple[JobClass, float] | None = None  # for a wide job, which should find room by then
    allocation: Allocation | None = None

    @property
    def is_full(self) -> bool:
        return self.free[0] < EPSILON > self.free[1]

    def copy(self) -> "Room":
        return replace(self, promised=[], running=self.running.copy())

    def fits(self, need: Amounts) -> bool:
        free = self.free
        return free[0] + EPSILON >= need[0] and free[1] + EPSILON >= need[1] and free[2] + EPSILON >= need[2]

    def take(self, need: Amounts, sign: int = 1) -> None:
        free = self.free
        self.free = free[0] - sign * need[0], free[1] - sign * need[1], free[2] - sign * need[2]


def room_of(allocation: Allocation, snapshot: Snapshot) -> Room:
    now, config, ledger, started_at = snapshot.now, snapshot.config, allocation.ledger, allocation.started_at
    size = functools.reduce(Size.plus, (node.size for node in ledger.nodes))

    @functools.cache
    def suits(job_class: JobClass) -> bool:
        is_served = config.is_single_allocation or serves(allocation.nodeset, job_class, started_at is not None)
        return is_served and ledger.could_hold(job_class.shape, job_class.nodeset.options)

    billed = max(gpu_equivalents(*size), allocation.nodeset.min_gpu_equivalents)
    room = Room(allocation.nodeset, suits, size, size, billed, allocation.width, allocation=allocation)
    if started_at is not None:
        room.ends_at, room.closes_at = allocation.ends_at, started_at + config.max_lifetime
        room.default_time = allocation.default_time
        idle_since = allocation.gpu_idle_since
        room.is_neglected = idle_since is not None and now - idle_since > config.drain_after
    if not allocation.takes_work or (allocation.nodeset.solo and allocation.placements):
        room.closes_at = -math.inf
    elif allocation.is_fresh(now):
        unstarted = Counter(allocation.sized_for) - Counter(job.job_class for job in allocation.jobs.values())
        room.promised = list(unstarted.elements())
    for job in allocation.jobs.values():
        room.take(job.shape.need)
        room.running[job] = now + snapshot.runtimes[job.job_class].left(now - job.placed_at) + job.chain
    return room


@functools.lru_cache(maxsize=1 << 14)
def would_suit(nodeset: NodeSet, nodes: int, size: Size, job_class: JobClass) -> bool:
    ledger = Ledger(GrantedNode("", size, nodeset.options.gpu_model) for _ in range(nodes))
    return serves(nodeset, job_class, False) and ledger.could_hold(job_class.shape, job_class.nodeset.options)


def serves(held: NodeSet, job_class: JobClass, nodes_are_known: bool) -> bool:
    if held == (wanted := job_class.nodeset):
        return True
    if held.solo or wanted.solo or (wanted.node.gpus and not held.node.gpus):
        return False
    may_move = wanted.options.partition == held.options.partition and job_class.shape.card_mb is None  # other cards
    if wanted.partition != held.partition and not may_move:
        return False
    # Model and exclusions are checked node by node, once there are nodes to check.
    if not nodes_are_known and not wanted.options.exclude <= held.options.exclude:
        return False
    gpu_options = wanted.options.gpu_options if wanted.node.gpus else held.options.gpu_options
    ours = held.options
    theirs = replace(wanted.options, partition=ours.partition, gpu_model=ours.gpu_model, exclude=ours.exclude)
    return replace(theirs, gpu_options=gpu_options) == ours
