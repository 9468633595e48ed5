"""The process that a step runs. It imports Snakemake once, and forks a supervisor for each job.

The worker reads the agent's orders from its standard input and reports on its standard output, which the scheduler's
launcher carries between nodes.
"""

import os
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil

from snakemake_gpu_executor.agent import interpreter, mps, processes, scratch
from snakemake_gpu_executor.agent.processes import Channel, Wakeup
from snakemake_gpu_executor.agent.supervisor import Supervisor
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.protocol import messages
from snakemake_gpu_executor.protocol.agent_config import AgentConfig
from snakemake_gpu_executor.protocol.messages import FromSupervisor, FromWorker, Order, RunJob, ToJob, ToWorker
from snakemake_gpu_executor.protocol.paths import AllocationFolder
from snakemake_gpu_executor.schedulers import devices, host_for


class SupervisorHandle(NamedTuple):
    pid: int
    channel: Channel[ToJob, FromSupervisor]


class Worker:
    def __init__(self, folder: AllocationFolder) -> None:
        self._folder = folder
        self._host = host_for(AgentConfig.read(folder.config))
        self._agent = Channel[FromWorker, ToWorker](os.dup(0), os.dup(1), ToWorker, is_parent=False)
        os.dup2(2, 1)  # Whatever an import prints must not reach the agent.
        self._wakeup = Wakeup()
        self._mps = mps.MpsService(warn=lambda text: self._agent.send(messages.Remark(text)))
        self._supervisors: dict[str, SupervisorHandle] = {}  # by job

    def serve(self) -> None:
        """Run jobs until the step is retired or signalled, and its last job is over."""
        processes.adopt_orphans()
        scratch.sweep()
        if not self._host.config.fresh_steps:  # A step that serves a single job would gain nothing.
            interpreter.preload()
        self._agent.send(messages.Ready())

        has_reported_signal = False
        while self._supervisors or not (self._agent.closed or self._wakeup.ending):
            readable = self._wait()
            if self._wakeup.ending and not has_reported_signal:
                has_reported_signal = True
                self._agent.send(messages.Signalled())
                self._send_to_all_jobs(messages.Terminate)
            for job, supervisor in list(self._supervisors.items()):
                if supervisor.channel in readable:
                    self._handle_supervisor_reports(job, supervisor.channel)
            if self._agent in readable:
                self._handle_orders()
            processes.reap()
        self._mps.stop()

    def _wait(self) -> list[processes.AnyChannel]:
        channels: list[processes.AnyChannel] = [supervisor.channel for supervisor in self._supervisors.values()]
        if not self._agent.closed:
            channels.append(self._agent)
        return self._wakeup.wait(channels, timeout=None)

    def _send_to_all_jobs(self, order_for: Callable[[str], Order]) -> None:
        for job, supervisor in self._supervisors.items():
            supervisor.channel.send(order_for(job))

    def _handle_orders(self) -> None:
        for order in self._agent.receive():
            if isinstance(order, RunJob):
                self._fork_supervisor(order)
            elif order.job in self._supervisors:
                self._supervisors[order.job].channel.send(order)
        if self._agent.closed:
            self._send_to_all_jobs(messages.Kill)

    def _prepare_mps(self, order: RunJob) -> mps.MpsDaemon | None:
        """Return the daemon for a job that shares its GPU under MPS. Stop the daemon for a job that does not share."""
        if not order.layout.fraction:
            self._mps.stop()
            return None
        if not self._host.config.mps or not order.gpu.uses_mps:
            return None
        tokens = devices.held(os.environ, order.layout.parts[0].devices)
        return self._mps.daemon_for(tokens)

    def _fork_supervisor(self, order: RunJob) -> None:
        daemon = self._prepare_mps(order)
        parent_end, child_end = (end.detach() for end in socket.socketpair())
        pid = os.fork()
        if pid == 0:
            os.setsid()
            os.close(parent_end)
            self._close_in_fork()
            to_worker = Channel[FromSupervisor, ToJob](child_end, child_end, ToJob, is_parent=False)
            Supervisor(order, to_worker, self._host, self._folder, daemon).run()
        os.close(child_end)
        channel = Channel[ToJob, FromSupervisor](parent_end, parent_end, FromSupervisor, is_parent=True)
        self._supervisors[order.job] = SupervisorHandle(pid, channel)

    def _close_in_fork(self) -> None:
        """Close a fork's copies of the worker's channels, which would hide the worker's death from the other ends."""
        self._wakeup.close()
        os.close(self._agent.read_end)
        os.close(self._agent.write_end)
        for supervisor in self._supervisors.values():
            os.close(supervisor.channel.read_end)

    def _handle_supervisor_reports(self, job: str, channel: Channel[ToJob, FromSupervisor]) -> None:
        """Pass a supervisor's reports on to the agent, and clean up after one that died without its last."""
        reports: list[FromWorker] = list(channel.receive())
        has_exited = any(isinstance(report, messages.Exited) for report in reports)
        if has_exited or channel.closed:
            del self._supervisors[job]
            os.close(channel.read_end)
        if channel.closed and not has_exited:
            unkillable = processes.end_all(self._orphans)
            scratch.sweep()
            reports.append(messages.Crashed(job, processes.describe_unkillable(unkillable)))
        for report in reports:
            self._agent.send(report)

    def _orphans(self) -> list[psutil.Process]:
        """Return the descendants that belong to no living supervisor, and not to MPS."""
        owners = {supervisor.pid for supervisor in self._supervisors.values()} | self._mps.pids
        return [process for process in processes.descendants() if not _belongs_to(process, owners)]


def _belongs_to(process: psutil.Process, owners: set[int]) -> bool:
    """Return whether the process, or an ancestor of it, has one of those ids."""
    try:
        return process.pid in owners or any(parent.pid in owners for parent in process.parents())
    except psutil.Error:
        return False


if __name__ == "__main__":
    try:
        Worker(AllocationFolder(Path(sys.argv[1]))).serve()
    except GpuError as error:
        sys.exit(str(error))
    os._exit(0)  # An orderly exit would tear down all of Snakemake's modules, for nothing.
