"""One Snakemake process's part of a run: sets the run up, and hands Snakemake's jobs to the controller."""

import contextlib
import itertools
import math
import os
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import structs

from snakemake_gpu_executor.compat import declarations, hooks, internals, locks, required_names
from snakemake_gpu_executor.controller import cleanup, takeover
from snakemake_gpu_executor.controller.loop import Controller
from snakemake_gpu_executor.controller.recovery import retries_of
from snakemake_gpu_executor.controller.run import LiveRun, TrackedJob, new_run_folder
from snakemake_gpu_executor.controller.site import Site, Unreadable
from snakemake_gpu_executor.controller.takeover import Takeover
from snakemake_gpu_executor.fit.candidates import tight_shapes
from snakemake_gpu_executor.model import quantities
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.job import JobClass, JobSpec
from snakemake_gpu_executor.model.request import Request
from snakemake_gpu_executor.model.results import CANCELLED, FailureCause, Retries
from snakemake_gpu_executor.model.units import plural
from snakemake_gpu_executor.plugin import migration
from snakemake_gpu_executor.plugin.command import JobCommands
from snakemake_gpu_executor.plugin.dag import DagReader
from snakemake_gpu_executor.plugin.executor import ExecutorSettings
from snakemake_gpu_executor.plugin.fingerprints import Fingerprints, Signatures, identities, size_of_inputs
from snakemake_gpu_executor.plugin.precheck import Precheck
from snakemake_gpu_executor.plugin.reporter import Reporter
from snakemake_gpu_executor.plugin.requests import Requests
from snakemake_gpu_executor.pool.events import JobUnfitEvent
from snakemake_gpu_executor.protocol.paths import HISTORY_FILE
from snakemake_gpu_executor.protocol.variables import digests
from snakemake_gpu_executor.store.history import History
from snakemake_gpu_executor.store.invocation import Invocation
from snakemake_gpu_executor.store.journal import JobEntry, JobState, unstarted_entry
from snakemake_gpu_executor.store.records import PLACED, JobRecord

# The variable that names Snakemake's profile. A resumed run needs the value that it began with.
PROFILE_VARIABLE = "SNAKEMAKE_PROFILE"

# How many ready jobs are looked at for the warning about --jobs. The look is repeated for each batch of jobs.
MAX_READY_JOBS_CHECKED = 20

# How much of a group's id, which is a UUID, goes into its key and is shown to users.
GROUP_ID_LENGTH = 8


class Session:
    """Is created once Snakemake has built its DAG and taken its lock.

    Creating a session submits nothing and starts no journal, so `snakemake-gpu plan` can use one too. A new run goes on
    with `begin`, and a resumed one with `resume`. After either, Snakemake calls `run` for each batch of ready jobs.
    """

    def __init__(self, executor: Any, is_resumed: bool) -> None:
        workflow = executor.workflow
        self._executor = executor
        self._workflow = workflow
        self._controller: Controller | None = None
        self._commands: JobCommands | None = None
        self.is_closing = False
        self._has_checked_scheduler = False
        self._has_warned_of_limit = False
        self._checked_local_rules: set[str] = set()
        self._left_out: set[tuple[str, str]] = set()  # The user has been told of these rules and partitions.
        self._other_partitions: dict[str, tuple[str, ...]] = {}  # The key is the rule.

        self._new_folder = new_run_folder()
        # The lock is marked first, since any error below makes Snakemake unlock.
        if workflow.execution_settings.lock and not is_resumed:
            locks.run_lock(workflow, self._new_folder.name).mark_as_own()
        _refuse_immediate_submit(workflow)
        hooks.keep_groups_disjoint(workflow.dag)

        self.reporter = Reporter(executor)
        settings, submit_command = migration.read_old_flags(
            workflow.executor_settings or ExecutorSettings(), self.reporter
        )
        self._warn_of_ignored_precommand()
        self.site = self._open_site(settings)
        self._requests = Requests(
            self.site, declarations.caps(workflow), submit_command, self.reporter, internals.uses_containers(workflow)
        )
        self.precheck = Precheck(workflow.dag, self._requests, self.site)
        self.history = self._load_history()
        self.known = self.site.recall(self.history)
        self.dag = DagReader(
            dag=workflow.dag,
            requests=self._requests,
            site=self.site,
            history=self.history,
            fingerprints=Fingerprints(workflow.config),
        )
        self._warn_of_local_gpu_jobs()

    def _open_site(self, settings: ExecutorSettings) -> Site:
        """Choose the back end, and tell the user which it is and which settings do not suit it."""
        workflow = self._workflow
        site = Site(settings, workflow.nodes or math.inf, internals.cores(workflow), self.reporter.warn_once)
        self.reporter.say(f"Using the {site.backend.name} backend ({site.why}).")
        if site.scheduler.has_queue and site.backend.is_in_job_with_gpus():
            self.reporter.warn(
                "Snakemake runs in an allocation that holds GPUs. To use those, add --gpu-current-allocation."
            )
        if not site.scheduler.has_queue and settings.linger is not None:
            self.reporter.say(
                "--gpu-linger has no effect here, since nothing is submitted and so nothing waits in a queue."
            )
        for flag in site.settings_without_effect():
            self.reporter.say(f"{flag} has no effect here, since no allocation is requested.")
        return site

    def _load_history(self) -> History:
        history = History()
        if notice := history.load(HISTORY_FILE):
            self.reporter.warn(notice)
        return history

    # Beginning, resuming and ending a run

    def begin(self) -> None:
        """Begin a new run."""
        cleanup.tidy_up(self.site.settings.keep_days, self.reporter.warn_once)
        self.check_rules()
        # The run is recorded now, so that it can be resumed from its first local job on. A run with no job for the
        # executor is not, since Snakemake never shuts the executor down if it has nothing to do.
        if any(not job.is_local for job in self._workflow.dag.needrun_jobs()):
            run = self._begin_run()
            self._open_controller(run).note(self.dag.count_jobs())
            run.flush_journal()

    def check_rules(self) -> None:
        """Raise now, and not after hours of earlier rules, if a rule is sure to be refused and would stop the run."""
        refusals = self.precheck.refusals_by_rule()
        keeps_going = self._workflow.execution_settings.keep_going
        sure = [refusal.in_words() for refusal in refusals if refusal.is_sure]
        if sure and not keeps_going:
            advice = "Nothing was submitted. To run the other jobs all the same, add --keep-going."
            raise GpuError("\n".join([*sure, advice]))
        for refusal in refusals:
            if not refusal.is_ready:  # A ready job is about to be refused, with the same words.
                self.reporter.warn(refusal.in_words())

    def resume(self, takeover: Takeover, adopted: Mapping[JobRecord, Any], retries: Mapping[Any, Retries]) -> None:
        """Go on with a dead run.

        `adopted` has Snakemake's job for each of the run's jobs that still runs or has ended. `retries` is for the jobs
        that Snakemake will hand over anew.
        """
        self.reporter.earlier_retries.update(retries)
        record = takeover.record
        specs = {
            old: structs.replace(self.describe(job), key=old.key, new_jobid=_short_jobid(job))
            for old, job in adopted.items()
        }
        starts = sum(job.start_count for job in record.jobs.values())
        controller = self._open_controller(LiveRun(self.site, self.reporter, takeover.lease, starts))

        self.dag.add_past_runtimes(takeover.runtimes())
        succeeded = [job for old, job in adopted.items() if old.state == "succeeded"]
        self._describe_dag(controller, succeeded)

        running = {old.key: spec for old, spec in specs.items() if old.state in PLACED}
        controller.adoption.add_own(takeover.recovery, running)
        takeover.stop_sending_beats()
        if not takeover.is_first:
            self.reporter.say(
                f"Resuming run {record.folder.name} with {plural(len(controller.adoption.connections), 'allocation')}: "
                f"{plural(len(running), 'job')} adopted, and {len(adopted) - len(running)} ended meanwhile."
            )

        signatures = Signatures()
        for old, job in adopted.items():
            spec = specs[old]
            self._executor.run_job_pre(job)
            tracked = self._prepare(job, spec, signatures)
            start = old.starts[-1]
            tracked.log = os.path.normpath(record.folder.path / start.log)
            tracked.nodes = start.nodes
            tracked.allocation_id = record.allocations[start.allocation].job_id or ""
            tracked.retries = retries_of(old)
            tracked.may_have_resumed = len(old.starts) > 1
            if old.state == "failed" and not spec.will_retry:
                controller.post(JobUnfitEvent(spec.members))
            controller.jobs.adopt(tracked, None if old.key in running else takeover.result_of(old))
        controller.start()

    def close(self, hurry: bool) -> None:
        """End the run. `hurry` is for Ctrl-C, which cancels the jobs."""
        if self._controller:
            self.is_closing = True
            if not hurry:  # An interrupt may have left the DAG half changed.
                self._note_unseen_failures(self._controller)
                self._controller.note(self.dag.count_jobs())
            self._controller.close(hurry)
            takeover.unmark_local_jobs()

    def _begin_run(self) -> LiveRun:
        return LiveRun.begin(self.site, self.reporter, self._new_folder, self.invocation())

    def invocation(self) -> Invocation:
        """Return what `snakemake-gpu resume` needs to start Snakemake in the same way."""
        arguments, directory = internals.command_line(self._workflow)
        return Invocation(arguments, directory, os.environ.get(PROFILE_VARIABLE), digests(os.environ))

    def _open_controller(self, run: LiveRun) -> Controller:
        """Create the controller for a run, and have Snakemake tell it what the plugin interface does not."""
        workflow = self._workflow
        controller = Controller(run, {**os.environ, **self._executor.envvars()}, self.history, self.known)
        self._controller = controller
        self.reporter.lease = run.lease

        takeover.mark_local_jobs(run.folder)
        hooks.around_onstart(workflow, takeover.without_local_job_mark)
        hooks.ignore_broken_log_pipe()
        hooks.on_conclusion(workflow, lambda job: controller.note_concluded(identities(job), _working_rules(job)))
        hooks.before_recording(workflow, run.heartbeat)
        if workflow.execution_settings.lock:
            run.holds_lock = True
            hooks.after_unlocking(workflow, run.note_unlocked)
        return controller

    # Handing jobs over

    def run(self, jobs: list[Any]) -> None:
        """Hand a batch of ready jobs to the controller. A job that cannot run here goes back to Snakemake."""
        if not self._has_checked_scheduler:
            required_names.check_scheduler(self._workflow)
            self._has_checked_scheduler = True
        controller = self._controller or self._open_controller(self._begin_run())
        if self.dag.is_stale(jobs):
            self._warn_of_local_gpu_jobs()
            self._describe_dag(controller)
        self._note_unseen_failures(controller)

        signatures = Signatures()
        prepared = []
        for job in jobs:
            try:
                # Under --retries, Snakemake hands over again a job that the user has cancelled.
                if self.reporter.is_cancelled(job):
                    raise GpuError(CANCELLED)
                prepared.append(self._prepare(job, self.describe(job), signatures))
            except GpuError as error:
                state: JobState = "failed" if self.reporter.is_cancelled(job) else "rejected"
                self._note_end(controller, job, state, str(error))
                self.reporter.reject(job, str(error), blames_rule=not isinstance(error, Unreadable))
                controller.post(JobUnfitEvent(self.dag.numbers(job)))
        controller.add(prepared)
        controller.start()
        self._warn_if_snakemake_holds_jobs_back(controller)

    def _describe_dag(self, controller: Controller, succeeded: Iterable[Any] = ()) -> None:
        controller.post(self.dag.snapshot(succeeded))
        controller.note(self.dag.count_jobs())

    def _note_unseen_failures(self, controller: Controller) -> None:
        """Tell the journal of the failures that only Snakemake has seen: of local jobs, and for missing outputs."""
        for job in internals.failed_jobs(self._workflow):
            if job not in self.reporter.reported_as_failed:
                self.reporter.reported_as_failed.add(job)
                what = "it ran on Snakemake's own machine" if job.is_local else "Snakemake did not accept its outputs"
                self._note_end(controller, job, "failed", f"{what}, and Snakemake's log has the error")

    def _note_end(self, controller: Controller, job: Any, state: JobState, message: str) -> None:
        """Tell the journal of a job's end that the controller does not know of."""
        key = self._key_of(job)
        entry = JobEntry(
            job=key,
            jobid=_short_jobid(job),
            rule=internals.name_of(job),
            wildcards=internals.wildcards_of(job),
            attempt=job.attempt,
            gpus=0,
            tasks=1,
            cpus=1,
            mem_mb=None,
            runtime=None,
            members=identities(job),
            signature=Signatures().of(job),
            member_rules=_member_rules(job),
        )
        failure = FailureCause.ERROR if state == "failed" and message != CANCELLED else ""
        controller.note(entry, structs.replace(unstarted_entry(key, state, message), failure=failure))

    def describe(self, job: Any) -> JobSpec:
        """Return what the pool needs to know of a ready job. Raises `GpuError` if the job cannot run on this site."""
        asked = self._requests.of(job)
        request = self._requests.with_first_quantities(job, asked)
        self.precheck.fit(job, request)
        input_bytes = size_of_inputs(job)
        job_class, fingerprint = self.dag.classify(job, request, input_bytes)
        self._report_places(job_class, request)
        if job_class.rule not in self._other_partitions:  # The answer is only for advice, and takes a second fit.
            self._other_partitions[job_class.rule] = self.site.other_partitions(request)
        will_retry = job.restart_times >= job.attempt
        return JobSpec(
            key=self._key_of(job),
            job_class=job_class,
            request=request,
            members=self.dag.numbers(job),
            tight_shapes=tight_shapes(job_class.candidates, self.site.fit(request, exact_memory=True)),
            other_partitions=self._other_partitions[job_class.rule],
            sharing=self.site.sharing(request, fingerprint),
            retries=self.reporter.earlier_retries.pop(job, Retries()),
            will_retry=will_retry,
            stops_run=not will_retry and not self._workflow.execution_settings.keep_going,
            updates_outputs=internals.updates_outputs(job),
            attempt=job.attempt,
            wildcards=internals.wildcards_of(job),
            fingerprint=fingerprint,
            input_bytes=input_bytes,
            partitions=self.site.partitions(request.options) if will_retry or job.attempt > 1 else None,
            asked=quantities.of(asked) if asked != request else {},
            ceilings=self._requests.ceilings,
        )

    def _report_places(self, job_class: JobClass, request: Request) -> None:
        """Say which places the plugin has picked, and what a job does not get of what was asked for."""
        labels = [place.nodeset.label if place.position else place.nodeset.partition for place in job_class.places]
        if any(labels) and not request.options.partition:
            places = " or ".join(label or job_class.nodeset.label for label in labels)
            resource = self.site.config.partition_resource
            self.reporter.say_once(f"Using {places} for rule {job_class.rule}, which has no {resource}.")
        survey = self.site.survey(request)
        if survey.warning:
            self.reporter.warn_once(f"Rule {job_class.rule}: {survey.warning}")
        for partition, reason in survey.left_out.items():
            if (job_class.rule, partition) not in self._left_out:
                self._left_out.add((job_class.rule, partition))
                self.reporter.say(f"Leaving out {partition} for jobs of rule {job_class.rule}. {reason}")

    def _key_of(self, job: Any) -> str:
        """Return a key such as "12.1" that is unique in the run.

        A retry keeps its job id, so the attempt is part of the key. A resumed Snakemake numbers its jobs anew, so from
        the second session on the session's number is too.
        """
        key = f"{_short_jobid(job)}.{job.attempt}"
        lease = self.reporter.lease
        if lease and lease.session > 1:
            return f"{key}.{lease.session}"
        return key

    def _prepare(self, job: Any, spec: JobSpec, signatures: Signatures) -> TrackedJob:
        """Return what the controller needs to start and journal a job."""
        if not self._commands:
            self._commands = JobCommands(self._workflow, self._executor.common_settings)
        command = self._commands.of(job, spec.request, is_solo=spec.job_class.nodeset.solo)
        logs = tuple(str(path) for member in internals.members(job) for path in member.log)
        return TrackedJob(job, spec, command, logs, identities(job), signatures.of(job), _member_rules(job))

    # Checks and warnings

    def _warn_of_ignored_precommand(self) -> None:
        """Warn if --precommand was given and has not reached the workflow, as before Snakemake 9.6."""
        is_given = internals.parsed_arguments().get("precommand")
        if is_given and not self._workflow.remote_execution_settings.precommand:
            self.reporter.warn("This release of Snakemake ignores --precommand, with any executor. Use --gpu-setup.")

    def _warn_of_local_gpu_jobs(self) -> None:
        """Warn once of each rule that asks for a GPU, and that Snakemake runs itself."""
        for job in self._workflow.dag.needrun_jobs():
            if job.name in self._checked_local_rules or not job.is_local or job.is_norun:
                continue
            self._checked_local_rules.add(job.name)
            # The job's resources may need inputs that are not there yet.
            with contextlib.suppress(Exception), declarations.as_if_ready(job):
                if not self._requests.gpus_of_local_job(job):
                    continue
                if self._workflow.is_local(job.rule):
                    cause = "it is a local rule"
                else:
                    cause = "it has local() files that nodes cannot see"
                self.reporter.warn(
                    f"Rule {job.name} asks for a GPU, but Snakemake will run it on this machine, where it is given "
                    f"none, because {cause}. Change that to have it submitted."
                )

    def _warn_if_snakemake_holds_jobs_back(self, controller: Controller) -> None:
        """Warn once if a limit of Snakemake's, such as --jobs, withholds a GPU job for which there would be room."""
        if self._has_warned_of_limit:
            return
        limit = internals.limit_in_force(self._workflow)
        if not limit:
            return
        shapes = [tracked.spec.job_class.shape for tracked in controller.jobs.tracked()]
        active_gpus = sum(shape.weight for shape in shapes if shape.gpus)
        max_gpus = self.site.config.max_gpus or math.inf
        ready = (job for job in self._workflow.dag.ready_jobs if not job.is_local)
        for job in itertools.islice(ready, MAX_READY_JOBS_CHECKED):
            try:
                nodeset, shape = self.site.fit(self._requests.of(job))[0]
            except GpuError:
                continue
            if shape.gpus and active_gpus + shape.weight <= min(nodeset.capacity, max_gpus):
                self._has_warned_of_limit = True
                self.reporter.warn(f"{limit} holds back GPU jobs that are ready and could be packed. Raise it.")
                return


def _refuse_immediate_submit(workflow: Any) -> None:
    if workflow.remote_execution_settings.immediate_submit:
        raise GpuError(
            "--immediate-submit cannot work with --executor gpu, which places each job only once it is ready "
            "and so needs Snakemake to keep running. Leave the flag out; Snakemake itself can be submitted."
        )


def _member_rules(job: Any) -> tuple[str, ...]:
    """Return the rule of each member of a group, and nothing for a single job."""
    return _working_rules(job) if job.is_group() else ()


def _working_rules(job: Any) -> tuple[str, ...]:
    return tuple(member.name for member in internals.members(job) if not member.is_norun)


def _short_jobid(job: Any) -> str:
    if job.is_group():
        return str(job.jobid)[:GROUP_ID_LENGTH]
    return str(job.jobid)
