"""The back end without a scheduler, which runs jobs on this machine.

This back end's `Scheduler` is `Embedded`, and its `Host` is the base class.
"""

import os
import re
import socket
from collections.abc import Mapping
from dataclasses import replace

import psutil

from snakemake_gpu_executor.model import units
from snakemake_gpu_executor.model.cluster import Size
from snakemake_gpu_executor.model.config import PlannerConfig
from snakemake_gpu_executor.model.scheduling import GrantedNode
from snakemake_gpu_executor.schedulers import devices
from snakemake_gpu_executor.schedulers.backend import Backend
from snakemake_gpu_executor.schedulers.embedded import Embedded, as_partition
from snakemake_gpu_executor.schedulers.scheduler import Scheduler
from snakemake_gpu_executor.schedulers.settings import SchedulerSettings


class Local(Backend):
    name = "local"
    without_gpus = (
        "this machine shows no GPU. Run on a cluster (--gpu-backend slurm or lsf), or name the devices "
        "to use, real or not, with --gpu-devices 0,1."
    )

    def __init__(self, settings: SchedulerSettings, within: Backend | None = None) -> None:
        """`within` is the back end whose step Snakemake runs in, if there is one."""
        super().__init__(settings)
        self._within = within

    def detect(self) -> str:
        return "neither Slurm nor LSF is set up here"

    def client(self) -> Scheduler:
        return self.open(cores=0)

    def config(self, given: PlannerConfig) -> PlannerConfig:
        return replace(given.in_place(), gpu_jobs_first_cpu_free=True)

    def open(self, cores: int) -> Scheduler:
        tokens = self._gpus()[: self.settings.max_gpus]
        size = Size(len(tokens), self._cpus(cores), self._mem_mb())
        node = GrantedNode(socket.gethostname(), size)
        # Nothing enforces memory here, so a job that declares none is counted for next to none.
        partition = as_partition([node], default_mem_per_node=1)
        return Embedded(partition, "this machine", tokens=tokens, size=size)

    def gpus_here(self) -> dict[str, str]:
        return devices.detect()

    def profile_lines(self, has_gpus: bool, resources: Mapping[str, str]) -> list[str]:
        return []

    def _gpus(self) -> list[str]:
        """Return the GPUs that the setting names, else those of the environment, else all."""
        if self.settings.devices is not None:
            return _parse_devices(str(self.settings.devices))
        visible = devices.visible(os.environ)
        if visible is not None:
            return visible
        return list(devices.detect())

    def _cpus(self, cores: int) -> int:
        """Return the CPUs that this process may use, or Snakemake's `cores` if those are more."""
        cpus = max(len(os.sched_getaffinity(0)), cores)
        if self.settings.max_cpus:
            return min(cpus, self.settings.max_cpus)
        return cpus

    def _mem_mb(self) -> int:
        """Return the memory that the surrounding allocation was granted, else all of the machine's."""
        if self._within:
            granted_mb = self._within.current_allocation().nodes[0].mem_mb
            if granted_mb:
                return granted_mb
        return psutil.virtual_memory().total // 2**20


def _parse_devices(text: str) -> list[str]:
    """Read --gpu-devices, as in "0,1", "0 1", "0;1", "[0, 1]" or "0-3"."""
    with_commas = re.sub(r"[; ]", ",", text.strip("[]"))
    entries = []
    for token in devices.split(with_commas):
        is_range = re.fullmatch(r"\d+-\d+", token)
        entries.append(f"[{token}]" if is_range else token)
    tokens = units.expand_hostlist(",".join(entries))
    return list(dict.fromkeys(tokens))
