"""`snakemake-gpu exec`: runs a command beside a running job, and passes on its output and exit code.

The request goes to the job's agent, and everything else passes through the files of an `ExecFolder`. Both sides write
heartbeats there, so that each ends the session when the other is gone.
"""

import shutil
import sys
import tempfile
import time
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from snakemake_gpu_executor.cli import common
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.protocol import jsonl, visibility
from snakemake_gpu_executor.protocol.messages import EXEC_BEAT_INTERVAL, EXEC_TIMEOUT, Beat, Exec, Left
from snakemake_gpu_executor.protocol.paths import ExecFolder

# Seconds between two reads of the command's output.
POLL_INTERVAL = 0.1


def main(arguments: Namespace) -> int:
    if not arguments.rest:
        raise GpuError("exec needs a command after `--`, as in `snakemake-gpu exec train -- nvidia-smi`.")
    record, job, _ = common.job_under_way(arguments)
    if job.state != "running":
        raise GpuError(f"Job {job.jobid}, {job.label}, is {job.state}. Try again when it runs.")
    allocation = record.folder.allocation(job.starts[-1].allocation)
    session = ExecFolder(Path(tempfile.mkdtemp(prefix="exec-", dir=allocation.path)))
    try:
        # The files exist before the node looks for them, since NFS remembers a miss.
        for path in (session.output, session.errors, session.to_node, session.to_caller):
            jsonl.append(path)
        jsonl.append(allocation.from_user, Exec(job.key, session.path.name, tuple(arguments.rest)))
        code = _relay(session)
    finally:
        shutil.rmtree(session.path, ignore_errors=True)
    if code < 0:  # A signal ended the command. Shells report that as 128 plus the signal's number.
        return 128 - code
    return code


@dataclass
class _OutputCopier:
    """Copies a growing file to one of this process's streams."""

    path: Path
    stream: BinaryIO
    bytes_copied: int = 0

    def copy_new_bytes(self) -> None:
        visibility.forget_attributes(self.path)
        with self.path.open("rb") as file:
            file.seek(self.bytes_copied)
            shutil.copyfileobj(file, self.stream)
            self.bytes_copied = file.tell()
        self.stream.flush()


def _relay(session: ExecFolder) -> int:
    """Print what the command writes, and return its exit code."""
    from_node = jsonl.Reader[Beat | Left](session.to_caller, Beat | Left)
    output = _OutputCopier(session.output, sys.stdout.buffer)
    errors = _OutputCopier(session.errors, sys.stderr.buffer)
    next_beat = 0.0
    last_message_at = time.monotonic()
    exited: Left | None = None
    while True:
        time.sleep(POLL_INTERVAL)
        if time.monotonic() >= next_beat:
            next_beat = time.monotonic() + EXEC_BEAT_INTERVAL
            jsonl.append(session.to_node, Beat())
        for message in from_node.poll():
            last_message_at = time.monotonic()
            if isinstance(message, Left):
                exited = message
        output.copy_new_bytes()
        errors.copy_new_bytes()
        if time.monotonic() > last_message_at + EXEC_TIMEOUT:
            raise GpuError("The job's node does not answer. `snakemake-gpu status` shows whether the job still runs.")
        if exited:
            # On a network file system the exit code may become visible before the last of the output.
            output_size, errors_size = exited.written
            if output.bytes_copied >= output_size and errors.bytes_copied >= errors_size:
                return exited.code
