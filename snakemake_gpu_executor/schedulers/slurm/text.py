"""Slurm's notations and environment, shared by both halves of the back end."""

import re
from collections import Counter
from collections.abc import Collection, Mapping

from snakemake_gpu_executor.model import units
from snakemake_gpu_executor.model.cluster import Gres
from snakemake_gpu_executor.schedulers import devices

# These say how to reach Slurm. Any other SLURM_ variable would change what a step or a job gets.
_CONNECTION = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_MPI_TYPE")
_STEERING = ("SLURM_", "SLURMD_", "SRUN_", "SBATCH_", "SALLOC_", "SQUEUE_", "SINFO_", "SCANCEL_", "SCONTROL_")
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
UNREACHABLE = re.compile(
    r"Unable to contact slurm controller|timed out|Zero Bytes|Connection (refused|reset)"
    r"|temporarily (unavailable|unable|disabled)|Communication .*failure|backup controller in standby"
    r"|job record, try again|Slurm.* try again",
    re.IGNORECASE,
)
DENIED = re.compile("Access/permission denied")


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
    for entry, detail in _entries(gres):
        name, *rest = entry.split(":")
        if name != "gpu":
            continue
        count = int(rest.pop()) if rest and rest[-1].isdigit() else range_size(detail.removeprefix("IDX:"))
        counts[next((model for model in rest if model != "no_consume"), "")] += count
    return tuple((model, count) for model, count in counts.items() if count)


def other_gres(gres: str, selecting: Collection[str] = ()) -> tuple[Gres, ...]:
    """`selecting` names those that are not used up, beside the ones that say so."""
    found = []
    for entry, _ in _entries(gres):
        name, count = units.name_and_count(entry.replace(":no_consume", ""))
        if (kind := name.partition(":")[0]) != "gpu":
            found.append(Gres(name, count, ":no_consume" in entry or kind in selecting))
    return tuple(found)


def _entries(gres: str) -> list[tuple[str, str]]:
    """Each with what follows it in parentheses. Some releases print `(null)` where there is no type."""
    return re.findall(r"(?:gres[/:])?([^,()]+)(?:\(([^)]*)\))?", re.sub(r":?\(null\)", "", gres))


def tres(text: str) -> dict[str, str]:
    """Read `cpu=64,gres/gpu=2,mem=250G`."""
    return dict(re.findall(r"([^,=]+)=([^,]*)", text))


def number(value: str | None) -> int | None:
    return int(value) if value and value.isdigit() else None


def range_size(ranges: str) -> int:
    """How many numbers `0-3,8` names."""
    return sum(int(last or first) - int(first) + 1 for first, last in re.findall(r"(\d+)(?:-(\d+))?", ranges))
