import codecs
import json
import sys
import time
from argparse import Namespace
from collections.abc import Iterator

from snakemake_gpu_executor.cli import common
from snakemake_gpu_executor.journal.reader import JobRecord, RunRecord
from snakemake_gpu_executor.model.errors import GpuError

POLL = 0.5
UNDER_WAY = ("waiting", "starting", "running")


def main(arguments: Namespace) -> int:
    record, job = _find(arguments)
    if not job.starts and not (arguments.follow and job.state == "waiting"):
        raise GpuError(f"Job {job.jobid}, {job.label}, has no log: it is {job.state}. {job.cause}".strip())
    for path, text in _text(record, job, arguments.follow):
        if arguments.json:
            print(json.dumps({"jobid": job.jobid, "rule": job.rule, "log": path, "text": text}))
        else:
            sys.stdout.write(text)
        sys.stdout.flush()
    return 0


def _find(arguments: Namespace) -> tuple[RunRecord, JobRecord]:
    """The latest attempt, in the latest run that has such a job."""
    name, *pairs = arguments.job
    for run in reversed(common.runs(arguments)):
        record = common.read(run)
        matches = {
            job.jobid: job
            for job in record.jobs.values()
            if name in (job.jobid, job.rule) and all(_has_wildcard(job, pair) for pair in pairs)
        }
        if len(matches) > 1:
            some = "; ".join(f"{job.jobid}: {job.label}" for job in list(matches.values())[:10])
            raise GpuError(f"{len(matches)} jobs match. Add wildcards as name=value, or give a job id. {some}")
        if matches:
            return record, matches.popitem()[1]
    raise GpuError(f"No job matches {' '.join(arguments.job)}. `snakemake-gpu status --all` lists them.")


def _has_wildcard(job: JobRecord, word: str) -> bool:
    return any(word in (value, f"{name}={value}") for name, value in job.wildcards.items())


def _text(record: RunRecord, job: JobRecord, follow: bool) -> Iterator[tuple[str, str]]:
    """With `follow`, goes on into the new log if the job is run again."""
    offsets: dict[str, int] = {}
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    while True:
        goes_on = follow and job.state in UNDER_WAY and record.is_alive()
        if job.starts:
            path = (record.folder.path / job.starts[-1].log).resolve()
            if not path.exists():
                raise GpuError(f"{path} was cleaned up. --gpu-keep-successful-logs keeps such logs.")
            with path.open("rb") as file:
                is_new = str(path) not in offsets
                file.seek(offsets.get(str(path), 0))
                text, offsets[str(path)] = decoder.decode(file.read()), file.tell()
            if text or is_new:
                yield str(path), text
        if not goes_on:
            return
        time.sleep(POLL)
        record = RunRecord(record.folder)
        job = record.jobs[job.key]
