"""`snakemake-gpu cancel`: stops one job or, without JOB, a submitted run and what earlier runs have left."""

import contextlib
import time
from argparse import Namespace

from snakemake_gpu_executor.cli import common
from snakemake_gpu_executor.controller import batch, cleanup
from snakemake_gpu_executor.controller.recovery import Recovery
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.protocol import jsonl
from snakemake_gpu_executor.protocol.messages import CancelJob, Kill
from snakemake_gpu_executor.store.lease import RunLease, Taken
from snakemake_gpu_executor.store.records import (
    PLACED,
    UNDER_WAY,
    AllocationRecord,
    JobRecord,
    Location,
    RunRecord,
)

# Seconds between two checks of whether a cancelled job has stopped.
POLL_INTERVAL = 0.5


def main(arguments: Namespace) -> int:
    if arguments.job:
        return _cancel_job(arguments)
    return _cancel_allocations(arguments)


def _cancel_allocations(arguments: Namespace) -> int:
    """Go through all selected runs. Returns 1 if nothing was cancelled and a run was live or another user's."""
    cancelled = []
    live_runs = []
    lines = []
    has_foreign_run = False
    runs = common.runs(arguments)
    for run in runs:
        if cleanup.is_settled(run):
            continue
        record = common.read(run)
        if record.location is Location.COPY:
            if record.unended():
                original = record.header.directory
                lines.append(f"Run {run.name} is a copy of the one in {original}, so it was left alone.")
            continue
        if record.unended() and not run.is_ours:
            has_foreign_run = True
            lines.append(f"Run {run.name} is another user's, so it was left alone.")
            continue
        # Whoever cancels what a later run has left does not mean to stop a healthy workflow too.
        if run != runs[-1] and batch.will_go_on(record):
            live_runs.append(run.name)
            lines.append(f"Run {run.name} was submitted and goes on. To stop it, add --run {run.name}.")
            continue
        if run.is_ours and (batch_jobs := batch.cancel(record)):
            cancelled += [{"run": run.name, "job_id": job.job_id, "name": job.name} for job in batch_jobs]
            lines.append(f"Stopped the submitted run {run.name}. To go on, submit it again with --rerun-incomplete.")
            if record.has_begun and record.is_cut_short():
                lines.append("Its Snakemake was not running, so run `snakemake --unlock` before that.")
        ended = _end_allocations(record)
        if ended is None:
            live_runs.append(run.name)
            where = f"process {record.holder.pid} on {record.holder.host}"
            lines.append(f"Run {run.name} is live, so it was left alone. To cancel it, interrupt Snakemake ({where}).")
            continue
        for allocation in ended:
            cancelled.append({"run": run.name, "job_id": allocation.job_id, "name": allocation.name})
            lines.append(f"Cancelled allocation {allocation.job_id or allocation.name} of run {run.name}.")

    data = {"cancelled": cancelled, "live_runs": live_runs}
    common.show(lines or ["No allocation is left."], data, arguments.json)
    if not cancelled and (live_runs or has_foreign_run):
        return 1
    return 0


def _end_allocations(record: RunRecord) -> list[AllocationRecord] | None:
    """Claim the run, end its allocations and return them. None means that another process holds the run."""
    if not record.unended():
        return None if record.is_alive() else []
    with contextlib.ExitStack() as stack:
        try:
            stack.callback(RunLease.claim(record).close)
        except Taken:
            return None
        except OSError:
            pass  # A full disk must not keep GPUs from being given back.
        record.refresh()
        return cleanup.cancel_run(record)


def _cancel_job(arguments: Namespace) -> int:
    record, job, is_run_live = common.job_under_way(arguments)
    run = record.folder
    if job.is_placeholder:  # A run knows a cancelled job by its members.
        raise GpuError(f"Job {job.jobid} cannot be cancelled by itself, since its line in {run.journal} is damaged.")
    jsonl.append(run.control, CancelJob(job.members))  # A resume finds the request there too.
    if not is_run_live and job.state in PLACED:
        # No controller passes the request on, so the agent is told directly.
        allocation = run.allocation(job.starts[-1].allocation)
        jsonl.append(allocation.from_user, Kill(job.key))
    job = _wait_until_stopped(record, job, is_run_live=is_run_live)
    if job.state == "succeeded":
        raise GpuError(f"Job {job.jobid}, {job.label}, succeeded before it could be stopped.")
    data = {"run": run.name, "jobid": job.jobid, "rule": job.rule, "wildcards": job.wildcards}
    common.show([f"Cancelled job {job.jobid}, {job.label}. Snakemake counts it as failed."], data, arguments.json)
    return 0


def _wait_until_stopped(record: RunRecord, job: JobRecord, *, is_run_live: bool) -> JobRecord:
    """Return the record of the job's latest attempt once that has stopped. A dead run's waiting job already has."""
    deadline = time.monotonic() + cleanup.CANCEL_TIMEOUT
    unstopped_states = UNDER_WAY if is_run_live else PLACED
    recovery = Recovery(record)
    while job.state in unstopped_states:
        if time.monotonic() > deadline:
            raise GpuError(
                f"Job {job.jobid}, {job.label}, has not stopped yet. `snakemake-gpu status` shows when it has."
            )
        time.sleep(POLL_INTERVAL)
        if common.refresh(record):
            recovery = Recovery(record)
        if not is_run_live:
            recovery.update()
        job = record.latest.get(job.members[0]) or record.jobs[job.key]
    return job
