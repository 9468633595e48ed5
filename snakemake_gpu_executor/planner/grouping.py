"""Which of a node set's jobs share a new allocation."""

import itertools
from collections import Counter, deque
from collections.abc import Iterable, Sequence

from snakemake_gpu_executor.model.job import JobClass
from snakemake_gpu_executor.model.limits import times_in
from snakemake_gpu_executor.model.shapes import EPSILON, NodeSet, need_per_width
from snakemake_gpu_executor.planner import cost, milp
from snakemake_gpu_executor.planner.proposals import MAX_LOOKAHEAD, Proposal
from snakemake_gpu_executor.planner.snapshot import Snapshot

# A few cores start sooner than a whole node, and nothing is gained by holding more together.
MAX_CPUS = 32


def widths(snapshot: Snapshot, nodeset: NodeSet, jobs: Counter[JobClass]) -> list[int]:
    """Return the widths on each node that are worth trying: the narrowest job's, twice that, and so on."""
    queue = snapshot.queues[nodeset]
    max_gpus, max_cpus, _ = queue.limits.largest
    # A node may hold fewer of these jobs than it has GPUs for, by their CPUs or memory.
    filled = times_in(nodeset.node, need_per_width((job.shape, count) for job, count in jobs.items()))
    widest = min(int(filled + EPSILON), queue.widest, max_gpus if nodeset.node.gpus else min(max_cpus, MAX_CPUS))
    found = [min(nodeset.width(job_class.shape.largest) for job_class in jobs)]
    while found[-1] < widest and not nodeset.solo:
        found.append(int(min(2 * found[-1], widest)))
    return found


def group(snapshot: Snapshot, nodeset: NodeSet, jobs: Sequence[JobClass]) -> list[Proposal]:
    """Return the allocations for the jobs: of the width that is set, or else the cheapest."""
    node_width = nodeset.width(nodeset.node)
    if nodeset.whole_nodes or nodeset.fixed_gpus:
        return pack(snapshot, jobs, node_width)
    if snapshot.queues[nodeset].width > 1:
        return pack(snapshot, jobs, snapshot.queues[nodeset].width)

    def total(proposals: Iterable[Proposal]) -> float:
        return sum(cost.of_proposal(snapshot, proposal) for proposal in proposals)

    plans = [pack(snapshot, jobs, width) for width in widths(snapshot, nodeset, Counter(jobs))]
    costs = {proposal.job_classes: total([proposal]) for proposal in dict.fromkeys(itertools.chain(*plans))}
    # A mix of widths can win only if the jobs differ, and some of them cost less together than apart.
    is_cheaper_together = (costs[column] < total(map(Proposal.for_one, column)) for column in costs)
    if snapshot.config.use_solver and len(set(jobs)) > 1 and any(is_cheaper_together):
        columns = milp.mix(costs, Counter(jobs))
        plans.append([proposal for column in columns for proposal in pack(snapshot, column, node_width)])
    return min(filter(None, plans), key=total)


def pack(snapshot: Snapshot, jobs: Iterable[JobClass], max_width: int) -> list[Proposal]:
    """Return allocations for the jobs in their order. Each takes the first job that is left, and the next that fit."""
    proposals = []
    left = deque(jobs)
    while left:
        proposal = Proposal.for_one(left.popleft())
        node = proposal.nodeset.node
        narrowed = node._replace(gpus=max_width) if node.gpus else node._replace(cpus=max_width)
        max_size = narrowed.at_most(node).at_least(proposal.asked)
        passed_over: list[JobClass] = []
        while left and len(passed_over) < MAX_LOOKAHEAD and not proposal.is_full(max_size):
            job_class = left.popleft()
            if larger := proposal.with_job(snapshot, job_class, max_size):
                proposal = larger
            else:
                passed_over.append(job_class)
        left.extendleft(reversed(passed_over))
        proposals.append(proposal)
    return proposals


def why(snapshot: Snapshot, proposal: Proposal) -> str:
    """Return the reason for an allocation's width, as `snakemake-gpu plan` shows it."""
    nodeset = proposal.nodeset
    has_several_jobs = len(proposal.job_classes) > 1
    reasons = {
        f"Its job may not share an allocation, because of {nodeset.why_solo}.": nodeset.solo,
        "Nodes are billed whole here, so each is filled.": nodeset.whole_nodes,
        "--gpu-gpus-per-node sets its number of GPUs.": nodeset.fixed_gpus,
        "You may have only a few allocations at once, so each is for several jobs.": snapshot.queues[nodeset].width > 1,
        "Its jobs share a GPU.": has_several_jobs and any(job.shape.fraction for job in proposal.job_classes),
        "Its jobs declare a short runtime, so little can stand idle.": has_several_jobs,
        "Jobs may end far apart, and one allocation for several would be billed until the last has ended.": True,
    }
    return next(reason for reason, holds in reasons.items() if holds)
