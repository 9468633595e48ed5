"""Takes in the allocations that an earlier Snakemake left, and the jobs in them.

The planner tells node sets and job classes apart by identity, and the earlier process had its own
objects. So each allocation is put into this run's like ones, where it has any.
"""

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

from snakemake_gpu_executor.model.allocation import Allocation
from snakemake_gpu_executor.model.cluster import Size
from snakemake_gpu_executor.model.config import PlannerConfig
from snakemake_gpu_executor.model.job import JobClass, job_class_of
from snakemake_gpu_executor.model.ledger import Share
from snakemake_gpu_executor.model.shapes import Candidate, Layout, NodeSet, Shape, seats_in
from snakemake_gpu_executor.pool.allocations import Allocations
from snakemake_gpu_executor.pool.events import AdoptedAllocation, AdoptedJob, PlannedJob
from snakemake_gpu_executor.pool.jobs import Jobs

# A layout has its fraction as a float, from which a denominator up to this is recovered.
MAX_DENOMINATOR = 1_000_000


def adopt(
    adopted: AdoptedAllocation,
    known_classes: Sequence[JobClass],
    allocations: Allocations,
    jobs: Jobs,
    config: PlannerConfig,
) -> Allocation:
    nodeset = _own_nodeset(adopted.request.nodeset, known_classes)
    sized_for = _own_classes(adopted.request.sized_for, nodeset, known_classes)
    allocation = allocations.adopt(adopted, nodeset, sized_for)
    nodes = {node.name: node for node in allocation.ledger.nodes}
    shares: dict[int, Share] = {}
    for job in adopted.jobs:
        step = _step_shape(job.layout)
        if job.share not in shares:
            shares[job.share] = Share(step, [nodes[name] for name in job.layout.nodes], job.share)
        jobs.adopt(job, allocation, shares[job.share], _own_shape(job, step, config))
    return allocation


def _own_nodeset(earlier: NodeSet, known_classes: Sequence[JobClass]) -> NodeSet:
    for job_class in known_classes:
        nodeset = job_class.nodeset
        if _lasting_fields(nodeset) == _lasting_fields(earlier) and nodeset.node_names & earlier.node_names:
            return nodeset
    return earlier


def _lasting_fields(nodeset: NodeSet) -> object:
    """Which nodes are up, and what is left of a budget, change from day to day. These fields do not."""
    return nodeset.options, nodeset.partition, nodeset.solo, nodeset.min_nodes, bool(nodeset.node.gpus)


def _own_classes(
    planned_jobs: Sequence[PlannedJob], nodeset: NodeSet, known_classes: Sequence[JobClass]
) -> tuple[JobClass, ...]:
    known = {
        PlannedJob(job_class.rule, job_class.shape, job_class.runtime): job_class
        for job_class in known_classes
        if job_class.nodeset is nodeset
    }
    return tuple(
        known.get(job) or job_class_of(job.rule, (Candidate(nodeset, job.shape),), job.runtime) for job in planned_jobs
    )


def _step_shape(layout: Layout) -> Shape:
    """Return the shape of the step that the job really runs in, whatever its rule asks for by now."""
    shape = Shape(
        parts=tuple(part.size for part in layout.parts),
        tasks=tuple(part.tasks for part in layout.parts),
        cpus_per_task=layout.cpus_per_task,
        gpus_per_task=layout.gpus_per_task,
        launched=layout.launched,
    )
    if not layout.fraction:
        return shape
    fraction = Fraction(layout.fraction).limit_denominator(MAX_DENOMINATOR)
    return replace(shape, fraction=fraction, seats=int(1 / fraction))


def _own_shape(job: AdoptedJob, step: Shape, config: PlannerConfig) -> Shape:
    """Return what the job takes of its step, which is all of it unless the job shares a GPU."""
    if not step.fraction:
        return step
    if step.fraction == job.spec.job_class.shape.fraction:
        return job.spec.job_class.shape
    cpus = step.cpus_per_task
    if config.gpu_jobs_first_cpu_free:
        cpus -= 1
    seats = seats_in(step.parts[0], cpus, job.mem_mb, step.seats)
    size = Size(1, cpus * seats, job.mem_mb * seats).at_most(step.parts[0])
    return replace(step, parts=(size,), seats=seats)
