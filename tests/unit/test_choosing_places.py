"""Which places fitting gives a job."""

import math
from dataclasses import replace

import pytest

from snakemake_gpu_executor.fit.candidates import survey
from snakemake_gpu_executor.model.billing import Billing
from snakemake_gpu_executor.model.cluster import Gres, NodeType, Partition, matching_models
from snakemake_gpu_executor.model.config import PlannerConfig
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.job import job_class_of
from snakemake_gpu_executor.model.limits import Limits, Scope, ScopedLimits, across
from snakemake_gpu_executor.resources.parse import parse_request
from snakemake_gpu_executor.schedulers.lsf.site import LsfQueue
from snakemake_gpu_executor.schedulers.slurm.dialect import SlurmDialect

HOUR, DAY = 3600, 86400


def partition(name, *models, features=(), disk_mb=0, **more):
    nodes = tuple(
        NodeType(frozenset([f"{name}-{model}"]), 32, 256000, ((model, 4),), 1, frozenset(features), disk_mb=disk_mb)
        for model in models
    )
    nodes = nodes or (NodeType(frozenset([name]), 32, 256000),)
    return Partition(name, nodes, **{"default": name == "main", "max_time": DAY, "default_mem_per_cpu": 8000} | more)


MAIN = partition("main", "a100")


def job(sites, settings=None, **resources):
    request = parse_request({"gpus": 1, "runtime": 60} | resources, 1, SlurmDialect())
    found = survey(request, sites, PlannerConfig(**settings or {}))
    return job_class_of("work", found.candidates, request.runtime, resumes=request.resumes)


def places(*arguments, **resources):
    return [place.nodeset.label for place in job(*arguments, **resources).places]


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (partition("twin", "a100"), ["main,twin"]),
        (partition("latest", "a100"), ["main,latest"]),
        (partition("mixed", "a100", "t4"), ["main", "mixed (a100)"]),
        (partition("quick", "a100", max_time=1.5 * HOUR), ["main", "quick"]),
        (partition("cheap", "a100", usage_factor=0.5), ["main", "cheap"]),
        (partition("other", "h100"), ["main"]),
        (partition("small", "a100", features=["a100-40gb"]), ["main"]),
        (partition("dear", "a100", usage_factor=2), ["main"]),
        (partition("whole", "a100", whole_nodes=True), ["main"]),
        (
            replace(
                MAIN, name="large", default=False, min_nodes=2, nodes=(replace(MAIN.nodes[0], names=frozenset("ab")),)
            ),
            ["main"],
        ),
        (partition("scavenge", "a100", preemptible=True), ["main"]),
        (partition("gpu_devel", "a100"), ["main"]),
        (partition("gputest", "a100"), ["main"]),
        (partition("dev-g", "a100"), ["main"]),
        (partition("theirs", "a100", restricted=True), ["main"]),
        (partition("barely", "a100", max_time=HOUR), ["main"]),
        (partition("none", "a100", limits=Limits(running_jobs=0)), ["main"]),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_with_no_setting_only_like_partitions_are_added(other, expected):
    assert places([other, MAIN]) == expected


def test_nameless_gpus_are_alike_only_on_the_same_nodes():
    main = partition("main", "")
    assert places([main, partition("other", "")]) == ["main"]
    assert places([main, replace(main, name="tier", default=False)]) == ["main,tier"]


def test_a_site_that_routes_requests_itself_gets_one_place():
    assert places([replace(MAIN, is_routed=True), partition("twin", "a100")]) == ["main"]


def test_a_further_place_gives_a_job_no_less_than_its_first():
    lean = partition("lean", "h100", default_mem_per_cpu=500, default_cpus_per_gpu=1)
    first, further = job([replace(MAIN, default_cpus_per_gpu=4), lean], {"all_partitions": True}).places
    assert further.shape == first.shape
    assert first.shape.largest.mem_mb >= 32000

    brief = partition("brief", "a100", default_time=HOUR)
    request = parse_request({"gpus": 1}, 1, SlurmDialect())
    found = survey(request, [MAIN, brief], PlannerConfig(partitions=("main", "brief")))
    assert [nodeset.partition for nodeset, _ in found.candidates] == ["main"]
    assert "Declare a runtime" in found.left_out["brief"]


def test_a_job_gets_more_time_on_cards_that_may_be_slower():
    sites = [MAIN, partition("old", "v100"), partition("new", "h100")]
    seconds = {place.nodeset.partition: place.stopped_after for place in job(sites, {"all_partitions": True}).places}
    assert seconds["main"] == seconds["new"] == HOUR
    assert seconds["old"] > 2 * HOUR


SITE = [MAIN, partition("new", "h100"), partition("debug", "a100"), partition("idle", "a100", preemptible=True)]


@pytest.mark.parametrize(
    ("settings", "resources", "expected"),
    [
        ({"all_partitions": True}, {}, ["main", "new"]),
        ({"all_partitions": True}, {"gpu_preemptible": 1}, ["main", "new", "idle"]),
        ({}, {"gpu_preemptible": "yes"}, ["main", "idle"]),
        ({"partitions": ("new", "idle", "debug")}, {}, ["new", "idle", "debug"]),
        ({"partitions": ("main",)}, {"gpu_preemptible": 1}, ["main"]),
        ({"all_partitions": True}, {"slurm_partition": "new, main"}, ["new,main"]),
        ({}, {"gpu_model": "H100, a100"}, ["new (h100)", "main (a100)"]),
        ({}, {"gpu_model": "[v100|A100]"}, ["main (a100)"]),
    ],
)
def test_what_is_named_is_used_in_its_order(settings, resources, expected):
    assert places(SITE, settings, **resources) == expected


def test_only_a_job_that_resumes_is_sliced_or_sent_where_it_is_preempted():
    sites = [replace(MAIN, max_time=6 * HOUR), partition("idle", "a100", preemptible=True)]
    with pytest.raises(GpuError, match=r"In partition idle: Jobs can be preempted there.*gpu_preemptible=1"):
        job(sites, runtime=600)
    resuming = job(sites, runtime=600, gpu_preemptible=1)
    assert [(place.limit, place.stopped_after) for place in resuming.places] == [(6 * HOUR, 36000), (36000, 36000)]
    with pytest.raises(GpuError, match="leaves little time for work"):
        job(sites[:1], runtime=600, gpu_preemptible=1, gpu_signal="USR1@240")
    with pytest.raises(GpuError, match="must run again"):
        job(sites, gpu_preemptible=1, gpu_reruns=0)


def test_no_job_moves_into_a_held_allocation_that_is_preemptible_or_has_other_cards():
    ordinary = job(SITE)
    main, new, idle = job(SITE, {"all_partitions": True}, gpu_preemptible=1).places
    assert [ordinary.may_run_in(place.nodeset, True) for place in (main, new, idle)] == [True, False, False]


@pytest.mark.parametrize(
    ("named", "expected"), [(("main",), "cpu"), (("main", "big"), "big"), (("big", "cpu"), "big,cpu")]
)
def test_a_cpu_job_is_not_drawn_into_gpu_partitions(named, expected):
    assert places([MAIN, partition("cpu"), partition("big")], {"partitions": named}, gpus=0) == [expected]
    assert places([MAIN], {"partitions": ("main",)}, gpus=0) == ["main"]


@pytest.mark.parametrize(
    ("wanted", "found"),
    [
        ("A100", ["a100", "a100_80gb", "nvidia_a100-sxm4"]),
        ("a10", ["a10"]),
        ("a100-80GB", ["a100_80gb"]),
        ("h100,a10", ["a10"]),
        ("a100_3g.20gb", ["a100_3g.20gb"]),
    ],
)
def test_a_model_finds_its_variants_and_never_a_slice(wanted, found):
    assert matching_models(wanted, ["a10", "a1000", "nvidia_a100-sxm4", "a100_80gb", "a100", "a100_3g.20gb"]) == found


def test_slices_go_to_a_size_that_they_hold_and_never_several_to_one_process():
    mixed = partition("main", "a100", "a100_1g.5gb", "a100_3g.20gb")
    assert places([mixed], gpus="8GB") == ["main (a100)", "main (a100_3g.20gb)"]
    assert places([mixed], gpu_mem_mb=8000) == places([mixed], gpus="auto") == ["main (a100)"]

    sliced = [partition("main", "a100_3g.20gb")]
    with pytest.raises(GpuError, match="several MIG slices"):
        job(sliced, gpus=2, slurm_partition="main")
    assert job(sliced, gpus=2, tasks=2).shape.gpus == job(sliced, gpus=2, gpu_model="a100_3g.20gb").shape.gpus == 2


def test_gpu_mem_mb_takes_whole_cards_that_are_large_enough():
    large = job([partition("main", "t4", "a100_80gb")], gpu_mem_mb=40000)
    assert (large.nodeset.node_names, large.shape.fraction) == ({"main-a100_80gb"}, None)
    with pytest.raises(GpuError, match="gpu_mem_mb asks for"):
        job([partition("main", "t4")], gpu_mem_mb=40000)


def test_disk_mb_picks_nodes_only_where_it_is_the_rules_own():
    sites = [partition("main", "a100", disk_mb=400_000), partition("roomy", "a100", disk_mb=2_000_000)]
    assert places(sites, disk_mb=900_000) == ["roomy"]
    # It is no reason for a partition that the job would not otherwise use.
    assert places([sites[0], partition("debug", "t4")], disk_mb=900_000) == ["main"]
    assert parse_request({"disk_mb": 900_000}, 1, SlurmDialect(), defaults=["disk_mb"]).disk_mb is None


def test_a_price_follows_the_weights_of_each_partition():
    sites = [replace(MAIN, billing=Billing(gpu=10)), partition("new", "h100", billing=Billing(gpu=25))]
    main, new = job(sites, {"all_partitions": True}).candidates
    assert new.price_over(main) == 2.5


def test_separate_caps_add_up_and_a_shared_one_does_not():
    def capped(**gpus):
        sources = [
            ScopedLimits(Scope.QOS, name, Limits(user=(most, math.inf, math.inf))) for name, most in gpus.items()
        ]
        return Limits(user=(min(gpus.values()), math.inf, math.inf), sources=tuple(sources))

    separate = across([capped(a=2), capped(b=3)])
    assert (separate.user[0], separate.job[0]) == (5, 2)
    assert across([capped(a=8, both=10), capped(b=8, both=10)]).user[0] == 10
    assert across([capped(both=10), capped(both=10), capped(own=4)]).user[0] == 14


@pytest.mark.parametrize(
    ("lines", "is_used"),
    [
        ("USERS: all", True),
        ("USERS: physics/", False),
        ("PREEMPTION = PREEMPTABLE[urgent]", False),
        ("SCHEDULING POLICIES:  FAIRSHARE  ONLY_INTERACTIVE", False),
        ("RUN_WINDOW:  19:00-7:00", False),
        ("STOP_COND: select[it < 1]", False),
        (" loadStop    -     -     2.5     -", False),
        (" loadStop    -     -     -     -", True),
        ("PRIO NICE STATUS\n 30 0 Closed:Active", False),
    ],
)
def test_lsf_queues_say_whether_they_are_open(lines, is_used):
    hosts = {"n1": NodeType(frozenset(), 16, 64000, (("", 4),), listed_model="A100")}
    queues = [LsfQueue("").partition(None, hosts, Limits()), LsfQueue(lines).partition("other", hosts, Limits())]
    assert places(queues) == ["the default queue", "other"][: 1 + is_used]


@pytest.mark.parametrize("gpus", ["30GB", "auto", "1/2", 1])
def test_a_list_keeps_the_memory_of_the_first_place(gpus):
    lean = partition("twin", "a100", default_mem_per_cpu=1000)
    assert job([MAIN, lean], gpus=gpus).shape.seat == job([MAIN], gpus=gpus).shape.seat


def test_every_place_asks_for_the_jobs_gres():
    sites = [replace(one, nodes=(replace(one.nodes[0], gres=(Gres("gpumem", 320_000),)),)) for one in SITE]
    found = job(sites, {"all_partitions": True}, gres="gpumem:30000").candidates
    assert [nodeset.options.gres_per_gpu for nodeset, _ in found] == [(("gpumem", 30000),)] * 2


def test_a_variant_of_the_named_model_must_be_no_dearer():
    assert places([MAIN, partition("big", "a100_80gb")], gpu_model="a100") == ["main (a100)", "big (a100_80gb)"]
    dear = [MAIN, partition("big", "a100_80gb", usage_factor=4)]
    assert places(dear, gpu_model="a100") == ["main (a100)"]
    assert places(dear, gpu_model="a100,a100_80gb") == ["main (a100)", "big (a100_80gb)"]


def test_the_site_may_route_each_rules_first_place_whatever_was_fitted_before():
    sites = [replace(MAIN, max_time=4 * HOUR), partition("week", "a100", max_time=7 * DAY)]
    assert not job(sites, runtime=60).candidates[-1].nodeset.options.any_partition
    assert job(sites, runtime=600).nodeset.options.any_partition


def test_a_cpu_job_leaves_the_named_gpu_partition_only_for_as_much_time_and_memory():
    lean = partition("cpu", default_mem_per_cpu=1000, default_time=HOUR)
    named = {"partitions": ("main",)}
    assert places([MAIN, lean], named, gpus=0, runtime=0) == ["main"]
    moved = job([MAIN, lean], named, gpus=0)
    assert (moved.nodeset.partition, moved.shape) == ("cpu", job([MAIN], named, gpus=0).shape)
