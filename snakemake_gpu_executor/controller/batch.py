"""Submits, finds and cancels the batch jobs in which `snakemake-gpu submit` runs Snakemake.

batch_job.py is the program that runs in each of them.
"""

import base64
import contextlib
import json
import os
import shlex
import sys
import time
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from snakemake_gpu_executor.controller.recovery import scheduler_of
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.scheduling import AllocationSpec, Phase, Status, SubmitFailure
from snakemake_gpu_executor.protocol import jsonl, versioned
from snakemake_gpu_executor.protocol.paths import AllocationFolder, RunFolder, safe_name
from snakemake_gpu_executor.schedulers import registry
from snakemake_gpu_executor.schedulers.commands import Unavailable
from snakemake_gpu_executor.schedulers.scheduler import JobRef, Scheduler, Submission, SubmitError
from snakemake_gpu_executor.schedulers.settings import SchedulerSettings
from snakemake_gpu_executor.store.batch_log import BatchLog, OutcomeEntry, QueuedEntry, is_submitted
from snakemake_gpu_executor.store.records import Location, RunRecord

# This variable carries the environment of `snakemake-gpu submit` into a batch job. A site adds variables to each job,
# such as a TMPDIR that ends with it, and Snakemake would pass those on to allocations that outlast the batch job.
_ENVIRONMENT = "SNAKEMAKE_GPU_SUBMITTED_ENVIRONMENT"
# Linux starts no program with a variable that is longer than about this.
MAX_VARIABLE_LENGTH = 130_000

# A request is tried in at most so many of the forms that the site's refusals suggest.
MAX_FORMS = 4

# The job that has the scheduler send mail asks for these seconds.
MAIL_JOB_TIME = 120.0

# `cancel` gives Snakemake these seconds to cancel its jobs and unlock the directory, and looks at this interval.
STOP_TIMEOUT = 30.0
STOP_POLL_INTERVAL = 0.5


class BatchConfig(msgspec.Struct, frozen=True):
    """What each batch job must know to run Snakemake and to submit its successor."""

    settings: dict[str, Any]  # These are the fields of `SchedulerSettings`.
    spec: AllocationSpec
    keeps_changed: bool

    def write(self, run: RunFolder) -> None:
        versioned.write_private(run.batch_config, self)

    @staticmethod
    def read(run: RunFolder) -> "BatchConfig":
        config = versioned.read_private(run.batch_config, BatchConfig)
        if not config:
            raise GpuError(f"{run.batch_config} is damaged, or the plugin was upgraded after the run was submitted.")
        return config


def submitted_environment() -> dict[str, str]:
    """In a batch job, return the environment that `snakemake-gpu submit` had."""
    return dict(json.loads(zlib.decompress(base64.b64decode(os.environ[_ENVIRONMENT]))))


class BatchSubmitter:
    def __init__(self, run: RunFolder, config: BatchConfig, environ: Mapping[str, str]) -> None:
        self._run = run
        self._spec = config.spec
        self._settings = SchedulerSettings(**config.settings)
        self.backend = registry.choose(self._settings).backend
        self.scheduler = self.backend.client()
        packed = base64.b64encode(zlib.compress(json.dumps(dict(environ)).encode())).decode()
        if len(packed) > MAX_VARIABLE_LENGTH:
            raise GpuError("Your environment is too large to be passed to a batch job. Unset its longest variables.")
        self._environ = {**environ, _ENVIRONMENT: packed}

    def submit(self, log: BatchLog, number: int, after_job_id: str | None = None) -> JobRef:
        """Submit a batch job, unless an earlier try has gone through after all. Raises `GpuError`."""
        job = JobRef(self._name(f"main{number}"), None, self._spec.options.cluster)
        found = self.scheduler.status([job]).get(job.name) if number in log.queued else None
        if found and found.phase is not Phase.ENDED:
            job_id = found.job_id
        else:
            log.add(QueuedEntry(number, job.name))
            program = [sys.executable, "-P", "-m", f"{__package__}.batch_job", str(self._run.path), str(number)]
            lines = [f"exec >>{shlex.quote(str(self._run.snakemake_log))} 2>&1 || exit", f"exec {shlex.join(program)}"]
            options = self.scheduler.options_to_follow(after_job_id) if after_job_id else ()
            job_id = self._send(job.name, self._run.batch_job(str(number)), lines, _with_options(self._spec, options))
        log.add(QueuedEntry(number, job.name, job_id))
        return job._replace(job_id=job_id)

    def send_mail(self, outcome: OutcomeEntry) -> None:
        """Submit a job of a moment whose name gives the outcome, since only the scheduler is sure to deliver mail."""
        if not self._settings.submit_mail:
            return
        name = self._name(f"{safe_name(self._run.workdir.name)}-{outcome.state}")
        lines = [f"echo {shlex.quote(outcome.message)}", f"exit {0 if outcome.state == 'succeeded' else 1}"]
        spec = _with_options(self._spec, self.scheduler.options_for_mail(self._settings.submit_mail))
        self._send(name, self._run.batch_job("mail"), lines, replace(spec, walltime=min(MAIL_JOB_TIME, spec.walltime)))

    def _name(self, ending: str) -> str:
        return f"{safe_name(self._settings.job_name_prefix)}-{self._run.name}-{ending}"

    def _send(self, name: str, folder: AllocationFolder, lines: list[str], spec: AllocationSpec) -> str:
        folder.path.mkdir(mode=0o700, exist_ok=True)
        folder.script.write_text("\n".join(["#!/bin/bash", *lines, ""]))
        jsonl.append(folder.log)
        for _ in range(MAX_FORMS):
            submission = Submission(name, spec, folder, self._environ, self.scheduler.spelling(spec))
            try:
                return self.scheduler.submit(submission)
            except SubmitError as error:
                refusal = self.scheduler.negotiate(submission, spec, error.refusal)
            if refusal.failure is not SubmitFailure.MISSPELLED:
                break
        raise SubmitError(refusal)


def _with_options(spec: AllocationSpec, options: Sequence[str]) -> AllocationSpec:
    return replace(spec, options=replace(spec.options, extra=(*spec.options.extra, *options)))


def job_ref(log: BatchLog, number: int) -> JobRef:
    return JobRef(log.queued[number].name, log.queued[number].job_id, log.cluster)


def live_jobs(record: RunRecord) -> dict[JobRef, Status]:
    """Return the run's batch jobs that run or wait, oldest first. A copy of a project has none."""
    if not is_submitted(record.folder) or record.location is Location.COPY:
        return {}
    log = BatchLog(record.folder)
    # A batch job ends when its successor starts, and that one then submits the next.
    jobs = [job_ref(log, number) for number in sorted(log.queued)[-3:]]
    if record.location is Location.MOVED:  # On another cluster the ids are other jobs'.
        jobs = [job._replace(job_id=None) for job in jobs]
    statuses = scheduler_of(record).status(jobs) if jobs else {}
    return {job: statuses[job.name] for job in jobs if job.name in statuses and statuses[job.name].phase != Phase.ENDED}


def will_go_on(record: RunRecord) -> bool:
    """Return whether a batch job runs the run's Snakemake, or is going to."""
    if not is_submitted(record.folder) or BatchLog(record.folder).outcome:
        return False
    return bool(live_jobs(record))


def cancel(record: RunRecord) -> list[JobRef]:
    """Stop a submitted run as Ctrl-C would, and return its batch jobs once they have ended."""
    jobs = list(live_jobs(record))
    if not jobs:
        return []
    log = BatchLog(record.folder)
    if not log.outcome:
        log.conclude(OutcomeEntry("cancelled", "You have cancelled the workflow."))
    scheduler = scheduler_of(record)
    _cancel_pending(scheduler, record)
    give_up_at = time.monotonic() + STOP_TIMEOUT
    # Snakemake holds its lock on the directory for a moment after the run has finished.
    while record.holder_lives() and (not record.finished or record.holds_lock) and time.monotonic() < give_up_at:
        time.sleep(STOP_POLL_INTERVAL)
        record.refresh()
    scheduler.cancel(list(live_jobs(record)))
    give_up_at = time.monotonic() + STOP_TIMEOUT
    while live_jobs(record) and time.monotonic() < give_up_at:
        time.sleep(2 * STOP_POLL_INTERVAL)
    record.refresh()
    return jobs


def _cancel_pending(scheduler: Scheduler, record: RunRecord) -> None:
    with contextlib.suppress(Unavailable):  # A batch job that starts now finds the outcome, and ends.
        scheduler.cancel([job for job, status in live_jobs(record).items() if status.phase is Phase.PENDING])
