"""Jobs and allocations, as the pool sees them."""

import enum
import math
from dataclasses import dataclass, field

from snakemake_gpu_executor.cluster import AllocationSpec, GrantedNode, Status
from snakemake_gpu_executor.planning.ledger import Ledger, Share
from snakemake_gpu_executor.planning.shapes import Shape, Venue
from snakemake_gpu_executor.resources.request import Request

FRESH_FOR = 60.0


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

    arrival: int = 0
    path: float = 0.0  # the longest chain of work that starts with it
    waiting_since: float = 0.0
    placed_at: float = 0.0
    started_at: float | None = None
    share: Share | None = None
    starts: int = 0
    interruptions: int = 0
    needs_full_time: bool = False

    @property
    def time_needed(self) -> float:
        """What a plain submission would get."""
        return self.request.runtime or self.venue.default_time

    def rank(self) -> tuple[int, float, int]:
        return self.priority, self.path, -self.arrival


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
    horizon: float  # for how long the planner expects to keep it busy
    sized_for: tuple[Job, ...]
    stage: Stage = Stage.PLANNED
    stage_since: float = 0.0
    job_id: str | None = None
    status: Status | None = None
    needed: bool = True  # before it starts: whether any waiting job would use it

    ledger: Ledger = field(init=False)  # before it starts, of the nodes asked for
    jobs: dict[str, Job] = field(default_factory=dict)
    started_at: float | None = None
    ends_at: float = math.inf
    heard_at: float | None = None  # or when the scheduler first called it running
    empty_since: float = 0.0
    gpu_idle_since: float | None = None
    placements: int = 0
    has_run_a_job: bool = False
    has_finished_a_job: bool = False
    draining: bool = False
    fault: str | None = None  # why it is ending against our will

    def __post_init__(self) -> None:
        self.ledger = self.requested_ledger()

    def requested_ledger(self) -> Ledger:
        spec = self.spec
        return Ledger(GrantedNode("", spec.size, spec.route.gpu_model) for _ in range(spec.nodes))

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
        if self.started_at is None or not self.placements:
            return True
        return not self.has_finished_a_job and now - self.started_at < FRESH_FOR
