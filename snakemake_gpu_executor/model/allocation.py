"""An allocation, as the pool keeps it and the policy reads it."""

import enum
import math
from dataclasses import dataclass, field, replace

from snakemake_gpu_executor.model.job import Job, JobClass
from snakemake_gpu_executor.model.ledger import Ledger
from snakemake_gpu_executor.model.scheduling import AllocationSpec, GrantedNode, Phase, Status
from snakemake_gpu_executor.model.shapes import NodeSet

MIN_FRESH_FOR, MAX_FRESH_FOR = 5.0, 60.0
# A job that no allocation has time to spare for may start with this part of its time.
TIME_FLOOR = 0.9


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
    nodeset: NodeSet
    spec: AllocationSpec
    sized_for: tuple[JobClass, ...]  # one for each job that should start in it first
    why: str = ""  # it has this shape
    bulk: float = 1.0  # how many times longer than a plain request it may wait among other users
    revision: int = 0  # of the concessions under which it was planned
    stage: Stage = Stage.PLANNED
    stage_since: float = 0.0
    submitted_at: float = 0.0
    queued_at: float = 0.0  # the latest time at which it was known not to have started
    status: Status | None = None
    missing_since: float = math.inf  # from the scheduler's answers
    held_up: bool = False  # our own allocations, or a limit on them, keep it pending
    was_held_up: bool = False  # so its wait says nothing of the queue
    outdated: bool = False  # we have learned more of the site since it was requested

    ledger: Ledger = field(init=False)  # before it starts, of the nodes asked for
    jobs: dict[str, Job] = field(default_factory=dict)
    started_at: float | None = None
    ends_at: float = math.inf
    default_time: float = math.inf  # what the site granted, if no time was asked for
    heard_at: float | None = None  # or when the scheduler first called it running
    lag: float = 0.0  # of a message to its agent and back
    empty_since: float = 0.0
    gpu_idle_since: float | None = None
    placements: int = 0
    has_run_a_job: bool = False
    draining: bool = False
    is_spare: bool = False  # only --gpu-linger keeps it
    was_cancelled: bool = False  # by somebody else, who may be one of its jobs
    fault: str | None = None  # why it is ending against our will

    def __post_init__(self) -> None:
        spec = self.spec
        self.ledger = Ledger(GrantedNode("", spec.size, spec.options.gpu_model) for _ in range(spec.nodes))

    @property
    def for_gpus(self) -> bool:
        return self.spec.size.gpus > 0

    @property
    def held_gpus(self) -> int:
        """What counts against a cap. Before its start, the most that it may turn out to have."""
        return self.nodeset.max_gpus(self.spec) if self.started_at is None else max(self.spec.gpus, self.ledger.gpus)

    @property
    def held_cpus(self) -> int:
        return max(self.spec.nodes * self.spec.size.cpus, self.ledger.cpus)

    @property
    def has_begun(self) -> bool:
        """Whether the scheduler has granted it, even if its agent has yet to say so."""
        return self.started_at is not None or bool(self.status and self.status.phase is not Phase.PENDING)

    @property
    def width(self) -> int:
        return self.ledger.gpus if self.for_gpus else self.ledger.cpus

    @property
    def takes_work(self) -> bool:
        return not self.draining and (self.stage is Stage.RUNNING or self.stage in BEFORE_START)

    def for_one_job(self) -> AllocationSpec:
        """What its narrowest job would ask for by itself."""
        spec, nodeset = self.spec, self.nodeset
        job_class = min(self.sized_for, key=lambda job_class: job_class.shape.gpu_equivalents, default=None)
        if job_class is None:
            return spec
        size = job_class.shape.largest._replace(gpus=spec.size.gpus) if nodeset.fixed_gpus else job_class.shape.largest
        return replace(
            spec, size=spec.size if nodeset.whole_nodes else size, walltime=min(spec.walltime, job_class.limit)
        )

    def is_fresh(self, now: float) -> bool:
        """Whether it is as good as new, so that the jobs it was requested for may start with the time that it has."""
        if self.started_at is None:
            return True
        spare = (1 - TIME_FLOOR) * (self.ends_at - self.started_at)
        fresh_for = min(max(spare, MIN_FRESH_FOR), MAX_FRESH_FOR)
        return now - self.started_at < fresh_for and self.placements == len(self.jobs)
