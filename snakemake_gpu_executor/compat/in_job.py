"""Makes a job's own Snakemake keep to the job's share. `needs` checks each name."""

import importlib
import os
import subprocess
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

_THREAD_COUNTS = (
    "OMP_NUM_THREADS", "GOTO_NUM_THREADS", "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS", "NUMEXPR_NUM_THREADS",
)  # fmt: skip


def main_file() -> str:
    """What `python -m snakemake` puts first in sys.argv, by which Snakefiles tell that they are read for a job."""
    import snakemake

    return str(Path(snakemake.__file__).with_name("__main__.py"))


def try_once() -> None:
    """A rule's `retries:` beats --retries 0, and would run the next attempt in this one's share."""
    from snakemake.rules import Rule

    Rule.restart_times = property(lambda rule: 0, lambda rule, retries: None)


def move_folders(private: Callable[[str], str]) -> None:
    """Pass `tmpdir`, the storage prefix and the shadow prefix through `private`."""
    from snakemake import cli
    from snakemake.rules import Rule

    parse_args, expand_resources = cli.parse_args, Rule.expand_resources

    def with_prefixes(words: list[str]) -> tuple[Any, Any]:
        cli.parse_args = parse_args
        parser, arguments = parse_args(words)
        arguments.local_storage_prefix = Path(private(str(arguments.local_storage_prefix)))
        if arguments.shadow_prefix:  # Snakemake counts on a job script's shell to expand it
            arguments.shadow_prefix = private(os.path.expandvars(arguments.shadow_prefix))
        return parser, arguments

    def with_tmpdir(*arguments: Any, **options: Any) -> Any:
        resources = expand_resources(*arguments, **options)
        if type(resources.get("tmpdir")) is not str:
            return resources
        return type(resources)(fromdict={**dict(resources.items()), "tmpdir": private(resources.tmpdir)})

    cli.parse_args, Rule.expand_resources = with_prefixes, with_tmpdir


def set_thread_counts(cpus: int) -> None:
    """Snakemake sets them from `threads` as it starts a command, and has no setting for that."""

    def start(command: str, env: dict[str, str], **options: Any) -> Any:
        return subprocess.Popen(command, env=env | dict.fromkeys(_THREAD_COUNTS, str(cpus)), **options)

    shell: Any = importlib.import_module("snakemake.shell")
    shell.sp = SimpleNamespace(**{**vars(subprocess), "Popen": start})
