"""A run as its journal tells it: while it lasts, after it ended, or after a crash."""

import enum
import functools
import socket
import time
from pathlib import Path
from typing import Any

import psutil
from msgspec import structs

from snakemake_gpu_executor.journal import events
from snakemake_gpu_executor.journal.records import AllocationRecord, JobRecord
from snakemake_gpu_executor.model.units import plural
from snakemake_gpu_executor.protocol import claims, codec, mailbox, visibility
from snakemake_gpu_executor.protocol.folders import RUNS, RunFolder

PULSE = 2.0  # how often a live run adds to its pulse file


class Location(enum.Enum):
    """Where a run's folder is. Its agents know only the path that it began with."""

    ORIGINAL = enum.auto()
    COPY = enum.auto()  # The original is still there, and owns the allocations.
    MOVED = enum.auto()  # No agent can be reached any more.


class RunRecord:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.header = events.Run("", False, "", 0, 0, False)  # until the journal's first line is written
        self.allocations: dict[int, AllocationRecord] = {}
        self.jobs: dict[str, JobRecord] = {}
        self.session = 1
        # By member. Each job is in `latest` from its handing over, and in `begun` from its start, to its conclusion.
        self.latest: dict[str, JobRecord] = {}
        self.begun: set[str] = set()
        self.concluded: set[str] = set()
        self.forecast: events.Forecast | None = None
        self.holdups: list[events.Holdup] = []
        self.round_trips: list[float] = []
        self.queues: list[events.Queue] = []
        self.finished: float | None = None
        self.holds_lock = False  # although it has finished
        self.last_seen = 0.0
        self.left_out: str | None = None  # a notice, if a newer release wrote events that this one does not know
        for line in mailbox.whole_lines(folder.journal):
            if not self.header.backend:
                codec.check_format(line, events.FORMAT, folder.journal)
            try:
                self.apply(codec.decode(line, events.Event, folder.journal))
            except codec.NewerRecord as error:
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
        before, give_up_at = self._pulse(), time.monotonic() + 3 * PULSE
        while self._pulse() == before and time.monotonic() < give_up_at:
            time.sleep(0.2)
        return self._pulse() != before

    def died_at(self) -> float:
        return max(self.last_seen, self.last_pulse_at())

    def last_pulse_at(self) -> float:
        """By the file server's clock, so that it can be compared with the times of files."""
        pulse = self.folder.pulse_of(self.session)
        return pulse.stat().st_mtime if pulse.exists() else 0

    def _pulse(self) -> int:
        visibility.forget_attributes(pulse := self.folder.pulse_of(self.holder.session))
        with pulse.open("rb") as file:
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

    def apply(self, event: events.Event) -> None:
        if not isinstance(event, events.Cancelled | events.HandedOver):
            self.last_seen = event.time
        match event:
            case events.Run():
                self.header = event
            case events.Requested(number, name, description, gpus, cluster):
                self.allocations[number] = AllocationRecord(number, name, description, gpus, cluster, event.time)
            case events.Resumed():
                self._resume(event)
            case events.Job():
                job = self.jobs.setdefault(event.job, JobRecord(event))
                job.jobid = event.jobid  # an adopted one may have another
                self.latest |= dict.fromkeys(event.members, job)
            case events.Concluded(members):
                self.begun.difference_update(members)
                self.concluded.update(members)
                for member in members:
                    self.latest.pop(member, None)
            case events.Forecast():
                self.forecast = event
            case events.Queue():
                self.queues.append(event)
            case events.Holdup():
                self.holdups.append(event)
            case events.RoundTrip(seconds):
                self.round_trips.append(seconds)
            case events.Finished():
                self.finished, self.holds_lock = event.time, event.holds_lock
            case events.Unlocked():
                self.holds_lock = False
            case events.Placed() | events.Running() | events.Done():
                self.jobs[event.job].apply(event)
                self.begun.update(self.jobs[event.job].members * isinstance(event, events.Placed))
            case _:
                allocation = self.allocations[event.allocation]
                is_late = isinstance(event, events.Cancelled) and not allocation.lingers_until
                allocation.apply(event, self.died_at() if is_late else event.time)

    def _resume(self, event: events.Resumed) -> None:
        self.session, self.forecast, self.finished, self.holds_lock = event.session, None, None, False
        self.header = structs.replace(self.header, host=event.host)
        for job in [job for job in self.jobs.values() if job.state in ("waiting", "withdrawn")]:
            job.state = "withdrawn"
            if not job.starts:
                del self.jobs[job.key]
        for allocation in self.allocations.values():
            allocation.lingers_since = allocation.lingers_until = None
