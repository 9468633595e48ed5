"""Runs on a node after a worker died there: ends whatever its jobs left, and removes their folders."""

import contextlib
import sys

import psutil

from snakemake_gpu_executor.agent import processes, scratch

STEP = "SNAKEMAKE_GPU_STEP"  # marks a worker, and everything that it starts
SWEPT = "swept"


def _left_by(step: str) -> list[psutil.Process]:
    found = [process for process in psutil.process_iter() if processes.variable(process, STEP) == step]
    for process in list(found):
        with contextlib.suppress(psutil.Error):
            found += process.children(recursive=True)
    return found


def end(step: str) -> None:
    processes.end_all(lambda: _left_by(step))


if __name__ == "__main__":
    end(sys.argv[1])
    scratch.sweep()
    print(SWEPT)
