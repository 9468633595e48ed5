"""Submits planned allocations one at a time, and decides what follows each `SubmitFailure`."""

import functools
import math
import shlex
import textwrap
from dataclasses import replace
from typing import assert_never

from snakemake_gpu_executor.model.allocation import Allocation, Stage
from snakemake_gpu_executor.model.job import Job
from snakemake_gpu_executor.model.scheduling import AllocationSpec, Excess, Refusal, SubmitFailure
from snakemake_gpu_executor.planner.snapshot import Order
from snakemake_gpu_executor.pool.actions import AcceptedAction
from snakemake_gpu_executor.pool.allocations import UNCONFIRMED, Allocations
from snakemake_gpu_executor.pool.inferred_limits import ASKING_FOR, Dimension, declared_time
from snakemake_gpu_executor.pool.jobs import Jobs
from snakemake_gpu_executor.pool.queues import REFUSAL_TIMEOUT, Queues, QueueState
from snakemake_gpu_executor.pool.turn import Turn

# While the scheduler takes no submission, the pause between tries doubles from the first of these to the second.
FIRST_BACKOFF = 5.0
MAX_BACKOFF = 120.0

# Where jobs have other places, only the queue that is full pauses, for these seconds.
PAUSE_OF_ONE_QUEUE = 60.0

# A refusal in unknown words may pass by itself. After these seconds, the request's size is taken for its cause.
BRIEF_REFUSAL = 3.0

# The jobs fail once so many submissions in a row have not reached a scheduler that answers queries. With the search
# for each and the pauses between them, that takes about four minutes.
MAX_LOST_SUBMISSIONS = 5

# An error quotes at most so many characters of a list of nodes.
MAX_NODE_LIST_LENGTH = 80


class Submitter:
    def __init__(self, turn: Turn, allocations: Allocations, queues: Queues, jobs: Jobs) -> None:
        self._turn = turn
        self._allocations = allocations
        self._queues = queues
        self._jobs = jobs
        self._paused_until = 0.0
        self._backoff = FIRST_BACKOFF
        self._lost_in_a_row = 0
        self._unsure_words = ""  # The scheduler said this to the latest submission that may have gone through.

    def submit_next(self) -> float:
        """Submit the oldest planned allocation that may go now. Return when to call again.

        Only one submission is open at a time, so that each profits from the refusal of the one before.
        """
        if any(self._allocations.in_stage(stage) for stage in UNCONFIRMED):
            return math.inf
        planned = list(self._allocations.in_stage(Stage.PLANNED))
        if not planned:
            return math.inf
        is_at_limit = functools.cache(self._allocations.is_at_submit_limit)
        due = math.inf
        for allocation in planned:
            queue = self._queues.of(allocation.nodeset)
            if is_at_limit(queue.nodeset):
                continue
            allowed_at = max(self._paused_until, queue.next_submission_at)
            if allowed_at <= self._turn.now:
                self._allocations.submit(allocation)
                return math.inf
            due = min(due, allowed_at)
        return due

    def back_off(self) -> None:
        self._paused_until = self._turn.now + self._backoff
        self._backoff = min(2 * self._backoff, MAX_BACKOFF)

    def resume_within(self, seconds: float) -> None:
        self._paused_until = min(self._paused_until, self._turn.now + seconds)

    def handle_acceptance(self, allocation: Allocation, job_id: str) -> None:
        queue = self._queues.of(allocation.nodeset)
        self._turn.act(AcceptedAction(allocation.number, job_id))
        self._backoff = FIRST_BACKOFF
        self._lost_in_a_row = 0
        queue.set_full(False)
        self._end_refusals(queue, accepted=allocation.spec)
        self._allocations.note_accepted(allocation)

    def handle_refusal(self, allocation: Allocation, refusal: Refusal) -> None:
        if allocation.stage is not Stage.SUBMITTING:
            return  # Its agent has spoken, so the submission went through despite the error.
        if refusal.failure is SubmitFailure.UNSURE:  # `polling.py` looks for the allocation by its name.
            self._allocations.note_unsure(allocation)
            self._unsure_words = refusal.message
            text = f"The scheduler does not answer; trying again. It said: {refusal.message}"
            self._turn.say_once(text, warning=True, explains_wait=True)
            return
        queue = self._queues.of(allocation.nodeset)
        self._allocations.set_fault(allocation, f"refused: {refusal.message}")
        match refusal.failure:
            case SubmitFailure.QUEUE_FULL:
                self._wait_for_room(queue, refusal)
            case SubmitFailure.WRONG_OPTIONS:
                self._close(queue, f"The scheduler refused {_with_options(allocation.spec)}: {refusal.message}")
            case SubmitFailure.TOO_LARGE:
                queue.note_refusal(allocation, self._turn.now)
                self.reduce_or_reject(allocation, refusal)
            case SubmitFailure.MISSPELLED:
                self._allocations.disown(allocation, refusal.message)
                self._plan_for_new_spelling(queue, refusal)
            case SubmitFailure.UNKNOWN:
                self._allocations.disown(allocation, refusal.message)
                self._try_again(queue, allocation, refusal)
            case _:
                assert_never(refusal.failure)
        self._allocations.forget(allocation)

    def handle_loss(self, allocation: Allocation) -> None:
        """Take in that a submission which got no clear answer has not gone through."""
        reason = "its submission did not reach the scheduler"
        self._allocations.set_fault(allocation, reason)
        self._allocations.disown(allocation, reason)
        self._allocations.forget(allocation)
        self.back_off()
        self._lost_in_a_row += 1
        if self._lost_in_a_row >= MAX_LOST_SUBMISSIONS:
            self.give_up(
                f"{self._lost_in_a_row} submissions in a row did not reach the scheduler. "
                f"The last: {self._unsure_words}"
            )

    def give_up(self, reason: str) -> None:
        """Reject the waiting jobs that would need a submission."""
        self._jobs.reject_unless_hosted(self._jobs.waiting_jobs(), (Stage.PENDING, Stage.RUNNING), reason)
        self._lost_in_a_row = 0
        self._backoff = FIRST_BACKOFF

    def _wait_for_room(self, queue: QueueState, refusal: Refusal) -> None:
        text = f"Your submit limit is reached; holding back until there is room: {refusal.message}"
        self._turn.say_once(text, explains_wait=True)
        accepted = self._allocations.count_submitted(queue.nodeset) - 1  # The refused one is still among them.
        if accepted:
            self._allocations.note_limit(queue.nodeset, max_jobs=accepted)
        queue.set_full(True)
        if any(len(job_class.places) > 1 for job_class in self._jobs.waiting):
            queue.pause_until(self._turn.now + PAUSE_OF_ONE_QUEUE)
            self._turn.review_within(0)
        else:
            self.back_off()

    def _plan_for_new_spelling(self, queue: QueueState, refusal: Refusal) -> None:
        self._end_refusals(queue, accepted=None)
        self._plan_anew(queue)
        if refusal.default_memory:
            self._queues.set_default_memory(queue.nodeset, refusal.default_memory)
            self._jobs.reshape()

    def _try_again(self, queue: QueueState, allocation: Allocation, refusal: Refusal) -> None:
        lasted = queue.note_refusal(allocation, self._turn.now)
        timeout = BRIEF_REFUSAL if self.can_reduce(allocation, refusal) else REFUSAL_TIMEOUT
        if lasted >= timeout or queue.nodeset.is_list:
            self.reduce_or_reject(allocation, refusal)
            return
        queue.delay_submission(min(lasted + 1, REFUSAL_TIMEOUT / 2))
        text = f"A submission failed; trying again for about a minute. It said: {refusal.message}"
        self._turn.say_once(text, warning=True, explains_wait=True)

    def reduce_or_reject(self, allocation: Allocation, refusal: Refusal) -> None:
        """Ask for less next time. If there is no less, reject the jobs that need at least as much."""
        queue = self._queues.of(allocation.nodeset)
        if queue.nodeset.is_list:  # The site may refuse lists, or one of the partitions may refuse the request.
            self._close(queue, refusal.message)
            return
        if self.can_reduce(allocation, refusal):
            self.reduce(allocation, refusal)
            return
        shapes = {job_class.shape for job_class in allocation.sized_for}
        longest = max((job_class.limit for job_class in allocation.sized_for), default=0)
        places = {job: job.job_class.in_place(queue.nodeset) for job in self._jobs.waiting_jobs(queue.nodeset)}
        alike = [job for job, place in places.items() if place and place.shape in shapes and place.limit >= longest]
        queue.inferred.start_expiring(self._turn.now)
        reason = f"The scheduler will not run {_with_options(allocation.spec)}: {refusal.message}"
        self._reject(queue, alike, reason, refusal.excess)
        self._end_refusals(queue, accepted=None)

    def can_reduce(self, allocation: Allocation, refusal: Refusal) -> bool:
        """Whether the next request for the allocation's jobs would differ."""
        inferred = self._queues.of(allocation.nodeset).inferred
        if allocation.revision < inferred.revision:
            return True
        return inferred.next_reduction(allocation, refusal.excess) is not None

    def reduce(self, allocation: Allocation, refusal: Refusal) -> None:
        """Infer a limit from the refusal, unless the request was planned before the latest limit was."""
        queue = self._queues.of(allocation.nodeset)
        self._plan_anew(queue)
        reduction = queue.inferred.next_reduction(allocation, refusal.excess)
        if not reduction or allocation.revision != queue.inferred.revision:
            return
        queue.inferred.reduce(reduction, allocation, refusal.excess)
        queue.note_reduction(reduction.dimension)
        asking_for = ASKING_FOR[reduction.dimension]
        self._turn.say_once(
            f"The scheduler will not run {allocation.spec.describe()} ({refusal.message}). Asking for {asking_for}.",
            warning=True,
            topic=refusal.message + asking_for,
        )
        if reduction.dimension is Dimension.PADDING:
            self._jobs.reshape(queue.nodeset)
        elif reduction.dimension is Dimension.TIME and refusal.excess is Excess.UNCLEAR:
            # A new plan might be narrower too, and its success would then not show that time was the cause.
            spec = replace(allocation.spec, walltime=declared_time(allocation) or math.inf)
            self._allocations.plan(
                Order(queue.nodeset, spec, allocation.sized_for, allocation.why, allocation.wait_factor)
            )

    def _end_refusals(self, queue: QueueState, accepted: AllocationSpec | None) -> None:
        if queue.end_refusals(accepted):
            self._plan_anew(queue)

    def _close(self, queue: QueueState, reason: str) -> None:
        """Give up on a queue. For a list of partitions, each of them is tried by itself."""
        queue.close(reason, self._turn.now)
        has_moved_coming = self._jobs.move_coming_jobs()
        jobs = self._jobs.waiting_jobs(queue.nodeset)
        if jobs or not has_moved_coming:
            self._reject(queue, jobs, reason)
        else:
            self._plan_anew(queue)

    def _reject(self, queue: QueueState, jobs: list[Job], reason: str, excess: Excess = Excess.UNCLEAR) -> None:
        self._plan_anew(queue)
        self._jobs.refuse(jobs, queue.nodeset, (Stage.RUNNING,), reason, excess=excess)
        # The planner may ask for the same again, and that must not become a tight loop.
        if self._jobs.waiting_jobs(queue.nodeset) or not jobs:
            self.back_off()

    def _plan_anew(self, queue: QueueState) -> None:
        for allocation in self._allocations.of(queue.nodeset):
            if allocation.stage is Stage.PLANNED:
                self._allocations.release(allocation, "replanned")
        self._turn.review_within(0)


def _with_options(spec: AllocationSpec) -> str:
    """Describe a refused request with its options, since a scheduler's error seldom quotes the value at fault."""
    options = spec.options
    gres = [*options.gres, *options.selecting_gres]
    gres += [f"{name}:{amount * spec.size.gpus}" for name, amount in options.gres_per_gpu]
    values = {
        "cluster": options.cluster,
        "account": options.account,
        "QOS": options.qos,
        "reservation": options.reservation,
        "constraint": options.constraint,
        "GPU model": options.gpu_model,
        "GPU options": ":".join(f"{key}={value}" for key, value in options.gpu_options),
        "gres": ",".join(gres),
        "excluded nodes": textwrap.shorten(", ".join(sorted(options.exclude)), MAX_NODE_LIST_LENGTH),
    }
    quoted = [f"{name} {value!r}" for name, value in values.items() if value]
    if options.extra:
        quoted.append(f"options `{shlex.join(options.extra)}`")
    if not quoted:
        return spec.describe()
    return f"{spec.describe()} ({', '.join(quoted)})"
