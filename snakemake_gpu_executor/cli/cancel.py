from argparse import Namespace

from snakemake_gpu_executor.cli import common
from snakemake_gpu_executor.runtime import housekeeping


def main(arguments: Namespace) -> int:
    cancelled, live, lines = [], [], []
    unsettled = (run for run in common.runs(arguments) if not (run.path / housekeeping.SETTLED).exists())
    for record in map(common.read, unsettled):
        name = record.folder.name
        if record.is_alive():
            live.append(name)
            where = f"process {record.header.pid} on {record.header.host}"
            lines.append(f"Run {name} is live, so it was left alone. To cancel it, interrupt Snakemake ({where}).")
        elif record.unended():
            for allocation in housekeeping.cancel(record):
                cancelled.append({"run": name, "job_id": allocation.job_id, "name": allocation.name})
                lines.append(f"Cancelled allocation {allocation.job_id or allocation.name} of run {name}.")
    common.show(lines or ["No allocation is left."], {"cancelled": cancelled, "live_runs": live}, arguments.json)
    return 1 if live and not cancelled else 0
