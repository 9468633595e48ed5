"""What we read or change of a running Snakemake beyond the plugin interface. Tests pin each use."""

import re
import sys
from pathlib import Path
from typing import Any

from snakemake import cli
from snakemake.common.configfile import load_configfile
from snakemake.io import is_flagged

from snakemake_gpu_executor.compat import rule_text

GPU_RESOURCES = ("gpus", "gpu", "nvidia_gpu")
PACE_RESOURCES = (*GPU_RESOURCES, "gpus_per_task", "gpus_per_node", "tasks", "_cores")


def parse_arguments(words: list[str]) -> tuple[Any, Any]:
    """Snakemake's parser, and what it makes of a command line and its profile."""
    parser, arguments = cli.parse_args(words)
    return parser, arguments


def run_command_line(parser: Any, arguments: Any) -> None:
    cli.args_to_api(arguments, parser)


def read_config(path: Path) -> Any:
    return load_configfile(path)


def is_plain_file(path: Any) -> bool:
    """Snakemake fetches and checks what is in storage, and pipes exist only within their group."""
    return not (getattr(path, "is_storage", False) or is_flagged(path, "pipe") or is_flagged(path, "service"))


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
    if scheduler.job_rate_limiter and not scheduler.job_rate_limiter.get_free_jobs():
        return "--max-jobs-per-timespan"
    return None


def resource_caps(workflow: Any) -> dict[str, int]:
    """The numbers given with --resources."""
    caps = {name: resource.value for name, resource in workflow.global_resources.items()}
    return {name: cap for name, cap in caps.items() if type(cap) is int and not name.startswith("_")}


def cores(workflow: Any) -> int:
    given = workflow.resource_settings.cores
    return 0 if given in (None, sys.maxsize) else int(given)


def _set_by_rule(rule: Any) -> dict[str, Any]:
    return dict(rule.ruleinfo.resources[1]) if rule.ruleinfo and rule.ruleinfo.resources else {}


def _set_by_flag(rule: Any) -> Any:
    return rule.workflow.resource_settings._parsed_overwrite_resources.get(rule.name, {})


def default_resources(rule: Any) -> frozenset[str]:
    """The names of the rule's resources that come only from --default-resources."""
    own = {*_set_by_rule(rule), *_set_by_flag(rule)}
    own |= {"mem_mb"} if own & {"mem", "mem_mib"} else set()
    return frozenset(rule.workflow.resource_settings._parsed_default_resources.keys() - own)


def own_params(job: Any) -> Any:
    """The job's params, less those that are derived from its input or resources."""
    return job.non_derived_params


def written_as(rule: Any) -> list[Any]:
    """The rule's code, software, params and resources, as the Snakefile gives them."""
    text = rule_text.script(rule) or rule.script or rule.notebook
    software = (rule.wrapper, rule.conda_env, rule.container_img)
    resources = {name: resource.raw for name, resource in rule.resources.items() if name in PACE_RESOURCES}
    return [rule.shellcmd, rule.run_func_src, text, *software, list(rule.params), resources]


def unrounded_gpus(job: Any) -> dict[str, str]:
    """GPU counts that Snakemake rounded to whole numbers, as the user gave them."""
    rule, found = job.rule, {}
    for name in (name for name in GPU_RESOURCES if name in rule.resources.keys()):  # noqa: SIM118
        given = rule.resources[name].raw
        if name not in _set_by_flag(rule):
            given = _set_by_rule(rule).get(name, given)
        if callable(given) and job.resources.get(name) == 0:
            given, _ = rule.apply_input_function(
                given,
                job.wildcards_dict,
                input=job.input,
                attempt=job.attempt,
                threads=job.threads,
                rulename=rule.name,
                incomplete_checkpoint_func=lambda error: 0,
            )
        is_number = isinstance(job.resources.get(name), int)
        if is_number and re.fullmatch(r"\d*\.\d*[1-9]\d*|\d+ ?/ ?\d+", str(given)):
            found[name] = str(given)
    return found
