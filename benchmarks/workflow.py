"""A workflow on the model site, and the two baselines: one allocation for each job, and Snakemake's groups."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from benchmarks.site import Booking, Site
from snakemake_gpu_executor.model.cluster import Size

COLD_START = 3.0  # an agent and its workers, or one plain Snakemake job
HAND_OVER = 0.05


@dataclass(frozen=True, slots=True)
class Task:
    rule: str
    seconds: float  # which no planner is told
    runtime: float | None = None
    gpus: int = 1
    needs: tuple[int, ...] = ()  # earlier tasks, by position
    mem_mb: int = 30_000
    cpus: int = 8
    local: bool = False
    priority: int = 0
    input_bytes: int | None = None
    auto_gpu_mb: int = 0  # With this, the rule says gpus="auto", and the job turns out to need so much GPU memory.
    resumes: bool = False  # The rule says gpu_preemptible=1.


@dataclass(slots=True)
class Run:
    task: int
    booking: Booking
    start: float
    end: float | None = None
    cut_off: bool = False


@dataclass
class Trace:
    """What was held and what ran, by the site's clock."""

    tasks: Sequence[Task]
    began: float
    wall: float = 0.0
    bookings: list[Booking] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)

    @property
    def started(self) -> list[Booking]:
        return [booking for booking in self.bookings if booking.started is not None]

    @property
    def with_gpus(self) -> list[Booking]:
        return [booking for booking in self.started if booking.size.gpus]

    @property
    def billed(self) -> float:
        return sum(booking.size.gpus * (booking.ended - booking.started) for booking in self.started)

    def bill(self, site: Site) -> float:
        """GPU-seconds, or where the site bills memory too, what is charged like so many."""
        return sum(one.price * site.rate(one.size) * (one.ended - one.started) for one in self.with_gpus)

    @property
    def used(self) -> float:
        return sum(task.gpus * task.seconds for task in self.tasks)

    @property
    def cut_off(self) -> float:
        return sum(self.tasks[run.task].gpus * (run.end - run.start) for run in self.runs if run.cut_off)

    def as_json(self) -> dict[str, list[dict[str, float]]]:
        numbers, zero = {booking: number for number, booking in enumerate(self.started)}, self.began
        return {
            "allocations": [{"gpus": b.size.gpus, "start": b.started - zero, "end": b.ended - zero} for b in numbers],
            "runs": [
                {"task": run.task, "allocation": numbers[run.booking], "start": run.start - zero, "end": run.end - zero}
                for run in self.runs
            ],
        }


class Snakemake:
    """Hands over ready jobs, up to --jobs."""

    def __init__(self, tasks: Sequence[Task], site: Site, jobs: int) -> None:
        self.tasks, self.site, self.clock, self._slots = tasks, site, site.clock, jobs
        self.trace = Trace(tasks, site.clock.now)
        self._unmet, self._left = [len(task.needs) for task in tasks], len(tasks)
        self._feeds = collections.defaultdict(list)
        for index, task in enumerate(tasks):
            for needed in task.needs:
                self._feeds[needed].append(index)
        self._ready = collections.deque(index for index, task in enumerate(tasks) if not task.needs)

    def run(self) -> Trace:
        self._hand_over()
        self.clock.run_until(lambda: not self._left)
        self.trace.wall = self.clock.now - self.trace.began
        for booking in self.trace.bookings:
            self.site.end(booking)
        return self.trace

    def execute(self, index: int) -> None:
        raise NotImplementedError

    def finished(self, index: int) -> None:
        self._left -= 1
        self._slots += 1
        for later in self._feeds.pop(index, ()):
            self._unmet[later] -= 1
            if not self._unmet[later]:
                self._ready.append(later)
        self.clock.after(HAND_OVER, self._hand_over)

    def _hand_over(self) -> None:
        while self._ready and self._slots:
            self._slots -= 1
            if (task := self.tasks[index := self._ready.popleft()]).local:
                self.clock.after(task.seconds, partial(self.finished, index))
            else:
                self.execute(index)


class OnePerJob(Snakemake):
    """Plain sbatch at its best: nothing is lost to polling."""

    def execute(self, index: int) -> None:
        task = self.tasks[index]

        def run(booking: Booking) -> None:
            start = self.clock.now + COLD_START
            self.trace.runs.append(Run(index, booking, start, start + task.seconds))
            self.clock.after(COLD_START + task.seconds, lambda: (self.site.end(booking), self.finished(index)))

        walltime = task.runtime or self.site.partitions[0].max_time
        self.trace.bookings.append(self.site.submit(Booking(Size(task.gpus, task.cpus, task.mem_mb), walltime, run)))


class Groups(OnePerJob):
    """What a user does by hand on whole nodes: a rule's jobs at one depth of the DAG, grouped to fill a node."""

    def __init__(self, tasks: Sequence[Task], site: Site, jobs: int) -> None:
        depths: list[int] = []
        alike = collections.defaultdict(list)
        for index, task in enumerate(tasks):
            depths.append(1 + max((depths[needed] for needed in task.needs), default=0))
            alike[depths[-1], task.rule, task.gpus].append(index)
        groups: list[Task] = []
        group_of: dict[int, int] = {}
        for (_, _, gpus), indices in sorted(alike.items()):
            size = site.node.gpus // gpus if gpus else 1
            for members in (indices[first : first + size] for first in range(0, len(indices), size)):
                needs = tuple({group_of[needed] for index in members for needed in tasks[index].needs})
                group_of |= dict.fromkeys(members, len(groups))
                longest = max((tasks[index] for index in members), key=lambda task: task.seconds)
                groups.append(replace(longest, needs=needs))
        super().__init__(groups, site, jobs)
        self.trace.tasks = tasks
