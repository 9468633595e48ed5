"""Asks the scheduler about allocations, as rarely as will do, and acts on each status.

Agents report what matters most, so the scheduler is needed only for pending reasons and for
allocations that end without a word. One answer never proves that an allocation is gone, since
a scheduler that restarts or fails over may answer with nothing.
"""

import math
from collections.abc import Mapping

from snakemake_gpu_executor.model.allocation import Allocation, Stage
from snakemake_gpu_executor.model.scheduling import Phase, Status
from snakemake_gpu_executor.model.units import format_duration
from snakemake_gpu_executor.pool.actions import CancelAction, PendingAction, QueryAction
from snakemake_gpu_executor.pool.allocations import Allocations
from snakemake_gpu_executor.pool.jobs import Jobs
from snakemake_gpu_executor.pool.pending import PendingAllocations
from snakemake_gpu_executor.pool.queues import Queues
from snakemake_gpu_executor.pool.submitting import Submitter
from snakemake_gpu_executor.pool.turn import Turn

# The pause between queries starts short after a change of stage, and grows with the stage's age.
MIN_POLL_INTERVAL = 1.0
MIN_POLL_INTERVAL_WHILE_PENDING = 3.0
MAX_POLL_INTERVAL = 30.0

# An agent counts as silent after these seconds, which is two missed beats.
SILENCE = 12.0

# The scheduler must leave out an allocation for these seconds, with no word from its agent, before it counts as gone.
LOST_SUBMISSION_TIMEOUT = 20.0
LOST_ALLOCATION_TIMEOUT = 60.0

# A released allocation that is still there after these seconds is cancelled.
EXIT_TIMEOUT = 10.0

# After these seconds without any answer, a run that has no allocation gives up.
OUTAGE_TIMEOUT = 240.0

# An expected start is reported anew once it has moved by more than these seconds between two answers.
MIN_NOTABLE_MOVE = 5.0

_POLLED_STAGES = (Stage.UNSURE, Stage.PENDING, Stage.RUNNING, Stage.RELEASED)


class Poller:
    def __init__(self, turn: Turn, allocations: Allocations, queues: Queues, jobs: Jobs, submitter: Submitter) -> None:
        self._turn = turn
        self._allocations = allocations
        self._queues = queues
        self._submitter = submitter
        self._pending = PendingAllocations(turn, allocations, queues, jobs, submitter)
        self._asked_at = -math.inf
        self._asked_about: list[Allocation] = []  # This is empty unless a query is open.
        self._failures = 0
        self._outage_since = 0.0
        self.awaits_answer_until = 0.0  # The planner is not asked before then.

    # Asking

    def ask_now(self) -> None:
        """Ask at once, and hold the planner back for a moment, since the answer may change its plan."""
        if self.awaits_answer_until < self._turn.now and not self._failures:
            if not self._asked_about:
                self._asked_at = -math.inf
            self.awaits_answer_until = self._turn.now + MIN_POLL_INTERVAL

    def ask_if_due(self) -> float:
        """Return when to call again."""
        if self._asked_about:
            return math.inf
        due = min(map(self._next_poll, self._allocations), default=math.inf)
        if self._failures:
            due = max(due, self._asked_at + min(2.0 ** min(self._failures, 5), MAX_POLL_INTERVAL))
        if due > self._turn.now:
            return due
        self._asked_about = [allocation for allocation in self._allocations if allocation.stage in _POLLED_STAGES]
        self._asked_at = self._turn.now
        self._turn.act(QueryAction(tuple(allocation.number for allocation in self._asked_about)))
        return math.inf

    def _next_poll(self, allocation: Allocation) -> float:
        if allocation.stage is Stage.RUNNING and not allocation.fault:
            assert allocation.heard_at is not None
            if self._turn.now - allocation.heard_at > SILENCE:
                return self._asked_at + MAX_POLL_INTERVAL / 3
            return self._asked_at + MAX_POLL_INTERVAL
        if allocation.stage not in _POLLED_STAGES:
            return math.inf
        shortest = MIN_POLL_INTERVAL_WHILE_PENDING if allocation.stage is Stage.PENDING else MIN_POLL_INTERVAL
        since = max(self._asked_at, allocation.stage_since)
        age = since - allocation.stage_since
        return since + min(max(age, shortest), MAX_POLL_INTERVAL)

    # Answers

    def handle_no_answer(self, message: str) -> None:
        for allocation in self._asked_about:
            self._allocations.clear_missing(allocation)  # The time of an outage is no evidence.
        self._asked_about = []
        if not self._failures:
            self._outage_since = self._asked_at
        self._failures += 1
        self._turn.say_once(f"The scheduler does not answer; running jobs go on. It said: {message}", warning=True)
        lasted = self._turn.now - self._outage_since
        if lasted >= OUTAGE_TIMEOUT:
            self._handle_long_outage(lasted, message)

    def _handle_long_outage(self, lasted: float, message: str) -> None:
        """Give up if that loses nothing. An allocation that the scheduler has accepted outlasts an outage."""
        problem = f"The scheduler has answered none of {self._failures} queries in {format_duration(lasted)}"
        if not any(one.jobs or one.stage in (Stage.PENDING, Stage.RUNNING) for one in self._allocations):
            self._submitter.give_up(f"{problem}. It said: {message}")
            return
        # The reminders come at doubling intervals.
        topic = f"outage {self._outage_since} {int(math.log2(lasted / OUTAGE_TIMEOUT))}"
        text = f"{problem}. The run waits, since it has allocations there. It said: {message}"
        self._turn.say_once(text, warning=True, topic=topic)

    def handle_answer(self, statuses: Mapping[int, Status]) -> None:
        asked_about = self._asked_about
        self._asked_about = []
        self._failures = 0
        self.awaits_answer_until = -math.inf
        # Pending requests come last. Giving one up gives up the like ones, which must spare those that have begun.
        pending = {number for number, status in statuses.items() if status.phase is Phase.PENDING}
        for allocation in sorted(asked_about, key=lambda allocation: allocation.number in pending):
            if allocation.stage not in _POLLED_STAGES:
                continue
            if allocation.number in statuses:
                self._handle_status(allocation, statuses[allocation.number])
            else:
                self._handle_missing(allocation)
        self._pending.infer_limits()

    def _handle_missing(self, allocation: Allocation) -> None:
        allocations = self._allocations
        allocations.note_missing(allocation, self._asked_at)
        unknown_for = self._asked_at - max(allocation.missing_since, allocation.heard_at or -math.inf)
        if allocation.stage is Stage.UNSURE:
            if unknown_for > LOST_SUBMISSION_TIMEOUT:
                self._submitter.handle_loss(allocation)
            return
        is_expected = allocation.stage is Stage.RELEASED and not allocation.jobs
        if unknown_for >= (MIN_POLL_INTERVAL if is_expected else LOST_ALLOCATION_TIMEOUT):
            reason = "the scheduler no longer knows it"
            allocations.disown(allocation, reason)
            self._handle_end(allocation, Status("", Phase.ENDED, reason, taken_away=True))

    def _handle_status(self, allocation: Allocation, status: Status) -> None:
        before = allocation.status
        expected_before = allocation.expected_at
        seconds_in_stage = self._asked_at - allocation.stage_since
        if allocation.stage is Stage.UNSURE:
            self._submitter.handle_acceptance(allocation, status.job_id)
        self._allocations.note_status(allocation, status)
        if status.limits and not (before and before.limits):  # The site has moved it to where other limits hold.
            self._queues.of(allocation.nodeset).set_published_limits(status.limits)
            self._turn.review_within(0)

        if status.phase is Phase.ENDED:
            self._handle_end(allocation, status)
        elif allocation.stage is Stage.RELEASED:
            if seconds_in_stage > EXIT_TIMEOUT and status.phase is not Phase.ENDING:
                self._turn.act(CancelAction(allocation.number))
        elif status.phase is Phase.ENDING:
            self._allocations.drain(allocation)
        elif status.phase is Phase.PENDING and allocation.stage is not Stage.RUNNING:
            self._allocations.note_still_queued(allocation, self._asked_at)
            if before is None or before.reason != status.reason or _has_moved(expected_before, allocation.expected_at):
                self._turn.act(PendingAction(allocation.number, status.reason, status.starts_in))
            self._pending.check(allocation, status, seconds_in_stage)
        else:
            self._check_agent(allocation, status)

    def _check_agent(self, allocation: Allocation, status: Status) -> None:
        """Give up on an allocation whose agent should be speaking and is not."""
        if status.phase in (Phase.BOOTING, Phase.SUSPENDED) or allocation.heard_at is None:
            self._allocations.note_heard(allocation)  # Its agent cannot speak yet, so the timeout starts anew.
            return
        silence = self._asked_at - allocation.heard_at
        if status.phase is Phase.PENDING:
            # While the agent speaks, the answer is merely stale. A requeued script would refuse to start twice.
            if silence > SILENCE:
                self._allocations.abandon(allocation, "the scheduler put it back in the queue")
        elif silence > self._turn.config.agent_timeout:
            self._allocations.abandon(allocation, f"nothing was heard from it for {format_duration(silence)}")

    def _handle_end(self, allocation: Allocation, status: Status) -> None:
        self._allocations.note_ended(allocation, status)
        self._submitter.resume_within(MIN_POLL_INTERVAL)  # There is now room under a limit on submitted jobs.


def _has_moved(old_start: float | None, new_start: float | None) -> bool:
    if old_start is None or new_start is None:
        return old_start != new_start
    return abs(new_start - old_start) > MIN_NOTABLE_MOVE
