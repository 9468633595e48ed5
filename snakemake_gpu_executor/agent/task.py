"""Runs as each task of a launch: narrows its GPUs, supervises the user's command and reports."""

import os
import socket
import subprocess
import sys
from pathlib import Path

from snakemake_gpu_executor.agent import LAUNCH, environment, exec_session, processes
from snakemake_gpu_executor.agent.launch import TaskFolder, task_variables
from snakemake_gpu_executor.agent.memory import MemoryGuard
from snakemake_gpu_executor.agent.processes import Channel, ProcessTree
from snakemake_gpu_executor.agent.usage import UsageSampler
from snakemake_gpu_executor.protocol import jsonl
from snakemake_gpu_executor.protocol.agent_config import AgentConfig
from snakemake_gpu_executor.protocol.gpu_load import LoadFile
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

# Seconds between reads of the job's orders.
ORDER_POLL_INTERVAL = 0.25


class TaskSupervisor:
    """Does for one task what the supervisor does for a job. `parent` is the process that the scheduler started."""

    def __init__(self, share: JobShare, launch: Launch, parent: Channel[Order, Order]) -> None:
        assert share.tasks
        self._share = share
        self._launch = launch
        self._parent = parent
        self._folder = AllocationFolder(Path(share.allocation))
        self._host = host_for(AgentConfig.read(self._folder.config))
        self._rank = self._host.rank(share.layout)
        self._part, local_rank = share.layout.ranks()[self._rank]

        self._node_tokens = devices.held(os.environ, self._part.devices)[: self._part.gpus]
        self._tokens = self._node_tokens
        if count := share.layout.gpus_per_task:
            self._tokens = self._node_tokens[local_rank * count : (local_rank + 1) * count]

        self._held_devices = tuple((self._part.node, device) for device in self._host.node_wide(self._tokens))
        shares_gpus = not share.layout.gpus_per_task and self._part.tasks > 1
        shown_devices = () if shares_gpus and local_rank else self._held_devices
        self._usage = UsageSampler(
            self._tokens,
            shares_gpu=shares_gpus,
            load_files=[LoadFile(self._folder, share.job, device) for device in shown_devices],
        )

        tasks = TaskFolder(Path(share.tasks))
        self._orders = jsonl.Reader[ToJob](tasks.orders, ToJob)
        self._report_file = tasks.report_file(launch.name, self._rank)

    def run(self) -> None:
        """Run the command, and report its exit code.

        This process exits with 0 regardless, since to LSF a task that fails is a reason to kill the whole allocation.
        """
        node = self._part.node
        jsonl.append(self._report_file, TaskStarted(self._held_devices))

        environ = self._environment_with_rank()
        job_scratch = environment.adapt_for_task(environ, self._share, self._launch.folders, node)
        environment.add_share(environ, self._share, self._host)
        memory = MemoryGuard(self._host, self._share.memory, shares_step=False)
        tree = ProcessTree(self._folder.fence, self._host.launchers)
        try:
            child = subprocess.Popen(
                self._launch.command,
                env=environ,
                cwd=self._launch.directory,
                close_fds=False,  # MPI libraries reach Slurm through a descriptor.
                preexec_fn=memory.raise_oom_score,
            )
        except OSError as error:
            print(f"snakemake-gpu launch: {error}", file=sys.stderr)
            code = processes.CANNOT_RUN
        else:
            code = tree.wait(child.pid, lambda: self._next_orders(tree, memory, environ))

        if tree.fenced:  # The job's supervisor may no longer reach this node.
            job_scratch.remove()
        if self._report_file.exists():  # The supervisor removes the file when the job is over.
            report = TaskExited(
                code=code,
                was_ended=tree.ending,
                out_of_memory=memory.blame(code),
                left_mb=memory.left_in_files_mb(),
                launch=self._launch.name,
                node=node,
                usage=self._usage.summary(),
                unkillable=processes.describe_unkillable(tree.unkillable),
            )
            jsonl.append(self._report_file, report)

    def _environment_with_rank(self) -> dict[str, str]:
        layout = self._share.layout
        launch = self._launch
        environ = self._host.task_environment(layout, self._rank)
        if self._tokens or not self._part.gpus:
            devices.narrow(environ, self._tokens)
        values = task_variables(layout, rank=self._rank, port=launch.port, master=launch.master, command=launch.command)
        devices.export(environ, values)
        return environ

    def _next_orders(self, tree: ProcessTree, memory: MemoryGuard, environ: dict[str, str]) -> list[Order]:
        """Wait a moment, and return the orders from the parent or else those in the job's folder."""
        self._usage.sample_if_due()
        if memory.has_lost_a_process():
            return [Kill(self._share.job)]
        if tree.wakeup.wait([self._parent], ORDER_POLL_INTERVAL):
            from_parent = self._parent.receive()
            if self._parent.closed:
                from_parent.append(Kill(self._share.job))
            return from_parent
        try:
            written = self._orders.read()
        except FileNotFoundError:  # The job is over.
            return [Kill(self._share.job)]
        except OSError:
            return []
        orders: list[Order] = []
        for order in written:
            is_for_this_launch = isinstance(order, Warn) or order.launch in (None, self._launch.name)
            if not is_for_this_launch:
                continue
            if not isinstance(order, Exec):
                orders.append(order)
            elif self._rank == 0:
                self._start_exec_session(order, environ)
        return orders

    def _start_exec_session(self, order: Exec, environ: dict[str, str]) -> None:
        """Run a command beside the task, with all of the job's GPUs on this node."""
        session_environ = dict(environ)
        devices.narrow(session_environ, self._node_tokens)
        exec_session.start(order, self._folder, session_environ)


def _fork_below_the_task(job: str) -> Channel[Order, Order]:
    """Fork, and return in the child with a channel from the parent.

    A scheduler signals either its task alone or all processes below it, and only a child can tell which. The parent
    turns a signal into an order, which the child passes on unless it got the signal too.
    """
    parent_end, child_end = (end.detach() for end in socket.socketpair())
    pid = os.fork()
    if pid == 0:
        os.close(parent_end)
        return Channel(child_end, child_end, Order, is_parent=False)
    wakeup = processes.Wakeup()
    child = Channel[Order, Order](parent_end, parent_end, Order, is_parent=True)
    while True:
        codes = processes.reap().codes
        if pid in codes:
            os._exit(0 if codes[pid] == 0 else 1)
        wakeup.wait([], timeout=None)
        if wakeup.ending:
            child.send(Terminate(job))


def main() -> None:
    share: JobShare = jsonl.decode(os.environ[SHARE], JobShare, SHARE)
    launch: Launch = jsonl.decode(os.environ[LAUNCH], Launch, LAUNCH)
    parent = _fork_below_the_task(share.job)
    TaskSupervisor(share, launch, parent).run()


if __name__ == "__main__":
    main()
