"""`srun` in a job: it runs a single task in place, and gives real tasks the job's own id and scratch folders."""

import argparse
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from typing import NoReturn

from snakemake_gpu_executor.schedulers.slurm.inside.options import split_at_command, with_values, without_option
from snakemake_gpu_executor.schedulers.wrapped import TASK_ORDER, TASK_STARTER, Call, TaskEnvironment, TaskOrder

PROLOG_VARIABLE = "SLURM_TASK_PROLOG"
_ONLY_ASKING = ("--version", "-V", "--help", "--usage", "--mpi=list")
_FILE_OPTIONS = ("-o", "--output", "-e", "--error")
# The options that do not take the next word for their value.
_SWITCH = re.compile(
    r"-[EHIKOQVXZhklsuv]+|--(bcast|compress|contiguous|disable-status|exact|exclusive|external-launcher|help|hold"
    r"|immediate|kill-on-bad-exit|label|multi-prog|nice|no-allocate|no-kill|oom-kill-step|overcommit|overlap"
    r"|oversubscribe|preserve-env|propagate|pty|quiet|quit-on-interrupt|resv-ports|send-libs|spread-job|test-only"
    r"|unbuffered|usage|use-min-nodes|verbose|version|wait-for-children|x11|(no-)?container-(mount-home|remap-root"
    r"|entrypoint|entrypoint-log|writable|readonly))"
)
# What these ask for is settled by the share, or means nothing for one task.
_SETTLED = (
    "-c --cpus-per-task", "-G --gpus", "-J --job-name", "-m --distribution", "-t --time", "-w --nodelist", "-W --wait",
    "-p --partition", "-A --account", "-q --qos", "-C --constraint", "--gres", "--gres-flags", "--gpus-per-node",
    "--gpus-per-task", "--cpus-per-gpu", "--gpu-bind", "--mem", "--mem-per-cpu", "--mem-per-gpu", "--mem-bind",
    "--cpu-bind --cpu_bind", "--hint", "--threads-per-core", "--mpi", "--ntasks-per-core", "--ntasks-per-socket",
)  # fmt: skip
_FLAGS = (
    "-u --unbuffered", "-l --label", "-Q --quiet", "-O --overcommit", "-s --oversubscribe", "-E --preserve-env",
    "-K --kill-on-bad-exit", "--exact", "--exclusive", "--overlap", "--external-launcher",
)  # fmt: skip
_COUNTS = ("-n --ntasks", "-N --nodes", "--ntasks-per-node --tasks-per-node", "--ntasks-per-gpu")


def srun(call: Call) -> NoReturn:
    ids = call.ids
    own_options, command = split_at_command(call.words, _SWITCH)
    own_options, named_ids = without_option(own_options, "--jobid")
    job_id = named_ids[-1] if named_ids else os.environ.get("SLURM_JOB_ID")
    if not job_id:  # The caller wants a new allocation.
        call.become(call.words, call.plain_environment())
    if job_id not in (ids.own, ids.allocation) or set(own_options) & set(_ONLY_ASKING):
        call.become(call.words)
    own_options = with_values(own_options, _FILE_OPTIONS, lambda name: _with_own_id(name, ids.own))
    if ids.step:
        _run_in_place([*own_options, *command])
    # Slurm takes one prolog from the user, so ours runs theirs.
    own_options, prologs = without_option(own_options, "--task-prolog")
    users_prolog = prologs[-1] if prologs else os.environ.get(PROLOG_VARIABLE)
    ours = {"SLURM_JOB_ID": ids.allocation, PROLOG_VARIABLE: str(call.folder.wrappers / TASK_STARTER)}
    call.become([*own_options, *command], call.task_environment(users_prolog) | ours)


def print_as_prolog(order: TaskOrder, _: Sequence[str], environment_on: TaskEnvironment) -> NoReturn:
    """Slurm applies the lines that a task prolog prints to the task's environment, after those of the site's."""
    environ = environment_on(os.environ["SLURMD_NODENAME"])
    lines = [f"export {name}={value}" for name, value in environ.items() if os.environ.get(name) != value]
    print(*lines, f"unset {TASK_ORDER}", f"unset {PROLOG_VARIABLE}", sep="\n", flush=True)
    sys.exit(subprocess.run([order.users_prolog], env=environ).returncode if order.users_prolog else 0)


def _with_own_id(file_name: str, own: str) -> str:
    """Slurm would fill in the allocation's id, and neighbours would then write one file."""
    filled = {"%": "%%", "j": own, "A": own, "J": f"{own}.%s"}
    return re.sub(r"%\d*([%jAJ])", lambda found: filled[found[1]], file_name)


class _Options(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        sys.exit(
            f"snakemake-gpu: in a rule with one task, srun runs its program in the job's own step ({message}). "
            'For a step of its own, give the rule the resource mpi="srun", and `tasks` if there are several.'
        )


def _run_in_place(words: list[str]) -> NoReturn:
    """The job's step holds its GPUs, so a further one would wait for ever or take a neighbour's."""
    parser = _Options(add_help=False)
    for names in _SETTLED:
        parser.add_argument(*names.split())
    for names in _FLAGS:
        parser.add_argument(*names.split(), action="store_true")
    for names in _COUNTS:
        parser.add_argument(*names.split(), choices=("1", "1-1"))
    for names in ("-D --chdir", "-i --input", "-o --output", "-e --error", "--export", "--open-mode"):
        parser.add_argument(*names.split())
    parser.add_argument("-v", "--verbose", action="count")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    # The value of -K is optional, and argparse would take the next word for it.
    options = parser.parse_args([re.sub(r"^(-K|--kill-on-bad-exit=)\d$", "-K", word) for word in words])
    command = words[len(words) - len(options.command) + (options.command[:1] == ["--"]) :]
    if not command:
        parser.error("no program is named")
    keyword, *pairs = (options.export or "ALL").split(",")
    if keyword.upper() != "ALL":
        parser.error("--export must begin with ALL")
    os.environ.update(pair.partition("=")[::2] for pair in pairs if "=" in pair)
    try:
        os.chdir(options.chdir or ".")
        _redirect(options, parser)
        os.execvp(command[0], command)
    except OSError as error:
        print(f"srun: {error.filename or command[0]}: {error.strerror}", file=sys.stderr)
        sys.exit(2)


def _redirect(options: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    write = os.O_WRONLY | os.O_CREAT | (os.O_APPEND if options.open_mode == "append" else os.O_TRUNC)
    streams = ((0, options.input, os.O_RDONLY), (1, options.output, write), (2, options.error, write))
    for descriptor, name, flags in streams:
        if name and "%" in name:
            parser.error(f"{name} has a pattern other than %j, which may be the same for neighbours")
        if name and name != "all":
            os.dup2(os.open(os.devnull if name == "none" else name, flags, 0o666), descriptor)
    if options.output and options.error in (None, options.output):
        os.dup2(1, 2)
