"""The one cost, in GPU-seconds: what is billed, a price on finishing later, and a price for each allocation.

`total` is that cost for a whole run. The others are what a single step adds to it.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from snakemake_gpu_executor.model.allocation import TIME_FLOOR
from snakemake_gpu_executor.model.job import Kind
from snakemake_gpu_executor.model.limits import Amounts
from snakemake_gpu_executor.model.shapes import NodeSet
from snakemake_gpu_executor.model.shapes import worth as worth_of
from snakemake_gpu_executor.model.terms import Prices
from snakemake_gpu_executor.policy.room import CRUMB, NOTHING, Room
from snakemake_gpu_executor.policy.snapshot import Snapshot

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
    worth: float = 0.0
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
    prices, pace = snapshot.terms.prices, plain.worked / max(plain.finish, 1)
    tolerated = NOISE * plain.finish + min(2 * START_UP, 5 * NOISE * plain.finish)
    lateness = plan.finish + BREACH * max(plan.finish - plain.finish - tolerated, 0)
    counted = any(is_counted(snapshot, nodeset) for nodeset in snapshot.queues if nodeset.node.gpus)
    haste = max(prices.haste, counted * prices.counted_haste) * (pace * lateness + DOUBT * plan.waited)
    fees = (plan.allocations - plain.allocations) * allocation_price(plain, prices)
    breach = max(plan.billed + min(fees, 0) - (1 + prices.excess) * plain.billed, 0)
    return plan.billed + fees + haste + (not counted) * BREACH * breach


def of_queueing(snapshot: Snapshot, nodeset: NodeSet, worth: float) -> float:
    """What it costs to get a new allocation for jobs that are ready."""
    prices = snapshot.terms.prices
    return prices.allocation + prices.haste * worth * snapshot.queues[nodeset].wait.mean


def lead(snapshot: Snapshot, kind: Kind) -> float:
    """How long before a job is ready to ask for its allocation. Half of those come too early, and are lost."""
    prices, wait = snapshot.terms.prices, snapshot.queues[kind.nodeset].wait.median
    return wait if prices.haste * kind.shape.worth * wait > 2 * prices.allocation else 0.0


def longest_hold(snapshot: Snapshot, nodeset: NodeSet) -> float:
    terms = snapshot.terms
    usual = min(max(2 * snapshot.queues[nodeset].wait.mean, 30), terms.prices.longest_hold)
    # Even with a timeout of zero, Snakemake gets a moment to hand over the next job.
    return max(usual if terms.idle_timeout is None else terms.idle_timeout, 1)


def worthwhile_hold(snapshot: Snapshot, room: Room) -> float:
    """For how long an empty allocation can wait for a job before a new one would have been cheaper."""
    if snapshot.terms.idle_timeout is not None:
        return math.inf
    return max(of_queueing(snapshot, room.nodeset, room.worth) / room.worth, 1)


def is_counted(snapshot: Snapshot, nodeset: NodeSet) -> bool:
    """Whether the number of allocations is limited, so that only width buys more GPUs."""
    return snapshot.queues[nodeset].most_jobs < math.inf or bool(nodeset.node.gpus and snapshot.terms.max_allocations)


def min_time(kind: Kind, room: Room) -> float:
    """The time that an allocation must have left for a job to start in it.

    That is the job's declared runtime. If it declares none, or over nine tenths of the longest that the site grants,
    no allocation could serve a second such job, so nine tenths of the longest will do.
    """
    if not kind.runtime:
        return TIME_FLOOR * min(kind.limit, room.default_time)
    longest = max(min(kind.nodeset.max_time, kind.nodeset.limits.seconds or math.inf), kind.runtime)
    return min(kind.runtime, TIME_FLOOR * longest)


def of_starting(snapshot: Snapshot, now: float, kind: Kind, room: Room, load: Load, wider: float | None) -> float:
    """What a job costs here more than in a new allocation; infinite if it must not start here.

    With the limit on allocations reached, `wider` is what this one could be exchanged for.
    """
    runtime, left = snapshot.runtimes[kind], room.ends_at - now - START_UP
    if left < min_time(kind, room):
        return math.inf
    risk = 0.0 if left >= kind.limit else 1.0 if kind.needs_full_time else runtime.exceeds(left)
    if risk >= PROBABLY:
        return math.inf
    prices, queue = snapshot.terms.prices, snapshot.queues[kind.nodeset]
    haste = max(prices.haste, (wider is not None) * prices.counted_haste)
    worth, seconds = kind.shape.worth, runtime.mean
    busy = max(max(room.running.values(), default=now) - now, 0)
    # By how much it outlasts its neighbours: between what certain lengths would give, and what exponential ones.
    span = max(min(seconds, left), CRUMB)
    prolonged = (1 - runtime.spread) * max(span - busy, 0) + runtime.spread * span * span / (span + busy)
    other_work, other_worth = max(load.work - worth * seconds, 0), max(load.worth - worth, 0)

    def filled(spare: float, span: float) -> float:
        """The work that other ready jobs would do meanwhile in so much spare room."""
        if spare < CRUMB or other_worth < CRUMB:
            return 0.0
        return min(spare * span, other_work * min(max(spare / other_worth, room.worth / max(load.held, CRUMB)), 1))

    def beside_it(size: Amounts) -> float:
        need = kind.shape.need
        return load.filling((size[0] - need[0], size[1] - need[1], size[2] - need[2]))

    spare = beside_it(room.size) if room.worth > worth + CRUMB else 0.0
    alone = max(kind.nodeset.least_worth, worth)
    if room.is_neglected and wider is None and alone < room.size[0] > min(spare, other_worth) + worth:
        return math.inf
    apart = alone * seconds + prices.allocation
    if alone > worth:
        apart -= filled(
            min(alone - worth, kind.nodeset.min_nodes * (beside_it(kind.nodeset.node) + worth) - worth), seconds
        )
    extra, wait = room.worth * prolonged - filled(spare, prolonged) - apart, queue.wait.mean
    # A job that is cut off is a long one, and starts again from nothing.
    extra += risk and risk * (apart + room.worth * max(left - max(busy, seconds), 0))
    if wider is not None:  # the new one cannot start until this one ends
        extra += haste * filled(wider - worth, prolonged) - haste * filled(min(spare, wider - worth), prolonged)
        wait += min(busy, seconds)
    elif busy and load.width + kind.shape.width > queue.most_width:  # nor until one of ours does
        wait += min(busy, seconds) / max(load.allocations, 1)
    else:
        extra += CLEARLY * max(extra - prices.excess * apart, 0)
    if risk:
        again = (left + min(kind.limit, 3 * left)) / 2
        late = left + queue.wait.mean + again - max(wait - queue.wait.mean + again, load.work / max(load.held, worth))
        pace = load.held if wider is None else load.allocations * worth  # of the plan to beat
        extra += risk * haste * (worth * (left + wait) + pace * max(late, 0))
    return extra - haste * worth * wait
