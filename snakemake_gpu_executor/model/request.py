"""What one job needs, in terms that hold for every back end. `resources` builds these from a rule."""

import math
from dataclasses import dataclass, field
from fractions import Fraction

# The most jobs that may share one GPU, so the smallest fraction is 1/64.
MAX_SHARERS = 64


@dataclass(frozen=True)
class SubmitOptions:
    """The options that a scheduler takes for a whole allocation. Jobs must agree on them to share one."""

    partition: str | None = None  # Or queue. May be a list with commas.
    account: str | None = None  # Or project.
    qos: str | None = None
    reservation: str | None = None
    constraint: str | None = None
    cluster: str | None = None
    gpu_model: str | None = None  # May be a list with commas, until fitting has put one of the site's names here.
    exclude: frozenset[str] = frozenset()  # The names of nodes to stay off.
    gres: tuple[str, ...] = ()  # Generic resources other than GPUs.
    gpu_options: tuple[tuple[str, str], ...] = ()  # Names and values, in the back end's own terms.
    extra: tuple[str, ...] = ()  # Arguments that are passed on as they are.
    exclusive: bool = False  # The arguments in `extra` ask for whole nodes.

    # Fitting moves entries from `gres` to these two if jobs can share an allocation
    # that has them: resources that only select nodes, and those that come with each GPU.
    selecting_gres: tuple[str, ...] = ()
    gres_per_gpu: tuple[tuple[str, int], ...] = ()

    # The user named no partition, so the site may choose one in place of ours.
    any_partition: bool = field(default=False, compare=False)


@dataclass(frozen=True, slots=True)
class Request:
    """What one job needs, whichever way its rule spelled it. None means not declared."""

    gpus: int = 0  # Over all nodes. A job that wants part of a GPU has 1.
    fraction: Fraction | None = None  # The part of that GPU.
    gpus_per_task: int | None = None
    tasks: int = 1
    nodes: int | None = None
    tasks_per_node: int | None = None
    cpus_per_task: int = 1
    cpus_per_gpu: int | None = None  # Wins over `cpus_per_task`.
    mem_mb: int | None = None  # On each node.
    mem_mb_per_cpu: int | None = None
    mem_mb_per_gpu: int | None = None
    runtime: float | None = None  # In seconds.
    mpi: bool = False
    pack: bool = True  # The job may share an allocation with others.
    reruns: int | None = None
    # A signal, and how many seconds before the job's end to send it.
    warning: tuple[str, float] | None = None
    options: SubmitOptions = field(default_factory=SubmitOptions)
    # If the rule names no CPUs, the site's default for each GPU holds.
    names_cpus: bool = True
    # The resource or setting that turns `pack` off, for messages.
    why_solo: str = ""
    # The job's launcher would refuse an id of the job's own, and needs the scheduler's.
    needs_real_id: bool = False
    # The MiB that the job needs of one GPU. Fitting works out `fraction` from this.
    gpu_mb: int | None = None
    # The rule says gpus="auto", so `gpu_mb` is measured.
    is_auto: bool = False
    # With `gpu_mb`, how many jobs may be there to share a GPU. With 0, the job gets a whole one.
    max_sharers: int = 0
    min_card_mb: int | None = None  # Each of the job's whole GPUs must have so much memory.
    disk_mb: int | None = None  # On each node.
    # The job resumes from its own checkpoints, so it may be preempted and may run in slices.
    resumes: bool = False
    # The job's Python program runs in a process that serves the rule's later jobs too.
    is_resident: bool = False

    @property
    def depends_on_cards(self) -> bool:
        """Whether the memory of the GPUs decides where the job may run."""
        return bool(self.gpu_mb or self.min_card_mb)

    @property
    def is_sized(self) -> bool:
        """Whether the plugin works out the job's part of a GPU, from a size or from measurements."""
        return bool(self.gpu_mb or self.is_auto)

    @property
    def may_share(self) -> bool:
        """Whether the job may run on one GPU with others."""
        return bool(self.fraction or self.is_sized) and not self.launched

    @property
    def task_cpus(self) -> int:
        """The CPUs of each task, as declared. The site may add some."""
        gpus = self.fraction or self.gpus
        if self.cpus_per_gpu and gpus:
            return math.ceil(self.cpus_per_gpu * gpus / self.tasks)
        return self.cpus_per_task

    @property
    def names_memory(self) -> bool:
        """Whether the rule declares main memory in any way."""
        return bool(self.mem_mb or self.mem_mb_per_cpu or self.mem_mb_per_gpu)

    @property
    def launched(self) -> bool:
        """Whether the rule's command starts the job's tasks itself."""
        return self.tasks > 1 or self.mpi
