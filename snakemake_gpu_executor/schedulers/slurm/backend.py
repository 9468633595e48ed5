"""The descriptor of the Slurm back end: all that the rest of the plugin knows about Slurm."""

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
from snakemake_gpu_executor.schedulers.slurm.negotiation import pinned_choices

# The settings of snakemake-executor-plugin-slurm, which a migrated profile may still have.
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
    needless_settings=("slurm_no_account", "slurm_no_requeue"),
    variables={"SNAKEMAKE_SLURM_PARTITIONS": "slurm_partition_config"},
)

# The patterns below are searched for in a rule's command.
# This one matches an `srun` and the text after it up to the next, so that no character is read twice.
_SRUN_COMMAND = r"\bsrun\b(?:(?!\bsrun\b).)*?"
# A path such as /usr/bin/srun bypasses the wrapper on the job's PATH.
_SRUN_BY_PATH = r"(?<!\S)\S{0,200}/srun(?!\S)"
# Only a real step can start a container.
_SRUN_WITH_CONTAINER = rf"{_SRUN_COMMAND}--container\S{{0,200}}"
# PMI-2 and PMIx have ids of their own. Other MPI libraries may ask Slurm about the job.
_SRUN_WITH_OTHER_MPI = rf"{_SRUN_COMMAND}--mpi[= ](?!none|pmi2|pmix|list)[a-z]\w*"


class Slurm(Backend):
    name = "slurm"
    job_variable = "SLURM_JOB_ID"
    launchers = ("srun",)
    own_step = re.compile(f"{_SRUN_BY_PATH}|{_SRUN_WITH_CONTAINER}")
    needs_real_id = re.compile(f"{own_step.pattern}|{_SRUN_WITH_OTHER_MPI}")
    partition_resource = "slurm_partition"
    account_resource = "slurm_account"
    without_gpus = (
        "Slurm shows no node with GPUs. If it hides its nodes (PrivateData) or does not count their GPUs, say how "
        "many a node has with --gpu-gpus-per-node."
    )
    knows_granted_models = True
    official_plugin = OFFICIAL_PLUGIN

    def detect(self) -> str | None:
        if shutil.which("sbatch") and _is_configured():
            return "sbatch is on the PATH"
        return None

    def client(self) -> Scheduler:
        if self.settings.client == "api":
            return SlurmApi(self.settings).checked()
        return SlurmCli(self.settings)

    def dialect(self) -> Dialect:
        return SlurmDialect(self.default_options())

    def default_options(self) -> SubmitOptions:
        # sbatch reads both variables as --clusters, in this order of precedence.
        cluster = os.environ.get("SLURM_CLUSTERS") or os.environ.get("SBATCH_CLUSTERS")
        return replace(super().default_options(), cluster=cluster or None)

    @cached_property
    def _site_reader(self) -> SlurmCli:
        """A client that only describes the site, for --gpu-current-allocation."""
        return SlurmCli(self.settings)

    def agent_settings(self) -> dict[str, str]:
        """Return what the agent needs to know in an allocation that we did not submit.

        A submission brings its own spelling. For a job that is already there, the settings must do.
        """
        if not self.settings.current_allocation:
            return {}
        site = self._site_reader.site(cluster=None)
        agent_settings = site.agent_settings() | pinned_choices(self.settings)
        if self.settings.gpus_per_node and not site.counts_gpus:
            agent_settings["gpus"] = "none"
            agent_settings["gpus_per_node"] = str(self.settings.gpus_per_node)
        return agent_settings

    def current_allocation(self) -> Partition:
        """Describe the job that Snakemake runs in.

        Slurm rounds each step up to whole cores, so the threads of a core are added from the site's description.
        """
        granted = super().current_allocation()
        held_nodes = {name for node_type in granted.nodes for name in node_type.names}
        thread_counts = []
        for partition in self._site_reader.partitions(SubmitOptions()):
            for node_type in partition.nodes:
                if node_type.names & held_nodes:
                    thread_counts.append(node_type.threads_per_core)
        threads = max(thread_counts, default=1)
        nodes = tuple(replace(node_type, threads_per_core=threads) for node_type in granted.nodes)
        return replace(granted, nodes=nodes)

    def current_step(self) -> str | None:
        """Describe the step that Snakemake runs in, as under `srun --pty bash`. Return None outside a step."""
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
    """Return whether Slurm's commands belong to a cluster here, and are not merely installed.

    A slurmctld that is down counts too, or its outage would send the jobs to the login node.
    """
    if "SLURM_CONF" in os.environ:
        return True
    try:
        return "Slurmctld" in Commands().run(["scontrol", "ping"]).out
    except Unavailable:
        return True
