"""The simplest planner that packs, as a baseline for ours. It has no estimate, cost, simulation or solver.

An allocation is one job wide, unless nodes are billed whole or a limit on jobs keeps some out. It asks for twice the
time that its job declares, takes any job of its width while that has its time, and goes when it is empty.
"""

import math
from collections import Counter

from snakemake_gpu_executor.model.allocation import BEFORE_START, Allocation, Stage
from snakemake_gpu_executor.model.job import JobClass
from snakemake_gpu_executor.planner import caps, grouping, placement, requests
from snakemake_gpu_executor.planner.snapshot import Plan, Snapshot, Start


def width(snapshot: Snapshot, job_class: JobClass) -> int:
    nodeset = job_class.nodeset
    if nodeset.whole_nodes:
        return nodeset.width(nodeset.node)
    jobs = min(snapshot.unstarted(nodeset).total(), snapshot.queues[nodeset].max_width)
    for_each = min(math.floor(jobs / snapshot.queues[nodeset].max_jobs), nodeset.node.gpus)
    return max(for_each, job_class.shape.width)


def takes(snapshot: Snapshot, allocation: Allocation, job_class: JobClass) -> bool:
    if allocation.nodeset is not job_class.nodeset or not allocation.ledger.find(
        job_class.shape, job_class.nodeset.options
    ):
        return False
    if allocation.is_fresh(snapshot.now) and job_class.footprint in {other.footprint for other in allocation.sized_for}:
        return True
    has_time = placement.time_left(snapshot, allocation) >= job_class.min_time()
    return has_time and allocation.width == width(snapshot, job_class)


def decide(snapshot: Snapshot) -> Plan:
    hosts = [allocation for allocation in snapshot.allocations if allocation.can_start_a_job]
    for job in sorted((jobs[0] for jobs in snapshot.waiting.values()), key=lambda job: job.rank):
        for host in sorted(hosts, key=lambda host: host.ledger.free):
            if takes(snapshot, host, job.job_class):
                return Plan(start=Start(job, host, job.job_class))
    if not snapshot.review:
        return Plan()

    waiting = [job.job_class for job in snapshot.first_waiting(10_000)]
    wanted = Counter(job_class.footprint for job_class in waiting)
    lacking = wanted.copy()
    releases = []
    for allocation in snapshot.allocations:
        places = Counter(job_class.footprint for job_class in allocation.sized_for)
        # A request is replaced if a limit on jobs calls for a wider one, and enough jobs wait to fill that.
        is_too_narrow = any(allocation.width < width(snapshot, job) <= lacking.total() for job in allocation.sized_for)
        if allocation.stage in BEFORE_START and allocation.takes_work and not is_too_narrow and places & lacking:
            lacking -= places
        elif allocation.stage in (Stage.RUNNING, *BEFORE_START) and allocation.takes_work and not allocation.jobs:
            releases.append((allocation, "no job needs it"))

    orders = []
    jobs = requests.without(waiting, wanted - lacking)
    for nodeset in dict.fromkeys(job_class.nodeset for job_class in jobs):
        own = [job_class for job_class in jobs if job_class.nodeset is nodeset]
        for proposal in grouping.pack(snapshot, own, min(width(snapshot, job_class) for job_class in set(own))):
            orders.append(proposal.order(snapshot, walltime=2 * proposal.longest.limit))
    allowed, _ = caps.within_caps(snapshot, orders)
    return Plan(orders=allowed, releases=releases)
