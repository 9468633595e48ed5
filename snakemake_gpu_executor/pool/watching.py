"""Asks the scheduler about allocations, as rarely as will do, and acts on the answers."""

import math
from collections.abc import Mapping
from dataclasses import replace

from snakemake_gpu_executor.model.allocation import Allocation, Stage
from snakemake_gpu_executor.model.limits import Limits, times_in
from snakemake_gpu_executor.model.scheduling import Excess, PendingReason, Phase, Refusal, Status, SubmitFailure
from snakemake_gpu_executor.model.units import format_duration
from snakemake_gpu_executor.pool import obstacles
from snakemake_gpu_executor.pool.actions import CancelAction, FenceAction, PendingAction, QueryAction
from snakemake_gpu_executor.pool.state import State
from snakemake_gpu_executor.pool.submitting import Submitter

AT_REST = 30.0
SOON = 1.0
MISSED_BEATS = 12.0  # agents report every five seconds
# For how long the scheduler must leave out an allocation, with no word from its agent, before it counts as gone.
LOST_SUBMISSION, LOST_ALLOCATION = 20.0, 60.0
SLOW_EXIT = 10.0
LONG_PENDING = 60.0

_ASKED_ABOUT = (Stage.UNSURE, Stage.PENDING, Stage.RUNNING, Stage.RELEASED)


class Watcher:
    def __init__(self, state: State, submitter: Submitter) -> None:
        self._state = state
        self._submitter = submitter
        self._asked_at = -math.inf
        self._asked_about: list[Allocation] = []  # until the answer comes
        self._failures = 0

    def hurry(self) -> None:
        """Ask at once. Nothing should be decided before the answer, if that comes soon."""
        if self._state.awaits_answer_until < self._state.now and not self._failures:
            self._asked_at = self._asked_at if self._asked_about else -math.inf
            self._state.awaits_answer_until = self._state.now + SOON

    def ask_if_due(self) -> float:
        """Returns when to call again."""
        state = self._state
        if (due := self._due()) > state.now:
            return due
        self._asked_about = [a for a in state.allocations.values() if a.stage in _ASKED_ABOUT]
        self._asked_at = state.now
        state.actions.append(QueryAction(tuple(allocation.number for allocation in self._asked_about)))
        return math.inf

    def _due(self) -> float:
        """Just after a change, answers matter; later they grow rarer."""
        due = math.inf
        for allocation in () if self._asked_about else self._state.allocations.values():
            if allocation.stage is Stage.RUNNING and not allocation.fault:
                assert allocation.heard_at is not None
                is_silent = self._state.now - allocation.heard_at > MISSED_BEATS
                due = min(due, self._asked_at + (AT_REST / 3 if is_silent else AT_REST))
            elif allocation.stage in _ASKED_ABOUT:
                since = max(self._asked_at, allocation.stage_since)
                first = 3.0 if allocation.stage is Stage.PENDING else SOON
                due = min(due, since + min(max(since - allocation.stage_since, first), AT_REST))
        if self._failures:
            due = max(due, self._asked_at + min(2.0 ** min(self._failures, 5), AT_REST))
        return due

    def unanswered(self, words: str) -> None:
        for allocation in self._asked_about:
            allocation.missing_since = math.inf  # the time of an outage is no evidence
        self._asked_about = []
        self._failures += 1
        self._state.say_once(f"The scheduler does not answer; running jobs go on. It said: {words}", warning=True)

    def answered(self, statuses: Mapping[int, Status]) -> None:
        state, asked_about = self._state, self._asked_about
        self._asked_about, self._failures, state.awaits_answer_until = [], 0, -math.inf
        # What has begun is noted first, so that a request which it keeps pending does not take it down too.
        waiting = {number for number, status in statuses.items() if status.phase is Phase.PENDING}
        for allocation in sorted(asked_about, key=lambda allocation: allocation.number in waiting):
            if allocation.number in state.allocations and allocation.stage in _ASKED_ABOUT:
                if status := statuses.get(allocation.number):
                    self._update(allocation, status)
                else:
                    self._left_out(allocation)
        obstacles.read(state, self._submitter)

    def abandon(self, allocation: Allocation, why: str) -> None:
        allocation.fault = why
        self._state.actions.append(FenceAction(allocation.number))
        self._state.release(allocation, why)
        self._state.review_within(0)

    def _left_out(self, allocation: Allocation) -> None:
        """A scheduler that restarts or fails over may answer with nothing, so one such answer proves nothing."""
        state = self._state
        allocation.missing_since = min(allocation.missing_since, self._asked_at)
        unknown_for = self._asked_at - max(allocation.missing_since, allocation.heard_at or -math.inf)
        if allocation.stage is Stage.UNSURE:
            if unknown_for > LOST_SUBMISSION:
                allocation.fault = "its submission did not reach the scheduler"
                state.disown(allocation)
                state.forget(allocation)
                self._submitter.back_off()
        elif unknown_for >= (SOON if allocation.stage is Stage.RELEASED and not allocation.jobs else LOST_ALLOCATION):
            reason = "the scheduler no longer knows it"
            state.disown(allocation, reason)
            self._ended(allocation, Status("", Phase.ENDED, reason, taken_away=True))

    def _update(self, allocation: Allocation, status: Status) -> None:
        state, before = self._state, allocation.status
        waited = self._asked_at - allocation.stage_since
        if allocation.stage is Stage.UNSURE:
            self._submitter.succeeded(allocation, status.job_id)
        allocation.status, allocation.missing_since = status, math.inf
        if status.limits and not (before and before.limits):
            state.queue(allocation.nodeset).limits = status.limits
            state.review_within(0)
        silence = self._asked_at - (state.now if allocation.heard_at is None else allocation.heard_at)
        if status.phase is Phase.ENDED:
            self._ended(allocation, status)
        elif allocation.stage is Stage.RELEASED:
            if waited > SLOW_EXIT and status.phase is not Phase.ENDING:
                state.actions.append(CancelAction(allocation.number))
        elif status.phase is Phase.ENDING:
            allocation.draining = True
            state.review_within(0)
        elif status.phase is Phase.PENDING and allocation.stage is Stage.RUNNING:
            if silence > MISSED_BEATS:  # requeued behind our back; its agent refuses to start twice
                self.abandon(allocation, "the scheduler put it back in the queue")
        elif status.phase is Phase.PENDING:
            allocation.queued_at = self._asked_at
            if before is None or before.reason != status.reason:
                state.actions.append(PendingAction(allocation.number, status.reason))
            self._pending(allocation, status, waited)
        elif status.phase in (Phase.BOOTING, Phase.SUSPENDED) or allocation.heard_at is None:
            allocation.heard_at = state.now
        elif silence > state.config.agent_timeout:
            self.abandon(allocation, f"its agent was silent for {format_duration(silence)}")

    def _ended(self, allocation: Allocation, status: Status) -> None:
        state = self._state
        allocation.was_cancelled = status.was_cancelled and allocation.stage is not Stage.RELEASED
        if allocation.stage is not Stage.RELEASED or allocation.fault:
            allocation.fault = "; ".join(filter(None, [allocation.fault, status.reason])) or "it ended"
            if not allocation.has_run_a_job:
                for queue in state.queues_served_by(allocation):
                    queue.note_failed_start(allocation, status.taken_away, state.now)
        self._submitter.not_before = min(self._submitter.not_before, state.now + SOON)
        if allocation.jobs:
            state.actions.append(FenceAction(allocation.number))
            state.move(allocation, Stage.ENDED)
        else:
            state.forget(allocation)

    def _pending(self, allocation: Allocation, status: Status, waited: float) -> None:
        state, submitter, spec = self._state, self._submitter, allocation.spec
        refusal = Refusal(SubmitFailure.TOO_LARGE, status.reason, status.excess)
        is_limited, limits = status.pending_reason is PendingReason.LIMIT, state.queue(allocation.nodeset).limits
        if is_limited and times_in(limits.user, spec.total) < 1:
            known = ", ".join(Limits(user=limits.user).in_words())
            refusal = replace(refusal, words=f"{status.reason}, since you may have {known}")
        elif is_limited and status.excess is Excess.BUDGET and submitter.can_concede(allocation, refusal):
            pass  # without any concession left it waits for the budget, as the job would by itself
        elif status.pending_reason is not PendingReason.NEVER:
            if waited > LONG_PENDING:
                state.say_once(f"Allocations are pending: {status.reason}. `snakemake-gpu status` lists them.")
            return
        for other in list(state.allocations.values()):
            is_alike = other.nodeset is allocation.nodeset and (other.spec == spec or other.bulk > 1)
            if is_alike and other.stage in (Stage.PLANNED, Stage.PENDING) and not other.has_begun:
                state.release(other, status.reason)
        submitter.too_large(allocation, refusal)
