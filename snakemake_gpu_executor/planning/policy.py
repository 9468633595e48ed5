import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Policy:
    """The user's limits on allocations. Times are in seconds; None leaves it to the planner."""

    max_allocations: int | None = None
    max_gpus: int | None = None
    max_pending: int = 32
    max_jobs: float = math.inf  # Snakemake's --jobs
    nodes: int | None = None
    gpus_per_node: int | None = None
    walltime: float | None = None
    max_cpus_per_gpu: int | None = None
    max_mem_per_gpu: int | None = None
    partitions: tuple[str, ...] = ()
    idle_timeout: float | None = None
    max_lifetime: float = 86400
    drain_after: float = 600
    max_reruns: int = 3
    agent_timeout: float = 300
    # One allocation that is already there takes every job: this machine, or the current job's nodes.
    embedded: bool = False
    # Nothing confines CPUs on a workstation, and one with few cores should still fill its GPUs.
    gpu_jobs_first_cpu_free: bool = False
    use_solver: bool = True
