"""Unknown means "not done yet", and a verdict needs evidence that lasts. All times here are virtual."""

import pytest

from snakemake_gpu_executor.model.results import FailureCause, Result
from snakemake_gpu_executor.model.scheduling import Excess, PendingReason, Phase, Refusal, Status, SubmitFailure
from snakemake_gpu_executor.pool import events
from snakemake_gpu_executor.pool.actions import (
    CancelAction,
    FenceAction,
    GoneAction,
    NoticeAction,
    RejectAction,
    ReleaseAction,
    RequeueAction,
    SubmitAction,
)
from snakemake_gpu_executor.protocol.messages import Ended
from snakemake_gpu_executor.schedulers.lsf import states as lsf
from snakemake_gpu_executor.schedulers.slurm import states as slurm
from tests.unit.scripted import Scripted

HOUR = 3600
UNKNOWN = Refusal(SubmitFailure.UNKNOWN, "the filter's database is locked")


@pytest.fixture
def site():
    return Scripted()


def test_an_agent_that_speaks_is_alive_however_long_the_scheduler_leaves_it_out(site):
    site.add_jobs(1, runtime=2 * HOUR).start(1)
    site.is_blank = True
    assert not site.wait(HOUR).done(ReleaseAction | FenceAction | CancelAction | GoneAction | RequeueAction)


def test_an_agent_that_speaks_is_alive_though_a_stale_answer_calls_it_pending(site):
    site.add_jobs(1, runtime=HOUR).start(1)
    site.statuses[1] = Status("1", Phase.PENDING)
    assert not site.wait(100).done(FenceAction)
    site.speaking.clear()
    assert site.wait(60).done(RequeueAction)


@pytest.mark.parametrize("is_down_between", [False, True])
def test_answers_that_are_blank_now_and_then_do_not_add_up(site, is_down_between):
    site.add_jobs(1)
    for site.is_blank, site.is_down in [(True, False), (False, is_down_between)] * 10:
        site.wait(40)
    assert (site.pending(), site.done(CancelAction)) == ([1], [])


@pytest.mark.parametrize("has_started", [False, True])
def test_what_stays_unknown_and_silent_is_cancelled_as_it_is_given_up(site, has_started):
    site.add_jobs(1)
    if has_started:
        site.start(1)
    site.is_blank, site.speaking = True, set()
    assert not site.wait(59).done(GoneAction)
    order = [
        type(action)
        for action in site.wait(60).done(ReleaseAction | CancelAction | FenceAction | RequeueAction | GoneAction)
    ]
    assert order == [ReleaseAction, CancelAction, *[FenceAction, RequeueAction] * has_started, GoneAction]
    assert site.pending() == [2]


def test_a_hung_agent_that_wakes_as_it_is_cancelled_does_not_hide_the_cause(site):
    site.add_jobs(1, runtime=HOUR).start(1)
    site.speaking.clear()
    while not site.done(FenceAction) and site.now < HOUR:
        site.wait(0.1)
    site.tell(
        events.ReportedEvent(
            1, Ended("0.1", Result(FailureCause.ALLOCATION_LOST, message="its allocation is being ended"))
        )
    )
    assert "nothing was heard from it" in site.done(RequeueAction)[0].verdict.result.message


@pytest.mark.parametrize(("round_trip", "wait"), [(30, 35), (HOUR, 305)])
def test_a_slow_mailbox_gives_the_fence_longer(site, round_trip, wait):
    site.add_jobs(1).start(1)
    site.tell(events.RoundTripEvent(1, round_trip))
    site.end(1)
    site.wait(400)
    assert site.times(RequeueAction)[0] - site.times(FenceAction)[0] == pytest.approx(wait)


@pytest.mark.parametrize("seconds", [2, 5, 11, 50])
def test_a_refusal_that_passes_costs_no_job_and_no_packing(site, seconds):
    site.refusal = lambda spec: UNKNOWN if site.now < seconds else None
    site.add_jobs(4).wait(2 * seconds + 2)
    assert sum(spec.gpus for spec in site.accepted.values()) == 4
    assert not site.done(RejectAction)
    assert site.accepted[site.add_jobs(4).pending()[-1]].gpus > 1
    assert site.done(CancelAction)[0] == CancelAction(1), "it may have gone through all the same"


def test_what_was_planned_small_during_an_outage_is_planned_anew(site):
    site.refusal = lambda spec: UNKNOWN if site.now < 15 else None
    small, *others = site.add_jobs(40).wait(60).accepted.values()
    assert sum(spec.gpus for spec in others) <= 8
    assert min(spec.walltime for spec in others) > 5 * small.walltime


def test_a_request_that_turns_out_hours_later_never_to_start_is_not_repeated_for_ever(site):
    site.add_jobs(1)
    for _ in range(3):  # with less memory, and with less time
        (number,) = site.wait(2 * HOUR).pending()
        site.statuses[number] = Status(str(number), Phase.PENDING, "BadConstraints", PendingReason.NEVER)
    assert site.wait(60).done(RejectAction)


def test_a_refusal_in_unknown_words_is_final_after_a_minute_and_few_tries(site):
    site.refusal = lambda spec: UNKNOWN
    site.add_jobs(8).wait(600)
    assert len(site.done(RejectAction)) == 8
    assert all(UNKNOWN.message in rejection.reason for rejection in site.done(RejectAction))
    assert 60 <= min(site.times(RejectAction)) <= max(site.times(RejectAction)) < 90
    assert len(site.done(SubmitAction)) < 20
    assert sum("trying again" in notice.text for notice in site.done(NoticeAction)) == 1


def test_an_old_refusal_does_not_count_against_a_new_one(site):
    site.refusal = lambda spec: UNKNOWN
    site.add_jobs(1).wait(600)
    site.refusal = lambda spec: UNKNOWN if site.now < 620 else None
    assert len(site.add_jobs(1).wait(60).done(RejectAction)) == len(site.pending()) == 1


def test_a_refusal_holds_back_only_the_requests_for_its_nodes(site):
    site.refusal = lambda spec: UNKNOWN if spec.gpus else None
    assert site.add_jobs(1).wait(20).add_jobs(1, gpus=0).pending()


@pytest.mark.parametrize("failure", [SubmitFailure.WRONG_OPTIONS, SubmitFailure.TOO_LARGE])
def test_a_known_refusal_is_final_at_once(site, failure):
    site.refusal = lambda spec: Refusal(failure, "no")
    assert len(site.add_jobs(2).done(RejectAction)) == 2


@pytest.mark.parametrize("refusal", [Refusal(SubmitFailure.TOO_LARGE, "too wide", Excess.GPUS), UNKNOWN])
@pytest.mark.parametrize(("seconds", "width"), [(HOUR / 2, 2), (HOUR, 4)])
def test_a_concession_lasts_for_an_hour(site, refusal, seconds, width):
    site.refusal = lambda spec: refusal if spec.gpus > 1 else None
    assert len(site.add_jobs(4).wait(10).pending()) == 4
    site.start(site.pending()[0])
    site.refusal = lambda spec: None
    assert site.accepted[site.wait(seconds).add_jobs(4, gpus=2).pending()[-1]].gpus == width


def test_allocations_lost_in_the_same_moment_are_one_failure(site):
    site.add_jobs(5, pack=False)
    for _ in range(2):
        site.end(*site.wait(5).pending())
        assert len(site.wait(60).pending()) == 5
    assert not site.done(RejectAction)


def test_allocations_that_fail_one_after_the_other_in_a_short_outage_fail_no_job(site):
    for number in site.add_jobs(4, pack=False).pending():
        site.end(number)
        while number not in [gone.allocation for gone in site.done(GoneAction)]:
            site.wait(0.5)
    site.end(*site.pending())
    assert site.now < 30
    assert len(site.wait(60).pending()) == 4
    assert not site.done(RejectAction)


@pytest.mark.parametrize(("state", "count"), [("CANCELLED", 1), ("CANCELLED", 7), ("FAILED", 1)])
def test_a_short_outage_fails_no_job_after_allocations_were_lost_long_before(site, state, count):
    site.add_jobs(1)
    for _ in range(count):
        (number,) = site.pending()
        site.statuses[number] = Status(str(number), Phase.ENDED, state, taken_away=state == "CANCELLED")
        site.wait(100)
    site.end(*site.pending())
    while len(site.done(GoneAction)) == count:
        site.wait(0.5)
    over_at = site.now + 20
    while site.now < over_at:
        site.end(*site.pending())
        site.wait(0.5)
    assert len(site.wait(60).pending()) == 1
    assert not site.done(RejectAction)


def test_failures_in_a_row_are_final_once_they_have_lasted_and_an_hour_later_are_tried_again(site):
    site.add_jobs(1)
    while not site.done(RejectAction):
        site.end(*site.pending())
        site.wait(1)
    assert len(site.accepted) == 3
    assert site.now > 30
    assert len(site.add_jobs(1).done(RejectAction)) == 2
    assert site.wait(HOUR).add_jobs(1).pending() == [4]


@pytest.mark.parametrize(
    ("states", "words", "failure"),
    [
        (slurm, "Batch job submission failed: Unspecified error", SubmitFailure.UNKNOWN),
        (slurm, "bash: /opt/filter: Operation not permitted", SubmitFailure.UNKNOWN),
        (slurm, "Requested reservation not usable now", SubmitFailure.UNKNOWN),
        (slurm, "Requested reservation is invalid", SubmitFailure.WRONG_OPTIONS),
        (slurm, "User's group not permitted to use this partition", SubmitFailure.WRONG_OPTIONS),
        (slurm, "More processors requested than permitted", SubmitFailure.TOO_LARGE),
        (slurm, "QOSMaxWallDurationPerJobLimit Job violates accounting/QOS policy", SubmitFailure.TOO_LARGE),
        (slurm, "QOSMaxSubmitJobPerUserLimit Job violates accounting/QOS policy", SubmitFailure.QUEUE_FULL),
        (slurm, "Socket timed out on send/recv operation", SubmitFailure.UNSURE),
        (lsf, "Request aborted by esub. Job not submitted.", SubmitFailure.UNKNOWN),
        (lsf, "Error in rusage section. Job not submitted.", SubmitFailure.WRONG_OPTIONS),
        (lsf, "RUNLIMIT: Cannot exceed queue's hard limit(s). Job not submitted.", SubmitFailure.TOO_LARGE),
        (lsf, "LSF is down. Please wait ...", SubmitFailure.UNSURE),
    ],
)
def test_only_words_that_are_known_to_be_final_are_final(states, words, failure):
    assert states.refusal(words).failure is failure
