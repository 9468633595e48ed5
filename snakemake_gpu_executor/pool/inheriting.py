"""Takes in the allocations, and the jobs in them, that an earlier Snakemake left."""

from dataclasses import replace
from fractions import Fraction

from snakemake_gpu_executor.model.allocation import Allocation, Stage
from snakemake_gpu_executor.model.cluster import Size
from snakemake_gpu_executor.model.config import PlannerConfig
from snakemake_gpu_executor.model.job import Job, JobClass, job_class_of
from snakemake_gpu_executor.model.layout import Layout
from snakemake_gpu_executor.model.ledger import Ledger, Share
from snakemake_gpu_executor.model.shapes import NodeSet, Shape, seats_in
from snakemake_gpu_executor.pool.actions import CancelAction
from snakemake_gpu_executor.pool.events import Adopted, Booked, Inherited, TookOverEvent
from snakemake_gpu_executor.pool.jobs import Jobs
from snakemake_gpu_executor.pool.state import State

HANDOVER = 3.0  # for Snakemake to hand over the jobs that a request was made for, lest it lose its place
FINEST_FRACTION = 1_000_000


def take_in(state: State, jobs: Jobs, event: TookOverEvent) -> None:
    state.numbers_used = max(state.numbers_used, event.numbers_used)
    job_classes = [
        *state.dag.coming,
        *state.waiting,
        *(job.spec.job_class for heir in event.allocations for job in heir.jobs),
    ]
    for inherited in event.allocations:
        allocation = state.allocations[inherited.number] = _allocation(inherited.number, inherited.booked, job_classes)
        state.queue(allocation.nodeset)
        _restore(state, allocation, inherited)
        shares: dict[int, Share] = {}
        for adopted in inherited.jobs:
            job = jobs.admit(adopted.spec)
            _seat(job, adopted, allocation, shares, state.config)
            jobs.adopt(job, allocation, state.now - adopted.age, adopted.has_started)
    state.should_place |= bool(event.allocations)


def _allocation(number: int, booked: Booked, job_classes: list[JobClass]) -> Allocation:
    """In this run's own node set and kinds where it has like ones, since the policy tells those apart by identity."""
    nodeset = next(
        (job_class.nodeset for job_class in job_classes if _is_same(job_class.nodeset, booked.nodeset)), booked.nodeset
    )
    known = {
        (job_class.rule, job_class.shape, job_class.runtime): job_class
        for job_class in job_classes
        if job_class.nodeset is nodeset
    }
    sized_for = (known.get(job) or job_class_of(job[0], (nodeset, job[1]), job[2]) for job in booked.sized_for)
    return Allocation(number, nodeset, booked.spec, tuple(sized_for), bulk=booked.bulk)


def _is_same(one: NodeSet, other: NodeSet) -> bool:
    """Which nodes are up, and what is left of a budget, change from day to day."""
    keys = {(s.options, s.partition, s.solo, s.min_nodes, bool(s.node.gpus)) for s in (one, other)}
    return len(keys) == 1 and bool(one.node_names & other.node_names)


def _restore(state: State, allocation: Allocation, inherited: Inherited) -> None:
    since = allocation.submitted_at = allocation.queued_at = allocation.stage_since = state.now - inherited.age
    allocation.stage = Stage.PENDING
    if grant := inherited.grant:
        allocation.stage, allocation.ledger, allocation.has_run_a_job = Stage.RUNNING, Ledger(grant.nodes), True
        allocation.started_at, allocation.ends_at = since, state.now + grant.seconds_left
        allocation.heard_at = allocation.empty_since = state.now
        allocation.placements, allocation.draining = inherited.placements, inherited.is_draining
    elif inherited.is_confirmed:
        state.gathers_until = state.now + HANDOVER
    else:
        state.move(allocation, Stage.UNSURE)
    if inherited.is_released:
        allocation.draining = True
        state.move(allocation, Stage.RELEASED)
        state.actions.append(CancelAction(allocation.number))


def _seat(job: Job, adopted: Adopted, allocation: Allocation, shares: dict[int, Share], config: PlannerConfig) -> None:
    """In the share that it really has, whatever its rule asks for by now."""
    held, nodes = _shape(adopted.layout), {node.name: node for node in allocation.ledger.nodes}
    own = held
    if held.fraction:
        own = job.shape if held.fraction == job.shape.fraction else _part_of(held, adopted.mem_mb, config)
    job.job_class, job.starts = job.job_class.but(own, job.job_class.needs_full_time), adopted.starts
    share = Share(held, [nodes[name] for name in adopted.layout.nodes], adopted.share)
    job.share = shares.setdefault(adopted.share, share)
    allocation.ledger.take(job.share, own)


def _part_of(step: Shape, mem_mb: int, config: PlannerConfig) -> Shape:
    size, cpus = step.parts[0], step.cpus_per_task - config.gpu_jobs_first_cpu_free
    seats = seats_in(size, cpus, mem_mb, step.seats)
    return replace(step, parts=(Size(1, cpus * seats, mem_mb * seats).at_most(size),), seats=seats)


def _shape(layout: Layout) -> Shape:
    fraction = Fraction(layout.fraction).limit_denominator(FINEST_FRACTION) if layout.fraction else None
    sizes, tasks = tuple(part.size for part in layout.parts), tuple(part.tasks for part in layout.parts)
    whole = Shape(sizes, tasks, layout.cpus_per_task, layout.gpus_per_task, layout.launched)
    return replace(whole, fraction=fraction, seats=int(1 / fraction)) if fraction else whole
