"""Runs on a node after a worker died there: ends whatever its jobs left, and removes their folders."""

import contextlib
import sys

import psutil

from snakemake_gpu_executor.agent import processes, scratch

# The variable that marks a worker, and everything that it starts.
STEP = "SNAKEMAKE_GPU_STEP"
# What the sweeper prints when it is done. Its launcher's exit code proves nothing.
SWEPT = "swept"


def end(step: str) -> list[psutil.Process]:
    """End every process on this node whose `STEP` has that value. Return those that could not be killed."""
    return processes.end_all(lambda: _processes_of(step))


def _processes_of(step: str) -> list[psutil.Process]:
    """Return the marked processes and their descendants, which may have dropped the variable."""
    marked = [process for process in psutil.process_iter() if processes.variable(process, STEP) == step]
    found = list(marked)
    for process in marked:
        with contextlib.suppress(psutil.Error):
            found += process.children(recursive=True)
    return found


if __name__ == "__main__":
    if unkillable := processes.describe_unkillable(end(sys.argv[1])):
        sys.exit(f"The step has left {unkillable}")
    scratch.sweep()
    print(SWEPT)
