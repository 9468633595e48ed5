"""The back ends, and the choice among them."""

import os
from dataclasses import replace

from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.resources.dialect import Dialect
from snakemake_gpu_executor.schedulers.backend import Backend
from snakemake_gpu_executor.schedulers.local.backend import Local
from snakemake_gpu_executor.schedulers.lsf.backend import Lsf
from snakemake_gpu_executor.schedulers.lsf.dialect import LsfDialect
from snakemake_gpu_executor.schedulers.settings import SchedulerSettings
from snakemake_gpu_executor.schedulers.slurm.backend import Slurm
from snakemake_gpu_executor.schedulers.slurm.dialect import SlurmDialect

BACKENDS: dict[str, type[Backend]] = {kind.name: kind for kind in (Slurm, Lsf, Local)}  # as auto tries them
DIALECTS = (SlurmDialect(), LsfDialect())


def choose(settings: SchedulerSettings) -> tuple[Backend, str]:
    """The back end, and why."""
    backends = [kind(settings) for kind in BACKENDS.values()]
    if settings.current_allocation:
        for backend in backends:
            if step := backend.current_step():
                return Local(settings, within=backend), step
            if backend.job_variable in os.environ and settings.backend in ("auto", backend.name):
                return backend, f"inside allocation {os.environ[backend.job_variable]}"
        raise GpuError(
            "--gpu-current-allocation needs Snakemake to run inside a Slurm or LSF allocation. Start it from a "
            "batch script or an interactive shell there, or leave the flag out."
        )
    if settings.backend != "auto":
        if settings.backend not in BACKENDS:
            raise GpuError(f"--gpu-backend is {settings.backend!r}. Give auto or one of {', '.join(BACKENDS)}.")
        return BACKENDS[settings.backend](settings), "as set"
    if settings.devices is not None:
        return Local(settings), "--gpu-devices is set"
    return next((backend, why) for backend in backends if (why := backend.detect()))


def dialect(backend: Backend) -> Dialect:
    own = backend.dialect()
    return replace(own, foreign=tuple(other for other in DIALECTS if type(other) is not type(own)))
