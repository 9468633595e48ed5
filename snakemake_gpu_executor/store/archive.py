"""Packs the many small files of a run that is over, since sites limit the number of files.

See docs/contributing/formats.md.
"""

import contextlib
import json
import os
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

from snakemake_gpu_executor.protocol import versioned
from snakemake_gpu_executor.protocol.paths import AllocationFolder, RunFolder
from snakemake_gpu_executor.store.records import RunRecord

FORMAT = 1


class OpenLog(NamedTuple):
    file: IO[bytes]
    size: int  # In bytes, when the log was opened. Seeking to the end of a packed log would decompress all of it.


def disposable_logs(record: RunRecord) -> list[Path]:
    """Return the logs that may be packed and later deleted: those of successful starts, unless the user keeps them."""
    if record.header.keep_logs:
        return []
    logs = []
    for job in record.jobs.values():
        for start in job.starts:
            if start.outcome == "succeeded":
                logs.append(record.folder.path / start.log)
    return logs


def pack(record: RunRecord) -> None:
    """Move the spare logs, and the folders of the allocations that ended well, into two ZIP files.

    What an error has named stays in place, and so does the mailbox of an allocation that may yet start.
    """
    run = record.folder
    folders = []
    for allocation in record.allocations.values():
        if allocation.ended and not allocation.is_faulty:
            folders.append(run.allocation(allocation.number))
    with contextlib.suppress(OSError):  # On a full disk the files simply stay as they are.
        _move_into(run.packed_logs, disposable_logs(record))
        _move_into(run.packed_allocations, _files_in(folders))
    for folder in folders:
        _remove_if_empty(folder.wrappers)
        _remove_if_empty(folder.loads)
        _remove_if_empty(folder.path)
    _remove_if_empty(run.logs)


def _files_in(folders: Sequence[AllocationFolder]) -> list[Path]:
    files: list[Path] = []
    for folder in folders:
        files.extend(path for path in folder.path.rglob("*") if path.is_file())
    return files


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def _move_into(archive: Path, paths: Sequence[Path]) -> None:
    """Write a new archive, and delete the files once it is on disk. An archive that exists is left as it is."""
    if archive.exists():
        return
    paths = [path for path in paths if path.exists()]
    if not paths:
        return
    with (
        versioned.atomic_write(archive, draft=archive.with_suffix(".partial"), sync=True) as file,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as packed,
    ):
        packed.comment = json.dumps({"format": FORMAT}).encode()
        for path in paths:
            packed.write(path, path.relative_to(archive.parent))
    for path in paths:
        path.unlink()


@contextlib.contextmanager
def open_unpacked(path: Path) -> Iterator[OpenLog]:
    """Open a log that is a file of its own."""
    with path.open("rb") as file:
        yield OpenLog(file, size=file.seek(0, os.SEEK_END))


@contextlib.contextmanager
def open_log(run: RunFolder, log: str) -> Iterator[OpenLog]:
    """Open a job's log by its path in the journal. Raises `FileNotFoundError` if it is neither there nor packed.

    The file's position is not defined, so seek before reading.
    """
    with contextlib.ExitStack() as stack:
        try:
            opened = stack.enter_context(open_unpacked(run.path / log))
        except FileNotFoundError:
            packed = stack.enter_context(zipfile.ZipFile(run.packed_logs))
            versioned.check_format(packed.comment, FORMAT, run.packed_logs)
            if log not in packed.namelist():
                raise
            file = stack.enter_context(packed.open(log))
            opened = OpenLog(file, packed.getinfo(log).file_size)
        yield opened
