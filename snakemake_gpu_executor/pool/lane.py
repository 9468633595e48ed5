"""The jobs that wait for the same kind of allocation."""

import bisect
import enum
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from snakemake_gpu_executor.cluster import Size
from snakemake_gpu_executor.planning.shapes import Shape, Venue
from snakemake_gpu_executor.pool.estimates import Workload
from snakemake_gpu_executor.pool.model import Allocation, Job


class Concession(enum.Enum):
    """What to stop asking for, after a site has refused a request for reasons that it does not publish."""

    MEMORY = "only the CPUs and memory that its jobs declare"
    WIDTH = "room for one job at a time"
    TIME = "only the time that its jobs declare"


@dataclass(frozen=True)
class Reservation:
    """An allocation set aside for a wide job. Others may use it only if they end in time."""

    job: Job
    allocation: Allocation
    start_by: float


@dataclass(eq=False)
class Lane:
    venue: Venue
    queues: dict[Shape, list[Job]] = field(default_factory=dict)  # each with its best job last
    waiting_work: Workload = field(default_factory=Workload)
    future_work: Workload = field(default_factory=Workload)
    future_shapes: Counter[Shape] = field(default_factory=Counter)
    reservation: Reservation | None = None
    concessions: set[Concession] = field(default_factory=set)
    crowded: bool = False  # only scraps of nodes are free, so ask for scraps
    short_requests: int = 0  # so many of the next allocations are for scraps that are free only for a while
    backlog: float = 0.0  # for how long its work would keep its allocations full, at the last look
    failed_starts: float = 0
    last_failure: Allocation | None = None

    def add(self, job: Job) -> None:
        bisect.insort(self.queues.setdefault(job.shape, []), job, key=Job.rank)
        self.waiting_work.add(job.rule, job.request.runtime, job.shape.weight)

    def remove(self, job: Job) -> None:
        queue = self.queues[job.shape]
        del queue[-1 if queue[-1] is job else bisect.bisect_left(queue, job.rank(), key=Job.rank)]
        if not queue:
            del self.queues[job.shape]
        self.waiting_work.add(job.rule, job.request.runtime, -job.shape.weight)
        if self.reservation and self.reservation.job is job:
            self.reservation = None

    def has(self, job: Job) -> bool:
        queue = self.queues.get(job.shape, [])
        index = bisect.bisect_left(queue, job.rank(), key=Job.rank)
        return queue[index : index + 1] == [job]

    def jobs(self) -> Iterator[Job]:
        return (job for queue in self.queues.values() for job in reversed(queue))

    def expect(self, rule: str, runtime: float | None, shape: Shape, count: int) -> None:
        """Count in, or with -1 out, a job that Snakemake has not handed over yet."""
        self.future_work.add(rule, runtime, count * shape.weight)
        self.future_shapes[shape] += count
        if not self.future_shapes[shape]:
            del self.future_shapes[shape]

    def fillable(self, room: Size) -> int:
        """How many of a node's GPUs the waiting jobs could use at once, before its CPUs or memory run out."""
        left = room
        for shape in sorted(self.queues, key=lambda shape: shape.parts[0].mem_mb / shape.width):
            for _ in range(0, min(len(self.queues[shape]), room.gpus * shape.seats), shape.seats):
                if not left.holds(shape.parts[0]):
                    break
                left = left.minus(shape.parts[0])
        return room.gpus - left.gpus

    def shape_counts(self) -> Counter[Shape]:
        return Counter({shape: len(queue) for shape, queue in self.queues.items()}) + self.future_shapes
