import shlex
from argparse import Namespace

from snakemake_gpu_executor.cli import common
from snakemake_gpu_executor.model.units import plural
from snakemake_gpu_executor.plugin.preview import preview


def main(arguments: Namespace) -> int:
    plan = preview([word for word in arguments.rest if word != "--json"])
    lines = [f"{plural(plan['ready'], 'job')} ready; {plural(len(plan['allocations']), 'allocation')} to request."]
    lines += [*plan["notes"], *plan["errors"]]
    for allocation in plan["allocations"]:
        rules = ", ".join(f"{count} of {rule}" for rule, count in allocation["jobs"].items())
        lines += [
            "",
            f"An allocation: {allocation['request']}" + f", for {rules}" * bool(rules),
            f"Why: {allocation['why']}",
        ]
        lines += [f"$ {shlex.join(allocation['command'])}", allocation["script"].rstrip()]
    common.show(lines, plan, "--json" in arguments.rest)
    return 1 if plan["errors"] else 0
