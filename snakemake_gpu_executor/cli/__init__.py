"""The `snakemake-gpu` command: its arguments, and the dispatch to a subcommand.

A subcommand is the module of its name, with a function `main(arguments)` that
returns the exit code. To add one, write that module, add an entry to `_SUBCOMMANDS`
below, and add a row to docs/commands.md.

Terms
-----
rest   The arguments that belong to another program, in `arguments.rest`.
block  A line of text or a table, as `common.show` prints them.

Invariants
----------
- A subcommand's module is imported only when it is used, so keep the imports here
  light. `launch` and `resident` run inside jobs, and should not pay for the others' libraries.
- A `GpuError` or `OSError` becomes a message and the exit code 1, with no traceback.

Modules
-------
status, logs, report  Show a run, from its journal.
status_view           What `status` knows of a run.
status_screen         How it lays that out.
submit                Runs Snakemake in a batch job.
cancel, exec, resume  Act on a run or on one of its jobs.
plan, doctor          Show what would be submitted, and what the site offers.
launch                Starts a job's tasks, from inside its command.
resident              Runs a job's Python program in a process that outlasts it.
sandbox               Runs a command against a private Slurm.
common                Finds runs and jobs, and prints blocks or JSON.
"""

import argparse
import importlib
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.schedulers.settings import CHOICES

# All arguments of these subcommands belong to another program.
_PASS_THROUGH = ("launch", "plan", "resident", "submit")

_JOB_HELP = "a job id, or a rule and wildcards: train lr=0.1"

# The exit codes that a shell reports for these signals: 128 plus the signal's number.
_EXIT_SIGINT = 130
_EXIT_SIGPIPE = 141


def main(argv: list[str] | None = None) -> int:
    """Run the subcommand that the arguments name, and return its exit code."""
    arguments = _parse_arguments(sys.argv[1:] if argv is None else argv)
    try:
        module = importlib.import_module(f"{__name__}.{arguments.command}")
        return int(module.main(arguments))
    except BrokenPipeError:
        # The reader, such as `head`, has left. With stderr open, Python would
        # complain at exit that it cannot flush stdout.
        sys.stderr.close()
        return _EXIT_SIGPIPE
    except (GpuError, OSError) as error:
        print(f"snakemake-gpu: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _EXIT_SIGINT


def _parse_arguments(argv: list[str]) -> Namespace:
    """Parse the command line, and keep another program's arguments away from argparse."""
    command = argv[0] if argv else ""
    wants_help = len(argv) > 1 and argv[1] in ("-h", "--help")
    if command in _PASS_THROUGH and not wants_help:
        arguments = Namespace(command=command, rest=argv[1:])
    elif command == "exec" and "--" in argv:
        # JOB takes any number of words, so argparse would give it those of CMD too.
        separator = argv.index("--")
        arguments = _build_parser().parse_args(argv[:separator])
        arguments.rest = argv[separator:]
    else:
        arguments = _build_parser().parse_args(argv)

    rest = getattr(arguments, "rest", [])
    if rest and rest[0] == "--":
        arguments.rest = rest[1:]
    return arguments


def _build_parser() -> ArgumentParser:
    parser = ArgumentParser(prog="snakemake-gpu", description="Tools for runs of `snakemake --executor gpu`.")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, description, add_arguments in _SUBCOMMANDS:
        subparser = subparsers.add_parser(name, help=description, description=description, allow_abbrev=False)
        add_arguments(subparser)
    return parser


def _add_json_argument(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def _add_run_arguments(parser: ArgumentParser) -> None:
    """Add the arguments by which `common.runs` finds a run."""
    parser.add_argument("-d", "--directory", type=Path, default=Path(), help="the workflow's directory")
    parser.add_argument("--run", help="a run's name, or its start")


def _add_status_arguments(parser: ArgumentParser) -> None:
    _add_json_argument(parser)
    _add_run_arguments(parser)
    parser.add_argument("--watch", action="store_true", help="show a live screen until the run ends")
    parser.add_argument("--all", action="store_true", help="also list finished jobs and ended allocations")


def _add_logs_arguments(parser: ArgumentParser) -> None:
    _add_json_argument(parser)
    _add_run_arguments(parser)
    parser.add_argument("job", nargs="*", metavar="JOB", help=_JOB_HELP)
    parser.add_argument("--whole", action="store_true", help="also print Snakemake's own lines around the job's output")
    parser.add_argument("-f", "--follow", action="store_true", help="keep printing until the job ends")


def _add_report_arguments(parser: ArgumentParser) -> None:
    _add_json_argument(parser)
    _add_run_arguments(parser)
    parser.add_argument("-o", "--output", type=Path, default=Path("gpu-report.html"), help="default: %(default)s")
    parser.add_argument(
        "--resources",
        type=Path,
        metavar="FILE",
        help="write a profile with the memory and runtime that rules need, such as profiles/measured/config.yaml",
    )


def _add_cancel_arguments(parser: ArgumentParser) -> None:
    _add_json_argument(parser)
    _add_run_arguments(parser)
    parser.add_argument("job", nargs="*", metavar="JOB", help=_JOB_HELP)


def _add_resume_arguments(parser: ArgumentParser) -> None:
    _add_run_arguments(parser)
    parser.add_argument("--keep-changed", action="store_true", help="also adopt jobs that seem to have changed")


def _add_exec_arguments(parser: ArgumentParser) -> None:
    _add_run_arguments(parser)
    parser.add_argument("job", nargs="+", metavar="JOB", help=_JOB_HELP)
    parser.add_argument("rest", nargs="*", metavar="-- CMD")


def _add_doctor_arguments(parser: ArgumentParser) -> None:
    _add_json_argument(parser)
    parser.add_argument("--backend", choices=CHOICES, default="auto")
    parser.add_argument("--submit", action="store_true", help="check on a real allocation that packing works")
    parser.add_argument("rest", nargs="*", metavar="-- ARGUMENT", help="Snakemake's arguments for that check")


def _add_plan_arguments(parser: ArgumentParser) -> None:
    """Only --help shows these, since the subcommand passes its arguments through."""
    _add_json_argument(parser)
    parser.add_argument("--scripts", action="store_true", help="add each first allocation's command and batch script")
    parser.add_argument("ARGUMENT", nargs="*", help="Snakemake's arguments")


def _add_submit_arguments(parser: ArgumentParser) -> None:
    """Only --help shows these, since the subcommand passes its arguments through."""
    _add_json_argument(parser)
    parser.add_argument("--keep-changed", action="store_true", help="never stop a job that seems to have changed")
    parser.add_argument("ARGUMENT", nargs="*", help="Snakemake's arguments, such as --gpu-submit-mail ADDRESS")


def _add_command_argument(parser: ArgumentParser) -> None:
    """Add CMD, which only --help shows, since the subcommand passes its arguments through."""
    parser.add_argument("CMD")


def _add_sandbox_arguments(sandbox: ArgumentParser) -> None:
    sandbox.add_argument("--nodes", type=int, default=2, help="default: %(default)s")
    sandbox.add_argument("--gpus", type=int, default=4, help="on each node; default: %(default)s")
    sandbox.add_argument(
        "--partition",
        action="append",
        default=[],
        metavar="'NAME nodes=N gpus=N model=NAME time=TIME'",
        help="a partition with nodes of its own, in place of the usual one; the first is the default",
    )
    sandbox.add_argument("--queue-wait", type=int, default=0, metavar="SECONDS", help="delay every submission")
    sandbox.add_argument("--whole-nodes", action="store_true", help="hand out whole nodes only")
    sandbox.add_argument("--conf", action="append", default=[], metavar="LINE", help="a line for slurm.conf")
    sandbox.add_argument("--filter", default="", metavar="LUA", help="a submit filter's statements, about `job`")
    sandbox.add_argument("--qos", action="append", default=[], metavar="'NAME LIMIT…'", help="enforce this QOS")
    sandbox.add_argument("--confine", action="store_true", help="confine devices and memory; needs root")
    sandbox.add_argument("rest", nargs=argparse.REMAINDER, metavar="-- CMD")


class _Subcommand(NamedTuple):
    name: str  # also of its module
    description: str
    add_arguments: Callable[[ArgumentParser], None]


# The subcommands, in the order in which --help lists them.
_SUBCOMMANDS = (
    _Subcommand(
        "status",
        "Show the latest run's progress, what needs attention, and which job is on which GPU.",
        _add_status_arguments,
    ),
    _Subcommand(
        "logs",
        "Print a job's log or, without JOB, Snakemake's own output in a submitted run.",
        _add_logs_arguments,
    ),
    _Subcommand(
        "report",
        "Write an HTML report: a timeline for each GPU, usage by rule, and advice.",
        _add_report_arguments,
    ),
    _Subcommand(
        "cancel",
        "Stop one job. Without JOB, stop a submitted run, and release the allocations of runs that are over.",
        _add_cancel_arguments,
    ),
    _Subcommand(
        "resume",
        "Go on with the last run after its Snakemake died, and adopt its jobs.",
        _add_resume_arguments,
    ),
    _Subcommand(
        "exec",
        "Run CMD beside a running job, on its node and GPUs.",
        _add_exec_arguments,
    ),
    _Subcommand(
        "plan",
        "Check every rule of the workflow, and show what it asks for. Submits nothing.",
        _add_plan_arguments,
    ),
    _Subcommand(
        "submit",
        "Run Snakemake in a batch job, so that you can log off.",
        _add_submit_arguments,
    ),
    _Subcommand(
        "doctor",
        "Show the scheduler, partitions and GPUs found, and suggest a profile.",
        _add_doctor_arguments,
    ),
    _Subcommand(
        "launch",
        "In a rule's command: run CMD once for each of the job's tasks.",
        _add_command_argument,
    ),
    _Subcommand(
        "resident",
        "In a rule's command: run the Python program CMD in a process that the rule's later jobs use too.",
        _add_command_argument,
    ),
    _Subcommand(
        "sandbox",
        "Run CMD against a private Slurm with stand-in GPUs.",
        _add_sandbox_arguments,
    ),
)
