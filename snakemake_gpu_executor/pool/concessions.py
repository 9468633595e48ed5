"""What refusals have shown of a site's unpublished limits on one allocation."""

import enum
import math
from dataclasses import dataclass, field

from snakemake_gpu_executor.model.allocation import Allocation
from snakemake_gpu_executor.model.scheduling import Excess

# Sites choose round limits, so the search is among these.
ROUND_TIMES = (
    *(60.0 * minutes for minutes in (1, 2, 5, 10, 15, 20, 30, 45)),
    *(3600.0 * hours for hours in (1, 2, 3, 4, 6, 8, 10, 12, 16, 20, 24, 36, 48, 72, 96, 120, 168, 336)),
)


class Concession(enum.Enum):
    MEMORY = "only the CPUs and memory that its jobs declare"
    TIME = "less time"
    WIDTH = "room for fewer jobs"


_MEMORY, _TIME, _WIDTH = Concession
# Width comes last where the cause is unclear, since only it has to be given up step by step.
_ORDERS = {
    Excess.UNCLEAR: (_MEMORY, _TIME, _WIDTH),
    Excess.TIME: (_TIME,),
    Excess.GPUS: (_WIDTH,),
    Excess.MEMORY: (_MEMORY, _WIDTH),
    Excess.SIZE: (_MEMORY, _WIDTH),
    Excess.BUDGET: (_TIME, _WIDTH),
    Excess.NOTHING: (),
}


@dataclass
class InferredLimits:
    refused: dict[Concession, float] = field(default_factory=dict)  # the least of each that was too much
    enough_time: float = 0.0  # which was granted, or which jobs need anyway
    is_guessing: bool = False  # at the cause, or at a budget, so requests stay at what their jobs declare
    revision: int = 0
    end: float = math.inf

    @property
    def is_tight(self) -> bool:
        return _MEMORY in self.refused

    def next(self, allocation: Allocation, excess: Excess) -> tuple[Concession, float] | None:
        """What the request could do without, and how much of it was too much."""
        spec, nodeset = allocation.spec, allocation.nodeset
        shapes = [job_class.shape for job_class in allocation.sized_for]
        # Where the GPUs are fixed, fewer jobs still ask for fewer CPUs and less memory.
        own = sum(nodeset.width(shape.largest) / shape.seats for shape in shapes)
        width = math.ceil(own) if nodeset.fixed_gpus else nodeset.width(spec.size)
        is_wide = width > max((nodeset.width(shape.largest) for shape in shapes), default=width)
        can_go = {
            _MEMORY: 0.0,
            _TIME: spec.walltime if declared_time(allocation) < spec.walltime else math.inf,
            # CPUs are too many to give up one by one.
            _WIDTH: (width if spec.gpus else width // 2 + 1) if is_wide and not nodeset.whole_nodes else math.inf,
        }
        return next(((c, can_go[c]) for c in _ORDERS[excess] if can_go[c] < self.refused.get(c, math.inf)), None)

    def make(self, concession: Concession, refused: float, allocation: Allocation, excess: Excess) -> None:
        self.refused[concession], self.end = refused, math.inf
        self.revision += 1
        if concession is _TIME:
            self.is_guessing = excess is not Excess.TIME
            is_known = self.enough_time < refused and not self.is_guessing
            self.enough_time = max(declared_time(allocation), self.enough_time * is_known)

    def restore(self, refused: dict[Concession, float]) -> None:
        self.refused, self.is_guessing = refused, False
        self.revision += 1

    def note_start(self, walltime: float) -> None:
        if self.enough_time < walltime < self.refused.get(_TIME, math.inf) and not self.is_guessing:
            self.enough_time = walltime

    @property
    def widest(self) -> float:
        return self.refused.get(_WIDTH, math.inf) - 1

    @property
    def longest(self) -> float:
        """Half way between what is enough and what was too much."""
        if not (too_long := self.refused.get(_TIME)):
            return math.inf
        untried = [time for time in ROUND_TIMES if self.enough_time < time < too_long and not self.is_guessing]
        return untried[len(untried) // 2] if untried else self.enough_time


def declared_time(allocation: Allocation) -> float:
    return max((job_class.runtime or 0.0 for job_class in allocation.sized_for), default=math.inf)
