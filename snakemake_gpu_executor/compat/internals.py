"""What the plugin reads of a running Snakemake, or tells it, beyond the plugin interface."""

import contextlib
import logging
import os
import pkgutil
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from snakemake import cli, io

# The command line


def parse_arguments(words: list[str]) -> tuple[Any, Any]:
    """Make `words` this process's command line, and return Snakemake's parser and the arguments, profile included."""
    # Some releases read sys.argv in place of what they are given.
    sys.argv = ["snakemake", *words]
    parser, arguments = cli.parse_args(words)
    return parser, arguments


def run_command_line(parser: Any, arguments: Any) -> bool:
    """Run Snakemake in this process, and return whether it succeeded."""
    return bool(cli.args_to_api(arguments, parser))


def hide_progress_messages() -> None:
    """From now on, drop Snakemake's banner and the lines about what a run is using. Other messages stay."""

    def is_shown(record: logging.LogRecord) -> bool:
        text = str(record.msg)
        return record.levelno > logging.INFO or (text.startswith("[gpu]") and not text.startswith("[gpu] Using "))

    logging.getLogger("snakemake.logging").addFilter(is_shown)


def parsed_arguments() -> dict[str, Any]:
    """Return all arguments of the running Snakemake, or none if a program drives its API.

    Snakemake hands an executor only its own settings. The others are found on the stack, in the function that started
    the run.
    """
    frame = _cli_frame("args_to_api")
    if not frame:
        return {}
    first_parameter = frame.f_code.co_varnames[0]
    return dict(vars(frame.f_locals[first_parameter]))


def command_line(workflow: Any) -> tuple[tuple[str, ...] | None, str]:
    """Return Snakemake's arguments as they were typed, and the directory in which they were.

    The arguments are None if a program drives Snakemake's API.
    """
    words = None
    if main := _cli_frame("main"):
        argv = main.f_locals.get("argv")
        words = tuple(sys.argv[1:] if argv is None else argv)

    # Under --directory, Snakemake has left the directory in which it was started.
    started_in = None
    if args_to_api := _cli_frame("args_to_api"):
        workdir_handler = getattr(args_to_api.f_locals.get("workflow_api"), "_workdir_handler", None)
        started_in = getattr(workdir_handler, "olddir", None)
    return words, str(started_in or workflow.workdir_init)


def _cli_frame(function: str) -> FrameType | None:
    """Return the innermost frame of a function of `snakemake.cli`, if this thread is inside it."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == function and frame.f_globals is vars(cli):
            return frame
    return None


def uses_containers(workflow: Any) -> bool:
    """Return whether a rule's `container:` takes effect."""
    return any(method.name == "APPTAINER" for method in workflow.deployment_settings.deployment_method)


def cores(workflow: Any) -> int:
    """Return the value of --cores, or 0 if there is no limit."""
    given = workflow.resource_settings.cores
    return 0 if given in (None, sys.maxsize) else int(given)


def read_config(path: Path) -> Any:
    """Read a YAML or JSON file as Snakemake reads a config file."""
    return pkgutil.resolve_name("snakemake.common.configfile:load_configfile")(path)


def snakefiles_text(workflow: Any) -> str:
    """Return the text of all the workflow's Snakefiles that are files on this machine."""
    paths = [path for path in workflow.linemaps if os.path.isfile(path)]
    return "\n".join(Path(path).read_text(errors="replace") for path in paths)


# The scheduler


def is_stopping(workflow: Any) -> bool:
    """Return whether Snakemake starts no more jobs: after SIGTERM, or a failure without --keep-going.

    No public hook announces either, and Snakemake goes on to wait for every job that it has handed over.
    """
    scheduler = workflow.scheduler
    return bool(scheduler._user_kill or (scheduler._errors and not scheduler.keepgoing))


def take_back(workflow: Any, job: Any, as_failed: bool) -> None:
    """Give the scheduler back a job that never started. Reporting it as an error would delete its existing outputs."""
    scheduler = workflow.scheduler
    with scheduler._lock:
        scheduler.running.discard(job)
        scheduler._free_resources(job)
        if as_failed:
            scheduler._errors = True
            scheduler.failed.add(job)
        # The scheduler's loop sleeps on this semaphore.
        scheduler._open_jobs.release()


def failed_jobs(workflow: Any) -> list[Any]:
    """Return the jobs that have failed for good, local ones too."""
    scheduler = getattr(workflow, "scheduler", None)
    if scheduler is None:  # The run has ended before Snakemake began to schedule.
        return []
    with scheduler._lock:
        return list(scheduler.failed)


@contextlib.contextmanager
def holding_local_jobs(workflow: Any) -> Iterator[bool]:
    """Keep Snakemake from starting any job within the block, and yield whether it is running a local one."""
    scheduler = workflow.scheduler
    with scheduler._lock:
        yield any(job.is_local for job in scheduler.running)


def abort(workflow: Any, error: Exception) -> None:
    """Have the scheduler raise an error on its own thread, which ends the run."""
    workflow.scheduler.executor_error_callback(error)


def limit_in_force(workflow: Any) -> str | None:
    """Return the flag that keeps Snakemake from handing over more jobs right now, if any does."""
    scheduler = workflow.scheduler
    if scheduler.resources.get("_nodes", 1) <= 0:
        return f"--jobs {workflow.nodes}"
    # The rate limiter is None where there is no limit.
    get_free_jobs = getattr(scheduler.job_rate_limiter, "get_free_jobs", None)
    if get_free_jobs and not get_free_jobs():
        return "--max-jobs-per-timespan"
    return None


# Jobs


def members(job: Any) -> list[Any]:
    """Return the single jobs of a group in the order of its levels, or a single job alone."""
    if job.is_group():
        return [member for level in job.toposorted for member in level]
    return [job]


def name_of(job: Any) -> str:
    """Return the job's rule, or a group's rules as in "align+sort".

    A pipe group's own name is random, and like groups should share their estimates.
    """
    return "+".join(sorted(job.rules))


def wildcards_of(job: Any) -> dict[str, str]:
    """Return a single job's wildcards. A group has none."""
    if job.is_group():
        return {}
    return {name: str(value) for name, value in (job.wildcards_dict or {}).items()}


def own_params(job: Any) -> Any:
    """Return the job's params, less those derived from its input or resources where Snakemake tells them apart."""
    if hasattr(type(job), "non_derived_params"):
        return job.non_derived_params
    return job.params


def software_of(job: Any) -> list[object]:
    """Return what the rule's text only names: the content of its conda file, and its environment modules."""
    conda = job.conda_env
    conda_content = conda.content if getattr(conda, "file", None) else None
    return [conda_content, getattr(job.env_modules, "names", None)]


def source_cache(job: Any) -> str:
    """Return the folder into which `workflow.source_path` leads. It differs from process to process."""
    return str(job.rule.workflow.sourcecache.runtime_cache_path)


# A job's files


def is_plain_file(path: Any) -> bool:
    """Return whether a job's input or output is an ordinary file or folder that other machines can see.

    Snakemake itself fetches and checks what is in storage. Pipes, services and node-local files exist only within their
    group.
    """
    if getattr(path, "is_storage", False):
        return False
    return not any(io.is_flagged(path, flag) for flag in ("pipe", "service", "nodelocal"))


def updates_outputs(job: Any) -> bool:
    """Return whether a job changes existing outputs in place, so that a success cannot be undone."""
    return any(io.is_flagged(path, "update") for member in members(job) for path in member.output)


def stable_name(path: Any) -> str:
    """Return a name that is the same in another process, unlike the local copy of a source file or storage object."""
    if getattr(path, "is_storage", False):
        return str(path.storage_object.query)
    return str(io.get_flag_value(path, "sourcecache_entry") or path)


def watched_file(path: Any) -> str | None:
    """Return the file that tells whether an input has changed, or None if changes do not count."""
    if not is_plain_file(path) or io.is_flagged(path, "ancient"):
        return None
    # A folder's own time says too little, since jobs put caches there. Snakemake stamps the folders that rules make.
    if os.path.isdir(path):
        return os.path.join(path, ".snakemake_timestamp")
    return str(path)
