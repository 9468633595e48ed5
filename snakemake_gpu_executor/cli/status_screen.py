"""Lays out `snakemake-gpu status`: progress, what needs attention, the jobs that run, and allocations.

A *section* is a run of items, each of one or more lines. Where the screen is too short, the longest sections give way.
"""

import itertools
import math
import shlex
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from snakemake_gpu_executor.cli.common import STYLES
from snakemake_gpu_executor.cli.status_view import Fields, StatusView, last_log_line
from snakemake_gpu_executor.controller.cleanup import next_steps
from snakemake_gpu_executor.model.units import format_duration, format_moment, plural, printable
from snakemake_gpu_executor.store import progress
from snakemake_gpu_executor.store.progress import RuleProgress, state_in_words
from snakemake_gpu_executor.store.records import PLACED, UNDER_WAY, JobRecord
from snakemake_gpu_executor.store.totals import describe_gpu_hours, describe_refusals, run_totals

# Without --all, at most so many failed jobs are explained, and a table has at most so many rows.
MAX_FAILURES = 5
MAX_ROWS = 40

# The characters of a rule's bar, if the screen is wide enough.
BAR_WIDTH = 24

# A job's last log line is cut to so many characters, also on a wide screen.
MAX_LINE_WIDTH = 100

# An earliest end that is nearer than these seconds is left out.
MIN_NOTABLE_SECONDS = 10

# No column is cut to fewer characters than this.
MIN_COLUMN_WIDTH = 11

_GAP = "  "

# Rich needs a console to wrap a text. Nothing is printed to this one.
_CONSOLE = Console()

Cell = str | Text
Row = Sequence[Cell]


class _Section(NamedTuple):
    heading: list[Text]
    items: list[list[Text]]
    total: int  # There are so many items, of which `items` may have only the first.
    noun: str  # This says what an item is.

    def lines(self, max_lines: float) -> list[Text]:
        """Return the items that fit, and a line that counts the others."""
        lines = [*self.heading, *itertools.chain(*self.items)]
        if len(lines) <= max_lines and len(self.items) == self.total:
            return lines
        lines = list(self.heading) if max_lines > len(self.heading) else []
        shown = 0
        for item in self.items:
            if len(lines) + len(item) >= max_lines:
                break
            lines += item
            shown += 1
        return [*lines, Text(f"... and {plural(self.total - shown, f'more {self.noun}')}", style="dim")]


class Screen:
    """`width` and `height` are the terminal's, or None if nothing is to be cut off in that direction."""

    def __init__(
        self, view: StatusView, *, shows_all: bool, width: int | None = None, height: int | None = None
    ) -> None:
        self._view = view
        self._record = view.record
        self._is_over = view.state == "finished"
        self._shows_all = shows_all
        self._width = width
        self._height = height
        self._max_rows = height or (None if shows_all else MAX_ROWS)

    def lines(self) -> list[Text]:
        top = self._top()
        sections = [section for section in (self._bars(), self._attention(), self._jobs()) if section.total]
        room = (self._height or math.inf) - len(top) - len(sections) - 1
        bottom = self._bottom(room - sum(len(section.lines(math.inf)) for section in sections))
        room -= len(bottom)
        lines = top
        for section, max_lines in zip(sections, _divide(room, sections), strict=True):
            lines += [Text(), *section.lines(max_lines)]
        if bottom:
            lines += [Text(), *bottom]
        return lines[: self._height]

    # The top and the bottom

    def _top(self) -> list[Text]:
        view = self._view
        counts = progress.total(view.rules)
        lines = []
        if counts.jobs:
            more = " A checkpoint may add more." if self._record.has_open_checkpoint else ""
            done = f"{counts.done} of {plural(counts.jobs, 'job')} done"
            lines += self._sentence(", ".join([done, *self._other_counts(counts)]) + f".{more}", style="bold")
        lines += self._sentence(f"Run {self._record.folder.name} ({self._record.header.backend}) is {view.state}.")
        if view.batch:
            lines += self._sentence(self._describe_batch_job(view.batch))
        if view.is_live and (end := view.expected_end()):
            lines += self._sentence(self._describe_end(end))
        return lines

    def _other_counts(self, counts: RuleProgress) -> list[str]:
        by_word = {
            "running" if self._view.knows_jobs else "unknown": counts.running,
            "stopped": counts.stopped,
            "not run" if self._is_over else "waiting": counts.waiting,
            "failed": counts.failed,
            "refused": counts.refused,
        }
        return [f"{count} {word}" for word, count in by_word.items() if count]

    def _describe_batch_job(self, batch: Fields) -> str:
        if batch["outcome"] == "failed":
            return f"{batch['message']} `snakemake-gpu logs` has Snakemake's output."
        if batch["outcome"]:
            return str(batch["message"])
        if "reason" in batch:
            return f"Snakemake's batch job {batch['job_id']} is pending: {_why_pending(batch)}."
        if self._view.goes_on:
            return f"Snakemake runs in batch job {batch['job_id']}."
        if self._view.is_snakemake_ending:
            return f"Snakemake has yet to end in batch job {batch['job_id']}."
        return "Its batch jobs are gone. `snakemake-gpu logs` has Snakemake's output."

    def _describe_end(self, end: Fields) -> str:
        earliest = end["earliest"] - self._view.now
        latest = format_duration(end["latest"] - self._view.now)
        if earliest < MIN_NOTABLE_SECONDS or format_duration(earliest) == latest:
            text = f"Estimated end: within {latest}"
        else:
            text = f"Estimated end: in {format_duration(earliest)} to {latest}"
        allocations = self._record.unended()
        if allocations and all(one.state == "pending" and not one.expected_start for one in allocations):
            return f"{text}, plus a wait in the queue that is not known yet."
        if end["is_partial"]:
            return f"{text}, for the jobs that are known so far."
        return f"{text}, by {format_moment(end['latest'])}."

    def _bottom(self, max_lines: float) -> list[Text]:
        """Return the allocations and the GPU-hours, in the fullest form that fits."""
        gpu_hours = self._gpu_hours()
        for table in self._allocation_tables():
            lines = table.lines(math.inf) if table.total else []
            if gpu_hours:
                lines += [Text(), *gpu_hours] if lines else gpu_hours
            if len(lines) <= max_lines:
                return lines
        return self._allocations_in_brief()

    def _gpu_hours(self) -> list[Text]:
        if not any(allocation.granted_gpus or allocation.billing for allocation in self._record.allocations.values()):
            return []
        now = self._view.now
        return self._sentence(describe_gpu_hours(self._record, run_totals(self._record, now), now))

    # The sections

    def _bars(self) -> _Section:
        rules = self._view.rules
        if self._height:  # Rules may be left out, and those at work matter most.
            in_view = set(sorted(rules, key=_is_at_rest)[: max(self._height // 3, 1)])
            shown = [rule for rule in rules if rule in in_view]
        else:
            shown = rules
        bar_width = min(BAR_WIDTH, (self._width or math.inf) // 4)
        rows: list[list[Row]] = [
            [
                [
                    rule.rule,
                    _bar(rule, bar_width),
                    f"{rule.done} of {rule.jobs}",
                    ", ".join(self._other_counts(rule)),
                ]
            ]
            for rule in shown
        ]
        return self._table((), rows, len(rules), "rule")

    def _attention(self) -> _Section:
        view = self._view
        items = [self._sentence(text) for text in self._describe_leftovers()]
        items += [self._sentence(text, style="red") for text in describe_refusals(view.jobs)]
        waiting = sum(job.state == "waiting" for job in view.jobs) if view.is_live else 0
        failed = [job for job in view.jobs if job.state == "failed"]
        items += [self._describe_failure(job) for job in failed[:MAX_FAILURES]]
        if waiting:
            why = view.why_jobs_wait.removesuffix(".")
            items.append(self._sentence(f"{plural(waiting, 'job')} ready and waiting: {why}.", style="yellow"))
        return _Section([], items, len(items) + len(failed[MAX_FAILURES:]), "problem")

    def _describe_failure(self, job: JobRecord) -> list[Text]:
        attempt = f" in attempt {job.attempt}" if job.attempt > 1 else ""
        lines = self._sentence(f"Job {job.jobid}, {job.label}, has failed{attempt}: {job.message}.", style="red")
        if job.starts:
            if last_line := last_log_line(self._record, job):
                lines += self._sentence(f"| {last_line[-2 * MAX_LINE_WIDTH :]}", indent=_GAP)
            if not self._height:
                lines += self._sentence(f"snakemake-gpu logs {_words_for(job)}", style="dim", indent=_GAP)
        return lines

    def _describe_leftovers(self) -> Iterator[str]:
        """Yield a line about the allocations that outlive the run, and what the user can do about them."""
        view = self._view
        if view.state == "dead":
            left = f"{plural(len(view.orphans), 'allocation')} left"
            if view.knows_jobs:
                left += f", with {plural(sum(job.state in PLACED for job in view.jobs), 'job')} running"
            yield f"It has {left}. {next_steps(self._record)}"
        elif view.state == "finished" and view.orphans:
            allocations = [self._record.allocations[number] for number in view.orphans]
            until = max(allocation.lingers_until or 0 for allocation in allocations)
            if all(allocation.released for allocation in allocations):
                yield "It has given back its allocations. If one is still here in a minute, run `snakemake-gpu cancel`."
            elif until:
                yield f"It holds allocations until {format_moment(until)}. `snakemake-gpu cancel` gives them back."
            else:
                yield "It left allocations behind. `snakemake-gpu cancel` removes them."

    def _jobs(self) -> _Section:
        view = self._view
        if self._shows_all:
            columns = ("job", "rule", "state", "allocation", "where", "time", "why, or last log line")
            rows = [[self._row_of_any_job(job)] for job in view.jobs[: self._max_rows]]
            return self._table(columns, rows, len(view.jobs), "job")
        running = [job for job in view.jobs if job.state in PLACED] if view.knows_jobs else []
        items = [self._rows_of_running_job(view.job_fields(job)) for job in running[: self._max_rows]]
        columns = ("job", "running", "time", "where", "load", "GPU memory", "last log line")
        return self._table(columns, items, len(running), "running job")

    def _rows_of_running_job(self, job: Fields) -> list[Row]:
        """Return a row for each GPU whose load is known, or else one row."""
        gpus: list[Row] = []
        for load in job.get("gpu_loads", ()):
            node, device = load["device"]
            memory = f"{load['used_mb'] / 1024:.1f}/{load['total_mb'] / 1024:.0f} GB"
            gpus.append((f"{node} GPU {device}", f"{load['percent']}%", memory))
        first_gpu, *further_gpus = gpus or [(job["where"], "", "")]
        age = format_duration(job["seconds"]) if job["state"] == "running" else "starting"
        first_row = (job["jobid"], _label(job), age, *first_gpu, job.get("last_line", "")[:MAX_LINE_WIDTH])
        return [first_row, *(("", "", "", *gpu, "") for gpu in further_gpus)]

    def _row_of_any_job(self, record: JobRecord) -> Row:
        job = self._view.job_fields(record)
        # Only the view knows what has become of the jobs of a dead run.
        is_left_over = self._view.state == "dead" and record.state in UNDER_WAY
        return (
            job["jobid"],
            _label(job),
            job["state"] if is_left_over else state_in_words(record, self._record),
            (self._record.shown_id(job["allocation"]) or "") if job["allocation"] else "",
            job["where"] or "",
            format_duration(job["seconds"]) if job["where"] or job["state"] == "waiting" else "",
            job["why"] or job.get("last_line", "")[:MAX_LINE_WIDTH],
        )

    def _allocation_tables(self) -> list[_Section]:
        """Return the forms of the table, the fullest first."""
        view = self._view
        allocations = self._record.allocations.values() if self._shows_all else self._record.unended()
        described = [view.allocation_fields(allocation) for allocation in allocations]
        described = [fields for fields in described if self._shows_all or fields["state"] != "ended"]
        shown = described[: self._max_rows]
        requests = [fields["request"] for fields in shown]
        rows = [self._row_of_allocation(fields) for fields in shown]
        columns = ("allocation", "state", "when", "reason", "nodes", "request")
        compact = self._table(columns, [[row] for row in rows], len(described), "allocation")
        if all(request in item[0].plain for request, item in zip(requests, compact.items, strict=True)):
            return [compact]
        # A request that is cut loses its end, which names the partition. So each gets a line of its own.
        full = self._table(columns[:-1], [[row[:-1]] for row in rows], len(described), "allocation")
        for request, item in zip(requests, full.items, strict=True):
            item.extend(self._sentence(request, style="dim", indent=_GAP))
        return [full, compact]

    def _allocations_in_brief(self) -> list[Text]:
        """Return a sentence in place of the table, for a screen whose lines the jobs need."""
        allocations = self._record.unended()
        counts = ", ".join(f"{count} {state}" for state, count in Counter(one.state for one in allocations).items())
        text = f"Allocations: {counts or 'none'}."
        if starts := [one.expected_start for one in allocations if one.state == "pending" and one.expected_start]:
            text += f" The next is expected to start {_in_how_long(min(starts))}."
        return self._sentence(text)

    def _row_of_allocation(self, allocation: Fields) -> Row:
        when = ""
        if allocation["seconds_left"]:
            when = f"{format_duration(allocation['seconds_left'])} left"
        if allocation.get("expected_start"):
            when = f"starts {_in_how_long(allocation['expected_start'])}"
        return (
            self._record.shown_id(allocation["allocation"]) or "",
            allocation["state"],
            when,
            allocation["reason"],
            ",".join(allocation["nodes"]),
            allocation["request"],
        )

    # Fitting the width

    def _sentence(self, text: str, style: str = "", indent: str = "") -> list[Text]:
        """Return the text as one line, which the terminal wraps, or as several where lines are counted."""
        whole = Text(printable(text), style=style)
        lines = whole.wrap(_CONSOLE, self._width - len(indent)) if self._width and self._height else [whole]
        return [Text.assemble(indent, line) for line in lines]

    def _table(self, columns: Sequence[str], items: Sequence[Sequence[Row]], total: int, noun: str) -> _Section:
        """Return items of one or more rows, in aligned columns. A column that is empty throughout is left out."""
        rows = [[_as_text(cell) for cell in row] for item in items for row in item]
        filled = [index for index, cells in enumerate(zip(*rows, strict=True)) if any(cells)]
        heading = [[Text(name.upper(), style="bold") for name in columns]] if columns else []
        widths = [max(cell_len(row[index].plain) for row in heading + rows) for index in filled]
        if self._width:
            widths = _narrowed(widths, self._width - len(_GAP) * (len(widths) - 1))

        def line(row: list[Text]) -> Text:
            for index, width in zip(filled, widths, strict=True):
                row[index].truncate(width, overflow="ellipsis", pad=True)
            joined = Text(_GAP, no_wrap=True, overflow="crop").join(row[index] for index in filled)
            joined.rstrip()
            if self._width:
                joined.truncate(self._width)
            return joined

        lines = map(line, rows)
        return _Section(list(map(line, heading)), [[next(lines) for _ in item] for item in items], total, noun)


def _as_text(cell: Cell) -> Text:
    """Rich would read markup in a string, but never in a `Text`."""
    return cell if isinstance(cell, Text) else Text(printable(cell), style=STYLES.get(cell, ""))


def _narrowed(widths: list[int], room: int) -> list[int]:
    """Take from the last column first, which matters least, and then from the widest."""
    widths = list(widths)
    if widths:
        widths[-1] = max(min(widths[-1], room - sum(widths[:-1])), min(widths[-1], MIN_COLUMN_WIDTH))
    while sum(widths) > room and max(widths, default=0) > MIN_COLUMN_WIDTH:
        widths[widths.index(max(widths))] -= 1
    return widths


def _divide(room: float, sections: Sequence[_Section]) -> list[float]:
    """Return the most lines for each section. The longest give way first, and of equals the later one."""
    lengths: list[float] = [len(section.lines(math.inf)) for section in sections]
    while sum(lengths) > room and max(lengths, default=0) > 1:
        longest = max(reversed(range(len(lengths))), key=lengths.__getitem__)
        lengths[longest] -= 1
    return lengths


def _bar(rule: RuleProgress, width: float) -> Text:
    """Return a bar such as `####>>x.....`, in which every state that any job has gets at least one character."""
    parts = (
        ("#", "green", rule.done),
        (">", "cyan", rule.running),
        ("x", "red", rule.failed + rule.refused),
        (".", "dim", rule.waiting + rule.stopped),
    )
    lengths = [math.ceil(width * count / rule.jobs) for _, _, count in parts]
    while sum(lengths) > max(width, len(parts)):
        lengths[lengths.index(max(lengths))] -= 1
    return Text.assemble(*((mark * length, style) for (mark, style, _), length in zip(parts, lengths, strict=True)))


def _is_at_rest(rule: RuleProgress) -> tuple[bool, bool]:
    return not (rule.running or rule.failed or rule.refused), rule.done == rule.jobs


def _words_for(job: JobRecord) -> str:
    """Return how a command names the job. Its id may be another job's once the run has been resumed."""
    if len(job.member_rules) > 1:
        return job.jobid
    return shlex.join([job.rule, *(f"{name}={value}" for name, value in job.wildcards.items())])


def _label(job: Fields) -> str:
    return f"{job['label']}, attempt {job['attempt']}" if job["attempt"] > 1 else str(job["label"])


def _in_how_long(unix_time: float) -> str:
    seconds = unix_time - time.time()
    return f"in {format_duration(seconds)}" if seconds >= 1 else "soon"


def _why_pending(job: Fields) -> str:
    if job["expected_start"]:
        return f"{job['reason']}, expected to start {_in_how_long(job['expected_start'])}"
    return str(job["reason"])
