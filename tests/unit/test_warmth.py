"""What the pool and the planner make of resident processes, on a virtual clock."""

import pytest

from snakemake_gpu_executor.model.results import ProcessUse, Result
from snakemake_gpu_executor.planner import cost
from snakemake_gpu_executor.pool import actions, events
from snakemake_gpu_executor.protocol import messages
from tests.unit.scripted import Scripted

COLD, WARM = 20, 1


class Resident(Scripted):
    """Every allocation starts at once, and keeps a process for its latest rule."""

    def __init__(self, **config):
        super().__init__(**config)
        self.rules, self.latest_rule, self.ends, self.cold_starts, self.handled = {}, {}, {}, 0, 0

    def add_rules(self, rules):
        self.rules |= {f"{self.jobs + index}.1": rule for index, rule in enumerate(rules)}
        self.add([{"rule": rule, "runtime": 600, "is_resident": True} for rule in rules])

    def run(self, jobs, stuck=()):
        """Go on until so many jobs have succeeded in all."""
        while len(self.done(actions.FinishAction)) < jobs:
            assert self.now < 3000
            for number in self.pending():
                self.start(number)
            for start in self.done(actions.StartAction)[self.handled :]:
                self.handled += 1
                is_warm = self.latest_rule.get(start.allocation) == self.rules[start.job]
                self.latest_rule[start.allocation] = self.rules[start.job]
                self.cold_starts += not is_warm
                seconds = 500 if start.job in stuck else WARM if is_warm else COLD
                self.ends[start.job] = (self.now + seconds, start.allocation, is_warm, seconds)
                self.tell(events.ReportedEvent(start.allocation, messages.Started(start.job)))
            self.wait(0.25)
            for job, (ends_at, allocation, is_warm, seconds) in list(self.ends.items()):
                if self.now >= ends_at:
                    del self.ends[job]
                    process = ProcessUse.WARM if is_warm else ProcessUse.COLD
                    result = Result(None, seconds, process=process, keeps_process=True)
                    self.tell(events.ReportedEvent(allocation, messages.Ended(job, result)))
        return self


def test_rules_whose_jobs_arrive_in_turns_do_not_take_turns_on_a_gpu():
    site = Resident(max_gpus=1)
    site.add_rules("ab")
    site.run(1)
    for _ in range(20):
        site.add_rules("ab")
    assert site.run(42).cold_starts <= 3


def test_two_rules_on_two_gpus_each_keep_theirs():
    site = Resident(max_gpus=2)
    site.add_rules("ab")
    site.run(1)
    for _ in range(20):
        site.add_rules("ab")
    assert site.run(42).cold_starts <= 4


def warmed_up():
    site = Resident()
    site.add_rules("a")
    site.run(1)
    site.add_rules("a")
    return site.run(2)


def test_a_few_more_jobs_wait_for_the_warm_process_and_many_get_allocations():
    site = warmed_up()
    site.add_rules("aaaa")
    assert site.run(6).cold_starts == len(site.accepted) == 1
    site.add_rules("a" * 100)
    assert site.run(106).cold_starts > 1


def test_no_job_waits_long_for_a_process_that_is_stuck():
    site = warmed_up()
    began = site.now
    site.add_rules("aa")
    site.run(3, stuck={"2.1"})
    assert site.now - began < 2 * COLD


def test_an_empty_allocation_with_a_process_waits_longer_for_its_next_job():
    site = warmed_up()
    planner = site.pool._replanner  # noqa: SLF001
    snapshot = planner._snapshot(planner._runtime_estimates(), planner._estimate_queues(), review=True)  # noqa: SLF001
    (allocation,) = snapshot.allocations
    with_process = cost.longest_hold(snapshot, allocation)
    allocation.idle_processes.clear()
    assert with_process - cost.longest_hold(snapshot, allocation) == pytest.approx(COLD - WARM, rel=0.1)
