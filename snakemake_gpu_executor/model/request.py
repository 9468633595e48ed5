import math
from dataclasses import dataclass, field
from fractions import Fraction

MAX_SHARERS = 64  # of one GPU


@dataclass(frozen=True)
class SubmitOptions:
    """What the scheduler decides per allocation. Jobs must agree on it to share one."""

    partition: str | None = None  # or queue; may be a comma list
    account: str | None = None  # or project
    qos: str | None = None
    reservation: str | None = None
    constraint: str | None = None
    cluster: str | None = None
    gpu_model: str | None = None
    exclude: frozenset[str] = frozenset()
    gres: tuple[str, ...] = ()  # other than GPUs
    gpu_options: tuple[tuple[str, str], ...] = ()  # in the back end's own terms
    extra: tuple[str, ...] = ()  # passed on as they are
    exclusive: bool = False  # those ask for whole nodes
    # What fitting has taken out of `gres`, since jobs can share an allocation with it.
    selecting_gres: tuple[str, ...] = ()
    gres_per_gpu: tuple[tuple[str, int], ...] = ()
    any_partition: bool = field(default=False, compare=False)  # would do for the user, so the site may choose


@dataclass(frozen=True, slots=True)
class Request:
    """What one job needs, whichever way its rule spelled it. None means not declared."""

    gpus: int = 0  # in total; 1 for a job that wants part of a GPU
    fraction: Fraction | None = None
    gpus_per_task: int | None = None
    tasks: int = 1
    nodes: int | None = None
    tasks_per_node: int | None = None
    cpus_per_task: int = 1
    cpus_per_gpu: int | None = None  # wins over cpus_per_task
    mem_mb: int | None = None  # on each node
    mem_mb_per_cpu: int | None = None
    mem_mb_per_gpu: int | None = None
    runtime: float | None = None  # seconds
    mpi: bool = False
    pack: bool = True
    reruns: int | None = None
    warning: tuple[str, float] | None = None  # a signal, and how many seconds before the end
    options: SubmitOptions = field(default_factory=SubmitOptions)
    names_cpus: bool = True  # else the site's default for each GPU holds
    unpacked_by: str = ""  # what turns `pack` off
    needs_real_id: bool = False  # the scheduler's, because its launcher would refuse the job's own
    gpu_mb: int | None = None  # MiB of one GPU's memory, from which fitting works out `fraction`
    is_auto: bool = False  # `gpu_mb` is to be measured
    max_sharers: int = 0  # for `gpu_mb`: how many may be there to share. With 0, the job gets a whole GPU

    @property
    def is_sized(self) -> bool:
        """Whether its part of a GPU is ours to work out."""
        return bool(self.gpu_mb or self.is_auto)

    @property
    def may_share(self) -> bool:
        return bool(self.fraction or self.is_sized) and not self.launched

    @property
    def task_cpus(self) -> int:
        """As declared. The site may add some."""
        return math.ceil((self.cpus_per_gpu or 0) * (self.fraction or self.gpus) / self.tasks) or self.cpus_per_task

    @property
    def names_memory(self) -> bool:
        return bool(self.mem_mb or self.mem_mb_per_cpu or self.mem_mb_per_gpu)

    @property
    def launched(self) -> bool:
        """Whether the rule's command starts the job's tasks itself."""
        return self.tasks > 1 or self.mpi
