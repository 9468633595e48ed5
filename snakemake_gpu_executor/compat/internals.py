"""What we read of a running Snakemake, or tell it, beyond the plugin interface. `needs` checks each name."""

import os
import pkgutil
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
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
    return next((dict(vars(frame.f_locals[frame.f_code.co_varnames[0]])) for frame in _frames("args_to_api")), {})


def command_line(workflow: Any) -> tuple[tuple[str, ...] | None, str]:
    """Snakemake's arguments, unless a program drives its API, and the directory that they are meant for."""
    given = (frame.f_locals.get("argv") for frame in _frames("main"))
    words = next((tuple(sys.argv[1:] if argv is None else argv) for argv in given), None)
    apis = (frame.f_locals.get("workflow_api") for frame in _frames("args_to_api"))
    changed_from = (getattr(getattr(api, "_workdir_handler", None), "olddir", None) for api in apis)
    return words, str(next(changed_from, None) or workflow.workdir_init)


def _frames(function: str) -> Iterator[FrameType]:
    stack = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return (frame for frame in stack if frame.f_code.co_name == function and frame.f_globals is vars(cli))


def run_command_line(parser: Any, arguments: Any) -> bool:
    return bool(cli.args_to_api(arguments, parser))


def read_config(path: Path) -> Any:
    return pkgutil.resolve_name("snakemake.common.configfile:load_configfile")(path)


def is_plain_file(path: Any) -> bool:
    """Snakemake fetches and checks what is in storage. Pipes and node-local files exist only within their group."""
    is_within_group = any(io.is_flagged(path, flag) for flag in ("pipe", "service", "nodelocal"))
    return not (getattr(path, "is_storage", False) or is_within_group)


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


def lasting_name(path: Any) -> str:
    """The same in another process, which the copy of a source file or of something in storage is not."""
    if getattr(path, "is_storage", False):
        return str(path.storage_object.query)
    return str(io.get_flag_value(path, "sourcecache_entry") or path)


def watched_file(path: Any) -> str | None:
    """The file that tells whether the input has changed. A folder's own time says too little: jobs put caches there."""
    if not is_plain_file(path) or io.is_flagged(path, "ancient"):
        return None
    return os.path.join(path, ".snakemake_timestamp") if os.path.isdir(path) else str(path)


def source_cache(job: Any) -> str:
    """Where `workflow.source_path` leads, in this process."""
    return str(job.rule.workflow.sourcecache.runtime_cache_path)


def snakefiles(workflow: Any) -> str:
    return "\n".join(Path(path).read_text(errors="replace") for path in workflow.linemaps if os.path.isfile(path))


def software_of(job: Any) -> list[object]:
    """What the rule's text only names."""
    conda = job.conda_env
    return [conda.content if getattr(conda, "file", None) else None, getattr(job.env_modules, "names", None)]


def code_of(rule: Any) -> list[Any]:
    """The rule's code and software, as the Snakefile gives them."""
    return [rule.shellcmd or _body(rule), *_script_and_software(rule)]


def written_as(rule: Any) -> list[Any]:
    """The same, with its params and the resources that set its pace."""
    resources = {name: given for name, given in declarations.as_written(rule).items() if name in PACE_RESOURCES}
    return [rule.shellcmd, _body(rule), *_script_and_software(rule), list(rule.params), resources]


def _body(rule: Any) -> object:
    return getattr(rule, "run_func_src", rule.run_func)


def _script_and_software(rule: Any) -> list[Any]:
    return [rule_text.script(rule) or rule.script or rule.notebook, rule.wrapper, rule.conda_env, rule.container_img]
