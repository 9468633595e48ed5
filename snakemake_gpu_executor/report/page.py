"""Renders the report as one HTML file. Its timeline has a lane for each GPU of each allocation."""

from collections import defaultdict
from typing import Any, NamedTuple

import jinja2

from snakemake_gpu_executor.model.results import Device
from snakemake_gpu_executor.model.shapes import describe_devices
from snakemake_gpu_executor.model.units import format_duration
from snakemake_gpu_executor.report.advice import RuleSummary, advice_on_idleness
from snakemake_gpu_executor.store import baseline
from snakemake_gpu_executor.store.records import AllocationRecord, JobRecord, RunRecord, StartRecord
from snakemake_gpu_executor.store.totals import describe_failures, run_totals


def render(record: RunRecord, state: str, now: float, rules: list[RuleSummary]) -> str:
    """Return the page of a run whose `state` is "live", "finished" or "dead"."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    templates.filters["duration"] = _duration_or_dash
    templates.filters["amount"] = _amount_or_dash
    return templates.get_template("report.html").render(
        run=record.folder.name,
        backend=record.header.backend,
        state=state,
        totals=run_totals(record, now),
        describe_failures=describe_failures,
        rules=rules,
        comparison=baseline.in_words(record, now),
        idleness=advice_on_idleness(record, now),
        timeline=_timeline_data(record, now),
    )


def _duration_or_dash(seconds: float | None) -> str:
    return "-" if seconds is None else format_duration(seconds)


def _amount_or_dash(number: float | None, unit: str) -> str:
    return "-" if number is None else f"{number:,.0f} {unit}"


# Two jobs that seem to overlap by up to this many seconds are still drawn in one row.
MAX_OVERLAP_SECONDS = 0.25
# A device's name may be a UUID, of which a lane's label shows this many characters.
MAX_DEVICE_LABEL = 12

# The measurements that a bar's details show, by their key in a start's usage.
_USAGE_FORMATS = {
    "mem_mb": "memory {:.0f} MB",
    "gpu_mem_mb": "GPU memory {:.0f} MB",
    "gpu_percent": "GPU {:.0f} % busy",
}


class Bar(NamedTuple):
    """One start of a job in one lane. report.js reads the fields by position."""

    lane: int  # an index into the timeline's lanes
    began: float
    ended: float
    top: float  # as a part of the lane's height
    height: float  # likewise
    rule: int  # an index into the timeline's rules
    is_ok: bool  # succeeded, or not yet ended
    details: str  # shown on hover


class _BegunStart(NamedTuple):
    """A start whose job began to run, unlike one that was only placed."""

    job: JobRecord
    start: StartRecord
    began: float
    ended: float


def _timeline_data(record: RunRecord, now: float) -> dict[str, Any]:
    """Return the data that report.js draws. Its times are seconds since the run began."""
    timeline = _Timeline(record, now)
    starts_by_allocation = _begun_starts(record, now)
    for allocation in record.allocations.values():
        # An allocation without an id never reached the queue.
        if allocation.job_id is not None:
            timeline.add_allocation(allocation, starts_by_allocation[allocation.number])

    # A lingering allocation outlasts its run.
    end = now
    for allocation in record.allocations.values():
        end = max(end, allocation.held_until(now))
    return {
        "seconds": max(end - timeline.origin, 1),
        "rules": list(timeline.rule_indexes),
        "lanes": timeline.lanes,
        "bars": timeline.bars,
    }


def _begun_starts(record: RunRecord, now: float) -> defaultdict[int, list[_BegunStart]]:
    """Return the starts that began to run, by the number of their allocation."""
    by_allocation = defaultdict(list)
    for job in record.jobs.values():
        for start in job.starts:
            if start.began is not None:
                begun = _BegunStart(job, start, start.began, start.ended or now)
                by_allocation[start.allocation].append(begun)
    return by_allocation


class _Rows:
    """Puts jobs that overlap in time into different rows."""

    def __init__(self) -> None:
        self._busy_until: list[float] = []

    def __len__(self) -> int:
        return len(self._busy_until)

    def take(self, begun: _BegunStart) -> int:
        """Occupy the first free row, and return its index. Jobs must come in the order in which they began."""
        for row, busy_until in enumerate(self._busy_until):
            if busy_until <= begun.began + MAX_OVERLAP_SECONDS:
                self._busy_until[row] = begun.ended
                return row
        self._busy_until.append(begun.ended)
        return len(self._busy_until) - 1


class _Timeline:
    """The lanes and bars of the allocations that have been added so far."""

    def __init__(self, record: RunRecord, now: float) -> None:
        self._record = record
        self._now = now
        self.origin = min(record.header.time, now)
        self.lanes: list[dict[str, Any]] = []
        self.bars: list[Bar] = []
        self.rule_indexes: dict[str, int] = {}
        for job in record.jobs.values():
            self.rule_indexes.setdefault(job.rule, len(self.rule_indexes))

    def add_allocation(self, allocation: AllocationRecord, starts: list[_BegunStart]) -> None:
        """Add an allocation's bars, and its lanes: used GPUs, unused GPUs, and then CPU lanes."""
        device_lanes = self._add_gpu_lanes(allocation, _used_devices(starts))
        first_cpu_lane = len(self.lanes)
        has_gpu_lanes = bool(device_lanes) or any(_gpus_by_node(allocation).values())

        rows_in_gpu: defaultdict[Device, _Rows] = defaultdict(_Rows)
        cpu_rows = _Rows()
        for begun in sorted(starts, key=lambda begun: begun.began):
            # Jobs that share a GPU are stacked in its lane, each as high as its part.
            height = min(begun.start.gpus, 1)
            for device in begun.start.devices:
                row = rows_in_gpu[device].take(begun) if height < 1 else 0
                top = min(row * height, 1 - height)
                self._add_bar(begun, lane=device_lanes[device], top=top, height=height)
            # Jobs without a GPU get as many lanes as they need.
            if not begun.start.devices:
                lane = first_cpu_lane + cpu_rows.take(begun)
                self._add_bar(begun, lane=lane, top=0, height=1)

        # Every allocation needs a lane, to show its time in the queue.
        cpu_lanes = len(cpu_rows) if has_gpu_lanes else max(len(cpu_rows), 1)
        for _ in range(cpu_lanes):
            self._add_lane(allocation, "CPU", is_gpu=False)

    def _add_gpu_lanes(self, allocation: AllocationRecord, used: list[Device]) -> dict[Device, int]:
        """Add a lane for each of the allocation's GPUs, and return the lane of each used one."""
        device_lanes = {}
        for node, device in used:
            device_lanes[node, device] = len(self.lanes)
            self._add_lane(allocation, f"{node} GPU {device[:MAX_DEVICE_LABEL]}", is_gpu=True)
        # The journal names a device only once a job has had it.
        used_nodes = [node for node, _ in used]
        for node, gpus in _gpus_by_node(allocation).items():
            for _ in range(gpus - used_nodes.count(node)):
                self._add_lane(allocation, f"{node} GPU", is_gpu=True)
        return device_lanes

    def _add_lane(self, allocation: AllocationRecord, name: str, *, is_gpu: bool) -> None:
        shown_id = self._record.shown_id(allocation.number)
        started = None if allocation.started is None else self._relative(allocation.started)
        self.lanes.append(
            {
                "name": name,
                "gpu": is_gpu,
                "allocation": f"Allocation {shown_id}: {allocation.description}",
                "requested": self._relative(allocation.requested),
                "started": started,
                "ended": self._relative(allocation.held_until(self._now)),
            }
        )

    def _add_bar(self, begun: _BegunStart, *, lane: int, top: float, height: float) -> None:
        bar = Bar(
            lane=lane,
            began=self._relative(begun.began),
            ended=self._relative(begun.ended),
            top=top,
            height=height,
            rule=self.rule_indexes[begun.job.rule],
            is_ok=begun.start.outcome in (None, "succeeded"),
            details=_details(begun.job, begun.start, self._now),
        )
        self.bars.append(bar)

    def _relative(self, unix_time: float) -> float:
        """Return the seconds since the run began."""
        return round(unix_time - self.origin, 2)


def _gpus_by_node(allocation: AllocationRecord) -> dict[str, int]:
    """Return the GPUs granted on each node or, before the grant, those requested."""
    return allocation.nodes or {"queued": allocation.gpus}


def _used_devices(starts: list[_BegunStart]) -> list[Device]:
    """Return the devices that these starts had, in the order of their lanes."""
    devices: set[Device] = set()
    for begun in starts:
        devices.update(begun.start.devices)

    def order(device: Device) -> tuple[str, int, str]:
        # Names are text, and shorter ones go first so that "2" comes before "10".
        node, name = device
        return node, len(name), name

    return sorted(devices, key=order)


def _details(job: JobRecord, start: StartRecord, now: float) -> str:
    """Return the lines that appear when the pointer is on a bar."""
    outcome = start.outcome or "unfinished"
    waited = (start.began or now) - job.queued
    lines = [
        f"Job {job.jobid}: {job.label}",
        f"{outcome} on {describe_devices(start.devices, start.nodes)}",
        f"waited {format_duration(waited)}, ran {format_duration(start.seconds(now))}",
    ]
    if start.message:
        lines.append(start.message)
    measurements = []
    for name, template in _USAGE_FORMATS.items():
        if name in start.usage:
            measurements.append(template.format(start.usage[name]))
    if measurements:
        lines.append(", ".join(measurements))
    return "\n".join(lines)
