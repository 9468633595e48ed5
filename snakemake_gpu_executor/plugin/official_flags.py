"""Honours the keys that a profile still has from a scheduler's official plugin, or from cluster-generic."""

import os
from collections.abc import Callable, Mapping
from dataclasses import MISSING, replace
from pathlib import Path
from typing import Any

from snakemake_gpu_executor.compat import internals
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.settings import flag
from snakemake_gpu_executor.plugin.settings import ExecutorSettings
from snakemake_gpu_executor.schedulers.backend import OfficialPlugin
from snakemake_gpu_executor.schedulers.registry import BACKENDS, choose

SUBMIT_COMMAND = "cluster_generic_submit_cmd"
_FOLLOWING_JOBS = tuple(
    f"cluster_generic_{name}" for name in ("status_cmd", "cancel_cmd", "cancel_nargs", "sidecar_cmd")
)
PLUGINS = [
    *(backend.official_plugin for backend in BACKENDS.values() if backend.official_plugin),
    OfficialPlugin("cluster_generic_", {}, _FOLLOWING_JOBS),
    OfficialPlugin("cluster_sync_", {}, ()),
]
_DEFAULT_JOBNAME = "snakejob.{name}.{jobid}.sh"
_FIXES = {
    "jobscript": "Put what it does before a job into --gpu-setup or --precommand.",
    "jobname": "Allocations are named after their rules; see --gpu-job-name-prefix.",
}


def given(settings: ExecutorSettings) -> dict[str, Any]:
    """By the name of each flag, or of the variable that stands for it."""
    flags = {
        name: value
        for name, value in internals.arguments_in_force().items()
        if name.startswith((*(plugin.prefix for plugin in PLUGINS), *_FIXES))
        and not any(value is unset for unset in (MISSING, None, False))
        and value != _DEFAULT_JOBNAME
    }
    for plugin in PLUGINS:
        for variable, name in plugin.variables.items():
            is_set = os.environ.get(variable) and name not in flags
            if is_set and choose(settings.as_if_parsed())[0].official_plugin is plugin:
                flags[variable] = os.environ[variable]
    return flags


def adopt(settings: ExecutorSettings, flags: Mapping[str, Any], say: Callable[[str, bool], None]) -> ExecutorSettings:
    equivalents = {name: ours for plugin in PLUGINS for name, ours in plugin.equivalents.items()}
    variables = {variable: name for plugin in PLUGINS for variable, name in plugin.variables.items()}
    needless = [name for plugin in PLUGINS for name in plugin.always_so if name in flags]
    if needless:
        say(f"Not needed, as this executor sees to that itself: {', '.join(map(_as_typed, needless))}.", False)
    for name, value in ((name, value) for name, value in flags.items() if name not in needless):
        old, ours = _as_typed(name), equivalents.get(variables.get(name, name))
        if ours is None:
            say(f"{old} has no effect with --executor gpu. {_FIXES.get(name, 'Remove it from your profile.')}", True)
        elif getattr(settings, ours) != getattr(ExecutorSettings(), ours):
            say(f"{old} has no effect, because {flag(ours)} is set.", True)
        else:
            if ours == "partitions":
                value = _partition_names(old, Path(value))
            elif ours == "keep_days":
                value = max(int(value), 0)
            change: dict[str, Any] = {ours: str(value) if isinstance(value, Path) else value}
            settings = replace(settings, **change)
            say(f"Taking {old} as {flag(ours)} {value}.", False)
    return settings


def _as_typed(name: str) -> str:
    return name if name.isupper() else "--" + name.replace("_", "-")


def _partition_names(old_flag: str, config: Path) -> str:
    """Only the names: the scheduler itself tells us the limits."""
    try:
        return ",".join(internals.read_config(config)["partitions"])
    except Exception as error:
        raise GpuError(f"{old_flag} {config} cannot be read ({error}). Remove it, or use --gpu-partitions.") from None
