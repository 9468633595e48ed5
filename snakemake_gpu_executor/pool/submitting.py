"""Submits planned allocations one at a time, and deals with a scheduler that says no."""

import math
from typing import assert_never

from snakemake_gpu_executor.model.allocation import Allocation, Stage
from snakemake_gpu_executor.model.job import Job
from snakemake_gpu_executor.model.scheduling import Excess, Refusal, Trouble
from snakemake_gpu_executor.policy.snapshot import Concession
from snakemake_gpu_executor.pool.actions import Accepted, Submit
from snakemake_gpu_executor.pool.jobs import Jobs
from snakemake_gpu_executor.pool.queues import QueueState, Refusals
from snakemake_gpu_executor.pool.state import State

FIRST_BACKOFF, MAX_BACKOFF = 5.0, 120.0
# A refusal in unknown words may pass. Once it has lasted the first of these it may be about the request's size, and
# once it has lasted the second it is final.
BLIP, REFUSAL_LASTS = 3.0, 60.0

_CONCESSIONS = {
    Excess.UNCLEAR: (Concession.MEMORY, Concession.WIDTH, Concession.TIME),
    Excess.TIME: (Concession.TIME, Concession.WIDTH, Concession.MEMORY),
    Excess.GPUS: (Concession.WIDTH, Concession.MEMORY, Concession.TIME),
}


class Submitter:
    def __init__(self, state: State, jobs: Jobs) -> None:
        self._state, self._jobs = state, jobs
        self.not_before = 0.0
        self._backoff = FIRST_BACKOFF

    def submit_next(self) -> float:
        """Returns when to call again, if something is held back."""
        state, due, first = self._state, math.inf, None
        for allocation in state.allocations.values():
            if allocation.stage in (Stage.SUBMITTING, Stage.UNSURE):
                return math.inf
            if allocation.stage is Stage.PLANNED and not first:
                due = min(due, at := max(self.not_before, state.queue(allocation.nodeset).not_before))
                first = allocation if at <= state.now else None
        if first is None:
            return due
        state.move(first, Stage.SUBMITTING)
        first.submitted_at = first.queued_at = state.now
        state.actions.append(Submit(first.number, first.spec))
        return math.inf

    def succeeded(self, allocation: Allocation, job_id: str) -> None:
        state = self._state
        state.actions.append(Accepted(allocation.number, job_id))
        self._backoff, queue = FIRST_BACKOFF, state.queue(allocation.nodeset)
        if queue.refusals and allocation.spec in queue.refusals.specs:  # so its size was never the cause
            queue.concessions -= queue.refusals.concessions
            self._drop_planned(queue)
        queue.refusals = None
        if allocation.stage in (Stage.SUBMITTING, Stage.UNSURE):  # else its agent answered first
            state.move(allocation, Stage.PENDING)

    def failed(self, allocation: Allocation, refusal: Refusal) -> None:
        state, words = self._state, refusal.words
        if allocation.stage is not Stage.SUBMITTING:
            return
        if refusal.trouble is Trouble.UNSURE:
            state.move(allocation, Stage.UNSURE)
            state.say_once(f"The scheduler does not answer; trying again. It said: {words}", True, True)
            return
        queue, allocation.fault = state.queue(allocation.nodeset), f"refused: {words}"
        match refusal.trouble:
            case Trouble.QUEUE_FULL:
                state.say_once(f"Your submit limit is reached; holding back until there is room: {words}", False, True)
                ours = [a for a in state.allocations.values() if a.nodeset is queue.nodeset and a is not allocation]
                if submitted := sum(a.stage is not Stage.PLANNED for a in ours):
                    state.limit(queue.nodeset, jobs=submitted)
                self.back_off()
            case Trouble.WRONG_OPTIONS:
                self._reject(queue, state.waiting_jobs(queue.nodeset), f"The scheduler refused its allocation: {words}")
            case Trouble.TOO_LARGE:
                self.too_large(allocation, refusal)
            case Trouble.UNKNOWN:
                state.disown(allocation)
                self._try_again(queue, allocation, refusal)
            case _:
                assert_never(refusal.trouble)
        state.forget(allocation)

    def back_off(self) -> None:
        self.not_before = self._state.now + self._backoff
        self._backoff = min(2 * self._backoff, MAX_BACKOFF)

    def too_large(self, allocation: Allocation, refusal: Refusal) -> None:
        """Ask for less next time. If there is no less, its jobs cannot run here."""
        state = self._state
        queue, what = state.queue(allocation.nodeset), f"The scheduler will not run {allocation.spec.describe()}"
        if not (concession := _next_concession(queue, refusal)):
            shapes = {kind.shape for kind in allocation.sized_for}
            longest = max((kind.limit for kind in allocation.sized_for), default=0)
            alike = [j for j in state.waiting_jobs(queue.nodeset) if j.shape in shapes and j.kind.limit >= longest]
            queue.settle_concessions(state.now)
            self._reject(queue, alike, f"{what}: {refusal.words}")
            return
        queue.concede(concession)
        state.say_once(f"{what} ({refusal.words}). Asking for {concession.value}.", warning=True)
        self._drop_planned(queue)
        if concession is Concession.MEMORY:
            for job in state.waiting_jobs(queue.nodeset):
                self._jobs.reshape(job)

    def _try_again(self, queue: QueueState, allocation: Allocation, refusal: Refusal) -> None:
        state, now = self._state, self._state.now
        if not queue.refusals or allocation.submitted_at > queue.not_before + REFUSAL_LASTS:
            queue.refusals = Refusals(now)
        refusals, concession = queue.refusals, _next_concession(queue, refusal)
        refusals.specs.add(allocation.spec)
        refusals.unchanged_since = min(refusals.unchanged_since, now)
        lasted, queue.not_before = now - refusals.unchanged_since, now
        if concession and lasted >= BLIP:
            refusals.concessions.add(concession)
            refusals.unchanged_since = math.inf
            self.too_large(allocation, refusal)
        elif not concession and now - refusals.since >= REFUSAL_LASTS:
            self.too_large(allocation, refusal)
        else:
            queue.not_before += min(lasted + 1, REFUSAL_LASTS / 2)
            state.say_once(
                f"A submission failed; trying again for about a minute. It said: {refusal.words}", True, True
            )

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


def _next_concession(queue: QueueState, refusal: Refusal) -> Concession | None:
    useless = [Concession.WIDTH] if queue.nodeset.least_worth else []
    return next((c for c in _CONCESSIONS[refusal.excess] if c not in queue.concessions and c not in useless), None)
