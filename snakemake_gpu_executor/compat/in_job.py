"""The Snakemake that runs one job: loaded once in a worker, and patched in each job's fork to keep to its share.

`compat/required_names.py` checks before a run that Snakemake has each name that is used here.
"""

import contextlib
import importlib
import io
import math
import os
import re
import subprocess
import tokenize
from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from snakemake_gpu_executor.model.units import clock_seconds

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


def scale_resources(factors: Mapping[str, float]) -> None:
    """Multiply resources, so that `{resources.mem_mb}` and its like show what the job was really granted."""
    from snakemake.rules import Rule

    expand_resources = Rule.expand_resources

    def expand_and_scale(*arguments: Any, **options: Any) -> Any:
        resources = expand_resources(*arguments, **options)
        values = {
            name: _scaled(value, factors[name]) if name in factors else value for name, value in resources.items()
        }
        return type(resources)(fromdict=values)

    Rule.expand_resources = expand_and_scale


# Each unit has the next smaller one, and how many of those it is.
_SMALLER_UNITS = {
    "TB": ("GB", 1000),
    "GB": ("MB", 1000),
    "G": ("M", 1000),
    "GiB": ("MiB", 1024),
    "d": ("h", 24),
    "h": ("m", 60),
}


def _scaled(value: object, factor: float) -> object:
    """Multiply a number, a number with a unit or a clock time. It is rounded down, since a program may take it all."""
    if isinstance(value, int):
        return math.floor(round(value * factor, 6))
    if with_unit := re.fullmatch(r"\s*(\d+(?:\.\d+)?)(\s*)([A-Za-z]*)\s*", str(value)):
        number, space, unit = with_unit.groups()
        amount = round(float(number) * factor, 6)
        while amount % 1 and unit in _SMALLER_UNITS:
            unit, size = _SMALLER_UNITS[unit]
            amount = round(amount * size, 6)
        return f"{math.floor(amount) or amount}{space}{unit}"
    if re.fullmatch(r"\d+:\d\d:\d\d|\d+-\d+(:\d\d){0,2}", str(value)):
        minutes, seconds = divmod(int(factor * clock_seconds(str(value))), 60)
        return f"{minutes // 60:02}:{minutes % 60:02}:{seconds:02}"
    return value


def adapt_commands(cpus: int, python_path: str | None) -> None:
    """Give the rule's command `cpus` in OMP_NUM_THREADS and its like unless that is 0, and a folder on its PYTHONPATH.

    As it starts a command, Snakemake sets the former from `threads`, and removes the latter for conda. It has no
    setting for either. So its `shell` module gets a copy of `subprocess` whose `Popen` changes them.
    """
    if not cpus and not python_path:
        return

    def popen(command: str, env: dict[str, str], **options: Any) -> Any:
        if cpus:
            env = env | dict.fromkeys(_THREAD_COUNT_VARIABLES, str(cpus))
        if python_path:
            env = env | {"PYTHONPATH": os.pathsep.join(filter(None, [python_path, env.get("PYTHONPATH")]))}
        return subprocess.Popen(command, env=env, **options)

    patched_subprocess = SimpleNamespace(**vars(subprocess))
    patched_subprocess.Popen = popen
    shell: Any = importlib.import_module("snakemake.shell")
    shell.sp = patched_subprocess
