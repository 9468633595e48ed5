"""The `--gpu-…` flags and profile keys. Every Snakemake start imports this, so it stays light."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from snakemake_interface_executor_plugins.settings import CommonSettings, ExecutorSettingsBase


def _option(kind: Callable[[str], object], metavar: str, text: str, default: object = None) -> Any:
    shown = "" if default is None else f" Default: {default}."
    return field(default=default, metadata={"type": kind, "metavar": metavar, "help": text + shown})


def _choice(choices: str, text: str, default: str | None = None) -> Any:
    def choice(typed: str) -> str:
        return next((name for name in choices.split("|") if name.lower() == typed.strip().lower()), typed)

    metadata = _option(choice, choices, text, default).metadata | {"choices": choices.split("|")}
    return field(default=default, metadata=metadata)


def _switch(text: str) -> Any:
    return field(default=False, metadata={"help": text})


@dataclass
class ExecutorSettings(ExecutorSettingsBase):
    backend: str = _choice("auto|slurm|lsf|local", "Where jobs run. auto says what it chose.", "auto")
    client: str = _choice("cli|api", "Submit with sbatch or bsub, or through pyslurm or pythonlsf.", "cli")
    current_allocation: bool = _switch("Run all jobs inside the Slurm or LSF job that Snakemake runs in.")
    devices: str | None = _option(str, "LIST", "The GPUs of the local backend, such as 0,1,2,3.")

    max_allocations: int | None = _option(int, "N", "Most GPU allocations held or queued at once.")
    max_gpus: int | None = _option(int, "N", "Most GPUs held or queued at once.")
    max_pending: int | None = _option(int, "N", "Most allocations queued at once, for GPU and CPU jobs each.")

    nodes: int | None = _option(int, "N", "Nodes in each GPU allocation. Unset, the planner picks.")
    gpus_per_node: int | None = _option(int, "N", "GPUs on each of its nodes. Unset, the planner picks.")
    walltime: str | None = _option(str, "TIME", "Wall time of each GPU allocation. Unset, the planner picks.")
    max_cpus_per_gpu: int | None = _option(int, "N", "The site's limit on CPUs for each GPU.")
    max_mem_per_gpu: int | None = _option(int, "MB", "The site's limit on memory for each GPU.")

    idle_timeout: float | None = _option(
        float,
        "SECONDS",
        "Longest that an empty allocation waits for jobs that the DAG says are coming. "
        "Unset: as long as pays, up to twice the queue wait and what --gpu-prefer allows.",
    )
    max_lifetime: str = _option(str, "TIME", "An allocation this old takes no new job.", "24h")
    drain_after: str = _option(str, "TIME", "An allocation with a GPU idle for this long is drained.", "10m")

    fresh_steps: bool = _switch("Give each job a step and an interpreter of its own.")
    setup: str | None = _option(str, "COMMAND", "Shell commands to run at the start of each allocation.")

    max_reruns: int = _option(int, "N", "How often a job is run again after losing its allocation.", 3)
    overrun_grace: float = _option(float, "SECONDS", "How far a job may overrun its runtime.", 30)
    orphan_timeout: float = _option(float, "SECONDS", "How long an idle agent outlives a silent run.", 60)
    agent_timeout: float = _option(float, "SECONDS", "How long an agent may be silent.", 300)

    partitions: str | None = _option(str, "LIST", "Partitions to choose from, best first, if a rule names none.")
    qos: str | None = _option(str, "NAME", "Slurm QOS for rules that name none.")
    reservation: str | None = _option(str, "NAME", "Reservation for rules that name none.")
    exclude: str | None = _option(str, "NODES", "Nodes to stay off, such as gpu[01-03].")
    job_name_prefix: str = _option(str, "TEXT", "Start of each allocation's name.", "snakemake")

    logdir: str | None = _option(str, "DIR", "Keep job logs here, in a folder per run, and never delete them.")
    keep_successful_logs: bool = _switch("Keep the logs of successful jobs as long as the run's folder.")
    keep_days: int = _option(int, "DAYS", "Delete the folders of older runs; 0 keeps them.", 10)

    lsf_syntax: str = _choice(
        "gpu|gpu-plain|rusage",
        "Request GPUs as -gpu num=N/host, -gpu num=N or rusage[ngpus_physical=N].",
        "gpu",
    )
    lsf_mem_unit: str | None = _choice("KB|MB|GB|TB", "Unit of bare memory sizes. Unset: from lsf.conf.")
    lsf_mem_scope: str | None = _choice("host|slot|job", "What rusage counts for. Unset: from lsf.conf.")
    lsf_mem_limit: str | None = _choice("none|host|slot|job", "What -M counts for. Unset: from lsf.conf.")
    lsf_remote_devices: str = _choice(
        "blaunch|bjobs", "Where to learn the GPUs of an allocation's further hosts.", "blaunch"
    )
    lsf_cpus_per_node: int | None = _option(int, "N", "Slots of a host, if LSF does not say.")
    lsf_mem_per_node: int | None = _option(int, "MB", "Memory of a host, if LSF does not say.")

    prefer: str = _choice("balanced|time|cost", "How much idle GPU time an earlier end is worth.", "balanced")


common_settings = CommonSettings(
    non_local_exec=True,
    implies_no_shared_fs=False,
    job_deploy_sources=False,
    pass_envvar_declarations_to_cmd=False,
    auto_deploy_default_storage_provider=False,
)
