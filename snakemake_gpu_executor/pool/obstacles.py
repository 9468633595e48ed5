"""Learns from pending reasons who is in the way: a limit, other users, or our own allocations."""

from collections import defaultdict

from snakemake_gpu_executor.model.allocation import Allocation, Stage
from snakemake_gpu_executor.model.scheduling import Obstacle, Phase
from snakemake_gpu_executor.model.site import Size
from snakemake_gpu_executor.pool.state import State

SETTLED_AFTER = 10.0  # on an idle cluster too, a request reads as waiting for others for a moment


def read(state: State) -> None:
    running, pending, ours = defaultdict(list), defaultdict(list), defaultdict[str, Size](Size)
    for allocation in state.allocations.values():
        if allocation.status and allocation.status.phase not in (Phase.PENDING, Phase.ENDED):
            running[allocation.nodeset].append(allocation)
        elif allocation.status and allocation.stage is Stage.PENDING:
            pending[allocation.nodeset].append((allocation, allocation.status.obstacle))
        for node in allocation.ledger.nodes:
            ours[node.name] = ours[node.name].plus(node.size)
    for nodeset, queue in state.queues.items():
        count, width = len(running[nodeset]), sum(allocation.width for allocation in running[nodeset])
        queue.peak = max(queue.peak[0], count), max(queue.peak[1], width)
        for allocation, obstacle in pending[nodeset]:
            is_full = obstacle is Obstacle.BUSY and _is_kept_out_by_us(allocation, width, ours)
            allocation.held_up = is_full or obstacle in (Obstacle.LIMIT, Obstacle.JOB_LIMIT)
            allocation.was_held_up |= allocation.held_up
            is_settled = state.now - allocation.stage_since > SETTLED_AFTER
            if obstacle is Obstacle.JOB_LIMIT and count:
                state.limit(nodeset, jobs=queue.peak[0])
            elif obstacle is Obstacle.LIMIT and (count or len(allocation.sized_for) > 1):
                state.limit(nodeset, width=max(width + allocation.width - 1, queue.peak[1]))
            elif is_settled and obstacle is Obstacle.BUSY and not (queue.crowded or allocation.was_held_up):
                queue.crowded = True
                state.doubt(a for a in state.allocations.values() if a.nodeset is nodeset and a.bulk > 1)


def _is_kept_out_by_us(allocation: Allocation, width: int, ours: dict[str, Size]) -> bool:
    """Whether it would lack room even if the nodes had no other user."""
    nodeset, spec = allocation.nodeset, allocation.spec
    full = sum(
        not nodeset.node.minus(held).holds(spec.size) for name, held in ours.items() if name in nodeset.node_names
    )
    return width + allocation.width > nodeset.capacity or len(nodeset.node_names) - full < spec.nodes
