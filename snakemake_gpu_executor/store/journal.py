"""The journal's events. docs/formats.md describes the format, which every later release must read."""

import math
import threading
import time
from pathlib import Path
from typing import Literal

import msgspec

from snakemake_gpu_executor.model.job import Device, Outcome, Result
from snakemake_gpu_executor.model.scheduling import Grant
from snakemake_gpu_executor.protocol import jsonl

FORMAT = 1


def _tag(class_name: str) -> str:
    return class_name.removesuffix("Entry").lower()


class BaseEntry(msgspec.Struct, frozen=True, kw_only=True, tag_field="event", tag=_tag):
    time: float = msgspec.field(default_factory=lambda: round(time.time(), 3))


class RunEntry(BaseEntry, frozen=True):
    backend: str
    embedded: bool  # nothing is submitted
    host: str
    pid: int
    process_started: float
    keep_logs: object  # a truth value, which the first release stored as a program gave it
    directory: str = ""  # the working directory, in which its agents have their mailboxes
    format: int = FORMAT


class ResumedEntry(BaseEntry, frozen=True):
    """Another Snakemake goes on with the run. Jobs that waited are handed over anew."""

    session: int
    host: str
    pid: int
    process_started: float


class RequestedEntry(BaseEntry, frozen=True):
    """Written before the scheduler hears of it."""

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


class GrantedEntry(BaseEntry, frozen=True):
    allocation: int
    job_id: str
    nodes: dict[str, int]  # with the GPUs on each
    seconds_left: float | None


class QueueEntry(BaseEntry, frozen=True):
    for_gpus: bool
    wait: float | None  # None if our own allocations caused it
    max_gpus: float | None = msgspec.field(name="most_gpus")
    max_jobs: float | None = msgspec.field(name="most_jobs")


class ReleasedEntry(BaseEntry, frozen=True):
    allocation: int
    reason: str


class LingeringEntry(BaseEntry, frozen=True):
    allocation: int
    until: float


class HandedOverEntry(BaseEntry, frozen=True, tag="handed_over"):
    allocation: int
    run: str


class EndedEntry(BaseEntry, frozen=True):
    allocation: int
    reason: str


class CancelledEntry(BaseEntry, frozen=True):
    """By `snakemake-gpu cancel`, perhaps days after the allocation really ended."""

    allocation: int
    reason: str


class JobEntry(BaseEntry, frozen=True):
    job: str
    jobid: str
    rule: str
    wildcards: dict[str, str]
    attempt: int
    gpus: float
    tasks: int
    cpus: int
    mem_mb: int | None
    runtime: float | None
    gpus_alone: int | None = None  # what an allocation of its own would be billed for
    rule_logs: tuple[str, ...] = ()  # the files under `log:`, relative to the working directory
    members: tuple[str, ...] = ()  # a digest of the rule and wildcards of each, which any Snakemake finds again
    signature: str = ""  # of their code, params and files
    gpu_mb: int | None = None  # if `gpus` was a size
    is_auto: bool = False


class PlacedEntry(BaseEntry, frozen=True):
    job: str
    allocation: int
    nodes: list[str]
    log: str  # relative to the run's folder
    gpus: float | None = None  # where they may differ from start to start


class RunningEntry(BaseEntry, frozen=True):
    job: str
    devices: tuple[Device, ...]
    step: str


JobState = Literal["succeeded", "failed", "rejected", "withdrawn", "waiting"]


class DoneEntry(BaseEntry, frozen=True):
    job: str
    state: JobState
    outcome: Outcome
    cause: str
    seconds: float
    devices: tuple[Device, ...]
    usage: dict[str, int | float]


class ConcludedEntry(BaseEntry, frozen=True):
    """Snakemake has checked the outputs and written their metadata. It does that for local jobs too."""

    members: tuple[str, ...]


class ForecastEntry(BaseEntry, frozen=True):
    earliest: float
    latest: float
    is_partial: bool


class HoldupEntry(BaseEntry, frozen=True):
    text: str  # why jobs wait


class RoundTripEntry(BaseEntry, frozen=True, tag="round_trip"):
    seconds: float  # through a mailbox and back


class FinishedEntry(BaseEntry, frozen=True):
    holds_lock: bool = False  # Snakemake has yet to run its last hook and unlock the directory


class UnlockedEntry(BaseEntry, frozen=True):
    pass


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
    RunEntry | ResumedEntry | QueueEntry | ForecastEntry | HoldupEntry | RoundTripEntry | FinishedEntry | UnlockedEntry
)
Entry = RunProgressEntry | RequestedEntry | AllocationEntry | JobEntry | JobProgressEntry | ConcludedEntry


def finite(number: float) -> float | None:
    return None if math.isinf(number) else number


def granted_entry(allocation: int, grant: Grant) -> GrantedEntry:
    return GrantedEntry(
        allocation, grant.job_id, {n.name: n.size.gpus for n in grant.nodes}, finite(grant.seconds_left)
    )


def done_entry(job: str, state: JobState, result: Result) -> DoneEntry:
    return DoneEntry(job, state, result.outcome, result.cause, result.seconds, result.devices, result.usage)


class JournalWriter:
    """Collects events and writes them in batches, from any thread."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._unwritten: list[Entry] = []
        self._lock = threading.Lock()

    def add(self, event: Entry) -> None:
        with self._lock:
            self._unwritten.append(event)

    def flush(self) -> None:
        with self._lock:
            if self._unwritten:
                jsonl.append(self._path, *self._unwritten)
                self._unwritten.clear()
