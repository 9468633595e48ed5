"""Renders the report as one HTML file that needs nothing else."""

import jinja2

from snakemake_gpu_executor.model.units import format_duration
from snakemake_gpu_executor.report import timeline
from snakemake_gpu_executor.report.advice import RuleSummary, advice_on_idleness
from snakemake_gpu_executor.store import baseline
from snakemake_gpu_executor.store.records import RunRecord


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
        totals=record.totals(now),
        rules=rules,
        comparison=baseline.in_words(record, now),
        idleness=advice_on_idleness(record, now),
        timeline=timeline.build(record, now),
    )


def _duration_or_dash(seconds: float | None) -> str:
    return "-" if seconds is None else format_duration(seconds)


def _amount_or_dash(number: float | None, unit: str) -> str:
    return "-" if number is None else f"{number:,.0f} {unit}"
