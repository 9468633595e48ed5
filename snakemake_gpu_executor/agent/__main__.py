"""What an allocation's script runs."""

import socket
import sys
import time
from pathlib import Path

from snakemake_gpu_executor.agent import handover
from snakemake_gpu_executor.agent.agent import Agent
from snakemake_gpu_executor.agent.clock import Clock
from snakemake_gpu_executor.agent.connection import RunConnection
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.protocol.config import AgentConfig
from snakemake_gpu_executor.protocol.folders import AllocationFolder
from snakemake_gpu_executor.schedulers import host_for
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
            host.prepare(folder.path)
            if successor := Agent(host, folder, run, grant, tokens, clock).serve():
                handover.become(successor, first_environment)
            return


if __name__ == "__main__":
    try:
        main(AllocationFolder(Path(sys.argv[1])), Clock())
    except GpuError as error:
        sys.exit(str(error))
