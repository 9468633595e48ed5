"""Where the jobs that have several places should run, where else they may start, and where they get requests.

A job has a request in its planned place. If that is slow to start, the job gets a spare request in one other
place. Whichever starts first takes the job, and the next review withdraws the other.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from snakemake_gpu_executor.model.allocation import Allocation
from snakemake_gpu_executor.model.job import Footprint, JobClass
from snakemake_gpu_executor.model.limits import ScopedLimits
from snakemake_gpu_executor.model.shapes import NodeSet
from snakemake_gpu_executor.model.speed import SAME_SPEED
from snakemake_gpu_executor.planner import outlook
from snakemake_gpu_executor.planner.assignment import Allowance, Demand, Division, Option, Problem
from snakemake_gpu_executor.planner.snapshot import PlaceChoice, Snapshot

# A job has requests in at most so many places at once.
MAX_REQUESTS = 2

# A further place counts as this much dearer, so that a job leaves its first one only for a real gain.
FIRST_PLACE_BONUS = 1.05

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
    if all(len(job_class.places) == 1 for job_class in counts):
        return {}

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
    first = job_class.candidates[0]
    first_speed = snapshot.expected.speed(job_class)
    for place in job_class.places:
        speed = snapshot.expected.speed(place)
        speed = SAME_SPEED if place is job_class else speed._replace(log=speed.log - first_speed.log)
        if place is not job_class and place.on_other_cards and not place.resumes and long / speed.low > place.limit:
            continue
        wait = _wait(snapshot, place.nodeset)
        slowdown = 1.0
        if place.nodeset.preemptible:
            slowdown = PREEMPTED_AND_RESUMED if place.resumes else PREEMPTED_AND_RESTARTED
        seconds = slowdown * runtime.mean / speed.mean
        longest = slowdown * long / speed.low
        if place.resumes and longest > place.limit:  # Each further slice waits in the queue again.
            longest += wait * (math.ceil(longest / place.limit) - 1)

        load = loads[place.nodeset]
        if load.width and load.width + place.shape.weight > snapshot.queues[place.nodeset].max_width:
            wait = max(wait, load.next_end)

        price = job_class.candidates[place.position].price_over(first)
        bill = price * seconds
        # Neither a guessed speed nor, against the user's order, a lower price is a reason to leave the first place.
        if snapshot.config.partitions and not place.nodeset.preemptible:
            bill = max(bill, runtime.mean)
        elif not speed.is_known:
            bill = max(bill, min(price, 1) * runtime.mean)
        if place is not job_class:
            bill *= FIRST_PLACE_BONUS
        # Even a free place has some cost, so that bills can be compared by their ratio.
        bill = max(bill, runtime.mean / 100)
        yield Option(
            place,
            seconds * place.shape.need[0],
            job_class.price * bill,
            wait,
            around + longest,
            slowdown * (long - runtime.mean) / speed.mean,
        )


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
    # The next job goes where the smallest part of what may run at once is taken.
    fullness = [
        (
            (loads[option.place.nodeset].width + index * option.place.shape.weight) / _max_width(snapshot, option),
            option.place,
        )
        for option, count in planned.items()
        for index in range(min(count, outlook.MAX_JOBS_IN_SIGHT))
    ]
    in_turn = [place for _, place in sorted(fullness, key=lambda entry: entry[0])]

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
    return PlaceChoice(tuple(in_turn), tuple(allowed), tuple(in_reserve), why, division.deadline * PART_OF_DEADLINE)


def _max_width(snapshot: Snapshot, option: Option) -> float:
    return max(snapshot.queues[option.place.nodeset].max_width, 1)


def _why(option: Option, first: Option, is_planned: bool) -> str:
    """Return why a job has a request in this place, as `snakemake-gpu plan` shows it."""
    here = option.place.nodeset.label
    there = first.place.nodeset.label
    if not is_planned:
        return f"It is a spare request in {here}, since the job's planned place is slow to start."
    if option is first:
        return f"It goes to {here}, the job's first place, since no other would end the run sooner for its price."
    if option.bill < first.bill:
        return f"It goes to {here}, where the job ends in time and is billed less than in {there}."
    if option.wait < first.wait and option.end < first.end:
        return f"It goes to {here}, where the wait should be shorter than in {there}."
    if option.end < first.end:
        return f"It goes to {here}, where the job should run faster than in {there}."
    return f"It goes to {here}, since not all jobs can run at once in {there}."


def requests(snapshot: Snapshot, jobs: Sequence[JobClass], pending: Sequence[Allocation]) -> list[JobClass]:
    """Return each job's class in every place where it should have a request. The spare ones come last."""
    if not snapshot.choices:
        return list(jobs)
    queued = Counter(job_class.footprint for request in pending for job_class in request.sized_for)
    has_room = _has_room_for_spares(snapshot, jobs)
    requested = Counter[NodeSet]()
    main = []
    spares = []
    for job_class, planned in zip(jobs, snapshot.planned(jobs), strict=True):
        if job_class not in snapshot.choices:
            own = [job_class]
        elif has_room:
            own = _requests_of_job(snapshot, job_class, planned, queued, requested)
        else:
            # The one request moves only to a place that has not been found crowded, or it might never age in a queue.
            own = [job_class if snapshot.queues[planned.nodeset].crowded else planned]
        main.append(own[0])
        spares += own[1:]
        requested.update(place.nodeset for place in own)
    return main + spares


def _requests_of_job(
    snapshot: Snapshot, job_class: JobClass, planned: JobClass, queued: Counter[Footprint], requested: Counter[NodeSet]
) -> list[JobClass]:
    """Return the places for one job's requests, and take those that it keeps from `queued`."""

    def is_slow(place: JobClass) -> bool:
        return snapshot.queues[place.nodeset].is_slow

    def next_start(place: JobClass) -> tuple[bool, bool, bool, float]:
        queue = snapshot.queues[place.nodeset]
        is_in_reserve = place in snapshot.choices[job_class].in_reserve
        return place is not job_class, is_slow(place), is_in_reserve, (1 + requested[place.nodeset]) * queue.wait.mean

    def is_worth_queueing_early(place: JobClass) -> bool:
        """A request in a crowded queue must age before it is needed. One request shows whether a queue is crowded.

        Once one has started, further ones would too, only to be given back.
        """
        queue = snapshot.queues[place.nodeset]
        return not queue.has_started and (queue.crowded or not requested[place.nodeset])

    choice = snapshot.choices[job_class]
    usable = dict.fromkeys([planned, job_class, *choice.allowed, *filter(is_worth_queueing_early, choice.in_reserve)])
    # A request keeps its place in the queue. Taking first from where most are left lets the jobs use them all.
    with_request = [place for place in usable if queued[place.footprint] > 0]
    own = sorted(with_request, key=lambda place: -queued[place.footprint])[:MAX_REQUESTS]
    if planned not in own and (len(own) < MAX_REQUESTS or not is_slow(planned)):
        own = [planned, *own][:MAX_REQUESTS]
    others = [place for place in usable if place not in own and _may_start_sooner(snapshot, place, own[0])]
    if others and len(own) < MAX_REQUESTS and is_slow(own[0]):
        own.append(min(others, key=next_start))
    queued.subtract(place.footprint for place in own)
    return own


def _may_start_sooner(snapshot: Snapshot, place: JobClass, requested: JobClass) -> bool:
    """Return whether a spare request could win. It cannot on the very nodes that our own allocations fill."""
    has_same_gpus = (
        place.nodeset.node_names <= requested.nodeset.node_names
        and place.nodeset.options.gpu_model == requested.nodeset.options.gpu_model
    )
    return not (has_same_gpus and snapshot.queues[requested.nodeset].is_filled_by_us)


def _has_room_for_spares(snapshot: Snapshot, jobs: Sequence[JobClass]) -> bool:
    """Return whether spare requests would leave room under the caps, which count what is queued too."""
    config = snapshot.config
    running = [allocation for allocation in snapshot.allocations if allocation.jobs]
    gpus = sum(one.held_gpus for one in running) + MAX_REQUESTS * sum(job_class.shape.need[0] for job_class in jobs)
    cpus = sum(one.held_cpus for one in running) + MAX_REQUESTS * sum(job_class.shape.need[1] for job_class in jobs)
    return (
        gpus <= (config.max_gpus or math.inf)
        and cpus <= (config.max_cpus or math.inf)
        and len(running) + MAX_REQUESTS * len(jobs) <= (config.max_allocations or math.inf)
        and MAX_REQUESTS * len(jobs) <= (config.max_pending or math.inf)
    )


def why(snapshot: Snapshot, place: JobClass) -> str:
    """Return the reason for a request's place, or "" if the job has had no choice."""
    reasons = []
    if choice := snapshot.choices.get(place.places[0]):
        reasons.append(choice.why[place.nodeset])
    if len(place.nodeset.partitions) > 1:
        reasons.append(f"It lists {', '.join(place.nodeset.partitions)}, and starts in the first that has room.")
    return " ".join(reasons)
