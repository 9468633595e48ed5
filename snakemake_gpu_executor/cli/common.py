"""Finding a run, and printing: with Rich on a terminal, as plain text in a pipe."""

import functools
import json
import sys
import time
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass

from rich.console import Console, Group, RenderableType
from rich.table import Table as RichTable
from rich.text import Text

from snakemake_gpu_executor.journal.reader import RunRecord
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.units import printable
from snakemake_gpu_executor.protocol.folders import RunFolder, runs_in

STYLES = {"running": "green", "succeeded": "green", "pending": "yellow", "waiting": "yellow", "failed": "red"}


def runs(arguments: Namespace) -> list[RunFolder]:
    """The runs that the arguments mean, oldest first."""
    found = runs_in(arguments.directory)
    if not found:
        raise GpuError(
            f"No run of `snakemake --executor gpu` is recorded in {arguments.directory.absolute()}. "
            "Go to the workflow's directory, or name it with --directory."
        )
    if matching := [run for run in found if run.name.startswith(arguments.run or "")]:
        return matching
    raise GpuError(f"There is no run {arguments.run}. The latest are {', '.join(run.name for run in found[-5:])}.")


def read(run: RunFolder) -> RunRecord:
    record = RunRecord(run)
    if record.left_out:
        _warn_once(record.left_out)
    return record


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
