"""The report as one HTML file that needs nothing else."""

from typing import Any

import jinja2

from snakemake_gpu_executor import yardstick
from snakemake_gpu_executor.history import History
from snakemake_gpu_executor.report import timeline
from snakemake_gpu_executor.report.rules import advice_on_idleness
from snakemake_gpu_executor.units import format_duration


def render(history: History, state: str, now: float, rules: list[dict[str, Any]]) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    templates.filters["duration"] = lambda seconds: "-" if seconds is None else format_duration(seconds)
    templates.filters["amount"] = lambda number, unit: "-" if number is None else f"{number:,.0f} {unit}"
    return templates.get_template("report.html").render(
        run=history.folder.name,
        backend=history.header.get("backend"),
        state=state,
        totals=history.totals(now),
        rules=rules,
        comparison=yardstick.in_words(history, now),
        idleness=advice_on_idleness(history, now),
        timeline=timeline.build(history, now),
    )
