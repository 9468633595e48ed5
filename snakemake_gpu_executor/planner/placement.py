"""Which waiting job starts in which running allocation.

Jobs are taken in order of rank. A job starts where it fits, has its time, and costs no more than in a new allocation.
"""

from snakemake_gpu_executor.model.allocation import Allocation, Stage
from snakemake_gpu_executor.model.job import Footprint, Job, JobClass
from snakemake_gpu_executor.model.limits import times_in
from snakemake_gpu_executor.model.shapes import EPSILON
from snakemake_gpu_executor.planner import cost
from snakemake_gpu_executor.planner.proposals import MAX_LOOKAHEAD, Proposal
from snakemake_gpu_executor.planner.snapshot import Snapshot

# The seconds that a job may take to begin once it has been placed.
START_UP = 10.0

# An allocation counts as no dearer than a job's own up to this multiple of its price.
SAME_PRICE = 1.01


def next_start(snapshot: Snapshot) -> tuple[Job, Allocation] | None:
    """Return the next job to start with its allocation, or None if no job can start."""
    # Each host comes with the jobs that it was sized for and has yet to start.
    hosts = {host: host.intended_jobs(snapshot.now) for host in snapshot.allocations if host.can_start_a_job}
    intended = {footprint for footprints in hosts.values() for footprint in footprints}

    passed_over: set[tuple[str, Footprint]] = set()
    for position, job in enumerate(_jobs_to_try(snapshot, intended) if hosts else ()):
        job_class = job.job_class
        is_too_far = len(passed_over) >= MAX_LOOKAHEAD and job_class.footprint not in intended
        if is_too_far or (job_class.rule, job_class.footprint) in passed_over:
            continue

        suited = [host for host in hosts if suits(snapshot, host, job_class)]
        takers = [
            host
            for host in suited
            if host.ledger.find(job.shape, job.nodeset.options)
            and (job_class.footprint in hosts[host] or would_take(snapshot, host, job_class))
        ]
        if takers:
            # A shared GPU is filled before another is opened, and the fullest host so that the others drain.
            sharing = [host for host in takers if job.shape.fraction and host.ledger.shared]
            return job, min(sharing or takers, key=lambda host: host.ledger.free)

        if suited:
            passed_over.add((job_class.rule, job_class.footprint))
        if job.shape.gpus and position < MAX_LOOKAHEAD and hosts:
            kept_free = kept_free_for(snapshot, job_class)
            hosts = {host: jobs for host, jobs in hosts.items() if jobs or host not in kept_free}
    return None


def _jobs_to_try(snapshot: Snapshot, intended: set[Footprint]) -> list[Job]:
    """Return the first waiting job of each class, by rank.

    Before them come the jobs that a new allocation was sized for, the widest first.
    Only a job with a higher priority than all of those goes earlier still.
    """
    firsts = sorted((jobs[0] for jobs in snapshot.waiting.values()), key=lambda job: job.rank)
    own = [job for job in firsts if job.job_class.footprint in intended]
    urgent = [job for job in firsts if own and job.job_class.priority > own[0].job_class.priority]
    return urgent + sorted(own, key=lambda job: job.shape.placement_order) + firsts


def kept_free_for(snapshot: Snapshot, job_class: JobClass) -> list[Allocation]:
    """Return the allocations that later jobs must leave alone, so that they do not starve this GPU job."""
    live = [allocation for allocation in snapshot.allocations if allocation.for_gpus and allocation.takes_work]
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
