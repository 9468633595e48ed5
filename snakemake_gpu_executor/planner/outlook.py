"""The jobs that Snakemake has yet to hand over: which follow which, and when they should be ready."""

import itertools
import math
from collections import deque
from collections.abc import Mapping

from snakemake_gpu_executor.model.job import DagNode, JobClass, Task
from snakemake_gpu_executor.planner import placement
from snakemake_gpu_executor.planner.snapshot import Snapshot

# The most jobs that a review looks at, of those that are ready and again of those that follow.
MAX_JOBS_IN_SIGHT = 1000

# A request for a coming job is withdrawn only once the job is this many leads away, since estimates waver.
LEADS_TO_KEEP = 2


def jobs_in_sight(snapshot: Snapshot) -> dict[Task, list[Task]]:
    """Return the running jobs, the ready ones and those that follow, each with and after those that it needs."""
    running = [job for allocation in snapshot.allocations for job in allocation.jobs.values()]
    withheld = itertools.islice(itertools.chain(*snapshot.withheld.values()), MAX_JOBS_IN_SIGHT)
    first: list[Task] = [*running, *snapshot.first_waiting(MAX_JOBS_IN_SIGHT), *withheld]
    needs: dict[Task, list[Task]] = {task: [] for task in first}
    max_jobs = len(needs) + MAX_JOBS_IN_SIGHT
    found: dict[DagNode, list[Task]] = {}
    to_visit = deque(needs)
    while to_visit and len(needs) < max_jobs:
        task = to_visit.popleft()
        numbers = (task.number,) if isinstance(task, DagNode) else task.spec.members
        members = [snapshot.dag_nodes[number] for number in numbers if number in snapshot.dag_nodes]
        for later in (later for member in members for later in member.feeds[:MAX_JOBS_IN_SIGHT]):
            found.setdefault(later, []).append(task)
            if len(found[later]) == later.unmet and not later.handed_over:
                needs[later] = found[later]
                to_visit.append(later)
    return needs


def ready_in(snapshot: Snapshot) -> dict[DagNode, float]:
    """Return in how many seconds each coming job should be ready, soonest first."""
    ready = {}
    ends: dict[Task, float] = {}
    for task, needed in jobs_in_sight(snapshot).items() if snapshot.coming else ():
        start = max((ends[other] for other in needed), default=0.0)
        if isinstance(task, DagNode):
            ready[task] = start
        if not needed and not task.age(snapshot.now):  # A ready job has the rest of its queue wait before it.
            wait = snapshot.queues[task.job_class.nodeset].wait
            start = wait.quantile(0.5, snapshot.now - task.ready_at)
        ends[task] = start + snapshot.expected[task.job_class].quantile(0.5, task.age(snapshot.now))
    return dict(sorted(ready.items(), key=lambda item: item[1]))


def asked_ahead(
    snapshot: Snapshot, ready_in: Mapping[DagNode, float], leads: Mapping[JobClass, float]
) -> tuple[list[JobClass], list[JobClass]]:
    """Return the coming jobs that should have a request by now, and those that may keep one that they have."""
    time_left = {
        number: placement.time_left(snapshot, allocation)
        for allocation in snapshot.allocations
        for job in allocation.jobs.values()
        for number in job.spec.members
    }

    def inherits_share(job: DagNode) -> bool:
        """Return whether the job should get the share of one that it needs, and so wants no request."""
        return any(
            other.feeds[0] is job
            and other.job_class.nodeset is job.job_class.nodeset
            and other.job_class.shape.width == job.job_class.shape.width
            and time_left.get(other.number, math.inf) >= ready_in[job] + job.job_class.min_time()
            for other in filter(None, map(snapshot.dag_nodes.get, job.needs))
        )

    near = [job for job in ready_in if 0 < ready_in[job] < LEADS_TO_KEEP * leads[job.job_class]]
    # No more jobs have a request than Snakemake would have submitted at once.
    free_slots = max(snapshot.config.max_jobs - sum(map(len, snapshot.waiting.values())), 0)
    near = [job for job in near if not inherits_share(job)][: int(min(free_slots, len(near)))]
    due = [job.job_class for job in near if ready_in[job] < leads[job.job_class]]
    return due, [job.job_class for job in near if ready_in[job] >= leads[job.job_class]]
