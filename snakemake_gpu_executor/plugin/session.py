"""One Snakemake run: takes its jobs to the driver, and the driver's answers back."""

import contextlib
import itertools
import math
import os
from dataclasses import replace
from typing import Any

from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo

from snakemake_gpu_executor.compat import declarations, internals
from snakemake_gpu_executor.compat.needs import Extra, Support
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.job import JobSpec, Result, label
from snakemake_gpu_executor.plugin import official_flags
from snakemake_gpu_executor.plugin.as_if_alone import OTHER_LAUNCHERS
from snakemake_gpu_executor.plugin.command import Commands
from snakemake_gpu_executor.plugin.dag import DagReader
from snakemake_gpu_executor.plugin.fingerprints import Fingerprints
from snakemake_gpu_executor.plugin.requests import Requests, members, name_of
from snakemake_gpu_executor.plugin.settings import ExecutorSettings
from snakemake_gpu_executor.pool.events import JobUnfit
from snakemake_gpu_executor.protocol.folders import MEMORY
from snakemake_gpu_executor.runtime import housekeeping
from snakemake_gpu_executor.runtime.driver import Driver
from snakemake_gpu_executor.runtime.earlier_runs import EarlierRuns
from snakemake_gpu_executor.runtime.site import Site, Unreadable


class Session:
    def __init__(self, executor: Any, support: Support) -> None:
        self._executor, self._workflow = executor, executor.workflow
        workflow = self._workflow
        if workflow.remote_execution_settings.immediate_submit:
            raise GpuError(
                "--immediate-submit cannot work with --executor gpu, which places each job only once it is ready "
                "and so needs Snakemake to keep running. Leave the flag out; Snakemake itself can be submitted."
            )
        self._said: set[str] = set()
        settings = workflow.executor_settings or ExecutorSettings()
        flags = official_flags.given(settings)
        template = flags.pop(official_flags.SUBMIT_COMMAND, "")
        settings = official_flags.adopt(settings, flags, self.say)
        if support.warning:
            self.say(support.warning, True)
        if internals.arguments_in_force().get("precommand") and not workflow.remote_execution_settings.precommand:
            self.say("This release of Snakemake ignores --precommand, with any executor. Use --gpu-setup.", True)
        if Extra.WARM_START in support.lacks:
            settings = replace(settings, fresh_steps=True)
        self.looks_ahead = Extra.LOOK_AHEAD not in support.lacks
        self.site = site = Site(settings, workflow.nodes or math.inf, internals.cores(workflow), self.warn_once)
        self.say(f"Using the {site.backend.name} backend ({site.why}).")
        if not site.terms.embedded and site.backend.is_in_job_with_gpus():
            self.say(
                "Snakemake runs in an allocation that holds GPUs. To use those, add --gpu-current-allocation.", True
            )
        self._requests = Requests(site, declarations.caps(workflow), template, self._say_once)
        self.earlier = EarlierRuns()
        if notice := self.earlier.load(MEMORY):
            self.say(notice, True)
        self.dag = DagReader(workflow.dag, self._requests, site, self.earlier, Fingerprints(workflow.config))
        self._driver: Driver | None = None
        self._commands: Commands | None = None
        self._in_hand: dict[str, tuple[Any, JobSpec]] = {}  # Snakemake's own job, by our key
        self._may_name_limit = Extra.LIMIT_HINT not in support.lacks
        self._local_rules: set[str] = set()
        if self.looks_ahead:
            self._warn_of_local_gpu_jobs()

    # On Snakemake's thread

    def tidy_up(self) -> None:
        housekeeping.tidy_up(self.site.settings)

    def run(self, jobs: list[Any]) -> None:
        # Made late: a run with nothing to do is never shut down.
        self._commands = self._commands or Commands(self._workflow, self._executor.common_settings)
        self._driver = self._driver or Driver(self.site, self, {**os.environ, **self._executor.envvars()}, self.earlier)
        if self.looks_ahead and self.dag.is_stale(jobs):
            self._warn_of_local_gpu_jobs()
            self._driver.post(self.dag.snapshot())
        described = []
        for job in jobs:
            try:
                spec = self.describe(job)
            except GpuError as error:
                self._reject(job, str(error), is_its_own_fault=not isinstance(error, Unreadable))
                self._driver.post(JobUnfit(self.dag.numbers(job)))
            else:
                self._in_hand[spec.key] = job, spec
                logs = tuple(str(path) for member in members(job) for path in member.log)
                described.append((spec, self._commands.of(job, spec.request, spec.kind.nodeset.solo), logs))
        self._driver.add(described)
        self._name_limit()

    def close(self, hurry: bool) -> None:
        if self._driver:
            self._driver.close(hurry)

    def describe(self, job: Any) -> JobSpec:
        request = self._requests.of(job)
        kind, fingerprint = self.dag.classify(job, request)
        if kind.nodeset.partition and not request.options.partition:
            self._say_once(
                f"Using {kind.nodeset.partition} for rules with no {self.site.terms.partition_resource}.", False
            )
        will_retry = job.restart_times >= job.attempt
        return JobSpec(
            key=f"{str(job.jobid)[:8] if job.is_group() else job.jobid}.{job.attempt}",
            kind=kind,
            request=request,
            members=self.dag.numbers(job),
            tight_shape=self.site.fit(request, True)[1],
            will_retry=will_retry,
            stops_run=not will_retry and not self._workflow.execution_settings.keep_going,
            attempt=job.attempt,
            wildcards=_wildcards(job),
            fingerprint=fingerprint,
        )

    def _warn_of_local_gpu_jobs(self) -> None:
        for job in self._workflow.dag.needrun_jobs():
            if job.name in self._local_rules or not job.is_local or job.is_norun:
                continue
            self._local_rules.add(job.name)
            # Its resources may need inputs that are not there yet.
            with contextlib.suppress(Exception), declarations.as_if_ready(job):
                if self._requests.gpus_of_local(job):
                    is_declared = self._workflow.is_local(job.rule)
                    cause = "it is a local rule" if is_declared else "it has local() files that nodes cannot see"
                    self.say(
                        f"Rule {job.name} asks for a GPU, but Snakemake will run it on this machine, where it is given "
                        f"none, because {cause}. Change that to have it submitted.",
                        True,
                    )

    def _name_limit(self) -> None:
        if not self._may_name_limit or not (limit := internals.limit_in_force(self._workflow)):
            return
        shapes = [spec.kind.shape for _, spec in list(self._in_hand.values())]
        in_hand = sum(shape.weight for shape in shapes if shape.gpus)
        for job in itertools.islice((job for job in self._workflow.dag.ready_jobs if not job.is_local), 20):
            try:
                nodeset, shape = self.site.fit(self._requests.of(job))
            except GpuError:
                continue
            if shape.gpus and in_hand + shape.weight <= min(nodeset.capacity, self.site.terms.max_gpus or math.inf):
                self._may_name_limit = False
                self.say(f"{limit} holds back GPU jobs that are ready and could be packed. Raise it.", True)
                return

    def warn_once(self, text: str) -> None:
        self._say_once(text, True)

    def _say_once(self, text: str, warning: bool) -> None:
        if text not in self._said:
            self._said.add(text)
            self.say(text, warning)

    # The driver's `Owner`

    def say(self, text: str, warning: bool = False) -> None:
        logger = self._executor.logger
        (logger.warning if warning else logger.info)(f"[gpu] {text}")

    def is_stopping(self) -> bool:
        return internals.is_stopping(self._workflow)

    def placed(self, job: JobSpec, job_id: str) -> None:
        self._executor.report_job_submission(SubmittedJobInfo(self._in_hand[job.key][0], job_id))

    def succeeded(self, job: JobSpec, result: Result, job_id: str) -> None:
        self._executor.report_job_success(SubmittedJobInfo(self._ran(job, result), job_id))

    def failed(self, job: JobSpec, result: Result, job_id: str, message: str, log: str) -> None:
        info = SubmittedJobInfo(self._ran(job, result), job_id)
        # Snakemake's own report leaves the message out for a group.
        self._executor.logger.error(f"[gpu] Error in {job.label}. {message}")
        self._executor.report_job_error(info, "see the [gpu] error above", aux_logs=[log])

    def rejected(self, job: JobSpec, message: str) -> None:
        self._reject(self._in_hand.pop(job.key)[0], message)

    def withdrawn(self, job: JobSpec) -> None:
        internals.take_back(self._workflow, self._in_hand.pop(job.key)[0], as_failed=False)

    def crashed(self, error: Exception) -> None:
        internals.abort(self._workflow, WorkflowError(str(error)) if isinstance(error, GpuError) else error)

    def _ran(self, spec: JobSpec, result: Result) -> Any:
        job, _ = self._in_hand.pop(spec.key)
        if result.launched_tasks == 0:
            shell = " ".join(str(member.rule.shellcmd or "") for member in members(job)).strip()
            if not any(name in shell for name in OTHER_LAUNCHERS) and (shell or not spec.request.mpi):
                self.say(
                    f"Rule {spec.kind.rule} has several tasks but never started them, so its command ran once and its "
                    "GPUs may have been idle. Put `snakemake-gpu launch` before the program, or set tasks=1.",
                    True,
                )
        return job

    def _reject(self, job: Any, message: str, is_its_own_fault: bool = True) -> None:
        # A thousand jobs of one rule usually share one mistake.
        if (said := f"{name_of(job)} " * is_its_own_fault + message) not in self._said:
            self._said.add(said)
            subject = f"Rule {label(name_of(job), _wildcards(job))} cannot run. " * is_its_own_fault
            self._executor.logger.error(f"[gpu] {subject}{message}")
        internals.take_back(self._workflow, job, as_failed=True)


def _wildcards(job: Any) -> dict[str, str]:
    return {} if job.is_group() else {name: str(value) for name, value in (job.wildcards_dict or {}).items()}
