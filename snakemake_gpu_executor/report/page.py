"""The report as one HTML file that needs nothing else."""

from typing import Any

import jinja2

from snakemake_gpu_executor.model.units import format_duration
from snakemake_gpu_executor.report import timeline
from snakemake_gpu_executor.report.rules import advice_on_idleness
from snakemake_gpu_executor.store import baseline
from snakemake_gpu_executor.store.records import RunRecord


def render(record: RunRecord, state: str, now: float, rules: list[dict[str, Any]]) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    templates.filters["duration"] = lambda seconds: "-" if seconds is None else format_duration(seconds)
    templates.filters["amount"] = lambda number, unit: "-" if number is None else f"{number:,.0f} {unit}"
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
