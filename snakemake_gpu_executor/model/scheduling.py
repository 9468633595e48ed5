"""What is asked of a scheduler, and what it answers.

Each back end translates its scheduler's states and error texts into the enums here, and
the pool acts on those alone: on pending reasons in `pool/pending.py`, on phases in
`pool/polling.py`, and on refusals in `pool/submitting.py`.
"""

import enum
import math
from dataclasses import dataclass, replace

from snakemake_gpu_executor.model.cluster import UNLIMITED, Size
from snakemake_gpu_executor.model.limits import Limits, each
from snakemake_gpu_executor.model.request import SubmitOptions
from snakemake_gpu_executor.model.units import format_duration, plural


@dataclass(frozen=True)
class AllocationSpec:
    """One allocation to ask for. Every client renders this same description."""

    options: SubmitOptions
    nodes: int
    size: Size  # On each node.
    walltime: float  # Infinite to ask for no time, and take what the site gives.
    whole_nodes: bool = False

    @property
    def gpus(self) -> int:
        return self.nodes * self.size.gpus

    @property
    def total(self) -> Size:
        return self.size.times(self.nodes)

    def describe(self) -> str:
        """Return a text such as "1 node with 2 GPUs, 8 CPUs, 16000 MB for 2 h in gpu"."""
        amounts = []
        if self.size.gpus > 0:
            amounts.append(plural(self.size.gpus, "GPU"))
        amounts.append(plural(self.size.cpus, "CPU"))
        if 0 < self.size.mem_mb < UNLIMITED:
            amounts.append(f"{self.size.mem_mb} MB")
        text = f"{plural(self.nodes, 'node')} with {', '.join(amounts)} for {format_duration(self.walltime)}"
        if self.options.partition:
            text += f" in {self.options.partition}"
        return text


@dataclass(frozen=True)
class GrantedNode:
    """What an allocation has got of one node."""

    name: str
    size: Size
    gpu_model: str | None = None  # None unless all granted GPUs are known to be of one model.
    gpu_mb: int | None = None  # The memory of the smallest GPU, where the agent can tell.
    gpus_differ: bool = False  # The GPUs do not all have the same memory.


@dataclass(frozen=True)
class Grant:
    """What an allocation really holds, as its agent reports. This may be more than was asked for."""

    job_id: str
    nodes: tuple[GrantedNode, ...]
    seconds_left: float = math.inf


class Phase(enum.StrEnum):
    """An allocation's state, according to the scheduler."""

    PENDING = enum.auto()
    BOOTING = enum.auto()  # The allocation has its nodes, which are not ready yet.
    RUNNING = enum.auto()
    SUSPENDED = enum.auto()
    ENDING = enum.auto()  # The allocation's processes may still be alive.
    ENDED = enum.auto()


class PendingReason(enum.StrEnum):
    """Why an allocation is pending, and what the pool makes of that. `pool/pending.py` says how to add one."""

    # No reason is given, or one that holds for a request of any size. The pool waits.
    OTHER = enum.auto()

    # An administrator, the user or the scheduler has put the allocation on hold. The
    # pool waits, and does not take that time for a wait in the queue.
    ON_HOLD = enum.auto()

    # Other jobs have the nodes or come first, or the reason is not known. If this lasts and
    # our own allocations do not explain it, the queue counts as crowded. The planner then
    # expects wide and long requests to wait longer, and may replace those that are pending.
    BUSY = enum.auto()

    # A quota on resources, which a smaller request might pass. The pool infers how much
    # may run at once, and replaces a request that is wider. If the `Excess` is memory
    # or a budget, the pool first asks for less of that. A request that by itself
    # exceeds what the user may have at once is treated as NEVER.
    LIMIT = enum.auto()

    # A quota on running jobs, whatever their size. The pool takes the most allocations
    # that have run at once as the limit, and the planner makes new ones wider.
    JOB_LIMIT = enum.auto()

    # The allocation cannot start as requested. The pool cancels it and those like it,
    # and goes on as after `SubmitFailure.TOO_LARGE`.
    NEVER = enum.auto()


class Excess(enum.StrEnum):
    """What a request has too much of, and so what the next one gives up.

    The pool can give up three things: padding (CPUs and memory beyond what the jobs
    declare), time (down to what the jobs declare) and width (down to one job). When
    nothing that might help is left, the jobs fail with the scheduler's message.
    """

    # The scheduler's message leaves doubt. Padding, time and width go in turn, and the
    # pool keeps only the change that helped.
    UNCLEAR = enum.auto()

    # The wall time. The pool searches for the limit by halving.
    TIME = enum.auto()

    # The GPUs. Width goes.
    GPUS = enum.auto()

    # Memory, or a sum such as billing that memory may be part of. Padding goes, then width.
    MEMORY = enum.auto()

    # CPUs or nodes. Padding goes, then width.
    SIZE = enum.auto()

    # Size times time. Time goes, then width.
    BUDGET = enum.auto()

    # The request is too small, or not allowed at any size. Asking for less cannot help.
    NOTHING = enum.auto()


# A back end puts these words into the reason of an allocation that a node's failure has ended.
NODE_FAILED = "a node failed"


@dataclass(frozen=True)
class Status:
    """The scheduler's answer about one allocation."""

    job_id: str
    phase: Phase
    reason: str = ""  # Why it is pending or has ended, as shown to the user.
    pending_reason: PendingReason = PendingReason.OTHER
    taken_away: bool = False  # A person, a preemption or a failing node ended it.
    excess: Excess = Excess.UNCLEAR
    # Set if the site has moved the allocation to where other limits hold than we had read.
    limits: Limits | None = None
    # A person, a watchdog or a limit ended it, perhaps for what its jobs did together.
    was_cancelled: bool = False
    starts_in: float | None = None  # The scheduler expects a pending allocation to start in so many seconds.


class SubmitFailure(enum.StrEnum):
    """How a submission failed, and what the pool does next."""

    # The scheduler gave no clear answer, so the submission may have gone through. The
    # pool submits nothing else until queries find the allocation or keep missing it.
    UNSURE = enum.auto()

    # The user may submit no more jobs for now. The pool takes the number that it has
    # submitted as a limit, and tries again after a growing pause.
    QUEUE_FULL = enum.auto()

    # The account, the partition or an option is refused at any size. The node set's waiting
    # jobs fail, except those that have another place or that a running allocation can take.
    WRONG_OPTIONS = enum.auto()

    # A smaller request might be accepted. `Excess` says what the next one gives up.
    TOO_LARGE = enum.auto()

    # The site refuses this way of writing the request, and the back end will use
    # another from now on. The pool plans again at once.
    MISSPELLED = enum.auto()

    # The message is not recognised. It may be a passing fault, or a submit filter's own
    # text. The pool tries again, and goes on as for TOO_LARGE after a few seconds if it
    # can ask for less, or else after about a minute.
    UNKNOWN = enum.auto()


@dataclass(frozen=True)
class DefaultMemory:
    """The megabytes that an allocation gets at a site where it may not ask for any."""

    per_cpu: int | None = None
    per_node: int | None = None

    def bounding(self, limits: Limits) -> Limits:
        """Return the limits with a node's default as the most memory for one allocation.

        Jobs that would each get that default by themselves must not have to share it.
        """
        max_amounts = (math.inf, math.inf, self.per_node or math.inf)
        return replace(limits, job=each(min, limits.job, max_amounts))


@dataclass(frozen=True)
class Refusal:
    """A scheduler's answer to a submission that failed."""

    failure: SubmitFailure
    message: str  # The scheduler's message, as shown to the user.
    excess: Excess = Excess.UNCLEAR
    # Set with MISSPELLED if from now on allocations can have no other memory than this.
    default_memory: DefaultMemory | None = None
