"""Spreads a job over nodes of one type, and gives it the CPUs and memory that it declares or that the site would."""

import math
from dataclasses import dataclass, replace

from snakemake_gpu_executor.model.cluster import UNLIMITED, NodeType, Partition, Size
from snakemake_gpu_executor.model.config import PlannerConfig
from snakemake_gpu_executor.model.request import Request
from snakemake_gpu_executor.model.shapes import Shape, round_up, seats_in

# The padding for the Snakemake process that wraps each job.
WORKER_MB = 200

# Memory is rounded up to this many values for each doubling, so that similar jobs can reuse a step.
MEMORY_STEPS = 8

# Sites such as LUMI charge for each such amount of memory that a job has begun, by a formula outside the scheduler.
BILLED_STEP_MB = 64 * 1024

# The least main memory for a sized job that declares none. A process with PyTorch
# and cuDNN loaded takes 2 to 3 GB.
MIN_FOR_CUDA_MB = 4000


def within_site_limits(size: Size, config: PlannerConfig) -> Size:
    """Cut a size down to --gpu-max-cpus-per-gpu and --gpu-max-mem-per-gpu."""
    if not size.gpus:
        return size
    max_cpus = size.gpus * (config.max_cpus_per_gpu or UNLIMITED)
    max_mem_mb = size.gpus * (config.max_mem_per_gpu or UNLIMITED)
    return size.at_most(Size(size.gpus, max_cpus, max_mem_mb))


@dataclass(frozen=True)
class ShapeBuilder:
    """Works out shapes on the nodes of one type in one partition."""

    node_type: NodeType
    usable: Size  # The most that an allocation may take of such a node.
    partition: Partition
    config: PlannerConfig
    exact_memory: bool  # Add no padding.

    def build(self, request: Request, nodes: int) -> Shape:
        """Return the job's shape on so many nodes. The caller checks whether the nodes hold it."""
        shape = self.base_shape(request, nodes)
        max_mb_per_cpu = self.partition.max_mem_per_cpu
        if not max_mb_per_cpu:
            return shape

        # The site would add CPUs for more memory, and bill them. Declared memory is
        # worth that, but padding stays only as far as those CPUs cover it.
        exact = replace(self, exact_memory=True).base_shape(request, nodes)
        exact = exact.paid_in_cpus(max_mb_per_cpu, self.node_type.threads_per_core)
        padded = shape if shape.seats == exact.seats else exact
        parts = []
        for part, padded_part in zip(exact.parts, padded.parts, strict=True):
            mem_mb = min(padded_part.mem_mb, part.cpus * max_mb_per_cpu)
            parts.append(part._replace(mem_mb=mem_mb))
        return replace(exact, parts=tuple(parts))

    def base_shape(self, request: Request, nodes: int) -> Shape:
        """Return the shape that the job would have if the site set no maximum of memory for each CPU."""
        tasks = _spread(request.tasks, nodes)
        gpus = _gpus_by_node(request, tasks)

        # The next three matter for a job that shares a GPU. `portion` is the part that
        # it gets of the CPUs and memory that go with one GPU.
        max_step = self._usable_with(gpus=1)
        seats = int(1 / (request.fraction or 1))
        portion = float(request.fraction or 1)
        shares_by_size = bool(request.fraction) and request.is_sized
        if shares_by_size:
            request = _with_amounts_for_each_job(request)
            max_step = self._max_step_for_sized_jobs()
            seats = min(seats, request.max_sharers)
            seats_with_cpus = min(seats, max_step.cpus // request.cpus_per_task)
            portion = 1 / max(seats_with_cpus, 1)

        cpus_per_task = self._cpus_per_task(request, gpus, tasks, portion)
        counted_cpus = cpus_per_task
        if self.config.gpu_jobs_first_cpu_free and request.gpus > 0:
            counted_cpus -= 1

        memory = self._memory_by_node(request, gpus, tasks, cpus_per_task, portion)
        if shares_by_size and memory[0] and not request.names_memory:
            # A small part of a GPU's memory may be too little to load CUDA.
            max_mb = self._usable_with(gpus[0]).mem_mb
            with_whole_gpu = self._memory(request, 1, cpus_per_task, max_mb)
            memory[0] = max(memory[0], min(with_whole_gpu, MIN_FOR_CUDA_MB))
        if request.fraction:
            seats = seats_in(max_step, counted_cpus, memory[0], seats)

        parts = []
        for node_gpus, node_tasks, mem_mb in zip(gpus, tasks, memory, strict=True):
            parts.append(Size(node_gpus, node_tasks * counted_cpus * seats, mem_mb * seats))
        return Shape(
            parts=tuple(parts),
            tasks=tuple(tasks),
            cpus_per_task=cpus_per_task,
            gpus_per_task=request.gpus_per_task if request.launched else None,
            launched=request.launched,
            fraction=request.fraction,
            seats=seats,
        )

    def _usable_with(self, gpus: int) -> Size:
        """Return the most that a step with so many GPUs may take of a node."""
        return within_site_limits(self.usable._replace(gpus=gpus), self.config)

    def _max_step_for_sized_jobs(self) -> Size:
        """Return the most that the sized jobs on one GPU may take together."""
        step = self._usable_with(gpus=1)
        if not (self.partition.whole_nodes or self.config.is_single_allocation):
            return step
        # The node's other GPUs are ours too, and need their part of its CPUs and memory.
        usable = self.usable
        return step.at_most(Size(1, usable.cpus // usable.gpus, usable.mem_mb // usable.gpus))

    def _cpus_per_task(self, request: Request, gpus: list[int], tasks: list[int], portion: float) -> int:
        site_default = None
        if request.gpus and not request.names_cpus:
            site_default = self.partition.default_cpus_per_gpu
        cpus = request.cpus_per_task
        if cpus_per_gpu := request.cpus_per_gpu or site_default:
            cpus = max(
                math.ceil(cpus_per_gpu * node_gpus * portion / node_tasks)
                for node_gpus, node_tasks in zip(gpus, tasks, strict=True)
            )
        if site_default:
            # A default that the rule did not ask for must not make the job too large.
            max_cpus = self._usable_with(gpus[0]).cpus // tasks[0]
            cpus = max(min(cpus, max_cpus), 1)
        # Steps take whole cores.
        threads = self.node_type.threads_per_core
        return math.ceil(cpus / threads) * threads

    def _memory_by_node(
        self, request: Request, gpus: list[int], tasks: list[int], cpus_per_task: int, portion: float
    ) -> list[int]:
        if not self.partition.tracks_memory:
            return [0] * len(tasks)
        memory: list[int] = []
        for node_gpus, node_tasks in zip(gpus, tasks, strict=True):
            max_mb = self._usable_with(node_gpus).mem_mb
            mem_mb = self._memory(request, node_gpus * portion, cpus_per_task * node_tasks, max_mb)
            if memory and request.mpi:
                mem_mb = memory[0]  # The site's launcher takes the first node's memory everywhere.
            elif memory:
                mem_mb = min(mem_mb, memory[-1])  # A shape's parts come largest first.
            memory.append(mem_mb)
        return memory

    def _memory(self, request: Request, gpus: float, cpus: int, max_mb: int) -> int:
        """Return the job's memory on a node where it has so many GPUs and CPUs. 0 asks for none.

        That is what the job declares, else the site's default, else its fair part of
        the node. Only declared memory can exceed `max_mb`.
        """
        declared = _declared_memory(request, gpus, cpus)
        if self.exact_memory and self.partition.guesses_memory and not declared:
            return 0
        wanted = math.ceil(declared or min(self._default_memory(gpus, cpus), max_mb))
        fair = self._fair_memory(gpus, cpus)
        if self.partition.whole_nodes and not declared:
            # The node is paid for anyway. GPU jobs leave a little for CPU jobs on the spare cores.
            generous = fair * 7 // 8 if gpus else fair
            return min(max(wanted, generous), max_mb)
        if not wanted:
            is_unknown = self.node_type.mem_mb >= UNLIMITED
            return 0 if is_unknown else min(fair, max_mb)
        if self.exact_memory or wanted >= max_mb:
            return wanted
        padded = round_up(wanted, MEMORY_STEPS) + WORKER_MB
        max_mb = min(max_mb, self._memory_at_same_charge(wanted, gpus, cpus))
        return min(padded, self._max_padded_memory(wanted, gpus, fair, max_mb))

    def _memory_at_same_charge(self, wanted: int, gpus: float, cpus: int) -> int:
        """Return how far memory can be padded before the site charges more for the job."""
        max_mb: float = math.ceil(wanted / BILLED_STEP_MB) * BILLED_STEP_MB
        billing = self.partition.billing
        if billing and not self.partition.whole_nodes:
            max_mb = min(max_mb, billing.memory_included(gpus, cpus))
        return max(wanted, int(max_mb))

    def _default_memory(self, gpus: float, cpus: int) -> float:
        """Return what the site gives a job that asks for no memory, or 0 if it has no default."""
        partition = self.partition
        if partition.default_mem_per_gpu and gpus:
            return partition.default_mem_per_gpu * gpus
        if partition.default_mem_per_cpu and cpus:
            return partition.default_mem_per_cpu * cpus
        return partition.default_mem_per_node or 0

    def _fair_memory(self, gpus: float, cpus: int) -> int:
        """Return the same part of a node's memory as the job has of its GPUs, or else of its CPUs."""
        node_type = self.node_type
        part = gpus / node_type.gpu_count() if gpus else cpus / node_type.cpus
        return int(node_type.mem_mb * part)

    def _max_padded_memory(self, wanted: int, gpus: float, fair: int, max_mb: int) -> int:
        """Return how far memory can be padded before fewer such jobs run at once.

        Without this bound, jobs of a quarter node each would run three at a time.
        """
        node_mb = self.node_type.mem_mb
        if gpus:
            jobs_on_a_node = min(node_mb // wanted, int(self.node_type.gpu_count() / gpus))
            if jobs_on_a_node > 1:
                max_mb = min(max_mb, node_mb // jobs_on_a_node)
        elif wanted <= fair:
            max_mb = min(max_mb, fair)

        # The same goes for the jobs that fit under the site's limit on memory.
        allowed_gpus, _, allowed_mb = self.partition.limits.largest
        if allowed_mb == math.inf:
            return max_mb
        jobs = allowed_mb // wanted
        if gpus and allowed_gpus < math.inf:
            jobs = min(jobs, allowed_gpus // gpus)
        return min(max_mb, int(allowed_mb // jobs) if jobs else wanted)


def _spread(total: int, nodes: int) -> list[int]:
    """Divide evenly, with the first nodes taking the remainder: 7 over 2 nodes is 4 and 3."""
    each, remainder = divmod(total, nodes)
    return [each + 1 if index < remainder else each for index in range(nodes)]


def _gpus_by_node(request: Request, tasks: list[int]) -> list[int]:
    if request.gpus_per_task:
        return [count * request.gpus_per_task for count in tasks]
    gpus = _spread(request.gpus, len(tasks))
    if request.mpi:
        # The site's own launcher can only be told one count for all nodes.
        return [gpus[0]] * len(tasks)
    return gpus


def _with_amounts_for_each_job(request: Request) -> Request:
    """Give a sized job in full what it declares for each GPU, so that this does not shrink as the card grows."""
    return replace(
        request,
        cpus_per_task=request.cpus_per_gpu or request.cpus_per_task,
        cpus_per_gpu=None,
        mem_mb=request.mem_mb_per_gpu or request.mem_mb,
        mem_mb_per_gpu=None,
    )


def _declared_memory(request: Request, gpus: float, cpus: int) -> float:
    """Return the memory that the job declares for a node, or 0."""
    if request.mem_mb_per_cpu and cpus:
        return request.mem_mb_per_cpu * cpus
    if request.mem_mb_per_gpu and gpus:
        return request.mem_mb_per_gpu * gpus
    return request.mem_mb or 0
