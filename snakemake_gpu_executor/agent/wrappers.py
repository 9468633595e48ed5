"""The programs on a job's PATH that stand for the scheduler's commands, and the one that starts its tasks.

`install` writes a small script for each, which calls `main` here. What each wrapper does is in its back end's package.
Every call of a wrapped command pays for this module's imports, so keep them light.
"""

import functools
import os
import shlex
import shutil
import signal
import sys
from pathlib import Path
from typing import NoReturn

import snakemake_gpu_executor
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.protocol import jsonl
from snakemake_gpu_executor.protocol.messages import SHARE, JobShare
from snakemake_gpu_executor.protocol.paths import AllocationFolder
from snakemake_gpu_executor.schedulers import wrappers_for
from snakemake_gpu_executor.schedulers.wrapped import TASK_ORDER, TASK_STARTER, TaskOrder, WrappedCall


def install(folder: AllocationFolder, scheduler: str) -> None:
    """Write a wrapper for each of the scheduler's commands that this node has."""
    # A job's conda environment or modules must not change what the wrappers import.
    import_path = [entry for entry in sys.path[1:] if os.path.isabs(entry)]
    import_path.append(str(Path(snakemake_gpu_executor.__path__[0]).parent))
    code = f"import sys; sys.path[:] = {import_path!r}; from {__name__} import main; main(*sys.argv[1:])"

    programs = {}
    for name in wrappers_for(scheduler).commands:
        if real_program := shutil.which(name):
            programs[name] = real_program
    programs[TASK_STARTER] = TASK_STARTER

    folder.wrappers.mkdir(exist_ok=True)
    for name, program in programs.items():
        command = shlex.join([sys.executable, "-I", "-S", "-c", code, scheduler, str(folder.path), program])
        script = folder.wrappers / name
        script.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        script.chmod(0o755)


def main(scheduler: str, allocation: str, program: str, *arguments: str) -> NoReturn:
    """Stand in for `program`, which is the path of a real command or else `TASK_STARTER`."""
    # Python ignores these signals, and the real command would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    wrappers = wrappers_for(scheduler)
    name = os.path.basename(program)
    try:
        if program == TASK_STARTER:
            order: TaskOrder = jsonl.decode(os.environ.pop(TASK_ORDER), TaskOrder, TASK_ORDER)
            wrappers.start_task(order, arguments, functools.partial(_task_environment, order))
        share: JobShare | None = None
        if SHARE in os.environ:
            share = jsonl.decode(os.environ[SHARE], JobShare, SHARE)
        if not share or not share.ids or share.allocation != allocation:  # The caller is no job of this allocation.
            os.execv(program, [name, *arguments])
        wrappers.commands[name](WrappedCall(program, list(arguments), share, share.ids))
    except (GpuError, OSError) as error:
        sys.exit(f"snakemake-gpu: {error}")


def _task_environment(order: TaskOrder, node: str) -> dict[str, str]:
    from snakemake_gpu_executor.agent import environment  # The other wrappers need not wait for this import.

    environ = dict(os.environ)
    environment.adapt_for_task(environ, order.share, order.folders, node)
    return environ
