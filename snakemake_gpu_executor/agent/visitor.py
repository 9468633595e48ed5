"""Runs the command of `snakemake-gpu exec` beside a job, for as long as its caller waits."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from snakemake_gpu_executor.agent import processes
from snakemake_gpu_executor.protocol import jsonl
from snakemake_gpu_executor.protocol.messages import EXEC_BEAT_INTERVAL, EXEC_TIMEOUT, Beat, Exec, Left
from snakemake_gpu_executor.protocol.paths import AllocationFolder, ExecFolder, RunFolder


def start(order: Exec, allocation: AllocationFolder, environ: Mapping[str, str]) -> None:
    """From the job's supervisor, so that it has the job's devices and ends with the job."""
    argv = [sys.executable, "-m", __name__, str(allocation.path / order.folder), *order.command]
    with contextlib.suppress(OSError):  # the caller gives up, and the job must not suffer
        nothing = [(os.POSIX_SPAWN_OPEN, descriptor, os.devnull, os.O_RDWR, 0) for descriptor in (0, 1)]
        os.posix_spawn(sys.executable, argv, environ, file_actions=nothing, setsid=True)


def main(folder: ExecFolder, command: list[str]) -> None:
    processes.adopt_orphans()
    wakeup, caller = processes.Wakeup(), jsonl.Reader[Beat](folder.to_node, Beat)
    with folder.output.open("ab") as output, folder.errors.open("ab") as errors:
        try:
            child = subprocess.Popen(
                command, stdout=output, stderr=errors, cwd=RunFolder(folder.path.parents[1]).workdir
            )
        except OSError as error:
            errors.write(os.fsencode(f"snakemake-gpu: {command[0]} cannot be run: {error.strerror}.\n"))
            child = None
    give_up_at = time.monotonic() + EXEC_TIMEOUT
    with contextlib.suppress(OSError):  # the caller has taken the folder away
        while child and child.poll() is None and not wakeup.ending and time.monotonic() < give_up_at:
            jsonl.append(folder.to_caller, Beat())
            give_up_at = time.monotonic() + EXEC_TIMEOUT if caller.read() else give_up_at
            wakeup.wait([], EXEC_BEAT_INTERVAL)
    code = child.poll() if child else processes.CANNOT_RUN
    processes.end_all(processes.descendants)
    with contextlib.suppress(OSError):
        written = folder.output.stat().st_size, folder.errors.stat().st_size
        jsonl.append(folder.to_caller, Left(-signal.SIGTERM if code is None else code, written))


if __name__ == "__main__":
    with contextlib.suppress(FileNotFoundError):  # the caller has gone already
        main(ExecFolder(Path(sys.argv[1])), sys.argv[2:])
