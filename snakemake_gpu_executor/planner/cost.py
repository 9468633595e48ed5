"""The one cost, in GPU-seconds: what is billed, a price on finishing later, and a price for each allocation.

`total` is that cost for a whole run. The others are what a single step adds to it.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from snakemake_gpu_executor.model.allocation import TIME_FLOOR
from snakemake_gpu_executor.model.config import Prices
from snakemake_gpu_executor.model.job import JobClass
from snakemake_gpu_executor.model.limits import Amounts
from snakemake_gpu_executor.model.shapes import NodeSet
from snakemake_gpu_executor.model.shapes import gpu_equivalents as worth_of
from snakemake_gpu_executor.planner.simulated_allocation import EPSILON, NOTHING, SimulatedAllocation
from snakemake_gpu_executor.planner.snapshot import Snapshot

START_UP = 10.0
# However long the run, doing without nearly all of its allocations is worth this part of the bill.
TIDINESS = 0.005
# Being later or dearer than one allocation for each job breaks our word, so it costs this many times more.
BREACH = 40
# Estimates err, so a job that waits may delay the run even where they say not. This part of its wait counts.
DOUBT = 0.25
# A single start may cost more than a new allocation only if it buys clearly more in time.
CLEARLY = 4
NOISE = 0.01  # of an estimated end
PROBABLY = 0.5


class Totals(NamedTuple):
    """What a plan comes to."""

    billed: float
    worked: float
    allocations: float
    finish: float  # seconds from now
    waited: float  # by jobs, each up to its own length, times their worth


@dataclass(slots=True)
class Load:
    """A node set's jobs that are ready and have not started, and its running allocations."""

    work: float = 0.0
    gpu_equivalents: float = 0.0
    held: float = 0.0
    width: int = 0
    allocations: int = 0
    needs: Amounts = NOTHING  # of all its jobs together, started or not

    def filling(self, room: Amounts) -> float:
        """The worth of the usual jobs that so much room holds."""
        needs = self.needs
        return worth_of(*needs) * max(min(have / need for have, need in zip(room, needs, strict=True) if need), 0)


def allocation_price(plain: Totals, prices: Prices) -> float:
    return prices.allocation + TIDINESS * plain.worked / max(plain.allocations, 1)


def total(snapshot: Snapshot, plan: Totals, plain: Totals) -> float:
    """`plain` is the plan to beat: allocations one job wide, and reused."""
    prices, pace = snapshot.config.prices, plain.worked / max(plain.finish, 1)
    tolerated = NOISE * plain.finish + min(2 * START_UP, 5 * NOISE * plain.finish)
    lateness = plan.finish + BREACH * max(plan.finish - plain.finish - tolerated, 0)
    counted = any(has_job_limit(snapshot, nodeset) for nodeset in snapshot.queues if nodeset.node.gpus)
    haste = max(prices.haste, counted * prices.counted_haste) * (pace * lateness + DOUBT * plan.waited)
    fees = (plan.allocations - plain.allocations) * allocation_price(plain, prices)
    breach = max(plan.billed + min(fees, 0) - (1 + prices.excess) * plain.billed, 0)
    return plan.billed + fees + haste + (not counted) * BREACH * breach


def of_queueing(snapshot: Snapshot, nodeset: NodeSet, gpu_equivalents: float) -> float:
    """What it costs to get a new allocation for jobs that are ready."""
    prices = snapshot.config.prices
    return prices.allocation + prices.haste * gpu_equivalents * snapshot.queues[nodeset].wait.mean


def lead(snapshot: Snapshot, job_class: JobClass) -> float:
    """How long before a job is ready to ask for its allocation. Half of those come too early, and are lost."""
    prices, wait = snapshot.config.prices, snapshot.queues[job_class.nodeset].wait.median
    return wait if prices.haste * job_class.shape.gpu_equivalents * wait > 2 * prices.allocation else 0.0


def longest_hold(snapshot: Snapshot, nodeset: NodeSet) -> float:
    config = snapshot.config
    usual = min(max(2 * snapshot.queues[nodeset].wait.mean, 30), config.prices.longest_hold)
    # Even with a timeout of zero, Snakemake gets a moment to hand over the next job.
    return max(usual if config.idle_timeout is None else config.idle_timeout, 1)


def worthwhile_hold(snapshot: Snapshot, room: SimulatedAllocation) -> float:
    """For how long an empty allocation can wait for a job before a new one would have been cheaper."""
    if snapshot.config.idle_timeout is not None:
        return math.inf
    return max(of_queueing(snapshot, room.nodeset, room.gpu_equivalents) / room.gpu_equivalents, 1)


def has_job_limit(snapshot: Snapshot, nodeset: NodeSet) -> bool:
    """Whether the number of allocations is limited, so that only width buys more GPUs."""
    return snapshot.queues[nodeset].max_jobs < math.inf or bool(nodeset.node.gpus and snapshot.config.max_allocations)


def min_time(job_class: JobClass, room: SimulatedAllocation) -> float:
    """The time that an allocation must have left for a job to start in it.

    That is the job's declared runtime. If it declares none, or over nine tenths of the longest that the site grants,
    no allocation could serve a second such job, so nine tenths of the longest will do.
    """
    if not job_class.runtime:
        return TIME_FLOOR * min(job_class.limit, room.default_time)
    longest = max(min(job_class.nodeset.max_time, job_class.nodeset.limits.seconds or math.inf), job_class.runtime)
    return min(job_class.runtime, TIME_FLOOR * longest)


def of_starting(
    snapshot: Snapshot, now: float, job_class: JobClass, room: SimulatedAllocation, load: Load, wider: float | None
) -> float:
    """What a job costs here more than in a new allocation; infinite if it must not start here.

    With the limit on allocations reached, `wider` is what this one could be exchanged for.
    """
    runtime, left = snapshot.runtimes[job_class], room.ends_at - now - START_UP
    if left < min_time(job_class, room):
        return math.inf
    risk = 0.0 if left >= job_class.limit else 1.0 if job_class.needs_full_time else runtime.exceeds(left)
    if risk >= PROBABLY:
        return math.inf
    prices, queue = snapshot.config.prices, snapshot.queues[job_class.nodeset]
    haste = max(prices.haste, (wider is not None) * prices.counted_haste)
    gpu_equivalents, seconds = job_class.shape.gpu_equivalents, runtime.mean
    busy = max(max(room.running.values(), default=now) - now, 0)
    # By how much it outlasts its neighbours: between what certain lengths would give, and what exponential ones.
    span = max(min(seconds, left), EPSILON)
    prolonged = (1 - runtime.spread) * max(span - busy, 0) + runtime.spread * span * span / (span + busy)
    other_work, other_worth = (
        max(load.work - gpu_equivalents * seconds, 0),
        max(load.gpu_equivalents - gpu_equivalents, 0),
    )

    def filled(spare: float, span: float) -> float:
        """The work that other ready jobs would do meanwhile in so much spare room."""
        if spare < EPSILON or other_worth < EPSILON:
            return 0.0
        return min(
            spare * span, other_work * min(max(spare / other_worth, room.gpu_equivalents / max(load.held, EPSILON)), 1)
        )

    def beside_it(size: Amounts) -> float:
        need = job_class.shape.need
        return load.filling((size[0] - need[0], size[1] - need[1], size[2] - need[2]))

    spare = beside_it(room.size) if room.gpu_equivalents > gpu_equivalents + EPSILON else 0.0
    alone = max(job_class.nodeset.min_gpu_equivalents, gpu_equivalents)
    if room.has_long_idle_gpu and wider is None and alone < room.size[0] > min(spare, other_worth) + gpu_equivalents:
        return math.inf
    apart = alone * seconds + prices.allocation
    if alone > gpu_equivalents:
        apart -= filled(
            min(
                alone - gpu_equivalents,
                job_class.nodeset.min_nodes * (beside_it(job_class.nodeset.node) + gpu_equivalents) - gpu_equivalents,
            ),
            seconds,
        )
    extra, wait = room.gpu_equivalents * prolonged - filled(spare, prolonged) - apart, queue.wait.mean
    # A job that is cut off is a long one, and starts again from nothing.
    extra += risk and risk * (apart + room.gpu_equivalents * max(left - max(busy, seconds), 0))
    if wider is not None:  # the new one cannot start until this one ends
        extra += haste * filled(wider - gpu_equivalents, prolonged) - haste * filled(
            min(spare, wider - gpu_equivalents), prolonged
        )
        wait += min(busy, seconds)
    elif busy and load.width + job_class.shape.width > queue.max_width:  # nor until one of ours does
        wait += min(busy, seconds) / max(load.allocations, 1)
    else:
        extra += CLEARLY * max(extra - prices.excess * apart, 0)
    if risk:
        again = (left + min(job_class.limit, 3 * left)) / 2
        late = (
            left
            + queue.wait.mean
            + again
            - max(wait - queue.wait.mean + again, load.work / max(load.held, gpu_equivalents))
        )
        pace = load.held if wider is None else load.allocations * gpu_equivalents  # of the plan to beat
        extra += risk * haste * (gpu_equivalents * (left + wait) + pace * max(late, 0))
    return extra - haste * gpu_equivalents * wait
