"""Jobs of minutes and hours under a QOS, which the plugin may read or must infer. All times here are virtual."""

import math
from dataclasses import replace
from random import Random
from types import SimpleNamespace

import pytest

from benchmarks.simulator import Packed
from benchmarks.site import Site
from benchmarks.workflow import OnePerJob
from snakemake_gpu_executor.model.limits import Limits
from tests.unit.virtual import HOUR, Task

INF = math.inf


class WithQos(Site):
    """`manner` is how a request over a limit on each job fares: it pends, is denied, or is denied in odd words."""

    def __init__(self, manner, wall=INF, wide=INF, gpus=INF, jobs=INF, submitted=INF, budget=INF):
        super().__init__(nodes=4, gpus=8, queue_wait=30, max_jobs=jobs, max_gpus=gpus)
        self.manner, self.wall, self.wide, self.submitted, self.budget = manner, wall, wide, submitted, budget
        self.ours, self.refused = [], 0
        if manner == "read":
            on_gpus = {"job": wide, "user": gpus, "budget": budget}
            limits = Limits(wall, jobs, submitted, **{name: (most, INF, INF) for name, most in on_gpus.items()})
            self.partitions[0] = replace(self.partitions[0], limits=limits)

    def _too_large(self, booking):
        if booking.walltime > self.wall:
            return "QOSMaxWallDurationPerJobLimit"
        return "QOSMaxGRESPerJob" if booking.size.gpus > self.wide else None

    def refusal(self, booking):
        if math.isinf(booking.walltime):
            booking.walltime = min(self.wall, self.partitions[0].max_time)
        words = self.manner != "pends" and self._too_large(booking)
        words = "Computer says no" if words and self.manner == "odd" else words
        if sum(other.ended is None for other in self.ours) >= self.submitted:
            words = "QOSMaxSubmitJobPerUserLimit"
        self.refused += bool(words)
        return words

    def submit(self, booking):
        booking.walltime = min(booking.walltime, self.wall) if self.manner == "plain" else booking.walltime
        self.ours.append(booking)
        return super().submit(booking)

    def limit_in_the_way(self, booking):
        begun = (other for other in self.ours if other.started is not None)
        taken = sum(b.size.gpus * (b.walltime if b.ended is None else b.ended - b.started) for b in begun)
        is_overdrawn = taken + booking.size.gpus * booking.walltime > self.budget
        return self._too_large(booking) or super().limit_in_the_way(booking) or "QOSGrpGRESMinutes" * is_overdrawn


def jobs(count, low, high, runtime):
    draw = Random(0)
    return [Task("work", draw.uniform(low, high), runtime) for _ in range(count)]


SHORT, LONG = jobs(60, 30, 90, 120), jobs(18, HOUR, 3 * HOUR, 3.5 * HOUR)
CASES = {
    "short, wall": (SHORT, {"wall": 600, "gpus": 8}),
    "long, wall": (LONG, {"wall": 4 * HOUR, "gpus": 8}),
    "undeclared, wall": (jobs(16, 600, 1800, None), {"wall": HOUR, "gpus": 8}),
    "long, two of three": (LONG, {"jobs": 2, "wide": 3}),
    "few, two of three": (jobs(8, 6, 12, 60), {"jobs": 2, "wide": 3}),
    "short, six": (SHORT, {"gpus": 6}),
    "few, one submitted": (jobs(16, 360, 720, HOUR), {"submitted": 1}),
    "long, budget": (LONG, {"budget": 52 * HOUR}),
}


def max_at_once(trace):
    return max(sum(other.start <= run.start < other.end for other in trace.runs) for run in trace.runs)


def compare(case, manner):
    tasks, limits = CASES[case]
    site = WithQos(manner, **limits)
    executor = Packed(tasks, site, 1000)
    ours = executor.run()
    assert not [notice for notice in executor.notices if "planner failed" in notice]
    return site, ours, OnePerJob(tasks, WithQos("plain", **limits), min(1000, site.submitted)).run()


@pytest.mark.parametrize(
    ("case", "manner"),
    [
        *((case, "read") for case in ("long, two of three", "few, two of three", "few, one submitted", "long, budget")),
        *((case, "pends") for case in ("undeclared, wall", "long, two of three", "short, six", "long, budget")),
        *((case, "denies") for case in ("long, wall", "few, one submitted")),
        *((case, "odd") for case in ("undeclared, wall", "short, wall", "long, two of three")),
    ],
)
def test_it_is_no_later_than_one_allocation_for_each_job_and_uses_all_that_is_allowed(case, manner):
    site, ours, plain = compare(case, manner)
    limits = CASES[case][1]
    assert ours.wall < 1.03 * plain.wall + 120 * (manner != "read")
    assert ours.cut_off == 0
    assert site.refused <= (0 if manner == "read" else 40)  # in ten hours, with limits that expire
    if "gpus" in limits:
        assert max_at_once(ours) == limits["gpus"]
    elif "budget" not in limits:  # Under a limit on jobs, width must have paid for itself.
        assert max_at_once(ours) >= 2 * limits.get("jobs", 1)
        assert ours.billed / plain.billed - 1 <= 1 - ours.wall / plain.wall


def test_an_inferred_limit_gives_way_when_the_users_other_jobs_end():
    site = Site(nodes=4, gpus=8, max_gpus=16)
    site._our_gpus = 14  # noqa: SLF001

    def others_end():
        site._our_gpus -= 14  # noqa: SLF001
        site.add_other_user(1, 1, 1)

    site.clock.after(900, others_end)
    trace = Packed(jobs(100, 200, 400, 600), site, 1000).run()
    assert max_at_once(trace) == 16
    assert trace.wall < 900 + 1.2 * trace.used / 16


def test_a_submit_limit_that_other_jobs_fill_for_a_while_is_soon_doubted():
    site = WithQos("read", submitted=40)
    site.ours += (others := [SimpleNamespace(started=None, ended=None) for _ in range(39)])
    site.clock.after(300, lambda: [setattr(other, "ended", 300) for other in others])
    assert max_at_once(Packed(jobs(80, 200, 300, 600), site, 1000).run()) > 24
