"""Checks that Snakemake has the private names that the plugin uses.

A Snakemake that lacks one gets an error that names it, in place of an `AttributeError` in the middle of a run.
Each table maps an owner to the names that it must have, separated by spaces. An attribute that a constructor assigns
exists only on an instance, so its owner must be a live object and not a class.
"""

import importlib.metadata
import pkgutil
from collections.abc import Mapping
from typing import Any

from snakemake_interface_executor_plugins.scheduler import JobSchedulerExecutorInterface

from snakemake_gpu_executor.model.errors import GpuError

# The oldest Snakemake that the tests have run on.
OLDEST = "8.20"

# The newest Snakemake that the tests have run on. A later one is accepted if it has all the names.
NEWEST = "9.27"

# Modules and classes, as `pkgutil.resolve_name` takes them.
_IN_MODULES = {
    "snakemake.cli": "main parse_args args_to_api get_argument_parser",
    "snakemake.io": "is_flagged get_flag_value",
    "snakemake.shell": "shell sp",
    "snakemake.script:PythonScript": "_execute_cmd get_preamble",
    "snakemake.benchmark": "BenchmarkTimer",
    "snakemake.jobs:Job": (
        "wildcards_dict attempt restart_times priority container_img_url is_checkpoint is_norun is_pipe is_service "
        "reset_params_and_resources _resources _params _params_and_resources_resetted"
    ),
    "snakemake.jobs:GroupJob": "attempt restart_times priority _resources",
    "snakemake.sourcecache:LocalSourceFile": "join get_path_or_uri",
}

# The live workflow, and the objects that are its attributes.
_IN_WORKFLOW = "config global_resources nodes overwrite_workdir is_local linemaps rules _onstart"
_IN_WORKFLOW_ATTRIBUTES = {
    "dag": (
        "finish finished get_job_group needrun_jobs ready_jobs dependencies untilrules untilfiles forcefiles omitforce "
        "update_groups update_ready group_job_factory _update_group_components _group _running _ready_jobs _finished"
    ),
    "persistence": "lock unlock finished metadata all_inputfiles all_outputfiles",
    "resource_settings": "cores overwrite_resources overwrite_threads",
    "sourcecache": "runtime_cache_path",
}

# Any one of the workflow's rules.
_IN_RULE = (
    "resources ruleinfo workflow restart_times expand_resources apply_input_function "
    "shellcmd script notebook run_func params input basedir snakefile"
)

# The live scheduler.
_IN_SCHEDULER = (
    "workflow keepgoing running failed resources job_rate_limiter _user_kill _errors _lock _free_resources _open_jobs"
)

# The flags that a job's own Snakemake is given.
_FLAGS = (
    "--snakefile --resources --directory --mode --allowed-rules --attempt --unneeded-temp-files --local-groupid "
    "--cores --set-threads --force-use-threads --scheduler --max-jobs-per-timespan --target-jobs"
)

# The methods that only `resume` needs. It replaces some of them before Snakemake starts.
_IN_MODULES_FOR_RESUME = {
    "snakemake.dag:DAG": (
        "init update_needrun _update_group_components sanitize_local_storage_copies register_running bfs"
    ),
    "snakemake.jobs:Job": "check_protected_output is_norun",
    "snakemake.jobs:GroupJob": "merge finalize",
}
_IN_SCHEDULER_CLASS_FOR_RESUME = "schedule job_selector update_available_resources"


def check_workflow(workflow: Any) -> None:
    """Check the names that every run needs, except the scheduler's. Call this when the executor is created."""
    missing = _missing_in_modules(_IN_MODULES)
    missing += _missing(workflow, "workflow", _IN_WORKFLOW)
    for attribute, names in _IN_WORKFLOW_ATTRIBUTES.items():
        missing += _missing(getattr(workflow, attribute, None), attribute, names)
    if rule := next(iter(getattr(workflow, "rules", ())), None):
        missing += _missing(rule, "rule", _IN_RULE)
    missing += _missing_flags()
    _raise_if_any(missing, "--executor gpu")


def check_scheduler(workflow: Any) -> None:
    """Check the scheduler's names. Call this before the first job is taken on.

    The scheduler's constructor is what creates the executor, so `check_workflow` comes too early for these.
    """
    scheduler = getattr(workflow, "scheduler", None)
    _raise_if_any(_missing(scheduler, "scheduler", _IN_SCHEDULER), "--executor gpu")


def check_resume() -> None:
    """Check the methods that only a resumed run needs. Call this before Snakemake starts."""
    # Finding the scheduler's class imports the rest of Snakemake, in the order that its circular imports need.
    missing = _missing(scheduler_class(), "scheduler", _IN_SCHEDULER_CLASS_FOR_RESUME)
    missing += _missing_in_modules(_IN_MODULES_FOR_RESUME)
    _raise_if_any(missing, "resume")


def scheduler_class() -> Any:
    """Return Snakemake's `JobScheduler`, or None. It is found by its interface, since its module has moved before."""
    pkgutil.resolve_name("snakemake.api")
    return next(iter(JobSchedulerExecutorInterface.__subclasses__()), None)


def _missing(owner: object, owner_name: str, names: str) -> list[str]:
    """Return the names that an object lacks, as `owner.name`. Unlike `hasattr`, `dir` evaluates no property."""
    present = set(dir(owner))
    return [f"{owner_name}.{name}" for name in names.split() if name not in present]


def _missing_in_modules(table: Mapping[str, str]) -> list[str]:
    missing = []
    for path, names in table.items():
        try:
            owner = pkgutil.resolve_name(path)
        except (ImportError, AttributeError):
            owner = None
        missing += _missing(owner, path.rpartition(":")[2], names)
    return missing


def _missing_flags() -> list[str]:
    try:
        # In this mode Snakemake reads no profile.
        parser, _ = pkgutil.resolve_name("snakemake.cli:parse_args")(["--mode", "remote"])
        present = set(parser._option_string_actions)
    except (ImportError, AttributeError, SystemExit):
        present = set()
    return [flag for flag in _FLAGS.split() if flag not in present]


def _raise_if_any(missing: list[str], feature: str) -> None:
    if missing:
        raise GpuError(
            f"{feature} cannot work with Snakemake {importlib.metadata.version('snakemake')}, "
            f"which lacks {', '.join(missing)}. Nothing was submitted. "
            f"Upgrade snakemake-executor-plugin-gpu, or use a Snakemake from {OLDEST} to {NEWEST}."
        )
