"""Carries out the pool's actions on jobs: sends them to agents, and their results to the journal and the owner."""

import itertools
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import assert_never

from msgspec import structs

from snakemake_gpu_executor.controller.connection import AgentConnection
from snakemake_gpu_executor.controller.run import LiveRun, TrackedJob
from snakemake_gpu_executor.controller.threads import CallQueue, OutputWatch
from snakemake_gpu_executor.model import quantities
from snakemake_gpu_executor.model.job import JobSpec
from snakemake_gpu_executor.model.results import CANCELLED, Outcome, Result
from snakemake_gpu_executor.model.shapes import describe_devices
from snakemake_gpu_executor.model.units import plural, printable
from snakemake_gpu_executor.pool import actions
from snakemake_gpu_executor.protocol import job_log, jsonl, visibility
from snakemake_gpu_executor.protocol.messages import RunJob, start_id
from snakemake_gpu_executor.protocol.paths import RunFolder
from snakemake_gpu_executor.resources.dialect import Dialect
from snakemake_gpu_executor.schedulers import job_ids
from snakemake_gpu_executor.store import journal
from snakemake_gpu_executor.store.history import History

# An error shows at most so much of the end of each log.
TAIL_LINES = 25
TAIL_BYTES = 1 << 16
MAX_LINE_LENGTH = 1000


class JobRunner:
    def __init__(self, run: LiveRun, connections: Mapping[int, AgentConnection], history: History) -> None:
        self._run = run
        self._owner = run.owner
        self._connections = connections
        self._history = history
        self._log_folder = _make_log_folder(run)
        self._starts = itertools.count(run.earlier_starts)
        self._jobs: dict[str, TrackedJob] = {}
        self._reports = CallQueue("tell", run.fail)  # Snakemake may take long over a report.
        self._outputs = OutputWatch(run.fail)

    def track(self, job: TrackedJob) -> None:
        """Note a job before the pool hears of it. Any thread may call this."""
        self._jobs[job.spec.key] = job

    def tracked(self) -> list[TrackedJob]:
        return list(self._jobs.values())

    def spec_of(self, key: str) -> JobSpec | None:
        job = self._jobs.get(key)
        return job.spec if job else None

    def adopt(self, job: TrackedJob, result: Result | None) -> None:
        """Take in a job of an earlier session, with its result if it has ended."""
        self._run.journal.add(_job_entry(job))
        if result is None:
            self.track(job)
        elif result.succeeded:
            self._report_success(
                job, result, whole_runtime=None if len(job.spec.job_class.places) > 1 else result.seconds
            )
        else:  # A failure is reported on this thread, so that it can keep other jobs from starting.
            self._report_failure(job, result)

    def note_arrival(self, key: str) -> None:
        self._run.journal.add(_job_entry(self._jobs[key]))

    def find_cancelled(self, cancelled: Collection[tuple[str, ...]], keys: Iterable[str] | None = None) -> list[str]:
        """Return the jobs whose members are in `cancelled`, among those keys or among all."""
        jobs = self.tracked() if keys is None else [self._jobs[key] for key in keys]
        return [job.spec.key for job in jobs if job.members in cancelled]

    def close(self) -> None:
        self._outputs.close()
        self._reports.close()

    def perform(self, action: actions.JobAction) -> None:
        run = self._run
        job = self._jobs[action.job]
        match action:
            case actions.StartAction():
                self._start(job, action)
            case actions.RunningAction():
                self._note_running(job, action)
            case actions.StopAction(key, allocation):
                self._connections[allocation].stop_job(key)
            case actions.RequeueAction(key, verdict):
                job.may_have_resumed |= verdict.outcome is Outcome.INTERRUPTED
                run.journal.add(journal.done_entry(key, verdict))
                run.say(
                    f"Running {job.spec.label} again, which uses none of its retries: {verdict.result.message}.", True
                )
            case actions.FinishAction(key, verdict):
                del self._jobs[key]
                run.journal.add(journal.done_entry(key, verdict))
                if verdict.state == "succeeded":
                    self._report_success(job, verdict.result, action.whole_runtime)
                else:
                    job.retries = verdict.retries
                    self._reports.add(partial(self._report_failure, job, verdict.result))
            case actions.RejectAction(key, reason, allocation):
                del self._jobs[key]
                run.journal.add(journal.unstarted_entry(key, "failed" if reason == CANCELLED else "rejected", reason))
                if allocation:
                    reason += "\n" + _describe_log(run.folder.allocation(allocation).log)
                self._reports.add(partial(self._owner.rejected, job, reason))
            case actions.WithdrawAction(key):
                del self._jobs[key]
                run.journal.add(journal.unstarted_entry(key, "withdrawn", ""))
                self._reports.add(partial(self._owner.withdrawn, job))
            case _:
                assert_never(action)

    def _start(self, job: TrackedJob, start: actions.StartAction) -> None:
        run = self._run
        spec = job.spec
        connection = self._connections[start.allocation]
        log = self._log_folder.job_log(spec.key, spec.job_class.rule, start.count)
        job.log = str(log)
        job.nodes = start.layout.nodes
        job.quantities = start.quantities
        job.allocation_id = connection.job_id or ""
        run.retrying(jsonl.append, log)  # NFS remembers a miss, so the log exists before anything looks for it.

        part = (start.layout.fraction or 1) if spec.request.may_share else None
        relative_log = os.path.relpath(log, run.folder.path)
        run.journal.add(
            journal.PlacedEntry(
                job=spec.key,
                allocation=start.allocation,
                nodes=start.layout.nodes,
                log=relative_log,
                gpus=part,
                count=start.count,
                quantities=start.quantities,
                held_mem_mb=start.memory.mb if start.quantities else None,
            )
        )
        run.flush_journal()  # A crash must not leave a job that the journal does not know.
        self._reports.add(partial(self._owner.placed, job, job.allocation_id))
        connection.start_job(
            RunJob(
                job=spec.key,
                id=start_id(run.folder.name, spec.key, start.count),
                rule=spec.job_class.rule,
                share=start.share,
                layout=start.layout,
                command=structs.replace(job.command, resource_factors=_resource_factors(job, run.site.dialect)),
                log=job.log,
                runtime=start.runtime,
                warning=spec.request.warning,
                suspects=start.suspects,
                memory=start.memory,
                session=run.lease.session,
                gpu=start.gpu,
                number=job_ids.number(run.folder.name, next(self._starts)),
                retry_policy=start.retry_policy,
            )
        )

    def _note_running(self, job: TrackedJob, running: actions.RunningAction) -> None:
        self._run.journal.add(journal.RunningEntry(running.job, running.devices, running.step))
        where = describe_devices(running.devices, job.nodes)
        shape = job.spec.job_class.shape
        if shape.launched and shape.gpus and not running.devices:
            where += f" ({plural(shape.gpus, 'GPU')} for its tasks)"
        self._run.say(f"Started {job.spec.label} on {where}; log: {os.path.relpath(job.log)}")

    def _report_success(self, job: TrackedJob, result: Result, whole_runtime: float | None) -> None:
        """`whole_runtime` is None if the job's cards are not known, so that its time says little."""
        report = partial(self._owner.succeeded, job, result)
        self._outputs.add(result.outputs, job.command.timeout, then=lambda: self._reports.add(report))
        spec = job.spec
        # The pool adds up the starts only of a job that is known to resume.
        if spec.fingerprint and whole_runtime is not None and (spec.request.resumes or not job.may_have_resumed):
            runtime = job.quantities.get(quantities.RUNTIME, spec.request.runtime)
            self._history.note_run(spec.fingerprint, whole_runtime, runtime, spec.input_bytes)

    def _report_failure(self, job: TrackedJob, result: Result) -> None:
        where = describe_devices(result.devices, job.nodes)
        if self._run.site.scheduler.has_queue:
            where += f" (allocation {job.allocation_id})"
        lines = [f"Failed on {where}: {result.message}."]
        visibility.refresh(job.rule_logs)
        for path in job.rule_logs:
            if os.path.isfile(path) and os.path.getsize(path):
                lines.append(_describe_log(Path(path), "The rule's log"))
        lines.append(_describe_log(Path(job.log), select=job_log.own_output))
        self._owner.failed(job, result, "\n".join(lines))


def _make_log_folder(run: LiveRun) -> RunFolder:
    folder = run.folder
    if run.site.settings.logdir:
        folder = RunFolder(Path(run.site.settings.logdir).absolute() / run.folder.name)
        folder.path.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.logs.mkdir(mode=0o700, exist_ok=True)
    return folder


def _resource_factors(job: TrackedJob, dialect: Dialect) -> dict[str, float]:
    """Return by how much the latest start differs from what the rule gives, for each resource that may say so."""
    granted = quantities.of(job.spec.request) | job.quantities
    factors: dict[str, float] = {}
    for name, declared in job.spec.declared_quantities.items():
        if granted[name] != declared:
            factors |= dict.fromkeys(dialect.resources_for_quantity(name), granted[name] / declared)
    return factors


def _job_entry(job: TrackedJob) -> journal.JobEntry:
    spec = job.spec
    request = quantities.applied(spec.request, spec.asked)
    shape = spec.job_class.shape
    overrides = {"mem_mb_per_cpu": request.mem_mb_per_cpu, "mem_mb_per_gpu": request.mem_mb_per_gpu}
    return journal.JobEntry(
        job=spec.key,
        jobid=spec.jobid,
        rule=spec.job_class.rule,
        wildcards=spec.wildcards,
        attempt=spec.attempt,
        gpus=float(request.fraction or request.gpus),
        tasks=request.tasks,
        cpus=shape.cpus_per_task * request.tasks,
        mem_mb=request.mem_mb,
        runtime=request.runtime,
        gpus_alone=max(shape.gpus, spec.job_class.nodeset.whole_node_gpus * len(shape.parts)),
        billing_alone=_billing_alone(spec),
        rule_logs=job.rule_logs,
        members=job.members,
        signature=job.signature,
        gpu_mb=request.gpu_mb,
        is_auto=request.is_auto,
        reruns=spec.retries.reruns,
        next_needs=spec.retries.needs,
        worked=spec.retries.worked,
        lacked=spec.retries.lacked,
        input_bytes=spec.input_bytes,
        held_mem_mb=shape.parts[0].mem_mb // shape.seats or None,
        mem_overrides=tuple(name for name, mem_mb in overrides.items() if mem_mb),
        member_rules=job.member_rules,
    )


def _billing_alone(spec: JobSpec) -> float | None:
    """Return the site's charge for an allocation with just what the job asks for, if the site publishes weights."""
    nodeset = spec.job_class.nodeset
    if nodeset.billing is None:
        return None
    shape = spec.tight_shapes[0] if spec.tight_shapes else spec.job_class.shape
    nodes = len(shape.parts)
    if nodeset.whole_nodes:
        return nodeset.billing.rate(nodeset.hardware.times(nodes), nodes)
    _, cpus, mem_mb = shape.need
    return nodeset.billing.rate((shape.gpus, cpus, mem_mb), nodes)


def _describe_log(path: Path, whose: str = "Its log", select: Callable[[str], str] = str) -> str:
    """Quote the end of a log. `select` returns the part of that text which is worth showing."""
    subject = f"{whose}, {printable(os.path.relpath(path))},"
    try:
        tail = visibility.read_tail(path, TAIL_BYTES)
    except OSError as error:
        return f"{subject} cannot be read: {error.strerror}."
    if not tail:
        return f"{subject} is empty. Can the nodes see and write this directory?"
    lines = select(tail).splitlines()[-TAIL_LINES:]
    if not lines:
        return f"{subject} has nothing but Snakemake's own lines."
    quoted = [f"  | {printable(line[-MAX_LINE_LENGTH:])}" for line in lines]
    return "\n".join([f"{subject} ends:", *quoted])
