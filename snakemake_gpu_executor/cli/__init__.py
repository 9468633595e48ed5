"""The `snakemake-gpu` command. Each subcommand is a module, imported only when it is used."""

import argparse
import importlib
import sys
from pathlib import Path

from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.schedulers.settings import CHOICES

# Everything after these belongs to another program.
PASS_THROUGH = ("launch", "plan")
JOB = "a job id, or a rule and wildcards: train lr=0.1"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="snakemake-gpu", description="Tools for runs of `snakemake --executor gpu`.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, text: str, reads_run: bool = False, json: bool = True) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        if json:
            command.add_argument("--json", action="store_true", help="print JSON")
        if reads_run:
            command.add_argument("-d", "--directory", type=Path, default=Path(), help="the workflow's directory")
            command.add_argument("--run", help="a run's name, or its start")
        return command

    status = add("status", "Show the latest run's allocations, which job is on which GPU, and what waits.", True)
    status.add_argument("--watch", action="store_true", help="keep it up to date until the run ends")
    status.add_argument("--all", action="store_true", help="also list finished jobs and ended allocations")
    logs = add("logs", "Print a job's log.", True)
    logs.add_argument("job", nargs="+", metavar="JOB", help=JOB)
    logs.add_argument("-f", "--follow", action="store_true", help="keep printing until the job ends")
    report = add("report", "Write an HTML report: a timeline for each GPU, usage by rule, and advice.", True)
    report.add_argument("-o", "--output", type=Path, default=Path("gpu-report.html"), help="default: %(default)s")
    cancel = add("cancel", "Stop one job or, without JOB, remove the allocations that earlier runs left here.", True)
    cancel.add_argument("job", nargs="*", metavar="JOB", help=JOB)
    resume = add("resume", "Go on with the last run after its Snakemake died, and adopt its jobs.", True, json=False)
    resume.add_argument("--keep-changed", action="store_true", help="also adopt jobs that seem to have changed")
    beside = add("exec", "Run CMD beside a running job, on its node and GPUs.", True, json=False)
    beside.add_argument("job", nargs="+", metavar="JOB", help=JOB)
    beside.add_argument("rest", nargs="*", metavar="-- CMD")
    add(
        "plan",
        "Show the allocations that would be requested now. Takes Snakemake's arguments; submits nothing.",
    )
    doctor = add("doctor", "Show the scheduler, partitions and GPUs found, and suggest a profile.")
    doctor.add_argument("--backend", choices=CHOICES, default="auto")
    doctor.add_argument("--submit", action="store_true", help="check on a real allocation that packing works")
    doctor.add_argument("rest", nargs="*", metavar="-- ARGUMENT", help="Snakemake's arguments for that check")
    add("launch", "In a rule's command: run CMD once for each of the job's tasks.", json=False).add_argument("CMD")
    sandbox = add("sandbox", "Run CMD against a private Slurm with stand-in GPUs.", json=False)
    sandbox.add_argument("--nodes", type=int, default=2, help="default: %(default)s")
    sandbox.add_argument("--gpus", type=int, default=4, help="on each node; default: %(default)s")
    sandbox.add_argument("--queue-wait", type=int, default=0, metavar="SECONDS", help="delay every submission")
    sandbox.add_argument("--whole-nodes", action="store_true", help="hand out whole nodes only")
    sandbox.add_argument("--conf", action="append", default=[], metavar="LINE", help="a line for slurm.conf")
    sandbox.add_argument("--filter", default="", metavar="LUA", help="a submit filter's statements, about `job`")
    sandbox.add_argument("--qos", action="append", default=[], metavar="'NAME LIMIT…'", help="enforce this QOS")
    sandbox.add_argument("--confine", action="store_true", help="confine devices and memory; needs root")
    sandbox.add_argument("rest", nargs=argparse.REMAINDER, metavar="-- CMD")
    return parser


def main(argv: list[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    if words[:1] and words[0] in PASS_THROUGH and words[1:2] not in (["-h"], ["--help"]):
        arguments = argparse.Namespace(command=words[0], rest=words[1:])
    elif words[:1] == ["exec"] and "--" in words:
        arguments = _parser().parse_args(words[: words.index("--")])
        arguments.rest = words[words.index("--") :]
    else:
        arguments = _parser().parse_args(words)
    if getattr(arguments, "rest", [])[:1] == ["--"]:
        del arguments.rest[0]
    try:
        return int(importlib.import_module(f"{__name__}.{arguments.command}").main(arguments))
    except BrokenPipeError:
        sys.stderr.close()  # or Python complains at exit
        return 141
    except (GpuError, OSError) as error:
        print(f"snakemake-gpu: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
