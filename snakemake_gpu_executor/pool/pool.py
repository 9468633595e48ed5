"""The pool's face: a function from events to actions. It reads no clock and does no I/O, so it can be replayed."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import assert_never

from snakemake_gpu_executor.model.allocation import BEFORE_START, Allocation, Stage
from snakemake_gpu_executor.model.config import PlannerConfig
from snakemake_gpu_executor.model.ledger import Ledger
from snakemake_gpu_executor.model.scheduling import Grant
from snakemake_gpu_executor.model.units import format_duration
from snakemake_gpu_executor.planner.plan import Forecast
from snakemake_gpu_executor.planner.snapshot import Plan
from snakemake_gpu_executor.pool import events, inheriting, refitting, spares
from snakemake_gpu_executor.pool.actions import Action, GrantedAction
from snakemake_gpu_executor.pool.consulting import GATHER, Replanner
from snakemake_gpu_executor.pool.jobs import Jobs
from snakemake_gpu_executor.pool.queues import MAX_FAILED_STARTS
from snakemake_gpu_executor.pool.state import State
from snakemake_gpu_executor.pool.submitting import Submitter
from snakemake_gpu_executor.pool.watching import Watcher
from snakemake_gpu_executor.protocol import messages


class Pool:
    def __init__(self, config: PlannerConfig, earlier_waits: Mapping[str, Sequence[float]]) -> None:
        self.state = State(config, earlier_waits)
        self._consultant = Replanner(self.state)
        self._jobs = Jobs(self.state, self._consultant)
        self._submitter = Submitter(self.state, self._jobs)
        self._watcher = Watcher(self.state, self._submitter)
        self._stopping = False
        self.wake_at = math.inf  # when to call `handle` if nothing happens

    def handle(self, now: float, news: Iterable[events.Event] = ()) -> list[Action]:
        state = self.state
        state.now = now
        for queue in state.queues.values():
            queue.expire(now)
        for event in news:
            self._apply(event)
        self.wake_at = self._act()
        actions, state.actions = state.actions, []
        return actions

    def forecast(self) -> Forecast | None:
        return None if self.state.halted else self._consultant.forecast()

    def queue_waits(self) -> dict[str, list[float]]:
        return {nodeset.queue_name: list(queue.waits) for nodeset, queue in self.state.queues.items() if queue.waits}

    def worth_keeping(self) -> list[Allocation]:
        """For the next run."""
        return [a for a in self.state.allocations.values() if spares.is_worth_keeping(self.state, a)]

    # Events

    def _apply(self, event: events.Event) -> None:
        state = self.state
        match event:
            case events.DagChangedEvent():
                self._foresee(event)
            case events.JobArrivedEvent(spec):
                self._jobs.add(spec)
            case events.JobUnfitEvent(members):
                state.dag.failed(members, False, state.now)
                state.review_within(GATHER)
            case events.JobCancelledEvent(job):
                self._jobs.cancel(job)
            case events.RefittedEvent():
                refitting.apply(state, self._jobs, event)
            case events.TookOverEvent():
                inheriting.take_in(state, self._jobs, event)
            case events.StoppingEvent():
                state.halted = self._stopping = True
            case events.AnsweredEvent(statuses):
                self._watcher.answered(statuses)
            case events.UnansweredEvent(words):
                self._watcher.unanswered(words)
            case events.HeardEvent(numbers):
                for heard in filter(None, map(state.allocations.get, numbers)):
                    heard.heard_at = state.now
            case _ if event.allocation not in state.allocations:
                pass  # late news of one that is gone
            case events.SubmittedEvent(number, job_id):
                self._submitter.succeeded(state.allocations[number], job_id)
            case events.RefusedEvent(number, refusal):
                self._submitter.failed(state.allocations[number], refusal)
            case events.ReportedEvent(number, news):
                self._hear(state.allocations[number], news)
            case events.RoundTripEvent(number, seconds):
                state.allocations[number].lag = min(seconds, state.config.agent_timeout)
                if seconds > messages.SLOW_ROUND_TRIP:
                    took = f"A message to a node and back took {format_duration(seconds)}."
                    state.say_once(f"{took} {messages.WHY_SLOW}", warning=True, topic="slow mailbox")
            case _:
                assert_never(event)

    def _foresee(self, event: events.DagChangedEvent) -> None:
        state = self.state
        for rule, runs in event.earlier_runs.items():
            state.experience.recall(rule, runs)
        state.dag.replace(event.dag_nodes, [*state.running_jobs(), *state.waiting_jobs()], state.now)
        for job_class in state.dag.coming:
            state.queue(job_class.nodeset)
        self._consultant.rank_anew()
        state.review_at = state.now + GATHER

    def _hear(self, allocation: Allocation, news: messages.News) -> None:
        state = self.state
        allocation.heard_at = state.now
        match news:
            case messages.Hello(grant):
                if allocation.stage in BEFORE_START:
                    self._agent_started(allocation, grant)
            case messages.Leaving(why):
                if allocation.stage not in (Stage.RELEASED, Stage.ENDED):
                    allocation.draining, allocation.fault, allocation.stage_since = True, why, state.now
                    state.review_within(0)
            case messages.Started():
                self._jobs.started(allocation, news)
            case messages.Ended(job, result):
                self._jobs.ended(allocation, job, result)
            case messages.Remark(text):
                state.say_once(text, warning=True)
            case _:
                assert_never(news)

    def _agent_started(self, allocation: Allocation, grant: Grant) -> None:
        state = self.state
        queue, waited = state.queue(allocation.nodeset), state.now - allocation.submitted_at
        max_jobs, max_width = queue.at_once()
        limits = max(min(max_width, state.config.max_gpus or math.inf), queue.peak[1]), max_jobs
        state.actions.append(GrantedAction(allocation.number, grant, waited, allocation.was_held_up, *limits))
        if not allocation.was_held_up:
            queue.waits.append(queue.waited(allocation, state.now))
        allocation.held_up = False
        queue.settle_concessions(state.now)
        queue.inferred.note_start(min(allocation.spec.walltime, grant.seconds_left + 60) // 60 * 60)
        state.move(allocation, Stage.RUNNING)
        others_pend = any(a.nodeset is queue.nodeset and a.stage is Stage.PENDING for a in state.allocations.values())
        if others_pend and not any(queue.peak):
            self._watcher.hurry()  # if a limit on jobs keeps them out, this one may be too narrow to be worth using
        allocation.ledger = Ledger(grant.nodes)
        allocation.started_at = allocation.empty_since = state.now
        allocation.ends_at = state.now + min(grant.seconds_left, allocation.spec.walltime)
        if math.isinf(allocation.spec.walltime):
            allocation.default_time = grant.seconds_left
        if state.config.is_single_allocation:
            allocation.spec = replace(allocation.spec, size=grant.nodes[0].size)
        elif allocation.sized_for and not any(
            allocation.ledger.could_hold(job_class.shape, job_class.nodeset.options)
            for job_class in allocation.sized_for
        ):
            self._watcher.abandon(allocation, f"it holds less than was asked for: {grant.nodes}")
        state.should_place = True
        # The first waits say whether asking ahead pays.
        if self._consultant.is_capped or len(queue.waits) in (1, 4):
            state.review_within(GATHER)

    # Actions

    def _act(self) -> float:
        """Returns when there is next something to do."""
        state = self.state
        wake_at = self._jobs.settle_lost()
        if self._stopping:
            for job in state.waiting_jobs():
                self._jobs.drop(job)
        if state.now < (until := max(state.awaits_answer_until, state.gathers_until)):
            wake_at = min(wake_at, until)
        elif not state.halted:
            self._consult()
            wake_at = min(wake_at, self._consultant.due)
        for allocation in [a for a in state.allocations.values() if (a.draining or state.halted) and not a.jobs]:
            spares.give_back(state, allocation, "the run is stopping" if state.halted else "it takes no more jobs")
        return min(wake_at, spares.mind(state), self._submitter.submit_next(), self._watcher.ask_if_due())

    def _consult(self) -> None:
        state, consultant = self.state, self._consultant
        if state.should_place:
            consultant.notice_change()
        review = consultant.is_review_due()
        if review:
            self._give_up_on_broken_queues()
        while review or state.should_place:
            plan = consultant.ask(review)
            for job, allocation in plan.starts:
                self._jobs.start(job, allocation)
            state.should_place = bool(plan.starts)
            if review and not plan.starts:
                self._carry_out(plan)
                consultant.reviewed(plan)
                review = False

    def _carry_out(self, plan: Plan) -> None:
        state = self.state
        for allocation, reason in plan.releases:
            spares.give_back(state, allocation, reason)
        for allocation in state.allocations.values():
            state.should_place |= allocation.outdated and allocation.stage is Stage.RUNNING
            allocation.outdated = False
        for order in plan.orders:
            state.plan(order)

    def _give_up_on_broken_queues(self) -> None:
        state = self.state
        for queue in state.queues.values():
            if queue.is_broken and (last := queue.last_failure):
                reason = (
                    f"{MAX_FAILED_STARTS} allocations in a row ended before they ran a job. The last: {last.fault}."
                )
                for job in state.waiting_jobs(queue.nodeset):
                    if not state.has_host(job, list(Stage)):
                        self._jobs.drop(job, reason, last.number)
