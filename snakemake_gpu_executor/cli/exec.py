import shutil
import sys
import tempfile
import time
from argparse import Namespace
from pathlib import Path

from snakemake_gpu_executor.cli import common
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.protocol import jsonl, visibility
from snakemake_gpu_executor.protocol.messages import EXEC_BEAT_INTERVAL, EXEC_TIMEOUT, Beat, Exec, Left
from snakemake_gpu_executor.protocol.paths import ExecFolder

POLL = 0.1


def main(arguments: Namespace) -> int:
    if not arguments.rest:
        raise GpuError("exec needs a command after `--`, as in `snakemake-gpu exec train -- nvidia-smi`.")
    record, job, _ = common.job_under_way(arguments)
    if job.state != "running":
        raise GpuError(f"Job {job.jobid}, {job.label}, is {job.state}. Try again when it runs.")
    allocation = record.folder.allocation(job.starts[-1].allocation)
    visit = ExecFolder(Path(tempfile.mkdtemp(prefix="exec-", dir=allocation.path)))
    try:
        for path in (visit.output, visit.errors, visit.to_node, visit.to_caller):
            jsonl.append(path)
        jsonl.append(allocation.from_user, Exec(job.key, visit.path.name, tuple(arguments.rest)))
        code = _relay(visit)
    finally:
        shutil.rmtree(visit.path, ignore_errors=True)
    return code if code >= 0 else 128 - code


def _relay(visit: ExecFolder) -> int:
    """Prints what the command writes, and returns its exit code."""
    node = jsonl.Reader[Beat | Left](visit.to_caller, Beat | Left)
    streams, copied = ((visit.output, sys.stdout.buffer), (visit.errors, sys.stderr.buffer)), [0, 0]
    beat_at, heard_at, left = 0.0, time.monotonic(), None
    while not left or any(done < written for done, written in zip(copied, left.written, strict=True)):
        time.sleep(POLL)
        if time.monotonic() >= beat_at:
            beat_at = time.monotonic() + EXEC_BEAT_INTERVAL
            jsonl.append(visit.to_node, Beat())
        for message in node.poll():
            heard_at, left = time.monotonic(), message if isinstance(message, Left) else None
        for index, (path, stream) in enumerate(streams):
            visibility.forget_attributes(path)
            with path.open("rb") as file:
                file.seek(copied[index])
                shutil.copyfileobj(file, stream)
                copied[index] = file.tell()
            stream.flush()
        if time.monotonic() > heard_at + EXEC_TIMEOUT:
            raise GpuError("The job's node does not answer. `snakemake-gpu status` shows whether the job still runs.")
    return left.code
