"""A job: as the plugin describes it once (`JobSpec`), and as the pool keeps it (`Job`)."""

import enum
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Final, NamedTuple

import msgspec

from snakemake_gpu_executor.model.cluster import Size
from snakemake_gpu_executor.model.ledger import Share
from snakemake_gpu_executor.model.request import Request, SubmitOptions
from snakemake_gpu_executor.model.shapes import NodeSet, Shape, round_up
from snakemake_gpu_executor.model.units import printable

# Lowest first: by priority, GPU jobs before others, then by when the job should have started.
Rank = tuple[float, bool, float, int]
Device = tuple[str, str]  # a node, and the id under which it knows the GPU
PastRuntime = tuple[float, float | None]  # how long a job took, and the runtime that it declared
CANCELLED = "it was cancelled with `snakemake-gpu cancel`"
NOWHERE = NodeSet(SubmitOptions(), None, Size(), frozenset(), 0), Shape((Size(),))


class JobClass:
    """All that the policy knows of a job. `kind_of` gives equal jobs the same object, which is recorded only once."""

    def __init__(
        self,
        rule: str,
        nodeset: NodeSet,
        shape: Shape,
        runtime: float | None,
        remembered: float | None,
        priority: float,
        needs_full_time: bool,
    ) -> None:
        self.rule: Final = rule
        self.nodeset: Final = nodeset
        self.shape: Final = _shared_shape(shape)
        self.runtime: Final = runtime  # as declared
        self.remembered: Final = remembered  # how long this very job took in an earlier run
        self.priority: Final = priority
        self.needs_full_time: Final = needs_full_time  # no bet on its length may be made
        self.is_local: Final = not nodeset.node_names
        self.limit: Final = runtime or nodeset.default_time  # what a plain submission would get
        declared = ("declared", runtime) if runtime else ("seconds", 1.0)
        # What its length can be told from, best first. The rule's runs show by what factor.
        self.scales: Final = [("remembered", remembered), declared] if remembered else [declared]

    def but(self, shape: Shape, needs_full_time: bool) -> "JobClass":
        return job_class_of(
            self.rule, (self.nodeset, shape), self.runtime, self.remembered, self.priority, needs_full_time
        )

    def alone(self, why: str) -> "JobClass":
        fitted = _solo(self.nodeset, why), self.shape
        return job_class_of(self.rule, fitted, self.runtime, self.remembered, self.priority, self.needs_full_time)

    def rank(self, ready_at: float, path: float, arrival: int) -> Rank:
        """A later job overtakes only if more work hangs on it than the other has waited longer."""
        return -self.priority, not self.shape.gpus, ready_at - path, arrival


# Never evicted: decisions depend on which objects are the same, and a replay must make the same ones.
_shared_job_class = functools.cache(JobClass)


@functools.cache
def _shared_shape(shape: Shape) -> Shape:
    return shape


@functools.cache
def _solo(nodeset: NodeSet, why: str) -> NodeSet:
    return nodeset if nodeset.solo else replace(nodeset, solo=True, why_solo=why)


def job_class_of(
    rule: str,
    fitted: tuple[NodeSet, Shape] = NOWHERE,
    runtime: float | None = None,
    remembered: float | None = None,
    priority: float = 0,
    needs_full_time: bool = False,
) -> JobClass:
    rounded = remembered and round_up(remembered, steps_per_doubling=16)
    return _shared_job_class(rule, *fitted, runtime, rounded, priority, needs_full_time)


class Fingerprint(NamedTuple):
    """Digests of all that a runtime depends on, so that a stale one is simply not found."""

    rule: str
    job: str


class JobSpec(msgspec.Struct, frozen=True, omit_defaults=True):
    """One attempt at a Snakemake job or group."""

    key: str  # Snakemake's job id and the attempt, and after a resume the session, with dots between
    job_class: JobClass
    request: Request
    members: tuple[int, ...] = ()  # its vertices in the DAG
    tight_shape: Shape | None = None  # with no more memory than it declares
    will_retry: bool = False
    stops_run: bool = False  # if it fails
    attempt: int = 1
    wildcards: dict[str, str] = msgspec.field(default_factory=dict)
    fingerprint: Fingerprint | None = None
    new_jobid: str = ""  # an adopted job keeps its key

    @property
    def jobid(self) -> str:
        return self.new_jobid or self.key.partition(".")[0]

    @property
    def label(self) -> str:
        return f"job {self.jobid}, {label(self.job_class.rule, self.wildcards)}"


@dataclass(eq=False, slots=True)
class Job:
    spec: JobSpec
    job_class: JobClass  # the spec's, until a refusal or an interruption changes it
    arrival: int
    ready_at: float
    rank: Rank = field(init=False)
    chain: float = 0.0
    placed_at: float = 0.0
    started_at: float | None = None
    share: Share | None = None
    starts: int = 0
    interruptions: int = 0
    is_cancelled: bool = False
    interrupted_by: "Result | None" = None  # while the pool waits to hear why its allocation is ending
    runs_alone: bool = False  # since it lost a cancelled allocation together with other jobs

    @property
    def key(self) -> str:
        return self.spec.key

    @property
    def nodeset(self) -> NodeSet:
        return self.job_class.nodeset

    @property
    def shape(self) -> Shape:
        return self.job_class.shape


@dataclass(eq=False, slots=True)
class DagNode:
    """A place in the DAG, whether or not Snakemake has handed its job over."""

    number: int
    job_class: JobClass
    needs: tuple[int, ...] = ()
    checkpoint: bool = False

    unmet: int = 0
    feeds: list["DagNode"] = field(default_factory=list)
    ready_at: float = 0.0
    handed_over: bool = False
    tail: float = 0.0  # the longest chain of work after it
    chain: float = 0.0  # the part of such work that could follow it in its share without a pause


Task = Job | DagNode


class Outcome(enum.StrEnum):
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    INTERRUPTED = "interrupted"  # through no fault of its own
    UNSTARTED = "unstarted"


class FailureCause(enum.StrEnum):
    """What a job that shared a GPU failed of, and might not have alone."""

    GPU_MEMORY = "gpu_memory"
    MAIN_MEMORY = "main_memory"
    TIME = "time"
    REFUSAL = "refusal"  # of one more process, by the GPU or by MPS
    FAULT = "fault"  # under MPS, its own or a neighbour's


class Result(msgspec.Struct, frozen=True, omit_defaults=True):
    """How a job ended. An agent reports one only when all the job's processes are gone."""

    outcome: Outcome
    seconds: float = 0.0
    cause: str = ""
    devices: tuple[Device, ...] = ()
    parked: bool = False  # the agent keeps the job's step, so that nothing else gets its GPU
    usage: dict[str, int | float] = msgspec.field(default_factory=dict)
    outputs: dict[str, float] = msgspec.field(default_factory=dict)  # with their times, as its node sees them
    launched_tasks: int | None = None  # None unless its command was to start them
    crowding: FailureCause | None = None


def label(rule: str, wildcards: Mapping[str, str]) -> str:
    text = ", ".join(f"{name}={value}" for name, value in wildcards.items())
    return printable(f"{rule} ({text})" if text else rule)
