"""Mailboxes, the journal and a run's other files: growing, torn, damaged, older and newer. Whether a run is alive."""

import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
import types
import typing
from fractions import Fraction

import msgspec
import pytest

from snakemake_gpu_executor import cli
from snakemake_gpu_executor.cli import common, status
from snakemake_gpu_executor.controller import recovery
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.results import Outcome
from snakemake_gpu_executor.model.scheduling import Phase, Status
from snakemake_gpu_executor.pool import actions, events
from snakemake_gpu_executor.protocol import jsonl, messages, versioned
from snakemake_gpu_executor.protocol.agent_config import AgentConfig
from snakemake_gpu_executor.protocol.messages import Leaving
from snakemake_gpu_executor.protocol.paths import RUNS, RunFolder
from snakemake_gpu_executor.schedulers import registry
from snakemake_gpu_executor.store import invocation, journal, lease, liveness, records
from snakemake_gpu_executor.store.liveness import Claim
from snakemake_gpu_executor.store.records import RunRecord
from snakemake_gpu_executor.store.totals import gpu_seconds_lingered
from tests.harness import ROOT, wait_for

JOURNAL = ROOT / "tests/journals/format-1.jsonl"
RESUMED_JOURNAL = ROOT / "tests/journals/format-1-resumed.jsonl"
ONE, TWO, THREE = (jsonl.encode(Leaving(why)) for why in "123")


def reader_of(path):
    return jsonl.Reader(path, messages.FromAgent)


def lines_of(path):
    return path.read_bytes().splitlines(keepends=True)


def append_bytes(path, data):
    with path.open("ab") as file:
        file.write(data)


def make_old(path):
    os.utime(path, (1, 1))


@pytest.fixture
def run(tmp_path):
    folder = RunFolder(tmp_path / RUNS / "old")
    folder.path.mkdir(parents=True)
    shutil.copy(JOURNAL, folder.journal)
    return folder


@pytest.fixture
def no_waiting(monkeypatch):
    def refuse(seconds):
        raise AssertionError("the code waits")

    monkeypatch.setattr(time, "sleep", refuse)


# Mailboxes


@pytest.mark.parametrize("unfinished", [TWO[:-3], bytes(len(TWO)) + THREE], ids=["torn", "not arrived"])
def test_an_unfinished_record_is_left_for_later(tmp_path, unfinished):
    path = tmp_path / "box"
    path.write_bytes(ONE + unfinished)
    reader = reader_of(path)
    assert reader.poll() == [Leaving("1")]
    path.write_bytes(ONE + TWO + THREE)
    assert (reader.read(), reader.read()) == ([Leaving("2"), Leaving("3")], [])
    assert reader.damaged == 0


@pytest.mark.parametrize("tail", [bytes(9), bytes(9) + TWO[9:]], ids=["all of a line", "part of a line"])
def test_a_hole_at_the_tail_may_last_any_time(tmp_path, no_waiting, tail):
    path = tmp_path / "box"
    path.write_bytes(ONE + tail)
    make_old(path)
    reader = reader_of(path)
    assert reader.read() == [Leaving("1")]
    path.write_bytes(ONE + TWO)
    assert (reader.read(), reader.damaged) == ([Leaving("2")], 0)


def test_a_hole_that_whole_lines_have_long_followed_costs_one_line(tmp_path, monkeypatch):
    monkeypatch.setattr(jsonl, "HOLE_TIMEOUT", 0.2)
    path = tmp_path / "box"
    path.write_bytes(ONE + bytes(len(TWO)) + THREE)
    polled = reader_of(path)
    assert polled.poll() == [Leaving("1")]
    assert wait_for(polled.poll) == [Leaving("3")]
    assert polled.damaged == 1
    assert reader_of(path).read() == [Leaving("1"), Leaving("3")]


def test_only_the_torn_tail_is_dropped(tmp_path):
    path = tmp_path / "box"
    whole = ONE + bytes(len(TWO)) + THREE
    path.write_bytes(whole + TWO[:5] + bytes(5))
    jsonl.drop_torn_tail(path)
    assert path.read_bytes() == whole


def test_a_write_that_does_not_fit_leaves_no_half_record(tmp_path):
    path = tmp_path / "box"
    jsonl.append(path, Leaving("1"))
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(ONE) + 4, limits[1]))
    try:
        with pytest.raises(OSError):
            jsonl.append(path, Leaving("2"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    jsonl.append(path, Leaving("3"))
    assert reader_of(path).read() == [Leaving("1"), Leaving("3")]
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_file_name_that_is_not_utf_8_survives(tmp_path):
    jsonl.append(tmp_path / "box", message := Leaving("caf\udce9"))
    assert reader_of(tmp_path / "box").read() == [message]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('{"type":"paused","job":"1.1"}', "type 'paused', from a newer release. Upgrade"),
        ('{"type":"started","job":7}', r"damaged record \(Expected `str`, got `int` - at `\$.job`"),
        ("[]", "damaged record"),
        ('{"type":"beat', "damaged record"),
        ('{"type":["beat"]}', "damaged record"),
        pytest.param("[" * 100_000, "damaged record", id="nested"),
    ],
)
def test_a_message_that_cannot_be_read_says_why_and_is_skipped(tmp_path, line, words):
    with pytest.raises(GpuError, match=words):
        jsonl.decode(line, messages.FromAgent, "box")
    (tmp_path / "box").write_bytes(ONE + f"{line}\n".encode() + TWO)
    reader = reader_of(tmp_path / "box")
    assert (reader.poll(), reader.damaged) == ([Leaving("1"), Leaving("2")], 1)


def test_a_record_that_was_appended_to_a_torn_line_is_read(tmp_path):
    (tmp_path / "box").write_bytes(ONE[:-5] + TWO)
    reader = reader_of(tmp_path / "box")
    assert (reader.poll(), reader.damaged) == ([Leaving("2")], 1)


@pytest.mark.parametrize(("stored", "words"), [({"protocol": 99}, "a newer release"), ({}, "an older release")])
def test_an_agent_refuses_a_run_of_another_release(tmp_path, stored, words):
    (tmp_path / "agent.json").write_text(json.dumps({"backend": "slurm"} | stored))
    with pytest.raises(GpuError, match=words):
        AgentConfig.read(tmp_path / "agent.json")


def test_cancel_speaks_as_every_release_expects():
    assert jsonl.encode(messages.Release()) == b'{"type":"release"}\n'
    assert jsonl.encode(messages.Fence()) == b'{"type":"fence"}\n'
    assert jsonl.encode(messages.Superseded(2)) == b'{"type":"superseded","session":2}\n'


@pytest.mark.parametrize(
    ("base", "unions"),
    [(journal.BaseEntry, [journal.Entry]), (events.BaseEvent, [events.Event]), (actions.BaseAction, [actions.Action])],
    ids=["journal", "events", "actions"],
)
def test_every_record_is_frozen_and_in_its_union(base, unions):
    kinds = {kind for union in unions for kind in typing.get_args(union)}
    assert kinds == set(base.__subclasses__())
    assert all(kind.__struct_config__.frozen for kind in [*kinds, *messages.Message.__subclasses__()])


# The journal


def test_a_journal_of_format_1_opens_whole(run):
    for line in JOURNAL.read_bytes().splitlines():
        assert json.loads(jsonl.encode(jsonl.decode(line, journal.Entry, ""))).items() >= json.loads(line).items()
    record = RunRecord(run)
    states = {job.rule: job.state for job in record.jobs.values()}
    assert states == {"train": "succeeded", "pair": "succeeded", "broken": "failed"}
    (train,) = (job for job in record.jobs.values() if job.rule == "train")
    assert [start.outcome for start in train.starts] == ["interrupted", "succeeded"]
    assert (train.wildcards, train.starts[-1].devices) == ({"i": "0"}, (("n2", "0"),))
    assert all(allocation.state == "ended" for allocation in record.allocations.values())
    assert record.finished
    assert not record.left_out


def test_a_switch_that_the_first_release_stored_as_it_was_given_still_opens(run):
    run.journal.write_text(JOURNAL.read_text().replace('"keep_logs":false', '"keep_logs":1'))
    assert RunRecord(run).header.keep_logs


def test_status_prints_for_that_journal_what_the_first_release_did(run, tmp_path, capsys):
    assert cli.main(["status", "--json", "--directory", str(tmp_path)]) == 0
    status = json.loads(capsys.readouterr().out)
    assert [(rule["done"], rule["failed"]) for rule in status.pop("rules")] == [(1, 0), (1, 0), (0, 1)]
    assert status == json.loads(JOURNAL.with_suffix(".status.json").read_text())


def test_a_journal_of_a_later_format_asks_for_an_upgrade(run):
    run.journal.write_text('{"event": "run", "time": 0, "format": 99}\n')
    with pytest.raises(GpuError, match=r"format 99.*Upgrade"):
        RunRecord(run)


def test_a_newer_releases_events_are_left_out_with_a_notice(run, tmp_path, capsys):
    run.journal.write_text(JOURNAL.read_text().replace('"pid"', '"new":1,"pid"') + '{"event":"teleported","time":0}\n')
    assert cli.main(["status", "--directory", str(tmp_path)]) == 0
    printed = capsys.readouterr()
    assert "2 of 3 jobs done, 1 failed" in printed.out
    assert "type 'teleported', from a newer release" in printed.err
    assert "damaged" not in printed.err


def test_a_resumed_journal_of_format_1_opens_whole(run):
    shutil.copy(RESUMED_JOURNAL, run.journal)
    record = RunRecord(run)
    assert (record.holder.session, record.holder.host, record.session) == (2, "login1", 2)
    assert (record.header.pid, record.pids_are_ours) == (7328, False)
    assert [(job.state, len(job.starts)) for job in record.jobs.values()] == [("succeeded", 1)] * 2
    assert (len(record.concluded), record.begun, record.holds_lock, record.left_out) == (3, set(), False, None)
    assert gpu_seconds_lingered(record, record.finished) == pytest.approx(1.256)


def test_what_a_resume_needs_is_taken_from_the_latest_entries(run):
    record = RunRecord(run)
    job = record.jobs["3.1"]
    assert (job.failure, job.reruns, job.next_needs, record.learned) == ("", 0, (), None)
    learned = journal.LearnedEntry({"n1": 5.0}, [{"gpus": float("inf"), "scope": ["any", 1]}])
    jsonl.append(
        run.journal,
        journal.LearnedEntry({}, []),
        learned,
        journal.DoneEntry("3.1", "waiting", Outcome.FAILED, "", 1, (), {}, "gpu_memory", 2, ("own_gpu",)),
        journal.ResumedEntry(2, *lease.this_process(), pid_space=liveness.pid_space()),
    )
    record.refresh()
    assert (job.failure, job.reruns, job.next_needs, record.learned) == ("gpu_memory", 2, ("own_gpu",), learned)
    assert record.pids_are_ours


def shown(record):
    """Everything about the jobs and allocations that `status` and `report` use."""
    jobs = [(job.key, job.state, job.starts) for job in record.jobs.values()]
    return record.header.pid, record.allocations, jobs, record.round_trips, record.left_out


@pytest.mark.parametrize("sample", [JOURNAL, RESUMED_JOURNAL], ids=lambda path: path.name)
def test_a_record_that_follows_a_journal_equals_one_that_reads_it_at_once(run, sample):
    run.journal.write_bytes(b"")
    record = RunRecord(run)
    data = sample.read_bytes()
    for offset in range(0, len(data), 97):
        append_bytes(run.journal, data[offset : offset + 97])
        record.refresh()
        assert shown(record) == shown(RunRecord(run))
    run.journal.write_bytes(b"?" * len(data))  # What has been read is not read again.
    assert not record.refresh()
    assert record.finished


def test_entries_from_the_mailboxes_count_once_when_a_resume_journals_them(run):
    run.journal.write_bytes(b"".join(lines_of(JOURNAL)[:5]))
    placed = journal.PlacedEntry("1.1", 1, ["n1"], "log")
    record = RunRecord(run)
    record.apply(placed)
    assert not record.refresh()
    assert record.jobs["1.1"].state == "starting"
    jsonl.append(run.journal, placed)
    assert record.refresh()
    assert len(record.jobs["1.1"].starts) == 1


def test_each_poll_of_status_equals_a_new_status(run, monkeypatch):
    monkeypatch.setattr(common, "condition", lambda record: ("live", 2e9))
    monkeypatch.setattr(time, "time", lambda: 2e9)
    run.journal.write_bytes(b"")
    view = status.StatusView(RunRecord(run))
    renumbered = journal.JobEntry("1.1", "7", "train", {}, 1, 1, 1, 1, None, None)
    for line in [*lines_of(JOURNAL), jsonl.encode(renumbered)]:
        append_bytes(run.journal, line)
        view.refresh()
        assert view.data() == status.StatusView(RunRecord(run)).data()


@pytest.mark.parametrize("value", ["plain", "é🙂", "caf\udce9"], ids=["ASCII", "UTF-8", "not UTF-8"])
def test_status_prints_any_wildcard_as_ascii_json(run, tmp_path, capsys, value):
    jsonl.append(run.journal, journal.JobEntry("9.1", "9", "work", {"w": value}, 1, 1, 1, 1, None, None))
    assert cli.main(["status", "--json", "--directory", str(tmp_path)]) == 0
    assert json.dumps({"w": value}) in capsys.readouterr().out


# Damaged journals


def with_wrong_type(line, draw):
    fields = json.loads(line)
    fields[draw.choice(list(fields))] = draw.choice([[[1]], {"a": {}}, None, "nan", 1e300, -1, True])
    return jsonl.encode(fields)


def with_hole(line, draw):
    start, end = sorted(draw.sample(range(len(line) + 1), 2))
    return line[:start] + bytes(end - start) + line[end:]


DAMAGES = {
    "garbage": lambda line, draw: draw.randbytes(40).replace(b"\n", b"?") + b"\n",
    "cut": lambda line, draw: line[: draw.randrange(1, len(line) - 1)],
    "not UTF-8": lambda line, draw: line[:12] + b"\xff" + line[13:],
    "wrong type": with_wrong_type,
    "hole": with_hole,
    "all NUL": lambda line, draw: bytes(len(line)),
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("sample", [JOURNAL, RESUMED_JOURNAL], ids=lambda path: path.name)
def test_any_damaged_line_costs_only_that_line(run, tmp_path, monkeypatch, capsys, no_waiting, sample, damage):
    monkeypatch.setattr(recovery, "find_survivors", lambda record: [])
    draw = random.Random(damage)
    lines = lines_of(sample)
    shutil.copy(sample, run.journal)
    intact = RunRecord(run)
    run.logs.mkdir()
    for job in intact.jobs.values():
        (run.path / job.starts[-1].log).write_text("printed\n")
    where = ["--directory", str(tmp_path)]

    for index, line in enumerate(lines):
        run.journal.write_bytes(b"".join([*lines[:index], DAMAGES[damage](line, draw), *lines[index + 1 :]]))
        make_old(run.journal)
        for command in (["status", "--all"], ["status", "--json"], ["report", "-o", str(tmp_path / "report.html")]):
            assert cli.main(command + where) == 0, line
        failures = [job.key for job in intact.jobs.values() if cli.main(["logs", job.jobid, *where]) != 0]
        assert all(f'"job":"{key}"'.encode() in line for key in failures), line
        if damage == "wrong type":  # The new value may be valid, and then changes what the line says.
            continue
        record = RunRecord(run)
        assert record.jobs.keys() == intact.jobs.keys(), line
        job_ids = [allocation.job_id for allocation in record.allocations.values()]
        assert job_ids == [allocation.job_id for allocation in intact.allocations.values()], line
        if index < len(lines) - 1:
            assert "1 damaged line" in record.left_out, line
            assert record.finished or b'"finished"' in line


@pytest.fixture
def cancelled_jobs(monkeypatch):
    """Stands in for a Slurm that runs every job until it is cancelled, and lists what was cancelled."""
    cancelled = []

    def status_of(jobs):
        return {job.name: Status(job.job_id, Phase.ENDED if job in cancelled else Phase.RUNNING) for job in jobs}

    scheduler = types.SimpleNamespace(status=status_of, cancel=cancelled.extend)
    monkeypatch.setattr(registry.BACKENDS["slurm"], "client", lambda backend: scheduler)
    return cancelled


@pytest.mark.parametrize("lost", ["run", "requested", "submitted", "job", "placed"])
def test_a_dead_run_with_a_lost_line_still_knows_what_runs_and_is_cancelled(run, tmp_path, cancelled_jobs, lost):
    lines = [b"?\n" if json.loads(line)["event"] == lost else line for line in lines_of(JOURNAL)[:8]]
    run.journal.write_bytes(b"".join(lines))
    name = "snakemake-20261225-080640-759f-1"
    allocation = run.allocation(1)
    allocation.path.mkdir()
    allocation.script.write_text(f"#!/bin/bash\nexec python -m agent 'a folder' {name}\n")
    AgentConfig("slurm").write(allocation.config)

    job = RunRecord(run).jobs["1.1"]
    assert (job.state, job.starts[-1].allocation, job.starts[-1].log) == ("running", 1, "logs/train-1.1-1.log")
    assert job.rule == "train"
    assert cli.main(["cancel", "--directory", str(tmp_path)]) == 0
    assert cancelled_jobs == [(name, "1", None)]
    assert not RunRecord(run).unended()


# Private files


class Share(msgspec.Struct):
    fraction: Fraction


def test_a_private_file_is_read_only_if_it_is_whole_and_of_this_release(tmp_path):
    path = tmp_path / "share.json"

    def read():
        return versioned.read_private(path, Share, lambda _, text: Fraction(text))

    assert read() is None
    versioned.write_private(path, Share(Fraction(1, 3)), str)
    assert read() == Share(Fraction(1, 3))
    assert list(tmp_path.iterdir()) == [path]
    whole = path.read_bytes()
    later = whole.replace(b":%d}" % versioned.PROTOCOL, b":999}")
    for content in (b"", b"[]", b"\xff", whole[:-3], whole.replace(b"1/3", b"1/0"), later):
        path.write_bytes(content)
        assert read() is None


def test_another_releases_run_says_so_and_can_be_cancelled(run, tmp_path, capsys, cancelled_jobs):
    shutil.copytree(ROOT / "tests/takeovers/another-release", run.path, dirs_exist_ok=True)
    run.journal.write_bytes(b"".join(lines_of(RESUMED_JOURNAL)[:16]))
    make_old(run.heartbeat_of(2))
    where = ["--directory", str(tmp_path)]
    assert invocation.read(run) is None
    for command in (["resume"], ["cancel", "1"]):
        assert cli.main(command + where) == 1
        assert "was started by another release" in capsys.readouterr().err
    assert cli.main(["cancel", *where]) == 0
    assert [job.job_id for job in cancelled_jobs] == ["1"]
    assert RunRecord(run).holder.session == 3


def test_of_two_claims_one_wins_and_an_unreadable_one_counts(run):
    assert [liveness.acquire(run, Claim(2, "here", pid, 0)) for pid in (1, 2)] == [True, False]
    record = RunRecord(run)
    assert record.holder.pid == 1
    (run.path / "claim-copy.jsonl").touch()
    for session, content in enumerate([b"", b'{"protocol": 999}\n', b"\xff\n"], start=3):
        run.heartbeat_of(session).write_bytes(content)
        record.refresh()
        assert (record.holder.session, record.holder.pid) == (session, 0)


# Whether a run is alive


def begin(run, process, pid_space):
    """Leaves a run with one heartbeat, as the given process would."""
    run.journal.write_bytes(jsonl.encode(journal.RunEntry("local", True, *process, False, pid_space=pid_space)))
    jsonl.append(run.heartbeat, messages.Beat())
    return RunRecord(run)


def ended_process():
    child = subprocess.Popen(["true"])
    child.wait()
    return lease.this_process()._replace(pid=child.pid)


def test_a_process_id_decides_at_once_in_our_own_pid_space(run, no_waiting):
    assert begin(run, lease.this_process(), liveness.pid_space()).is_alive()
    assert begin(run, lease.this_process(), "").is_alive()
    assert not begin(run, ended_process(), liveness.pid_space()).is_alive()


@pytest.mark.parametrize("doubt", ["other pid space", "unknown pid space", "other user", "stepped clock"])
def test_the_heartbeat_decides_where_a_process_id_may_mislead(run, monkeypatch, doubt):
    process = ended_process()
    pid_space = {"other pid space": "other", "unknown pid space": ""}.get(doubt, liveness.pid_space())
    if doubt == "other user":
        monkeypatch.setattr(RunFolder, "is_ours", False)
    if doubt == "stepped clock":
        process = lease.this_process()._replace(process_started=time.time() - 86400)
    record = begin(run, process, pid_space)
    waits = []

    def beat_while_waiting(seconds):
        waits.append(seconds)
        jsonl.append(run.heartbeat, messages.Beat())

    monkeypatch.setattr(time, "sleep", beat_while_waiting)
    monkeypatch.setattr(records, "HEARTBEAT_TIMEOUT", 1000)
    assert record.is_alive()
    record.refresh()
    assert record.is_alive()
    assert len(waits) == 1, "the second poll remembers the growth"
    make_old(run.heartbeat)
    assert not RunRecord(run).is_alive()
    assert len(waits) == 1, "a heartbeat that stopped long ago is not waited for"


def test_a_process_that_only_looks_like_the_holder_does_not_keep_a_run_alive(run, monkeypatch):
    monkeypatch.setattr(records, "HEARTBEAT_TIMEOUT", 0.1)
    assert not begin(run, lease.this_process(), "another container").is_alive()


HOLDER = """
import pathlib, sys
from snakemake_gpu_executor.protocol import jsonl, paths
from snakemake_gpu_executor.store import journal, lease, liveness
run = paths.RunFolder(pathlib.Path(sys.argv[1]))
lease.RunLease(run).heartbeat()
jsonl.append(run.journal, journal.RunEntry("local", True, *lease.this_process(), False, pid_space=liveness.pid_space()))
print(flush=True)
sys.stdin.read()
"""


def test_a_run_in_another_pid_namespace_lives_until_its_heartbeat_stops(run, monkeypatch):
    unshare = ["unshare", "--pid", "--fork", "--mount-proc"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot make a PID namespace")
    run.journal.unlink()
    command = [*unshare, sys.executable, "-c", HOLDER, str(run.path)]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        record = RunRecord(run)
        assert (record.header.pid, record.pids_are_ours) == (1, False)
        assert record.is_alive()
        with pytest.raises(lease.Taken):
            lease.RunLease.claim(record)
    monkeypatch.setattr(records, "HEARTBEAT_TIMEOUT", 0.1)
    assert RunRecord(run).is_cut_short()
