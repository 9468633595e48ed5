"""All that the pool is told. An event names an allocation by its number, and a job by its key."""

import msgspec

from snakemake_gpu_executor.model.allocation import Allocation
from snakemake_gpu_executor.model.job import JobClass, JobSpec, PastRuntime, SharingRequest
from snakemake_gpu_executor.model.results import RetryPolicy
from snakemake_gpu_executor.model.scheduling import AllocationSpec, Grant, Refusal, Status
from snakemake_gpu_executor.model.shapes import Layout, NodeSet, Shape
from snakemake_gpu_executor.pool.inferred_limits import SavedLimits
from snakemake_gpu_executor.protocol.messages import News


class BaseEvent(msgspec.Struct, frozen=True, tag=True, omit_defaults=True):
    pass


# These events come from Snakemake.


class DagNodeSpec(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """An unfinished job of the DAG. There may be 100,000, so this is kept small."""

    number: int
    job_class: JobClass
    needs: tuple[int, ...] = ()
    checkpoint: bool = False
    sharing: SharingRequest | None = None


class DagChangedEvent(BaseEvent, frozen=True):
    """The DAG was built, or a checkpoint has changed it."""

    dag_nodes: tuple[DagNodeSpec, ...]  # Each comes after those that it needs.
    earlier_runs: dict[str, tuple[PastRuntime, ...]]  # The key is the rule.


class JobArrivedEvent(BaseEvent, frozen=True):
    spec: JobSpec


class JobUnfitEvent(BaseEvent, frozen=True):
    """A job was refused before it reached the pool, so no job that needs it will come."""

    members: tuple[int, ...]


class JobCancelledEvent(BaseEvent, frozen=True):
    job: str


class StoppingEvent(BaseEvent, frozen=True):
    """Let the running jobs finish, and start nothing more."""


# This event comes from an earlier Snakemake: one of this run that died, or one whose allocations linger.


class PlannedJob(msgspec.Struct, frozen=True, array_like=True):
    """A job that an allocation was sized for, in terms that another process can match to its own classes."""

    rule: str
    shape: Shape
    runtime: float | None


class AllocationRequest(msgspec.Struct, frozen=True):
    """What an allocation was requested as."""

    nodeset: NodeSet
    spec: AllocationSpec
    sized_for: tuple[PlannedJob, ...]
    wait_factor: float

    @staticmethod
    def of(allocation: Allocation) -> "AllocationRequest":
        jobs = [PlannedJob(job_class.rule, job_class.shape, job_class.runtime) for job_class in allocation.sized_for]
        return AllocationRequest(allocation.nodeset, allocation.spec, tuple(jobs), allocation.wait_factor)


class AdoptedJob(msgspec.Struct, frozen=True):
    """A job that is still in its allocation."""

    spec: JobSpec
    share: int
    layout: Layout
    retry_policy: RetryPolicy
    starts: int
    age: float
    has_started: bool
    mem_mb: int = 0  # This is the job's own memory, where several jobs share a step.


class AdoptedAllocation(msgspec.Struct, frozen=True, omit_defaults=True):
    number: int
    request: AllocationRequest
    age: float  # The age counts from its start, or else from its submission.
    grant: Grant | None = None  # The grant has the time that is left now.
    jobs: tuple[AdoptedJob, ...] = ()
    placements: int = 0
    is_confirmed: bool = True  # The scheduler answered its submission.
    is_draining: bool = False
    is_released: bool = False
    gpu_idle_for: float | None = None  # This is known only for an allocation that has lingered.


class TookOverEvent(BaseEvent, frozen=True):
    allocations: tuple[AdoptedAllocation, ...]
    numbers_used: int  # New allocations are numbered from here on, since each number names a folder.
    avoided_nodes: dict[str, float] = msgspec.field(default_factory=dict)  # Each has the seconds that are left.
    limits: tuple[SavedLimits, ...] = ()


# These events come from the scheduler.


class SubmittedEvent(BaseEvent, frozen=True):
    allocation: int
    job_id: str


class RefusedEvent(BaseEvent, frozen=True):
    allocation: int
    refusal: Refusal


class AnsweredEvent(BaseEvent, frozen=True):
    """The answer to the open `QueryAction`, without the allocations that the scheduler left out."""

    statuses: dict[int, Status]


class UnansweredEvent(BaseEvent, frozen=True):
    message: str


# These events come from the agents.


class ReportedEvent(BaseEvent, frozen=True):
    allocation: int
    news: News


class HeardEvent(BaseEvent, frozen=True):
    """These agents have shown signs of life."""

    allocations: tuple[int, ...]


class RoundTripEvent(BaseEvent, frozen=True):
    allocation: int
    seconds: float


AllocationEvent = SubmittedEvent | RefusedEvent | ReportedEvent | RoundTripEvent
Event = (
    DagChangedEvent
    | JobArrivedEvent
    | JobUnfitEvent
    | JobCancelledEvent
    | StoppingEvent
    | TookOverEvent
    | AnsweredEvent
    | UnansweredEvent
    | HeardEvent
    | AllocationEvent
)
