import sys
import time
from argparse import Namespace
from typing import Any

from rich.live import Live

from snakemake_gpu_executor.cli import common
from snakemake_gpu_executor.cli.common import Block, Table
from snakemake_gpu_executor.controller import housekeeping
from snakemake_gpu_executor.model.layout import describe_devices
from snakemake_gpu_executor.model.units import format_duration, format_moment, plural
from snakemake_gpu_executor.protocol.paths import RunFolder
from snakemake_gpu_executor.store import invocation
from snakemake_gpu_executor.store.records import PLACED, UNDER_WAY, JobRecord, RunRecord

REFRESH = 2.0
MAX_ROWS = 40
LINE_WIDTH = 100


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
    orphans = common.catch_up(record) if state != "live" else []
    if state == "dead":
        now = time.time() if orphans else max(now, record.last_seen)
    allocations: list[dict[str, Any]] = []
    for a in record.allocations.values():
        is_gone = state != "live" and a.number not in orphans
        allocations.append(
            {
                "allocation": a.number,
                "job_id": a.job_id,
                "state": "ended" if is_gone else "orphaned" if a.number in orphans and not a.lingers_until else a.state,
                "request": a.description,
                "nodes": a.nodes,
                "seconds_left": max(a.expires - time.time(), 0) if a.expires and not (is_gone or a.ended) else None,
                "reason": a.reason,
                **({"lingers_until": a.lingers_until} if a.lingers_until and not is_gone else {}),
            }
        )
    why = _why_jobs_wait(record)
    is_known = state == "live" or (state == "dead" and invocation.read(run) is not None)
    jobs = [_job(record, job, state, is_known, now, why) for job in record.jobs.values()]
    end = _end(record) if state == "live" else None
    data = {
        "run": run.name,
        "state": state,
        "allocations": allocations,
        "jobs": jobs,
        "totals": record.totals(now),
        **({"end": end} if state == "live" else {}),
    }

    blocks: list[Block] = [f"Run {run.name} ({record.header.backend}) is {state}.", *record.summary(now)]
    if end:
        soonest, latest = (format_duration(end[bound] - now) for bound in ("earliest", "latest"))
        later = " Further jobs are not known yet, or too far ahead, so it may end later." * end["is_partial"]
        blocks.append(f"Estimated end: in {soonest} to {latest}, by {format_moment(end['latest'])}.{later}")
    if state == "dead":
        running = sum(job["state"] in PLACED for job in jobs)
        left = f"{plural(len(orphans), 'allocation')} left" + f", with {plural(running, 'job')} running" * is_known
        blocks.append(f"It has {left}. {housekeeping.ways_on(record)}")
    elif until := max((a.get("lingers_until", 0) for a in allocations), default=0):
        blocks.append(f"It holds allocations until {format_moment(until)}. `snakemake-gpu cancel` gives them back.")
    elif orphans:
        blocks.append("It left allocations behind. `snakemake-gpu cancel` removes them.")
    everything = everything or (state != "live" and len(jobs) <= MAX_ROWS)
    listed = [job for job in jobs if everything or job["state"] not in ("succeeded", "withdrawn")]
    listed.sort(key=lambda job: job["state"] == "waiting")
    shown = listed if everything else listed[: MAX_ROWS + sum(job["state"] == "running" for job in listed)]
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
            ("job", "rule", "state", "allocation", "where", "time", "why, or last log line"),
            [
                (
                    j["jobid"],
                    j["label"],
                    j["state"],
                    j["allocation"] and record.shown_id(j["allocation"]),
                    j["where"],
                    format_duration(j["seconds"]),
                    j["why"] or (j.get("last_line", ""))[:LINE_WIDTH],
                )
                for j in shown
            ],
        ),
    ]
    if len(shown) < len(listed):
        blocks.append(f"… and {len(listed) - len(shown)} more; --all lists them.")
    return data, blocks


def _end(record: RunRecord) -> dict[str, Any] | None:
    if not (forecast := record.forecast):
        return None
    earliest, latest = (max(bound, time.time()) for bound in (forecast.earliest, forecast.latest))
    return {"earliest": earliest, "latest": latest, "is_partial": forecast.is_partial}


def _job(
    record: RunRecord, job: JobRecord, run_state: str, is_known: bool, now: float, why_waiting: str
) -> dict[str, Any]:
    state, start = job.state, job.starts[-1] if job.starts and job.state != "waiting" else None
    why = why_waiting if state == "waiting" else job.cause
    if run_state != "live" and state == "waiting" and job.starts and job.starts[-1].began:
        state, why = "interrupted", job.cause
    elif run_state != "live" and state in UNDER_WAY and not (is_known and state in PLACED):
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
        **({"last_line": common.last_line(record, job)} if state == "running" else {}),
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
