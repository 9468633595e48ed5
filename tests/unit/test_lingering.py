"""Spare allocations and inherited ones, on a virtual clock."""

import pytest

from snakemake_gpu_executor.controller import site
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.results import Result
from snakemake_gpu_executor.model.settings import Settings
from snakemake_gpu_executor.pool import actions, events
from snakemake_gpu_executor.protocol import messages
from tests.unit.scripted import Scripted


def after_one_job(**config):
    script = Scripted(linger=600, **config).add_jobs(1)
    script.start(1)
    script.tell(events.ReportedEvent(1, messages.Ended("0.1", Result(None, 1))))
    return script


def test_an_allocation_has_time_for_the_next_run_and_waits_no_longer_than_asked_for_this_one_to_end():
    script = after_one_job()
    assert script.accepted[1].walltime >= 60 + 600 + 60
    emptied = script.now
    assert len(script.wait(590).pool.worth_keeping().seconds) == 1
    assert script.wait(20).times(actions.ReleaseAction) == [pytest.approx(emptied + 600, abs=1)]


def test_a_long_job_asks_for_little_more_than_the_linger_time():
    without = Scripted().add_jobs(1, runtime=6 * 3600).accepted[1].walltime
    assert Scripted(linger=300).add_jobs(1, runtime=6 * 3600).accepted[1].walltime == without + 600


@pytest.mark.parametrize(("seconds", "is_kept"), [(500, True), (800, False)])
def test_an_allocation_is_not_kept_if_its_job_could_not_run_in_it_again(seconds, is_kept):
    script = Scripted(linger=300).add_jobs(1, runtime=3600)
    script.start(1)
    script.wait(seconds).tell(events.ReportedEvent(1, messages.Ended("0.1", Result(None, seconds))))
    assert bool(script.wait(20).pool.worth_keeping().seconds) == is_kept
    assert ["--gpu-walltime" in release.reason for release in script.done(actions.ReleaseAction)] == [True] * (
        not is_kept
    )


@pytest.mark.parametrize("idle_for", [0, 20], ids=["as the run ends", "during the run"])
def test_no_more_gpus_are_kept_than_the_user_says(idle_for):
    script = Scripted(linger=600, linger_gpus=3).add_jobs(7, runtime=3600)
    for number in range(1, 8):
        script.start(number)
    starts = script.done(actions.StartAction)
    script.tell(*(events.ReportedEvent(one.allocation, messages.Ended(one.job, Result(None, 1))) for one in starts))
    kept = script.wait(idle_for).pool.worth_keeping()
    reasons = [*kept.reasons_against.values(), *(release.reason for release in script.done(actions.ReleaseAction))]
    assert len(kept.seconds) == 3
    assert ["--gpu-linger-gpus 3" in reason for reason in reasons] == [True] * 4


def test_a_spare_takes_a_further_job_and_then_waits_anew():
    script = after_one_job().wait(500).add_jobs(1)
    assert [start.allocation for start in script.done(actions.StartAction)] == [1, 1]
    assert not script.wait(200).done(actions.ReleaseAction)


@pytest.mark.parametrize(("cap", "releases"), [({}, 0), ({"max_gpus": 2}, 1), ({"max_allocations": 1}, 1)])
def test_a_spare_makes_way_under_a_cap(cap, releases):
    script = after_one_job(**cap).wait(10).add_jobs(1, gpus=2)
    assert len(script.done(actions.ReleaseAction)) == releases
    script.end(*[1] * releases)
    assert script.wait(10).accepted[2].gpus == 2


def test_an_inherited_request_serves_its_job_and_its_number_is_not_used_again():
    earlier = Scripted().add_jobs(1)
    booked = events.AllocationRequest.of(earlier.pool.allocations.get(1))
    script = Scripted()
    script.accepted, script.statuses = earlier.accepted, earlier.statuses
    script.tell(events.TookOverEvent((events.AdoptedAllocation(1, booked, age=7200),), numbers_used=4))
    script.wait(1).add_jobs(1).wait(60)
    assert not script.done(actions.SubmitAction | actions.CancelAction)
    script.start(1)
    assert [submit.allocation for submit in script.add_jobs(1, gpus=2).done(actions.SubmitAction)] == [5]


def resumed_during_a_submission(went_through, is_down=False):
    earlier = Scripted().add_jobs(1)
    request = events.AllocationRequest.of(earlier.pool.allocations.get(1))
    script = Scripted()
    script.is_down = is_down
    if went_through:
        script.accepted, script.statuses = earlier.accepted, earlier.statuses
    script.tell(events.TookOverEvent((events.AdoptedAllocation(1, request, age=1, is_confirmed=False),), 1))
    return script.add_jobs(1)


def test_a_submission_that_died_with_its_snakemake_is_made_again_within_seconds():
    script = resumed_during_a_submission(went_through=False).wait(7)
    assert [cancel.allocation for cancel in script.done(actions.CancelAction)] == [1]
    assert script.pending() == [2]


def test_a_submission_that_outlived_its_snakemake_keeps_its_place():
    script = resumed_during_a_submission(went_through=True).wait(60)
    assert not script.done(actions.SubmitAction | actions.CancelAction)


def test_after_an_outage_one_empty_answer_does_not_end_an_inherited_submission():
    script = resumed_during_a_submission(went_through=True, is_down=True).wait(2)
    script.is_down = False
    script.is_blank = True
    script.wait(10).is_blank = False
    assert not script.wait(60).done(actions.SubmitAction | actions.CancelAction)


@pytest.mark.parametrize(
    ("typed", "seconds"), [(None, 0), ("None", 0), ("0", 0), ("30", 1800), (" 30M ", 1800), ("1 h", 3600), ("90s", 90)]
)
def test_the_time_as_people_type_it(typed, seconds):
    assert site.config_from(Settings(linger=typed), 1).linger == seconds


@pytest.mark.parametrize("typed", ["-5m", "soon", "unlimited", "5400"])
def test_a_time_that_is_none_or_has_no_end_is_refused(typed):
    with pytest.raises(GpuError, match="--gpu-linger is"):
        site.config_from(Settings(linger=typed), 1)
