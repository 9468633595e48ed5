"""The partitions and nodes that a job may get."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from snakemake_gpu_executor.model import units
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.request import Request, SubmitOptions
from snakemake_gpu_executor.model.site import NodeKind, Partition, is_slice
from snakemake_gpu_executor.model.terms import Terms

_OF_A_GPU = re.compile("gpu|vram", re.IGNORECASE)


def candidates(named: str | None, partitions: Sequence[Partition], terms: Terms) -> list[Partition]:
    by_name = {partition.name: partition for partition in partitions}
    wanted = named.split(",") if named else () if None in by_name else terms.partitions
    if unknown := [name for name in wanted if name not in by_name]:
        source = f"{terms.partition_resource}={named!r}" if named else "--gpu-partitions"
        raise GpuError(f"{source}: there is no partition {unknown[0]!r}. Use one of {', '.join(map(str, by_name))}.")
    if wanted:
        return [by_name[name] for name in wanted]
    if usable := [partition for partition in partitions if not _why_not(partition)]:
        return usable
    raise GpuError(f"No partition is open to you. {passed_over(partitions, terms)}")


def _why_not(partition: Partition) -> str | None:
    """A job goes to the site's default by itself, so that stays the last resort."""
    return partition.closed or (None if partition.default else partition.shunned)


def passed_over(partitions: Sequence[Partition], terms: Terms) -> str:
    reasons = "; ".join(f"{partition.name} {why}" for partition in partitions if (why := _why_not(partition)))
    fix = f"For one of those, set {terms.partition_resource} or {terms.account_resource}."
    return reasons and f"Left out: {reasons}. {fix}"


def eligible(request: Request, partition: Partition) -> list[NodeKind]:
    options = request.options
    kinds = [replace(kind, names=kind.names - options.exclude) if options.exclude else kind for kind in partition.nodes]
    kinds = [kind for kind in kinds if kind.names and _has_features(kind, options.constraint)]
    if not kinds:
        why = f"has constraint={options.constraint!r}" if options.constraint else "is left after the exclusions"
        raise GpuError(f"No node {why}. Change that, or use another partition.")
    per_gpu = ((name, each * request.gpus) for name, each in options.gres_per_gpu)
    for name, amount in (*map(units.name_and_count, options.selecting_gres), *per_gpu):
        if not (kinds := [kind for kind in kinds if kind.amount_of(name) >= amount]):
            raise GpuError(f"No node has as much of the gres {name} as is asked for. Ask for less.")
    if not request.gpus:
        return kinds
    if with_gpus := [kind for kind in kinds if kind.gpu_count(options.gpu_model)]:
        return with_gpus
    if any(kind.gpus for kind in kinds):
        models = ", ".join(sorted({model or "(unnamed)" for kind in kinds for model, _ in kind.gpus}))
        raise GpuError(f"No node has gpu_model={options.gpu_model!r}. Use one of {models}, or name none.")
    raise GpuError(f"gpus={request.gpus}, but no node has a GPU. Use a partition that has some.")


def _has_features(kind: NodeKind, constraint: str | None) -> bool:
    """Brackets, counts and parentheses are left for the scheduler to judge."""
    if not constraint or kind.features is None or re.search(r"[\[(*]", constraint) or {"|", "&"} <= set(constraint):
        return True
    return any(set(re.split("[&,]", choice)) <= kind.features for choice in constraint.split("|"))


def without_slices(options: SubmitOptions, kinds: Sequence[NodeKind]) -> SubmitOptions:
    """A request that names no model could get a MIG slice for a whole GPU."""
    sliced = [kind for kind in kinds if any(is_slice(model) for model, _ in kind.gpus)]
    whole = Counter[str]()
    for kind in kinds:
        whole.update({model: count * len(kind.names) for model, count in kind.gpus if not is_slice(model)})
    if options.gpu_model or not sliced or not whole:
        return options
    is_mixed = any(model in whole for kind in sliced for model, _ in kind.gpus)
    if (is_mixed or len(whole) == 1) and (commonest := whole.most_common(1)[0][0]):
        return replace(options, gpu_model=commonest)
    return replace(options, exclude=options.exclude.union(*(kind.names for kind in sliced)))


def has_only_slices(kinds: Sequence[NodeKind]) -> bool:
    return all(is_slice(model) for kind in kinds for model, _ in kind.gpus)


def sharing_gres(request: Request, kinds: Sequence[NodeKind]) -> SubmitOptions:
    """Takes out of `gres` what only selects nodes, and what comes with each GPU. The rest is needed for each job."""
    own, selecting, per_gpu = [], [], []
    for entry in request.options.gres:
        name, amount = units.name_and_count(entry)
        offered = [gres for kind in kinds for gres in kind.gres if gres.is_called(name)]
        if offered and all(gres.only_selects for gres in offered):
            selecting.append(entry)
        elif (
            offered
            and _OF_A_GPU.search(name)
            and request.gpus
            and request.tasks == 1
            and not request.fraction
            and not request.most_sharers
        ):
            per_gpu.append((name, -(-amount // request.gpus)))
        else:
            own.append(entry)
    if own:
        return request.options
    return replace(request.options, gres=(), selecting_gres=tuple(selecting), gres_per_gpu=tuple(per_gpu))


def usable_gpus(kind: NodeKind, options: SubmitOptions) -> int:
    supplied = (kind.amount_of(name) // each for name, each in options.gres_per_gpu if each)
    return min([kind.gpu_count(options.gpu_model), *supplied])
