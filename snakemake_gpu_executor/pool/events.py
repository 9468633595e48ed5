"""All that the pool is told. Allocations are named by their number, and jobs by their key."""

import msgspec

from snakemake_gpu_executor.model.job import JobClass, JobSpec, PastRuntime
from snakemake_gpu_executor.model.layout import Layout
from snakemake_gpu_executor.model.scheduling import AllocationSpec, Grant, Refusal, Status
from snakemake_gpu_executor.model.shapes import NodeSet, Shape
from snakemake_gpu_executor.protocol.messages import News


class BaseEvent(msgspec.Struct, frozen=True, tag=str.lower, omit_defaults=True):
    pass


# From Snakemake


class DagNodeSpec(msgspec.Struct, frozen=True, array_like=True, gc=False):
    number: int
    job_class: JobClass  # one that runs nowhere for a local job, or if its needs are not known yet
    needs: tuple[int, ...] = ()
    checkpoint: bool = False


class DagChangedEvent(BaseEvent, frozen=True):
    dag_nodes: tuple[DagNodeSpec, ...]  # the unfinished ones, each after those that it needs
    earlier_runs: dict[str, tuple[PastRuntime, ...]]  # by rule


class JobArrivedEvent(BaseEvent, frozen=True):
    spec: JobSpec


class JobUnfitEvent(BaseEvent, frozen=True):
    """A job was refused before it reached the pool, so nothing that needs it will come."""

    members: tuple[int, ...]


class JobCancelledEvent(BaseEvent, frozen=True):
    job: str


class RefittedEvent(BaseEvent, frozen=True):
    """More is known of the GPUs' memory, or of what jobs need of it."""

    jobs: dict[str, tuple[JobClass, Shape]] = msgspec.field(default_factory=dict)  # with the new tight shape
    coming: dict[int, JobClass] = msgspec.field(default_factory=dict)  # by vertex
    unfit: dict[str, str] = msgspec.field(default_factory=dict)  # and why


class StoppingEvent(BaseEvent, frozen=True):
    """Let running jobs finish, and start nothing more."""


# From an earlier Snakemake, of this run or of one that lingers


class Booked(msgspec.Struct, frozen=True):
    """What an allocation was requested as."""

    nodeset: NodeSet
    spec: AllocationSpec
    sized_for: tuple[tuple[str, Shape, float | None], ...]  # each job's rule, shape and runtime
    bulk: float


class Adopted(msgspec.Struct, frozen=True):
    spec: JobSpec
    share: int
    layout: Layout
    starts: int
    age: float
    has_started: bool
    mem_mb: int = 0  # its own, where it shares a step


class Inherited(msgspec.Struct, frozen=True, omit_defaults=True):
    number: int
    booked: Booked
    age: float  # since it started, or else was requested
    grant: Grant | None = None  # with the time that is left now
    jobs: tuple[Adopted, ...] = ()
    placements: int = 0
    is_confirmed: bool = True  # its submission was answered
    is_draining: bool = False
    is_released: bool = False


class TookOverEvent(BaseEvent, frozen=True):
    allocations: tuple[Inherited, ...]
    numbers_used: int


# From the scheduler


class SubmittedEvent(BaseEvent, frozen=True):
    allocation: int
    job_id: str


class RefusedEvent(BaseEvent, frozen=True):
    allocation: int
    refusal: Refusal


class AnsweredEvent(BaseEvent, frozen=True):
    """To the open `Query`, without the allocations that the scheduler left out."""

    statuses: dict[int, Status]


class UnansweredEvent(BaseEvent, frozen=True):
    words: str


# From the agents


class ReportedEvent(BaseEvent, frozen=True):
    allocation: int
    news: News


class HeardEvent(BaseEvent, frozen=True):
    """These agents have shown signs of life."""

    allocations: tuple[int, ...]


class RoundTripEvent(BaseEvent, frozen=True):
    allocation: int
    seconds: float


Event = (
    DagChangedEvent
    | JobArrivedEvent
    | JobUnfitEvent
    | JobCancelledEvent
    | RefittedEvent
    | StoppingEvent
    | TookOverEvent
    | SubmittedEvent
    | RefusedEvent
    | AnsweredEvent
    | UnansweredEvent
    | ReportedEvent
    | HeardEvent
    | RoundTripEvent
)
