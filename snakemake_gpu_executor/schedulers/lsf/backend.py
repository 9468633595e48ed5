import re
import shutil
from dataclasses import replace
from functools import cached_property

from snakemake_gpu_executor.resources.dialect import Dialect
from snakemake_gpu_executor.schedulers.backend import Backend
from snakemake_gpu_executor.schedulers.lsf.api import LsfApi
from snakemake_gpu_executor.schedulers.lsf.cli import LsfCli
from snakemake_gpu_executor.schedulers.lsf.conventions import Conventions
from snakemake_gpu_executor.schedulers.lsf.dialect import LsfDialect
from snakemake_gpu_executor.schedulers.lsf.hosts import HostShape
from snakemake_gpu_executor.schedulers.scheduler import Scheduler


class Lsf(Backend):
    name = "lsf"
    job_variable = "LSB_JOBID"
    launchers = ("blaunch",)
    # MPI libraries start their tasks through LSF's library, which takes the id from the environment.
    needs_real_id = re.compile(r"\b(mpirun|mpiexec|jsrun)\b|(?<!\S)\S{0,200}/blaunch(?!\S)")
    partition_resource = "lsf_queue"
    account_resource = "lsf_project"
    without_gpus = (
        "LSF lists no host with GPUs for its queue. Set lsf_queue, or, if `lshosts -gpu` does not answer here, "
        "say how many GPUs a host has with --gpu-gpus-per-node."
    )

    @cached_property
    def _conventions(self) -> Conventions:
        given = self.settings
        return Conventions.read(given.lsf_syntax, given.lsf_mem_unit, given.lsf_mem_scope, given.lsf_mem_limit)

    def detect(self) -> str | None:
        return "bsub is on the PATH" if shutil.which("bsub") else None

    def client(self) -> Scheduler:
        given, site = self.settings, self._conventions
        shape = HostShape(given.gpus_per_node, given.lsf_cpus_per_node, given.lsf_mem_per_node)
        return LsfApi(site, shape).checked() if given.client == "api" else LsfCli(site, shape)

    def dialect(self) -> Dialect:
        # LSF itself chooses among a list of queues.
        defaults = replace(self.default_options(), partition=",".join(self.settings.partition_names) or None)
        site = self._conventions
        return LsfDialect(defaults, unit_mb=site.reserve_unit_mb, mem_per_slot=site.mem_scope == "slot")

    def agent_settings(self) -> dict[str, str]:
        return {"remote_devices": self.settings.lsf_remote_devices}
