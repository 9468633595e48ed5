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

from snakemake_gpu_executor.agent import cache, interpreter, mps, processes, scratch
from snakemake_gpu_executor.agent.processes import Channel, Wakeup
from snakemake_gpu_executor.agent.supervisor import supervise
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.results import FailureCause
from snakemake_gpu_executor.model.shapes import EPSILON
from snakemake_gpu_executor.protocol import messages
from snakemake_gpu_executor.protocol.agent_config import AgentConfig
from snakemake_gpu_executor.protocol.messages import FromSupervisor, FromWorker, Order, RunJob, ToWorker
from snakemake_gpu_executor.protocol.paths import AllocationFolder
from snakemake_gpu_executor.schedulers import devices, host_for


class SupervisorHandle(NamedTuple):
    process: psutil.Process
    channel: Channel[ToWorker, FromSupervisor]
    job: RunJob  # This is its current job, or its last one while it is idle.


class Worker:
    def __init__(self, folder: AllocationFolder) -> None:
        self._folder = folder
        self._host = host_for(AgentConfig.read(folder.config))
        self._agent = Channel[FromWorker, ToWorker](os.dup(0), os.dup(1), ToWorker, is_parent=False)
        os.dup2(2, 1)  # Whatever an import prints must not reach the agent.
        self._wakeup = Wakeup()
        self._mps = mps.MpsService(warn=lambda text: self._agent.send(messages.Remark(text)))
        self._supervisors: dict[str, SupervisorHandle] = {}  # by job
        self._idle: list[SupervisorHandle] = []  # Each of these keeps a resident process. The latest comes last.
        self._dismissed: list[psutil.Process] = []  # These supervisors are ending their resident processes.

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
            for supervisor in [idle for idle in self._idle if idle.channel in readable]:  # It has died.
                self._dismiss(supervisor)
                self._clean_up_after(supervisor)
            for job, supervisor in list(self._supervisors.items()):
                if supervisor.channel in readable:
                    self._handle_supervisor_reports(job, supervisor)
            if self._agent in readable:
                self._handle_orders()
            processes.reap()
        self._dismiss_all()
        processes.wait_until_gone(self._dismissed)
        self._mps.stop()
        # The agent of an allocation that is being ended can start no step to remove the cache from this node.
        if self._wakeup.ending and not scratch.has_running_job(str(self._folder.path)):
            cache.remove_here(self._folder)

    def _wait(self) -> list[processes.AnyChannel]:
        channels: list[processes.AnyChannel] = [supervisor.channel for supervisor in self._all_supervisors()]
        if not self._agent.closed:
            channels.append(self._agent)
        return self._wakeup.wait(channels, timeout=None)

    def _all_supervisors(self) -> list[SupervisorHandle]:
        return [*self._supervisors.values(), *self._idle]

    def _send_to_all_jobs(self, order_for: Callable[[str], Order]) -> None:
        for job, supervisor in self._supervisors.items():
            supervisor.channel.send(order_for(job))

    def _handle_orders(self) -> None:
        for order in self._agent.receive():
            if isinstance(order, RunJob):
                self._start_job(order)
            elif order.job in self._supervisors:
                self._supervisors[order.job].channel.send(order)
        if self._agent.closed:
            self._send_to_all_jobs(messages.Kill)

    def _start_job(self, order: RunJob) -> None:
        """Give the job to the supervisor of a resident process that suits it, or else to a new one."""
        for supervisor in reversed(self._idle):
            if order.can_use_process_of(supervisor.job):
                self._idle.remove(supervisor)
                self._supervisors[order.job] = supervisor._replace(job=order)
                supervisor.channel.send(order)
                return
        while self._idle and not _fit_in_step([order, *(supervisor.job for supervisor in self._all_supervisors())]):
            self._dismiss(self._idle[0])
        self._fork_supervisor(order)

    def _dismiss(self, supervisor: SupervisorHandle) -> None:
        """Have an idle supervisor end its resident process, and exit."""
        self._idle.remove(supervisor)
        os.close(supervisor.channel.read_end)
        self._dismissed = [*filter(processes.is_running, self._dismissed), supervisor.process]

    def _dismiss_all(self) -> None:
        while self._idle:
            self._dismiss(self._idle[0])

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
            processes.wait_until_gone(self._dismissed)  # The job needs their memory.
            to_worker = Channel[FromSupervisor, ToWorker](child_end, child_end, ToWorker, is_parent=False)
            supervise(order, to_worker, self._host, self._folder, daemon)
        os.close(child_end)
        channel = Channel[ToWorker, FromSupervisor](parent_end, parent_end, FromSupervisor, is_parent=True)
        self._supervisors[order.job] = SupervisorHandle(psutil.Process(pid), channel, order)

    def _close_in_fork(self) -> None:
        """Close a fork's copies of the worker's channels, which would hide the worker's death from the other ends."""
        self._wakeup.close()
        os.close(self._agent.read_end)
        os.close(self._agent.write_end)
        for supervisor in self._all_supervisors():
            os.close(supervisor.channel.read_end)

    def _handle_supervisor_reports(self, job: str, supervisor: SupervisorHandle) -> None:
        """Pass a supervisor's reports on to the agent, and clean up after one that died without its last."""
        reports: list[FromWorker] = list(supervisor.channel.receive())
        end = next((report for report in reports if isinstance(report, messages.Exited)), None)
        if end or supervisor.channel.closed:
            del self._supervisors[job]
            self._idle.append(supervisor)
            if not end or not end.keeps_process:
                self._dismiss(supervisor)
        # After a fault, MPS takes no client until all of its old ones are gone.
        if end and end.logged_cause is FailureCause.GPU_FAULT:
            self._dismiss_all()
        if supervisor.channel.closed and not end:
            reports.append(messages.Crashed(job, processes.describe_unkillable(self._clean_up_after(supervisor))))
        for report in reports:
            self._agent.send(report)

    def _clean_up_after(self, dead: SupervisorHandle) -> list[psutil.Process]:
        """End and remove what a dead supervisor has left. Return the processes that could not be killed."""
        processes.wait_until_gone([dead.process])  # Its channel closes a moment before its children become ours.
        unkillable = processes.end_all(self._orphans)
        scratch.sweep()
        return unkillable

    def _orphans(self) -> list[psutil.Process]:
        """Return the descendants that belong to no living supervisor, and not to MPS."""
        supervisors = [*(supervisor.process for supervisor in self._all_supervisors()), *self._dismissed]
        owners = {process.pid for process in supervisors} | self._mps.pids
        return [process for process in processes.descendants() if not _belongs_to(process, owners)]


def _fit_in_step(jobs: list[RunJob]) -> bool:
    """Return whether the step's GPUs and memory hold these jobs, or their resident processes, side by side."""
    step_mb = jobs[0].layout.parts[0].mem_mb
    has_memory = not step_mb or sum(job.memory.mb for job in jobs) <= step_mb
    return has_memory and sum(job.layout.fraction or 1 for job in jobs) <= 1 + EPSILON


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
