"""Which waiting job starts in which running allocation.

Jobs are taken in order of rank. A job starts where it fits, has its time, and costs no more than in a new allocation.
"""

from collections.abc import Collection

from snakemake_gpu_executor.model.allocation import Allocation, Stage
from snakemake_gpu_executor.model.job import Footprint, Job, JobClass
from snakemake_gpu_executor.model.limits import times_in
from snakemake_gpu_executor.model.shapes import EPSILON, SAME_PRICE
from snakemake_gpu_executor.planner import cost, warmth
from snakemake_gpu_executor.planner.proposals import MAX_LOOKAHEAD, Proposal
from snakemake_gpu_executor.planner.snapshot import Snapshot, Start

# The seconds that a job may take to begin once it has been placed.
START_UP = 10.0


def next_start(snapshot: Snapshot) -> Start | None:
    """Return the next job to start with its allocation, or None if no job can start.

    A job that is meant for a better place takes a share in its first one if no other job does. A
    plain submission would have started there, and the wait for the better place is only an estimate.
    """
    start = _next_start(snapshot, always_first_place=False)
    if not start and snapshot.choices:
        return _next_start(snapshot, always_first_place=True)
    return start


def _next_start(snapshot: Snapshot, always_first_place: bool) -> Start | None:
    # Each host comes with the jobs that it was sized for and has yet to start.
    hosts = {host: host.intended_jobs(snapshot.now) for host in snapshot.allocations if host.can_start_a_job}
    intended = {footprint for footprints in hosts.values() for footprint in footprints}

    passed_over: set[object] = set()
    for position, job in enumerate(_jobs_to_try(snapshot, intended) if hosts else ()):
        job_class = job.job_class
        choice = snapshot.choices.get(job_class)
        kind = (job_class.rule, job_class.footprint, choice and tuple(place.nodeset for place in choice.allowed))
        if kind in passed_over or (len(passed_over) >= MAX_LOOKAHEAD and not _is_intended(job, intended)):
            continue

        places = ((host, place_in(snapshot, host, job_class, always_first_place)) for host in hosts)
        suited = {host: place for host, place in places if place and suits(snapshot, host, place)}
        takers = [
            host
            for host, place in suited.items()
            if host.ledger.find(place.shape, place.nodeset.options)
            and (place.footprint in hosts[host] or would_take(snapshot, host, place))
        ]
        warm = [host for host in takers if warmth.is_warm(host, job_class)]
        if takers and not warm and warmth.wait_for_warm(snapshot, job_class):
            continue
        if takers := warm or takers:
            # A shared GPU is filled before another is opened, and the fullest host so that the others drain.
            sharing = [host for host in takers if suited[host].shape.fraction and host.ledger.shared]
            best = min(sharing or takers, key=lambda host: (-_speed(snapshot, suited[host]), host.ledger.free))
            return Start(job, best, suited[best])

        if suited:
            passed_over.add(kind)
        if job.shape.gpus and position < MAX_LOOKAHEAD and not all(hosts.values()):
            kept_free = kept_free_for(snapshot, job_class)
            hosts = {host: jobs for host, jobs in hosts.items() if jobs or host not in kept_free}
    return None


def place_in(
    snapshot: Snapshot, allocation: Allocation, job_class: JobClass, always_first_place: bool = True
) -> JobClass | None:
    """Return the job's class in the allocation's place, or None if the job is not to run there."""
    place = job_class.place_for(allocation.nodeset, nodes_are_known=allocation.started_at is not None)
    choice = snapshot.choices.get(job_class)
    is_allowed = place in choice.allowed if choice else place is job_class
    return place if is_allowed or (always_first_place and place is job_class) else None


def _speed(snapshot: Snapshot, place: JobClass) -> float:
    return snapshot.expected.speed(place).low


def _is_intended(job: Job, intended: set[Footprint]) -> bool:
    return any(place.footprint in intended for place in job.job_class.places)


def _jobs_to_try(snapshot: Snapshot, intended: set[Footprint]) -> list[Job]:
    """Return the first waiting job of each class, by rank.

    Before them come the jobs that a new allocation was sized for, the widest first.
    Only a job with a higher priority than all of those goes earlier still.
    """
    firsts = sorted((jobs[0] for jobs in snapshot.waiting.values()), key=lambda job: job.rank)
    own = [job for job in firsts if _is_intended(job, intended)]
    urgent = [job for job in firsts if own and job.job_class.priority > own[0].job_class.priority]
    return urgent + sorted(own, key=lambda job: job.shape.placement_order) + warmth.warm_first(snapshot, firsts)


def kept_free_for(snapshot: Snapshot, job_class: JobClass) -> list[Allocation]:
    """Return the allocations that later jobs must leave alone, so that they do not starve this GPU job."""
    allocations: Collection[Allocation] = snapshot.allocations
    if job_class in snapshot.choices:
        # Each place has its own limits, so the job has a claim only to the one that it is planned for.
        job_class = snapshot.choices[job_class].planned[0]
        allocations = [allocation for allocation in allocations if allocation.nodeset is job_class.nodeset]
    live = [allocation for allocation in allocations if allocation.for_gpus and allocation.takes_work]
    suited = [allocation for allocation in live if suits(snapshot, allocation, job_class)]
    running = [allocation for allocation in suited if allocation.stage is Stage.RUNNING]
    if emptiest := max(running, key=lambda allocation: allocation.ledger.free_gpus, default=None):
        lacks_room = emptiest.jobs and not emptiest.ledger.find(job_class.shape, job_class.nodeset.options)
        return [emptiest] if lacks_room and _has_time(snapshot, emptiest, job_class) else []
    # If our own allocations keep the job's request out, they all drain.
    is_kept_out = all(request.waits_for_us for request in suited) if suited else snapshot.is_capped
    return live if is_kept_out else []


def suits(snapshot: Snapshot, allocation: Allocation, job_class: JobClass) -> bool:
    """Return whether the job could run in the allocation if that were empty."""
    nodes_are_known = allocation.started_at is not None
    may_run = snapshot.config.is_single_allocation or job_class.may_run_in(allocation.nodeset, nodes_are_known)
    return may_run and allocation.ledger.could_hold(job_class.shape, job_class.nodeset.options)


def would_take(snapshot: Snapshot, allocation: Allocation, job_class: JobClass) -> bool:
    """Return whether the allocation should take a job that it was not sized for, once it has room."""
    if job_class.is_local or not suits(snapshot, allocation, job_class):
        return False
    if not job_class.shape.gpus and not _leaves_gpus_usable(snapshot, allocation, job_class):
        return False
    return snapshot.config.is_single_allocation or (
        _has_time(snapshot, allocation, job_class)
        and _is_within_idle_limit(snapshot, allocation, job_class)
        and not is_too_narrow(snapshot, allocation)
        and _is_cheap_enough(snapshot, allocation, job_class)
    )


def _is_within_idle_limit(snapshot: Snapshot, allocation: Allocation, job_class: JobClass) -> bool:
    """Return whether the site would let the job finish here, even if all its neighbours ended at once."""
    config = snapshot.config
    idle_for = allocation.gpu_idle_for(snapshot.now)
    if config.allows_idle_gpu(idle_for + job_class.limit):
        return True
    # A long job is no safer on a whole node of its own, where it would have no neighbour at all.
    is_no_safer_alone = (
        job_class.nodeset.whole_nodes
        and allocation.nodeset is job_class.nodeset
        and not config.allows_idle_gpu(job_class.limit)
    )
    return idle_for <= config.max_idle_wait and (job_class.shape.gpus >= allocation.ledger.gpus or is_no_safer_alone)


def _is_cheap_enough(snapshot: Snapshot, allocation: Allocation, job_class: JobClass) -> bool:
    shape = job_class.shape
    is_planned_width = shape.width < allocation.width <= snapshot.queues[job_class.nodeset].width
    if allocation.price <= SAME_PRICE * Proposal.for_one(job_class).price or (
        is_planned_width and allocation.nodeset is job_class.nodeset
    ):
        return True
    # A wide allocation is hard to get, so it is left to a job that needs all of it.
    wider = (other for other in snapshot.waiting if shape.width < other.shape.width == allocation.width)
    if any(suits(snapshot, allocation, other) for other in wider):
        return False

    # The jobs that are ready with this one would fill more of the allocation, and share its price.
    jobs = min(times_in(allocation.ledger.free, shape.need), snapshot.ready_width(job_class.nodeset) / shape.weight)
    jobs = max(int(jobs + EPSILON), 1)
    idle_for = allocation.gpu_idle_for(snapshot.now)
    should_drain = idle_for > snapshot.config.drain_after and jobs * shape.gpus < allocation.ledger.free_gpus
    return not should_drain and cost.is_worth_reusing(snapshot, allocation, job_class, jobs)


def is_too_narrow(snapshot: Snapshot, allocation: Allocation) -> bool:
    """Return whether the limit on allocations is reached, and this one should make way for a wider one."""
    nodeset = allocation.nodeset
    running = (
        other for other in snapshot.allocations if other.nodeset is nodeset and other.has_begun and other.takes_work
    )
    return (
        allocation.width < snapshot.queues[nodeset].width
        and snapshot.ready_width(nodeset) > nodeset.width(allocation.ledger.free)
        and len(list(running)) >= snapshot.queues[nodeset].max_jobs
    )


def time_left(snapshot: Snapshot, allocation: Allocation) -> float:
    """Return the seconds that a job would have in the allocation, which are none once it takes no further job."""
    if allocation.started_at is None:
        return allocation.spec.walltime - START_UP
    is_too_old = snapshot.now - allocation.started_at > snapshot.config.max_lifetime
    is_used_up = allocation.nodeset.solo and allocation.placements
    return 0.0 if is_too_old or is_used_up else allocation.ends_at - snapshot.now - START_UP


def _has_time(snapshot: Snapshot, allocation: Allocation, job_class: JobClass) -> bool:
    """Return whether the job gets its time here, or else so much of it that queueing again would cost more."""
    left = time_left(snapshot, allocation)
    if left >= job_class.limit:
        return True
    runtime = snapshot.observed[job_class]
    # Beside other jobs, a share that takes no job is billed all the same.
    idle = job_class.price * runtime.mean if allocation.jobs else 0.0
    saved = cost.of_queueing(snapshot, job_class.nodeset, job_class.price) + idle
    return (
        left >= job_class.min_time(allocation.default_time) and runtime.exceeds(left) * left * job_class.price <= saved
    )


def _leaves_gpus_usable(snapshot: Snapshot, allocation: Allocation, job_class: JobClass) -> bool:
    """Return whether a job without GPUs leaves each free GPU the CPUs and memory that its jobs will need."""
    gpus, *left = allocation.ledger.free.minus(job_class.shape.largest)
    if not gpus or not allocation.jobs or snapshot.config.gpu_jobs_first_cpu_free:
        return True
    gpu_classes = {other.footprint: other for other in (*snapshot.waiting, *snapshot.coming) if other.shape.gpus}
    needs = [other.shape.need for other in gpu_classes.values() if suits(snapshot, allocation, other)]
    return all(times_in(left, others) * own_gpus + EPSILON >= gpus for own_gpus, *others in needs)
