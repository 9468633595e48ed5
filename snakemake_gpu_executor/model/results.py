"""How one start of a job ended, and the terms in which the pool decides what follows.

The agent reports a `Result`: facts and a cause. `pool/retries.py` turns that into a `Verdict`.

A *rerun* is another start of the same attempt, after an end that need not happen again.
Snakemake never hears of it, so it costs none of Snakemake's `retries`. A *retry* is Snakemake's next attempt.
"""

import enum
from typing import Literal

import msgspec

# A device is a node's name, and the id under which that node knows the GPU.
Device = tuple[str, str]

CANCELLED = "it was cancelled with `snakemake-gpu cancel`"


class FailureCause(enum.StrEnum):
    """Why a start did not succeed. The journal stores these values, so they must not change.

    To add a cause:
    1. Add it here.
    2. Return it, with the user's message, from `Assignment._diagnose` in `agent/assignment.py`.
       The facts are in `Exited` of `protocol/messages.py`. For a new one, have the supervisor fill a new field.
    3. Give it a row in `RESPONSES` of `pool/retries.py`, and a line in `_needs` if the next start must differ.
       Unless it counts as its allocation's, add it to `_CAUSES_FOR_USERS` below.
    4. Add the value to docs/contributing/formats.md, its effect to reliability.md there,
       and a case to tests/unit/test_retries.py.
    5. Raise `PROTOCOL`, as tests/unit/test_protocol.py will ask.
    """

    ERROR = "error"  # The job failed, and nothing shows a more precise cause.
    MAIN_MEMORY = "main_memory"  # The job was killed for using more than its own memory, or died for want of more.
    TIME = "time"  # The job overran its runtime.

    # These four are read from the job's log.
    GPU_MEMORY = "gpu_memory"
    GPU_REFUSED = "gpu_refused"  # The GPU admitted no further process.
    GPU_FAULT = "gpu_fault"  # Under MPS, a fault of one job ends all jobs on the GPU.
    HARDWARE = "hardware"  # The job's GPU is broken. This also stands for a node that failed at the job's last start.

    SUSPECT_RESULT = "suspect_result"  # A sharer exited with 0, but may have another result on a GPU of its own.

    NEIGHBOUR_MEMORY = "neighbour_memory"  # The job was killed for another job's use of memory.
    ALLOCATION_LOST = "allocation_lost"  # The allocation ended, is ending, or can start no further step.
    ALLOCATION_CANCELLED = "allocation_cancelled"  # It was packed, and may have been ended for that.
    STOPPED = "stopped"  # `snakemake-gpu cancel` or `resume` had the job killed.
    NOT_STARTED = "not_started"
    NO_STEP = "no_step"  # The job did not start, since its step kept failing to.


# Users are told these few causes. Any failure that is not listed is the allocation's.
_CAUSES_FOR_USERS = {
    FailureCause.ERROR: "own_error",
    FailureCause.MAIN_MEMORY: "main_memory",
    FailureCause.NEIGHBOUR_MEMORY: "main_memory",
    FailureCause.GPU_MEMORY: "gpu_memory",
    FailureCause.TIME: "time",
    FailureCause.HARDWARE: "node_or_gpu",
    FailureCause.GPU_REFUSED: "node_or_gpu",
    FailureCause.GPU_FAULT: "node_or_gpu",
    FailureCause.SUSPECT_RESULT: "gpu_memory",
}
CAUSES_IN_WORDS = {
    "own_error": "own error",
    "main_memory": "main memory",
    "gpu_memory": "GPU memory",
    "time": "time",
    "node_or_gpu": "node or GPU",
    "allocation": "allocation",
    "cancelled": "cancelled",
}


def cause_for_users(failure: str, message: str) -> str | None:
    """Return a key of `CAUSES_IN_WORDS`, or None for a journal of a release that has other causes or none."""
    if message == CANCELLED:
        return "cancelled"
    if failure not in set(FailureCause):
        return None
    return _CAUSES_FOR_USERS.get(FailureCause(failure), "allocation")


class ProcessUse(enum.StrEnum):
    """Which process a resident job has had. The journal stores these values."""

    COLD = "cold"  # The process was new.
    WARM = "warm"  # The process had served an earlier job.


class Result(msgspec.Struct, frozen=True, omit_defaults=True):
    """How a start ended. An agent reports a result only when the job's processes are gone or idle."""

    cause: FailureCause | None  # None means success.
    seconds: float = 0.0
    message: str = ""  # The user reads this, as in "Failed on node1: MESSAGE."
    devices: tuple[Device, ...] = ()
    parked: bool = False  # The agent keeps the job's step, so that no other job gets its suspect GPU.
    usage: dict[str, int | float] = msgspec.field(default_factory=dict)
    outputs: dict[str, float] = msgspec.field(default_factory=dict)  # Each path has its mtime on the job's node.
    launched_tasks: int | None = None  # This is None unless the job's command was to start its tasks.
    card_mb: int | None = None  # The memory of the job's GPUs, where that is known.
    process: ProcessUse | None = None  # This is None unless the job is resident.
    keeps_process: bool = False  # The job's process now waits in its step for the rule's next job.

    @property
    def succeeded(self) -> bool:
        return self.cause is None


class Outcome(enum.StrEnum):
    """How a start counts. The journal stores these values."""

    SUCCEEDED = "succeeded"
    FAILED = "failed"
    INTERRUPTED = "interrupted"  # The job ended through no fault of its own.
    UNSTARTED = "unstarted"


class Need(enum.StrEnum):
    """What a job's later starts must have, so that they do not end the same way. The journal stores these values."""

    # The job keeps its own id and scratch folders, so it sees the same as in its earlier starts.
    OWN_ALLOCATION = "own_allocation"
    OWN_GPU = "own_gpu"
    FULL_TIME = "full_time"
    NO_MPS = "no_mps"  # The job shares its GPU by taking turns, so that no neighbour's fault can end it.
    FIRST_CARDS = "first_cards"  # The job runs only on the kinds of GPU that its first place has.
    NEW_PROCESS = "new_process"  # A resident job gets a process that has served no other.


class Retries(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a job's earlier starts leave for its next one."""

    reruns: int = 0
    needs: tuple[Need, ...] = ()
    worked: float = 0.0  # A job that resumes from checkpoints has run for these seconds.
    # The largest amounts that were too little for the job, by the names in `model/quantities.py`.
    lacked: dict[str, int] = msgspec.field(default_factory=dict)

    def for_next_attempt(self) -> "Retries":
        """Return what still holds when Snakemake makes another attempt, which has all its reruns again."""
        lasting = (Need.OWN_GPU, Need.NO_MPS, Need.NEW_PROCESS)
        return Retries(needs=tuple(need for need in self.needs if need in lasting), lacked=self.lacked)


class RetryPolicy(msgspec.Struct, frozen=True, omit_defaults=True):
    """All that the verdict on one start depends on, besides its result.

    The pool fixes the policy at the start, and it travels in the order to the agent.
    So recovery finds it in the mailbox, and reaches the verdict that the pool would have.
    """

    max_reruns: int
    earlier: Retries = msgspec.field(default_factory=Retries)
    retry_on: tuple[FailureCause, ...] = ()  # These failures may come from sharing a GPU, and so earn a rerun.
    quantities: dict[str, int] = msgspec.field(default_factory=dict)  # The start has these, as in `Retries.lacked`.
    has_whole_gpus: bool = True
    on_other_cards: bool = False  # The GPUs may be slower or smaller than those of the job's first place.
    # These two are for a job that resumes from checkpoints. A start that lasts `min_headway` seconds uses up no
    # rerun, until the starts together have had `max_work` seconds.
    min_headway: float = 0.0
    max_work: float = 0.0

    @property
    def is_last_start(self) -> bool:
        return self.earlier.reruns >= self.max_reruns


class Verdict(msgspec.Struct, frozen=True):
    """What follows the end of a start."""

    state: Literal["succeeded", "failed", "waiting"]  # A job that is "waiting" starts again.
    outcome: Outcome
    result: Result  # The message now also says what the pool knows.
    retries: Retries
