"""Turns the fits in one partition, or in several that one request lists, into a node set and a shape."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache, reduce

from snakemake_gpu_executor.fit.partition_fit import PartitionFit, usable_size
from snakemake_gpu_executor.fit.partitions import cards_in, usable_gpus
from snakemake_gpu_executor.model.cluster import UNLIMITED, NodeType, Size
from snakemake_gpu_executor.model.config import PlannerConfig
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.limits import across
from snakemake_gpu_executor.model.request import Request, SubmitOptions
from snakemake_gpu_executor.model.shapes import Candidate, NodeSet, Shape, shared_nodeset

# The narrowest nodes do not bound the size of allocations while together they have
# less than this part of a partition's GPUs.
RARE_NODES = 0.2


def candidate_of(fits: list[PartitionFit], config: PlannerConfig, any_partition: bool = False) -> Candidate:
    """Return one node set and shape for a group of partitions, any of which the scheduler may pick.

    With `any_partition`, the site may choose another partition in place of this one.
    """
    # The job needs its largest part of a GPU and its most CPUs wherever it lands.
    # Of such shapes, the one with the least memory fits on the most nodes.
    shape = max(
        (fitted.shape for fitted in fits),
        key=lambda shape: (shape.fraction or 1, shape.largest.cpus, -shape.largest.mem_mb),
    )
    candidate = Candidate(_nodeset(fits, shape, config, any_partition), shape)
    _check_caps(candidate, fits, config)
    return candidate


def _nodeset(fits: list[PartitionFit], shape: Shape, config: PlannerConfig, any_partition: bool) -> NodeSet:
    """Return the node set, with the bounds under which each of the partitions stays eligible."""
    request = fits[0].request
    partitions = [fitted.partition for fitted in fits]
    excluded = [fitted.request.options.exclude for fitted in fits]
    options = replace(
        request.options,
        exclude=frozenset().union(*excluded),
        any_partition=any_partition,
    )

    usable_sizes = {}
    for fitted in fits:
        for node_type in fitted.node_types:
            size = usable_size(node_type, request, fitted.partition, config)
            if size.holds(shape.largest):
                usable_sizes[node_type] = size
    node_names, capacity = _names_and_capacity(tuple(usable_sizes), options, in_gpus=request.gpus > 0)

    whole_nodes = all(partition.whole_nodes for partition in partitions) or options.exclusive
    if whole_nodes or len(partitions) > 1:
        bounding_sizes = list(usable_sizes.values())
    else:
        bounding_sizes = _without_rare_nodes(usable_sizes)

    models: set[str] = set()
    cards: set[str] = set()
    if request.gpus:
        cards = {card for fitted in fits for card in cards_in(fitted.node_types, options, fitted.partition)}
        models = {model for node_type in usable_sizes for model, _ in node_type.gpus}

    limits = across([partition.limits for partition in partitions])
    max_time = config.walltime or min(partition.max_time for partition in partitions)
    default_time = min(partition.default_time or partition.max_time for partition in partitions)
    default_time = config.walltime or min(limits.seconds or math.inf, max_time, default_time)
    min_nodes = max(partition.min_nodes for partition in partitions)
    # The width that the user has set would leave GPUs idle beside a long job, and the site would cancel it.
    may_be_wider = config.allows_idle_gpu(request.runtime or default_time)
    nodeset = NodeSet(
        options=options,
        partition=",".join(partition.name or "" for partition in partitions) or None,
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
        cards=frozenset(cards),
        preemptible=any(partition.preemptible for partition in partitions),
        usage_factor=partitions[0].usage_factor,
    )
    return shared_nodeset(nodeset)


def _hardware(node_types: Iterable[NodeType], with_gpus: bool) -> Size:
    """Return the commonest of the nodes, with 0 for what the site does not say."""
    commonest = max(node_types, key=lambda node_type: len(node_type.names))
    amounts = (commonest.gpu_count() if with_gpus else 0, commonest.cpus, commonest.mem_mb)
    return Size(*(amount if amount < UNLIMITED else 0 for amount in amounts))


def _user_sets_width(fits: list[PartitionFit], config: PlannerConfig) -> bool:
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


def _check_caps(candidate: Candidate, fits: list[PartitionFit], config: PlannerConfig) -> None:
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
        raise GpuError(
            f"Its smallest allocation has {cpus} CPUs here, more than --gpu-max-cpus {config.max_cpus}. Raise the cap."
        )
