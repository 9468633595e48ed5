"""The form in use in each partition of a site: pinned, remembered or negotiated."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from snakemake_gpu_executor.model.cluster import Partition, is_slice
from snakemake_gpu_executor.model.request import SubmitOptions
from snakemake_gpu_executor.model.scheduling import AllocationSpec, DefaultMemory, Refusal, SubmitFailure
from snakemake_gpu_executor.model.settings import flag
from snakemake_gpu_executor.schedulers.remembered import SEARCH_LASTS, Remembered
from snakemake_gpu_executor.schedulers.settings import SchedulerSettings
from snakemake_gpu_executor.schedulers.slurm import negotiation
from snakemake_gpu_executor.schedulers.slurm.site import Site, within
from snakemake_gpu_executor.schedulers.slurm.spelling import CHOICES, IN_WORDS, Form, Spelling


def pins(settings: SchedulerSettings) -> dict[str, str]:
    return {name: value for name in Form._fields if (value := getattr(settings, f"slurm_{name}"))}


class Forms:
    def __init__(self, site: Site, settings: SchedulerSettings) -> None:
        self._site, self._remembered = site, Remembered()
        self._pins = pins(settings) | ({} if site.counts_gpus else {"gpus": "none"})
        self._forms: dict[str | None, Form] = {}
        self._searched: dict[tuple[AllocationSpec, str], tuple[float, Refusal]] = {}

    def of(self, partition: str | None) -> Form:
        if partition not in self._forms:
            self._forms[partition] = Spelling.read(self._remembered.of(self._key(partition)) | self._pins).form
        return self._forms[partition]

    def _key(self, partition: str | None) -> str:
        return f"{self._site.name} {partition or ''}"

    def applied_to(self, partition: Partition, options: SubmitOptions) -> Partition:
        """Where no memory can be asked for, CPUs bring it."""
        if self.of(options.partition or partition.name).memory != "none":
            return partition
        memory = _default_memory([partition])
        if not (mb := memory.per_cpu):
            return replace(partition, limits=memory.bounding(partition.limits))
        return replace(partition, max_mem_per_cpu=mb, nodes=tuple(within(k, per_cpu=mb) for k in partition.nodes))

    def spelling(self, spec: AllocationSpec, form: Form | None = None) -> Spelling:
        form, partitions = form or self.of(spec.options.partition), self._site.chosen(spec.options)
        models, model = self._models(spec), None
        if form.model == "always" and not spec.options.gpu_model:
            model = max(models, key=lambda name: (not is_slice(name), models[name]), default=None)
        elif form.model == "never" and self._has_one_model(spec):
            model = ""
        all_memory = spec.whole_nodes and not any(self._site.caps_memory(p.name) for p in partitions)
        # Nothing else would keep other jobs off GPUs that Slurm does not count.
        is_open = spec.gpus > 0 and form.gpus == "none" and not all(p.whole_nodes for p in partitions)
        return Spelling(form, model, all_memory, is_open and not spec.options.exclusive)

    def _models(self, spec: AllocationSpec) -> Counter[str]:
        """The named GPUs in nodes that could hold the request."""
        models, size = Counter[str](), spec.size
        for kind in (kind for partition in self._site.chosen(spec.options) for kind in partition.nodes):
            nodes = len(kind.names - spec.options.exclude) * (kind.cpus >= size.cpus and kind.mem_mb >= size.mem_mb)
            models += Counter({model: count * nodes for model, count in kind.gpus if model and count >= size.gpus > 0})
        return models

    def _has_one_model(self, spec: AllocationSpec) -> bool:
        """Only then can a declared model go unsaid."""
        kinds = [kind for partition in self._site.chosen(spec.options) for kind in partition.nodes]
        return all(k.features is not None and k.gpu_count() == k.gpu_count(spec.options.gpu_model) for k in kinds)

    def _choices(self, spec: AllocationSpec) -> dict[str, tuple[str, ...]]:
        """Those that are open, and that make a difference to this request."""
        current, declared = self.of(spec.options.partition), spec.options.gpu_model
        other_model = ["never"] * self._has_one_model(spec) if declared else ["always"] * bool(self._models(spec))
        useful = {
            "memory": CHOICES["memory"] if spec.size.mem_mb else (),
            "gpus": CHOICES["gpus"] if spec.gpus else (),
            "model": ("declared", *other_model) if spec.gpus and current.gpus != "none" and other_model else (),
            "time": CHOICES["time"] if spec.walltime < float("inf") else (),
            "routing": CHOICES["routing"] if spec.options.any_partition and spec.options.partition else (),
        }
        return {name: (name not in self._pins and useful[name]) or (now,) for name, now in current._asdict().items()}

    def negotiate(
        self, spec: AllocationSpec, refusal: Refusal, passes: Callable[[AllocationSpec, Spelling], bool]
    ) -> Refusal:
        when, outcome = self._searched.get((spec, refusal.words), (None, refusal))
        if when is not None and time.monotonic() < when + SEARCH_LASTS:
            return outcome
        partition, choices = spec.options.partition, self._choices(spec)
        current = self.of(partition)
        found = negotiation.search(spec, choices, current, lambda one, form: passes(one, self.spelling(one, form)))
        if found and found != current:
            self._forms[partition] = found
            unpinned = {name: value for name, value in found._asdict().items() if name not in self._pins}
            self._remembered.keep(self._key(partition), unpinned)
            memory = _default_memory(self._site.chosen(spec.options)) if found.memory == "none" else None
            return Refusal(SubmitFailure.MISSPELLED, refusal.words, default_memory=memory)
        outcome = refusal if found else replace(refusal, words=f"{refusal.words} {self._tried(choices)}")
        self._searched[spec, refusal.words] = time.monotonic(), outcome
        return outcome

    def _tried(self, choices: dict[str, tuple[str, ...]]) -> str:
        tried = "; ".join(" or ".join(IN_WORDS[name, value] for value in values) for name, values in choices.items())
        pinned = ", ".join(flag(f"slurm_{name}") for name in self._pins if self._site.counts_gpus or name != "gpus")
        return f"[Tried for one job, in every combination: {tried}.{f' Pinned: {pinned}.' * bool(pinned)}]"

    def notes(self, spec: AllocationSpec, spelling: Spelling) -> list[str]:
        form = spelling.form
        unusual = [item for item in form._asdict().items() if item[1] != getattr(Form(), item[0])]
        words = [IN_WORDS[item] for item in unusual if item[0] not in self._pins]
        notes = [f"This site wants requests with {', '.join(words)}; they are written that way."] * bool(words)
        if form.memory == "none" and (mb := _default_memory(self._site.chosen(spec.options)).per_cpu):
            notes.append(f"Memory comes with CPUs here, {mb} MB with each, so a job gets as many as its memory takes.")
        elif form.memory == "none":
            notes.append("No memory is requested, so each allocation gets the site's default whatever mem_mb says.")
        if form.time == "none":
            notes.append("No time is requested, so the site's default limits each job whatever runtime says.")
        if spelling.model:
            notes.append(f"Rules that name no gpu_model get {spelling.model}.")
        return notes


def _default_memory(partitions: list[Partition]) -> DefaultMemory:
    """One for each GPU grows with the allocation by itself."""
    if not partitions or any(p.default_mem_per_gpu or not p.tracks_memory for p in partitions):
        return DefaultMemory()
    per_cpu = min(partition.default_mem_per_cpu or 0 for partition in partitions)
    per_node = min((p.default_mem_per_node for p in partitions if p.default_mem_per_node), default=None)
    return DefaultMemory(per_cpu=per_cpu) if per_cpu else DefaultMemory(per_node=per_node)
