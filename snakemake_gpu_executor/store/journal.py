"""The journal's entries and their writer.

docs/contributing/formats.md describes the format, which every later release must read.
A new field needs a default, and goes last. Readers skip the fields and events that they do not know.
"""

import math
import threading
import time
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from snakemake_gpu_executor.model.results import Device, Outcome, Verdict
from snakemake_gpu_executor.model.scheduling import Grant
from snakemake_gpu_executor.protocol import jsonl

FORMAT = 1

# A time, duration or amount that readers compute with. The bounds make a line with NaN, infinity or an impossible date
# a damaged line, which is skipped.
Bounded = Annotated[float, msgspec.Meta(gt=-1e11, lt=1e11)]


def _event_name(class_name: str) -> str:
    return class_name.removesuffix("Entry").lower()


def _now() -> float:
    return round(time.time(), 3)


class BaseEntry(msgspec.Struct, frozen=True, kw_only=True, tag_field="event", tag=_event_name):
    time: Bounded = msgspec.field(default_factory=_now)  # Unix seconds on the writer's host.


# The run


class RunEntry(BaseEntry, frozen=True):
    """The journal's first line, which is also called its header."""

    backend: str
    embedded: bool  # Nothing is submitted.
    host: str
    pid: int
    process_started: float
    keep_logs: object  # A truth value, which the first release stored as a program gave it.
    directory: str = ""  # The working directory, in which the run's agents have their mailboxes.
    format: int = FORMAT
    pid_space: str = ""  # Empty if it is not known.


class ResumedEntry(BaseEntry, frozen=True):
    """Another Snakemake goes on with the run. Jobs that waited are handed over anew."""

    session: int
    host: str
    pid: int
    process_started: float
    pid_space: str = ""


class QueueEntry(BaseEntry, frozen=True):
    """How long an allocation waited in its queue, and the user's limits there. A limit of None means no limit."""

    for_gpus: bool
    wait: Bounded | None  # None if the run's own allocations or a hold caused the wait.
    max_gpus: float | None = msgspec.field(name="most_gpus")
    max_jobs: float | None = msgspec.field(name="most_jobs")


class ForecastEntry(BaseEntry, frozen=True):
    """When the run is expected to end, in Unix seconds."""

    earliest: Bounded
    latest: Bounded
    is_partial: bool  # Further jobs are not known yet, or are too far ahead.


class DagEntry(BaseEntry, frozen=True):
    """How many jobs of each rule Snakemake has yet to conclude, earlier rules first. Each entry replaces the last."""

    jobs: dict[str, int]
    is_partial: bool  # A checkpoint may add further jobs.


class WaitReasonEntry(BaseEntry, frozen=True, tag="holdup"):
    text: str  # Why jobs wait.


class RoundTripEntry(BaseEntry, frozen=True, tag="round_trip"):
    seconds: Bounded  # For a message to an agent and its answer.


class LearnedEntry(BaseEntry, frozen=True):
    """What the run has found out about the site, for a resume to go on with. Each entry replaces the one before."""

    avoided_nodes: dict[str, float]  # With the Unix time until which each is avoided.
    limits: list[dict[str, Any]]  # Inferred limits. Readers pass them on, and a resume ignores what it cannot use.


class FinishedEntry(BaseEntry, frozen=True):
    holds_lock: bool = False  # Snakemake has yet to run its last hook and unlock the directory.


class UnlockedEntry(BaseEntry, frozen=True):
    """Snakemake has unlocked the directory, after a `FinishedEntry` with `holds_lock`."""


# Allocations. The field `allocation` is the run's own number for one, and `job_id` is the scheduler's.


class RequestedEntry(BaseEntry, frozen=True):
    """An allocation is about to be submitted. If the run dies before it has the job id, the name finds the job."""

    allocation: int
    name: str
    description: str
    gpus: int
    cluster: str | None


class SubmittedEntry(BaseEntry, frozen=True):
    allocation: int
    job_id: str


class PendingEntry(BaseEntry, frozen=True):
    allocation: int
    reason: str
    expected_start: Bounded | None = None  # Unix time, if the scheduler gives one.


class GrantedEntry(BaseEntry, frozen=True):
    """The allocation's agent has started."""

    allocation: int
    job_id: str
    nodes: dict[str, int]  # With the number of GPUs on each.
    seconds_left: Bounded | None  # None means no limit.
    billing: Bounded | None = None  # The site's charge for each unit of time, if it publishes weights.


class ReleasedEntry(BaseEntry, frozen=True):
    """The run has given the allocation back."""

    allocation: int
    reason: str


class LingeringEntry(BaseEntry, frozen=True):
    """The allocation waits for the next run, until a Unix time."""

    allocation: int
    until: Bounded
    gpu_idle_since: Bounded | None = None


class HandedOverEntry(BaseEntry, frozen=True, tag="handed_over"):
    """A later run has taken the lingering allocation over. That run adds the entry."""

    allocation: int
    run: str


class EndedEntry(BaseEntry, frozen=True):
    allocation: int
    reason: str  # Empty unless something went wrong.


class CancelledEntry(BaseEntry, frozen=True):
    """`snakemake-gpu cancel` has closed the allocation, perhaps days after it really ended."""

    allocation: int
    reason: str


# Jobs. The field `job` is a job's key, and `jobid` is Snakemake's number for the job.


class JobEntry(BaseEntry, frozen=True):
    """Snakemake has handed a job over. A resume repeats the entry for each job that it adopts."""

    job: str
    jobid: str
    rule: str
    wildcards: dict[str, str]
    attempt: int
    gpus: Bounded
    tasks: int
    cpus: int
    mem_mb: int | None
    runtime: float | None  # In seconds.
    gpus_alone: int | None = None  # What an allocation of the job's own would be billed for.
    billing_alone: Bounded | None = None  # The `billing` that such an allocation would have.
    rule_logs: tuple[str, ...] = ()  # The files under `log:`, relative to the working directory.
    members: tuple[str, ...] = ()
    signature: str = ""  # A digest of the members' code, params and files.
    gpu_mb: int | None = None  # Set if the rule gave `gpus` as a size.
    is_auto: bool = False  # The rule has gpus="auto".
    # A job that a resume hands over anew brings these from its last `DoneEntry`.
    reruns: int = 0
    next_needs: tuple[str, ...] = ()
    worked: float = 0.0
    input_bytes: int | None = None  # The size of its input files together, if that is known.
    held_mem_mb: int | None = None  # Its memory on its fullest node, with the site's default and our padding.
    mem_overrides: tuple[str, ...] = ()  # Those of mem_mb_per_cpu and mem_mb_per_gpu that it declares.
    lacked: dict[str, int] = msgspec.field(default_factory=dict)  # This comes from an earlier `DoneEntry`.
    member_rules: tuple[str, ...] = ()  # A group has the rule of each of its members.


class PlacedEntry(BaseEntry, frozen=True):
    """A job is about to be sent to an agent."""

    job: str
    allocation: int
    nodes: list[str]
    log: str  # Relative to the run's folder.
    gpus: Bounded | None = None  # Set where the job's GPUs may differ from start to start.
    count: int = 0  # The number of the job's starts with this one, or 0 if it is not given.
    # These two are set if the start has other amounts than the job's first attempt. See `model/quantities.py`.
    quantities: dict[str, int] = msgspec.field(default_factory=dict)
    held_mem_mb: int | None = None


class RunningEntry(BaseEntry, frozen=True):
    job: str
    devices: tuple[Device, ...]
    step: str


JobState = Literal["succeeded", "failed", "rejected", "withdrawn", "waiting"]


class DoneEntry(BaseEntry, frozen=True):
    """A start has ended, or a job ends without one. The state "waiting" means that the job is run again."""

    job: str
    state: JobState
    outcome: Outcome
    message: str = msgspec.field(name="cause")  # The user reads this.
    seconds: Bounded
    devices: tuple[Device, ...]
    usage: dict[str, int | float]
    failure: str = ""  # A `FailureCause`, kept as text so that a later release can add one.
    reruns: int = 0  # So many reruns have counted toward --gpu-max-reruns.
    next_needs: tuple[str, ...] = ()  # What the next start must have, each as the text of a `Need`.
    worked: float = 0.0  # A job with gpu_preemptible=1 has run for these seconds in its earlier starts.
    lacked: dict[str, int] = msgspec.field(default_factory=dict)  # These amounts were too little for the job.
    process: str = ""  # A resident job has the text of a `ProcessUse`.


class ConcludedEntry(BaseEntry, frozen=True):
    """Snakemake has checked a job's outputs and written their metadata. Local jobs get this entry too."""

    members: tuple[str, ...]
    rules: tuple[str, ...] = ()  # The rule of each member that does any work, which `rule all` does not.


AllocationEntry = (
    SubmittedEntry
    | PendingEntry
    | GrantedEntry
    | ReleasedEntry
    | LingeringEntry
    | HandedOverEntry
    | EndedEntry
    | CancelledEntry
)
JobProgressEntry = PlacedEntry | RunningEntry | DoneEntry
RunProgressEntry = (
    RunEntry
    | ResumedEntry
    | QueueEntry
    | ForecastEntry
    | DagEntry
    | WaitReasonEntry
    | RoundTripEntry
    | LearnedEntry
    | FinishedEntry
    | UnlockedEntry
)
Entry = RunProgressEntry | RequestedEntry | AllocationEntry | JobEntry | JobProgressEntry | ConcludedEntry


def finite(number: float) -> float | None:
    """Return None in place of infinity, which strict JSON readers refuse."""
    return None if math.isinf(number) else number


def granted_entry(allocation: int, grant: Grant, billing: float | None = None) -> GrantedEntry:
    gpus_by_node = {node.name: node.size.gpus for node in grant.nodes}
    return GrantedEntry(allocation, grant.job_id, gpus_by_node, finite(grant.seconds_left), billing)


def done_entry(job: str, verdict: Verdict) -> DoneEntry:
    result = verdict.result
    return DoneEntry(
        job=job,
        state=verdict.state,
        outcome=verdict.outcome,
        message=result.message,
        seconds=result.seconds,
        devices=result.devices,
        usage=result.usage,
        failure=result.cause or "",
        reruns=verdict.retries.reruns,
        next_needs=verdict.retries.needs,
        worked=verdict.retries.worked,
        lacked=verdict.retries.lacked,
        process=result.process or "",
    )


def unstarted_entry(job: str, state: JobState, message: str) -> DoneEntry:
    return DoneEntry(job, state, Outcome.UNSTARTED, message, seconds=0.0, devices=(), usage={})


class JournalWriter:
    """Collects entries and writes them in batches, from any thread."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._unwritten: list[Entry] = []
        self._lock = threading.Lock()

    def add(self, event: Entry) -> None:
        with self._lock:
            self._unwritten.append(event)

    def flush(self) -> None:
        """Write the collected entries. After an `OSError` none is written, and the next call tries them again."""
        with self._lock:
            if self._unwritten:
                jsonl.append(self._path, *self._unwritten)
                self._unwritten.clear()
