"""The process that a step runs. It imports Snakemake once, and forks a supervisor for each job."""

import os
import socket
import sys
from pathlib import Path

import psutil

from snakemake_gpu_executor.agent import interpreter, processes, scratch
from snakemake_gpu_executor.agent.processes import Channel, Wakeup
from snakemake_gpu_executor.agent.supervisor import Supervisor
from snakemake_gpu_executor.protocol.folders import AllocationFolder
from snakemake_gpu_executor.protocol.mailbox import Record
from snakemake_gpu_executor.schedulers import host_for
from snakemake_gpu_executor.schedulers.base import AgentConfig


class Worker:
    def __init__(self, folder: AllocationFolder) -> None:
        self._folder = folder
        self._config = AgentConfig.read(folder.config)
        self._agent = Channel(os.dup(0), os.dup(1))
        os.dup2(2, 1)  # whatever an import prints must not reach the agent
        self._wakeup = Wakeup()
        self._supervisors: dict[str, tuple[int, Channel]] = {}

    def serve(self) -> None:
        processes.adopt_orphans()
        scratch.sweep()
        if not self._config.fresh_steps:
            interpreter.preload()
        self._agent.send(type="ready")
        has_said_so = False
        while self._supervisors or not (self._agent.closed or self._wakeup.ending):
            channels = [channel for _, channel in self._supervisors.values()] + [self._agent] * (not self._agent.closed)
            ready = self._wakeup.wait((channel.read_end for channel in channels), None)
            if self._wakeup.ending and not has_said_so:
                has_said_so = True
                self._agent.send(type="ending")
                self._tell_all("terminate")
            for key, (_, channel) in list(self._supervisors.items()):
                if channel.read_end in ready:
                    self._hear_supervisor(key, channel)
            if self._agent.read_end in ready:
                self._hear_agent()
            processes.reap()

    def _tell_all(self, order: str) -> None:
        for _, channel in self._supervisors.values():
            channel.send(type=order)

    def _hear_agent(self) -> None:
        for order in self._agent.receive():
            if order["type"] == "run":
                self._start(order)
            elif order["job"] in self._supervisors:
                self._supervisors[order["job"]][1].send(**order)
        if self._agent.closed:
            self._tell_all("kill")

    def _start(self, job: Record) -> None:
        ours, theirs = (end.detach() for end in socket.socketpair())
        if (pid := os.fork()) == 0:
            os.setsid()
            self._wakeup.close()
            others = [channel.read_end for _, channel in self._supervisors.values()]
            for descriptor in (ours, self._agent.read_end, self._agent.write_end, *others):
                os.close(descriptor)
            Supervisor(job, Channel(theirs, theirs), host_for(self._config), self._folder).run()
        os.close(theirs)
        self._supervisors[job["key"]] = pid, Channel(ours, ours)

    def _hear_supervisor(self, key: str, channel: Channel) -> None:
        records = channel.receive()
        has_ended = any(record["type"] == "ended" for record in records)
        if has_ended or channel.closed:
            del self._supervisors[key]
            os.close(channel.read_end)
        if channel.closed and not has_ended:
            processes.end_all(self._strays)
            scratch.sweep()
            records.append({"type": "crashed", "job": key})
        for record in records:
            self._agent.send(**record)

    def _strays(self) -> list[psutil.Process]:
        """What a dead supervisor left to us."""
        supervisors = {pid for pid, _ in self._supervisors.values()}
        return [p for p in processes.descendants() if p.pid not in supervisors and not _is_below(p, supervisors)]


def _is_below(process: psutil.Process, ancestors: set[int]) -> bool:
    try:
        return any(parent.pid in ancestors for parent in process.parents())
    except psutil.Error:
        return False


if __name__ == "__main__":
    Worker(AllocationFolder(Path(sys.argv[1]))).serve()
    os._exit(0)
