"""Pays once, in a worker, for what Snakemake does before it looks at a job."""

import contextlib
import importlib
import io
import tokenize
from collections.abc import Callable
from typing import Any

from snakemake_gpu_executor.compat import database

# Snakemake imports these only once it has a job.
_LAZY_IMPORTS = (
    "smart_open",
    "yaml",
    "csv",
    "datrie",
    "snakemake.storage",
    "snakemake.scheduler",
    "snakemake.scheduling.job_scheduler",
    "graphlib",
    "getpass",
)


def entry_point() -> Callable[[list[str]], str | int | None]:
    from snakemake.cli import main

    return main  # type: ignore[no-any-return]


def preload() -> None:
    """No Snakefile is read and no GPU is touched."""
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
