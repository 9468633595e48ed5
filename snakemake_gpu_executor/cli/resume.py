"""`snakemake-gpu resume`: goes on with a run whose Snakemake has died."""

import sys
from argparse import Namespace

from rich.prompt import Confirm

from snakemake_gpu_executor.cli import common
from snakemake_gpu_executor.plugin.resume import resume


def main(arguments: Namespace) -> int:
    """Resume the latest run that the arguments match. The exit code is 1 if Snakemake fails."""
    # Resuming changes the working directory, which would break a relative path.
    arguments.directory = arguments.directory.absolute()
    record = common.read(common.runs(arguments)[-1])
    succeeded = resume(record, keep_changed=arguments.keep_changed, may_stop=_confirm_stopping)
    return 0 if succeeded else 1


def _confirm_stopping() -> bool:
    """Ask whether running jobs that have changed may be stopped. Without a terminal, they may."""
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        return True
    return Confirm.ask("Stop them, and lose their work?")
