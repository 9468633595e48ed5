"""Runs as each task of a launch: narrows its GPUs, supervises the user's command and reports."""

import os
import subprocess
import sys
from pathlib import Path

from snakemake_gpu_executor.agent.launch import LAUNCH, SHARE, TaskFolder, task_variables
from snakemake_gpu_executor.agent.process_tree import ProcessTree
from snakemake_gpu_executor.agent.scratch import Scratch
from snakemake_gpu_executor.protocol import codec, mailbox
from snakemake_gpu_executor.protocol.config import AgentConfig
from snakemake_gpu_executor.protocol.folders import AllocationFolder
from snakemake_gpu_executor.protocol.messages import JobShare, Kill, Launch, Order, TaskExited, TaskStarted, Warn
from snakemake_gpu_executor.schedulers import devices, host_for

CANNOT_RUN = 127


def main() -> None:
    share: JobShare = codec.decode(os.environ[SHARE], JobShare, SHARE)
    launch: Launch = codec.decode(os.environ[LAUNCH], Launch, LAUNCH)
    assert share.tasks
    folder, tasks = AllocationFolder(Path(share.allocation)), TaskFolder(Path(share.tasks))
    host, layout = host_for(AgentConfig.read(folder.config)), share.layout
    rank = host.rank(layout)
    part, local_rank = layout.ranks()[rank]
    tokens = list((devices.visible(os.environ) or []) if part.devices is None else part.devices)[: part.gpus]
    if count := layout.gpus_per_task:
        tokens = tokens[local_rank * count : (local_rank + 1) * count]
    report = tasks.report(launch.name, rank)
    mailbox.append(report, TaskStarted(tuple((part.node, device) for device in host.node_wide(tokens))))

    environ, scratch = dict(os.environ), None
    if tokens or not part.gpus:
        devices.narrow(environ, tokens)
    devices.export(environ, task_variables(layout, rank, launch.port, launch.master))
    devices.export(environ, {"SNAKEMAKE_GPU_NODE": part.node})
    if part.node != layout.parts[0].node:  # the job's own folder is on its first node
        scratch = Scratch()
        environ |= dict.fromkeys(("TMPDIR", "TMP", "TEMP", "TEMPDIR"), str(scratch.path))
    tree, reader = ProcessTree(folder.fence), mailbox.Reader[Order](tasks.orders, Order)

    def orders() -> list[Order]:
        tree.wakeup.wait([], 0.25)
        try:
            return [order for order in reader.read() if isinstance(order, Warn) or order.launch in (None, launch.name)]
        except OSError as error:
            return [Kill(share.job)] if isinstance(error, FileNotFoundError) else []  # the job is over

    try:
        # Descriptors stay open, because MPI libraries reach Slurm through one.
        child = subprocess.Popen(launch.command, env=environ, cwd=launch.directory, close_fds=False)
    except OSError as error:
        print(f"snakemake-gpu launch: {error}", file=sys.stderr)
        code = CANNOT_RUN
    else:
        code = tree.wait(child.pid, orders)
    if scratch:
        scratch.remove()
    # The exit code stays 0: to LSF, a task that fails is a reason to kill the whole allocation.
    if report.exists():
        mailbox.append(report, TaskExited(code, tree.ending))


if __name__ == "__main__":
    main()
