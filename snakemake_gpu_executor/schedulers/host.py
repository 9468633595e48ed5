"""The part of a back end that runs inside an allocation: in the agent, its steps and their tasks."""

import math
import os
import re
import socket
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.scheduling import Grant, GrantedNode
from snakemake_gpu_executor.model.shapes import Layout, Part
from snakemake_gpu_executor.protocol.agent_config import AgentConfig
from snakemake_gpu_executor.protocol.messages import Dependent
from snakemake_gpu_executor.schedulers import devices
from snakemake_gpu_executor.schedulers.commands import Commands

# The variable that tells a task its rank, where the scheduler does not.
RANK = "SNAKEMAKE_GPU_RANK"
# These variables say where a job works, or where a service of the site's listens for it.
NOT_SCRATCH = re.compile(r"(OLD)?PWD|HOME|XDG_RUNTIME_DIR|LSB_OUTDIR|(SLURM_)?(CUDA_MPS|PMIX|PALS)_.*")
# These variables may name a file, so a missing path in one is not ours to make as a folder.
NAMES_A_FILE = re.compile(r"FILE|^(LSB|LSF|LS)_|^KRB5")
# The seconds for which an agent, which must keep serving its jobs, waits to see whether the scheduler is up.
ANSWER_TIMEOUT = 5.0
# Every launcher needs these paths.
_ALWAYS_NEEDED = ("PATH", "LD_LIBRARY_PATH", "HOME")


class Host:
    """An allocation as seen from inside.

    This class itself serves the local back end: one machine, whose GPUs the
    agent splits. A scheduler's subclass overrides what the scheduler does better.
    """

    # The steps that one allocation may start.
    max_steps = math.inf
    # Whether each step has a memory limit of its own, where the site has any.
    limits_steps = False
    # The programs that take SIGTERM for an order to kill their tasks.
    launchers: tuple[str, ...] = ()

    def __init__(self, config: AgentConfig) -> None:
        self.config = config

    def granted(self) -> tuple[Grant, dict[str, list[str]] | None]:
        """Return what the allocation holds, and each node's GPUs.

        The GPUs are None if the scheduler gives each step its own. Otherwise
        the agent splits them.
        """
        assert self.config.size
        name = socket.gethostname()
        node = GrantedNode(name, self.config.size)
        tokens = devices.visible(os.environ) or []
        return Grant(str(os.getpid()), (node,)), {name: tokens}

    def site_variables(self) -> dict[str, str]:
        """Return what the site sets for a task, where that can be told apart from what Snakemake's shell had."""
        return {}

    def _added_by(self, launcher: list[str], is_needed: Callable[[str], bool]) -> dict[str, str]:
        """Start a task that prints its environment, and return the variables that the site has added.

        The task is given no variable that holds a path, except those that its
        launcher needs, so any other path that it prints is the site's.
        """
        given = {}
        for name, value in self.step_environment(os.environ).items():
            if name in _ALWAYS_NEEDED or is_needed(name) or not value.startswith("/"):
                given[name] = value
        try:
            printed = Commands().run([*launcher, "env", "-0"], given).out
        except GpuError:
            return {}
        added = {}
        for entry in printed.split("\0"):
            name, _, value = entry.partition("=")
            if name not in given:
                added[name] = value
        return added

    def settle_dependents(self, dependents: Sequence[Dependent], own_id: str, has_succeeded: bool) -> None:
        """Release the scheduler's jobs that wait for a job which has ended, or cancel those that can never start."""

    def owns_cgroup(self, name: str) -> bool:
        """Return whether the scheduler made the cgroup of this name."""
        return False

    def step_environment(self, environ: Mapping[str, str]) -> dict[str, str]:
        """Return the environment for the command that starts a step."""
        return dict(environ)

    def submission_environment(self, environ: Mapping[str, str]) -> dict[str, str]:
        """Return the environment without what the scheduler has set for this allocation and its steps."""
        return {name: value for name, value in environ.items() if name != RANK}

    def commands_for_each_node(self, parts: Sequence[Part], name: str, command: list[str]) -> list[list[str]]:
        """Return command lines that between them run a small `command` once on each part's node, holding nothing."""
        return [self.step_command(part, name, overlap=True) + command for part in parts]

    def step_command(self, part: Part, name: str, overlap: bool) -> list[str]:
        """Return what to put before a command to run it in `part`. With `overlap`, it does not hold the part."""
        return []

    def launcher_command(self, part: Part, name: str) -> list[str]:
        """Return what to put before the worker of a job that starts its own tasks."""
        return self.step_command(part, name, overlap=True)

    def is_transient(self, words: str) -> bool:
        """Return whether a step that failed to start with this message may work later."""
        return False

    def scheduler_answers(self) -> bool:
        """Return whether the scheduler answers a question about the allocation within `ANSWER_TIMEOUT`."""
        return True

    def says_out_of_memory(self, words: str) -> bool:
        """Return whether the last words of a step say that it was killed for memory."""
        return False

    def is_ending(self) -> bool:
        """Return whether the allocation is preempted or lost, for a process that the scheduler has not signalled."""
        return False

    def is_out_of_steps(self, words: str | None = None) -> bool:
        """Return whether the allocation may start no more steps.

        `words` is the message of a step that failed to start. Without one, a
        step is tried.
        """
        return False

    def step_id(self) -> str:
        """Return the scheduler's id for the step that this process runs in, or "" without steps."""
        return ""

    def node_wide(self, tokens: Sequence[str]) -> list[str]:
        """Return the ids under which the node knows the GPUs that this process knows by these tokens."""
        return list(tokens)

    def job_environment(self, layout: Layout, mem_mb: int, scratch: Path) -> dict[str, str]:
        """Return this process's environment, with the scheduler's variables describing the job's share.

        A file that such a variable must name, such as a list of hosts, is
        written to `scratch`.
        """
        return dict(os.environ)

    def task_environment(self, layout: Layout, rank: int) -> dict[str, str]:
        """Return this process's environment, with the scheduler's variables describing one task."""
        return dict(os.environ)

    def task_commands(self, layout: Layout, command: list[str]) -> list[list[str]]:
        """Return command lines that between them run `command` once for each task."""
        commands = []
        for rank, (part, _) in enumerate(layout.ranks()):
            prefix = self.step_command(part, "", overlap=False)
            commands.append([*prefix, "env", f"{RANK}={rank}", *command])
        return commands

    def rank(self, layout: Layout) -> int:
        """Return the rank of this process, which one of the `task_commands` has started."""
        return int(os.environ[RANK])
