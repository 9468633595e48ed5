"""The `Scheduler` for an allocation that is already there: this machine, or the job that Snakemake runs in.

Every back end uses this under --gpu-current-allocation, and the local one always.
"""

import contextlib
import signal
import subprocess
from collections import defaultdict
from collections.abc import Sequence

import psutil

from snakemake_gpu_executor.model.cluster import NodeType, Partition, Size
from snakemake_gpu_executor.model.request import SubmitOptions
from snakemake_gpu_executor.model.scheduling import AllocationSpec, GrantedNode, Phase, Status
from snakemake_gpu_executor.schedulers import devices
from snakemake_gpu_executor.schedulers.scheduler import JobRef, Scheduler, Submission


class Embedded(Scheduler):
    """Runs the agent as a process here, whose process id serves as the job id."""

    has_queue = False

    def __init__(
        self,
        partition: Partition,
        description: str = "",
        tokens: Sequence[str] | None = None,
        size: Size | None = None,
    ) -> None:
        """`tokens` and `size` are the agent's part of this machine. Without them, the agent's `Host` finds out."""
        super().__init__()
        self._partition = partition
        self._description = description
        self._tokens = tokens
        self._size = size
        # The agents that this process has started, by job name.
        self._agents: dict[str, subprocess.Popen[bytes]] = {}

    def partitions(self, options: SubmitOptions) -> Sequence[Partition]:
        return [self._partition]

    def in_words(self, spec: AllocationSpec) -> str:
        return self._description

    def size_for_agent(self, spec: AllocationSpec) -> Size | None:
        return self._size

    def command(self, submission: Submission) -> list[str]:
        return ["bash", str(submission.folder.script)]

    def submit(self, submission: Submission) -> str:
        environ = dict(submission.environment)
        if self._tokens is not None:
            if devices.visible(environ) is None:
                # With this, CUDA numbers the GPUs as nvidia-smi does.
                environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
            devices.narrow(environ, self._tokens)
        agent = subprocess.Popen(
            self.command(submission),
            stdin=subprocess.DEVNULL,
            env=environ,
            start_new_session=True,
        )
        self._agents[submission.name] = agent
        return str(agent.pid)

    def status(self, jobs: Sequence[JobRef]) -> dict[str, Status]:
        return {job.name: self._status_of(job) for job in jobs}

    def _status_of(self, job: JobRef) -> Status:
        agent = self._agents.get(job.name)
        if agent and agent.poll() is not None:
            return Status(str(agent.pid), Phase.ENDED, f"exit code {agent.returncode}")
        if agent or _find_orphaned_agent(job):
            return Status(job.job_id or "", Phase.RUNNING)
        return Status(job.job_id or "", Phase.ENDED)

    def cancel(self, jobs: Sequence[JobRef]) -> None:
        for job in jobs:
            agent = self._agents.get(job.name) or _find_orphaned_agent(job)
            if agent:
                # The agent's workers then end their jobs and clean up.
                agent.send_signal(signal.SIGKILL)


def _find_orphaned_agent(job: JobRef) -> psutil.Process | None:
    """Return the agent of an earlier run, or None if it has ended."""
    # The run may have died before it noted the id.
    pids = [int(job.job_id)] if job.job_id else psutil.pids()
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            # The process id alone may by now belong to something else.
            if job.name in process.cmdline():
                return process
    return None


def as_partition(nodes: Sequence[GrantedNode], default_mem_per_node: int | None = None) -> Partition:
    """Describe granted nodes as a partition, so that jobs are fitted to them as to any other."""
    names_by_hardware: defaultdict[tuple[Size, str | None], set[str]] = defaultdict(set)
    for node in nodes:
        names_by_hardware[node.size, node.gpu_model].add(node.name)

    node_types = []
    for (size, model), names in names_by_hardware.items():
        gpus = ((model or "", size.gpus),) if size.gpus else ()
        node_types.append(NodeType(frozenset(names), size.cpus, size.mem_mb, gpus))
    return Partition(
        name=None,
        nodes=tuple(node_types),
        tracks_memory=all(node.size.mem_mb for node in nodes),
        default_mem_per_node=default_mem_per_node,
    )
