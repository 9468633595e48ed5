"""What follows the end of a job, and what a later Snakemake is told of it. All times here are virtual."""

import pytest
from msgspec import structs

from benchmarks.simulator import Packed
from snakemake_gpu_executor.model.cluster import Partition
from snakemake_gpu_executor.model.results import FailureCause, Need, Outcome, Result, Retries, RetryPolicy
from snakemake_gpu_executor.model.scheduling import (
    Excess,
    Grant,
    GrantedNode,
    PendingReason,
    Phase,
    Refusal,
    Status,
    SubmitFailure,
)
from snakemake_gpu_executor.pool import actions, events
from snakemake_gpu_executor.pool.inferred_limits import Dimension, SavedLimits
from snakemake_gpu_executor.pool.retries import RESPONSES, SHARING_MESSAGES, next_attempt
from snakemake_gpu_executor.protocol.messages import SCHEDULER_ENDS_IT, Ended, Leaving, Started
from tests.unit import scripted
from tests.unit.scripted import Scripted, job_spec
from tests.unit.virtual import Task, small_site

SHARED = (FailureCause.GPU_MEMORY, FailureCause.TIME)


def verdict(cause, max_reruns=3, earlier=None, is_cancelled=False, had_full_time=True, **policy):
    policy = RetryPolicy(max_reruns, earlier or Retries(), **policy)
    return next_attempt(Result(cause, message="why"), policy, is_cancelled=is_cancelled, had_full_time=had_full_time)


def test_every_cause_has_a_response():
    assert set(RESPONSES) == set(FailureCause)


@pytest.mark.parametrize(
    ("cause", "state", "outcome", "retries"),
    [
        (None, "succeeded", Outcome.SUCCEEDED, Retries()),
        *((cause, "failed", Outcome.FAILED, Retries()) for cause in (FailureCause.ERROR, *SHARING_MESSAGES)),
        (FailureCause.NEIGHBOUR_MEMORY, "waiting", Outcome.INTERRUPTED, Retries(1)),
        (FailureCause.ALLOCATION_LOST, "waiting", Outcome.INTERRUPTED, Retries(1)),
        (FailureCause.ALLOCATION_CANCELLED, "waiting", Outcome.INTERRUPTED, Retries(1, (Need.OWN_ALLOCATION,))),
        (FailureCause.STOPPED, "waiting", Outcome.INTERRUPTED, Retries()),
        (FailureCause.NOT_STARTED, "waiting", Outcome.UNSTARTED, Retries()),
        (FailureCause.NO_STEP, "waiting", Outcome.UNSTARTED, Retries()),
    ],
)
def test_what_follows_each_cause(cause, state, outcome, retries):
    found = verdict(cause)
    assert (found.state, found.outcome, found.retries) == (state, outcome, retries)


def test_a_cancelled_job_fails_unless_it_has_succeeded():
    assert {verdict(cause, is_cancelled=True).state for cause in FailureCause} == {"failed"}
    assert verdict(None, is_cancelled=True).state == "succeeded"


def test_reruns_end_and_needs_add_up():
    first = verdict(FailureCause.ALLOCATION_CANCELLED, 2).retries
    second = verdict(FailureCause.ALLOCATION_LOST, 2, first, had_full_time=False).retries
    assert second == Retries(2, (Need.FULL_TIME, Need.OWN_ALLOCATION))
    last = verdict(FailureCause.ALLOCATION_LOST, 2, second)
    assert last.state == "failed"
    assert last.result.message.startswith("why, and its 2 reruns are used up")


def test_a_sharer_runs_again_alone_even_with_no_rerun_left_and_after_a_fault_beside_others():
    alone = verdict(FailureCause.TIME, 2, Retries(2), retry_on=SHARED)
    assert (alone.state, alone.retries) == ("waiting", Retries(2, (Need.OWN_GPU,)))
    assert verdict(FailureCause.GPU_FAULT, retry_on=(FailureCause.GPU_FAULT,)).retries.needs == (Need.NO_MPS,)


@pytest.mark.parametrize(
    ("seconds", "message", "cause", "lacked"),
    [
        (3550, "TIMEOUT", FailureCause.TIME, {"runtime": 3600}),
        (60, "NODE_FAIL, a node failed", FailureCause.HARDWARE, {}),
        (60, "PREEMPTED", FailureCause.ALLOCATION_LOST, {}),
    ],
)
def test_the_last_loss_of_an_allocation_gets_its_cause(seconds, message, cause, lacked):
    policy = RetryPolicy(0, quantities={"runtime": 3600})
    result = Result(FailureCause.ALLOCATION_LOST, seconds, message)
    found = next_attempt(result, policy, is_cancelled=False, had_full_time=True)
    assert (found.result.cause, found.retries.lacked) == (cause, lacked)


def test_the_simulator_sizes_sharers_and_runs_again_the_one_that_lacked_memory():
    tasks = [Task("fold", 100, 600, auto_gpu_mb=60_000 if index == 20 else 5000) for index in range(24)]
    trace = Packed(tasks, small_site(), 1000, max_gpus=1).run()
    assert {run.task for run in trace.runs if run.cut_off} == {20}
    assert trace.wall < 0.7 * sum(task.seconds for task in tasks)


def test_a_job_that_arrives_with_its_reruns_used_up_gets_no_more():
    site = Scripted(max_reruns=2)
    spec = structs.replace(job_spec("0.1.2", site.config), retries=Retries(2, (Need.OWN_ALLOCATION,)))
    site.tell(events.JobArrivedEvent(spec))
    site.wait(1).start(1)
    assert site.pool.allocations.get(1).nodeset.solo
    site.end(1)
    (finish,) = site.wait(60).done(actions.FinishAction)
    assert "reruns are used up" in finish.verdict.result.message


@pytest.mark.parametrize(("others_ran_for", "suspects"), [(3, ()), (10, ("0",))])
def test_a_gpu_is_suspected_once_the_rule_has_run_well_past_its_failures_elsewhere(others_ran_for, suspects):
    site = Scripted(gpus_per_node=4, max_allocations=1).add_jobs(8, runtime=3600)
    site.start(1)
    site.wait(others_ran_for)
    failure = Result(FailureCause.ERROR, seconds=2, devices=(("a", "0"),))
    for _ in range(2):
        site.tell(events.ReportedEvent(1, Ended(site.done(actions.StartAction)[-1].job, failure)))
    assert [start.suspects for start in site.done(actions.StartAction)[4:]] == [(), suspects]


def successor_of(site):
    learned = site.done(actions.LearnedAction)[-1]
    successor = Scripted()
    successor.tell(events.TookOverEvent((), 100, learned.avoided_nodes, learned.limits))
    return successor


def test_a_later_pool_does_not_ask_again_for_what_was_refused():
    site = Scripted()
    site.refusal = lambda spec: Refusal(SubmitFailure.TOO_LARGE, "too wide", Excess.GPUS) if spec.gpus > 1 else None
    site.add_jobs(4).wait(10)
    assert max(spec.gpus for spec in Scripted().add_jobs(4).accepted.values()) > 1
    assert max(spec.gpus for spec in successor_of(site).add_jobs(4).accepted.values()) == 1


def test_a_later_pool_knows_the_limit_on_running_jobs():
    site = Scripted().add_jobs(2, pack=False)
    site.start(1)
    site.statuses[2] = Status("2", Phase.PENDING, "a limit", PendingReason.JOB_LIMIT)
    later = successor_of(site.wait(40)).add_jobs(2, pack=False)
    assert [limits.max_jobs for limits in later.done(actions.LearnedAction)[-1].limits] == [1]


def test_a_later_pool_stays_off_a_broken_node():
    site = Scripted().add_jobs(1)
    site.start(1)
    site.tell(events.ReportedEvent(1, Ended("0.1", Result(FailureCause.ERROR, 1, devices=(("a", "0"),), parked=True))))
    assert [spec.options.exclude for spec in successor_of(site).add_jobs(1).accepted.values()] == [{"a"}]


def test_a_report_that_comes_twice_counts_once():
    site = Scripted().add_jobs(1)
    site.start(1)
    site.tell(events.ReportedEvent(1, Started("0.1")))
    assert len(site.done(actions.RunningAction)) == 1


def test_a_limit_that_was_only_taken_over_keeps_its_age():
    site = Scripted()
    site.refusal = lambda spec: Refusal(SubmitFailure.TOO_LARGE, "too wide", Excess.GPUS) if spec.gpus > 1 else None
    (limits,) = site.add_jobs(4).wait(10).done(actions.LearnedAction)[-1].limits
    dated = structs.replace(limits, as_of=1234.0)
    later = Scripted()
    later.tell(events.TookOverEvent((), 100, {}, (dated,)))
    assert later.add_jobs(4).done(actions.LearnedAction)[-1].limits == (dated,)


def test_saved_limits_expire_by_their_kind():
    saved = SavedLimits("q", {Dimension.WIDTH: 2}, None, False, max_jobs=1, max_width=1, as_of=1000.0)
    assert saved.trusted_at(1100) == saved
    assert saved.trusted_at(2000) == structs.replace(saved, max_jobs=None, max_width=None)
    assert saved.trusted_at(5000) is None


def test_a_queue_that_is_first_used_long_after_a_takeover_starts_without_limits():
    site = Scripted()
    site.refusal = lambda spec: Refusal(SubmitFailure.TOO_LARGE, "too wide", Excess.GPUS) if spec.gpus > 1 else None
    later = successor_of(site.add_jobs(4).wait(10)).wait(86400)
    assert max(spec.gpus for spec in later.add_jobs(4).accepted.values()) > 1


def test_a_limit_of_solo_jobs_is_not_restored_for_packed_ones():
    site = Scripted().add_jobs(2, pack=False)
    site.start(1)
    site.statuses[2] = Status("2", Phase.PENDING, "a limit", PendingReason.JOB_LIMIT)
    assert not successor_of(site.wait(40)).add_jobs(2).done(actions.LearnedAction)


def test_an_ending_allocation_does_not_hide_a_cause_that_the_agent_has_named():
    site = Scripted(max_reruns=1).add_jobs(1)
    site.start(1)
    site.tell(events.ReportedEvent(1, Ended("0.1", Result(FailureCause.NEIGHBOUR_MEMORY))))
    site.wait(1).tell(events.ReportedEvent(1, Started("0.1")), events.ReportedEvent(1, Leaving(SCHEDULER_ENDS_IT)))
    site.tell(events.ReportedEvent(1, Ended("0.1", Result(FailureCause.STOPPED))))
    site.end(1)
    causes = [requeue.verdict.result.cause for requeue in site.wait(60).done(actions.RequeueAction)]
    assert causes == [FailureCause.NEIGHBOUR_MEMORY, FailureCause.STOPPED]


def test_a_job_without_runtime_stays_out_of_a_lingering_allocation_that_is_about_to_end(monkeypatch):
    monkeypatch.setattr(scripted, "PARTITION", Partition("p", scripted.PARTITION.nodes))  # It has no time limit.
    asked = Scripted().add_jobs(1, runtime=None).accepted[1]
    site = Scripted(linger=600)
    job = job_spec("1.1", site.config, runtime=None)
    request = events.AllocationRequest(job.job_class.nodeset, asked, (), 1.0)
    grant = Grant("9", (GrantedNode("a", asked.size),), seconds_left=120)
    site.statuses[1] = Status("9", Phase.RUNNING)
    site.speaking.add(1)
    site.tell(events.DagChangedEvent((), {job.job_class.rule: ((30.0, None),) * 20}))
    site.tell(events.TookOverEvent((events.AdoptedAllocation(1, request, 0, grant),), 1))
    site.tell(events.JobArrivedEvent(job))
    assert site.wait(5).done(actions.SubmitAction)
    assert not site.done(actions.StartAction)
