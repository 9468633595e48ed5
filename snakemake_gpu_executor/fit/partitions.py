"""The partitions and nodes that a job may get."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from snakemake_gpu_executor.model import units
from snakemake_gpu_executor.model.cluster import NodeType, Partition, is_slice
from snakemake_gpu_executor.model.config import PlannerConfig
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.request import Request, SubmitOptions

_OF_A_GPU = re.compile("gpu|vram", re.IGNORECASE)


def partitions_to_try(named: str | None, partitions: Sequence[Partition], config: PlannerConfig) -> list[Partition]:
    by_name = {partition.name: partition for partition in partitions}
    wanted = named.split(",") if named else () if None in by_name else config.partitions
    if unknown := [name for name in wanted if name not in by_name]:
        source = f"{config.partition_resource}={named!r}" if named else "--gpu-partitions"
        raise GpuError(f"{source}: there is no partition {unknown[0]!r}. Use one of {', '.join(map(str, by_name))}.")
    if wanted:
        return [by_name[name] for name in wanted]
    if usable := [partition for partition in partitions if not _why_not(partition)]:
        return usable
    raise GpuError(f"No partition is open to you. {passed_over(partitions, config)}")


def _why_not(partition: Partition) -> str | None:
    """A job goes to the site's default by itself, so that stays the last resort."""
    return partition.closed or (None if partition.default else partition.shunned)


def passed_over(partitions: Sequence[Partition], config: PlannerConfig) -> str:
    reasons = "; ".join(f"{partition.name} {why}" for partition in partitions if (why := _why_not(partition)))
    fix = f"For one of those, set {config.partition_resource} or {config.account_resource}."
    return reasons and f"Left out: {reasons}. {fix}"


def eligible(request: Request, partition: Partition) -> list[NodeType]:
    options = request.options
    node_types = [
        replace(node_type, names=node_type.names - options.exclude) if options.exclude else node_type
        for node_type in partition.nodes
    ]
    node_types = [
        node_type for node_type in node_types if node_type.names and _has_features(node_type, options.constraint)
    ]
    if not node_types:
        why = f"has constraint={options.constraint!r}" if options.constraint else "is left after the exclusions"
        raise GpuError(f"No node {why}. Change that, or use another partition.")
    per_gpu = ((name, each * request.gpus) for name, each in options.gres_per_gpu)
    for name, amount in (*map(units.name_and_count, options.selecting_gres), *per_gpu):
        if not (node_types := [node_type for node_type in node_types if node_type.amount_of(name) >= amount]):
            raise GpuError(f"No node has as much of the gres {name} as is asked for. Ask for less.")
    if not request.gpus:
        return node_types
    if with_gpus := [node_type for node_type in node_types if node_type.gpu_count(options.gpu_model)]:
        return with_gpus
    if any(node_type.gpus for node_type in node_types):
        models = ", ".join(sorted({model or "(unnamed)" for node_type in node_types for model, _ in node_type.gpus}))
        raise GpuError(f"No node has gpu_model={options.gpu_model!r}. Use one of {models}, or name none.")
    raise GpuError(f"gpus={request.gpus}, but no node has a GPU. Use a partition that has some.")


def _has_features(node_type: NodeType, constraint: str | None) -> bool:
    """Brackets, counts and parentheses are left for the scheduler to judge."""
    if (
        not constraint
        or node_type.features is None
        or re.search(r"[\[(*]", constraint)
        or {"|", "&"} <= set(constraint)
    ):
        return True
    return any(set(re.split("[&,]", choice)) <= node_type.features for choice in constraint.split("|"))


def without_slices(options: SubmitOptions, node_types: Sequence[NodeType]) -> SubmitOptions:
    """A request that names no model could get a MIG slice for a whole GPU."""
    sliced = [node_type for node_type in node_types if any(is_slice(model) for model, _ in node_type.gpus)]
    whole = Counter[str]()
    for node_type in node_types:
        whole.update({model: count * len(node_type.names) for model, count in node_type.gpus if not is_slice(model)})
    if options.gpu_model or not sliced or not whole:
        return options
    is_mixed = any(model in whole for node_type in sliced for model, _ in node_type.gpus)
    if (is_mixed or len(whole) == 1) and (commonest := whole.most_common(1)[0][0]):
        return replace(options, gpu_model=commonest)
    return replace(options, exclude=options.exclude.union(*(node_type.names for node_type in sliced)))


def has_only_slices(node_types: Sequence[NodeType]) -> bool:
    return all(is_slice(model) for node_type in node_types for model, _ in node_type.gpus)


def sharing_gres(request: Request, node_types: Sequence[NodeType]) -> SubmitOptions:
    """Takes out of `gres` what only selects nodes, and what comes with each GPU. The rest is needed for each job."""
    own, selecting, per_gpu = [], [], []
    for entry in request.options.gres:
        name, amount = units.name_and_count(entry)
        offered = [gres for node_type in node_types for gres in node_type.gres if gres.is_called(name)]
        if offered and all(gres.only_selects for gres in offered):
            selecting.append(entry)
        elif (
            offered
            and _OF_A_GPU.search(name)
            and request.gpus
            and request.tasks == 1
            and not request.fraction
            and not request.max_sharers
        ):
            per_gpu.append((name, -(-amount // request.gpus)))
        else:
            own.append(entry)
    if own:
        return request.options
    return replace(request.options, gres=(), selecting_gres=tuple(selecting), gres_per_gpu=tuple(per_gpu))


def usable_gpus(node_type: NodeType, options: SubmitOptions) -> int:
    supplied = (node_type.amount_of(name) // each for name, each in options.gres_per_gpu if each)
    return min([node_type.gpu_count(options.gpu_model), *supplied])
