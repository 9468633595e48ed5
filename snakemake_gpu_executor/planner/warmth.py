"""What resident processes are worth. A job is *warm* in a process that has served its rule, and otherwise *cold*."""

from snakemake_gpu_executor.model.allocation import Allocation
from snakemake_gpu_executor.model.job import Job, JobClass
from snakemake_gpu_executor.planner.snapshot import Snapshot

# A job with a warm process goes before others that rank earlier by up to this many cold starts. So rules that take
# turns on a GPU spend about a tenth of its time on starting.
LEAD_IN_COLD_STARTS = 10


def is_warm(allocation: Allocation, job_class: JobClass) -> bool:
    return any(idle.can_serve(job_class) for idle in allocation.idle_processes)


def seconds_saved(snapshot: Snapshot, allocation: Allocation, job_class: JobClass) -> float:
    """Return how much less the job takes in this allocation than in a new one."""
    times = snapshot.resident_times.get(job_class.rule)
    return times.cold_start if times and is_warm(allocation, job_class) else 0.0


def warm_first(snapshot: Snapshot, jobs: list[Job]) -> list[Job]:
    """Return jobs that are in order of rank, with those moved ahead for which a process stands idle."""
    if not snapshot.resident_times:
        return jobs

    def rank(job: Job) -> tuple[float, bool, float]:
        priority, has_no_gpu, due_at, *_ = job.rank
        if times := snapshot.resident_times.get(job.job_class.rule):
            # The rank rests on a cautious estimate, which after a few jobs swings by far more than a cold start.
            due_at = job.ready_at - job.tail - (times.warm or times.cold)
        saved = max((seconds_saved(snapshot, host, job.job_class) for host in snapshot.allocations), default=0)
        return priority, has_no_gpu, due_at - LEAD_IN_COLD_STARTS * saved

    return sorted(jobs, key=rank)


def wait_for_warm(snapshot: Snapshot, job_class: JobClass) -> float:
    """Return for how many seconds these jobs should start only warm, or 0 if a cold start may pay.

    They wait if the processes that are at work should end them all in half of a cold start. A job that has already
    run for that long is no ordinary one, and its process is not counted on.
    """
    times = snapshot.resident_times.get(job_class.rule)
    if not times or times.warm is None:
        return 0.0
    horizon = times.cold_start / 2
    ages = [
        job.age(snapshot.now)
        for allocation in snapshot.allocations
        if allocation.takes_work
        for job in allocation.jobs.values()
        if job.is_warm and job.job_class.can_serve(job_class) and job.age(snapshot.now) < horizon
    ]
    waiting = sum(len(jobs) for other, jobs in snapshot.waiting.items() if other.rule == job_class.rule)
    if not ages or (waiting / len(ages) + 1) * times.warm > horizon:
        return 0.0
    return horizon - max(ages)
