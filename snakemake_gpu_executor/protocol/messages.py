"""The messages between the controller, its agents, their workers, the jobs' supervisors and their tasks.

The records of private files, such as `AgentConfig`, also derive from `Message`, beside the code that reads them.

Messages are private to a release, so raise `PROTOCOL` with any change here. The exceptions are
`Release`, `Fence` and `Superseded`. `snakemake-gpu cancel` sends those to the runs of every
release, so their form must stay.
"""

import enum
import math

import msgspec

from snakemake_gpu_executor.model.results import Device, FailureCause, Need, ProcessUse, Result, RetryPolicy
from snakemake_gpu_executor.model.scheduling import Grant
from snakemake_gpu_executor.model.shapes import Layout

# The controller and each agent send each other a sign of life at this interval.
BEAT_INTERVAL = 5.0

# So do the two ends of an exec session, and each gives up after this much silence.
EXEC_BEAT_INTERVAL = 0.5
EXEC_TIMEOUT = 30.0

# The user is warned if a message and its answer take longer than these seconds.
SLOW_ROUND_TRIP = 5.0
WHY_SLOW = (
    "The shared file system shows writes late, most often because a FUSE mount caches attributes, and every job will "
    "start and end that much later. Mount it with attr_timeout=0 and no cache of its own, or work on another."
)


class Message(msgspec.Struct, frozen=True, tag_field="type", tag=str.lower, omit_defaults=True):
    pass


class Beat(Message, frozen=True):
    """A sign of life."""


def start_id(run: str, job: str, count: int) -> str:
    """Name one start of a job. A job may start twice in one allocation, so its key alone would not do."""
    return f"{run}-{job}-{count}"


def start_count(start: str) -> int:
    """Return the count in a `start_id`, or 0 if the id is damaged."""
    count = start.rpartition("-")[2]
    return int(count) if count.isdecimal() else 0


# From the controller to an agent


class Command(msgspec.Struct, frozen=True):
    """How to run a job's own Snakemake. The command may hold secrets, so it is in no journal or recording."""

    arguments: tuple[str, ...]
    directory: str  # Snakemake starts here, which is before any `workdir:`.
    precommand: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    timeout: float  # Files written on another host get these seconds to become visible.
    library_threads: int = 0  # OpenMP and its like get these, where the rule gives CPUs but no `threads`.
    is_solo: bool = False  # The allocation has no other job, so what is named after it is the job's own.
    needs_real_id: bool = False  # The job's launcher does not go through our wrappers.
    logs: tuple[str, ...] = ()  # These are the rule's own, and may say why it failed.
    chooses_container_gpus: bool = False  # An option of the user's gives the container its GPUs.
    is_resident: bool = False
    # This start has other amounts than the rule gives, so these resources are multiplied, each by its factor.
    resource_factors: dict[str, float] = msgspec.field(default_factory=dict)


class Memory(msgspec.Struct, frozen=True):
    """A job's own memory on each node, which matters where several jobs share a step or a limit."""

    mb: int = 0  # This is 0 if the site does not count memory.
    is_declared: bool = False


class GpuShare(msgspec.Struct, frozen=True, omit_defaults=True):
    """How to treat a job that shares a GPU, or may come to."""

    mb: int | None = None  # This excludes its CUDA context, and is None where only a fraction is known.
    is_measured: bool = False  # Its use of the GPU is to be measured, so frameworks must not take memory ahead.
    limits_torch: bool = True
    uses_mps: bool = True  # This matters only with --gpu-mps.
    # A success is suspect if the peak of the job's GPU memory lies outside these bounds.
    min_mb: int = 0
    max_mb: int | None = None
    checks_logs: bool = False  # A success is also suspect if a log shows a lack of GPU memory.


class Origins(msgspec.Struct, frozen=True):
    """Where the folders in an allocation's environment came from. Any that is not listed came from the site.

    Each entry is the digest of a variable and its value.
    """

    users: tuple[str, ...] = ()
    # These were set by --gpu-setup, or were there before Snakemake started inside the allocation.
    unclear: tuple[str, ...] = ()
    submitted_at: float = math.inf  # This Unix time is not known for an allocation that we did not request.
    agent_started_at: float = 0.0


class RunJob(Message, frozen=True):
    """The order to start a job. An agent carries out each `id` once, however often it arrives."""

    job: str
    id: str  # See `start_id`.
    rule: str
    share: int  # Jobs with the same number share a step.
    layout: Layout
    command: Command
    log: str
    runtime: float | None = None
    warning: tuple[str, float] | None = None  # This is a signal, and how many seconds before the end to send it.
    suspects: tuple[str, ...] = ()  # If the job fails on one of these devices, the agent parks its step.
    memory: Memory = Memory()
    session: int = 1
    gpu: GpuShare = GpuShare()
    number: int = 0  # This is the job's own job id.
    retry_policy: RetryPolicy = RetryPolicy(max_reruns=0)
    # The agent fills these in.
    origins: Origins = Origins()
    allocation_seconds_left: float = math.inf

    def can_use_process_of(self, earlier: "RunJob") -> bool:
        """Return whether the resident process that an earlier job has left in this step suits this one."""
        if not self.command.is_resident or Need.NEW_PROCESS in self.retry_policy.earlier.needs:
            return False
        # A library reads its limits once.
        sizes = [(job.layout, job.memory, job.gpu.mb, job.gpu.uses_mps) for job in (self, earlier)]
        return self.rule == earlier.rule and sizes[0] == sizes[1]


class Ping(Message, frozen=True):
    """Answer with `Pong`, so that the mailbox's round trip can be timed."""


class Release(Message, frozen=True):
    """Kill any jobs, and exit."""


class Fence(Message, frozen=True):
    """Kill every job. This goes to a file of its own, which every supervisor reads."""


class Kill(Message, frozen=True):
    job: str
    launch: str | None = None  # With this, only the tasks of that launch are killed.


class Repeat(Message, frozen=True):
    """A line of the mailbox was damaged. Say hello again, and repeat all that was said of these starts."""

    starts: tuple[str, ...]


class Superseded(Message, frozen=True):
    """Whoever held the run before was taken for dead. That process must exit, and its later orders do not count."""

    session: int


class Linger(Message, frozen=True):
    """Wait so long for the next run, without signs of life."""

    seconds: float


class HandOver(Message, frozen=True):
    """The next run takes the allocation. Become the script in that folder."""

    folder: str


class Changes(Message, frozen=True):
    """How the next run's environment differs. This goes to a file of its own, which the agent removes."""

    variables: dict[str, str]
    removed: tuple[str, ...]
    umask: int


ToAgent = RunJob | Kill | Ping | Release | Repeat | Linger | HandOver | Superseded | Beat


# From a command or a job to the controller or an agent, and back


class CancelJob(Message, frozen=True):
    members: tuple[str, ...]  # These digests name the job in every session, which its key does not.


class Exec(Message, frozen=True):
    """Run a command beside a job, for `snakemake-gpu exec`."""

    job: str
    folder: str  # This lies within the allocation's folder.
    command: tuple[str, ...]
    launch: str | None = None  # The first task of this launch is to run it.


class SelfCancel(Message, frozen=True):
    """The job has called the scheduler's cancel command on its own id."""

    job: str
    start: int  # This is the order's `number`, since the job may have started again meanwhile.
    signal: str | None = None  # With a signal, the job is sent that and not ended.


class Left(Message, frozen=True):
    """The command of an exec session has exited."""

    code: int
    written: tuple[int, int]  # The caller waits for so many bytes of output and of errors.


ToRun = CancelJob | Superseded
FromUser = Kill | Exec | SelfCancel


# From an agent to the controller


class Hello(Message, frozen=True):
    grant: Grant


class Pong(Message, frozen=True):
    pass


class Garbled(Message, frozen=True):
    """A line of the mailbox was damaged. Repeat the orders that are still open."""


class Started(Message, frozen=True):
    job: str
    devices: tuple[Device, ...] = ()
    step: str = ""
    start: str = ""  # The agent fills in the order's `id`.


class Ended(Message, frozen=True):
    job: str
    result: Result
    start: str = ""  # This is the order's `id`.


SCHEDULER_ENDS_IT = "the scheduler is ending it"
NEXT_RUN_TAKES_IT = "the next run takes it over"


class Leaving(Message, frozen=True):
    """The agent starts no further job, and exits when its jobs have ended."""

    why: str


class Remark(Message, frozen=True):
    """A warning for the user, who is shown each text once."""

    text: str


# The pool hears only the news. The controller deals with the rest.
News = Hello | Started | Ended | Leaving | Remark
FromAgent = News | Pong | Garbled | Beat


# From an agent to a worker, which passes them on to a supervisor, and that to the job's tasks


class Warn(Message, frozen=True):
    """Send the job this signal."""

    job: str
    signal: str


class Terminate(Message, frozen=True):
    """Send the job TERM, and give it time to act on that."""

    job: str
    launch: str | None = None


Order = Warn | Terminate | Kill
ToJob = Order | Exec
ToWorker = RunJob | ToJob


# From a supervisor by way of its worker, or from the worker, to the agent


class Ready(Message, frozen=True):
    """The worker has started, and takes jobs."""


class Signalled(Message, frozen=True):
    """The scheduler is ending the worker's step."""


class Blame(enum.Enum):
    """Whose lack of memory got a job killed."""

    OWN = "own"
    NEIGHBOUR = "neighbour"
    MACHINE = "machine"  # No limit of the site's was reached.


class Exited(Message, frozen=True):
    """The facts of a job's end, from which the agent works out the cause."""

    job: str
    # This is the exit code of the rule's command, or minus its signal. The job's Snakemake exits with 1 after any
    # failure, so the supervisor reads the code from the log. A `run:` block that raises has only that 1.
    code: int
    seconds: float
    devices: tuple[Device, ...]
    was_ended: bool  # The job was ended from outside while it ran.
    allocation_is_ending: bool  # The scheduler said so when the supervisor asked.
    out_of_memory: Blame | None
    usage: dict[str, int | float]
    outputs: dict[str, float]
    launched_tasks: int | None
    is_out_of_steps: bool = False  # The allocation may start no further step, so the job's tasks could not start.
    left_mb: int = 0  # The job left so much in shared memory, which still counts against the allocation.
    logged_cause: FailureCause | None = None  # The job failed, and its logs or those of MPS show this cause.
    logged_gpu_shortage: bool = False  # The job succeeded, but its logs show that it ran out of GPU memory on the way.
    logged_id: str | None = None  # The job failed, and a log has its own job id.
    fixed_paths: tuple[str, ...] = ()  # The job left these in a /tmp or /dev/shm that only this allocation has.
    unkillable: str | None = None  # This names the job's processes that could not be killed.
    process: ProcessUse | None = None  # These two are as in `Result`.
    keeps_process: bool = False


class Crashed(Message, frozen=True):
    """The job's supervisor died."""

    job: str
    unkillable: str | None = None  # As in `Exited`.


FromSupervisor = Started | Exited | Remark
FromWorker = FromSupervisor | Ready | Signalled | Crashed


# To the programs that a job starts, in their environment, and back from each task in a file

SHARE = "SNAKEMAKE_GPU_SHARE"


class Cleanup(enum.Enum):
    """What becomes of the folder that a job gets inside one of its allocation's, at the job's end."""

    REMOVED = "removed"
    KEPT = "kept"  # The site may not mean to clear it away, so it is removed only if it is empty.


class JobIds(msgspec.Struct, frozen=True):
    scheduler: str
    own: str  # For a job that keeps the real id, this is the allocation's.
    allocation: str
    step: str = ""  # This step holds the job's share, where there is one.


class JobShare(Message, frozen=True):
    """What `snakemake-gpu launch`, tasks and the wrappers of the scheduler's commands know of their job."""

    job: str
    number: int
    layout: Layout
    allocation: str  # This is the allocation's folder.
    tasks: str | None  # This is the tasks' folder, or None if the job is its own one task.
    memory: Memory
    ids: JobIds | None  # This is None outside of any scheduler.
    is_solo: bool
    has_container_gpus: bool  # Containers get the job's GPUs with no option from the user.
    started_at: float  # This is Unix time.
    ends_at: float  # The job's runtime or its allocation ends then.
    allocation_ends_at: float
    origins: Origins  # This lacks the digests, which only the supervisor needs.
    tmpdir: str  # A plain job would have this one.
    scratch: dict[str, Cleanup]  # These variables name the allocation's scratch folders.
    # Each variable that a plain job would not pass on like this has the digest of ours, and the plain value.
    replaced: dict[str, tuple[str, str | None]] = msgspec.field(default_factory=dict)


class Dependent(Message, frozen=True):
    """A job of the scheduler's that waits for one of ours, which has submitted it."""

    job_id: str
    dependency: str  # This stands as the submitter wrote it.


class Launch(Message, frozen=True):
    """What the tasks of one `snakemake-gpu launch` are to run, and where they meet."""

    name: str
    command: tuple[str, ...]
    port: int
    master: str
    directory: str
    folders: tuple[str, ...]  # These are digests of the folders in the caller's environment.


class TaskStarted(Message, frozen=True):
    devices: tuple[Device, ...]


class TaskExited(Message, frozen=True):
    code: int
    was_ended: bool
    out_of_memory: Blame | None
    left_mb: int
    launch: str
    node: str
    usage: dict[str, int | float]
    unkillable: str | None = None  # As in `Exited`.


FromTask = TaskStarted | TaskExited
