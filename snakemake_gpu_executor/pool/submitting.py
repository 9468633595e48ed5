"""Submits planned allocations one at a time, and deals with a scheduler that says no."""

import math
from collections import Counter
from dataclasses import replace
from typing import assert_never

from snakemake_gpu_executor.model.allocation import Allocation, Stage
from snakemake_gpu_executor.model.job import Job
from snakemake_gpu_executor.model.scheduling import Excess, Refusal, SubmitFailure
from snakemake_gpu_executor.planner.snapshot import Order
from snakemake_gpu_executor.pool.actions import AcceptedAction, SubmitAction
from snakemake_gpu_executor.pool.concessions import Concession, declared_time
from snakemake_gpu_executor.pool.jobs import Jobs
from snakemake_gpu_executor.pool.queues import QueueState, Refusals
from snakemake_gpu_executor.pool.state import State

FIRST_BACKOFF, MAX_BACKOFF = 5.0, 120.0
# A refusal in unknown words may pass. Once it has lasted the first of these it may be about the request's size, and
# once it has lasted the second it is final.
BLIP, REFUSAL_LASTS = 3.0, 60.0


class Submitter:
    def __init__(self, state: State, jobs: Jobs) -> None:
        self._state, self._jobs = state, jobs
        self.not_before = 0.0
        self._backoff = FIRST_BACKOFF

    def submit_next(self) -> float:
        """Returns when to call again, if something is held back."""
        state, planned, submitted = self._state, [], Counter[object]()
        for allocation in state.allocations.values():
            if allocation.stage in (Stage.SUBMITTING, Stage.UNSURE):
                return math.inf
            if allocation.stage is Stage.PLANNED:
                planned.append(allocation)
            else:
                submitted[allocation.nodeset] += 1
        due = math.inf
        for allocation in planned:
            queue = state.queue(allocation.nodeset)
            if submitted[queue.nodeset] >= max(queue.limits.submitted_jobs, 1):
                continue
            if (at := max(self.not_before, queue.not_before)) <= state.now:
                state.move(allocation, Stage.SUBMITTING)
                allocation.submitted_at = allocation.queued_at = state.now
                state.actions.append(SubmitAction(allocation.number, allocation.spec, allocation.for_one_job()))
                return math.inf
            due = min(due, at)
        return due

    def succeeded(self, allocation: Allocation, job_id: str) -> None:
        state = self._state
        state.actions.append(AcceptedAction(allocation.number, job_id))
        self._backoff, queue = FIRST_BACKOFF, state.queue(allocation.nodeset)
        queue.is_full = False
        # If this very request was refused before, its size was never the cause.
        self._end_refusals(queue, keep_latest=bool(queue.refusals and allocation.spec not in queue.refusals.specs))
        if allocation.stage in (Stage.SUBMITTING, Stage.UNSURE):  # else its agent answered first
            state.move(allocation, Stage.PENDING)

    def failed(self, allocation: Allocation, refusal: Refusal) -> None:
        state, words = self._state, refusal.words
        if allocation.stage is not Stage.SUBMITTING:
            return
        if refusal.failure is SubmitFailure.UNSURE:
            state.move(allocation, Stage.UNSURE)
            state.say_once(f"The scheduler does not answer; trying again. It said: {words}", True, True)
            return
        queue, allocation.fault = state.queue(allocation.nodeset), f"refused: {words}"
        match refusal.failure:
            case SubmitFailure.QUEUE_FULL:
                state.say_once(f"Your submit limit is reached; holding back until there is room: {words}", False, True)
                ours = [a for a in state.allocations.values() if a.nodeset is queue.nodeset and a is not allocation]
                if submitted := sum(a.stage is not Stage.PLANNED for a in ours):
                    state.limit(queue.nodeset, jobs=submitted)
                queue.is_full = True
                self.back_off()
            case SubmitFailure.WRONG_OPTIONS:
                self._reject(queue, state.waiting_jobs(queue.nodeset), f"The scheduler refused its allocation: {words}")
            case SubmitFailure.TOO_LARGE:
                self._note_refusal(queue, allocation)
                self.too_large(allocation, refusal)
            case SubmitFailure.MISSPELLED:
                state.disown(allocation)
                self._end_refusals(queue, keep_latest=False)
                self._drop_planned(queue)
                if memory := refusal.default_memory:
                    state.default_memory[queue.nodeset.place] = memory
                    for other in (q for q in state.queues.values() if q.nodeset.place == queue.nodeset.place):
                        other.limits = memory.bounding(other.limits)
                    self._jobs.reshape()
            case SubmitFailure.UNKNOWN:
                state.disown(allocation)
                self._try_again(queue, allocation, refusal)
            case _:
                assert_never(refusal.failure)
        state.forget(allocation)

    def back_off(self) -> None:
        self.not_before = self._state.now + self._backoff
        self._backoff = min(2 * self._backoff, MAX_BACKOFF)

    def too_large(self, allocation: Allocation, refusal: Refusal) -> None:
        """Ask for less next time. If there is no less, its jobs cannot run here."""
        if self.concede(allocation, refusal):
            return
        state, queue = self._state, self._state.queue(allocation.nodeset)
        shapes = {job_class.shape for job_class in allocation.sized_for}
        longest = max((job_class.limit for job_class in allocation.sized_for), default=0)
        alike = [j for j in state.waiting_jobs(queue.nodeset) if j.shape in shapes and j.job_class.limit >= longest]
        queue.settle_concessions(state.now)
        self._reject(queue, alike, f"The scheduler will not run {allocation.spec.describe()}: {refusal.words}")
        self._end_refusals(queue, keep_latest=False)

    def can_concede(self, allocation: Allocation, refusal: Refusal) -> bool:
        inferred = self._state.queue(allocation.nodeset).inferred
        return allocation.revision < inferred.revision or bool(inferred.next(allocation, refusal.excess))

    def concede(self, allocation: Allocation, refusal: Refusal) -> bool:
        """Whether the next request will differ. One from before the latest concession teaches nothing."""
        state, queue = self._state, self._state.queue(allocation.nodeset)
        if not self.can_concede(allocation, refusal):
            return False
        self._drop_planned(queue)
        less = queue.inferred.next(allocation, refusal.excess)
        if less and allocation.revision == queue.inferred.revision:
            queue.inferred.make(*less, allocation, refusal.excess)
            concession, what = less[0], f"The scheduler will not run {allocation.spec.describe()} ({refusal.words})."
            state.say_once(f"{what} Asking for {concession.value}.", True, topic=refusal.words + concession.value)
            if queue.refusals:
                queue.refusals.latest = concession
            if concession is Concession.MEMORY:
                self._jobs.reshape(queue.nodeset)
            elif concession is Concession.TIME and refusal.excess is Excess.UNCLEAR:
                # A new plan might be narrower too, and then its success would not tell which was the cause.
                spec = replace(allocation.spec, walltime=declared_time(allocation) or math.inf)
                state.plan(Order(queue.nodeset, spec, allocation.sized_for, allocation.why, allocation.bulk))
        return True

    def _note_refusal(self, queue: QueueState, allocation: Allocation) -> Refusals:
        now = self._state.now
        if not queue.refusals or allocation.submitted_at > queue.not_before + REFUSAL_LASTS:
            queue.refusals = Refusals(now, dict(queue.inferred.refused))
        queue.refusals.specs.add(allocation.spec)
        queue.not_before = now
        return queue.refusals

    def _end_refusals(self, queue: QueueState, keep_latest: bool) -> None:
        """Of the concessions that a row of refusals has led to, only the one that ended it is known to help."""
        refusals, queue.refusals = queue.refusals, None
        if refusals and (latest := refusals.latest):
            kept = {c: refused for c, refused in queue.inferred.refused.items() if keep_latest and c is latest}
            if (before := refusals.before | kept) != queue.inferred.refused or queue.inferred.is_guessing:
                queue.inferred.restore(before)
                self._drop_planned(queue)

    def _try_again(self, queue: QueueState, allocation: Allocation, refusal: Refusal) -> None:
        state = self._state
        lasted = state.now - self._note_refusal(queue, allocation).since
        if lasted >= (BLIP if self.can_concede(allocation, refusal) else REFUSAL_LASTS):
            self.too_large(allocation, refusal)
        else:
            queue.not_before += min(lasted + 1, REFUSAL_LASTS / 2)
            text = f"A submission failed; trying again for about a minute. It said: {refusal.words}"
            state.say_once(text, True, True)

    def _reject(self, queue: QueueState, jobs: list[Job], reason: str) -> None:
        state = self._state
        self._drop_planned(queue)
        for job in jobs:
            if not state.has_host(job, [Stage.RUNNING]):
                self._jobs.drop(job, reason)
        if state.waiting_jobs(queue.nodeset) or not jobs:
            self.back_off()

    def _drop_planned(self, queue: QueueState) -> None:
        for other in list(self._state.allocations.values()):
            if other.nodeset is queue.nodeset and other.stage is Stage.PLANNED:
                self._state.release(other, "replanned")
        self._state.review_within(0)
