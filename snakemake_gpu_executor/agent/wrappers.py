"""The programs on a job's PATH that stand for the scheduler's commands, and the one that starts its tasks.

`install` writes a small script for each, which calls `main` here.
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
from snakemake_gpu_executor.schedulers.wrapped import TASK_ORDER, TASK_STARTER, Call, TaskOrder


def install(folder: AllocationFolder, scheduler: str) -> None:
    # A job's conda environment or modules must not change what the wrappers import.
    search = [*filter(os.path.isabs, sys.path[1:]), str(Path(snakemake_gpu_executor.__path__[0]).parent)]
    start = f"import sys; sys.path[:] = {search!r}; from {__name__} import main; main(*sys.argv[1:])"
    real_programs = {name: path for name in wrappers_for(scheduler).commands if (path := shutil.which(name))}
    folder.wrappers.mkdir(exist_ok=True)
    for name, program in {**real_programs, TASK_STARTER: TASK_STARTER}.items():
        command = shlex.join([sys.executable, "-I", "-S", "-c", start, scheduler, str(folder.path), program])
        (folder.wrappers / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (folder.wrappers / name).chmod(0o755)


def main(scheduler: str, allocation: str, program: str, *words: str) -> NoReturn:
    # Python ignores these, and the real command would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    wrappers, name = wrappers_for(scheduler), os.path.basename(program)
    try:
        if program == TASK_STARTER:
            order: TaskOrder = jsonl.decode(os.environ.pop(TASK_ORDER), TaskOrder, TASK_ORDER)
            wrappers.start_task(order, words, functools.partial(_task_environment, order))
        share: JobShare | None = jsonl.decode(os.environ[SHARE], JobShare, SHARE) if SHARE in os.environ else None
        if not (share and share.ids and share.allocation == allocation):  # The caller is no job of this allocation.
            os.execv(program, [name, *words])
        wrappers.commands[name](Call(program, list(words), share, share.ids))
    except (GpuError, OSError) as error:
        sys.exit(f"snakemake-gpu: {error}")


def _task_environment(order: TaskOrder, node: str) -> dict[str, str]:
    from snakemake_gpu_executor.agent import environment  # which the other programs do not have to wait for

    environ = dict(os.environ)
    environment.adapt_for_task(environ, order.share, order.folders, node)
    return environ
