"""`srun` and `scontrol` as a job finds them on its PATH, where Slurm's own would reach beyond its share."""

import argparse
import os
import re
import shlex
import shutil
import sys
from pathlib import Path
from typing import NoReturn

STARTS_TASKS = "SNAKEMAKE_GPU_STARTS_TASKS"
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


def install(folder: Path, job_id: str) -> None:
    folder.mkdir(exist_ok=True)
    for program in ("srun", "scontrol"):
        start = shlex.join([sys.executable, "-I", __file__, job_id, str(folder), program])
        (folder / program).write_text(f'#!/bin/sh\nexec {start} "$@"\n')
        (folder / program).chmod(0o755)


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
    for names in ("-D --chdir", "-i --input", "-o --output", "-e --error", "--export", "--open-mode", "--jobid"):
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
            parser.error(f"{name} is a pattern, which may be the same for neighbours")
        if name and name != "all":
            os.dup2(os.open(os.devnull if name == "none" else name, flags, 0o666), descriptor)
    if options.output and options.error in (None, options.output):
        os.dup2(1, 2)


def main(job_id: str, folder: str, program: str, *words: str) -> NoReturn:
    if program == "scontrol" and re.search(rf"\brequeue\w* (.*\D)?{job_id}\b", " ".join(words), re.IGNORECASE):
        sys.exit("snakemake-gpu: the allocation is shared, so it is not requeued. Exit, and the job is run again.")
    is_ours = os.environ.get("SLURM_JOB_ID") == job_id  # a job that this one submits inherits its PATH
    only_asks = words[:1] in (("--version",), ("-V",), ("--help",), ("--usage",), ("--mpi=list",))
    if program == "srun" and is_ours and STARTS_TASKS not in os.environ and not only_asks:
        _run_in_place(list(words))
    real = shutil.which(program, path=os.pathsep.join(path for path in os.get_exec_path() if path != folder))
    os.execv(real or sys.exit(f"{program}: command not found"), [program, *words])


if __name__ == "__main__":
    main(*sys.argv[1:])
