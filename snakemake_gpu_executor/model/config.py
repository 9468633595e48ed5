import math
from dataclasses import dataclass

from snakemake_gpu_executor.model.request import Request


@dataclass(frozen=True)
class Prices:
    """What the user would pay, in idle GPU-seconds, for what is not billed."""

    allocation: float  # for one allocation less
    haste: float  # a run that ends 1 % sooner is worth so many per cent of its GPU time
    excess: float  # the part by which the bill may pass that of one allocation for each job
    longest_hold: float  # the most seconds that an empty allocation waits for a job, unless a setting says
    counted_haste: float = 0  # where allocations are counted, so that only wide ones use the GPUs that limits allow


PRICES = {
    "balanced": Prices(allocation=75, haste=0.8, excess=0.02, longest_hold=300, counted_haste=5),
    "time": Prices(allocation=75, haste=5, excess=0.2, longest_hold=3600),
    "cost": Prices(allocation=2, haste=0.02, excess=0.01, longest_hold=2),
}


@dataclass(frozen=True)
class PlannerConfig:
    """The user's limits on allocations. Times are in seconds; None leaves it to the policy."""

    prices: Prices = PRICES["balanced"]
    max_allocations: int | None = None
    max_gpus: int | None = None
    max_cpus: int | None = None
    max_pending: int | None = None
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
    linger: float = 0
    # One allocation that is already there takes every job: this machine, or the current job's nodes.
    is_single_allocation: bool = False
    # Nothing confines CPUs on a workstation, and one with few cores should still fill its GPUs.
    gpu_jobs_first_cpu_free: bool = False
    use_solver: bool = True
    # What the back end calls these resources, for advice.
    partition_resource: str = "partition"
    account_resource: str = "account"

    def reruns(self, request: Request) -> int:
        return self.max_reruns if request.reruns is None else request.reruns

    def in_place(self) -> "PlannerConfig":
        """For an allocation that is already there, to which the limits on new ones mean nothing."""
        return PlannerConfig(is_single_allocation=True, max_reruns=self.max_reruns, agent_timeout=self.agent_timeout)
