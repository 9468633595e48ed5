"""Learns from pending reasons who is in the way: a limit, other users, or our own allocations."""

import math
from collections import defaultdict

from snakemake_gpu_executor.model.allocation import Allocation, Stage
from snakemake_gpu_executor.model.cluster import Size
from snakemake_gpu_executor.model.scheduling import Excess, PendingReason, Phase, Refusal, SubmitFailure
from snakemake_gpu_executor.pool.state import State
from snakemake_gpu_executor.pool.submitting import Submitter

SETTLED_AFTER = 10.0  # on an idle cluster too, a request reads as waiting for others for a moment


def read(state: State, submitter: Submitter) -> None:
    running, pending, ours = defaultdict(list), defaultdict(list), defaultdict[str, Size](Size)
    for allocation in state.allocations.values():
        if allocation.status and allocation.status.phase not in (Phase.PENDING, Phase.ENDED):
            running[allocation.nodeset].append(allocation)
        elif allocation.status and allocation.stage is Stage.PENDING:
            pending[allocation.nodeset].append((allocation, allocation.status))
        for node in allocation.ledger.nodes:
            ours[node.name] = ours[node.name].plus(node.size)
    for nodeset, queue in state.queues.items():
        count, width = len(running[nodeset]), sum(allocation.width for allocation in running[nodeset])
        queue.peak = max(queue.peak[0], count), max(queue.peak[1], width)
        if count > queue.max_jobs or width > queue.max_width:  # other jobs took part of what is allowed
            queue.max_jobs = queue.max_width = math.inf
            state.review_within(0)
        was_held_up = queue.is_held_up
        queue.is_held_up = any(
            s.pending_reason in (PendingReason.LIMIT, PendingReason.JOB_LIMIT) for _, s in pending[nodeset]
        )
        if queue.is_held_up and not was_held_up and len(state.queues) > 1:
            state.review_within(0)
        for allocation, status in pending[nodeset]:
            pending_reason = status.pending_reason
            is_full = pending_reason is PendingReason.BUSY and _is_kept_out_by_us(allocation, width, ours)
            allocation.held_up = is_full or pending_reason in (PendingReason.LIMIT, PendingReason.JOB_LIMIT)
            allocation.was_held_up |= allocation.held_up
            queue.limited_at = state.now if allocation.held_up else queue.limited_at
            is_settled = state.now - allocation.stage_since > SETTLED_AFTER
            if pending_reason is PendingReason.JOB_LIMIT and count:
                state.limit(nodeset, jobs=queue.peak[0])
            elif (
                pending_reason is PendingReason.LIMIT and status.excess is Excess.MEMORY and not queue.inferred.is_tight
            ):
                submitter.concede(allocation, Refusal(SubmitFailure.TOO_LARGE, status.reason, status.excess))
                state.release(allocation, status.reason)
            elif pending_reason is PendingReason.LIMIT and (count or len(allocation.sized_for) > 1):
                # CPUs are too many to give up one by one.
                fitting = allocation.width - 1 if allocation.for_gpus else allocation.width // 2
                state.limit(nodeset, width=max(width + fitting, queue.peak[1]))
                if (
                    allocation.width > queue.max_width
                    and len(allocation.sized_for) > 1
                    and not nodeset.min_gpu_equivalents
                ):
                    state.release(allocation, status.reason)
            elif is_settled and pending_reason is PendingReason.BUSY and not (queue.crowded or allocation.was_held_up):
                queue.crowded = True
                state.doubt(a for a in state.allocations.values() if a.nodeset is nodeset and a.bulk > 1)


def _is_kept_out_by_us(allocation: Allocation, width: int, ours: dict[str, Size]) -> bool:
    """Whether it would lack room even if the nodes had no other user."""
    nodeset, spec = allocation.nodeset, allocation.spec
    full = sum(
        not nodeset.node.minus(held).holds(spec.size) for name, held in ours.items() if name in nodeset.node_names
    )
    return width + allocation.width > nodeset.capacity or len(nodeset.node_names) - full < spec.nodes
