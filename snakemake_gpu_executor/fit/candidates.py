"""Finds where a job can run and what it takes there, or says why no partition can hold it."""

import contextlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from typing import NamedTuple

from snakemake_gpu_executor.fit import gpu_memory
from snakemake_gpu_executor.fit.partitions import (
    describe_left_out,
    eligible,
    granted_nodes,
    has_only_slices,
    partitions_to_try,
    trimmed_to_caps,
    usable_gpus,
    with_shared_gres,
    without_slices,
)
from snakemake_gpu_executor.fit.shape import ShapeBuilder, within_site_limits
from snakemake_gpu_executor.model.cluster import UNLIMITED, NodeType, Partition, Size
from snakemake_gpu_executor.model.config import PlannerConfig
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.gpu_memory import NO_CARDS, Cards
from snakemake_gpu_executor.model.ledger import Ledger
from snakemake_gpu_executor.model.limits import Limits
from snakemake_gpu_executor.model.request import Request, SubmitOptions
from snakemake_gpu_executor.model.shapes import Candidate, NodeSet, Shape, shared_nodeset
from snakemake_gpu_executor.model.units import format_duration, plural

# The narrowest nodes do not bound the size of allocations while together they have
# less than this part of a partition's GPUs.
RARE_NODES = 0.2

# Node sets compare by identity, so equal arguments must give the same object.


@dataclass(frozen=True)
class _PartitionFit:
    """How a job fits one partition."""

    request: Request  # With the options and the part of a GPU that the job has there.
    partition: Partition
    shape: Shape
    node_types: tuple[NodeType, ...]  # The eligible nodes that hold the shape.


class _Misfit(NamedTuple):
    """Why a job does not fit one partition."""

    partition: Partition
    error: GpuError


def fit(
    request: Request,
    partitions: Sequence[Partition],
    config: PlannerConfig,
    exact_memory: bool = False,
    cards: Cards = NO_CARDS,
) -> tuple[Candidate, ...]:
    """Return the places where a job can run, best first. Raise `GpuError` if there is none.

    The tuple has exactly one candidate, since `_choose_partitions` settles on one
    partition, or on the one list that the rule names. Fitting knows nothing of queue
    waits or of what the run holds. The result is a tuple so that it can carry the
    alternatives to the planner, which does.

    With `exact_memory`, the shape has no padding.
    """
    if config.is_single_allocation and (config.max_gpus or config.max_cpus):
        return _fit_capped_allocation(request, partitions, config, exact_memory, cards)
    return _fit(request, partitions, config, exact_memory, cards)


def _fit(
    request: Request, partitions: Sequence[Partition], config: PlannerConfig, exact_memory: bool, cards: Cards
) -> tuple[Candidate, ...]:
    if not request.gpus:
        # These three settings describe GPU allocations only.
        config = replace(config, nodes=None, gpus_per_node=None, walltime=None)
    fits = []
    misfits = []
    for partition in partitions_to_try(request.options.partition, partitions, config):
        try:
            fits.append(_fit_partition(request, partition, config, exact_memory, cards))
        except GpuError as error:
            misfits.append(_Misfit(partition, error))
    if not fits:
        raise _no_partition_error(request, misfits, partitions, config)

    has_small_cards = any(isinstance(misfit.error, gpu_memory.NoCard) for misfit in misfits)
    if request.options.partition and has_small_cards:
        # The scheduler knows nothing of GPU memory, and would pick from the rule's whole list.
        shorter_list = ",".join(fitted.partition.name or "" for fitted in fits)
        request = replace(request, options=replace(request.options, partition=shorter_list))
        return _fit(request, partitions, config, exact_memory, cards)
    return tuple(_candidate(group, config) for group in _choose_partitions(request, fits, config))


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
        candidates = _fit(request, [whole], uncapped, exact_memory, cards)
        ledger = Ledger(granted_nodes(trimmed))
        if all(ledger.could_hold(shape, nodeset.options) for nodeset, shape in candidates):
            return candidates

    # The job may still fit over other nodes, or with fewer jobs on its GPU.
    try:
        return _fit(request, [trimmed], config, exact_memory, cards)
    except GpuError as error:
        is_trimmed = set(granted_nodes(trimmed)) != set(granted_nodes(whole))
        if not is_trimmed or isinstance(error, gpu_memory.NoCard):
            raise
        caps = {"--gpu-max-gpus": config.max_gpus, "--gpu-max-cpus": config.max_cpus}
        named_caps = " and ".join(f"{flag} {cap}" for flag, cap in caps.items() if cap)
        raise GpuError(f"{error} The run uses only part of its allocation, because of {named_caps}.") from error


def _no_partition_error(
    request: Request, misfits: list[_Misfit], partitions: Sequence[Partition], config: PlannerConfig
) -> GpuError:
    """Return one error that gives the reason of each partition that matters."""

    def matters(partition: Partition) -> bool:
        # For a GPU job, partitions without GPUs are beside the point.
        return partition.gpus > 0 or not request.gpus

    relevant = [misfit for misfit in misfits if matters(misfit.partition)]
    small_cards = [misfit.error for misfit in misfits if isinstance(misfit.error, gpu_memory.NoCard)]
    if small_cards and len(small_cards) == len(relevant):
        return max(small_cards, key=lambda error: error.largest_mb)
    sentences = []
    for partition, error in relevant or misfits:
        sentences.append(f"In partition {partition.name}: {error}" if partition.name else str(error))
    if not (request.options.partition or config.partitions):
        sentences.append(describe_left_out(list(filter(matters, partitions)), config))
    return GpuError(" ".join(sentences).strip())


# Step 1: fit the job to one partition.


def _fit_partition(
    request: Request, partition: Partition, config: PlannerConfig, exact_memory: bool, cards: Cards
) -> _PartitionFit:
    """Fit the job to one partition, or raise a `GpuError` that says why it does not fit."""
    _check_time(request, partition, config)
    request = replace(request, options=with_shared_gres(request, partition.nodes))
    if request.gpus and not config.is_single_allocation:
        options = without_slices(request.options, eligible(request, partition))
        request = replace(request, options=options)
    card_mb = None
    if request.gpu_mb:
        request, card_mb = gpu_memory.on_cards(request, eligible(request, partition), partition.name, cards)

    node_types = eligible(request, partition)
    _check_memory_and_gpus(request, node_types, config)
    max_nodes = _max_nodes(node_types, partition, config)
    node_types = _wide_enough(node_types, request, config)
    if (request.nodes or 1) > max_nodes:
        limit = f"--gpu-nodes {config.nodes}" if config.nodes else f"the {max_nodes} to be had"
        raise GpuError(f"nodes={request.nodes} is more than {limit}. Ask for fewer nodes.")

    builders = [
        ShapeBuilder(node_type, _usable_size(node_type, request, partition, config), partition, config, exact_memory)
        for node_type in node_types
    ]
    shape, holders = _on_fewest_nodes(request, builders, max_nodes, config)
    fitted = _PartitionFit(request, partition, replace(shape, card_mb=card_mb), holders)

    options = request.options
    is_our_pick = not (options.partition or config.partitions or partition.default or options.constraint)
    if is_our_pick and _is_on_slices(fitted):
        raise GpuError(f"Its GPUs are MIG slices. To use those, set gpu_model or {config.partition_resource}.")
    return fitted


def _check_time(request: Request, partition: Partition, config: PlannerConfig) -> None:
    limit = format_duration(partition.max_time)
    if (config.walltime or 0) > partition.max_time:
        raise GpuError(f"--gpu-walltime is above the time limit of {limit}. Lower it.")
    # In an existing allocation a job starts even if time is short, since it has nowhere else to go.
    if not request.runtime or config.is_single_allocation:
        return
    runtime = f"runtime={request.runtime / 60:.0f} (minutes)"
    if request.runtime > partition.max_time:
        raise GpuError(f"{runtime} is above the time limit of {limit}. Lower it, or use another partition.")
    if config.walltime and request.runtime > config.walltime:
        raise GpuError(f"{runtime} is above --gpu-walltime. Lower the one or raise the other.")


def _check_memory_and_gpus(request: Request, node_types: list[NodeType], config: PlannerConfig) -> None:
    max_mem_mb = max(node_type.mem_mb for node_type in node_types)
    if 0 < max_mem_mb < (request.mem_mb or 0):
        raise GpuError(f"mem_mb={request.mem_mb} is more than the {max_mem_mb} MB of a node. Ask for less.")
    if config.max_gpus is not None and request.gpus > config.max_gpus:
        raise GpuError(f"gpus={request.gpus} is more than --gpu-max-gpus {config.max_gpus}. Raise the cap.")


def _max_nodes(node_types: list[NodeType], partition: Partition, config: PlannerConfig) -> int:
    """Return the most nodes that one allocation can have."""
    available = min(_count_nodes(node_types), partition.max_nodes)
    if (config.nodes or 1) > available:
        raise GpuError(f"--gpu-nodes {config.nodes} is more than the {available} to be had. Lower it.")
    return config.nodes or available


def _count_nodes(node_types: Sequence[NodeType]) -> int:
    return sum(len(node_type.names) for node_type in node_types)


def _wide_enough(node_types: list[NodeType], request: Request, config: PlannerConfig) -> list[NodeType]:
    """Return the nodes that have as many GPUs as --gpu-gpus-per-node asks for."""
    if not config.gpus_per_node:
        return node_types
    model = request.options.gpu_model
    wide_enough = [node_type for node_type in node_types if node_type.gpu_count(model) >= config.gpus_per_node]
    if not wide_enough:
        max_gpus = max(node_type.gpu_count(model) for node_type in node_types)
        raise GpuError(f"--gpu-gpus-per-node is more than the {max_gpus} that a node has. Lower it.")
    return wide_enough


def _usable_size(node_type: NodeType, request: Request, partition: Partition, config: PlannerConfig) -> Size:
    """Return the most that an allocation for this job may take of such a node."""
    gpus = usable_gpus(node_type, request.options) if request.gpus else 0
    if config.gpus_per_node:
        gpus = min(gpus, config.gpus_per_node)
    if config.max_gpus:
        gpus = min(gpus, config.max_gpus)
    cpus = node_type.cpus
    if config.max_cpus and not partition.whole_nodes:
        cpus = min(cpus, config.max_cpus)
    mem_mb = node_type.mem_mb if partition.tracks_memory else 0
    return within_site_limits(Size(gpus, cpus, mem_mb), config)


def _on_fewest_nodes(
    request: Request, builders: list[ShapeBuilder], max_nodes: int, config: PlannerConfig
) -> tuple[Shape, tuple[NodeType, ...]]:
    """Return the job's shape on the fewest nodes that hold it, and all node types that hold that shape."""
    usable_sizes = [builder.usable for builder in builders]
    # Small nodes come first, since a fair part of their memory also fits on the larger ones.
    smallest_first = sorted(builders, key=lambda builder: builder.node_type.mem_mb)
    for nodes in _node_counts(request, usable_sizes, max_nodes):
        for builder in smallest_first:
            shape = builder.build(request, nodes)
            holders = tuple(other.node_type for other in builders if other.usable.holds(shape.largest))
            if _count_nodes(holders) >= max(nodes, config.nodes or 1):
                return shape, holders
    raise _too_large_error(request, shape, usable_sizes, config)


def _node_counts(request: Request, usable_sizes: list[Size], max_nodes: int) -> Sequence[int]:
    """Return the numbers of nodes to try, fewest first. Each node needs a task, and in a GPU job a GPU."""
    if request.nodes:
        return [request.nodes]
    max_nodes = min(max_nodes, request.tasks)
    if not request.gpus:
        return range(1, max_nodes + 1)
    max_nodes = min(max_nodes, request.gpus)
    max_gpus_on_a_node = max(size.gpus for size in usable_sizes)
    min_nodes = min(math.ceil(request.gpus / max_gpus_on_a_node), max_nodes)
    return range(min_nodes, max_nodes + 1)


def _too_large_error(request: Request, shape: Shape, usable_sizes: list[Size], config: PlannerConfig) -> GpuError:
    """Return an error that names the resource which no node has enough of."""
    need = shape.largest
    available = reduce(Size.at_least, usable_sizes)
    spread = f" over {plural(len(shape.parts), 'node')}" if request.tasks > 1 else ""
    if need.gpus > available.gpus:
        name = f"gpus_per_task={request.gpus_per_task}" if request.gpus_per_task else f"gpus={request.gpus}"
        limit = "--gpu-gpus-per-node is" if config.gpus_per_node else "the largest has"
        fix = "Ask for fewer"
        if request.tasks == 1:
            fix += ", or for more tasks: one task cannot span nodes"
        return GpuError(f"{name}{spread} needs {need.gpus} GPUs on a node, but {limit} {available.gpus}. {fix}.")
    if need.cpus > available.cpus:
        name = f"cpus_per_gpu={request.cpus_per_gpu}" if request.cpus_per_gpu else "threads or cpus_per_task"
        if request.tasks > 1:
            name = f"tasks={request.tasks} with {name}"
        fix = "raise --gpu-max-cpus" if available.cpus == config.max_cpus else "set --cores"
        return GpuError(
            f"{name}{spread} needs {need.cpus} CPUs on a node, but {available.cpus} are to be had. "
            f"Ask for fewer, or {fix}."
        )
    if need.mem_mb > available.mem_mb:
        return GpuError(f"mem_mb is {need.mem_mb} on a node, but {available.mem_mb} MB are to be had. Ask for less.")
    return GpuError(
        f"Too few nodes have gpus={need.gpus}, {need.cpus} CPUs and mem_mb={need.mem_mb} together. Ask for less."
    )


# Step 2: choose among the partitions that hold the job.


def _choose_partitions(request: Request, fits: list[_PartitionFit], config: PlannerConfig) -> list[list[_PartitionFit]]:
    """Return a group of partitions for each candidate. There is one group, and it is the best."""
    if request.options.partition:
        # The rule's list is submitted as it is, and the scheduler picks from it.
        return [fits]
    if config.partitions:
        # --gpu-partitions lists the best first.
        allowed = [fitted for fitted in fits if _is_within_limits(fitted)]
        best = allowed[0] if allowed else fits[0]
    else:
        best = max(fits, key=_preference)
    return [[best]]


def _preference(fitted: _PartitionFit) -> tuple[int, ...]:
    """Return a key that is highest for the best partition. Earlier entries outweigh later ones."""
    partition = fitted.partition
    can_run = (_is_within_limits(fitted), not partition.why_avoided, not _is_on_slices(fitted))
    is_safe = (not partition.restricted, not partition.preemptible)
    nodes = _count_nodes(fitted.node_types)
    if fitted.request.gpus:
        return *can_run, partition.default, *is_safe, not partition.whole_nodes, nodes
    has_gpus = partition.gpus > 0
    wastes_gpus = has_gpus and partition.whole_nodes
    return *can_run, not wastes_gpus, partition.default, not has_gpus, *is_safe, nodes


def _is_within_limits(fitted: _PartitionFit) -> bool:
    """Return whether the site's limits admit the job. A job that declares no time takes what there is."""
    total = reduce(Size.plus, fitted.shape.parts)
    return fitted.partition.limits.admit(total, fitted.request.runtime or 0)


def _is_on_slices(fitted: _PartitionFit) -> bool:
    """Return whether the job would get MIG slices without having asked for them."""
    request = fitted.request
    return request.gpus > 0 and not request.options.gpu_model and has_only_slices(fitted.node_types)


# Step 3: turn a group of partitions into a candidate.


def _candidate(fits: list[_PartitionFit], config: PlannerConfig) -> Candidate:
    """Return one node set and shape for a group of partitions, any of which the scheduler may pick."""
    # One request names one GPU model: the first partition's. A partition without that model cannot take the job.
    fits = [fitted for fitted in fits if _suits_request(fitted, fits[0].request, config)]
    fewest_nodes = min(len(fitted.shape.parts) for fitted in fits)
    fits = [fitted for fitted in fits if len(fitted.shape.parts) == fewest_nodes]
    # The job needs its largest part of a GPU and its most CPUs wherever it lands.
    # Of such shapes, the one with the least memory fits on the most nodes.
    shape = max(
        (fitted.shape for fitted in fits),
        key=lambda shape: (shape.fraction or 1, shape.largest.cpus, -shape.largest.mem_mb),
    )
    candidate = Candidate(_nodeset(fits, shape, config), shape)
    _check_caps(candidate, fits, config)
    return candidate


def _suits_request(fitted: _PartitionFit, request: Request, config: PlannerConfig) -> bool:
    sizes = [_usable_size(node_type, request, fitted.partition, config) for node_type in fitted.node_types]
    return any(size.holds(fitted.shape.largest) for size in sizes)


def _nodeset(fits: list[_PartitionFit], shape: Shape, config: PlannerConfig) -> NodeSet:
    """Return the node set, with the bounds under which each of the partitions stays eligible."""
    request = fits[0].request
    partitions = [fitted.partition for fitted in fits]
    excluded = [fitted.request.options.exclude for fitted in fits]
    options = replace(
        request.options,
        exclude=frozenset().union(*excluded),
        any_partition=not (request.options.partition or config.partitions),
    )

    usable_sizes = {}
    for fitted in fits:
        for node_type in fitted.node_types:
            size = _usable_size(node_type, request, fitted.partition, config)
            if size.holds(shape.largest):
                usable_sizes[node_type] = size
    node_names, capacity = _names_and_capacity(tuple(usable_sizes), options, in_gpus=request.gpus > 0)

    whole_nodes = all(partition.whole_nodes for partition in partitions) or options.exclusive
    if whole_nodes or len(partitions) > 1:
        bounding_sizes = list(usable_sizes.values())
    else:
        bounding_sizes = _without_rare_nodes(usable_sizes)

    models: set[str] = set()
    if request.gpus:
        models = {model for node_type in usable_sizes for model, _ in node_type.gpus}

    limits = reduce(Limits.or_else, (partition.limits for partition in partitions))
    max_time = config.walltime or min(partition.max_time for partition in partitions)
    default_time = min(partition.default_time or partition.max_time for partition in partitions)
    default_time = config.walltime or min(limits.seconds or math.inf, max_time, default_time)
    min_nodes = max(partition.min_nodes for partition in partitions)
    # The width that the user has set would leave GPUs idle beside a long job, and the site would cancel it.
    may_be_wider = config.allows_idle_gpu(request.runtime or default_time)
    nodeset = NodeSet(
        options=options,
        partition=options.partition or partitions[0].name,
        node=reduce(Size.at_most, bounding_sizes),
        node_names=node_names,
        capacity=capacity,
        max_time=max_time,
        default_time=default_time,
        min_nodes=max(config.nodes or 1, min_nodes) if may_be_wider else min_nodes,
        site_min_nodes=min_nodes,
        whole_nodes=whole_nodes,
        whole_node_gpus=max(node_type.gpu_count() for node_type in usable_sizes) if whole_nodes else 0,
        solo=(not request.pack or bool(options.gres)) and not config.is_single_allocation,
        fixed_gpus=request.gpus > 0 and (whole_nodes or (may_be_wider and _user_sets_width(fits, config))),
        models=frozenset(models),
        limits=limits,
        why_solo=_why_solo(request),
        billing=partitions[0].billing,
        hardware=_hardware(usable_sizes, with_gpus=request.gpus > 0 or whole_nodes),
    )
    return shared_nodeset(nodeset)


def _hardware(node_types: Iterable[NodeType], with_gpus: bool) -> Size:
    """Return the commonest of the nodes, with 0 for what the site does not say."""
    commonest = max(node_types, key=lambda node_type: len(node_type.names))
    amounts = (commonest.gpu_count() if with_gpus else 0, commonest.cpus, commonest.mem_mb)
    return Size(*(amount if amount < UNLIMITED else 0 for amount in amounts))


def _user_sets_width(fits: list[_PartitionFit], config: PlannerConfig) -> bool:
    """Return whether --gpu-gpus-per-node fixes each allocation's GPUs. Where a site hides them, it only counts them."""
    return bool(config.gpus_per_node) and not all(fitted.partition.hides_gpus for fitted in fits)


def _why_solo(request: Request) -> str:
    if request.why_solo:
        return request.why_solo
    if request.options.gres:
        return f"the gres {request.options.gres[0]}, which each job uses up"
    return ""


@lru_cache(maxsize=256)
def _names_and_capacity(
    node_types: tuple[NodeType, ...], options: SubmitOptions, in_gpus: bool
) -> tuple[frozenset[str], int]:
    """Return the nodes' names, and the sum of their GPUs or CPUs. A node in several partitions counts once."""
    width_by_node: dict[str, int] = {}
    for node_type in node_types:
        width = usable_gpus(node_type, options) if in_gpus else node_type.cpus
        width_by_node.update(dict.fromkeys(node_type.names, width))
    return frozenset(width_by_node), sum(width_by_node.values())


def _without_rare_nodes(usable_sizes: dict[NodeType, Size]) -> list[Size]:
    """Return the sizes without those of the few narrowest nodes, which would keep every allocation as narrow."""
    total_gpus = sum(size.gpus * len(node_type.names) for node_type, size in usable_sizes.items())
    common = []
    gpus_so_far = 0
    for node_type, size in sorted(usable_sizes.items(), key=lambda item: item[1]):
        gpus_so_far += size.gpus * len(node_type.names)
        if gpus_so_far >= RARE_NODES * total_gpus:
            common.append(size)
    return common


def _check_caps(candidate: Candidate, fits: list[_PartitionFit], config: PlannerConfig) -> None:
    """Refuse a job whose smallest allocation is above a cap, since that could never be requested."""
    nodeset, shape = candidate
    request = fits[0].request
    nodes = max(nodeset.min_nodes, len(shape.parts))
    if nodeset.whole_node_gpus:
        gpus = nodes * nodeset.whole_node_gpus
    elif _user_sets_width(fits, config):
        gpus = nodes * nodeset.node.gpus
    else:
        gpus = nodes * shape.largest.gpus
    if request.gpus and config.max_gpus is not None and gpus > config.max_gpus and not config.is_single_allocation:
        raise GpuError(
            f"The smallest allocation for gpus={request.gpus} may have {gpus} GPUs here, more than "
            f"--gpu-max-gpus {config.max_gpus}. Raise the cap, or exclude the largest nodes."
        )
    size = nodeset.node if nodeset.whole_nodes else shape.largest
    cpus = nodes * size.cpus
    if config.max_cpus and cpus > config.max_cpus:
        raise GpuError(f"It takes {cpus} CPUs here, more than --gpu-max-cpus {config.max_cpus}. Raise the cap.")
