"""What we read or change of a running Snakemake beyond the plugin interface. `needs` checks each name."""

import pkgutil
import sys
import traceback
from pathlib import Path
from typing import Any

from snakemake import cli, io

from snakemake_gpu_executor.compat import declarations, rule_text

PACE_RESOURCES = (*declarations.GPU_RESOURCES, "gpus_per_task", "gpus_per_node", "tasks", "_cores")


def parse_arguments(words: list[str]) -> tuple[Any, Any]:
    """Snakemake's parser, and what it makes of a command line and its profile."""
    parser, arguments = cli.parse_args(words)
    return parser, arguments


def arguments_in_force() -> dict[str, Any]:
    """Snakemake hands an executor only its own settings. The others are with the function that started the run."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "args_to_api")
    return next((dict(vars(frame.f_locals[frame.f_code.co_varnames[0]])) for frame in frames), {})


def run_command_line(parser: Any, arguments: Any) -> None:
    cli.args_to_api(arguments, parser)


def read_config(path: Path) -> Any:
    return pkgutil.resolve_name("snakemake.common.configfile:load_configfile")(path)


def is_plain_file(path: Any) -> bool:
    """Snakemake fetches and checks what is in storage, and pipes exist only within their group."""
    return not (getattr(path, "is_storage", False) or io.is_flagged(path, "pipe") or io.is_flagged(path, "service"))


def is_stopping(workflow: Any) -> bool:
    """After SIGTERM, or a failure without --keep-going. No public hook announces either."""
    scheduler = workflow.scheduler
    return bool(scheduler._user_kill or (scheduler._errors and not scheduler.keepgoing))


def take_back(workflow: Any, job: Any, as_failed: bool) -> None:
    """Return a job that never started. Reporting it as an error would delete its existing outputs."""
    scheduler = workflow.scheduler
    with scheduler._lock:
        scheduler.running.discard(job)
        scheduler._free_resources(job)
        if as_failed:
            scheduler._errors = True
            scheduler.failed.add(job)
        scheduler._open_jobs.release()


def abort(workflow: Any, error: Exception) -> None:
    workflow.scheduler.executor_error_callback(error)


def limit_in_force(workflow: Any) -> str | None:
    """The flag that keeps Snakemake from handing over more jobs right now."""
    scheduler = workflow.scheduler
    if scheduler.resources.get("_nodes", 1) <= 0:
        return f"--jobs {workflow.nodes}"
    if not getattr(scheduler.job_rate_limiter, "get_free_jobs", lambda: 1)():
        return "--max-jobs-per-timespan"
    return None


def cores(workflow: Any) -> int:
    given = workflow.resource_settings.cores
    return 0 if given in (None, sys.maxsize) else int(given)


def own_params(job: Any) -> Any:
    """The job's params, less those that are derived from its input or resources, where Snakemake tells them apart."""
    return job.non_derived_params if hasattr(type(job), "non_derived_params") else job.params


def written_as(rule: Any) -> list[Any]:
    """The rule's code, software, params and resources, as the Snakefile gives them."""
    text = rule_text.script(rule) or rule.script or rule.notebook
    software = (rule.wrapper, rule.conda_env, rule.container_img)
    resources = {name: given for name, given in declarations.as_written(rule).items() if name in PACE_RESOURCES}
    return [rule.shellcmd, getattr(rule, "run_func_src", rule.run_func), text, *software, list(rule.params), resources]
