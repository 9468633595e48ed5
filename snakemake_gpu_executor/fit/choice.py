"""Chooses a job's places among the partitions that hold it, and which of them one request lists together.

The first place is where the job would go if it could have only one. A further place must give the
job no less than that one, unless the rule itself names both. docs/contributing/partitions.md has the rules for users.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from snakemake_gpu_executor.fit.nodesets import candidate_of
from snakemake_gpu_executor.fit.partition_fit import Fitter, Misfit, PartitionFit
from snakemake_gpu_executor.model.cluster import Partition, is_slice, matching_models
from snakemake_gpu_executor.model.config import PlannerConfig
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.gpu_memory import Card, by_name
from snakemake_gpu_executor.model.job import TIME_MARGIN
from snakemake_gpu_executor.model.request import Request, SubmitOptions
from snakemake_gpu_executor.model.shapes import SAME_PRICE, Candidate, NodeSet
from snakemake_gpu_executor.model.units import format_duration

# Partitions share a request if they allow this many times the job's runtime, or else the same time.
# A list can ask only for the least of their times, and an allocation needs more to serve a second job.
RUNTIMES_IN_A_LIST = 2


def without_unasked_preemption(
    request: Request, fits: list[PartitionFit], partitions: Sequence[Partition], config: PlannerConfig
) -> tuple[list[PartitionFit], list[Misfit]]:
    """Take out the preemptible partitions, unless the job has asked for them or the user has no others."""
    has_safe_partition = any(
        not (partition.preemptible or partition.closed or partition.why_avoided or partition.restricted)
        and not partition.is_for_tests
        and (partition.gpus > 0 or not request.gpus)
        for partition in partitions
    )
    if request.resumes or request.options.partition or not has_safe_partition:
        return fits, []
    error = GpuError(
        "Jobs can be preempted there. To use it, set gpu_preemptible=1 if the job resumes from checkpoints, "
        f"or name it in {config.partition_resource}."
    )
    kept = []
    misfits = []
    for fitted in fits:
        partition = fitted.partition
        if partition.preemptible and not partition.default and partition.name not in config.partitions:
            misfits.append(Misfit(partition, error))
        else:
            kept.append(fitted)
    return kept, misfits


def candidates(
    request: Request, fits: list[PartitionFit], fitter: Fitter
) -> tuple[tuple[Candidate, ...], list[Misfit]]:
    """Return the job's candidates, best first, and why other partitions that hold the job are not among them."""
    config = fitter.config
    if not request.gpus and not request.options.partition:
        fits = _no_less_than_named(request, fits, fitter)
    first, *others = _in_order(request, fits, config)
    is_named = bool(request.options.partition or config.partitions)
    chosen = {first: candidate_of([first], config, any_partition=not is_named)}
    passed_over = []
    if config.is_single_allocation or (first.partition.is_routed and not is_named):
        return (chosen[first],), []
    for fitted in [*others, *_slices_for_size(request, [first, *others], fitter)]:
        try:
            if further := _further_place(request, fitted, first, chosen[first], fitter):
                chosen[further] = candidate_of([further], config)
        except GpuError as error:
            passed_over.append(Misfit(fitted.partition, error))
    return _with_lists(request, chosen, config), passed_over


# The first place


def _no_less_than_named(request: Request, fits: list[PartitionFit], fitter: Fitter) -> list[PartitionFit]:
    """Let a CPU job leave the partitions of --gpu-partitions only for one that gives it as much time and memory."""
    named = [fitted for fitted in fits if fitted.partition.name in fitter.config.partitions]
    if not named:
        return fits
    others = []
    for fitted in (fitted for fitted in fits if fitted not in named):
        with contextlib.suppress(GpuError):
            _check_time(request, fitted, named[0])
            others.append(_with_amounts_of(named[0], fitted, request, fitter))
    return named + others


def _in_order(request: Request, fits: list[PartitionFit], config: PlannerConfig) -> list[PartitionFit]:
    """Return the fits, best first. They come in the order in which the user has named partitions and models."""
    if request.options.partition:
        return sorted(fits, key=lambda fitted: not fitted.is_within_limits)

    def key(fitted: PartitionFit) -> tuple[int, ...]:
        partition = fitted.partition
        if not config.partitions:
            return _preference(fitted, request)
        takes_gpu_nodes = not request.gpus and partition.has_only_gpu_nodes
        is_named = partition.name in config.partitions
        return (
            fitted.is_within_limits,
            not takes_gpu_nodes,
            is_named,
            *(() if is_named else _preference(fitted, request)),
        )

    return sorted(fits, key=key, reverse=True)


def _preference(fitted: PartitionFit, request: Request) -> tuple[int, ...]:
    """Return a key that is highest for the best partition. Earlier entries outweigh later ones."""
    partition = fitted.partition
    can_run = (fitted.is_within_limits, not partition.why_avoided, not fitted.is_on_slices)
    is_safe = (not partition.restricted, not partition.preemptible, not partition.is_for_tests)
    in_one_start = (request.runtime or 0) <= partition.longest_time
    nodes = sum(len(node_type.names) for node_type in fitted.node_types)
    if request.gpus:
        model = _position_of_model(fitted, request)
        return *can_run, -model, partition.default, *is_safe, in_one_start, not partition.whole_nodes, nodes
    has_gpus = partition.gpus > 0
    wastes_gpus = has_gpus and partition.whole_nodes
    return *can_run, not wastes_gpus, partition.default, not has_gpus, *is_safe, in_one_start, nodes


def _position_of_model(fitted: PartitionFit, request: Request) -> int:
    """Return where the fit's model stands in the rule's list, if the rule has that very name."""
    if not request.options.gpu_model:
        return 0
    wanted = request.options.gpu_model.lower().split(",")
    model = (fitted.request.options.gpu_model or "").lower()
    return wanted.index(model) if model in wanted else len(wanted)


# Further places


def _further_place(
    request: Request, fitted: PartitionFit, first: PartitionFit, first_candidate: Candidate, fitter: Fitter
) -> PartitionFit | None:
    """Return the fit as a further place. Return None, or raise if the user has named it, where it is none."""
    config = fitter.config
    partition = fitted.partition
    if first.is_within_limits and not fitted.is_within_limits:
        raise GpuError(f"The job does not fit your limits there: {', '.join(partition.limits.in_words())}.")
    if request.options.partition:
        return fitted
    _check_time(request, fitted, first)
    if partition.name in config.partitions:
        return _with_amounts_of(first, fitted, request, fitter)

    is_open = not (partition.why_avoided or partition.restricted or partition.is_for_tests)
    is_safe = request.resumes or not partition.preemptible
    if not request.gpus or not (partition.name == first.partition.name or (is_open and is_safe)):
        return None
    if config.all_partitions:
        return _with_amounts_of(first, fitted, request, fitter)
    if partition.may_cost_more:
        return None

    # With no setting, a place must have the first one's cards, or those that the rule has asked for.
    names_cards = bool(request.options.gpu_model) or is_slice(fitted.request.options.gpu_model or "")
    models = first_candidate.nodeset.models
    if not names_cards and len(models) == 1 and _models_of(fitted) > models:
        (model,) = models
        fitted = replace(
            fitted, request=replace(fitted.request, options=replace(fitted.request.options, gpu_model=model))
        )
    further = _with_amounts_of(first, fitted, request, fitter)
    candidate = candidate_of([further], config)
    if names_cards:
        # The rule has accepted the price of each model that it names, but not that of a variant which its name finds.
        is_another_model = _entry_of_model(further, request) != _entry_of_model(first, request)
        return further if is_another_model or candidate.price_over(first_candidate) <= SAME_PRICE else None
    is_alike = candidate.nodeset.has_only_cards_of(first_candidate.nodeset) and _sizes_of(further) <= _sizes_of(first)
    return further if is_alike and candidate.price_over(first_candidate) <= SAME_PRICE else None


def _entry_of_model(fitted: PartitionFit, request: Request) -> str:
    """Return the name in the rule's list that has found the fit's model, or else that model."""
    model = fitted.request.options.gpu_model or ""
    wanted = sorted((request.options.gpu_model or "").split(","), key=lambda name: name.lower() != model.lower())
    return next((name for name in wanted if name and matching_models(name, [model])), model)


def _check_time(request: Request, fitted: PartitionFit, first: PartitionFit) -> None:
    """Raise if the job would have less time than in its first place."""
    if request.resumes:
        return
    if not request.runtime and _default_time(fitted.partition) < _default_time(first.partition):
        raise GpuError(
            f"A job with no runtime gets less time there than in {first.partition.name or 'the default queue'}. "
            "Declare a runtime."
        )
    if request.runtime and fitted.partition.longest_time < min(
        request.runtime + TIME_MARGIN, first.partition.longest_time
    ):
        raise GpuError(
            f"runtime={request.runtime / 60:.0f} (minutes) leaves no time to start the job within the time limit of "
            f"{format_duration(fitted.partition.longest_time)} there. Lower the runtime by two minutes."
        )


def _default_time(partition: Partition) -> float:
    return min(partition.default_time or math.inf, partition.longest_time)


def _with_amounts_of(first: PartitionFit, fitted: PartitionFit, request: Request, fitter: Fitter) -> PartitionFit:
    """Fit the job again, with the CPUs and memory of its first place for those that it does not declare."""
    changed = replace(fitted.request, fraction=request.fraction)
    if not request.names_cpus:
        changed = replace(changed, cpus_per_task=first.shape.cpus_per_task, names_cpus=True)
    if not request.names_memory and first.shape.seat.mem_mb:
        changed = replace(changed, mem_mb=first.shape.seat.mem_mb)
        fitter = replace(fitter, exact_memory=True)
    return fitter.fit(changed, fitted.partition)


def _models_of(fitted: PartitionFit) -> frozenset[str]:
    return frozenset(model for node_type in fitted.node_types for model, _ in node_type.gpus)


def _sizes_of(fitted: PartitionFit) -> set[Card]:
    """Return what the nodes' features say of their GPUs' memory. Sites give one name to cards of several sizes."""
    features = (feature for node_type in fitted.node_types for feature in node_type.features or ())
    return set(filter(None, map(by_name, features)))


def _slices_for_size(request: Request, fits: Sequence[PartitionFit], fitter: Fitter) -> Iterator[PartitionFit]:
    """Yield a fit for each kind of MIG slice that holds a job with a size, in partitions that have whole cards too."""
    if not request.gpu_mb or request.is_auto or request.options.gpu_model:
        return
    for fitted in fits:
        partition = fitted.partition
        if fitted.is_on_slices:
            continue
        models = {model for node_type in partition.nodes for model, _ in node_type.gpus if is_slice(model)}
        for model in sorted(filter(by_name, models)):
            options = replace(request.options, gpu_model=model, qos=fitted.request.options.qos)
            with contextlib.suppress(GpuError):
                yield fitter.fit(replace(request, options=options), partition)


# Lists of partitions


def _with_lists(
    request: Request, chosen: dict[PartitionFit, Candidate], config: PlannerConfig
) -> tuple[Candidate, ...]:
    """Return the candidates. Before those that one request can list together comes a candidate for that list."""
    groups: list[list[PartitionFit]] = []
    for fitted in chosen:
        for group in groups:
            if _may_be_listed(request, group[0], fitted) and (
                request.options.partition or _are_alike(request, chosen[group[0]], chosen[fitted])
            ):
                group.append(fitted)
                break
        else:
            groups.append([fitted])
    found = []
    for group in groups:
        if len(group) > 1:
            with contextlib.suppress(GpuError):  # Together they may pass a cap that each of them keeps.
                found.append(candidate_of(group, config))
        found += [chosen[fitted] for fitted in group]
    return tuple(found)


def _may_be_listed(request: Request, one: PartitionFit, other: PartitionFit) -> bool:
    """Return whether one request can say what the job needs in both partitions."""

    def options(fitted: PartitionFit) -> SubmitOptions:
        return replace(fitted.request.options, exclude=frozenset())

    is_listable = all(fitted.partition.takes_lists and fitted.partition.name for fitted in (one, other))
    # A job without GPUs must not be drawn from other nodes to those with GPUs, unless its rule names both.
    are_alike_for_cpus = one.partition.has_only_gpu_nodes == other.partition.has_only_gpu_nodes
    return (
        is_listable
        and options(one) == options(other)
        and len(one.shape.parts) == len(other.shape.parts)
        and bool(request.gpus or request.options.partition or are_alike_for_cpus)
    )


def _are_alike(request: Request, one: Candidate, other: Candidate) -> bool:
    """Return whether the job runs as fast, as safely and for as much in both, so that the scheduler may pick."""

    def terms(nodeset: NodeSet) -> object:
        time = nodeset.default_time
        if request.runtime:
            time = min(nodeset.longest_time, RUNTIMES_IN_A_LIST * (request.runtime + TIME_MARGIN))
        return time, nodeset.preemptible, nodeset.whole_nodes, nodeset.min_nodes

    return (
        terms(one.nodeset) == terms(other.nodeset)
        and other.nodeset.has_only_cards_of(one.nodeset)
        and max(other.price_over(one), one.price_over(other)) <= SAME_PRICE
    )
