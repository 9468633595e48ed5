"""An allocation and a job, as the journal tells them."""

import math
import time
from dataclasses import dataclass, field
from typing import assert_never

from snakemake_gpu_executor.journal import events
from snakemake_gpu_executor.model.job import Device, label

PLACED = ("starting", "running")
UNDER_WAY = ("waiting", *PLACED)


@dataclass
class AllocationRecord:
    number: int
    name: str
    description: str
    gpus: int
    cluster: str | None
    requested: float
    job_id: str | None = None
    reason: str = ""  # why it is pending, or why it ended
    nodes: dict[str, int] = field(default_factory=dict)  # with the GPUs granted on each
    started: float | None = None
    expires: float | None = None
    released: float | None = None
    ended: float | None = None
    is_faulty: bool = False
    lingers_since: float | None = None
    lingers_until: float | None = None

    @property
    def state(self) -> str:
        stages = (("ended", self.ended), ("ending", self.released), ("lingering", self.lingers_since))
        return next((name for name, at in stages if at is not None), "pending" if self.started is None else "running")

    def held_until(self, now: float) -> float:
        """One that lingers outlasts its run."""
        if self.lingers_until:
            return min(self.released or self.ended or time.time(), self.lingers_until)
        return self.released or self.ended or now

    def lingered(self, now: float) -> float:
        return max(self.held_until(now) - self.lingers_since, 0) if self.lingers_since else 0.0

    def apply(self, event: events.OfAllocation, at: float) -> None:
        match event:
            case events.Submitted():
                self.job_id = event.job_id
            case events.Pending():
                self.reason = event.reason
            case events.Granted():
                self.job_id, self.nodes, self.reason = event.job_id, event.nodes, ""
                self.started, self.expires = at, event.seconds_left and at + event.seconds_left
            case events.Released():
                self.released, self.reason = self.released or at, event.reason
            case events.Lingering():
                self.lingers_since, self.lingers_until = at, event.until
            case events.HandedOver():
                self.ended, self.reason = at, f"run {event.run} took it over"
            case events.Ended() | events.Cancelled():
                self.ended, self.reason = at, event.reason or self.reason
                self.is_faulty |= bool(event.reason)
            case _:
                assert_never(event)


@dataclass
class Start:
    """One time that a job was placed."""

    allocation: int
    nodes: list[str]
    log: str
    placed: float
    gpus: float
    began: float | None = None
    ended: float | None = None
    step: str = ""
    devices: tuple[Device, ...] = ()
    outcome: str | None = None
    cause: str = ""
    usage: dict[str, float] = field(default_factory=dict)

    def seconds(self, now: float) -> float:
        return 0.0 if self.began is None else (self.ended or now) - self.began


class JobRecord:
    def __init__(self, event: events.Job) -> None:
        self.key, self.jobid, self.attempt, self.queued = event.job, event.jobid, event.attempt, event.time
        self.rule, self.wildcards, self.label = event.rule, event.wildcards, label(event.rule, event.wildcards)
        self.gpus, self.mem_mb, self.runtime = event.gpus, event.mem_mb, event.runtime
        self.gpu_mb, self.is_auto = event.gpu_mb, event.is_auto
        self.gpus_alone = math.ceil(event.gpus) if event.gpus_alone is None else event.gpus_alone
        self.rule_logs, self.members, self.signature = event.rule_logs, event.members, event.signature
        self.state = "waiting"  # or starting, running, succeeded, failed, rejected, withdrawn
        self.cause = ""
        self.starts: list[Start] = []

    def apply(self, event: events.OfJob) -> None:
        match event:
            case events.Placed():
                self.state = "starting"
                self.starts.append(Start(event.allocation, event.nodes, event.log, event.time, event.gpus or self.gpus))
            case events.Running():
                self.state, start = "running", self.starts[-1]
                start.began, start.step, start.devices = event.time, event.step, event.devices
            case events.Done():
                self.state, self.cause = event.state, event.cause
                if self.starts and (start := self.starts[-1]).ended is None:
                    start.outcome, start.cause, start.usage = event.outcome, event.cause, event.usage
                    start.devices = event.devices or start.devices
                    # The node's own measure is better than two polls here.
                    start.ended = start.began + event.seconds if start.began and event.seconds else event.time
            case _:
                assert_never(event)
