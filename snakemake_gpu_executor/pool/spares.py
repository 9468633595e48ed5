"""With --gpu-linger, allocations that no job needs any more wait for the run's end, and then for the next run."""

import math

from snakemake_gpu_executor.model.allocation import Allocation, Stage
from snakemake_gpu_executor.pool.state import State


def is_worth_keeping(state: State, allocation: Allocation) -> bool:
    is_used_up = allocation.nodeset.solo and allocation.placements
    is_sound = allocation.stage is Stage.RUNNING and not (allocation.draining or allocation.outdated or is_used_up)
    return bool(state.config.linger) and is_sound and not allocation.jobs


def give_back(state: State, allocation: Allocation, reason: str) -> None:
    if is_worth_keeping(state, allocation):
        allocation.is_spare = True
    else:
        state.release(allocation, reason)


def mind(state: State) -> float:
    """Returns when to call again."""
    due = math.inf
    for allocation in [a for a in state.allocations.values() if a.is_spare and not a.draining]:
        if state.now >= (until := allocation.empty_since + state.config.linger):
            state.release(allocation, "it has been idle for as long as --gpu-linger")
        elif _is_in_the_way(state, allocation):
            state.release(allocation, "waiting jobs need its place")
        else:
            due = min(due, until)
    return due


def _is_in_the_way(state: State, spare: Allocation) -> bool:
    config, queues = state.config, [state.queue(job_class.nodeset) for job_class in state.waiting]
    caps_gpus = spare.for_gpus and (config.max_gpus or config.max_allocations)
    return any(
        config.max_cpus or (caps_gpus and queue.nodeset.node.gpus) or queue.is_full or queue.is_held_up
        for queue in queues
    ) or bool(queues and any(a.held_up or _waits_to_be_submitted(state, a) for a in state.allocations.values()))


def _waits_to_be_submitted(state: State, allocation: Allocation) -> bool:
    ours = (a for a in state.allocations.values() if a.nodeset is allocation.nodeset and a.stage is not Stage.PLANNED)
    most = state.queue(allocation.nodeset).limits.submitted_jobs
    return allocation.stage is Stage.PLANNED and sum(1 for _ in ours) >= most
