"""Does once, in a worker, what Snakemake does before it looks at a job, so that each job's fork finds it done."""

import contextlib
import importlib
import io
import tokenize
from collections.abc import Callable

# Snakemake imports these modules only once it has a job. No release of Snakemake uses all of them.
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
    """Import and return Snakemake's `main`."""
    from snakemake.cli import main

    return main  # type: ignore[no-any-return]


def preload() -> None:
    """Import Snakemake and its plugins. No Snakefile is read and no GPU is touched."""
    importlib.import_module("snakemake.api")
    _prebuild_argument_parser()
    # The tokenizer, which reads the Snakefile, compiles its patterns on first use.
    sample = io.StringIO("rule a: 'b'")
    list(tokenize.generate_tokens(sample.readline))
    for module in _LAZY_IMPORTS:
        with contextlib.suppress(ImportError):
            importlib.import_module(module)


def _prebuild_argument_parser() -> None:
    """Build Snakemake's argument parser, which imports the plugins, and have the next request for one return it.

    Each job uses its fork's copy. The copy is used only once, since parsing may change its defaults.
    """
    from snakemake import cli

    build_parser = cli.get_argument_parser
    parser = build_parser()
    parser.prog = "snakemake"

    def get_prebuilt_parser(*arguments: object, **options: object) -> object:
        cli.get_argument_parser = build_parser
        if arguments or options:
            return build_parser(*arguments, **options)
        return parser

    cli.get_argument_parser = get_prebuilt_parser
