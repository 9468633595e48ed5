"""The resources that every back end knows, and the points at which one adds its own."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

from snakemake_gpu_executor.model.request import Request, SubmitOptions
from snakemake_gpu_executor.resources.declared import Declared, Spelling
from snakemake_gpu_executor.resources.raw_options import split_words

GPU_COUNTS = ("gpus", "gpus_per_task", "gpus_per_node")
_PLAIN = (
    *GPU_COUNTS, "gpu_model", "gpu_mem_mb", "gpu_pack", "gpu_reruns", "gpu_signal", "gres",
    "tasks", "nodes", "tasks_per_node", "tasks_per_gpu", "mpi", "cpus_per_task", "cpus_per_gpu",
    "mem_mb", "mem_mb_per_cpu", "mem_mb_per_gpu", "runtime",
)  # fmt: skip
COMMON = {name: name for name in _PLAIN} | {"gpu": "gpus", "nvidia_gpu": "gpus"}
EXTRA = "extra"  # the meaning of a resource that holds a scheduler's own options
ALIASES = {"mem_gb": "mem_mb"}


@dataclass(frozen=True)
class Dialect:
    spellings: ClassVar[Mapping[str, str]] = COMMON  # each resource, and the name under which it is declared
    aliases: ClassVar[Mapping[str, str]] = {}  # names of workflows' own, read only where their meaning is certain
    program: ClassVar[str] = ""  # that submits a job

    defaults: SubmitOptions = field(default_factory=SubmitOptions)  # from the settings, for what a rule leaves open
    foreign: tuple["Dialect", ...] = ()  # those of the other schedulers

    @cached_property
    def known(self) -> frozenset[str]:
        return frozenset(name for dialect in (self, *self.foreign) for name in (*dialect.spellings, *dialect.aliases))

    def resource_for(self, name: str) -> str | None:
        return next((resource for resource, meaning in self.spellings.items() if meaning == name), None)

    def add(self, declared: Declared, name: str, spelling: Spelling) -> None:
        declared.add(name, spelling)

    def add_extra(self, declared: Declared, spelling: Spelling, submitted: bool = True) -> None:
        """Declare what the options request, and pass on the others."""
        raise NotImplementedError

    def without_replaced(self, words: Iterable[str]) -> tuple[list[str], str]:
        """Without the options whose work the plugin does itself, and a notice of those."""
        raise NotImplementedError

    def words_to_read(self, declared: Declared, spelling: Spelling) -> Iterator[str]:
        """Those of raw options, with a notice in `declared` of any that are left out."""
        kept, notice = self.without_replaced(split_words(spelling))
        if notice:
            declared.notices.append(notice)
        return iter(kept)

    def translate(self, declared: Declared, cpus: int) -> int | None:
        """Declare in common terms what only it can read. Returns the CPUs of each task, if that changes them."""
        return None

    def gpu_options(self, declared: Declared) -> dict[str, str | None]:
        return {}

    def complete(self, request: Request, declared: Declared) -> Request:
        """With what this scheduler needs to give it. Refuses what it cannot give."""
        return request
