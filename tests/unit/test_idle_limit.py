"""Sites that cancel a job when one of its GPUs has been idle for too long. All times here are virtual."""

import itertools
import random

import pytest
from msgspec import structs

from snakemake_gpu_executor.model.results import FailureCause, Result
from snakemake_gpu_executor.model.scheduling import Grant, GrantedNode
from snakemake_gpu_executor.pool import actions, events
from snakemake_gpu_executor.protocol import messages
from snakemake_gpu_executor.schedulers.lsf import states as lsf
from snakemake_gpu_executor.schedulers.slurm import states as slurm
from tests.unit.scripted import Scripted, job_spec
from tests.unit.virtual import HOUR, Task, run, widths

LIMIT = 2 * HOUR


def hello(spec):
    return messages.Hello(Grant("1", (GrantedNode("a", spec.size),), spec.walltime))


def longest_idle_gpu(trace):
    """Return the most seconds in a row for which an allocation had a GPU without a job."""
    longest = 0
    for booking in trace.with_gpus:
        runs = [one for one in trace.runs if one.booking is booking]
        changes = sorted({booking.started, booking.ended, *(at for one in runs for at in (one.start, one.end))})
        full_until = booking.started
        for began, ended in itertools.pairwise(changes):
            used = sum(trace.tasks[one.task].gpus for one in runs if one.start <= began < one.end)
            if used >= booking.size.gpus:
                full_until = ended
            longest = max(longest, ended - full_until)
    return longest


def mixed_work(seed):
    draw = random.Random(seed)
    tasks = [Task("train", draw.uniform(0.5, 9) * HOUR, 10 * HOUR) for _ in range(10)]
    tasks += [Task("wide", draw.uniform(60, 600), 900, gpus=4) for _ in range(2)]
    tasks += [Task("score", draw.uniform(600, 3000), HOUR, needs=(number,)) for number in range(12)]
    tasks += [Task("plot", 5 * HOUR, 6 * HOUR, gpus=0, needs=(number,)) for number in range(2)]
    return tasks


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("site", "settings"),
    [({"max_jobs": 2}, {"prefer": "time"}), ({}, {"gpus_per_node": 4}), ({}, {"linger": 5 * HOUR})],
    ids=["job limit", "set width", "linger"],
)
def test_no_gpu_is_idle_for_as_long_as_the_limit(site, settings, seed):
    assert longest_idle_gpu(run(mixed_work(seed), site, **settings)) > LIMIT
    assert longest_idle_gpu(run(mixed_work(seed), site, site_idle_limit=LIMIT, **settings)) < LIMIT


def test_jobs_that_are_shorter_than_the_limit_are_packed_as_before():
    tasks = [Task("fold", 1500, 1800)] * 40
    assert widths(run(tasks, {"max_jobs": 2}, site_idle_limit=LIMIT)) == widths(run(tasks, {"max_jobs": 2}))
    assert max(widths(run(tasks, {"max_jobs": 2}))) == 4


def test_an_allocation_lingers_for_half_of_the_limit():
    site = Scripted(linger=5 * HOUR, site_idle_limit=LIMIT).add_jobs(1)
    site.start(1)
    site.tell(events.ReportedEvent(1, messages.Ended("0.1", Result(None, 1))))
    assert site.wait(600).pool.worth_keeping().seconds == {1: pytest.approx(LIMIT / 2 - 600)}
    assert site.wait(LIMIT).times(actions.ReleaseAction) == [pytest.approx(LIMIT / 2, abs=2)]


@pytest.mark.parametrize("settings", [{"gpus_per_node": 4}, {"gpus_per_node": 4, "nodes": 2}])
@pytest.mark.parametrize(
    "end",
    [
        slurm.status("1", "CANCELLED", "None"),
        slurm.status("1", "FAILED", "None"),
        lsf.status("1", "EXIT", "TERM_ADMIN: job killed by root"),
        lsf.status("1", "EXIT", "TERM_MEMLIMIT: job killed after reaching LSF memory usage limit"),
    ],
    ids=lambda status: status.reason,
)
def test_the_last_job_of_a_cancelled_allocation_gets_one_without_idle_gpus(settings, end):
    site = Scripted(**settings).add_jobs(1, runtime=10 * HOUR)
    site.start(1)
    site.wait(LIMIT).statuses[1] = end
    site.speaking.clear()
    assert site.wait(120).accepted[2].gpus == 1
    advised = any("--gpu-site-idle-limit" in notice.text for notice in site.done(actions.NoticeAction))
    assert advised == end.taken_away


def test_an_allocation_that_never_had_a_job_lingers_no_longer():
    site = Scripted(linger=5 * HOUR, site_idle_limit=LIMIT).add_jobs(1)
    site.statuses[1] = slurm.status("1", "RUNNING", "None")
    site.tell(events.JobCancelledEvent("0.1"), events.ReportedEvent(1, hello(site.accepted[1])))
    site.speaking.add(1)
    assert not site.done(actions.StartAction)
    assert site.wait(LIMIT).times(actions.ReleaseAction) == [pytest.approx(LIMIT / 2, abs=2)]


@pytest.mark.parametrize(("idle_for", "starts"), [(600, 1), (0.6 * LIMIT, 0)])
def test_a_long_job_takes_a_lingering_gpu_only_if_that_has_time_left(idle_for, starts):
    earlier = Scripted(linger=HOUR, site_idle_limit=LIMIT).add_jobs(1, runtime=10 * HOUR)
    request = events.AllocationRequest.of(earlier.pool.allocations.get(1))
    grant = hello(request.spec).grant
    inherited = events.AdoptedAllocation(1, structs.replace(request, sized_for=()), 0, grant, gpu_idle_for=idle_for)
    site = Scripted(linger=HOUR, site_idle_limit=LIMIT)
    job = job_spec("0.1", site.config, runtime=5 * HOUR)
    site.tell(events.JobArrivedEvent(job), events.TookOverEvent((inherited,), 1))
    assert len(site.done(actions.StartAction)) == starts


def test_a_slow_epilog_does_not_hide_a_cancellation():
    site = Scripted(gpus_per_node=4).add_jobs(1, runtime=HOUR)
    site.start(1)
    site.statuses[1] = slurm.status("1", "COMPLETING", "None")
    site.tell(events.ReportedEvent(1, messages.Leaving(messages.SCHEDULER_ENDS_IT)))
    site.tell(events.ReportedEvent(1, messages.Ended("0.1", Result(FailureCause.ALLOCATION_LOST))))
    assert site.wait(120).accepted[2].gpus == 1
