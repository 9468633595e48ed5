"""The pool's face. Tell it what happened, then call `step` and carry out what it returns."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from snakemake_gpu_executor.model.allocation import BEFORE_START, Allocation, Stage
from snakemake_gpu_executor.model.job import Job, Outcome, Result, Vertex
from snakemake_gpu_executor.model.ledger import Ledger
from snakemake_gpu_executor.model.scheduling import Grant, Status, Trouble
from snakemake_gpu_executor.model.shapes import NodeSet, Shape
from snakemake_gpu_executor.model.terms import Terms
from snakemake_gpu_executor.policy.snapshot import Concession, Plan
from snakemake_gpu_executor.pool.actions import Action, Finish, Query, Requeue, Start
from snakemake_gpu_executor.pool.consulting import GATHER, MAX_FAILED_STARTS, Consultant
from snakemake_gpu_executor.pool.experience import Run
from snakemake_gpu_executor.pool.health import Health
from snakemake_gpu_executor.pool.state import State
from snakemake_gpu_executor.pool.submitting import Submitter
from snakemake_gpu_executor.pool.watching import Watcher

FENCE_WAIT = 5.0  # a job's supervisor looks at the fence every second


class Pool:
    def __init__(
        self,
        terms: Terms,
        clock: Callable[[], float],
        exact_shape: Callable[[Job], Shape] = lambda j: j.shape,
        earlier_waits: Callable[[NodeSet], Sequence[float]] = lambda _: (),
    ) -> None:
        self.state = State(terms, earlier_waits)
        self._clock = clock
        self._consultant = Consultant(self.state)
        self._submitter = Submitter(self.state, self._reshape)
        self._watcher = Watcher(self.state, self._submitter)
        self._health = Health(self.state)
        self._exact_shape = exact_shape
        self._arrivals, self._numbers = itertools.count(), itertools.count(1)
        self._should_place = False
        self._stopping = False
        self.has_news = False
        self.wake_at = math.inf  # when to call `step` if nothing happens

    # What Snakemake says

    def foresee(self, vertices: Iterable[Vertex], earlier_runs: Mapping[str, Sequence[Run]]) -> None:
        state = self._tick()
        for rule, runs in earlier_runs.items():
            state.experience.recall(rule, runs)
        state.dag.replace(vertices, [*state.running_jobs(), *state.waiting_jobs()], state.now)
        for kind in state.dag.coming:
            state.queue(kind.nodeset)
        self._consultant.rank_anew()
        state.review_at = state.now + GATHER

    def add(self, job: Job) -> None:
        state = self._tick()
        job.arrival, job.ready_at = next(self._arrivals), state.now
        state.dag.hand_over(job, state.now)
        self._enqueue(job)

    def unfit(self, members: tuple[int, ...]) -> None:
        """A job was refused before it reached the pool, so nothing that needs it will come."""
        state = self._tick()
        state.dag.failed(members, False, state.now)
        state.review_within(GATHER)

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

    def answered(self, query: Query, statuses: Mapping[int, Status]) -> None:
        self._tick()
        self._watcher.answered(query, statuses)

    def unanswered(self, words: str) -> None:
        self._tick()
        self._watcher.unanswered(words)

    # What the agents say

    def agent_started(self, allocation: Allocation, grant: Grant) -> None:
        state = self._tick()
        if allocation.stage not in BEFORE_START:
            return
        queue = state.queue(allocation.nodeset)
        if not allocation.was_held_up:
            queue.waits.append(queue.waited(allocation, state.now))
        allocation.held_up = False
        state.move(allocation, Stage.RUNNING)
        others_pend = any(a.nodeset is queue.nodeset and a.stage is Stage.PENDING for a in state.allocations.values())
        if others_pend and not any(queue.peak):
            self._watcher.hurry()  # if a limit on jobs keeps them out, this one may be too narrow to be worth using
        allocation.job_id = allocation.job_id or grant.job_id
        allocation.ledger = Ledger(grant.nodes)
        allocation.started_at = allocation.heard_at = allocation.empty_since = state.now
        allocation.ends_at = state.now + min(grant.seconds_left, allocation.spec.walltime)
        if state.terms.embedded:
            allocation.spec = replace(allocation.spec, size=grant.nodes[0].size)
        elif allocation.sized_for and not any(
            allocation.ledger.could_hold(kind.shape, kind.nodeset.options) for kind in allocation.sized_for
        ):
            self._watcher.abandon(allocation, f"it holds less than was asked for: {grant.nodes}")
        self._should_place = True
        # The first waits say whether asking ahead pays.
        if self._consultant.is_capped or len(queue.waits) in (1, 4):
            state.review_within(GATHER)

    def agent_is_alive(self, allocation: Allocation) -> None:
        allocation.heard_at = self._clock()

    def agent_is_leaving(self, allocation: Allocation, why: str) -> None:
        state = self._tick()
        if allocation.stage is not Stage.RELEASED and allocation.stage is not Stage.ENDED:
            allocation.draining, allocation.fault, allocation.stage_since = True, why, state.now
            state.review_within(0)

    def job_started(self, allocation: Allocation, key: str) -> None:
        state = self._tick()
        if job := allocation.jobs.get(key):
            job.started_at = job.placed_at = state.now
            if not allocation.has_run_a_job:
                allocation.has_run_a_job = True
                for queue in state.queues.values() if state.terms.embedded else [state.queue(allocation.nodeset)]:
                    queue.failed_starts = 0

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
        if state.now < state.awaits_answer_until:
            wake_at = min(wake_at, state.awaits_answer_until)
        elif not state.halted:
            self._consult()
            wake_at = min(wake_at, self._consultant.due)
        for allocation in [a for a in state.allocations.values() if (a.draining or state.halted) and not a.jobs]:
            state.release(allocation, "the run is stopping" if state.halted else "it takes no more jobs")
        self._submitter.submit_next()
        if self._submitter.not_before > state.now:
            wake_at = min(wake_at, self._submitter.not_before)
        if (ask_at := self._watcher.due()) <= state.now:
            self._watcher.ask()
            ask_at = math.inf
        self.wake_at = min(wake_at, ask_at)
        actions, state.actions, self.has_news = state.actions, [], False
        return actions

    def _tick(self) -> State:
        self.state.now, self.has_news = self._clock(), True
        return self.state

    def _consult(self) -> None:
        consultant = self._consultant
        if self._should_place:
            consultant.notice_change()
        review = consultant.is_review_due()
        if review:
            self._give_up_on_broken_queues()
        while review or self._should_place:
            plan = consultant.ask(review)
            for job, allocation in plan.starts:
                self._start(job, allocation)
            self._should_place = bool(plan.starts)
            if review and not plan.starts:
                self._carry_out(plan)
                consultant.reviewed(plan)
                review = False

    def _carry_out(self, plan: Plan) -> None:
        state = self.state
        for allocation, reason in plan.releases:
            state.release(allocation, reason)
        for allocation in state.allocations.values():
            self._should_place |= allocation.outdated and allocation.stage is Stage.RUNNING
            allocation.outdated = False
        for order in plan.orders:
            allocation = Allocation(
                next(self._numbers), order.nodeset, order.spec, order.sized_for, order.why, order.bulk
            )
            state.move(allocation, Stage.PLANNED)
            state.allocations[allocation.number] = allocation
            ours = sum(a.width for a in state.allocations.values() if a.nodeset is order.nodeset)
            allocation.was_held_up = ours > order.nodeset.capacity

    def _give_up_on_broken_queues(self) -> None:
        state = self.state
        for queue in state.queues.values():
            if queue.failed_starts >= MAX_FAILED_STARTS and (last := queue.last_failure):
                reason = (
                    f"{MAX_FAILED_STARTS} allocations in a row ended before they ran a job. The last: {last.fault}."
                )
                for job in state.waiting_jobs(queue.nodeset):
                    if not state.has_host(job, list(Stage)):
                        state.drop(job, reason, last)

    def _enqueue(self, job: Job) -> None:
        if Concession.MEMORY in self.state.queue(job.nodeset).concessions:
            job.shape = self._exact_shape(job)
        job.needs_full_time |= job.interruptions >= self._reruns(job)  # no bet on its length without a second try
        self._consultant.classify(job)
        self.state.line_up(job)
        self._should_place = True

    def _reshape(self, job: Job) -> None:
        self.state.take_out(job)
        self._enqueue(job)

    def _start(self, job: Job, allocation: Allocation) -> None:
        share = allocation.ledger.find(job.shape, job.nodeset.options)
        assert share
        self.state.take_out(job)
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
            state.dag.succeeded(job, state.now)
            self._consultant.learn(job, result.seconds)
        else:
            state.dag.failed(job.members, job.will_retry, state.now)
            state.review_within(GATHER)
            # Snakemake takes a moment to notice, and the freed share must not start another job meanwhile.
            state.halted = state.halted or job.stops_run
        state.actions.append(Finish(job, result))

    def _reruns(self, job: Job) -> int:
        return self.state.terms.max_reruns if job.request.reruns is None else job.request.reruns

    def _run_again(self, job: Job, allocation: Allocation, result: Result) -> None:
        state = self.state
        if result.outcome is Outcome.INTERRUPTED:
            job.interruptions += 1
            # If it may have run out of time, it now waits for an allocation that has all of it.
            job.needs_full_time |= job.placed_at + job.kind.limit > allocation.ends_at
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
