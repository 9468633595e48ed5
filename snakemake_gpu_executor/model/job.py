"""A job, as the pool keeps it and the policy reads it."""

import enum
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

from snakemake_gpu_executor.model.ledger import Share
from snakemake_gpu_executor.model.request import Request, SubmitOptions
from snakemake_gpu_executor.model.shapes import NodeSet, Shape, round_up
from snakemake_gpu_executor.model.site import Size

# Lowest first: by priority, GPU jobs before others, then by when the job should have started.
Rank = tuple[int, bool, float, int]
NOWHERE = NodeSet(SubmitOptions(), None, Size(), frozenset(), 0), Shape((Size(),))


@dataclass(frozen=True, eq=False)
class Kind:
    """All that the policy knows of a job. `kind_of` gives equal jobs the same object."""

    rule: str
    nodeset: NodeSet
    shape: Shape
    runtime: float | None  # as declared
    remembered: float | None  # how long this very job took in an earlier run
    priority: int
    needs_full_time: bool  # no bet on its length may be made

    @cached_property
    def is_local(self) -> bool:
        return self.nodeset is NOWHERE[0]

    @cached_property
    def limit(self) -> float:
        """The time that a plain submission would get."""
        return self.runtime or self.nodeset.default_time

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
    fitted: tuple[NodeSet, Shape] = NOWHERE,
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
    nodeset: NodeSet
    shape: Shape
    members: tuple[int, ...] = ()  # its vertices in the dag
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
