"""Fits a job to one partition, or says why that cannot hold it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

from snakemake_gpu_executor.fit import gpu_memory
from snakemake_gpu_executor.fit.partitions import (
    eligible,
    has_only_slices,
    usable_gpus,
    with_each_model,
    with_shared_gres,
    without_slices,
    without_small_disks,
)
from snakemake_gpu_executor.fit.shape import ShapeBuilder, within_site_limits
from snakemake_gpu_executor.model import quantities
from snakemake_gpu_executor.model.cluster import NodeType, Partition, Size
from snakemake_gpu_executor.model.config import PlannerConfig
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.gpu_memory import Cards
from snakemake_gpu_executor.model.request import Request
from snakemake_gpu_executor.model.shapes import Shape
from snakemake_gpu_executor.model.units import format_duration, plural

# A slice of a job's runtime must be this many times the warning of `gpu_signal`, or it leaves little time for work.
MIN_WARNINGS_IN_A_SLICE = 2


@dataclass(frozen=True)
class PartitionFit:
    """How a job fits one partition, with one GPU model and QOS."""

    request: Request  # With the options and the part of a GPU that the job has there.
    partition: Partition
    shape: Shape
    node_types: tuple[NodeType, ...]  # The eligible nodes that hold the shape.

    @property
    def is_within_limits(self) -> bool:
        """Whether the site's limits admit the job. One with no runtime, or that resumes, takes the time there is."""
        seconds = 0 if self.request.resumes else self.request.runtime or 0
        return self.partition.limits.admit(reduce(Size.plus, self.shape.parts), seconds)

    @property
    def is_on_slices(self) -> bool:
        """Whether the job would get MIG slices without having named them."""
        return self.request.gpus > 0 and not self.request.options.gpu_model and has_only_slices(self.node_types)


class Misfit(NamedTuple):
    """Why a job does not fit one partition."""

    partition: Partition
    error: GpuError


@dataclass(frozen=True)
class Fitter:
    """Fits jobs under one set of settings."""

    config: PlannerConfig
    exact_memory: bool  # Add no padding.
    cards: Cards

    def fit(self, request: Request, partition: Partition) -> PartitionFit:
        """Raise a `GpuError` if the job does not fit."""
        return _fit_partition(request, partition, self.config, self.exact_memory, self.cards)

    def fit_each(self, request: Request, partitions: Iterable[Partition]) -> tuple[list[PartitionFit], list[Misfit]]:
        """Fit the job to each partition, with each model that it names, and each preemptible QOS that it may use."""
        fits = []
        misfits = []
        for listed in partitions:
            for partition in (listed, *(listed.under_preemptible_qos if request.resumes else ())):
                options = replace(request.options, qos=partition.qos or request.options.qos)
                for with_model, offering in with_each_model(options, partition, self.config):
                    try:
                        fits.append(self.fit(replace(request, options=with_model), offering))
                    except GpuError as error:
                        misfits.append(Misfit(partition, error))
        return fits, misfits


def _fit_partition(
    request: Request, partition: Partition, config: PlannerConfig, exact_memory: bool, cards: Cards
) -> PartitionFit:
    """Fit the job to one partition, or raise a `GpuError` that says why it does not fit."""
    _check_time(request, partition, config)
    request = replace(request, options=with_shared_gres(request, partition.nodes))
    if request.gpus and not config.is_single_allocation:
        options = without_slices(request.options, eligible(request, partition))
        request = replace(request, options=options)
    if request.disk_mb:
        request = replace(request, options=without_small_disks(request, eligible(request, partition)))
    card_mb = None
    if request.min_card_mb:
        request = gpu_memory.on_large_cards(request, eligible(request, partition), partition.name, cards)
        card_mb = 0
    if request.gpu_mb:
        request, card_mb = gpu_memory.on_cards(request, eligible(request, partition), partition.name, cards)

    node_types = eligible(request, partition)
    _check_memory_and_gpus(request, node_types, config)
    max_nodes = _max_nodes(node_types, partition, config)
    node_types = _wide_enough(node_types, request, config)
    if (request.nodes or 1) > max_nodes:
        limit = f"--gpu-nodes {config.nodes}" if config.nodes else f"the {max_nodes} that one job can get"
        raise GpuError(f"nodes={request.nodes} is more than {limit}. Ask for fewer nodes.")

    builders = [
        ShapeBuilder(node_type, usable_size(node_type, request, partition, config), partition, config, exact_memory)
        for node_type in node_types
    ]
    shape, holders = _on_fewest_nodes(request, builders, max_nodes, config)
    fitted = PartitionFit(request, partition, replace(shape, card_mb=card_mb), holders)
    if fitted.is_on_slices:
        _check_slices(request, partition, config)
    return fitted


def _check_slices(request: Request, partition: Partition, config: PlannerConfig) -> None:
    """Refuse MIG slices to a job that has not asked for them in any way, and several of them to one process."""
    options = request.options
    is_our_pick = not (options.partition or config.partitions or partition.default or options.constraint)
    has_size = request.gpu_mb and not request.is_auto
    if is_our_pick and not has_size:
        raise GpuError(f"Its GPUs are MIG slices. To use those, set gpu_model or {config.partition_resource}.")
    if request.gpus > request.tasks:
        raise GpuError(
            f"gpus={request.gpus} would give one process several MIG slices, of which CUDA uses only one. "
            "Ask for one GPU for each task, or for whole cards. To have the slices anyway, name them in gpu_model."
        )


def _check_time(request: Request, partition: Partition, config: PlannerConfig) -> None:
    limit = format_duration(partition.max_time)
    walltime = f"--gpu-walltime ({format_duration(config.walltime or 0)})"
    if (config.walltime or 0) > partition.max_time:
        raise GpuError(f"{walltime} is above the time limit of {limit}. Lower it.")
    # In an existing allocation a job starts even if time is short, since it has nowhere else to go.
    if not request.runtime or config.is_single_allocation:
        return
    if request.resumes:
        _check_time_slice(request, min(partition.longest_time, config.walltime or math.inf))
        return
    runtime = f"runtime={request.runtime / 60:.0f} (minutes)"
    if request.runtime > partition.max_time:
        raise GpuError(f"{runtime} is above the time limit of {limit}. Lower it, or use another partition.")
    if config.walltime and request.runtime > config.walltime:
        raise GpuError(f"{runtime} is above {walltime}. Lower the one or raise the other.")


def _check_time_slice(request: Request, seconds: float) -> None:
    assert request.runtime
    _, warning = request.warning or ("", 0)
    if seconds < min(request.runtime, MIN_WARNINGS_IN_A_SLICE * warning):
        raise GpuError(
            f"gpu_signal comes {format_duration(warning)} before the end, which leaves little time for work "
            f"where an allocation lasts at most {format_duration(seconds)}. Give fewer minutes in gpu_signal, "
            "or use another partition."
        )


def _check_memory_and_gpus(request: Request, node_types: list[NodeType], config: PlannerConfig) -> None:
    max_mem_mb = max(node_type.mem_mb for node_type in node_types)
    if 0 < max_mem_mb < (request.mem_mb or 0):
        raise GpuError(f"mem_mb={request.mem_mb} is more than the {max_mem_mb} MB of a node. Ask for less.")
    if config.max_gpus is not None and request.gpus > config.max_gpus:
        raise GpuError(f"gpus={request.gpus} is more than --gpu-max-gpus {config.max_gpus}. Raise the cap.")


def _max_nodes(node_types: list[NodeType], partition: Partition, config: PlannerConfig) -> int:
    """Return the most nodes that one allocation can have."""
    available = min(count_nodes(node_types), partition.max_nodes)
    if (config.nodes or 1) > available:
        raise GpuError(f"--gpu-nodes {config.nodes} is more than the {available} that one job can get. Lower it.")
    return config.nodes or available


def count_nodes(node_types: Sequence[NodeType]) -> int:
    return sum(len(node_type.names) for node_type in node_types)


def _wide_enough(node_types: list[NodeType], request: Request, config: PlannerConfig) -> list[NodeType]:
    """Return the nodes that have as many GPUs as --gpu-gpus-per-node asks for."""
    if not config.gpus_per_node:
        return node_types
    model = request.options.gpu_model
    wide_enough = [node_type for node_type in node_types if node_type.gpu_count(model) >= config.gpus_per_node]
    if not wide_enough:
        max_gpus = max(node_type.gpu_count(model) for node_type in node_types)
        raise GpuError(
            f"--gpu-gpus-per-node {config.gpus_per_node} is more than the {max_gpus} that a node has. Lower it."
        )
    return wide_enough


def usable_size(node_type: NodeType, request: Request, partition: Partition, config: PlannerConfig) -> Size:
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
            if count_nodes(holders) >= max(nodes, config.nodes or 1):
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
        fix = "raise --gpu-max-cpus" if available.cpus == config.max_cpus else "cap threads with --cores"
        return GpuError(
            f"{name}{spread} needs {need.cpus} CPUs on a node, but only {available.cpus} are available. "
            f"Ask for fewer, or {fix}."
        )
    if need.mem_mb > available.mem_mb:
        name = quantities.memory_name(request)
        if amount := quantities.of(request).get(name):
            name += f"={amount}"
        return GpuError(
            f"{name} needs {need.mem_mb} MB on a node, but only {available.mem_mb} MB are available. Ask for less."
        )
    return GpuError(
        f"Too few nodes have gpus={need.gpus}, {need.cpus} CPUs and mem_mb={need.mem_mb} together. Ask for less."
    )
