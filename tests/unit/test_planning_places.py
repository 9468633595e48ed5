"""What the pool and the planner do with a job's places, on a virtual clock."""

import itertools
import math
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest

from benchmarks.partitioned_site import Hardware, PartitionedSite
from benchmarks.simulator import Packed
from benchmarks.workflow import OnePerJob
from snakemake_gpu_executor.fit.candidates import fit
from snakemake_gpu_executor.model.config import PlannerConfig
from snakemake_gpu_executor.model.job import JobSpec, job_class_of
from snakemake_gpu_executor.model.request import Request
from snakemake_gpu_executor.model.results import FailureCause, Need, Result, Retries, RetryPolicy
from snakemake_gpu_executor.model.scheduling import (
    Grant,
    GrantedNode,
    PendingReason,
    Phase,
    Refusal,
    Status,
    SubmitFailure,
)
from snakemake_gpu_executor.planner.assignment import Allowance, Demand, Option, Problem
from snakemake_gpu_executor.planner.snapshot import PlaceChoice
from snakemake_gpu_executor.planner.spares import with_spares
from snakemake_gpu_executor.pool import actions, events
from snakemake_gpu_executor.pool.retries import next_attempt
from snakemake_gpu_executor.protocol import messages
from snakemake_gpu_executor.store.history import History
from tests.unit.scripted import Scripted
from tests.unit.test_choosing_places import MAIN, partition
from tests.unit.virtual import DAY, HOUR, Task

A100 = Hardware("main", "a100", 4)
H100 = Hardware("new", "h100", 4, speed=1.6, price=1.6)
V100 = Hardware("old", "v100", 4, speed=0.5, price=0.5)


def run(tasks, site, history=None, **settings):
    executor = Packed(tasks, site, 100, history, **settings)
    trace = executor.run()
    assert not [notice for notice in executor.notices if "planner failed" in notice]
    return trace


def where(trace):
    return Counter(one.booking.partition for one in trace.runs)


@pytest.mark.parametrize("takes_lists", [True, False])
def test_separate_caps_add_up(takes_lists):
    site = PartitionedSite(0, [A100, Hardware("twin", "a100", 4)], cap=2, takes_lists=takes_lists)
    trace = run([Task("work", HOUR, 2 * HOUR)] * 8, site)
    assert where(trace) == {"main": 4, "twin": 4}
    assert trace.wall < 2.1 * HOUR


def test_a_cap_over_all_partitions_is_no_reason_for_dearer_cards():
    dear = Hardware("dear", "a100", 4, price=1.5)
    tasks = [Task("work", HOUR, 2 * HOUR)] * 16
    assert where(run(tasks, PartitionedSite(0, [A100, dear], shared_cap=3), all_partitions=True)) == {"main": 16}
    assert where(run(tasks, PartitionedSite(0, [A100, dear], cap=4), all_partitions=True))["dear"] >= 4
    assert where(run(tasks, PartitionedSite(0, [A100, dear], cap=4), all_partitions=True, prefer="cost")) == {
        "main": 16
    }


def test_on_an_idle_site_a_first_run_stays_in_its_first_place():
    trace = run([Task("train", 10 * HOUR, DAY)] * 6, PartitionedSite(0, [A100, H100, V100]), all_partitions=True)
    assert where(trace) == {"main": 6}


def test_a_second_run_keeps_long_jobs_off_slow_cards_and_knows_their_speed(tmp_path):
    tasks = [Task("train", 15 * HOUR, DAY)] * 2 + [Task("train", HOUR + 60 * index, DAY) for index in range(30)]
    history = History()
    for index, task in enumerate(tasks):
        history.note_run(Packed.fingerprint(task, index), task.seconds, DAY)
    slower = replace(V100, speed=0.3)
    trace = run(tasks, PartitionedSite(0, [A100, slower], cap=3), history, all_partitions=True)
    assert {one.booking.partition for one in trace.runs if one.task < 2} == {"main"}
    assert trace.wall < 0.9 * OnePerJob(tasks, PartitionedSite(0, [A100, slower], cap=3), 100).run().wall

    history.save(tmp_path / "history")
    later = History()
    later.load(tmp_path / "history")
    assert later.speeds["train/v100/a100"].mean == pytest.approx(0.3, rel=0.1)


def test_in_a_jam_no_job_has_over_two_requests_and_losers_go_at_once():
    site = PartitionedSite(0, [A100, H100, replace(H100, name="newer", model="h200")], users_per_gpu=2.5)
    trace = run([Task("work", HOUR, 2 * HOUR)] * 12, site, all_partitions=True)
    assert len(where(trace)) > 1
    assert 12 < len(trace.bookings) <= 36
    for one in trace.runs:
        at = one.start + 5
        waiting = sum(other.start > at for other in trace.runs)
        queued = [each for each in trace.bookings if each.submitted <= at < (each.started or each.ended)]
        assert len(queued) <= 2 * waiting


def test_the_solver_finds_the_division_that_trying_all_would():
    fast, slow = job_class_of(
        "work", fit(Request(1), [MAIN, partition("b", "t4")], PlannerConfig(all_partitions=True))
    ).places
    # Greedy gives the cheap place to the longest job, which saves least there.
    jobs = [(6, 5.9), (5, 2), (5, 2)]
    demands = [
        Demand(1, (Option(fast, work, work, 0, 10, 0), Option(slow, work, bill, 0, 10, 0))) for work, bill in jobs
    ]
    problem = Problem(demands, [Allowance({fast.nodeset}, 9, 0, 0), Allowance({slow.nodeset}, 1, 0, 0)], 10, haste=1)
    choices = itertools.product(*(demand.options for demand in demands))
    fitting = (choice for choice in choices if sum(one.work for one in choice if one.place is slow) <= 10)
    best = min(sum(option.bill for option in choice) for choice in fitting)
    assert problem.solve(use_solver=True).bill == best < problem.solve(use_solver=False).bill


def scripted(listed, jobs=1, other_partitions=(), refusal=lambda spec: None, **config):
    site = Scripted(**config)
    site.refusal = refusal
    request = Request(1, runtime=600, mem_mb=3000)
    job_class = job_class_of("work", fit(request, listed, site.config), request.runtime)
    specs = [JobSpec(f"{n}.1", job_class, request, other_partitions=other_partitions) for n in range(jobs)]
    site.tell(*map(events.JobArrivedEvent, specs))
    return site


def pending_in(site):
    return sorted(site.accepted[number].options.partition for number in site.pending())


def crowd(site, **more):
    for number in site.pending():
        site.statuses[number] = replace(site.statuses[number], pending_reason=PendingReason.BUSY, **more)
    return site


TWO = [MAIN, partition("new", "h100")]


@pytest.mark.parametrize("failure", [SubmitFailure.WRONG_OPTIONS, SubmitFailure.TOO_LARGE, SubmitFailure.UNKNOWN])
@pytest.mark.parametrize("second", [partition("new", "a100"), partition("new", "h100")], ids=["alike", "unlike"])
def test_a_job_fails_only_once_every_partition_has_refused(failure, second):
    def by_all(spec):
        return Refusal(failure, f"not in {spec.options.partition}.")

    def by_main(spec):
        return "main" in spec.options.partition and by_all(spec)

    site = scripted([MAIN, second], refusal=by_main, partitions=("main", "new"))
    assert pending_in(site.wait(30)) == ["new"]
    assert not site.wait(300).done(actions.RejectAction)

    site = scripted([MAIN, second], refusal=by_all, partitions=("main", "new"))
    (rejection,) = site.wait(400).done(actions.RejectAction)
    assert "not in main." in rejection.reason
    assert "not in new." in rejection.reason


def test_under_a_cap_of_the_users_requests_move_once_and_then_age():
    site = scripted(TWO, jobs=2, partitions=("main", "new"), max_gpus=2)
    for _ in range(400):
        crowd(site.wait(10))
        assert len(site.pending()) <= 2
    submitted = [action.spec.options.partition for action in site.done(actions.SubmitAction)]
    assert "new" in submitted
    assert len(submitted) <= 6


@pytest.mark.parametrize("cause", [FailureCause.ERROR, FailureCause.TIME])
def test_a_job_that_fails_on_other_cards_runs_again_in_its_first_place(cause):
    site = crowd(scripted(TWO, partitions=("main", "new")).wait(1)).wait(30)
    assert pending_in(site) == ["main", "new"]
    site.start(site.pending()[-1])
    assert pending_in(site.wait(1)) == []
    site.tell(events.ReportedEvent(2, messages.Ended("0.1", Result(cause, 5))))
    assert pending_in(crowd(site.wait(1)).wait(100)) == ["main"]
    site.start(site.pending()[0])
    site.tell(events.ReportedEvent(3, messages.Ended("0.1", Result(cause, 5))))
    assert [end.verdict.state for end in site.done(actions.FinishAction)] == ["failed"]


def test_a_job_that_may_not_run_again_stays_on_its_first_cards():
    assert pending_in(crowd(scripted(TWO, partitions=("main", "new"), max_reruns=0).wait(1)).wait(600)) == ["main"]


def test_a_long_wait_beside_another_partition_is_said_once():
    def advice(site):
        return [notice.text for notice in site.done(actions.NoticeAction) if "--gpu-partitions" in notice.text]

    site = crowd(scripted([MAIN], jobs=3, other_partitions=("new",)).wait(1))
    assert advice(site.wait(120)) == []
    (text,) = advice(site.wait(HOUR))
    assert "waiting in main, and new would suit" in text


def test_the_forecast_is_not_before_the_start_that_the_scheduler_expects():
    site = crowd(scripted([MAIN]).wait(1), starts_in=54 * 60).wait(28)
    assert site.pool.forecast(site.now).earliest > 53 * 60


@pytest.mark.parametrize(("seconds", "starts"), [(HOUR, 10 + 4), (10, 4)], ids=["headway", "none"])
def test_interruptions_use_up_reruns_only_without_headway_or_beyond_the_runtime(seconds, starts):
    retries = Retries()
    states = []
    while "failed" not in states and len(states) < 100:
        policy = RetryPolicy(3, retries, on_other_cards=True, min_headway=300, max_work=10 * HOUR)
        verdict = next_attempt(
            Result(FailureCause.ALLOCATION_LOST, seconds), policy, is_cancelled=False, had_full_time=True
        )
        retries = verdict.retries
        states.append(verdict.state)
    assert len(states) == starts
    assert Need.FIRST_CARDS not in retries.needs
    assert math.isclose(retries.worked, starts * seconds)


def test_spare_requests_that_start_too_dear_are_not_made_again_and_again():
    site = PartitionedSite(0, [A100, Hardware("dear", "a100", 4, price=1.5)], users_per_gpu=1.2)
    assert len(run([Task("work", 2 * HOUR, 4 * HOUR)] * 8, site, all_partitions=True).bookings) <= 3 * 8


def test_a_job_that_every_partition_refuses_waits_for_a_running_allocation():
    site = scripted(TWO, 2, partitions=("main", "new"))
    site.start(1)
    site.refusal = lambda _: Refusal(SubmitFailure.WRONG_OPTIONS, "no budget")
    site.end(2)
    assert not site.wait(200).done(actions.RejectAction)
    assert [action.spec.options.partition for action in site.done(actions.SubmitAction)][2:4] == ["main", "new"]


def test_slower_cards_give_more_time_even_once_the_first_place_has_refused():
    def by_main(spec):
        return spec.options.partition == "main" and Refusal(SubmitFailure.WRONG_OPTIONS, "no")

    site = scripted([MAIN, partition("old", "v100")], refusal=by_main, all_partitions=True).wait(1)
    site.start(site.pending()[0])
    assert site.done(actions.StartAction)[0].runtime > 1200


def test_a_full_queue_does_not_hold_up_the_others():
    def by_main(spec):
        return spec.options.partition == "main" and Refusal(SubmitFailure.QUEUE_FULL, "full")

    assert pending_in(scripted(TWO, 3, refusal=by_main, partitions=("main", "new")).wait(30)) == ["new"] * 3


def test_a_waiting_job_keeps_a_request_in_its_first_place_beside_those_in_two_others():
    three = [MAIN, partition("new", "h100"), partition("newer", "h200")]
    job_class = job_class_of("work", fit(Request(1), three, PlannerConfig(all_partitions=True)))
    main, new, newer = job_class.places
    snapshot = SimpleNamespace(
        config=PlannerConfig(),
        allocations=[],
        choices={job_class: PlaceChoice((new,), job_class.places, (), {}, 0)},
        queues={place.nodeset: SimpleNamespace(is_slow=True) for place in job_class.places},
        planned=lambda jobs: [new] * len(jobs),
    )
    pending = [SimpleNamespace(sized_for=(place,)) for place in (new, newer)]
    assert set(with_spares(snapshot, [job_class], pending)) == {main, new}


@pytest.mark.parametrize(("gpu_mb", "next_requests"), [(40960, ["main"]), (81920, [])])
def test_a_failure_on_a_like_partitions_smaller_card_earns_a_rerun_in_the_first(gpu_mb, next_requests):
    site = scripted([MAIN, partition("twin", "a100")]).wait(1)
    assert pending_in(site) == ["main,twin"]
    site.statuses[1] = Status("1", Phase.RUNNING)
    site.speaking.add(1)
    node = GrantedNode("twin-a100", site.accepted[1].size, "a100", gpu_mb)
    site.tell(events.ReportedEvent(1, messages.Hello(Grant("1", (node,)))))
    site.tell(events.ReportedEvent(1, messages.Ended("0.1", Result(FailureCause.ERROR, 5))))
    assert pending_in(site.wait(5)) == next_requests
    assert len(site.done(actions.StartAction)) == 1
    assert bool(site.done(actions.FinishAction)) == (not next_requests)
