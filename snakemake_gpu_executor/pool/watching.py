"""Asks the scheduler about allocations, as rarely as will do, and acts on the answers."""

import math
from collections.abc import Mapping

from snakemake_gpu_executor.model.allocation import Allocation, Stage
from snakemake_gpu_executor.model.scheduling import Obstacle, Phase, Status
from snakemake_gpu_executor.model.units import format_duration
from snakemake_gpu_executor.pool import obstacles
from snakemake_gpu_executor.pool.actions import Cancel, Fence, Query
from snakemake_gpu_executor.pool.state import State
from snakemake_gpu_executor.pool.submitting import Submitter

AT_REST = 30.0
SOON = 1.0
MISSED_BEATS = 12.0  # agents report every five seconds
LOST_SUBMISSION = 20.0
SLOW_EXIT = 10.0
LONG_PENDING = 60.0

_ASKED_ABOUT = (Stage.UNSURE, Stage.PENDING, Stage.RUNNING, Stage.RELEASED)


class Watcher:
    def __init__(self, state: State, submitter: Submitter) -> None:
        self._state = state
        self._submitter = submitter
        self._asked_at = -math.inf
        self._is_asking = False
        self._failures = 0

    def hurry(self) -> None:
        """Ask at once. Nothing should be decided before the answer, if that comes soon."""
        if self._state.awaits_answer_until < self._state.now and not self._failures:
            self._asked_at = self._asked_at if self._is_asking else -math.inf
            self._state.awaits_answer_until = self._state.now + SOON

    def due(self) -> float:
        """When to ask next. Just after a change, answers matter; later they grow rarer."""
        due = math.inf
        for allocation in () if self._is_asking else self._state.allocations.values():
            if allocation.stage is Stage.RUNNING and not allocation.fault:
                assert allocation.heard_at is not None
                is_silent = self._state.now - allocation.heard_at > MISSED_BEATS
                due = min(due, self._asked_at + (AT_REST / 3 if is_silent else AT_REST))
            elif allocation.stage in _ASKED_ABOUT:
                since = max(self._asked_at, allocation.stage_since)
                first = 3.0 if allocation.stage is Stage.PENDING else SOON
                due = min(due, since + min(max(since - allocation.stage_since, first), AT_REST))
        if self._failures:
            due = max(due, self._asked_at + min(2.0**self._failures, AT_REST))
        return due

    def ask(self) -> None:
        state = self._state
        asked = tuple(a for a in state.allocations.values() if a.stage in _ASKED_ABOUT)
        self._is_asking, self._asked_at = True, state.now
        state.actions.append(Query(asked))

    def unanswered(self, words: str) -> None:
        self._is_asking = False
        self._failures += 1
        self._state.say_once(f"The scheduler does not answer; running jobs go on. It said: {words}", warning=True)

    def answered(self, query: Query, statuses: Mapping[int, Status]) -> None:
        state = self._state
        self._is_asking, self._failures, self._state.awaits_answer_until = False, 0, -math.inf
        for allocation in query.allocations:
            if allocation.number in state.allocations and allocation.stage in _ASKED_ABOUT:
                self._update(allocation, statuses.get(allocation.number))
        obstacles.read(state)

    def _update(self, allocation: Allocation, status: Status | None) -> None:
        state = self._state
        waited = self._asked_at - allocation.stage_since
        if allocation.stage is Stage.UNSURE:
            if status is None:
                if waited > LOST_SUBMISSION:
                    self._submitter.never_arrived(allocation)
                return
            self._submitter.succeeded(allocation, status.job_id)
        if status is None and waited < 0:
            return  # the question was put before its submission had an answer
        allocation.status = status = status or Status("", Phase.ENDED, "the scheduler no longer knows it")
        if status.phase is Phase.ENDED:
            self._ended(allocation, status)
        elif allocation.stage is Stage.RELEASED:
            if waited > SLOW_EXIT and status.phase is not Phase.ENDING:
                state.actions.append(Cancel(allocation))
        elif status.phase is Phase.ENDING:
            allocation.draining = True
            state.review_within(0)
        elif status.phase is Phase.PENDING and allocation.stage is Stage.RUNNING:
            if waited > 0:  # requeued behind our back; its agent refuses to start twice
                self.abandon(allocation, "the scheduler put it back in the queue")
        elif status.phase is Phase.PENDING:
            self._pending(allocation, status, waited)
        elif status.phase is Phase.SUSPENDED or allocation.heard_at is None:
            allocation.heard_at = state.now
        elif (silence := self._asked_at - allocation.heard_at) > state.terms.agent_timeout:
            self.abandon(allocation, f"its agent was silent for {format_duration(silence)}")

    def abandon(self, allocation: Allocation, why: str) -> None:
        allocation.fault = why
        self._state.actions.append(Fence(allocation))
        self._state.release(allocation, why)
        self._state.review_within(0)

    def _ended(self, allocation: Allocation, status: Status) -> None:
        state = self._state
        if allocation.stage is not Stage.RELEASED or allocation.fault:
            allocation.fault = "; ".join(filter(None, [allocation.fault, status.reason])) or "it ended"
            if not allocation.has_run_a_job:
                for queue in state.queues.values() if state.terms.embedded else [state.queue(allocation.nodeset)]:
                    # Cancelling is usually an accident, but a site that always does it must not cause a loop.
                    queue.failed_starts += 0.25 if status.taken_away else 1
                    queue.last_failure = allocation
        self._submitter.not_before = min(self._submitter.not_before, state.now + SOON)
        if allocation.jobs:
            state.actions.append(Fence(allocation))
            state.move(allocation, Stage.ENDED)
        else:
            state.forget(allocation)

    def _pending(self, allocation: Allocation, status: Status, waited: float) -> None:
        state = self._state
        if status.obstacle is Obstacle.NEVER:
            for other in list(state.allocations.values()):
                is_alike = other.nodeset is allocation.nodeset and (other.spec == allocation.spec or other.bulk > 1)
                if is_alike and other.stage in (Stage.PLANNED, Stage.PENDING):
                    state.release(other, status.reason)
            self._submitter.too_large(allocation, status.reason)
        elif waited > LONG_PENDING:
            state.say_once(f"Allocations are pending: {status.reason}. `snakemake-gpu status` lists them.")
