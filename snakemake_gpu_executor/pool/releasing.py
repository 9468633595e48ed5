"""Gives back the allocations that the DAG has no use for."""

from snakemake_gpu_executor.pool.admission import serves
from snakemake_gpu_executor.pool.model import Allocation, Stage
from snakemake_gpu_executor.pool.state import State


def unused(state: State) -> list[Allocation]:
    """Allocations that run nothing, and queued ones that no waiting job would use."""
    return [
        a
        for a in state.allocations.values()
        if (a.stage is Stage.RUNNING and not a.jobs)
        or (a.stage in (Stage.PLANNED, Stage.PENDING) and (a.draining or not a.needed or state.halted))
    ]


def release_unused(state: State, candidates: list[Allocation]) -> None:
    hopeful = []
    for allocation in candidates:
        if reason := _reason_to_release(state, allocation):
            state.release(allocation, reason)
        elif not state.policy.embedded:
            hopeful.append(allocation)
    for for_gpus in {allocation.for_gpus for allocation in hopeful}:
        alike = [allocation for allocation in hopeful if allocation.for_gpus == for_gpus]
        for allocation in _unwanted(state, alike, for_gpus):
            state.release(allocation, "no job will need it soon")


def _reason_to_release(state: State, allocation: Allocation) -> str | None:
    if state.halted:
        return "the run is stopping"
    if allocation.draining or (allocation.venue.solo and allocation.placements):
        return "it takes no more jobs"
    if allocation.stage is not Stage.RUNNING:
        return None
    if state.policy.embedded:
        # An empty machine that takes none of the waiting jobs has parked GPUs. Starting anew frees them.
        return "it cannot hold the waiting jobs" if any(lane.queues for lane in state.lanes.values()) else None
    if state.starved and allocation.for_gpus:
        return "another job needs its place under the cap"
    # Even with a timeout of zero, Snakemake gets a moment to hand over the next job.
    if state.now - allocation.empty_since > max(state.idle_timeout, 1):
        return "it was idle for too long"
    return None


def _unwanted(state: State, candidates: list[Allocation], for_gpus: bool) -> list[Allocation]:
    """The candidates left over once the jobs that are coming soon have their places."""
    busy = [a for a in state.allocations.values() if a.jobs and a.takes_work and a.for_gpus == for_gpus]
    unwanted = sorted(candidates, key=lambda a: (a.stage is not Stage.RUNNING, a.width))
    room = {a: float(a.ledger.free_gpus if for_gpus else a.ledger.free_cpus) for a in [*busy, *unwanted]}
    for vertex, _ in state.outlook.coming(for_gpus, state.idle_timeout, state.in_hand(hopeful=True)):
        if not vertex.fitted:
            return []  # a checkpoint: nobody knows yet what follows
        venue, shape = vertex.fitted
        for allocation, free in room.items():
            if free > shape.weight - 1e-9 and serves(allocation, venue):
                if not allocation.ledger.could_hold(shape, venue.route):
                    continue
                room[allocation] -= shape.weight
                if allocation in unwanted:
                    unwanted.remove(allocation)
                break
        if not unwanted:
            break
    return unwanted
