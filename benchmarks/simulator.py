"""Runs a workflow on the virtual cluster: through the real pool and planner, or one allocation for each job."""

import collections
import time
from dataclasses import dataclass, field, replace
from functools import partial

from benchmarks.virtual_cluster import Booking
from snakemake_gpu_executor.cluster import Grant, GrantedNode, Obstacle, Phase, Size, Status
from snakemake_gpu_executor.planning.fitting import fit
from snakemake_gpu_executor.planning.policy import Policy
from snakemake_gpu_executor.pool import actions
from snakemake_gpu_executor.pool.model import Job, Outcome, Result
from snakemake_gpu_executor.pool.outlook import Vertex
from snakemake_gpu_executor.pool.pool import Pool
from snakemake_gpu_executor.resources.request import Request

COLD_START = 3.0  # an agent and its workers, or one plain Snakemake job
WARM_START = 0.3


@dataclass(frozen=True, slots=True)
class Task:
    rule: str
    seconds: float
    runtime: float | None = None
    gpus: int = 1
    mem_mb: int | None = None
    needs: tuple[int, ...] = ()  # earlier tasks, by position
    local: bool = False
    priority: int = 0

    def request(self):
        return Request(gpus=self.gpus, mem_mb=self.mem_mb, runtime=self.runtime)


@dataclass
class Outcomes:
    wall: float = 0.0
    used: float = 0.0
    bookings: list[Booking] = field(default_factory=list)
    starts: dict[int, float] = field(default_factory=dict)
    interruptions: int = 0
    queries: int = 0
    bookkeeping: float = 0.0  # real seconds spent in the plugin
    longest_step: float = 0.0
    notices: list[str] = field(default_factory=list)

    @property
    def started(self):
        return [booking for booking in self.bookings if booking.started is not None]

    @property
    def held(self):
        return sum(b.size.gpus * b.node_count * (b.ended - b.started) for b in self.started)


def lower_bound(tasks, cluster):
    ends = []
    for task in tasks:
        ends.append(max((ends[index] for index in task.needs), default=0) + task.seconds)
    spread = sum(task.gpus * task.seconds for task in tasks) / (len(cluster.free) * cluster.node.gpus)
    return cluster.queue_wait + max(max(ends), spread)


class Snakemake:
    """Hands over ready jobs, up to --jobs."""

    def __init__(self, tasks, cluster, jobs):
        self.tasks, self.cluster, self.clock, self.slots = tasks, cluster, cluster.clock, jobs
        self.outcomes = Outcomes(used=sum(task.gpus * task.seconds for task in tasks))
        self._unmet, self._left = [len(task.needs) for task in tasks], len(tasks)
        self._feeds = collections.defaultdict(list)
        for index, task in enumerate(tasks):
            for needed in task.needs:
                self._feeds[needed].append(index)
        self._ready = collections.deque(index for index, task in enumerate(tasks) if not task.needs)

    def run(self):
        began = self.clock.now
        self._hand_over()
        self.clock.run_until(lambda: not self._left)
        self.outcomes.wall = self.clock.now - began
        for booking in self.outcomes.bookings:
            self.cluster.end(booking)
        return self.outcomes

    def finished(self, index):
        self._left -= 1
        self.slots += 1
        for later in self._feeds.pop(index, ()):
            self._unmet[later] -= 1
            if not self._unmet[later]:
                self._ready.append(later)
        self.clock.after(0.05, self._hand_over)

    def _hand_over(self):
        while self._ready and self.slots:
            self.slots -= 1
            if (task := self.tasks[index := self._ready.popleft()]).local:
                self.clock.after(task.seconds, partial(self.finished, index))
            else:
                self.execute(index)


class OnePerJob(Snakemake):
    def execute(self, index):
        task = self.tasks[index]

        def run(booking):
            self.outcomes.starts[index] = self.clock.now + COLD_START
            self.clock.after(COLD_START + task.seconds, lambda: (self.cluster.end(booking), self.finished(index)))

        walltime = task.runtime or self.cluster.partition.max_time
        booking = Booking(Size(task.gpus, 1, task.mem_mb or 1000), walltime, run)
        self.outcomes.bookings.append(self.cluster.submit(booking))


class Packed(Snakemake):
    def __init__(self, tasks, cluster, jobs, **settings):
        super().__init__(tasks, cluster, jobs)
        self._policy = replace(Policy(max_jobs=jobs), **settings)
        self.pool = Pool(self._policy, lambda: self.clock.now)
        self._bookings, self._step_at = {}, float("inf")
        self._tell(self.pool.foresee, map(self._vertex, range(len(tasks))))

    def _fit(self, request):
        return fit(request, [self.cluster.partition], self._policy)

    def _vertex(self, index):
        task = self.tasks[index]
        return Vertex(index, task.rule, task.needs, task.runtime, None if task.local else self._fit(task.request()))

    def execute(self, index):
        task, request = self.tasks[index], self.tasks[index].request()
        self._tell(
            lambda: self.pool.add(Job(str(index), task.rule, request, *self._fit(request), (index,), task.priority))
        )

    def _timed(self, call, *arguments):
        began = time.perf_counter()
        answer = call(*arguments)
        self.outcomes.bookkeeping += time.perf_counter() - began
        return answer

    def _tell(self, event, *arguments):
        self._timed(event, *arguments)
        self._step_in(0)

    def _step_in(self, seconds):
        if (at := self.clock.now + seconds) < self._step_at:
            self._step_at = at
            self.clock.after(seconds, partial(self._step, at))

    def _step(self, at):
        if at != self._step_at:
            return
        self._step_at, before = float("inf"), self.outcomes.bookkeeping
        for allocation in self.pool.state.allocations.values():
            if allocation.started_at is not None:
                self.pool.agent_is_alive(allocation)
        decided = self._timed(self.pool.step)
        self.outcomes.longest_step = max(self.outcomes.longest_step, self.outcomes.bookkeeping - before)
        for action in decided:
            self._perform(action)
        self._step_in(max(self.pool.wake_at - self.clock.now, 0.01))

    def _perform(self, action):
        match action:
            case actions.Submit(allocation):
                spec, on_start = (
                    allocation.spec,
                    lambda _: self.clock.after(COLD_START, partial(self._hello, allocation)),
                )
                booking = Booking(spec.size, spec.walltime, on_start, spec.nodes)
                self._bookings[allocation] = self.cluster.submit(booking)
                self.outcomes.bookings.append(booking)
                self.clock.after(0.05, partial(self._tell, self.pool.submitted, allocation, str(allocation.number)))
            case actions.Release(allocation) | actions.Cancel(allocation):
                self.clock.after(0.5, partial(self.cluster.end, self._bookings[allocation]))
            case actions.Query(allocations, free_nodes):
                self.outcomes.queries += 1
                statuses = {a.number: self._status(self._bookings[a]) for a in allocations}
                self._tell(self.pool.answered, action, statuses, dict(self.cluster.free) if free_nodes else None)
            case actions.Start(job, allocation):
                task = self.tasks[int(job.key)]
                self.outcomes.starts[int(job.key)] = self.clock.now
                self._tell(self.pool.job_started, allocation, job.key)
                self.clock.after(WARM_START + task.seconds, partial(self._ended, allocation, job.key, task))
            case actions.Finish(job, result):
                assert result.outcome is Outcome.SUCCEEDED, result
                self.finished(int(job.key))
            case actions.Requeue():
                self.outcomes.interruptions += 1
            case actions.Notice(text):
                self.outcomes.notices.append(text)
            case actions.Reject():
                raise AssertionError(action.reason)

    def _hello(self, allocation):
        booking = self._bookings[allocation]
        if booking.ended is None:
            nodes = tuple(GrantedNode(name, booking.size, "a100") for name in booking.nodes)
            self._tell(self.pool.agent_started, allocation, Grant("", nodes, booking.walltime - COLD_START))

    def _ended(self, allocation, key, task):
        if self._bookings[allocation].ended is None:
            self._tell(self.pool.job_ended, allocation, key, Result(Outcome.SUCCEEDED, task.seconds + WARM_START))

    def _status(self, booking):
        if booking.ended is not None:
            return Status("", Phase.ENDED, "ended")
        if booking.started is not None:
            return Status("", Phase.RUNNING)
        is_eligible = booking.eligible_at <= self.clock.now
        return Status("", Phase.PENDING, "waiting", Obstacle.BUSY if is_eligible else Obstacle.OTHER)
