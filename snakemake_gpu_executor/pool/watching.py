"""Asks the scheduler about allocations, as rarely as will do, and acts on the answers."""

import math
from collections.abc import Mapping

from snakemake_gpu_executor.cluster import Obstacle, Phase, Size, Status
from snakemake_gpu_executor.pool.actions import Cancel, Fence, Query
from snakemake_gpu_executor.pool.admission import can_be_narrower
from snakemake_gpu_executor.pool.lane import Concession, Lane
from snakemake_gpu_executor.pool.model import Allocation, Stage
from snakemake_gpu_executor.pool.state import State
from snakemake_gpu_executor.pool.submitting import Submitter
from snakemake_gpu_executor.units import format_duration

AT_REST = 30.0
SOON = 1.0
MISSED_BEATS = 12.0  # agents report every five seconds
LOST_SUBMISSION = 20.0
SLOW_EXIT = 10.0
LONG_PENDING = 60.0
# How long a wide request may wait for busy nodes: briefly if scraps of them are free, longer if nothing is.
PATIENCE_WITH_SCRAPS = 10.0
PATIENCE_WITHOUT = 20.0
PATIENCE_WITH_ROOM = 40.0  # Slurm looks for jobs to backfill every 30 s

_ASKED_ABOUT = (Stage.UNSURE, Stage.PENDING, Stage.RUNNING, Stage.RELEASED)


class Watcher:
    def __init__(self, state: State, submitter: Submitter) -> None:
        self._state = state
        self._submitter = submitter
        self._asked_at = -math.inf
        self._is_asking = False
        self._failures = 0
        self._free_nodes_seen_at = -math.inf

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
        # The longer a request has waited, the less often a second question is worth it.
        looked_since = state.now - self._free_nodes_seen_at
        free_nodes = any(
            looked_since > min((state.now - a.stage_since) / 4, 10 * AT_REST) and self._is_stalled(a) for a in asked
        ) or (looked_since > 10 * AT_REST and any(lane.crowded and lane.queues for lane in state.lanes.values()))
        self._is_asking, self._asked_at = True, state.now
        state.actions.append(Query(asked, free_nodes))

    def unanswered(self, words: str) -> None:
        self._is_asking = False
        self._failures += 1
        self._state.say_once(f"The scheduler does not answer; running jobs go on. It said: {words}", warning=True)

    def answered(self, query: Query, statuses: Mapping[int, Status], free: Mapping[str, Size] | None) -> None:
        state = self._state
        self._is_asking, self._failures = False, 0
        for allocation in query.allocations:
            if allocation.number in state.allocations and allocation.stage in _ASKED_ABOUT:
                self._update(allocation, statuses.get(allocation.number))
        if free is not None:
            self._free_nodes_seen_at = state.now
            self._fit_to(free)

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
        elif status.phase is Phase.PENDING and allocation.stage is Stage.RUNNING:
            if waited > 0:  # requeued behind our back; its agent refuses to start twice
                self.abandon(allocation, "the scheduler put it back in the queue")
        elif status.phase is Phase.PENDING:
            self._pending(allocation, status, waited)
        elif status.phase is Phase.SUSPENDED or allocation.heard_at is None:
            allocation.heard_at = state.now
        elif (silence := self._asked_at - allocation.heard_at) > state.policy.agent_timeout:
            self.abandon(allocation, f"its agent was silent for {format_duration(silence)}")

    def abandon(self, allocation: Allocation, why: str) -> None:
        allocation.fault = why
        self._state.actions.append(Fence(allocation))
        self._state.release(allocation, why)
        self._state.plan_within(0)

    def _ended(self, allocation: Allocation, status: Status) -> None:
        state = self._state
        if allocation.stage is not Stage.RELEASED or allocation.fault:
            allocation.fault = "; ".join(filter(None, [allocation.fault, status.reason])) or "it ended"
            if not allocation.has_run_a_job:
                for lane in state.lanes.values() if state.policy.embedded else [state.lane(allocation.venue)]:
                    # Cancelling is usually an accident, but a site that always does it must not cause a loop.
                    lane.failed_starts += 0.25 if status.taken_away else 1
                    lane.last_failure = allocation
        self._submitter.not_before = min(self._submitter.not_before, state.now + SOON)
        if allocation.jobs:
            state.actions.append(Fence(allocation))
            state.move(allocation, Stage.ENDED)
        else:
            state.forget(allocation)

    def _pending(self, allocation: Allocation, status: Status, waited: float) -> None:
        state = self._state
        lane = state.lane(allocation.venue)
        holds_nothing = not any(a.stage is Stage.RUNNING and a.for_gpus for a in state.allocations.values())
        if status.obstacle is Obstacle.NEVER:
            self._replace_queued(allocation, status.reason)
            self._submitter.too_large(allocation, status.reason)
        elif status.obstacle is Obstacle.LIMIT and holds_nothing and self._is_wide(allocation):
            lane.concessions.add(Concession.WIDTH)
            self._replace_queued(allocation, status.reason)
        elif waited > LONG_PENDING:
            state.say_once(f"Allocation {allocation.number} (job {status.job_id}) is pending: {status.reason}.")

    def _is_wide(self, allocation: Allocation) -> bool:
        narrowest = min((job.shape.width for job in allocation.sized_for), default=allocation.width)
        return allocation.width > narrowest and can_be_narrower(self._state, allocation.venue)

    def _is_stalled(self, allocation: Allocation) -> bool:
        """Whether other users hold it up, and a humbler request might get through."""
        state, status, spec = self._state, allocation.status, allocation.spec
        if allocation.stage is not Stage.PENDING or not status or status.obstacle is not Obstacle.BUSY:
            return False
        is_long = state.lane(allocation.venue).crowded and spec.walltime > spec.min_walltime
        if state.now - allocation.stage_since < PATIENCE_WITH_SCRAPS or not (is_long or self._is_wide(allocation)):
            return False
        ours = [a for a in state.allocations.values() if a.venue is allocation.venue and a.started_at is not None]
        return sum(a.width for a in ours) < allocation.venue.capacity

    def _fit_to(self, free: Mapping[str, Size]) -> None:
        """Ask for scraps while only scraps are free, and for whole nodes again when there are some."""
        state = self._state
        for lane in state.lanes.values():
            rooms = [free[name] for name in lane.venue.node_names if name in free]
            stalled = [a for a in state.allocations.values() if a.venue is lane.venue and self._is_stalled(a)]
            for allocation in stalled:
                if allocation.stage is Stage.PENDING and self._is_too_wide(allocation, rooms):
                    lane.crowded = True
                    state.say_once("The cluster is too full for wide allocations; asking for narrow ones.")
                    self._replace_queued(allocation, "narrower ones will start sooner")
            if lane.crowded:
                self._shorten(lane, stalled, rooms)
            if any(lane.venue.width(room) >= lane.venue.width(lane.venue.node) for room in rooms):
                lane.crowded = False

    def _is_too_wide(self, allocation: Allocation, rooms: list[Size]) -> bool:
        if not self._is_wide(allocation) or _places(allocation, rooms) >= allocation.spec.nodes:
            return False
        has_scraps = any(room.holds(job.shape.largest) for room in rooms for job in allocation.sized_for)
        return has_scraps or self._state.now - allocation.stage_since > PATIENCE_WITHOUT

    def _shorten(self, lane: Lane, stalled: list[Allocation], rooms: list[Size]) -> None:
        """Room that stays free is promised to someone, and only a short job gets it meanwhile.

        The oldest requests keep their length: they are near the front, and will hold on to what they get.
        """
        state = self._state
        queued = [a for a in state.allocations.values() if a.venue is lane.venue and a.stage is Stage.PENDING]
        short = sum(a.spec.walltime <= a.spec.min_walltime for a in queued)
        if not stalled or state.now - stalled[0].stage_since < PATIENCE_WITH_ROOM:
            return
        for allocation in reversed(stalled[1:]):
            if allocation.stage is Stage.PENDING and short < min(_places(allocation, rooms), len(queued) // 4):
                short += 1
                lane.short_requests += 1
                state.release(allocation, "a shorter one will start sooner")
                state.plan_within(0)

    def _replace_queued(self, allocation: Allocation, reason: str) -> None:
        """Withdraw the allocation, and the lane's others that are queued with the same flaw."""
        state = self._state
        for other in list(state.allocations.values()):
            is_alike = other.venue is allocation.venue and (other.spec == allocation.spec or self._is_wide(other))
            if is_alike and other.stage in (Stage.PLANNED, Stage.PENDING):
                state.release(other, reason)
        state.plan_within(0)


def _places(allocation: Allocation, rooms: list[Size]) -> int:
    return sum(room.holds(allocation.spec.size) for room in rooms)
