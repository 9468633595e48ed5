"""The site's billing weights: how they are read, and that padding never raises the charge."""

from dataclasses import replace

import pytest

from snakemake_gpu_executor.fit.candidates import fit
from snakemake_gpu_executor.model.billing import Billing, Combination
from snakemake_gpu_executor.model.cluster import NodeType, Partition
from snakemake_gpu_executor.model.config import PlannerConfig
from snakemake_gpu_executor.model.request import Request
from snakemake_gpu_executor.schedulers.slurm.billing import billing_of

PARTITION = Partition("p", (NodeType(frozenset("ab"), 64, 1_000_000, (("a100", 8),)),))


@pytest.mark.parametrize(
    ("weights", "flags", "rate"),
    [
        ("CPU=10,Mem=0.5G,GRES/gpu=380", "", 760 + 80 + 32),
        ("cpu=1.0,mem=.25,gres/gpu=2", "MAX_TRES", 16384),
        ("CPU=1,Mem=0.25G,GRES/gpu=30", "CALCULATE_RUNNING,MAX_TRES", 60),
        ("CPU=1,Mem=0.25G,GRES/gpu=30", "MAX_TRES_GRES", 60 + 16),
        ("GRES/gpu=1,GRES/gpu:A100=4,GRES/gpu:h100=9,Node=3", "", 2 + 8 + 3),
        ("Mem=1024T,License/matlab=7,CPU=many", "", 64),
    ],
)
def test_two_gpus_with_8_cpus_and_64_gb(weights, flags, rate):
    assert billing_of(weights, flags, {"a100"}).rate((2, 8, 65536)) == pytest.approx(rate)


def test_a_partition_without_weights_has_no_billing():
    assert billing_of("", "MAX_TRES", {"a100"}) is None


def memory_asked(mem_mb, billing=None):
    request = Request(gpus=1, cpus_per_task=4, mem_mb=mem_mb)
    return fit(request, [replace(PARTITION, billing=billing)], PlannerConfig())[0].shape.largest.mem_mb


@pytest.mark.parametrize("combination", Combination)
@pytest.mark.parametrize("mem_mb", [1000, 15_900, 30_000, 32_000, 32_001, 100_000])
def test_padding_never_raises_the_charge(combination, mem_mb):
    billing = Billing(gpu=1, cpu=1 / 8, mem_mb=1 / 32_000, combination=combination)
    asked = memory_asked(mem_mb, billing)
    assert asked >= mem_mb
    assert billing.rate((1, 4, asked)) == pytest.approx(billing.rate((1, 4, mem_mb)))


def test_memory_that_costs_nothing_is_padded():
    assert memory_asked(9000, Billing(gpu=1, mem_mb=1 / 32_000, combination=Combination.LARGEST)) > 9200


@pytest.mark.parametrize("mem_mb", [62_000, 65_536])
def test_padding_stops_at_64_gb_where_no_weights_are_published(mem_mb):
    assert memory_asked(mem_mb) == 65_536
