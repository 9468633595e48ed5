"""Slurm's notations and environment, shared by both halves of the back end."""

import re
from collections import Counter
from collections.abc import Mapping

from snakemake_gpu_executor.schedulers import devices

# These say how to reach Slurm. Any other SLURM_ variable would change what a step or a job gets.
_CONNECTION = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_MPI_TYPE")
_STEERING = ("SLURM_", "SLURMD_", "SRUN_", "SBATCH_", "SALLOC_", "SQUEUE_", "SINFO_", "SCANCEL_", "SCONTROL_")
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
UNREACHABLE = re.compile(
    r"Unable to contact slurm controller|timed out|Zero Bytes|Connection (refused|reset)|temporarily"
    r"|Communication .*failure|backup controller in standby|Try again",
    re.IGNORECASE,
)


def without_slurm(environ: Mapping[str, str], keep: tuple[str, ...] = ()) -> dict[str, str]:
    kept = {k: v for k, v in environ.items() if not k.startswith(_STEERING) or k in _CONNECTION or k in keep}
    devices.clear(kept)
    return kept


def is_srun_step(environ: Mapping[str, str]) -> bool:
    """Batch and interactive steps have no number or a special one, which some releases print as negative."""
    step = environ.get("SLURM_STEP_ID", "")
    return step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP


def fields(line: str) -> dict[str, str]:
    """The `Key=value` pairs of scontrol's output. The first of a key counts, since free text comes last."""
    return dict(reversed(re.findall(r"(?:^|\s)([A-Za-z_/:]+)=(\S*)", line)))


def gpus(gres: str) -> tuple[tuple[str, int], ...]:
    """GPU counts by model in `gpu:a100:2(IDX:0-1),gpu:v100:2(S:0),shard:8` or `gpu(IDX:0,2)`."""
    counts: Counter[str] = Counter()
    for entry, detail in re.findall(r"([^,()]+)(?:\(([^)]*)\))?", gres):
        name, *rest = re.sub(r"^gres[/:]", "", entry).split(":")
        if name != "gpu":
            continue
        count = int(rest.pop()) if rest and rest[-1].isdigit() else range_size(detail.removeprefix("IDX:"))
        counts[next((model for model in rest if model not in ("(null)", "no_consume")), "")] += count
    return tuple((model, count) for model, count in counts.items() if count)


def range_size(ranges: str) -> int:
    """How many numbers `0-3,8` names."""
    return sum(int(last or first) - int(first) + 1 for first, last in re.findall(r"(\d+)(?:-(\d+))?", ranges))
