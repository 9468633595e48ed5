"""Honours the keys that a profile still has from a scheduler's official plugin."""

import contextlib
import io
import sys
from collections.abc import Callable, Mapping
from dataclasses import MISSING, replace
from pathlib import Path
from typing import Any

from snakemake_gpu_executor.compat import internals
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.settings import flag
from snakemake_gpu_executor.plugin.settings import ExecutorSettings
from snakemake_gpu_executor.schedulers.registry import BACKENDS

PLUGINS = [backend.official_plugin for backend in BACKENDS.values() if backend.official_plugin]


def given(started_in: str) -> dict[str, Any]:
    """Snakemake hands an executor only its own settings, so the command line is read once more."""
    if not (prefixes := tuple(plugin.prefix for plugin in PLUGINS if plugin.module in sys.modules)):
        return {}
    with contextlib.suppress(Exception, SystemExit), contextlib.chdir(started_in):
        with contextlib.redirect_stderr(io.StringIO()):
            _, arguments = internals.parse_arguments(sys.argv[1:])
        return {
            name: value
            for name, value in vars(arguments).items()
            if name.startswith(prefixes) and value is not MISSING and value is not None and value is not False
        }
    return {}


def adopt(settings: ExecutorSettings, flags: Mapping[str, Any], say: Callable[[str, bool], None]) -> ExecutorSettings:
    for name, value in flags.items():
        (plugin,) = (plugin for plugin in PLUGINS if name.startswith(plugin.prefix))
        old, ours = "--" + name.replace("_", "-"), plugin.equivalents.get(name)
        if name in plugin.always_so:
            say(f"{old} is not needed: this executor always works that way.", False)
        elif ours is None:
            say(f"{old} has no effect with --executor gpu. Remove it from your profile.", True)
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


def _partition_names(old_flag: str, config: Path) -> str:
    """Only the names: the scheduler itself tells us the limits."""
    try:
        return ",".join(internals.read_config(config)["partitions"])
    except Exception as error:
        raise GpuError(f"{old_flag} {config} cannot be read ({error}). Use --gpu-partitions.") from None
