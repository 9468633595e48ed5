"""The stored log of a submitted run's batch jobs, and what counts as progress in it."""

import pytest

from snakemake_gpu_executor.protocol import jsonl
from snakemake_gpu_executor.protocol.paths import RunFolder
from snakemake_gpu_executor.protocol.versioned import LaterFormat
from snakemake_gpu_executor.store.batch_log import BatchLog, BeganEntry, HeaderEntry, WaitedEntry
from tests.harness import ROOT

FORMAT_1 = (ROOT / "tests/journals/batch-format-1.jsonl").read_text()


def test_the_first_format_opens_and_a_later_one_is_refused(tmp_path):
    run = RunFolder(tmp_path)
    run.batch_log.write_text(FORMAT_1)
    log = BatchLog(run)
    assert [entry.job_id for entry in log.queued.values()] == ["5", "6"]
    assert (list(log.began), log.waited, log.outcome.state, log.outcome.session) == ([1, 2], {1}, "succeeded", 3)
    run.batch_log.write_text(FORMAT_1.replace('"format":1', '"format":2'))
    with pytest.raises(LaterFormat):
        BatchLog(run)


@pytest.mark.parametrize(
    ("concluded", "begun_anew", "waited", "without_progress"),
    [
        pytest.param([0, 0, 0, 0], [0, 0, 0, 0], [], 3, id="Snakemake keeps dying"),
        pytest.param([0, 0, 0, 0], [0, 0, 0, 0], [1, 2, 3], 0, id="one job takes days"),
        pytest.param([0, 0, 0, 0], [0, 1, 2, 3], [1, 2, 3], 3, id="each successor restarts that job"),
        pytest.param([0, 0, 5, 5], [0, 0, 0, 0], [], 1, id="jobs were done in the second"),
    ],
)
def test_progress(tmp_path, concluded, begun_anew, waited, without_progress):
    run = RunFolder(tmp_path)
    began = map(BeganEntry, range(1, 5), concluded, begun_anew)
    jsonl.append(run.batch_log, HeaderEntry(None), *began, *map(WaitedEntry, waited))
    assert BatchLog(run).jobs_without_progress(4) == without_progress
