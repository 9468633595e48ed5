"""The journal's events. docs/formats.md describes the format, which every later release must read."""

import math
import time
from typing import Literal

import msgspec

from snakemake_gpu_executor.model.job import Device, Outcome, Result
from snakemake_gpu_executor.model.scheduling import Grant

FORMAT = 1


class Base(msgspec.Struct, frozen=True, kw_only=True, tag_field="event", tag=str.lower):
    time: float = msgspec.field(default_factory=lambda: round(time.time(), 3))


class Run(Base, frozen=True):
    backend: str
    embedded: bool  # nothing is submitted
    host: str
    pid: int
    process_started: float
    keep_logs: object  # a truth value, which the first release stored as a program gave it
    directory: str = ""  # the working directory, in which its agents have their mailboxes
    format: int = FORMAT


class Resumed(Base, frozen=True):
    """Another Snakemake goes on with the run. Jobs that waited are handed over anew."""

    session: int
    host: str
    pid: int
    process_started: float


class Requested(Base, frozen=True):
    """Written before the scheduler hears of it."""

    allocation: int
    name: str
    description: str
    gpus: int
    cluster: str | None


class Submitted(Base, frozen=True):
    allocation: int
    job_id: str


class Pending(Base, frozen=True):
    allocation: int
    reason: str


class Granted(Base, frozen=True):
    allocation: int
    job_id: str
    nodes: dict[str, int]  # with the GPUs on each
    seconds_left: float | None


class Queue(Base, frozen=True):
    for_gpus: bool
    wait: float | None  # None if our own allocations caused it
    most_gpus: float | None
    most_jobs: float | None


class Released(Base, frozen=True):
    allocation: int
    reason: str


class Lingering(Base, frozen=True):
    allocation: int
    until: float


class HandedOver(Base, frozen=True, tag="handed_over"):
    allocation: int
    run: str


class Ended(Base, frozen=True):
    allocation: int
    reason: str


class Cancelled(Base, frozen=True):
    """By `snakemake-gpu cancel`, perhaps days after the allocation really ended."""

    allocation: int
    reason: str


class Job(Base, frozen=True):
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


class Placed(Base, frozen=True):
    job: str
    allocation: int
    nodes: list[str]
    log: str  # relative to the run's folder
    gpus: float | None = None  # where they may differ from start to start


class Running(Base, frozen=True):
    job: str
    devices: tuple[Device, ...]
    step: str


JobState = Literal["succeeded", "failed", "rejected", "withdrawn", "waiting"]


class Done(Base, frozen=True):
    job: str
    state: JobState
    outcome: Outcome
    cause: str
    seconds: float
    devices: tuple[Device, ...]
    usage: dict[str, int | float]


class Concluded(Base, frozen=True):
    """Snakemake has checked the outputs and written their metadata. It does that for local jobs too."""

    members: tuple[str, ...]


class Forecast(Base, frozen=True):
    earliest: float
    latest: float
    is_partial: bool


class Holdup(Base, frozen=True):
    text: str  # why jobs wait


class RoundTrip(Base, frozen=True, tag="round_trip"):
    seconds: float  # through a mailbox and back


class Finished(Base, frozen=True):
    holds_lock: bool = False  # Snakemake has yet to run its last hook and unlock the directory


class Unlocked(Base, frozen=True):
    pass


OfAllocation = Submitted | Pending | Granted | Released | Lingering | HandedOver | Ended | Cancelled
OfJob = Placed | Running | Done
OfRun = Run | Resumed | Queue | Forecast | Holdup | RoundTrip | Finished | Unlocked
Event = OfRun | Requested | OfAllocation | Job | OfJob | Concluded


def finite(number: float) -> float | None:
    return None if math.isinf(number) else number


def granted(allocation: int, grant: Grant) -> Granted:
    return Granted(allocation, grant.job_id, {n.name: n.size.gpus for n in grant.nodes}, finite(grant.seconds_left))


def done(job: str, state: JobState, result: Result) -> Done:
    return Done(job, state, result.outcome, result.cause, result.seconds, result.devices, result.usage)
