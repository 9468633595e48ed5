"""The ways to write one request, for sbatch and for the steps inside the allocation.

Every step imports this module, so the search for a form, which needs the site's description, is in `negotiation`.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from snakemake_gpu_executor.model.scheduling import AllocationSpec


class SlurmForm(NamedTuple):
    """The options in which a site wants requests written. The defaults are the choices that we prefer.

    The setting `slurm_NAME` pins the field NAME. docs/contributing/schedulers.md explains each choice.
    """

    memory: str = "mem"
    gpus: str = "gres"
    model: str = "declared"
    time: str = "given"
    routing: str = "plugin"


# The choices that the search may try for each field, best first.
CHOICES = {
    "memory": ("mem", "mem-per-cpu", "none"),
    # "none" is missing since every filter would accept it. It is only for sites that do not count GPUs.
    "gpus": ("gres", "gpus"),
    "model": ("declared", "always", "never"),
    "time": ("given", "none"),
    "routing": ("plugin", "site"),
}
# Every valid choice of each field, with its name in messages.
CHOICE_LABELS = {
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


class SlurmSpelling(NamedTuple):
    """A form, together with what follows from it for one request at this site."""

    form: SlurmForm = SlurmForm()
    model: str | None = None  # The GPU model to name. None means the declared one, and "" means none.
    all_memory: bool = False  # Whether to ask for all the memory of whole nodes.
    exclusive: bool = False  # Whether to add --exclusive.

    def as_text(self) -> dict[str, str]:
        """Return the spelling as strings, in which it is stored and passed to the agent."""
        stored: dict[str, str] = self.form._asdict()
        if self.model is not None:
            stored["named_model"] = self.model
        if self.all_memory:
            stored["all_memory"] = "yes"
        if self.exclusive:
            stored["exclusive"] = "yes"
        return stored

    @staticmethod
    def from_text(stored: Mapping[str, str]) -> "SlurmSpelling":
        """Read what `as_text` wrote. A choice that is missing or unknown gets its default."""
        choices = {field: stored[field] for field in SlurmForm._fields if (field, stored.get(field)) in CHOICE_LABELS}
        return SlurmSpelling(
            SlurmForm(**choices),
            model=stored.get("named_model"),
            all_memory="all_memory" in stored,
            exclusive="exclusive" in stored,
        )

    def request_options(self, spec: AllocationSpec) -> dict[str, str]:
        """Return the long options of sbatch that ask for this allocation, by name."""
        declared = spec.options
        options: dict[str, object] = {
            "nodes": spec.nodes,
            "ntasks-per-node": 1,
            "cpus-per-task": spec.size.cpus,
        }
        options |= self._memory_options(spec)
        options |= self._gres_options(spec)
        # Not --time-min: 22.05's backfill then grants only the minimum, even on an idle cluster.
        if self.form.time == "given" and not math.isinf(spec.walltime):
            options["time"] = math.ceil(spec.walltime / 60)
        if self.form.routing == "plugin" or not declared.any_partition:
            options["partition"] = declared.partition
        options |= {
            "account": declared.account,
            "qos": declared.qos,
            "reservation": declared.reservation,
            "constraint": declared.constraint,
            "clusters": declared.cluster,
            "exclude": ",".join(sorted(declared.exclude)),
        }
        return {name: str(value) for name, value in options.items() if value}

    def _memory_options(self, spec: AllocationSpec) -> dict[str, str]:
        size = spec.size
        if not size.mem_mb or self.form.memory == "none":
            return {}
        if self.form.memory == "mem-per-cpu":
            # Rounded up, the request might not fit a node.
            mb_per_cpu = max(size.mem_mb // size.cpus, 1)
            return {"mem-per-cpu": f"{mb_per_cpu}M"}
        if self.all_memory:
            # A whole-node partition grants only the memory asked for, and 0 asks for all.
            return {"mem": "0"}
        return {"mem": f"{size.mem_mb}M"}

    def _gres_options(self, spec: AllocationSpec) -> dict[str, str]:
        """Return the options for GPUs and for any other GRES."""
        declared = spec.options
        model = declared.gpu_model if self.model is None else self.model
        node_gpus = spec.size.gpus

        gres = []
        if node_gpus and self.form.gpus == "gres":
            gres.append(f"gpu:{gpu_amount(model, node_gpus)}")
        gres += declared.gres
        gres += declared.selecting_gres
        for name, amount in declared.gres_per_gpu:
            gres.append(f"{name}:{amount * node_gpus}")
        options = {"gres": ",".join(gres)}

        if node_gpus and self.form.gpus == "gpus":
            options["gpus"] = gpu_amount(model, spec.gpus)
            if spec.nodes > 1:
                # Slurm would split the total unevenly. Each node has one task.
                options["gpus-per-task"] = gpu_amount(model, node_gpus)
        return options


def gpu_amount(model: str | None, count: int) -> str:
    """Return a number of GPUs as Slurm's options take it: `a100:2`, or `2` without a model."""
    return f"{model}:{count}" if model else str(count)
