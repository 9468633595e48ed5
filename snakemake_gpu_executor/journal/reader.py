"""A run as its journal tells it: while it lasts, after it ended, or after a crash."""

import math
import socket
import time
from dataclasses import dataclass, field
from typing import Any

import psutil

from snakemake_gpu_executor.journal import writer
from snakemake_gpu_executor.model.units import plural
from snakemake_gpu_executor.protocol.folders import RunFolder
from snakemake_gpu_executor.protocol.mailbox import Record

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

    @property
    def state(self) -> str:
        stages = (("ended", self.ended), ("ending", self.released), ("running", self.started))
        return next((name for name, at in stages if at is not None), "pending")

    def held_until(self, now: float) -> float:
        return self.released or self.ended or now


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
    devices: list[tuple[str, str]] = field(default_factory=list)
    outcome: str | None = None
    cause: str = ""
    usage: dict[str, float] = field(default_factory=dict)

    def seconds(self, now: float) -> float:
        return 0.0 if self.began is None else (self.ended or now) - self.began


@dataclass
class JobRecord:
    key: str
    jobid: str
    rule: str
    wildcards: dict[str, str]
    attempt: int
    gpus: float
    tasks: int
    cpus: int
    mem_mb: int | None
    runtime: float | None
    queued: float
    gpus_alone: int  # what an allocation of its own would be billed for
    state: str = "waiting"  # or starting, running, succeeded, failed, rejected, withdrawn
    cause: str = ""
    starts: list[Start] = field(default_factory=list)

    @property
    def label(self) -> str:
        return label(self.rule, self.wildcards)


def label(rule: str, wildcards: dict[str, str]) -> str:
    text = ", ".join(f"{name}={value}" for name, value in wildcards.items())
    return printable(f"{rule} ({text})" if text else rule)


def printable(text: str) -> str:
    """With control characters spelled out, so that a wildcard cannot forge a line or steer a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def describe_devices(devices: list[tuple[str, str]], nodes: list[str]) -> str:
    by_node = {node: [device for where, device in devices if where == node] for node in nodes}
    return ", ".join(f"{node} GPU {','.join(ids)}" if ids else node for node, ids in by_node.items())


class RunRecord:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.header: Record = {}
        self.allocations: dict[int, AllocationRecord] = {}
        self.jobs: dict[str, JobRecord] = {}
        self.holdups: list[tuple[float, str]] = []
        self.round_trips: list[float] = []
        self.queues: list[Record] = []
        self.finished: float | None = None
        self.last_seen = 0.0
        for record in writer.read(folder.journal):
            event, at = record.pop("event"), record.pop("time")
            if event != "cancelled":
                self.last_seen = at
            if apply := getattr(self, f"_on_{event}", None):
                apply(at, record)

    def is_alive(self) -> bool:
        """On another host this takes a few seconds: only a pulse that advances is proof."""
        if self.finished or not self.header:
            return False
        if self.header["host"] == socket.gethostname():
            try:
                process = psutil.Process(self.header["pid"])
                is_same = abs(process.create_time() - self.header["process_started"]) < 2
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
            "seconds": now - self.header.get("began", now),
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

    def _on_run(self, at: float, record: Record) -> None:
        self.header = record | {"began": at}

    def _on_finished(self, at: float, record: Record) -> None:
        self.finished = at

    def _on_holdup(self, at: float, record: Record) -> None:
        self.holdups.append((at, record["text"]))

    def _on_round_trip(self, at: float, record: Record) -> None:
        self.round_trips.append(record["seconds"])

    def _on_queue(self, at: float, record: Record) -> None:
        self.queues.append(record)

    def _on_requested(self, at: float, record: Record) -> None:
        number, name, description = record["allocation"], record["name"], record["description"]
        self.allocations[number] = AllocationRecord(number, name, description, record["gpus"], record["cluster"], at)

    def _on_submitted(self, at: float, record: Record) -> None:
        self.allocations[record["allocation"]].job_id = record["job_id"]

    def _on_pending(self, at: float, record: Record) -> None:
        self.allocations[record["allocation"]].reason = record["reason"]

    def _on_granted(self, at: float, record: Record) -> None:
        allocation, left = self.allocations[record["allocation"]], record["seconds_left"]
        allocation.job_id, allocation.nodes, allocation.reason = record["job_id"], record["nodes"], ""
        allocation.started, allocation.expires = at, left and at + left

    def _on_released(self, at: float, record: Record) -> None:
        allocation = self.allocations[record["allocation"]]
        allocation.released, allocation.reason = allocation.released or at, record["reason"]

    def _on_ended(self, at: float, record: Record) -> None:
        allocation = self.allocations[record["allocation"]]
        allocation.ended, allocation.reason = at, record["reason"] or allocation.reason

    def _on_cancelled(self, at: float, record: Record) -> None:
        """Written by `snakemake-gpu cancel`, perhaps days after the allocation really ended."""
        self._on_ended(self.died_at(), record)

    def _on_job(self, at: float, record: Record) -> None:
        names = ("jobid", "rule", "wildcards", "attempt", "gpus", "tasks", "cpus", "mem_mb", "runtime")
        given = {name: record[name] for name in names}
        alone = record.get("gpus_alone", math.ceil(record["gpus"]))
        self.jobs[record["job"]] = JobRecord(record["job"], queued=at, gpus_alone=alone, **given)

    def _on_placed(self, at: float, record: Record) -> None:
        job = self.jobs[record["job"]]
        job.state = "starting"
        job.starts.append(Start(record["allocation"], record["nodes"], record["log"], at))

    def _on_running(self, at: float, record: Record) -> None:
        job = self.jobs[record["job"]]
        job.state, start = "running", job.starts[-1]
        start.began, start.step, start.devices = at, record["step"], list(map(tuple, record["devices"]))

    def _on_done(self, at: float, record: Record) -> None:
        job = self.jobs[record["job"]]
        job.state, job.cause = record["state"], record["cause"]
        if job.starts and (start := job.starts[-1]).ended is None:
            start.outcome, start.cause, start.usage = record["outcome"], record["cause"], record["usage"]
            start.devices = list(map(tuple, record["devices"])) or start.devices
            # The node's own measure is better than two polls here.
            start.ended = start.began + record["seconds"] if start.began and record["seconds"] else at
