"""All that the pool is told. Allocations are named by their number, and jobs by their key."""

import msgspec

from snakemake_gpu_executor.model.job import JobSpec, Kind, Run
from snakemake_gpu_executor.model.layout import Layout
from snakemake_gpu_executor.model.scheduling import AllocationSpec, Grant, Refusal, Status
from snakemake_gpu_executor.model.shapes import NodeSet, Shape
from snakemake_gpu_executor.protocol.messages import News


class Base(msgspec.Struct, frozen=True, tag=str.lower, omit_defaults=True):
    pass


# From Snakemake


class Foreseen(msgspec.Struct, frozen=True, array_like=True, gc=False):
    number: int
    kind: Kind  # one that runs nowhere for a local job, or if its needs are not known yet
    needs: tuple[int, ...] = ()
    checkpoint: bool = False


class DagChanged(Base, frozen=True):
    vertices: tuple[Foreseen, ...]  # the unfinished ones, each after those that it needs
    earlier_runs: dict[str, tuple[Run, ...]]  # by rule


class JobArrived(Base, frozen=True):
    spec: JobSpec


class JobUnfit(Base, frozen=True):
    """A job was refused before it reached the pool, so nothing that needs it will come."""

    members: tuple[int, ...]


class JobCancelled(Base, frozen=True):
    job: str


class Refitted(Base, frozen=True):
    """More is known of the GPUs' memory, or of what jobs need of it."""

    jobs: dict[str, tuple[Kind, Shape]] = msgspec.field(default_factory=dict)  # with the new tight shape
    coming: dict[int, Kind] = msgspec.field(default_factory=dict)  # by vertex
    unfit: dict[str, str] = msgspec.field(default_factory=dict)  # and why


class Stopping(Base, frozen=True):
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


class TookOver(Base, frozen=True):
    allocations: tuple[Inherited, ...]
    numbers_used: int


# From the scheduler


class Submitted(Base, frozen=True):
    allocation: int
    job_id: str


class Refused(Base, frozen=True):
    allocation: int
    refusal: Refusal


class Answered(Base, frozen=True):
    """To the open `Query`, without the allocations that the scheduler left out."""

    statuses: dict[int, Status]


class Unanswered(Base, frozen=True):
    words: str


# From the agents


class Reported(Base, frozen=True):
    allocation: int
    news: News


class Heard(Base, frozen=True):
    """These agents have shown signs of life."""

    allocations: tuple[int, ...]


class RoundTrip(Base, frozen=True):
    allocation: int
    seconds: float


Event = (
    DagChanged
    | JobArrived
    | JobUnfit
    | JobCancelled
    | Refitted
    | Stopping
    | TookOver
    | Submitted
    | Refused
    | Answered
    | Unanswered
    | Reported
    | Heard
    | RoundTrip
)
