"""What the pool makes of the reason for which an allocation is pending. All times here are virtual."""

import pytest

from snakemake_gpu_executor.pool import actions
from snakemake_gpu_executor.schedulers.slurm import states
from tests.unit.scripted import Scripted


@pytest.mark.parametrize(("reason", "is_sample"), [("Priority", True), ("JobHeldAdmin", False)])
def test_the_time_on_hold_is_not_taken_for_a_queue_wait(reason, is_sample):
    site = Scripted().add_jobs(1)
    site.statuses[1] = states.status("1", "PENDING", reason)
    site.wait(7200).start(1)
    (granted,) = site.done(actions.GrantedAction)
    assert granted.has_skewed_wait != is_sample


@pytest.mark.parametrize(
    "reason",
    [
        "Resources",
        "No available nodes in topology",
        "Required nodes lack available resources",
        "Exceeded maximum node limit during topology allocation",
    ],
)
def test_a_wide_request_is_narrowed_whatever_a_busy_cluster_calls_its_wait(reason):
    site = Scripted().add_jobs(4)
    assert site.accepted[1].gpus == 4
    site.statuses[1] = states.status("1", "PENDING", reason)
    assert [site.accepted[number].gpus for number in site.wait(40).pending()] == [1] * 4
