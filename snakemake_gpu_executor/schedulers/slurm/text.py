"""Parsers for Slurm's notations, and the cleaning of its environment. Both halves of the back end use them."""

import re
from collections import Counter
from collections.abc import Collection, Mapping

from snakemake_gpu_executor.model import units
from snakemake_gpu_executor.model.cluster import Gres
from snakemake_gpu_executor.schedulers import devices

# The `Key=value` pairs of one partition, node or job, as scontrol prints them.
ScontrolFields = Mapping[str, str]

# Slurm's commands read variables with these prefixes as options, which would change what a step or a job gets.
_OPTION_PREFIXES = ("SLURM_", "SLURMD_", "SRUN_", "SBATCH_", "SALLOC_", "SQUEUE_", "SINFO_", "SCANCEL_", "SCONTROL_")
# These variables say how to reach Slurm, so they are always kept.
_CONNECTION_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_MPI_TYPE")
# Step numbers from here on are reserved, as for the batch script and the interactive shell.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
# Matches the errors that mean that slurmctld is down or busy, so that the same command may work later.
UNREACHABLE = re.compile(
    r"Unable to contact slurm controller|timed out|Zero Bytes|Connection (refused|reset)"
    r"|temporarily (unavailable|unable|disabled)|Communication .*failure|backup controller in standby"
    r"|job record, try again|Slurm.* try again",
    re.IGNORECASE,
)
# Matches scontrol's error for what the site hides with PrivateData.
DENIED = re.compile("Access/permission denied")


def without_slurm(environ: Mapping[str, str], keep: tuple[str, ...] = ()) -> dict[str, str]:
    """Return the environment without Slurm's variables and the lists of visible GPUs, except for those in `keep`."""
    kept = {
        name: value
        for name, value in environ.items()
        if not name.startswith(_OPTION_PREFIXES) or name in _CONNECTION_VARIABLES or name in keep
    }
    devices.clear(kept)
    return kept


def is_srun_step(environ: Mapping[str, str]) -> bool:
    """Return whether this is the environment of a step that srun has started.

    Batch and interactive steps have no number or a special one, which some releases print as negative.
    """
    step = environ.get("SLURM_STEP_ID")
    if step is None:  # A packed job with one task has its step's variables, except for the id.
        return "SLURM_STEP_NUM_TASKS" in environ
    return step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP


def fields(line: str) -> ScontrolFields:
    """Parse the `Key=value` pairs of scontrol's output.

    The first value of a key counts, since free text that may look like a pair comes last.
    """
    pairs = re.findall(r"(?:^|\s)([A-Za-z_/:]+)=(\S*)", line)
    return dict(reversed(pairs))


def gpus(gres: str) -> tuple[tuple[str, int], ...]:
    """Return the GPU count of each model in a GRES list. The model is "" where the list names none.

    Lists look like `gpu:a100:2(IDX:0-1),gpu:v100:2(S:0),shard:8`, or like `gpu(IDX:0,2)`, which has no count.
    """
    counts: Counter[str] = Counter()
    for entry, detail in _gres_entries(gres):
        name, *rest = entry.split(":")
        if name != "gpu":
            continue
        has_count = bool(rest) and rest[-1].isdigit()
        count = int(rest.pop()) if has_count else range_size(detail.removeprefix("IDX:"))
        model = next((word for word in rest if word != "no_consume"), "")
        counts[model] += count
    return tuple((model, count) for model, count in counts.items() if count)


def other_gres(gres: str, selecting: Collection[str] = ()) -> tuple[Gres, ...]:
    """Return the entries of a GRES list that are not GPUs.

    An entry only selects nodes, and is not used up, if it says `no_consume` or if `selecting` names it.
    """
    found = []
    for entry, _ in _gres_entries(gres):
        name, count = units.name_and_count(entry.replace(":no_consume", ""))
        untyped_name = name.partition(":")[0]
        if untyped_name != "gpu":
            only_selects = ":no_consume" in entry or untyped_name in selecting
            found.append(Gres(name, count, only_selects))
    return tuple(found)


def _gres_entries(gres: str) -> list[tuple[str, str]]:
    """Split a GRES list into its entries, each with what follows it in parentheses."""
    # Some releases print `(null)` where there is no type.
    gres = re.sub(r":?\(null\)", "", gres)
    return re.findall(r"(?:gres[/:])?([^,()]+)(?:\(([^)]*)\))?", gres)


def tres(text: str) -> dict[str, str]:
    """Parse a list such as `cpu=64,gres/gpu=2,mem=250G`."""
    return dict(re.findall(r"([^,=]+)=([^,]*)", text))


def names(listed: str | None) -> list[str]:
    """Return the accounts or QOS in a list in lower case, which is how Slurm compares them."""
    return [name.strip().lower() for name in (listed or "").split(",") if name.strip()]


def number(value: str | None) -> int | None:
    """Return the value as a number, or None if it is missing or a word such as UNLIMITED."""
    return int(value) if value and value.isdigit() else None


def range_size(ranges: str) -> int:
    """Return how many numbers a list of ranges names: 5 for `0-3,8`."""
    bounds = re.findall(r"(\d+)(?:-(\d+))?", ranges)
    return sum(int(last or first) - int(first) + 1 for first, last in bounds)
