"""`snakemake-gpu report --resources`, on journals that the tests write, and its profile in a real Snakemake."""

import json
import re
import subprocess
import sys
from dataclasses import dataclass, field

import pytest
import yaml

from snakemake_gpu_executor import cli
from snakemake_gpu_executor.model.results import Outcome
from snakemake_gpu_executor.protocol import jsonl
from snakemake_gpu_executor.protocol.paths import RUNS
from snakemake_gpu_executor.store import journal

MIB = 2**20
PROFILE = "measured/config.yaml"


@dataclass
class Job:
    """One attempt. Jobs with the same `name` are attempts of one job."""

    peak: int | None = 1000
    minutes: float = 10
    size: float | None = None  # In MiB.
    end: str = "succeeded"  # Or waiting, running, or the cause of a failure.
    interrupted_after: float = 0  # The minutes of an earlier start.
    card: int = 81559
    name: str = ""
    entry: dict = field(default_factory=dict)


def entries_of(job, key):
    declared = {
        "rule": "work",
        "attempt": 1,
        "gpus": 1,
        "mem_mb": 16000,
        "runtime": 7200,
        "members": (job.name or key,),
    }
    size = None if job.size is None else int(job.size * MIB)
    yield journal.JobEntry(key, key, wildcards={"i": key}, tasks=1, cpus=1, input_bytes=size, **declared | job.entry)

    def begin():
        yield journal.PlacedEntry(key, 1, ["n1"], "log", time=1)
        yield journal.RunningEntry(key, (), "", time=1)

    if job.interrupted_after:
        yield from begin()
        seconds = 60 * job.interrupted_after
        yield journal.DoneEntry(key, "waiting", Outcome.INTERRUPTED, "", seconds, (), {}, "allocation_lost")
    if job.end == "waiting":
        return
    yield from begin()
    usage = {"gpu_total_mb": job.card}
    if job.peak:
        usage["mem_mb"] = job.peak
    if job.end == "succeeded":
        yield journal.DoneEntry(key, "succeeded", Outcome.SUCCEEDED, "", 60 * job.minutes, (), usage)
    elif job.end != "running":
        yield journal.DoneEntry(key, "failed", Outcome.FAILED, "", 60 * job.minutes, (), usage, job.end)


@pytest.fixture
def report(tmp_path, monkeypatch, capsys):
    """Call it with the jobs of a new run, which ends after an hour. It returns what `report` prints."""
    monkeypatch.chdir(tmp_path)

    def run(jobs, flags=("--resources", PROFILE), code=0):
        folder = tmp_path / RUNS / f"run-{len(list(tmp_path.glob(f'{RUNS}/*')))}"
        folder.mkdir(parents=True)
        entries = [journal.RunEntry("slurm", False, "login", 1, 0, False, time=0)]
        for number, job in enumerate(jobs):
            entries += entries_of(job, str(number))
        jsonl.append(folder / "journal.jsonl", *entries, journal.FinishedEntry(time=3601))
        assert cli.main(["report", *flags]) == code
        return "".join(capsys.readouterr())

    return run


def written():
    with open(PROFILE) as file:
        return yaml.safe_load(file).get("set-resources", {})


def like(count=3, **entry):
    return [Job(entry=entry) for _ in range(count)]


def growing(sizes=(20, 40, 80, 120, 160, 200), noise=(30, -40, 0, 90, -60, 10)):
    return [Job(1000 + 20 * size + off, size / 4, size) for size, off in zip(sizes, noise, strict=True)]


def test_the_profile_has_the_largest_use_with_a_margin_and_the_output_says_what_that_saves(report):
    output = report([Job(800, 5), Job(2000, 20), Job(900, 35)])
    assert written() == {"work": {"mem_mb": 3072, "runtime": 70}}
    assert "3.1 GB-hours of memory in place of 16.0" in output
    assert "3 h 30 min of runtime in place of 6 h" in output
    assert "--workflow-profile measured" in output
    assert "try mem_mb=3072" in output


def test_json_has_the_proposals_and_savings_and_writes_no_profile_unasked(report, tmp_path):
    data = json.loads(report([*like(), *like(1, rule="once")], flags=["--json"]))
    proposals = {(proposal["rule"], proposal["resource"]): proposal for proposal in data["proposals"]}
    assert proposals["work", "mem_mb"]["value"] == 1536
    assert proposals["once", "runtime"]["value"] is None
    assert "1 job" in proposals["once", "runtime"]["reason"]
    assert data["savings"]["mem_mb"] == pytest.approx({"before": 8, "after": 0.768})
    assert data["savings"]["runtime"] == pytest.approx({"before": 6, "after": 1})
    assert data["profile"] is None
    assert not (tmp_path / "measured").exists()


def test_short_and_small_jobs_get_the_floors(report):
    report([Job(20, 0.02)] * 3)
    assert written() == {"work": {"mem_mb": 512, "runtime": 2}}


@pytest.mark.parametrize(
    ("jobs", "reason"),
    [
        (like(2), "2 jobs measured"),
        (like(3) + [Job(end="waiting")] * 4, "only 3 of its 7 jobs"),
        ([Job(size=10)] * 3 + [Job(size=50, end="waiting")], "larger inputs"),
        ([Job(size=10)] * 3 + [Job(size=50, end="error")], "larger inputs"),
        ([*like(), Job(end="waiting", entry={"mem_mb": 64000, "runtime": 86400})], "declares more"),
        ([*like(), Job(5000, 60, end="error")], "used more"),
        (like(rule="a+b"), "group"),
        (like(members=("a", "b")), "group"),
        (like() + like(rule="other+work"), "group"),
        (like(mem_mb=1400, runtime=900), "fits"),
    ],
)
def test_a_rule_gets_no_proposal_and_is_told_why(report, jobs, reason):
    output = report(jobs)
    assert written() == {}
    assert re.search(f"mem_mb .*{reason}", output)
    assert re.search(f"runtime .*{reason}", output)


@pytest.mark.parametrize(
    ("jobs", "reason"),
    [
        (like(gpus=0.25), "share a GPU"),
        (like(is_auto=True), "share a GPU"),
        (like(gpu_mb=4000), "share a GPU"),
        ([*like(), Job(card=16384)], "kinds of GPU"),
        ([*like(), Job(end="running")], "used more"),
        ([Job(), Job(), Job(interrupted_after=5)], "2 jobs measured"),
    ],
)
def test_misleading_times_give_no_runtime_and_no_advice_against_that(report, jobs, reason):
    output = report(jobs)
    assert written() == {"work": {"mem_mb": 1536}}
    assert re.search(f"runtime .*{reason}", output)
    assert "try runtime" not in output or "measured" in reason


def test_jobs_without_a_measurement_of_memory_give_only_a_runtime(report):
    report([Job(None)] * 3)
    assert written() == {"work": {"runtime": 20}}


def test_the_starts_of_an_interrupted_job_add_up(report):
    report([*like(), Job(minutes=5, interrupted_after=25)])
    assert written()["work"]["runtime"] == 60


@pytest.mark.parametrize(
    ("cause", "resource", "had"), [("main_memory", "mem_mb", 16584), ("time", "runtime", 120)], ids=["memory", "time"]
)
def test_a_job_that_ran_out_is_a_lower_bound(report, cause, resource, had):
    output = report([*like(), Job(minutes=108, end=cause, entry={"held_mem_mb": 16584})])
    assert written()["work"][resource] > had
    assert "may need still more" in output
    assert all(int(value) > had for value in re.findall(rf"try {resource}=(\d+)", output))


def test_attempts_are_one_job_and_the_first_one_says_what_was_declared(report):
    first = Job(900, end="main_memory", name="a", entry={"mem_mb": 1000})
    second = Job(1900, name="a", entry={"mem_mb": 2000, "attempt": 2})
    assert "2 jobs measured" in report([first, second, Job(500, entry={"mem_mb": 1000})])
    output = report([first, second, *[Job(500, entry={"mem_mb": 1000})] * 2])
    assert written()["work"]["mem_mb"] == 3072
    assert "1900 MB of 1000 MB declared: try mem_mb=3072" in output
    assert "may need still more" not in output


def test_a_rule_that_declares_nothing_saves_against_what_the_site_gave_it(report):
    output = report(like(mem_mb=None, runtime=None, held_mem_mb=8200))
    assert written() == {"work": {"mem_mb": 1536, "runtime": 20}}
    assert "0.8 GB-hours of memory in place of 4.0" in output


def test_memory_for_each_cpu_is_turned_off_since_it_would_win(report):
    report(like(mem_mb=None, held_mem_mb=16200, mem_overrides=("mem_mb_per_cpu",)))
    assert written()["work"] == {"mem_mb": 1536, "mem_mb_per_cpu": 0, "runtime": 20}


def test_a_value_that_differed_between_jobs_is_pointed_out(report):
    assert "function" not in report(like())
    assert re.search("mem_mb .*function", report(like() + like(mem_mb=8000)))


@pytest.mark.parametrize(
    "jobs",
    [
        growing()[:4],
        growing(noise=(3000, -900, 2000, 0, -2500, 0)),
        growing(sizes=(100, 110, 120, 130, 140, 150), noise=(0,) * 6),
        growing(sizes=(20, 21, 22, 23, 24, 400), noise=(90, -80, 60, -90, 0, 0)),
        [Job(1000 + size, size=size) for size in (10, 20, 30, 40, 50)],
        [Job(1000 * size, size=size / 1000) for size in (1, 2, 3, 4, 5)],
        [*growing(), Job()],
    ],
    ids=["few", "noisy", "narrow", "one outlier", "nearly flat", "tiny inputs", "a size unknown"],
)
def test_memory_is_constant_unless_it_clearly_follows_the_inputs(report, jobs):
    report(jobs)
    assert written()["work"]["mem_mb"] >= 1.5 * max(job.peak for job in jobs)


def test_a_second_report_keeps_what_it_has_no_news_of_and_drops_what_was_too_little(report):
    report(like() + like(rule="other") + like(rule="starved"))
    starved = Job(end="main_memory", entry={"rule": "starved", "mem_mb": 1536, "runtime": 1200})
    output = report([*[Job(300, entry={"mem_mb": 1536, "runtime": 1200})] * 3, starved])
    assert written() == {
        "work": {"mem_mb": 512, "runtime": 20},
        "other": {"mem_mb": 1536, "runtime": 20},
        "starved": {"runtime": 20},
    }
    assert "Removed mem_mb of starved" in output


@pytest.mark.parametrize("is_ours", [False, True])
def test_a_file_with_anything_of_the_users_is_left_alone(report, tmp_path, is_ours):
    path = tmp_path / PROFILE
    path.parent.mkdir()
    if is_ours:
        report(like())
    with path.open("a") as file:
        file.write("# Mine.\njobs: 7\n")
    before = path.read_text()
    assert "Name another file" in report(like(rule="other"), code=1)
    assert path.read_text() == before


SNAKEFILE = """
rule all:
    input: "out/30", "out/150"

rule make:
    output: "in/{size}"
    localrule: True
    shell: "truncate -s {wildcards.size}M {output}"

rule work:
    input: "in/{size}"
    output: "out/{size}"
    resources: %s
    shell: "echo {resources.mem_mb} {resources.runtime} > {output}"
"""


def test_a_profile_without_proposals_is_valid(report, tmp_path):
    report(like(1))
    (tmp_path / "Snakefile").write_text(SNAKEFILE % "mem_mb=7777, runtime=5")
    argv = [sys.executable, "-m", "snakemake", "--dry-run", "--workflow-profile", "measured"]
    assert "mem_mb=7777" in subprocess.check_output(argv, stderr=subprocess.STDOUT, text=True)


@pytest.mark.parametrize(
    "declared",
    [
        pytest.param('mem="16GB", runtime="2h"', marks=pytest.mark.since_snakemake(9, 16)),
        "mem_mib=16000",
        "mem_mb_per_cpu=16000, runtime=lambda wildcards, attempt: attempt",
    ],
)
def test_values_that_follow_the_inputs_cover_each_job_and_reach_its_command(report, local, monkeypatch, declared):
    jobs = growing()
    for job in jobs:
        job.entry = {"mem_overrides": ("mem_mb_per_cpu",)} if "per_cpu" in declared else {}
    report(jobs)
    formulas = written()["work"]

    def value(resource, size):
        return round(eval(formulas[resource].replace("input.size_mb", str(size))))

    for job in jobs:
        assert 1.5 * job.peak <= value("mem_mb", job.size) < 1.7 * job.peak
        assert 2 * job.minutes <= value("runtime", job.size) < 2 * job.minutes + 5

    with open(PROFILE) as file:
        local.write(file.read(), PROFILE).write(SNAKEFILE % declared)
    assert "mem_mb=<TBD>" in local.run("--workflow-profile", "measured", "--dry-run")
    local.run("--workflow-profile", "measured")
    expected = {size: (value("mem_mb", size), value("runtime", size)) for size in (30, 150)}
    assert local.contents() == {str(size): f"{mem_mb} {minutes}" for size, (mem_mb, minutes) in expected.items()}
    journalled = local.journal().jobs.values()
    assert {(job.mem_mb, job.runtime / 60) for job in journalled} == set(expected.values())
    assert not any(job.mem_overrides for job in journalled)


def test_the_journal_says_what_memory_a_job_held_and_which_resource_overrode_mem_mb(local):
    local.rules(work=(1, "mem_mb=100, mem_mb_per_cpu=512", "true")).run()
    (job,) = local.journal().jobs.values()
    assert job.mem_overrides == ("mem_mb_per_cpu",)
    assert 512 <= job.held_mem_mb <= 712
