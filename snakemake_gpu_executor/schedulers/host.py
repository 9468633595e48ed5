"""A back end's half inside an allocation."""

import math
import os
import re
import socket
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.layout import Layout, Part
from snakemake_gpu_executor.model.scheduling import Grant, GrantedNode
from snakemake_gpu_executor.protocol.agent_config import AgentConfig
from snakemake_gpu_executor.protocol.messages import Dependent
from snakemake_gpu_executor.schedulers import devices
from snakemake_gpu_executor.schedulers.commands import Commands

RANK = "SNAKEMAKE_GPU_RANK"
# These variables say where a job works, or where a service of the site's listens for it.
NOT_SCRATCH = re.compile(r"(OLD)?PWD|HOME|XDG_RUNTIME_DIR|LSB_OUTDIR|(SLURM_)?(CUDA_MPS|PMIX|PALS)_.*")
NAMES_A_FILE = re.compile(r"FILE|^(LSB|LSF|LS)_|^KRB5")  # perhaps, so a path that is missing there is not ours to make


class Host:
    """This machine alone, whose GPUs the agent splits. Schedulers override what they do better."""

    max_steps = math.inf  # in one allocation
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

    def site_variables(self) -> dict[str, str]:
        """What the site sets for a task, where that can be told apart from what Snakemake's own shell had."""
        return {}

    def _added_by(self, launcher: list[str], is_needed: Callable[[str], bool]) -> dict[str, str]:
        """The variables that the site adds for a task, which is given only the folders that its launcher needs."""
        environ = self.step_environment(os.environ)
        needed = {name for name in environ if name in ("PATH", "LD_LIBRARY_PATH", "HOME") or is_needed(name)}
        given = {name: value for name, value in environ.items() if name in needed or not value.startswith("/")}
        try:
            printed = Commands().run([*launcher, "env", "-0"], given).out
        except GpuError:
            return {}
        seen = dict(entry.partition("=")[::2] for entry in printed.split("\0"))
        return {name: value for name, value in seen.items() if name not in given}

    def settle_dependents(self, dependents: Sequence[Dependent], own_id: str, has_succeeded: bool) -> None:
        """Let the jobs that wait for a job which has ended go on, or cancel those that now never can."""

    def owns_cgroup(self, name: str) -> bool:
        """Whether the scheduler made that cgroup."""
        return False

    def step_environment(self, environ: Mapping[str, str]) -> dict[str, str]:
        return dict(environ)

    def submission_environment(self, environ: Mapping[str, str]) -> dict[str, str]:
        """The environment without what the scheduler has set for this allocation and its steps."""
        return {name: value for name, value in environ.items() if name != RANK}

    def commands_for_each_node(self, parts: Sequence[Part], name: str, command: list[str]) -> list[list[str]]:
        """Command lines that between them run a small `command` once on each part's node, holding nothing."""
        return [[*self.step_command(part, name, overlap=True), *command] for part in parts]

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

    def job_environment(self, layout: Layout, mem_mb: int, scratch: Path) -> dict[str, str]:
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
