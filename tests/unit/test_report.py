"""The report's page, timeline and advice, from journals that the tests write."""

import json
import re

import pytest

from snakemake_gpu_executor.model.results import Outcome
from snakemake_gpu_executor.protocol import jsonl
from snakemake_gpu_executor.protocol.paths import RunFolder
from snakemake_gpu_executor.report import advice, page
from snakemake_gpu_executor.store import baseline, journal
from snakemake_gpu_executor.store.records import RunRecord
from snakemake_gpu_executor.store.totals import run_summary

MARKUP = "</script><img src=x onerror=alert(1)>"
H100 = {"gpu_total_mb": 81559, "mem_mb": 900}


def record_of_run(folder, jobs, rule="train", gpus=1, usage=None, runtime=60, **declared):
    """Return the record of a run with four GPUs, granted at 5 s, on which jobs of 10 s follow each other."""
    records = [
        journal.RunEntry("slurm", False, "login", 1, 0, False, time=0),
        journal.RequestedEntry(1, "a", "d", 4, None, time=0),
        journal.GrantedEntry(1, "9", {"n1": 4}, None, time=5),
    ]
    for number in range(jobs):
        at = 5 + 10 * (number // 4)
        key = str(number)
        held = (("n1", str(number % 4)),)
        records += [
            journal.JobEntry(key, key, rule, {"w": rule + key}, 1, gpus, 1, 1, 1000, runtime, **declared, time=0),
            journal.PlacedEntry(key, 1, ["n1"], "log", time=at),
            journal.RunningEntry(key, held, "", time=at),
            journal.DoneEntry(key, "succeeded", Outcome.SUCCEEDED, "", 10, held, usage or {}, time=at + 10),
        ]
    jsonl.append(folder / "journal.jsonl", *records)
    return RunRecord(RunFolder(folder))


@pytest.mark.parametrize("is_end_known", [False, True])
def test_a_job_that_is_stopped_uses_no_more_than_was_held(tmp_path, is_end_known):
    record = record_of_run(tmp_path, 0)
    record.apply(journal.JobEntry("1", "1", "train", {}, 1, 4, 1, 1, 1000, 60, time=0))
    record.apply(journal.PlacedEntry("1", 1, ["n1"], "log", time=5))
    record.apply(journal.RunningEntry("1", (), "", time=5))
    record.apply(journal.ReleasedEntry(1, "the run is over", time=14))
    if is_end_known:
        record.apply(journal.DoneEntry("1", "waiting", Outcome.INTERRUPTED, "", 12, (), {}, time=17))
    assert run_summary(record, 20)[1] == "GPU-hours: 0.010 held, 0.010 used (100%)."
    assert advice.summarise_rules(record, 20)[0].gpu_hours == pytest.approx(0.010)


def test_the_page_is_self_contained_and_escapes_users_text(tmp_path):
    record = record_of_run(tmp_path, 6, rule=MARKUP)
    html = page.render(record, "live", 25, advice.summarise_rules(record, 25))
    assert "<img" not in html
    assert not re.search("https?:|<link|<script src", html)
    timeline = json.loads(re.search(r'id="data">(.*?)</script>', html)[1])
    assert timeline["rules"] == [MARKUP]
    assert [lane["name"] for lane in timeline["lanes"]] == [f"n1 GPU {index}" for index in range(4)]
    # A bar begins with its lane, start and end. The fifth job follows the first on GPU 0.
    assert timeline["bars"][3][:3] == [3, 5, 15]
    assert timeline["bars"][4][:3] == [0, 15, 25]
    assert run_summary(record, 25)[1] == "GPU-hours: 0.022 held, 0.017 used (75%)."


@pytest.mark.parametrize(
    ("gpus", "usage", "expected"),
    [
        (
            1,
            {"gpu_mem_mb": 3072, "gpu_percent": 9},
            ['peak GPU memory 3 GiB of 79.6 GiB, 9 % busy: try gpus="auto", or gpus="5GB".'],
        ),
        (1, {"gpu_mem_mb": 40000, "gpu_percent": 9}, []),
        (1, {"gpu_mem_mb": 3072, "gpu_percent": 95}, []),
        (0.25, {"gpu_mem_mb": 3072, "gpu_percent": 9}, []),
        (
            1,
            {"gpu_mem_mb": 0, "gpu_percent": 0},
            ["no work was seen on its GPU: check that the program finds it, or drop the GPU."],
        ),
    ],
)
def test_advice_follows_from_what_was_used(tmp_path, gpus, usage, expected):
    (summary,) = advice.summarise_rules(record_of_run(tmp_path, 2, gpus=gpus, usage=H100 | usage), 15)
    assert summary.advice == expected


@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        ({"gpu_mb": 20480}, ['peak GPU memory 3 GiB of 20 GiB declared: try gpus="5GB".']),
        ({"gpu_mb": 4769}, []),
        ({"is_auto": True}, []),
    ],
)
def test_a_rule_that_is_sized_gets_advice_only_if_it_asks_for_far_too_much(tmp_path, declared, expected):
    record = record_of_run(tmp_path, 2, usage=H100 | {"gpu_mem_mb": 3072, "gpu_percent": 9}, **declared)
    assert advice.summarise_rules(record, 15)[0].advice == expected


def test_a_job_too_short_to_be_sampled_is_not_called_idle(tmp_path):
    (summary,) = advice.summarise_rules(
        record_of_run(tmp_path, 2, usage=H100 | {"gpu_mem_mb": 0, "gpu_percent": 0}), 15
    )
    assert summary._replace(runtime_longest=2).advice == []


def test_a_short_declared_runtime_that_is_far_too_long_gets_advice(tmp_path):
    (summary,) = advice.summarise_rules(record_of_run(tmp_path, 2, runtime=300), 15)
    assert summary.advice == ["longest run 10 s of 5 min declared: try runtime=2."]


@pytest.mark.parametrize(("jobs", "now", "cause"), [(5, 25, "only partly"), (4, 25, "were empty"), (4, 15, None)])
def test_the_page_finds_nothing_to_change_only_in_a_run_that_was_not_idle(tmp_path, jobs, now, cause):
    record = record_of_run(tmp_path, jobs)
    html = page.render(record, "live", now, advice.summarise_rules(record, now))
    if cause:
        assert cause in html
        assert "calls for a change" not in html
    else:
        assert "calls for a change" in html
        assert "With one allocation for each job" in html


def test_the_comparison_with_one_allocation_for_each_job_also_says_when_we_lost(tmp_path):
    record = record_of_run(tmp_path, 5)
    # Five jobs of 10 s and 2 s of start-up, in two rounds on four GPUs after a wait of 5 s.
    assert baseline.estimate(record, 25) == (29, 60 / 3600, None)
    assert baseline.in_words(record, 25)[0].endswith("This run took 14% less time and held 33% more GPU-hours.")


def record_with_own_allocations(folder, failure, *, seconds_left=None, gpus=1):
    """Return a run whose one job loses 100 s in its first allocation, and then takes 10 s in its second."""
    entries = [
        journal.RunEntry("slurm", False, "login", 1, 0, False, time=0),
        journal.JobEntry("1", "1", "train", {}, 1, 1, 1, 1, 1000, 600, time=0),
    ]
    for number, at, seconds in ((1, 0, 100), (2, 100, 10)):
        ending = ("waiting", Outcome.INTERRUPTED) if number == 1 else ("succeeded", Outcome.SUCCEEDED)
        entries += [
            journal.RequestedEntry(number, "a", "d", gpus, None, time=at),
            journal.GrantedEntry(number, "9", {"n1": gpus}, seconds_left, time=at),
            journal.PlacedEntry("1", number, ["n1"], "log", time=at),
            journal.RunningEntry("1", (), "", time=at),
            journal.DoneEntry("1", *ending, "", seconds, (), {}, failure * (number == 1), time=at + seconds),
            journal.EndedEntry(number, "", time=at + seconds),
        ]
    jsonl.append(folder / "journal.jsonl", *entries)
    return RunRecord(RunFolder(folder))


@pytest.mark.parametrize(
    ("failure", "allocation", "baseline_seconds", "is_compared"),
    [
        pytest.param("allocation_lost", {}, 114, False, id="preempted, as a plain job would be"),
        pytest.param("allocation_lost", {"gpus": 2}, 114, True, id="preempted in a wider allocation"),
        pytest.param("allocation_lost", {"seconds_left": 100}, 12, True, id="cut off"),
        pytest.param("neighbour_memory", {}, 12, True, id="killed for a neighbour"),
    ],
)
def test_only_what_the_plugin_did_differently_is_compared(tmp_path, failure, allocation, baseline_seconds, is_compared):
    record = record_with_own_allocations(tmp_path, failure, **allocation)
    assert baseline.estimate(record, 110).gpu_hours * 3600 == pytest.approx(baseline_seconds)
    assert bool(baseline.in_words(record, 110)) == is_compared
