"""A clock, and a cluster with a first-come queue, backfill and other users. No real time passes."""

import heapq
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from snakemake_gpu_executor.cluster import NodeKind, Partition, Size

CYCLE = 5.0
BACKFILL_DEPTH = 100


class Clock:
    def __init__(self):
        self.now = 0.0
        self._events = []
        self._order = itertools.count()

    def after(self, seconds, call):
        if not math.isinf(seconds):
            heapq.heappush(self._events, (self.now + seconds, next(self._order), call))

    def run_until(self, is_done, at_most=1e8):
        while not is_done():
            assert self._events and self.now < at_most, f"stuck at {self.now}"
            self.now, _, call = heapq.heappop(self._events)
            call()


@dataclass(eq=False)
class Booking:
    size: Size
    walltime: float
    on_start: Callable[["Booking"], None]
    node_count: int = 1
    eligible_at: float = 0.0
    nodes: list[str] = field(default_factory=list)
    started: float | None = None
    ended: float | None = None


class VirtualCluster:
    def __init__(self, clock, nodes=2, gpus=4, queue_wait=0.0, max_time=86400.0, whole_nodes=False):
        self.clock, self.queue_wait = clock, queue_wait
        self.node = Size(gpus, 8 * gpus, 64000 * gpus)
        self.free = {f"n{number}": self.node for number in range(nodes)}
        kind = NodeKind(frozenset(self.free), self.node.cpus, self.node.mem_mb, (("a100", gpus),))
        self.partition = Partition("gpu", (kind,), max_time=max_time, whole_nodes=whole_nodes, default_mem_per_cpu=1000)
        self.queue, self.running = [], set()
        self._cycle_is_due = False

    def submit(self, booking):
        booking.eligible_at = self.clock.now + self.queue_wait
        booking.size = self.node if self.partition.whole_nodes else booking.size
        self.queue.append(booking)
        self.clock.after(self.queue_wait, self._request_cycle)
        return booking

    def end(self, booking):
        if booking.ended is None:
            booking.ended = self.clock.now
            (self.queue if booking.started is None else self.running).remove(booking)
            for name in booking.nodes:
                self.free[name] = self.free[name].plus(booking.size)
            self._request_cycle()

    def add_other_user(self, size, seconds, declared, then=lambda: None):
        def run(booking):
            self.clock.after(seconds, lambda: (self.end(booking), then()))

        return self.submit(Booking(size, declared, run))

    def _request_cycle(self):
        if not self._cycle_is_due:
            self._cycle_is_due = True
            self.clock.after(CYCLE - self.clock.now % CYCLE, self._cycle)

    def _cycle(self):
        """Start jobs in order. Behind the first that must wait, only those that will not delay it."""
        self._cycle_is_due, now, reserved, spared, misses = False, self.clock.now, None, (), 0
        for booking in list(self.queue):
            if booking.eligible_at > now or misses > BACKFILL_DEPTH:
                break
            fitting = sorted((room, name) for name, room in self.free.items() if room.holds(booking.size))
            names = [name for _, name in fitting if name not in spared]
            if len(names) < booking.node_count and reserved and now + booking.walltime <= reserved:
                names = [name for _, name in fitting]
            if len(names) >= booking.node_count:
                self._start(booking, names[: booking.node_count])
            else:
                misses += 1
                if reserved is None:
                    reserved, spared = self._earliest_start(booking)

    def _earliest_start(self, booking):
        free = dict(self.free)
        for other in sorted(self.running, key=lambda other: (other.started + other.walltime, other.nodes)):
            for name in other.nodes:
                free[name] = free[name].plus(other.size)
            names = [name for name, room in free.items() if room.holds(booking.size)]
            if len(names) >= booking.node_count:
                return other.started + other.walltime, names[: booking.node_count]
        raise AssertionError(f"no node can hold {booking}")

    def _start(self, booking, names):
        self.queue.remove(booking)
        self.running.add(booking)
        booking.nodes, booking.started = names, self.clock.now
        for name in names:
            self.free[name] = self.free[name].minus(booking.size)

        self.clock.after(booking.walltime + 30, lambda: self.end(booking))
        booking.on_start(booking)
