"""The agent's loop: takes jobs from the mailbox, runs them in steps, and reports."""

import math
import subprocess
import time
from dataclasses import astuple

from snakemake_gpu_executor.agent.link import Link
from snakemake_gpu_executor.agent.processes import Wakeup, describe_exit
from snakemake_gpu_executor.agent.steps import Step, Steps
from snakemake_gpu_executor.agent.verdict import Assignment
from snakemake_gpu_executor.model.scheduling import Grant
from snakemake_gpu_executor.protocol import mailbox
from snakemake_gpu_executor.protocol.folders import AllocationFolder
from snakemake_gpu_executor.protocol.mailbox import Record
from snakemake_gpu_executor.schedulers.base import Host

# When an allocation is ended, a job may die a moment before the agent hears of it.
BLAME_DELAY = 1.0
MAX_STEP_FAILURES = 3
STEP_RETRY = 2.0


class Agent:
    def __init__(
        self,
        host: Host,
        folder: AllocationFolder,
        link: Link,
        grant: Grant,
        tokens: dict[str, list[str]] | None,
    ) -> None:
        self._host, self._link, self._grant = host, link, grant
        self._steps = Steps(host, folder, grant, tokens)
        self._wakeup = Wakeup()
        self._ends_at = time.monotonic() + grant.seconds_left
        self._jobs: dict[str, Assignment] = {}
        self._ordered: set[str] = set()
        self._sweepers: dict[Step, subprocess.Popen[bytes]] = {}
        self._leaving = False
        self._is_being_ended = False
        self._step_failures = 0
        self._no_steps_before = 0.0

    def serve(self) -> None:
        link, grant = self._link, self._grant
        seconds_left = None if math.isinf(grant.seconds_left) else grant.seconds_left
        link.greet(job_id=grant.job_id, nodes=[astuple(node) for node in grant.nodes], seconds_left=seconds_left)
        while not self._leaving or self._jobs or self._steps.live:
            channels = {step.channel.read_end: step for step in self._steps.live if not step.channel.closed}
            ready = self._wakeup.wait(channels, mailbox.poll_interval(link.clock() - link.active_at))
            if self._wakeup.ending:
                self._be_ended()
            for step in (channels[descriptor] for descriptor in ready & channels.keys()):
                for record in step.channel.receive():
                    self._hear_worker(step, record)
            for record in link.receive():
                self._hear_pool(record)
            for step in [s for s in self._steps.live if s.channel.closed and s.process.poll() is not None]:
                self._step_ended(step)
            self._mind_steps()
            self._mind_jobs()
            if link.is_orphaned and not self._jobs:
                self._leave("Snakemake has fallen silent")
            if self._leaving:
                self._retire_unused()
            else:
                self._dispatch()
            link.flush()

    def _leave(self, why: str) -> None:
        if not self._leaving:
            self._leaving = True
            print(f"Leaving: {why}.", flush=True)
            self._link.send(type="leaving", why=why)

    def _be_ended(self) -> None:
        if not self._is_being_ended:
            self._is_being_ended = True
            self._leave("the scheduler is ending it")
            for assignment in self._jobs.values():
                self._order(assignment, type="terminate")

    def _order(self, assignment: Assignment, **order: object) -> None:
        if assignment.sent and assignment.step and not assignment.step.retired:
            assignment.step.channel.send(**order, job=assignment.job["key"])

    def _hear_pool(self, record: Record) -> None:
        if record["type"] == "run" and record["id"] not in self._ordered:  # a retried write may arrive twice
            self._ordered.add(record["id"])
            self._jobs[record["key"]] = Assignment(record)
        elif record["type"] == "ping":
            self._link.send(type="pong")
        elif record["type"] == "release":
            self._leave("it was released")
            self._is_being_ended = True
            for assignment in self._jobs.values():
                self._order(assignment, type="kill")

    def _hear_worker(self, step: Step, record: Record) -> None:
        now = self._link.clock()
        if record["type"] == "ready":
            step.ready = True
            return
        if record["type"] == "ending" or record.get("allocation_ending"):  # the batch script may hear nothing
            self._leave("the scheduler is ending it")
        if "job" not in record:
            return
        assignment = self._jobs[record["job"]]
        if record["type"] == "started":
            assignment.set_alarms(now, self._ends_at - time.monotonic(), self._host.config.overrun_grace)
            self._step_failures = 0
            self._link.send(**record)
        elif record["type"] == "ended":
            assignment.report, assignment.report_at = record, now + (BLAME_DELAY if record["code"] else 0)
        else:
            crash = f"its supervisor died. {step.last_words()}".strip()
            assignment.report, assignment.report_at = {"crash": crash}, now + BLAME_DELAY

    def _step_ended(self, step: Step) -> None:
        ours = [a for a in self._jobs.values() if a.step is step]
        cut_off = [a for a in ours if a.sent and a.report is None]
        if cut_off and not self._is_being_ended and not self._has_swept(step):
            return
        now, words = self._link.clock(), step.last_words()
        for assignment in cut_off:
            if self._is_being_ended:
                del self._jobs[assignment.job["key"]]  # only the allocation's end proves it dead
            elif assignment.started_at is None:
                assignment.sent = step.ready = False
            else:
                crash = f"its worker died with {describe_exit(step.process.returncode)}. {words}".strip()
                assignment.report, assignment.report_at = {"crash": crash}, now + BLAME_DELAY
        for assignment in ours:
            assignment.step = assignment.step if assignment.sent else None
        if not step.ready and ours:
            self._failed_to_start(words)
        self._steps.remove(step)

    def _has_swept(self, step: Step) -> bool:
        """Whether nothing that the dead worker started is left on its node."""
        sweeper = self._sweepers.get(step)
        if sweeper is None:
            if self._link.clock() >= self._no_steps_before:
                self._steps.retire(step)
                self._sweepers[step] = self._steps.start_sweeper(step)
            return False
        if sweeper.poll() is None:
            return False
        del self._sweepers[step]
        if b"swept" in sweeper.communicate()[0]:
            return True
        self._failed_to_start(step.last_words())
        self._is_being_ended = self._is_being_ended or self._leaving
        return False

    def _failed_to_start(self, words: str) -> None:
        # A batch of steps that fail together is one failure.
        if not self._host.is_passing(words) and self._link.clock() >= self._no_steps_before:
            self._step_failures += 1
        self._no_steps_before = self._link.clock() + STEP_RETRY
        if self._step_failures >= MAX_STEP_FAILURES:
            self._leave(f"its steps do not start ({words})")

    def _mind_steps(self) -> None:
        """A step that waits for resources which something else holds would wait for ever."""
        now = self._link.clock()
        for step in (step for step in self._steps.live if not step.ready):
            step.give_up_at = step.give_up_at or now + self._host.config.step_timeout
            if now > step.give_up_at:
                step.give_up_at = math.inf
                step.process.terminate()

    def _mind_jobs(self) -> None:
        now = self._link.clock()
        for assignment in list(self._jobs.values()):
            job = assignment.job
            if assignment.report is not None:
                if now >= assignment.report_at:
                    self._report(assignment)
            elif not assignment.sent and (self._leaving or self._link.is_orphaned):
                self._close(assignment)
                self._link.send(type="ended", job=job["key"], outcome="unstarted", cause="its allocation is ending")
            elif now >= assignment.stop_at:
                assignment.overran, assignment.stop_at = True, math.inf
                self._order(assignment, type="kill")
            elif now >= assignment.warn_at:
                assignment.warn_at = math.inf
                own_time_left = assignment.stop_at - self._host.config.overrun_grace - now
                assignment.warned_of_allocation_end = self._ends_at - time.monotonic() < own_time_left
                self._order(assignment, type="warn", signal=job["warning"][0])

    def _report(self, assignment: Assignment) -> None:
        job, step = assignment.job, assignment.step
        report = {**(assignment.report or {}), **assignment.verdict(self._link.clock(), self._leaving)}
        is_suspect = any(device in job["suspects"] for _, device in report.get("devices", ()))
        is_alone = sum(other.step is step for other in self._jobs.values()) == 1
        if step and not step.retired and report["outcome"] == "failed" and is_suspect and is_alone:
            step.parked = report["parked"] = True
        self._close(assignment)
        # Tasks on a lost node may still be running, so such a job waits for the allocation's end.
        if report["outcome"] != "interrupted" or len(job["parts"]) == 1 or not self._leaving:
            self._link.send(**report | {"type": "ended", "job": job["key"]})

    def _close(self, assignment: Assignment) -> None:
        del self._jobs[assignment.job["key"]]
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
            assignment.step = assignment.step or self._steps.reuse(assignment.job)
        homeless = [assignment for assignment in self._jobs.values() if assignment.step is None]
        if homeless and self._link.clock() >= self._no_steps_before:
            self._steps.make_room(assignment.job for assignment in homeless)
            for assignment in homeless:
                assignment.step = self._steps.reuse(assignment.job) or self._steps.start(assignment.job)
        for assignment in self._jobs.values():
            step = assignment.step
            if step and step.ready and not step.channel.closed and not assignment.sent:
                assignment.sent = True
                parts = [
                    [*asked[:5], held.devices] for asked, held in zip(assignment.job["parts"], step.parts, strict=True)
                ]
                step.channel.send(**assignment.job | {"parts": parts})
