"""One Snakemake run: takes its jobs to the driver."""

import contextlib
import itertools
import math
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from msgspec import structs

from snakemake_gpu_executor.compat import declarations, groups, hooks, internals, locks
from snakemake_gpu_executor.compat.needs import Extra, Support
from snakemake_gpu_executor.controller import housekeeping, local_jobs
from snakemake_gpu_executor.controller.jobs import InHand
from snakemake_gpu_executor.controller.loop import Driver
from snakemake_gpu_executor.controller.run import LiveRun
from snakemake_gpu_executor.controller.site import Site, Unreadable
from snakemake_gpu_executor.controller.sizer import Sizer
from snakemake_gpu_executor.controller.takeover import Takeover
from snakemake_gpu_executor.fit.gpu_memory import NoCard
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.job import CANCELLED, JobSpec
from snakemake_gpu_executor.model.units import plural
from snakemake_gpu_executor.plugin import official_flags
from snakemake_gpu_executor.plugin.command import JobCommands
from snakemake_gpu_executor.plugin.dag import DagReader
from snakemake_gpu_executor.plugin.fingerprints import Fingerprints, Signatures, identities
from snakemake_gpu_executor.plugin.reporter import Reporter
from snakemake_gpu_executor.plugin.requests import Requests, members, wildcards_of
from snakemake_gpu_executor.plugin.settings import ExecutorSettings
from snakemake_gpu_executor.pool.events import JobUnfitEvent
from snakemake_gpu_executor.protocol.paths import HISTORY_FILE
from snakemake_gpu_executor.protocol.variables import digests
from snakemake_gpu_executor.store.history import History
from snakemake_gpu_executor.store.invocation import Invocation
from snakemake_gpu_executor.store.records import PLACED, JobRecord

PROFILE = "SNAKEMAKE_PROFILE"


class Session:
    def __init__(self, executor: Any, support: Support, is_resumed: bool) -> None:
        self._executor, self._workflow = executor, executor.workflow
        workflow = self._workflow
        self._new_folder = housekeeping.new_folder()
        if workflow.execution_settings.lock and not is_resumed:  # First, since any error below leads to unlocking.
            locks.Lock(workflow, self._new_folder.name).own()
        if workflow.remote_execution_settings.immediate_submit:
            raise GpuError(
                "--immediate-submit cannot work with --executor gpu, which places each job only once it is ready "
                "and so needs Snakemake to keep running. Leave the flag out; Snakemake itself can be submitted."
            )
        groups.keep_disjoint(workflow.dag)
        self._reporter = reporter = Reporter(executor)
        self.say = reporter.say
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
        self.site = site = Site(settings, workflow.nodes or math.inf, internals.cores(workflow), reporter.warn_once)
        self.say(f"Using the {site.backend.name} backend ({site.why}).")
        if site.scheduler.has_queue and site.backend.is_in_job_with_gpus():
            self.say(
                "Snakemake runs in an allocation that holds GPUs. To use those, add --gpu-current-allocation.", True
            )
        if not site.scheduler.has_queue and settings.linger is not None:
            self.say("--gpu-linger has no effect here, since nothing is submitted and so nothing waits in a queue.")
        self._requests = Requests(site, declarations.caps(workflow), template, reporter.say_once)
        self.earlier = History()
        if notice := self.earlier.load(HISTORY_FILE):
            self.say(notice, True)
        self.sizer = Sizer(site, self.earlier, reporter.say_once)
        self.dag = DagReader(
            workflow.dag, self._requests, site, self.earlier, Fingerprints(workflow.config), self.sizer
        )
        self._driver: Driver | None = None
        self._commands: JobCommands | None = None
        self._may_name_limit = Extra.LIMIT_HINT not in support.lacks
        self._local_rules: set[str] = set()
        if self.looks_ahead:
            self._warn_of_local_gpu_jobs()

    def begin(self) -> None:
        housekeeping.tidy_up(self.site.settings, self._reporter.warn_once)
        if self.looks_ahead and not self._workflow.execution_settings.keep_going:
            self._refuse_sizes_that_no_card_holds()
        # Early, so that it can be resumed from its first local job on. A run with nothing to do is never shut down.
        if self.looks_ahead and any(not job.is_local for job in self._workflow.dag.needrun_jobs()):
            self._open()

    def go_on(self, takeover: Takeover, adopted: Mapping[JobRecord, Any]) -> None:
        """With the dead run's jobs that Snakemake has again, running or ended."""
        signatures, record = Signatures(), takeover.record
        specs = {
            old: structs.replace(self.describe(job), key=old.key, new_jobid=_jobid(job)) for old, job in adopted.items()
        }
        driver = self._open(takeover)
        if self.looks_ahead:
            self.dag.recall(takeover.runtimes())
            driver.post(self.dag.snapshot(job for old, job in adopted.items() if old.state == "succeeded"))
        running = {old.key: spec for old, spec in specs.items() if old.state in PLACED}
        takeover.bequeath(driver.inheritance, running)
        self.say(
            f"Resuming run {record.folder.name} with {plural(len(driver.inheritance.allocations), 'allocation')}: "
            f"{plural(len(running), 'job')} adopted, and {len(adopted) - len(running)} ended meanwhile."
        )
        for old, job in adopted.items():
            self._executor.run_job_pre(job)
            held, start = self._hold(job, specs[old], signatures), old.starts[-1]
            held.log, held.nodes = os.path.normpath(record.folder.path / start.log), start.nodes
            held.job_id, held.may_have_resumed = record.allocations[start.allocation].job_id or "", len(old.starts) > 1
            if old.state == "failed" and not specs[old].will_retry:
                driver.post(JobUnfitEvent(specs[old].members))
            driver.adopt(held, None if old.key in running else takeover.result(old))
        driver.start()

    def run(self, jobs: list[Any]) -> None:
        driver, signatures, described = self._driver or self._open(), Signatures(), []
        if self.looks_ahead and self.dag.is_stale(jobs):
            self._warn_of_local_gpu_jobs()
            driver.post(self.dag.snapshot())
        for job in jobs:
            try:
                if self._reporter.is_cancelled(job):  # and Snakemake would retry it
                    raise GpuError(CANCELLED)
                described.append(self._hold(job, self.describe(job), signatures))
            except GpuError as error:
                self._reporter.reject(job, str(error), is_its_own_fault=not isinstance(error, Unreadable))
                driver.post(JobUnfitEvent(self.dag.numbers(job)))
        driver.add(described)
        driver.start()
        self._name_limit()

    def _open(self, takeover: Takeover | None = None) -> Driver:
        if takeover:
            starts = sum(len(job.starts) for job in takeover.record.jobs.values())
            run = LiveRun(self.site, self._reporter, takeover.lease, starts)
        else:
            arguments, directory = internals.command_line(self._workflow)
            started = Invocation(arguments, directory, os.environ.get(PROFILE), digests(os.environ))
            run = LiveRun.begin(self.site, self._reporter, self._new_folder, started)
        self._driver = driver = Driver(run, {**os.environ, **self._executor.envvars()}, self.earlier, self.sizer)
        self._reporter.lease = run.lease
        local_jobs.mark(run.folder)
        hooks.around_onstart(self._workflow, local_jobs.unmarked)
        hooks.outlast_the_reader()
        hooks.on_conclusion(self._workflow, lambda job: driver.concluded(identities(job)))
        hooks.before_recording(self._workflow, run.show_life)
        if self._workflow.execution_settings.lock:
            run.holds_lock = True
            hooks.after_unlocking(self._workflow, run.unlocked)
        return driver

    def _hold(self, job: Any, spec: JobSpec, signatures: Signatures) -> InHand:
        self._commands = self._commands or JobCommands(self._workflow, self._executor.common_settings)
        command = self._commands.of(job, spec.request, spec.job_class.nodeset.solo)
        logs = tuple(str(path) for member in members(job) for path in member.log)
        self._reporter.in_hand[spec.key] = job, spec
        return InHand(spec, command, logs, identities(job), signatures.of(job))

    def close(self, hurry: bool) -> None:
        if self._driver:
            self._driver.close(hurry)
            local_jobs.unmark()

    def describe(self, job: Any) -> JobSpec:
        request = self._requests.of(job)
        job_class, fingerprint = self.dag.classify(job, request)
        if job_class.nodeset.partition and not request.options.partition:
            self._reporter.say_once(
                f"Using {job_class.nodeset.partition} for rules with no {self.site.config.partition_resource}.", False
            )
        will_retry, session = job.restart_times >= job.attempt, held.session if (held := self._reporter.lease) else 1
        return JobSpec(
            key=f"{_jobid(job)}.{job.attempt}" + f".{session}" * (session > 1),
            job_class=job_class,
            request=request,
            members=self.dag.numbers(job),
            tight_shape=self.site.fit(request, True)[1],
            will_retry=will_retry,
            stops_run=not will_retry and not self._workflow.execution_settings.keep_going,
            attempt=job.attempt,
            wildcards=wildcards_of(job),
            fingerprint=fingerprint,
        )

    def _refuse_sizes_that_no_card_holds(self) -> None:
        """Now, and not after hours of earlier rules. A size that a function gives has to wait for its inputs."""
        for job in {job.rule: job for job in self._workflow.dag.needrun_jobs() if not job.is_local}.values():
            written = declarations.as_written(job.rule)
            if any(isinstance(written.get(name), str) for name in declarations.GPU_RESOURCES):
                try:
                    with declarations.as_if_ready(job):
                        self.site.fit(self._requests.of(job))
                except NoCard as error:
                    raise GpuError(f"Rule {job.name} cannot run. {error}") from None
                except Exception:  # reported when the job is ready, if it lasts
                    continue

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
        shapes = [spec.job_class.shape for _, spec in list(self._reporter.in_hand.values())]
        in_hand = sum(shape.weight for shape in shapes if shape.gpus)
        for job in itertools.islice((job for job in self._workflow.dag.ready_jobs if not job.is_local), 20):
            try:
                nodeset, shape = self.site.fit(self._requests.of(job))
            except GpuError:
                continue
            if shape.gpus and in_hand + shape.weight <= min(nodeset.capacity, self.site.config.max_gpus or math.inf):
                self._may_name_limit = False
                self.say(f"{limit} holds back GPU jobs that are ready and could be packed. Raise it.", True)
                return


def _jobid(job: Any) -> str:
    return str(job.jobid)[: 8 if job.is_group() else None]
