"""One call of a scheduler's command by a job, which a wrapper on the job's PATH has caught.

Each back end has a module `inside` that answers such calls for the job, where the real command would refuse the job's
own id, or would act on the whole allocation.
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from msgspec import structs

from snakemake_gpu_executor.protocol import jsonl, variables
from snakemake_gpu_executor.protocol.messages import SHARE, JobIds, JobShare, Message, SelfCancel
from snakemake_gpu_executor.protocol.paths import AllocationFolder
from snakemake_gpu_executor.schedulers import job_ids

# This program lies beside the wrappers. The scheduler's launcher runs it for each task.
TASK_STARTER = ".start-task"
# Slurm passes a variable with its own prefix on to tasks even under --export=NONE.
TASK_ORDER = "SLURM_SNAKEMAKE_GPU_TASK"
CANCEL_TIMEOUT = 120.0
ENDING_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)


class TaskOrder(Message, frozen=True):
    """For the tasks that the scheduler's own launcher starts."""

    share: JobShare
    folders: tuple[str, ...]  # digests of those that the caller has named
    users_prolog: str | None = None


@dataclass(frozen=True)
class Call:
    program: str  # the path of the real one
    words: list[str]
    share: JobShare
    ids: JobIds

    @property
    def name(self) -> str:
        return os.path.basename(self.program)

    @property
    def folder(self) -> AllocationFolder:
        return AllocationFolder(Path(self.share.allocation))

    @property
    def names_job(self) -> bool:
        return any(map(job_ids.pattern(self.ids.own).search, self.words))

    @property
    def asks_about_allocation(self) -> bool:
        """Whether the caller has named the real id, and so wants the scheduler's own answer."""
        return not self.names_job and any(self.ids.allocation in word.split("=")[-1].split(",") for word in self.words)

    def with_real_id(self, words: Iterable[str]) -> list[str]:
        return [job_ids.pattern(self.ids.own).sub(self.ids.allocation, word) for word in words]

    def real_environment(self) -> dict[str, str]:
        return job_ids.with_real(os.environ, self.ids)

    def plain_environment(self) -> dict[str, str]:
        """What a plain job would pass on to one that it submits. What the rule has set itself stays."""
        environ = {name: value for name, value in os.environ.items() if name != SHARE}
        for name, value in environ.items():
            if is_own_folder(value, self.share):  # which is removed when this job ends
                environ[name] = os.path.dirname(os.path.realpath(value))
        for name, (ours, plain) in self.share.replaced.items():
            if name in environ and variables.digest(name, os.environ[name]) == ours:
                del environ[name]
                if plain is not None:
                    environ[name] = plain
        environ["PATH"] = os.pathsep.join(search_path(environ, without=self.folder))
        return environ

    def task_environment(self, users_prolog: str | None = None) -> dict[str, str]:
        """For the scheduler's launcher. A folder that an option such as --export names is the caller's too."""
        folders = variables.folder_digests(os.environ) + variables.folder_digests_in(self.words)
        order = TaskOrder(self.share, folders, users_prolog)
        return self.real_environment() | {TASK_ORDER: jsonl.as_variable(order)}

    def become(self, words: Iterable[str], environ: Mapping[str, str] | None = None) -> NoReturn:
        """Replace this process with the real command."""
        os.execve(self.program, [self.name, *words], self.real_environment() if environ is None else environ)

    def output(self, words: Iterable[str], environ: Mapping[str, str] | None = None) -> tuple[int, str]:
        """The real command's exit code and output. Its errors go to the caller."""
        environ = self.real_environment() if environ is None else environ
        done = subprocess.run([self.program, *words], stdout=subprocess.PIPE, env=environ, errors="surrogateescape")
        return done.returncode, done.stdout

    def rewrite_lines(self, words: Iterable[str], rewrite: Callable[[str], str]) -> NoReturn:
        """Run the real command and print each line as it comes, since it may repeat its answer for ever."""
        argv = [self.program, *words]
        with subprocess.Popen(
            argv, stdout=subprocess.PIPE, env=self.real_environment(), errors="surrogateescape"
        ) as real:
            for line in real.stdout or ():
                print(rewrite(line.removesuffix("\n")), flush=True)
        sys.exit(real.returncode)

    def refuse(self, why: str) -> NoReturn:
        sys.exit(f"snakemake-gpu: {self.name}: {why}")

    def cancel_job(self, signal_name: str | None) -> NoReturn:
        """End this job alone, or send it a signal that does not end it."""
        chosen = self._signal(signal_name) if signal_name else signal.SIGKILL
        passed_on = None if chosen in ENDING_SIGNALS else chosen.name
        jsonl.append(self.folder.from_user, SelfCancel(self.share.job, self.share.number, passed_on))
        if passed_on:
            sys.exit(0)
        # The real command ends its caller at once, so the caller must not go on while the order is on its way.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        time.sleep(CANCEL_TIMEOUT)
        self.refuse("the job's agent does not answer, so the job was not cancelled. Exit to end it.")

    def _signal(self, name: str) -> signal.Signals:
        try:
            return (
                signal.Signals(int(name))
                if name.isdigit()
                else signal.Signals["SIG" + name.upper().removeprefix("SIG")]
            )
        except (KeyError, ValueError):
            self.refuse(f"{name} is not a signal. Give a name such as USR1, or its number.")


# Gives the environment of a task on that node, with the job's own id and folders.
TaskEnvironment = Callable[[str], dict[str, str]]


@dataclass(frozen=True)
class Wrappers:
    """One back end's."""

    commands: Mapping[str, Callable[[Call], NoReturn]]
    start_task: Callable[[TaskOrder, Sequence[str], TaskEnvironment], NoReturn]


def is_own_folder(value: str, share: JobShare) -> bool:
    return os.path.basename(value.rstrip("/")) == job_ids.folder_name(share.number)


def note_replaced(share: JobShare, plain: Mapping[str, str], environ: MutableMapping[str, str]) -> None:
    """Put the share into the environment, with a note of how that differs from the `plain` one."""
    replaced = dict(share.replaced)
    for name, value in environ.items():
        if name not in (SHARE, "PATH") and value != plain.get(name) and not is_own_folder(value, share):
            replaced[name] = variables.digest(name, value), replaced[name][1] if name in replaced else plain.get(name)
    environ[SHARE] = jsonl.as_variable(structs.replace(share, replaced=replaced))


def search_path(environ: Mapping[str, str], without: AllocationFolder) -> list[str]:
    """The folders of the PATH, less the allocation's wrappers."""
    return [folder for folder in os.get_exec_path(environ) if folder != str(without.wrappers)]
