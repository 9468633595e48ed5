"""What a live run needs to know about a job, and how it answers whoever handed the job over."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from snakemake_gpu_executor.journal import reader
from snakemake_gpu_executor.model.job import Job
from snakemake_gpu_executor.pool.actions import Start
from snakemake_gpu_executor.protocol.mailbox import Record
from snakemake_gpu_executor.runtime.earlier_runs import Keys


@dataclass(eq=False)
class Ticket:
    job: Job
    handle: object  # the owner's own
    jobid: str
    attempt: int
    wildcards: dict[str, str]
    arguments: list[str] = field(repr=False)  # Snakemake's; they may hold secrets
    directory: str  # where Snakemake starts, which is before any `workdir:`
    precommand: str
    inputs: list[str]
    outputs: list[str]
    may_launch_unseen: bool = False  # through srun or mpirun
    keys: Keys | None = None  # under which its runtime is remembered
    log: Path | None = None
    nodes: list[str] = field(default_factory=list)
    allocation: str = ""

    @property
    def label(self) -> str:
        return f"job {self.jobid}, {reader.label(self.job.rule, self.wildcards)}"

    def order(self, start: Start, run: str, patience: float) -> Record:
        """The record that tells an agent to run the job."""
        job, share = self.job, start.share
        parts = zip(share.nodes, share.shape.parts, job.shape.tasks, strict=True)
        return {
            "type": "run",
            "key": job.key,
            "id": f"{run}-{job.key}-{job.starts}",
            "rule": job.rule,
            "share": share.number,
            "parts": [[node.name, *size, tasks] for node, size, tasks in parts],
            "cpus_per_task": job.shape.cpus_per_task,
            "gpus_per_task": job.shape.gpus_per_task,
            "launched": job.shape.launched,
            "fraction": job.shape.fraction and float(job.shape.fraction),
            "runtime": job.request.runtime,
            "warning": job.request.warning,
            "suspects": start.suspects,
            "directory": self.directory,
            "arguments": self.arguments,
            "precommand": self.precommand,
            "inputs": self.inputs,
            "outputs": self.outputs,
            "patience": patience,
            "log": str(self.log),
        }


class Owner(Protocol):
    """`say` and `is_stopping` must be quick. The others are called on a thread that may block."""

    def say(self, text: str, warning: bool = False) -> None: ...
    def is_stopping(self) -> bool: ...
    def placed(self, ticket: Ticket) -> None: ...
    def succeeded(self, ticket: Ticket) -> None: ...
    def failed(self, ticket: Ticket, message: str) -> None: ...
    def rejected(self, ticket: Ticket, message: str) -> None: ...
    def withdrawn(self, ticket: Ticket) -> None: ...
    def crashed(self, error: Exception) -> None: ...
