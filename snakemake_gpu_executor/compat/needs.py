"""The names that we use beyond the plugin interface, checked before a run begins."""

import dis
import enum
import functools
import importlib.metadata
import inspect
import pkgutil
from dataclasses import dataclass

from snakemake_interface_executor_plugins.scheduler import JobSchedulerExecutorInterface

from snakemake_gpu_executor.model.errors import GpuError

OLDEST, NEWEST = "8.20", "9.27"  # that the tests have run on
_FIX = f"Upgrade snakemake-executor-plugin-gpu, or use a Snakemake from {OLDEST} to {NEWEST}."
_SCHEDULER, _FLAGS = "scheduler", "command line"
_PERSISTENCE = "persistence"
_CONSTRUCTORS = ("__init__", "__post_init__")


class Extra(enum.Enum):
    """What a run can do without. The value says how it goes then."""

    LOOK_AHEAD = "allocations are planned for the jobs that are ready, with no look at those to come"
    WARM_START = "each job starts an interpreter of its own"
    LIMIT_HINT = "there is no hint when --jobs holds back jobs that could be packed"
    THREAD_COUNTS = "OMP_NUM_THREADS and its like follow `threads` alone"


_ESSENTIAL = {
    _SCHEDULER: "_user_kill _errors keepgoing _lock running failed _free_resources _open_jobs",
    _FLAGS: "--snakefile --resources --directory --mode --allowed-rules --attempt --unneeded-temp-files "
    "--local-groupid --cores --set-threads --force-use-threads --scheduler --max-jobs-per-timespan --target-jobs",
    _PERSISTENCE: "lock unlock finished metadata all_inputfiles all_outputfiles",
    "snakemake.cli": "main parse_args args_to_api",
    "snakemake.io": "is_flagged get_flag_value",
    "snakemake.dag:DAG": "finish update_groups _update_group_components update_ready group_job_factory _group "
    "_running _ready_jobs untilrules untilfiles",
    "snakemake.jobs:Job": "wildcards_dict restart_times priority container_img_url reset_params_and_resources",
    "snakemake.jobs:GroupJob": "restart_times priority",
    "snakemake.rules:Rule": "resources ruleinfo workflow restart_times expand_resources apply_input_function "
    "shellcmd script notebook run_func params input basedir snakefile",
    "snakemake.api:ResourceSettings": "cores overwrite_resources overwrite_threads",
    "snakemake.shell": "shell",
    "snakemake.sourcecache:LocalSourceFile": "join get_path_or_uri",
    "snakemake.workflow:Workflow": "config global_resources nodes overwrite_workdir _onstart sourcecache",
    "snakemake.sourcecache:SourceCache": "runtime_cache_path",
}
_FOR_RESUMING = {
    _SCHEDULER: "schedule job_selector update_available_resources resources workflow",
    "snakemake.dag:DAG": "init update_needrun _update_group_components sanitize_local_storage_copies ready_jobs "
    "register_running forcefiles omitforce _finished _group bfs dependencies",
    "snakemake.jobs:Job": "check_protected_output is_norun",
    "snakemake.jobs:GroupJob": "merge finalize",
    "snakemake.workflow:Workflow": "linemaps",
}
_FOR_EXTRAS = {
    Extra.LOOK_AHEAD: {
        "snakemake.dag:DAG": "needrun_jobs dependencies finished",
        "snakemake.jobs:Job": "is_checkpoint is_norun _resources _params _params_and_resources_resetted",
        "snakemake.workflow:Workflow": "is_local",
    },
    Extra.WARM_START: {"snakemake.cli": "get_argument_parser"},
    Extra.LIMIT_HINT: {
        _SCHEDULER: "resources job_rate_limiter",
        "snakemake.dag:DAG": "ready_jobs",
    },
    Extra.THREAD_COUNTS: {"snakemake.shell": "sp"},
}


@dataclass(frozen=True)
class Support:
    lacks: frozenset[Extra]
    warning: str


def check() -> Support:
    """Raises if no run is possible."""
    _require(_ESSENTIAL, "--executor gpu")
    gaps = {extra: missing for extra, names in _FOR_EXTRAS.items() if (missing := _missing(names))}
    names, effects = ", ".join(name for gap in gaps.values() for name in gap), "; ".join(e.value for e in gaps)
    return Support(frozenset(gaps), f"{_this()} lacks {names}. The run goes on, but {effects}. {_FIX}" * bool(gaps))


def check_resuming() -> None:
    pkgutil.resolve_name("snakemake.api")  # which defines the scheduler
    _require(_FOR_RESUMING, "resume")


def _require(needs: dict[str, str], what: str) -> None:
    if missing := _missing(needs):
        raise GpuError(f"{what} cannot work with {_this()}, which lacks {', '.join(missing)}. Nothing ran. {_FIX}")


def _this() -> str:
    return f"Snakemake {importlib.metadata.version('snakemake')}"


def _missing(needs: dict[str, str]) -> list[str]:
    return [
        name if owner == _FLAGS else f"{owner.rpartition(':')[2]}.{name}"
        for owner, names in needs.items()
        for name in names.split()
        if name not in _names_of(owner)
    ]


@functools.cache
def _names_of(owner: str) -> frozenset[str]:
    try:
        if owner == _FLAGS:
            return _flags()
        if owner == _PERSISTENCE:  # which has had a base class since it has had several back ends
            module = vars(pkgutil.resolve_name("snakemake.persistence"))
            return frozenset(dir(module.get("PersistenceBase") or module.get("Persistence")))
        # The scheduler's module has moved before.
        is_scheduler = owner == _SCHEDULER
        found = JobSchedulerExecutorInterface.__subclasses__()[0] if is_scheduler else pkgutil.resolve_name(owner)
    except (ImportError, AttributeError, IndexError, SystemExit):
        return frozenset()
    # The scheduler is still being built, so attributes are taken from what the constructors assign.
    constructors = (vars(base).get(name) for base in getattr(found, "__mro__", ()) for name in _CONSTRUCTORS)
    steps = (step for code in constructors if inspect.isfunction(code) for step in dis.get_instructions(code))
    return frozenset({*dir(found), *(step.argval for step in steps if step.opname == "STORE_ATTR")})


def _flags() -> frozenset[str]:
    parser, _ = pkgutil.resolve_name("snakemake.cli:parse_args")(["--mode", "remote"])  # which reads no profile
    return frozenset(parser._option_string_actions)
