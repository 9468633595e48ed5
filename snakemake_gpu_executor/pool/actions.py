"""All that the pool asks for, or tells. An action names an allocation by its number, and a job by its key."""

import msgspec

from snakemake_gpu_executor.model.results import Device, RetryPolicy, Verdict
from snakemake_gpu_executor.model.scheduling import AllocationSpec, Grant
from snakemake_gpu_executor.model.shapes import Layout
from snakemake_gpu_executor.pool.inferred_limits import SavedLimits
from snakemake_gpu_executor.protocol.messages import GpuShare, Memory


class BaseAction(msgspec.Struct, frozen=True, tag=True, omit_defaults=True):
    pass


# These actions concern allocations.


class SubmitAction(BaseAction, frozen=True):
    allocation: int
    spec: AllocationSpec
    # One of its jobs would ask for this. If that is refused too, the cause is not the size.
    alone: AllocationSpec


class AcceptedAction(BaseAction, frozen=True):
    allocation: int
    job_id: str


class PendingAction(BaseAction, frozen=True):
    """The scheduler gives a new reason why the allocation waits, or expects it to start at another time."""

    allocation: int
    reason: str
    starts_in: float | None = None


class GrantedAction(BaseAction, frozen=True):
    """The allocation's agent has started. The report's baseline is estimated from the wait and the limits."""

    allocation: int
    grant: Grant
    waited: float
    has_skewed_wait: bool  # Our own allocations or a hold caused the wait.
    max_gpus: float  # The site lets us hold so many at once, as far as is known.
    max_jobs: float
    billing_rate: float | None  # The site charges so much for each unit of time, if it publishes weights.


class QueryAction(BaseAction, frozen=True):
    """Ask the scheduler about these allocations, in one call."""

    allocations: tuple[int, ...]


class ReleaseAction(BaseAction, frozen=True):
    """Tell the agent to exit, now or whenever it starts."""

    allocation: int
    reason: str
    is_faulty: bool = False


class CancelAction(BaseAction, frozen=True):
    """Have the scheduler end the allocation."""

    allocation: int


class FenceAction(BaseAction, frozen=True):
    """Have every job of the allocation killed, without relying on its agent or the scheduler."""

    allocation: int


class GoneAction(BaseAction, frozen=True):
    """The pool has forgotten the allocation, and no further action names it."""

    allocation: int
    fault: str | None = None


# These actions concern jobs. A job's last action is a finish, a rejection or a withdrawal.


class StartAction(BaseAction, frozen=True):
    job: str
    allocation: int
    count: int  # This is the number of the job's starts, with this one.
    share: int
    layout: Layout
    runtime: float | None  # The job is stopped after these seconds.
    memory: Memory
    gpu: GpuShare
    retry_policy: RetryPolicy
    suspects: tuple[str, ...] = ()  # If the job fails on one of these devices, the agent parks its step.
    # The start has these amounts in place of those that its spec's request has. See `model/quantities.py`.
    quantities: dict[str, int] = msgspec.field(default_factory=dict)


class RunningAction(BaseAction, frozen=True):
    job: str
    devices: tuple[Device, ...]
    step: str


class StopAction(BaseAction, frozen=True):
    job: str
    allocation: int


class FinishAction(BaseAction, frozen=True):
    """The job ran, and has succeeded or failed for good."""

    job: str
    verdict: Verdict
    whole_runtime: float = 0.0  # The job would have taken these seconds in one start, in its first place.


class RequeueAction(BaseAction, frozen=True):
    """A start of the job has ended, and the job waits again."""

    job: str
    verdict: Verdict


class RejectAction(BaseAction, frozen=True):
    """The job never started, and never can."""

    job: str
    reason: str
    allocation: int | None = None  # The log of this allocation shows why.


class WithdrawAction(BaseAction, frozen=True):
    """The job never started, because the run is stopping."""

    job: str


# These actions concern the run.


class NoticeAction(BaseAction, frozen=True):
    text: str
    warning: bool = False
    explains_wait: bool = False  # The text explains why jobs wait, so `status` shows it too.


class LearnedAction(BaseAction, frozen=True):
    """All that the pool has inferred about the site, after any change. A later Snakemake starts from it."""

    avoided_nodes: dict[str, float]  # Each has the seconds that are left.
    limits: tuple[SavedLimits, ...]


AllocationAction = (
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
JobAction = StartAction | RunningAction | StopAction | FinishAction | RequeueAction | RejectAction | WithdrawAction
Action = AllocationAction | JobAction | NoticeAction | LearnedAction
