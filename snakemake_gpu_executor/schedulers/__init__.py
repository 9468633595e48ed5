"""One back end for each scheduler: it builds commands and reads their output, and decides nothing.

Every back end's names, options and error texts are in this package and nowhere else.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from snakemake_gpu_executor.protocol.agent_config import AgentConfig
    from snakemake_gpu_executor.schedulers.host import Host
    from snakemake_gpu_executor.schedulers.wrapped import Wrappers


def wrappers_for(scheduler: str) -> "Wrappers":
    """What answers a job's call of each of the scheduler's commands."""
    if scheduler == "slurm":
        from snakemake_gpu_executor.schedulers.slurm import inside as slurm

        return slurm.WRAPPERS
    from snakemake_gpu_executor.schedulers.lsf import inside as lsf

    return lsf.WRAPPERS


def host_for(config: "AgentConfig") -> "Host":
    """A back end's half inside an allocation. Every step and task calls this, so it imports only that."""
    if config.backend == "slurm":
        from snakemake_gpu_executor.schedulers.slurm.host import SlurmHost

        return SlurmHost(config)
    if config.backend == "lsf":
        from snakemake_gpu_executor.schedulers.lsf.host import LsfHost

        return LsfHost(config)
    from snakemake_gpu_executor.schedulers.host import Host

    return Host(config)
