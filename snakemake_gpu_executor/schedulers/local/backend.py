import os
import re
import socket
from collections.abc import Mapping
from dataclasses import replace

import psutil

from snakemake_gpu_executor.model import hostlist
from snakemake_gpu_executor.model.cluster import Size
from snakemake_gpu_executor.model.config import PlannerConfig
from snakemake_gpu_executor.model.scheduling import GrantedNode
from snakemake_gpu_executor.schedulers import devices
from snakemake_gpu_executor.schedulers.backend import Backend
from snakemake_gpu_executor.schedulers.local.embedded import Embedded, as_partition
from snakemake_gpu_executor.schedulers.scheduler import Scheduler
from snakemake_gpu_executor.schedulers.settings import SchedulerSettings


class Local(Backend):
    name = "local"
    without_gpus = (
        "this machine shows no GPU. Run on a cluster (--gpu-backend slurm or lsf), or name the devices "
        "to use, real or not, with --gpu-devices 0,1."
    )

    def __init__(self, settings: SchedulerSettings, within: Backend | None = None) -> None:
        super().__init__(settings)
        self._within = within  # whose step Snakemake runs in

    def detect(self) -> str:
        return "neither Slurm nor LSF is set up here"

    def client(self) -> Scheduler:
        return self.open(cores=0)

    def config(self, given: PlannerConfig) -> PlannerConfig:
        return replace(given.in_place(), gpu_jobs_first_cpu_free=True)

    def open(self, cores: int) -> Scheduler:
        tokens = self._devices()[: self.settings.max_gpus]
        granted_mb = self._within.current_allocation().nodes[0].mem_mb if self._within else 0
        memory = granted_mb or psutil.virtual_memory().total >> 20
        cpus = max(len(os.sched_getaffinity(0)), cores)
        size = Size(len(tokens), min(cpus, self.settings.max_cpus or cpus), memory)
        # Nothing enforces memory here, so a job that declares none is counted for next to none.
        partition = as_partition([GrantedNode(socket.gethostname(), size)], default_mem_per_node=1)
        return Embedded(partition, "this machine", tokens, size)

    def gpus_here(self) -> dict[str, str]:
        return devices.detect()

    def profile_lines(self, has_gpus: bool, resources: Mapping[str, str]) -> list[str]:
        return []

    def _devices(self) -> list[str]:
        if self.settings.devices is not None:
            listed = re.sub(r"[; ]", ",", str(self.settings.devices).strip("[]"))
            ranges = (f"[{token}]" if re.fullmatch(r"\d+-\d+", token) else token for token in devices.split(listed))
            return list(dict.fromkeys(hostlist.expand(",".join(ranges))))
        visible = devices.visible(os.environ)
        return list(devices.detect()) if visible is None else visible
