"""What a retry gets, and the jobs that wait beside it."""

from dataclasses import replace

import pytest
from msgspec import structs

from snakemake_gpu_executor.compat.in_job import _scaled
from snakemake_gpu_executor.model.cluster import Partition
from snakemake_gpu_executor.model.limits import Limits
from snakemake_gpu_executor.model.results import FailureCause, Result, Retries
from snakemake_gpu_executor.model.scheduling import Excess, Refusal, SubmitFailure
from snakemake_gpu_executor.pool import actions, events
from tests.unit.test_sizing import GIB, Sized, nodes

PARTITION = Partition("p", (nodes("a", "h100"),), max_time=3 * 3600)


def arrive(site, lacked=None, input_bytes=None, more=None, **resources):
    spec = site.spec(**{"gpus": 1} | resources)
    spec = structs.replace(
        spec,
        partitions=site.site.partitions(None),
        will_retry=True,
        attempt=2 if lacked else 1,
        retries=Retries(lacked=lacked or {}),
        input_bytes=input_bytes,
        **more or {},
    )
    site.tell(events.JobArrivedEvent(spec))
    return site


def waiting(site, name="mem_mb"):
    return {job.spec.input_bytes: getattr(job.spec.request, name) for job in site.pool.jobs.waiting_jobs()}


@pytest.mark.parametrize(
    ("cause", "resources", "lacked"),
    [
        (FailureCause.MAIN_MEMORY, {}, {"mem_mb": 2000}),
        (FailureCause.MAIN_MEMORY, {"mem_mb_per_cpu": 500}, {"mem_mb_per_cpu": 500}),
        (FailureCause.MAIN_MEMORY, {"mem_mb": 0}, {"mem_mb": 128000}),
        (FailureCause.TIME, {}, {"runtime": 3600}),
        (FailureCause.GPU_MEMORY, {}, {"min_card_mb": 80 * GIB}),
        (FailureCause.GPU_MEMORY, {"gpus": "8GiB"}, {"gpu_mb": 8 * GIB}),
        (FailureCause.ERROR, {}, {}),
    ],
)
def test_a_failure_notes_what_was_too_little(cause, resources, lacked):
    site = arrive(Sized([PARTITION]), **resources).wait(5).grant("a", 80 * GIB)
    site.finish(site.done(actions.StartAction)[0], Result(cause, 9, card_mb=80 * GIB))
    assert site.done(actions.FinishAction)[0].verdict.retries.for_next_attempt().lacked == lacked


@pytest.mark.parametrize(
    ("name", "lacked", "more", "granted", "is_warned"),
    [
        ("mem_mb", 2000, {}, 4000, False),
        ("mem_mb", 4000, {}, 8000, False),
        ("mem_mb", 2000, {"asked": {"mem_mb": 2500}}, 2500, False),
        ("mem_mb", 2000, {"asked": {"mem_mb": 900000}}, 256000, True),
        ("mem_mb", 2000, {"ceilings": {"mem_mb": 3000}}, 3000, True),
        ("mem_mb", 200000, {}, 256000, True),
        ("runtime", 3600, {}, 7200, False),
        ("runtime", 7200, {}, 3 * 3600, True),
    ],
)
def test_a_retry_gets_twice_as_much_or_what_its_rule_gives_up_to_the_limit(name, lacked, more, granted, is_warned):
    site = arrive(Sized([PARTITION]), {name: lacked}, more=more)
    assert (waiting(site, name), bool(site.said)) == ({None: granted}, is_warned)


def test_a_limit_of_the_users_caps_a_retry_too():
    site = arrive(Sized([replace(PARTITION, limits=Limits(seconds=5400))]), {"runtime": 3600})
    assert waiting(site, "runtime") == {None: 5400}


@pytest.mark.parametrize(("limit", "granted"), [(3300, 3000), (2300, 2000)])
def test_a_retry_that_the_site_refuses_asks_for_less_of_what_was_refused(limit, granted):
    site = Sized([PARTITION])
    too_much = Refusal(SubmitFailure.TOO_LARGE, "too much", Excess.MEMORY)
    site.refusal = lambda spec: too_much if spec.size.mem_mb > limit else None
    arrive(site, {"mem_mb": 2000, "runtime": 3600}).wait(300)
    assert (waiting(site), waiting(site, "runtime"), len(site.pending())) == ({None: granted}, {None: 7200}, 1)
    assert f"gets mem_mb={granted} in place of mem_mb=4000, since the site has refused more" in " ".join(site.said)


def test_a_rule_that_goes_from_a_size_to_a_whole_gpu_gets_that():
    assert waiting(arrive(Sized([PARTITION]), {"gpu_mb": 10240}), "gpu_mb") == {None: None}


def test_a_larger_card_of_a_model_that_the_rule_excludes_is_not_waited_for():
    site = Sized([Partition("p", (nodes("ab", "a100_40gb"), nodes("c", "h200")))])
    arrive(site, {"min_card_mb": 40 * GIB}, gpu_model="a100")
    assert "gets no larger card" in site.said[0]


@pytest.mark.parametrize(
    ("failing", "other", "cause"),
    [
        ({"mem_mb": 60000}, {"mem_mb": 500}, FailureCause.MAIN_MEMORY),
        ({}, {"gpus": "1/4"}, FailureCause.GPU_MEMORY),
    ],
    ids=["it declares far less", "no card is larger"],
)
def test_a_waiting_job_that_would_gain_nothing_stays_as_it_is(failing, other, cause):
    site = arrive(Sized([PARTITION], max_gpus=1), **failing).wait(5).grant("a", 80 * GIB)
    arrive(site, **other).finish(site.done(actions.StartAction)[0], Result(cause, 9, card_mb=80 * GIB))
    (job,) = site.pool.jobs.all()
    assert job.spec.request == job.arrived_as.request


@pytest.mark.parametrize("name", ["mem_mb", "mem_mb_per_cpu", "mem_mb_per_gpu"])
def test_waiting_jobs_fall_back_once_a_raised_one_has_used_little(name):
    site = Sized([PARTITION], max_gpus=1)
    for _ in range(4):
        arrive(site, **{name: 2000})
    site.wait(5).grant("a", 80 * GIB).finish(site.done(actions.StartAction)[0], Result(FailureCause.MAIN_MEMORY, 9))
    assert waiting(site, name) == {None: 4000}
    site.end(1)
    site.wait(60).grant("a", 80 * GIB)
    site.finish(site.done(actions.StartAction)[1], Result(None, 9, usage={"mem_mb": 50}))
    assert waiting(site, name) == {None: 2000}


def test_a_retry_goes_to_a_larger_card_only_among_its_places_and_stays_on_the_largest():
    both = Partition("both", (nodes("a", "rtx_4090"), nodes("b", "a100_80gb")), default=True)
    partitions = [both, Partition("dear", (nodes("cde", "h200"),), default=False)]
    for card_mb, is_warned in ((24 * GIB, False), (80 * GIB, True)):
        site = arrive(Sized(partitions), {"min_card_mb": card_mb}).wait(5)
        assert [(options.partition, options.exclude) for options in site.waits_for()] == [("both", {"a"})]
        assert any("gets no larger card" in text for text in site.said) == is_warned


def failed_beside_waiting_jobs():
    site = arrive(Sized([PARTITION], max_gpus=1), input_bytes=100).wait(5).grant("a", 80 * GIB)
    for size in (50, 100, 200):
        arrive(site, input_bytes=size)
    site.tell(events.JobArrivedEvent(site.spec("other", gpus=1)))
    site.refusal = lambda spec: Refusal(SubmitFailure.UNSURE, "down")
    return site


def test_waiting_jobs_with_inputs_as_large_get_more_at_once():
    site = failed_beside_waiting_jobs()
    site.finish(site.done(actions.StartAction)[0], Result(FailureCause.MAIN_MEMORY, 9))
    jobs = {job.spec.input_bytes: job.spec.request.mem_mb for job in site.pool.jobs.all()}
    assert jobs == {50: 2000, 100: 4000, 200: 4000, None: 2000}


def test_a_rule_that_raises_its_own_memory_is_left_to_that():
    site = failed_beside_waiting_jobs()
    site.finish(site.done(actions.StartAction)[0], Result(FailureCause.MAIN_MEMORY, 9))
    arrive(site, {"mem_mb": 2000}, input_bytes=101, more={"asked": {"mem_mb": 2500}})
    assert {size: mem_mb for size, mem_mb in waiting(site).items() if size and size > 50} == {
        100: 2000,
        101: 2500,
        200: 2000,
    }


def test_one_odd_job_does_not_double_a_rule_whose_other_jobs_manage():
    site = Sized([PARTITION], max_gpus=1)
    for _ in range(4):
        arrive(site)
    site.wait(5).grant("a", 80 * GIB)
    site.finish(site.done(actions.StartAction)[0], Result(None, 9))
    site.finish(site.done(actions.StartAction)[1], Result(FailureCause.MAIN_MEMORY, 9))
    assert [job.spec.request.mem_mb for job in site.pool.jobs.all()] == [2000, 2000]


@pytest.mark.parametrize(
    ("value", "factor", "scaled"),
    [
        (1000, 2, 2000),
        (3000, 4001 / 3000, 4001),
        ("4GB", 1.4, "5600MB"),
        ("1.5 GiB", 2, "3 GiB"),
        ("30m", 2, "60m"),
        ("1-00:30:00", 2, "49:00:00"),
        ("auto", 2, "auto"),
    ],
)
def test_a_resource_shows_what_was_granted_in_its_own_notation(value, factor, scaled):
    assert _scaled(value, factor) == scaled
