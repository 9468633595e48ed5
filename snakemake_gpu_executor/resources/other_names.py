"""Resources under names that a workflow chose for itself.

An alias is read if its value has only one meaning. For a resource that is not read,
the other functions work out what the user may have wanted, for a warning.
"""

import difflib
import functools
import math
import re
from dataclasses import replace

from snakemake_gpu_executor.resources.declared import TIME_WITH_UNIT, Spelling, clean
from snakemake_gpu_executor.resources.dialect import Dialect

# How alike, by difflib's ratio, a name must be to a known one to count as a typo.
_MIN_SIMILARITY = 0.72
_MIN_SIMILARITY_OF_ANY_NAME = 0.9

# Snakemake adds these resources to jobs by itself.
_SNAKEMAKES_OWN = ("_cores", "_nodes", "mem", "mem_mib", "disk", "disk_mib", "tmpdir")

# Matches H:MM:SS, a time that begins with days as in 1-12, or a time with a unit.
_UNAMBIGUOUS_TIME = r"\d+:\d\d:\d\d|\d+-\d+(:\d\d){0,2}|" + TIME_WITH_UNIT

# Matches in a name that is about GPUs. The lookbehind keeps out "progress".
_GPU_NAME = re.compile(r"gpu|cuda|nvidia|vram|(?<![a-z])gres", re.IGNORECASE)
# Matches in a value that holds a scheduler's option for GPUs.
_GPU_OPTION = re.compile(r"\bgres[= ]gpu|(^|\s)--?gpus?\b|\bngpus_")

# Maps patterns for resources that are not read to the canonical name to suggest.
_SUGGESTIONS = {
    r"(wall|run|max)?_?time(_?limit|_(h|hr|hrs|hours?|m|mins?|minutes|s|sec))?|hours?|days?": "runtime",
    r"v?mem(ory)?(_?g|_?gb|_gib|_per_(cpu|core|thread))?|memory_mb|mem_gb_per_cpu": "mem_mb",
    r"(n|n_|num_)?(cpu|core)s?": "cpus_per_task",
    r"partition|queue": "partition",
    r"account|project": "account",
}


def as_certain(meaning: str, spelling: Spelling, unit: str) -> Spelling | None:
    """Convert an alias's value for the canonical name `meaning`, or return None if it is ambiguous.

    `unit` is the last part of the alias's name, such as "min" for `time_min`.
    """
    value = spelling.value
    is_number = bool(re.fullmatch(r"\d{1,9}(\.\d+)?", value))
    if meaning == "mem_mb":
        # The only alias for memory is mem_gb.
        if not is_number:
            return None
        return replace(spelling, value=str(math.ceil(float(value) * 1024)))
    if meaning == "runtime":
        # A bare 12 or 12:00 is hours in some workflows and minutes in others.
        is_minutes = is_number and unit == "min"
        if is_minutes or re.fullmatch(_UNAMBIGUOUS_TIME, value.lower()):
            return spelling
        return None
    # The other aliases name a partition or an account. A number is not taken for a name.
    return None if is_number else spelling


@functools.cache
def probably_meant(name: str, known: frozenset[str]) -> str | None:
    """Return the known resource of which `name` seems to be a typo, or None.

    Workflows have resources of their own, so a name that is not about GPUs or tasks must be very close.
    """
    if name in known or name in _SNAKEMAKES_OWN:
        return None
    with_same_letters = sorted(other for other in known if sorted(other) == sorted(name.lower()))
    is_about_gpus_or_tasks = re.search("gpu|gres|task", name, re.IGNORECASE)
    cutoff = _MIN_SIMILARITY if is_about_gpus_or_tasks else _MIN_SIMILARITY_OF_ANY_NAME
    matches = with_same_letters or difflib.get_close_matches(name.lower(), known, n=1, cutoff=cutoff)
    return matches[0] if matches else None


def is_about_gpus(name: str, value: object) -> bool:
    """Return whether a resource looks like a request for GPUs, by its name or its value."""
    return bool(_GPU_NAME.search(name) or _GPU_OPTION.search(clean(value)))


def to_use_instead(name: str, dialect: Dialect) -> str | None:
    """Return the resource to suggest for a name such as `hours` or `ncpus`, or None."""
    if name == "mem":
        # Snakemake itself turns mem into mem_mb.
        return None
    for pattern, canonical_name in _SUGGESTIONS.items():
        if re.fullmatch(pattern, name, re.IGNORECASE):
            return dialect.resource_for(canonical_name)
    return None
