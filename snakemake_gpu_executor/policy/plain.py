"""Plans that need no estimate: for an allocation that is already there, and for when the model has failed."""

import math
from collections import Counter

from snakemake_gpu_executor.model.allocation import Stage
from snakemake_gpu_executor.model.job import Kind
from snakemake_gpu_executor.model.scheduling import AllocationSpec
from snakemake_gpu_executor.model.site import Size
from snakemake_gpu_executor.policy.caps import within_caps
from snakemake_gpu_executor.policy.drafts import Draft
from snakemake_gpu_executor.policy.snapshot import Order, Plan, Snapshot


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
    terms = snapshot.terms
    unused = [a for a in snapshot.allocations if a.takes_work and (terms.embedded or not a.placements)]
    for allocation in (a for a in unused if a.stage is Stage.RUNNING):
        for kind, jobs in snapshot.waiting.items():
            if (terms.embedded or kind in allocation.sized_for) and allocation.ledger.find(
                kind.shape, kind.nodeset.options
            ):
                return Plan([(jobs[0], allocation)])
    if not snapshot.review or terms.embedded:
        return in_place(snapshot) if snapshot.review else Plan()
    uncovered, releases = Counter({kind: len(jobs) for kind, jobs in snapshot.waiting.items()}), []
    for allocation in (a for a in snapshot.allocations if a.takes_work and not a.jobs):
        if allocation.stage is not Stage.RUNNING and (wanted := [k for k in allocation.sized_for if uncovered[k]]):
            uncovered[wanted[0]] -= 1
        else:
            releases.append((allocation, "no job needs it"))
    kinds = (kind for kind in uncovered.elements() if not snapshot.queues[kind.nodeset].broken)
    orders = (order_for(snapshot, kind, "The planner failed, so each job gets an allocation.") for kind in kinds)
    return Plan((), list(within_caps(snapshot, orders)), releases)


def order_for(snapshot: Snapshot, kind: Kind, why: str) -> Order:
    draft = Draft.for_one(kind)
    return Order(kind.nodeset, draft.spec(snapshot, draft.size, draft.walltimes(snapshot, 1)[0]), (kind,), why)
