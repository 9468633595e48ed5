"""Finds the form of request that a site's submit filter accepts.

A filter's message may be anything, so the search goes by dry runs alone. Each partition has its own form, whose fields
come from the user's settings, else from what this or an earlier run has found, else from the defaults of `SlurmForm`.
"""

import itertools
import math
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from snakemake_gpu_executor.model.cluster import NodeType, Partition, is_slice
from snakemake_gpu_executor.model.request import SubmitOptions
from snakemake_gpu_executor.model.scheduling import AllocationSpec, DefaultMemory, Refusal, SubmitFailure
from snakemake_gpu_executor.model.settings import flag
from snakemake_gpu_executor.schedulers.remembered import SEARCH_INTERVAL, Remembered
from snakemake_gpu_executor.schedulers.settings import SchedulerSettings
from snakemake_gpu_executor.schedulers.slurm.site import SlurmSiteInfo, capped
from snakemake_gpu_executor.schedulers.slurm.spelling import CHOICE_LABELS, CHOICES, SlurmForm, SlurmSpelling

# A request for this little memory is taken to break no limit, so its refusal is about the form.
SMALL_MB_PER_CPU = 100
# The same holds for a request for this little time.
SMALL_SECONDS = 60.0

# The choices to try for each field of `SlurmForm`, best first.
FormChoices = Mapping[str, Sequence[str]]
# Makes a dry run of the request in that form, and returns whether the filter accepts it.
FormTest = Callable[[AllocationSpec, SlurmForm], bool]


class _FruitlessSearch(NamedTuple):
    """A search that found no other form. Its result is reused while the pool retries the refused request."""

    ended_at: float  # By the monotonic clock.
    refusal: Refusal


def pinned_choices(settings: SchedulerSettings) -> dict[str, str]:
    """Return the fields of the form that the user's settings fix."""
    given = {field: getattr(settings, f"slurm_{field}") for field in SlurmForm._fields}
    return {field: choice for field, choice in given.items() if choice}


class SlurmNegotiator:
    """Keeps the form in use in each partition of one cluster, and looks for another after a refusal."""

    def __init__(self, site: SlurmSiteInfo, settings: SchedulerSettings) -> None:
        self._site = site
        self._remembered = Remembered()
        self._pinned = pinned_choices(settings)
        if not site.counts_gpus:
            self._pinned["gpus"] = "none"
        self._forms: dict[str | None, SlurmForm] = {}  # By partition.
        self._fruitless: dict[tuple[AllocationSpec, str], _FruitlessSearch] = {}  # By request and error text.

    def _form(self, partition: str | None) -> SlurmForm:
        if partition not in self._forms:
            remembered = self._remembered.of(self._cache_key(partition))
            self._forms[partition] = SlurmSpelling.from_text(remembered | self._pinned).form
        return self._forms[partition]

    def _cache_key(self, partition: str | None) -> str:
        return f"{self._site.identity} {partition or ''}"

    def adjust_partition(self, partition: Partition, options: SubmitOptions) -> Partition:
        """Return the partition as it can be used in its form.

        Where no memory may be asked for, an allocation gets only the site's default. If that is for each CPU, jobs
        get their memory by asking for more CPUs.
        """
        form = self._form(partition.name)
        partition = replace(partition, is_routed=form.routing == "site")
        if form.memory != "none" and self._form(options.partition or partition.name).memory != "none":
            return partition
        default = _default_memory([partition])
        if not default.per_cpu:
            return replace(partition, limits=default.bounding(partition.limits))
        nodes = tuple(capped(node_type, max_mb_per_cpu=default.per_cpu) for node_type in partition.nodes)
        return replace(partition, max_mem_per_cpu=default.per_cpu, nodes=nodes)

    def spelling(self, spec: AllocationSpec, form: SlurmForm | None = None) -> SlurmSpelling:
        """Return how to write the request in that form, by default the one in use."""
        form = form or self._form(spec.options.partition)
        partitions = self._site.target_partitions(spec.options)
        has_memory_cap = any(self._site.caps_memory(partition.name) for partition in partitions)
        shares_nodes = not all(partition.whole_nodes for partition in partitions)
        has_uncounted_gpus = spec.gpus > 0 and form.gpus == "none"
        return SlurmSpelling(
            form,
            model=self._model_to_name(spec, form),
            all_memory=spec.whole_nodes and not has_memory_cap,
            # Nothing else would keep other jobs off GPUs that Slurm does not count.
            exclusive=has_uncounted_gpus and shares_nodes and not spec.options.exclusive,
        )

    def _model_to_name(self, spec: AllocationSpec, form: SlurmForm) -> str | None:
        """Return the value for `SlurmSpelling.model`."""
        if form.model == "always" and not spec.options.gpu_model:
            # Take the commonest model, and a MIG slice only if there is no whole card.
            counts = self._gpus_by_model(spec)
            return max(counts, key=lambda model: (not is_slice(model), counts[model]), default=None)
        if form.model == "never" and self._has_only_declared_model(spec):
            return ""
        return None

    def _node_types(self, spec: AllocationSpec) -> list[NodeType]:
        partitions = self._site.target_partitions(spec.options)
        return [node_type for partition in partitions for node_type in partition.nodes]

    def _gpus_by_model(self, spec: AllocationSpec) -> Counter[str]:
        """Count the GPUs of each named model, in the nodes that could hold the request."""
        size = spec.size
        counts: Counter[str] = Counter()
        for node_type in self._node_types(spec):
            nodes = len(node_type.names - spec.options.exclude)
            if not nodes or node_type.cpus < size.cpus or node_type.mem_mb < size.mem_mb:
                continue
            for model, count in node_type.gpus:
                if model and count >= size.gpus > 0:
                    counts[model] += count * nodes
        return counts

    def _has_only_declared_model(self, spec: AllocationSpec) -> bool:
        """Return whether the request is sure to get its declared GPU model without naming it."""
        for node_type in self._node_types(spec):
            is_hidden = node_type.features is None
            if is_hidden or node_type.gpu_count() != node_type.gpu_count(spec.options.gpu_model):
                return False
        return True

    def _choices(self, spec: AllocationSpec) -> FormChoices:
        """Return the choices to try. A field that is pinned, or makes no difference to this request, keeps its own."""
        current = self._form(spec.options.partition)
        useful: dict[str, Sequence[str]] = {}
        if spec.size.mem_mb:
            useful["memory"] = CHOICES["memory"]
        if spec.gpus:
            useful["gpus"] = CHOICES["gpus"]
        if spec.gpus and current.gpus != "none":
            if spec.options.gpu_model and self._has_only_declared_model(spec):
                useful["model"] = ("declared", "never")
            elif not spec.options.gpu_model and self._gpus_by_model(spec):
                useful["model"] = ("declared", "always")
        if spec.walltime < math.inf:
            useful["time"] = CHOICES["time"]
        if spec.options.any_partition and spec.options.partition:
            useful["routing"] = CHOICES["routing"]

        choices: dict[str, Sequence[str]] = {}
        for field, choice in current._asdict().items():
            is_open = field in useful and field not in self._pinned
            choices[field] = useful[field] if is_open else (choice,)
        return choices

    def negotiate(
        self,
        spec: AllocationSpec,
        refusal: Refusal,
        is_accepted: Callable[[AllocationSpec, SlurmSpelling], bool],
    ) -> Refusal:
        """Look for a form in which the refused request is accepted, and return the refusal to give the pool.

        The refusal is MISSPELLED if another form is now in use. If none is accepted, it says what was tried.
        """
        earlier = self._fruitless.get((spec, refusal.message))
        if earlier and time.monotonic() < earlier.ended_at + SEARCH_INTERVAL:
            return earlier.refusal

        def is_form_accepted(request: AllocationSpec, form: SlurmForm) -> bool:
            return is_accepted(request, self.spelling(request, form))

        choices = self._choices(spec)
        current = self._form(spec.options.partition)
        found = search(spec, choices, current, is_form_accepted)
        if found and found != current:
            return self._adopt(found, spec, refusal)
        outcome = refusal
        if not found:
            outcome = replace(refusal, message=f"{refusal.message} {self._describe_tries(choices)}")
        self._fruitless[spec, refusal.message] = _FruitlessSearch(time.monotonic(), outcome)
        return outcome

    def _adopt(self, form: SlurmForm, spec: AllocationSpec, refusal: Refusal) -> Refusal:
        """Use the form from now on, and remember for later runs the choices that no setting has pinned."""
        partition = spec.options.partition
        self._forms[partition] = form
        unpinned = {field: choice for field, choice in form._asdict().items() if field not in self._pinned}
        self._remembered.keep(self._cache_key(partition), unpinned)
        default_memory = None
        if form.memory == "none":
            default_memory = _default_memory(self._site.target_partitions(spec.options))
        return Refusal(SubmitFailure.MISSPELLED, refusal.message, default_memory=default_memory)

    def _describe_tries(self, choices: FormChoices) -> str:
        alternatives = []
        for field, tried in choices.items():
            alternatives.append(" or ".join(CHOICE_LABELS[field, choice] for choice in tried))
        description = f"Tried for one job, in every combination: {'; '.join(alternatives)}."
        # Where Slurm does not count GPUs, that field is pinned whether or not the user gave its flag.
        flags = [flag(f"slurm_{field}") for field in self._pinned if self._site.counts_gpus or field != "gpus"]
        if flags:
            description += f" Not varied, since you have set them: {', '.join(flags)}."
        return f"[{description}]"

    def notes(self, spec: AllocationSpec, spelling: SlurmSpelling) -> list[str]:
        """Return what the user should be told about a spelling that was accepted."""
        form = spelling.form
        unusual = []
        for field, choice in form._asdict().items():
            if choice != getattr(SlurmForm(), field) and field not in self._pinned:
                unusual.append(CHOICE_LABELS[field, choice])
        notes = []
        if unusual:
            notes.append(f"This site wants requests with {', '.join(unusual)}; they are written that way.")
        if form.memory == "none":
            notes.append(self._default_memory_note(spec))
        if form.time == "none":
            notes.append("No time is requested, so the site's default limits each job whatever runtime says.")
        if spelling.model:
            notes.append(f"Rules that name no gpu_model get {spelling.model}.")
        return notes

    def _default_memory_note(self, spec: AllocationSpec) -> str:
        mb = _default_memory(self._site.target_partitions(spec.options)).per_cpu
        if mb:
            return f"Memory comes with CPUs here, {mb} MB with each, so a job gets enough CPUs for its memory."
        return "No memory is requested, so each allocation gets the site's default whatever mem_mb says."


def _default_memory(partitions: Sequence[Partition]) -> DefaultMemory:
    """Return the smallest default memory of the partitions, as far as it bounds what an allocation can hold."""
    if not partitions:
        return DefaultMemory()
    # A default for each GPU grows with the allocation by itself.
    if any(partition.default_mem_per_gpu or not partition.tracks_memory for partition in partitions):
        return DefaultMemory()
    per_cpu = min(partition.default_mem_per_cpu or 0 for partition in partitions)
    if per_cpu:
        return DefaultMemory(per_cpu=per_cpu)
    per_node = [partition.default_mem_per_node for partition in partitions if partition.default_mem_per_node]
    return DefaultMemory(per_node=min(per_node, default=None))


def search(spec: AllocationSpec, choices: FormChoices, refused: SlurmForm, is_accepted: FormTest) -> SlurmForm | None:
    """Return the best form that the filter accepts, or None if it accepts none.

    The result is the `refused` form itself if the fault lay in an amount, or has gone away.
    """
    smallest = _with_small_amount(_with_small_amount(spec, "memory"), "time")
    if is_accepted(smallest, refused):
        return refused
    for form in _in_order_of_trial(choices, refused):
        if is_accepted(spec, form):
            return _improved(form, spec, choices, is_accepted)
    return None


def _in_order_of_trial(choices: FormChoices, refused: SlurmForm) -> list[SlurmForm]:
    """Return every combination of the choices.

    Forms that most kinds of filter accept come first, so that one try gets round several rules at once.
    """
    # Leaving out only the partition is worth one early try. Together with other changes it comes last.
    without_partition = refused._replace(routing="site")

    def rank(form: SlurmForm) -> tuple[object, ...]:
        # Each line that is true puts the form later, and an earlier line weighs more.
        return (
            form != without_partition,
            form.routing == "site",
            form.memory == "mem",
            form.model != "always",
            form.time == "none",
            form.gpus == "gpus",
            form.memory,
        )

    combinations = itertools.product(*(choices[field] for field in SlurmForm._fields))
    return sorted(map(SlurmForm._make, combinations), key=rank)


def _improved(form: SlurmForm, spec: AllocationSpec, choices: FormChoices, is_accepted: FormTest) -> SlurmForm:
    """Return the accepted form with each field moved back to the best choice that is accepted too.

    Leaving an amount out would also get round a limit on it, so the better choices are tried with a small amount.
    """
    for field in ("routing", "time", "gpus", "model", "memory"):
        smaller = _with_small_amount(spec, field)
        for choice in choices[field]:
            if choice == getattr(form, field):
                break
            better = form._replace(**{field: choice})
            if is_accepted(smaller, better):
                spec = smaller
                form = better
                break
    return form


def _with_small_amount(spec: AllocationSpec, field: str) -> AllocationSpec:
    """Return the request with little of what that field of the form is about, if it is about an amount."""
    if field == "time" and not math.isinf(spec.walltime):
        return replace(spec, walltime=SMALL_SECONDS)
    if field == "memory":
        mem_mb = min(spec.size.mem_mb, SMALL_MB_PER_CPU * spec.size.cpus)
        return replace(spec, size=spec.size._replace(mem_mb=mem_mb), whole_nodes=False)
    return spec
