"""Simulates the rest of the run, to choose a width under a limit on allocations and to forecast the run's end.

The model is coarse. It counts only width, takes jobs as they become ready, and knows no pending request.
"""

import functools
import itertools
import math
import random
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from statistics import fmean
from typing import NamedTuple

from snakemake_gpu_executor.model.job import Job, JobClass, Task
from snakemake_gpu_executor.model.shapes import EPSILON, NodeSet
from snakemake_gpu_executor.planner import outlook, placement
from snakemake_gpu_executor.planner.estimates import SAMPLES
from snakemake_gpu_executor.planner.proposals import Proposal
from snakemake_gpu_executor.planner.snapshot import Snapshot

# Many jobs average out by themselves, so each width is tried on about this many jobs over all samples.
JOBS_IN_ALL_SAMPLES = 1500
MAX_SAMPLES = 30

# A width must end the rest of the run at least this part sooner.
MIN_GAIN = 0.01

_WIDTH = attrgetter("width")
_EMPTY_AT = attrgetter("empty_at")


class Forecast(NamedTuple):
    """When the run will end in the shortest and in the longest sample, in seconds from now."""

    earliest: float
    latest: float
    is_partial: bool  # A checkpoint hides further jobs, or they lie beyond what a plan looks at.


def best_width(snapshot: Snapshot, nodeset: NodeSet, widths: Sequence[int]) -> int:
    """Return the width that ends the run soonest, of those whose bill --gpu-prefer allows, or 1 for one job wide.

    The first of `widths` is that of the narrowest job.
    """
    needs = outlook.jobs_in_sight(snapshot)
    places = _places(snapshot, needs)
    own = [task for task in needs if places[task].nodeset is nodeset]
    # Only the next allocations are at stake, since the width is chosen again when their jobs have shown more.
    # So only those jobs may turn out far longer than any so far.
    at_stake = set(own[: int(snapshot.queues[nodeset].max_jobs * (1 + widths[-1] / widths[0]))])
    draw = random.Random(0)

    def length(task: Task) -> float:
        runtime = snapshot.observed[places[task]]
        quantile = min(draw.random(), 1 if task in at_stake else runtime.known_part)
        return runtime.quantile(quantile, task.age(snapshot.now))

    count = min(math.ceil(JOBS_IN_ALL_SAMPLES / (len(needs) or 1)), MAX_SAMPLES)
    samples = [{task: length(task) for task in needs} for _ in range(count)]
    seconds = {}
    bills = {}
    for width in widths:
        outcomes = [_simulate(snapshot, needs, places, lengths, {nodeset: width}, {}) for lengths in samples]
        seconds[width], bills[width] = map(fmean, zip(*outcomes, strict=True))

    # The rule holds for the whole run, so what width has gained or lost so far counts too.
    haste = snapshot.config.prices.haste_under_limit
    gained, idle = snapshot.queues[nodeset].balance

    def is_allowed(width: int) -> bool:
        sooner = 1 - seconds[width] / seconds[widths[0]] if own else 0
        return sooner > MIN_GAIN and bills[width] - bills[widths[0]] + idle <= haste * (
            sooner * bills[widths[0]] + gained
        )

    return min(filter(is_allowed, widths), key=seconds.__getitem__, default=1)


def forecast(snapshot: Snapshot) -> Forecast:
    """Simulate the rest of the run with the widths of the latest plan."""
    needs = outlook.jobs_in_sight(snapshot)
    places = _places(snapshot, needs)
    draw = random.Random(0)
    offsets = {task: draw.randrange(SAMPLES) for task in needs}

    def length(task: Task, sample: int) -> float:
        runtime = snapshot.expected[places[task]]
        # Each job meets each of its quantiles once. Until one of a rule's jobs has ended,
        # their common length is what is least known, so they meet their quantiles together.
        quantile = ((sample if runtime.is_guess else sample + offsets[task]) % SAMPLES + 0.5) / SAMPLES
        return runtime.quantile(quantile, task.age(snapshot.now))

    not_before = _expected_starts(snapshot)
    ends = [
        _simulate(snapshot, needs, places, {task: length(task, sample) for task in needs}, {}, not_before)[0]
        for sample in range(SAMPLES)
    ]
    has_checkpoint = snapshot.dag_is_changing or any(dag_node.checkpoint for dag_node in snapshot.dag_nodes.values())
    in_sight = sum(len(task.spec.members) if isinstance(task, Job) else 1 for task in needs)
    return Forecast(min(ends), max(ends), is_partial=has_checkpoint or in_sight < len(snapshot.dag_nodes))


def _expected_starts(snapshot: Snapshot) -> dict[NodeSet, float]:
    """Return in how many seconds the scheduler expects the next request of each queue to start.

    A request that waits for our own allocations is left out, since the scheduler takes those to use all their time.
    """
    starts: dict[NodeSet, float] = {}
    for allocation in snapshot.allocations:
        if allocation.expected_at and not allocation.has_begun and not allocation.waits_for_us:
            seconds = allocation.expected_at - snapshot.now
            starts[allocation.nodeset] = min(seconds, starts.get(allocation.nodeset, math.inf))
    return starts


def _places(snapshot: Snapshot, tasks: Collection[Task]) -> dict[Task, JobClass]:
    """Return each job's class where it runs, or else in its planned place."""
    unstarted = [task for task in tasks if not (isinstance(task, Job) and task.share)]
    planned = zip(unstarted, snapshot.planned(task.job_class for task in unstarted), strict=True)
    return {task: task.job_class for task in tasks} | dict(planned)


@dataclass(eq=False, slots=True)
class _Host:
    """A simulated allocation. Its times are seconds from the snapshot's."""

    width: float
    price: float
    starts_at: float
    ends_at: float  # Its wall time is up then.
    jobs: list[tuple[float, float]]  # These are the end and the width of each of its jobs, latest first.
    empty_at: float = 0.0

    def room_at(self, weight: float, min_time: float, ready_at: float) -> float:
        """Return when the job could start here, or infinity if the allocation is gone by then or short of time."""
        start = ready_at if ready_at > self.starts_at else self.starts_at  # This runs too often for a call of `max`.
        left = self.width + EPSILON - weight
        for end, width in self.jobs:
            left -= width
            if left < 0:
                start = end if end > start else start
                break
        return start if start <= self.empty_at and start + min_time <= self.ends_at else math.inf

    def add(self, end: float, width: float) -> None:
        self.jobs.append((end, width))
        self.jobs.sort(reverse=True)
        self.empty_at = self.jobs[0][0]


def _simulate(
    snapshot: Snapshot,
    needs: Mapping[Task, list[Task]],
    places: Mapping[Task, JobClass],
    lengths: Mapping[Task, float],
    widths: Mapping[NodeSet, int],
    not_before: Mapping[NodeSet, float],
) -> tuple[float, float]:
    """Return the seconds until the run's end, and its bill with the fees.

    `widths` replaces planned ones. No new allocation starts sooner than `not_before` says.
    """
    hosts = defaultdict[NodeSet, list[_Host]](list)
    for allocation in (allocation for allocation in snapshot.allocations if allocation.jobs):
        running = sorted(((lengths[job], job.shape.weight) for job in allocation.jobs.values()), reverse=True)
        time_left = placement.time_left(snapshot, allocation)
        hosts[allocation.nodeset].append(
            _Host(allocation.width, allocation.price, 0, time_left, running, running[0][0])
        )

    @functools.cache
    def terms(job_class: JobClass) -> tuple[int, float, float]:
        """Return the width of a new allocation, the most width at once, and the time that the job needs."""
        queue = snapshot.queues[job_class.nodeset]
        width = max(widths.get(job_class.nodeset, queue.width), Proposal.for_one(job_class).width)
        return width, min(queue.max_width, snapshot.config.max_jobs * job_class.shape.width), job_class.min_time()

    given_back: list[_Host] = []
    ends: dict[Task, float] = {}
    for task, needed in needs.items():
        if isinstance(task, Job) and task.share:
            ends[task] = lengths[task]
            continue
        job_class = places[task]
        nodeset = job_class.nodeset
        queue = snapshot.queues[nodeset]
        own = hosts[nodeset]
        weight = job_class.shape.weight
        width, max_width, min_time = terms(job_class)
        ready_at = max(map(ends.__getitem__, needed)) if needed else 0.0

        # A new allocation can start at once, or where the limits are reached, when the first of the others is empty.
        is_at_limit = len(own) >= queue.max_jobs or sum(map(_WIDTH, own)) + width > max_width
        replaced = min(own, key=_EMPTY_AT, default=None) if is_at_limit else None
        start = max(ready_at, replaced.empty_at if replaced else 0) + queue.wait.mean
        start = max(start, not_before.get(nodeset, queue.expected_start))

        # A narrower allocation makes way for one of the planned width.
        host = None
        soonest = math.inf
        for other in own:
            if other.width >= width and other.empty_at >= ready_at:
                room_at = other.room_at(weight, min_time, ready_at)
                if room_at < soonest:
                    host = other
                    soonest = room_at
        if host and soonest <= start:
            start = soonest
        else:
            if replaced:
                own.remove(replaced)
                given_back.append(replaced)
            walltime = min(nodeset.max_time, queue.limits.seconds) if job_class.runtime else 0
            price = width * job_class.price / (weight or 1)
            host = _Host(width, price, start, start + max(walltime, job_class.limit), [])
            own.append(host)
        ends[task] = start + lengths[task]
        host.add(ends[task], weight)

    all_hosts = itertools.chain(given_back, *hosts.values())
    bill = sum(host.price * (host.empty_at - host.starts_at) + snapshot.config.prices.fee for host in all_hosts)
    return max(ends.values(), default=0.0), bill
