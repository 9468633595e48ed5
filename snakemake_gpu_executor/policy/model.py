"""Jobs and allocations, as the pool keeps them and the policy reads them."""

import enum
import math
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

from snakemake_gpu_executor.cluster import AllocationSpec, GrantedNode, Size, Status
from snakemake_gpu_executor.policy.ledger import Ledger, Share
from snakemake_gpu_executor.policy.shapes import Shape, Venue, round_up
from snakemake_gpu_executor.resources.request import Request, Route

FRESH_FOR = 60.0


# Lowest first: by priority, GPU jobs before others, then by when the job should have started.
Rank = tuple[int, bool, float, int]
NOWHERE = Venue(Route(), None, Size(), frozenset(), 0), Shape((Size(),))


@dataclass(frozen=True, eq=False)
class Kind:
    """All that the policy knows of a job. `kind_of` gives equal jobs the same object."""

    rule: str
    venue: Venue
    shape: Shape
    runtime: float | None  # as declared
    remembered: float | None  # how long this very job took in an earlier run
    priority: int
    needs_full_time: bool  # no bet on its length may be made

    @cached_property
    def is_local(self) -> bool:
        return self.venue is NOWHERE[0]

    @cached_property
    def limit(self) -> float:
        """The time that a plain submission would get."""
        return self.runtime or self.venue.default_time

    @cached_property
    def scales(self) -> list[tuple[str, float]]:
        """What its length can be told from, best first. The rule's runs show by what factor."""
        declared = ("declared", self.runtime) if self.runtime else ("seconds", 1.0)
        return [("remembered", self.remembered), declared] if self.remembered else [declared]

    def rank(self, ready_at: float, path: float, arrival: int) -> Rank:
        """A later job overtakes only if more work hangs on it than the other has waited longer."""
        return -self.priority, not self.shape.gpus, ready_at - path, arrival


@lru_cache(maxsize=1 << 16)
def _shared_kind(*fields: Any) -> Kind:
    return Kind(*fields)


def kind_of(
    rule: str,
    fitted: tuple[Venue, Shape] = NOWHERE,
    runtime: float | None = None,
    remembered: float | None = None,
    priority: int = 0,
    needs_full_time: bool = False,
) -> Kind:
    rounded = remembered and round_up(remembered, steps_per_doubling=16)
    return _shared_kind(rule, *fitted, runtime, rounded, priority, needs_full_time)


@dataclass(eq=False, slots=True)
class Vertex:
    """A job in the DAG, whether or not Snakemake has handed it over."""

    number: int
    kind: Kind  # one that runs nowhere for a local job, or if its needs are not known yet
    needs: tuple[int, ...] = ()
    checkpoint: bool = False

    unmet: int = 0
    feeds: list["Vertex"] = field(default_factory=list)
    ready_at: float = 0.0
    handed_over: bool = False
    tail: float = 0.0  # the longest chain of work after it
    chain: float = 0.0  # the part of such work that could follow it in its share without a pause


@dataclass(eq=False, slots=True)
class Job:
    """One attempt at a Snakemake job or group."""

    key: str
    rule: str
    request: Request
    venue: Venue
    shape: Shape
    members: tuple[int, ...] = ()  # its vertices in the outlook
    priority: int = 0
    will_retry: bool = False
    stops_run: bool = False  # if it fails
    remembered: float | None = None

    kind: Kind = field(init=False)
    rank: Rank = field(init=False)
    chain: float = 0.0
    arrival: int = 0
    ready_at: float = 0.0
    placed_at: float = 0.0
    started_at: float | None = None
    share: Share | None = None
    starts: int = 0
    interruptions: int = 0
    needs_full_time: bool = False


Task = Job | Vertex


class Outcome(enum.StrEnum):
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    INTERRUPTED = "interrupted"  # through no fault of its own
    UNSTARTED = "unstarted"


@dataclass(frozen=True)
class Result:
    """How a job ended. An agent reports one only when all the job's processes are gone."""

    outcome: Outcome
    seconds: float = 0.0
    cause: str = ""
    devices: tuple[tuple[str, str], ...] = ()  # node and node-wide id
    parked: bool = False  # the agent keeps the job's step, so that nothing else gets its GPU


class Stage(enum.Enum):
    PLANNED = enum.auto()
    SUBMITTING = enum.auto()
    UNSURE = enum.auto()  # the submission timed out, and may have gone through
    PENDING = enum.auto()
    RUNNING = enum.auto()  # its agent has answered
    RELEASED = enum.auto()  # told to end; it counts until the scheduler says that it has
    ENDED = enum.auto()  # gone, and its jobs wait for the fence to take effect


BEFORE_START = (Stage.PLANNED, Stage.SUBMITTING, Stage.UNSURE, Stage.PENDING)


@dataclass(eq=False)
class Allocation:
    number: int
    venue: Venue
    spec: AllocationSpec
    sized_for: tuple[Kind, ...]  # one for each job that should start in it first
    why: str = ""  # it has this shape
    bulk: float = 1.0  # how many times longer than a plain request it may wait among other users
    stage: Stage = Stage.PLANNED
    stage_since: float = 0.0
    job_id: str | None = None
    status: Status | None = None
    held_up: bool = False  # our own allocations, or a limit on them, keep it pending
    was_held_up: bool = False  # so its wait says nothing of the queue
    outdated: bool = False  # we have learned more of the site since it was requested

    ledger: Ledger = field(init=False)  # before it starts, of the nodes asked for
    jobs: dict[str, Job] = field(default_factory=dict)
    started_at: float | None = None
    ends_at: float = math.inf
    heard_at: float | None = None  # or when the scheduler first called it running
    empty_since: float = 0.0
    gpu_idle_since: float | None = None
    placements: int = 0
    has_run_a_job: bool = False
    draining: bool = False
    fault: str | None = None  # why it is ending against our will

    def __post_init__(self) -> None:
        spec = self.spec
        self.ledger = Ledger(GrantedNode("", spec.size, spec.route.gpu_model) for _ in range(spec.nodes))

    @property
    def for_gpus(self) -> bool:
        return self.spec.size.gpus > 0

    @property
    def held_gpus(self) -> int:
        """What counts against a cap. Before its start, the most that it may turn out to have."""
        return self.venue.most_gpus(self.spec) if self.started_at is None else max(self.spec.gpus, self.ledger.gpus)

    @property
    def width(self) -> int:
        return self.ledger.gpus if self.for_gpus else self.ledger.cpus

    @property
    def takes_work(self) -> bool:
        return not self.draining and (self.stage is Stage.RUNNING or self.stage in BEFORE_START)

    def is_fresh(self, now: float) -> bool:
        return self.started_at is None or (now - self.started_at < FRESH_FOR and self.placements == len(self.jobs))
