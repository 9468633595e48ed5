"""A model of a site with several GPU partitions, each with its own cards, price and caps, under fair share."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from benchmarks import philly
from benchmarks.site import DAY, HOUR, MINUTE, WARM_UP, Booking, Clock, Site
from snakemake_gpu_executor.model.billing import Billing
from snakemake_gpu_executor.model.cluster import Partition, Size
from snakemake_gpu_executor.model.limits import Limits, Scope, ScopedLimits

# Under fair share, our requests rank as if submitted up to so much later, which they reach after so many GPU-seconds.
MAX_PENALTY = 4 * HOUR
USAGE_FOR_MAX_PENALTY = 400 * HOUR

# A preemptible partition has an owner for every so many GPUs. Each pauses for about so long between two jobs.
GPUS_PER_OWNER = 1.25
OWNERS_PAUSE = 2 * HOUR
# Beside the owners, it has this part of the other users that a partition of its size would have.
PART_OF_OTHER_USERS = 0.2


@dataclass(frozen=True)
class Hardware:
    """One partition of a layout."""

    name: str
    model: str
    nodes: int
    speed: float = 1.0  # for a rule that keeps its GPU busy, with the main partition as 1
    price: float = 1.0
    max_time: float = 2 * DAY
    preemptible: bool = False


class _Partition(Site):
    def __init__(self, site: "PartitionedSite", hardware: Hardware, cap: int | None) -> None:
        super().__init__(nodes=hardware.nodes, max_gpus=cap, clock=site.clock, prefix=f"{hardware.name}-")
        self._site = site
        self.hardware = hardware
        self._of_owners: set[Booking] = set()

    def fill(self, seed: int, users_per_gpu: float) -> None:
        gpus = self.hardware.nodes * self.node.gpus
        if self.hardware.preemptible:
            users_per_gpu *= PART_OF_OTHER_USERS
            for owner in range(int(gpus / GPUS_PER_OWNER)):
                self._pause_owner(random.Random(f"{seed}/{self.hardware.name}/owner{owner}"))
        for user in range(int(users_per_gpu * gpus)):
            self._keep_a_job_in(random.Random(f"{seed}/{self.hardware.name}/{user}"))

    @property
    def our_gpus(self) -> int:
        return self._our_gpus

    def limit_in_the_way(self, booking: Booking) -> str | None:
        is_over = not self.hardware.preemptible and self._site.is_over_shared_cap(booking)
        return "QOSMaxGRESPerUser" if is_over else super().limit_in_the_way(booking)

    def _in_order(self) -> list[Booking]:
        penalty = self._site.penalty()
        return sorted(self._queue, key=lambda booking: booking.submitted + penalty * booking.ours)

    def _pause_owner(self, draw: random.Random) -> None:
        self.clock.after(draw.expovariate(1 / OWNERS_PAUSE), partial(self._run_owner, draw))

    def _run_owner(self, draw: random.Random) -> None:
        """Start an owner's job at once, on a node of its own choice, in place of the youngest other job there."""
        seconds = min(max(philly.seconds(draw), MINUTE), DAY)
        node = draw.choice(list(self._free))
        guests = [booking for booking in self._running[node] if booking not in self._of_owners]
        if not self._free[node] and guests:
            guests[-1].reason = "PREEMPTED"
            self.end(guests[-1])
        if self._free[node]:
            booking = Booking(Size(1), DAY, lambda _: None, ours=False, blocks=1)
            self._of_owners.add(booking)
            self._start(booking, node)
            self.clock.after(seconds, lambda: (self.end(booking), self._of_owners.remove(booking)))
        self.clock.after(seconds, partial(self._pause_owner, draw))


class PartitionedSite:
    """Has as much of `Site` as the executors use. A request without a partition goes to the first, the main one.

    `cap` is a user's GPUs in each partition, and `shared_cap` in all together. Neither holds where jobs are preempted.
    `gpu_bound` is the power of each card's speed that our jobs reach: with 0 they run alike on all.
    """

    whole_nodes = False

    def __init__(
        self,
        seed: int,
        layout: Sequence[Hardware],
        users_per_gpu: float = 0,
        cap: int | None = None,
        shared_cap: int | None = None,
        gpu_bound: float = 1.0,
        takes_lists: bool = True,
    ) -> None:
        self.clock = Clock()
        self._shared_cap = shared_cap or math.inf
        self._gpu_bound = gpu_bound
        self._takes_lists = takes_lists
        self._parts = {one.name: _Partition(self, one, None if one.preemptible else cap) for one in layout}
        self._main = self._parts[layout[0].name]
        self._copies: dict[Booking, dict[Booking, _Partition]] = {}  # A request waits as a copy in each partition.
        self._usage = 0.0
        self.partitions = [self._describe(part, cap or math.inf) for part in self._parts.values()]
        self.partitions.append(replace(self._main.partitions[1], default=False))
        for part in self._parts.values():
            part.fill(seed, users_per_gpu)
        self.clock.after(WARM_UP, lambda: None)
        self.clock.run_until(lambda: self.clock.now >= WARM_UP)

    def _describe(self, part: _Partition, cap: float) -> Partition:
        hardware = part.hardware
        sources = [
            ScopedLimits(Scope.QOS, name, Limits(user=(gpus, math.inf, math.inf)))
            for name, gpus in ((hardware.name, cap), ("normal", self._shared_cap))
            if gpus < math.inf and not hardware.preemptible
        ]
        gpus = min((source.limits.user[0] for source in sources), default=math.inf)
        described = part.partitions[0]
        return replace(
            described,
            name=hardware.name,
            nodes=(replace(described.nodes[0], gpus=((hardware.model, part.node.gpus),)),),
            default=part is self._main,
            max_time=hardware.max_time,
            preemptible=hardware.preemptible,
            limits=Limits(user=(gpus, math.inf, math.inf), sources=tuple(sources)),
            billing=Billing(gpu=hardware.price),
        )

    def penalty(self) -> float:
        return MAX_PENALTY * min(self._usage / USAGE_FOR_MAX_PENALTY, 1)

    def is_over_shared_cap(self, booking: Booking) -> bool:
        held = sum(part.our_gpus for part in self._parts.values() if not part.hardware.preemptible)
        return held + booking.size.gpus > self._shared_cap

    def speed_of(self, hardware: Hardware) -> float:
        return hardware.speed**self._gpu_bound

    def rate(self, size: Size) -> float:
        return size.gpus

    def refusal(self, booking: Booking) -> str | None:
        is_refused = "," in (booking.partition or "") and not self._takes_lists
        return "sbatch: error: Name one partition." if is_refused else None

    def submit(self, booking: Booking) -> Booking:
        if not booking.size.gpus:
            return self._main.submit(booking)
        booking.submitted = self.clock.now
        self._copies[booking] = {}
        for name in (booking.partition or self._main.hardware.name).split(","):
            part = self._parts[name]
            copy = Booking(booking.size, booking.walltime, partial(self._start, booking))
            copy.on_news = partial(self._pass_on_news, booking, copy)
            self._copies[booking][part.submit(copy)] = part
        return booking

    def end(self, booking: Booking) -> None:
        if booking not in self._copies:
            self._main.end(booking)
        for copy, part in list(self._copies.get(booking, {}).items()):
            part.end(copy)

    def _start(self, booking: Booking, started: Booking) -> None:
        copies = self._copies[booking]
        self._copies[booking] = {started: copies.pop(started)}
        for copy, part in copies.items():
            part.end(copy)
        hardware = self._copies[booking][started].hardware
        booking.node = started.node
        booking.started = started.started
        booking.partition = hardware.name
        booking.model = hardware.model
        booking.speed = self.speed_of(hardware)
        booking.price = hardware.price
        booking.on_start(booking)

    def _pass_on_news(self, booking: Booking, copy: Booking) -> None:
        if copy not in self._copies[booking]:
            return
        booking.reason = copy.reason
        booking.ended = copy.ended
        if copy.ended is not None and copy.started is not None:
            self._usage += booking.price * booking.size.gpus * (copy.ended - copy.started)
        booking.on_news()
