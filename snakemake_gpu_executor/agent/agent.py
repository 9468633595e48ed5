"""The agent's loop, which takes jobs from the mailbox, runs them in steps, and reports how they end.

An agent stops in two degrees. Once it is *leaving*, it starts no further job and exits when the running ones are over.
Once it is *terminating*, the allocation is being ended, and running jobs are stopped too.
"""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import assert_never

from msgspec import structs

from snakemake_gpu_executor.agent.assignment import Assignment
from snakemake_gpu_executor.agent.connection import RunConnection
from snakemake_gpu_executor.agent.processes import KILL_TIMEOUT, TERM_GRACE, Wakeup, describe_exit
from snakemake_gpu_executor.agent.start_failures import StartFailures
from snakemake_gpu_executor.agent.steps import Step, Steps, Sweep, TokensByNode
from snakemake_gpu_executor.model.gpu_memory import size_by_name
from snakemake_gpu_executor.model.results import FailureCause, Result
from snakemake_gpu_executor.model.scheduling import Grant
from snakemake_gpu_executor.model.units import format_duration
from snakemake_gpu_executor.protocol import jsonl, messages
from snakemake_gpu_executor.protocol.paths import AllocationFolder
from snakemake_gpu_executor.schedulers.host import Host

# Seconds for which a job's failure is held back. When an allocation is ended, a job may die a moment before the agent
# is told, and it must then count as interrupted.
FAILURE_REPORT_DELAY = 1.0
# The user is told of a step that has not got ready, or not exited, after these seconds.
SLOW_STEP = 60.0
# Megabytes that a job may leave in shared memory. The padding of a step's memory holds that much.
MAX_LEFTOVER_MB = 50
# The most seconds between two readings of the clock by an agent that runs. A longer gap means it was suspended.
MAX_CLOCK_GAP = 2.0

# A broken GPU, or one that a stuck process fills, shows in these failures.
_MAY_COME_FROM_GPU = (FailureCause.ERROR, FailureCause.GPU_MEMORY, FailureCause.GPU_REFUSED, FailureCause.HARDWARE)

OUT_OF_STEPS = "it has used up the steps that the site allows"
FIXED_PATHS_WARNING = (
    "Jobs leave files in /tmp or /dev/shm, which this site keeps apart for each allocation but not for the jobs in "
    "one. Such an allocation takes no further job. Jobs that run side by side do see each other's files: have them "
    "write under $TMPDIR, or give their rule the resource gpu_pack=0."
)


class Clock:
    """The agent's only source of time. The allocation's end goes by `elapsed`, and every timeout by `awake`."""

    def __init__(self, elapsed: Callable[[], float] = time.monotonic) -> None:
        self.elapsed = elapsed
        self._awake = 0.0
        self._read_at = elapsed()

    def awake(self) -> float:
        """Return the seconds during which this process ran. A suspended allocation must not time anything out."""
        now = self.elapsed()
        self._awake += min(now - self._read_at, MAX_CLOCK_GAP)
        self._read_at = now
        return self._awake


class Agent:
    def __init__(
        self,
        *,
        host: Host,
        folder: AllocationFolder,
        connection: RunConnection,
        grant: Grant,
        tokens: TokensByNode | None,
        clock: Clock,
        origins: messages.Origins,
    ) -> None:
        self._host = host
        self._connection = connection
        self._grant = grant
        self._clock = clock
        self._origins = origins
        self._wakeup = Wakeup()
        self._ends_at = clock.elapsed() + grant.seconds_left

        self._jobs: dict[str, Assignment] = {}
        self._accepted_starts: set[str] = set()
        self._session = 1  # It rises when a resumed Snakemake takes the run over.
        self._leftovers_mb = 0

        self._steps = Steps(host, folder, grant, tokens)
        self._sweeps: dict[Step, Sweep] = {}
        self._start_failures = StartFailures(host, self._warn)

        self._is_leaving = False
        self._is_terminating = False
        self._is_at_fault = False  # Whether a job that fails from now on counts as interrupted by the allocation.
        self._successor: AllocationFolder | None = None

    def serve(self) -> AllocationFolder | None:
        """Run jobs until the agent has left. Return the next run's folder if that run takes the allocation over."""
        self._connection.send_hello(messages.Hello(self._grant))
        while not self._is_leaving or self._jobs or self._steps.live:
            self._wait_and_handle_messages()
            for step in self._steps.exited():
                self._handle_step_exit(step)
            self._check_step_timeouts()
            self._check_jobs()
            self._check_orphaned()
            if self._is_leaving or self._connection.is_lingering:
                self._retire_unused_steps()
            else:
                self._assign_steps()
                self._send_jobs()
            self._connection.flush()
        if not self._wakeup.ending:  # An allocation that is being ended starts no step.
            self._steps.remove_caches()
        return None if self._is_terminating else self._successor

    def _wait_and_handle_messages(self) -> None:
        """Wait for a worker or a signal. The mailbox is a file, so it is polled after each wait."""
        connected = [step for step in self._steps.live if not step.channel.closed]
        timeout = jsonl.poll_interval(self._clock.awake() - self._connection.active_at)
        readable = self._wakeup.wait([step.channel for step in connected], timeout)
        if self._wakeup.ending:
            self._terminate()
        for step in connected:
            if step.channel in readable:
                for report in step.channel.receive():
                    self._handle_worker_report(step, report)
        for message in self._connection.receive():
            self._handle_message(message)

    def _warn(self, text: str) -> None:
        self._connection.send(messages.Remark(text))

    def _seconds_left(self) -> float:
        return self._ends_at - self._clock.elapsed()

    def _jobs_in(self, step: Step) -> list[Assignment]:
        return [assignment for assignment in self._jobs.values() if assignment.step is step]

    def _send_to_job(self, order: messages.ToJob) -> None:
        """Pass an order to the job's worker. A job that no worker has yet gets nothing."""
        assignment = self._jobs[order.job]
        if assignment.sent and assignment.step and not assignment.step.retired:
            assignment.step.channel.send(order)

    # Leaving

    def _leave(self, why: str, *, is_at_fault: bool = True) -> None:
        """Take no further job. Only the first reason is reported."""
        if is_at_fault:
            self._is_at_fault = True
        if not self._is_leaving:
            self._is_leaving = True
            print(f"Leaving: {why}.", flush=True)
            self._connection.send(messages.Leaving(why))

    def _terminate(self) -> None:
        """Pass the scheduler's signal on to all jobs."""
        if not self._is_terminating:
            self._is_terminating = True
            self._leave(messages.SCHEDULER_ENDS_IT)
            for job in self._jobs:
                self._send_to_job(messages.Terminate(job))

    def _check_orphaned(self) -> None:
        """Leave if the run is silent. Running jobs finish first, and a resumed run may turn up meanwhile."""
        if not self._connection.is_orphaned or self._jobs:
            return
        if self._connection.is_lingering:
            self._leave("no run came while it lingered")
        else:
            self._leave("Snakemake has fallen silent")

    # Messages from the run and from the user's commands

    def _handle_message(self, message: messages.ToAgent | messages.FromUser) -> None:
        match message:
            case messages.RunJob():
                self._accept_job(message)
            case messages.Kill(job):
                if job in self._jobs:
                    self._jobs[job].was_stopped = True
                    self._send_to_job(message)
            case messages.Exec(job):
                if job in self._jobs:
                    self._send_to_job(message)
            case messages.SelfCancel():
                self._handle_self_cancel(message)
            case messages.HandOver(folder):
                self._successor = None if self._is_leaving else AllocationFolder(Path(folder))
                self._leave(messages.NEXT_RUN_TAKES_IT, is_at_fault=False)
            case messages.Superseded(session):
                self._session = session
            case messages.Ping():
                self._connection.send(messages.Pong())
            case messages.Release():
                self._leave("it was released")
                self._is_terminating = True
                for job in self._jobs:
                    self._send_to_job(messages.Kill(job))
            case messages.Beat() | messages.Linger() | messages.Repeat():
                pass  # The connection has dealt with them.
            case _:
                assert_never(message)

    def _accept_job(self, order: messages.RunJob) -> None:
        # A retried write may arrive twice, and a superseded Snakemake's may arrive late.
        if order.id in self._accepted_starts or order.session < self._session:
            return
        self._accepted_starts.add(order.id)
        self._jobs[order.job] = Assignment(order, card_mb=self._card_mb(order), leftovers_mb=self._leftovers_mb)

    def _card_mb(self, order: messages.RunJob) -> int | None:
        """Return the memory of the job's smallest GPU, as measured or as its model's name tells beyond doubt."""
        nodes = (node for node in self._grant.nodes if node.name in order.layout.nodes and order.layout.gpus)
        sizes = (node.gpu_mb or size_by_name(node.gpu_model or "") for node in nodes)
        return min(filter(None, sizes), default=None)

    def _handle_self_cancel(self, request: messages.SelfCancel) -> None:
        """Treat a job that has cancelled its own id as the scheduler would: send TERM, and kill it after a while."""
        assignment = self._jobs.get(request.job)
        if not assignment or assignment.order.number != request.start or assignment.has_cancelled_itself:
            return
        if request.signal:
            self._send_to_job(messages.Warn(request.job, request.signal))
            return
        assignment.has_cancelled_itself = True
        kill_at = self._clock.awake() + self._host.config.overrun_grace
        assignment.stop_at = min(assignment.stop_at, kill_at)
        self._send_to_job(messages.Terminate(request.job))

    # Reports from workers

    def _handle_worker_report(self, step: Step, report: messages.FromWorker) -> None:
        now = self._clock.awake()
        match report:
            case messages.Ready():
                step.ready = True
                step.awaited_since = None
            case messages.Signalled():  # The scheduler may signal its steps and not the batch script.
                self._leave(messages.SCHEDULER_ENDS_IT)
            case messages.Started(job):
                self._jobs[job].set_alarms(now, self._seconds_left(), self._host.config.overrun_grace)
                if self._jobs[job].has_lacked_step:
                    self._start_failures.note_success()
                self._connection.send(structs.replace(report, start=self._jobs[job].order.id))
            case messages.Exited(job):
                self._handle_job_exit(self._jobs[job], report, now)
            case messages.Remark():
                self._connection.send(report)
            case messages.Crashed(job):
                self._check_unkillable(self._jobs[job], report.unkillable)
                _record_crash(self._jobs[job], f"the process that watched it died. {step.log_tail()}", now)
            case _:
                assert_never(report)

    def _handle_job_exit(self, assignment: Assignment, report: messages.Exited, now: float) -> None:
        if report.allocation_is_ending:
            self._leave(messages.SCHEDULER_ENDS_IT)
        if report.is_out_of_steps:
            self._leave(OUT_OF_STEPS)
        self._check_unkillable(assignment, report.unkillable)
        self._check_leftovers(assignment, report.left_mb)
        self._check_fixed_paths(assignment, report.fixed_paths)
        self._steps.record_launches(assignment.order, report.launched_tasks or 0)
        if report.keeps_process and assignment.step:
            assignment.step.resident_rules.add(assignment.order.rule)
        assignment.end = report
        assignment.report_at = now + FAILURE_REPORT_DELAY if report.code else now

    def _check_unkillable(self, ended: Assignment, processes: str | None) -> None:
        if processes:
            why = f"a job of rule {ended.order.rule} left {processes}"
            self._warn(f"An allocation takes no further job, since {why}.")
            self._leave(why, is_at_fault=False)

    def _check_leftovers(self, ended: Assignment, left_mb: int) -> None:
        """Leave if a job has left much in shared memory, where it counts against the allocation.

        The files cannot be removed, since nothing says which they are, and a new step would not shed them.
        """
        if left_mb <= MAX_LEFTOVER_MB:
            return
        for other in self._jobs.values():
            is_running = other is not ended and other.sent and other.end is None
            has_same_limit = other.step is ended.step or not self._host.limits_steps
            if is_running and has_same_limit:
                return  # The figure includes what that job holds.
        self._leftovers_mb = left_mb
        if not self._host.config.is_single_allocation:
            self._leave_for_files(f"{left_mb} MB in /dev/shm", ended)

    def _check_fixed_paths(self, ended: Assignment, paths: tuple[str, ...]) -> None:
        """Leave if a job has left files where a plain job would find none. See `scratch.fixed_paths_left`."""
        if paths and not self._is_leaving:
            self._warn(FIXED_PATHS_WARNING)
            self._leave_for_files(", ".join(paths), ended)

    def _leave_for_files(self, files: str, ended: Assignment) -> None:
        # A file does not say which job wrote it, so the reason blames none.
        why = f"jobs had left {files} by the time that a job of rule {ended.order.rule} ended"
        self._leave(why, is_at_fault=False)

    # Steps that end, or fail to start

    def _handle_step_exit(self, step: Step) -> None:
        """Settle the jobs of a step whose process has exited. This is called on each turn until a sweep is over."""
        assignments = self._jobs_in(step)
        cut_off = [assignment for assignment in assignments if assignment.sent and assignment.end is None]
        if cut_off and not self._is_terminating and not self._advance_sweep(step):
            return
        now = self._clock.awake()
        log_tail = step.log_tail()
        for assignment in cut_off:
            if self._is_terminating:
                # Only the allocation's end proves that the job is dead, so the run is told nothing.
                del self._jobs[assignment.order.job]
            elif assignment.started_at is None:
                # This counts as a step that failed to start, and the job gets another.
                assignment.sent = False
                step.ready = False
            else:
                if self._host.says_out_of_memory(log_tail):
                    assignment.killed_with_step = messages.Blame.OWN if len(cut_off) == 1 else messages.Blame.NEIGHBOUR
                ending = describe_exit(step.process.returncode)
                _record_crash(assignment, f"its step died with {ending}. {log_tail}", now)
        for assignment in assignments:
            if not assignment.sent:
                assignment.step = None
                assignment.has_lacked_step |= not step.ready
        if assignments and not step.ready:
            timed_out_after = self._host.config.step_timeout if step.has_timed_out else None
            self._handle_start_failure(step, timed_out_after)
        self._steps.remove(step)

    def _advance_sweep(self, step: Step) -> bool:
        """Start or poll the sweep after a dead worker. Return whether nothing that it started is left on its node."""
        now = self._clock.awake()
        sweep = self._sweeps.get(step)
        if sweep is None:
            if now >= self._start_failures.next_try_at:
                self._steps.retire(step)
                self._sweeps[step] = self._steps.start_sweep(step, now)
            return False
        lasted = now - sweep.started_at
        if sweep.process.poll() is None:
            if lasted > KILL_TIMEOUT + SLOW_STEP:
                sweep.process.kill()
            return False
        del self._sweeps[step]
        if sweep.succeeded():
            self._start_failures.note_success()
            return True
        self._handle_start_failure(step, timed_out_after=lasted if lasted > KILL_TIMEOUT else None)
        if self._is_leaving:  # No further sweep is tried.
            self._is_terminating = True
        return False

    def _handle_start_failure(self, step: Step, timed_out_after: float | None) -> None:
        now = self._clock.awake()
        words = step.log_tail()
        if self._host.is_out_of_steps(words):
            self._leave(OUT_OF_STEPS)
        if timed_out_after:
            self._start_failures.note_timeout(_describe_wait(timed_out_after, words), now)
        else:
            self._start_failures.note_failure(words, now)
        if self._start_failures.is_final:
            self._leave(f"its steps do not start ({self._start_failures.describe()})")

    def _check_step_timeouts(self) -> None:
        """End the steps that do not get ready, or do not exit once retired. Either would keep jobs waiting for ever."""
        now = self._clock.awake()
        timeout = self._host.config.step_timeout
        for step in self._steps.live:
            if (step.ready and not step.retired) or step.process.poll() is not None:
                continue
            if step.awaited_since is None:
                step.awaited_since = now
            waited = now - step.awaited_since
            if waited > SLOW_STEP and not step.is_slow:
                step.is_slow = True
                action = "end" if step.retired else "start"
                self._warn(f"A step is slow to {action}: {_describe_wait(SLOW_STEP, step.log_tail())}.")
            if waited > timeout and not step.has_timed_out:
                step.has_timed_out = True
                step.process.terminate()
            elif waited > timeout + TERM_GRACE:
                step.process.kill()

    # Jobs that end, or run out of time

    def _check_jobs(self) -> None:
        now = self._clock.awake()
        for job, assignment in list(self._jobs.items()):
            if assignment.end is not None:
                if now >= assignment.report_at:
                    self._report_end(assignment)
            elif self._will_never_start(assignment):
                self._remove_job(assignment)
                result = Result(FailureCause.NOT_STARTED, message="its allocation is ending")
                if assignment.has_lacked_step and self._start_failures.is_final:
                    result = Result(FailureCause.NO_STEP, message=self._start_failures.describe())
                self._connection.send(messages.Ended(job, result, assignment.order.id))
            elif now >= assignment.stop_at:
                assignment.overran = True
                assignment.stop_at = math.inf
                self._send_to_job(messages.Kill(job))
            elif now >= assignment.warn_at and assignment.order.warning:
                signal_name, _ = assignment.order.warning
                assignment.warn_at = math.inf
                runtime_left = assignment.stop_at - self._host.config.overrun_grace - now
                assignment.warned_of_allocation_end = self._seconds_left() < runtime_left
                self._send_to_job(messages.Warn(job, signal_name))

    def _will_never_start(self, assignment: Assignment) -> bool:
        if assignment.sent:
            return False
        return self._is_leaving or self._connection.is_orphaned or assignment.was_stopped

    def _report_end(self, assignment: Assignment) -> None:
        order = assignment.order
        step = assignment.step
        result = assignment.result(self._clock.awake(), self._is_at_fault)
        on_suspect_gpu = any(device in order.suspects for _, device in result.devices)
        failed_on_suspect_gpu = result.cause in _MAY_COME_FROM_GPU and on_suspect_gpu
        if failed_on_suspect_gpu and step and not step.retired and len(self._jobs_in(step)) == 1:
            step.parked = True
            result = structs.replace(result, parked=True)
            if result.cause is FailureCause.ERROR:
                message = f"{result.message}, on a GPU that fails one job after the other"
                result = structs.replace(result, cause=FailureCause.HARDWARE, message=message)
        self._remove_job(assignment)
        has_several_nodes = len(order.layout.parts) > 1
        was_ended_from_outside = result.cause in (FailureCause.ALLOCATION_LOST, FailureCause.STOPPED)
        if was_ended_from_outside and has_several_nodes and self._is_at_fault:
            return  # Tasks on a lost node may still be running, so the run must wait for the allocation's end.
        self._connection.send(messages.Ended(order.job, result, order.id))

    def _remove_job(self, assignment: Assignment) -> None:
        del self._jobs[assignment.order.job]
        step = assignment.step
        if step and not self._jobs_in(step):
            step.share = None
            # Slurm would report a kill for memory again at the step's end, where it would seem to be a later job's.
            has_lacked_memory = isinstance(assignment.end, messages.Exited) and assignment.end.out_of_memory
            if (self._host.config.fresh_steps or has_lacked_memory) and step.idle:
                self._steps.retire(step)

    # Giving jobs to steps

    def _retire_unused_steps(self) -> None:
        for step in self._steps.live:
            if not step.retired and not self._jobs_in(step):
                self._steps.retire(step)
                if not step.ready:  # The step may be waiting for a scheduler that is down.
                    step.process.terminate()

    def _assign_steps(self) -> None:
        """Give each job a step. Idle steps are handed out first, so that none which a job could use is retired."""
        for only_warm in (True, False):
            for assignment in self._jobs.values():
                if assignment.step is None:
                    assignment.step = self._steps.reuse(assignment.order, only_warm=only_warm)
        waiting = [assignment for assignment in self._jobs.values() if assignment.step is None]
        if not waiting or self._clock.awake() < self._start_failures.next_try_at:
            return
        self._steps.make_room(assignment.order for assignment in waiting)
        for assignment in waiting:
            # A step that was just started for one job also serves the others on its GPU.
            assignment.step = self._steps.reuse(assignment.order) or self._steps.start(assignment.order)

    def _send_jobs(self) -> None:
        """Send each job to its worker, once that is ready."""
        for assignment in self._jobs.values():
            step = assignment.step
            if assignment.sent or not step or not step.ready or step.channel.closed:
                continue
            if not self._steps.reserve_launches(assignment.order):
                self._leave(OUT_OF_STEPS)
                return
            assignment.sent = True
            assignment.may_be_warm = assignment.order.rule in step.resident_rules
            if not assignment.order.layout.fraction:  # The job takes or ends whatever process the step has.
                step.resident_rules.clear()
            step.channel.send(self._complete_order(assignment.order, step))

    def _complete_order(self, order: messages.RunJob, step: Step) -> messages.RunJob:
        """Add what only the agent knows: the step's devices, the folders' origins and the allocation's time left."""
        pairs = zip(order.layout.parts, step.parts, strict=True)
        parts = tuple(replace(requested, devices=held.devices) for requested, held in pairs)
        return structs.replace(
            order,
            layout=replace(order.layout, parts=parts),
            origins=self._origins,
            allocation_seconds_left=self._seconds_left(),
        )


def _describe_wait(seconds: float, log_tail: str) -> str:
    said = f"said: {log_tail}" if log_tail else "said nothing"
    return f"it had not answered after {format_duration(seconds)}, and {said}"


def _record_crash(assignment: Assignment, cause: str, now: float) -> None:
    """Note the end of a job for which no supervisor will report."""
    assignment.end = cause.strip()
    assignment.report_at = now + FAILURE_REPORT_DELAY
