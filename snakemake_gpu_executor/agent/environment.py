"""The variables of a job: those of a plain job of its shape, with nothing in them that a neighbour has too."""

import os
import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from snakemake_gpu_executor.agent import rendezvous
from snakemake_gpu_executor.agent.launch import SHARE
from snakemake_gpu_executor.agent.scratch import Scratch
from snakemake_gpu_executor.protocol import codec
from snakemake_gpu_executor.protocol.messages import JobShare, RunJob
from snakemake_gpu_executor.schedulers import devices, job_ids
from snakemake_gpu_executor.schedulers.host import Host


def of_job(
    job: RunJob, share: JobShare, host: Host, tokens: Sequence[str], scratch: Scratch, port: int
) -> dict[str, str]:
    layout, part = job.layout, job.layout.parts[0]
    environ = host.job_environment(layout, job.memory.mb, scratch.path, Path(share.allocation))
    # A gres such as `shard` brings its own device, and some sites set no variable at all.
    if tokens or layout.launched or not (part.gpus or host.config.other_gres):
        devices.narrow(environ, tokens)
    devices.export(environ, {job_ids.OWN_ID: job.id, "SNAKEMAKE_GPU_NODE": part.node})
    devices.export(environ, rendezvous.job_variables(layout, port))
    environ[SHARE] = codec.encode(share).decode().strip()
    environ["TMPDIR"] = str(scratch.path)
    if not job.command.is_alone:
        divide_site_folders(environ, scratch)
    if not shutil.which("snakemake-gpu"):
        environ["PATH"] = os.pathsep.join([environ.get("PATH", os.defpath), os.path.dirname(sys.executable)])
    return environ


def divide_site_folders(environ: dict[str, str], scratch: Scratch) -> None:
    """Sites make scratch folders for each allocation, and name them in variables of their own choice."""
    for name, folder in environ.items():
        is_scratch = name != "TMPDIR" and re.search("TMP|TEMP|SCRATCH", name) and os.path.isdir(folder)
        if is_scratch and (own := job_ids.private(folder, environ)) != folder and scratch.extend(Path(own)):
            environ[name] = own
