"""Learns from pending reasons who is in the way: a limit, other users, or our own allocations."""

from collections import defaultdict

from snakemake_gpu_executor.cluster import Obstacle, Phase, Size
from snakemake_gpu_executor.policy.model import Allocation, Stage
from snakemake_gpu_executor.pool.state import State

SETTLED_AFTER = 10.0  # on an idle cluster too, a request reads as waiting for others for a moment


def read(state: State) -> None:
    running, pending, ours = defaultdict(list), defaultdict(list), defaultdict[str, Size](Size)
    for allocation in state.allocations.values():
        if allocation.status and allocation.status.phase not in (Phase.PENDING, Phase.ENDED):
            running[allocation.venue].append(allocation)
        elif allocation.status and allocation.stage is Stage.PENDING:
            pending[allocation.venue].append((allocation, allocation.status.obstacle))
        for node in allocation.ledger.nodes:
            ours[node.name] = ours[node.name].plus(node.size)
    for venue, lane in state.lanes.items():
        count, width = len(running[venue]), sum(allocation.width for allocation in running[venue])
        lane.peak = max(lane.peak[0], count), max(lane.peak[1], width)
        for allocation, obstacle in pending[venue]:
            is_full = obstacle is Obstacle.BUSY and _is_kept_out_by_us(allocation, width, ours)
            allocation.held_up = is_full or obstacle in (Obstacle.LIMIT, Obstacle.JOB_LIMIT)
            allocation.was_held_up |= allocation.held_up
            is_settled = state.now - allocation.stage_since > SETTLED_AFTER
            if obstacle is Obstacle.JOB_LIMIT and count:
                state.limit(venue, jobs=lane.peak[0])
            elif obstacle is Obstacle.LIMIT and (count or len(allocation.sized_for) > 1):
                state.limit(venue, width=max(width + allocation.width - 1, lane.peak[1]))
            elif is_settled and obstacle is Obstacle.BUSY and not (lane.crowded or allocation.was_held_up):
                lane.crowded = True
                state.doubt(a for a in state.allocations.values() if a.venue is venue and a.bulk > 1)


def _is_kept_out_by_us(allocation: Allocation, width: int, ours: dict[str, Size]) -> bool:
    """Whether it would lack room even if the nodes had no other user."""
    venue, spec = allocation.venue, allocation.spec
    full = sum(not venue.node.minus(held).holds(spec.size) for name, held in ours.items() if name in venue.node_names)
    return width + allocation.width > venue.capacity or len(venue.node_names) - full < spec.nodes
