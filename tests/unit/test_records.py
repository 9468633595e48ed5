"""Mailboxes, the journal and the pool's recording: torn, damaged, older and newer."""

import json
import resource
import shutil
import signal
import typing

import pytest

from snakemake_gpu_executor import cli
from snakemake_gpu_executor.controller import booking, recording
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.pool import actions, events
from snakemake_gpu_executor.protocol import jsonl, messages
from snakemake_gpu_executor.protocol.agent_config import AgentConfig
from snakemake_gpu_executor.protocol.messages import Leaving
from snakemake_gpu_executor.protocol.paths import RUNS, RunFolder
from snakemake_gpu_executor.store import claims, invocation, journal
from snakemake_gpu_executor.store.records import RunRecord
from tests.harness import ROOT

JOURNAL = ROOT / "tests/journals/format-1.jsonl"
ONE, TWO, THREE = (jsonl.encode(Leaving(why)) for why in "123")


def reader_of(path):
    return jsonl.Reader(path, messages.FromAgent)


@pytest.fixture
def run(tmp_path):
    (folder := RunFolder(tmp_path / RUNS / "old")).path.mkdir(parents=True)
    shutil.copy(JOURNAL, folder.journal)
    return folder


@pytest.mark.parametrize("unfinished", [TWO[:-3], bytes(len(TWO)) + THREE], ids=["torn", "not arrived"])
def test_an_unfinished_record_is_left_for_later(tmp_path, unfinished):
    path = tmp_path / "box"
    path.write_bytes(ONE + unfinished)
    reader = reader_of(path)
    assert reader.read() == [Leaving("1")]
    path.write_bytes(ONE + TWO + THREE)
    assert (reader.read(), reader.read()) == ([Leaving("2"), Leaving("3")], [])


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
    ],
)
def test_a_message_that_cannot_be_read_says_why(tmp_path, line, words):
    (tmp_path / "box").write_text(f"{line}\n")
    with pytest.raises(GpuError, match=words):
        reader_of(tmp_path / "box").poll()


@pytest.mark.parametrize(("stored", "words"), [({"protocol": 99}, "a newer release"), ({}, "an older release")])
def test_an_agent_refuses_a_run_of_another_release(tmp_path, stored, words):
    (tmp_path / "agent.json").write_text(json.dumps({"backend": "slurm"} | stored))
    with pytest.raises(GpuError, match=words):
        AgentConfig.read(tmp_path / "agent.json")


def test_cancel_speaks_as_the_agents_of_every_release_expect():
    assert (
        jsonl.encode(messages.Release()) + jsonl.encode(messages.Fence()) == b'{"type":"release"}\n{"type":"fence"}\n'
    )


@pytest.mark.parametrize(
    ("base", "unions"),
    [(journal.BaseEntry, [journal.Entry]), (events.BaseEvent, [events.Event]), (actions.BaseAction, [actions.Action])],
    ids=["journal", "events", "actions"],
)
def test_every_record_is_frozen_and_in_its_union(base, unions):
    kinds = {kind for union in unions for kind in typing.get_args(union)}
    assert kinds == set(base.__subclasses__())
    assert all(kind.__struct_config__.frozen for kind in [*kinds, *messages.Message.__subclasses__()])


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
    assert json.loads(capsys.readouterr().out) == json.loads(JOURNAL.with_suffix(".status.json").read_text())


def test_a_journal_of_a_later_format_asks_for_an_upgrade(run):
    run.journal.write_text('{"event": "run", "time": 0, "format": 99}\n')
    with pytest.raises(GpuError, match=r"format 99.*Upgrade"):
        RunRecord(run)


def test_a_newer_releases_events_are_left_out_with_a_notice(run, tmp_path, capsys):
    run.journal.write_text(JOURNAL.read_text().replace('"pid"', '"new":1,"pid"') + '{"event":"teleported","time":0}\n')
    assert cli.main(["status", "--directory", str(tmp_path)]) == 0
    printed = capsys.readouterr()
    assert "2 succeeded, 1 failed" in printed.out
    assert "type 'teleported', from a newer release" in printed.err


def test_a_recording_of_a_later_format_asks_for_an_upgrade(tmp_path):
    (tmp_path / "pool.jsonl").write_text('{"type": "begun", "format": 2}\n')
    with pytest.raises(GpuError, match="Upgrade"):
        recording.read(tmp_path / "pool.jsonl")


def test_what_format_1_left_for_a_later_snakemake_opens_whole(tmp_path):
    shutil.copytree(ROOT / "tests/takeovers/format-1", (run := RunFolder(tmp_path / RUNS / "old")).path)
    started = jsonl.decode(run.invocation.read_bytes(), invocation.Invocation, "")
    assert (started.arguments[-2:], started.directory) == (("--gpu-linger", "10m"), "/home/user/work")
    booked = booking.read(run.allocation(1)).booked
    assert (booked.spec.gpus, [(rule, shape.weight) for rule, shape, _ in booked.sized_for]) == (1, [("work", 0.5)] * 2)
    record = RunRecord(run)
    assert (record.holder.session, record.holder.host, record.session) == (2, "login1", 2)
    assert [(job.state, len(job.starts)) for job in record.jobs.values()] == [("succeeded", 1)] * 2
    assert (len(record.concluded), record.begun, record.holds_lock, record.left_out) == (3, set(), False, None)
    assert record.gpu_seconds_lingered(record.finished) == pytest.approx(1.256)


def test_of_two_claims_one_wins_and_a_later_format_asks_for_an_upgrade(run):
    assert [claims.acquire(run, claims.Claim(2, "here", pid, 0)) for pid in (1, 2)] == [True, False]
    assert claims.latest(run).pid == 1
    run.heartbeat_of(3).touch()  # its maker died before it could write
    assert claims.latest(run).session == 3
    readers = {run.heartbeat_of(4): claims.latest, run.invocation: invocation.read}
    for path, read in readers.items():
        path.write_text('{"format": 2}\n')
        with pytest.raises(GpuError, match="Upgrade"):
            read(run)
