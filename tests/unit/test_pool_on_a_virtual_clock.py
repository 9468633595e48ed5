"""Sizing, reuse, release and caps, on the simulator's site."""

import itertools
from dataclasses import replace
from random import Random

import pytest

from benchmarks import scenes
from benchmarks.simulator import Packed
from snakemake_gpu_executor.model.billing import Billing
from tests.unit.scripted import Scripted
from tests.unit.virtual import DAY, HOUR, Task, plain, run, small_site, starts, widths


@pytest.mark.parametrize("runtime", [HOUR, DAY, None])
@pytest.mark.parametrize("whole_nodes", [False, True])
def test_a_chain_of_hours_stays_in_its_allocation(runtime, whole_nodes):
    trace = run(
        [Task("link", HOUR - 10, runtime, needs=(i - 1,) * (i > 0)) for i in range(5)],
        {"queue_wait": 1800, "whole_nodes": whole_nodes},
    )
    # Its first allocation is sized before anyone knows that the jobs take all that they declare.
    assert trace.wall < 1800 * (1 + (runtime == HOUR)) + 5 * HOUR + 60


def test_a_job_whose_runtime_equals_the_limit_runs():
    trace = run([Task("long", DAY - 60, DAY)] * 2, {"nodes": 1, "gpus": 1})
    assert [booking.walltime for booking in trace.started] == [DAY, DAY]
    assert trace.cut_off == 0


def test_a_day_declared_for_short_jobs_still_reuses_allocations():
    trace = run([Task("work", 600 + 30 * i, DAY) for i in range(100)], {"queue_wait": 600})
    # Each GPU has over seven hours of work, and takes new jobs in the first tenth of its allocation's day.
    assert len(trace.started) <= 8 * 3
    assert trace.billed < 1.01 * trace.used


def test_little_work_asks_for_little_time():
    assert max(booking.walltime for booking in run([Task("work", 60, 120)] * 16).bookings) < 1200


def test_allocations_are_renewed_in_time_without_paying_for_two():
    tasks, cluster = [Task("work", 900, 1000)] * 400, {"queue_wait": 600, "max_time": 4 * HOUR}
    trace = run(tasks, cluster)
    assert len(trace.started) >= 6
    assert trace.cut_off == 0
    assert trace.billed < 1.03 * trace.used
    assert trace.wall < 1.03 * (600 + trace.used / 8)


def test_a_setting_bounds_an_allocations_lifetime():
    trace = run([Task("work", 600, 700)] * 200, max_lifetime=HOUR)
    assert max(booking.ended - booking.started for booking in trace.started) <= HOUR + 60


@pytest.mark.parametrize(
    ("pause", "local", "expected"), [(10, False, 1), (10, True, 1), (HOUR, False, 2), (HOUR, True, 2)]
)
def test_gpus_are_kept_across_a_short_step_and_given_back_across_a_long_one(pause, local, expected):
    between = Task("cpu", pause, 2 * pause, gpus=0, needs=(0,), local=local)
    trace = run([Task("first", 600, 900), between, Task("last", 600, 900, needs=(1,))], {"queue_wait": 10})
    assert len(trace.with_gpus) == expected
    assert trace.billed < trace.used + 60


def test_an_allocation_is_given_back_at_once_when_nothing_can_use_it():
    trace = run([Task("gpu", 100, 200), Task("cpu", 20, 30, gpus=0, needs=(0,), local=True)], idle_timeout=HOUR)
    assert trace.billed < 105


def test_a_long_job_gets_an_allocation_of_its_own():
    trace = run([Task("short", 600, 700)] * 14 + [Task("long", 9 * HOUR, 10 * HOUR)])
    assert trace.billed < 1.05 * trace.used
    assert trace.wall < 9 * HOUR + 30


def test_a_long_successor_does_not_pin_the_allocation_of_its_many_inputs():
    trace = run([Task("sweep", 600, 700)] * 8 + [Task("final", 5 * HOUR, 6 * HOUR, needs=tuple(range(8)))])
    assert trace.billed < 1.05 * trace.used


def test_successors_reuse_allocations_even_with_no_runtime_declared():
    sweep = [Task("sweep", 20)] * 8
    assert len(run([*sweep, Task("final", 20, needs=tuple(range(8)))]).bookings) == 8


def test_an_allocation_with_gpus_idle_for_long_takes_no_new_work():
    # Each link of the chain is too short to be worth a queue wait, but together they idle three GPUs for an hour.
    tasks = [Task("first", 10, 60, 4)] + [Task("link", 10, 60, needs=(index,)) for index in range(300)]
    kept, drained = (run(tasks, {"queue_wait": 600}, prefer="time", drain_after=after) for after in (DAY, 60))
    assert drained.billed < 1.3 * drained.used < kept.billed


def test_later_narrow_jobs_do_not_starve_a_wide_one():
    narrow = [Task("narrow", 100 + index % 7 * 30, 400) for index in range(100)]
    trace = run([*narrow[:16], Task("wide", 100, 400, 4), *narrow[16:]], jobs=24)
    assert starts(trace)[16] < trace.wall / 2
    assert trace.billed < 1.03 * trace.used


def test_jobs_of_a_rule_start_in_their_order_whatever_is_learned_meanwhile():
    trace = run(scenes.sweep(Random(0))[:60], jobs=20)
    assert [run.task for run in trace.runs] == list(range(60))


def test_a_cap_does_not_starve_a_job_that_needs_another_allocation():
    big = Task("big", 100, 200, mem_mb=250_000, needs=(300,), priority=1, gpus=4)
    tasks = [*[Task("small", 100, 200, gpus=1)] * 300, Task("gate", 50, local=True, gpus=0), big]
    assert run(tasks, jobs=4, max_allocations=1).wall < 9000
    assert starts(run(tasks, max_gpus=4))[301] < 500


@pytest.mark.parametrize("settings", [{"max_gpus": 6}, {"max_allocations": 2}])
def test_caps_hold_at_every_moment(settings):
    trace = run(scenes.distinct_memory(Random(0), 100), {"nodes": 8, "max_time": HOUR}, **settings)
    changes = sorted(
        (at, sign * (booking.size.gpus if "max_gpus" in settings else 1))
        for booking in trace.started
        for at, sign in ((booking.started, 1), (booking.ended, -1))
    )
    assert max(itertools.accumulate(change for _, change in changes)) == next(iter(settings.values()))


def with_a_busy_node_of(gpus, **cluster):
    cluster = small_site(nodes=4, gpus=8, **cluster)
    (job_class,) = cluster.partitions[0].nodes
    other = replace(job_class, names=frozenset({"busy"}), gpus=(("a100", gpus),))
    cluster.partitions[0] = replace(cluster.partitions[0], nodes=(job_class, other))
    return cluster


def test_the_gpu_cap_counts_all_that_a_whole_node_brings():
    trace = Packed([Task("work", 600, 900)] * 32, with_a_busy_node_of(4, whole_nodes=True), 100, max_gpus=8).run()
    assert [booking.size.gpus for booking in trace.bookings] == [8]


def test_one_small_node_does_not_make_every_allocation_small():
    assert widths(run([Task("work", 10, 60)] * 32, with_a_busy_node_of(1))) == [8] * 4


def test_under_a_cap_an_allocation_is_exchanged_for_one_of_the_right_width():
    fan_out = [Task("first", 600, 900)] + [Task("sweep", HOUR, 2 * HOUR, needs=(0,))] * 32
    assert run(fan_out, max_allocations=1).wall < 10 * HOUR
    fan_in = [Task("sweep", 600, 900)] * 4 + [Task("final", 10 * HOUR, 12 * HOUR, needs=(0, 1, 2, 3))]
    trace = run(fan_in, max_allocations=1)
    assert trace.billed < 1.05 * trace.used


def test_a_job_that_may_not_be_rerun_gets_its_whole_runtime():
    tasks = [Task("work", 600, 4 * HOUR)] * 8 + [Task("work", 3.9 * HOUR, 4 * HOUR)] * 8
    trace = run(tasks, {"max_time": 4 * HOUR}, max_reruns=0)
    assert len({run.booking for run in trace.runs}) == len(trace.runs) == 16


def test_a_job_of_unknown_length_does_not_pin_the_allocation_of_a_long_sweep():
    trace = run([Task("sweep", 600)] * 8 + [Task("final", 10 * HOUR, needs=tuple(range(8)))], {"queue_wait": 600})
    assert trace.billed < 1.05 * trace.used


def test_jobs_that_fill_a_nodes_memory_do_not_hold_its_other_gpus():
    hungry = Task("hungry", HOUR, 2 * HOUR, mem_mb=200_000, needs=tuple(range(8)))
    trace = run([Task("small", 600, 900, mem_mb=1000)] * 8 + [hungry] * 16)
    assert trace.billed < 1.05 * trace.used


def test_by_default_it_is_as_wide_as_one_allocation_per_job():
    tasks = [Task("work", HOUR, 2 * HOUR)] * 400
    assert run(tasks, {"nodes": 100, "queue_wait": 30}).wall < HOUR + 300


def test_single_free_gpus_are_used_within_a_minute():
    cluster = small_site(nodes=4)
    for _ in range(4):
        cluster.add_other_user(3, HOUR, HOUR)
    trace = Packed([Task("work", 100, 120)] * 40, cluster, 100).run()
    assert sorted(starts(trace).values())[3] < 60
    assert trace.wall < 1200


@pytest.mark.parametrize("seed", range(3))
def test_on_a_crowded_cluster_it_is_not_later_than_one_allocation_per_job(seed):
    tasks, site = [Task("work", 600, 1200)] * 100, {"seed": seed, "nodes": 8, "other_users": 30}
    assert run(tasks, site, 64).wall <= 1.05 * plain(tasks, site, 64).wall


def test_mixed_widths_on_a_small_site_are_no_slower_or_dearer():
    tasks, site = scenes.mixed(Random(0)), {"queue_wait": 120}
    trace = run(tasks, site)
    assert trace.wall <= plain(tasks, site).wall
    assert trace.billed <= 1.03 * trace.used


def test_at_rest_the_scheduler_is_asked_twice_a_minute():
    executor = Packed([Task("work", 10 * HOUR, DAY)] * 8, small_site(), 100)
    executor.skips_idle_polls = False
    executor.run()
    assert 10 * 120 - 5 <= executor.queries <= 10 * 120 + 10


@pytest.mark.parametrize(("idle_timeout", "expected"), [(None, 2), (1000, 1), (100, 2)])
def test_a_setting_says_how_long_an_empty_allocation_may_wait(idle_timeout, expected):
    tasks = [Task("first", 600, DAY), Task("pause", 500, 600, 0, (0,)), Task("last", 600, 900, needs=(1,))]
    assert len(run(tasks, idle_timeout=idle_timeout).with_gpus) == expected


def test_jobs_are_not_packed_beyond_an_inferred_limit_on_gpus():
    assert len(run([Task("work", 20, 60, 2)] * 2, {"max_gpus": 3}).bookings) <= 4


@pytest.mark.parametrize("max_gpus", [3, 7])
def test_allocations_of_two_nodes_stay_within_the_cap_on_gpus(max_gpus):
    (request, *_) = Scripted(nodes=2, max_gpus=max_gpus).add_jobs(12).accepted.values()
    assert 2 <= request.gpus <= max_gpus


@pytest.mark.parametrize(("task", "caps"), [({"mem_mb": 400_000}, {}), ({"cpus": 8}, {"max_cpus": 8})])
def test_under_a_limit_on_jobs_no_allocation_is_wider_than_its_jobs_can_fill(task, caps):
    assert set(widths(run([Task("work", 1000, 1200, **task)] * 8, max_allocations=1, **caps))) == {1}


def test_a_new_allocation_gets_its_job_behind_many_others_of_a_higher_priority():
    tasks = [Task("gpu", 100, HOUR + 60 * index, priority=1) for index in range(40)] + [Task("cpu", 20, 600, 0)]
    site = small_site(nodes=1)
    site.add_other_user(4, HOUR, HOUR)
    assert starts(run(tasks, site))[40] < 60


@pytest.mark.parametrize(("billing", "caps"), [(Billing(gpu=1), {}), (None, {"max_gpus": 2})])
def test_headroom_keeps_no_further_gpus_from_others(billing, caps):
    site = small_site()
    site.partitions[0] = replace(site.partitions[0], billing=billing)
    tasks = [Task("small", 600, HOUR)] * 8 + [Task("large", 600, HOUR, needs=tuple(range(8)), cpus=32)]
    assert {run.booking.blocks for run in run(tasks, site, **caps).runs if run.task < 8} == {1}
