"""Gives a lingering allocation to the next run, by becoming that run's script."""

import base64
import os
from typing import NoReturn

from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.protocol import jsonl
from snakemake_gpu_executor.protocol.agent_config import FIRST_ENVIRONMENT
from snakemake_gpu_executor.protocol.messages import Changes
from snakemake_gpu_executor.protocol.paths import AllocationFolder


def first_environment() -> dict[str, str]:
    """As the scheduler gave it to our script, before any --gpu-setup. Call it once, before anything is started."""
    if FIRST_ENVIRONMENT not in os.environ:
        return dict(os.environ)
    with open(int(os.environ.pop(FIRST_ENVIRONMENT)), "rb") as file:
        entries = os.fsdecode(base64.b64decode(file.read())).split("\0")
    return {name: value for name, _, value in (entry.partition("=") for entry in entries) if name}


def become(successor: AllocationFolder, environ: dict[str, str]) -> NoReturn:
    if not (sent := jsonl.Reader[Changes](successor.changes, Changes).poll()):
        raise GpuError("The next run has stopped waiting for this allocation.")
    (changes,) = sent
    successor.changes.unlink()  # it may hold secrets
    os.umask(changes.umask)
    kept = {name: value for name, value in environ.items() if name not in (*changes.removed, FIRST_ENVIRONMENT)}
    os.execve("/bin/bash", ["bash", str(successor.script)], kept | changes.variables)
