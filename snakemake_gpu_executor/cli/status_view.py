"""What `snakemake-gpu status` knows of a run, in the form that --json prints.

With --watch this is asked every two seconds on a login node. So each poll reads only what the journal has gained, and
describes only the jobs that are printed and that may have changed.
"""

import time
from typing import Any

from snakemake_gpu_executor.cli import common
from snakemake_gpu_executor.controller import batch
from snakemake_gpu_executor.controller.recovery import recover
from snakemake_gpu_executor.model.scheduling import Phase
from snakemake_gpu_executor.model.shapes import describe_devices
from snakemake_gpu_executor.protocol import gpu_load, job_log, visibility
from snakemake_gpu_executor.protocol.gpu_load import GpuLoad
from snakemake_gpu_executor.store import invocation
from snakemake_gpu_executor.store.batch_log import BatchLog, is_submitted
from snakemake_gpu_executor.store.progress import last_attempts, progress_by_rule
from snakemake_gpu_executor.store.records import PLACED, UNDER_WAY, AllocationRecord, JobRecord, RunRecord
from snakemake_gpu_executor.store.totals import run_totals

# How much of the end of a log is searched for its last line that is not blank.
TAIL_BYTES = 8192

# An allocation or a job, as --json prints it.
Fields = dict[str, Any]


class StatusView:
    """A run at the moment of the last `refresh`."""

    def __init__(self, record: RunRecord) -> None:
        self.record = record
        # The fields of jobs that have ended, which do not depend on the time, with the revision that they describe.
        self._ended_jobs: dict[JobRecord, tuple[int, Fields]] = {}
        self._assess()

    @property
    def is_live(self) -> bool:
        return self.state == "live"

    @property
    def goes_on(self) -> bool:
        return self.state in ("live", "queued")

    def refresh(self) -> None:
        has_grown = common.refresh(self.record)
        if has_grown or self.is_live or time.monotonic() > self._assessed_at + common.SCHEDULER_INTERVAL:
            self._assess()

    def _assess(self) -> None:
        """Find out whether the run is alive and, if it is not, what has become of its allocations and jobs."""
        record = self.record
        self._assessed_at = time.monotonic()
        self._loads: dict[int, dict[str, list[GpuLoad]]] = {}
        self.state, self.now = common.condition(record)
        # A submitted Snakemake outlasts its run by the time that `onsuccess:` or `onerror:` takes.
        self.is_snakemake_ending = self.state == "finished" and batch.will_go_on(record)
        self.batch = _describe_batch_jobs(record, is_queued=self.state == "queued")
        self.orphans: list[int] = []  # The allocations that have outlived the run.
        if not self.is_live:
            self.orphans = sorted(recover(record).alive)
        # Whether the states of placed jobs are up to date. The mailboxes of another release's run cannot be read.
        self.knows_jobs = self.is_live
        if self.state == "queued":
            self.knows_jobs = True
        if self.state == "dead":
            self.now = time.time() if self.orphans else max(self.now, record.last_seen)
            self.knows_jobs = invocation.read(record.folder) is not None
        self.why_jobs_wait = _why_jobs_wait(record)
        self.jobs = last_attempts(record.jobs.values())
        self.rules = progress_by_rule(record, self.jobs)

    def data(self) -> Fields:
        record = self.record
        data = {
            "run": record.folder.name,
            "state": self.state,
            "allocations": [self.allocation_fields(allocation) for allocation in record.allocations.values()],
            "jobs": [self.job_fields(job) for job in record.jobs.values()],
            "totals": run_totals(record, self.now),
            "rules": [rule._asdict() | {"waiting": rule.waiting} for rule in self.rules],
        }
        if self.batch:
            data["batch"] = self.batch
        if self.is_live:
            return {**data, "end": self.expected_end()}
        return data

    def expected_end(self) -> Fields | None:
        forecast = self.record.forecast
        if not forecast:
            return None
        now = time.time()
        return {
            "earliest": max(forecast.earliest, now),
            "latest": max(forecast.latest, now),
            "is_partial": forecast.is_partial,
        }

    def allocation_fields(self, allocation: AllocationRecord) -> Fields:
        is_orphan = allocation.number in self.orphans
        is_gone = not self.is_live and not is_orphan
        if is_gone:
            state = "ended"
        elif is_orphan and self.state == "finished" and allocation.released:
            state = "ending"
        elif is_orphan and not allocation.lingers_until and not self.goes_on:
            state = "orphaned"
        else:
            state = allocation.state
        seconds_left = None
        if allocation.expires and not is_gone and not allocation.ended:
            seconds_left = max(allocation.expires - time.time(), 0)
        fields = {
            "allocation": allocation.number,
            "job_id": allocation.job_id,
            "state": state,
            "request": allocation.description,
            "nodes": allocation.nodes,
            "seconds_left": seconds_left,
            "reason": allocation.reason,
        }
        if allocation.lingers_until and not is_gone:
            fields["lingers_until"] = allocation.lingers_until
        if state == "pending" and allocation.expected_start:
            fields["expected_start"] = allocation.expected_start
        return fields

    def job_fields(self, job: JobRecord) -> Fields:
        if job in self._ended_jobs:
            revision, fields = self._ended_jobs[job]
            if revision == job.revision:
                return fields
        fields = self._describe_job(job)
        if job.state in ("succeeded", "failed") and job.starts:
            self._ended_jobs[job] = (job.revision, fields)
        return fields

    def _describe_job(self, job: JobRecord) -> Fields:
        state = self.job_state(job)
        fields = {
            "jobid": job.jobid,
            "rule": job.rule,
            "wildcards": job.wildcards,
            "label": job.label,
            "attempt": job.attempt,
            "state": state,
            "allocation": None,
            "step": None,
            "devices": (),
            "where": None,
            "seconds": self.now - job.queued,
            "why": self._why(job, state),
        }
        if job.starts and job.state != "waiting":
            start = job.starts[-1]
            fields["allocation"] = start.allocation
            fields["step"] = start.step
            fields["devices"] = start.devices
            fields["where"] = describe_devices(start.devices, start.nodes)
            fields["seconds"] = start.seconds(self.now)
        if job.cause:
            fields["cause"] = job.cause
        if state == "running":
            fields["last_line"] = last_log_line(self.record, job)
            fields["gpu_loads"] = self._gpu_loads(job)
        return fields

    def _gpu_loads(self, job: JobRecord) -> list[Fields]:
        number = job.starts[-1].allocation
        if number not in self._loads:
            self._loads[number] = gpu_load.read_loads(self.record.folder.allocation(number))
        return [
            {"device": load.device, "percent": load.percent, "used_mb": load.used_mb, "total_mb": load.total_mb}
            for load in self._loads[number].get(job.key, ())
        ]

    def job_state(self, job: JobRecord) -> str:
        """Return the state to show. Once the run is over, no job waits any more."""
        if self.goes_on or job.state not in UNDER_WAY:
            return job.state
        if job.state in PLACED:
            return job.state if self.knows_jobs else "unknown"
        if job.starts and job.starts[-1].began:
            return "interrupted"
        return "not started"

    def _why(self, job: JobRecord, shown_state: str) -> str:
        if shown_state == "waiting":
            return self.why_jobs_wait
        if shown_state in ("unknown", "not started"):
            return "the run ended first"
        return job.message


def _describe_batch_jobs(record: RunRecord, *, is_queued: bool) -> Fields | None:
    """Describe where a submitted run's Snakemake is. The scheduler is asked only while none is running."""
    if not is_submitted(record.folder):
        return None
    log = BatchLog(record.folder)
    if log.outcome and record.session > log.outcome.session:
        return None
    latest = log.queued.get(max(log.began, default=1))
    fields: Fields = {
        "job_id": latest.job_id if latest else None,
        "outcome": log.outcome.state if log.outcome else None,
        "message": log.outcome.message if log.outcome else None,
    }
    statuses = list(batch.live_jobs(record).values()) if is_queued else []
    if statuses and all(status.phase is not Phase.RUNNING for status in statuses):
        status = next((status for status in statuses if status.phase is Phase.PENDING), statuses[0])
        fields["job_id"] = status.job_id
        fields["reason"] = status.reason
        fields["expected_start"] = None if status.starts_in is None else time.time() + status.starts_in
    return fields


def _why_jobs_wait(record: RunRecord) -> str:
    """Return one reason for all waiting jobs: a pending allocation, or else the one that the run has recorded."""
    for allocation in record.allocations.values():
        if allocation.state == "pending":
            name = record.shown_id(allocation.number) or allocation.name
            reason = f" ({allocation.reason})" if allocation.reason else ""
            return f"allocation {name} is pending{reason}"
    # A recorded reason is over once a later request has been accepted.
    accepted = [allocation.requested for allocation in record.allocations.values() if allocation.job_id]
    if record.wait_reasons and record.wait_reasons[-1].time > max(accepted, default=0.0) - 1:
        return record.wait_reasons[-1].text
    if not record.unended():
        return "an allocation is about to be requested"
    return "the run's allocations are full"


def last_log_line(record: RunRecord, job: JobRecord) -> str:
    """Return the last line of whichever of the job's logs was written last. A progress bar's last state is a line."""
    own_log = str(record.folder.path / job.starts[-1].log)
    rule_logs = [str(record.folder.workdir / log) for log in job.rule_logs]
    written_at = visibility.stamps([own_log, *rule_logs])
    # Of two logs with the same time, the rule's comes first.
    latest_first = sorted(written_at, key=lambda path: (written_at[path], path != own_log), reverse=True)
    for path in latest_first:
        try:
            tail = visibility.read_tail(path, TAIL_BYTES)
        except OSError:
            continue
        if path == own_log:
            tail = job_log.own_output(tail)
        for line in reversed(tail.splitlines()):
            if line.strip():
                return line.strip()
    return ""
