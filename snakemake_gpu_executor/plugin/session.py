"""One Snakemake run: takes its jobs to the driver, and the driver's answers back."""

import itertools
import math
import os
import re
from functools import partial
from typing import Any

from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo

from snakemake_gpu_executor.compat import internals
from snakemake_gpu_executor.journal import reader
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.job import Job
from snakemake_gpu_executor.plugin import official_flags
from snakemake_gpu_executor.plugin.command import Command
from snakemake_gpu_executor.plugin.dag import DagReader
from snakemake_gpu_executor.plugin.fingerprints import Fingerprints
from snakemake_gpu_executor.plugin.requests import Requests, members
from snakemake_gpu_executor.plugin.settings import ExecutorSettings
from snakemake_gpu_executor.protocol.folders import MEMORY
from snakemake_gpu_executor.runtime import housekeeping, site
from snakemake_gpu_executor.runtime.driver import Driver
from snakemake_gpu_executor.runtime.earlier_runs import EarlierRuns
from snakemake_gpu_executor.runtime.tickets import Ticket
from snakemake_gpu_executor.schedulers import devices

FILE_PATIENCE = 60.0  # for how long NFS may remember that a file does not exist


class Session:
    def __init__(self, executor: Any, started_in: str) -> None:
        self._executor, self._workflow = executor, executor.workflow
        workflow = self._workflow
        if workflow.remote_execution_settings.immediate_submit:
            raise GpuError(
                "--immediate-submit cannot work with --executor gpu, which places each job only once it is ready "
                "and so needs Snakemake to keep running. Leave the flag out; Snakemake itself can run in a job."
            )
        self._said: set[str] = set()
        settings = workflow.executor_settings or ExecutorSettings()
        settings = official_flags.adopt(settings, official_flags.given(started_in), self.say)
        name, why = site.choose(settings)
        self.backend = site.create(name, settings, workflow.nodes or math.inf, internals.cores(workflow))
        self.backend.warn = self.warn_once
        self.say(f"Using the {name} backend ({why}).")
        if not self.backend.terms.embedded and site.JOB_ID_VARIABLES[name] in os.environ and _holds_gpus():
            self.say("Snakemake runs in a job that holds GPUs. To use those, add --gpu-current-allocation.", True)
        self._requests = Requests(self.backend, internals.resource_caps(workflow), self.warn_once)
        self.memory = EarlierRuns()
        if notice := self.memory.load(MEMORY):
            self.say(notice, True)
        self._fingerprints = Fingerprints(workflow.config)
        self.dag = DagReader(workflow.dag, self._requests, self.backend, self.memory, self._fingerprints)
        self._driver: Driver | None = None
        self._command: Command | None = None
        self._gpus_in_hand: dict[str, float] = {}
        self._has_named_limit = False

    # On Snakemake's thread

    def tidy_up(self) -> None:
        housekeeping.tidy_up(self.backend.settings)

    def run(self, jobs: list[Any]) -> None:
        # Made late: a run with nothing to do is never shut down.
        if self._driver is None:
            patience = max(self._workflow.execution_settings.latency_wait, FILE_PATIENCE)
            self._driver = Driver(self.backend, self, {**os.environ, **self._executor.envvars()}, patience, self.memory)
        driver = self._driver
        if self.dag.is_stale(jobs):
            driver.post(partial(driver.pool.foresee, *self.dag.snapshot()))
        tickets = []
        for job in jobs:
            try:
                tickets.append(self._ticket(job))
            except GpuError as error:
                self._reject(job, str(error))
                driver.post(partial(driver.pool.unfit, self.dag.numbers(job)))
        self._gpus_in_hand |= {t.job.key: t.job.shape.weight for t in tickets if t.job.shape.gpus}
        driver.add(tickets)
        self._name_limit()

    def close(self, hurry: bool) -> None:
        if self._driver:
            self._driver.close(hurry)

    def describe(self, job: Any) -> Job:
        request = self._requests.of(job)
        nodeset, shape = self.backend.fit(request)
        if nodeset.partition and not request.options.partition:
            self._say_once(f"Rule {_name(job)} names no partition; using {nodeset.partition}.", False)
        keys = self._fingerprints.of(job, nodeset)
        will_retry = job.restart_times >= job.attempt
        return Job(
            key=f"{str(job.jobid)[:8] if job.is_group() else job.jobid}.{job.attempt}",
            rule=_name(job),
            request=request,
            nodeset=nodeset,
            shape=shape,
            members=self.dag.numbers(job),
            priority=job.priority,
            will_retry=will_retry,
            stops_run=not will_retry and not self._workflow.execution_settings.keep_going,
            remembered=self.memory.of_job(keys) if keys else None,
        )

    def _ticket(self, job: Any) -> Ticket:
        described = self.describe(job)
        command = self._command = self._command or Command(self._workflow, self._executor.common_settings)
        shell = " ".join(str(member.rule.shellcmd or "") for member in members(job))
        return Ticket(
            job=described,
            handle=job,
            jobid=described.key.partition(".")[0],
            attempt=job.attempt,
            wildcards={} if job.is_group() else {k: str(v) for k, v in (job.wildcards_dict or {}).items()},
            arguments=command.arguments(job),
            directory=self._workflow.workdir_init,
            precommand=command.precommand,
            inputs=command.inputs(job),
            outputs=command.outputs(job),
            keys=self._fingerprints.of(job, described.nodeset),
            may_launch_unseen=bool(re.search(r"resources\.mpi|srun|mpirun|mpiexec|blaunch", shell))
            or (described.request.mpi and not shell.strip()),
        )

    def _name_limit(self) -> None:
        if self._has_named_limit or not (limit := internals.limit_in_force(self._workflow)):
            return
        for job in itertools.islice((job for job in self._workflow.dag.ready_jobs if not job.is_local), 20):
            try:
                nodeset, shape = self.backend.fit(self._requests.of(job))
            except GpuError:
                continue
            room = min(nodeset.capacity, self.backend.terms.max_gpus or nodeset.capacity)
            if shape.gpus and sum(list(self._gpus_in_hand.values())) + shape.weight <= room:
                self._has_named_limit = True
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

    def placed(self, ticket: Ticket) -> None:
        self._executor.report_job_submission(SubmittedJobInfo(ticket.handle, ticket.allocation))

    def succeeded(self, ticket: Ticket) -> None:
        self._executor.report_job_success(self._settled(ticket))

    def failed(self, ticket: Ticket, message: str) -> None:
        # Snakemake's own report leaves the message out for a group.
        self._executor.logger.error(f"[gpu] Error in {ticket.label}. {message}")
        self._executor.report_job_error(self._settled(ticket), message.partition("\n")[0], aux_logs=[str(ticket.log)])

    def rejected(self, ticket: Ticket, message: str) -> None:
        self._reject(self._settled(ticket).job, message)

    def withdrawn(self, ticket: Ticket) -> None:
        internals.take_back(self._workflow, self._settled(ticket).job, as_failed=False)

    def crashed(self, error: Exception) -> None:
        reported = WorkflowError(str(error)) if isinstance(error, GpuError) else error
        self._workflow.scheduler.executor_error_callback(reported)

    def _settled(self, ticket: Ticket) -> Any:
        self._gpus_in_hand.pop(ticket.job.key, None)
        return SubmittedJobInfo(ticket.handle, ticket.allocation)

    def _reject(self, job: Any, message: str) -> None:
        wildcards = {} if job.is_group() else job.wildcards_dict or {}
        # A thousand jobs of one rule usually share one mistake.
        if (said := f"{_name(job)} {message}") not in self._said:
            self._said.add(said)
            self._executor.logger.error(f"[gpu] Rule {reader.label(_name(job), wildcards)} cannot run. {message}")
        internals.take_back(self._workflow, job, as_failed=True)


def _name(job: Any) -> str:
    """A pipe group's own name is random, and like groups should share their estimates."""
    return "+".join(sorted(job.rules))


def _holds_gpus() -> bool:
    return bool(devices.visible(os.environ) or os.environ.get("SLURM_JOB_GPUS"))
