"""The user's settings, in the form that fitting, the planner and the pool read."""

import math
from dataclasses import dataclass

from snakemake_gpu_executor.model.request import Request

# These seconds of a site's limit on idle GPUs are kept for a job's start-up, and for the grace when it overruns.
IDLE_LIMIT_MARGIN = 120.0


@dataclass(frozen=True)
class Prices:
    """What the user would pay, in idle GPU time, for things that are not billed."""

    # The GPU-seconds that it is worth to submit one allocation less.
    fee: float
    # The seconds of a job's price that it is worth to start the job one second sooner.
    haste: float
    # Under a limit on allocations, a run that ends 1 % sooner may be billed this many per cent more.
    haste_under_limit: float
    # The most seconds that an empty allocation waits for a job, unless --gpu-idle-timeout says.
    longest_hold: float


# The prices for each value of --gpu-prefer.
PRICES = {
    "balanced": Prices(fee=75, haste=0.3, haste_under_limit=1, longest_hold=300),
    "time": Prices(fee=75, haste=5, haste_under_limit=5, longest_hold=3600),
    "cost": Prices(fee=2, haste=0.02, haste_under_limit=0.02, longest_hold=2),
}


@dataclass(frozen=True)
class PlannerConfig:
    """The user's caps and choices for allocations.

    Most fields are the `--gpu-…` flag of the same name, which `settings` describes.
    Times are in seconds. None means that there is no cap, or that the planner picks.
    """

    prices: Prices = PRICES["balanced"]
    max_allocations: int | None = None
    max_gpus: int | None = None
    max_cpus: int | None = None
    max_pending: int | None = None
    max_jobs: float = math.inf  # Snakemake's --jobs.
    nodes: int | None = None
    gpus_per_node: int | None = None
    walltime: float | None = None
    max_cpus_per_gpu: int | None = None
    max_mem_per_gpu: int | None = None
    partitions: tuple[str, ...] = ()
    all_partitions: bool = False  # --gpu-partitions is "all", and `partitions` is empty.
    idle_timeout: float | None = None
    max_lifetime: float = 86400
    drain_after: float = 600
    site_idle_limit: float = math.inf
    max_reruns: int = 3
    agent_timeout: float = 300
    linger: float = 0
    linger_gpus: int | None = None
    device_memory: int | None = None  # In MiB.
    mps: bool = False
    # One existing allocation takes every job: this machine, or the job that Snakemake runs in.
    is_single_allocation: bool = False
    # A GPU job's first CPU is not counted. Nothing confines CPUs on a workstation,
    # and a machine with few cores should still fill its GPUs.
    gpu_jobs_first_cpu_free: bool = False
    use_solver: bool = True
    # What the back end calls these two resources, for advice in error messages.
    partition_resource: str = "partition"
    account_resource: str = "account"

    def allows_idle_gpu(self, seconds: float) -> bool:
        """Return whether the site lets a GPU be idle for so long beside a job."""
        return seconds + IDLE_LIMIT_MARGIN <= self.site_idle_limit

    @property
    def max_idle_wait(self) -> float:
        """The most seconds that an allocation waits with an idle GPU. The rest of the site's limit is for the job."""
        return self.site_idle_limit / 2

    def reruns(self, request: Request) -> int:
        """Return how often the job may be run again. The rule's own value wins."""
        return self.max_reruns if request.reruns is None else request.reruns

    def in_place(self) -> "PlannerConfig":
        """Return the settings for a run inside an allocation that already exists.

        Settings that describe new allocations are dropped. The caps on jobs, GPUs and
        CPUs stay: the run uses only the part of the nodes that `ledger.capped` leaves.
        """
        return PlannerConfig(
            is_single_allocation=True,
            max_gpus=self.max_gpus,
            max_cpus=self.max_cpus,
            max_jobs=self.max_jobs,
            max_reruns=self.max_reruns,
            agent_timeout=self.agent_timeout,
            device_memory=self.device_memory,
            mps=self.mps,
        )
