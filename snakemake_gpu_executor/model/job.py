"""A job: as the plugin describes it (`JobSpec`), and as the pool keeps it (`Job`)."""

import enum
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Final, NamedTuple

import msgspec

from snakemake_gpu_executor.model import quantities
from snakemake_gpu_executor.model.cluster import Partition, Size
from snakemake_gpu_executor.model.ledger import Share
from snakemake_gpu_executor.model.request import Request, SubmitOptions
from snakemake_gpu_executor.model.results import Result, Retries, RetryPolicy
from snakemake_gpu_executor.model.shapes import Candidate, NodeSet, Shape, round_up
from snakemake_gpu_executor.model.speed import SAME_SPEED, guess_speed
from snakemake_gpu_executor.model.units import printable

# The job with the lowest rank starts first. `JobClass.rank` explains the parts.
Rank = tuple[float, bool, float, tuple[int, int], int, int]

# A job's node set, the identity of its shape, and its time limit. Jobs with the same footprint
# would ask for the same allocation, so each can use the other's.
Footprint = tuple[NodeSet, int, float]

# A job that no allocation could have time to spare for may start with this part of its time.
TIME_FLOOR = 0.9

# The seconds added to a job's runtime, for start-up and for the grace that an overrunning job gets.
TIME_MARGIN = 120.0

# The seconds that a job took, and the runtime that it declared.
PastRuntime = tuple[float, float | None]

# A local job runs on no node of the cluster. So does a job whose resources are not known yet.
NOWHERE = (Candidate(NodeSet(SubmitOptions(), None, Size(), frozenset(), 0), Shape((Size(),))),)


class JobClass:
    """All that the planner knows of a job, in one of the places where it can run.

    Equal jobs have the same object, so the planner compares classes by identity,
    and a thousand like jobs cost it little more than one. Use `job_class_of`.
    A job that has not started has the class of its first place, and `places` leads to the others.
    """

    def __init__(
        self,
        rule: str,
        candidates: tuple[Candidate, ...],
        declared: float | None,
        remembered: float | None,
        priority: float,
        needs_full_time: bool,
        input_bytes: int | None,
        resumes: bool,
        position: int,
        reference: NodeSet,
    ) -> None:
        self.rule: Final = rule
        self.candidates: Final = candidates  # These are all that the site has not refused, best first.
        self.position: Final = position  # This class is for that one of them.
        self.nodeset: Final = candidates[position].nodeset
        self.shape: Final = _shared_shape(candidates[position].shape)
        self.is_local: Final = not self.nodeset.node_names
        self.priority: Final = priority
        # The price is for what the job itself uses, without the rest of a whole node or a shared GPU.
        self.price: Final = self.nodeset.price(self.shape.need, len(self.shape.parts))

        # Times are for the cards of this node set. It is the first candidate, unless the site has refused that.
        self.reference: Final = reference
        self.on_other_cards: Final = not self.nodeset.has_only_cards_of(reference)
        self.guessed_speed: Final = (
            guess_speed(self.nodeset.cards, reference.cards) if self.on_other_cards else SAME_SPEED
        )

        self.resumes: Final = resumes  # The job may be preempted, and may run in slices.
        self.declared: Final = declared  # The rule declares these seconds.
        self.runtime: Final = self._runtime_here(declared)  # One start in this place may take these seconds.
        self.remembered: Final = remembered  # This very job took these seconds in an earlier run.
        self.limit: Final = self.runtime or self.nodeset.default_time  # A plain submission would get these seconds.
        self.needs_full_time: Final = needs_full_time  # The job must not start with less than `limit`.

        self.input_bytes: Final = input_bytes  # This is rounded, and None until the job is ready.

        self.footprint: Final[Footprint] = (self.nodeset, id(self.shape), self.limit)

        # A job's length on the cards of its first place is estimated as a multiple of one of these scales.
        # The rule's finished jobs show which scale fits best, and which multiple.
        self.scales: Final = [("declared", declared) if declared else ("seconds", 1.0)]
        if remembered:
            self.scales.append(("remembered", remembered))
        if input_bytes:
            self.scales.append(("input", input_bytes))

    def _runtime_here(self, declared: float | None) -> float | None:
        """Return the declared runtime, lengthened for cards that may be slower, or cut to a slice."""
        if not declared:
            return None
        longest = self.nodeset.longest_time
        on_these_cards = declared / min(self.guessed_speed.low, 1)
        return min(on_these_cards, longest if self.resumes else max(longest, declared))

    @property
    def stopped_after(self) -> float | None:
        """The seconds after which a start has overrun. The end of a slice is no overrun, since the job goes on."""
        if self.declared and self.resumes:
            return self.declared / min(self.guessed_speed.low, 1)
        return self.runtime

    @functools.cached_property
    def places(self) -> tuple["JobClass", ...]:
        """The job's class in each place that is in use, best first.

        The partitions of a list stand by for when the site refuses that list. So do all further
        candidates of a job without GPUs, which would otherwise be drawn into partitions with GPUs.
        """
        candidates = self.candidates if self.shape.gpus else self.candidates[:1]
        return tuple(
            self._changed(self.candidates, self.needs_full_time, position, self.reference)
            for position, candidate in enumerate(candidates)
            if not any(other.nodeset.includes(candidate.nodeset) for other in candidates)
        )

    def in_place(self, nodeset: NodeSet) -> "JobClass | None":
        return next((place for place in self.places if place.nodeset is nodeset), None)

    def place_for(self, held: NodeSet, nodes_are_known: bool) -> "JobClass":
        """Return the place that an allocation in the node set `held` belongs to, or else comes closest to."""
        if len(self.places) == 1:
            return self

        def closeness(place: JobClass) -> tuple[bool, ...]:
            own = place.nodeset
            has_same_partition = not set(own.partitions).isdisjoint(held.partitions)
            return own is held, place.may_run_in(held, nodes_are_known), held.has_only_cards_of(own), has_same_partition

        return max(self.places, key=closeness)

    def min_time(self, default_time: float = math.inf) -> float:
        """Return the time that an allocation must have left for the job to start in it.

        That is the job's declared runtime. If it declares none, or over nine tenths of the longest that the site
        grants, no allocation could serve a second such job, so nine tenths of the longest will do.
        `default_time` is what the site granted to an allocation that asked for no time.
        """
        if self.needs_full_time:
            return self.limit
        if not self.runtime:
            return TIME_FLOOR * min(self.limit, default_time)
        longest = max(self.nodeset.longest_time, self.runtime)
        return min(self.runtime, TIME_FLOOR * longest)

    def may_run_in(self, held: NodeSet, nodes_are_known: bool) -> bool:
        """Return whether an allocation in the node set `held` may run the job, as far as options go.

        The caller's ledger checks the job's size, GPU model and excluded nodes, node by node.
        """
        wanted = self.nodeset
        if held == wanted:
            return True
        if held.solo or wanted.solo:
            return False
        if wanted.node.gpus and not held.node.gpus:
            return False

        if held.preemptible and not wanted.preemptible:
            return False

        # A job is not bound to a partition that fitting chose for it, but to its kinds of GPU. One that was
        # placed by GPU memory stays, since cards of one name may differ in that.
        may_move = (
            wanted.options.partition == held.options.partition
            and self.shape.card_mb is None
            and (not self.shape.gpus or held.has_only_cards_of(wanted))
        )
        if wanted.partition != held.partition and not may_move:
            return False
        # Until there are nodes to check, the request must exclude all that the job does.
        if not nodes_are_known and not wanted.options.exclude <= held.options.exclude:
            return False

        # All other options must be equal. Those for GPUs do not matter to a job without any.
        remaining = replace(
            wanted.options,
            partition=held.options.partition,
            gpu_model=held.options.gpu_model,
            exclude=held.options.exclude,
            gpu_options=wanted.options.gpu_options if wanted.node.gpus else held.options.gpu_options,
        )
        return remaining == held.options

    def can_serve(self, other: "JobClass") -> bool:
        """Return whether a resident process that a job of this class has left suits the other job."""
        return self.rule == other.rule and any(self.shape is place.shape for place in other.places)

    def placed(self, candidates: tuple[Candidate, ...]) -> "JobClass":
        """Return the class of the same job after it was fitted anew."""
        return self._changed(candidates, self.needs_full_time, 0, candidates[0].nodeset)

    def narrowed(self, candidates: tuple[Candidate, ...], needs_full_time: bool) -> "JobClass":
        """Return the class of the same job with only some of its places, perhaps in other shapes."""
        return self._changed(candidates, needs_full_time, 0, self.reference)

    def with_shape(self, shape: Shape) -> "JobClass":
        candidates = list(self.candidates)
        candidates[self.position] = Candidate(self.nodeset, shape)
        return self._changed(tuple(candidates), self.needs_full_time, self.position, self.reference)

    def _changed(
        self, candidates: tuple[Candidate, ...], needs_full_time: bool, position: int, reference: NodeSet
    ) -> "JobClass":
        return _shared_job_class(
            self.rule,
            candidates,
            self.declared,
            self.remembered,
            self.priority,
            needs_full_time,
            self.input_bytes,
            self.resumes,
            position,
            reference,
        )

    def as_solo(self, why: str) -> "JobClass":
        """Return the class of the same job in an allocation of its own."""
        candidates = tuple(Candidate(_solo(nodeset, why), shape) for nodeset, shape in self.candidates)
        return self.narrowed(candidates, self.needs_full_time)

    def rank(self, ready_at: float, path: float, input_bytes: int, arrival: int) -> Rank:
        """Order jobs by priority, then GPU jobs before others, then by when each should have started.

        `path` is the seconds of work from the job's start to the end of the DAG. So a later job
        overtakes only if its path is longer by more than the other job has waited.
        Of equals, the widest job goes first, since narrow ones fill the gaps, and then the one with the largest input.
        """
        shape = self.shape
        return -self.priority, not shape.gpus, ready_at - path, shape.placement_order, -input_bytes, arrival


# These caches never evict. Decisions depend on which objects are identical, and a replay must repeat them.
_shared_job_class = functools.cache(JobClass)


@functools.cache
def _shared_shape(shape: Shape) -> Shape:
    return shape


@functools.cache
def _solo(nodeset: NodeSet, why: str) -> NodeSet:
    """Return the node set for allocations of one job, and no wider than the job or the site needs."""
    return replace(
        nodeset,
        solo=True,
        why_solo=nodeset.why_solo or why,
        fixed_gpus=nodeset.fixed_gpus and nodeset.whole_nodes,
        min_nodes=nodeset.site_min_nodes,
    )


def job_class_of(
    rule: str,
    candidates: tuple[Candidate, ...] = NOWHERE,
    runtime: float | None = None,
    remembered: float | None = None,
    priority: float = 0,
    needs_full_time: bool = False,
    input_bytes: int | None = None,
    resumes: bool = False,
) -> JobClass:
    # Without rounding, every job would be a class of its own.
    if remembered:
        remembered = round_up(remembered, steps_per_doubling=16)
    if input_bytes:
        input_bytes = round_up(input_bytes, steps_per_doubling=4)
    return _shared_job_class(
        rule, candidates, runtime, remembered, priority, needs_full_time, input_bytes, resumes, 0, candidates[0].nodeset
    )


class Fingerprint(NamedTuple):
    """The keys of a rule and a job in the history. After any change to them, old entries are not found."""

    rule: str
    job: str


class PartitionList:
    """The partitions that the scheduler listed for a request. A recording writes each such object once."""

    def __init__(self, partitions: tuple[Partition, ...]) -> None:
        self.partitions: Final = partitions


class SharingRequest(msgspec.Struct, frozen=True):
    """What the pool needs to fit a job again, if the job may share a GPU or needs cards of some size.

    The nodes and the part of a GPU that such a job gets change as the run learns about the cards and the rule.
    """

    request: Request
    partitions: PartitionList
    usage_key: str | None = None  # A rule with gpus="auto" or a fraction has its samples under this key.


class JobSpec(msgspec.Struct, frozen=True, omit_defaults=True):
    """One of Snakemake's attempts at a job or a group."""

    key: str  # The key is JOBID.ATTEMPT, and after a resume JOBID.ATTEMPT.SESSION.
    job_class: JobClass
    request: Request
    members: tuple[int, ...] = ()  # These are the numbers of its DAG nodes. A group has several.
    # Each candidate has a shape here with no padding of memory, for sites that refuse that.
    tight_shapes: tuple[Shape, ...] = ()
    other_partitions: tuple[str, ...] = ()  # These would suit the job too, with --gpu-partitions all.
    sharing: SharingRequest | None = None
    retries: Retries = msgspec.field(default_factory=Retries)  # Only a retry or a resumed job arrives with any.
    will_retry: bool = False  # If the job fails, Snakemake makes another attempt.
    stops_run: bool = False  # If the job fails, Snakemake starts no further job.
    updates_outputs: bool = False  # The job must not run again after a success.
    attempt: int = 1
    wildcards: dict[str, str] = msgspec.field(default_factory=dict)
    fingerprint: Fingerprint | None = None
    input_bytes: int | None = None  # The size of its input files together, if that is known.
    new_jobid: str = ""  # An adopted job keeps its key, although the new Snakemake numbers jobs anew.

    # With these, the pool can fit the job anew with larger amounts. See `pool/shortages.py`.
    partitions: PartitionList | None = None
    # The rule asks for these amounts at this attempt. `request` has those of the first, since these may be too large.
    asked: dict[str, int] = msgspec.field(default_factory=dict)
    ceilings: dict[str, int] = msgspec.field(default_factory=dict)  # These come from --resources.

    @property
    def job_key(self) -> str:
        """The job's key in the history, or "" if it has none."""
        return self.fingerprint.job if self.fingerprint else ""

    @property
    def declared_quantities(self) -> dict[str, int]:
        return quantities.of(self.request) | self.asked

    @property
    def jobid(self) -> str:
        return self.new_jobid or self.key.partition(".")[0]

    @property
    def label(self) -> str:
        return f"job {self.jobid}, {label(self.job_class.rule, self.wildcards)}"


class JobStage(enum.Enum):
    """Where a job is in its life. `pool/jobs.py` has the transitions."""

    NEW = enum.auto()
    WAITING = enum.auto()  # The job waits for a share.
    STARTING = enum.auto()  # The job has a share, and its agent has been told to run it.
    RUNNING = enum.auto()
    INTERRUPTED = enum.auto()  # The job is dead, and keeps its share until the scheduler says why.
    DONE = enum.auto()


@dataclass(eq=False, slots=True)
class Job:
    """A job in the pool. Only `pool/jobs.py` assigns to these fields."""

    spec: JobSpec  # This has the amounts and the part of a GPU that the job's next start gets.
    job_class: JobClass  # This is the spec's class, adjusted to the site's refusals and the job's `retries`.
    retries: Retries
    arrival: int  # Arrivals are numbered to break ties in rank.
    ready_at: float
    arrived_as: JobSpec = field(init=False)  # This is `spec` before the pool changed it.
    stage: JobStage = JobStage.NEW
    tail: float = 0.0  # This is the longest `tail` of its DAG nodes.
    rank: Rank = field(init=False)
    starts: int = 0
    is_cancelled: bool = False
    was_interrupted: bool = False  # An earlier start may have left partial outputs.
    refused_in: dict[NodeSet, str] = field(default_factory=dict)  # These places will not run it, each for its reason.
    refused_above: dict[str, int] = field(default_factory=dict)  # The site has refused more of these quantities.
    no_step_at: tuple[float, ...] = ()  # At these times an allocation gave up on starting its step.

    # These describe the latest start.
    share: Share | None = None
    retry_policy: RetryPolicy | None = None
    placed_at: float = 0.0  # This moves to `started_at` once that is known.
    started_at: float | None = None
    is_warm: bool = False  # A resident process was waiting for it.
    interruption: Result | None = None  # This is set in the stage INTERRUPTED only.

    def __post_init__(self) -> None:
        self.arrived_as = self.spec

    @property
    def key(self) -> str:
        return self.spec.key

    @property
    def nodeset(self) -> NodeSet:
        return self.job_class.nodeset

    @property
    def shape(self) -> Shape:
        return self.job_class.shape

    def age(self, now: float) -> float:
        """Return for how many seconds the job has had its share, or 0 while it waits."""
        return now - self.placed_at if self.share else 0.0


@dataclass(eq=False, slots=True)
class DagNode:
    """An unfinished job of the DAG, handed over or not. Only `pool/dag.py` assigns to these fields."""

    number: int
    job_class: JobClass
    needs: tuple[int, ...] = ()
    checkpoint: bool = False
    sharing: SharingRequest | None = None

    unmet: int = 0  # So many of `needs` are unfinished.
    feeds: list["DagNode"] = field(default_factory=list)  # These DAG nodes need this one.
    ready_at: float = 0.0
    handed_over: bool = False
    tail: float = 0.0  # The longest path of work after this job takes so many seconds.

    def age(self, now: float) -> float:
        """Return for how many seconds the job has run. Only a local job has, since it starts as soon as it is ready."""
        return now - self.ready_at if self.job_class.is_local and not self.unmet else 0.0


# The planner schedules both the jobs that the pool has and those that are still to come.
Task = Job | DagNode


def label(rule: str, wildcards: Mapping[str, str]) -> str:
    if not wildcards:
        return printable(rule)
    pairs = ", ".join(f"{name}={value}" for name, value in wildcards.items())
    return printable(f"{rule} ({pairs})")
