"""Spreads a job over nodes of one kind, and gives it the CPUs and memory that it declares or that the site would."""

import math
from dataclasses import replace

from snakemake_gpu_executor.model.cluster import UNLIMITED, NodeType, Partition, Size
from snakemake_gpu_executor.model.config import PlannerConfig
from snakemake_gpu_executor.model.request import Request
from snakemake_gpu_executor.model.shapes import Shape, round_up, seats_in

WORKER_MB = 200  # the Snakemake process that wraps each job
MEMORY_STEPS = 8
MIN_FOR_CUDA_MB = 4000  # of main memory; a process with PyTorch and cuDNN loaded takes 2 to 3 GB


def within_site_limits(size: Size, config: PlannerConfig) -> Size:
    if not size.gpus:
        return size
    per_gpu = (1, config.max_cpus_per_gpu or UNLIMITED, config.max_mem_per_gpu or UNLIMITED)
    return size.at_most(Size(*(size.gpus * limit for limit in per_gpu)))


def _spread(total: int, nodes: int) -> list[int]:
    return [total // nodes + (index < total % nodes) for index in range(nodes)]


def shape_on(
    request: Request,
    nodes: int,
    node_type: NodeType,
    offer: Size,
    partition: Partition,
    config: PlannerConfig,
    exact_memory: bool,
) -> Shape:
    shape = _shape(request, nodes, node_type, offer, partition, config, exact_memory)
    if not (per_cpu := partition.max_mem_per_cpu):
        return shape
    # The site would add CPUs for more memory, and bill them. Declared memory is worth that; padding is not.
    paid = _shape(request, nodes, node_type, offer, partition, config, True).paid_in_cpus(
        per_cpu, node_type.threads_per_core
    )
    pairs = zip(paid.parts, shape.parts if shape.seats == paid.seats else paid.parts, strict=True)
    return replace(paid, parts=tuple(p._replace(mem_mb=min(padded.mem_mb, p.cpus * per_cpu)) for p, padded in pairs))


def _shape(
    request: Request,
    nodes: int,
    node_type: NodeType,
    offer: Size,
    partition: Partition,
    config: PlannerConfig,
    exact_memory: bool,
) -> Shape:
    tasks = _spread(request.tasks, nodes)
    if request.gpus_per_task:
        gpus = [count * request.gpus_per_task for count in tasks]
    else:
        gpus = _spread(request.gpus, nodes)
        if request.mpi:  # the site's own launcher can only be told one count for all nodes
            gpus = [gpus[0]] * nodes
    step = within_site_limits(offer._replace(gpus=1), config)
    seats, portion = int(1 / (request.fraction or 1)), float(request.fraction or 1)
    if request.fraction and request.is_sized:
        # What the job declares for each GPU must not shrink as the card grows.
        cpus, mem_mb = request.cpus_per_gpu or request.cpus_per_task, request.mem_mb_per_gpu or request.mem_mb
        request = replace(request, cpus_per_task=cpus, cpus_per_gpu=None, mem_mb=mem_mb, mem_mb_per_gpu=None)
        if partition.whole_nodes or config.is_single_allocation:  # its other GPUs are ours too, and would go without
            step = step.at_most(Size(1, offer.cpus // offer.gpus, offer.mem_mb // offer.gpus))
        seats = min(seats, request.max_sharers)
        portion = 1 / max(min(seats, step.cpus // cpus), 1)
    cpus = request.cpus_per_task
    by_default = not request.names_cpus and request.gpus and partition.default_cpus_per_gpu
    if per_gpu := request.cpus_per_gpu or by_default:
        cpus = max(math.ceil(per_gpu * g * portion / t) for g, t in zip(gpus, tasks, strict=True))
    if by_default:
        cpus = max(min(cpus, within_site_limits(offer._replace(gpus=gpus[0]), config).cpus // tasks[0]), 1)
    cpus = math.ceil(cpus / node_type.threads_per_core) * node_type.threads_per_core  # steps take whole cores
    counted = cpus - (config.gpu_jobs_first_cpu_free and request.gpus > 0)

    memory = [0] * nodes
    for index in range(nodes if partition.tracks_memory else 0):
        ceiling = within_site_limits(offer._replace(gpus=gpus[index]), config).mem_mb
        needed = _memory(
            request, gpus[index] * portion, cpus * tasks[index], ceiling, node_type, partition, exact_memory
        )
        # No part is larger than the one before it, and the site's launcher takes the first's memory everywhere.
        memory[index] = needed if not index else memory[0] if request.mpi else min(needed, memory[index - 1])
    if request.fraction and request.is_sized and memory[0] and not request.names_memory:
        alone = _memory(request, 1, cpus, ceiling, node_type, partition, exact_memory)
        memory[0] = max(memory[0], min(alone, MIN_FOR_CUDA_MB))
    if request.fraction:
        seats = seats_in(step, counted, memory[0], seats)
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
    request: Request, gpus: float, cpus: int, ceiling: int, node_type: NodeType, partition: Partition, exact: bool
) -> int:
    """The memory of the job's step on each node."""
    fair = int(node_type.mem_mb * (gpus / node_type.gpu_count() if gpus else cpus / node_type.cpus))
    declared = (request.mem_mb_per_cpu or 0) * cpus or (request.mem_mb_per_gpu or 0) * gpus or request.mem_mb
    if exact and partition.guesses_memory and not declared:
        return 0
    default = (partition.default_mem_per_gpu or 0) * gpus or (partition.default_mem_per_cpu or 0) * cpus
    wanted = math.ceil(declared or min(default or partition.default_mem_per_node or 0, ceiling))
    if partition.whole_nodes and not declared:
        # The node is paid for anyway. A little is left over for the CPU jobs that use its spare cores.
        return min(max(wanted, fair * 7 // 8 if gpus else fair), ceiling)
    if not wanted:
        return 0 if node_type.mem_mb >= UNLIMITED else min(fair, ceiling)
    if exact or wanted >= ceiling:
        return wanted
    # Padding must not cost a neighbour its place, or jobs of a quarter node each would run three at a time.
    limit = ceiling
    if gpus and (neighbours := min(node_type.mem_mb // wanted, int(node_type.gpu_count() / gpus))) > 1:
        limit = min(limit, node_type.mem_mb // neighbours)
    elif not gpus and wanted <= fair:
        limit = min(limit, fair)
    max_gpus, _, max_mb = partition.limits.largest
    if max_mb < math.inf:  # nor its place under a limit
        jobs = min(max_mb // wanted, max_gpus // gpus if gpus and max_gpus < math.inf else math.inf)
        limit = min(limit, int(max_mb // jobs) if jobs else wanted)
    return min(round_up(wanted, MEMORY_STEPS) + WORKER_MB, limit)
