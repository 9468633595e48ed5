"""Chooses a job's partition and lays it out on nodes, or says why none can hold it."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, reduce

from snakemake_gpu_executor.fit import gpu_memory
from snakemake_gpu_executor.fit.partitions import (
    eligible,
    has_only_slices,
    partitions_to_try,
    passed_over,
    sharing_gres,
    usable_gpus,
    without_slices,
)
from snakemake_gpu_executor.fit.shape import shape_on, within_site_limits
from snakemake_gpu_executor.model.cluster import NodeType, Partition, Size
from snakemake_gpu_executor.model.config import PlannerConfig
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.gpu_memory import NO_CARDS, Cards
from snakemake_gpu_executor.model.limits import Limits
from snakemake_gpu_executor.model.request import Request, SubmitOptions
from snakemake_gpu_executor.model.shapes import Candidate, NodeSet, Shape
from snakemake_gpu_executor.model.units import format_duration, plural

RARE = 0.2  # of a partition's GPUs

_shared_nodeset = cache(NodeSet)


@dataclass(frozen=True)
class _PartitionFit:
    request: Request  # with the options that it has there
    partition: Partition
    shape: Shape
    node_types: tuple[NodeType, ...]


def fit(
    request: Request,
    partitions: Sequence[Partition],
    config: PlannerConfig,
    exact_memory: bool = False,
    cards: Cards = NO_CARDS,
) -> tuple[Candidate, ...]:
    if not request.gpus:
        config = replace(config, nodes=None, gpus_per_node=None, walltime=None)
    named = request.options.partition
    choices, problems, too_small = [], [], []
    for partition in partitions_to_try(named, partitions, config):
        try:
            choice = _choice(request, partition, config, exact_memory, cards)
            is_our_choice = not (named or config.partitions or partition.default or request.options.constraint)
            if is_our_choice and _is_on_slices(choice):
                raise GpuError(f"Its GPUs are MIG slices. To use those, set gpu_model or {config.partition_resource}.")
            choices.append(choice)
        except GpuError as error:
            where = f"In partition {partition.name}: " if partition.name else ""
            problems.append((not partition.gpus, f"{where}{error}"))
            too_small += [error] if isinstance(error, gpu_memory.NoCard) else []
    if not choices:
        # For a GPU job, partitions without GPUs are beside the point.
        relevant = [text for no_gpus, text in problems if not (no_gpus and request.gpus)]
        if too_small and len(too_small) == len(relevant):
            raise max(too_small, key=lambda error: error.largest_mb)
        others = [p for p in partitions if (p.gpus or not request.gpus) and not (named or config.partitions)]
        texts = [*(relevant or [text for _, text in problems]), passed_over(others, config)]
        raise GpuError(" ".join(texts).strip())
    if named and too_small:  # the scheduler knows nothing of GPU memory, and would pick from the whole list
        options = replace(request.options, partition=",".join(choice.partition.name or "" for choice in choices))
        return fit(replace(request, options=options), partitions, config, exact_memory, cards)
    if not named:
        choices = [next(filter(_is_allowed, choices), choices[0]) if config.partitions else max(choices, key=_merit)]
    return (Candidate(*_nodeset(choices, config)),)


def _is_allowed(choice: _PartitionFit) -> bool:
    """A job that declares no time takes what there is."""
    return choice.partition.limits.admit(reduce(Size.plus, choice.shape.parts), choice.request.runtime or 0)


def _is_on_slices(choice: _PartitionFit) -> bool:
    request = choice.request
    return request.gpus > 0 and not request.options.gpu_model and has_only_slices(choice.node_types)


def _merit(choice: _PartitionFit) -> tuple[int, ...]:
    partition, nodes = choice.partition, sum(len(node_type.names) for node_type in choice.node_types)
    can_run = _is_allowed(choice), not partition.shunned, not _is_on_slices(choice)
    is_safe = not partition.restricted, not partition.preemptible
    if choice.request.gpus:
        return *can_run, partition.default, *is_safe, not partition.whole_nodes, nodes
    wastes_gpus = partition.gpus and partition.whole_nodes
    return *can_run, not wastes_gpus, partition.default, not partition.gpus, *is_safe, nodes


def _choice(
    request: Request, partition: Partition, config: PlannerConfig, exact_memory: bool, cards: Cards
) -> _PartitionFit:
    _check_time(request, partition, config)
    request = replace(request, options=sharing_gres(request, partition.nodes))
    if request.gpus and not config.is_single_allocation:
        options = without_slices(request.options, eligible(request, partition))
        request = replace(request, options=options)
    card_mb = None
    if request.gpu_mb:
        request, card_mb = gpu_memory.on_cards(request, eligible(request, partition), partition.name, cards)
    node_types = eligible(request, partition)
    max_memory = max(node_type.mem_mb for node_type in node_types)
    if 0 < max_memory < (request.mem_mb or 0):
        raise GpuError(f"mem_mb={request.mem_mb} is more than the {max_memory} MB of a node. Ask for less.")
    if config.max_gpus is not None and request.gpus > config.max_gpus:
        raise GpuError(f"gpus={request.gpus} is more than --gpu-max-gpus {config.max_gpus}. Raise the cap.")
    max_nodes = min(sum(len(node_type.names) for node_type in node_types), partition.max_nodes)
    if (config.nodes or 1) > max_nodes:
        raise GpuError(f"--gpu-nodes {config.nodes} is more than the {max_nodes} to be had. Lower it.")
    if config.gpus_per_node:
        max_gpus = max(node_type.gpu_count(request.options.gpu_model) for node_type in node_types)
        node_types = [
            node_type
            for node_type in node_types
            if node_type.gpu_count(request.options.gpu_model) >= config.gpus_per_node
        ]
        if not node_types:
            raise GpuError(f"--gpu-gpus-per-node is more than the {max_gpus} that a node has. Lower it.")
    max_nodes = config.nodes or max_nodes
    if (request.nodes or 1) > max_nodes:
        limit = f"--gpu-nodes {config.nodes}" if config.nodes else f"the {max_nodes} to be had"
        raise GpuError(f"nodes={request.nodes} is more than {limit}. Ask for fewer nodes.")

    def offer(node_type: NodeType) -> Size:
        return _offer(node_type, request, partition, config)

    widest = max(offer(node_type).gpus for node_type in node_types)
    max_nodes = min(max_nodes, request.tasks, request.gpus or max_nodes)
    fewest = min(math.ceil(request.gpus / widest), max_nodes) if request.gpus else 1
    for nodes in [request.nodes] if request.nodes else range(fewest, max_nodes + 1):
        # Small nodes first: a default share of their memory also fits on the larger ones.
        for node_type in sorted(node_types, key=lambda node_type: node_type.mem_mb):
            shape = shape_on(request, nodes, node_type, offer(node_type), partition, config, exact_memory)
            holders = tuple(other for other in node_types if offer(other).holds(shape.largest))
            if sum(len(holder.names) for holder in holders) >= max(nodes, config.nodes or 1):
                return _PartitionFit(request, partition, replace(shape, card_mb=card_mb), holders)
    raise _too_large(request, shape, [offer(node_type) for node_type in node_types], config)


def _check_time(request: Request, partition: Partition, config: PlannerConfig) -> None:
    limit = format_duration(partition.max_time)
    if (config.walltime or 0) > partition.max_time:
        raise GpuError(f"--gpu-walltime is above the time limit of {limit}. Lower it.")
    if request.runtime and not config.is_single_allocation:
        runtime = f"runtime={request.runtime / 60:.0f} (minutes)"
        if request.runtime > partition.max_time:
            raise GpuError(f"{runtime} is above the time limit of {limit}. Lower it, or use another partition.")
        if config.walltime and request.runtime > config.walltime:
            raise GpuError(f"{runtime} is above --gpu-walltime. Lower the one or raise the other.")


def _offer(node_type: NodeType, request: Request, partition: Partition, config: PlannerConfig) -> Size:
    """The most that an allocation may take of such a node."""
    gpus = usable_gpus(node_type, request.options) if request.gpus else 0
    gpus = min(gpus, config.gpus_per_node or gpus, config.max_gpus or gpus)
    cpus = node_type.cpus if partition.whole_nodes else min(node_type.cpus, config.max_cpus or node_type.cpus)
    size = Size(gpus, cpus, node_type.mem_mb if partition.tracks_memory else 0)
    return within_site_limits(size, config)


def _too_large(request: Request, shape: Shape, offers: list[Size], config: PlannerConfig) -> GpuError:
    need, most = shape.largest, reduce(Size.at_least, offers)
    spread = f" over {plural(len(shape.parts), 'node')}" if request.tasks > 1 else ""
    if need.gpus > most.gpus:
        name = f"gpus_per_task={request.gpus_per_task}" if request.gpus_per_task else f"gpus={request.gpus}"
        limit = f"--gpu-gpus-per-node is {most.gpus}" if config.gpus_per_node else f"the largest has {most.gpus}"
        fix = "Ask for fewer" + (", or for more tasks: one task cannot span nodes" * (request.tasks == 1))
        return GpuError(f"{name}{spread} needs {need.gpus} GPUs on a node, but {limit}. {fix}.")
    if need.cpus > most.cpus:
        name = f"cpus_per_gpu={request.cpus_per_gpu}" if request.cpus_per_gpu else "threads or cpus_per_task"
        name = f"tasks={request.tasks} with {name}" if request.tasks > 1 else name
        fix = "Ask for fewer, or " + ("raise --gpu-max-cpus" if most.cpus == config.max_cpus else "set --cores")
        return GpuError(f"{name}{spread} needs {need.cpus} CPUs on a node, but {most.cpus} are to be had. {fix}.")
    if need.mem_mb > most.mem_mb:
        return GpuError(f"mem_mb is {need.mem_mb} on a node, but {most.mem_mb} MB are to be had. Ask for less.")
    return GpuError(
        f"Too few nodes have gpus={need.gpus}, {need.cpus} CPUs and mem_mb={need.mem_mb} together. Ask for less."
    )


@lru_cache(maxsize=256)
def _totals(node_types: tuple[NodeType, ...], options: SubmitOptions, in_gpus: bool) -> tuple[frozenset[str], int]:
    """The nodes' names and their GPUs or CPUs. A node that is in several partitions counts once."""
    amounts = {node_type: usable_gpus(node_type, options) if in_gpus else node_type.cpus for node_type in node_types}
    by_node = {name: amount for node_type, amount in amounts.items() for name in node_type.names}
    return frozenset(by_node), sum(by_node.values())


def _common(offers: dict[NodeType, Size]) -> list[Size]:
    """Without the few narrowest nodes, which would otherwise keep every allocation as narrow as they are."""
    node_types = sorted(offers, key=lambda node_type: offers[node_type])
    gpus = [offers[node_type].gpus * len(node_type.names) for node_type in node_types]
    totals = itertools.accumulate(gpus)
    return [offers[node_type] for node_type, total in zip(node_types, totals, strict=True) if total >= RARE * sum(gpus)]


def _nodeset(choices: list[_PartitionFit], config: PlannerConfig) -> tuple[NodeSet, Shape]:
    """For a list of partitions, the limits under which each that holds the job stays eligible."""
    shape = min((choice.shape for choice in choices), key=lambda shape: (len(shape.parts), shape.largest))
    choices = [choice for choice in choices if len(choice.shape.parts) == len(shape.parts)]
    shape = max(
        (choice.shape for choice in choices), key=lambda o: (o.fraction or 1, o.largest.cpus, -o.largest.mem_mb)
    )
    request = choices[0].request
    options = replace(
        request.options,
        exclude=frozenset().union(*(choice.request.options.exclude for choice in choices)),
        any_partition=not (request.options.partition or config.partitions),
    )
    offers = {
        node_type: offer
        for choice in choices
        for node_type in choice.node_types
        if (offer := _offer(node_type, request, choice.partition, config)).holds(shape.largest)
    }
    partitions = [choice.partition for choice in choices]
    limits = reduce(Limits.or_else, (partition.limits for partition in partitions))
    max_time = config.walltime or min(partition.max_time for partition in partitions)
    default_time = min(partition.default_time or partition.max_time for partition in partitions)
    node_names, capacity = _totals(tuple(offers), options, request.gpus > 0)
    whole_nodes = all(partition.whole_nodes for partition in partitions) or options.exclusive
    has_set_width = bool(config.gpus_per_node) and not all(partition.hides_gpus for partition in partitions)
    nodeset = _shared_nodeset(
        options=options,
        partition=options.partition or partitions[0].name,
        node=reduce(Size.at_most, offers.values() if whole_nodes or len(partitions) > 1 else _common(offers)),
        node_names=node_names,
        capacity=capacity,
        max_time=max_time,
        default_time=config.walltime or min(limits.seconds or math.inf, max_time, default_time),
        min_nodes=max(config.nodes or 1, *(partition.min_nodes for partition in partitions)),
        whole_nodes=whole_nodes,
        whole_node_gpus=max(node_type.gpu_count() for node_type in offers) if whole_nodes else 0,
        solo=(not request.pack or bool(options.gres)) and not config.is_single_allocation,
        fixed_gpus=bool(request.gpus and (whole_nodes or has_set_width)),
        models=frozenset(model for node_type in offers for model, _ in node_type.gpus if request.gpus),
        limits=limits,
        why_solo=request.unpacked_by or (f"the gres {options.gres[0]}, which each job uses up" if options.gres else ""),
    )
    width = nodeset.whole_node_gpus or (nodeset.node.gpus if has_set_width else shape.largest.gpus)
    smallest = max(nodeset.min_nodes, len(shape.parts)) * width
    if request.gpus and config.max_gpus is not None and smallest > config.max_gpus and not config.is_single_allocation:
        raise GpuError(
            f"The smallest allocation for gpus={request.gpus} may have {smallest} GPUs here, more than "
            f"--gpu-max-gpus {config.max_gpus}. Raise the cap, or exclude the largest nodes."
        )
    cpus = max(nodeset.min_nodes, len(shape.parts)) * (nodeset.node if whole_nodes else shape.largest).cpus
    if cpus > (config.max_cpus or cpus):
        raise GpuError(f"It takes {cpus} CPUs here, more than --gpu-max-cpus {config.max_cpus}. Raise the cap.")
    return nodeset, shape
