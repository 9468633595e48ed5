"""From the settings to a scheduler, the policy's terms and a way to read resources."""

import functools
import math
import os
import re
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace

from snakemake_gpu_executor.model import hostlist, units
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.request import Request, SubmitOptions
from snakemake_gpu_executor.model.shapes import NodeSet, Shape
from snakemake_gpu_executor.model.site import Partition, Size
from snakemake_gpu_executor.model.terms import PRICES, Terms
from snakemake_gpu_executor.plugin.settings import ExecutorSettings
from snakemake_gpu_executor.policy.fitting import fit
from snakemake_gpu_executor.resources.parse import Dialect
from snakemake_gpu_executor.schedulers import devices, host_for
from snakemake_gpu_executor.schedulers.base import AgentConfig, Scheduler
from snakemake_gpu_executor.schedulers.commands import Commands, Unavailable
from snakemake_gpu_executor.schedulers.local import embedded
from snakemake_gpu_executor.schedulers.lsf.api import LsfApi
from snakemake_gpu_executor.schedulers.lsf.cli import LsfCli
from snakemake_gpu_executor.schedulers.lsf.conventions import Conventions
from snakemake_gpu_executor.schedulers.lsf.site import HostShape
from snakemake_gpu_executor.schedulers.slurm import text as slurm_text
from snakemake_gpu_executor.schedulers.slurm.api import SlurmApi
from snakemake_gpu_executor.schedulers.slurm.cli import SlurmCli

SITE_PATIENCE = 600.0
JOB_ID_VARIABLES = {"slurm": "SLURM_JOB_ID", "lsf": "LSB_JOBID"}
MAY_BE_ZERO = ("idle_timeout", "max_reruns", "overrun_grace", "keep_days")
NO_GPUS = {
    "local": "this machine shows no GPU. Run on a cluster (--gpu-backend slurm or lsf), or name the devices "
    "to use, real or not, with --gpu-devices 0,1.",
    "lsf": "LSF lists no host with GPUs for its queue. Set lsf_queue, or, if `lshosts -gpu` does not answer here, "
    "say how many GPUs a host has with --gpu-gpus-per-node.",
}


@dataclass(eq=False)
class Backend:
    name: str
    scheduler: Scheduler
    terms: Terms
    dialect: Dialect
    settings: ExecutorSettings
    size: Size | None = None  # of the local machine
    warn: Callable[[str], None] = print

    def __post_init__(self) -> None:
        self.partitions = functools.cache(self._partitions)
        self.fit = functools.lru_cache(maxsize=4096)(self._fit)

    def _partitions(self, options: SubmitOptions) -> Sequence[Partition]:
        give_up_at, pause = time.monotonic() + SITE_PATIENCE, 1.0
        while True:
            try:
                return self.scheduler.partitions(options)
            except Unavailable as error:
                if time.monotonic() > give_up_at or options.cluster:
                    raise GpuError(f"The scheduler does not describe the site. It said: {error}") from None
                self.warn(f"The scheduler does not answer; trying again. It said: {error}")
                time.sleep(pause := min(2 * pause, 30))

    def _fit(self, request: Request, exact_memory: bool = False) -> tuple[NodeSet, Shape]:
        partitions = self.partitions(request.options)
        has_gpus = any(kind.gpus for partition in partitions for kind in partition.nodes)
        if request.gpus and not has_gpus and self.name in NO_GPUS and not self.settings.current_allocation:
            raise GpuError(f"gpus={request.gpus}, but {NO_GPUS[self.name]}")
        return fit(request, partitions, self.terms, exact_memory)

    def localise(self, request: Request) -> Request:
        """An allocation that is already there has made the choices of partition, account and so on."""
        if not self.terms.embedded:
            return request
        return replace(
            request, options=SubmitOptions(gpu_model=request.options.gpu_model if self.name == "slurm" else None)
        )


def choose(settings: ExecutorSettings) -> tuple[str, str]:
    """The backend's name, and why."""
    if settings.current_allocation:
        if slurm_text.is_srun_step(os.environ):
            return _choose_in_step()
        for name, variable in JOB_ID_VARIABLES.items():
            if variable in os.environ and settings.backend in ("auto", name):
                return name, f"inside job {os.environ[variable]}"
        raise GpuError(
            "--gpu-current-allocation needs Snakemake to run inside a Slurm or LSF job. Start it from a "
            "batch script or an interactive allocation, or leave the flag out."
        )
    if settings.backend != "auto":
        return settings.backend, "as set"
    if settings.devices is not None:
        return "local", "--gpu-devices is set"
    if shutil.which("sbatch") and _slurm_is_configured():
        return "slurm", "sbatch is on the PATH"
    if shutil.which("bsub"):
        return "lsf", "bsub is on the PATH"
    return "local", "neither Slurm nor LSF is set up here"


def _choose_in_step() -> tuple[str, str]:
    """Under `srun --pty bash` the shell's own step holds the job's GPUs, so no other step would ever start."""
    if os.environ.get("SLURM_JOB_NUM_NODES") == "1":
        return "local", f"inside a step of job {os.environ['SLURM_JOB_ID']}"
    raise GpuError(
        "Snakemake runs in an srun step, which keeps further steps from the job's GPUs. For "
        "--gpu-current-allocation on several nodes, start it under sbatch or salloc, without srun."
    )


def _slurm_is_configured() -> bool:
    """A controller that is merely down must not send the jobs to the login node."""
    try:
        return "SLURM_CONF" in os.environ or "Slurmctld" in Commands().run(["scontrol", "ping"]).out
    except Unavailable:
        return True


def scheduler_for(name: str, settings: ExecutorSettings) -> Scheduler:
    """The client for a cluster."""
    if name == "slurm":
        return SlurmApi() if settings.client == "api" else SlurmCli()
    site = Conventions.read(settings.lsf_syntax, settings.lsf_mem_unit, settings.lsf_mem_scope, settings.lsf_mem_limit)
    shape = HostShape(settings.gpus_per_node, settings.lsf_cpus_per_node, settings.lsf_mem_per_node)
    return (LsfApi if settings.client == "api" else LsfCli)(site, shape)


def create(name: str, settings: ExecutorSettings, jobs: float = math.inf, cores: int = 0) -> Backend:
    terms = _terms(settings, jobs)
    excluded = frozenset(hostlist.expand(settings.exclude or ""))
    dialect = Dialect(name, SubmitOptions(qos=settings.qos, reservation=settings.reservation, exclude=excluded))
    if settings.devices is not None and name != "local":
        raise GpuError(f"--gpu-devices is for the local backend, and this is {name}. Remove one of the two.")
    in_place = Terms(embedded=True, max_reruns=terms.max_reruns, agent_timeout=terms.agent_timeout)
    if name == "local":
        tokens = _local_devices(settings)[: settings.max_gpus]
        granted = _current_allocation("slurm", settings).nodes[0].mem_mb if settings.current_allocation else 0
        partition, size = embedded.this_machine(tokens, cores, granted)
        local = replace(in_place, gpu_jobs_first_cpu_free=True)
        return Backend(name, embedded.Embedded(partition, tokens), local, dialect, settings, size)
    if settings.current_allocation:
        return Backend(name, embedded.Embedded(_current_allocation(name, settings)), in_place, dialect, settings)
    scheduler = scheduler_for(name, settings)
    if isinstance(scheduler, SlurmApi | LsfApi):
        scheduler.check()
    if isinstance(scheduler, LsfCli):
        site = scheduler.conventions
        dialect = replace(dialect, lsf_unit_mb=site.reserve_unit_mb, lsf_mem_per_slot=site.mem_scope == "slot")
        if terms.partitions:
            dialect = replace(dialect, options=replace(dialect.options, partition=",".join(terms.partitions)))
    return Backend(name, scheduler, terms, dialect, settings)


def _local_devices(settings: ExecutorSettings) -> list[str]:
    if settings.devices is not None:
        listed = re.sub(r"[; ]", ",", str(settings.devices).strip("[]"))
        ranges = (f"[{token}]" if re.fullmatch(r"\d+-\d+", token) else token for token in devices.split(listed))
        return list(dict.fromkeys(hostlist.expand(",".join(ranges))))
    visible = devices.visible(os.environ)
    return list(devices.detect()) if visible is None else visible


def _current_allocation(name: str, settings: ExecutorSettings) -> Partition:
    grant, _ = host_for(AgentConfig(name, lsf_remote_devices=settings.lsf_remote_devices)).granted()
    if name != "slurm":
        return embedded.as_partition(grant.nodes)
    held = {node.name for node in grant.nodes}
    kinds = (
        kind for partition in SlurmCli().partitions(SubmitOptions()) for kind in partition.nodes if kind.names & held
    )
    return embedded.as_partition(grant.nodes, max((kind.threads_per_core for kind in kinds), default=1))


def _terms(settings: ExecutorSettings, jobs: float) -> Terms:
    for field in fields(settings):
        value = getattr(settings, field.name)
        if type(value) in (int, float) and not (value > 0 or (value == 0 and field.name in MAY_BE_ZERO)):
            least = "0 or more" if field.name in MAY_BE_ZERO else "more than 0"
            raise GpuError(f"{flag(field.name)} is {value}. Give {least}.")
    return Terms(
        prices=PRICES[settings.prefer],
        max_allocations=settings.max_allocations,
        max_gpus=settings.max_gpus,
        max_pending=settings.max_pending,
        max_jobs=jobs,
        nodes=settings.nodes,
        gpus_per_node=settings.gpus_per_node,
        walltime=None if settings.walltime is None else _seconds(settings, "walltime"),
        max_cpus_per_gpu=settings.max_cpus_per_gpu,
        max_mem_per_gpu=settings.max_mem_per_gpu,
        partitions=tuple((settings.partitions or "").replace(",", " ").split()),
        idle_timeout=settings.idle_timeout,
        max_lifetime=_seconds(settings, "max_lifetime"),
        drain_after=_seconds(settings, "drain_after"),
        max_reruns=settings.max_reruns,
        agent_timeout=settings.agent_timeout,
    )


def _seconds(settings: ExecutorSettings, name: str) -> float:
    text = str(getattr(settings, name))
    if text.isdecimal() and int(text) >= 3600:  # YAML reads an unquoted 1:30:00 as the number 5400
        raise GpuError(
            f'{flag(name)} is {text}. If your profile says H:MM:SS, put that in quotes; for minutes, write "{text}m".'
        )
    try:
        if (seconds := units.duration_seconds(text)) > 0 and not text.startswith("-"):
            return seconds
    except ValueError:
        pass
    raise GpuError(f"{flag(name)} is {text!r}. Give minutes (90), a unit (2h, 1d) or Slurm's form (1-12:00:00).")


def flag(setting: str) -> str:
    return "--gpu-" + setting.replace("_", "-")
