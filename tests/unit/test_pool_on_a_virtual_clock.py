"""The real pool and planner, on the simulator's cluster. All times here are virtual."""

import itertools
from dataclasses import replace

import pytest

from benchmarks import scenes
from benchmarks.simulator import OnePerJob, Packed, Task, lower_bound
from benchmarks.virtual_cluster import Clock, VirtualCluster
from snakemake_gpu_executor.cluster import Size

HOUR, DAY = 3600, 86400


def run(tasks, cluster=None, jobs=1000, **settings):
    return Packed(tasks, VirtualCluster(Clock(), **cluster or {}), jobs, **settings).run()


def gpu_bookings(outcomes):
    return [booking for booking in outcomes.started if booking.size.gpus]


@pytest.mark.parametrize("runtime", [HOUR, DAY, None])
@pytest.mark.parametrize("whole_nodes", [False, True])
def test_five_chained_hours_queue_once(runtime, whole_nodes):
    outcomes = run(scenes.chains(1, 5, HOUR - 10, runtime), {"queue_wait": 1800, "whole_nodes": whole_nodes})
    assert len(outcomes.bookings) == 1
    assert outcomes.wall < 1800 + 5 * HOUR


def test_a_job_whose_runtime_equals_the_limit_runs():
    outcomes = run([Task("long", DAY - 60, DAY)] * 2, {"nodes": 1, "gpus": 1})
    assert [booking.walltime for booking in outcomes.started] == [DAY, DAY]
    assert outcomes.interruptions == 0


def test_a_day_declared_for_short_jobs_still_reuses_allocations():
    outcomes = run([Task("work", 600 + 30 * i, DAY) for i in range(100)], {"queue_wait": 600})
    assert len(outcomes.started) == 2


def test_little_work_asks_for_little_time():
    assert max(booking.walltime for booking in run([Task("work", 60, 120)] * 16).bookings) < 1200


def test_allocations_are_renewed_in_time_without_paying_for_two():
    tasks, cluster = [Task("work", 900, 1000)] * 400, {"nodes": 8, "queue_wait": 600, "max_time": 4 * HOUR}
    outcomes = run(tasks, cluster | {"nodes": 2})
    assert len(outcomes.started) >= 6
    assert outcomes.interruptions == 0
    assert outcomes.held < 1.03 * outcomes.used
    assert outcomes.wall < 1.03 * lower_bound(tasks, VirtualCluster(Clock(), queue_wait=600))


def test_a_setting_bounds_an_allocations_lifetime():
    outcomes = run([Task("work", 600, 700)] * 200, max_lifetime=HOUR)
    assert max(booking.ended - booking.started for booking in outcomes.started) <= HOUR + 60


@pytest.mark.parametrize(
    ("pause", "local", "expected"), [(10, False, 1), (10, True, 1), (HOUR, False, 2), (HOUR, True, 2)]
)
def test_gpus_are_kept_across_a_short_step_and_given_back_across_a_long_one(pause, local, expected):
    between = Task("cpu", pause, 2 * pause, gpus=0, needs=(0,), local=local)
    outcomes = run([Task("first", 600, 900), between, Task("last", 600, 900, needs=(1,))], {"queue_wait": 10})
    assert len(gpu_bookings(outcomes)) == expected
    assert outcomes.held < outcomes.used + 60


def test_an_allocation_is_given_back_at_once_when_nothing_can_use_it():
    outcomes = run([Task("gpu", 100, 200), Task("cpu", 20, 30, gpus=0, needs=(0,), local=True)], idle_timeout=HOUR)
    assert outcomes.held < 105


def test_a_long_job_gets_an_allocation_of_its_own():
    outcomes = run([Task("short", 600, 700)] * 14 + [Task("long", 9 * HOUR, 10 * HOUR)])
    assert outcomes.held < 1.05 * outcomes.used
    assert outcomes.wall < 9 * HOUR + 30


def test_a_long_successor_does_not_pin_the_allocation_of_its_many_inputs():
    outcomes = run([Task("sweep", 600, 700)] * 8 + [Task("final", 5 * HOUR, 6 * HOUR, needs=tuple(range(8)))])
    assert outcomes.held < 1.05 * outcomes.used


def test_successors_that_fill_an_allocation_run_in_it_even_with_no_runtime_declared():
    sweep = [Task("sweep", 20)] * 8
    assert len(run([*sweep, Task("final", 20, needs=tuple(range(8)))]).bookings) == 2
    assert len(run(sweep + [Task("long", HOUR, HOUR, needs=tuple(range(8)))] * 4).bookings) == 2


def test_an_allocation_with_gpus_idle_for_long_takes_no_new_work():
    # Each link of the chain is too short to be worth a queue wait, but together they idle three GPUs for hours.
    links = [Task("link", 200, 200, needs=(0, 1, 2, 3 + index)) for index in range(60)]
    tasks = [Task("link", 200, 200)] * 4 + links
    assert run(tasks).held < 1.3 * run(tasks).used < run(tasks, drain_after=DAY).held


def test_narrow_jobs_do_not_starve_a_wide_one():
    narrow = [Task("narrow", 100 + index % 7 * 30, 400) for index in range(200)]
    outcomes = run([*narrow, Task("gate", 150, local=True, gpus=0), Task("wide", 100, 400, 4, needs=(200,))])
    assert outcomes.starts[201] < 700


def test_a_cap_does_not_starve_a_job_that_needs_another_allocation():
    big = Task("big", 100, 200, mem_mb=250_000, needs=(300,), priority=1, gpus=4)
    tasks = [*[Task("small", 100, 200, gpus=1)] * 300, Task("gate", 50, local=True, gpus=0), big]
    assert run(tasks, jobs=4, max_allocations=1).wall < 9000
    assert run(tasks, max_gpus=4).starts[301] < 500


@pytest.mark.parametrize("settings", [{"max_gpus": 6}, {"max_allocations": 2}])
def test_caps_hold_at_every_moment(settings):
    outcomes = run(scenes.distinct_memory(100), {"nodes": 8, "max_time": HOUR}, **settings)
    changes = sorted(
        (at, sign * (booking.size.gpus if "max_gpus" in settings else 1))
        for booking in outcomes.started
        for at, sign in ((booking.started, 1), (booking.ended, -1))
    )
    assert max(itertools.accumulate(change for _, change in changes)) == next(iter(settings.values()))


def with_a_busy_node_of(gpus, **cluster):
    cluster = VirtualCluster(Clock(), nodes=4, gpus=8, **cluster)
    (kind,) = cluster.partition.nodes
    other = replace(kind, names=frozenset({"busy"}), gpus=(("a100", gpus),))
    cluster.partition = replace(cluster.partition, nodes=(kind, other))
    return cluster


def test_the_gpu_cap_counts_all_that_a_whole_node_brings():
    outcomes = Packed([Task("work", 600, 900)] * 32, with_a_busy_node_of(4, whole_nodes=True), 100, max_gpus=8).run()
    assert [booking.size.gpus for booking in outcomes.bookings] == [8]


def test_one_small_node_does_not_make_every_allocation_small():
    assert len(Packed([Task("work", 600, 900)] * 32, with_a_busy_node_of(1), 100).run().bookings) == 4


def test_under_a_cap_an_allocation_is_exchanged_for_one_of_the_right_width():
    fan_out = [Task("first", 600, 900)] + [Task("sweep", HOUR, 2 * HOUR, needs=(0,))] * 32
    assert run(fan_out, max_allocations=1).wall < 10 * HOUR
    fan_in = [Task("sweep", 600, 900)] * 4 + [Task("final", 10 * HOUR, 12 * HOUR, needs=(0, 1, 2, 3))]
    outcomes = run(fan_in, max_allocations=1)
    assert outcomes.held < 1.05 * outcomes.used


def test_a_job_that_may_not_be_rerun_gets_its_whole_runtime():
    tasks = [Task("work", 600, 4 * HOUR)] * 8 + [Task("work", 3.9 * HOUR, 4 * HOUR)] * 8
    assert len(run(tasks, {"max_time": 4 * HOUR}, max_reruns=0).bookings) == 4


def test_a_job_of_unknown_length_does_not_pin_the_allocation_of_a_long_sweep():
    outcomes = run([Task("sweep", 600)] * 8 + [Task("final", 10 * HOUR, needs=tuple(range(8)))], {"queue_wait": 600})
    assert outcomes.held < 1.05 * outcomes.used


def test_jobs_that_fill_a_nodes_memory_do_not_hold_its_other_gpus():
    hungry = Task("hungry", HOUR, 2 * HOUR, mem_mb=200_000, needs=tuple(range(8)))
    outcomes = run([Task("small", 600, 900, mem_mb=1000)] * 8 + [hungry] * 16)
    assert outcomes.held < 1.05 * outcomes.used


def test_by_default_it_is_as_wide_as_one_allocation_per_job():
    tasks = [Task("work", HOUR, 2 * HOUR)] * 400
    assert run(tasks, {"nodes": 100, "queue_wait": 30}).wall < HOUR + 300


def test_jobs_that_become_ready_one_by_one_still_share_allocations():
    inputs = [Task("prepare", 100 + index, 200, gpus=0) for index in range(8)]
    outcomes = run(inputs + [Task("train", 600, 900, needs=(index,)) for index in range(8)])
    assert len(gpu_bookings(outcomes)) == 2


def test_single_free_gpus_are_used_within_a_minute():
    cluster = VirtualCluster(Clock(), nodes=4)
    for _ in range(4):
        cluster.add_other_user(Size(3, 3, 1000), HOUR, HOUR)
    outcomes = Packed([Task("work", 100, 120)] * 40, cluster, 100).run()
    assert sorted(outcomes.starts.values())[3] < 60
    assert outcomes.wall < 1200


@pytest.mark.parametrize("seed", range(3))
def test_on_a_crowded_cluster_it_is_not_later_than_one_allocation_per_job(seed):
    tasks = [Task("work", 600, 1200)] * 100
    packed, plain = (
        executor(tasks, scenes.crowd(VirtualCluster(Clock(), 16, 4, queue_wait=10), 44, seed), 64).run()
        for executor in (Packed, OnePerJob)
    )
    assert packed.wall <= 1.1 * plain.wall


def test_mixed_widths_and_runtimes_stay_near_the_bound():
    tasks, cluster = scenes.mixed(400), {"nodes": 8, "gpus": 8, "queue_wait": 120}
    outcomes = run(tasks, cluster)
    assert outcomes.wall <= 1.15 * lower_bound(tasks, VirtualCluster(Clock(), **cluster))
    assert outcomes.held <= 1.15 * outcomes.used


def test_at_rest_the_scheduler_is_asked_twice_a_minute():
    assert run([Task("work", 10 * HOUR, DAY)] * 8).queries <= 10 * 120 + 5
