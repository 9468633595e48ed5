"""All that the pool asks for, or tells. Allocations are named by their number, and jobs by their key."""

import msgspec

from snakemake_gpu_executor.model.job import Device, Result
from snakemake_gpu_executor.model.layout import Layout
from snakemake_gpu_executor.model.scheduling import AllocationSpec, Grant


class Base(msgspec.Struct, frozen=True, tag=str.lower, omit_defaults=True):
    pass


class Submit(Base, frozen=True):
    allocation: int
    spec: AllocationSpec
    alone: AllocationSpec | None = None  # what one of its jobs would ask for, to tell a spelling from a size


class Accepted(Base, frozen=True):
    allocation: int
    job_id: str


class Pending(Base, frozen=True):
    allocation: int
    reason: str


class Granted(Base, frozen=True):
    allocation: int
    grant: Grant
    waited: float
    was_held_up: bool  # by our own allocations
    most_gpus: float  # that the site lets us hold, as far as is known
    most_jobs: float


class Query(Base, frozen=True):
    """Ask the scheduler about these allocations, in one call."""

    allocations: tuple[int, ...]


class Release(Base, frozen=True):
    """Tell the agent to exit, now or whenever it starts."""

    allocation: int
    reason: str
    is_faulty: bool = False


class Cancel(Base, frozen=True):
    allocation: int


class Fence(Base, frozen=True):
    """Have every job of the allocation killed, without relying on its agent or the scheduler."""

    allocation: int


class Gone(Base, frozen=True):
    allocation: int
    fault: str | None = None


class Start(Base, frozen=True):
    job: str
    allocation: int
    count: int  # of the job's starts, with this one
    share: int
    layout: Layout
    suspects: tuple[str, ...] = ()  # if the job fails on one of these devices, park its step


class Running(Base, frozen=True):
    job: str
    devices: tuple[Device, ...]
    step: str


class Stop(Base, frozen=True):
    job: str
    allocation: int


class Finish(Base, frozen=True):
    """The job ran, and this is its final result."""

    job: str
    result: Result


class Requeue(Base, frozen=True):
    job: str
    result: Result


class Reject(Base, frozen=True):
    """The job never started, and never can."""

    job: str
    reason: str
    allocation: int | None = None  # whose log shows why


class Withdraw(Base, frozen=True):
    """The job never started, because the run is stopping."""

    job: str


class Notice(Base, frozen=True):
    text: str
    warning: bool = False
    holds_jobs: bool = False  # it explains why jobs wait


OnAllocation = Submit | Accepted | Pending | Granted | Query | Release | Cancel | Fence | Gone
OnJob = Start | Running | Stop | Finish | Requeue | Reject | Withdraw
Action = OnAllocation | OnJob | Notice
