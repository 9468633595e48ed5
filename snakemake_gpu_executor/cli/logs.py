"""`snakemake-gpu logs`: prints a job's log, and then the files under its rule's `log:`.

Without a job, it prints what the Snakemakes of a submitted run have printed.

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
from snakemake_gpu_executor.controller import batch
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.units import printable
from snakemake_gpu_executor.protocol import job_log, visibility
from snakemake_gpu_executor.store import archive
from snakemake_gpu_executor.store.batch_log import BatchLog, is_submitted
from snakemake_gpu_executor.store.progress import state_in_words
from snakemake_gpu_executor.store.records import UNDER_WAY, JobRecord, RunRecord

# Seconds between two polls with --follow.
POLL_INTERVAL = 0.5

# With --follow, a job's Snakemake gets these seconds to finish its banner, before the log is printed as it is.
BANNER_TIMEOUT = 30.0

# How much of one log is in memory at a time.
CHUNK_BYTES = 1 << 20


def main(arguments: Namespace) -> int:
    if not arguments.job:
        return _print_snakemakes_output(arguments)
    record, job = common.find_job(arguments)
    will_start = arguments.follow and job.state == "waiting"
    if not job.starts and not will_start:
        raise GpuError(
            f"Job {job.jobid}, {job.label}, has no log: it is {state_in_words(job, record)}. {job.message}".strip()
        )
    printer = _LogPrinter(as_json=arguments.json, skips_banner=not (arguments.json or arguments.whole))
    run_watch = _RunWatch(record)
    while True:
        # This is decided before the logs are read, so that the last pass gets all that an ended job wrote.
        goes_on = arguments.follow and job.state in UNDER_WAY and run_watch.goes_on()
        if job.starts:
            printer.print_new_text(record, job, can_wait=goes_on)
        if not goes_on:
            return 0
        time.sleep(POLL_INTERVAL)
        common.refresh(record)
        job = _same_job(record, job)


def _print_snakemakes_output(arguments: Namespace) -> int:
    record = common.read(common.runs(arguments)[-1])
    path = record.folder.snakemake_log
    if not is_submitted(record.folder):
        raise GpuError(
            "Name a job, as in `snakemake-gpu logs train fold=3`. This run was not submitted, so Snakemake's own "
            "output went to its terminal, and to .snakemake/log/."
        )
    position = _LogPosition()
    run_watch = _RunWatch(record)
    while True:
        goes_on = arguments.follow and run_watch.has_batch_job()
        visibility.forget_attributes(path)
        with archive.open_unpacked(path) as log:
            text = position.new_text(path, log)
            if not arguments.json:
                sys.stdout.writelines(text.chunks)
            elif not (text.is_empty and goes_on):
                sys.stdout.write("{")
                _print_json_fields(text)
                sys.stdout.write("}\n")
        sys.stdout.flush()
        if not goes_on:
            # A batch job writes any other outcome into the log itself.
            outcome = BatchLog(record.folder).outcome
            if outcome and outcome.state == "cancelled":
                print(f"snakemake-gpu: {outcome.message}", file=sys.stderr)
            elif not log.size:
                print("snakemake-gpu: Snakemake's batch job has not started.", file=sys.stderr)
            return 0
        time.sleep(POLL_INTERVAL)


class _RunWatch:
    """Tells whether more may be written to a run's logs, and seldom asks the scheduler."""

    def __init__(self, record: RunRecord) -> None:
        self._record = record
        self._ask_at = 0.0
        self._has_batch_job = False

    def goes_on(self) -> bool:
        return self._record.is_alive() or self.has_batch_job()

    def has_batch_job(self) -> bool:
        if not is_submitted(self._record.folder) or BatchLog(self._record.folder).outcome:
            return False
        if time.monotonic() > self._ask_at:
            self._ask_at = time.monotonic() + common.SCHEDULER_INTERVAL
            self._has_batch_job = batch.will_go_on(self._record)
        return self._has_batch_job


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

    def __init__(self, offset: int = 0) -> None:
        self._offset = offset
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

    def __init__(self, *, as_json: bool, skips_banner: bool) -> None:
        self._skips_banner = skips_banner
        self._as_json = as_json
        self._positions: defaultdict[Path, _LogPosition] = defaultdict(_LogPosition)
        self._last_printed: str | None = None  # The log that the latest text came from.

    def print_new_text(self, record: RunRecord, job: JobRecord, *, can_wait: bool) -> None:
        log = job.starts[-1].log
        path = (record.folder.path / log).resolve()
        is_new_log = path not in self._positions
        with contextlib.ExitStack() as open_logs:
            try:
                opened = open_logs.enter_context(archive.open_log(record.folder, log))
            except FileNotFoundError:
                rule_texts = self._read_rule_logs(record, job, open_logs)
                gone = (
                    f"{path} is gone. The next run deletes the logs of successful jobs, unless they ran with "
                    "--gpu-keep-successful-logs."
                )
                if not rule_texts:
                    raise GpuError(gone) from None
                print(f"snakemake-gpu: {gone}", file=sys.stderr)
                own_text = _NewText(str(path))
            else:
                if is_new_log and self._skips_banner:
                    banner_length = job_log.banner_length(opened.file)
                    if banner_length is None and can_wait and job.starts[-1].seconds(time.time()) < BANNER_TIMEOUT:
                        return
                    self._positions[path] = _LogPosition(banner_length or 0)
                    has_report = job.starts[-1].outcome != "succeeded" and len(job.member_rules) == 1
                    if has_report and not can_wait:
                        opened = opened._replace(size=job_log.length_without_report(*opened, job.rule))
                own_text = self._positions[path].new_text(path, opened)
                rule_texts = self._read_rule_logs(record, job, open_logs)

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
