"""`snakemake-gpu plan`: shows the allocations that the ready jobs would get, and submits nothing."""

import shlex
from argparse import Namespace
from typing import Any

from snakemake_gpu_executor.cli import common
from snakemake_gpu_executor.model.units import plural
from snakemake_gpu_executor.plugin.preview import preview


def main(arguments: Namespace) -> int:
    """Print the plan. The exit code is 1 if any ready job cannot run."""
    # The arguments arrive unparsed, and all but --json are Snakemake's.
    as_json = "--json" in arguments.rest
    plan = preview([argument for argument in arguments.rest if argument != "--json"])

    jobs = plural(plan["ready"], "job")
    allocations = plural(len(plan["allocations"]), "allocation")
    lines = [f"{jobs} ready; {allocations} to request."]
    lines += plan["notes"]
    lines += plan["errors"]
    for allocation in plan["allocations"]:
        lines.append("")
        lines += _describe_allocation(allocation)
    common.show(lines, plan, as_json)
    return 1 if plan["errors"] else 0


def _describe_allocation(allocation: dict[str, Any]) -> list[str]:
    """Return lines with the allocation's size, the reason for it, and its exact command and script."""
    heading = f"An allocation: {allocation['request']}"
    if allocation["jobs"]:
        jobs = ", ".join(f"{count} of {rule}" for rule, count in allocation["jobs"].items())
        heading += f", for {jobs}"
    return [
        heading,
        f"Why: {allocation['why']}",
        f"$ {shlex.join(allocation['command'])}",
        allocation["script"].rstrip(),
    ]
