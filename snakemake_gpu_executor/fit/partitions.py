"""The partitions and nodes that a job may get."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from snakemake_gpu_executor.model import units
from snakemake_gpu_executor.model.cluster import NodeType, Partition, Size, is_slice, matching_models
from snakemake_gpu_executor.model.config import PlannerConfig
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.ledger import capped
from snakemake_gpu_executor.model.request import Request, SubmitOptions
from snakemake_gpu_executor.model.scheduling import GrantedNode

# A generic resource with such a name, as "gpumem", is taken to come with each GPU.
_GRES_OF_A_GPU = re.compile("gpu|vram", re.IGNORECASE)


# Partitions


def partitions_to_try(request: Request, partitions: Sequence[Partition], config: PlannerConfig) -> list[Partition]:
    """Return the partitions that the rule names, else those of --gpu-partitions, else all that are open.

    If --gpu-partitions names only nodes with GPUs, a job without GPUs gets the site's other partitions too.
    """
    by_name = {partition.name: partition for partition in partitions}
    named = request.options.partition
    wanted: Sequence[str]
    if named:
        wanted = named.split(",")
    elif list(by_name) == [None]:
        wanted = ()  # The scheduler picks the partition, so there are no names to choose from.
    else:
        wanted = config.partitions
    for name in wanted:
        if name not in by_name:
            source = f"{config.partition_resource}={named!r}" if named else "--gpu-partitions"
            known = ", ".join(filter(None, by_name))
            raise GpuError(f"{source}: there is no partition {name!r}. Use one of {known}.")
    usable = [partition for partition in partitions if not _why_left_out(partition)]
    if wanted:
        found = [by_name[name] for name in dict.fromkeys(wanted)]
        if not named and not request.gpus and all(partition.has_only_gpu_nodes for partition in found):
            found += [other for other in usable if not other.has_only_gpu_nodes and not other.is_for_tests]
        return found
    if not usable:
        raise GpuError(f"No partition is open to you. {describe_left_out(partitions, config)}")
    return usable


def _why_left_out(partition: Partition) -> str | None:
    """Return why the partition is not tried unless it is named, or None."""
    if partition.closed:
        return partition.closed
    # A job submitted by hand would go to the site's default, so that stays the last resort.
    return None if partition.default else partition.why_avoided


def describe_left_out(partitions: Sequence[Partition], config: PlannerConfig) -> str:
    """Return the sentences that say which partitions were not tried, or "" if all were."""
    reasons = []
    for partition in partitions:
        if why := _why_left_out(partition):
            reasons.append(f"{partition.name} {why}")
    if not reasons:
        return ""
    fix = f"For one of those, set {config.partition_resource} or {config.account_resource}."
    return f"Left out: {'; '.join(reasons)}. {fix}"


# The nodes of an allocation that already exists


def granted_nodes(partition: Partition) -> tuple[GrantedNode, ...]:
    """List the nodes of a partition that describes an existing allocation. Each has one GPU model."""
    nodes = []
    for node_type in partition.nodes:
        size = Size(node_type.gpu_count(), node_type.cpus, node_type.mem_mb)
        model = node_type.gpus[0][0] if node_type.gpus else None
        nodes += [GrantedNode(name, size, model) for name in sorted(node_type.names)]
    return tuple(nodes)


def trimmed_to_caps(partition: Partition, config: PlannerConfig) -> Partition:
    """Return an existing allocation's partition, with its nodes trimmed as the pool trims them."""
    type_of = {name: node_type for node_type in partition.nodes for name in node_type.names}
    names = defaultdict[NodeType, set[str]](set)
    for node in capped(granted_nodes(partition), config.max_gpus, config.max_cpus):
        gpus = ((node.gpu_model or "", node.size.gpus),) if node.size.gpus else ()
        hardware = replace(type_of[node.name], names=frozenset(), cpus=node.size.cpus, gpus=gpus)
        names[hardware].add(node.name)
    node_types = tuple(replace(hardware, names=frozenset(names[hardware])) for hardware in names)
    return replace(partition, nodes=node_types)


# Eligible nodes


def eligible(request: Request, partition: Partition) -> list[NodeType]:
    """Return the partition's nodes that the job may get, whatever its size. Raise if there are none."""
    node_types = _matching_nodes(partition.nodes, request.options)
    for name, amount in _shared_gres_needed(request):
        node_types = [node_type for node_type in node_types if node_type.amount_of(name) >= amount]
        if not node_types:
            raise GpuError(f"No node has the gres {name}:{_with_suffix(amount)}. Ask for less.")
    if request.gpus:
        return _nodes_with_gpus(node_types, request)
    return node_types


def _with_suffix(amount: int) -> str:
    """Return the amount of a generic resource as Slurm writes it, such as 3 or 24G."""
    suffix = ""
    for letter in "KMGTP":
        if not amount or amount % 1024:
            break
        amount //= 1024
        suffix = letter
    return f"{amount}{suffix}"


def _matching_nodes(node_types: Sequence[NodeType], options: SubmitOptions) -> list[NodeType]:
    """Return the nodes that meet the constraint and are not excluded."""
    matching = []
    for node_type in node_types:
        if options.exclude:
            node_type = replace(node_type, names=node_type.names - options.exclude)
        if node_type.names and _has_features(node_type, options.constraint):
            matching.append(node_type)
    if matching:
        return matching
    nodes = "node"
    if options.constraint:
        nodes = f"node with constraint={options.constraint!r}"
        if not any(_has_features(node_type, options.constraint) for node_type in node_types):
            raise GpuError(f"No node has constraint={options.constraint!r}. Change that, or use another partition.")
    raise GpuError(f"Every {nodes} is excluded (--gpu-exclude, --exclude). Change that, or use another partition.")


def _has_features(node_type: NodeType, constraint: str | None) -> bool:
    """Return whether the nodes may meet a constraint such as "a&b" or "a|b"."""
    if not constraint or node_type.features is None:
        return True
    # Brackets, counts, parentheses and mixed operators are left for the scheduler to judge.
    if re.search(r"[\[(*]", constraint) or ("|" in constraint and "&" in constraint):
        return True
    alternatives = (set(re.split("[&,]", alternative)) for alternative in constraint.split("|"))
    return any(features <= node_type.features for features in alternatives)


def _shared_gres_needed(request: Request) -> list[tuple[str, int]]:
    """Return the name and amount of each generic resource that `with_shared_gres` has moved."""
    needed = [units.name_and_count(entry) for entry in request.options.selecting_gres]
    for name, per_gpu in request.options.gres_per_gpu:
        needed.append((name, per_gpu * request.gpus))
    return needed


def _nodes_with_gpus(node_types: Sequence[NodeType], request: Request) -> list[NodeType]:
    wanted_model = request.options.gpu_model
    with_gpus = [node_type for node_type in node_types if node_type.gpu_count(wanted_model)]
    if with_gpus:
        return with_gpus
    models = {model or "(unnamed)" for node_type in node_types for model, _ in node_type.gpus}
    if models:
        raise GpuError(f"No node has gpu_model={wanted_model!r}. Use one of {', '.join(sorted(models))}, or name none.")
    raise GpuError(f"gpus={request.gpus}, but no node has a GPU. Use a partition that has some.")


def without_small_disks(request: Request, node_types: Sequence[NodeType]) -> SubmitOptions:
    """Return options that exclude the nodes whose local disk is known to be too small."""
    small = [node_type.names for node_type in node_types if 0 < node_type.disk_mb < (request.disk_mb or 0)]
    if len(small) == len(node_types):
        raise GpuError(f"No node has the local disk for disk_mb={request.disk_mb}.")
    return replace(request.options, exclude=request.options.exclude.union(*small))


# GPU models


def with_each_model(
    options: SubmitOptions, partition: Partition, config: PlannerConfig
) -> list[tuple[SubmitOptions, Partition]]:
    """Return options with the site's own name, for each of the partition's models that the rule would take."""
    wanted = options.gpu_model
    if not wanted:
        return [(options, partition)]
    offered = {model for node_type in partition.nodes for model, _ in node_type.gpus}
    if wanted in offered and "," in wanted:
        # The site does not show its models, so its nodes are taken to have what is asked for.
        return [(replace(options, gpu_model=model), _with_model(partition, model)) for model in wanted.split(",")]
    models = matching_models(wanted, offered)
    if len(models) > 1 and config.is_single_allocation:
        # Nothing is requested, and each granted node has one model, so the job need only stay off the others.
        others = [node_type.names for node_type in partition.nodes if not any(map(node_type.gpu_count, models))]
        return [(replace(options, gpu_model=None, exclude=options.exclude.union(*others)), partition)]
    return [(replace(options, gpu_model=model), partition) for model in models or [wanted]]


def _with_model(partition: Partition, model: str) -> Partition:
    nodes = [
        replace(node_type, gpus=tuple((model, count) for _, count in node_type.gpus)) for node_type in partition.nodes
    ]
    return replace(partition, nodes=tuple(nodes))


def cards_in(node_types: Sequence[NodeType], options: SubmitOptions, partition: Partition) -> set[str]:
    """Return a name for each kind of GPU that a job may get. Nameless ones count as the partition's own kind."""
    if options.gpu_model:
        return {options.gpu_model}
    nameless = f"the GPUs of {partition.name or 'the default queue'}"
    return {model or node_type.listed_model or nameless for node_type in node_types for model, _ in node_type.gpus}


# MIG slices


def without_slices(options: SubmitOptions, node_types: Sequence[NodeType]) -> SubmitOptions:
    """Return options under which the job gets whole GPUs, if the nodes have any.

    A request that names no model could get a MIG slice in place of a GPU.
    """
    if options.gpu_model:
        return options
    sliced = [node_type for node_type in node_types if any(is_slice(model) for model, _ in node_type.gpus)]
    whole_gpus = Counter[str]()
    for node_type in node_types:
        counts = {model: count * len(node_type.names) for model, count in node_type.gpus if not is_slice(model)}
        whole_gpus.update(counts)
    if not sliced or not whole_gpus:
        return options

    # Naming a model gives up the other models, and excluding the nodes with slices
    # gives up their whole GPUs. Exclude only if that loses nothing and naming would.
    has_mixed_nodes = any(model in whole_gpus for node_type in sliced for model, _ in node_type.gpus)
    commonest_model = whole_gpus.most_common(1)[0][0]
    if commonest_model and (has_mixed_nodes or len(whole_gpus) == 1):
        return replace(options, gpu_model=commonest_model)
    sliced_names = [node_type.names for node_type in sliced]
    return replace(options, exclude=options.exclude.union(*sliced_names))


def has_only_slices(node_types: Sequence[NodeType]) -> bool:
    return all(is_slice(model) for node_type in node_types for model, _ in node_type.gpus)


# Generic resources


def with_shared_gres(request: Request, node_types: Sequence[NodeType]) -> SubmitOptions:
    """Return the job's options with `gres` emptied, if jobs that ask for those can share an allocation.

    They can if each resource only selects nodes, or comes with each GPU. Any other is
    used up by each job, so the options stay as they are and the job is not packed.
    """
    if not request.options.gres:  # They may have been moved already.
        return request.options
    has_whole_gpus = request.gpus > 0 and not request.fraction and not request.max_sharers
    selecting = []
    per_gpu = []
    for entry in request.options.gres:
        name, amount = units.name_and_count(entry)
        offered = [gres for node_type in node_types for gres in node_type.gres if gres.is_called(name)]
        if not offered:
            return request.options
        if all(gres.only_selects for gres in offered):
            selecting.append(entry)
        elif _GRES_OF_A_GPU.search(name) and has_whole_gpus and request.tasks == 1:
            rounded_up = (amount + request.gpus - 1) // request.gpus
            per_gpu.append((name, rounded_up))
        else:
            return request.options
    return replace(request.options, gres=(), selecting_gres=tuple(selecting), gres_per_gpu=tuple(per_gpu))


def usable_gpus(node_type: NodeType, options: SubmitOptions) -> int:
    """Return how many of a node's GPUs are of the job's model, and can have their generic resources."""
    gpus = node_type.gpu_count(options.gpu_model)
    for name, per_gpu in options.gres_per_gpu:
        if per_gpu:
            gpus = min(gpus, node_type.amount_of(name) // per_gpu)
    return gpus
