import codecs
import json
import os
import sys
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from snakemake_gpu_executor.cli import common
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.units import printable
from snakemake_gpu_executor.store import archive
from snakemake_gpu_executor.store.records import UNDER_WAY, JobRecord, RunRecord

POLL = 0.5


class Piece(NamedTuple):
    log: str
    text: str


def main(arguments: Namespace) -> int:
    record, job = common.find_job(arguments)
    if not job.starts and not (arguments.follow and job.state == "waiting"):
        raise GpuError(f"Job {job.jobid}, {job.label}, has no log: it is {job.state}. {job.cause}".strip())
    shown = ""
    for own, of_rule in _news(record, job, arguments.follow):
        if arguments.json:
            rule_logs = [piece._asdict() for piece in of_rule]
            print(json.dumps({"jobid": job.jobid, "rule": job.rule, **own._asdict(), "rule_logs": rule_logs}))
        else:
            for log, text in (piece for piece in (own, *of_rule) if piece.text):
                sys.stdout.write(f"\n==> {printable(log)} <==\n" * (log != (shown or own.log)) + text)
                shown = log
        sys.stdout.flush()
    return 0


class _Growing:
    """Gives what a file has gained since the last time."""

    def __init__(self) -> None:
        self._offset, self._decoder = 0, codecs.getincrementaldecoder("utf-8")("replace")

    def news(self, file: IO[bytes]) -> str:
        file.seek(self._offset if file.seek(0, os.SEEK_END) >= self._offset else 0)  # a rerun may have emptied it
        text, self._offset = self._decoder.decode(file.read()), file.tell()
        return text


def _news(record: RunRecord, job: JobRecord, follow: bool) -> Iterator[tuple[Piece, list[Piece]]]:
    """Of the job's log and of the rule's. With `follow`, goes on into the new log if the job is run again."""
    files: defaultdict[Path, _Growing] = defaultdict(_Growing)
    while True:
        goes_on = follow and job.state in UNDER_WAY and record.is_alive()
        if job.starts:
            path, of_rule, text = (record.folder.path / job.starts[-1].log).resolve(), [], ""
            is_new = path not in files
            for log in filter(Path.is_file, (record.folder.workdir.resolve() / log for log in job.rule_logs)):
                with log.open("rb") as rule_file:
                    of_rule.append(Piece(str(log), files[log].news(rule_file)))
            try:
                with archive.opened(record.folder, job.starts[-1].log) as file:
                    text = files[path].news(file)
            except FileNotFoundError:
                gone = f"{path} was cleaned up. --gpu-keep-successful-logs keeps such logs."
                if not of_rule:
                    raise GpuError(gone) from None
                print(f"snakemake-gpu: {gone}", file=sys.stderr)
            if text or is_new or any(piece.text for piece in of_rule):
                yield Piece(str(path), text), of_rule
        if not goes_on:
            return
        time.sleep(POLL)
        record = RunRecord(record.folder)
        job = record.jobs.get(job.key) or record.latest.get(job.members[0], job)  # a resume hands it over anew
