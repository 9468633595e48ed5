import contextlib
import time
from argparse import Namespace

from snakemake_gpu_executor.cli import common
from snakemake_gpu_executor.controller import housekeeping
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.job import CANCELLED
from snakemake_gpu_executor.protocol import jsonl
from snakemake_gpu_executor.protocol.messages import CancelJob, Kill
from snakemake_gpu_executor.store.lease import RunLease, Taken
from snakemake_gpu_executor.store.records import PLACED, UNDER_WAY, AllocationRecord, Location, RunRecord

POLL = 0.5


def main(arguments: Namespace) -> int:
    return _cancel_job(arguments) if arguments.job else _cancel_allocations(arguments)


def _cancel_allocations(arguments: Namespace) -> int:
    cancelled, live, lines, is_foreign = [], [], [], False
    unsettled = (run for run in common.runs(arguments) if not (run.path / housekeeping.SETTLED).exists())
    for record in map(common.read, unsettled):
        name = record.folder.name
        if record.location is Location.COPY:
            if record.unended():
                lines.append(f"Run {name} is a copy of the one in {record.header.directory}, so it was left alone.")
        elif record.unended() and not record.folder.is_ours:
            is_foreign = True
            lines.append(f"Run {name} is another user's, so it was left alone.")
        elif (ended := _end_allocations(record)) is None:
            live.append(name)
            where = f"process {record.holder.pid} on {record.holder.host}"
            lines.append(f"Run {name} is live, so it was left alone. To cancel it, interrupt Snakemake ({where}).")
        else:
            cancelled += [{"run": name, "job_id": a.job_id, "name": a.name} for a in ended]
            lines += [f"Cancelled allocation {a.job_id or a.name} of run {name}." for a in ended]
    common.show(lines or ["No allocation is left."], {"cancelled": cancelled, "live_runs": live}, arguments.json)
    return 1 if (live or is_foreign) and not cancelled else 0


def _end_allocations(record: RunRecord) -> list[AllocationRecord] | None:
    """None if another process holds the run."""
    if not record.unended():
        return None if record.is_alive() else []
    with contextlib.ExitStack() as held:
        try:
            held.callback(RunLease.claim(record).close)
        except Taken:
            return None
        except OSError:
            pass  # a full disk must not keep GPUs from being given back
        return housekeeping.cancel(RunRecord(record.folder))


def _cancel_job(arguments: Namespace) -> int:
    record, job, is_live = common.job_under_way(arguments)
    run, give_up_at = record.folder, time.monotonic() + housekeeping.CANCEL_TIMEOUT
    jsonl.append(run.control, CancelJob(job.members))  # a resume finds it there too
    if not is_live and job.state in PLACED:
        jsonl.append(run.allocation(job.starts[-1].allocation).from_user, Kill(job.key))
    while job.state in (UNDER_WAY if is_live else PLACED):
        if time.monotonic() > give_up_at:
            raise GpuError(
                f"Job {job.jobid}, {job.label}, has not stopped yet. `snakemake-gpu status` shows when it has."
            )
        time.sleep(POLL)
        record = RunRecord(run)
        if not is_live:
            common.catch_up(record)
        job = record.latest.get(job.members[0]) or record.jobs[job.key]
    if job.state == "succeeded":
        raise GpuError(f"Job {job.jobid}, {job.label}, succeeded before it could be stopped.")
    data = {"run": run.name, "jobid": job.jobid, "rule": job.rule, "wildcards": job.wildcards}
    common.show([f"Job {job.jobid}, {job.label}, has failed: {CANCELLED}."], data, arguments.json)
    return 0
