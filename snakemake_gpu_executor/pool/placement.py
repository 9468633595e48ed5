"""Gives waiting jobs the shares that are free."""

import bisect
import heapq
from collections.abc import Callable

from snakemake_gpu_executor.cluster import Size
from snakemake_gpu_executor.planning.ledger import Share, match
from snakemake_gpu_executor.pool.admission import admits, kept_for_each_gpu
from snakemake_gpu_executor.pool.lane import Lane, Reservation
from snakemake_gpu_executor.pool.model import Allocation, Job, Stage
from snakemake_gpu_executor.pool.state import State

Order = tuple[int, bool, float, int, float, int]


def order(job: Job, backlog: float) -> Order:
    """Lowest first: by priority, then the jobs that the end of the run waits for, longest path first.

    While there is a backlog of so many seconds, the others can go in any order. Widest first packs best.
    """
    critical = job.path if job.path > backlog / 2 else 0.0
    return -job.priority, not job.shape.gpus, -critical, -job.shape.width, -job.path, job.arrival


def place(state: State, start: Callable[[Job, Allocation, Share], None]) -> None:
    running = [a for a in state.allocations.values() if a.stage is Stage.RUNNING and not a.draining]
    for allocation in running:
        if not allocation.placements:
            _follow_plan(state, allocation, start)
    with_gpus = [a for a in running if a.ledger.free_gpus or a.ledger.shared]
    heads: list[tuple[Order, list[Job], Lane, float]] = []
    for lane in state.lanes.values():
        if lane.queues and (with_gpus if lane.venue.node.gpus else running):
            backlog = state.measure_backlog(lane)
            heads += [(order(queue[-1], backlog), queue, lane, backlog) for queue in lane.queues.values()]
    heapq.heapify(heads)
    blocked: set[Lane] = set()
    while heads:
        _, queue, lane, backlog = heapq.heappop(heads)
        job = queue[-1]
        candidates = with_gpus if job.shape.gpus else running
        if not candidates:
            continue
        found = _best_share(state, job, candidates, lane if lane in blocked else None)
        if not found:
            if lane not in blocked and _reserve(state, lane, job, running):
                blocked.add(lane)
            job, found = _longest_that_fits(state, queue, candidates, lane if lane in blocked else None)
        if found:
            lane.remove(job)
            start(job, *found)
            with_gpus = [a for a in with_gpus if a.ledger.free_gpus or a.ledger.shared]
            if queue:
                heapq.heappush(heads, (order(queue[-1], backlog), queue, lane, backlog))


def _follow_plan(state: State, allocation: Allocation, start: Callable[[Job, Allocation, Share], None]) -> None:
    """A new allocation first takes the jobs that it was sized for, which end at about the same time."""
    lane = state.lane(allocation.venue)
    first = max((queue[-1].priority for queue in lane.queues.values()), default=0)
    for job in allocation.sized_for:
        if job.priority >= first and lane.has(job) and (found := _best_share(state, job, [allocation], None)):
            lane.remove(job)
            start(job, *found)


def _longest_that_fits(
    state: State, queue: list[Job], candidates: list[Allocation], behind: Lane | None
) -> tuple[Job, tuple[Allocation, Share] | None]:
    """The queue's first job has no place, but a shorter one may fit the time that is left."""
    if queue[0].path >= queue[-1].path or not _best_share(state, queue[0], candidates, behind):
        return queue[0], None
    index = bisect.bisect(queue, False, lo=1, key=lambda job: not _best_share(state, job, candidates, behind))
    return queue[index - 1], _best_share(state, queue[index - 1], candidates, behind)


def _best_share(
    state: State, job: Job, candidates: list[Allocation], behind: Lane | None
) -> tuple[Allocation, Share] | None:
    """The fullest allocation that will do, so that the emptier ones drain and can be released."""
    options = []
    for allocation in candidates:
        share = allocation.ledger.find(job.shape, job.request.route)
        if share is None or not admits(state, allocation, job):
            continue
        reserved = behind.reservation if behind else None
        if reserved and reserved.allocation is allocation and state.now + state.expected(job) > reserved.start_by:
            continue
        if not job.shape.gpus and not leaves_gpus_usable(state, allocation, share):
            continue
        options.append((allocation, share))
    if len(options) < 2:
        return options[0] if options else None
    expected = state.expected(job)

    def cost(option: tuple[Allocation, Share]) -> tuple[bool, float, int, int]:
        allocation, share = option
        prolonged = max(0.0, expected - state.busy_for(allocation)) * (allocation.width - job.shape.width)
        # Differences of a few per cent are noise in the estimates.
        waste = round(4 * prolonged / max(expected, 1))
        return not share.occupants, waste, allocation.ledger.free_gpus, allocation.ledger.free_cpus

    return min(options, key=cost)


def leaves_gpus_usable(state: State, allocation: Allocation, share: Share) -> bool:
    if not allocation.for_gpus or state.policy.gpu_jobs_first_cpu_free:
        return True
    if not allocation.jobs and allocation.stage is Stage.RUNNING and not state.lane(allocation.venue).queues:
        return True  # no GPU job is ready that it could delay
    kept = kept_for_each_gpu(state, allocation)
    return all(
        node.free.minus(part).holds(Size(0, kept.cpus * node.free.gpus, kept.mem_mb * node.free.gpus))
        for node, part in zip(share.nodes, share.shape.parts, strict=True)
    )


def _reserve(state: State, lane: Lane, job: Job, running: list[Allocation]) -> bool:
    """Set aside the allocation that will have room for the lane's first job soonest."""
    reserved = lane.reservation
    if reserved and reserved.job is job and admits(state, reserved.allocation, job):
        return True
    lane.reservation = None
    if len(lane.queues) == 1 and len(state.lanes) == 1:
        return False  # nothing narrower could take its place
    hosts = [a for a in running if a.jobs and a.ledger.could_hold(job.shape, job.request.route)]
    for wait, _, host in sorted((_time_until_room(state, a, job), a.number, a) for a in hosts):
        if wait > 0 and admits(state, host, job):
            lane.reservation = Reservation(job, host, state.now + wait)
            return True
    return False


def _time_until_room(state: State, allocation: Allocation, job: Job) -> float:
    free = {node: node.free for node in allocation.ledger.nodes if node.suits(job.request.route)}
    ends: dict[Share, float] = {}
    for other in allocation.jobs.values():
        assert other.share
        ends[other.share] = max(ends.get(other.share, 1e-3), state.time_left(other))
    wait = 0.0
    for share in sorted(ends, key=ends.__getitem__):
        if match(job.shape, [(room, node) for node, room in free.items()]):
            break
        wait = ends[share]
        for node, part in zip(share.nodes, share.shape.parts, strict=True):
            if node in free:
                free[node] = free[node].plus(part)
    return wait
