"""Resources under names of a workflow's own: read where the meaning is certain, else named to the user."""

import difflib
import functools
import math
import re
from dataclasses import replace

from snakemake_gpu_executor.resources.declared import TIME_WITH_UNIT, Spelling, clean
from snakemake_gpu_executor.resources.dialect import Dialect

_FOR_GPUS = re.compile(r"gpu|cuda|nvidia|vram|(?<![a-z])gres", re.IGNORECASE)
_GPU_OPTION = re.compile(r"\bgres[= ]gpu|(^|\s)--?gpus?\b|\bngpus_")
_INSTEAD = {
    r"(wall|run|max)?_?time(_?limit|_(h|hr|hrs|hours?|m|mins?|minutes|s|sec))?|hours?|days?": "runtime",
    r"v?mem(ory)?(_?g|_?gb|_gib|_per_(cpu|core|thread))?|memory_mb|mem_gb_per_cpu": "mem_mb",
    r"(n|n_|num_)?(cpu|core)s?": "cpus_per_task",
    r"partition|queue": "partition",
    r"account|project": "account",
}


def as_certain(meaning: str, spelling: Spelling, unit: str) -> Spelling | None:
    """In the unit of our own resource. A bare 12 or 12:00 is hours to some and minutes to others."""
    value, is_number = spelling.value, re.fullmatch(r"\d{1,9}(\.\d+)?", spelling.value)
    if meaning == "mem_mb":
        return replace(spelling, value=str(math.ceil(float(value) * 1024))) if is_number else None
    if meaning == "runtime":
        is_clear = re.fullmatch(r"\d+:\d\d:\d\d|\d+-\d+(:\d\d){0,2}|" + TIME_WITH_UNIT, value.lower())
        return spelling if is_clear or (is_number and unit == "min") else None
    return None if is_number else spelling


@functools.cache
def probably_meant(name: str, known: frozenset[str]) -> str | None:
    """For a name that looks like a slip of the pen."""
    if name in known or not re.search("gpu|gres|task", name, re.IGNORECASE):
        return None
    return next(iter(difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.72)), None)


def is_about_gpus(name: str, value: object) -> bool:
    return bool(_FOR_GPUS.search(name) or _GPU_OPTION.search(clean(value)))


def to_use_instead(name: str, dialect: Dialect) -> str | None:
    """Our resource for what the name suggests."""
    meanings = (meaning for pattern, meaning in _INSTEAD.items() if re.fullmatch(pattern, name, re.IGNORECASE))
    return dialect.resource_for(next(meanings, "")) if name != "mem" else None  # which Snakemake turns into mem_mb
