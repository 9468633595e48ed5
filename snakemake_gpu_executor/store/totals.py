"""Adds up a run's jobs, failures and GPU-hours, for its closing lines, `status` and `report`."""

import collections
import itertools
from collections.abc import Collection, Mapping
from typing import Any

from snakemake_gpu_executor.model.results import CAUSES_IN_WORDS
from snakemake_gpu_executor.model.units import plural, printable
from snakemake_gpu_executor.store import progress
from snakemake_gpu_executor.store.progress import last_attempts, state_in_words
from snakemake_gpu_executor.store.records import JobRecord, RunRecord

# A summary explains at most so many different refusals.
MAX_REFUSALS_NAMED = 5


def describe_refusals(jobs: Collection[JobRecord]) -> list[str]:
    """Return a line for each reason, since a thousand refused jobs usually share one mistake."""
    rules_by_reason = collections.defaultdict(list)
    for job in jobs:
        if job.state == "rejected":
            rules_by_reason[" ".join(job.message.split())].append(job.rule)
    lines = []
    for reason, rules in itertools.islice(rules_by_reason.items(), MAX_REFUSALS_NAMED):
        names = sorted(set(rules))
        of_rules = f"rule {names[0]}" if len(names) == 1 else f"rules {', '.join(names)}"
        lines.append(printable(f"Refused: {plural(len(rules), 'job')} of {of_rules}. {reason}"))
    if len(rules_by_reason) > MAX_REFUSALS_NAMED:
        lines.append("`snakemake-gpu status --all` has the other refusals.")
    return lines


def failures_by_cause(jobs: Collection[JobRecord]) -> dict[str, int]:
    return dict(collections.Counter(job.cause for job in jobs if job.cause))


def describe_failures(failures: Mapping[str, int]) -> str:
    """Return a text such as "GPU memory (2), own error (1)"."""
    return ", ".join(f"{CAUSES_IN_WORDS[cause]} ({count})" for cause, count in failures.items())


def gpu_seconds_lingered(record: RunRecord, now: float) -> float:
    return sum(allocation.granted_gpus * allocation.lingered(now) for allocation in record.allocations.values())


def _billing_hours(record: RunRecord, now: float) -> float | None:
    """Return what the allocations were charged by the site's weights, or None unless all with GPUs have any."""
    charges = []
    for allocation in record.allocations.values():
        if allocation.started is None:
            continue
        if allocation.billing is not None:
            charges.append(allocation.billing * (allocation.held_until(now) - allocation.started))
        elif allocation.gpus:
            return None
    return sum(charges) / 3600 if charges else None


def run_totals(record: RunRecord, now: float) -> dict[str, Any]:
    """Return the run's figures, as `status` and `report` print them in JSON."""
    started = 0
    gpu_seconds_held = 0.0
    for allocation in record.allocations.values():
        if allocation.started is not None:
            started += 1
            seconds = allocation.held_until(now) - (allocation.started or now)
            gpu_seconds_held += allocation.granted_gpus * seconds
    gpu_seconds_used = 0.0
    for job in record.jobs.values():
        for start in job.starts:
            gpu_seconds_used += record.gpu_seconds_used(start, now)
    jobs_by_state = collections.Counter(job.state for job in last_attempts(record.jobs.values()))
    totals = {
        "jobs": dict(jobs_by_state),
        "allocations": started,
        "seconds": now - min(record.header.time, now),
        "gpu_hours_held": gpu_seconds_held / 3600,
        "gpu_hours_used": gpu_seconds_used / 3600,
    }
    if failures := failures_by_cause(record.jobs.values()):
        totals["failures"] = failures
    if (billing_hours := _billing_hours(record, now)) is not None:
        totals["billing_hours"] = billing_hours
    return totals


def run_summary(record: RunRecord, now: float) -> list[str]:
    """Return the totals for the user, and why any jobs were refused."""
    totals = run_totals(record, now)
    jobs = last_attempts(record.jobs.values())
    text = _describe_jobs(record, jobs, totals)
    succeeded = sum(len(job.member_rules) for job in jobs if job.state == "succeeded")
    if (local_jobs := record.concluded_by_rule.total() - succeeded) > 0:
        text += f" Snakemake itself ran {plural(local_jobs, 'local job')}."
    return [text, *describe_refusals(jobs), describe_gpu_hours(record, totals, now)]


def _describe_jobs(record: RunRecord, jobs: Collection[JobRecord], totals: Mapping[str, Any]) -> str:
    by_word = collections.Counter(state_in_words(job, record) for job in jobs)
    # The DAG also has jobs that never became ready, of which there is no record.
    waiting = progress.total(progress.progress_by_rule(record, jobs)).waiting
    del by_word["withdrawn"]
    by_word["not run" if record.finished else "waiting"] = waiting
    counts = ", ".join(f"{count} {word}" for word, count in by_word.items() if count)
    text = f"Jobs: {counts or 'none'}, in {plural(totals['allocations'], 'allocation')}."
    if failures := totals.get("failures"):
        text += f" Failed attempts by cause: {describe_failures(failures)}."
    return text


def describe_gpu_hours(record: RunRecord, totals: Mapping[str, Any], now: float) -> str:
    held = totals["gpu_hours_held"]
    used = totals["gpu_hours_used"]
    percentage = f" ({used / held:.0%})" if held else ""
    hours = f"GPU-hours: {held:.3f} held, {used:.3f} used{percentage}."
    lingered = gpu_seconds_lingered(record, now)
    if lingered > 1:
        hours += f" Of those held, {lingered / 3600:.3f} lingered after the run."
    if "billing_hours" in totals:
        hours += f" By the site's billing weights: {totals['billing_hours']:.3f} billing-hours."
    return hours
