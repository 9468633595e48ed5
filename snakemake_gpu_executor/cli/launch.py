"""`snakemake-gpu launch`: from a rule's command, runs a program once for each of the job's tasks."""

from argparse import Namespace

from snakemake_gpu_executor.agent.launch import launch
from snakemake_gpu_executor.model.errors import GpuError


def main(arguments: Namespace) -> int:
    if not arguments.rest:
        raise GpuError("launch needs a command, as in `snakemake-gpu launch python train.py`.")
    return launch(arguments.rest)
