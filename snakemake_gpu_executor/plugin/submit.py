"""`snakemake-gpu submit`: checks the workflow here, records a run that has not begun, and submits its first batch job.

Each batch job resumes that run, the first one too. `controller/batch_job.py` says what they do.
"""

import contextlib
import dataclasses
import math
import os
import re
import shlex
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import psutil
from msgspec import structs

from snakemake_gpu_executor.compat import internals, locks
from snakemake_gpu_executor.controller import batch, cleanup
from snakemake_gpu_executor.controller.batch import BatchConfig, BatchSubmitter
from snakemake_gpu_executor.controller.run import create_folder, new_run_folder, run_header
from snakemake_gpu_executor.controller.site import Site
from snakemake_gpu_executor.model import units
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.request import Request
from snakemake_gpu_executor.model.scheduling import AllocationSpec, SubmitFailure
from snakemake_gpu_executor.plugin import preview
from snakemake_gpu_executor.plugin.session import Session
from snakemake_gpu_executor.protocol import jsonl
from snakemake_gpu_executor.protocol.paths import RunFolder
from snakemake_gpu_executor.protocol.variables import digests
from snakemake_gpu_executor.resources.parse import parse_request
from snakemake_gpu_executor.schedulers.commands import Unavailable
from snakemake_gpu_executor.schedulers.scheduler import SubmitError
from snakemake_gpu_executor.schedulers.settings import SchedulerSettings
from snakemake_gpu_executor.store import invocation, liveness
from snakemake_gpu_executor.store.batch_log import BatchLog, HeaderEntry
from snakemake_gpu_executor.store.invocation import Invocation
from snakemake_gpu_executor.store.records import RunRecord

_RESOURCES_FLAG = "--gpu-submit-resources"

# A batch job has one CPU for Snakemake and one for local rules.
DEFAULT_CPUS = 2
# It has this many times the memory that building the DAG has taken here, and at least the megabytes below.
MEMORY_FACTOR = 3
MIN_DEFAULT_MEM_MB = 4000
# It asks for the first of these seconds, or the site's limit. The others are for a site that hides a lower limit.
DEFAULT_TIMES = (86400.0, 14400.0, 3600.0)


class Submitted(NamedTuple):
    run: RunFolder
    job_id: str
    spec: AllocationSpec


def submit(words: list[str], *, keeps_changed: bool) -> Submitted | None:
    """Submit Snakemake with these arguments. None means that the workflow has nothing to do."""
    words = ["--executor", "gpu", *words]
    # Reading the Snakefile may change both.
    environ = dict(os.environ)
    directory = os.getcwd()
    parser, arguments = preview.parse(words, "submit")
    if arguments.executor != "gpu":
        raise GpuError(f"submit works only with --executor gpu, and this is {arguments.executor}. Leave that out.")
    if arguments.dryrun:
        raise GpuError("A dry run needs no batch job. Use `snakemake-gpu plan` or `snakemake --dry-run`.")
    may_need_software = preview.deploys_software(arguments)
    takes_lock = not arguments.nolock

    def submit_workflow(session: Session, workflow: Any) -> Submitted | None:
        if not len(workflow.dag) and not may_need_software:
            return None
        if takes_lock:
            _refuse_locked_outputs(workflow)
        started = structs.replace(
            session.invocation(),
            arguments=_with_cores(words, internals.cores(workflow)),
            directory=directory,
            variables=digests(os.environ),
        )
        return _submit_run(session, started, environ, keeps_changed=keeps_changed)

    return preview.with_dag(parser, arguments, submit_workflow)


def _with_cores(words: list[str], cores: int) -> tuple[str, ...]:
    """Fix the value of --cores. Snakemake would take `all` for the batch job's few CPUs, and lower threads to those."""
    if not cores:
        return tuple(words)
    end_of_options = words.index("--") if "--" in words else len(words)
    return (*words[:end_of_options], "--cores", str(cores), *words[end_of_options:])


def _submit_run(session: Session, started: Invocation, environ: Mapping[str, str], *, keeps_changed: bool) -> Submitted:
    site = session.site
    if not site.scheduler.has_queue:
        raise GpuError(f"submit needs a scheduler's queue, and jobs would run right here ({site.why}).")
    settings = _settings_of_batch_jobs(site)
    _refuse_second_submission(started)
    cleanup.tidy_up(site.settings.keep_days, session.reporter.warn_once)
    session.check_rules()
    requests = _one_request_of_each_rule(session)

    refusals = []
    for spec in _specs_to_try(site, requests):
        _check_room_for_jobs(site, spec, requests)
        run = new_run_folder()
        config = BatchConfig(settings, spec, keeps_changed)
        submitter = BatchSubmitter(run, config, environ)
        log = _create_run(run, site, started, config)
        try:
            return Submitted(run, str(submitter.submit(log, 1).job_id), spec)
        except SubmitError as error:
            if error.refusal.failure is SubmitFailure.UNSURE:
                raise _may_have_gone_through(error) from None
            shutil.rmtree(run.path)
            refusals.append(f"The scheduler refuses Snakemake's own batch job, {spec.describe()}. It says: {error}")
        except Unavailable as error:
            raise _may_have_gone_through(error) from None
    raise GpuError(f"{refusals[0]}\nGive the job what the site wants with {_RESOURCES_FLAG}.")


def _may_have_gone_through(error: GpuError) -> GpuError:
    return GpuError(
        f"The scheduler gave no clear answer: {error}\n`snakemake-gpu status` shows whether it has the job."
    )


def _settings_of_batch_jobs(site: Site) -> dict[str, Any]:
    settings = {field.name: getattr(site.settings, field.name) for field in dataclasses.fields(SchedulerSettings)}
    mail = (site.settings.submit_mail or "").strip()
    if not re.fullmatch(r"(\w[^\s]*)?", mail):
        raise GpuError(f"--gpu-submit-mail is {mail!r}. Give one address, such as you@example.org.")
    # Only the scheduler's commands can make one job wait for another.
    return settings | {"backend": site.backend.name, "client": "cli", "submit_mail": mail}


def _refuse_locked_outputs(workflow: Any) -> None:
    if locked := locks.run_lock(workflow, new_run_folder().name).held_by_others():
        advice = cleanup.advice_on_dead_run() or "Let it finish or, if it has died, run `snakemake --unlock`."
        raise GpuError(f"Another run in this directory has locked {units.printable(min(locked))}. {advice}")


def _refuse_second_submission(started: Invocation) -> None:
    """Snakemake's lock cannot prevent this, since a batch job takes it only once it has started."""
    for run in cleanup.unsettled_runs():
        earlier = invocation.read(run)
        if earlier and earlier.arguments == started.arguments and batch.will_go_on(RunRecord(run)):
            raise GpuError(
                f"Run {run.name} was submitted here with the same arguments, and has not ended. "
                "`snakemake-gpu status` shows it, and `snakemake-gpu cancel` stops it."
            )


def _create_run(run: RunFolder, site: Site, started: Invocation, config: BatchConfig) -> BatchLog:
    """Make the files of a run that no process holds. The journal comes last, since it makes the run visible."""
    create_folder(run, started)
    config.write(run)
    jsonl.append(run.snakemake_log)
    jsonl.append(run.batch_log, HeaderEntry(config.spec.options.cluster))
    jsonl.append(run.journal, structs.replace(run_header(site, run), host=liveness.UNKNOWN_HOST, pid=0))
    return BatchLog(run)


# What the batch job asks for


def _one_request_of_each_rule(session: Session) -> list[Request]:
    jobs = {internals.name_of(job): job for job in session.precheck.jobs()}
    checked = (session.precheck.check(jobs[rule], is_ready=False) for rule in sorted(jobs))
    return [one.request for one in checked if one.request]


def _specs_to_try(site: Site, requests: list[Request]) -> Iterator[AllocationSpec]:
    """Yield requests for the batch job, the likeliest first.

    The job is charged to the account of the workflow's jobs. Their QOS may be for GPUs only, so it comes second.
    """
    resources = _read_resources(site)
    try:
        own = parse_request(resources, DEFAULT_CPUS, site.dialect)
    except GpuError as error:
        raise GpuError(f"In {_RESOURCES_FLAG}: {error}") from None
    if not own.names_memory:
        used_mb = psutil.Process().memory_info().rss >> 20
        own = replace(own, mem_mb=max(MEMORY_FACTOR * used_mb, MIN_DEFAULT_MEM_MB))
    with_account = [request for request in requests if request.options.account]
    most_like_own = min(with_account or requests, key=lambda request: request.gpus, default=own)
    of_jobs = most_like_own.options
    options = replace(
        own.options, account=own.options.account or of_jobs.account, cluster=own.options.cluster or of_jobs.cluster
    )
    qos_to_try = [options.qos]
    if of_jobs.qos and not options.qos:
        qos_to_try.append(of_jobs.qos)
    for qos in qos_to_try:
        request = replace(own, options=replace(options, qos=qos))
        spec = _spec_for(site, request)
        times = [own.runtime] if own.runtime else [min(seconds, spec.walltime) for seconds in DEFAULT_TIMES]
        for seconds in dict.fromkeys(times):
            yield replace(spec, walltime=60.0 * math.ceil(seconds / 60))


def _read_resources(site: Site) -> dict[str, object]:
    typed = site.settings.submit_resources or ""
    example = "Write them as in a rule, with blanks between: 'runtime=2d mem_mb=8000'."
    try:
        words = shlex.split(re.sub(r"\s*=\s*", "=", typed))
    except ValueError as error:
        raise GpuError(f"{_RESOURCES_FLAG} is {typed!r}: {error}. {example}") from None
    resources: dict[str, object] = {}
    for word in words:
        name, equals, value = word.removesuffix(",").partition("=")
        name = name.lower()
        if name == "threads":
            name = "cpus_per_task"
        if name == "mem":
            with contextlib.suppress(ValueError):
                value = str(units.megabytes(value))
            name = "mem_mb"
        if not equals or name not in site.dialect.known:
            raise GpuError(f"{_RESOURCES_FLAG} has {word!r}, which is no resource with a value. {example}")
        resources[name] = value
    return resources


def _spec_for(site: Site, request: Request) -> AllocationSpec:
    """Return the request with the longest time that the site allows."""
    try:
        nodeset, shape = site.fit(request, exact_memory=True)[0]
    except GpuError as error:
        raise GpuError(
            f"Snakemake's own batch job cannot run. {error} Its resources are in {_RESOURCES_FLAG}."
        ) from None
    if nodeset.whole_nodes and not request.options.partition:
        raise GpuError(
            f"{nodeset.label} hands out whole nodes, so Snakemake's own batch job would be billed for one throughout. "
            f"Name a partition with shared nodes, or this one if you accept that, as in {_RESOURCES_FLAG} "
            f"{site.config.partition_resource}={nodeset.partition or 'NAME'}."
        )
    options = replace(nodeset.options, partition=nodeset.partition)
    longest = min(nodeset.longest_time, nodeset.limits.longest(shape.largest))
    return AllocationSpec(options, nodeset.min_nodes, shape.largest, longest, nodeset.whole_nodes)


def _check_room_for_jobs(site: Site, spec: AllocationSpec, requests: list[Request]) -> None:
    """Raise if the batch job and its successor would use up the user's limits, so that no job could ever start."""
    site.count_batch_job(spec)
    for request in requests:
        limits = [nodeset.limits for nodeset, _ in site.fit(request)]
        if all(min(one.running_jobs, one.submitted_jobs) < 1 for one in limits):
            raise GpuError(
                "Your limits on jobs leave no room for the workflow beside Snakemake's own batch job and the one that "
                "waits to follow it. `snakemake-gpu doctor` lists them. Give those two another partition or QOS with "
                f"{_RESOURCES_FLAG}, or run Snakemake on the login node."
            )
    site.count_batch_job(None)
