"""In which of its places each job has requests.

A job has a request in its planned place. If that is slow to start, the job gets a spare request in one other
place. Whichever starts first takes the job, and the next review withdraws the other.
"""

import math
from collections import Counter
from collections.abc import Sequence

from snakemake_gpu_executor.model.allocation import Allocation
from snakemake_gpu_executor.model.job import Footprint, JobClass
from snakemake_gpu_executor.model.shapes import NodeSet
from snakemake_gpu_executor.planner.snapshot import Snapshot

# A job has requests in at most so many places at once.
MAX_REQUESTS = 2


def with_spares(snapshot: Snapshot, jobs: Sequence[JobClass], pending: Sequence[Allocation]) -> list[JobClass]:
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
    """Return the places for one job's requests, and take those that it keeps from `queued`.

    A job that has to wait always has one in its first place, so it starts no later than a plain submission would.
    """
    further = _further_place(snapshot, job_class, planned, queued, requested)
    if not further:
        own = [job_class]
    elif planned is job_class or queued[job_class.footprint] > 0:
        own = [job_class, further]
    elif snapshot.queues[further.nodeset].is_slow:
        own = [further, job_class]
    else:
        own = [further]
    queued.subtract(place.footprint for place in own)
    return own


def _further_place(
    snapshot: Snapshot, job_class: JobClass, planned: JobClass, queued: Counter[Footprint], requested: Counter[NodeSet]
) -> JobClass | None:
    """Return the one place beside its first where the job should have a request, if any."""
    choice = snapshot.choices[job_class]

    def is_worth_queueing_early(place: JobClass) -> bool:
        """A request in a crowded queue must age before it is needed. One request shows whether a queue is crowded.

        Once one has started, further ones would too, only to be given back.
        """
        queue = snapshot.queues[place.nodeset]
        return not queue.has_started and (queue.crowded or not requested[place.nodeset])

    def next_start(place: JobClass) -> tuple[bool, bool, float]:
        queue = snapshot.queues[place.nodeset]
        return queue.is_slow, place in choice.in_reserve, (1 + requested[place.nodeset]) * queue.wait.mean

    is_planned_elsewhere = planned is not job_class
    if is_planned_elsewhere and (queued[planned.footprint] > 0 or not snapshot.queues[planned.nodeset].is_slow):
        return planned
    places = (*choice.allowed, *filter(is_worth_queueing_early, choice.in_reserve))
    usable = [place for place in places if place is not job_class]
    # A request that is there already keeps its place in the queue.
    if with_request := [place for place in usable if queued[place.footprint] > 0]:
        return max(with_request, key=lambda place: queued[place.footprint])
    if is_planned_elsewhere:
        return planned
    if not snapshot.queues[job_class.nodeset].is_slow:
        return None
    return min(
        (place for place in usable if _may_start_sooner(snapshot, place, job_class)), key=next_start, default=None
    )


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
