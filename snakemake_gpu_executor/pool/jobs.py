"""A job's life: it waits, starts and ends, and perhaps waits again."""

import itertools
import math

from msgspec import structs

from snakemake_gpu_executor.model.allocation import Allocation, Stage
from snakemake_gpu_executor.model.job import CANCELLED, Job, JobSpec, Outcome, Result
from snakemake_gpu_executor.model.layout import Layout, Part
from snakemake_gpu_executor.model.scheduling import DefaultMemory
from snakemake_gpu_executor.model.shapes import NodeSet
from snakemake_gpu_executor.pool.actions import (
    FinishAction,
    RejectAction,
    RequeueAction,
    RunningAction,
    StartAction,
    StopAction,
    WithdrawAction,
)
from snakemake_gpu_executor.pool.consulting import GATHER, Replanner
from snakemake_gpu_executor.pool.health import Health
from snakemake_gpu_executor.pool.state import State
from snakemake_gpu_executor.protocol.messages import SCHEDULER_ENDS_IT, Started

FENCE_WAIT = 5.0  # a job's supervisor looks at the fence every second
REASON_TIMEOUT = 60.0  # for the scheduler to show that it has ended an allocation, and why


class Jobs:
    def __init__(self, state: State, consultant: Replanner) -> None:
        self._state, self._consultant = state, consultant
        self._health = Health(state)
        self._arrivals = itertools.count()

    def add(self, spec: JobSpec) -> None:
        self.enqueue(self.admit(spec))

    def admit(self, spec: JobSpec) -> Job:
        job = Job(spec, spec.job_class, next(self._arrivals), self._state.now)
        self._state.dag.hand_over(job, self._state.now)
        return job

    def adopt(self, job: Job, allocation: Allocation, since: float, has_started: bool) -> None:
        allocation.jobs[job.key] = job
        job.placed_at, job.started_at = since, since if has_started else None
        self._consultant.rank(job)

    def cancel(self, key: str) -> None:
        state = self._state
        for job in [job for job in state.waiting_jobs() if job.key == key]:
            self.drop(job, CANCELLED)
        for allocation in (allocation for allocation in state.allocations.values() if key in allocation.jobs):
            allocation.jobs[key].is_cancelled = True
            state.actions.append(StopAction(key, allocation.number))

    def reshape(self, nodeset: NodeSet | None = None) -> None:
        for job in self._state.waiting_jobs(nodeset):
            self._state.take_out(job)
            self.enqueue(job)

    def start(self, job: Job, allocation: Allocation) -> None:
        state, shape = self._state, job.shape
        share = allocation.ledger.find(shape, job.nodeset.options)
        assert share
        state.take_out(job)
        allocation.ledger.take(share, shape)
        allocation.jobs[job.key] = job
        allocation.placements, allocation.is_spare = allocation.placements + 1, False
        if not allocation.ledger.free_gpus:
            allocation.gpu_idle_since = None
        elif allocation.gpu_idle_since is None:
            allocation.gpu_idle_since = state.now
        job.share, job.placed_at, job.started_at = share, state.now, None
        job.starts += 1
        held = zip(share.nodes, share.shape.parts, shape.tasks, strict=True)
        parts = tuple(Part(node.name, *size, tasks) for node, size, tasks in held)
        fraction = float(shape.fraction) if shape.fraction else None
        layout = Layout(parts, shape.cpus_per_task, shape.gpus_per_task, shape.launched, fraction)
        suspects = self._health.suspects(job, share)
        state.actions.append(StartAction(job.key, allocation.number, job.starts, share.number, layout, suspects))

    def started(self, allocation: Allocation, report: Started) -> None:
        state = self._state
        if job := allocation.jobs.get(report.job):
            job.started_at = job.placed_at = state.now
            state.actions.append(RunningAction(job.key, report.devices, report.step))
            if not allocation.has_run_a_job:
                allocation.has_run_a_job = True
                for queue in state.queues_served_by(allocation):
                    queue.failed_starts = 0

    def ended(self, allocation: Allocation, key: str, result: Result) -> None:
        state = self._state
        job = allocation.jobs.get(key)
        if job is None:
            return
        is_last = result.outcome is Outcome.INTERRUPTED and job.interruptions >= self._reruns(job)
        if is_last and allocation.fault and allocation.stage is not Stage.ENDED:
            return  # its error should give the scheduler's reason, which comes with the allocation's end
        if result.outcome is Outcome.INTERRUPTED and self._awaits_reason(allocation):
            job.interrupted_by = result
            return
        if result.outcome is Outcome.INTERRUPTED and allocation.stage is Stage.RELEASED and allocation.fault:
            # An agent that wakes as it is cancelled cannot know why we gave it up.
            result = structs.replace(result, cause=f"{result.cause} ({allocation.fault})")
        del allocation.jobs[key]
        job.interrupted_by = None
        share, job.share = job.share, None
        assert share
        allocation.ledger.give_back(share, job.shape, for_good=result.parked)
        allocation.empty_since = state.now
        if allocation.gpu_idle_since is None and allocation.ledger.free_gpus:
            allocation.gpu_idle_since = state.now
        self._health.record(job, share, result)
        state.should_place = True
        if job.is_cancelled and result.outcome is not Outcome.SUCCEEDED:
            self._finish(job, structs.replace(result, outcome=Outcome.FAILED, cause=CANCELLED))
        elif result.outcome in (Outcome.INTERRUPTED, Outcome.UNSTARTED):
            self._run_again(job, allocation, result)
        else:
            self._finish(job, result)

    def _awaits_reason(self, allocation: Allocation) -> bool:
        """Whether jobs that the scheduler has ended together may be packed again depends on why it did."""
        state = self._state
        is_ending = allocation.fault == SCHEDULER_ENDS_IT and allocation.stage is Stage.RUNNING
        is_shared = len(allocation.jobs) > 1 and not state.config.is_single_allocation
        return is_ending and is_shared and state.now < allocation.stage_since + REASON_TIMEOUT

    def settle_lost(self) -> float:
        """Run the jobs of ended allocations again once the old copies must be dead. Returns when next."""
        state, due = self._state, math.inf
        for allocation in [a for a in state.allocations.values() if a.fault and a.stage is not Stage.ENDED]:
            if self._awaits_reason(allocation):
                due = min(due, allocation.stage_since + REASON_TIMEOUT)
                continue
            for job in list(allocation.jobs.values()):
                if job.interrupted_by:
                    self.ended(allocation, job.key, job.interrupted_by)
        for allocation in [a for a in state.allocations.values() if a.stage is Stage.ENDED]:
            may_still_run = any(not job.interrupted_by for job in allocation.jobs.values())
            if may_still_run and state.now < (fenced_at := allocation.stage_since + FENCE_WAIT + allocation.lag):
                due = min(due, fenced_at)
                continue
            started = [job for job in allocation.jobs.values() if job.started_at is not None]
            if allocation.was_cancelled and len(started) > 1:  # One of them may have done it, and would do it again.
                for job in started:
                    job.runs_alone = True
            for job in list(allocation.jobs.values()):
                outcome = Outcome.UNSTARTED if job.started_at is None else Outcome.INTERRUPTED
                result = job.interrupted_by or Result(outcome)
                cause = f"its allocation ended ({allocation.fault})"
                self.ended(allocation, job.key, structs.replace(result, cause=cause))
            state.forget(allocation)
        return due

    def drop(self, job: Job, reason: str | None = None, allocation: int | None = None) -> None:
        """Take a waiting job out for good: with a reason as a failure, without as not started."""
        state = self._state
        state.take_out(job)
        state.dag.failed(job.spec.members, False, state.now)
        state.review_within(0)
        if job.interruptions:  # what it left behind must be cleaned up
            cause = reason or "it was interrupted, and the run stopped before it could run again"
            state.actions.append(FinishAction(job.key, Result(Outcome.FAILED, cause=cause)))
        else:
            state.actions.append(RejectAction(job.key, reason, allocation) if reason else WithdrawAction(job.key))

    def enqueue(self, job: Job, needs_full_time: bool = False) -> None:
        state, spec, nodeset = self._state, job.spec, job.spec.job_class.nodeset
        mb_per_cpu = state.default_memory.get(nodeset.place, DefaultMemory()).per_cpu
        is_tight = state.queue(nodeset).inferred.is_tight or mb_per_cpu
        shape = (is_tight and spec.tight_shape) or spec.job_class.shape
        if mb_per_cpu and nodeset.node.holds((paid := shape.paid_in_cpus(mb_per_cpu)).largest):
            shape = paid
        # No bet is made on its length without a second try.
        needs_full_time |= job.job_class.needs_full_time or job.interruptions >= self._reruns(job)
        job.job_class = spec.job_class.but(shape, needs_full_time)
        if job.runs_alone:
            job.job_class = job.job_class.alone("an allocation that was cancelled while it ran beside other jobs")
            state.queue(job.nodeset)
        self._consultant.rank(job)
        state.line_up(job)
        state.should_place = True

    def _finish(self, job: Job, result: Result) -> None:
        state = self._state
        if result.outcome is Outcome.SUCCEEDED:
            state.dag.succeeded(job, state.now)
            self._consultant.learn(job, result.seconds)
        else:
            state.dag.failed(job.spec.members, job.spec.will_retry and not job.is_cancelled, state.now)
            state.review_within(GATHER)
            # Snakemake takes a moment to notice, and the freed share must not start another job meanwhile.
            state.halted = state.halted or (job.spec.stops_run and not job.is_cancelled)
        state.actions.append(FinishAction(job.key, result))

    def _reruns(self, job: Job) -> int:
        return self._state.config.reruns(job.spec.request)

    def _run_again(self, job: Job, allocation: Allocation, result: Result) -> None:
        was_interrupted = result.outcome is Outcome.INTERRUPTED
        job.interruptions += was_interrupted
        if job.interruptions > (limit := self._reruns(job)):
            cause = f"{result.cause}, and its {limit} reruns are used up (--gpu-max-reruns, gpu_reruns)"
            self._finish(job, structs.replace(result, outcome=Outcome.FAILED, cause=cause))
            return
        self._state.actions.append(RequeueAction(job.key, result))
        # If it may have run out of time, it now waits for an allocation that has all of it.
        self.enqueue(job, was_interrupted and job.placed_at + job.job_class.limit > allocation.ends_at)
