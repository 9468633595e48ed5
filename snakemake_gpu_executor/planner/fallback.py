"""Plans that need no estimate: for an allocation that is already there, and for when the model has failed."""

import math
from collections import Counter

from snakemake_gpu_executor.model.allocation import Stage
from snakemake_gpu_executor.model.cluster import Size
from snakemake_gpu_executor.model.job import JobClass
from snakemake_gpu_executor.model.scheduling import AllocationSpec
from snakemake_gpu_executor.planner.caps import within_caps
from snakemake_gpu_executor.planner.drafts import Draft
from snakemake_gpu_executor.planner.snapshot import Order, Plan, Snapshot


def in_place(snapshot: Snapshot) -> Plan:
    if not snapshot.waiting:
        return Plan()
    nodeset = next(iter(snapshot.waiting)).nodeset
    if not snapshot.allocations and not snapshot.queues[nodeset].broken:
        spec = AllocationSpec(nodeset.options, len(nodeset.node_names), Size(0, 1).at_least(nodeset.node), math.inf)
        return Plan(orders=[Order(nodeset, spec, (), "Nothing is submitted.")])
    # An empty machine that takes none of the waiting jobs has parked GPUs. Starting anew frees them.
    empty = (a for a in snapshot.allocations if a.stage is Stage.RUNNING and not a.jobs)
    return Plan(releases=[(allocation, "it cannot hold the waiting jobs") for allocation in empty])


def one_for_each_job(snapshot: Snapshot) -> Plan:
    config = snapshot.config
    unused = [a for a in snapshot.allocations if a.takes_work and (config.is_single_allocation or not a.placements)]
    for allocation in (a for a in unused if a.stage is Stage.RUNNING):
        for job_class, jobs in snapshot.waiting.items():
            if (config.is_single_allocation or job_class in allocation.sized_for) and allocation.ledger.find(
                job_class.shape, job_class.nodeset.options
            ):
                return Plan([(jobs[0], allocation)])
    if not snapshot.review or config.is_single_allocation:
        return in_place(snapshot) if snapshot.review else Plan()
    uncovered, releases = Counter({job_class: len(jobs) for job_class, jobs in snapshot.waiting.items()}), []
    for allocation in (a for a in snapshot.allocations if a.takes_work and not a.jobs):
        if allocation.stage is not Stage.RUNNING and (wanted := [k for k in allocation.sized_for if uncovered[k]]):
            uncovered[wanted[0]] -= 1
        else:
            releases.append((allocation, "no job needs it"))
    job_classes = (job_class for job_class in uncovered.elements() if not snapshot.queues[job_class.nodeset].broken)
    orders = (
        order_for(snapshot, job_class, "The planner failed, so each job gets an allocation.")
        for job_class in job_classes
    )
    return Plan((), list(within_caps(snapshot, orders)), releases)


def order_for(snapshot: Snapshot, job_class: JobClass, why: str) -> Order:
    draft = Draft.for_one(job_class)
    return Order(
        job_class.nodeset, draft.spec(snapshot, draft.size, draft.walltimes(snapshot, 1)[0]), (job_class,), why
    )
