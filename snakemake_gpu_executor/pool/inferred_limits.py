"""What refusals have shown of a site's unpublished limits on one allocation.

A packed request is larger than any of its jobs would make, so a site may refuse it although it
would take each job. We then ask for less, in one dimension at a time, until it is accepted.

For example, a request for 24 h is refused for its time, and its jobs declare 1 h. The next asks
for 8 h, the middle of the round times between. If that starts, 8 h is known to be enough and the
next asks for 16 h. If it is refused, the next asks for 4 h.
"""

import enum
import math
from typing import NamedTuple

import msgspec

from snakemake_gpu_executor.model.allocation import Allocation
from snakemake_gpu_executor.model.scheduling import Excess

# A run trusts an inferred limit for at most these seconds, since sites change and refusals pass.
INFERENCE_LIFETIME = 3600.0

# An inferred limit on what runs at once is trusted for at least these seconds after it last kept a request pending.
MIN_LIMIT_LIFETIME = 300.0

# Sites choose round time limits, so the search is among these.
ROUND_TIMES = (
    *(60.0 * minutes for minutes in (1, 2, 5, 10, 15, 20, 30, 45)),
    *(3600.0 * hours for hours in (1, 2, 3, 4, 6, 8, 10, 12, 16, 20, 24, 36, 48, 72, 96, 120, 168, 336)),
)


class Dimension(enum.Enum):
    """A way in which a request can shrink."""

    PADDING = "padding"  # This is the CPUs and memory beyond what its jobs declare.
    TIME = "time"
    WIDTH = "width"


# Each completes the notice "Asking for ...".
ASKING_FOR = {
    Dimension.PADDING: "only the CPUs and memory that its jobs declare",
    Dimension.TIME: "less time",
    Dimension.WIDTH: "a smaller allocation, for fewer jobs",
}

# Each kind of excess has the dimensions to try, in order.
# Width comes last where the cause is unclear, since only width has to be given up step by step.
_DIMENSIONS_TO_TRY = {
    Excess.UNCLEAR: (Dimension.PADDING, Dimension.TIME, Dimension.WIDTH),
    Excess.TIME: (Dimension.TIME,),
    Excess.GPUS: (Dimension.WIDTH,),
    Excess.MEMORY: (Dimension.PADDING, Dimension.WIDTH),
    Excess.SIZE: (Dimension.PADDING, Dimension.WIDTH),
    Excess.BUDGET: (Dimension.TIME, Dimension.WIDTH),
    Excess.NOTHING: (),
}


class Reduction(NamedTuple):
    dimension: Dimension
    too_much: float  # Later requests stay below this amount.


class SavedLimits(msgspec.Struct, frozen=True):
    """One queue's inferred limits, as the journal keeps them for a later Snakemake. None means no limit."""

    queue: str
    refused: dict[Dimension, float]
    enough_time: float | None
    is_guessing: bool
    max_jobs: float | None
    max_width: float | None
    # The Unix time at which the run that inferred them ended, or None while it lasts. Recovery sets it and the pool
    # passes it on, so that a chain of short runs does not keep a limit for ever.
    as_of: float | None = None

    def trusted_at(self, unix_time: float) -> "SavedLimits | None":
        """Return the limits that have not expired by then."""
        assert self.as_of is not None
        age = unix_time - self.as_of
        if age > INFERENCE_LIFETIME:
            return None
        if age > MIN_LIMIT_LIFETIME:
            return msgspec.structs.replace(self, max_jobs=None, max_width=None)
        return self


class InferredLimits:
    def __init__(self) -> None:
        self.refused: dict[Dimension, float] = {}  # Each has the smallest amount that was too much.
        self.enough_time = 0.0  # This time was granted, or the jobs need it anyway.
        # The refusal did not name time as its cause, so requests ask for just what their jobs declare.
        self.is_guessing = False
        # The revision rises with each change. The refusal of a request from before a change teaches nothing.
        self.revision = 0
        self._expires_at = math.inf

    @property
    def is_tight(self) -> bool:
        """Whether requests go without padding."""
        return Dimension.PADDING in self.refused

    @property
    def max_width(self) -> float:
        return self.refused.get(Dimension.WIDTH, math.inf) - 1

    @property
    def max_time(self) -> float:
        """The next time to try: half way between what is enough and what was too much."""
        too_long = self.refused.get(Dimension.TIME)
        if not too_long:
            return math.inf
        untried = [time for time in ROUND_TIMES if self.enough_time < time < too_long]
        if self.is_guessing or not untried:
            return self.enough_time
        return untried[len(untried) // 2]

    def next_reduction(self, allocation: Allocation, excess: Excess) -> Reduction | None:
        """Return how a refused request can shrink, or None if it asks for no more than its jobs need."""
        for dimension in _DIMENSIONS_TO_TRY[excess]:
            too_much = _reducible_amount(allocation, dimension)
            if too_much < self.refused.get(dimension, math.inf):
                return Reduction(dimension, too_much)
        return None

    def reduce(self, reduction: Reduction, allocation: Allocation, excess: Excess) -> None:
        self.refused[reduction.dimension] = reduction.too_much
        self._expires_at = math.inf
        self.revision += 1
        if reduction.dimension is Dimension.TIME:
            self.is_guessing = excess is not Excess.TIME
            if self.is_guessing or self.enough_time >= reduction.too_much:
                self.enough_time = 0.0
            self.enough_time = max(declared_time(allocation), self.enough_time)

    def reset_to(self, refused: dict[Dimension, float]) -> None:
        self.refused = refused
        self.is_guessing = False
        self.revision += 1

    def restore(self, saved: SavedLimits, now: float) -> None:
        self.reset_to(dict(saved.refused))
        self.is_guessing = saved.is_guessing
        self.enough_time = math.inf if saved.enough_time is None else saved.enough_time
        self.start_expiring(now)

    def note_granted_time(self, seconds: float) -> None:
        if self.enough_time < seconds < self.refused.get(Dimension.TIME, math.inf) and not self.is_guessing:
            self.enough_time = seconds

    def start_expiring(self, now: float) -> None:
        """Call this when a smaller request has started or been rejected, since it may first pend for hours."""
        self._expires_at = min(self._expires_at, now + INFERENCE_LIFETIME)

    def expire(self, now: float) -> None:
        if now > self._expires_at:
            self.reset_to({})
            self.enough_time = 0.0
            self._expires_at = math.inf


def declared_time(allocation: Allocation) -> float:
    """Return the longest runtime that its jobs declare, which is 0 if they declare none."""
    return max((job_class.runtime or 0.0 for job_class in allocation.sized_for), default=math.inf)


def _reducible_amount(allocation: Allocation, dimension: Dimension) -> float:
    """Return the amount to stay below from now on, or infinity if the request cannot do with less."""
    if dimension is Dimension.PADDING:
        return 0.0
    if dimension is Dimension.WIDTH:
        return _reducible_width(allocation)
    if declared_time(allocation) < allocation.spec.walltime:
        return allocation.spec.walltime
    return math.inf


def _reducible_width(allocation: Allocation) -> float:
    nodeset = allocation.nodeset
    shapes = [job_class.shape for job_class in allocation.sized_for]
    if nodeset.whole_nodes or not shapes:
        return math.inf
    if nodeset.fixed_gpus:  # The GPUs cannot shrink, but fewer jobs ask for fewer CPUs and less memory.
        width = math.ceil(sum(nodeset.width(shape.largest) / shape.seats for shape in shapes))
    else:
        width = nodeset.width(allocation.spec.size)
    if width <= max(nodeset.width(shape.largest) for shape in shapes):
        return math.inf
    if allocation.spec.gpus:
        return width
    return width // 2 + 1  # CPUs are too many to give up one by one.
