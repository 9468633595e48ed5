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
