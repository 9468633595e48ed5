"""Where the jobs that have several places should run, and where else they may start."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from snakemake_gpu_executor.model.job import JobClass
from snakemake_gpu_executor.model.limits import ScopedLimits
from snakemake_gpu_executor.model.shapes import NodeSet
from snakemake_gpu_executor.model.speed import SAME_SPEED, Speed
from snakemake_gpu_executor.planner import outlook
from snakemake_gpu_executor.planner.assignment import Allowance, Demand, Division, Option, Problem
from snakemake_gpu_executor.planner.snapshot import PlaceChoice, Snapshot

# A further place counts as this much dearer, so that a job leaves its first one only for a real gain.
FIRST_PLACE_BONUS = 1.05

# Even a free place counts as this part of the first one's bill, so that bills can be compared by their ratio.
MIN_BILL_FACTOR = 0.01

# A job counts as long for its class at this quantile, or in a large class at that of the longest job in one place.
LONG_QUANTILE = 0.9

# Where jobs queue behind a limit, the long ones that start late outlast the rest by about this part of their overhang.
PART_OF_OVERHANG = 0.6

# A place is held in reserve if a job would end there within this many times the deadline.
RESERVE_LENGTH = 1.25

# A choice is made anew once this part of the time to its deadline has passed.
PART_OF_DEADLINE = 0.03

# Preemption makes a job take this many times as long if it resumes from checkpoints, and this many if it starts over.
PREEMPTED_AND_RESUMED = 1.1
PREEMPTED_AND_RESTARTED = 1.5


@dataclass
class _Load:
    """The jobs that run in one node set."""

    width: float = 0  # Their allocations have so many GPUs.
    work: float = 0  # They have so many GPU-seconds left.
    next_end: float = math.inf  # The first of them should end in these seconds.


def choose(snapshot: Snapshot) -> dict[JobClass, PlaceChoice]:
    """Return a choice for each class of unstarted jobs that has several places."""
    counts = Counter({job_class: len(jobs) for job_class, jobs in snapshot.waiting.items()})
    counts.update(snapshot.coming)

    loads = defaultdict[NodeSet, _Load](_Load)
    ends = [0.0]
    for allocation in (allocation for allocation in snapshot.allocations if allocation.jobs):
        load = loads[allocation.nodeset]
        load.width += allocation.width
        for job in allocation.jobs.values():
            left = snapshot.expected[job.job_class].quantile(0.5, job.age(snapshot.now))
            load.work += left * job.shape.need[0]
            load.next_end = min(load.next_end, left)
            ends.append(left + job.tail)

    around = _time_around(snapshot)
    demands = {}
    for job_class, jobs in counts.items():
        if job_class.shape.gpus:
            demands[job_class] = Demand(jobs, tuple(_options(snapshot, job_class, jobs, around[job_class], loads)))
        else:
            ends.append(around[job_class] + snapshot.expected[job_class].median)
    allowances = list(_allowances(snapshot, list(demands.values()), loads))
    problem = Problem(list(demands.values()), allowances, max(ends), snapshot.config.prices.haste_under_limit)
    division = problem.solve(snapshot.config.use_solver)
    return {
        job_class: _choice(snapshot, demand, division, loads)
        for job_class, demand in demands.items()
        if len(job_class.places) > 1
    }


def _time_around(snapshot: Snapshot) -> dict[JobClass, float]:
    """Return for each class the most seconds that pass before one of its jobs is ready, and after it has ended."""
    around = dict.fromkeys(snapshot.coming, 0.0)
    around |= {job_class: max(job.tail for job in jobs) for job_class, jobs in snapshot.waiting.items()}
    for dag_node, ready_in in outlook.ready_in(snapshot).items():
        around[dag_node.job_class] = max(around[dag_node.job_class], ready_in + dag_node.tail)
    return around


def _options(
    snapshot: Snapshot, job_class: JobClass, jobs: int, around: float, loads: Mapping[NodeSet, _Load]
) -> Iterator[Option]:
    """Yield what a job would take in each place, except where a long one might not finish in the time that it gets."""
    runtime = snapshot.expected[job_class]
    in_each_place = jobs / len(job_class.places)
    long = runtime.quantile(max(LONG_QUANTILE, in_each_place / (in_each_place + 1)))
    first_speed = snapshot.expected.speed(job_class)
    for place in job_class.places:
        speed = SAME_SPEED
        if place is not job_class:
            own_speed = snapshot.expected.speed(place)
            speed = Speed(own_speed.log - first_speed.log, own_speed.error)
            if place.on_other_cards and not place.resumes and long / speed.low > place.limit:
                continue
        slowdown = 1.0
        if place.nodeset.preemptible:
            slowdown = PREEMPTED_AND_RESUMED if place.resumes else PREEMPTED_AND_RESTARTED
        time_factor = slowdown / speed.mean

        wait = _wait(snapshot, place.nodeset)
        longest = slowdown * long / speed.low
        if place.resumes and longest > place.limit:  # Each further slice waits in the queue again.
            longest += wait * (math.ceil(longest / place.limit) - 1)
        load = loads[place.nodeset]
        if load.width and load.width + place.shape.weight > snapshot.queues[place.nodeset].max_width:
            wait = max(wait, load.next_end)

        yield Option(
            place=place,
            work=time_factor * runtime.mean * place.shape.need[0],
            bill=job_class.price * runtime.mean * _bill_factor(snapshot, place, time_factor, speed),
            wait=wait,
            end_without_wait=around + longest,
            overhang=time_factor * (long - runtime.mean),
        )


def _bill_factor(snapshot: Snapshot, place: JobClass, time_factor: float, speed: Speed) -> float:
    """Return how many times as much a job counts as billed in a place as for its plain runtime in the first one."""
    price = place.candidates[place.position].price_over(place.candidates[0])
    factor = price * time_factor
    # Neither a lower price against the user's order, nor a guessed speed, is a reason to leave the first place.
    if snapshot.config.partitions and not place.nodeset.preemptible:
        factor = max(factor, 1)
    elif not speed.is_known:
        factor = max(factor, min(price, 1))
    if place.position:
        factor *= FIRST_PLACE_BONUS
    return max(factor, MIN_BILL_FACTOR)


def _wait(snapshot: Snapshot, nodeset: NodeSet) -> float:
    queue = snapshot.queues[nodeset]
    return max(queue.wait.mean, queue.min_wait)


def _allowances(snapshot: Snapshot, demands: Sequence[Demand], loads: Mapping[NodeSet, _Load]) -> Iterator[Allowance]:
    """Yield each queue's own limit, those that hold over several, such as their common nodes, and the user's caps."""
    by_overhang = sorted((option for demand in demands for option in demand.options), key=lambda one: one.overhang)
    options = {option.place.nodeset: option for option in by_overhang}  # Each node set keeps its largest.
    widest = max(option.place.shape.need[0] for demand in demands for option in demand.options)

    def allowance(nodesets: Iterable[NodeSet], width: float) -> Allowance:
        nodesets = frozenset(nodesets)
        left = math.fsum(loads[nodeset].work for nodeset in nodesets)
        delay = min(_wait(snapshot, nodeset) + PART_OF_OVERHANG * options[nodeset].overhang for nodeset in nodesets)
        return Allowance(nodesets, max(width, 1), delay, left)

    sharing = defaultdict[ScopedLimits, list[NodeSet]](list)
    for nodeset in options:
        queue = snapshot.queues[nodeset]
        yield allowance([nodeset], min(queue.max_width, queue.max_jobs * max(queue.width, widest)))
        for source in queue.limits.sources:
            sharing[source].append(nodeset)
    for source, nodesets in sharing.items():
        width = max(widest, *(snapshot.queues[nodeset].width for nodeset in nodesets))
        if len(nodesets) > 1 and (most := min(source.limits.user[0], source.limits.running_jobs * width)) < math.inf:
            yield allowance(nodesets, most)
    for nodeset in options:
        within = [other for other in options if other.node_names <= nodeset.node_names and not other.options.gpu_model]
        if len(within) > 1 and nodeset in within:
            yield allowance(within, nodeset.capacity)
    config = snapshot.config
    if (most := min(config.max_gpus or math.inf, config.max_jobs * widest)) < math.inf:
        yield allowance(options, most)


def _choice(snapshot: Snapshot, demand: Demand, division: Division, loads: Mapping[NodeSet, _Load]) -> PlaceChoice:
    planned = {option: division.counts[option] for option in demand.options if option in division.counts}
    # A share that is free now saves the wait, and that may be worth a higher bill.
    haste = snapshot.config.prices.haste_under_limit
    dearest = max(option.bill for option in planned)
    allowed = []
    in_reserve = []
    for option in demand.options:
        sooner = max(other.end for other in planned) - option.end_without_wait
        max_bill = dearest * (1 + haste * max(sooner, 0) / division.deadline)
        if option in planned or (option.end_without_wait <= division.deadline and option.bill <= max_bill):
            allowed.append(option.place)
        elif option.end_without_wait <= RESERVE_LENGTH * division.deadline and option.bill <= dearest * (1 + haste):
            in_reserve.append(option.place)
    why = {option.place.nodeset: _why(option, demand.options[0], option in planned) for option in demand.options}
    return PlaceChoice(
        _in_turn(snapshot, planned, loads), tuple(allowed), tuple(in_reserve), why, division.deadline * PART_OF_DEADLINE
    )


def _in_turn(snapshot: Snapshot, planned: Mapping[Option, int], loads: Mapping[NodeSet, _Load]) -> tuple[JobClass, ...]:
    """Return a place for each job. The next goes where the smallest part of what may run at once is taken."""
    turns = []
    for option, count in planned.items():
        place = option.place
        max_width = max(snapshot.queues[place.nodeset].max_width, 1)
        for index in range(min(count, outlook.MAX_JOBS_IN_SIGHT)):
            taken = loads[place.nodeset].width + index * place.shape.weight
            turns.append((taken / max_width, place))
    return tuple(place for _, place in sorted(turns, key=lambda turn: turn[0]))


def _why(option: Option, first: Option, is_planned: bool) -> str:
    """Return why a job has a request in this place, as `snakemake-gpu plan` shows it."""
    here = option.place.nodeset.label
    there = first.place.nodeset.label
    if not is_planned:
        return f"It is an extra request in {here}, since the job is slow to start where it was meant to run."
    if option is first:
        return f"It goes to {here}, the job's first choice, since no other would end the run sooner for its price."
    if option.bill < first.bill:
        return f"It goes to {here}, where the job ends in time and is billed less than in {there}."
    if option.wait < first.wait and option.end < first.end:
        return f"It goes to {here}, where the wait should be shorter than in {there}."
    if option.end < first.end:
        return f"It goes to {here}, where the job should run faster than in {there}."
    return f"It goes to {here}, since not all jobs can run at once in {there}."


def why(snapshot: Snapshot, place: JobClass) -> str:
    """Return the reason for a request's place, or "" if the job has had no choice."""
    reasons = []
    if choice := snapshot.choices.get(place.places[0]):
        reasons.append(choice.why[place.nodeset])
    if place.nodeset.is_list:
        reasons.append(f"It lists {', '.join(place.nodeset.partitions)}, and starts in the first that has room.")
    return " ".join(reasons)
