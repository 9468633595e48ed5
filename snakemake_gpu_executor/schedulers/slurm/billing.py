"""Reads a partition's TRESBillingWeights, and from the cluster's PriorityFlags how they add up."""

import re
from collections.abc import Collection

from snakemake_gpu_executor.model import units
from snakemake_gpu_executor.model.billing import Billing, Combination
from snakemake_gpu_executor.schedulers.slurm import text


def billing_of(weights: str, priority_flags: str, gpu_models: Collection[str]) -> Billing | None:
    """Parse weights such as `CPU=1,Mem=0.25G,GRES/gpu=16`, or return None if there are none.

    A job that may get any of several GPU models is taken to get the dearest.
    """
    by_resource = {name.lower(): _weight(value) for name, value in text.tres(weights).items()}
    if not by_resource:
        return None
    flags = priority_flags.upper().split(",")
    combination = Combination.SUM
    if "MAX_TRES" in flags:
        combination = Combination.LARGEST
    elif "MAX_TRES_GRES" in flags:
        combination = Combination.LARGEST_PLUS_GPUS

    # Slurm counts a GPU twice, as `gres/gpu` and as `gres/gpu:MODEL`, and each may have a weight.
    of_any_gpu = by_resource.get("gres/gpu", 0)
    of_model = max((by_resource.get(f"gres/gpu:{model.lower()}", 0) for model in gpu_models), default=0)
    return Billing(
        gpu=max(of_any_gpu, of_model) if combination is Combination.LARGEST else of_any_gpu + of_model,
        cpu=by_resource.get("cpu", 0),
        mem_mb=by_resource.get("mem", 0),
        node=by_resource.get("node", 0),
        combination=combination,
    )


def _weight(value: str) -> float:
    """Return the weight of one unit. That of memory may be given for a larger unit than a megabyte, as in `0.25G`."""
    match = re.fullmatch(r"(\d*\.?\d+(?:e[+-]?\d+)?)\.?([MGTP]?)", value.strip(), re.IGNORECASE)
    if not match:
        return 0
    number, unit = match.groups()
    return float(number) / units.megabytes(f"1{unit}")
