"""Finds the places where a job can run and what it takes there, or says why no partition can hold it."""

import contextlib
import difflib
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from snakemake_gpu_executor.fit import choice, gpu_memory
from snakemake_gpu_executor.fit.partition_fit import Fitter, Misfit
from snakemake_gpu_executor.fit.partitions import (
    describe_left_out,
    granted_nodes,
    partitions_to_try,
    trimmed_to_caps,
)
from snakemake_gpu_executor.model.cluster import Partition
from snakemake_gpu_executor.model.config import PlannerConfig
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.gpu_memory import NO_CARDS, Cards
from snakemake_gpu_executor.model.ledger import Ledger
from snakemake_gpu_executor.model.request import Request
from snakemake_gpu_executor.model.shapes import Candidate, NodeSet, Shape

# A model's name that is this alike, by difflib's ratio, is offered for a typo. a100 and h100 are not.
_MIN_MODEL_SIMILARITY = 0.8


class Survey(NamedTuple):
    """Where a job can run, and what it does not get of what the user has asked for."""

    candidates: tuple[Candidate, ...]  # The best comes first.
    left_out: dict[str, str]  # These partitions were named and are not used, each for its reason.
    warning: str = ""


def fit(
    request: Request,
    partitions: Sequence[Partition],
    config: PlannerConfig,
    exact_memory: bool = False,
    cards: Cards = NO_CARDS,
) -> tuple[Candidate, ...]:
    """Return the places where a job can run, best first. Raise `GpuError` if there is none.

    Fitting knows nothing of queue waits or of what the run holds, so the choice among
    these is the planner's. With `exact_memory`, the shapes have no padding.
    """
    return survey(request, partitions, config, exact_memory, cards).candidates


def survey(
    request: Request,
    partitions: Sequence[Partition],
    config: PlannerConfig,
    exact_memory: bool = False,
    cards: Cards = NO_CARDS,
) -> Survey:
    """Do as `fit` does, and also say what was left out."""
    try:
        return _survey_within_caps(request, partitions, config, exact_memory, cards)
    except GpuError:
        if not cards.seen:
            raise
        return _survey_within_caps(request, partitions, config, exact_memory, cards.certain)


def _survey_within_caps(
    request: Request, partitions: Sequence[Partition], config: PlannerConfig, exact_memory: bool, cards: Cards
) -> Survey:
    if config.is_single_allocation and (config.max_gpus or config.max_cpus):
        return Survey(_fit_capped_allocation(request, partitions, config, exact_memory, cards), {})
    return _survey(request, partitions, config, exact_memory, cards)


def tight_shapes(candidates: Sequence[Candidate], exact: Sequence[Candidate]) -> tuple[Shape, ...]:
    """Return each candidate's shape without padding, given what `fit` returns with `exact_memory`."""

    def key(nodeset: NodeSet) -> object:
        return nodeset.partition, nodeset.options.gpu_model, nodeset.options.qos

    shapes = {key(nodeset): shape for nodeset, shape in exact}
    return tuple(shapes.get(key(nodeset), shape) for nodeset, shape in candidates)


def _survey(
    request: Request, partitions: Sequence[Partition], config: PlannerConfig, exact_memory: bool, cards: Cards
) -> Survey:
    if not request.gpus:
        # These three settings describe GPU allocations only.
        config = replace(config, nodes=None, gpus_per_node=None, walltime=None)
    fitter = Fitter(config, exact_memory, cards)
    fits, misfits = fitter.fit_each(request, partitions_to_try(request, partitions, config))
    fits, unasked = choice.without_unasked_preemption(request, fits, partitions, config)
    misfits += unasked
    if request.disk_mb:
        # The rule may mean a shared file system, and plain submissions ignore disk_mb. So it only
        # chooses among the partitions that the job would use anyway, and refuses no job.
        found = _survey(replace(request, disk_mb=None), partitions, config, exact_memory, cards)
        usual = {name for nodeset, _ in found.candidates for name in nodeset.partitions}
        fits = [fitted for fitted in fits if fitted.partition.name in usual or not usual]
        if not fits:
            return found._replace(warning=_disk_warning(found.candidates, partitions))
    if not fits:
        raise _no_partition_error(request, misfits, partitions, config)

    candidates, passed_over = choice.candidates(request, fits, fitter)
    used = {name for nodeset, _ in candidates for name in nodeset.partitions}
    named = request.options.partition.split(",") if request.options.partition else config.partitions
    reasons = {partition.name: str(error) for partition, error in reversed(misfits + passed_over)}
    return Survey(candidates, {name: reasons[name] for name in named if name in reasons and name not in used})


def _disk_warning(candidates: Sequence[Candidate], partitions: Sequence[Partition]) -> str:
    names = frozenset[str]().union(*(nodeset.node_names for nodeset, _ in candidates))
    largest = max(
        node_type.disk_mb for partition in partitions for node_type in partition.nodes if node_type.names & names
    )
    return (
        f"disk_mb is more than the {largest} MB of local disk on the nodes that suit the job. It runs there anyway, "
        "which works only if it writes to a shared file system. "
        "If it does, remove disk_mb. If not, name another partition."
    )


def _fit_capped_allocation(
    request: Request, partitions: Sequence[Partition], config: PlannerConfig, exact_memory: bool, cards: Cards
) -> tuple[Candidate, ...]:
    """Fit a job to the part of an existing allocation that the user's caps leave."""
    (whole,) = partitions
    trimmed = trimmed_to_caps(whole, config)

    # The caps should not change a job that fits under them. On trimmed nodes, its
    # fair part of the memory would grow.
    with contextlib.suppress(GpuError):
        uncapped = replace(config, max_gpus=None, max_cpus=None)
        candidates = _survey(request, [whole], uncapped, exact_memory, cards).candidates
        ledger = Ledger(granted_nodes(trimmed))
        if all(ledger.could_hold(shape, nodeset.options) for nodeset, shape in candidates):
            return candidates

    # The job may still fit over other nodes, or with fewer jobs on its GPU.
    try:
        return _survey(request, [trimmed], config, exact_memory, cards).candidates
    except GpuError as error:
        is_trimmed = set(granted_nodes(trimmed)) != set(granted_nodes(whole))
        if not is_trimmed or isinstance(error, gpu_memory.NoCard):
            raise
        caps = {"--gpu-max-gpus": config.max_gpus, "--gpu-max-cpus": config.max_cpus}
        named_caps = " and ".join(f"{flag} {cap}" for flag, cap in caps.items() if cap)
        raise GpuError(f"{error} The run uses only part of its allocation, because of {named_caps}.") from error


def _no_partition_error(
    request: Request, misfits: list[Misfit], partitions: Sequence[Partition], config: PlannerConfig
) -> GpuError:
    """Return one error that gives the reason of each partition that matters."""

    def matters(partition: Partition) -> bool:
        # For a GPU job, partitions without GPUs are beside the point.
        return partition.gpus > 0 or not request.gpus

    relevant = [misfit for misfit in misfits if matters(misfit.partition)]
    small_cards = [misfit.error for misfit in misfits if isinstance(misfit.error, gpu_memory.NoCard)]
    if small_cards and len(small_cards) == len(relevant):
        return max(small_cards, key=lambda error: error.largest_mb)
    if meant := _model_probably_meant(request.options.gpu_model or "", partitions):
        return GpuError(f"No node has gpu_model={request.options.gpu_model!r}. Did you mean {meant}?")
    sentences = []
    for partition, error in relevant or misfits:
        sentences.append(f"In partition {partition.name}: {error}" if partition.name else str(error))
    if not (request.options.partition or config.partitions):
        sentences.append(describe_left_out(list(filter(matters, partitions)), config))
    return GpuError(" ".join(dict.fromkeys(sentences)).strip())


def _model_probably_meant(typed: str, partitions: Sequence[Partition]) -> str | None:
    """Return the site's model of which this name seems to be a typo, or None if it names any or is like none."""
    models = {model for partition in partitions for node_type in partition.nodes for model, _ in node_type.gpus}
    wanted = set(typed.lower().split(","))
    for model in map(str.lower, models):
        if wanted & {model, *re.split(r"[\W_]", model)}:
            return None
    similar = difflib.get_close_matches(typed, models, n=1, cutoff=_MIN_MODEL_SIMILARITY)
    return similar[0] if similar else None
