"""The journal's events. docs/formats.md describes the format, which every later release must read."""

import time
from typing import Literal

import msgspec

from snakemake_gpu_executor.model.job import Device, Outcome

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
    format: int = FORMAT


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


class Placed(Base, frozen=True):
    job: str
    allocation: int
    nodes: list[str]
    log: str  # relative to the run's folder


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


class Holdup(Base, frozen=True):
    text: str  # why jobs wait


class RoundTrip(Base, frozen=True, tag="round_trip"):
    seconds: float  # through a mailbox and back


class Finished(Base, frozen=True):
    pass


OfAllocation = Submitted | Pending | Granted | Released | Ended | Cancelled
OfJob = Placed | Running | Done
Event = Run | Requested | OfAllocation | Queue | Job | OfJob | Holdup | RoundTrip | Finished
