"""Runs the command of `snakemake-gpu exec` beside a job, for as long as its caller waits.

The caller is on another host. The two exchange heartbeats, output and the exit code through an `ExecFolder`.
"""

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
    """Start a session. Call this where the job is supervised, so that it has the job's GPUs and ends with it."""
    argv = [sys.executable, "-m", __name__, str(allocation.path / order.folder), *order.command]
    to_devnull = [(os.POSIX_SPAWN_OPEN, descriptor, os.devnull, os.O_RDWR, 0) for descriptor in (0, 1)]
    with contextlib.suppress(OSError):  # The caller will give up, and the job must not suffer.
        os.posix_spawn(sys.executable, argv, environ, file_actions=to_devnull, setsid=True)


def main(folder: ExecFolder, command: list[str]) -> None:
    processes.adopt_orphans()
    wakeup = processes.Wakeup()
    child = _start_command(folder, command)
    code = _wait_for_command(child, folder, wakeup) if child else processes.CANNOT_RUN
    processes.end_all(processes.descendants)
    with contextlib.suppress(OSError):
        # The sizes let the caller wait for output that its host sees late.
        written = (folder.output.stat().st_size, folder.errors.stat().st_size)
        jsonl.append(folder.to_caller, Left(code, written))


def _start_command(folder: ExecFolder, command: list[str]) -> subprocess.Popen[bytes] | None:
    """Start the command in the run's working directory. If it cannot be run, tell the caller and return None."""
    workdir = RunFolder(folder.path.parents[1]).workdir
    with folder.output.open("ab") as output, folder.errors.open("ab") as errors:
        try:
            return subprocess.Popen(command, stdout=output, stderr=errors, cwd=workdir)
        except OSError as error:
            errors.write(os.fsencode(f"snakemake-gpu: {command[0]} cannot be run: {error.strerror}.\n"))
            return None


def _wait_for_command(child: subprocess.Popen[bytes], folder: ExecFolder, wakeup: processes.Wakeup) -> int:
    """Return the command's exit code, or that of SIGTERM if the job ends or the caller falls silent first."""
    heartbeats = jsonl.Reader[Beat](folder.to_node, Beat)
    give_up_at = time.monotonic() + EXEC_TIMEOUT
    with contextlib.suppress(OSError):  # The caller has taken the folder away.
        while child.poll() is None and not wakeup.ending and time.monotonic() < give_up_at:
            jsonl.append(folder.to_caller, Beat())
            if heartbeats.read():
                give_up_at = time.monotonic() + EXEC_TIMEOUT
            wakeup.wait([], EXEC_BEAT_INTERVAL)
    code = child.poll()
    return -signal.SIGTERM if code is None else code


if __name__ == "__main__":
    with contextlib.suppress(FileNotFoundError):  # The caller has gone already.
        main(ExecFolder(Path(sys.argv[1])), sys.argv[2:])
