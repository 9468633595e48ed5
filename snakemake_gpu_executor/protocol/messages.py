"""Every message between a run, its agents, their workers, the jobs' supervisors and their tasks."""

import enum

import msgspec

from snakemake_gpu_executor.model.job import Crowding, Device, Result
from snakemake_gpu_executor.model.layout import Layout
from snakemake_gpu_executor.model.scheduling import Grant

BEAT = 5.0  # seconds between signs of life, in both directions
VISIT_BEAT, VISIT_SILENCE = 0.5, 30.0  # the same for `snakemake-gpu exec`, and for how long they may be missing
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
    patience: float  # for files to become visible
    library_threads: int = 0  # for OpenMP and its like, where the rule gives CPUs but no `threads`
    is_alone: bool = False  # in its allocation, so what is named after that is the job's own


class Memory(msgspec.Struct, frozen=True):
    """A job's own on each node, where several share a step or a limit. 0 if the site does not count it."""

    mb: int = 0
    is_declared: bool = False


class GpuShare(msgspec.Struct, frozen=True, omit_defaults=True):
    """How a job that shares a GPU, or may come to, is treated."""

    mb: int | None = None  # besides its CUDA context. None where only its fraction is known
    is_measured: bool = False
    excused: tuple[Crowding, ...] = ()  # failures after which it runs again, with more
    logs: tuple[str, ...] = ()  # the rule's own, which may say why it failed
    limits_torch: bool = True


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


class Left(Message, frozen=True):
    code: int
    written: tuple[int, int]  # bytes of output and of errors


ToRun = CancelJob | Superseded
FromUser = Kill | Exec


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
    crowding: Crowding | None = None


class Crashed(Message, frozen=True):
    """The job's supervisor died."""

    job: str


FromSupervisor = Started | Exited | Remark
FromWorker = FromSupervisor | Ready | Signalled | Crashed


# To `snakemake-gpu launch` and its tasks, in their environment, and back from each task in a file


class JobShare(Message, frozen=True):
    job: str
    layout: Layout
    allocation: str  # its folder
    tasks: str | None  # their folder, unless the job is its one task
    memory: Memory


class Launch(Message, frozen=True):
    name: str
    command: tuple[str, ...]
    port: int
    master: str
    directory: str


class TaskStarted(Message, frozen=True):
    devices: tuple[Device, ...]


class TaskExited(Message, frozen=True):
    code: int
    was_ended: bool
    out_of_memory: Blame | None
    left_mb: int


FromTask = TaskStarted | TaskExited
