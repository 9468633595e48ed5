from argparse import Namespace

from snakemake_gpu_executor.cli import common
from snakemake_gpu_executor.history import History
from snakemake_gpu_executor.run import housekeeping


def main(arguments: Namespace) -> int:
    cancelled, live, lines = [], [], []
    for history in (History(run) for run in common.runs(arguments) if not (run.path / housekeeping.SETTLED).exists()):
        name = history.folder.name
        if history.is_alive():
            live.append(name)
            where = f"process {history.header['pid']} on {history.header['host']}"
            lines.append(f"Run {name} is live, so it was left alone. To cancel it, interrupt Snakemake ({where}).")
        elif history.unended():
            for allocation in housekeeping.cancel(history):
                cancelled.append({"run": name, "job_id": allocation.job_id, "name": allocation.name})
                lines.append(f"Cancelled {allocation.job_id or allocation.name} of run {name}.")
    common.show(lines or ["No allocation is left."], {"cancelled": cancelled, "live_runs": live}, arguments.json)
    return 1 if live and not cancelled else 0
