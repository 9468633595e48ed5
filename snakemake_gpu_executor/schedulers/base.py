"""What a back end provides: a `Scheduler` where Snakemake runs, and a `Host` in each allocation."""

import abc
import json
import os
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.request import SubmitOptions
from snakemake_gpu_executor.model.scheduling import AllocationSpec, Grant, GrantedNode, Status, Trouble
from snakemake_gpu_executor.model.site import Partition, Size
from snakemake_gpu_executor.protocol.folders import AllocationFolder
from snakemake_gpu_executor.schedulers import devices
from snakemake_gpu_executor.schedulers.commands import Commands

RANK = "SNAKEMAKE_GPU_RANK"


class SubmitError(GpuError):
    def __init__(self, trouble: Trouble, words: str) -> None:
        super().__init__(words)
        self.trouble = trouble


@dataclass(frozen=True)
class Submission:
    name: str  # unique, so that a submission without an answer can be found
    spec: AllocationSpec
    folder: AllocationFolder
    environment: Mapping[str, str] = field(repr=False)


class JobRef(NamedTuple):
    name: str
    job_id: str | None = None
    cluster: str | None = None


def statuses(
    jobs: Sequence[JobRef], rows: Sequence[Sequence[str]], interpret: Callable[[str, str, str], Status]
) -> dict[str, Status]:
    """Rows are id, state, reason and name. Sites may rename jobs, so an id counts before a name."""
    by_id, by_name = {row[0]: row for row in rows}, {row[3]: row for row in rows}
    matches = {job.name: by_id.get(job.job_id) if job.job_id else by_name.get(job.name) for job in jobs}
    return {name: interpret(*row[:3]) for name, row in matches.items() if row}


class Scheduler(abc.ABC):
    """Every method may raise `Unavailable`."""

    def __init__(self) -> None:
        self.commands = Commands()

    @abc.abstractmethod
    def partitions(self, options: SubmitOptions) -> Sequence[Partition]: ...

    @abc.abstractmethod
    def command(self, submission: Submission) -> list[str]:
        """The command line that submits this, for people to read."""

    @abc.abstractmethod
    def submit(self, submission: Submission) -> str:
        """The job id. Raises `SubmitError`."""

    @abc.abstractmethod
    def status(self, jobs: Sequence[JobRef]) -> dict[str, Status]:
        """By name, without the jobs that the scheduler does not know."""

    @abc.abstractmethod
    def cancel(self, jobs: Sequence[JobRef]) -> None: ...

    def environment(self, environ: Mapping[str, str]) -> Mapping[str, str]:
        """The environment without what would mislead the scheduler, such as an outer job's variables."""
        return environ

    def version(self) -> str:
        return ""


@dataclass(frozen=True)
class AgentConfig:
    backend: str
    run: str = ""
    size: Size | None = None  # as requested for each node; None in an allocation that we did not request
    gpu_model: str | None = None
    other_gres: tuple[str, ...] = ()
    walltime: float | None = None
    fresh_steps: bool = False
    orphan_timeout: float = 60
    overrun_grace: float = 30
    step_timeout: float = 300
    lsf_remote_devices: str = "blaunch"

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, path: Path) -> "AgentConfig":
        fields = json.loads(path.read_text())
        size = fields["size"] and Size(*fields["size"])
        return cls(**fields | {"size": size, "other_gres": tuple(fields["other_gres"])})


class Part(NamedTuple):
    """A job's share of one node."""

    node: str
    gpus: int
    cpus: int
    mem_mb: int
    tasks: int = 1
    devices: Sequence[str] | None = None  # None where the scheduler picks them

    @property
    def size(self) -> Size:
        return Size(self.gpus, self.cpus, self.mem_mb)


class Layout(NamedTuple):
    parts: Sequence[Part]
    cpus_per_task: int = 1
    gpus_per_task: int | None = None

    def ranks(self) -> list[tuple[Part, int]]:
        """Each task's part and local rank, in rank order."""
        return [(part, local) for part in self.parts for local in range(part.tasks)]


class Host:
    """This machine alone, whose GPUs the agent splits. Schedulers override what they do better."""

    def __init__(self, config: AgentConfig) -> None:
        self.config = config

    def granted(self) -> tuple[Grant, dict[str, list[str]] | None]:
        """What the allocation holds, and each node's GPUs if the agent is to split them."""
        assert self.config.size
        name = socket.gethostname()
        grant = Grant(str(os.getpid()), (GrantedNode(name, self.config.size),))
        return grant, {name: devices.visible(os.environ) or []}

    def step_environment(self, environ: Mapping[str, str]) -> dict[str, str]:
        return dict(environ)

    def step_command(self, part: Part, name: str, overlap: bool) -> list[str]:
        """What to put before a command to run it in that part; with `overlap`, without holding it."""
        return []

    def launcher_command(self, part: Part, name: str) -> list[str]:
        """What to put before the worker of a job that starts its own tasks."""
        return self.step_command(part, name, overlap=True)

    def is_passing(self, words: str) -> bool:
        """Whether a step that failed to start with these words may work later."""
        return False

    def is_ending(self) -> bool:
        """Whether the allocation is preempted or lost, for a process that the scheduler has not signalled."""
        return False

    def step_id(self) -> str:
        return ""

    def node_wide(self, tokens: Sequence[str]) -> list[str]:
        """The ids under which the node knows the GPUs that this process knows by these tokens."""
        return list(tokens)

    def launcher_environment(self, layout: Layout, scratch: Path) -> dict[str, str]:
        """The environment of a command that starts tasks itself."""
        return dict(os.environ)

    def task_commands(self, layout: Layout, command: list[str]) -> list[list[str]]:
        """Command lines that between them run `command` once for each task."""
        return [
            [*self.step_command(part, "", overlap=False), "env", f"{RANK}={rank}", *command]
            for rank, (part, _) in enumerate(layout.ranks())
        ]

    def rank(self, layout: Layout) -> int:
        return int(os.environ[RANK])
