"""An allocation that is already there: this machine, or the job that Snakemake runs in."""

import contextlib
import signal
import subprocess
from collections import Counter
from collections.abc import Sequence

import psutil

from snakemake_gpu_executor.model.cluster import NodeType, Partition, Size
from snakemake_gpu_executor.model.request import SubmitOptions
from snakemake_gpu_executor.model.scheduling import AllocationSpec, GrantedNode, Phase, Status
from snakemake_gpu_executor.schedulers import devices
from snakemake_gpu_executor.schedulers.scheduler import JobRef, Scheduler, Submission


class Embedded(Scheduler):
    """Runs the agent as a process here. Its process id serves as the job id."""

    has_queue = False

    def __init__(
        self, partition: Partition, words: str = "", tokens: Sequence[str] | None = None, size: Size | None = None
    ) -> None:
        super().__init__()
        self._partition, self._words, self._tokens, self._size = partition, words, tokens, size
        self._agents: dict[str, subprocess.Popen[bytes]] = {}

    def partitions(self, options: SubmitOptions) -> Sequence[Partition]:
        return [self._partition]

    def in_words(self, spec: AllocationSpec) -> str:
        return self._words

    def size_for_agent(self, spec: AllocationSpec) -> Size | None:
        return self._size

    def command(self, submission: Submission) -> list[str]:
        return ["bash", str(submission.folder.script)]

    def submit(self, submission: Submission) -> str:
        environ = dict(submission.environment)
        if self._tokens is not None:
            if devices.visible(environ) is None:  # so that CUDA counts as nvidia-smi does
                environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
            devices.narrow(environ, self._tokens)
        agent = subprocess.Popen(
            self.command(submission), stdin=subprocess.DEVNULL, env=environ, start_new_session=True
        )
        self._agents[submission.name] = agent
        return str(agent.pid)

    def status(self, jobs: Sequence[JobRef]) -> dict[str, Status]:
        statuses = {}
        for job in jobs:
            agent = self._agents.get(job.name)
            if agent and agent.poll() is not None:
                statuses[job.name] = Status(str(agent.pid), Phase.ENDED, f"exit code {agent.returncode}")
            else:
                statuses[job.name] = Status(job.job_id or "", Phase.RUNNING if agent or _orphan(job) else Phase.ENDED)
        return statuses

    def cancel(self, jobs: Sequence[JobRef]) -> None:
        for job in jobs:
            if agent := self._agents.get(job.name) or _orphan(job):
                agent.send_signal(signal.SIGKILL)  # its workers then end their jobs and clean up


def _orphan(job: JobRef) -> psutil.Process | None:
    """The agent of an earlier run, unless its process id now belongs to something else."""
    for pid in [int(job.job_id)] if job.job_id else psutil.pids():  # the run may have died before it noted the id
        with contextlib.suppress(psutil.Error):
            if job.name in (process := psutil.Process(pid)).cmdline():
                return process
    return None


def as_partition(nodes: Sequence[GrantedNode], default_mem_per_node: int | None = None) -> Partition:
    node_types = tuple(
        NodeType(
            frozenset(node.name for node in nodes if (node.size, node.gpu_model) == (size, model)),
            size.cpus,
            size.mem_mb,
            ((model or "", size.gpus),) if size.gpus else (),
        )
        for size, model in Counter((node.size, node.gpu_model) for node in nodes)
    )
    tracks_memory = all(node.size.mem_mb for node in nodes)
    return Partition(None, node_types, tracks_memory=tracks_memory, default_mem_per_node=default_mem_per_node)
