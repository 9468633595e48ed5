"""All that the pool asks for, or tells. Allocations are named by their number, and jobs by their key."""

import msgspec

from snakemake_gpu_executor.model.job import Device, Result
from snakemake_gpu_executor.model.layout import Layout
from snakemake_gpu_executor.model.scheduling import AllocationSpec, Grant


class BaseAction(msgspec.Struct, frozen=True, tag=str.lower, omit_defaults=True):
    pass


class SubmitAction(BaseAction, frozen=True):
    allocation: int
    spec: AllocationSpec
    alone: AllocationSpec | None = None  # what one of its jobs would ask for, to tell a spelling from a size


class AcceptedAction(BaseAction, frozen=True):
    allocation: int
    job_id: str


class PendingAction(BaseAction, frozen=True):
    allocation: int
    reason: str


class GrantedAction(BaseAction, frozen=True):
    allocation: int
    grant: Grant
    waited: float
    was_held_up: bool  # by our own allocations
    max_gpus: float  # that the site lets us hold, as far as is known
    max_jobs: float


class QueryAction(BaseAction, frozen=True):
    """Ask the scheduler about these allocations, in one call."""

    allocations: tuple[int, ...]


class ReleaseAction(BaseAction, frozen=True):
    """Tell the agent to exit, now or whenever it starts."""

    allocation: int
    reason: str
    is_faulty: bool = False


class CancelAction(BaseAction, frozen=True):
    allocation: int


class FenceAction(BaseAction, frozen=True):
    """Have every job of the allocation killed, without relying on its agent or the scheduler."""

    allocation: int


class GoneAction(BaseAction, frozen=True):
    allocation: int
    fault: str | None = None


class StartAction(BaseAction, frozen=True):
    job: str
    allocation: int
    count: int  # of the job's starts, with this one
    share: int
    layout: Layout
    suspects: tuple[str, ...] = ()  # if the job fails on one of these devices, park its step


class RunningAction(BaseAction, frozen=True):
    job: str
    devices: tuple[Device, ...]
    step: str


class StopAction(BaseAction, frozen=True):
    job: str
    allocation: int


class FinishAction(BaseAction, frozen=True):
    """The job ran, and this is its final result."""

    job: str
    result: Result


class RequeueAction(BaseAction, frozen=True):
    job: str
    result: Result


class RejectAction(BaseAction, frozen=True):
    """The job never started, and never can."""

    job: str
    reason: str
    allocation: int | None = None  # whose log shows why


class WithdrawAction(BaseAction, frozen=True):
    """The job never started, because the run is stopping."""

    job: str


class NoticeAction(BaseAction, frozen=True):
    text: str
    warning: bool = False
    holds_jobs: bool = False  # it explains why jobs wait


OnAllocation = (
    SubmitAction
    | AcceptedAction
    | PendingAction
    | GrantedAction
    | QueryAction
    | ReleaseAction
    | CancelAction
    | FenceAction
    | GoneAction
)
OnJob = StartAction | RunningAction | StopAction | FinishAction | RequeueAction | RejectAction | WithdrawAction
Action = OnAllocation | OnJob | NoticeAction
