"""A back end's half inside an allocation."""

import math
import os
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path

from snakemake_gpu_executor.model.layout import Layout, Part
from snakemake_gpu_executor.model.scheduling import Grant, GrantedNode
from snakemake_gpu_executor.protocol.config import AgentConfig
from snakemake_gpu_executor.schedulers import devices

RANK = "SNAKEMAKE_GPU_RANK"


class Host:
    """This machine alone, whose GPUs the agent splits. Schedulers override what they do better."""

    most_steps = math.inf  # in one allocation
    limits_steps = False  # whether each step has a memory limit of its own, where the site has any
    launchers: tuple[str, ...] = ()  # programs that take TERM for an order to kill their tasks

    def __init__(self, config: AgentConfig) -> None:
        self.config = config

    def granted(self) -> tuple[Grant, dict[str, list[str]] | None]:
        """What the allocation holds, and each node's GPUs if the agent is to split them."""
        assert self.config.size
        name = socket.gethostname()
        grant = Grant(str(os.getpid()), (GrantedNode(name, self.config.size),))
        return grant, {name: devices.visible(os.environ) or []}

    def prepare(self, folder: Path) -> None:
        """Put into the allocation's folder what its jobs will need."""

    def owns_cgroup(self, name: str) -> bool:
        """Whether the scheduler made that cgroup."""
        return False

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

    def is_out_of_steps(self, words: str | None = None) -> bool:
        """From the words of a step that failed to start, or else by trying one."""
        return False

    def step_id(self) -> str:
        return ""

    def node_wide(self, tokens: Sequence[str]) -> list[str]:
        """The ids under which the node knows the GPUs that this process knows by these tokens."""
        return list(tokens)

    def job_environment(self, layout: Layout, mem_mb: int, scratch: Path, folder: Path) -> dict[str, str]:
        """This process's, with the scheduler's variables speaking of the job's share and not of the allocation."""
        return dict(os.environ)

    def task_environment(self, layout: Layout, rank: int) -> dict[str, str]:
        return dict(os.environ)

    def task_commands(self, layout: Layout, command: list[str]) -> list[list[str]]:
        """Command lines that between them run `command` once for each task."""
        return [
            [*self.step_command(part, "", overlap=False), "env", f"{RANK}={rank}", *command]
            for rank, (part, _) in enumerate(layout.ranks())
        ]

    def rank(self, layout: Layout) -> int:
        return int(os.environ[RANK])
