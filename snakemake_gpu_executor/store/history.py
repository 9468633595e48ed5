"""gpu-memory.json: the runtimes, speeds, waits and GPU usage of earlier runs here. See docs/contributing/formats.md."""

import contextlib
import itertools
import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec
from msgspec import structs

from snakemake_gpu_executor.model.gpu_memory import USAGE_MARGIN
from snakemake_gpu_executor.model.job import Fingerprint, PastRuntime
from snakemake_gpu_executor.model.speed import Speed
from snakemake_gpu_executor.model.usage import Amount, Figure, Sample
from snakemake_gpu_executor.protocol import versioned

FORMAT = 1

# How many of the latest jobs, rules, queues and nodes the file keeps, so that it stays under 3 MB.
MAX_JOBS = 20_000
MAX_RULES = 500
MAX_QUEUES = 50
MAX_NODES = 5000
MAX_SAMPLED_RULES = 100

# A card's size and a job's sample expire after these seconds, since sites replace cards and users their data.
LIFETIME = 30 * 86400.0

# The size of the sample that is kept of one rule's runtimes, and of one queue's waits.
MAX_RUNTIMES_PER_RULE = 48
MAX_WAITS_PER_QUEUE = 8

# Inputs count as the same if their sizes differ by at most this part, as files with a date or a path in them do.
SIZE_TOLERANCE = 0.01

# A file with a value outside these bounds is damaged.
Seconds = Annotated[float, msgspec.Meta(gt=0, lt=1e9)]
DeclaredSeconds = Annotated[float, msgspec.Meta(ge=0, lt=1e9)]
Bytes = Annotated[int, msgspec.Meta(ge=0)]
CardMegabytes = Annotated[int, msgspec.Meta(gt=0)]
SpeedLog = Annotated[float, msgspec.Meta(gt=-50, lt=50)]
SpeedError = Annotated[float, msgspec.Meta(ge=0, lt=50)]

Value = TypeVar("Value")


class Appetite(msgspec.Struct):
    """The first release stored only the most that any job of a rule had needed, with a margin."""

    gpu_mb: Amount
    gpu_percent: Amount
    mem_mb: Amount
    cpus: Amount

    def as_sample(self, stored_at: float) -> Sample:
        gpu_mb = round(self.gpu_mb / USAGE_MARGIN)
        mem_mb = round(self.mem_mb / USAGE_MARGIN)
        return Sample(gpu_mb, self.gpu_percent, mem_mb, self.cpus, time=stored_at)


class HistoryFile(msgspec.Struct, omit_defaults=True):
    jobs: dict[str, Seconds]
    rules: dict[str, list[tuple[Seconds, DeclaredSeconds | None]]]
    waits: dict[str, list[Seconds]]
    cards: dict[str, CardMegabytes] | None = None
    appetites: dict[str, Appetite] | None = None  # These are read, and written back as samples.
    input_bytes: dict[str, Bytes] = msgspec.field(default_factory=dict)
    speeds: dict[str, tuple[SpeedLog, SpeedError]] = msgspec.field(default_factory=dict)
    cards_seen_at: dict[str, Figure] = msgspec.field(default_factory=dict)
    samples: dict[str, tuple[Sample, ...]] = msgspec.field(default_factory=dict)


class History:
    """What earlier runs have measured. In each dict the latest entries come last, and `save` drops the oldest."""

    def __init__(self) -> None:
        self._jobs: dict[str, float] = {}  # The last successful runtime, by a job's fingerprint.
        self._input_bytes: dict[str, int] = {}  # The size of the job's inputs in that run, where it was known.
        self._rules: dict[str, list[PastRuntime]] = {}
        self.waits: dict[str, list[float]] = {}  # By queue.
        self.cards: dict[str, int] = {}  # A GPU's total MiB, by cluster, node and model.
        self._cards_seen_at: dict[str, float] = {}  # Unix times.
        self.samples: dict[str, tuple[Sample, ...]] = {}  # Of rules that share GPUs without a size.
        self.speeds: dict[str, Speed] = {}  # By rule and kinds of card.
        self._is_from_later_release = False

    def load(self, path: Path) -> str | None:
        """Read the file, if there is one. Returns a notice for the user if it cannot be used."""
        try:
            stored = versioned.read_stored(path, HistoryFile, FORMAT)
            stored_at = path.stat().st_mtime
        except FileNotFoundError:
            return None
        except versioned.LaterFormat:
            self._is_from_later_release = True
            return f"{path} is from a later release, so this run neither uses nor changes it."
        except (OSError, versioned.DamagedFile):
            return f"{path} cannot be read, so this run plans without the runtimes of earlier ones, and replaces it."
        self._jobs = stored.jobs
        self._input_bytes = stored.input_bytes
        self._rules = stored.rules
        self.waits = stored.waits
        self._load_unexpired(stored, round(stored_at))
        self.speeds = {key: Speed(*speed) for key, speed in stored.speeds.items()}
        return None

    def _load_unexpired(self, stored: HistoryFile, stored_at: float) -> None:
        """Take in the cards and the samples. Those that the first release stored count as being as old as the file."""
        oldest = time.time() - LIFETIME
        for place, total_mb in (stored.cards or {}).items():
            seen_at = stored.cards_seen_at.get(place, stored_at)
            if seen_at >= oldest:
                self.cards[place] = total_mb
                self._cards_seen_at[place] = seen_at
        migrated = {rule: (appetite.as_sample(stored_at),) for rule, appetite in (stored.appetites or {}).items()}
        for rule, samples in (migrated | stored.samples).items():
            if unexpired := tuple(sample for sample in samples if sample.time >= oldest):
                self.samples[rule] = unexpired

    def note_cards(self, measured: Mapping[str, int]) -> None:
        for place, total_mb in measured.items():
            self.cards.pop(place, None)
            self.cards[place] = total_mb
            self._cards_seen_at[place] = round(time.time())

    def note_samples(self, samples_by_rule: Mapping[str, Sequence[Sample]]) -> None:
        """Replace the samples. Those of this run, which have no time yet, get the present one."""
        now = round(time.time())
        self.samples = {
            rule: tuple(structs.replace(sample, time=sample.time or now) for sample in samples)
            for rule, samples in samples_by_rule.items()
        }

    def save(self, path: Path) -> None:
        """Write the file. A run works without a history, so a failure to write it is no error."""
        if self._is_from_later_release:
            return
        stored = HistoryFile(
            jobs=_latest(self._jobs, MAX_JOBS),
            rules=_latest(self._rules, MAX_RULES),
            waits=_latest(self.waits, MAX_QUEUES),
            speeds={key: (speed.log, speed.error) for key, speed in _latest(self.speeds, MAX_RULES).items()},
        )
        stored.input_bytes = {job: size for job, size in self._input_bytes.items() if job in stored.jobs}
        stored.samples = _latest(self.samples, MAX_SAMPLED_RULES)
        if self.cards:
            stored.cards = _latest(self.cards, MAX_NODES)
            stored.cards_seen_at = {place: self._cards_seen_at[place] for place in stored.cards}
        with contextlib.suppress(OSError):
            versioned.write_stored(path, stored, FORMAT)

    def of_job(self, fingerprint: Fingerprint, input_bytes: int | None = None) -> float | None:
        """Return how many seconds this very job took, unless it is new or its inputs are known to have another size."""
        earlier_bytes = self._input_bytes.get(fingerprint.job)
        if (
            input_bytes is None
            or earlier_bytes is None
            or math.isclose(input_bytes, earlier_bytes, rel_tol=SIZE_TOLERANCE)
        ):
            return self._jobs.get(fingerprint.job)
        return None

    def of_rule(self, fingerprint: Fingerprint) -> Sequence[PastRuntime]:
        """Return a sample of the runtimes of the job's rule."""
        return self._rules.get(fingerprint.rule, ())

    def note_run(
        self, fingerprint: Fingerprint, seconds: float, declared: float | None, input_bytes: int | None = None
    ) -> None:
        """Add the runtime of a job that has succeeded, with the runtime that the job declared."""
        seconds = _rounded(seconds)
        self._jobs.pop(fingerprint.job, None)  # Inserting anew moves the key to the end.
        self._jobs[fingerprint.job] = seconds
        if input_bytes is None:
            self._input_bytes.pop(fingerprint.job, None)
        else:
            self._input_bytes[fingerprint.job] = input_bytes
        runtimes = [*self._rules.pop(fingerprint.rule, ()), (seconds, declared)]
        if len(runtimes) > MAX_RUNTIMES_PER_RULE:
            # The last jobs to end are the longest, so keeping every second one is a fairer sample than the latest.
            runtimes = runtimes[1::2]
        self._rules[fingerprint.rule] = runtimes

    def note_waits(self, waits_by_queue: Mapping[str, Sequence[float]]) -> None:
        """Replace each queue's waits by an evenly spaced sample of the given ones, which must not be empty."""
        for queue, waits in waits_by_queue.items():
            step = math.ceil(len(waits) / MAX_WAITS_PER_QUEUE)
            self.waits.pop(queue, None)
            self.waits[queue] = [_rounded(wait) for wait in waits[step // 2 :: step]]


def _rounded(seconds: float) -> float:
    """Round to a tenth of a second, but not to zero, which the file does not allow."""
    return max(round(seconds, 1), 0.1)


def _latest(entries: dict[str, Value], max_entries: int) -> dict[str, Value]:
    surplus = max(len(entries) - max_entries, 0)
    return dict(itertools.islice(entries.items(), surplus, None))
