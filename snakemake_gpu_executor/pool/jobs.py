"""A job's life. This is the only module that changes a `Job`.

    NEW ─► WAITING ─► STARTING ─► RUNNING ─► DONE
              ▲                      │
              └──── INTERRUPTED ◄────┘

A job passes through INTERRUPTED only if the scheduler has yet to say why its allocation is ending.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter

from msgspec import structs

from snakemake_gpu_executor.model import quantities
from snakemake_gpu_executor.model.allocation import Allocation, Stage
from snakemake_gpu_executor.model.job import Job, JobClass, JobSpec, JobStage
from snakemake_gpu_executor.model.ledger import Share
from snakemake_gpu_executor.model.results import CANCELLED, FailureCause, Need, Outcome, Result, RetryPolicy, Verdict
from snakemake_gpu_executor.model.scheduling import Excess, Phase
from snakemake_gpu_executor.model.shapes import Layout, NodeSet, Part, Shape
from snakemake_gpu_executor.pool import actions, retries
from snakemake_gpu_executor.pool.allocations import Allocations
from snakemake_gpu_executor.pool.dag import Dag
from snakemake_gpu_executor.pool.events import AdoptedJob
from snakemake_gpu_executor.pool.health import Health
from snakemake_gpu_executor.pool.open_places import OpenPlaces, may_have_smaller_cards
from snakemake_gpu_executor.pool.queues import MAX_FAILED_STARTS, OUTAGE_DURATION, Queues
from snakemake_gpu_executor.pool.runtimes import RuntimeStats
from snakemake_gpu_executor.pool.samples import Samples
from snakemake_gpu_executor.pool.shortages import Inputs, Shortages, lowered_after_refusal, quantities_of_start
from snakemake_gpu_executor.pool.sizing import Fit, Sizer, places_to_keep
from snakemake_gpu_executor.pool.turn import BATCH_DELAY, Turn
from snakemake_gpu_executor.protocol.messages import SCHEDULER_ENDS_IT, Memory, Started

# Each stage has the stages that may follow it.
TRANSITIONS: dict[JobStage, set[JobStage]] = {
    JobStage.NEW: {JobStage.WAITING, JobStage.STARTING, JobStage.RUNNING},  # An adopted job does not wait.
    JobStage.WAITING: {JobStage.STARTING, JobStage.DONE},
    JobStage.STARTING: {JobStage.RUNNING, JobStage.INTERRUPTED, JobStage.WAITING, JobStage.DONE},
    JobStage.RUNNING: {JobStage.INTERRUPTED, JobStage.WAITING, JobStage.DONE},
    JobStage.INTERRUPTED: {JobStage.WAITING, JobStage.DONE},
    JobStage.DONE: set(),
}

# A job is surely dead these seconds after its fence is written, since its supervisor reads the fence every second.
FENCE_WAIT = 5.0

# An interrupted job waits at most these seconds for the scheduler to say why it ended the allocation.
REASON_TIMEOUT = 60.0

# A job with a larger input than its rule's first ranks as if it took up to this part longer, and one with a smaller
# input shorter. So the largest goes first even if Snakemake hands it over a little later.
INPUT_WEIGHT = 0.1

_BY_RANK = attrgetter("rank")


class Jobs:
    """Every job that Snakemake has handed over and that is not done."""

    def __init__(
        self,
        turn: Turn,
        allocations: Allocations,
        queues: Queues,
        dag: Dag,
        sizer: Sizer,
        samples: Samples,
        health: Health,
        stats: RuntimeStats,
    ) -> None:
        self._turn = turn
        self._allocations = allocations
        self._queues = queues
        self._dag = dag
        self._sizer = sizer
        self._samples = samples
        self._health = health
        self._stats = stats
        self._places = OpenPlaces(turn.config, queues)
        self._shortages = Shortages(turn, sizer)
        self.waiting: dict[JobClass, list[Job]] = {}  # Each line is sorted by rank.
        self._arrivals = itertools.count()
        self._expected_seconds: Callable[[JobClass], float] = lambda job_class: 0.0
        self._first_input_bytes: dict[str, int] = {}  # The key is the rule.
        self._to_resize: list[Job] = []  # These sharers have arrived or been requeued in this turn.

    def waiting_jobs(self, nodeset: NodeSet | None = None) -> list[Job]:
        found = []
        for job_class, line in self.waiting.items():
            if nodeset is None or job_class.in_place(nodeset):
                found += line
        return found

    def all(self) -> list[Job]:
        return [*self._allocations.placed_jobs(), *self.waiting_jobs()]

    # Arriving and waiting

    def add(self, spec: JobSpec) -> None:
        self._raise_waiting(spec.job_class.rule, self._shortages.note_arrival(spec))
        self._enqueue(self._admit(spec))

    def adopt(self, adopted: AdoptedJob, allocation: Allocation, share: Share, shape: Shape) -> None:
        """Take in a job that an earlier Snakemake started, in the share and shape that it really has."""
        job = self._admit(adopted.spec)
        job.job_class = job.job_class.place_for(allocation.nodeset, nodes_are_known=True).with_shape(shape)
        job.starts = adopted.starts
        job.share = share
        job.retry_policy = adopted.retry_policy
        job.retries = adopted.retry_policy.earlier
        job.placed_at = self._turn.now - adopted.age
        if adopted.has_started:
            job.started_at = job.placed_at
            self._move(job, JobStage.RUNNING)
        else:
            self._move(job, JobStage.STARTING)
        self._allocations.put_in_share(allocation, job, share)
        self._samples.note_start(job, share)
        self._rank(job)

    def _admit(self, spec: JobSpec) -> Job:
        job = Job(spec, spec.job_class, spec.retries, next(self._arrivals), self._turn.now)
        self._dag.hand_over(job, self._turn.now)
        if spec.sharing:
            self._sizer.note_arrival(job)
            self._to_resize.append(job)
        return job

    def _enqueue(self, job: Job) -> None:
        self._move(job, JobStage.WAITING)
        self._set_spec(job, self._shortages.spec_for(job))
        self._join_line(job)

    def _raise_waiting(self, rule: str, concerned: Sequence[Inputs]) -> None:
        """Work out anew how much those of a rule's waiting jobs get that have these inputs."""
        for inputs in concerned:
            lines = (line for job_class, line in self.waiting.items() if job_class.rule == rule)
            for job in [job for line in lines for job in line if inputs.include(job)]:
                self._raise(job)

    def _raise(self, job: Job) -> bool:
        """Give a waiting job the amounts that now follow. Return whether they have changed."""
        spec = self._shortages.spec_for(job)
        if spec is job.spec:
            return False
        self._leave_line(job)
        self._set_spec(job, spec)
        self._join_line(job)
        self._turn.review_within(0)
        return True

    def _set_spec(self, job: Job, spec: JobSpec) -> None:
        if spec is job.spec:
            return
        if job.spec.sharing:
            self._sizer.note_departure(job)
        job.spec = spec
        job.refused_in.clear()  # The site may have refused the job for its old amounts.
        if spec.sharing:
            self._sizer.note_arrival(job)
            self._to_resize.append(job)

    def _join_line(self, job: Job) -> None:
        job.job_class = self._places.class_for_next_start(job)
        self._queues.add_for(job.job_class)
        self._rank(job)
        bisect.insort(self.waiting.setdefault(job.job_class, []), job, key=_BY_RANK)
        self._turn.try_placing()

    def _leave_line(self, job: Job) -> None:
        line = self.waiting[job.job_class]
        del line[bisect.bisect_left(line, job.rank, key=_BY_RANK)]
        if not line:
            del self.waiting[job.job_class]

    def reshape(self, nodeset: NodeSet | None = None) -> None:
        """Work out the waiting jobs' shapes anew, after a refusal."""
        for job in self.waiting_jobs(nodeset):
            self._leave_line(job)
            self._join_line(job)

    def resize_sharers(self, everyone: bool) -> None:
        """Give sharers the part of a GPU that now follows: all of them, or those that are new in this turn."""
        jobs = self.all() if everyone else self._to_resize
        self._to_resize = []
        fits: dict[Job, Fit] = {}
        for job in dict.fromkeys(jobs):
            if not job.spec.sharing or job.stage is JobStage.DONE:
                continue
            fit = self._sizer.fit_job(job)
            if isinstance(fit, str):
                # A raised amount is capped anew, now that the cards are better known.
                if job.stage is JobStage.WAITING and not self._raise(job):
                    self.drop(job, fit)
            elif fit.job_class is not job.spec.job_class:
                fits[job] = fit
        if fits:
            self._apply_fits(fits)

    def _apply_fits(self, fits: dict[Job, Fit]) -> None:
        changes = {job.job_class: fit.job_class for job, fit in fits.items() if job.stage is JobStage.WAITING}
        kept = places_to_keep(self._allocations, changes)
        self._allocations.close_small_shares(set(changes.values()))
        for job, fit in fits.items():
            is_waiting = job.stage is JobStage.WAITING
            if is_waiting and kept[job.job_class] and Need.OWN_GPU not in job.retries.needs:
                kept[job.job_class] -= 1
                continue
            # A placed job keeps its share, and has the new shape only if it starts again.
            job.spec = structs.replace(job.spec, job_class=fit.job_class, tight_shapes=fit.tight_shapes)
            if is_waiting:
                self._leave_line(job)
                self._join_line(job)
        self._turn.review_within(0)

    # Ranking

    def rank_all(self, expected_seconds: Callable[[JobClass], float]) -> None:
        """Rank by new estimates. Later arrivals are ranked by the same ones, so that like jobs keep their order."""
        self._expected_seconds = expected_seconds
        for job in self.all():
            self._rank(job)
        for line in self.waiting.values():
            line.sort(key=_BY_RANK)

    def _rank(self, job: Job) -> None:
        seconds = self._expected_seconds(job.job_class)
        input_bytes = job.spec.input_bytes or 0
        if input_bytes:
            first = self._first_input_bytes.setdefault(job.job_class.rule, input_bytes)
            seconds *= 1 + INPUT_WEIGHT * (input_bytes - first) / (input_bytes + first)
        job.tail = self._dag.tail_of(job)
        job.rank = job.job_class.rank(job.ready_at, seconds + job.tail, input_bytes, job.arrival)

    # Starting

    def start(self, job: Job, allocation: Allocation, place: JobClass) -> None:
        self._leave_line(job)
        job.job_class = place
        self._move(job, JobStage.STARTING)
        has_process = self._allocations.take_idle_process(allocation, job)
        job.is_warm = has_process and Need.NEW_PROCESS not in job.retries.needs
        job.share = self._allocations.place(allocation, job)
        job.placed_at = self._turn.now
        job.started_at = None
        job.starts += 1
        self._samples.note_start(job, job.share)
        on_other_cards = place.on_other_cards or may_have_smaller_cards(job, job.share.nodes)
        job.retry_policy = RetryPolicy(
            max_reruns=self._turn.config.reruns(job.spec.request),
            earlier=job.retries,
            retry_on=self._sizer.retry_on(job),
            quantities=quantities_of_start(job),
            has_whole_gpus=not job.shape.fraction,
            on_other_cards=on_other_cards and Need.FIRST_CARDS not in job.retries.needs,
            min_headway=retries.min_headway(place),
            max_work=retries.max_work(place),
        )
        as_fitted = job.spec.job_class.place_for(place.nodeset, nodes_are_known=True)
        self._turn.act(
            actions.StartAction(
                job=job.key,
                allocation=allocation.number,
                count=job.starts,
                share=job.share.number,
                layout=_layout(job.share, job.shape),
                runtime=place.stopped_after,
                memory=Memory(
                    as_fitted.shape.seat.mem_mb,
                    job.spec.request.names_memory,
                ),
                gpu=self._sizer.gpu_share(job, job.retry_policy),
                retry_policy=job.retry_policy,
                suspects=self._health.suspects(job, job.share),
                quantities={} if job.spec.request == job.arrived_as.request else quantities.of(job.spec.request),
            )
        )

    def note_started(self, allocation: Allocation, report: Started) -> None:
        job = allocation.jobs.get(report.job)
        if job and job.stage is JobStage.STARTING:
            self._move(job, JobStage.RUNNING)
            job.started_at = job.placed_at = self._turn.now
            self._turn.act(actions.RunningAction(job.key, report.devices, report.step))
            self._allocations.note_job_started(allocation)

    # Ending

    def note_ended(self, allocation: Allocation, job: Job, result: Result) -> None:
        """Take in an agent's report. If the allocation is lost, the verdict may wait for the scheduler's reason."""
        assert job.retry_policy
        if result.cause is FailureCause.ALLOCATION_LOST:
            is_final = job.retry_policy.is_last_start and allocation.fault and allocation.stage is not Stage.ENDED
            if is_final or self._awaits_reason(allocation):
                self._defer_verdict(job, result)
                return
        if retries.outcome_of(result, job.retry_policy) is Outcome.INTERRUPTED:
            result = _with_fault(result, allocation)
        self._end_start(allocation, job, result)

    def _defer_verdict(self, job: Job, result: Result) -> None:
        if job.stage is not JobStage.INTERRUPTED:
            self._move(job, JobStage.INTERRUPTED)
        job.interruption = result

    def _awaits_reason(self, allocation: Allocation) -> bool:
        """Whether the scheduler is ending a packed allocation. If it was told to, the jobs must not be packed again."""
        return (
            allocation.stage is Stage.RUNNING
            and allocation.fault == SCHEDULER_ENDS_IT
            and allocation.is_packed
            and not self._turn.config.is_single_allocation
            and self._turn.now < allocation.stage_since + REASON_TIMEOUT
        )

    def settle_lost(self) -> float:
        """Give their verdicts to the jobs of allocations that are ending or over. Return when to call again."""
        due = math.inf
        ended = self._allocations.in_stage(Stage.ENDED)
        faulty = [allocation for allocation in self._allocations if allocation.fault]
        faulty += [allocation for allocation in ended if not allocation.fault]
        for allocation in faulty:
            if self._awaits_reason(allocation):
                due = min(due, allocation.stage_since + REASON_TIMEOUT)
            elif allocation.stage is not Stage.ENDED:
                for job in list(allocation.jobs.values()):
                    if job.interruption:
                        self.note_ended(allocation, job, _without_reason(job.interruption, allocation))
        for allocation in faulty:
            if allocation.stage is Stage.ENDED:
                due = min(due, self._settle_ended(allocation))
        return due

    def _settle_ended(self, allocation: Allocation) -> float:
        jobs = list(allocation.jobs.values())
        fenced_at = allocation.stage_since + FENCE_WAIT + allocation.lag
        may_still_run = any(job.stage is not JobStage.INTERRUPTED for job in jobs)
        if may_still_run and self._turn.now < fenced_at:
            return fenced_at
        cause = FailureCause.ALLOCATION_LOST
        if allocation.was_cancelled and allocation.is_packed and not self._turn.config.is_single_allocation:
            cause = FailureCause.ALLOCATION_CANCELLED
        message = f"its allocation ended ({allocation.fault})"
        for job in jobs:
            if job.interruption:
                result = structs.replace(job.interruption, cause=cause, message=message)
            elif job.stage is JobStage.STARTING:
                result = Result(FailureCause.NOT_STARTED, message=message)
            else:
                result = Result(cause, job.age(allocation.stage_since), message)
            self._end_start(allocation, job, result)
        self._allocations.forget(allocation)
        return math.inf

    def _end_start(self, allocation: Allocation, job: Job, result: Result) -> None:
        share = job.share
        policy = job.retry_policy
        assert share and policy
        self._allocations.free_share(allocation, job, is_parked=result.parked, keeps_process=result.keeps_process)
        self._turn.try_placing()
        if not job.is_cancelled:
            self._health.record(job, share, result, retries.outcome_of(result, policy))
        self._samples.note_end(job, share, result, self._stats.whole_runtime(job, result.seconds))
        had_full_time = job.placed_at + job.job_class.limit <= allocation.ends_at
        verdict = retries.next_attempt(result, policy, is_cancelled=job.is_cancelled, had_full_time=had_full_time)
        job.share = None
        job.retry_policy = None
        job.interruption = None
        job.retries = verdict.retries
        if verdict.state == "waiting":
            self._requeue(job, verdict)
        else:
            self._finish(job, verdict)
        if result.cause is FailureCause.NO_STEP and job.stage is JobStage.WAITING:
            self._note_no_step(job, result)

    def _note_no_step(self, job: Job, result: Result) -> None:
        """Give up on a job whose step starts nowhere. While other jobs start, its queue would never count as broken."""
        job.no_step_at += (self._turn.now,)
        count = len(job.no_step_at)
        if count >= MAX_FAILED_STARTS and self._turn.now >= job.no_step_at[0] + OUTAGE_DURATION:
            self.drop(job, f"Its job step failed to start in {count} allocations. In the last, {result.message}")

    def _requeue(self, job: Job, verdict: Verdict) -> None:
        if verdict.outcome is Outcome.INTERRUPTED:
            job.was_interrupted = True
        self._turn.act(actions.RequeueAction(job.key, verdict))
        self._enqueue(job)
        if job.spec.sharing:
            self._to_resize.append(job)

    def _finish(self, job: Job, verdict: Verdict) -> None:
        turn = self._turn
        self._retire(job)
        turn.act(actions.FinishAction(job.key, verdict, self._stats.whole_runtime(job, verdict.result.seconds)))
        if verdict.state == "succeeded":
            self._dag.succeeded(job, turn.now)
            self._raise_waiting(job.job_class.rule, self._shortages.note_success(job, verdict.result))
            return
        if job.spec.will_retry and not job.is_cancelled:
            self._dag.expect_retry(job, turn.now)
            self._raise_waiting(job.job_class.rule, self._shortages.note_failure(job))
        else:
            self._dag.give_up(job.spec.members)
        turn.review_within(BATCH_DELAY)
        if job.spec.stops_run and not job.is_cancelled:
            # Snakemake takes a moment to notice the failure, and the freed share must not start a job meanwhile.
            turn.halt()

    def cancel(self, key: str) -> None:
        for job in self.waiting_jobs():
            if job.key == key:
                self.drop(job, CANCELLED)
        for allocation in self._allocations:
            if key in allocation.jobs:
                allocation.jobs[key].is_cancelled = True
                self._turn.act(actions.StopAction(key, allocation.number))

    def drop(self, job: Job, reason: str | None = None, allocation: int | None = None) -> None:
        """Take a waiting job out for good: with a reason it is rejected, and without one it is withdrawn."""
        self._leave_line(job)
        self._retire(job)
        self._dag.give_up(job.spec.members)
        self._turn.review_within(0)
        if job.was_interrupted:  # Only a failure makes Snakemake remove the outputs that the job left.
            message = reason or "it was interrupted, and the run stopped before it could run again"
            verdict = retries.failure(Result(FailureCause.NOT_STARTED), message, job.retries)
            self._turn.act(actions.FinishAction(job.key, verdict))
        elif reason:
            self._turn.act(actions.RejectAction(job.key, reason, allocation))
        else:
            self._turn.act(actions.WithdrawAction(job.key))

    def refuse(
        self,
        jobs: Iterable[Job],
        nodeset: NodeSet,
        stages: tuple[Stage, ...],
        reason: str,
        allocation: int | None = None,
        excess: Excess = Excess.UNCLEAR,
    ) -> None:
        """Take a place from waiting jobs. Those with no other are rejected, as by `reject_unless_hosted`."""
        for job in jobs:
            job.refused_in[nodeset] = reason
            self._leave_line(job)
            self._join_line(job)
            if not self._places.open_candidates(job):
                job.refused_above = lowered_after_refusal(job, excess)
                if self._raise(job):  # It tries again with less.
                    continue
                self.reject_unless_hosted([job], stages, self._places.refusals(job), allocation)
            elif not nodeset.is_list:
                text = f"Leaving out {nodeset.label} for jobs that can run elsewhere. {reason}"
                self._turn.say_once(text, warning=True, topic=f"refused in {nodeset.label}")

    def move_coming_jobs(self) -> bool:
        """Take the closed places from the jobs that are yet to come. Return whether any had one."""
        classes = {job_class: self._queues.without_closed(job_class) for job_class in self._dag.coming}
        changes = {old: new for old, new in classes.items() if new is not old}
        for dag_node in self._dag.dag_nodes.values() if changes else ():
            if dag_node.job_class in changes:
                self._dag.set_class(dag_node, changes[dag_node.job_class])
        for job_class in classes.values():
            self._queues.add_for(job_class)
        return bool(changes)

    def reject_unless_hosted(
        self, jobs: Iterable[Job], stages: tuple[Stage, ...], reason: str, allocation: int | None = None
    ) -> None:
        """Reject those of the waiting jobs that no allocation in one of the stages could run."""
        for job in jobs:
            if not self._allocations.could_host(job, stages):
                self.drop(job, reason, allocation)

    def _retire(self, job: Job) -> None:
        self._move(job, JobStage.DONE)
        if job.spec.sharing:
            self._sizer.note_departure(job)

    def _move(self, job: Job, stage: JobStage) -> None:
        assert stage in TRANSITIONS[job.stage], f"job {job.key}: {job.stage} to {stage}"
        job.stage = stage

    def validate(self) -> None:
        keys = [job.key for job in self.all()]
        assert len(keys) == len(set(keys)), "a job is in two places"
        for job_class, line in self.waiting.items():
            assert line and line == sorted(line, key=_BY_RANK)
            for job in line:
                assert job.stage is JobStage.WAITING
                assert job.job_class is job_class
                assert job.share is None
        for job in self._allocations.placed_jobs():
            assert job.stage in (JobStage.STARTING, JobStage.RUNNING, JobStage.INTERRUPTED)
            assert job.share and job.retry_policy
            assert (job.interruption is not None) == (job.stage is JobStage.INTERRUPTED)


def _layout(share: Share, shape: Shape) -> Layout:
    parts = []
    for node, size, tasks in zip(share.nodes, share.shape.parts, shape.tasks, strict=True):
        parts.append(Part(node.name, size.gpus, size.cpus, size.mem_mb, tasks))
    fraction = float(shape.fraction) if shape.fraction else None
    return Layout(tuple(parts), shape.cpus_per_task, shape.gpus_per_task, shape.launched, fraction)


def _without_reason(result: Result, allocation: Allocation) -> Result:
    """Take a packed allocation for cancelled if a slow epilog keeps the scheduler from saying why it ends."""
    is_in_epilog = allocation.status is not None and allocation.status.phase is Phase.ENDING
    if is_in_epilog and allocation.fault == SCHEDULER_ENDS_IT and allocation.is_packed:
        return structs.replace(result, cause=FailureCause.ALLOCATION_CANCELLED)
    return result


def _with_fault(result: Result, allocation: Allocation) -> Result:
    """Add why we gave the allocation up, which an agent that wakes as it is cancelled cannot know."""
    if allocation.stage is Stage.RELEASED and allocation.fault:
        return structs.replace(result, message=f"{result.message} ({allocation.fault})")
    return result
