"""batch.jsonl: what has become of the batch jobs in which a submitted run's Snakemake runs.

Batch jobs are numbered from 1. Each adds its own entries, and `snakemake-gpu cancel` may add the outcome.
"""

from typing import Literal

import msgspec
from msgspec import structs

from snakemake_gpu_executor.protocol import jsonl, versioned
from snakemake_gpu_executor.protocol.paths import RunFolder
from snakemake_gpu_executor.store.liveness import latest_session

FORMAT = 1


class BaseEntry(msgspec.Struct, frozen=True, tag_field="event", tag=lambda name: name.removesuffix("Entry").lower()):
    pass


class HeaderEntry(BaseEntry, frozen=True):
    cluster: str | None
    format: int = FORMAT


class QueuedEntry(BaseEntry, frozen=True):
    """A batch job is about to be submitted. The entry is repeated with the job id."""

    number: int
    name: str
    job_id: str | None = None


class BeganEntry(BaseEntry, frozen=True):
    """A batch job has started. Its predecessor makes way for it."""

    number: int
    concluded: int  # So many of the run's jobs were done by then.
    begun_anew: int  # So many had been started from scratch a second time.


class WaitedEntry(BaseEntry, frozen=True):
    """At this batch job's handover, its Snakemake was waiting for jobs that ran or were in the queue."""

    number: int


class OutcomeEntry(BaseEntry, frozen=True):
    """No further batch job is to go on with the run."""

    state: Literal["succeeded", "failed", "cancelled"]
    message: str
    session: int = 0  # The run's latest session by then. A later one is a resume by hand, which outdates the outcome.


Entry = HeaderEntry | QueuedEntry | BeganEntry | WaitedEntry | OutcomeEntry


def is_submitted(run: RunFolder) -> bool:
    return run.batch_log.exists()


class BatchLog:
    """The file as of the last `refresh`."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._path = run.batch_log
        self._reader = jsonl.Reader[Entry](self._path, Entry)
        self.cluster: str | None = None
        self.queued: dict[int, QueuedEntry] = {}
        self.began: dict[int, BeganEntry] = {}
        self.waited: set[int] = set()
        self.outcome: OutcomeEntry | None = None
        with self._path.open("rb") as file:
            versioned.check_format(file.readline(), FORMAT, self._path)
        self.refresh()

    def conclude(self, outcome: OutcomeEntry) -> None:
        self.add(structs.replace(outcome, session=latest_session(self._run)))

    def add(self, entry: Entry) -> None:
        jsonl.append(self._path, entry)
        self.refresh()

    def refresh(self) -> None:
        for entry in self._reader.poll():
            match entry:
                case HeaderEntry():
                    self.cluster = entry.cluster
                case QueuedEntry():
                    self.queued[entry.number] = entry
                case BeganEntry():
                    self.began[entry.number] = entry
                case WaitedEntry():
                    self.waited.add(entry.number)
                case OutcomeEntry():
                    self.outcome = self.outcome or entry

    def jobs_without_progress(self, number: int) -> int:
        """Return how many batch jobs in a row have brought the run no further, just before the one with this number.

        A batch job has made progress if a job was done in its time. So has one that waited for long jobs or a slow
        queue until its handover, unless it had itself restarted a job.
        """
        count = 0
        while (earlier := self.began.get(number - 1)) and (later := self.began.get(number)):
            has_waited = earlier.number in self.waited and later.begun_anew == earlier.begun_anew
            if has_waited or later.concluded > earlier.concluded:
                break
            count += 1
            number -= 1
        return count
