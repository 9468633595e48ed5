"""The descriptor of the LSF back end."""

import re
import shutil
from functools import cached_property

from snakemake_gpu_executor.resources.dialect import Dialect
from snakemake_gpu_executor.schedulers.backend import Backend
from snakemake_gpu_executor.schedulers.lsf.clients import LsfApi, LsfCli
from snakemake_gpu_executor.schedulers.lsf.dialect import LsfDialect
from snakemake_gpu_executor.schedulers.lsf.site import Conventions, HostSettings
from snakemake_gpu_executor.schedulers.scheduler import Scheduler


class Lsf(Backend):
    name = "lsf"
    job_variable = "LSB_JOBID"
    launchers = ("blaunch",)
    # MPI libraries start their tasks through LSF's library, which takes the id
    # from the environment. A blaunch with a path goes past our wrapper too.
    needs_real_id = re.compile(r"\b(mpirun|mpiexec|jsrun)\b|(?<!\S)\S{0,200}/blaunch(?!\S)")
    partition_resource = "lsf_queue"
    account_resource = "lsf_project"
    without_gpus = (
        "LSF lists no host with GPUs for its queue. Set lsf_queue, or, if `lshosts -gpu` does not answer here, "
        "say how many GPUs a host has with --gpu-gpus-per-node."
    )

    @cached_property
    def _conventions(self) -> Conventions:
        return Conventions.read(
            syntax=self.settings.lsf_syntax,
            unit=self.settings.lsf_mem_unit,
            scope=self.settings.lsf_mem_scope,
            limit=self.settings.lsf_mem_limit,
        )

    def detect(self) -> str | None:
        return "bsub is on the PATH" if shutil.which("bsub") else None

    def client(self) -> Scheduler:
        host_settings = HostSettings(
            gpus=self.settings.gpus_per_node,
            cpus=self.settings.lsf_cpus_per_node,
            mem_mb=self.settings.lsf_mem_per_node,
        )
        if self.settings.client == "api":
            return LsfApi(self._conventions, host_settings, self.settings.partition_names).checked()
        return LsfCli(self._conventions, host_settings, self.settings.partition_names)

    def dialect(self) -> Dialect:
        return LsfDialect(
            defaults=self.default_options(),
            unit_mb=self._conventions.reserve_unit_mb,
            mem_per_slot=self._conventions.mem_scope == "slot",
        )

    def agent_settings(self) -> dict[str, str]:
        return {"remote_devices": self.settings.lsf_remote_devices}
