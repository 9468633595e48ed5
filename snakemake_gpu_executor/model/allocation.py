"""An allocation, as the pool keeps it and the planner reads it."""

import enum
import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from snakemake_gpu_executor.model.job import TIME_FLOOR, Footprint, Job, JobClass
from snakemake_gpu_executor.model.ledger import Ledger
from snakemake_gpu_executor.model.scheduling import AllocationSpec, GrantedNode, Phase, Status
from snakemake_gpu_executor.model.shapes import NodeSet

# An allocation counts as new for a tenth of its time, but within these seconds.
MIN_FRESH_FOR = 5.0
MAX_FRESH_FOR = 60.0


class Stage(enum.Enum):
    """Where an allocation is in its life. `pool/allocations.py` has the transitions."""

    PLANNED = enum.auto()  # The scheduler has not heard of it.
    SUBMITTING = enum.auto()
    UNSURE = enum.auto()  # The submission timed out, and may have gone through.
    PENDING = enum.auto()  # The scheduler has accepted it, and its agent has not spoken yet.
    RUNNING = enum.auto()  # Its agent has said hello.
    RELEASED = enum.auto()  # We have told it to end. It counts against limits until the scheduler agrees.
    ENDED = enum.auto()  # The scheduler has ended it, and its jobs wait for the fence to take effect.
    GONE = enum.auto()  # The pool has forgotten it.


BEFORE_START = (Stage.PLANNED, Stage.SUBMITTING, Stage.UNSURE, Stage.PENDING)


class Balance(NamedTuple):
    """What width has brought, in GPU-seconds."""

    gained: float = 0.0  # So much more work was done than allocations for one job each would have done meanwhile.
    idle: float = 0.0  # So much was billed and not used.

    def plus(self, other: "Balance") -> "Balance":
        return Balance(self.gained + other.gained, self.idle + other.idle)


@dataclass(eq=False)
class Allocation:
    """One job of the scheduler's. Only `pool/allocations.py` assigns to these fields."""

    # These fields say what was requested.
    number: int
    nodeset: NodeSet
    spec: AllocationSpec
    sized_for: tuple[JobClass, ...]  # There is one entry for each job that should start in it first.
    why: str = ""  # `snakemake-gpu plan` shows this reason for its shape.
    wait_factor: float = 1.0  # Among other users, it may wait this many times as long as a request for one job.
    revision: int = 0  # It was planned under this revision of its queue's inferred limits.

    stage: Stage = Stage.PLANNED
    stage_since: float = 0.0

    # These fields say what the scheduler has reported.
    submitted_at: float = 0.0
    queued_at: float = 0.0  # This is the latest time at which it was known not to have started.
    status: Status | None = None
    expected_at: float | None = None  # The scheduler expects it to start then.
    missing_since: float = math.inf  # The scheduler's answers have left it out since then.
    waits_for_us: bool = False  # Our own allocations, or a limit on them, keep it pending.
    has_skewed_wait: bool = False  # It has waited for us or been on hold, which says nothing about the queue.
    outdated: bool = False  # We have since learned of a limit, so it takes no job until the planner has looked.
    was_cancelled: bool = False  # A person, a watchdog, a limit or one of its own jobs has ended it.

    # These fields describe it once it runs.
    ledger: Ledger = field(init=False)  # Before the start, the ledger holds the nodes that were asked for.
    jobs: dict[str, Job] = field(default_factory=dict)
    # Jobs of these classes have left a resident process, the latest last. Each lasts until a job needs its room.
    idle_processes: list[JobClass] = field(default_factory=list)
    started_at: float | None = None
    ends_at: float = math.inf
    default_time: float = math.inf  # The site granted these seconds, if none were asked for.
    heard_at: float | None = None  # Its agent last spoke then, or the scheduler first called it running.
    lag: float = 0.0  # A message to its agent and back takes these seconds.
    empty_since: float = 0.0
    gpu_idle_since: float | None = None
    placements: int = 0  # So many jobs have been placed in it.
    worked: float = 0.0  # Its jobs that have ended come to so many GPU-seconds, by their prices.
    has_run_a_job: bool = False
    draining: bool = False  # It takes no further job, and is released once it is empty.
    is_lingering: bool = False  # Only --gpu-linger keeps it.
    fault: str | None = None  # This says why it is ending against our will.

    def __post_init__(self) -> None:
        spec = self.spec
        self.ledger = Ledger(GrantedNode("", spec.size, spec.options.gpu_model) for _ in range(spec.nodes))

    @property
    def for_gpus(self) -> bool:
        return self.spec.size.gpus > 0

    @property
    def held_gpus(self) -> int:
        """The GPUs that count against a cap. Before the start, that is the most that it may turn out to have."""
        if self.started_at is None:
            return self.nodeset.max_gpus(self.spec)
        return max(self.spec.gpus, self.ledger.gpus)

    @property
    def held_cpus(self) -> int:
        return max(self.spec.nodes * self.spec.size.cpus, self.ledger.cpus)

    @property
    def has_begun(self) -> bool:
        """Whether the scheduler has granted it, even if its agent has yet to say so."""
        if self.started_at is not None:
            return True
        return self.status is not None and self.status.phase is not Phase.PENDING

    @property
    def width(self) -> int:
        """Its GPUs, or its CPUs if it is for jobs without GPUs."""
        return self.ledger.gpus if self.for_gpus else self.ledger.cpus

    @property
    def takes_work(self) -> bool:
        return not self.draining and (self.stage is Stage.RUNNING or self.stage in BEFORE_START)

    @property
    def can_start_a_job(self) -> bool:
        """Whether it runs, is open to jobs, and has a GPU, a seat or a CPU free."""
        # This is asked of every allocation for every job, so the usual answer comes first and without a call.
        ledger = self.ledger
        if not (ledger.free_gpus or ledger.free_cpus or ledger.shared):
            return False
        return self.stage is Stage.RUNNING and not (self.draining or self.outdated)

    @property
    def price(self) -> float:
        return self.nodeset.price(self.ledger.total, len(self.ledger.nodes))

    @property
    def is_packed(self) -> bool:
        """Whether it differs from what a plain job would have had: by other jobs, or by GPUs that it need not have."""
        has_further_gpus = any(job.shape.gpus < self.ledger.gpus for job in self.jobs.values())
        return self.placements > 1 or (has_further_gpus and not self.nodeset.whole_nodes)

    def explain_end(self, status: Status | None) -> str:
        """Say why it has ended against our will: the fault that we saw, and then the scheduler's reason."""
        reasons = [self.fault]
        if status and self.stage is not Stage.ENDED:  # In that stage the fault already holds the scheduler's reason.
            reasons.append(status.reason)
        return "; ".join(filter(None, reasons)) or "it ended"

    def gpu_idle_for(self, now: float) -> float:
        """Return the most seconds for which one of its GPUs may have been without a job."""
        return 0.0 if self.gpu_idle_since is None else now - self.gpu_idle_since

    def balance(self, now: float) -> Balance:
        """Return what it has gained and lost so far, beside an allocation for its first job alone."""
        if self.started_at is None or not self.sized_for:
            return Balance()
        seconds = now - self.started_at
        worked = self.worked + sum(job.job_class.price * job.age(now) for job in self.jobs.values())
        return Balance(gained=max(worked - self.sized_for[0].price * seconds, 0), idle=self.price * seconds - worked)

    def for_one_job(self) -> AllocationSpec:
        """Return what the smallest of its jobs would ask for by itself."""
        if not self.sized_for:
            return self.spec
        smallest = min(self.sized_for, key=lambda job_class: job_class.shape.need)
        size = smallest.shape.largest
        if self.nodeset.whole_nodes:
            size = self.spec.size
        elif self.nodeset.fixed_gpus:
            size = size._replace(gpus=self.spec.size.gpus)
        return replace(self.spec, size=size, walltime=min(self.spec.walltime, smallest.limit))

    def intended_jobs(self, now: float) -> Collection[Footprint]:
        """Return the footprints of the jobs that it was sized for and has not started, while it is as good as new."""
        if not self.is_fresh(now):
            return ()
        sized_for = Counter(job_class.footprint for job_class in self.sized_for)
        return sized_for - Counter(job.job_class.footprint for job in self.jobs.values())

    def is_fresh(self, now: float) -> bool:
        """Whether it is as good as new, so that the jobs it was requested for may start with the time that it has."""
        if self.started_at is None:
            return True
        spare_seconds = (1 - TIME_FLOOR) * (self.ends_at - self.started_at)
        fresh_for = min(max(spare_seconds, MIN_FRESH_FOR), MAX_FRESH_FOR)
        no_job_has_ended = self.placements == len(self.jobs)
        return now - self.started_at < fresh_for and no_job_has_ended
