"""One back end for each scheduler: it builds commands and reads their output, and decides nothing."""

from snakemake_gpu_executor.schedulers.base import AgentConfig, Host


def host_for(config: AgentConfig) -> Host:
    """The back end's other half, for use inside an allocation."""
    if config.backend == "slurm":
        from snakemake_gpu_executor.schedulers.slurm.host import SlurmHost

        return SlurmHost(config)
    if config.backend == "lsf":
        from snakemake_gpu_executor.schedulers.lsf.host import LsfHost

        return LsfHost(config)
    return Host(config)
