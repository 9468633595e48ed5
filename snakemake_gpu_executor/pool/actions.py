"""What the pool asks its owner to do, or tells it."""

from dataclasses import dataclass

from snakemake_gpu_executor.model.allocation import Allocation
from snakemake_gpu_executor.model.job import Job, Result
from snakemake_gpu_executor.model.ledger import Share


@dataclass(frozen=True)
class Submit:
    allocation: Allocation


@dataclass(frozen=True)
class Query:
    """Ask the scheduler about these allocations, in one call."""

    allocations: tuple[Allocation, ...]


@dataclass(frozen=True)
class Release:
    """Tell the agent to exit, now or whenever it starts."""

    allocation: Allocation
    reason: str


@dataclass(frozen=True)
class Cancel:
    allocation: Allocation


@dataclass(frozen=True)
class Fence:
    """Have every job of the allocation killed, without relying on its agent or the scheduler."""

    allocation: Allocation


@dataclass(frozen=True)
class Gone:
    allocation: Allocation


@dataclass(frozen=True)
class Start:
    job: Job
    allocation: Allocation
    share: Share
    suspects: tuple[str, ...] = ()  # if the job fails on one of these devices, park its step


@dataclass(frozen=True)
class Finish:
    """The job ran, and this is its final result."""

    job: Job
    result: Result


@dataclass(frozen=True)
class Requeue:
    job: Job
    result: Result


@dataclass(frozen=True)
class Reject:
    """The job never started, and never can."""

    job: Job
    reason: str
    allocation: Allocation | None = None  # whose log shows why


@dataclass(frozen=True)
class Withdraw:
    """The job never started, because the run is stopping."""

    job: Job


@dataclass(frozen=True)
class Notice:
    text: str
    warning: bool = False
    holds_jobs: bool = False  # it explains why jobs wait


Action = Submit | Query | Release | Cancel | Fence | Gone | Start | Finish | Requeue | Reject | Withdraw | Notice
