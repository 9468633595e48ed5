"""Whether an allocation should take a job, leaving aside whether it has room right now."""

import functools
from dataclasses import replace

from snakemake_gpu_executor.cluster import UNLIMITED, Size
from snakemake_gpu_executor.planning.shapes import Venue
from snakemake_gpu_executor.pool.lane import Lane
from snakemake_gpu_executor.pool.model import Allocation, Job, Stage
from snakemake_gpu_executor.pool.state import State

START_UP = 10.0
# A job whose declared runtime only a fresh allocation could ever hold may start with this much of it.
MOST_OF_THE_TIME = 0.75
# Filled less than this while a job runs, an allocation is mostly idle for that job's sake.
MOSTLY_FULL = 0.75
# Holding idle GPUs for less than this is not worth another queue wait.
SHORT_WHILE = 300.0


def admits(state: State, allocation: Allocation, job: Job, delay: float = 0.0) -> bool:
    """Whether the job may start there, `delay` seconds from now."""
    if not allocation.takes_work:
        return False
    if state.policy.embedded:
        return True
    if not serves(allocation, job.venue) or not _has_time(state, allocation, job, delay):
        return False
    if allocation.venue.solo:
        return not allocation.placements
    if allocation.for_gpus and not job.shape.gpus:
        return _is_free_ride(state, allocation, job)
    return not _would_waste(state, allocation, job)


def serves(allocation: Allocation, venue: Venue) -> bool:
    return allocation.venue is venue or _are_compatible(allocation.venue, venue, allocation.stage is Stage.RUNNING)


@functools.lru_cache(maxsize=4096)
def _are_compatible(held: Venue, wanted: Venue, nodes_are_known: bool) -> bool:
    if held.solo or wanted.solo or (wanted.node.gpus and not held.node.gpus):
        return False
    if wanted.partition != held.partition and wanted.route.partition != held.route.partition:
        return False
    # Model and exclusions are checked node by node, once there are nodes to check.
    if not nodes_are_known and not wanted.route.exclude <= held.route.exclude:
        return False
    options = wanted.route.gpu_options if wanted.node.gpus else held.route.gpu_options
    ours = held.route
    theirs = replace(wanted.route, partition=ours.partition, gpu_model=ours.gpu_model, exclude=ours.exclude)
    return replace(theirs, gpu_options=options) == ours


def _has_time(state: State, allocation: Allocation, job: Job, delay: float) -> bool:
    needed = job.time_needed
    if needed <= allocation.spec.min_walltime and allocation.is_fresh(state.now):
        return True
    left = allocation.spec.walltime
    if allocation.started_at is not None:
        if state.now + delay - allocation.started_at > state.policy.max_lifetime:
            return False
        left = allocation.ends_at - state.now - delay
    if needed + START_UP <= left:
        return True
    if job.needs_full_time:
        return False
    longest = state.estimates.longest(job.rule, job.request.runtime)
    if longest is not None:
        return 2 * longest + START_UP <= left
    is_a_guess = job.request.runtime is None or needed > 0.9 * job.venue.max_time
    return is_a_guess and left >= MOST_OF_THE_TIME * needed


def _is_free_ride(state: State, allocation: Allocation, job: Job) -> bool:
    """Whether a job without GPUs would run there without keeping GPUs any longer."""
    if job.venue.whole_nodes and job.venue.partition == allocation.venue.partition:
        return True  # a node of its own would hold as many GPUs
    if job.request.runtime is None and not state.estimates.observed(job.rule):
        return False
    held_anyway = max(map(state.time_left, allocation.jobs.values()), default=0.0)
    if any(vertex.gpu_tail for vertex in state.outlook.of(job)):
        held_anyway = max(held_anyway, state.idle_timeout)
    return allocation.stage is Stage.RUNNING and state.expected(job) <= held_anyway


def kept_for_each_gpu(state: State, allocation: Allocation) -> Size:
    """The CPUs and memory that jobs without GPUs must leave to each free GPU."""
    shapes = state.lane(allocation.venue).shape_counts()
    needs = [Size(0, -(-p.cpus // p.gpus), -(-p.mem_mb // p.gpus)) for s in shapes for p in s.parts if p.gpus]
    return functools.reduce(Size.at_least, needs, Size())


def can_be_narrower(state: State, venue: Venue) -> bool:
    policy = state.policy
    is_fixed = venue.node.gpus > 0 and policy.gpus_per_node is not None
    return not (is_fixed or venue.whole_nodes or venue.min_nodes > 1 or policy.embedded)


def _would_waste(state: State, allocation: Allocation, job: Job) -> bool:
    """Whether the job would keep idle GPUs held, which an allocation of its own would not."""
    width = allocation.width
    if job.shape.width >= width or not allocation.for_gpus or not can_be_narrower(state, allocation.venue):
        return False
    now, policy, expected = state.now, state.policy, state.expected(job)
    if now - job.waiting_since > max(120, expected / 10, 2 * state.queue_wait):
        return False  # its own allocation is not coming
    is_fresh = allocation.is_fresh(now)
    most = policy.max_allocations if allocation.jobs or is_fresh else None  # an empty one can be exchanged
    if most and sum(a.for_gpus for a in state.allocations.values()) >= most:
        return False
    lane = state.lane(job.venue)
    # Of a rule that is neither declared nor seen, the estimate is too weak to bet long idle times on.
    is_blind = job.request.runtime is None and not state.estimates.observed(job.rule)
    tolerated = SHORT_WHILE if is_blind else max(SHORT_WHILE, 2 * state.queue_wait)
    if not is_fresh and max(expected, lane.backlog) > tolerated and _crowds_out_gpus(lane, allocation, job):
        return True
    if allocation.gpu_idle_since is not None and now - allocation.gpu_idle_since > policy.drain_after:
        waiting = sum(shape.weight * len(queue) for shape, queue in lane.queues.items())
        if waiting < allocation.ledger.free_gpus:
            return True
    if lane.backlog >= expected:
        return False
    prolonged = expected - state.busy_for(allocation)
    if prolonged <= 0:
        return False
    if prolonged <= tolerated and not _has_own_coming(state, job, width):
        return False
    filled = sum(other.shape.weight * state.time_left(other) for other in allocation.jobs.values())
    filled += max(lane.backlog * width, _work_at_hand(state, lane, max(allocation.ledger.free_gpus, 1), expected))
    return filled + (job.shape.width - job.shape.weight) * expected < MOSTLY_FULL * expected * width


def _crowds_out_gpus(lane: Lane, allocation: Allocation, job: Job) -> bool:
    """Whether the waiting jobs need so many CPUs or so much memory that they cannot fill the allocation."""
    size, part = allocation.ledger.nodes[0].size, job.shape.parts[0]
    if size.holds(Size(*(amount * size.gpus // part.gpus for amount in part))):
        return False
    return lane.fillable(size) < MOSTLY_FULL * min(size.gpus, lane.fillable(Size(size.gpus, UNLIMITED, UNLIMITED)))


def _work_at_hand(state: State, lane: Lane, gpus: int, seconds: float) -> float:
    """The GPU-seconds, within so many seconds, of the longest waiting jobs that could start on so many GPUs."""
    queues = (queue[-gpus * shape.seats :] for shape, queue in lane.queues.items() if shape.gpus <= gpus)
    work, left = 0.0, float(gpus)
    for job in sorted((job for queue in queues for job in queue), key=state.expected, reverse=True):
        if job.shape.weight <= left:
            left -= job.shape.weight
            work += job.shape.weight * min(state.expected(job), seconds)
    return work


def _has_own_coming(state: State, job: Job, width: int) -> bool:
    return any(
        job in other.sized_for and other.width < width and other.takes_work and not other.placements
        for other in state.allocations.values()
    )
