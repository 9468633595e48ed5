"""Honours the `slurm-…` keys that a profile still has from the official plugin."""

import contextlib
import io
import sys
from collections.abc import Callable, Mapping
from dataclasses import MISSING, replace
from pathlib import Path
from typing import Any

from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.plugin.settings import ExecutorSettings
from snakemake_gpu_executor.runtime.site import flag

EQUIVALENTS = {
    "slurm_qos": "qos",
    "slurm_reservation": "reservation",
    "slurm_exclude_failed_nodes": "exclude",
    "slurm_jobname_prefix": "job_name_prefix",
    "slurm_logdir": "logdir",
    "slurm_keep_successful_logs": "keep_successful_logs",
    "slurm_delete_logfiles_older_than": "keep_days",
    "slurm_partition_config": "partitions",
}
ALWAYS_SO = ("slurm_no_account", "slurm_no_requeue")


def given(started_in: str) -> dict[str, Any]:
    """Snakemake hands an executor only its own settings, so the command line is read once more."""
    if "snakemake_executor_plugin_slurm" not in sys.modules:
        return {}
    from snakemake.cli import parse_args

    with contextlib.suppress(Exception, SystemExit), contextlib.chdir(started_in):
        with contextlib.redirect_stderr(io.StringIO()):
            _, arguments = parse_args(sys.argv[1:])
        return {
            name: value
            for name, value in vars(arguments).items()
            if name.startswith("slurm_") and value is not MISSING and value is not None and value is not False
        }
    return {}


def adopt(settings: ExecutorSettings, flags: Mapping[str, Any], say: Callable[[str, bool], None]) -> ExecutorSettings:
    for name, value in flags.items():
        old, ours = "--" + name.replace("_", "-"), EQUIVALENTS.get(name)
        if name in ALWAYS_SO:
            say(f"{old} is not needed: this executor always works that way.", False)
        elif ours is None:
            say(f"{old} has no effect with --executor gpu. Remove it from your profile.", True)
        elif getattr(settings, ours) != getattr(ExecutorSettings(), ours):
            say(f"{old} has no effect, because {flag(ours)} is set.", True)
        else:
            if ours == "partitions":
                value = _partition_names(Path(value))
            elif ours == "keep_days":
                value = max(int(value), 0)
            change: dict[str, Any] = {ours: str(value) if isinstance(value, Path) else value}
            settings = replace(settings, **change)
            say(f"Taking {old} as {flag(ours)} {value}.", False)
    return settings


def _partition_names(config: Path) -> str:
    """Only the names: Slurm itself tells us the limits."""
    from snakemake.common.configfile import load_configfile

    try:
        return ",".join(load_configfile(config)["partitions"])
    except Exception as error:
        raise GpuError(f"--slurm-partition-config {config} cannot be read ({error}). Use --gpu-partitions.") from None
