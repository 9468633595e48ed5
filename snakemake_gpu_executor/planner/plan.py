"""The planner's entry point: what to start, what to request and what to give back."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from snakemake_gpu_executor.model.allocation import BEFORE_START, Allocation, Stage
from snakemake_gpu_executor.model.job import DagNode, JobClass
from snakemake_gpu_executor.planner import caps, cost, fallback, outlook, placement, requests, spares, warmth
from snakemake_gpu_executor.planner.snapshot import Order, Plan, Snapshot

# The seconds of pause after a review for each job that it looked at, so that planning takes a small part of one core.
REST_PER_JOB = 0.01

# Time that passes is news too, so there are about this many reviews in one queue wait or in one job's runtime.
REVIEWS = 8
# They are at least so many seconds apart, and so many for each job that they look at.
MIN_REVIEW_INTERVAL = 10.0
INTERVAL_PER_JOB = 0.5

# A pending request is replaced by one for the same jobs only if it should wait this many times as long,
# and has not yet had its place in the queue for these seconds.
MAX_WAIT_RATIO = 1.25
MAX_AGE_TO_REPLACE = 300.0

# The seconds that Snakemake is given to hand over a job that has just become ready.
HANDOVER_SECONDS = 2.0

_NOT_NEEDED = "no job will need it soon"
_WRONG_SHAPE = "one of another size suits the jobs better"


def decide(snapshot: Snapshot) -> Plan:
    """Return a job to start. If there is none and a review is wanted, return what to request and give back."""
    start = placement.next_start(snapshot)
    if start:
        return Plan(start=start)
    waits = {job_class: warmth.wait_for_warm(snapshot, job_class) for job_class in snapshot.waiting}
    recheck_in = max(min(filter(None, waits.values()), default=math.inf), 1)
    if not snapshot.review:
        return Plan(recheck_in=recheck_in)
    if any(waits.values()):  # These jobs need no allocation of their own.
        others = {job_class: jobs for job_class, jobs in snapshot.waiting.items() if not waits[job_class]}
        snapshot = replace(snapshot, waiting=others)
    plan = fallback.in_place(snapshot) if snapshot.config.is_single_allocation else _review(snapshot)
    return replace(plan, recheck_in=recheck_in)


def _review(snapshot: Snapshot) -> Plan:
    """Match the jobs that want an allocation with those that there are, and release or order for what is left."""
    widths = {nodeset: requests.planned_width(snapshot, nodeset) for nodeset in snapshot.queues}
    pending = [request for request in snapshot.allocations if request.stage in BEFORE_START and request.takes_work]
    # These were made before a limit or other users came to light, or for another width. They are planned anew.
    doubtful = [
        request
        for request in pending
        if request.outdated or widths[request.nodeset] != snapshot.queues[request.nodeset].width
    ]
    queues = {nodeset: replace(queue, width=widths[nodeset]) for nodeset, queue in snapshot.queues.items()}
    snapshot = replace(snapshot, queues=queues)

    ready_in = outlook.ready_in(snapshot)
    releases = dict.fromkeys(doubtful, _WRONG_SHAPE)
    timers = []
    for allocation in snapshot.allocations:
        if allocation.stage is not Stage.RUNNING or allocation.jobs or not allocation.takes_work:
            continue
        if allocation.outdated:  # It is empty only because no job was let in before this review.
            if placement.is_too_narrow(snapshot, allocation):
                releases[allocation] = _WRONG_SHAPE
        elif (seconds := _hold(snapshot, allocation, ready_in)) > 0:
            timers.append(seconds)
        else:
            releases[allocation] = _NOT_NEEDED

    in_sight = outlook.MAX_JOBS_IN_SIGHT + sum(len(request.sized_for) for request in pending)
    waiting = [job.job_class for job in snapshot.first_waiting(in_sight)]
    leads = {job_class: cost.lead(snapshot, job_class) for job_class in snapshot.coming}
    due, nearly_due = outlook.asked_ahead(snapshot, ready_in, leads)
    kept = [request for request in pending if request not in releases]
    lacking, unused = _match(snapshot, kept, spares.with_spares(snapshot, waiting + due, kept))
    _, unused = _match(snapshot, unused, spares.with_spares(snapshot, nearly_due, unused))
    releases |= dict.fromkeys(unused, _NOT_NEEDED)

    live = [one for one in snapshot.allocations if (one.takes_work or one.jobs) and one not in releases]
    orders = requests.orders(snapshot, [job_class for job_class in lacking if job_class.shape.gpus], live)
    # CPU jobs may find room beside the GPU jobs.
    cpu_jobs = [job_class for job_class in lacking if not job_class.shape.gpus]
    orders += requests.orders(snapshot, _match(snapshot, [order.as_request() for order in orders], cpu_jobs)[0], live)
    for request in doubtful:
        if same := next((order for order in orders if _is_as_good(snapshot, request, order)), None):
            orders.remove(same)
            del releases[request]
    allowed, binding = caps.within_caps(snapshot, orders)

    periods = [*filter(None, leads.values()), *(snapshot.expected[job_class].mean for job_class in set(waiting))]
    timers += [max(period / REVIEWS, MIN_REVIEW_INTERVAL, INTERVAL_PER_JOB * len(waiting)) for period in periods]
    nodesets = {request.nodeset for request in kept} | {order.nodeset for order in allowed}
    if snapshot.choices and not all(snapshot.queues[nodeset].is_slow for nodeset in nodesets):
        timers.append(MIN_REVIEW_INTERVAL)  # A request that has not started by then may need a spare one.
    return Plan(
        orders=allowed,
        releases=list(releases.items()),
        binding=binding,
        widths=widths,
        review_in=max(min(timers, default=math.inf), 1),
        rest=REST_PER_JOB * len(waiting),
    )


def _hold(snapshot: Snapshot, allocation: Allocation, ready_in: dict[DagNode, float]) -> float:
    """Return for how many more seconds an empty allocation waits. The job that it waits for leaves `ready_in`."""
    idle_for = snapshot.now - allocation.empty_since
    longest = cost.longest_hold(snapshot, allocation)
    # The allocation may be what keeps waiting jobs out, even those of another node set.
    if any(snapshot.is_capped or snapshot.queues[job_class.nodeset].is_at_limit for job_class in snapshot.waiting):
        longest = min(longest, HANDOVER_SECONDS)
    left = min(longest - idle_for, snapshot.config.max_idle_wait - allocation.gpu_idle_for(snapshot.now))
    for dag_node, seconds in ready_in.items():
        # A job that was due at once and has not come is probably as late again.
        due_in = seconds or idle_for
        may_wait = min(left, HANDOVER_SECONDS - idle_for) if _needs_no_gpu_of(allocation, dag_node) else left
        if due_in <= may_wait and (dag_node.checkpoint or _would_take(snapshot, allocation, dag_node.job_class)):
            if not dag_node.checkpoint:  # A checkpoint may bring any number of jobs.
                del ready_in[dag_node]
            return min(max(due_in, 1), may_wait)
    return left if snapshot.dag_is_changing else 0.0


def _needs_no_gpu_of(allocation: Allocation, dag_node: DagNode) -> bool:
    """Return whether the allocation has GPUs, and the job could do without them in an allocation of its own."""
    job_class = dag_node.job_class
    may_cost_gpus = job_class.shape.gpus or job_class.nodeset.whole_nodes or dag_node.checkpoint
    return allocation.for_gpus and not may_cost_gpus


def _would_take(snapshot: Snapshot, allocation: Allocation, job_class: JobClass) -> bool:
    place = placement.place_in(snapshot, allocation, job_class)
    return place is not None and placement.would_take(snapshot, allocation, place)


def _match(
    snapshot: Snapshot, pending: Sequence[Allocation], jobs: Sequence[JobClass]
) -> tuple[list[JobClass], list[Allocation]]:
    """Give the jobs places in the pending requests. Return the jobs that find none, and the requests that get none."""
    wanted = Counter(job_class.footprint for job_class in jobs)
    lacking = wanted.copy()
    ledgers = {request: request.ledger.copy() for request in pending}

    def place(request: Allocation, job_class: JobClass) -> bool:
        if lacking[job_class.footprint] and ledgers[request].place(job_class.shape, job_class.nodeset.options):
            lacking[job_class.footprint] -= 1
            return True
        return False

    # Each request first gets the jobs that it was sized for, and then others that it would take.
    for request in pending:
        for job_class in request.sized_for:
            place(request, job_class)
    others = {job_class.footprint: job_class for job_class in jobs if lacking[job_class.footprint]}
    with_space = (request for request in pending if ledgers[request].has_space and not request.nodeset.solo)
    for request, job_class in itertools.product(with_space, others.values()):
        # A job waits in another queue's request only where it would otherwise pay for a whole node.
        may_wait_here = job_class.nodeset is request.nodeset or job_class.nodeset.whole_nodes
        while may_wait_here and placement.would_take(snapshot, request, job_class) and place(request, job_class):
            pass
    unused = [request for request in pending if ledgers[request].free == request.ledger.total]
    return requests.without(jobs, wanted - lacking), unused


def _is_as_good(snapshot: Snapshot, request: Allocation, order: Order) -> bool:
    """Return whether a pending request is for the same jobs as the order, and should start no later."""
    footprints = [{job_class.footprint for job_class in one.sized_for} for one in (request, order)]
    is_old = snapshot.now - request.stage_since > MAX_AGE_TO_REPLACE
    is_as_quick = is_old or request.wait_factor < MAX_WAIT_RATIO * order.wait_factor
    return is_as_quick and footprints[0] == footprints[1] and request.width == order.as_request().width
