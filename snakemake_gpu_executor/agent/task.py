"""Runs as each task of a launch: narrows its GPUs, supervises the user's command and reports."""

import json
import os
import subprocess
import sys
from pathlib import Path

from snakemake_gpu_executor.agent.launch import LAUNCH, SHARE, TaskFolder, layout_of, task_variables
from snakemake_gpu_executor.agent.process_tree import ProcessTree
from snakemake_gpu_executor.agent.scratch import Scratch
from snakemake_gpu_executor.protocol import mailbox
from snakemake_gpu_executor.protocol.folders import AllocationFolder
from snakemake_gpu_executor.protocol.mailbox import Record
from snakemake_gpu_executor.schedulers import devices, host_for
from snakemake_gpu_executor.schedulers.base import AgentConfig

CANNOT_RUN = 127


def main() -> None:
    share, launch = json.loads(os.environ[SHARE]), json.loads(os.environ[LAUNCH])
    folder, tasks = AllocationFolder(Path(share["allocation"])), TaskFolder(Path(share["tasks"]))
    host, layout = host_for(AgentConfig.read(folder.config)), layout_of(share)
    rank = host.rank(layout)
    part, local_rank = layout.ranks()[rank]
    tokens = list((devices.visible(os.environ) or []) if part.devices is None else part.devices)[: part.gpus]
    if count := layout.gpus_per_task:
        tokens = tokens[local_rank * count : (local_rank + 1) * count]
    report = tasks.report(launch["name"], rank)
    mailbox.append(report, {"node": part.node, "devices": host.node_wide(tokens)})

    environ, scratch = dict(os.environ), None
    if tokens or not part.gpus:
        devices.narrow(environ, tokens)
    devices.export(environ, task_variables(layout, rank, launch["port"], launch["master"]))
    devices.export(environ, {"SNAKEMAKE_GPU_NODE": part.node})
    if part.node != layout.parts[0].node:  # the job's own folder is on its first node
        scratch = Scratch()
        environ |= dict.fromkeys(("TMPDIR", "TMP", "TEMP", "TEMPDIR"), str(scratch.path))
    tree, reader = ProcessTree(folder.fence), mailbox.Reader(tasks.orders)

    def orders() -> list[Record]:
        tree.wakeup.wait([], 0.25)
        try:
            return [order for order in reader.read() if order.get("launch") in (None, launch["name"])]
        except OSError as error:
            return [{"type": "kill"}] if isinstance(error, FileNotFoundError) else []  # the job is over

    try:
        # Descriptors stay open, because MPI libraries reach Slurm through one.
        child = subprocess.Popen(launch["command"], env=environ, cwd=launch["directory"], close_fds=False)
    except OSError as error:
        print(f"snakemake-gpu launch: {error}", file=sys.stderr)
        code = CANNOT_RUN
    else:
        code = tree.wait(child.pid, orders)
    if scratch:
        scratch.remove()
    # The exit code stays 0: to LSF, a task that fails is a reason to kill the whole allocation.
    if report.exists():
        mailbox.append(report, {"code": code, "ending": tree.ending})


if __name__ == "__main__":
    main()
