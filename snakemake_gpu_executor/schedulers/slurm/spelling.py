"""The ways to write one request, for sbatch and for the steps inside it."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from snakemake_gpu_executor.model.scheduling import AllocationSpec


class Form(NamedTuple):
    """The first choice of each is the one that we prefer. The settings `slurm_…` have the same names."""

    memory: str = "mem"
    gpus: str = "gres"
    model: str = "declared"
    time: str = "given"
    routing: str = "plugin"


CHOICES = {
    "memory": ("mem", "mem-per-cpu", "none"),
    # Never "none", which every filter would take: that is for sites that do not count GPUs.
    "gpus": ("gres", "gpus"),
    "model": ("declared", "always", "never"),
    "time": ("given", "none"),
    "routing": ("plugin", "site"),
}
IN_WORDS = {
    ("memory", "mem"): "--mem",
    ("memory", "mem-per-cpu"): "--mem-per-cpu",
    ("memory", "none"): "no memory option",
    ("gpus", "gres"): "--gres",
    ("gpus", "gpus"): "--gpus",
    ("gpus", "none"): "no GPU option",
    ("model", "declared"): "the GPU model as declared",
    ("model", "always"): "a GPU model",
    ("model", "never"): "no GPU model",
    ("time", "given"): "--time",
    ("time", "none"): "no --time",
    ("routing", "plugin"): "--partition",
    ("routing", "site"): "no --partition",
}


class Spelling(NamedTuple):
    """A form, with what the site makes of it for one request."""

    form: Form = Form()
    model: str | None = None  # to name, if not the declared one
    all_memory: bool = False  # of whole nodes
    exclusive: bool = False

    def as_text(self) -> dict[str, str]:
        named = {} if self.model is None else {"named_model": self.model}
        return self.form._asdict() | named | {key: "yes" for key in ("all_memory", "exclusive") if getattr(self, key)}

    @staticmethod
    def read(text: Mapping[str, str]) -> "Spelling":
        form = Form(**{name: text[name] for name in Form._fields if (name, text.get(name)) in IN_WORDS})
        return Spelling(form, text.get("named_model"), "all_memory" in text, "exclusive" in text)

    def options(self, spec: AllocationSpec) -> dict[str, object]:
        size, form, declared = spec.size, self.form, spec.options
        model = declared.gpu_model if self.model is None else self.model
        count = size.gpus * (form.gpus != "none")
        gres = [f"gpu:{typed(model, count)}"] * (count > 0 and form.gpus == "gres")
        gres += [*declared.gres, *declared.selecting_gres]
        gres += (f"{name}:{amount * size.gpus}" for name, amount in declared.gres_per_gpu)
        chosen: dict[str, object] = {}
        if size.mem_mb and form.memory == "mem":
            # A whole-node partition grants only the memory asked for, and 0 asks for all.
            chosen["mem"] = "0" if self.all_memory else f"{size.mem_mb}M"
        elif size.mem_mb and form.memory == "mem-per-cpu":
            chosen["mem-per-cpu"] = f"{max(size.mem_mb // size.cpus, 1)}M"  # rounded up, it might not fit a node
        chosen["gres"] = ",".join(gres)
        if count and form.gpus == "gpus":
            chosen["gpus"] = typed(model, spec.gpus)
            chosen["gpus-per-task"] = spec.nodes > 1 and typed(model, count)  # or Slurm would split them unevenly
        # Not --time-min: 22.05's backfill then grants only the minimum, even on an idle cluster.
        if form.time == "given" and not math.isinf(spec.walltime):
            chosen["time"] = math.ceil(spec.walltime / 60)
        if form.routing == "plugin" or not declared.any_partition:
            chosen["partition"] = declared.partition
        return chosen


def typed(model: str | None, count: int) -> str:
    return f"{model}:{count}" if model else str(count)
