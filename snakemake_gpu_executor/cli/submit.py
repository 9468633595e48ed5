"""`snakemake-gpu submit`: runs Snakemake in a batch job, and returns."""

import os
import shlex
from argparse import Namespace

from snakemake_gpu_executor.cli import common
from snakemake_gpu_executor.plugin.submit import submit

# The options that are ours. All other arguments are Snakemake's.
_OWN_OPTIONS = ("--json", "--keep-changed")


def main(arguments: Namespace) -> int:
    as_json = "--json" in arguments.rest
    started_in = os.getcwd()
    words = [argument for argument in arguments.rest if argument not in _OWN_OPTIONS]
    submitted = submit(words, keeps_changed="--keep-changed" in arguments.rest)
    if not submitted:
        common.show(["Nothing is to be done, so nothing was submitted."], {"run": None, "job_id": None}, as_json)
        return 0

    workdir = submitted.run.workdir
    where = "" if workdir.samefile(started_in) else f" --directory {shlex.quote(str(workdir))}"
    lines = [
        f"Snakemake will run in batch job {submitted.job_id}: {submitted.spec.describe()}. You can log off.",
        "A second job will wait in the queue, to take over if that one runs out of time or is lost.",
        f"  snakemake-gpu status{where}   shows the progress",
        f"  snakemake-gpu logs{where}     prints Snakemake's output",
        f"  snakemake-gpu cancel{where}   stops the workflow",
    ]
    common.show(lines, {"run": submitted.run.name, "job_id": submitted.job_id, "directory": str(workdir)}, as_json)
    return 0
