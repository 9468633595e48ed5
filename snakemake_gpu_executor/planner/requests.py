"""What to request for the jobs that lack an allocation: how many allocations, and for how long."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Sequence

from snakemake_gpu_executor.model.allocation import BEFORE_START, Allocation
from snakemake_gpu_executor.model.job import TIME_MARGIN, Footprint, JobClass
from snakemake_gpu_executor.model.shapes import EPSILON, NodeSet
from snakemake_gpu_executor.planner import grouping, outlook, placement, places, simulation
from snakemake_gpu_executor.planner.proposals import Proposal
from snakemake_gpu_executor.planner.snapshot import Order, Snapshot

# Among other users, a request asks for at most this many times what its first jobs need, since longer ones wait longer.
MAX_STRETCH_AMONG_OTHER_USERS = 1.8

# Beyond --gpu-linger, a request asks for up to these seconds more, so that a job that fails early can run in it again.
LINGER_MARGIN = 300.0

# With no other user in the way, what runs and what pends may come to this many times what may run at once.
ROUNDS_BEHIND_A_LIMIT = 2

# The seconds for which CPU jobs may wait for the spare cores of whole GPU nodes.
MAX_WAIT_FOR_SPARE_CORES = 300.0


def planned_width(snapshot: Snapshot, nodeset: NodeSet) -> int:
    """Return the width of new allocations where a limit on their number keeps jobs out, and elsewhere 1."""
    if math.isinf(snapshot.queues[nodeset].max_jobs):
        return 1
    unstarted = snapshot.unstarted(nodeset)
    running = sum(len(allocation.jobs) for allocation in snapshot.allocations if allocation.nodeset is nodeset)
    at_once = min(unstarted.total() + running, snapshot.config.max_jobs, snapshot.queues[nodeset].max_width)
    if not unstarted or nodeset.has_min_size or at_once <= snapshot.queues[nodeset].max_jobs:
        return 1
    if not all(snapshot.config.allows_idle_gpu(job_class.limit) for job_class in unstarted if job_class.shape.gpus):
        return 1
    if snapshot.keeps_widths:
        return snapshot.queues[nodeset].width
    return simulation.best_width(snapshot, nodeset, grouping.widths(snapshot, nodeset, unstarted))


def orders(snapshot: Snapshot, jobs: Sequence[JobClass], live: Sequence[Allocation]) -> list[Order]:
    """Return the orders for the jobs. `live` has the allocations that run, and the requests that stay."""
    found = []
    for nodeset in dict.fromkeys(job_class.nodeset for job_class in jobs):
        own = [job_class for job_class in jobs if job_class.nodeset is nodeset]
        if not snapshot.queues[nodeset].broken and not _spare_cores_will_do(snapshot, own, live):
            found += _QueueOrders(snapshot, nodeset, [one for one in live if one.nodeset is nodeset]).orders(own)
    return found


def enough_width(snapshot: Snapshot, jobs: Sequence[JobClass], live: Sequence[Allocation]) -> float:
    """Return the width with which all jobs should end by the time that the longest does.

    Only whole nodes are held to that, since their shares are billed whether or not short jobs follow each other there.
    """
    nodeset = jobs[0].nodeset
    # Under --jobs, each job that waits here would keep a withheld one from being handed over.
    if not nodeset.whole_nodes or any(job_class.nodeset is nodeset for job_class in snapshot.withheld):
        return math.inf

    # A job may be followed by more work than the longest one is, so that difference counts as its own time.
    tails = [
        task.tail
        for task, needed in outlook.jobs_in_sight(snapshot).items()
        if task.job_class.nodeset is nodeset and not needed
    ]
    longer_tail = max(tails, default=0) - min(tails, default=0)
    waiting = [(snapshot.expected[job].median + longer_tail, job.shape.weight) for job in jobs]
    hosted = [work for host in live for work in _work_left(snapshot, host)]
    lengths = sorted(seconds for seconds, _ in waiting + hosted)

    # A job that cannot follow even the shortest one in time needs a share of its own now.
    at_once = hosted + [(seconds, width) for seconds, width in waiting if lengths[0] + seconds > lengths[-1]]
    spread_evenly = sum(seconds * width for seconds, width in waiting + hosted) / lengths[-1]
    return max(spread_evenly, sum(width for _, width in at_once))


def _work_left(snapshot: Snapshot, host: Allocation) -> list[tuple[float, float]]:
    """Return the seconds left and the width of each job that runs in the host, or else that it was sized for."""
    ages = [(job.job_class, job.age(snapshot.now)) for job in host.jobs.values()]
    return [
        (snapshot.expected[job].quantile(0.5, age), job.shape.weight)
        for job, age in ages or [(job, 0) for job in host.sized_for]
    ]


def _spare_cores_will_do(snapshot: Snapshot, jobs: Sequence[JobClass], live: Sequence[Allocation]) -> bool:
    """Return whether CPU jobs that would pay for a whole node can soon follow those that run beside GPU jobs."""
    nodeset = jobs[0].nodeset
    if not nodeset.whole_nodes:
        return False
    running = sum(job.nodeset is nodeset for host in live if host.nodeset is not nodeset for job in host.jobs.values())
    seconds = sum(snapshot.observed[job_class].mean for job_class in jobs)
    return seconds < running * MAX_WAIT_FOR_SPARE_CORES


class _QueueOrders:
    """Works out the orders of one node set."""

    def __init__(self, snapshot: Snapshot, nodeset: NodeSet, live: list[Allocation]) -> None:
        self._snapshot = snapshot
        self._nodeset = nodeset
        self._queue = snapshot.queues[nodeset]
        self._live = live  # The new orders join these.
        # These jobs have no allocation yet, and may follow others in a new one.
        self._following = snapshot.unstarted(nodeset) - Counter(
            job_class for request in live if request.stage in BEFORE_START for job_class in request.sized_for
        )

    def orders(self, jobs: Sequence[JobClass]) -> list[Order]:
        """Return orders for the jobs that may run at once, and then for those that no allocation will reach."""
        max_width = self._queue.max_width
        first = self._order(jobs, 1, min(max_width, enough_width(self._snapshot, jobs, self._live)))
        rest = without(jobs, Counter(job_class.footprint for order in first for job_class in order.sized_for))
        if self._queue.crowded:  # Every job gets its request, since that gains priority while it waits.
            return first + self._order(rest, math.inf, max_width)
        return first + self._order(self._out_of_reach(rest), ROUNDS_BEHIND_A_LIMIT, max_width)

    def _out_of_reach(self, jobs: list[JobClass]) -> list[JobClass]:
        """Return the jobs that the live allocations cannot take, or not before their time is up."""
        snapshot = self._snapshot
        needed = self._queue.wait.mean + max((job_class.min_time() for job_class in set(jobs)), default=0)
        # A host's window is for how long it can start jobs once its first share is free.
        windows = {
            host: placement.time_left(snapshot, host) - needed - min(_work_left(snapshot, host), default=(0, 0))[0]
            for host in self._live
        }
        hosts = [
            host
            for host in self._live
            if windows[host] > 0 and host.takes_work and host.width >= self._queue.width and not self._nodeset.solo
        ]
        spare_work = sum(host.width * windows[host] for host in hosts)
        is_hosted = functools.cache(lambda job_class: any(placement.suits(snapshot, host, job_class) for host in hosts))
        found = []
        for job_class in jobs:
            if spare_work > 0 and is_hosted(job_class):
                spare_work -= job_class.shape.weight * snapshot.expected[job_class].mean
            else:
                found.append(job_class)
        should_probe = self._queue.needs_probe and not any(host.stage in BEFORE_START for host in self._live)
        return jobs[:1] if should_probe and not found else found

    def _order(self, jobs: Sequence[JobClass], rounds: float, max_width: float) -> list[Order]:
        """Return orders for the first jobs, up to so many rounds that are at most `max_width` wide."""
        snapshot = self._snapshot
        held = sum(allocation.width for allocation in self._live)
        count = int(min(rounds * self._queue.max_jobs - len(self._live), len(jobs)))
        before = itertools.accumulate((job_class.shape.weight for job_class in jobs), initial=held + EPSILON)
        chosen = [job_class for job_class, width in zip(jobs, before, strict=False) if width < rounds * max_width]
        if count < 1 or not chosen:
            return []
        proposals = grouping.group(snapshot, self._nodeset, chosen)[:count]
        if self._queue.width > 1:  # The last one is for coming jobs too, which the limit leaves none of their own.
            demand = sum(count * job_class.shape.weight for job_class, count in self._following.items())
            left = min(demand, rounds * max_width - held) - sum(proposal.width for proposal in proposals[:-1])
            proposals[-1] = proposals[-1].widened(snapshot, min(left, self._queue.width))

        self._following -= Counter(job_class for proposal in proposals for job_class in proposal.job_classes)
        # Time that is asked for and not used is not billed, so each follower counts with its longest sample.
        work = sum(
            count * job.shape.weight * snapshot.expected[job].samples()[-1] for job, count in self._following.items()
        )
        groups = [one.sized_for for one in self._live] + [proposal.job_classes for proposal in proposals]
        reuse = work / min(sum(job_class.shape.weight for job_class in itertools.chain(*groups)), max_width)
        followers = list({job_class.footprint: job_class for job_class in self._following}.values())
        found = [
            self._with_time(proposal.with_headroom(snapshot, followers), followers, reuse) for proposal in proposals
        ]
        self._live += [order.as_request() for order in found]
        return found

    def _with_time(self, proposal: Proposal, followers: list[JobClass], reuse: float) -> Order:
        """Return an order that can still start a follower after `reuse` seconds."""
        limits = [job_class.limit for job_class in followers if proposal.size.holds(job_class.shape.largest)]
        needed = proposal.longest.limit + TIME_MARGIN
        if self._nodeset.whole_nodes:  # The node's shares can be used for as long as any of its first jobs runs.
            reuse = max(reuse, *(self._snapshot.expected[job].samples()[-1] for job in proposal.job_classes))
        walltime = max(needed, reuse + max(limits) + TIME_MARGIN) if limits else needed
        if self._queue.crowded:
            walltime = min(walltime, MAX_STRETCH_AMONG_OTHER_USERS * needed)
        if linger := self._snapshot.config.linger:
            walltime += linger + min(needed, LINGER_MARGIN)
        why = f"{places.why(self._snapshot, proposal.job_classes[0])} {grouping.why(self._snapshot, proposal)}"
        return proposal.order(self._snapshot, why.strip(), walltime)


def without(jobs: Sequence[JobClass], footprints: Counter[Footprint]) -> list[JobClass]:
    """Return the jobs in their order, less the first so many with each footprint. This uses up the counter."""
    kept = []
    for job_class in jobs:
        footprints[job_class.footprint] -= 1
        if footprints[job_class.footprint] < 0:
            kept.append(job_class)
    return kept
