"""`snakemake-gpu status`: a run's allocations and jobs, as tables or as JSON.

With --watch this runs every two seconds on a login node. So each poll reads only what the journal has gained, and
describes only the jobs that it prints and that may have changed.
"""

import contextlib
import json
import re
import sys
import time
from argparse import Namespace
from typing import Any

import msgspec
from rich.live import Live

from snakemake_gpu_executor.cli import common
from snakemake_gpu_executor.cli.common import Block, Table
from snakemake_gpu_executor.controller.cleanup import next_steps
from snakemake_gpu_executor.controller.recovery import recover
from snakemake_gpu_executor.model.shapes import describe_devices
from snakemake_gpu_executor.model.units import format_duration, format_moment, plural
from snakemake_gpu_executor.protocol import visibility
from snakemake_gpu_executor.store import invocation
from snakemake_gpu_executor.store.records import PLACED, UNDER_WAY, AllocationRecord, JobRecord, RunRecord
from snakemake_gpu_executor.store.totals import run_summary, run_totals

# Seconds between two polls with --watch.
POLL_INTERVAL = 2.0

# How many jobs the table lists without --all, besides those that run.
MAX_ROWS = 40

# How many characters of a job's last log line the table shows.
MAX_LINE_WIDTH = 100

# How much of the end of a log is searched for its last line that is not blank.
TAIL_BYTES = 8192
TAIL_LINES = 25

# The start of the last line that Snakemake writes to a job's log before the job's own output.
SNAKEMAKES_LAST_LINE = "    resources: "

ALLOCATION_COLUMNS = ("allocation", "state", "nodes", "time left", "request", "reason")
JOB_COLUMNS = ("job", "rule", "state", "allocation", "where", "time", "why, or last log line")

# An allocation or a job, as --json prints it.
Fields = dict[str, Any]


def main(arguments: Namespace) -> int:
    view = StatusView(common.read(common.runs(arguments)[-1]))
    if arguments.watch and sys.stdout.isatty() and not arguments.json:
        _watch_in_place(view, show_all=arguments.all)
        return 0
    _print(view, arguments)
    while arguments.watch and view.is_live:
        time.sleep(POLL_INTERVAL)
        view.refresh()
        if not arguments.json:
            print()
        _print(view, arguments)
    return 0


def _print(view: "StatusView", arguments: Namespace) -> None:
    if arguments.json:
        print(_json_text(view.data()), flush=True)
    else:
        common.show(view.blocks(show_all=arguments.all), data=None, as_json=False)


def _watch_in_place(view: "StatusView", *, show_all: bool) -> None:
    with Live(common.renderable(view.blocks(show_all=show_all)), auto_refresh=False) as live:
        while view.is_live:
            time.sleep(POLL_INTERVAL)
            view.refresh()
            live.update(common.renderable(view.blocks(show_all=show_all)), refresh=True)


def _json_text(data: object) -> str:
    """Return JSON in the layout of `json.dumps`, which is itself too slow to poll a run of 20,000 jobs with."""
    with contextlib.suppress(UnicodeEncodeError):  # msgspec refuses a file name that is not UTF-8.
        text = msgspec.json.format(msgspec.json.encode(data), indent=0).decode()
        if text.isascii():
            return text
        return re.sub(r"[^\0-\x7f]+", lambda match: json.dumps(match[0]).strip('"'), text)
    return json.dumps(data)


class StatusView:
    """A run at the moment of the last `refresh`."""

    def __init__(self, record: RunRecord) -> None:
        self._record = record
        # The fields of jobs that have ended, which do not depend on the time, with the revision that they describe.
        self._ended_jobs: dict[JobRecord, tuple[int, Fields]] = {}
        self._assess()

    @property
    def is_live(self) -> bool:
        return self._state == "live"

    def refresh(self) -> None:
        common.refresh(self._record)
        self._assess()

    def _assess(self) -> None:
        """Find out whether the run is alive and, if it is not, what has become of its allocations and jobs."""
        record = self._record
        self._state, self._now = common.condition(record)
        self._orphans: list[int] = []  # The allocations that have outlived the run.
        if not self.is_live:
            self._orphans = sorted(recover(record).alive)
        # Whether the states of placed jobs are up to date. The mailboxes of another release's run cannot be read.
        self._knows_jobs = self.is_live
        if self._state == "dead":
            self._now = time.time() if self._orphans else max(self._now, record.last_seen)
            self._knows_jobs = invocation.read(record.folder) is not None
        self._why_jobs_wait = _why_jobs_wait(record)

    # As JSON

    def data(self) -> Fields:
        record = self._record
        data = {
            "run": record.folder.name,
            "state": self._state,
            "allocations": [self._allocation_fields(allocation) for allocation in record.allocations.values()],
            "jobs": [self._cached_job_fields(job) for job in record.jobs.values()],
            "totals": run_totals(record, self._now),
        }
        if self.is_live:
            return {**data, "end": self._expected_end()}
        return data

    def _expected_end(self) -> Fields | None:
        forecast = self._record.forecast
        if not forecast:
            return None
        now = time.time()
        return {
            "earliest": max(forecast.earliest, now),
            "latest": max(forecast.latest, now),
            "is_partial": forecast.is_partial,
        }

    def _allocation_fields(self, allocation: AllocationRecord) -> Fields:
        is_orphan = allocation.number in self._orphans
        is_gone = not self.is_live and not is_orphan
        if is_gone:
            state = "ended"
        elif is_orphan and not allocation.lingers_until:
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
        return fields

    def _cached_job_fields(self, job: JobRecord) -> Fields:
        if job in self._ended_jobs:
            revision, fields = self._ended_jobs[job]
            if revision == job.revision:
                return fields
        fields = self._job_fields(job)
        if job.state in ("succeeded", "failed") and job.starts:
            self._ended_jobs[job] = (job.revision, fields)
        return fields

    def _job_fields(self, job: JobRecord) -> Fields:
        state = self._job_state(job)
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
            "seconds": self._now - job.queued,
            "why": self._why(job, state),
        }
        if job.starts and job.state != "waiting":
            start = job.starts[-1]
            fields["allocation"] = start.allocation
            fields["step"] = start.step
            fields["devices"] = start.devices
            fields["where"] = describe_devices(start.devices, start.nodes)
            fields["seconds"] = start.seconds(self._now)
        if job.cause:
            fields["cause"] = job.cause
        if state == "running":
            fields["last_line"] = _last_log_line(self._record, job)
        return fields

    def _job_state(self, job: JobRecord) -> str:
        """Return the state to show. Once the run is over, no job waits any more."""
        if self._state == "live" or job.state not in UNDER_WAY:
            return job.state
        if job.state in PLACED:
            return job.state if self._knows_jobs else "unknown"
        if job.starts and job.starts[-1].began:
            return "interrupted"
        return "not started"

    def _why(self, job: JobRecord, shown_state: str) -> str:
        if shown_state == "waiting":
            return self._why_jobs_wait
        if shown_state in ("unknown", "not started"):
            return "the run ended first"
        return job.message

    # As text

    def blocks(self, *, show_all: bool) -> list[Block]:
        record = self._record
        allocations = [self._allocation_fields(allocation) for allocation in record.allocations.values()]
        blocks: list[Block] = [f"Run {record.folder.name} ({record.header.backend}) is {self._state}."]
        blocks += run_summary(record, self._now)
        if self.is_live and (end := self._expected_end()):
            blocks.append(self._describe_end(end))
        if leftovers := self._describe_leftovers(allocations):
            blocks.append(leftovers)

        if not self.is_live and len(record.jobs) <= MAX_ROWS:
            show_all = True
        if not show_all:
            allocations = [fields for fields in allocations if fields["state"] != "ended"]
        blocks.append(Table(ALLOCATION_COLUMNS, [self._allocation_row(fields) for fields in allocations]))
        blocks += self._job_table(show_all=show_all)
        return blocks

    def _describe_end(self, end: Fields) -> str:
        earliest = format_duration(end["earliest"] - self._now)
        latest = format_duration(end["latest"] - self._now)
        text = f"Estimated end: in {earliest} to {latest}, by {format_moment(end['latest'])}."
        if end["is_partial"]:
            text += " Further jobs are not known yet, or too far ahead, so it may end later."
        return text

    def _describe_leftovers(self, allocations: list[Fields]) -> str | None:
        """Return a line about the allocations that outlive the run, and what the user can do about them."""
        if self._state == "dead":
            left = f"{plural(len(self._orphans), 'allocation')} left"
            if self._knows_jobs:
                running = [job for job in self._record.jobs.values() if job.state in PLACED]
                left += f", with {plural(len(running), 'job')} running"
            return f"It has {left}. {next_steps(self._record)}"
        lingers_until = max((fields.get("lingers_until", 0) for fields in allocations), default=0)
        if lingers_until:
            return f"It holds allocations until {format_moment(lingers_until)}. `snakemake-gpu cancel` gives them back."
        if self._orphans:
            return "It left allocations behind. `snakemake-gpu cancel` removes them."
        return None

    def _job_table(self, *, show_all: bool) -> list[Block]:
        """Return the table of jobs, with the waiting ones last, and a line that counts the jobs that did not fit."""
        listed = []
        waiting = []
        max_rows = MAX_ROWS
        for job in self._record.jobs.values():
            state = self._job_state(job)
            if state == "waiting":
                waiting.append(job)
            elif show_all or state not in ("succeeded", "withdrawn"):
                listed.append(job)
            if state == "running":
                max_rows += 1
        listed += waiting
        shown = listed if show_all else listed[:max_rows]
        blocks: list[Block] = [Table(JOB_COLUMNS, [self._job_row(self._cached_job_fields(job)) for job in shown])]
        if len(shown) < len(listed):
            blocks.append(f"… and {len(listed) - len(shown)} more; --all lists them.")
        return blocks

    def _allocation_row(self, fields: Fields) -> list[object]:
        time_left = fields["seconds_left"]
        if time_left:
            time_left = format_duration(time_left)
        return [
            self._record.shown_id(fields["allocation"]),
            fields["state"],
            ",".join(fields["nodes"]),
            time_left,
            fields["request"],
            fields["reason"],
        ]

    def _job_row(self, fields: Fields) -> list[object]:
        allocation = fields["allocation"]
        last_line = fields.get("last_line", "")
        return [
            fields["jobid"],
            fields["label"],
            fields["state"],
            self._record.shown_id(allocation) if allocation else None,
            fields["where"],
            format_duration(fields["seconds"]),
            fields["why"] or last_line[:MAX_LINE_WIDTH],
        ]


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
    return "no share is free"


def _last_log_line(record: RunRecord, job: JobRecord) -> str:
    """Return the last line of whichever of the job's logs was written last. A progress bar's last state is a line."""
    own_log = str(record.folder.path / job.starts[-1].log)
    rule_logs = [str(record.folder.workdir / log) for log in job.rule_logs]
    written_at = visibility.stamps([own_log, *rule_logs])
    # Of two logs with the same time, the rule's comes first.
    latest_first = sorted(written_at, key=lambda path: (written_at[path], path != own_log), reverse=True)
    for path in latest_first:
        try:
            tail = visibility.read_tail(path, TAIL_BYTES).splitlines()[-TAIL_LINES:]
        except OSError:
            continue
        for line in reversed(tail):
            if line.strip():
                return "" if line.startswith(SNAKEMAKES_LAST_LINE) else line.strip()
    return ""
