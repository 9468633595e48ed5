"""Takes a sample of each job that shares a GPU without a size. `model/usage.py` says what follows from them."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from snakemake_gpu_executor.model.job import Job
from snakemake_gpu_executor.model.ledger import Share
from snakemake_gpu_executor.model.results import Need, ProcessUse, Result
from snakemake_gpu_executor.model.usage import ObservedUsage, Sample, kept, observed_usage
from snakemake_gpu_executor.pool.turn import Turn

# Sizing thousands of jobs anew takes seconds, so that waits until a rule has this many times as many samples.
SAMPLES_GROWTH = 1.2

WHOLE_GPUS = 'Rule {} has gpus="auto" but keeps whole GPUs, since {}. To share, give a size such as gpus="8GB".'


class News(NamedTuple):
    has_new_usage: bool = False  # Some rule's observed usage has changed.
    has_new_coverage: bool = False  # So have the jobs for which it can stand.


class Occupancy:
    """Works out the mean number of jobs on each sharer's GPU while it runs."""

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        # Each job on a GPU has its seconds there, and the seconds that all jobs have had there meanwhile.
        self._seconds: dict[Share, dict[Job, tuple[float, float]]] = {}
        self._counted_until: dict[Share, float] = {}

    def join(self, job: Job, share: Share) -> None:
        self._count(share)
        self._seconds[share][job] = (0.0, 0.0)

    def leave(self, job: Job, share: Share) -> float:
        self._count(share)
        own_seconds, all_seconds = self._seconds[share].pop(job)
        if not self._seconds[share]:
            del self._seconds[share]
            del self._counted_until[share]
        return all_seconds / own_seconds if own_seconds else 1.0

    def _count(self, share: Share) -> None:
        now = self._turn.now
        passed = now - self._counted_until.get(share, now)
        jobs = self._seconds.setdefault(share, {})
        for job, (own_seconds, all_seconds) in jobs.items():
            jobs[job] = (own_seconds + passed, all_seconds + len(jobs) * passed)
        self._counted_until[share] = now


class Samples:
    """Each rule's samples, under its `SharingRequest.usage_key`."""

    def __init__(self, turn: Turn, earlier: Mapping[str, tuple[Sample, ...]]) -> None:
        self._turn = turn
        self.by_key = dict(earlier)  # The rule that ran last comes last.
        self._usage: dict[str, ObservedUsage | None] = {}  # This is worked out from the samples.
        self._taken = Counter[str]()  # So many samples are of this run.
        self._used = Counter[str]()  # So many had been taken when the usage was last worked out.
        self._occupancy = Occupancy(turn)
        self._news = News()

    def note_start(self, job: Job, share: Share) -> None:
        if job.shape.fraction:
            self._occupancy.join(job, share)

    def note_end(self, job: Job, share: Share, result: Result, seconds: float) -> None:
        """Take a sample of a job. `seconds` is what it would have taken on the cards of its first place."""
        sharers = self._occupancy.leave(job, share) if job.shape.fraction else 1.0
        key = job.spec.sharing.usage_key if job.spec.sharing else None
        if not key or not result.succeeded:
            return
        if result.keeps_process and result.process is ProcessUse.COLD:
            return  # Its time and load say nothing of the later jobs, whose peaks include its own.
        usage = result.usage
        if "gpu_total_mb" not in usage or (usage.get("gpu_mem_mb") and not usage.get("gpu_processes")):
            self._warn_of_no_measurement(job, result)
            return
        sample = Sample(
            gpu_mb=int(usage.get("gpu_mem_mb", 0)),
            gpu_percent=usage.get("gpu_percent", 100),
            mem_mb=int(usage["mem_mb"]),
            cpus=round(usage["cpu_seconds"] / max(result.seconds, 1), 1),
            seconds=round(seconds, 1),
            sharers=round(sharers, 1),
            under_mps=self._turn.config.mps and Need.NO_MPS not in job.retries.needs,
            input_bytes=job.spec.input_bytes,
            job=job.spec.job_key,
            was_rerun=Need.OWN_GPU in job.retries.needs,
        )
        before = self.usage_of(key)
        self.by_key[key] = kept([*self.by_key.pop(key, ()), sample])
        self._taken[key] += 1
        is_surprise = not before or sample.was_rerun or not before.covers(sample.job, sample.input_bytes)
        if is_surprise or self._taken[key] >= SAMPLES_GROWTH * self._used[key]:
            self._used[key] = self._taken[key]
            del self._usage[key]
            after = self.usage_of(key)
            self._news = News(
                has_new_usage=self._news.has_new_usage or after != before,
                has_new_coverage=self._news.has_new_coverage or _coverage(after) != _coverage(before),
            )

    def take_news(self) -> News:
        """Return what has changed since the last call."""
        news = self._news
        self._news = News()
        return news

    def usage_of(self, key: str | None) -> ObservedUsage | None:
        if key and key not in self._usage:
            self._usage[key] = observed_usage(self.by_key.get(key, ()), self._turn.config.mps)
        return self._usage[key] if key else None

    def _warn_of_no_measurement(self, job: Job, result: Result) -> None:
        why = "GPU memory cannot be measured on its node, where NVML cannot be used"
        if "gpu_total_mb" in result.usage:
            why = "NVML shows no GPU memory under its job's processes, as happens in some containers"
        if job.spec.request.is_auto:
            self._turn.say_once(WHOLE_GPUS.format(job.job_class.rule, why), warning=True)


def _coverage(usage: ObservedUsage | None) -> object:
    """Return all that decides for which jobs a rule's samples can stand."""
    return usage and (usage.max_input_bytes, usage.large_jobs, usage.needs_own_gpu)
