"""The pool's face. Tell it what happened, then call `step` and carry out what it returns."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from snakemake_gpu_executor.cluster import Grant, Size, Status, Trouble
from snakemake_gpu_executor.planning.ledger import Ledger, Share
from snakemake_gpu_executor.planning.policy import Policy
from snakemake_gpu_executor.planning.shapes import Shape
from snakemake_gpu_executor.pool import placement, releasing
from snakemake_gpu_executor.pool.actions import Action, Finish, Query, Requeue, Start
from snakemake_gpu_executor.pool.health import Health
from snakemake_gpu_executor.pool.lane import Concession
from snakemake_gpu_executor.pool.model import BEFORE_START, Allocation, Job, Outcome, Result, Stage
from snakemake_gpu_executor.pool.outlook import Vertex
from snakemake_gpu_executor.pool.provisioning import GATHER, Provisioner
from snakemake_gpu_executor.pool.state import State
from snakemake_gpu_executor.pool.submitting import Submitter
from snakemake_gpu_executor.pool.watching import Watcher

FENCE_WAIT = 5.0  # a job's supervisor looks at the fence every second
RECHECK_UNUSED = 1.0


class Pool:
    def __init__(
        self,
        policy: Policy,
        clock: Callable[[], float],
        exact_shape: Callable[[Job], Shape] = lambda j: j.shape,
    ) -> None:
        self.state = State(policy)
        self._clock = clock
        self._provisioner = Provisioner(self.state)
        self._submitter = Submitter(self.state, exact_shape)
        self._watcher = Watcher(self.state, self._submitter)
        self._health = Health(self.state)
        self._arrivals = itertools.count()
        self._should_place = False
        self._stopping = False
        self._ranks_are_stale = False
        self._finished_since_ranking = 0
        self._recheck_at = math.inf
        self.has_news = False
        self.wake_at = math.inf  # when to call `step` if nothing happens

    # What Snakemake says

    def foresee(self, vertices: Iterable[Vertex]) -> None:
        state = self._tick()
        state.outlook.replace(vertices, [*state.running_jobs(), *state.waiting_jobs()])
        self._rank()

    def add(self, job: Job) -> None:
        state = self._tick()
        job.arrival = next(self._arrivals)
        state.outlook.hand_over(job)
        self._enqueue(job)

    def unfit(self, members: tuple[int, ...]) -> None:
        """A job was refused before it reached the pool, so nothing that needs it will come."""
        self._tick().outlook.failed(members, will_retry=False)

    def stop(self) -> None:
        """Let running jobs finish, and start nothing more."""
        if not self._stopping:
            self._tick().halted = self._stopping = True

    # What the scheduler says

    def submitted(self, allocation: Allocation, job_id: str) -> None:
        self._tick()
        self._submitter.succeeded(allocation, job_id)

    def submission_failed(self, allocation: Allocation, trouble: Trouble, words: str) -> None:
        self._tick()
        self._submitter.failed(allocation, trouble, words)

    def answered(self, query: Query, statuses: Mapping[int, Status], free: Mapping[str, Size] | None) -> None:
        self._tick()
        self._watcher.answered(query, statuses, free)

    def unanswered(self, words: str) -> None:
        self._tick()
        self._watcher.unanswered(words)

    # What the agents say

    def agent_started(self, allocation: Allocation, grant: Grant) -> None:
        state = self._tick()
        if allocation.stage not in BEFORE_START:
            return
        waited = state.now - allocation.stage_since
        if allocation.for_gpus or not state.queue_wait:
            state.queue_wait = (state.queue_wait + waited) / 2 if state.queue_wait else waited
        state.move(allocation, Stage.RUNNING)
        allocation.job_id = allocation.job_id or grant.job_id
        allocation.ledger = Ledger(grant.nodes)
        allocation.started_at = allocation.heard_at = allocation.empty_since = state.now
        allocation.ends_at = state.now + min(grant.seconds_left, allocation.spec.walltime)
        if state.policy.embedded:
            allocation.spec = replace(allocation.spec, size=grant.nodes[0].size)
        elif allocation.sized_for and not any(
            allocation.ledger.could_hold(job.shape, job.request.route) for job in allocation.sized_for
        ):
            self._watcher.abandon(allocation, f"it holds less than was asked for: {grant.nodes}")
        self._should_place = True
        state.plan_within(GATHER)

    def agent_is_alive(self, allocation: Allocation) -> None:
        allocation.heard_at = self._clock()

    def agent_is_leaving(self, allocation: Allocation, why: str) -> None:
        state = self._tick()
        if allocation.stage is not Stage.RELEASED and allocation.stage is not Stage.ENDED:
            allocation.draining, allocation.fault, allocation.stage_since = True, why, state.now
            state.plan_within(0)

    def job_started(self, allocation: Allocation, key: str) -> None:
        state = self._tick()
        if job := allocation.jobs.get(key):
            job.started_at = job.placed_at = state.now
            if not allocation.has_run_a_job:
                allocation.has_run_a_job = True
                for lane in state.lanes.values() if state.policy.embedded else [state.lane(allocation.venue)]:
                    lane.failed_starts = 0

    def job_ended(self, allocation: Allocation, key: str, result: Result) -> None:
        state = self._tick()
        job = allocation.jobs.get(key)
        if job is None:
            return
        is_last = result.outcome is Outcome.INTERRUPTED and job.interruptions >= self._reruns(job)
        if is_last and allocation.fault and allocation.stage is not Stage.ENDED:
            return  # its error should give the scheduler's reason, which comes with the allocation's end
        del allocation.jobs[key]
        share, job.share = job.share, None
        assert share
        allocation.ledger.give_back(share, job.shape, for_good=result.parked)
        allocation.has_finished_a_job = True
        allocation.empty_since = state.now
        if allocation.gpu_idle_since is None and allocation.ledger.free_gpus:
            allocation.gpu_idle_since = state.now
        self._health.record(job, share, result)
        self._should_place = True
        if result.outcome in (Outcome.INTERRUPTED, Outcome.UNSTARTED):
            self._run_again(job, allocation, result)
        else:
            self._finish(job, result)

    # Deciding

    def step(self) -> list[Action]:
        state = self._tick()
        wake_at = self._settle_lost_jobs()
        if self._stopping:
            for job in state.waiting_jobs():
                state.drop(job)
        changed = self._should_place or state.now >= state.plan_at
        if not state.halted:
            self._assign_work()
            wake_at = min(wake_at, state.plan_at)
        if changed or state.halted or state.now >= self._recheck_at:
            unused = releasing.unused(state)
            releasing.release_unused(state, unused)
            self._recheck_at = state.now + RECHECK_UNUSED if unused else math.inf
        self._submitter.submit_next()
        if self._submitter.not_before > state.now:
            wake_at = min(wake_at, self._submitter.not_before)
        if (ask_at := self._watcher.due()) <= state.now:
            self._watcher.ask()
            ask_at = math.inf
        self.wake_at = min(wake_at, ask_at, self._recheck_at)
        actions, state.actions, self.has_news = state.actions, [], False
        return actions

    def _tick(self) -> State:
        self.state.now, self.has_news = self._clock(), True
        return self.state

    def _assign_work(self) -> None:
        state = self.state
        # Ranking anew costs a pass over the DAG, so a large one gets it only every so many jobs.
        if self._ranks_are_stale and self._finished_since_ranking * 200 >= len(state.outlook.vertices):
            self._rank()
        should_plan = state.now >= state.plan_at
        if self._should_place or should_plan:
            placement.place(state, self._start)
        if should_plan:
            self._provisioner.plan()
        elif self._should_place:
            self._provisioner.reconsider()
        self._should_place = False

    def _enqueue(self, job: Job) -> None:
        state = self.state
        lane = state.lane(job.venue)
        job.venue = lane.venue  # one object for each venue, so that comparing them is quick
        if Concession.MEMORY in lane.concessions:
            job.shape = self._submitter.exact_shape(job)
        job.waiting_since = state.now
        job.needs_full_time |= job.interruptions >= self._reruns(job)  # no bet on its length without a second try
        job.path = self._path(job)
        if state.plan_at > state.now + GATHER and (
            job.shape not in lane.queues or state.held(lane) < lane.venue.capacity
        ):
            state.plan_within(GATHER)
        lane.add(job)
        self._should_place = True

    def _path(self, job: Job) -> float:
        return self.state.expected(job) + max((vertex.tail for vertex in self.state.outlook.of(job)), default=0.0)

    def _rank(self) -> None:
        self._ranks_are_stale, self._finished_since_ranking = False, 0
        self.state.outlook.measure()
        for lane in self.state.lanes.values():
            for queue in lane.queues.values():
                for job in queue:
                    job.path = self._path(job)
                queue.sort(key=Job.rank)

    def _start(self, job: Job, allocation: Allocation, share: Share) -> None:
        allocation.ledger.take(share, job.shape)
        allocation.jobs[job.key] = job
        allocation.placements += 1
        if not allocation.ledger.free_gpus:
            allocation.gpu_idle_since = None
        elif allocation.gpu_idle_since is None:
            allocation.gpu_idle_since = self.state.now
        job.share, job.placed_at, job.started_at = share, self.state.now, None
        job.starts += 1
        self.state.actions.append(Start(job, allocation, share, self._health.suspects(job, share)))

    def _finish(self, job: Job, result: Result) -> None:
        state = self.state
        if result.outcome is Outcome.SUCCEEDED:
            self._ranks_are_stale |= state.estimates.record(job.rule, job.request.runtime, result.seconds)
            self._finished_since_ranking += 1
            state.outlook.succeeded(job)
        else:
            state.outlook.failed(job.members, job.will_retry)
            # Snakemake takes a moment to notice, and the freed share must not start another job meanwhile.
            state.halted = state.halted or job.stops_run
        state.actions.append(Finish(job, result))

    def _reruns(self, job: Job) -> int:
        return self.state.policy.max_reruns if job.request.reruns is None else job.request.reruns

    def _run_again(self, job: Job, allocation: Allocation, result: Result) -> None:
        state = self.state
        if result.outcome is Outcome.INTERRUPTED:
            job.interruptions += 1
            # If it may have run out of time, it now waits for an allocation that has all of it.
            job.needs_full_time |= job.placed_at + job.time_needed > allocation.ends_at
            if job.interruptions > (limit := self._reruns(job)):
                cause = f"{result.cause}, and its {limit} reruns are used up (--gpu-max-reruns, gpu_reruns)"
                self._finish(job, replace(result, outcome=Outcome.FAILED, cause=cause))
                return
        state.actions.append(Requeue(job, result))
        self._enqueue(job)

    def _settle_lost_jobs(self) -> float:
        """Run the jobs of ended allocations again once the old copies must be dead. Returns when next."""
        state, due = self.state, math.inf
        for allocation in [a for a in state.allocations.values() if a.stage is Stage.ENDED]:
            if allocation.jobs and state.now < allocation.stage_since + FENCE_WAIT:
                due = min(due, allocation.stage_since + FENCE_WAIT)
                continue
            for job in list(allocation.jobs.values()):
                outcome = Outcome.UNSTARTED if job.started_at is None else Outcome.INTERRUPTED
                cause = f"its allocation ended ({allocation.fault})"
                self.job_ended(allocation, job.key, Result(outcome, cause=cause))
            state.forget(allocation)
        return due
