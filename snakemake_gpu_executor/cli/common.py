"""What the commands share: finding a run or a job, and printing."""

import difflib
import functools
import json
import sys
import time
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from snakemake_gpu_executor.controller import batch
from snakemake_gpu_executor.controller.recovery import recover
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.units import printable
from snakemake_gpu_executor.protocol.paths import RunFolder, runs_in
from snakemake_gpu_executor.store import invocation, lease
from snakemake_gpu_executor.store.records import UNDER_WAY, JobRecord, RunRecord

# How many runs an error suggests, and how many jobs it lists when several match.
MAX_RUNS_NAMED = 5
MAX_JOBS_NAMED = 10

# A command that follows a run without a Snakemake asks the scheduler at most once in so many seconds.
SCHEDULER_INTERVAL = 15.0

WHEN_A_RUN_APPEARS = "A new run appears once Snakemake has built its DAG."

# The colours of table cells on a terminal, by their text.
STYLES = {
    "running": "green",
    "succeeded": "green",
    "pending": "yellow",
    "waiting": "yellow",
    "failed": "red",
}


# Runs and jobs


def runs(arguments: Namespace) -> list[RunFolder]:
    """Return the runs that --directory and --run select, oldest first. There is at least one."""
    found = runs_in(arguments.directory)
    if not found:
        raise GpuError(
            f"No run of `snakemake --executor gpu` is recorded in {arguments.directory.absolute()} yet. "
            f"{WHEN_A_RUN_APPEARS} If the workflow is elsewhere, name its directory with --directory. "
            "Another user's runs are closed to you."
        )
    matching = [run for run in found if run.name.startswith(arguments.run or "")]
    if not matching:
        latest = ", ".join(run.name for run in found[-MAX_RUNS_NAMED:])
        raise GpuError(f"There is no run {arguments.run}. The latest are {latest}.")
    return matching


def read(run: RunFolder) -> RunRecord:
    """Read a run's journal, and tell the user if lines were left out."""
    record = RunRecord(run)
    _warn_once(record.left_out)
    return record


def refresh(record: RunRecord) -> bool:
    """Read what the journal has gained in the same way, and return whether entries came."""
    has_grown = record.refresh()
    _warn_once(record.left_out)
    return has_grown


@functools.cache
def _warn_once(text: str | None) -> None:
    if text:
        print(f"snakemake-gpu: {text}", file=sys.stderr)


class RunCondition(NamedTuple):
    state: str  # "live", "finished", "dead", or "queued" while a batch job is yet to go on with it.
    as_of: float  # The Unix time up to which the journal describes the run.


def condition(record: RunRecord) -> RunCondition:
    if record.is_alive():
        return RunCondition("live", time.time())
    if record.finished:
        return RunCondition("finished", record.finished)
    if batch.will_go_on(record):
        return RunCondition("queued", time.time())
    if not record.has_begun:
        return RunCondition("finished", record.header.time)
    return RunCondition("dead", record.died_at())


def find_job(arguments: Namespace) -> tuple[RunRecord, JobRecord]:
    """Return the latest attempt of the job that the arguments name, in the latest run that has such a job."""
    name, *wildcards = arguments.job
    rules: set[str] = set()
    for run in reversed(runs(arguments)):
        record = read(run)
        matches = _matching_jobs(record, name, wildcards)
        if len(matches) > 1 and all(job.jobid == name for job in matches):
            # Each Snakemake of a resumed run numbers the jobs anew, and `status` shows those that are under way.
            matches = [job for job in matches if job.state in UNDER_WAY] or matches
        if len(matches) > 1:
            some = "; ".join(f"{job.jobid}: {job.label}" for job in matches[:MAX_JOBS_NAMED])
            raise GpuError(f"{len(matches)} jobs match. Add wildcards as name=value, or give a job id. {some}")
        if matches:
            return record, matches[0]
        rules.update(job.rule for job in record.jobs.values())
    similar = difflib.get_close_matches(name, rules, n=1) if name not in rules else []
    if similar:
        raise GpuError(f"No job of a rule {name} is recorded. Did you mean {similar[0]}?")
    raise GpuError(
        f"No job matches {' '.join(arguments.job)}. `snakemake-gpu status --all` lists them. A job is known only once "
        "its inputs exist and --jobs has room for it."
    )


def _matching_jobs(record: RunRecord, name: str, wildcards: Sequence[str]) -> list[JobRecord]:
    """Return the latest attempt of each job that has `name` as its id or rule, and has all the wildcards."""
    latest_attempts: dict[object, JobRecord] = {}
    for job in record.jobs.values():
        if name in (job.jobid, job.rule) and all(_has_wildcard(job, word) for word in wildcards):
            # The first release's journals give no members.
            latest_attempts[job.members or job.jobid] = job
    return list(latest_attempts.values())


def _has_wildcard(job: JobRecord, word: str) -> bool:
    """Return whether the word is one of the job's wildcards, as `name=value` or as the value alone."""
    return any(word in (value, f"{name}={value}") for name, value in job.wildcards.items())


class JobUnderWay(NamedTuple):
    record: RunRecord
    job: JobRecord
    is_run_live: bool


def job_under_way(arguments: Namespace) -> JobUnderWay:
    """Return the job that the arguments name, or raise an error if this process cannot act on that job."""
    record, job = find_job(arguments)
    lease.check_owner(record.folder)
    lease.check_location(record)
    is_run_live = record.is_alive()
    if not is_run_live:
        recover(record)
    if job.state not in UNDER_WAY or record.finished:
        raise GpuError(
            f"Job {job.jobid}, {job.label}, neither runs nor waits. `snakemake-gpu status` lists those that do."
        )
    if not invocation.read(record.folder):
        raise GpuError(
            f"Run {record.folder.name} was started by another release, which takes no orders for single jobs."
        )
    return JobUnderWay(record, job, is_run_live)


# Printing: with Rich on a terminal, and as plain text in a pipe


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]

    def cells(self) -> list[list[str]]:
        return [[_cell_text(cell) for cell in row] for row in self.rows]

    def plain(self) -> str:
        """Return the table as text, with its columns aligned by spaces."""
        heading = [column.upper() for column in self.columns]
        rows = [heading, *self.cells()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join(lines)

    def rich(self) -> RichTable:
        table = RichTable(*map(str.upper, self.columns), box=None, pad_edge=False)
        for column in table.columns:
            column.overflow = "fold"
        for row in self.cells():
            # Rich would read markup in a string, but never in a Text.
            cells = [Text(cell, style=STYLES.get(cell, "")) for cell in row]
            table.add_row(*cells)
        return table


def _cell_text(cell: object) -> str:
    return "-" if cell in (None, "") else printable(str(cell))


# A line of text or a table. A table gets an empty line before it, and is left out if it has no rows.
Block = str | Table


def _plain_text(blocks: Sequence[Block]) -> str:
    parts = []
    for block in blocks:
        if isinstance(block, str):
            parts.append(block)
        elif block.rows:
            parts.append(f"\n{block.plain()}")
    return "\n".join(parts)


def show(blocks: Sequence[Block], data: object, as_json: bool) -> None:
    """Print the data as one line of JSON, or else the blocks."""
    if as_json:
        print(json.dumps(data), flush=True)
    elif sys.stdout.isatty():
        console = Console()
        for block in blocks:
            if isinstance(block, str):  # The terminal wraps a long line, so that a command in it can be copied.
                console.print(Text(block), soft_wrap=True)
            elif block.rows:
                console.print("", block.rich())
    else:
        print(_plain_text(blocks), flush=True)
