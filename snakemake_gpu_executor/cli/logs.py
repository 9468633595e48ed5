"""`snakemake-gpu logs`: prints a job's log, and then the files under its rule's `log:`.

A log can be larger than memory, so it is read and printed in chunks, also inside a JSON string.
"""

import codecs
import contextlib
import itertools
import json
import sys
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from snakemake_gpu_executor.cli import common
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.units import printable
from snakemake_gpu_executor.store import archive
from snakemake_gpu_executor.store.records import UNDER_WAY, JobRecord, RunRecord

# Seconds between two polls with --follow.
POLL_INTERVAL = 0.5

# How much of one log is in memory at a time.
CHUNK_BYTES = 1 << 20


def main(arguments: Namespace) -> int:
    record, job = common.find_job(arguments)
    will_start = arguments.follow and job.state == "waiting"
    if not job.starts and not will_start:
        raise GpuError(f"Job {job.jobid}, {job.label}, has no log: it is {job.state}. {job.message}".strip())
    printer = _LogPrinter(as_json=arguments.json)
    while True:
        # This is decided before the logs are read, so that the last pass gets all that an ended job wrote.
        goes_on = arguments.follow and job.state in UNDER_WAY and record.is_alive()
        if job.starts:
            printer.print_new_text(record, job)
        if not goes_on:
            return 0
        time.sleep(POLL_INTERVAL)
        common.refresh(record)
        job = _same_job(record, job)


def _same_job(record: RunRecord, job: JobRecord) -> JobRecord:
    """Return the job's present record. A resume hands a waiting job over anew, under another key."""
    if job.key in record.jobs:
        return record.jobs[job.key]
    if job.members:
        return record.latest.get(job.members[0], job)
    return job


class _NewText(NamedTuple):
    """What one log has gained. The chunks can be iterated once, while the log is open."""

    log: str
    chunks: Iterable[str] = ()
    is_empty: bool = True


class _LogPosition:
    """Remembers how far one log has been printed."""

    def __init__(self) -> None:
        self._offset = 0
        # A character's bytes may be split between two chunks or two polls.
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def new_text(self, path: Path, log: archive.OpenLog) -> _NewText:
        """Return the text from the last call's end to the log's present size, however much is added meanwhile."""
        start = self._offset
        if log.size < start:  # A rerun has emptied the log.
            start = 0
        self._offset = log.size
        chunks = self._chunks(log.file, start, log.size)
        first_chunk = next(chunks, None)
        if first_chunk is None:
            return _NewText(str(path))
        return _NewText(str(path), itertools.chain([first_chunk], chunks), is_empty=False)

    def _chunks(self, file: IO[bytes], start: int, end: int) -> Iterator[str]:
        file.seek(start)
        remaining = end - start
        while data := file.read(min(remaining, CHUNK_BYTES)):
            remaining -= len(data)
            if text := self._decoder.decode(data):
                yield text


class _LogPrinter:
    """Prints what a job's logs have gained. If the job is run again, the printer goes on into the new start's log."""

    def __init__(self, *, as_json: bool) -> None:
        self._as_json = as_json
        self._positions: defaultdict[Path, _LogPosition] = defaultdict(_LogPosition)
        self._last_printed: str | None = None  # The log that the latest text came from.

    def print_new_text(self, record: RunRecord, job: JobRecord) -> None:
        log = job.starts[-1].log
        path = (record.folder.path / log).resolve()
        is_new_log = path not in self._positions
        with contextlib.ExitStack() as open_logs:
            rule_texts = self._read_rule_logs(record, job, open_logs)
            try:
                opened = open_logs.enter_context(archive.open_log(record.folder, log))
            except FileNotFoundError:
                gone = f"{path} was cleaned up. --gpu-keep-successful-logs keeps such logs."
                if not rule_texts:
                    raise GpuError(gone) from None
                print(f"snakemake-gpu: {gone}", file=sys.stderr)
                own_text = _NewText(str(path))
            else:
                own_text = self._positions[path].new_text(path, opened)

            has_text = not all(text.is_empty for text in (own_text, *rule_texts))
            if not self._as_json:
                self._print_plain(own_text, rule_texts)
            elif has_text or is_new_log:
                _print_json(job, own_text, rule_texts)
        sys.stdout.flush()

    def _read_rule_logs(self, record: RunRecord, job: JobRecord, open_logs: contextlib.ExitStack) -> list[_NewText]:
        texts = []
        for log in job.rule_logs:
            path = record.folder.workdir.resolve() / log
            if path.is_file():
                opened = open_logs.enter_context(archive.open_unpacked(path))
                texts.append(self._positions[path].new_text(path, opened))
        return texts

    def _print_plain(self, own_text: _NewText, rule_texts: list[_NewText]) -> None:
        """Print a heading wherever the output changes to another log. The job's own log needs none at the start."""
        for text in (own_text, *rule_texts):
            if text.is_empty:
                continue
            if text.log != (self._last_printed or own_text.log):
                sys.stdout.write(f"\n==> {printable(text.log)} <==\n")
            sys.stdout.writelines(text.chunks)
            self._last_printed = text.log


def _print_json(job: JobRecord, own_text: _NewText, rule_texts: list[_NewText]) -> None:
    """Print one object on one line, piece by piece:

    {"jobid": "3", "rule": "train", "log": "…", "text": "…", "rule_logs": [{"log": "…", "text": "…"}]}
    """
    write = sys.stdout.write
    write(f'{{"jobid": {json.dumps(job.jobid)}, "rule": {json.dumps(job.rule)}, ')
    _print_json_fields(own_text)
    write(', "rule_logs": [')
    for index, text in enumerate(rule_texts):
        write(", {" if index else "{")
        _print_json_fields(text)
        write("}")
    write("]}\n")


def _print_json_fields(text: _NewText) -> None:
    sys.stdout.write(f'"log": {json.dumps(text.log)}, "text": "')
    for chunk in text.chunks:
        sys.stdout.write(json.dumps(chunk)[1:-1])  # Without the chunk's own quotes.
    sys.stdout.write('"')
