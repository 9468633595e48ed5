"""The Snakemake that runs one job: loaded once in a worker, and patched in each job's fork to keep to its share.

`compat/required_names.py` checks before a run that Snakemake has each name that is used here.
"""

import contextlib
import importlib
import io
import os
import subprocess
import tokenize
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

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


# Snakemake sets these variables for a rule's command.
_THREAD_COUNT_VARIABLES = (
    "OMP_NUM_THREADS",
    "GOTO_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
)


def main_file() -> str:
    """Return what `python -m snakemake` puts first in sys.argv, by which Snakefiles tell that a job reads them."""
    import snakemake

    return str(Path(snakemake.__file__).with_name("__main__.py"))


def disable_retries() -> None:
    """Make every rule's `retries` read as 0.

    A rule's `retries:` overrules --retries 0, and the next attempt would run in this attempt's share.
    """
    from snakemake.rules import Rule

    Rule.restart_times = property(lambda rule: 0, lambda rule, retries: None)


def move_folders(to_private: Callable[[str], str]) -> None:
    """Pass the `tmpdir` resource, the storage prefix and the shadow prefix through `to_private`."""
    from snakemake import cli
    from snakemake.rules import Rule

    parse_args = cli.parse_args
    expand_resources = Rule.expand_resources

    def parse_with_private_prefixes(argv: list[str]) -> tuple[Any, Any]:
        cli.parse_args = parse_args
        parser, arguments = parse_args(argv)
        storage_prefix = to_private(str(arguments.local_storage_prefix))
        arguments.local_storage_prefix = Path(storage_prefix)
        if arguments.shadow_prefix:
            # Snakemake counts on a job script's shell to expand the variables.
            arguments.shadow_prefix = to_private(os.path.expandvars(arguments.shadow_prefix))
        return parser, arguments

    def expand_with_private_tmpdir(*arguments: Any, **options: Any) -> Any:
        resources = expand_resources(*arguments, **options)
        if type(resources.get("tmpdir")) is not str:
            return resources
        values = dict(resources.items())
        values["tmpdir"] = to_private(resources.tmpdir)
        return type(resources)(fromdict=values)

    cli.parse_args = parse_with_private_prefixes
    Rule.expand_resources = expand_with_private_tmpdir


def set_thread_counts(cpus: int) -> None:
    """Give the rule's command `cpus` in OMP_NUM_THREADS and its like.

    Snakemake sets them from `threads` as it starts a command, and has no setting for that. So its `shell` module gets
    a copy of `subprocess` whose `Popen` overwrites them.
    """
    counts = dict.fromkeys(_THREAD_COUNT_VARIABLES, str(cpus))

    def popen(command: str, env: dict[str, str], **options: Any) -> Any:
        return subprocess.Popen(command, env=env | counts, **options)

    patched_subprocess = SimpleNamespace(**vars(subprocess))
    patched_subprocess.Popen = popen
    shell: Any = importlib.import_module("snakemake.shell")
    shell.sp = patched_subprocess
