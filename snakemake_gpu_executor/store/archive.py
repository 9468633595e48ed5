"""Packs the many small files of a run that is over, since sites count files. docs/formats.md describes the result."""

import contextlib
import json
import os
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from snakemake_gpu_executor.protocol import jsonl
from snakemake_gpu_executor.protocol.paths import AllocationFolder, RunFolder
from snakemake_gpu_executor.store.records import RunRecord

FORMAT = 1


def spare_logs(record: RunRecord) -> list[Path]:
    """Those of successful jobs, unless the user wants them kept."""
    starts = (start for job in record.jobs.values() for start in job.starts if start.outcome == "succeeded")
    return [] if record.header.keep_logs else [record.folder.path / start.log for start in starts]


def pack(record: RunRecord) -> None:
    """What an error has named stays in place, and so does the mailbox of an allocation that may yet start."""
    run = record.folder
    folders = [run.allocation(a.number).path for a in record.allocations.values() if a.ended and not a.is_faulty]
    # On a full disk the files simply stay as they are.
    with contextlib.suppress(OSError):
        _move(spare_logs(record), run.packed_logs)
        _move([path for folder in folders for path in folder.rglob("*") if path.is_file()], run.packed_allocations)
    for folder in (*(AllocationFolder(path).wrappers for path in folders), *folders, run.logs):
        with contextlib.suppress(OSError):
            folder.rmdir()


def _move(paths: Sequence[Path], archive: Path) -> None:
    if archive.exists() or not (paths := [path for path in paths if path.exists()]):
        return
    partial = archive.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as packed:
                packed.comment = json.dumps({"format": FORMAT}).encode()
                for path in paths:
                    packed.write(path, path.relative_to(archive.parent))
            file.flush()
            os.fsync(file.fileno())
        partial.rename(archive)
    finally:
        partial.unlink(missing_ok=True)
    for path in paths:
        path.unlink()


@contextlib.contextmanager
def opened(run: RunFolder, log: str) -> Iterator[IO[bytes]]:
    """A job's log, by its path in the journal. Raises `FileNotFoundError` if it is neither there nor packed."""
    with contextlib.ExitStack() as stack:
        file: IO[bytes]
        try:
            file = stack.enter_context((run.path / log).open("rb"))
        except FileNotFoundError:
            packed = stack.enter_context(zipfile.ZipFile(run.packed_logs))
            jsonl.check_format(packed.comment, FORMAT, run.packed_logs)
            if log not in packed.namelist():
                raise
            file = stack.enter_context(packed.open(log))
        yield file
