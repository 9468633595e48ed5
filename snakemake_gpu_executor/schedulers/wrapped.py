"""One call of a scheduler's command by a job, which a wrapper on the job's PATH has caught.

Each back end has a module `inside` that answers such calls for the job, where
the real command would refuse the job's own id, or would act on the whole
allocation. This module has what those answers have in common.

A plain job is what the job would be if it had been submitted by itself.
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
# The variable that carries a `TaskOrder`. Slurm passes a variable with its own
# prefix on to tasks even under --export=NONE.
TASK_ORDER = "SLURM_SNAKEMAKE_GPU_TASK"
# The seconds that a job which cancels itself waits for its agent to end it.
CANCEL_TIMEOUT = 120.0
# A job that sends itself one of these is cancelled. Any other is passed on to it.
CANCELLING_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)


class TaskOrder(Message, frozen=True):
    """What a task that the scheduler's own launcher starts must know of its job."""

    share: JobShare
    # The digests of the variables in which the caller has named a folder.
    folders: tuple[str, ...]
    users_prolog: str | None = None


@dataclass(frozen=True)
class WrappedCall:
    """A job's call of one of the scheduler's commands, with the ways to answer it."""

    # The path of the real command.
    program: str
    # The arguments, without the command's name.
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
        """Whether an argument holds the job's own id."""
        own_id = job_ids.pattern(self.ids.own)
        return any(own_id.search(argument) for argument in self.words)

    @property
    def asks_about_allocation(self) -> bool:
        """Whether the caller has named only the real id, and so wants the scheduler's own answer."""
        if self.names_job:
            return False
        for argument in self.words:
            # The id may be one of a list, as in --jobs=12,13.
            values = argument.split("=")[-1].split(",")
            if self.ids.allocation in values:
                return True
        return False

    def with_real_id(self, words: Iterable[str]) -> list[str]:
        """Return the arguments with the allocation's id in place of the job's own."""
        own_id = job_ids.pattern(self.ids.own)
        return [own_id.sub(self.ids.allocation, argument) for argument in words]

    def real_environment(self) -> dict[str, str]:
        """Return the caller's environment with the allocation's id in place of the job's own."""
        return job_ids.with_real(os.environ, self.ids)

    def plain_environment(self) -> dict[str, str]:
        """Return what a plain job would pass on to a job that it submits.

        This undoes what `note_replaced` has noted. What the rule has set itself stays.
        """
        environ = {name: value for name, value in os.environ.items() if name != SHARE}
        for name, value in environ.items():
            # This job's own folders are removed when it ends.
            if is_own_folder(value, self.share):
                environ[name] = os.path.dirname(os.path.realpath(value))
        for name, (our_digest, plain_value) in self.share.replaced.items():
            is_still_ours = name in environ and variables.digest(name, os.environ[name]) == our_digest
            if is_still_ours:
                del environ[name]
                if plain_value is not None:
                    environ[name] = plain_value
        environ["PATH"] = os.pathsep.join(search_path(environ, without=self.folder))
        return environ

    def task_environment(self, users_prolog: str | None = None) -> dict[str, str]:
        """Return the environment for the scheduler's launcher, with a `TaskOrder` for its tasks."""
        # A folder that an option such as --export names is the caller's too.
        folders = variables.folder_digests(os.environ) + variables.folder_digests_in(self.words)
        order = TaskOrder(self.share, folders, users_prolog)
        return self.real_environment() | {TASK_ORDER: jsonl.as_variable(order)}

    def exec_real(self, words: Iterable[str], environ: Mapping[str, str] | None = None) -> NoReturn:
        """Replace this process with the real command, by default in the `real_environment`."""
        if environ is None:
            environ = self.real_environment()
        os.execve(self.program, [self.name, *words], environ)

    def output(self, words: Iterable[str], environ: Mapping[str, str] | None = None) -> tuple[int, str]:
        """Run the real command, and return its exit code and output. Its errors go to the caller."""
        if environ is None:
            environ = self.real_environment()
        done = subprocess.run(
            [self.program, *words],
            stdout=subprocess.PIPE,
            env=environ,
            errors="surrogateescape",
        )
        return done.returncode, done.stdout

    def rewrite_lines(self, words: Iterable[str], rewrite: Callable[[str], str]) -> NoReturn:
        """Run the real command and print each line as it comes, since it may repeat its answer for ever."""
        process = subprocess.Popen(
            [self.program, *words],
            stdout=subprocess.PIPE,
            env=self.real_environment(),
            errors="surrogateescape",
        )
        with process:
            assert process.stdout
            for line in process.stdout:
                print(rewrite(line.removesuffix("\n")), flush=True)
        sys.exit(process.returncode)

    def refuse(self, why: str) -> NoReturn:
        """Fail the call with this message."""
        sys.exit(f"snakemake-gpu: {self.name}: {why}")

    def cancel_job(self, signal_name: str | None) -> NoReturn:
        """Have the agent end this job alone, or send it a signal that does not end it."""
        chosen = self._parse_signal(signal_name) if signal_name else signal.SIGKILL
        passed_on = None if chosen in CANCELLING_SIGNALS else chosen.name
        order = SelfCancel(self.share.job, self.share.number, passed_on)
        jsonl.append(self.folder.from_user, order)
        if passed_on:
            sys.exit(0)
        # The real command ends its caller at once, so the caller must not go on
        # while the order is on its way.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        time.sleep(CANCEL_TIMEOUT)
        self.refuse("the plugin does not answer, so the job was not cancelled. Exit to end it.")

    def _parse_signal(self, name: str) -> signal.Signals:
        """Read a signal as in 10, usr1 or SIGUSR1."""
        try:
            if name.isdigit():
                return signal.Signals(int(name))
            return signal.Signals["SIG" + name.upper().removeprefix("SIG")]
        except (KeyError, ValueError):
            self.refuse(f"{name} is not a signal. Give a name such as USR1, or its number.")


# Takes a node's name, and returns the environment of a task there, with the job's own id and folders.
TaskEnvironment = Callable[[str], dict[str, str]]


@dataclass(frozen=True)
class Wrappers:
    """One back end's answers to a job's calls of its commands."""

    # The function that answers each command, by the command's name.
    commands: Mapping[str, Callable[[WrappedCall], NoReturn]]
    # What `TASK_STARTER` runs, with its arguments, in each task.
    start_task: Callable[[TaskOrder, Sequence[str], TaskEnvironment], NoReturn]


def is_own_folder(value: str, share: JobShare) -> bool:
    """Return whether a variable's value is one of the folders that were made for this job."""
    name = os.path.basename(value.rstrip("/"))
    return name == job_ids.folder_name(share.number)


def note_replaced(share: JobShare, plain: Mapping[str, str], environ: MutableMapping[str, str]) -> None:
    """Put the share into `environ`, with a note of each variable that differs from the `plain` environment."""
    replaced = dict(share.replaced)
    for name, value in environ.items():
        if value == plain.get(name):
            continue
        # `WrappedCall.plain_environment` puts these right without a note.
        if name in (SHARE, "PATH") or is_own_folder(value, share):
            continue
        if name in replaced:
            # An earlier note has the plain value, and `plain` only our earlier one.
            _, plain_value = replaced[name]
        else:
            plain_value = plain.get(name)
        replaced[name] = (variables.digest(name, value), plain_value)
    environ[SHARE] = jsonl.as_variable(structs.replace(share, replaced=replaced))


def search_path(environ: Mapping[str, str], without: AllocationFolder) -> list[str]:
    """Return the folders of the PATH, less the allocation's wrappers."""
    wrappers = str(without.wrappers)
    return [folder for folder in os.get_exec_path(environ) if folder != wrappers]
