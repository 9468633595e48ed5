"""Finds the form that a site's filter accepts, by dry runs alone: its words may be anything."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from snakemake_gpu_executor.model.scheduling import AllocationSpec
from snakemake_gpu_executor.schedulers.slurm.spelling import Form

MODEST_MB, MODEST_SECONDS = 100, 60.0

Accepts = Callable[[AllocationSpec, Form], bool]


def search(spec: AllocationSpec, choices: Mapping[str, Sequence[str]], refused: Form, accepts: Accepts) -> Form | None:
    """The best form that passes. That is the refused one itself if the fault lay in an amount, or has passed."""
    if accepts(_modest(_modest(spec, "memory"), "time"), refused):
        return refused
    forms = map(Form._make, itertools.product(*(choices[name] for name in Form._fields)))
    unrouted = refused._replace(routing="site")  # worth one early try; with other changes it comes last
    in_order = sorted(forms, key=lambda form: (form != unrouted, *_unlikeliness(form)))
    found = next((form for form in in_order if accepts(spec, form)), None)
    if found is None:
        return None
    # Leaving an amount out would also get round a limit on it, so the better spellings are tried with a small one.
    for name in ("routing", "time", "gpus", "model", "memory"):
        for better in itertools.takewhile(getattr(found, name).__ne__, choices[name]):
            if accepts(smaller := _modest(spec, name), form := found._replace(**{name: better})):
                spec, found = smaller, form
                break
    return found


def _unlikeliness(form: Form) -> tuple[object, ...]:
    """Forms that most kinds of filter pass come first, so that one try gets round several rules at once."""
    rare = form.time == "none", form.gpus == "gpus"
    return form.routing == "site", form.memory == "mem", form.model != "always", *rare, form.memory


def _modest(spec: AllocationSpec, name: str) -> AllocationSpec:
    if name == "time" and not math.isinf(spec.walltime):
        return replace(spec, walltime=MODEST_SECONDS)
    if name == "memory":
        size = spec.size._replace(mem_mb=min(spec.size.mem_mb, MODEST_MB * spec.size.cpus))
        return replace(spec, size=size, whole_nodes=False)
    return spec
