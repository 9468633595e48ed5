"""`snakemake-gpu status`: prints a run's state once, or keeps it on the screen."""

import contextlib
import json
import re
import sys
import time
from argparse import Namespace
from pathlib import Path

import msgspec
from rich.console import Console, Group
from rich.live import Live

from snakemake_gpu_executor.cli import common
from snakemake_gpu_executor.cli.status_screen import Screen
from snakemake_gpu_executor.cli.status_view import StatusView
from snakemake_gpu_executor.controller import batch
from snakemake_gpu_executor.protocol.paths import RunFolder, runs_in
from snakemake_gpu_executor.store.records import RunRecord

# Seconds between two polls with --watch.
POLL_INTERVAL = 2.0


def main(arguments: Namespace) -> int:
    has_live_screen = arguments.watch and sys.stdout.isatty() and not arguments.json
    has_waited = has_live_screen and _wait_for_first_run(arguments.directory)
    view = StatusView(common.read(common.runs(arguments)[-1]))
    had_ended = not view.goes_on and not has_waited
    if has_live_screen:
        _watch_in_place(view, shows_all=arguments.all)
    _print(view, arguments)
    if arguments.watch and had_ended and not arguments.json:
        print(f"\nThis run had ended before --watch began. {common.WHEN_A_RUN_APPEARS}")
    while arguments.watch and view.goes_on:
        time.sleep(POLL_INTERVAL)
        view.refresh()
        if not arguments.json:
            print()
        _print(view, arguments)
    return 0


def _wait_for_first_run(directory: Path) -> bool:
    """Return whether there was none at first. Only a person can end this wait, so scripts get an error instead."""
    if runs_in(directory) or not directory.is_dir():
        return False
    print(f"Waiting for a run in {directory.absolute()}. {common.WHEN_A_RUN_APPEARS} Ctrl-C ends the wait.", flush=True)
    while not any(map(_has_started, runs_in(directory))):
        time.sleep(POLL_INTERVAL)
    return True


def _has_started(run: RunFolder) -> bool:
    """A run is recorded a moment before it has a process or a batch job, and would look ended in that moment."""
    try:
        record = RunRecord(run)
        return bool(record.finished) or record.is_alive() or batch.will_go_on(record)
    except FileNotFoundError:  # `submit` removes a run whose batch job is refused.
        return False


def _print(view: StatusView, arguments: Namespace) -> None:
    if arguments.json:
        print(_json_text(view.data()), flush=True)
    elif sys.stdout.isatty():
        console = Console()
        # With --all nothing is cut off, and the terminal wraps what is too long.
        screen = Screen(view, shows_all=arguments.all, width=None if arguments.all else console.width)
        console.print(*screen.lines(), sep="\n", soft_wrap=True)
    else:
        print(*(line.plain.rstrip() for line in Screen(view, shows_all=arguments.all).lines()), sep="\n", flush=True)


def _watch_in_place(view: StatusView, *, shows_all: bool) -> None:
    """Fill the terminal until the run has ended, and then give it back as it was."""
    console = Console()
    with Live(console=console, screen=True, auto_refresh=False) as live:
        while view.goes_on:
            screen = Screen(view, shows_all=shows_all, width=console.width, height=console.height)
            live.update(Group(*screen.lines()), refresh=True)
            time.sleep(POLL_INTERVAL)
            view.refresh()


def _json_text(data: object) -> str:
    """Return JSON in the layout of `json.dumps`, which is itself too slow to poll a run of 20,000 jobs with."""
    with contextlib.suppress(UnicodeEncodeError):  # msgspec refuses a file name that is not UTF-8.
        text = msgspec.json.format(msgspec.json.encode(data), indent=0).decode()
        if text.isascii():
            return text
        return re.sub(r"[^\0-\x7f]+", lambda match: json.dumps(match[0]).strip('"'), text)
    return json.dumps(data)
