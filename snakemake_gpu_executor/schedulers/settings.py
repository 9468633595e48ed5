"""The `--gpu-…` flags that name back ends, or that only one back end has.

Every Snakemake start imports this module, so it stays light and imports no back end.
"""

from dataclasses import dataclass

from snakemake_gpu_executor.model.settings import Settings, choice, option, switch

# The values of --gpu-backend: `auto`, and the name of each back end in the registry.
CHOICES = ("auto", "slurm", "lsf", "local")


@dataclass(kw_only=True)
class SchedulerSettings(Settings):
    """All of the plugin's settings."""

    # Where jobs run
    backend: str = choice("|".join(CHOICES), "Where jobs run. auto says what it chose.", "auto")
    client: str = choice("cli|api", "Submit with sbatch or bsub, or through pyslurm or pythonlsf.", "cli")
    current_allocation: bool = switch("Run all jobs inside the Slurm or LSF job that Snakemake runs in.")
    devices: str | None = option(str, "LIST", "The GPUs of the local backend, such as 0,1,2,3.")

    # LSF
    lsf_syntax: str = choice(
        "gpu|gpu-plain|rusage",
        "Request GPUs as -gpu num=N/host, -gpu num=N or rusage[ngpus_physical=N].",
        "gpu",
    )
    lsf_mem_unit: str | None = choice("KB|MB|GB|TB", "Unit of bare memory sizes. Unset: from lsf.conf.")
    lsf_mem_scope: str | None = choice(
        "host|slot|job", "Whether rusage[mem] is per host, slot or job. Unset: from lsf.conf."
    )
    lsf_mem_limit: str | None = choice(
        "none|host|slot|job", "Whether -M is per host, slot or job. Unset: from lsf.conf."
    )
    lsf_remote_devices: str = choice(
        "blaunch|bjobs", "Where to learn the GPUs of an allocation's further hosts.", "blaunch"
    )
    lsf_cpus_per_node: int | None = option(int, "N", "Slots of a host, if LSF does not say.")
    lsf_mem_per_node: int | None = option(int, "MB", "Memory of a host, if LSF does not say.")

    # Slurm. Each of these pins what the plugin otherwise finds out from the site's answers.
    slurm_memory: str | None = choice("mem|mem-per-cpu|none", "The option for memory. Unset: what the site accepts.")
    slurm_gpus: str | None = choice("gres|gpus|none", "The option for GPUs. Unset: what the site accepts.")
    slurm_model: str | None = choice(
        "declared|always|never", "When a request names its GPUs' model. Unset: what the site accepts."
    )
    slurm_routing: str | None = choice(
        "plugin|site", "Who names the partition if a rule does not. Unset: what the site accepts."
    )
    slurm_time: str | None = choice("given|none", "Whether a request has --time. Unset: what the site accepts.")
