"""Everything the pool knows, and the small questions that all its parts ask of it."""

import itertools
from collections.abc import Iterator

from snakemake_gpu_executor.planning.policy import Policy
from snakemake_gpu_executor.planning.shapes import Venue
from snakemake_gpu_executor.pool.actions import (
    Action,
    Cancel,
    Finish,
    Gone,
    Notice,
    Reject,
    Release,
    Withdraw,
)
from snakemake_gpu_executor.pool.estimates import Estimates, remaining
from snakemake_gpu_executor.pool.lane import Lane
from snakemake_gpu_executor.pool.model import Allocation, Job, Outcome, Result, Stage
from snakemake_gpu_executor.pool.outlook import MAX_SOURCES, Outlook


class State:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.now = 0.0
        self.lanes: dict[Venue, Lane] = {}
        self.allocations: dict[int, Allocation] = {}
        self.estimates = Estimates()
        self.outlook = Outlook(self.estimates, self.lane)
        self.actions: list[Action] = []
        self.queue_wait = 0.0  # as seen in this run
        self.halted = False  # nothing more starts
        self.avoided_nodes: dict[str, float] = {}  # until when
        self.starved: Job | None = None  # a job that a cap keeps from the allocation it needs
        self.plan_at = 0.0
        self._said: set[str] = set()

    def lane(self, venue: Venue) -> Lane:
        if (lane := self.lanes.get(venue)) is None:
            lane = self.lanes[venue] = Lane(venue)
        return lane

    def say_once(self, text: str, warning: bool = False, holds_jobs: bool = False) -> None:
        if text not in self._said:
            self._said.add(text)
            self.actions.append(Notice(text, warning, holds_jobs))

    def plan_within(self, seconds: float) -> None:
        self.plan_at = min(self.plan_at, self.now + seconds)

    @property
    def idle_timeout(self) -> float:
        """Holding on is worth about the queue wait that it may save."""
        timeout = self.policy.idle_timeout
        return min(max(2 * self.queue_wait, 30), 300) if timeout is None else timeout

    def waiting_jobs(self) -> list[Job]:
        return [job for lane in self.lanes.values() for job in lane.jobs()]

    def running_jobs(self) -> Iterator[Job]:
        return (job for allocation in self.allocations.values() for job in allocation.jobs.values())

    def expected(self, job: Job) -> float:
        return self.estimates.expected(job.rule, job.request.runtime)

    def time_left(self, job: Job) -> float:
        return remaining(self.expected(job), self.now - job.placed_at)

    def busy_for(self, allocation: Allocation) -> float:
        """For how long the allocation will be held anyway."""
        planned = allocation.horizon if allocation.is_fresh(self.now) else 0.0
        return max([planned, *map(self.time_left, allocation.jobs.values())])

    def in_hand(self, hopeful: bool) -> Iterator[tuple[Job, float]]:
        """Running jobs and the first waiting ones, each with the time until it should end."""
        estimate = self.estimates.hopeful if hopeful else self.estimates.expected
        for job in self.running_jobs():
            yield job, remaining(estimate(job.rule, job.request.runtime), self.now - job.placed_at)
        for lane in self.lanes.values():
            for job in itertools.islice(lane.jobs(), MAX_SOURCES):
                yield job, self.queue_wait + estimate(job.rule, job.request.runtime)

    def work(self, lane: Lane) -> float:
        """The GPU-seconds of the lane's jobs that have not started, ready or not."""
        return lane.waiting_work.seconds(self.estimates) + lane.future_work.seconds(self.estimates)

    def held(self, lane: Lane) -> int:
        """The width of the lane's allocations that take work, started or not."""
        return sum(a.width for a in self.allocations.values() if a.venue is lane.venue and a.takes_work)

    def measure_backlog(self, lane: Lane) -> float:
        # A lane without allocations may use other lanes', which are up to a node wide.
        lane.backlog = self.work(lane) / (self.held(lane) or lane.venue.width(lane.venue.node))
        return lane.backlog

    def move(self, allocation: Allocation, stage: Stage) -> None:
        allocation.stage, allocation.stage_since = stage, self.now

    def release(self, allocation: Allocation, reason: str) -> None:
        """Give an allocation back. While its submission is under way, that has to wait."""
        allocation.draining = True
        if allocation.stage is Stage.PLANNED:
            del self.allocations[allocation.number]
        elif allocation.stage in (Stage.PENDING, Stage.RUNNING):
            self.actions.append(Release(allocation, reason))
            if allocation.stage is Stage.PENDING or allocation.fault:
                self.actions.append(Cancel(allocation))
            self.move(allocation, Stage.RELEASED)

    def forget(self, allocation: Allocation) -> None:
        del self.allocations[allocation.number]
        self.actions.append(Gone(allocation))
        self.plan_within(0)

    def drop(self, job: Job, reason: str | None = None, allocation: Allocation | None = None) -> None:
        """Take a waiting job out for good: with a reason as a failure, without as not started."""
        self.lane(job.venue).remove(job)
        self.outlook.failed(job.members, will_retry=False)
        if job.interruptions:  # what it left behind must be cleaned up
            cause = reason or "it was interrupted, and the run stopped before it could run again"
            self.actions.append(Finish(job, Result(Outcome.FAILED, cause=cause)))
        else:
            self.actions.append(Reject(job, reason, allocation) if reason else Withdraw(job))
