import sys
import time
from argparse import Namespace
from typing import Any

from rich.live import Live

from snakemake_gpu_executor.cli import common
from snakemake_gpu_executor.cli.common import Block, Table
from snakemake_gpu_executor.journal.reader import JobRecord, RunRecord
from snakemake_gpu_executor.model.layout import describe_devices
from snakemake_gpu_executor.model.units import format_duration
from snakemake_gpu_executor.protocol.folders import RunFolder
from snakemake_gpu_executor.runtime import housekeeping

REFRESH = 2.0
MOST_ROWS = 40


def main(arguments: Namespace) -> int:
    run = common.runs(arguments)[-1]
    data, blocks = _status(run, arguments.all)
    if arguments.watch and sys.stdout.isatty() and not arguments.json:
        with Live(common.renderable(blocks), auto_refresh=False) as live:
            while data["state"] == "live":
                time.sleep(REFRESH)
                data, blocks = _status(run, arguments.all)
                live.update(common.renderable(blocks), refresh=True)
        return 0
    common.show(blocks, data, arguments.json)
    while arguments.watch and data["state"] == "live":
        time.sleep(REFRESH)
        data, blocks = _status(run, arguments.all)
        common.show(["", *blocks], data, arguments.json)
    return 0


def _status(run: RunFolder, everything: bool) -> tuple[dict[str, Any], list[Block]]:
    record = common.read(run)
    state, now = common.condition(record)
    # A dead run's journal has stopped, so the scheduler is asked what is left.
    orphans = [a.number for a in housekeeping.survivors(record)] if state != "live" else []
    allocations: list[dict[str, Any]] = []
    for a in record.allocations.values():
        is_gone = state != "live" and a.number not in orphans
        allocations.append(
            {
                "allocation": a.number,
                "job_id": a.job_id,
                "state": "ended" if is_gone else "orphaned" if a.number in orphans else a.state,
                "request": a.description,
                "nodes": a.nodes,
                "seconds_left": max(a.expires - time.time(), 0) if a.expires and not (is_gone or a.ended) else None,
                "reason": a.reason,
            }
        )
    why = _why_jobs_wait(record)
    jobs = [_job(job, state, now, why) for job in record.jobs.values()]
    data = {"run": run.name, "state": state, "allocations": allocations, "jobs": jobs, "totals": record.totals(now)}

    blocks: list[Block] = [f"Run {run.name} ({record.header.backend}) is {state}.", *record.summary(now)]
    if orphans:
        blocks.append("It left allocations behind. `snakemake-gpu cancel` removes them.")
    everything = everything or (state != "live" and len(jobs) <= MOST_ROWS)
    listed = [job for job in jobs if everything or job["state"] not in ("succeeded", "withdrawn")]
    listed.sort(key=lambda job: job["state"] == "waiting")
    shown = listed if everything else listed[: MOST_ROWS + sum(job["state"] == "running" for job in listed)]
    blocks += [
        Table(
            ("allocation", "state", "nodes", "time left", "request", "reason"),
            [
                (
                    *(record.shown_id(a["allocation"]), a["state"], ",".join(a["nodes"])),
                    *(a["seconds_left"] and format_duration(a["seconds_left"]), a["request"], a["reason"]),
                )
                for a in allocations
                if everything or a["state"] != "ended"
            ],
        ),
        Table(
            ("job", "rule", "state", "allocation", "where", "time", "why"),
            [
                (
                    j["jobid"],
                    j["label"],
                    j["state"],
                    j["allocation"] and record.shown_id(j["allocation"]),
                    j["where"],
                    format_duration(j["seconds"]),
                    j["why"],
                )
                for j in shown
            ],
        ),
    ]
    if len(shown) < len(listed):
        blocks.append(f"… and {len(listed) - len(shown)} more; --all lists them.")
    return data, blocks


def _job(job: JobRecord, run_state: str, now: float, why_waiting: str) -> dict[str, Any]:
    state, start = job.state, job.starts[-1] if job.starts and job.state != "waiting" else None
    why = why_waiting if state == "waiting" else job.cause
    if run_state != "live" and state in ("waiting", "starting", "running"):
        state, why = ("not started" if state == "waiting" else "unknown"), "the run ended first"
    return {
        "jobid": job.jobid,
        "rule": job.rule,
        "wildcards": job.wildcards,
        "label": job.label,
        "attempt": job.attempt,
        "state": state,
        "allocation": start and start.allocation,
        "step": start and start.step,
        "devices": start.devices if start else [],
        "where": start and describe_devices(start.devices, start.nodes),
        "seconds": start.seconds(now) if start else now - job.queued,
        "why": why,
    }


def _why_jobs_wait(record: RunRecord) -> str:
    if pending := [allocation for allocation in record.allocations.values() if allocation.state == "pending"]:
        first = pending[0]
        name = record.shown_id(first.number) or first.name
        return f"allocation {name} is pending" + f" ({first.reason})" * bool(first.reason)
    latest_request = max((a.requested for a in record.allocations.values() if a.job_id), default=0.0)
    if record.holdups and record.holdups[-1].time > latest_request - 1:
        return record.holdups[-1].text
    return "no share is free"
