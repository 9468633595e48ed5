"""Chooses a job's partition and lays it out on nodes, or says why none can hold it."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, reduce

from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.request import Request
from snakemake_gpu_executor.model.shapes import NodeSet, Shape, round_up
from snakemake_gpu_executor.model.site import UNLIMITED, NodeKind, Partition, Size
from snakemake_gpu_executor.model.terms import Terms
from snakemake_gpu_executor.model.units import format_duration, plural

WORKER_MB = 200  # the Snakemake process that wraps each job
MEMORY_STEPS = 8
RARE = 0.2  # of a partition's GPUs

_shared_nodeset = cache(NodeSet)


@dataclass(frozen=True)
class _Choice:
    partition: Partition
    shape: Shape
    kinds: tuple[NodeKind, ...]


def fit(
    request: Request, partitions: Sequence[Partition], terms: Terms, exact_memory: bool = False
) -> tuple[NodeSet, Shape]:
    if not request.gpus:
        terms = replace(terms, nodes=None, gpus_per_node=None, walltime=None)
    named = request.options.partition
    choices, problems = [], []
    for partition in _candidates(named, partitions, terms):
        try:
            choices.append(_choice(request, partition, terms, exact_memory))
        except GpuError as error:
            where = f"In partition {partition.name}: " if partition.name else ""
            problems.append((not _gpus_in(partition), f"{where}{error}"))
    if not choices:
        # For a GPU job, partitions without GPUs are beside the point.
        relevant = [text for no_gpus, text in problems if not (no_gpus and request.gpus)]
        raise GpuError(" ".join(relevant or [text for _, text in problems]))
    if not named:
        choices = [choices[0] if terms.partitions else max(choices, key=lambda o: _merit(o, request))]
    return _nodeset(request, choices, terms)


def _candidates(named: str | None, partitions: Sequence[Partition], terms: Terms) -> list[Partition]:
    by_name = {partition.name: partition for partition in partitions}
    wanted = named.split(",") if named else () if None in by_name else terms.partitions
    if unknown := [name for name in wanted if name not in by_name]:
        source = f"{terms.partition_resource}={named!r}" if named else "--gpu-partitions"
        raise GpuError(f"{source}: there is no partition {unknown[0]!r}. Use one of {', '.join(map(str, by_name))}.")
    if wanted:
        return [by_name[name] for name in wanted]
    if usable := [partition for partition in partitions if not partition.closed]:
        return usable
    reasons = "; ".join(f"{partition.name} {partition.closed}" for partition in partitions)
    fix = f"Set {terms.account_resource} or {terms.partition_resource}."
    raise GpuError(f"No partition is open to you ({reasons}). {fix}")


def _gpus_in(partition: Partition) -> int:
    return sum(kind.gpu_count() * len(kind.names) for kind in partition.nodes)


def _merit(choice: _Choice, request: Request) -> tuple[int, ...]:
    partition = choice.partition
    nodes = sum(len(kind.names) for kind in choice.kinds)
    if request.gpus:
        return partition.default, not partition.restricted, not partition.preemptible, not partition.whole_nodes, nodes
    has_gpus = _gpus_in(partition) > 0
    wastes_gpus = has_gpus and partition.whole_nodes
    return not wastes_gpus, partition.default, not has_gpus, not partition.restricted, not partition.preemptible, nodes


def _choice(request: Request, partition: Partition, terms: Terms, exact_memory: bool) -> _Choice:
    _check_time(request, partition, terms)
    kinds = _eligible(request, partition)
    most_memory = max(kind.mem_mb for kind in kinds)
    if 0 < most_memory < (request.mem_mb or 0):
        raise GpuError(f"mem_mb={request.mem_mb} is more than the {most_memory} MB of a node. Ask for less.")
    if terms.max_gpus is not None and request.gpus > terms.max_gpus:
        raise GpuError(f"gpus={request.gpus} is more than --gpu-max-gpus {terms.max_gpus}. Raise the cap.")
    most_nodes = min(sum(len(kind.names) for kind in kinds), partition.max_nodes)
    if (terms.nodes or 1) > most_nodes:
        raise GpuError(f"--gpu-nodes {terms.nodes} is more than the {most_nodes} to be had. Lower it.")
    if terms.gpus_per_node:
        most_gpus = max(kind.gpu_count(request.options.gpu_model) for kind in kinds)
        kinds = [kind for kind in kinds if kind.gpu_count(request.options.gpu_model) >= terms.gpus_per_node]
        if not kinds:
            raise GpuError(f"--gpu-gpus-per-node is more than the {most_gpus} that a node has. Lower it.")
    most_nodes = terms.nodes or most_nodes
    if (request.nodes or 1) > most_nodes:
        limit = f"--gpu-nodes {terms.nodes}" if terms.nodes else f"the {most_nodes} to be had"
        raise GpuError(f"nodes={request.nodes} is more than {limit}. Ask for fewer nodes.")

    def offer(kind: NodeKind) -> Size:
        return _offer(kind, request, partition, terms)

    widest = max(offer(kind).gpus for kind in kinds)
    most_nodes = min(most_nodes, request.tasks, request.gpus or most_nodes)
    fewest = min(math.ceil(request.gpus / widest), most_nodes) if request.gpus else 1
    for nodes in [request.nodes] if request.nodes else range(fewest, most_nodes + 1):
        # Small nodes first: a default share of their memory also fits on the larger ones.
        for kind in sorted(kinds, key=lambda kind: kind.mem_mb):
            shape = _shape(request, nodes, kind, offer(kind), partition, terms, exact_memory)
            holders = tuple(other for other in kinds if offer(other).holds(shape.largest))
            if sum(len(holder.names) for holder in holders) >= max(nodes, terms.nodes or 1):
                return _Choice(partition, shape, holders)
    raise _too_large(request, shape, [offer(kind) for kind in kinds], terms)


def _check_time(request: Request, partition: Partition, terms: Terms) -> None:
    limit = format_duration(partition.max_time)
    if (terms.walltime or 0) > partition.max_time:
        raise GpuError(f"--gpu-walltime is above the time limit of {limit}. Lower it.")
    if request.runtime and not terms.embedded:
        runtime = f"runtime={request.runtime / 60:.0f} (minutes)"
        if request.runtime > partition.max_time:
            raise GpuError(f"{runtime} is above the time limit of {limit}. Lower it, or use another partition.")
        if terms.walltime and request.runtime > terms.walltime:
            raise GpuError(f"{runtime} is above --gpu-walltime. Lower the one or raise the other.")


def _eligible(request: Request, partition: Partition) -> list[NodeKind]:
    options = request.options
    kinds = [replace(kind, names=kind.names - options.exclude) if options.exclude else kind for kind in partition.nodes]
    kinds = [kind for kind in kinds if kind.names and _has_features(kind, options.constraint)]
    if not kinds:
        why = f"has constraint={options.constraint!r}" if options.constraint else "is left after the exclusions"
        raise GpuError(f"No node {why}. Change that, or use another partition.")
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
    if not constraint or re.search(r"[\[(*]", constraint) or ("|" in constraint and "&" in constraint):
        return True
    return any(set(re.split("[&,]", choice)) <= kind.features for choice in constraint.split("|"))


def _offer(kind: NodeKind, request: Request, partition: Partition, terms: Terms) -> Size:
    """The most that an allocation may take of such a node."""
    gpus = kind.gpu_count(request.options.gpu_model) if request.gpus else 0
    gpus = min(gpus, terms.gpus_per_node or gpus, terms.max_gpus or gpus)
    size = Size(gpus, kind.cpus, kind.mem_mb if partition.tracks_memory else 0)
    return within_site_limits(size, terms)


def within_site_limits(size: Size, terms: Terms) -> Size:
    if not size.gpus:
        return size
    per_gpu = (1, terms.max_cpus_per_gpu or UNLIMITED, terms.max_mem_per_gpu or UNLIMITED)
    return size.at_most(Size(*(size.gpus * limit for limit in per_gpu)))


def _spread(total: int, nodes: int) -> list[int]:
    return [total // nodes + (index < total % nodes) for index in range(nodes)]


def _shape(
    request: Request,
    nodes: int,
    kind: NodeKind,
    offer: Size,
    partition: Partition,
    terms: Terms,
    exact_memory: bool,
) -> Shape:
    tasks = _spread(request.tasks, nodes)
    if request.gpus_per_task:
        gpus = [count * request.gpus_per_task for count in tasks]
    else:
        gpus = _spread(request.gpus, nodes)
        if request.mpi:  # the site's own launcher can only be told one count for all nodes
            gpus = [gpus[0]] * nodes
    portion = float(request.fraction or 1)
    cpus = request.cpus_per_task
    if request.cpus_per_gpu:
        cpus = max(math.ceil(request.cpus_per_gpu * g * portion / t) for g, t in zip(gpus, tasks, strict=True))
    cpus = math.ceil(cpus / kind.threads_per_core) * kind.threads_per_core  # steps take whole cores
    counted = cpus - (terms.gpu_jobs_first_cpu_free and request.gpus > 0)

    memory = [0] * nodes
    for index in range(nodes if partition.tracks_memory else 0):
        ceiling = within_site_limits(offer._replace(gpus=gpus[index]), terms).mem_mb
        needed = _memory(request, gpus[index] * portion, cpus * tasks[index], ceiling, kind, partition, exact_memory)
        # No part is larger than the one before it, and the site's launcher takes the first's memory everywhere.
        memory[index] = needed if not index else memory[0] if request.mpi else min(needed, memory[index - 1])
    seats = 1
    if request.fraction:
        step = within_site_limits(offer._replace(gpus=1), terms)
        room = [have // need for have, need in ((step.cpus, counted), (step.mem_mb, memory[0])) if need]
        seats = max(1, min([int(1 / request.fraction), *room]))
    return Shape(
        parts=tuple(Size(g, t * counted * seats, m * seats) for g, t, m in zip(gpus, tasks, memory, strict=True)),
        tasks=tuple(tasks),
        cpus_per_task=cpus,
        gpus_per_task=request.gpus_per_task if request.launched else None,
        launched=request.launched,
        fraction=request.fraction,
        seats=seats,
    )


def _memory(
    request: Request, gpus: float, cpus: int, ceiling: int, kind: NodeKind, partition: Partition, exact: bool
) -> int:
    """The memory of the job's step on each node."""
    fair = int(kind.mem_mb * (gpus / kind.gpu_count() if gpus else cpus / kind.cpus))
    declared = (request.mem_mb_per_cpu or 0) * cpus or (request.mem_mb_per_gpu or 0) * gpus or request.mem_mb
    default = (partition.default_mem_per_gpu or 0) * gpus or (partition.default_mem_per_cpu or 0) * cpus
    wanted = math.ceil(declared or min(default or partition.default_mem_per_node or 0, ceiling))
    if partition.whole_nodes and not declared:
        # The node is paid for anyway. A little is left over for the CPU jobs that use its spare cores.
        return min(max(wanted, fair * 7 // 8 if gpus else fair), ceiling)
    if not wanted:
        return 0 if kind.mem_mb >= UNLIMITED else min(fair, ceiling)
    if exact or wanted >= ceiling:
        return wanted
    # Padding must not cost a neighbour its place, or jobs of a quarter node each would run three at a time.
    limit = ceiling
    if gpus and (neighbours := min(kind.mem_mb // wanted, int(kind.gpu_count() / gpus))) > 1:
        limit = min(limit, kind.mem_mb // neighbours)
    elif not gpus and wanted <= fair:
        limit = min(limit, fair)
    return min(round_up(wanted, MEMORY_STEPS) + WORKER_MB, limit)


def _too_large(request: Request, shape: Shape, offers: list[Size], terms: Terms) -> GpuError:
    need, most = shape.largest, reduce(Size.at_least, offers)
    spread = f" over {plural(len(shape.parts), 'node')}" if request.tasks > 1 else ""
    if need.gpus > most.gpus:
        name = f"gpus_per_task={request.gpus_per_task}" if request.gpus_per_task else f"gpus={request.gpus}"
        limit = f"--gpu-gpus-per-node is {most.gpus}" if terms.gpus_per_node else f"the largest has {most.gpus}"
        fix = "Ask for fewer" + (", or for more tasks: one task cannot span nodes" * (request.tasks == 1))
        return GpuError(f"{name}{spread} needs {need.gpus} GPUs on a node, but {limit}. {fix}.")
    if need.cpus > most.cpus:
        name = f"cpus_per_gpu={request.cpus_per_gpu}" if request.cpus_per_gpu else "threads or cpus_per_task"
        name = f"tasks={request.tasks} with {name}" if request.tasks > 1 else name
        fix = "Ask for fewer, or set --cores"
        return GpuError(f"{name}{spread} needs {need.cpus} CPUs on a node, but {most.cpus} are to be had. {fix}.")
    if need.mem_mb > most.mem_mb:
        return GpuError(f"mem_mb is {need.mem_mb} on a node, but {most.mem_mb} MB are to be had. Ask for less.")
    return GpuError(
        f"Too few nodes have gpus={need.gpus}, {need.cpus} CPUs and mem_mb={need.mem_mb} together. Ask for less."
    )


@lru_cache(maxsize=256)
def _totals(kinds: tuple[NodeKind, ...], model: str | None, in_gpus: bool) -> tuple[frozenset[str], int]:
    """The nodes' names and their GPUs or CPUs. A node that is in several partitions counts once."""
    by_node = {name: kind.gpu_count(model) if in_gpus else kind.cpus for kind in kinds for name in kind.names}
    return frozenset(by_node), sum(by_node.values())


def _common(offers: dict[NodeKind, Size]) -> list[Size]:
    """Without the few narrowest nodes, which would otherwise keep every allocation as narrow as they are."""
    kinds = sorted(offers, key=lambda kind: offers[kind])
    gpus = [offers[kind].gpus * len(kind.names) for kind in kinds]
    totals = itertools.accumulate(gpus)
    return [offers[kind] for kind, total in zip(kinds, totals, strict=True) if total >= RARE * sum(gpus)]


def _nodeset(request: Request, choices: list[_Choice], terms: Terms) -> tuple[NodeSet, Shape]:
    """For a list of partitions, the limits under which each that holds the job stays eligible."""
    shape = min((choice.shape for choice in choices), key=lambda shape: (len(shape.parts), shape.largest))
    choices = [choice for choice in choices if len(choice.shape.parts) == len(shape.parts)]
    shape = max((choice.shape for choice in choices), key=lambda o: (o.largest.cpus, -o.largest.mem_mb))
    offers = {
        kind: offer
        for choice in choices
        for kind in choice.kinds
        if (offer := _offer(kind, request, choice.partition, terms)).holds(shape.largest)
    }
    partitions = [choice.partition for choice in choices]
    options = request.options
    max_time = terms.walltime or min(partition.max_time for partition in partitions)
    node_names, capacity = _totals(tuple(offers), options.gpu_model, request.gpus > 0)
    whole_nodes = all(partition.whole_nodes for partition in partitions) or options.exclusive
    nodeset = _shared_nodeset(
        options=options,
        partition=options.partition or partitions[0].name,
        node=reduce(Size.at_most, offers.values() if whole_nodes or len(partitions) > 1 else _common(offers)),
        node_names=node_names,
        capacity=capacity,
        max_time=max_time,
        default_time=terms.walltime or min(max_time, *(p.default_time or p.max_time for p in partitions)),
        min_nodes=max(terms.nodes or 1, *(partition.min_nodes for partition in partitions)),
        whole_nodes=whole_nodes,
        whole_node_gpus=max(kind.gpu_count() for kind in offers) if whole_nodes else 0,
        solo=not request.pack and not terms.embedded,
        fixed_gpus=bool(request.gpus and (whole_nodes or terms.gpus_per_node)),
        models=frozenset(model for kind in offers for model, _ in kind.gpus if request.gpus),
    )
    width = nodeset.whole_node_gpus or (nodeset.node.gpus if terms.gpus_per_node else shape.largest.gpus)
    smallest = max(nodeset.min_nodes, len(shape.parts)) * width
    if request.gpus and terms.max_gpus is not None and smallest > terms.max_gpus and not terms.embedded:
        raise GpuError(
            f"The smallest allocation for gpus={request.gpus} may have {smallest} GPUs here, more than "
            f"--gpu-max-gpus {terms.max_gpus}. Raise the cap, or exclude the largest nodes."
        )
    return nodeset, shape
