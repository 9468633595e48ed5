"""The agent's loop: takes jobs from the mailbox, runs them in steps, and reports."""

import math
from dataclasses import replace
from pathlib import Path
from typing import assert_never

from msgspec import structs

from snakemake_gpu_executor.agent.assignment import Assignment
from snakemake_gpu_executor.agent.clock import Clock
from snakemake_gpu_executor.agent.connection import RunConnection
from snakemake_gpu_executor.agent.processes import Wakeup, describe_exit
from snakemake_gpu_executor.agent.steps import Step, Steps, Sweep
from snakemake_gpu_executor.model.job import Outcome, Result
from snakemake_gpu_executor.model.scheduling import Grant
from snakemake_gpu_executor.protocol import jsonl, messages
from snakemake_gpu_executor.protocol.paths import AllocationFolder
from snakemake_gpu_executor.schedulers.host import Host

# When an allocation is ended, a job may die a moment before the agent hears of it.
BLAME_DELAY = 1.0
MAX_STEP_FAILURES = 3
STEP_RETRY = 2.0
HARMLESS_MB = 50  # of leftovers in shared memory: the steps' padding holds that much
NO_STEPS = "it has used up the steps that the site allows"
FIXED_PATHS = (
    "Jobs leave files in /tmp or /dev/shm, which this site keeps apart for each allocation but not for the jobs in "
    "one. Such an allocation takes no further job. Jobs that run side by side do see each other's files: have them "
    "write under $TMPDIR, or give their rule the resource gpu_pack=0."
)


class Agent:
    def __init__(
        self,
        host: Host,
        folder: AllocationFolder,
        run: RunConnection,
        grant: Grant,
        tokens: dict[str, list[str]] | None,
        clock: Clock,
        origins: messages.Origins,
    ) -> None:
        self._origins = origins
        self._host, self._run, self._grant, self._clock = host, run, grant, clock
        self._steps = Steps(host, folder, grant, tokens)
        self._wakeup = Wakeup()
        self._ends_at = clock.elapsed() + grant.seconds_left
        self._jobs: dict[str, Assignment] = {}
        self._ordered: set[str] = set()
        self._sweeps: dict[Step, Sweep] = {}
        self._session, self._leaving = 1, False
        self._successor: AllocationFolder | None = None
        self._is_at_fault = False  # for what goes wrong in its jobs from now on
        self._is_being_ended = False
        self._leftovers_mb = 0
        self._step_failures = 0
        self._no_steps_before = 0.0

    def serve(self) -> AllocationFolder | None:
        """Returns the folder of the next run's allocation, if this one is to become that."""
        run = self._run
        run.greet(messages.Hello(self._grant))
        while not self._leaving or self._jobs or self._steps.live:
            heard = [step for step in self._steps.live if not step.channel.closed]
            pause = jsonl.poll_interval(self._clock.awake() - run.active_at)
            ready = self._wakeup.wait([step.channel for step in heard], pause)
            if self._wakeup.ending:
                self._be_ended()
            for step in (step for step in heard if step.channel in ready):
                for report in step.channel.receive():
                    self._hear_worker(step, report)
            for message in run.receive():
                self._hear_run(message)
            for step in [s for s in self._steps.live if s.channel.closed and s.process.poll() is not None]:
                self._step_ended(step)
            self._mind_steps()
            self._mind_jobs()
            if run.is_orphaned and not self._jobs:
                self._leave("no run came while it lingered" if run.is_lingering else "Snakemake has fallen silent")
            if self._leaving or run.is_lingering:
                self._retire_unused()
            else:
                self._dispatch()
            run.flush()
        return None if self._is_being_ended else self._successor

    def _leave(self, why: str, is_at_fault: bool = True) -> None:
        self._is_at_fault = self._is_at_fault or is_at_fault
        if not self._leaving:
            self._leaving = True
            print(f"Leaving: {why}.", flush=True)
            self._run.send(messages.Leaving(why))

    def _be_ended(self) -> None:
        if not self._is_being_ended:
            self._is_being_ended = True
            self._leave(messages.SCHEDULER_ENDS_IT)
            for job in self._jobs:
                self._order(messages.Terminate(job))

    def _order(self, order: messages.ToJob) -> None:
        assignment = self._jobs[order.job]
        if assignment.sent and assignment.step and not assignment.step.retired:
            assignment.step.channel.send(order)

    def _hear_run(self, message: messages.ToAgent | messages.FromUser) -> None:
        match message:
            case messages.RunJob():
                # A retried write may arrive twice, and a superseded Snakemake's may arrive late.
                if message.id not in self._ordered and message.session >= self._session:
                    self._ordered.add(message.id)
                    self._jobs[message.job] = Assignment(message, leftovers_mb=self._leftovers_mb)
            case messages.Kill(job) | messages.Exec(job):
                if job in self._jobs:
                    self._jobs[job].was_stopped |= isinstance(message, messages.Kill)
                    self._order(message)
            case messages.SelfCancel():
                self._cancel_itself(message)
            case messages.HandOver(folder):
                self._successor = None if self._leaving else AllocationFolder(Path(folder))
                self._leave(messages.NEXT_RUN_TAKES_IT, is_at_fault=False)
            case messages.Superseded(session):
                self._session = session
            case messages.Ping():
                self._run.send(messages.Pong())
            case messages.Release():
                self._leave("it was released")
                self._is_being_ended = True
                for job in self._jobs:
                    self._order(messages.Kill(job))
            case messages.Beat() | messages.Linger():
                pass
            case _:
                assert_never(message)

    def _cancel_itself(self, request: messages.SelfCancel) -> None:
        """As under the scheduler, the job gets TERM and some time to act on it."""
        assignment = self._jobs.get(request.job)
        if not assignment or assignment.order.number != request.start or assignment.has_cancelled_itself:
            return
        if request.signal:
            self._order(messages.Warn(request.job, request.signal))
            return
        assignment.has_cancelled_itself = True
        assignment.stop_at = min(assignment.stop_at, self._clock.awake() + self._host.config.overrun_grace)
        self._order(messages.Terminate(request.job))

    def _hear_worker(self, step: Step, report: messages.FromWorker) -> None:
        now = self._clock.awake()
        match report:
            case messages.Ready():
                step.ready = True
            case messages.Signalled():  # the batch script may hear nothing
                self._leave(messages.SCHEDULER_ENDS_IT)
            case messages.Started(job):
                self._jobs[job].set_alarms(now, self._ends_at - self._clock.elapsed(), self._host.config.overrun_grace)
                self._step_failures = 0
                self._run.send(report)
            case messages.Exited(job):
                if report.allocation_is_ending:
                    self._leave(messages.SCHEDULER_ENDS_IT)
                if report.is_out_of_steps:
                    self._leave(NO_STEPS)
                self._mind_leftovers(self._jobs[job], report.left_mb)
                self._mind_fixed_paths(self._jobs[job], report.fixed_paths)
                self._steps.count_launches(self._jobs[job].order, report.launched_tasks or 0)
                self._jobs[job].end, self._jobs[job].report_at = report, now + (BLAME_DELAY if report.code else 0)
            case messages.Remark():
                self._run.send(report)
            case messages.Crashed(job):
                crash = f"its supervisor died. {step.last_words()}".strip()
                self._jobs[job].end, self._jobs[job].report_at = crash, now + BLAME_DELAY
            case _:
                assert_never(report)

    def _mind_leftovers(self, ended: Assignment, left_mb: int) -> None:
        """They cannot be removed, since nothing says which files they are, and a new step would not shed them."""
        running = (other for other in self._jobs.values() if other is not ended and other.sent and other.end is None)
        if left_mb <= HARMLESS_MB or any(other.step is ended.step or not self._host.limits_steps for other in running):
            return
        self._leftovers_mb = left_mb
        if not self._host.config.is_only_one:
            self._leave(f"a job of rule {ended.order.rule} left {left_mb} MB in /dev/shm", is_at_fault=False)

    def _mind_fixed_paths(self, ended: Assignment, paths: tuple[str, ...]) -> None:
        if paths and not self._leaving:
            self._run.send(messages.Remark(FIXED_PATHS))
            self._leave(f"a job of rule {ended.order.rule} left {', '.join(paths)}", is_at_fault=False)

    def _step_ended(self, step: Step) -> None:
        ours = [a for a in self._jobs.values() if a.step is step]
        cut_off = [a for a in ours if a.sent and a.end is None]
        if cut_off and not self._is_being_ended and not self._has_swept(step):
            return
        now, words = self._clock.awake(), step.last_words()
        for assignment in cut_off:
            if self._is_being_ended:
                del self._jobs[assignment.order.job]  # only the allocation's end proves it dead
            elif assignment.started_at is None:
                assignment.sent = step.ready = False
            else:
                crash = f"its worker died with {describe_exit(step.process.returncode)}. {words}".strip()
                assignment.end, assignment.report_at = crash, now + BLAME_DELAY
        for assignment in ours:
            assignment.step = assignment.step if assignment.sent else None
        if not step.ready and ours:
            self._failed_to_start(words)
        self._steps.remove(step)

    def _has_swept(self, step: Step) -> bool:
        """Whether nothing that the dead worker started is left on its node."""
        sweep = self._sweeps.get(step)
        if sweep is None:
            if self._clock.awake() >= self._no_steps_before:
                self._steps.retire(step)
                self._sweeps[step] = self._steps.sweep(step)
            return False
        if sweep.process.poll() is None:
            return False
        if self._sweeps.pop(step).succeeded():
            return True
        self._failed_to_start(step.last_words())
        self._is_being_ended = self._is_being_ended or self._leaving
        return False

    def _failed_to_start(self, words: str) -> None:
        now = self._clock.awake()
        if self._host.is_out_of_steps(words):
            self._leave(NO_STEPS)
        # A batch of steps that fail together is one failure.
        if not self._host.is_passing(words) and now >= self._no_steps_before:
            self._step_failures += 1
        self._no_steps_before = now + STEP_RETRY
        if self._step_failures >= MAX_STEP_FAILURES:
            self._leave(f"its steps do not start ({words})")

    def _mind_steps(self) -> None:
        """A step that waits for resources which something else holds would wait for ever."""
        now = self._clock.awake()
        for step in (step for step in self._steps.live if not step.ready):
            step.give_up_at = step.give_up_at or now + self._host.config.step_timeout
            if now > step.give_up_at:
                step.give_up_at = math.inf
                step.process.terminate()

    def _mind_jobs(self) -> None:
        now = self._clock.awake()
        for job, assignment in list(self._jobs.items()):
            if assignment.end is not None:
                if now >= assignment.report_at:
                    self._report(assignment)
            elif not assignment.sent and (self._leaving or self._run.is_orphaned or assignment.was_stopped):
                self._close(assignment)
                self._run.send(messages.Ended(job, Result(Outcome.UNSTARTED, cause="its allocation is ending")))
            elif now >= assignment.stop_at:
                assignment.overran, assignment.stop_at = True, math.inf
                self._order(messages.Kill(job))
            elif now >= assignment.warn_at and assignment.order.warning:
                assignment.warn_at = math.inf
                own_time_left = assignment.stop_at - self._host.config.overrun_grace - now
                assignment.warned_of_allocation_end = self._ends_at - self._clock.elapsed() < own_time_left
                self._order(messages.Warn(job, assignment.order.warning[0]))

    def _report(self, assignment: Assignment) -> None:
        order, step = assignment.order, assignment.step
        result = assignment.result(self._clock.awake(), self._is_at_fault)
        is_suspect = any(device in order.suspects for _, device in result.devices)
        is_alone = sum(other.step is step for other in self._jobs.values()) == 1
        if step and not step.retired and result.outcome is Outcome.FAILED and is_suspect and is_alone:
            step.parked, result = True, structs.replace(result, parked=True)
        self._close(assignment)
        # Tasks on a lost node may still be running, so such a job waits for the allocation's end.
        if result.outcome is not Outcome.INTERRUPTED or len(order.layout.parts) == 1 or not self._is_at_fault:
            self._run.send(messages.Ended(order.job, result))

    def _close(self, assignment: Assignment) -> None:
        del self._jobs[assignment.order.job]
        step = assignment.step
        if step and not any(other.step is step for other in self._jobs.values()):
            step.share = None
            if self._host.config.fresh_steps and step.idle:
                self._steps.retire(step)

    def _retire_unused(self) -> None:
        for step in self._steps.live:
            if not step.retired and not any(assignment.step is step for assignment in self._jobs.values()):
                self._steps.retire(step)
                if not step.ready:  # it may be waiting for a controller that is down
                    step.process.terminate()

    def _dispatch(self) -> None:
        for assignment in self._jobs.values():
            assignment.step = assignment.step or self._steps.reuse(assignment.order)
        homeless = [assignment for assignment in self._jobs.values() if assignment.step is None]
        if homeless and self._clock.awake() >= self._no_steps_before:
            self._steps.make_room(assignment.order for assignment in homeless)
            for assignment in homeless:
                assignment.step = self._steps.reuse(assignment.order) or self._steps.start(assignment.order)
        for assignment in self._jobs.values():
            order, step = assignment.order, assignment.step
            if step and step.ready and not step.channel.closed and not assignment.sent:
                if not self._steps.book_launches(order):
                    self._leave(NO_STEPS)
                    return
                assignment.sent = True
                pairs = zip(order.layout.parts, step.parts, strict=True)
                parts = tuple(replace(asked, devices=held.devices) for asked, held in pairs)
                layout = replace(order.layout, parts=parts)
                left = self._ends_at - self._clock.elapsed()
                step.channel.send(
                    structs.replace(order, layout=layout, origins=self._origins, allocation_seconds_left=left)
                )
