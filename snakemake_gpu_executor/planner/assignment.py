"""Divides jobs among their places so that all end by a deadline, for the lowest bill that the limits allow.

Work counts as divisible: a limit of 8 GPUs has room for 80 GPU-hours in 10 hours. That is
coarse, and it does, since a job is tied to a place only when it starts, and the division is often made anew.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

from snakemake_gpu_executor.model.job import JobClass
from snakemake_gpu_executor.model.shapes import EPSILON, NodeSet
from snakemake_gpu_executor.planner import milp

# So many deadlines are tried, from the earliest that any place allows to that of the first places alone.
DEADLINES = 12

# The solver is not called where the greedy answer costs at most this part more than any answer could.
MAX_GAP_WITHOUT_SOLVER = 0.02


@dataclass(frozen=True, eq=False)
class Option:
    """What one job of a class would take in one place. Times are seconds from now."""

    place: JobClass
    work: float  # These are its mean seconds there, times its GPUs.
    bill: float
    wait: float  # A request waits so long there.
    end_without_wait: float  # If it is long for its class, it and all that follows it end then.
    overhang: float  # It then takes so much longer than the mean, and nothing tells beforehand which job that is.

    @property
    def end(self) -> float:
        return self.wait + self.end_without_wait


class Demand(NamedTuple):
    """The unstarted jobs of one class."""

    jobs: int
    options: tuple[Option, ...]  # The first place comes first.


@dataclass(frozen=True, eq=False)
class Allowance:
    """A limit or cap on the GPUs that may run at once in some node sets together."""

    nodesets: Collection[NodeSet]
    width: float
    delay: float  # These seconds pass before work starts there and while the last long job runs alone.
    busy: float  # The jobs that run there have so many GPU-seconds left.

    def room(self, deadline: float) -> float:
        """Return the GPU-seconds of further work that fit before the deadline."""
        return self.width * (deadline - self.delay) - self.busy


class Division(NamedTuple):
    """How many jobs take each option, and when all should have ended."""

    counts: dict[Option, int]
    deadline: float

    @property
    def bill(self) -> float:
        return sum(option.bill * count for option, count in self.counts.items())


@dataclass(frozen=True)
class Problem:
    demands: Sequence[Demand]
    allowances: Sequence[Allowance]  # Each node set is in at least one.
    earliest: float  # The run lasts this long anyway, for the jobs that run or have no choice.
    haste: float  # A run that ends 1 % sooner may be billed this many per cent more.

    def solve(self, use_solver: bool) -> Division:
        """Return the best division, which never ends later than the one with every job in its first place."""
        baseline = self._division({demand.options[0]: demand.jobs for demand in self.demands})
        per_second = self.haste * baseline.bill / baseline.deadline

        def cost(division: Division) -> float:
            return division.bill + per_second * division.deadline

        soonest = max(self.earliest, *(min(option.end for option in demand.options) for demand in self.demands))
        step = (baseline.deadline / soonest) ** (1 / (DEADLINES - 1))
        deadlines = dict.fromkeys(soonest * step**index for index in range(DEADLINES))
        best = min([baseline, *filter(None, map(self._greedy, deadlines))], key=cost)

        # The solver may also use the options that the next deadline would add.
        latest = min(best.deadline * step, baseline.deadline)
        least_bill = sum(demand.jobs * _in_time(demand, latest)[0].bill for demand in self.demands)
        gap = 1 - (least_bill + per_second * max(soonest, best.deadline / step)) / cost(best)
        if use_solver and len(self.demands) > 1 and gap > MAX_GAP_WITHOUT_SOLVER:
            best = min([best, *filter(None, [self._by_solver(latest, per_second)])], key=cost)
        return best

    def _division(self, counts: dict[Option, int]) -> Division:
        ends = [self.earliest, *(option.end for option in counts)]
        work = defaultdict[Allowance, float](float)
        for option, count in counts.items():
            for allowance in self._allowances_of[option.place.nodeset]:
                work[allowance] += count * option.work
        ends += [allowance.delay + (allowance.busy + amount) / allowance.width for allowance, amount in work.items()]
        return Division(counts, max(ends))

    def _greedy(self, deadline: float) -> Division | None:
        """Give each job the cheapest place with room. Those with the fewest options, and then the longest, go first."""
        room = {allowance: allowance.room(deadline) for allowance in self.allowances}
        in_time = [(demand.jobs, _in_time(demand, deadline)) for demand in self.demands]
        counts = {}
        for jobs, options in sorted(in_time, key=lambda entry: (len(entry[1]), -entry[1][0].work)):
            for option in options:
                drawn_on = self._allowances_of[option.place.nodeset]
                count = min(jobs, int(min(map(room.__getitem__, drawn_on)) / option.work + EPSILON))
                if count > 0:
                    counts[option] = count
                    jobs -= count
                    for allowance in drawn_on:
                        room[allowance] -= count * option.work
                if not jobs:
                    break
            else:
                return None
        return self._division(counts)

    @cached_property
    def _allowances_of(self) -> dict[NodeSet, list[Allowance]]:
        found = defaultdict(list)
        for allowance in self.allowances:
            for nodeset in allowance.nodesets:
                found[nodeset].append(allowance)
        return found

    def _by_solver(self, latest: float, per_second: float) -> Division | None:
        """Solve the integer program, with the options that end by `latest`."""
        groups = [(demand.jobs, _in_time(demand, latest)) for demand in self.demands]
        options = [option for _, own in groups for option in own]
        rows = [
            milp.Row(
                work={option: option.work for option in options if option.place.nodeset in allowance.nodesets},
                width=allowance.width,
                room_at_zero=allowance.room(0),
            )
            for allowance in self.allowances
        ]
        soonest = max(self.earliest, *(min(option.end for option in own) for _, own in groups))
        counts = milp.divide({option: option.bill for option in options}, groups, rows, soonest, per_second)
        return self._division(counts) if counts else None


def _in_time(demand: Demand, deadline: float) -> list[Option]:
    """Return the options that end by the deadline, cheapest first."""
    latest = deadline * (1 + EPSILON)
    return sorted((option for option in demand.options if option.end <= latest), key=attrgetter("bill"))
