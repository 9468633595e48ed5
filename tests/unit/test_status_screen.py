"""The layout of `status`, from a journal that the test writes."""

import re

import pytest
from rich.cells import cell_len

from benchmarks.polling import FakeRun
from snakemake_gpu_executor.cli.status_screen import Screen
from snakemake_gpu_executor.cli.status_view import StatusView
from snakemake_gpu_executor.controller import recovery
from snakemake_gpu_executor.model.results import Outcome
from snakemake_gpu_executor.model.scheduling import PendingReason, Phase, Status
from snakemake_gpu_executor.pool import actions
from snakemake_gpu_executor.protocol import job_log, jsonl
from snakemake_gpu_executor.protocol.paths import RunFolder
from snakemake_gpu_executor.store import journal
from snakemake_gpu_executor.store.records import RunRecord
from snakemake_gpu_executor.store.totals import run_summary
from tests.unit.scripted import Scripted

AWKWARD = "样本" * 40 + "\x1b[2J\n[red]"


@pytest.mark.parametrize(("width", "height"), [(80, 24), (40, 20), (200, 60), (80, 14)])
def test_the_screen_fits_whatever_the_run_has(tmp_path, width, height):
    run = FakeRun(tmp_path, jobs=500, ended=100).folder
    entries = [journal.DagEntry({"train": 400} | {f"rule_{number}": 3 for number in range(50)}, is_partial=False)]
    for number in range(600, 620):
        key = f"{number}.1"
        entries.append(journal.JobEntry(key, str(number), "rule_7", {"sample": AWKWARD}, 1, 1, 1, 1, None, None))
        entries.append(journal.DoneEntry(key, "failed", Outcome.FAILED, "exit code 1", 1, (), {}))
    jsonl.append(run.journal, *entries)
    lines = [
        line.plain for line in Screen(StatusView(RunRecord(run)), shows_all=False, width=width, height=height).lines()
    ]
    assert len(lines) <= height
    assert lines[-1] == "Allocations: 6 running."
    assert max(map(cell_len, lines)) <= width
    assert all(line.isprintable() for line in lines)
    assert "jobs done" in lines[0]
    assert any("more running jobs" in line for line in lines)


@pytest.mark.parametrize(
    ("width", "height", "lines_for_each", "is_whole"),
    [(120, 24, 1, True), (80, 24, 2, True), (80, None, 2, True), (80, 8, 1, False)],
)
def test_a_request_that_would_be_cut_gets_a_line_of_its_own_if_there_is_room(
    tmp_path, monkeypatch, width, height, lines_for_each, is_whole
):
    monkeypatch.setattr(RunRecord, "is_alive", lambda record: True)
    request = "1 node with 4 GPUs, 16 CPUs, 128000 MB for 24 h in gpu-large"
    run = RunFolder(tmp_path)
    jsonl.append(run.journal, journal.RunEntry("slurm", False, "host", 1, 0, False))
    for number in (1, 2, 3):
        jsonl.append(
            run.journal,
            journal.RequestedEntry(number, f"name-{number}", request, 4, None),
            journal.SubmittedEntry(number, f"100{number}"),
            journal.PendingEntry(number, "Priority", None),
        )
    screen = Screen(StatusView(RunRecord(run)), shows_all=False, width=width, height=height)
    lines = [line.plain for line in screen.lines()]
    positions = [index for index, line in enumerate(lines) if re.match(r"100\d +pending +Priority", line)]
    assert positions[1] - positions[0] == lines_for_each
    assert sum(request in line for line in lines) == (3 if is_whole else 0)
    assert max(map(cell_len, lines)) <= width


def test_a_job_that_has_run_is_called_stopped_everywhere_also_if_it_was_to_run_again(tmp_path):
    run = RunFolder(tmp_path)
    entries = [journal.RunEntry("slurm", False, "host", 1, 0, False)]
    for rule in ("running", "preempted", "queued"):
        entries.append(journal.JobEntry(rule, rule, rule, {}, 1, 1, 1, 1, None, None))
    for rule in ("running", "preempted"):
        entries += [journal.PlacedEntry(rule, 1, ["n1"], "log"), journal.RunningEntry(rule, (), "1.0")]
    entries.append(journal.DoneEntry("preempted", "waiting", Outcome.INTERRUPTED, "it was preempted", 1, (), {}))
    jsonl.append(run.journal, *entries, journal.EndedEntry(1, ""), journal.FinishedEntry(holds_lock=False))
    record = RunRecord(run)

    screen = "\n".join(line.plain for line in Screen(StatusView(record), shows_all=True).lines())
    assert screen.startswith("0 of 3 jobs done, 2 stopped, 1 not run.")
    for rule, word in {"running": "stopped", "preempted": "stopped", "queued": "not run"}.items():
        assert re.search(rf"^{rule} +\.+ +0 of 1 +1 {word}$", screen, re.MULTILINE)
        assert re.search(rf"^{rule} +{rule} +{word}\b", screen, re.MULTILINE)
    assert run_summary(record, record.finished)[0].startswith("Jobs: 2 stopped, 1 not run,")


def test_the_summary_counts_the_jobs_that_never_became_ready_as_status_does(tmp_path):
    run = RunFolder(tmp_path)
    jsonl.append(
        run.journal,
        journal.RunEntry("slurm", False, "host", 1, 0, False),
        journal.DagEntry({"early": 1, "late": 3}, is_partial=False),
        journal.JobEntry("early", "1", "early", {}, 1, 1, 1, 1, None, None),
        journal.FinishedEntry(holds_lock=False),
    )
    record = RunRecord(run)
    assert Screen(StatusView(record), shows_all=False).lines()[0].plain == "0 of 4 jobs done, 4 not run."
    assert run_summary(record, record.finished)[0].startswith("Jobs: 4 not run,")


@pytest.mark.parametrize(
    ("is_released", "state", "sentence"),
    [(True, "ending", "It has given back its allocations"), (False, "orphaned", "It left allocations behind")],
)
def test_an_allocation_that_was_given_back_is_not_said_to_be_left_behind(
    tmp_path, monkeypatch, is_released, state, sentence
):
    monkeypatch.setattr(recovery, "find_survivors", RunRecord.unended)
    run = RunFolder(tmp_path)
    entries = [
        journal.RunEntry("slurm", False, "host", 1, 0, False),
        journal.RequestedEntry(1, "name", "1 GPU", 1, None),
        journal.GrantedEntry(1, "15", {"n1": 1}, 3600),
    ]
    if is_released:
        entries.append(journal.ReleasedEntry(1, "the run is over"))
    jsonl.append(run.journal, *entries, journal.FinishedEntry(holds_lock=False))
    screen = "\n".join(line.plain for line in Screen(StatusView(RunRecord(run)), shows_all=False).lines())
    assert sentence in screen
    assert re.search(rf"^15 +{state}", screen, re.MULTILINE)


@pytest.mark.parametrize(
    ("log", "own"),
    [
        ("banner\n    resources: a=1\n\nhello\n[Fri Jan  1]\nError in rule a:\n    shell: x\n", "hello"),
        ("\n    resources: a=1\noops\nRuleException:\nCalledProcessError in file x\nShutting down, this might", "oops"),
        ("\n    resources: a\nRuleException:\nValueError in x\nError in rule b:\n", "RuleException:\nValueError in x"),
        ("\n    resources: a\nMissingOutputException\nShutting down, this might take", "MissingOutputException"),
        ("SyntaxError in the Snakefile\n", "SyntaxError in the Snakefile"),
    ],
)
def test_a_jobs_own_output_is_told_from_snakemakes(log, own):
    assert job_log.own_output(log) == own


def test_the_forecast_heeds_the_expected_start_also_while_another_allocation_runs():
    script = Scripted().add([{"runtime": 540, "pack": False}] * 2)
    script.start(1)
    script.statuses[2] = Status("2", Phase.PENDING, "Priority", PendingReason.BUSY, starts_in=3240)
    script.wait(15)
    assert script.done(actions.PendingAction)[-1].starts_in == 3240
    assert script.pool.forecast(script.now).earliest > 3200
