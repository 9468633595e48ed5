"""A model of a site, on a virtual clock: priority by age with backfill, limits for each user, and other users."""

import heapq
import itertools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks import philly
from snakemake_gpu_executor.model.billing import Billing, Combination
from snakemake_gpu_executor.model.cluster import NodeType, Partition, Size
from snakemake_gpu_executor.model.limits import Limits

MINUTE, HOUR, DAY = 60.0, 3600.0, 86400.0
CYCLE = 10.0
OVERTIME = 30.0
WARM_UP = 36 * HOUR
CPUS_PER_GPU, MB_PER_GPU = 16, 128_000


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[[], object]]] = []
        self._order = itertools.count()

    def after(self, seconds: float, call: Callable[[], object]) -> None:
        if not math.isinf(seconds):
            heapq.heappush(self._events, (self.now + seconds, next(self._order), call))

    def run_until(self, is_done: Callable[[], bool], at_most: float = 1e8) -> None:
        while not is_done():
            assert self._events and self.now < at_most, f"stuck at {self.now}"
            self.now, _, call = heapq.heappop(self._events)
            call()


@dataclass(eq=False)
class Booking:
    """One job of the scheduler's, on one node."""

    size: Size
    walltime: float
    on_start: Callable[["Booking"], object]
    on_news: Callable[[], object] = lambda: None  # its state or reason has changed
    ours: bool = True
    blocks: int = 0  # GPUs that nobody else can use: its own, or as many as its CPUs or memory stand for
    node: str = ""
    submitted: float = 0.0
    started: float | None = None
    ended: float | None = None
    reason: str = "None"  # in Slurm's words
    partition: str | None = None  # as asked for, and once it has started, where it runs
    model: str = "a100"
    speed: float = 1.0
    price: float = 1.0


class Site:
    """GPU nodes without fair share, and a CPU partition that always has room. Every request waits `queue_wait`.

    `published` has the limits that the site lets users read: `running_jobs`, `submitted_jobs` and `user`, in GPUs.
    With `billed_mem_mb`, so much memory is billed like a GPU, and the larger of the two charges counts.
    """

    def __init__(
        self,
        seed: int = 0,
        nodes: int = 32,
        gpus: int = 4,
        other_users: int = 0,
        queue_wait: float = 30.0,
        whole_nodes: bool = False,
        max_jobs: int | None = None,
        max_gpus: int | None = None,
        max_time: float = DAY,
        published: dict[str, float] | None = None,
        billed_mem_mb: int | None = None,
        clock: Clock | None = None,
        prefix: str = "g",
    ) -> None:
        self.clock, self.queue_wait, self.whole_nodes = clock or Clock(), queue_wait, whole_nodes
        self.node = Size(gpus, CPUS_PER_GPU * gpus, MB_PER_GPU * gpus)
        self._max_jobs, self._max_gpus = max_jobs or math.inf, max_gpus or math.inf
        self.capacity = min(nodes * gpus, self._max_gpus, self._max_jobs * gpus)
        self._free = {f"{prefix}{number:02}": gpus for number in range(nodes)}
        self._running: dict[str, list[Booking]] = {name: [] for name in self._free}
        self._queue: list[Booking] = []
        self._our_jobs = self._our_gpus = 0
        self._cycle_is_due = False
        with_gpus = NodeType(frozenset(self._free), self.node.cpus, self.node.mem_mb, (("a100", gpus),))
        without = NodeType(frozenset(f"c{number}" for number in range(100)), 64, 256_000)
        limits = dict(published or {})
        max_user_gpus = limits.pop("user", math.inf)
        self.billing = (
            Billing(gpu=1, mem_mb=1 / billed_mem_mb, combination=Combination.LARGEST) if billed_mem_mb else None
        )
        self.partitions = [
            Partition(
                "gpu",
                (with_gpus,),
                False,
                max_time,
                whole_nodes=whole_nodes,
                default_mem_per_cpu=2000,
                limits=Limits(user=(max_user_gpus, math.inf, math.inf), **limits),
                billing=self.billing,
            ),
            Partition("cpu", (without,), True, max_time, default_mem_per_cpu=2000),
        ]
        for user in range(other_users):
            self._keep_a_job_in(random.Random(f"{seed}/{user}"))
        if other_users:
            self.clock.after(WARM_UP, lambda: None)
            self.clock.run_until(lambda: self.clock.now >= WARM_UP)

    def rate(self, size: Size) -> float:
        """How many GPUs a booking is billed for."""
        return max(size.gpus, size.mem_mb * self.billing.mem_mb) if self.billing else size.gpus

    def submit(self, booking: Booking) -> Booking:
        booking.submitted = self.clock.now
        if not booking.size.gpus:
            self.clock.after(self.queue_wait, lambda: booking.ended is None and self._start(booking, "c0"))
            return booking
        assert self.node.holds(booking.size), booking
        size = booking.size = self.node if self.whole_nodes else booking.size
        booking.blocks = max(size.gpus, size.cpus // CPUS_PER_GPU, size.mem_mb // MB_PER_GPU)
        self._queue.append(booking)
        self.clock.after(self.queue_wait, self._request_cycle)
        return booking

    def refusal(self, booking: Booking) -> str | None:
        """Why the site does not take one of ours."""
        return None

    def limit_in_the_way(self, booking: Booking) -> str | None:
        if self._our_jobs >= self._max_jobs:
            return "QOSMaxJobsPerUserLimit"
        return "QOSMaxGRESPerUser" if self._our_gpus + booking.size.gpus > self._max_gpus else None

    def end(self, booking: Booking) -> None:
        if booking.ended is not None:
            return
        booking.ended = self.clock.now
        if booking.blocks and booking.started is None:
            self._queue.remove(booking)
        elif booking.blocks:
            self._count(booking, -1)
            self._running[booking.node].remove(booking)
        booking.on_news()
        self._request_cycle()

    def add_other_user(
        self, gpus: int, seconds: float, declared: float, then: Callable[[], object] = lambda: None
    ) -> None:
        def run(booking: Booking) -> None:
            self.clock.after(seconds, lambda: (self.end(booking), then()))

        self.submit(Booking(Size(gpus), declared, run, ours=False))

    def _keep_a_job_in(self, draw: random.Random) -> None:
        """Three in ten declare the limit, and the others the next round time above double."""
        gpus, seconds = min(philly.gpus(draw), self.node.gpus), min(max(philly.seconds(draw), MINUTE), DAY - MINUTE)
        round_time = next((hours * HOUR for hours in (1, 2, 4, 8, 12) if hours * HOUR > 2 * seconds), DAY)
        self.add_other_user(
            gpus, seconds, DAY if draw.random() < 0.3 else round_time, lambda: self._keep_a_job_in(draw)
        )

    def _count(self, booking: Booking, sign: int) -> None:
        self._free[booking.node] -= sign * booking.blocks
        self._our_jobs += sign * booking.ours
        self._our_gpus += sign * booking.ours * booking.size.gpus

    def _request_cycle(self) -> None:
        if not self._cycle_is_due:
            self._cycle_is_due = True
            self.clock.after(CYCLE - self.clock.now % CYCLE, self._cycle)

    def _cycle(self) -> None:
        """Oldest first. One that must wait reserves a node, which later ones get only if they will be gone by then."""
        self._cycle_is_due, now = False, self.clock.now
        reserved: dict[str, float] = {}
        soonest: dict[int, list[tuple[float, str]]] = {}
        spare = [name for name, free in self._free.items() if free]
        for booking in self._in_order():
            if booking.submitted + self.queue_wait > now:
                continue
            need, end, reason = booking.blocks, now + booking.walltime, "Priority"
            if booking.ours and (limit := self.limit_in_the_way(booking)):
                reason = limit
            elif fitting := [name for name in spare if self._free[name] >= need and end <= reserved.get(name, end)]:
                self._queue.remove(booking)
                self._start(booking, min(fitting, key=self._free.__getitem__))
                soonest.clear()
                spare = [name for name in spare if self._free[name]]
                continue
            elif spare and len(reserved) < len(self._free):
                if need not in soonest:
                    open_nodes = (name for name in self._free if name not in reserved)
                    soonest[need] = sorted(((self._has_room_at(name, need), name) for name in open_nodes), reverse=True)
                while (best := soonest[need].pop())[1] in reserved:
                    pass
                reserved[best[1]] = best[0]
            if reason != booking.reason:
                booking.reason = reason
                booking.on_news()

    def _in_order(self) -> list[Booking]:
        return list(self._queue)

    def _has_room_at(self, name: str, need: int) -> float:
        free, at = self._free[name], self.clock.now
        for end, blocks in sorted((other.started + other.walltime, other.blocks) for other in self._running[name]):
            if free >= need:
                break
            free, at = free + blocks, end
        return at

    def _start(self, booking: Booking, name: str) -> None:
        booking.node, booking.started = name, self.clock.now
        if booking.blocks:
            self._count(booking, 1)
            self._running[name].append(booking)
        if booking.ours:
            self.clock.after(booking.walltime + OVERTIME, lambda: self.end(booking))
        booking.on_start(booking)
