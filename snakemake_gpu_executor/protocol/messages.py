"""Every message between a run, its agents, their workers, the jobs' supervisors and their tasks."""

import enum
import math

import msgspec

from snakemake_gpu_executor.model.job import Device, FailureCause, Result
from snakemake_gpu_executor.model.layout import Layout
from snakemake_gpu_executor.model.scheduling import Grant

BEAT_INTERVAL = 5.0  # seconds between signs of life, in both directions
EXEC_BEAT_INTERVAL, EXEC_TIMEOUT = 0.5, 30.0  # the same for `snakemake-gpu exec`, and for how long they may be missing
SLOW_ROUND_TRIP = 5.0
WHY_SLOW = (
    "The shared file system shows writes late, most often because a FUSE mount caches attributes, and every job will "
    "start and end that much later. Mount it with attr_timeout=0 and no cache of its own, or work on another."
)


class Message(msgspec.Struct, frozen=True, tag_field="type", tag=str.lower, omit_defaults=True):
    pass


class Beat(Message, frozen=True):
    pass


# From the run to an agent. `Release` and `Fence` also go to agents of other releases, so their form must stay.


class Command(msgspec.Struct, frozen=True):
    """How to run a job's own Snakemake. It may hold secrets, so it is in no journal or recording."""

    arguments: tuple[str, ...]
    directory: str  # where Snakemake starts, which is before any `workdir:`
    precommand: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    timeout: float  # for files to become visible
    library_threads: int = 0  # for OpenMP and its like, where the rule gives CPUs but no `threads`
    is_alone: bool = False  # in its allocation, so what is named after that is the job's own
    needs_real_id: bool = False  # because its launcher goes past our wrappers
    logs: tuple[str, ...] = ()  # the rule's own, which may say why it failed
    chooses_container_gpus: bool = False  # by an option of the user's


class Memory(msgspec.Struct, frozen=True):
    """A job's own on each node, where several share a step or a limit. 0 if the site does not count it."""

    mb: int = 0
    is_declared: bool = False


class GpuShare(msgspec.Struct, frozen=True, omit_defaults=True):
    """How a job that shares a GPU, or may come to, is treated."""

    mb: int | None = None  # besides its CUDA context. None where only its fraction is known
    is_measured: bool = False
    excused: tuple[FailureCause, ...] = ()  # failures after which it runs again, with more
    limits_torch: bool = True


class Origins(msgspec.Struct, frozen=True):
    """Where the folders in an allocation's environment came from. Any that is not listed came from the site.

    Each entry is the digest of a variable and its value.
    """

    users: tuple[str, ...] = ()
    # These were set by --gpu-setup, or were there before Snakemake started inside the allocation.
    unclear: tuple[str, ...] = ()
    submitted_at: float = math.inf  # Unix time, which is not known for an allocation that we did not request
    agent_started_at: float = 0.0


class RunJob(Message, frozen=True):
    job: str
    id: str  # of this start
    rule: str
    share: int  # jobs with the same number share a step
    layout: Layout
    command: Command
    log: str
    runtime: float | None = None
    warning: tuple[str, float] | None = None  # a signal, and how many seconds before the end
    suspects: tuple[str, ...] = ()  # if the job fails on one of these devices, park its step
    memory: Memory = Memory()
    session: int = 1
    gpu: GpuShare = GpuShare()
    number: int = 0  # its own job id
    # The agent fills these in.
    origins: Origins = Origins()
    allocation_seconds_left: float = math.inf


class Ping(Message, frozen=True):
    pass


class Release(Message, frozen=True):
    pass


class Fence(Message, frozen=True):
    """In a file of its own, which every supervisor reads."""


class Kill(Message, frozen=True):
    job: str
    launch: str | None = None  # for the tasks of that launch alone


class Superseded(Message, frozen=True):
    """Whoever held the run before was taken for dead. It goes to that process too, and its later jobs do not count."""

    session: int


class Linger(Message, frozen=True):
    """Wait so long for a further word."""

    seconds: float


class HandOver(Message, frozen=True):
    """From the next run: become the script in that folder."""

    folder: str


class Changes(Message, frozen=True):
    """How the next run's environment differs. In a file of its own, which the agent removes."""

    variables: dict[str, str]
    removed: tuple[str, ...]
    umask: int


ToAgent = RunJob | Kill | Ping | Release | Linger | HandOver | Superseded | Beat


# From a command to a run or an agent, and back


class CancelJob(Message, frozen=True):
    members: tuple[str, ...]


class Exec(Message, frozen=True):
    job: str
    folder: str  # within the allocation's
    command: tuple[str, ...]
    launch: str | None = None  # whose first task is to run it


class SelfCancel(Message, frozen=True):
    """The job has called the scheduler's cancel command on its own id."""

    job: str
    start: int  # its number, since the job may have started again meanwhile
    signal: str | None = None  # to send in place of ending the job


class Left(Message, frozen=True):
    code: int
    written: tuple[int, int]  # bytes of output and of errors


ToRun = CancelJob | Superseded
FromUser = Kill | Exec | SelfCancel


# From an agent to the run


class Hello(Message, frozen=True):
    grant: Grant


class Pong(Message, frozen=True):
    pass


class Started(Message, frozen=True):
    job: str
    devices: tuple[Device, ...] = ()
    step: str = ""


class Ended(Message, frozen=True):
    job: str
    result: Result


SCHEDULER_ENDS_IT = "the scheduler is ending it"
NEXT_RUN_TAKES_IT = "the next run takes it over"


class Leaving(Message, frozen=True):
    why: str


class Remark(Message, frozen=True):
    """A warning for the user, who is shown each text once."""

    text: str


News = Hello | Started | Ended | Leaving | Remark
FromAgent = News | Pong | Beat


# From an agent to a worker, which passes them on to a supervisor, and that to the job's tasks


class Warn(Message, frozen=True):
    job: str
    signal: str


class Terminate(Message, frozen=True):
    job: str
    launch: str | None = None


Order = Warn | Terminate | Kill
ToJob = Order | Exec
ToWorker = RunJob | ToJob


# From a supervisor by way of its worker, or from the worker, to the agent


class Ready(Message, frozen=True):
    pass


class Signalled(Message, frozen=True):
    """The scheduler is ending the worker's step."""


class Blame(enum.Enum):
    """Whose lack of memory got a job killed."""

    OWN = "own"
    NEIGHBOUR = "neighbour"
    MACHINE = "machine"  # no limit of the site's was reached


class Exited(Message, frozen=True):
    """The facts of a job's end, from which the agent draws its outcome."""

    job: str
    code: int
    seconds: float
    devices: tuple[Device, ...]
    was_ended: bool  # from outside, while it ran
    allocation_is_ending: bool  # which the scheduler told us only when asked
    out_of_memory: Blame | None
    usage: dict[str, int | float]
    outputs: dict[str, float]
    launched_tasks: int | None
    is_out_of_steps: bool = False  # the allocation, so the job's tasks could not start
    left_mb: int = 0  # in shared memory, which still counts against the allocation
    crowding: FailureCause | None = None
    logged_id: str | None = None  # its own id, if it failed and a log has that
    fixed_paths: tuple[str, ...] = ()  # that it left in a /tmp or /dev/shm which only this allocation has


class Crashed(Message, frozen=True):
    """The job's supervisor died."""

    job: str


FromSupervisor = Started | Exited | Remark
FromWorker = FromSupervisor | Ready | Signalled | Crashed


# To the programs that a job starts, in their environment, and back from each task in a file

SHARE = "SNAKEMAKE_GPU_SHARE"


class Cleanup(enum.Enum):
    """What becomes of the folder that a job gets inside one of its allocation's."""

    REMOVED = "removed"  # at the job's end
    KEPT = "kept"  # unless it is empty, since the site may not mean to clear it away


class JobIds(msgspec.Struct, frozen=True):
    scheduler: str
    own: str  # which is the allocation's for a job that keeps the real id
    allocation: str
    step: str = ""  # that holds the job's share, where there is one


class JobShare(Message, frozen=True):
    """What `snakemake-gpu launch`, tasks and the wrappers of the scheduler's commands know of their job."""

    job: str
    number: int
    layout: Layout
    allocation: str  # its folder
    tasks: str | None  # their folder, unless the job is its one task
    memory: Memory
    ids: JobIds | None  # None outside of any scheduler
    is_alone: bool
    has_container_gpus: bool  # with no option from the user
    started_at: float  # Unix time
    ends_at: float  # by its runtime or its allocation's end
    origins: Origins  # without the digests, which only the supervisor needs
    tmpdir: str  # as a plain job would have it
    scratch: dict[str, Cleanup]  # the variables that name the allocation's
    # For each variable that a plain job would not pass on like this: the digest of ours, and the plain value.
    replaced: dict[str, tuple[str, str | None]] = msgspec.field(default_factory=dict)


class Dependent(Message, frozen=True):
    """A job of the scheduler's that waits for one of ours, which has submitted it."""

    job_id: str
    dependency: str  # as the submitter wrote it


class Launch(Message, frozen=True):
    name: str
    command: tuple[str, ...]
    port: int
    master: str
    directory: str
    folders: tuple[str, ...]  # digests of those in the caller's environment


class TaskStarted(Message, frozen=True):
    devices: tuple[Device, ...]


class TaskExited(Message, frozen=True):
    code: int
    was_ended: bool
    out_of_memory: Blame | None
    left_mb: int


FromTask = TaskStarted | TaskExited
