"""The policy's face: what to start, and then what to request and give back."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from snakemake_gpu_executor.model.allocation import BEFORE_START, Allocation, Stage
from snakemake_gpu_executor.planner import cost, fallback, starting
from snakemake_gpu_executor.planner.caps import within_caps
from snakemake_gpu_executor.planner.choosing import choose
from snakemake_gpu_executor.planner.claims import Story
from snakemake_gpu_executor.planner.drafts import Offer
from snakemake_gpu_executor.planner.future import Future
from snakemake_gpu_executor.planner.play import Play
from snakemake_gpu_executor.planner.snapshot import Order, Plan, Snapshot
from snakemake_gpu_executor.planner.trial import REVIEWS, Trial

REST = 0.01  # for each job in a plan, so that planning takes a small part of one core
# Its place in the queue makes up for a request that should wait this many times as long as a new one.
PLACE = 1.25
HANDOVER = 2.0  # for Snakemake to hand over a job that has just become ready


def decide(snapshot: Snapshot) -> Plan:
    if starts := starting.starts(snapshot):
        return Plan(starts)
    if not snapshot.review:
        return Plan()
    if snapshot.config.is_single_allocation:
        return fallback.in_place(snapshot)
    if _is_settled(snapshot):
        return Plan()
    choice = choose(Future(snapshot))
    trial = choice.best
    orders = [trial.order(stories, choice.why) for stories in trial.due]
    unwanted = [(allocation, "one of another shape will do better") for allocation in trial.without]
    review_in = math.inf
    if snapshot.waiting or any(a.stage in BEFORE_START for a in snapshot.allocations):
        review_in = trial.totals.finish / REVIEWS
    if waits := [
        lead for job_class in snapshot.coming if not job_class.is_local and (lead := cost.lead(snapshot, job_class))
    ]:
        review_in = min(review_in, max(trial.next_request_in() / 2, min(waits) / REVIEWS), trial.totals.finish / 2)
    releases = []
    for allocation, stories in trial.fates():
        if allocation.stage is not Stage.RUNNING:
            if all(math.isinf(story.claimed_at) and not story.worked for story in stories):
                unwanted.append((allocation, "no job will need it soon"))
        elif not (allocation.jobs or allocation.outdated):  # no job was let in while it was in doubt
            if hold := _hold(trial, allocation, stories):
                review_in = min(review_in, hold)
            else:
                releases.append((allocation, "no job will need it soon"))
    for allocation, reason in unwanted:
        if twin := next((order for order in orders if _is_as_good(allocation, order)), None):
            orders.remove(twin)
        else:
            releases.append((allocation, reason))
    orders = list(within_caps(snapshot, [*orders, *_feelers(snapshot, orders)]))
    return Plan(
        (), orders, releases, trial.plays[0].binding, choice.widths, max(review_in, 1), len(trial.future.seconds) * REST
    )


def _feelers(snapshot: Snapshot, orders: Sequence[Order]) -> Iterator[Order]:
    """Only a request that waits behind an inferred limit can find that it has risen."""
    asking = {order.nodeset for order in orders} | {a.nodeset for a in snapshot.allocations if a.stage in BEFORE_START}
    for job_class in snapshot.waiting:
        if snapshot.queues[job_class.nodeset].is_inferred and job_class.nodeset not in asking:
            asking.add(job_class.nodeset)
            yield fallback.order_for(snapshot, job_class, "It starts as soon as your limits allow one more job.")


def _is_as_good(allocation: Allocation, order: Order) -> bool:
    is_alike = allocation.spec == replace(order.spec, walltime=allocation.spec.walltime)
    return (
        is_alike and Counter(allocation.sized_for) == Counter(order.sized_for) and allocation.bulk < PLACE * order.bulk
    )


def _is_settled(snapshot: Snapshot) -> bool:
    """Whether every waiting job has its request, every allocation its jobs, and nothing is worth asking ahead for."""
    requested = Counter(
        k for a in snapshot.allocations if a.stage in BEFORE_START and a.takes_work for k in a.sized_for
    )
    return (
        requested == Counter({job_class: len(jobs) for job_class, jobs in snapshot.waiting.items()})
        and not any(a.outdated or (a.stage is Stage.RUNNING and not a.jobs) for a in snapshot.allocations)
        and not any(cost.lead(snapshot, job_class) for job_class in snapshot.coming if not job_class.is_local)
    )


def _hold(trial: Trial, allocation: Allocation, stories: Sequence[Story]) -> float:
    """For how much longer an empty allocation should wait: as long as pays best over the samples."""
    snapshot, room = trial.future.snapshot, stories[0].room
    idle = snapshot.now - allocation.empty_since
    gain, most = cost.worthwhile_hold(snapshot, room), cost.longest_hold(snapshot, room.nodeset) - idle
    # Limits count across node sets, which the plays do not know: this one may be what keeps the others out.
    if any(
        snapshot.queues[job_class.nodeset].is_at_limit
        for job_class in snapshot.waiting
        if job_class.nodeset is not room.nodeset
    ):
        most = min(most, HANDOVER - idle)
    uses = [
        snapshot.now if snapshot.dag_is_changing else min(story.first_start, play.checkpoint_at)
        for story, play in zip(stories, trial.plays, strict=True)
    ]
    # A job that was due at once and has not come is probably as late again.
    waits = [max(use - snapshot.now, min(idle, most), 0.5) for use in uses]

    def profit(hold: float) -> float:
        return fmean(gain - wait if wait <= hold else -hold for wait in waits)

    best = max((wait for wait in waits if wait <= most), key=profit, default=0.0)
    return best if best and profit(best) > 0 else 0.0


class Forecast(NamedTuple):
    """In seconds from now, over the samples."""

    earliest: float
    latest: float
    is_partial: bool  # a checkpoint hides further jobs, or they lie beyond what a plan looks at


def forecast(snapshot: Snapshot) -> Forecast:
    future = Future(snapshot)
    offers = {nodeset: Offer(width=queue.width) for nodeset, queue in snapshot.queues.items()}
    ends = [Play(future, sample, offers).run().finish for sample in range(future.samples)]
    dag_nodes = snapshot.dag_nodes.values()
    is_partial = any(
        dag_node.checkpoint or (dag_node.unmet and dag_node not in future.coming) for dag_node in dag_nodes
    )
    return Forecast(min(ends), max(ends), is_partial or snapshot.dag_is_changing)
