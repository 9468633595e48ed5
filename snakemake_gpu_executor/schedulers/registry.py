"""The back ends, and the choice among them."""

import os
from dataclasses import replace
from typing import NamedTuple

from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.resources.dialect import Dialect
from snakemake_gpu_executor.schedulers.backend import Backend
from snakemake_gpu_executor.schedulers.local import Local
from snakemake_gpu_executor.schedulers.lsf.backend import Lsf
from snakemake_gpu_executor.schedulers.lsf.dialect import LsfDialect
from snakemake_gpu_executor.schedulers.settings import SchedulerSettings
from snakemake_gpu_executor.schedulers.slurm.backend import Slurm
from snakemake_gpu_executor.schedulers.slurm.dialect import SlurmDialect

# `--gpu-backend auto` tries the back ends in this order. The local one is always found.
BACKENDS: dict[str, type[Backend]] = {
    Slurm.name: Slurm,
    Lsf.name: Lsf,
    Local.name: Local,
}
DIALECTS = (SlurmDialect(), LsfDialect())


class BackendChoice(NamedTuple):
    backend: Backend
    reason: str  # for the user


def choose(settings: SchedulerSettings) -> BackendChoice:
    """Return the back end that the settings name, or else the first that is found here."""
    if settings.current_allocation:
        return _choose_for_current_allocation(settings)
    if settings.backend != "auto":
        if settings.backend not in BACKENDS:
            raise GpuError(f"--gpu-backend is {settings.backend!r}. Give auto or one of {', '.join(BACKENDS)}.")
        return BackendChoice(BACKENDS[settings.backend](settings), "as set")
    if settings.devices is not None:
        return BackendChoice(Local(settings), "--gpu-devices is set")
    for backend_class in BACKENDS.values():
        backend = backend_class(settings)
        if reason := backend.detect():
            return BackendChoice(backend, reason)
    raise AssertionError("The local back end is always found.")


def _choose_for_current_allocation(settings: SchedulerSettings) -> BackendChoice:
    """Return the back end of the scheduler whose job Snakemake runs in."""
    for backend_class in BACKENDS.values():
        backend = backend_class(settings)
        if reason := backend.current_step():
            return BackendChoice(Local(settings, within=backend), reason)
        is_allowed = settings.backend in ("auto", backend.name)
        if is_allowed and backend.job_variable in os.environ:
            job_id = os.environ[backend.job_variable]
            return BackendChoice(backend, f"inside allocation {job_id}")
    raise GpuError(
        "--gpu-current-allocation needs Snakemake to run inside a Slurm or LSF allocation. Start it from a "
        "batch script or an interactive shell there, or leave the flag out."
    )


def dialect(backend: Backend) -> Dialect:
    """Return the back end's dialect, which also knows the other schedulers' resources by name."""
    own = backend.dialect()
    others = tuple(other for other in DIALECTS if type(other) is not type(own))
    return replace(own, foreign=others)
