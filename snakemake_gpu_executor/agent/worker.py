"""The process that a step runs. It imports Snakemake once, and forks a supervisor for each job."""

import os
import socket
import sys
from collections.abc import Callable
from pathlib import Path

import psutil

from snakemake_gpu_executor.agent import interpreter, mps, processes, scratch
from snakemake_gpu_executor.agent.channel import Channel
from snakemake_gpu_executor.agent.processes import Wakeup
from snakemake_gpu_executor.agent.supervisor import Supervisor
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.protocol import messages
from snakemake_gpu_executor.protocol.agent_config import AgentConfig
from snakemake_gpu_executor.protocol.messages import FromSupervisor, FromWorker, Order, RunJob, ToJob, ToWorker
from snakemake_gpu_executor.protocol.paths import AllocationFolder
from snakemake_gpu_executor.schedulers import devices, host_for


class Worker:
    def __init__(self, folder: AllocationFolder) -> None:
        self._folder = folder
        self._host = host_for(AgentConfig.read(folder.config))
        self._agent = Channel[FromWorker, ToWorker](os.dup(0), os.dup(1), ToWorker, is_parent=False)
        os.dup2(2, 1)  # whatever an import prints must not reach the agent
        self._wakeup = Wakeup()
        self._mps = mps.Service(lambda text: self._agent.send(messages.Remark(text)))
        self._supervisors: dict[str, tuple[int, Channel[ToJob, FromSupervisor]]] = {}

    def serve(self) -> None:
        processes.adopt_orphans()
        scratch.sweep()
        if not self._host.config.fresh_steps:
            interpreter.preload()
        self._agent.send(messages.Ready())
        has_said_so = False
        while self._supervisors or not (self._agent.closed or self._wakeup.ending):
            channels = [channel for _, channel in self._supervisors.values()]
            ready = self._wakeup.wait([*channels, *[self._agent] * (not self._agent.closed)], None)
            if self._wakeup.ending and not has_said_so:
                has_said_so = True
                self._agent.send(messages.Signalled())
                self._tell_all(messages.Terminate)
            for job, (_, channel) in list(self._supervisors.items()):
                if channel in ready:
                    self._hear_supervisor(job, channel)
            if self._agent in ready:
                self._hear_agent()
            processes.reap()
        self._mps.stop()

    def _tell_all(self, order: Callable[[str], Order]) -> None:
        for job, (_, channel) in self._supervisors.items():
            channel.send(order(job))

    def _hear_agent(self) -> None:
        for order in self._agent.receive():
            if isinstance(order, RunJob):
                self._start(order)
            elif order.job in self._supervisors:
                self._supervisors[order.job][1].send(order)
        if self._agent.closed:
            self._tell_all(messages.Kill)

    def _start(self, order: RunJob) -> None:
        daemon = None
        if not order.layout.fraction:
            self._mps.stop()
        elif self._host.config.mps:
            daemon = self._mps.daemon_for(devices.held(os.environ, order.layout.parts[0].devices))
        ours, theirs = (end.detach() for end in socket.socketpair())
        if (pid := os.fork()) == 0:
            os.setsid()
            self._wakeup.close()
            others = [channel.read_end for _, channel in self._supervisors.values()]
            for descriptor in (ours, self._agent.read_end, self._agent.write_end, *others):
                os.close(descriptor)
            channel = Channel[FromSupervisor, ToJob](theirs, theirs, ToJob, is_parent=False)
            Supervisor(order, channel, self._host, self._folder, daemon).run()
        os.close(theirs)
        self._supervisors[order.job] = pid, Channel(ours, ours, FromSupervisor, is_parent=True)

    def _hear_supervisor(self, job: str, channel: Channel[ToJob, FromSupervisor]) -> None:
        reports: list[FromWorker] = [*channel.receive()]
        has_exited = any(isinstance(report, messages.Exited) for report in reports)
        if has_exited or channel.closed:
            del self._supervisors[job]
            os.close(channel.read_end)
        if channel.closed and not has_exited:
            processes.end_all(self._strays)
            scratch.sweep()
            reports.append(messages.Crashed(job))
        for report in reports:
            self._agent.send(report)

    def _strays(self) -> list[psutil.Process]:
        """What a dead supervisor left to us."""
        supervisors = {pid for pid, _ in self._supervisors.values()} | self._mps.pids
        return [p for p in processes.descendants() if p.pid not in supervisors and not _is_below(p, supervisors)]


def _is_below(process: psutil.Process, ancestors: set[int]) -> bool:
    try:
        return any(parent.pid in ancestors for parent in process.parents())
    except psutil.Error:
        return False


if __name__ == "__main__":
    try:
        Worker(AllocationFolder(Path(sys.argv[1]))).serve()
    except GpuError as error:
        sys.exit(str(error))
    os._exit(0)
