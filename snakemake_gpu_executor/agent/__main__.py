"""What an allocation's script runs."""

import socket
import sys
import time
from pathlib import Path

from snakemake_gpu_executor.agent.agent import Agent
from snakemake_gpu_executor.agent.link import Link
from snakemake_gpu_executor.protocol.folders import AllocationFolder
from snakemake_gpu_executor.schedulers import host_for
from snakemake_gpu_executor.schedulers.base import AgentConfig
from snakemake_gpu_executor.schedulers.commands import Unavailable


def main(folder: AllocationFolder) -> None:
    config = AgentConfig.read(folder.config)
    host, link = host_for(config), Link(folder, config.orphan_timeout)
    print(f"Agent of run {config.run} on {socket.gethostname()}.", flush=True)
    if folder.to_pool.read_bytes():
        sys.exit("This allocation has run before, and its jobs must not run twice.")
    while not any(record["type"] == "release" for record in link.receive()):
        try:
            grant, tokens = host.granted()
        except Unavailable as error:
            print(f"The scheduler does not answer: {error}", flush=True)
            if link.is_orphaned:
                return
            time.sleep(1)
        else:
            Agent(host, folder, link, grant, tokens).serve()
            return


if __name__ == "__main__":
    main(AllocationFolder(Path(sys.argv[1])))
