"""What follows from a rule's samples, and how "auto" fills a GPU whose throughput it has to find out."""

import math
from types import SimpleNamespace

import pytest

from snakemake_gpu_executor.agent import usage
from snakemake_gpu_executor.model.cluster import Partition
from snakemake_gpu_executor.model.results import Result
from snakemake_gpu_executor.model.usage import MAX_SAMPLES, Sample, kept, observed_usage
from snakemake_gpu_executor.pool import actions, events
from snakemake_gpu_executor.protocol.messages import Ended
from tests.unit.test_sizing import GIB, Sized, nodes

MANY = 160


def lone(gpu_mb=1000, percent=20, seconds=20, **more):
    return Sample(gpu_mb, percent, 1000, 1, seconds, **more)


def shared(sharers, seconds, under_mps=False):
    return [Sample(1000, 100, 1000, 1, seconds, sharers, under_mps)] * sharers


def sharers(samples, under_mps=False, jobs_per_gpu=MANY, time_limit=math.inf):
    return observed_usage(samples, under_mps).sharers.number(jobs_per_gpu, time_limit)


def test_an_estimate_falls_again_and_keeps_a_job_to_compare_with():
    samples = (lone(40000),)
    for sample in shared(8, 20) * 7:
        samples = kept([*samples, sample])
    assert len(samples) == MAX_SAMPLES + 1
    assert observed_usage(samples, under_mps=False).gpu_mb == 1024


def test_one_large_job_among_many_starts_alone_and_leaves_the_others_their_parts():
    usage = observed_usage([*[lone()] * 11, lone(21000, job="large", was_rerun=True)], under_mps=False)
    assert (usage.gpu_mb, usage.covers("large", None), usage.covers("other", None)) == (1024, False, True)


def test_a_rule_whose_sharers_keep_needing_a_rerun_stops_sharing():
    found = [observed_usage([lone(), *[lone(was_rerun=True)] * reruns], False).needs_own_gpu for reruns in (2, 3)]
    assert found == [False, True]


def test_jobs_are_spread_over_equal_rounds():
    assert [sharers([lone()], jobs_per_gpu=jobs) for jobs in (12, 24, 27)] == [12, 12, 9]


def test_jobs_are_slowed_down_only_where_they_would_otherwise_wait_and_never_past_their_runtime():
    samples = [lone(), *shared(10, 50)]
    assert (sharers(samples), sharers(samples, jobs_per_gpu=1)) == (8, 4)
    assert (sharers([lone()]), sharers([lone()], time_limit=30)) == (10, 5)


def test_what_was_measured_under_mps_is_not_counted_on_without_it():
    samples = [lone(), *shared(16, 21, under_mps=True)]
    assert (sharers(samples, under_mps=True), sharers(samples)) == (32, 10)


def test_the_first_job_to_end_does_not_decide_the_throughput():
    assert sharers([lone(), shared(10, 500)[0]]) == sharers([lone()])


def run_on_card(full_at, percent, jobs=150, **config):
    """Run jobs of 100 s on one GPU whose throughput is level from `full_at` sharers on. Return how many it took."""
    site = Sized([Partition("p", (nodes("a", "h100", cpus=128),))], max_gpus=1, **config)
    site.ask(jobs, gpus="auto")
    work_left, started, counts = {}, 0, []
    while len(site.done(actions.FinishAction)) < jobs:
        if site.pending() and not work_left:
            site.grant("a", 80 * GIB)
        starts = site.done(actions.StartAction)
        work_left |= {
            start: (100.0, site.now) for start in starts[started:] for start in [(start.allocation, start.job)]
        }
        started = len(starts)
        counts.append(len(work_left))
        site.wait(10)
        speed = min(1, full_at / max(len(work_left), 1))
        for (allocation, job), (left, began) in list(work_left.items()):
            work_left[allocation, job] = (left - 10 * speed, began)
            if left <= 10 * speed:
                del work_left[allocation, job]
                usage = {"gpu_total_mb": 80 * GIB, "gpu_processes": 1, "gpu_mem_mb": 900, "gpu_percent": percent}
                result = Result(None, site.now - began, usage=usage | {"mem_mb": 500, "cpu_seconds": 100})
                site.tell(events.ReportedEvent(allocation, Ended(job, result)))
        site.end(*(release.allocation for release in site.done(actions.ReleaseAction)))
    return counts


@pytest.mark.parametrize(("full_at", "percent", "mps"), [(12, 90, True), (12, 25, True), (4, 25, False)])
def test_auto_adds_sharers_until_the_throughput_is_level(full_at, percent, mps):
    counts = run_on_card(full_at, percent, mps=mps)
    later = counts[len(counts) // 2 : -len(counts) // 5]
    assert sum(min(count, full_at) for count in later) > 0.85 * full_at * len(later)
    assert max(counts) <= 3 * full_at


@pytest.mark.parametrize("mps", [False, True])
def test_jobs_that_fill_the_card_alone_end_up_alone(mps):
    counts = run_on_card(full_at=1, percent=98, jobs=20, mps=mps)
    assert max(counts[len(counts) // 2 :]) == 1


@pytest.mark.parametrize(("cpu_seconds", "pause"), [(0.001, 1), (0.1, 5)], ids=["busy node", "large job"])
def test_samples_of_memory_thin_out_for_their_cost_and_not_for_a_busy_node(monkeypatch, cpu_seconds, pause):
    clock = SimpleNamespace(wall=0, cpu=0)
    monkeypatch.setattr(usage, "time", SimpleNamespace(monotonic=lambda: clock.wall, process_time=lambda: clock.cpu))

    def slow_search():
        clock.wall += 0.5
        clock.cpu += cpu_seconds
        return []

    sampler = usage.UsageSampler([], shares_gpu=False, further_processes=slow_search)
    clock.wall = 1
    sampler.sample_if_due()
    assert sampler.seconds_to_next_sample() == pytest.approx(pause - 0.5)
