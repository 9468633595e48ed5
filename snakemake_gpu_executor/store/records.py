"""An allocation and a job, as the journal tells them."""

import enum
import functools
import math
import socket
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, assert_never

import psutil
from msgspec import structs

from snakemake_gpu_executor.model.job import Device, label
from snakemake_gpu_executor.model.units import plural
from snakemake_gpu_executor.protocol import jsonl, visibility
from snakemake_gpu_executor.protocol.paths import RUNS, RunFolder
from snakemake_gpu_executor.store import claims, journal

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

    def apply(self, event: journal.AllocationEntry, at: float) -> None:
        match event:
            case journal.SubmittedEntry():
                self.job_id = event.job_id
            case journal.PendingEntry():
                self.reason = event.reason
            case journal.GrantedEntry():
                self.job_id, self.nodes, self.reason = event.job_id, event.nodes, ""
                self.started, self.expires = at, event.seconds_left and at + event.seconds_left
            case journal.ReleasedEntry():
                self.released, self.reason = self.released or at, event.reason
            case journal.LingeringEntry():
                self.lingers_since, self.lingers_until = at, event.until
            case journal.HandedOverEntry():
                self.ended, self.reason = at, f"run {event.run} took it over"
            case journal.EndedEntry() | journal.CancelledEntry():
                self.ended, self.reason = at, event.reason or self.reason
                self.is_faulty |= bool(event.reason)
            case _:
                assert_never(event)


@dataclass
class StartRecord:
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
    def __init__(self, event: journal.JobEntry) -> None:
        self.key, self.jobid, self.attempt, self.queued = event.job, event.jobid, event.attempt, event.time
        self.rule, self.wildcards, self.label = event.rule, event.wildcards, label(event.rule, event.wildcards)
        self.gpus, self.mem_mb, self.runtime = event.gpus, event.mem_mb, event.runtime
        self.gpu_mb, self.is_auto = event.gpu_mb, event.is_auto
        self.gpus_alone = math.ceil(event.gpus) if event.gpus_alone is None else event.gpus_alone
        self.rule_logs, self.members, self.signature = event.rule_logs, event.members, event.signature
        self.state = "waiting"  # or starting, running, succeeded, failed, rejected, withdrawn
        self.cause = ""
        self.starts: list[StartRecord] = []

    def apply(self, event: journal.JobProgressEntry) -> None:
        match event:
            case journal.PlacedEntry():
                self.state = "starting"
                self.starts.append(
                    StartRecord(event.allocation, event.nodes, event.log, event.time, event.gpus or self.gpus)
                )
            case journal.RunningEntry():
                self.state, start = "running", self.starts[-1]
                start.began, start.step, start.devices = event.time, event.step, event.devices
            case journal.DoneEntry():
                self.state, self.cause = event.state, event.cause
                if self.starts and (start := self.starts[-1]).ended is None:
                    start.outcome, start.cause, start.usage = event.outcome, event.cause, event.usage
                    start.devices = event.devices or start.devices
                    # The node's own measure is better than two polls here.
                    start.ended = start.began + event.seconds if start.began and event.seconds else event.time
            case _:
                assert_never(event)


HEARTBEAT_INTERVAL = 2.0  # how often a live run adds to its pulse file


class Location(enum.Enum):
    """Where a run's folder is. Its agents know only the path that it began with."""

    ORIGINAL = enum.auto()
    COPY = enum.auto()  # The original is still there, and owns the allocations.
    MOVED = enum.auto()  # No agent can be reached any more.


class RunRecord:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.header = journal.RunEntry("", False, "", 0, 0, False)  # until the journal's first line is written
        self.allocations: dict[int, AllocationRecord] = {}
        self.jobs: dict[str, JobRecord] = {}
        self.session = 1
        # By member. Each job is in `latest` from its handing over, and in `begun` from its start, to its conclusion.
        self.latest: dict[str, JobRecord] = {}
        self.begun: set[str] = set()
        self.concluded: set[str] = set()
        self.forecast: journal.ForecastEntry | None = None
        self.holdups: list[journal.HoldupEntry] = []
        self.round_trips: list[float] = []
        self.queues: list[journal.QueueEntry] = []
        self.finished: float | None = None
        self.holds_lock = False  # although it has finished
        self.last_seen = 0.0
        self.left_out: str | None = None  # a notice, if a newer release wrote events that this one does not know
        for line in jsonl.whole_lines(folder.journal):
            if not self.header.backend:
                jsonl.check_format(line, journal.FORMAT, folder.journal)
            try:
                self.apply(jsonl.decode(line, journal.Entry, folder.journal))
            except jsonl.NewerRecord as error:
                self.left_out = f"{error} Until then, such records are left out."

    def shown_id(self, number: int) -> str | None:
        """As the scheduler shows the allocation, where there is one."""
        return str(number) if self.header.embedded else self.allocations[number].job_id

    @functools.cached_property
    def location(self) -> Location:
        if not self.header.directory:
            return Location.ORIGINAL
        original = RunFolder(Path(self.header.directory) / RUNS / self.folder.name)
        try:
            if original.path.samefile(self.folder.path):
                return Location.ORIGINAL
            original.journal.stat()
        except (FileNotFoundError, NotADirectoryError):
            return Location.MOVED
        except PermissionError:  # It is another user's.
            pass
        return Location.COPY

    @functools.cached_property
    def holder(self) -> claims.Claim:
        """The last process to act for the run."""
        header = self.header
        return claims.latest(self.folder) or claims.Claim(1, header.host, header.pid, header.process_started)

    def is_alive(self) -> bool:
        return not self.finished and self.holder_lives()

    def is_held(self) -> bool:
        return not (self.finished and self.holder.session == self.session) and self.holder_lives()

    def is_cut_short(self) -> bool:
        """Whether its Snakemake died, if only in its last hook."""
        return (not self.finished or self.holds_lock) and not self.holder_lives()

    def holder_lives(self) -> bool:
        """On another host this takes a few seconds: only a pulse that advances is proof."""
        if not self.header.backend or self.location is Location.COPY:
            return False
        if self.holder.host == socket.gethostname():
            try:
                process = psutil.Process(self.holder.pid)
                is_same = abs(process.create_time() - self.holder.process_started) < 2
                return is_same and process.status() != psutil.STATUS_ZOMBIE
            except psutil.Error:
                return False
        before, give_up_at = self._heartbeat(), time.monotonic() + 3 * HEARTBEAT_INTERVAL
        while self._heartbeat() == before and time.monotonic() < give_up_at:
            time.sleep(0.2)
        return self._heartbeat() != before

    def died_at(self) -> float:
        return max(self.last_seen, self.last_heartbeat_at())

    def last_heartbeat_at(self) -> float:
        """By the file server's clock, so that it can be compared with the times of files."""
        heartbeat = self.folder.heartbeat_of(self.session)
        return heartbeat.stat().st_mtime if heartbeat.exists() else 0

    def _heartbeat(self) -> int:
        visibility.forget_attributes(heartbeat := self.folder.heartbeat_of(self.holder.session))
        with heartbeat.open("rb") as file:
            return file.seek(0, 2)

    def unended(self) -> list[AllocationRecord]:
        return [allocation for allocation in self.allocations.values() if allocation.ended is None]

    def lingering(self) -> list[AllocationRecord]:
        if self.location is Location.COPY:
            return []
        return [a for a in self.unended() if self.finished and (a.lingers_until or 0) > time.time()]

    def gpu_seconds_lingered(self, now: float) -> float:
        return sum(sum(a.nodes.values()) * a.lingered(now) for a in self.allocations.values())

    def totals(self, now: float) -> dict[str, Any]:
        started = [a for a in self.allocations.values() if a.started is not None]
        held = sum(sum(a.nodes.values()) * (a.held_until(now) - (a.started or now)) for a in started)
        used = sum(start.gpus * start.seconds(now) for job in self.jobs.values() for start in job.starts)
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
        lingered = self.gpu_seconds_lingered(now)
        idle = f" Of those held, {lingered / 3600:.3f} lingered after the run." * (lingered > 1)
        return [
            f"Jobs: {counts}, in {plural(totals['allocations'], 'allocation')}.",
            f"GPU-hours: {held:.3f} held, {used:.3f} used{share}.{idle}",
        ]

    def apply(self, event: journal.Entry) -> None:
        if not isinstance(event, journal.CancelledEntry | journal.HandedOverEntry):
            self.last_seen = event.time
        match event:
            case journal.RunEntry():
                self.header = event
            case journal.RequestedEntry(number, name, description, gpus, cluster):
                self.allocations[number] = AllocationRecord(number, name, description, gpus, cluster, event.time)
            case journal.ResumedEntry():
                self._resume(event)
            case journal.JobEntry():
                job = self.jobs.setdefault(event.job, JobRecord(event))
                job.jobid = event.jobid  # an adopted one may have another
                self.latest |= dict.fromkeys(event.members, job)
            case journal.ConcludedEntry(members):
                self.begun.difference_update(members)
                self.concluded.update(members)
                for member in members:
                    self.latest.pop(member, None)
            case journal.ForecastEntry():
                self.forecast = event
            case journal.QueueEntry():
                self.queues.append(event)
            case journal.HoldupEntry():
                self.holdups.append(event)
            case journal.RoundTripEntry(seconds):
                self.round_trips.append(seconds)
            case journal.FinishedEntry():
                self.finished, self.holds_lock = event.time, event.holds_lock
            case journal.UnlockedEntry():
                self.holds_lock = False
            case journal.PlacedEntry() | journal.RunningEntry() | journal.DoneEntry():
                self.jobs[event.job].apply(event)
                self.begun.update(self.jobs[event.job].members * isinstance(event, journal.PlacedEntry))
            case _:
                allocation = self.allocations[event.allocation]
                is_late = isinstance(event, journal.CancelledEntry) and not allocation.lingers_until
                allocation.apply(event, self.died_at() if is_late else event.time)

    def _resume(self, event: journal.ResumedEntry) -> None:
        self.session, self.forecast, self.finished, self.holds_lock = event.session, None, None, False
        self.header = structs.replace(self.header, host=event.host)
        for job in [job for job in self.jobs.values() if job.state in ("waiting", "withdrawn")]:
            job.state = "withdrawn"
            if not job.starts:
                del self.jobs[job.key]
        for allocation in self.allocations.values():
            allocation.lingers_since = allocation.lingers_until = None
