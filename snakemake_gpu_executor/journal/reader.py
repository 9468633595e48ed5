"""A run as its journal tells it: while it lasts, after it ended, or after a crash."""

import math
import socket
import time
from dataclasses import dataclass, field
from typing import Any, assert_never

import psutil

from snakemake_gpu_executor.journal import events
from snakemake_gpu_executor.model.job import Device, label
from snakemake_gpu_executor.model.units import plural
from snakemake_gpu_executor.protocol import codec, mailbox, visibility
from snakemake_gpu_executor.protocol.folders import RunFolder

PULSE = 2.0  # how often a live run adds to its pulse file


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

    @property
    def state(self) -> str:
        stages = (("ended", self.ended), ("ending", self.released), ("running", self.started))
        return next((name for name, at in stages if at is not None), "pending")

    def held_until(self, now: float) -> float:
        return self.released or self.ended or now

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
        self.gpus_alone = math.ceil(event.gpus) if event.gpus_alone is None else event.gpus_alone
        self.rule_logs = event.rule_logs
        self.state = "waiting"  # or starting, running, succeeded, failed, rejected, withdrawn
        self.cause = ""
        self.starts: list[Start] = []

    def apply(self, event: events.OfJob) -> None:
        match event:
            case events.Placed():
                self.state = "starting"
                self.starts.append(Start(event.allocation, event.nodes, event.log, event.time))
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


class RunRecord:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.header = events.Run("", False, "", 0, 0, False)  # until the journal's first line is written
        self.allocations: dict[int, AllocationRecord] = {}
        self.jobs: dict[str, JobRecord] = {}
        self.holdups: list[events.Holdup] = []
        self.round_trips: list[float] = []
        self.queues: list[events.Queue] = []
        self.finished: float | None = None
        self.last_seen = 0.0
        self.left_out: str | None = None  # a notice, if a newer release wrote events that this one does not know
        for line in mailbox.whole_lines(folder.journal):
            if not self.header.backend:
                codec.check_format(line, events.FORMAT, folder.journal)
            try:
                self._apply(codec.decode(line, events.Event, folder.journal))
            except codec.NewerRecord as error:
                self.left_out = f"{error} Until then, such records are left out."

    def shown_id(self, number: int) -> str | None:
        """As the scheduler shows the allocation, where there is one."""
        return str(number) if self.header.embedded else self.allocations[number].job_id

    def is_alive(self) -> bool:
        """On another host this takes a few seconds: only a pulse that advances is proof."""
        if self.finished or not self.header.backend:
            return False
        if self.header.host == socket.gethostname():
            try:
                process = psutil.Process(self.header.pid)
                is_same = abs(process.create_time() - self.header.process_started) < 2
                return is_same and process.status() != psutil.STATUS_ZOMBIE
            except psutil.Error:
                return False
        before, give_up_at = self._pulse(), time.monotonic() + 3 * PULSE
        while self._pulse() == before and time.monotonic() < give_up_at:
            time.sleep(0.2)
        return self._pulse() != before

    def died_at(self) -> float:
        return max(self.last_seen, self.folder.pulse.stat().st_mtime if self.folder.pulse.exists() else 0)

    def _pulse(self) -> int:
        visibility.forget_attributes(self.folder.pulse)
        with self.folder.pulse.open("rb") as file:
            return file.seek(0, 2)

    def unended(self) -> list[AllocationRecord]:
        return [allocation for allocation in self.allocations.values() if allocation.ended is None]

    def totals(self, now: float) -> dict[str, Any]:
        started = [a for a in self.allocations.values() if a.started is not None]
        held = sum(sum(a.nodes.values()) * (a.held_until(now) - (a.started or now)) for a in started)
        used = sum(job.gpus * start.seconds(now) for job in self.jobs.values() for start in job.starts)
        states = [job.state for job in self.jobs.values()]
        return {
            "jobs": {state: states.count(state) for state in dict.fromkeys(states)},
            "allocations": len(started),
            "seconds": now - min(self.header.time, now),
            "gpu_hours_held": held / 3600,
            "gpu_hours_used": used / 3600,
        }

    def summary(self, now: float) -> list[str]:
        totals = self.totals(now)
        held, used = totals["gpu_hours_held"], totals["gpu_hours_used"]
        counts = ", ".join(f"{count} {state}" for state, count in totals["jobs"].items()) or "none"
        share = f" ({used / held:.0%})" if held else ""
        return [
            f"Jobs: {counts}, in {plural(totals['allocations'], 'allocation')}.",
            f"GPU-hours: {held:.3f} held, {used:.3f} used{share}.",
        ]

    def _apply(self, event: events.Event) -> None:
        if not isinstance(event, events.Cancelled):
            self.last_seen = event.time
        match event:
            case events.Run():
                self.header = event
            case events.Requested(number, name, description, gpus, cluster):
                self.allocations[number] = AllocationRecord(number, name, description, gpus, cluster, event.time)
            case events.Job():
                self.jobs[event.job] = JobRecord(event)
            case events.Queue():
                self.queues.append(event)
            case events.Holdup():
                self.holdups.append(event)
            case events.RoundTrip(seconds):
                self.round_trips.append(seconds)
            case events.Finished():
                self.finished = event.time
            case events.Placed() | events.Running() | events.Done():
                self.jobs[event.job].apply(event)
            case _:
                at = self.died_at() if isinstance(event, events.Cancelled) else event.time
                self.allocations[event.allocation].apply(event, at)
