"""What an allocation's script runs."""

import os
import socket
import sys
import time
from dataclasses import replace
from pathlib import Path

from snakemake_gpu_executor.agent import handover, nvml, site_folders, wrappers
from snakemake_gpu_executor.agent.agent import Agent
from snakemake_gpu_executor.agent.clock import Clock
from snakemake_gpu_executor.agent.connection import RunConnection
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.gpu_memory import RESERVED_MB
from snakemake_gpu_executor.model.scheduling import Grant
from snakemake_gpu_executor.protocol.agent_config import AgentConfig
from snakemake_gpu_executor.protocol.paths import AllocationFolder
from snakemake_gpu_executor.schedulers import devices, host_for, job_ids
from snakemake_gpu_executor.schedulers.commands import Unavailable


def main(folder: AllocationFolder, clock: Clock) -> None:
    first_environment, config = handover.first_environment(), AgentConfig.read(folder.config)
    host, run = host_for(config), RunConnection(folder, config.orphan_timeout, clock)
    print(f"Agent of run {config.run} on {socket.gethostname()}.", flush=True)
    if folder.to_pool.read_bytes():
        sys.exit("This allocation has run before, and its jobs must not run twice.")
    while not run.is_released():
        try:
            grant, tokens = host.granted()
        except Unavailable as error:
            print(f"The scheduler does not answer: {error}", flush=True)
            if run.is_orphaned:
                return
            time.sleep(1)
        else:
            if ids := job_ids.allocation_of(config.backend, os.environ):
                wrappers.install(folder, ids.scheduler)
            origins = site_folders.origins(host, folder, first_environment)
            if successor := Agent(host, folder, run, _with_gpu_memory(grant, tokens), tokens, clock, origins).serve():
                handover.become(successor, first_environment)
            return


def _with_gpu_memory(grant: Grant, tokens: dict[str, list[str]] | None) -> Grant:
    """Of the first node, which is where the agent runs."""
    here, *others = grant.nodes
    with nvml.looking_at(devices.held(os.environ, tokens[here.name] if tokens else None)) as gpus:
        sizes = [gpu.total_mb for gpu in gpus] or [0]
    here = replace(here, gpu_mb=min(sizes) or None, gpus_differ=max(sizes) - min(sizes) > RESERVED_MB)
    return replace(grant, nodes=(here, *others))


if __name__ == "__main__":
    try:
        main(AllocationFolder(Path(sys.argv[1])), Clock())
    except GpuError as error:
        sys.exit(str(error))
