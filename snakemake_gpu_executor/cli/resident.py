"""`snakemake-gpu resident`: from a rule's command, runs a Python program in a process that later jobs use too."""

import os
import signal
import sys
from argparse import Namespace

from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.resident.command import as_client
from snakemake_gpu_executor.resident.folder import VARIABLE

_CANNOT_RUN = 127


def main(arguments: Namespace) -> int:
    command = arguments.rest
    if not command:
        raise GpuError("resident needs a command, as in `snakemake-gpu resident -- python predict.py`.")
    if VARIABLE in os.environ:
        command = as_client(command) or command
    # Python ignores these signals, and the command would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"snakemake-gpu: {command[0]} cannot be run: {error.strerror}.", file=sys.stderr)
        return _CANNOT_RUN
