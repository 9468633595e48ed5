"""What the planner's choices cost, in GPU-seconds. docs/contributing/planner.md has the formula and a worked example.

cost = the bill  +  a fee for each allocation  +  haste * each job's price * how long it waits
"""

import math
from collections.abc import Sequence

from snakemake_gpu_executor.model.allocation import Allocation
from snakemake_gpu_executor.model.job import JobClass
from snakemake_gpu_executor.model.shapes import NodeSet
from snakemake_gpu_executor.planner import warmth
from snakemake_gpu_executor.planner.estimates import SAMPLES, Runtimes
from snakemake_gpu_executor.planner.proposals import Proposal
from snakemake_gpu_executor.planner.snapshot import Snapshot

# The runtimes as they follow from what the rules declare, with no evidence.
DECLARED = Runtimes({})


def until_all_have_ended(samples_by_job: Sequence[Sequence[float]]) -> float:
    """Return the mean of the longest of several independent times, each given by its equally likely samples."""
    ends = sorted((seconds, job) for job, samples in enumerate(samples_by_job) for seconds in samples)
    passed = [0] * len(samples_by_job)
    mean = 0.0
    all_ended_before = 0.0
    for seconds, job in ends:
        passed[job] += 1
        all_ended = math.prod(count / SAMPLES for count in passed)
        mean += seconds * (all_ended - all_ended_before)
        all_ended_before = all_ended
    return mean


def of_queueing(snapshot: Snapshot, nodeset: NodeSet, price: float) -> float:
    """Return what it costs to get a new allocation for ready jobs of this price."""
    prices = snapshot.config.prices
    return prices.fee + prices.haste * price * snapshot.queues[nodeset].wait.mean


def of_proposal(snapshot: Snapshot, proposal: Proposal) -> float:
    """Return the cost of a new allocation, which is billed until the last of its jobs has ended.

    Only the declared runtimes count here. They bound what can be lost, and earlier jobs do not.
    """
    seconds = until_all_have_ended([DECLARED[job_class].samples() for job_class in proposal.job_classes])
    prices = snapshot.config.prices
    queue = snapshot.queues[proposal.nodeset]
    longer_wait = queue.wait.mean * (proposal.wait_factor() - 1) if queue.crowded else 0.0
    return proposal.price * (seconds + prices.haste * longer_wait) + prices.fee


def is_worth_reusing(snapshot: Snapshot, allocation: Allocation, job_class: JobClass, jobs: int) -> bool:
    """Return whether so many like jobs cost less in the allocation than in new ones of their own."""
    runtime = snapshot.observed[job_class]
    running = [snapshot.observed[job.job_class].samples(job.age(snapshot.now)) for job in allocation.jobs.values()]
    held_longer = until_all_have_ended(running + [runtime.samples()] * jobs) - until_all_have_ended(running)
    seconds_apart = runtime.mean + warmth.seconds_saved(snapshot, allocation, job_class)
    apart = job_class.price * seconds_apart + of_queueing(snapshot, job_class.nodeset, job_class.price)
    return allocation.price * held_longer <= jobs * apart


def lead(snapshot: Snapshot, job_class: JobClass) -> float:
    """Return how long before a job is ready its allocation is requested, or 0 if that does not pay.

    About half of such requests start too early, and their fee is lost.
    """
    prices = snapshot.config.prices
    wait = snapshot.queues[job_class.nodeset].wait.median
    return wait if prices.haste * job_class.price * wait > 2 * prices.fee else 0.0


def longest_hold(snapshot: Snapshot, allocation: Allocation) -> float:
    """Return for how long an empty allocation can wait for a job before a new one would have been cheaper."""
    config = snapshot.config
    if config.idle_timeout is not None:
        return max(config.idle_timeout, 1)  # Even with 0, Snakemake gets a moment to hand over the next job.
    break_even = of_queueing(snapshot, allocation.nodeset, allocation.price) / (allocation.price or 1)
    twice_the_wait = max(2 * snapshot.queues[allocation.nodeset].wait.mean, 30)
    # A new allocation would also be billed for starting the resident processes again.
    restarting = sum(
        idle.price * warmth.seconds_saved(snapshot, allocation, idle) for idle in allocation.idle_processes
    )
    return max(min(break_even, twice_the_wait, config.prices.longest_hold) + restarting / (allocation.price or 1), 1)
