"""Gives jobs the shapes that follow from what has been learned of the GPUs, or of the jobs themselves."""

from collections import Counter

from msgspec import structs

from snakemake_gpu_executor.model.allocation import Stage
from snakemake_gpu_executor.model.job import JobClass
from snakemake_gpu_executor.model.shapes import Shape
from snakemake_gpu_executor.pool.events import RefittedEvent
from snakemake_gpu_executor.pool.jobs import Jobs
from snakemake_gpu_executor.pool.state import State


def apply(state: State, jobs: Jobs, event: RefittedEvent) -> None:
    state.dag.refit(event.coming)
    for job_class in event.coming.values():
        state.queue(job_class.nodeset)
    waiting = state.waiting_jobs()
    kept = _places_worth_keeping(state, {j.job_class: event.jobs[j.key][0] for j in waiting if j.key in event.jobs})
    for job in waiting:
        if job.key in event.unfit:
            jobs.drop(job, event.unfit[job.key])
        elif job.key in event.jobs and kept[job.job_class]:
            kept[job.job_class] -= 1
        elif job.key in event.jobs:
            state.take_out(job)
            job.spec = structs.replace(job.spec, job_class=event.jobs[job.key][0], tight_shape=event.jobs[job.key][1])
            jobs.enqueue(job)
    for job in (job for job in state.running_jobs() if job.key in event.jobs):  # should it run again
        job.spec = structs.replace(job.spec, job_class=event.jobs[job.key][0], tight_shape=event.jobs[job.key][1])
    state.review_within(0)


def _places_worth_keeping(state: State, changes: dict[JobClass, JobClass]) -> Counter[JobClass]:
    """A request lacks the CPUs for more sharers than it was made for. Its jobs stay so, rather than queue again."""
    kept = Counter[JobClass]()
    for allocation in state.allocations.values():
        waits_for_us = (allocation.held_up or allocation.was_held_up) and not allocation.has_begun
        if allocation.takes_work and not (allocation.stage is Stage.PLANNED or allocation.placements or waits_for_us):
            kept.update(
                old
                for old in allocation.sized_for
                if (new := changes.get(old))
                and _is_enough(old.shape, new.shape)
                and new.nodeset.options == old.nodeset.options
                and not allocation.ledger.could_hold(new.shape, new.nodeset.options)
            )
    return kept


def _is_enough(old: Shape, new: Shape) -> bool:
    return not old.fraction or (old.fraction >= (new.fraction or 1) and old.seat.holds(new.seat))
