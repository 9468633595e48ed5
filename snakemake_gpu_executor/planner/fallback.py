"""Plans that need no estimate: for an allocation that already exists, and for when the planner has failed."""

import math
from collections import Counter

from snakemake_gpu_executor.model.allocation import Stage
from snakemake_gpu_executor.model.cluster import Size
from snakemake_gpu_executor.model.scheduling import AllocationSpec
from snakemake_gpu_executor.planner.caps import within_caps
from snakemake_gpu_executor.planner.proposals import Proposal
from snakemake_gpu_executor.planner.snapshot import Order, Plan, Snapshot, Start


def in_place(snapshot: Snapshot) -> Plan:
    """Review a run in an existing allocation, where an order only starts the agent. No job could start just now."""
    if not snapshot.waiting:
        return Plan()
    nodeset = next(iter(snapshot.waiting)).nodeset
    if not snapshot.allocations and not snapshot.queues[nodeset].broken:
        size = Size(cpus=1).at_least(nodeset.node)
        spec = AllocationSpec(nodeset.options, len(nodeset.node_names), size, math.inf)
        return Plan(orders=[Order(nodeset, spec, (), "Nothing is submitted.")])
    # An empty machine that takes none of the waiting jobs has parked GPUs. A new agent frees them.
    releases = [
        (allocation, "it cannot hold the waiting jobs")
        for allocation in snapshot.allocations
        if allocation.stage is Stage.RUNNING and not allocation.jobs
    ]
    return Plan(releases=releases)


def one_for_each_job(snapshot: Snapshot) -> Plan:
    """Plan as the baseline does. The pool calls this once `plan.decide` has raised an exception."""
    start = _next_start(snapshot)
    if start or not snapshot.review:
        return Plan(start=start)
    if snapshot.config.is_single_allocation:
        return in_place(snapshot)

    # Match each request that has not started with one waiting job.
    unmatched = Counter({job_class: len(jobs) for job_class, jobs in snapshot.waiting.items()})
    releases = []
    for allocation in snapshot.allocations:
        if allocation.jobs or not allocation.takes_work:
            continue
        wanted = [job_class for job_class in allocation.sized_for if unmatched[job_class]]
        if wanted and allocation.stage is not Stage.RUNNING:
            unmatched[wanted[0]] -= 1
        else:
            releases.append((allocation, "no job needs it"))
    orders = (
        Proposal.for_one(job_class).order(snapshot, "After an internal error, each job gets an allocation.")
        for job_class in unmatched.elements()
        if not snapshot.queues[job_class.nodeset].broken
    )
    allowed, _ = within_caps(snapshot, orders)
    return Plan(orders=allowed, releases=releases)


def _next_start(snapshot: Snapshot) -> Start | None:
    """Return a job with an unused allocation that was requested for it. An existing allocation takes any job."""
    takes_any_job = snapshot.config.is_single_allocation
    for allocation in snapshot.allocations:
        if (
            allocation.stage is not Stage.RUNNING
            or allocation.draining
            or (allocation.placements and not takes_any_job)
        ):
            continue
        for job_class, jobs in snapshot.waiting.items():
            is_wanted = takes_any_job or job_class in allocation.sized_for
            if is_wanted and allocation.ledger.find(job_class.shape, job_class.nodeset.options):
                return Start(jobs[0], allocation, job_class)
    return None
