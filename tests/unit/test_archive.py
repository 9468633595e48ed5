"""Packing a finished run's files, and printing logs, packed or not."""

import json
import shutil
import sys
import tracemalloc
import zipfile

import pytest

from snakemake_gpu_executor import cli
from snakemake_gpu_executor.cli import logs
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.results import Outcome
from snakemake_gpu_executor.protocol.paths import RUNS, RunFolder
from snakemake_gpu_executor.store import archive, journal
from snakemake_gpu_executor.store.journal import JournalWriter
from snakemake_gpu_executor.store.records import RunRecord
from tests.harness import ROOT

LOG = "logs/work-1.1-1.log"


@pytest.fixture
def record(tmp_path):
    """Allocation 1 ended well, 2 with a fault, and 3 may still start."""
    run = RunFolder(tmp_path / RUNS / "run")
    run.path.mkdir(parents=True)
    writer = JournalWriter(run.journal)
    writer.add(journal.RunEntry("slurm", False, "host", 1, 0, False))
    for number in (1, 2, 3):
        writer.add(journal.RequestedEntry(number, f"name-{number}", "", 1, None))
        run.allocation(number).path.mkdir()
        run.allocation(number).to_agent.touch()
    writer.add(journal.JobEntry("1.1", "1", "work", {}, 1, 1, 1, 1, None, None, rule_logs=("a.log", "b.log")))
    writer.add(journal.PlacedEntry("1.1", 1, ["n1"], LOG))
    writer.add(journal.DoneEntry("1.1", "succeeded", Outcome.SUCCEEDED, "", 1, (), {}))
    writer.add(journal.EndedEntry(1, ""))
    writer.add(journal.EndedEntry(2, "its node failed"))
    writer.flush()
    run.logs.mkdir()
    (run.path / LOG).write_text("printed\n")
    return RunRecord(run)


def log_of(run):
    with archive.open_log(run, LOG) as log:
        log.file.seek(0)
        return log.file.read(log.size)


def test_what_may_still_be_needed_stays_in_place(record):
    archive.pack(record)
    left = {path.name for path in record.folder.path.iterdir()}
    assert left == {"journal.jsonl", "logs.zip", "allocations.zip", "allocation-2", "allocation-3"}
    assert log_of(record.folder) == b"printed\n"


def test_a_full_disk_loses_nothing(record):
    record.folder.packed_logs.with_suffix(".partial").symlink_to("/dev/full")
    archive.pack(record)
    assert (record.folder.path / LOG).read_text() == "printed\n"
    assert not list(record.folder.path.glob("logs.*"))


def test_format_1_opens_and_a_later_one_asks_for_an_upgrade(tmp_path):
    run = RunFolder(tmp_path)
    shutil.copy(ROOT / "tests/journals/logs-format-1.zip", run.packed_logs)
    assert log_of(run) == b"printed\n"
    with zipfile.ZipFile(run.packed_logs, "a") as packed:
        packed.comment = b'{"format": 2}'
    with pytest.raises(GpuError, match=r"[Uu]pgrade"):
        log_of(run)


@pytest.mark.parametrize("chunk_bytes", [1, 3, logs.CHUNK_BYTES])
@pytest.mark.parametrize("is_packed", [False, True], ids=["plain", "packed"])
def test_what_logs_prints_does_not_depend_on_its_chunks(record, tmp_path, capsys, monkeypatch, chunk_bytes, is_packed):
    monkeypatch.setattr(logs, "CHUNK_BYTES", chunk_bytes)
    own_log = record.folder.path / LOG
    own_log.write_bytes('"é" \\ 🙂\n'.encode() + b"\xff\n")
    own_text = '"é" \\ 🙂\n\ufffd\n'
    (tmp_path / "a.log").write_text("")
    (tmp_path / "b.log").write_text("logged\n")
    if is_packed:
        archive.pack(record)
    command = ["logs", "work", "--directory", str(tmp_path)]

    assert cli.main(command) == 0
    assert capsys.readouterr().out == f"{own_text}\n==> {tmp_path}/b.log <==\nlogged\n"

    assert cli.main([*command, "--json"]) == 0
    rule_logs = [{"log": f"{tmp_path}/a.log", "text": ""}, {"log": f"{tmp_path}/b.log", "text": "logged\n"}]
    expected = {"jobid": "1", "rule": "work", "log": str(own_log), "text": own_text, "rule_logs": rule_logs}
    assert capsys.readouterr().out == json.dumps(expected) + "\n"


def test_the_log_of_a_success_is_not_cut_at_what_looks_like_snakemakes_report(record, tmp_path, capsys):
    text = "[Fri Jan  1]\nError in rule work:\nThe nested workflow tried again, and succeeded.\n"
    (record.folder.path / LOG).write_text(text)
    assert cli.main(["logs", "work", "--directory", str(tmp_path)]) == 0
    assert capsys.readouterr().out == text


@pytest.mark.parametrize("flags", [[], ["--json"]], ids=["text", "json"])
@pytest.mark.parametrize("is_packed", [False, True], ids=["plain", "packed"])
def test_logs_never_holds_a_whole_log_in_memory(record, tmp_path, monkeypatch, flags, is_packed):
    size = 32 << 20
    (record.folder.path / LOG).write_bytes(b"x" * size)
    if is_packed:
        archive.pack(record)
    with (tmp_path / "printed").open("w") as printed, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", printed)
        tracemalloc.start()
        try:
            assert cli.main(["logs", "work", "--directory", str(tmp_path), *flags]) == 0
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert (tmp_path / "printed").stat().st_size >= size
    assert peak < size / 2
