"""Starts the agent, as an allocation's script does, and hands a lingering allocation over to the next run."""

import base64
import os
import socket
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from snakemake_gpu_executor.agent import cache, scratch, usage, wrappers
from snakemake_gpu_executor.agent.agent import Agent, Clock
from snakemake_gpu_executor.agent.connection import RunConnection
from snakemake_gpu_executor.agent.steps import TokensByNode
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.gpu_memory import RESERVED_MB
from snakemake_gpu_executor.model.scheduling import Grant
from snakemake_gpu_executor.protocol import jsonl
from snakemake_gpu_executor.protocol.agent_config import FIRST_ENVIRONMENT, AgentConfig
from snakemake_gpu_executor.protocol.messages import Changes, Remark
from snakemake_gpu_executor.protocol.paths import AllocationFolder
from snakemake_gpu_executor.schedulers import devices, host_for, job_ids
from snakemake_gpu_executor.schedulers.commands import Unavailable
from snakemake_gpu_executor.schedulers.host import Host

# The agent asks once a second what its allocation holds. After so many tries it tells the user, and then gives up.
GRANT_TRIES_TO_WARN = 5
MAX_GRANT_TRIES = 30


def main(folder: AllocationFolder, clock: Clock) -> None:
    first_environment = _read_first_environment()
    config = AgentConfig.read(folder.config)
    host = host_for(config)
    connection = RunConnection(folder, config.orphan_timeout, now=clock.awake)
    print(f"Agent of run {config.run} on {socket.gethostname()}.", flush=True)
    if folder.to_pool.read_bytes():
        sys.exit("This allocation has run before, and its jobs must not run twice.")

    granted = _wait_for_grant(host, connection)
    if granted is None:
        return
    grant, tokens = granted
    if ids := job_ids.allocation_of(config.backend, os.environ):
        wrappers.install(folder, ids.scheduler)
    origins = scratch.find_origins(host, folder, first_environment)
    agent = Agent(
        host=host,
        folder=folder,
        connection=connection,
        grant=_with_gpu_memory(grant, tokens),
        tokens=tokens,
        clock=clock,
        origins=origins,
    )
    cache.hold(folder)
    successor = agent.serve()
    cache.remove_here(folder)
    if successor:
        _hand_over(successor, first_environment)


def _read_first_environment() -> dict[str, str]:
    """Return the environment that the scheduler gave to the allocation's script, before any --gpu-setup.

    Call this once and before any process is started, since it consumes a descriptor that the script has left open.
    """
    if FIRST_ENVIRONMENT not in os.environ:
        return dict(os.environ)
    descriptor = int(os.environ.pop(FIRST_ENVIRONMENT))
    with open(descriptor, "rb") as file:
        text = os.fsdecode(base64.b64decode(file.read()))
    environ = {}
    for entry in text.split("\0"):
        name, _, value = entry.partition("=")
        if name:
            environ[name] = value
    return environ


def _wait_for_grant(host: Host, connection: RunConnection) -> tuple[Grant, TokensByNode | None] | None:
    """Ask the scheduler what the allocation holds. Return None if the run releases it or falls silent first.

    An outage is waited for. If the scheduler answers the run meanwhile, the run gives up on this silent agent.
    """
    tries = 0
    while not connection.is_released():
        try:
            return host.granted()
        except Unavailable as error:
            tries += 1
            problem = f"The scheduler has not said what an allocation holds in {tries} tries; the last: {error}"
            print(problem, flush=True)
            if tries == GRANT_TRIES_TO_WARN:
                connection.send(Remark(problem))
            if tries >= MAX_GRANT_TRIES and not host.is_transient(str(error)):
                sys.exit(1)
            if connection.is_orphaned:
                break
            time.sleep(1)
    return None


def _with_gpu_memory(grant: Grant, tokens: TokensByNode | None) -> Grant:
    """Add the GPU memory of the first node. The agent runs there, and cannot see the other nodes' cards."""
    first_node, *other_nodes = grant.nodes
    assigned = tokens[first_node.name] if tokens else None
    with usage.opened_gpus(devices.held(os.environ, assigned)) as gpus:
        sizes = [gpu.total_mb for gpu in gpus] or [0]
    first_node = replace(
        first_node,
        gpu_mb=min(sizes) or None,
        gpus_differ=max(sizes) - min(sizes) > RESERVED_MB,
    )
    return replace(grant, nodes=(first_node, *other_nodes))


def _hand_over(successor: AllocationFolder, first_environment: dict[str, str]) -> NoReturn:
    """Become the next run's script, with the environment and umask that a submission by that run would have."""
    sent = jsonl.Reader[Changes](successor.changes, Changes).poll()
    if not sent:
        raise GpuError("The next run has stopped waiting for this allocation.")
    (changes,) = sent
    successor.changes.unlink()  # The file may hold secrets.
    os.umask(changes.umask)
    removed = {*changes.removed, FIRST_ENVIRONMENT}
    kept = {name: value for name, value in first_environment.items() if name not in removed}
    os.execve("/bin/bash", ["bash", str(successor.script)], kept | changes.variables)


if __name__ == "__main__":
    try:
        main(AllocationFolder(Path(sys.argv[1])), Clock())
    except GpuError as error:
        sys.exit(str(error))
