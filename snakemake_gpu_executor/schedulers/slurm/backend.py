import os
import re
import shutil
from dataclasses import replace
from functools import cached_property

from snakemake_gpu_executor.model.cluster import Partition
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.request import SubmitOptions
from snakemake_gpu_executor.resources.dialect import Dialect
from snakemake_gpu_executor.schedulers.backend import Backend, OfficialPlugin
from snakemake_gpu_executor.schedulers.commands import Commands, Unavailable
from snakemake_gpu_executor.schedulers.scheduler import Scheduler
from snakemake_gpu_executor.schedulers.slurm import text
from snakemake_gpu_executor.schedulers.slurm.api import SlurmApi
from snakemake_gpu_executor.schedulers.slurm.cli import SlurmCli
from snakemake_gpu_executor.schedulers.slurm.dialect import SlurmDialect
from snakemake_gpu_executor.schedulers.slurm.forms import pins

OFFICIAL_PLUGIN = OfficialPlugin(
    prefix="slurm_",
    equivalents={
        "slurm_qos": "qos",
        "slurm_reservation": "reservation",
        "slurm_exclude_failed_nodes": "exclude",
        "slurm_jobname_prefix": "job_name_prefix",
        "slurm_logdir": "logdir",
        "slurm_keep_successful_logs": "keep_successful_logs",
        "slurm_delete_logfiles_older_than": "keep_days",
        "slurm_partition_config": "partitions",
    },
    always_so=("slurm_no_account", "slurm_no_requeue"),
    variables={"SNAKEMAKE_SLURM_PARTITIONS": "slurm_partition_config"},
)
# The text after one `srun` up to the next, so that no character is read twice.
_SAME_COMMAND = r"(?:(?!\bsrun\b).)*?"


class Slurm(Backend):
    name = "slurm"
    job_variable = "SLURM_JOB_ID"
    launchers = ("srun",)
    own_step = re.compile(rf"(?<!\S)\S{{0,200}}/srun(?!\S)|\bsrun\b{_SAME_COMMAND}--container\S{{0,200}}")
    # PMI-2 and PMIx have ids of their own. Other MPI libraries may ask Slurm about the job.
    needs_real_id = re.compile(rf"{own_step.pattern}|\bsrun\b{_SAME_COMMAND}--mpi[= ](?!none|pmi2|pmix|list)[a-z]\w*")
    partition_resource = "slurm_partition"
    account_resource = "slurm_account"
    without_gpus = (
        "Slurm shows no node with GPUs. If it hides its nodes (PrivateData) or does not count their GPUs, say how "
        "many a node has with --gpu-gpus-per-node."
    )
    knows_granted_models = True
    official_plugin = OFFICIAL_PLUGIN

    def detect(self) -> str | None:
        return "sbatch is on the PATH" if shutil.which("sbatch") and _is_configured() else None

    def client(self) -> Scheduler:
        return SlurmApi(self.settings).checked() if self.settings.client == "api" else SlurmCli(self.settings)

    def dialect(self) -> Dialect:
        return SlurmDialect(self.default_options())

    @cached_property
    def _reader(self) -> SlurmCli:
        return SlurmCli(self.settings)

    def agent_settings(self) -> dict[str, str]:
        """A submission brings its own spelling. For a job that is already there, the settings must do."""
        if not self.settings.current_allocation:
            return {}
        site, count = self._reader.site(None)[0], self.settings.gpus_per_node
        uncounted = {"gpus": "none", "gpus_per_node": str(count)} if count and not site.counts_gpus else {}
        return site.for_agents() | pins(self.settings) | uncounted

    def current_allocation(self) -> Partition:
        granted = super().current_allocation()
        held = {name for kind in granted.nodes for name in kind.names}
        kinds = (kind for partition in self._reader.partitions(SubmitOptions()) for kind in partition.nodes)
        threads = max((kind.threads_per_core for kind in kinds if kind.names & held), default=1)
        return replace(granted, nodes=tuple(replace(kind, threads_per_core=threads) for kind in granted.nodes))

    def current_step(self) -> str | None:
        """As under `srun --pty bash`."""
        if not text.is_srun_step(os.environ):
            return None
        if os.environ.get("SLURM_JOB_NUM_NODES") == "1":
            return f"inside a step of allocation {os.environ[self.job_variable]}"
        raise GpuError(
            "Snakemake runs in an srun step, which keeps further steps from the job's GPUs. For "
            "--gpu-current-allocation on several nodes, start it under sbatch or salloc, without srun."
        )

    def is_in_job_with_gpus(self) -> bool:
        return super().is_in_job_with_gpus() or bool(os.environ.get("SLURM_JOB_GPUS"))


def _is_configured() -> bool:
    """A controller that is merely down must not send the jobs to the login node."""
    try:
        return "SLURM_CONF" in os.environ or "Slurmctld" in Commands().run(["scontrol", "ping"]).out
    except Unavailable:
        return True
