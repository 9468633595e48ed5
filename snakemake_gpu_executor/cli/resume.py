import sys
from argparse import Namespace

from rich.prompt import Confirm

from snakemake_gpu_executor.cli import common
from snakemake_gpu_executor.plugin.resumption import resume


def main(arguments: Namespace) -> int:
    arguments.directory = arguments.directory.absolute()
    return 0 if resume(common.read(common.runs(arguments)[-1]), arguments.keep_changed, _may_stop) else 1


def _may_stop() -> bool:
    return not (sys.stdin.isatty() and sys.stdout.isatty()) or Confirm.ask("Stop them, and lose their work?")
