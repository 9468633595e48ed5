"""The resources that every back end knows, and the base class by which one adds its own."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

from snakemake_gpu_executor.model import quantities
from snakemake_gpu_executor.model.request import Request, SubmitOptions
from snakemake_gpu_executor.resources.declared import Declared, Spelling
from snakemake_gpu_executor.resources.raw_options import split_words

# The canonical names that give a number of GPUs.
GPU_COUNTS = ("gpus", "gpus_per_task", "gpus_per_node")

# The resources that every back end knows under their canonical name.
_COMMON_NAMES = (
    *GPU_COUNTS,
    "gpu_model",
    "gpu_mem_mb",
    "gpu_pack",
    "gpu_preemptible",
    "gpu_reruns",
    "gpu_resident",
    "gpu_signal",
    "gres",
    "tasks",
    "nodes",
    "tasks_per_node",
    "tasks_per_gpu",
    "mpi",
    "cpus_per_task",
    "cpus_per_gpu",
    "mem_mb",
    "mem_mb_per_cpu",
    "mem_mb_per_gpu",
    "runtime",
)

# Maps each resource that every back end knows to its canonical name.
COMMON_RESOURCES = {name: name for name in _COMMON_NAMES} | {
    "gpu": "gpus",
    "nvidia_gpu": "gpus",
}

# The canonical name of the resource that holds a scheduler's raw options.
EXTRA = "extra"

# The aliases that every scheduler's dialect has.
ALIASES = {"mem_gb": "mem_mb"}

# The canonical names that give a quantity, where that is not the quantity's own name.
_NAMES_OF_QUANTITIES = {quantities.GPU_SIZE: ("gpus",), quantities.CARD: ("gpu_mem_mb",)}


@dataclass(frozen=True)
class Dialect:
    """The resources and raw options that one back end understands.

    The local back end uses this class as it is. A scheduler's subclass adds its
    names, and must implement `add_extra` and `without_replaced`.

    `collect` calls `add` and `add_extra`. `request_from` then calls `translate`,
    `gpu_options` and `complete`, in that order.
    """

    # Maps each resource to its canonical name.
    spellings: ClassVar[Mapping[str, str]] = COMMON_RESOURCES
    # Likewise for aliases, which are read only if their value has one meaning.
    aliases: ClassVar[Mapping[str, str]] = {}
    # The program that submits to the scheduler, or "" if there is none.
    program: ClassVar[str] = ""

    # The options from the plugin's settings, for what a rule leaves open.
    defaults: SubmitOptions = field(default_factory=SubmitOptions)
    # The dialects of the other schedulers.
    foreign: tuple["Dialect", ...] = ()

    @cached_property
    def known(self) -> frozenset[str]:
        """The resources and aliases of this dialect and of the foreign ones."""
        names: set[str] = set()
        for dialect in (self, *self.foreign):
            names.update(dialect.spellings)
            names.update(dialect.aliases)
        return frozenset(names)

    def resource_for(self, name: str) -> str | None:
        """Return the resource to recommend for a canonical name, or None if there is none."""
        for resource, canonical_name in self.spellings.items():
            if canonical_name == name:
                return resource
        return None

    def resources_for_quantity(self, quantity: str) -> list[str]:
        """Return the resources in which a rule may give one of `model/quantities.py`."""
        names = _NAMES_OF_QUANTITIES.get(quantity, (quantity,))
        resources = [resource for resource, name in (*self.spellings.items(), *self.aliases.items()) if name in names]
        if quantity == "mem_mb":  # Snakemake itself turns these into mem_mb.
            resources += ["mem", "mem_mib"]
        return resources

    def add(self, declared: Declared, name: str, spelling: Spelling) -> None:
        """Declare one resource. A subclass may expand it into several."""
        declared.add(name, spelling)

    def add_extra(self, declared: Declared, spelling: Spelling, submitted: bool = True) -> None:
        """Declare what raw options request, and add the others to `declared.passed`.

        `submitted` is False when another back end reads the options only for their
        GPUs. Options that could not be passed on are then no error.
        """
        raise NotImplementedError

    def without_replaced(self, words: Iterable[str]) -> tuple[list[str], str]:
        """Remove the options whose work the plugin does itself, such as naming the log.

        Returns the remaining words, and a notice of what was removed or "".
        """
        raise NotImplementedError

    def words_to_read(self, declared: Declared, spelling: Spelling) -> Iterator[str]:
        """Split raw options into words, and add a notice of any that are left out."""
        kept, notice = self.without_replaced(split_words(spelling))
        if notice:
            declared.notices.append(notice)
        return iter(kept)

    def translate(self, declared: Declared, cpus: int) -> int | None:
        """Declare under common names what only this dialect can read, such as LSF's `ptile`.

        `cpus` is the job's `cpus_per_task`, else its threads. Returns the CPUs of
        each task if the translation changes them, else None.
        """
        return None

    def gpu_options(self, declared: Declared) -> dict[str, str | None]:
        """Return the scheduler's own GPU options, with None for those not declared."""
        return {}

    def complete(self, request: Request, declared: Declared) -> Request:
        """Return the request with any options that this scheduler needs to grant it.

        Raises `GpuError` if the scheduler cannot grant it.
        """
        return request
