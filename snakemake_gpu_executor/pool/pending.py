"""Decides what follows each `PendingReason`: wait, infer a limit, or ask for less.

A back end's `states.py` translates the scheduler's own reasons into these.

    OTHER      Wait.
    ON_HOLD    Wait, but do not learn the queue's wait from it.
    BUSY       Wait. If other users are in the way, larger requests wait longer, so plan them anew.
    JOB_LIMIT  No more allocations may run than have run at once. So make them wider.
    LIMIT      No more width may run than runs now, plus a little less than this request asks for.
    NEVER      Ask for less, or reject the jobs if they need it all.

To add a `PendingReason`, give it patterns in each back end's `states.py`, raise `PROTOCOL`, and answer three questions
here. Each is a `match`, so mypy names those that lack the new case.

    Is the request given up?                 `_as_refusal`.
    Do our own allocations cause the wait?   `_waits_for_us`.
    What else follows?                       `_learn_from`, which may also tell the user with `Turn.say_once`, or keep
                                             the wait out of the estimates with `Allocations.note_skewed_wait`.

Its tests belong in tests/unit/test_pending.py.
"""

from collections import defaultdict
from dataclasses import replace
from typing import assert_never

from snakemake_gpu_executor.model.allocation import Allocation, Stage
from snakemake_gpu_executor.model.cluster import Size
from snakemake_gpu_executor.model.limits import Limits, times_in
from snakemake_gpu_executor.model.scheduling import Excess, PendingReason, Phase, Refusal, Status, SubmitFailure
from snakemake_gpu_executor.model.shapes import NodeSet
from snakemake_gpu_executor.pool.allocations import Allocations
from snakemake_gpu_executor.pool.jobs import Jobs
from snakemake_gpu_executor.pool.queues import Concurrency, Queues, QueueState
from snakemake_gpu_executor.pool.submitting import Submitter
from snakemake_gpu_executor.pool.turn import Turn

# Even on an idle cluster a request reads as BUSY for a moment, so that counts only after these seconds.
BUSY_AFTER = 10.0

# The user is told why requests are pending once one has waited these seconds.
NOTICE_AFTER = 60.0
# The user is told of other partitions once a request has waited these seconds.
ADVICE_AFTER = 180.0


class PendingAllocations:
    def __init__(self, turn: Turn, allocations: Allocations, queues: Queues, jobs: Jobs, submitter: Submitter) -> None:
        self._turn = turn
        self._allocations = allocations
        self._queues = queues
        self._jobs = jobs
        self._submitter = submitter

    def check(self, allocation: Allocation, status: Status, waited: float) -> None:
        """Give up a request that waiting will not help, and the like ones with it."""
        refusal = self._as_refusal(allocation, status)
        if not refusal:
            if waited > NOTICE_AFTER:
                self._turn.say_once(f"Allocations are pending: {status.reason}. `snakemake-gpu status` lists them.")
            if waited > ADVICE_AFTER:
                self._advise_other_partitions(allocation.nodeset)
            return
        for other in self._allocations.of(allocation.nodeset):
            is_alike = other.spec == allocation.spec or other.wait_factor > 1
            if is_alike and other.stage in (Stage.PLANNED, Stage.PENDING) and not other.has_begun:
                self._allocations.release(other, status.reason)
        self._submitter.reduce_or_reject(allocation, refusal)

    def _advise_other_partitions(self, nodeset: NodeSet) -> None:
        for job_class, line in self._jobs.waiting.items():
            others = line[0].spec.other_partitions
            if others and job_class.in_place(nodeset):
                self._turn.say_once(
                    f"Jobs of rule {job_class.rule} are waiting in {nodeset.label}, and {', '.join(others)} would suit "
                    f"them too, though perhaps with other GPUs or prices. To use all that suit, set "
                    "--gpu-partitions all, or list those that you want.",
                    explains_wait=True,
                    topic="other partitions",
                )
                return

    def _as_refusal(self, allocation: Allocation, status: Status) -> Refusal | None:
        """Return the refusal that the pending reason amounts to, or None if the request should wait."""
        refusal = Refusal(SubmitFailure.TOO_LARGE, status.reason, status.excess)
        match status.pending_reason:
            case PendingReason.NEVER:
                return refusal
            case PendingReason.LIMIT:
                return self._refusal_under_limit(allocation, status, refusal)
            case PendingReason.OTHER | PendingReason.ON_HOLD | PendingReason.BUSY | PendingReason.JOB_LIMIT:
                return None
            case _:
                assert_never(status.pending_reason)

    def _refusal_under_limit(self, allocation: Allocation, status: Status, refusal: Refusal) -> Refusal | None:
        allowed = self._queues.of(allocation.nodeset).limits.user
        if times_in(allowed, allocation.spec.total) < 1:  # The request alone exceeds what the user may have at once.
            known = ", ".join(Limits(user=allowed).in_words())
            return replace(refusal, message=f"{status.reason}, since you may have {known}")
        # A request that cannot shrink waits for the budget, as its job would by itself.
        if status.excess is Excess.BUDGET and self._submitter.can_reduce(allocation, refusal):
            return refusal
        return None

    def infer_limits(self) -> None:
        """Learn from all statuses together who is in the way: a limit, other users, or our own allocations."""
        running = defaultdict[NodeSet, list[Allocation]](list)
        pending = defaultdict[NodeSet, list[tuple[Allocation, Status]]](list)
        held_by_node = defaultdict[str, Size](Size)
        for allocation in self._allocations:
            status = allocation.status
            if status and status.phase not in (Phase.PENDING, Phase.ENDED):
                running[allocation.nodeset].append(allocation)
            elif status and allocation.stage is Stage.PENDING:
                pending[allocation.nodeset].append((allocation, status))
            for node in allocation.ledger.nodes:
                held_by_node[node.name] = held_by_node[node.name].plus(node.size)

        for queue in self._queues:
            ours = running[queue.nodeset]
            concurrency = Concurrency(len(ours), sum(allocation.width for allocation in ours))
            if queue.note_running(concurrency):
                self._turn.review_within(0)
            reasons = {status.pending_reason for _, status in pending[queue.nodeset]}
            pends_at_limit = PendingReason.LIMIT in reasons or PendingReason.JOB_LIMIT in reasons
            if pends_at_limit and not queue.pends_at_limit and len(self._queues) > 1:
                self._turn.review_within(0)  # An idle allocation of another queue may be what fills the limit.
            queue.set_pends_at_limit(pends_at_limit)
            for allocation, status in pending[queue.nodeset]:
                waits_for_us = _waits_for_us(allocation, status, concurrency, held_by_node)
                self._allocations.set_waits_for_us(allocation, waits_for_us)
                if waits_for_us:
                    queue.confirm_limit(self._turn.now)
                self._learn_from(queue, allocation, status, concurrency)

    def _learn_from(self, queue: QueueState, allocation: Allocation, status: Status, running: Concurrency) -> None:
        match status.pending_reason:
            case PendingReason.JOB_LIMIT:
                if running.allocations:  # Otherwise the user's other jobs fill the limit.
                    self._allocations.note_limit(queue.nodeset, max_jobs=queue.peak.allocations)
            case PendingReason.LIMIT:
                self._learn_from_limit(queue, allocation, status, running)
            case PendingReason.BUSY:
                self._learn_from_busy(queue, allocation)
            case PendingReason.ON_HOLD:
                self._allocations.note_skewed_wait(allocation)
            case PendingReason.OTHER | PendingReason.NEVER:
                pass  # `check` has dealt with NEVER.
            case _:
                assert_never(status.pending_reason)

    def _learn_from_limit(
        self, queue: QueueState, allocation: Allocation, status: Status, running: Concurrency
    ) -> None:
        is_packed = len(allocation.sized_for) > 1
        if status.excess is Excess.MEMORY and not queue.inferred.is_tight:  # Our padding may be what exceeds it.
            self._submitter.reduce(allocation, Refusal(SubmitFailure.TOO_LARGE, status.reason, status.excess))
            self._allocations.release(allocation, status.reason)
        elif running.allocations or is_packed:
            # CPUs are too many to give up one by one.
            may_fit = allocation.width - 1 if allocation.for_gpus else allocation.width // 2
            self._allocations.note_limit(queue.nodeset, max_width=max(running.width + may_fit, queue.peak.width, 1))
            can_be_narrower = is_packed and not queue.nodeset.has_min_size
            if can_be_narrower and allocation.width > queue.max_width:
                self._allocations.release(allocation, status.reason)

    def _learn_from_busy(self, queue: QueueState, allocation: Allocation) -> None:
        has_waited = self._turn.now - allocation.stage_since > BUSY_AFTER
        if has_waited and not queue.is_crowded and not allocation.has_skewed_wait:
            queue.note_crowded()
            self._allocations.mark_outdated(
                other for other in self._allocations.of(queue.nodeset) if other.wait_factor > 1
            )


def _waits_for_us(allocation: Allocation, status: Status, running: Concurrency, held_by_node: dict[str, Size]) -> bool:
    """Whether our own allocations, or a limit on them, keep the request pending."""
    match status.pending_reason:
        case PendingReason.LIMIT | PendingReason.JOB_LIMIT:
            return True
        case PendingReason.BUSY:
            return _is_kept_out_by_us(allocation, running.width, held_by_node)
        case PendingReason.OTHER | PendingReason.ON_HOLD | PendingReason.NEVER:
            return False
        case _:
            assert_never(status.pending_reason)


def _is_kept_out_by_us(allocation: Allocation, running_width: float, held_by_node: dict[str, Size]) -> bool:
    """Whether the request would lack room even if the nodes had no other user."""
    nodeset = allocation.nodeset
    if running_width + allocation.width > nodeset.capacity:
        return True
    full_nodes = 0
    for name, held in held_by_node.items():
        if name in nodeset.node_names and not nodeset.node.minus(held).holds(allocation.spec.size):
            full_nodes += 1
    return len(nodeset.node_names) - full_nodes < allocation.spec.nodes
