from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from snakemake_gpu_executor.fit.candidates import fit
from snakemake_gpu_executor.fit.shape import WORKER_MB
from snakemake_gpu_executor.model.cluster import NodeType, Partition, Size
from snakemake_gpu_executor.model.config import PlannerConfig
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.ledger import Ledger
from snakemake_gpu_executor.model.request import Request, SubmitOptions
from snakemake_gpu_executor.model.scheduling import GrantedNode
from snakemake_gpu_executor.model.shapes import round_up

NODE = Size(8, 32, 128000)
KIND = NodeType(frozenset({"a", "b", "c"}), NODE.cpus, NODE.mem_mb, (("a100", NODE.gpus),))
seeded = settings(derandomize=True, deadline=None, database=None)


def shape_of(config=None, partition=None, **request):
    return fit(Request(**request), [partition or Partition("p", (KIND,))], config or PlannerConfig())[0].shape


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
        assert all(min(room) >= 0 for room in free.values())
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
    assert 18000 < shape_of(gpus=2, partition=Partition("p", (KIND,), default_mem_per_gpu=9000)).largest.mem_mb < 22000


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
    ],
)
def test_a_job_that_would_pend_for_ever_is_refused(request_, config, message):
    with pytest.raises(GpuError, match=message):
        shape_of(PlannerConfig(**config), **request_)
