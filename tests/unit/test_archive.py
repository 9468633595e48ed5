import shutil
import zipfile

import pytest

from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.job import Outcome
from snakemake_gpu_executor.protocol.paths import RunFolder
from snakemake_gpu_executor.store import archive, journal
from snakemake_gpu_executor.store.journal import JournalWriter
from snakemake_gpu_executor.store.records import RunRecord
from tests.harness import ROOT

LOG = "logs/work-1.1-1.log"


@pytest.fixture
def record(tmp_path):
    """Allocation 1 ended well, 2 with a fault, and 3 may still start."""
    run = RunFolder(tmp_path)
    writer = JournalWriter(run.journal)
    writer.add(journal.RunEntry("slurm", False, "host", 1, 0, False))
    for number in (1, 2, 3):
        writer.add(journal.RequestedEntry(number, f"name-{number}", "", 1, None))
        run.allocation(number).path.mkdir()
        run.allocation(number).to_agent.touch()
    writer.add(journal.JobEntry("1.1", "1", "work", {}, 1, 1, 1, 1, None, None))
    writer.add(journal.PlacedEntry("1.1", 1, ["n1"], LOG))
    writer.add(journal.DoneEntry("1.1", "succeeded", Outcome.SUCCEEDED, "", 1, (), {}))
    writer.add(journal.EndedEntry(1, ""))
    writer.add(journal.EndedEntry(2, "its node failed"))
    writer.flush()
    run.logs.mkdir()
    (tmp_path / LOG).write_text("printed\n")
    return RunRecord(run)


def log_of(run):
    with archive.opened(run, LOG) as file:
        return file.read()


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
