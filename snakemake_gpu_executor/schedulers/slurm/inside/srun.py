"""`srun` in a job.

A job with one task already runs in a step that holds its GPUs, so its program is run in place. For a job that starts
its own tasks, the real srun runs, and a task prolog gives each task the job's own id and scratch folders.
"""

import argparse
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from typing import NoReturn

from snakemake_gpu_executor.model.shapes import Layout
from snakemake_gpu_executor.schedulers import devices
from snakemake_gpu_executor.schedulers.slurm.inside.options import split_at_command, with_values, without_option
from snakemake_gpu_executor.schedulers.wrapped import TASK_ORDER, TASK_STARTER, TaskEnvironment, TaskOrder, WrappedCall

# srun reads this variable as the option --task-prolog.
_PROLOG_VARIABLE = "SLURM_TASK_PROLOG"
# With these options srun prints something and starts no step.
_INFO_OPTIONS = ("--version", "-V", "--help", "--usage", "--mpi=list")
# Open MPI's mpirun has srun start one of these on each node, and that starts the node's ranks.
_MPI_DAEMONS = ("orted", "prted")
# From Slurm 23.11 on, any library's mpirun marks its daemons so. Their step would get all GPUs of the allocation.
_EXTERNAL_LAUNCHER = "--external-launcher"
# The file names in these options may have placeholders for the job's id.
_OUTPUT_OPTIONS = ("-o", "--output", "-e", "--error")
# Matches the options that do not take the next word for their value.
_SWITCHES = re.compile(
    r"-[EHIKOQVXZhklsuv]+|--(bcast|compress|contiguous|disable-status|exact|exclusive|external-launcher|help|hold"
    r"|immediate|kill-on-bad-exit|label|multi-prog|nice|no-allocate|no-kill|oom-kill-step|overcommit|overlap"
    r"|oversubscribe|preserve-env|propagate|pty|quiet|quit-on-interrupt|resv-ports|send-libs|spread-job|test-only"
    r"|unbuffered|usage|use-min-nodes|verbose|version|wait-for-children|x11|(no-)?container-(mount-home|remap-root"
    r"|entrypoint|entrypoint-log|writable|readonly))"
)

# A program that is run in place may have the options below, and no others. Each string has the names of one option.
# What these ask for is settled by the job's share, or means nothing for one task.
_IGNORED_OPTIONS = (
    "-c --cpus-per-task", "-G --gpus", "-J --job-name", "-m --distribution", "-t --time", "-w --nodelist", "-W --wait",
    "-p --partition", "-A --account", "-q --qos", "-C --constraint", "--gres", "--gres-flags", "--gpus-per-node",
    "--gpus-per-task", "--cpus-per-gpu", "--gpu-bind", "--mem", "--mem-per-cpu", "--mem-per-gpu", "--mem-bind",
    "--cpu-bind --cpu_bind", "--hint", "--threads-per-core", "--mpi", "--ntasks-per-core", "--ntasks-per-socket",
)  # fmt: skip
_IGNORED_SWITCHES = (
    "-u --unbuffered", "-l --label", "-Q --quiet", "-O --overcommit", "-s --oversubscribe", "-E --preserve-env",
    "-K --kill-on-bad-exit", "--exact", "--exclusive", "--overlap", "--external-launcher", "-k --no-kill",
    "-X --disable-status", "--quit-on-interrupt", "--contiguous", "--spread-job", "--use-min-nodes",
)  # fmt: skip
# These must ask for one task or one node.
_COUNT_OPTIONS = ("-n --ntasks", "-N --nodes", "--ntasks-per-node --tasks-per-node", "--ntasks-per-gpu")
# These are carried out as srun would.
_EMULATED_OPTIONS = ("-D --chdir", "-i --input", "-o --output", "-e --error", "--export", "--open-mode")


def srun(call: WrappedCall) -> NoReturn:
    ids = call.ids
    options, command = split_at_command(call.words, _SWITCHES)
    options, named_ids = without_option(options, "--jobid")
    job_id = named_ids[-1] if named_ids else os.environ.get("SLURM_JOB_ID")
    if not job_id:
        # The caller wants a new allocation.
        call.exec_real(call.words, call.plain_environment())
    is_for_other_job = job_id not in (ids.own, ids.allocation)
    if is_for_other_job or any(word in _INFO_OPTIONS for word in options):
        call.exec_real(call.words)

    options = with_values(options, _OUTPUT_OPTIONS, lambda file_name: _with_own_id(file_name, ids.own))
    if ids.step:
        _run_in_place([*options, *command])

    # Slurm takes only one task prolog from the user, so ours runs the user's.
    options, prologs = without_option(options, "--task-prolog")
    users_prolog = prologs[-1] if prologs else os.environ.get(_PROLOG_VARIABLE)
    environ = call.task_environment(users_prolog)
    environ["SLURM_JOB_ID"] = ids.allocation
    environ[_PROLOG_VARIABLE] = str(call.folder.wrappers / TASK_STARTER)
    if _EXTERNAL_LAUNCHER in options or (command and os.path.basename(command[0]) in _MPI_DAEMONS):
        options = _for_mpi_daemons(options, environ, call.share.layout)
    call.exec_real([*options, *command], environ)


def _for_mpi_daemons(options: list[str], environ: dict[str, str], layout: Layout) -> list[str]:
    """Return the options that give one task on each node all of the job's share there, and adapt `environ` to them."""
    options = [option for option in options if option != _EXTERNAL_LAUNCHER]
    smallest = layout.parts[-1]
    for name in ("SLURM_HOSTFILE", "SLURM_DISTRIBUTION"):
        environ.pop(name, None)
    if "SLURM_GPUS_PER_TASK" in environ:
        environ["SLURM_GPUS_PER_TASK"] = str(smallest.gpus)
    # mpirun names no nodes if it wants all of the job's, but to srun that means the allocation's.
    if not any(option.startswith("--nodelist") for option in options):
        options = [*options, f"--nodes={len(layout.parts)}", f"--nodelist={','.join(layout.nodes)}"]
    return [*options, f"--cpus-per-task={smallest.tasks * layout.cpus_per_task}"]


def print_as_prolog(order: TaskOrder, _: Sequence[str], environment_on: TaskEnvironment) -> NoReturn:
    """Act as the task prolog: print the task's variables, and then run the user's own prolog.

    Slurm applies the lines that a task prolog prints to the task's environment, after those of the site's prolog.
    """
    environ = environment_on(os.environ["SLURMD_NODENAME"])
    # The rule's command has empty device lists. The task inherits each of those that Slurm does not set.
    if tokens := devices.visible(environ):
        devices.narrow(environ, tokens)
    elif order.share.layout.gpus:
        devices.clear(environ)
    lines = [f"export {name}={value}" for name, value in environ.items() if os.environ.get(name) != value]
    lines += [f"unset {name}" for name in os.environ if name not in environ]
    lines.append(f"unset {TASK_ORDER}")
    lines.append(f"unset {_PROLOG_VARIABLE}")
    print("\n".join(lines), flush=True)
    if not order.users_prolog:
        sys.exit(0)
    sys.exit(subprocess.run([order.users_prolog], env=environ).returncode)


def _with_own_id(file_name: str, own_id: str) -> str:
    """Fill in the placeholders for the job's id. Slurm would use the real id, and neighbours would write one file."""
    replacements = {"%": "%%", "j": own_id, "A": own_id, "J": f"{own_id}.%s"}
    return re.sub(r"%\d*([%jAJ])", lambda placeholder: replacements[placeholder[1]], file_name)


class _InPlaceParser(argparse.ArgumentParser):
    """Parses the options that a program which is run in place may have."""

    def __init__(self) -> None:
        super().__init__(add_help=False)
        for names in _IGNORED_OPTIONS:
            self.add_argument(*names.split())
        for names in _IGNORED_SWITCHES:
            self.add_argument(*names.split(), action="store_true")
        for names in _COUNT_OPTIONS:
            self.add_argument(*names.split(), choices=("1", "1-1"))
        for names in _EMULATED_OPTIONS:
            self.add_argument(*names.split())
        self.add_argument("-v", "--verbose", action="count")
        self.add_argument("command", nargs=argparse.REMAINDER)

    def error(self, message: str) -> NoReturn:
        _refuse_in_place(message)


def _refuse_in_place(problem: str) -> NoReturn:
    sys.exit(
        f"snakemake-gpu: in a rule with one task, srun runs its program in the job's own step ({problem}). "
        'For a step of its own, give the rule the resource mpi="srun", and `tasks` if there are several.'
    )


def _run_in_place(words: list[str]) -> NoReturn:
    """Become the program that srun was to start.

    The job's step holds its GPUs, so a further step would wait for ever or take a neighbour's.
    """
    # The value of -K is optional, and argparse would take the next word for it. So -K is parsed as a switch.
    parsable = [re.sub(r"^(-K|--kill-on-bad-exit=)\d$", "-K", word) for word in words]
    options = _InPlaceParser().parse_args(parsable)
    # The command is taken from the original words, since one of its own arguments may look like -K1.
    command = words[len(words) - len(options.command) :]
    if command[:1] == ["--"]:
        command = command[1:]
    if not command:
        _refuse_in_place("no program is named")
    _export(options.export or "ALL")
    try:
        os.chdir(options.chdir or ".")
        _redirect(options)
        os.execvp(command[0], command)
    except OSError as error:
        print(f"srun: {error.filename or command[0]}: {error.strerror}", file=sys.stderr)
        sys.exit(2)


def _export(exported: str) -> None:
    """Set the variables of an option such as `--export=ALL,NAME=VALUE`."""
    keyword, *entries = exported.split(",")
    if keyword.upper() != "ALL":
        _refuse_in_place("--export must begin with ALL")
    for entry in entries:
        name, equals, value = entry.partition("=")
        if equals:
            os.environ[name] = value


def _redirect(options: argparse.Namespace) -> None:
    """Connect the standard streams to the files of --input, --output and --error."""
    write_flags = os.O_WRONLY | os.O_CREAT
    write_flags |= os.O_APPEND if options.open_mode == "append" else os.O_TRUNC
    _redirect_stream(0, options.input, os.O_RDONLY)
    _redirect_stream(1, options.output, write_flags)
    _redirect_stream(2, options.error, write_flags)
    # Errors go to the output's file unless they have one of their own.
    if options.output and options.error in (None, options.output):
        os.dup2(1, 2)


def _redirect_stream(descriptor: int, file_name: str | None, flags: int) -> None:
    """Open the file as that descriptor. To srun, the name `all` means its own stream, and `none` means no stream."""
    if not file_name or file_name == "all":
        return
    if "%" in file_name:
        _refuse_in_place(f"{file_name} has a pattern other than %j, which may be the same for other jobs")
    path = os.devnull if file_name == "none" else file_name
    os.dup2(os.open(path, flags, 0o666), descriptor)
