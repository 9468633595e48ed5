"""Becomes Snakemake for one job, in a process forked from a warm worker."""

import contextlib
import gc
import importlib
import io
import os
import signal
import sys
import tempfile
import time
import tokenize
from collections.abc import Iterator
from typing import Any, NoReturn

from snakemake_gpu_executor.agent.teardown import Teardown
from snakemake_gpu_executor.compat import database
from snakemake_gpu_executor.protocol import visibility
from snakemake_gpu_executor.protocol.mailbox import Record

# Snakemake imports these only once it has a job.
_LAZY_IMPORTS = (
    "smart_open",
    "snakemake.storage",
    "snakemake.scheduling.job_scheduler",
    "graphlib",
    "getpass",
)


@contextlib.contextmanager
def _never_collected() -> Iterator[None]:
    """What imports create lives on. Collections would cost a third of their time, and copy the pages of a fork."""
    gc.disable()
    yield
    gc.freeze()
    gc.enable()


@_never_collected()
def preload() -> None:
    """Pay for Snakemake's imports once. No Snakefile is read and no GPU is touched."""
    database.import_snakemake()
    _prebuild_argument_parser()  # imports the plugins
    _quicken_argument_parsing()
    list(tokenize.generate_tokens(io.StringIO("rule a: 'b'").readline))  # compiles what reads a Snakefile
    for module in _LAZY_IMPORTS:
        with contextlib.suppress(ImportError):
            importlib.import_module(module)


def _prebuild_argument_parser() -> None:
    """Each job uses its fork's copy, and only once, since parsing may change the defaults."""
    from snakemake import cli

    build = cli.get_argument_parser
    parser = build()
    parser.prog = "snakemake"

    def prebuilt(*arguments: object, **options: object) -> object:
        cli.get_argument_parser = build
        return build(*arguments, **options) if arguments or options else parser

    cli.get_argument_parser = prebuilt


def _quicken_argument_parsing() -> None:
    """ConfigArgParse scans all options for each option, in search of short forms that a job's arguments never have."""
    import configargparse

    thorough: Any = getattr(configargparse, "already_on_command_line", None)

    def quick(*arguments: object, **options: object) -> object:
        if type(options.get("parser")).__module__.startswith("snakemake."):
            del options["parser"]
        return thorough(*arguments, **options)

    configargparse.already_on_command_line = quick


def run(job: Record, environ: dict[str, str]) -> NoReturn:
    os.setsid()
    for descriptor, path, flags in ((0, os.devnull, os.O_RDONLY), (1, job["log"], os.O_WRONLY | os.O_APPEND)):
        opened = os.open(path, flags | os.O_CREAT, 0o600)
        os.dup2(opened, descriptor)
        os.close(opened)
    os.dup2(1, 2)
    os.environ.clear()
    os.environ.update(environ)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    tempfile.tempdir = None
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()  # or every job would draw the same numbers
    os.chdir(job["directory"])
    _wait_for_inputs(job["inputs"], job["patience"])

    arguments = job["arguments"]
    if job["precommand"]:
        # It may change what Python would load, so it gets a real shell and a new interpreter.
        snakemake = [sys.executable, "-m", "snakemake", *arguments]
        os.execvp("bash", ["bash", "-c", f'{{\n{job["precommand"]}\n}} && exec "$@"', "bash", *snakemake])
    with _never_collected():
        from snakemake.cli import main

    sys.argv = ["snakemake", *arguments]
    teardown = Teardown()
    try:
        code = main(arguments)
    except SystemExit as request:
        code = request.code
    teardown.exit(code)


def _wait_for_inputs(paths: list[str], patience: float) -> None:
    """If some never show up, Snakemake says which."""
    missing, give_up_at = dict.fromkeys(paths, 0.0), time.monotonic() + patience
    while (missing := visibility.unseen(missing)) and time.monotonic() < give_up_at:
        time.sleep(0.1)
        visibility.refresh(missing)
