"""Runs as each task of a launch: narrows its GPUs, supervises the user's command and reports."""

import os
import socket
import subprocess
import sys
from pathlib import Path

from snakemake_gpu_executor.agent import environment, processes, rendezvous, visitor
from snakemake_gpu_executor.agent.channel import Channel
from snakemake_gpu_executor.agent.launch import LAUNCH, TaskFolder
from snakemake_gpu_executor.agent.memory import MemoryGuard
from snakemake_gpu_executor.agent.process_tree import ProcessTree
from snakemake_gpu_executor.protocol import jsonl
from snakemake_gpu_executor.protocol.agent_config import AgentConfig
from snakemake_gpu_executor.protocol.messages import (
    SHARE,
    Exec,
    JobShare,
    Kill,
    Launch,
    Order,
    TaskExited,
    TaskStarted,
    Terminate,
    ToJob,
    Warn,
)
from snakemake_gpu_executor.protocol.paths import AllocationFolder
from snakemake_gpu_executor.schedulers import devices, host_for


def main() -> None:
    share: JobShare = jsonl.decode(os.environ[SHARE], JobShare, SHARE)
    launch: Launch = jsonl.decode(os.environ[LAUNCH], Launch, LAUNCH)
    assert share.tasks
    parent = _fork_below_the_task(share.job)
    folder, tasks = AllocationFolder(Path(share.allocation)), TaskFolder(Path(share.tasks))
    host, layout = host_for(AgentConfig.read(folder.config)), share.layout
    rank = host.rank(layout)
    part, local_rank = layout.ranks()[rank]
    tokens = on_node = devices.held(os.environ, part.devices)[: part.gpus]
    if count := layout.gpus_per_task:
        tokens = tokens[local_rank * count : (local_rank + 1) * count]
    report = tasks.report(launch.name, rank)
    jsonl.append(report, TaskStarted(tuple((part.node, device) for device in host.node_wide(tokens))))

    environ = host.task_environment(layout, rank)
    if tokens or not part.gpus:
        devices.narrow(environ, tokens)
    devices.export(environ, rendezvous.task_variables(layout, rank, launch.port, launch.master, launch.command))
    scratch = environment.adapt_for_task(environ, share, launch.folders, part.node)
    environment.add_share(environ, share, host)
    memory = MemoryGuard(host, share.memory, shares_step=False)
    tree, reader = ProcessTree(folder.fence, host.launchers), jsonl.Reader[ToJob](tasks.orders, ToJob)

    def orders() -> list[Order]:
        if tree.wakeup.wait([parent], 0.25):
            return [*parent.receive(), *[Kill(share.job)] * parent.closed]
        try:
            ours = [order for order in reader.read() if isinstance(order, Warn) or order.launch in (None, launch.name)]
        except OSError as error:
            return [Kill(share.job)] if isinstance(error, FileNotFoundError) else []  # the job is over
        for order in (order for order in ours if isinstance(order, Exec) and rank == 0):
            devices.narrow(beside := dict(environ), on_node)
            visitor.start(order, folder, beside)
        return [order for order in ours if not isinstance(order, Exec)]

    try:
        # Descriptors stay open, because MPI libraries reach Slurm through one.
        child = subprocess.Popen(
            launch.command, env=environ, cwd=launch.directory, close_fds=False, preexec_fn=memory.offer_as_victim
        )
    except OSError as error:
        print(f"snakemake-gpu launch: {error}", file=sys.stderr)
        code = processes.CANNOT_RUN
    else:
        code = tree.wait(child.pid, orders)
    if tree.fenced:  # The job's supervisor may no longer reach this node.
        scratch.remove()
    # The exit code stays 0: to LSF, a task that fails is a reason to kill the whole allocation.
    if report.exists():
        jsonl.append(report, TaskExited(code, tree.ending, memory.blame(code), memory.left_in_files_mb()))


def _fork_below_the_task(job: str) -> Channel[Order, Order]:
    """Returns in the child. A scheduler signals its task alone or all below it, and only a child can tell which."""
    ours, theirs = (end.detach() for end in socket.socketpair())
    if (pid := os.fork()) == 0:
        os.close(ours)
        return Channel(theirs, theirs, Order, is_parent=False)
    wakeup, child = processes.Wakeup(), Channel[Order, Order](ours, ours, Order, is_parent=True)
    while pid not in (codes := processes.reap()[0]):
        wakeup.wait([], None)
        if wakeup.ending:
            child.send(Terminate(job))
    os._exit(codes[pid] != 0)


if __name__ == "__main__":
    main()
