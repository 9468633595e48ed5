"""The planner against the baseline, one allocation for each job, and the width that follows from the facts."""

import itertools
import json
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import planners, scenes
from benchmarks.simulate import after_one_run, history_of, trace_of
from benchmarks.simulator import EXIT, Packed
from snakemake_gpu_executor.model.billing import Billing
from snakemake_gpu_executor.model.job import Job, JobSpec, job_class_of
from snakemake_gpu_executor.model.request import Request
from snakemake_gpu_executor.model.results import Retries
from snakemake_gpu_executor.planner import milp
from snakemake_gpu_executor.planner import plan as planner
from snakemake_gpu_executor.planner.estimates import Duration, Evidence
from snakemake_gpu_executor.pool.actions import StartAction
from snakemake_gpu_executor.pool.runtimes import RuntimeStats
from snakemake_gpu_executor.store.history import History
from tests.harness import ROOT
from tests.unit.scripted import Scripted
from tests.unit.virtual import DAY, HOUR, Task, plain, run, small_site, starts, widths

TRAININGS = scenes.train(Random(0))
ROOMY = {"nodes": 32, "queue_wait": 30}


@pytest.mark.parametrize("site", [ROOMY, {"queue_wait": 30}, ROOMY | {"max_gpus": 6}], ids=["idle", "small", "capped"])
@pytest.mark.parametrize("tasks", [TRAININGS, scenes.sweep(Random(0))[:40]], ids=["train", "sweep"])
def test_long_uneven_jobs_are_no_slower_or_dearer_and_none_is_cut_off(tasks, site):
    trace = run(tasks, site)
    assert trace.wall <= 1.01 * plain(tasks, site).wall
    assert trace.billed <= 1.01 * trace.used
    assert (set(widths(trace)), trace.cut_off) == ({1}, 0)


def test_an_earlier_jobs_request_is_never_behind_a_later_ones():
    draw = Random(0)
    tasks = [Task("train", draw.uniform(HOUR, 6 * HOUR), 12 * HOUR, 2) for _ in range(16)]
    tasks += [Task("score", draw.uniform(120, 900), 2 * HOUR, 1, (index % 16,)) for index in range(48)]
    site = {"nodes": 3, "queue_wait": 120}
    assert run(tasks, site).wall <= 1.01 * plain(tasks, site).wall


def test_short_jobs_share_wide_allocations():
    assert widths(run([Task("work", 10, 120)] * 32)) == [4, 4]


def test_no_third_request_is_made_for_two_nodes_when_one_is_a_moment_late():
    site = Scripted().add_jobs(32, runtime=120).wait(0.4)
    site.start(2)
    assert len(site.wait(0.5).accepted) == 2


@pytest.mark.parametrize("runtime", [None, HOUR])
@pytest.mark.parametrize(
    "requests",
    [
        [{"gpus": 5, "tasks": 2}, {"gpus": 1}, {"gpus": 1}, {"gpus": 1}],
        [{"gpus": 3}, {"gpus": 3}, {"gpus": 1}, {"gpus": 1}],
        [{"gpus": 2, "tasks": 2, "nodes": 2}, {"gpus": 2}, {"gpus": 2}, {"gpus": 1}, {"gpus": 1}],
    ],
    ids=["uneven", "two wide", "one on both nodes"],
)
def test_jobs_that_fit_two_nodes_together_start_together_in_whatever_order_they_came(requests, runtime):
    for order in itertools.permutations(requests):
        site = Scripted(nodes=2, gpus_per_node=4, max_allocations=1).add([job | {"runtime": runtime} for job in order])
        site.start(1)
        assert len(site.done(StartAction)) == len(requests), order


@pytest.mark.parametrize("earlier", [[120] * 8, [1200] * 8], ids=["a trial run", "the same lengths"])
def test_an_earlier_run_alone_widens_no_allocation(earlier):
    tasks = [Task("work", 1200, DAY)] * 8
    assert widths(run(tasks, history=history_of(tasks, earlier, small_site()))) == [1] * 8


def test_whole_nodes_are_asked_for_at_once_and_filled():
    trace = run([Task("work", HOUR, DAY)] * 30, ROOMY | {"whole_nodes": True})
    assert len(trace.bookings) == 8
    assert max(starts(trace).values()) < 60


def test_on_whole_nodes_an_earlier_run_puts_like_jobs_together():
    site = ROOMY | {"whole_nodes": True}
    first, second = run(TRAININGS, site), run(TRAININGS, site, history=after_one_run(TRAININGS, small_site(**site)))
    assert second.billed < 1.2 * second.used < first.billed
    assert second.wall < 1.05 * first.wall


@pytest.mark.parametrize(
    "scene", ["few10/cap4", "few10/cap8", "earlystop/cap20", "earlystop/20jobs", "train/4jobs", "fold/4jobs"]
)
def test_under_a_limit_on_jobs_it_pays_no_more_than_it_saves(scene):
    workflow, where = scene.split("/")
    tasks = scenes.WORKFLOWS[workflow](Random(0))
    site = ROOMY | scenes.SITES[where]
    ours, baseline = run(tasks, site, jobs=100), plain(tasks, site, jobs=100)
    sooner = 1 - ours.wall / baseline.wall
    assert sooner > (0.4 if where == "4jobs" else -0.01)
    assert ours.billed / baseline.billed - 1 <= sooner + 0.01


def test_under_a_limit_on_jobs_a_few_jobs_of_unknown_length_start_one_job_wide():
    trace = run([Task("work", HOUR, DAY)] * 6, ROOMY | {"max_jobs": 4})
    assert widths(trace)[:4] == [1] * 4


def test_a_users_cap_on_allocations_is_a_limit_like_the_sites():
    tasks = scenes.few(Random(0), 10)
    trace = run(tasks, ROOMY, max_allocations=8)
    assert trace.billed < 1.01 * trace.used


def test_the_largest_input_goes_first_even_if_it_is_handed_over_last():
    gates = [Task("gate", 0.01 * index, gpus=0, local=True) for index in range(6)]
    jobs = [Task("fold", 600, DAY, needs=(index,), input_bytes=1000 + 100 * index) for index in range(6)]
    trace = run(gates + jobs, {"nodes": 1, "gpus": 1, "queue_wait": 30})
    assert [run.task for run in trace.runs] == [11, 10, 9, 8, 7, 6]


def record(stats, job_class, seconds):
    stats.record(Job(JobSpec("1.1", job_class, Request()), job_class, Retries(), 0, 0), seconds, [], 0)


@pytest.mark.parametrize(
    ("seconds", "expected"), [(lambda size: size / 10, 6400), (lambda _: 500, 500)], ids=["by size", "alike"]
)
def test_input_sizes_inform_the_estimates_where_they_fit(seconds, expected):
    stats = RuntimeStats({})
    for size in (1024, 2048, 4096, 8192) * 5:
        record(stats, job_class_of("fold", runtime=DAY, input_bytes=size), seconds(size))
    large = job_class_of("fold", runtime=DAY, input_bytes=65536)
    assert stats.estimate([], 0).observed[large].median == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize(
    ("took", "expected"), [([100, 400, 1600, 6400], 3200), ([900] * 4, 900)], ids=["agrees", "differs"]
)
def test_a_jobs_earlier_runtime_counts_as_observed_only_where_this_run_agrees(took, expected):
    stats = RuntimeStats({})
    stats.recall("work", [(100, DAY), (6400, DAY)])
    job = job_class_of("work", runtime=DAY, remembered=3200)
    before = stats.estimate([], 0)
    assert before.observed[job].is_guess
    assert before.expected[job].median == pytest.approx(3200, rel=0.1)
    for remembered, seconds in zip([100, 400, 1600, 6400], took, strict=True):
        record(stats, job_class_of("work", runtime=DAY, remembered=remembered), seconds)
    assert stats.estimate([], 0).observed[job].median == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("billed_mem_mb", [128_000, None], ids=["published", "unpublished"])
def test_light_jobs_do_not_follow_in_a_heavy_allocation(billed_mem_mb):
    tasks = scenes.hungry(Random(0))
    trace = run(tasks, ROOMY | {"queue_wait": 1800, "billed_mem_mb": billed_mem_mb})
    assert all(run.booking.size.mem_mb <= 128_000 for run in trace.runs if tasks[run.task].rule == "train")


def test_light_jobs_do_follow_where_the_site_bills_no_memory():
    site = small_site(**ROOMY)
    site.partitions[0] = replace(site.partitions[0], billing=Billing(gpu=1))
    assert len(run(scenes.hungry(Random(0)), site).started) == 16


@pytest.mark.parametrize("runtime", [None, 60])
@pytest.mark.parametrize("seed", range(3))
def test_short_jobs_of_mixed_widths_end_near_their_lower_bound(runtime, seed):
    draw = Random(seed)
    tasks = [Task(f"width{gpus}", draw.uniform(4, 32), runtime, gpus) for gpus in draw.choices((1, 2, 4), k=36)]
    trace = run(tasks, {"nodes": 3})
    first_start = min(starts(trace).values())
    assert trace.wall - first_start < 1.25 * trace.used / 12


def test_a_chain_in_a_slow_queue_asks_for_no_allocation_for_each_link():
    tasks = [Task("link", 60, 600, needs=(index - 1,) * (index > 0)) for index in range(30)]
    site = {"queue_wait": 1800}
    assert len(run(tasks, site, history=after_one_run(tasks, small_site(**site))).bookings) <= 2


def test_without_reruns_planning_takes_no_more_reviews(monkeypatch):
    working = planner.decide
    reviews = Counter()
    for reruns in (3, 0):

        def counted(snapshot, reruns=reruns):
            reviews[reruns] += snapshot.review
            return working(snapshot)

        monkeypatch.setattr(planner, "decide", counted)
        run(scenes.fold(Random(0)), ROOMY | {"max_jobs": 4}, jobs=100, max_reruns=reruns)
    assert reviews[0] < 3 * reviews[3]


def test_on_whole_nodes_short_jobs_follow_each_other_beside_one_known_to_be_long():
    tasks = [Task("work", 5 * HOUR, 8 * HOUR)] + [Task("work", HOUR, 8 * HOUR)] * 9
    site = ROOMY | {"whole_nodes": True}
    trace = run(tasks, site, history=after_one_run(tasks, small_site(**site)))
    assert len(trace.started) == 1
    assert trace.wall < 1.01 * plain(tasks, site).wall


@pytest.mark.parametrize(
    ("first_took", "others_took"), [(HOUR / 2, HOUR), (5 * HOUR, 5 * HOUR)], ids=["ends early", "overruns"]
)
def test_on_whole_nodes_no_job_goes_on_waiting_once_the_earlier_run_is_refuted(first_took, others_took):
    site = ROOMY | {"whole_nodes": True}
    tasks = [Task("work", seconds, 8 * HOUR) for seconds in [first_took] + [others_took] * 9]
    history = history_of(tasks, [7 * HOUR] + [HOUR] * 9, small_site(**site))
    trace = run(tasks, site, history=history)
    refuted_after = min(first_took, 2 * HOUR)
    assert max(run.start for run in trace.runs) - trace.began < refuted_after + HOUR / 4


@pytest.mark.parametrize("is_second_run", [False, True], ids=["first run", "second run"])
@pytest.mark.parametrize("workflow", ["staggered", "branches"])
def test_on_whole_nodes_no_job_waits_for_a_share_if_that_delays_the_end(workflow, is_second_run):
    tasks = scenes.WORKFLOWS[workflow](Random(6))
    site = ROOMY | {"whole_nodes": True}
    history = after_one_run(tasks, small_site(**site)) if is_second_run else None
    assert run(tasks, site, history=history).wall < 1.05 * plain(tasks, site).wall


def test_on_whole_nodes_no_job_waits_for_a_share_while_the_jobs_flag_withholds_others():
    tasks = [Task("work", seconds, 8 * HOUR) for seconds in [5 * HOUR] + [HOUR] * 7 + [4 * HOUR] * 4]
    site = ROOMY | {"whole_nodes": True}
    trace = run(tasks, site, jobs=8, history=after_one_run(tasks, small_site(**site)))
    assert trace.wall < 1.05 * plain(tasks, site, jobs=8).wall


def test_preferring_cost_keeps_the_bill_under_a_limit_on_jobs():
    trace = run(TRAININGS, ROOMY | {"max_jobs": 4}, prefer="cost")
    assert trace.billed <= 1.03 * trace.used


def test_time_holds_gpus_across_a_pause_that_balanced_does_not():
    tasks = [Task("first", HOUR, DAY), Task("pause", 900, 1000, 0, (0,), local=True), Task("last", HOUR, DAY, 1, (1,))]
    site, traces = {"queue_wait": 1800}, {}
    for prefer in ("balanced", "time"):
        traces[prefer] = run(tasks, site, history=after_one_run(tasks, small_site(**site)), prefer=prefer)
    assert [len({run.booking for run in trace.runs}) for trace in traces.values()] == [2, 1]
    assert traces["balanced"].billed < 1.05 * traces["balanced"].used


@pytest.mark.parametrize("queue_wait", [0, 30])
def test_empty_gpus_do_not_wait_for_a_job_that_needs_none(queue_wait):
    tasks = [Task("embed", 60, 300)] * 4
    tasks += [Task("fit", 20, 5400, 2, (index,)) for index in range(4)]
    tasks += [Task("score", 2, 120, 0, (4 + index,)) for index in range(4)]
    site = {"nodes": 8, "queue_wait": queue_wait}
    trace = run(tasks, site, history=after_one_run(tasks, small_site(**site)))
    assert trace.billed <= 1.1 * plain(tasks, site).billed
    assert trace.wall <= plain(tasks, site).wall


def test_in_a_slow_queue_it_asks_ahead_of_need():
    tasks = [Task("prepare", 2 * HOUR, 3 * HOUR, 0), Task("train", HOUR, 2 * HOUR, 1, (0,))]
    site = {"queue_wait": 1800}
    run(tasks, site, history=(memory := History()))
    trace = run(tasks, site, history=memory)
    assert trace.wall < plain(tasks, site).wall - 900
    assert trace.billed < 1.1 * trace.used


@pytest.mark.parametrize("seconds", [60, 240, 600])
def test_asking_ahead_allows_for_the_queue_wait_of_the_jobs_before(seconds):
    tasks = [Task("embed", seconds, HOUR)] * 4
    tasks += [Task("fit", 20, HOUR, 2, (index,)) for index in range(4)]
    site = {"nodes": 8, "queue_wait": 1800}
    run(tasks, site, history=(memory := History()))
    trace = run(tasks, site, history=memory)
    assert trace.wall < plain(tasks, site).wall - 1500
    assert trace.billed < 1.1 * plain(tasks, site).billed


def test_only_the_large_job_gets_much_memory():
    tasks = [Task("fold", HOUR, DAY, mem_mb=80_000 if index == 5 else 10_000) for index in range(12)]
    assert sum(booking.size.mem_mb for booking in run(tasks, ROOMY).bookings) < 1.05 * 190_000


def test_a_gpu_allocation_is_not_enlarged_for_cpu_jobs():
    trace = run(scenes.chains(Random(0))[:32], ROOMY)
    assert {booking.size for booking in trace.with_gpus} == {(1, 8, 30920)}
    assert trace.billed < 1.01 * trace.used


def test_with_one_gpu_free_the_request_is_no_longer_than_the_work_justifies():
    site = small_site(nodes=1)
    site.add_other_user(3, DAY - 60, DAY)
    assert run([Task("work", 1800, 4 * HOUR)] * 8, site).started[0].walltime <= 8 * HOUR


def test_wide_requests_give_way_to_narrow_ones_when_only_single_gpus_are_free():
    site = small_site()
    for _ in range(2):
        site.add_other_user(3, HOUR, HOUR)
    assert run([Task("work", 10, 120)] * 8, site).wall < 120


def test_narrow_jobs_do_not_wait_for_a_wide_request_that_others_keep_out():
    site = small_site(nodes=1)
    site.add_other_user(1, HOUR, HOUR)
    assert starts(run([Task("wide", 60, 600, 4)] + [Task("narrow", 10, 60)] * 3, site))[3] < 60


def test_with_one_allocation_allowed_it_is_as_wide_as_the_work():
    assert widths(run([Task("work", 10, 120)] * 8, max_allocations=1)) == [4]


def test_a_pending_request_keeps_its_place():
    site = small_site(nodes=1)
    site.add_other_user(1, 10 * HOUR, DAY)
    trace = run([Task("wide", HOUR, 2 * HOUR, 4)] + [Task("narrow", 600, 900)] * 9, site)
    assert [booking.submitted for booking in trace.bookings if booking.size.gpus == 4] == [pytest.approx(0, abs=1)]


@pytest.mark.parametrize("caps", [{}, {"max_gpus": 3}])
def test_when_the_planner_fails_running_jobs_go_on_and_the_rest_get_an_allocation_each(monkeypatch, caps):
    executor, working = Packed([Task("work", 20, 60)] * 24, small_site(), 100, **caps), planner.decide
    monkeypatch.setattr(planner, "decide", lambda snapshot: 1 / 0 if executor.trace.runs else working(snapshot))
    trace = executor.run()
    assert (len(trace.runs), trace.cut_off) == (24, 0)
    assert len({run.booking for run in trace.runs[-12:]}) == 12
    (notice,) = (text for text in executor.notices if "planner failed" in text)
    assert "ZeroDivisionError" in notice


tasks_of = st.builds(
    Task,
    st.sampled_from("abc"),
    st.sampled_from([5, 300, 3000]),
    st.sampled_from([None, 3100, HOUR]),
    st.sampled_from([0, 1, 1, 2, 4]),
    st.lists(st.integers(0, 5), max_size=2).map(tuple),
    cpus=st.sampled_from([1, 4]),
    priority=st.sampled_from([0, 0, 5]),
)


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(
    st.lists(tasks_of, min_size=1, max_size=7),
    st.sampled_from([{}, {"max_gpus": 4}, {"max_allocations": 1}, {"max_pending": 1}]),
    st.sampled_from(["balanced", "time", "cost"]),
    st.booleans(),
)
def test_any_small_workflow_ends_within_its_caps_and_without_endless_requests(tasks, caps, prefer, whole_nodes):
    tasks = [replace(task, needs=tuple({n for n in task.needs if n < index})) for index, task in enumerate(tasks)]
    site = small_site(queue_wait=400, max_time=HOUR, whole_nodes=whole_nodes)
    if whole_nodes:
        del site.partitions[1]  # so that CPU jobs take GPU nodes
    trace = run(tasks, site, prefer=prefer, use_solver=False, **caps)
    assert len(trace.bookings) <= 8 * len(tasks)
    for_gpus = [booking for booking in trace.bookings if booking.size.gpus]
    for at in (booking.submitted for booking in for_gpus):
        live = [booking for booking in for_gpus if booking.submitted <= at < booking.ended - EXIT]
        counts = {"max_gpus": sum(booking.size.gpus for booking in live), "max_allocations": len(live)}
        counts["max_pending"] = sum(booking.started is None or booking.started > at for booking in live)
        assert all(counts[name] <= most for name, most in caps.items())


def test_cpu_jobs_on_whole_nodes_do_not_use_up_the_gpu_cap():
    site = small_site(whole_nodes=True)
    del site.partitions[1]
    assert len(run([Task("cpu", 60, 600, 0)], site, max_gpus=2).runs) == 1


def test_deciding_changes_nothing_and_gives_the_same_answer_twice(monkeypatch):
    working, checked = planner.decide, []

    def described(snapshot):
        held = [
            (vars(a) | {"ledger": [n.free for n in a.ledger.nodes], "jobs": [*a.jobs]}) for a in snapshot.allocations
        ]
        return held, {job_class: list(jobs) for job_class, jobs in snapshot.waiting.items()}, dict(snapshot.coming)

    def twice(snapshot):
        before, plan = described(snapshot), working(snapshot)
        checked.append(working(snapshot) == plan and described(snapshot) == before)
        return plan

    monkeypatch.setattr(planner, "decide", twice)
    run(scenes.mixed(Random(0), 20))
    assert len(checked) > 20
    assert all(checked)


def test_jobs_that_still_run_count_against_the_short_ones_that_ended_first():
    alone, among_many = (Duration(Evidence.of([60, 70, 80], ages), 1, 1, DAY) for ages in ([], [HOUR] * 27))
    assert alone.exceeds(HOUR) < 0.01
    assert among_many.exceeds(HOUR) > 0.9


def test_the_solver_mixes_classes_and_places_each_job_once():
    long, short = job_class_of("long"), job_class_of("short")
    costs = {(long,): 60, (short,) * 4: 80, (long, *(short,) * 3): 900}
    assert milp.mix(costs, Counter({long: 1, short: 7})) == ((long,), (short,) * 4, (short,) * 3)


@settings(derandomize=True, deadline=None, database=None, max_examples=25)
@given(st.lists(st.integers(1, 100), min_size=5, max_size=5), st.integers(1, 3), st.integers(1, 3))
def test_the_solver_finds_the_cheapest_mix_that_trying_all_would(prices, of_a, of_b):
    a, b = job_class_of("a"), job_class_of("b")
    columns = [(a,), (b,), (a, a), (a, b), (b, b, b)]
    costs, jobs = dict(zip(columns, prices, strict=True)), Counter({a: of_a, b: of_b})
    mixes = (mix for count in range(1, 7) for mix in itertools.combinations_with_replacement(columns, count))
    cheapest = min(sum(map(costs.get, mix)) for mix in mixes if Counter(k for c in mix for k in c) >= jobs)
    groups = milp.mix(costs, jobs)
    assert Counter(job_class for group in groups for job_class in group) == jobs
    assert sum(min(costs[c] for c in columns if Counter(c) >= Counter(group)) for group in groups) == cheapest


def test_a_long_job_among_short_ones_gets_an_allocation_to_itself_unless_the_solver_fails(monkeypatch):
    tasks = [Task("short", 10, 60)] * 14 + [Task("long", 90, 540)]
    assert sorted(widths(run(tasks))) == [1, 3, 4]
    monkeypatch.setattr(milp, "_solver", lambda *_: 1 / 0)
    trace = run(tasks)
    assert len(trace.runs) == 15
    assert sorted(widths(trace)) != [1, 3, 4]


def test_a_scene_file_gives_a_trace(tmp_path):
    site = {"nodes": 16, "gpus": 8, "queue_wait": 60, "other_users": 0, "whole_nodes": False, "max_jobs": None}
    task = {"rule": "fit", "seconds": 812.5, "runtime": 14400, "gpus": 1, "needs": []}
    scene = {"seed": 1, "jobs": 100, "site": site, "tasks": [task, task | {"rule": "sum", "gpus": 0, "needs": [0]}]}
    (tmp_path / "scene").write_text(json.dumps(scene))
    argv = [sys.executable, "-m", "benchmarks.simulate", "--scene", tmp_path / "scene", "--json"]
    trace = json.loads(subprocess.check_output(argv, cwd=ROOT))
    assert [allocation["gpus"] for allocation in trace["allocations"]] == [1, 0]
    for run_ in trace["runs"]:
        held = trace["allocations"][run_["allocation"]]
        assert 60 <= held["start"] < run_["start"] < run_["end"] <= held["end"]
        assert run_["end"] - run_["start"] == pytest.approx(812.5)


def test_a_scene_file_may_have_limits_an_earlier_run_sizes_and_billed_memory():
    task = {"rule": "fit", "seconds": 600, "runtime": 14400, "gpus": 1, "needs": [], "mem_mb": 64_000}
    scene = {"seed": 1, "jobs": 100, "site": {"max_gpus": 1, "billed_mem_mb": 32_000}, "published": {"user": 1}}
    scene["tasks"] = [task | {"input_bytes": size} for size in (1000, 3000, 2000)]

    def order(**more):
        trace = trace_of(scene | more, "balanced")
        assert {booking.size.mem_mb for booking in trace.bookings} == {64_000}
        return [run.task for run in trace.runs]

    assert order() == [1, 2, 0]
    assert order(earlier=[1000, 400, 700]) == [0, 2, 1]
    assert order(earlier=[1000, 400, 700], other_samples=True) == [1, 2, 0]
    assert order(earlier=[1000, 400, 700], earlier_input_bytes=[10, 10, 10]) == [1, 2, 0]


@pytest.mark.parametrize("name", planners.NAMES)
def test_each_planner_of_the_benchmark_runs_a_workflow(name):
    with planners.in_place(name):
        assert len(run(scenes.mixed(Random(0), 12), {"max_jobs": 2}).runs) == 12


def min_time_given(trace):
    return min(run.booking.started + run.booking.walltime - run.start for run in trace.runs)


@pytest.mark.parametrize("site", [{"max_jobs": 2}, {"whole_nodes": True}], ids=["few jobs", "whole nodes"])
def test_a_job_starts_only_with_the_time_that_it_declares(site):
    """The rule's first jobs are short, which says nothing of the later ones."""
    tasks = [Task("work", 600, 4 * HOUR)] * 60 + [Task("work", 3.9 * HOUR, 4 * HOUR, 1, tuple(range(60)))]
    trace = run(tasks, site | {"queue_wait": 900}, walltime=4.5 * HOUR)
    assert min_time_given(trace) >= 4 * HOUR
    assert trace.cut_off == 0


@pytest.mark.parametrize("runtime", [4 * HOUR, None], ids=["the limit", "none"])
def test_a_job_that_may_need_a_whole_allocation_gets_nine_tenths_of_one(runtime):
    trace = run([Task("work", 300, runtime)] * 60, {"max_jobs": 1, "queue_wait": 900}, walltime=4 * HOUR)
    assert min_time_given(trace) >= 0.9 * 4 * HOUR
    assert len(trace.started) <= 60 / 4
