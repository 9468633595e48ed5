"""What is kept from earlier runs: the history of jobs and cards, and the spellings that a site accepts."""

import json

import pytest

from snakemake_gpu_executor.model.job import Fingerprint
from snakemake_gpu_executor.schedulers.remembered import Remembered
from snakemake_gpu_executor.store.history import MAX_JOBS, History
from tests.harness import ROOT
from tests.unit.virtual import DAY, HOUR, Task, plain, run

KEYS = Fingerprint("rule", "job")


def test_a_file_of_the_first_format_opens_whole_and_is_written_back_the_same(tmp_path):
    history = History()
    sample = ROOT / "tests/memories/format-1.json"
    assert history.load(sample) is None
    assert history.of_job(KEYS) == 812.5
    assert history.of_rule(KEYS) == [(812.5, 14400), (60, None)]
    history.save(tmp_path / "copy")
    assert json.loads((tmp_path / "copy").read_text()) == json.loads(sample.read_text())


def test_a_jobs_runtime_counts_only_for_inputs_of_the_same_size(tmp_path):
    history = History()
    history.note_run(KEYS, 120, DAY, input_bytes=1_000_000)
    history.save(tmp_path / "memory.json")
    history = History()
    history.load(tmp_path / "memory.json")
    assert [history.of_job(KEYS, size) for size in (1_000_000, 1_000_900, None, 5_000_000, 0)] == [120] * 3 + [None] * 2


def test_a_runtime_that_was_stored_without_a_size_counts_for_any():
    history = History()
    history.load(ROOT / "tests/memories/format-1.json")
    assert history.of_job(KEYS, 5_000_000) == 812.5


def test_cards_and_observed_usage_of_the_first_format_open_whole(tmp_path):
    history = History()
    path = tmp_path / "memory.json"
    path.write_bytes((ROOT / "tests/memories/gpus-format-1.json").read_bytes())
    assert history.load(path) is None
    history.save(path)
    history = History()
    history.load(path)
    assert history.cards == {"/n1/a100": 81920}
    (sample,) = history.samples["rule"]
    assert (sample.gpu_mb, sample.gpu_percent, sample.mem_mb, sample.cpus) == (922, 6, 2253, 1)  # without the margin


def test_samples_of_the_first_format_open_whole_and_are_written_back_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr("time.time", lambda: 1798700000.0)
    history = History()
    sample = ROOT / "tests/memories/samples-format-1.json"
    assert history.load(sample) is None
    assert [one.sharers for one in history.samples["rule"]] == [1, 7.5]
    history.save(tmp_path / "copy")
    assert json.loads((tmp_path / "copy").read_text()) == json.loads(sample.read_text())


def test_cards_and_samples_expire_although_runs_go_on_and_only_a_measurement_renews_them(tmp_path, monkeypatch):
    path = tmp_path / "memory.json"
    path.write_bytes((ROOT / "tests/memories/gpus-format-1.json").read_bytes())
    began = path.stat().st_mtime
    kept = []
    for days in (0, 20, 40):
        monkeypatch.setattr("time.time", lambda days=days: began + days * DAY)
        history = History()
        history.load(path)
        kept.append((sorted(history.cards), list(history.samples)))
        history.note_cards({"/n2/": 40960})
        history.note_samples(history.samples)
        history.save(path)
    assert kept == [(["/n1/a100"], ["rule"]), (["/n1/a100", "/n2/"], ["rule"]), (["/n2/"], [])]


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b'{"format": 1, "jobs": {"job": 5',
        b"\xff\xfe\x00",
        b"[]",
        b'{"format": 1, "jobs": {"job": 5}, "rules": {}, "waits": {}, "cards": {"/n1/": -1}}',
        b'{"format": "one"}',
        b'{"format": 1, "jobs": {"job": NaN}, "rules": {}, "waits": {}}',
        b'{"format": 1, "jobs": {"job": 5}, "rules": {"rule": [[-1, 60]]}, "waits": {}}',
    ],
)
def test_a_damaged_file_is_named_not_used_and_replaced(tmp_path, content):
    history = History()
    path = tmp_path / "memory.json"
    path.write_bytes(content)
    assert "cannot be read" in history.load(path)
    assert history.of_job(KEYS) is None
    history.save(path)
    assert History().load(path) is None


def test_a_later_releases_file_is_left_alone(tmp_path):
    history = History()
    path = tmp_path / "memory.json"
    path.write_text('{"format": 2}')
    assert "later release" in history.load(path)
    history.save(path)
    assert path.read_text() == '{"format": 2}'


def test_the_history_stays_small_and_keeps_the_latest(tmp_path):
    history = History()
    path = tmp_path / "memory.json"
    for number in range(3 * MAX_JOBS):
        history.note_run(Fingerprint(f"{number % 1000:016}", f"{number:016}"), 12345.678, DAY, 10**12)
    history.save(path)
    history.load(path)
    assert path.stat().st_size < 2_000_000
    assert [history.of_job(Fingerprint("", f"{n:016}")) for n in (0, 3 * MAX_JOBS - 1)] == [None, 12345.7]


def test_runtimes_that_are_wrong_for_unseen_reasons_cut_nothing_off():
    history = History()
    site = {"queue_wait": 30}
    run([Task("work", 60, 6 * HOUR)] * 24, site, history=history)
    tasks = [Task("work", 2 * HOUR + 600 * index, 6 * HOUR) for index in range(24)]
    trace = run(tasks, site, history=history)
    assert trace.cut_off == 0
    assert trace.wall < 1.1 * plain(tasks, site).wall
    assert trace.billed < 1.1 * trace.used


def test_spellings_last_a_week_and_a_later_releases_file_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    stored = tmp_path / "snakemake-gpu/spellings.json"
    stored.parent.mkdir()
    stored.write_bytes((ROOT / "tests/memories/spellings-format-1.json").read_bytes())
    site = "c 6817 2026-01-05T08:00:00 gpu"
    for days, spelling in ((6, {"memory": "mem-per-cpu", "gpus": "gpus"}), (8, {})):
        monkeypatch.setattr("time.time", lambda days=days: 1767600000.0 + days * 86400)
        assert Remembered().of(site) == spelling
    for text, spelling in (("{torn", {"time": "none"}), ('{"format": 2, "sites": []}', {})):
        stored.write_text(text)
        Remembered().keep(site, {"time": "none"})
        assert Remembered().of(site) == spelling
    assert stored.read_text() == text
