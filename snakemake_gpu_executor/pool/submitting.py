"""Submits planned allocations one at a time, and deals with a scheduler that says no."""

import re
from collections.abc import Callable

from snakemake_gpu_executor.model.allocation import Allocation, Stage
from snakemake_gpu_executor.model.job import Job
from snakemake_gpu_executor.model.scheduling import Trouble
from snakemake_gpu_executor.policy.snapshot import Concession
from snakemake_gpu_executor.pool.actions import Release, Submit
from snakemake_gpu_executor.pool.experience import QueueState
from snakemake_gpu_executor.pool.state import State

FIRST_BACKOFF = 5.0
MAX_BACKOFF = 120.0


class Submitter:
    def __init__(self, state: State, reshape: Callable[[Job], None]) -> None:
        self._state = state
        self._reshape = reshape
        self.not_before = 0.0
        self._backoff = FIRST_BACKOFF

    def submit_next(self) -> None:
        state = self._state
        planned = None
        for allocation in state.allocations.values():
            if allocation.stage in (Stage.SUBMITTING, Stage.UNSURE):
                return
            if allocation.stage is Stage.PLANNED:
                planned = planned or allocation
        if planned and state.now >= self.not_before:
            state.move(planned, Stage.SUBMITTING)
            state.actions.append(Submit(planned))

    def succeeded(self, allocation: Allocation, job_id: str) -> None:
        allocation.job_id = job_id
        self._backoff = FIRST_BACKOFF
        if allocation.stage in (Stage.SUBMITTING, Stage.UNSURE):  # else its agent answered first
            self._state.move(allocation, Stage.PENDING)

    def failed(self, allocation: Allocation, trouble: Trouble, words: str) -> None:
        state = self._state
        if allocation.stage is not Stage.SUBMITTING:
            return
        if trouble is Trouble.UNSURE:
            state.move(allocation, Stage.UNSURE)
            state.say_once(f"The scheduler does not answer; trying again. It said: {words}", True, True)
            return
        allocation.fault = f"refused: {words}"
        state.forget(allocation)
        if trouble is Trouble.QUEUE_FULL:
            state.say_once(f"Your submit limit is reached; holding back until there is room: {words}", False, True)
            ours = [a for a in state.allocations.values() if a.nodeset is allocation.nodeset]
            if submitted := sum(a.stage is not Stage.PLANNED for a in ours):
                state.limit(allocation.nodeset, jobs=submitted)
            self.back_off()
        elif trouble is Trouble.WRONG_OPTIONS:
            queue = state.queue(allocation.nodeset)
            self._reject(queue, state.waiting_jobs(queue.nodeset), f"The scheduler refused its allocation: {words}")
        else:
            self.too_large(allocation, words)

    def never_arrived(self, allocation: Allocation) -> None:
        """Should it turn up after all, its agent finds the release and exits."""
        allocation.fault = "its submission did not reach the scheduler"
        self._state.actions.append(Release(allocation, allocation.fault))
        self._state.forget(allocation)
        self.back_off()

    def back_off(self) -> None:
        self.not_before = self._state.now + self._backoff
        self._backoff = min(2 * self._backoff, MAX_BACKOFF)

    def too_large(self, allocation: Allocation, words: str) -> None:
        """Ask for less next time. If there is no less, its jobs cannot run here."""
        state = self._state
        queue = state.queue(allocation.nodeset)
        concession = self._next_concession(queue, allocation, words)
        if concession is None:
            shapes = {kind.shape for kind in allocation.sized_for}
            longest = max((kind.limit for kind in allocation.sized_for), default=0)
            alike = [j for j in state.waiting_jobs(queue.nodeset) if j.shape in shapes and j.kind.limit >= longest]
            self._reject(queue, alike, f"The scheduler will not run {allocation.spec.describe()}: {words}")
            return
        queue.concessions.add(concession)
        state.say_once(
            f"The scheduler will not run {allocation.spec.describe()} ({words}). Asking for {concession.value}.",
            warning=True,
        )
        self._drop_planned(queue)
        if concession is Concession.MEMORY:
            for job in state.waiting_jobs(queue.nodeset):
                self._reshape(job)

    def _next_concession(self, queue: QueueState, allocation: Allocation, words: str) -> Concession | None:
        choices = list(Concession)
        if re.search(r"time limit is|wall|TimeLimit|RUNLIMIT", words, re.IGNORECASE):
            choices.reverse()
        elif re.search(r"GRES|gpus? per (job|user)", words) and not re.search("mem|cpu", words, re.IGNORECASE):
            choices.insert(0, Concession.WIDTH)
        if allocation.nodeset.least_worth:
            choices = [choice for choice in choices if choice is not Concession.WIDTH]
        return next((choice for choice in choices if choice not in queue.concessions), None)

    def _reject(self, queue: QueueState, jobs: list[Job], reason: str) -> None:
        state = self._state
        self._drop_planned(queue)
        for job in jobs:
            if not state.has_host(job, [Stage.RUNNING]):
                state.drop(job, reason)
        if state.waiting_jobs(queue.nodeset) or not jobs:
            self.back_off()

    def _drop_planned(self, queue: QueueState) -> None:
        for other in list(self._state.allocations.values()):
            if other.nodeset is queue.nodeset and other.stage is Stage.PLANNED:
                self._state.release(other, "replanned")
        self._state.review_within(0)
