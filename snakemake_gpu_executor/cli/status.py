"""`snakemake-gpu status`: prints a run's state once, or keeps it on the screen."""

import contextlib
import json
import re
import sys
import time
from argparse import Namespace

import msgspec
from rich.console import Console, Group
from rich.live import Live

from snakemake_gpu_executor.cli import common
from snakemake_gpu_executor.cli.status_screen import Screen
from snakemake_gpu_executor.cli.status_view import StatusView

# Seconds between two polls with --watch.
POLL_INTERVAL = 2.0


def main(arguments: Namespace) -> int:
    view = StatusView(common.read(common.runs(arguments)[-1]))
    had_ended = not view.goes_on
    if arguments.watch and sys.stdout.isatty() and not arguments.json:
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
