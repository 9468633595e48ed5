"""Finding a run, and printing: with Rich on a terminal, as plain text in a pipe."""

import contextlib
import functools
import json
import sys
import time
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console, Group, RenderableType
from rich.table import Table as RichTable
from rich.text import Text

from snakemake_gpu_executor.controller import housekeeping
from snakemake_gpu_executor.controller.aftermath import Aftermath
from snakemake_gpu_executor.controller.jobs import last_lines
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.units import printable
from snakemake_gpu_executor.protocol import visibility
from snakemake_gpu_executor.protocol.paths import RunFolder, runs_in
from snakemake_gpu_executor.store import invocation, lease
from snakemake_gpu_executor.store.records import UNDER_WAY, JobRecord, RunRecord

SNAKEMAKES_LAST_LINE = "    resources: "  # before a job's own
STYLES = {"running": "green", "succeeded": "green", "pending": "yellow", "waiting": "yellow", "failed": "red"}


def runs(arguments: Namespace) -> list[RunFolder]:
    """The runs that the arguments mean, oldest first."""
    found = runs_in(arguments.directory)
    if not found:
        raise GpuError(
            f"No run of `snakemake --executor gpu` is recorded in {arguments.directory.absolute()}. "
            "Go to the workflow's directory, or name it with --directory. Another user's runs are closed to you."
        )
    if matching := [run for run in found if run.name.startswith(arguments.run or "")]:
        return matching
    raise GpuError(f"There is no run {arguments.run}. The latest are {', '.join(run.name for run in found[-5:])}.")


def read(run: RunFolder) -> RunRecord:
    record = RunRecord(run)
    if record.left_out:
        _warn_once(record.left_out)
    return record


def find_job(arguments: Namespace) -> tuple[RunRecord, JobRecord]:
    """The latest attempt, in the latest run that has such a job."""
    name, *pairs = arguments.job
    for run in reversed(runs(arguments)):
        record = read(run)
        matches = {
            job.members or job.jobid: job
            for job in record.jobs.values()
            if name in (job.jobid, job.rule) and all(_has_wildcard(job, pair) for pair in pairs)
        }
        if len(matches) > 1:
            some = "; ".join(f"{job.jobid}: {job.label}" for job in list(matches.values())[:10])
            raise GpuError(f"{len(matches)} jobs match. Add wildcards as name=value, or give a job id. {some}")
        if matches:
            return record, matches.popitem()[1]
    raise GpuError(
        f"No job matches {' '.join(arguments.job)}. `snakemake-gpu status --all` lists those that Snakemake has "
        "handed over, which it does once they are ready and within --jobs."
    )


def _has_wildcard(job: JobRecord, word: str) -> bool:
    return any(word in (value, f"{name}={value}") for name, value in job.wildcards.items())


def job_under_way(arguments: Namespace) -> tuple[RunRecord, JobRecord, bool]:
    """One to act on, and whether its run is live."""
    record, job = find_job(arguments)
    lease.check_owner(record.folder)
    lease.check_location(record)
    if not (is_live := record.is_alive()):
        catch_up(record)
    if job.state not in UNDER_WAY or record.finished:
        raise GpuError(
            f"Job {job.jobid}, {job.label}, neither runs nor waits. `snakemake-gpu status` lists those that do."
        )
    if not invocation.read(record.folder):
        raise GpuError(
            f"Run {record.folder.name} was started by another release, which takes no orders for single jobs."
        )
    return record, job, is_live


def catch_up(record: RunRecord) -> list[int]:
    """Adds what has happened since the run stopped writing its journal. Returns the allocations that are left."""
    left = [allocation.number for allocation in housekeeping.survivors(record)]
    Aftermath(record).catch_up(left)
    return left


def last_line(record: RunRecord, job: JobRecord) -> str:
    """Of whichever of its logs was written last. A progress bar's last state counts as a line."""
    logs = [record.folder.path / job.starts[-1].log, *(record.folder.workdir / log for log in job.rule_logs)]
    stamps = visibility.stamps(map(str, logs))
    for path in sorted(stamps, key=lambda path: (stamps[path], path != str(logs[0])), reverse=True):
        with contextlib.suppress(OSError):
            if lines := [line for line in last_lines(Path(path)) if line.strip()]:
                return "" if lines[-1].startswith(SNAKEMAKES_LAST_LINE) else lines[-1].strip()
    return ""


@functools.cache
def _warn_once(text: str) -> None:
    print(f"snakemake-gpu: {text}", file=sys.stderr)


def condition(record: RunRecord) -> tuple[str, float]:
    """`live`, `finished` or `dead`, and the time up to which the journal speaks."""
    if record.is_alive():
        return "live", time.time()
    return ("finished", record.finished) if record.finished else ("dead", record.died_at())


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]

    def cells(self) -> list[list[str]]:
        return [["-" if cell in (None, "") else printable(str(cell)) for cell in row] for row in self.rows]

    def plain(self) -> str:
        lines = [[column.upper() for column in self.columns], *self.cells()]
        widths = [max(len(line[index]) for line in lines) for index in range(len(self.columns))]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)

    def rich(self) -> RichTable:
        table = RichTable(*self.columns, box=None, pad_edge=False)
        for column in table.columns:
            column.overflow = "fold"
        for row in self.cells():
            table.add_row(*(Text(cell, style=STYLES.get(cell, "")) for cell in row))  # Text is never markup
        return table


Block = str | Table


def _shown(blocks: Sequence[Block]) -> list[Block]:
    return [block for block in blocks if isinstance(block, str) or block.rows]


def renderable(blocks: Sequence[Block]) -> RenderableType:
    return Group(*(Text(block) if isinstance(block, str) else Group("", block.rich()) for block in _shown(blocks)))


def show(blocks: Sequence[Block], data: object, as_json: bool) -> None:
    if as_json:
        print(json.dumps(data), flush=True)
    elif sys.stdout.isatty():
        Console().print(renderable(blocks), soft_wrap=all(isinstance(block, str) for block in blocks))
    else:
        print(*(block if isinstance(block, str) else f"\n{block.plain()}" for block in _shown(blocks)), sep="\n")
        sys.stdout.flush()
