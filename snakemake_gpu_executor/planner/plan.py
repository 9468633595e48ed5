"""The planner's entry points: what to start, request and give back, and when the run will end."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from snakemake_gpu_executor.model.allocation import BEFORE_START, Allocation, Stage
from snakemake_gpu_executor.planner import cost, fallback, list_scheduler
from snakemake_gpu_executor.planner.caps import within_caps
from snakemake_gpu_executor.planner.choosing import choose
from snakemake_gpu_executor.planner.claims import Story
from snakemake_gpu_executor.planner.future import Future
from snakemake_gpu_executor.planner.play import Play
from snakemake_gpu_executor.planner.proposals import AllocationClass
from snakemake_gpu_executor.planner.snapshot import Order, Plan, Snapshot
from snakemake_gpu_executor.planner.trial import REVIEWS, Trial

# The seconds of pause after a review for each job that it simulated, so that planning
# takes a small part of one core.
REST_PER_JOB = 0.01

# A pending request is kept in place of a like new one unless it should wait this many
# times as long. Its place in the queue makes up for that much.
MAX_BULK_RATIO = 1.25

# The seconds that Snakemake is given to hand over a job that has just become ready.
HANDOVER_SECONDS = 2.0

_NOT_NEEDED = "no job will need it soon"


def decide(snapshot: Snapshot) -> Plan:
    """Return the jobs to start. If there are none and a review is wanted, return what to request and give back."""
    if starts := list_scheduler.starts(snapshot):
        return Plan(starts=starts)
    if not snapshot.review:
        return Plan()
    if snapshot.config.is_single_allocation:
        return fallback.in_place(snapshot)
    if _is_settled(snapshot):
        return Plan()
    return _review(snapshot)


def _is_settled(snapshot: Snapshot) -> bool:
    """Return whether a search can be skipped.

    That is so if every waiting job has its request, every allocation has jobs, and nothing is worth asking ahead for.
    """
    requested = Counter[object]()
    for allocation in snapshot.allocations:
        is_empty = allocation.stage is Stage.RUNNING and not allocation.jobs
        if is_empty or allocation.outdated:
            return False
        if allocation.stage in BEFORE_START and allocation.takes_work:
            requested.update(allocation.sized_for)
    waiting = Counter[object]({job_class: len(jobs) for job_class, jobs in snapshot.waiting.items()})
    return requested == waiting and not any(_leads(snapshot))


def _leads(snapshot: Snapshot) -> Iterator[float]:
    """Yield how far ahead to ask, for each class of coming jobs where asking ahead pays."""
    for job_class in snapshot.coming:
        if job_class.is_local:
            continue
        if lead := cost.lead(snapshot, job_class):
            yield lead


def _review(snapshot: Snapshot) -> Plan:
    """Search for the cheapest plan, and return the part of it that must be done now."""
    choice = choose(Future(snapshot))
    trial = choice.best
    orders = [trial.order(stories, choice.why) for stories in trial.due]
    review_in = _next_review_in(snapshot, trial)

    releases = []
    withdrawn = [(allocation, "one of another shape will do better") for allocation in trial.without]
    for allocation, stories in trial.fates():
        if allocation.stage is not Stage.RUNNING:
            if all(math.isinf(story.claimed_at) and not story.worked for story in stories):
                withdrawn.append((allocation, _NOT_NEEDED))
        # An outdated allocation is empty only because no job was let in before this review.
        elif not allocation.jobs and not allocation.outdated:
            if idle_time := _time_to_stay_idle(trial, allocation, stories):
                review_in = min(review_in, idle_time)
            else:
                releases.append((allocation, _NOT_NEEDED))

    # Do not withdraw a request only to make nearly the same one again.
    for allocation, reason in withdrawn:
        equivalent = next((order for order in orders if _is_as_good(allocation, order)), None)
        if equivalent:
            orders.remove(equivalent)
        else:
            releases.append((allocation, reason))

    orders += _probe_orders(snapshot, orders)
    return Plan(
        orders=list(within_caps(snapshot, orders)),
        releases=releases,
        binding=trial.plays[0].binding,
        widths=choice.widths,
        review_in=max(review_in, 1),
        rest=len(trial.future.seconds) * REST_PER_JOB,
    )


def _next_review_in(snapshot: Snapshot, trial: Trial) -> float:
    """Return the seconds after which to plan again, even if nothing happens."""
    seconds_left = trial.totals.finish
    review_in = math.inf
    if snapshot.waiting or any(allocation.stage in BEFORE_START for allocation in snapshot.allocations):
        review_in = seconds_left / REVIEWS
    if leads := list(_leads(snapshot)):
        # Look again half way to the next request for a coming job, but only a few times in one queue wait.
        before_next_request = max(trial.next_request_in() / 2, min(leads) / REVIEWS)
        review_in = min(review_in, before_next_request, seconds_left / 2)
    return review_in


def _probe_orders(snapshot: Snapshot, orders: Sequence[Order]) -> list[Order]:
    """Return an order for one job in each node set that has an inferred limit and no request.

    Only a request that waits behind such a limit can find that the limit has risen.
    """
    with_request = {order.nodeset for order in orders}
    with_request |= {allocation.nodeset for allocation in snapshot.allocations if allocation.stage in BEFORE_START}
    probes = []
    for job_class in snapshot.waiting:
        nodeset = job_class.nodeset
        if snapshot.queues[nodeset].is_inferred and nodeset not in with_request:
            with_request.add(nodeset)
            why = "It starts as soon as your limits allow one more job."
            probes.append(fallback.order_for(snapshot, job_class, why))
    return probes


def _is_as_good(allocation: Allocation, order: Order) -> bool:
    """Return whether a pending request differs from the order only in a wall time that does not delay it much."""
    return (
        allocation.spec == replace(order.spec, walltime=allocation.spec.walltime)
        and Counter(allocation.sized_for) == Counter(order.sized_for)
        and allocation.wait_factor < MAX_BULK_RATIO * order.wait_factor
    )


def _time_to_stay_idle(trial: Trial, allocation: Allocation, stories: Sequence[Story]) -> float:
    """Return how much longer an empty allocation should wait for a job, or 0 to give it back.

    Each sample says when the next job would come. Waiting costs its length, and saves a
    new allocation in the samples whose job comes in time. The wait that gains most wins.
    """
    snapshot = trial.future.snapshot
    simulated = stories[0].room
    idle_so_far = snapshot.now - allocation.empty_since
    max_wait = cost.longest_hold(snapshot, simulated.nodeset) - idle_so_far
    # Limits count across node sets, which the simulations do not know. This
    # allocation may be what keeps another node set's jobs out.
    other_nodesets = (job_class.nodeset for job_class in snapshot.waiting if job_class.nodeset is not simulated.nodeset)
    if any(snapshot.queues[nodeset].is_at_limit for nodeset in other_nodesets):
        max_wait = min(max_wait, HANDOVER_SECONDS - idle_so_far)

    waits = []
    for story, play in zip(stories, trial.plays, strict=True):
        # A checkpoint may bring jobs that nobody knows of yet.
        needed_at = snapshot.now if snapshot.dag_is_changing else min(story.first_start, play.checkpoint_at)
        # A job that was due at once and has not come is probably as late again.
        waits.append(max(needed_at - snapshot.now, min(idle_so_far, max_wait), 0.5))

    saving = cost.worthwhile_hold(snapshot, simulated)

    def gain(timeout: float) -> float:
        return fmean(saving - wait if wait <= timeout else -timeout for wait in waits)

    best = max((wait for wait in waits if wait <= max_wait), key=gain, default=0.0)
    return best if best and gain(best) > 0 else 0.0


class Forecast(NamedTuple):
    """When the run will end in the shortest and in the longest sample, in seconds from now."""

    earliest: float
    latest: float
    is_partial: bool  # A checkpoint hides further jobs, or they lie beyond what a plan looks at.


def forecast(snapshot: Snapshot) -> Forecast:
    """Simulate the rest of the run with the widths of the latest plan, without a search."""
    future = Future(snapshot)
    classes = {nodeset: AllocationClass(width=queue.width) for nodeset, queue in snapshot.queues.items()}
    ends = [Play(future, sample, classes).run().finish for sample in range(future.samples)]
    has_unseen_jobs = any(
        dag_node.checkpoint or (dag_node.unmet and dag_node not in future.coming)
        for dag_node in snapshot.dag_nodes.values()
    )
    return Forecast(min(ends), max(ends), is_partial=has_unseen_jobs or snapshot.dag_is_changing)
