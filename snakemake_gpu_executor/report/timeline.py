"""Lanes and bars for the timeline: a lane for each GPU of each allocation, and some for CPU jobs."""

from collections import defaultdict
from typing import Any

from snakemake_gpu_executor.model.layout import describe_devices
from snakemake_gpu_executor.model.units import format_duration
from snakemake_gpu_executor.store.records import AllocationRecord, JobRecord, RunRecord, StartRecord


def build(record: RunRecord, now: float) -> dict[str, Any]:
    """Times are seconds since the run began. A bar is [lane, from, to, top, height, rule, ok, details]."""
    zero = min(record.header.time, now)
    rules = {rule: index for index, rule in enumerate(dict.fromkeys(job.rule for job in record.jobs.values()))}
    runs = defaultdict(list)
    for job in record.jobs.values():
        for start in job.starts:
            if start.began is not None:
                runs[start.allocation].append((start.began, job, start))
    lanes: list[dict[str, Any]] = []
    bars = []

    def since(at: float | None) -> float | None:
        return None if at is None else round(at - zero, 2)

    for allocation in record.allocations.values():
        if allocation.job_id is None:
            continue
        names = _gpu_lanes(allocation, [start for _, _, start in runs[allocation.number]])
        taken: defaultdict[object, list[float]] = defaultdict(list)
        for began, job, start in sorted(runs[allocation.number], key=lambda run: run[0]):
            ended = start.ended or now
            # Jobs that share a GPU are stacked in its lane; jobs without one get as many lanes as they need.
            places: list[tuple[object, float, float]] = []
            for device in start.devices:
                height = min(start.gpus, 1)
                seat = _seat(taken[device], began, ended) if height < 1 else 0
                places.append((device, min(seat * height, 1 - height), height))
            if not places:
                seat = _seat(taken["cpu"], began, ended)
                names.setdefault(seat, "CPU")
                places = [(seat, 0, 1)]
            is_ok, details = start.outcome in (None, "succeeded"), _details(job, start, now)
            for lane, top, height in places:
                index = len(lanes) + list(names).index(lane)
                bars.append([index, since(began), since(ended), top, height, rules[job.rule], is_ok, details])
        for lane, name in (names or {0: "CPU"}).items():
            lanes.append(
                {
                    "name": name,
                    "gpu": not isinstance(lane, int),
                    "allocation": f"Allocation {record.shown_id(allocation.number)}: {allocation.description}",
                    "requested": since(allocation.requested),
                    "started": since(allocation.started),
                    "ended": since(allocation.held_until(now)),
                }
            )
    end = max((allocation.held_until(now) for allocation in record.allocations.values()), default=now)
    return {"seconds": max(now - zero, end - zero, 1), "rules": list(rules), "lanes": lanes, "bars": bars}


def _gpu_lanes(allocation: AllocationRecord, starts: list[StartRecord]) -> dict[object, str]:
    used = sorted({device for start in starts for device in start.devices}, key=lambda d: (d[0], len(d[1]), d[1]))
    names: dict[object, str] = {(node, device): f"{node} GPU {device[:12]}" for node, device in used}
    for node, count in (allocation.nodes or {"queued": allocation.gpus}).items():
        unused = count - sum(where == node for where, _ in used)
        names |= {(node, "", index): f"{node} GPU" for index in range(unused)}
    return names


def _seat(busy_until: list[float], began: float, ended: float) -> int:
    seat = next((index for index, until in enumerate(busy_until) if until <= began + 0.25), len(busy_until))
    busy_until[seat : seat + 1] = [ended]
    return seat


def _details(job: JobRecord, start: StartRecord, now: float) -> str:
    lines = [
        f"Job {job.jobid}: {job.label}",
        f"{start.outcome or 'unfinished'} on {describe_devices(start.devices, start.nodes)}",
        f"waited {format_duration((start.began or now) - job.queued)}, ran {format_duration(start.seconds(now))}",
        start.cause,
    ]
    measures = {"mem_mb": "memory {:.0f} MB", "gpu_mem_mb": "GPU memory {:.0f} MB", "gpu_percent": "GPU {:.0f} % busy"}
    lines.append(", ".join(text.format(start.usage[name]) for name, text in measures.items() if name in start.usage))
    return "\n".join(filter(None, lines))
