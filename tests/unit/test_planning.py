"""Fitting a request to a cluster, and placing the shape in a ledger."""

import math
from dataclasses import fields
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from snakemake_gpu_executor.fit.candidates import fit
from snakemake_gpu_executor.fit.shape import WORKER_MB
from snakemake_gpu_executor.model.cluster import NodeType, Partition, Size
from snakemake_gpu_executor.model.config import PlannerConfig
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.ledger import Ledger, capped
from snakemake_gpu_executor.model.limits import Limits, Scope, ScopedLimits
from snakemake_gpu_executor.model.request import Request, SubmitOptions
from snakemake_gpu_executor.model.scheduling import GrantedNode
from snakemake_gpu_executor.model.shapes import round_up
from snakemake_gpu_executor.schedulers.embedded import as_partition

NODE = Size(8, 32, 128000)
NODE_TYPE = NodeType(frozenset({"a", "b", "c"}), NODE.cpus, NODE.mem_mb, (("a100", NODE.gpus),))
seeded = settings(derandomize=True, deadline=None, database=None)


def shape_of(config=None, partition=None, **request):
    return fit(Request(**request), [partition or Partition("p", (NODE_TYPE,))], config or PlannerConfig())[0].shape


requests = st.one_of(
    st.builds(dict, gpus=st.integers(0, 8), cpus_per_task=st.integers(1, 12), mem_mb=st.integers(1, 90000)),
    st.builds(dict, gpus=st.integers(2, 16), tasks=st.just(2), nodes=st.just(2), mem_mb=st.just(500)),
    st.builds(
        dict, gpus=st.just(1), fraction=st.sampled_from([Fraction(1, n) for n in (2, 3, 4)]), mem_mb=st.just(500)
    ),
)


@settings(seeded, max_examples=200)
@given(st.lists(st.one_of(requests, st.integers(0, 50)), max_size=40))
def test_a_ledger_never_overbooks_and_refuses_only_what_does_not_fit(events):
    ledger, running = Ledger(GrantedNode(name, NODE) for name in "ab"), []
    for event in events:
        if isinstance(event, int):
            if running:
                ledger.give_back(*running.pop(event % len(running)))
            continue
        shape = shape_of(**event)
        free = dict.fromkeys("ab", NODE)
        for share in {share for share, _ in running}:
            assert sum(s.fraction or 1 for held, s in running if held is share) <= 1
            for node, part in zip(share.nodes, share.shape.parts, strict=True):
                free[node.name] = free[node.name].minus(part)
        assert all(min(size) >= 0 for size in free.values())
        fits = any(all(free[n].holds(p) for n, p in zip(order, shape.parts, strict=False)) for order in ("ab", "ba"))
        if share := ledger.find(shape, SubmitOptions()):
            assert fits or share.occupants
            ledger.take(share, shape)
            running.append((share, shape))
        else:
            assert not fits


def test_unlike_fractions_fill_one_gpu_before_the_next():
    ledger = Ledger([GrantedNode("a", NODE)])
    for part in (4, 2, 4, 4):
        shape = shape_of(gpus=1, fraction=Fraction(1, part))
        ledger.take(ledger.find(shape, SubmitOptions()), shape)
    assert [len(share.occupants) for share in ledger.shared] == [3, 1]


@seeded
@given(st.integers(1, 10**7))
def test_buckets_waste_less_than_a_quarter(amount):
    assert amount <= round_up(amount, 4) <= 1.25 * amount


def test_memory_has_room_for_the_worker_unless_that_costs_a_neighbour():
    assert shape_of(gpus=1, mem_mb=5).largest.mem_mb >= 5 + WORKER_MB
    assert shape_of(gpus=1, mem_mb=8000).largest.mem_mb < 1.05 * 8000
    assert shape_of(gpus=1, mem_mb=16000).largest.mem_mb == 16000
    assert shape_of(gpus=1, mem_mb=128000).largest.mem_mb == 128000
    assert shape_of(cpus_per_task=4, mem_mb=1, mem_mb_per_cpu=4000).largest.mem_mb == 16000


def test_undeclared_memory_is_the_sites_default_or_a_fair_part():
    assert shape_of(gpus=2).largest.mem_mb == 32000
    assert (
        18000
        < shape_of(gpus=2, partition=Partition("p", (NODE_TYPE,), default_mem_per_gpu=9000)).largest.mem_mb
        < 22000
    )


def test_a_job_gets_the_fewest_nodes_that_hold_it():
    assert [part.gpus for part in shape_of(gpus=8, tasks=4).parts] == [8]
    assert [part.gpus for part in shape_of(gpus=11, tasks=4).parts] == [6, 5]
    assert [part.gpus for part in shape_of(gpus=15, gpus_per_task=5, tasks=3).parts] == [5, 5, 5]
    assert [part.cpus for part in shape_of(tasks=4, cpus_per_task=10).parts] == [20, 20]


@pytest.mark.parametrize(
    ("request_", "config", "message"),
    [
        ({"gpus": 9}, {}, "one task cannot span nodes"),
        ({"gpus": 1, "cpus_per_gpu": 40}, {}, "cpus_per_gpu=40 needs 40 CPUs"),
        ({"tasks": 4, "nodes": 4}, {}, "nodes=4 is more than the 3"),
        ({"gpus": 4}, {"max_gpus": 2}, "--gpu-max-gpus 2"),
        ({"gpus": 4}, {"gpus_per_node": 2}, "--gpu-gpus-per-node is 2"),
        ({"gpus": 1}, {"gpus_per_node": 9}, "more than the 8 that a node has"),
        ({"gpus": 1}, {"nodes": 2, "gpus_per_node": 4, "max_gpus": 6}, "smallest allocation"),
        ({"gpus": 1, "runtime": 7200}, {"walltime": 60}, "above --gpu-walltime"),
        ({"options": SubmitOptions(constraint="fast")}, {}, "No node has constraint='fast'"),
        ({"cpus_per_task": 4, "mem_mb_per_cpu": 10**6}, {}, "mem_mb_per_cpu=1000000 needs 4000000 MB"),
    ],
)
def test_a_job_that_would_pend_for_ever_is_refused(request_, config, message):
    with pytest.raises(GpuError, match=message):
        shape_of(PlannerConfig(**config), **request_)


def test_limits_are_listed_by_their_source():
    sources = (
        ScopedLimits(Scope.QOS, "normal", Limits(user=(8, math.inf, math.inf))),
        ScopedLimits(Scope.PARTITION, "gpu", Limits()),
        ScopedLimits(Scope.ACCOUNT, "lab", Limits(seconds=7200, running_jobs=4)),
    )
    assert list(Limits(sources=sources).in_words_by_source()) == [
        "QOS normal: 8 GPUs at once",
        "account lab: 2 h for each job, 4 running jobs",
    ]


def test_a_job_that_may_run_under_either_of_two_limits_gets_the_looser_of_every_figure():
    def all_at(value):
        figures = [field for field in fields(Limits) if field.compare]
        return {field.name: (value,) * 3 if isinstance(field.default, tuple) else value for field in figures}

    either = Limits(**all_at(1)).or_else(Limits(**all_at(2)))
    assert either == Limits(**all_at(2) | {"least": (1, 1, 1)})


# The user's caps in an allocation that already exists.

GRANTED = [GrantedNode(name, Size(4, 32, 64000)) for name in "abc"]


def fit_in_place(granted, caps, **request):
    return fit(Request(**request), [as_partition(granted)], PlannerConfig(**caps).in_place())[0]


def test_an_existing_allocation_keeps_the_caps_and_drops_what_describes_new_ones():
    config = PlannerConfig(max_jobs=5, max_gpus=2, max_cpus=8, nodes=3, walltime=60).in_place()
    assert config == PlannerConfig(max_jobs=5, max_gpus=2, max_cpus=8, is_single_allocation=True)


@pytest.mark.parametrize(
    ("max_gpus", "max_cpus", "kept"),
    [
        (None, None, {"a": (4, 32), "b": (4, 32), "c": (4, 32)}),
        (2, None, {"a": (2, 32), "b": (0, 32), "c": (0, 32)}),
        (2, 8, {"a": (2, 8)}),
        (2, 40, {"a": (2, 32), "b": (0, 8)}),
        (6, 24, {"a": (4, 16), "b": (2, 8)}),
        (None, 24, {"a": (4, 8), "b": (4, 8), "c": (4, 8)}),
        (None, 3, {"a": (4, 3)}),
    ],
)
def test_caps_keep_gpus_on_few_nodes_and_cpus_beside_them(max_gpus, max_cpus, kept):
    nodes = capped(GRANTED, max_gpus, max_cpus)
    assert {node.name: (node.size.gpus, node.size.cpus) for node in nodes} == kept


@pytest.mark.parametrize(
    ("request_", "caps", "message"),
    [
        ({"gpus": 3}, {"max_gpus": 2}, "gpus=3 is more than --gpu-max-gpus 2"),
        ({"cpus_per_task": 9}, {"max_gpus": 2, "max_cpus": 8}, "raise --gpu-max-cpus"),
        ({"tasks": 3, "cpus_per_task": 20}, {"max_cpus": 48}, "because of --gpu-max-cpus 48"),
        ({"gpus": 2, "tasks": 2, "nodes": 2}, {"max_gpus": 2}, "because of --gpu-max-gpus 2"),
    ],
)
def test_a_job_beyond_the_caps_is_refused_in_an_existing_allocation(request_, caps, message):
    fit_in_place(GRANTED, {}, **request_)
    with pytest.raises(GpuError, match=message):
        fit_in_place(GRANTED, caps, **request_)


def test_caps_do_not_change_a_job_that_fits_under_them():
    assert fit_in_place(GRANTED, {"max_gpus": 2, "max_cpus": 8}, gpus=1) == fit_in_place(GRANTED, {}, gpus=1)


def test_under_a_cap_on_cpus_fewer_jobs_share_a_gpu():
    request = {"gpus": 1, "fraction": Fraction(1, 4), "cpus_per_task": 2}
    assert fit_in_place(GRANTED, {"max_gpus": 1, "max_cpus": 4}, **request).shape.seats == 2


node_sizes = st.builds(Size, st.sampled_from([0, 2, 8]), st.sampled_from([2, 12, 32]), st.just(128000))


@settings(seeded, max_examples=300)
@given(
    st.lists(node_sizes, min_size=1, max_size=4),
    st.none() | st.integers(1, 20),
    st.none() | st.integers(1, 80),
    requests,
)
def test_a_job_that_fitting_accepts_can_be_placed_on_the_trimmed_nodes(sizes, max_gpus, max_cpus, request_):
    granted = [GrantedNode(name, size) for name, size in zip("dbca", sizes, strict=False)]
    trimmed = capped(granted, max_gpus, max_cpus)
    ledger = Ledger(trimmed)
    assert ledger.gpus <= (max_gpus or math.inf)
    assert ledger.cpus == min(max_cpus or math.inf, Ledger(granted).cpus)
    assert capped(granted[::-1], max_gpus, max_cpus) == trimmed[::-1]
    assert capped(trimmed, max_gpus, max_cpus) == trimmed
    try:
        nodeset, shape = fit_in_place(granted, {"max_gpus": max_gpus, "max_cpus": max_cpus}, **request_)
    except GpuError:
        return
    assert ledger.find(shape, nodeset.options)
