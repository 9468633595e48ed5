"""`snakemake-gpu plan`: shows what each rule of the workflow asks for, and the first allocations."""

import shlex
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from snakemake_gpu_executor.cli import common
from snakemake_gpu_executor.cli.common import Block, Table
from snakemake_gpu_executor.model.units import format_duration, plural
from snakemake_gpu_executor.plugin.plan import plan as make_plan

# The text explains at most so many refusals of each kind, since each job of a rule may have its own figure.
MAX_REFUSALS = 10

# The options that are ours. All other arguments are Snakemake's.
_OWN_OPTIONS = ("--json", "--scripts")


def main(arguments: Namespace) -> int:
    """Print the plan. The exit code is 1 if any job is sure to be refused."""
    plan = make_plan([argument for argument in arguments.rest if argument not in _OWN_OPTIONS])
    blocks = _describe_rules(plan)
    if not plan["errors"]:
        blocks += ["", *_describe_allocations(plan, shows_scripts="--scripts" in arguments.rest)]
    for refusals in (plan["warnings"], plan["errors"]):
        if refusals:
            blocks += ["", *refusals[:MAX_REFUSALS]]
        if len(refusals) > MAX_REFUSALS:
            blocks.append(f"--json lists {len(refusals) - MAX_REFUSALS} more.")
    common.show(blocks, plan, as_json="--json" in arguments.rest)
    return 1 if plan["errors"] else 0


def _describe_rules(plan: dict[str, Any]) -> list[Block]:
    columns = ("rule", "jobs", "where", "GPUs", "CPUs", "memory", "time")
    jobs = sum(rule["jobs"] for rule in plan["rules"])
    blocks: list[Block] = [Table(columns, [_rule_row(rule) for rule in plan["rules"]]), ""]
    blocks.append(f"{plural(jobs, 'job')} in all.{_describe_gpu_hours(plan)}")
    if plan["is_partial"]:
        blocks.append("A checkpoint may add further jobs, which cannot be checked yet.")
    return blocks


def _rule_row(rule: dict[str, Any]) -> list[object]:
    jobs = str(rule["jobs"])
    if rule["groups"]:
        jobs += f" in {plural(rule['groups'], 'group')}"
    where = ", ".join(rule["partitions"])
    if rule["is_local"]:
        where = "beside Snakemake"
    if rule["refused"]:
        verdict = "REFUSED" if rule["is_refusal_sure"] else "may be refused"
        where = f"{where}; {rule['refused']} {verdict}" if where else verdict
    undeclared = "default" if rule["cpus"] else None
    return [
        rule["rule"],
        jobs,
        where,
        _describe_range(rule["gpus"], "{:.3g}".format),
        _describe_range(rule["cpus"], "{:g}".format),
        _describe_range(rule["mem_mb"], "{:.0f} MB".format) or undeclared,
        _describe_range(rule["seconds"], format_duration) or undeclared,
    ]


def _describe_range(extremes: list[float] | None, describe: Callable[[float], str]) -> str:
    return " to ".join(dict.fromkeys(map(describe, extremes or ())))


def _describe_gpu_hours(plan: dict[str, Any]) -> str:
    if not any(rule["gpus"] for rule in plan["rules"]):
        return ""

    def rules_without(figure: str) -> str:
        return ", ".join(rule["rule"] for rule in plan["rules"] if rule[figure] is None)

    if plan["gpu_hours_declared"] is None:
        declared = f"no runtime is declared for {rules_without('gpu_hours_declared')}"
    else:
        declared = f"{_round_hours(plan['gpu_hours_declared'])} declared"
    if plan["gpu_hours_expected"] is None:
        expected = f"no estimate, since no earlier run here has timed {rules_without('gpu_hours_expected')}"
    else:
        expected = f"{_round_hours(plan['gpu_hours_expected'])} expected from earlier runs"
    return f" GPU-hours: {declared}; {expected}."


def _round_hours(hours: float) -> str:
    return f"{hours:.0f}" if hours >= 100 else f"{hours:.3g}"


def _describe_allocations(plan: dict[str, Any], *, shows_scripts: bool) -> list[str]:
    """Return lines for each kind of allocation. With `shows_scripts`, each has its exact command and script."""
    ready = plural(plan["ready"], "job")
    lines = [f"{ready} ready now; {plural(len(plan['allocations']), 'allocation')} to request.", *plan["notes"]]
    kinds: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for allocation in plan["allocations"]:
        jobs = ", ".join(f"{plural(count, 'job')} of {rule}" for rule, count in allocation["jobs"].items())
        request = f"{allocation['request']}, to start with {jobs}" if jobs else allocation["request"]
        kinds.setdefault((request, allocation["why"]), []).append(allocation)
    for (request, why), allocations in kinds.items():
        lines += [f"- {plural(len(allocations), 'allocation')} of {request}", f"  {why}"]
        for allocation in allocations if shows_scripts else ():
            lines += [f"$ {shlex.join(allocation['command'])}", allocation["script"].rstrip()]
    if kinds and not shows_scripts:
        lines.append(
            "Requests add a little memory and time for Snakemake. They may add much more, so that later jobs can "
            "follow: for a rule without runtime, all the time that it would get by default. Unused time is not billed."
        )
        lines.append("--scripts shows their commands.")
    return lines
