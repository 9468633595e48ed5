"""Plans that need no estimate: for an allocation that is already there, and for when the model has failed."""

import math
from collections import Counter

from snakemake_gpu_executor.cluster import AllocationSpec, Size
from snakemake_gpu_executor.policy.caps import within_caps
from snakemake_gpu_executor.policy.drafts import Draft
from snakemake_gpu_executor.policy.model import Stage
from snakemake_gpu_executor.policy.snapshot import Order, Plan, Snapshot


def in_place(snapshot: Snapshot) -> Plan:
    if not snapshot.waiting:
        return Plan()
    venue = next(iter(snapshot.waiting)).venue
    if not snapshot.allocations and not snapshot.queues[venue].broken:
        spec = AllocationSpec(venue.route, len(venue.node_names), Size(0, 1).at_least(venue.node), math.inf)
        return Plan(orders=[Order(venue, spec, (), "Nothing is submitted.")])
    # An empty machine that takes none of the waiting jobs has parked GPUs. Starting anew frees them.
    empty = (a for a in snapshot.allocations if a.stage is Stage.RUNNING and not a.jobs)
    return Plan(releases=[(allocation, "it cannot hold the waiting jobs") for allocation in empty])


def one_for_each_job(snapshot: Snapshot) -> Plan:
    terms = snapshot.terms
    unused = [a for a in snapshot.allocations if a.takes_work and (terms.embedded or not a.placements)]
    for allocation in (a for a in unused if a.stage is Stage.RUNNING):
        for kind, jobs in snapshot.waiting.items():
            if (terms.embedded or kind in allocation.sized_for) and allocation.ledger.find(
                kind.shape, kind.venue.route
            ):
                return Plan([(jobs[0], allocation)])
    if not snapshot.review or terms.embedded:
        return in_place(snapshot) if snapshot.review else Plan()
    uncovered, releases = Counter({kind: len(jobs) for kind, jobs in snapshot.waiting.items()}), []
    orders: list[Order] = []
    for allocation in (a for a in snapshot.allocations if a.takes_work and not a.jobs):
        if allocation.stage is not Stage.RUNNING and (wanted := [k for k in allocation.sized_for if uncovered[k]]):
            uncovered[wanted[0]] -= 1
        else:
            releases.append((allocation, "no job needs it"))
    for kind in (kind for kind in uncovered.elements() if not snapshot.queues[kind.venue].broken):
        draft = Draft.for_one(kind)
        spec = draft.spec(snapshot, draft.size, draft.walltimes(snapshot, 1)[0])
        orders.append(Order(kind.venue, spec, (kind,), "The planner failed, so each job gets an allocation."))
    return Plan((), list(within_caps(snapshot, orders)), releases)
