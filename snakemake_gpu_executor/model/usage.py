"""What a rule's jobs were seen to use, and how many of them one GPU should therefore take.

A *sample* is the measurement of one job. A rule keeps its latest ones, so every estimate can fall as well as rise.

The *throughput* of a GPU is the number of jobs that it ends in the time that one takes alone. It rises with the number
of sharers until the GPU is full, and then stays level. For jobs that take 20 s alone:

    sharers   each takes   throughput   so
       4         21 s         3.8       It still rises, and 8 are tried.
       8         40 s         4.0       4 fill the GPU. Up to 8 are used if jobs would otherwise wait.
       2         39 s         1.0       Sharing gains nothing, and the rule keeps whole GPUs.
"""

import math
import statistics
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import msgspec

from snakemake_gpu_executor.model.gpu_memory import CONTEXT_MB, USAGE_MARGIN
from snakemake_gpu_executor.model.request import MAX_SHARERS
from snakemake_gpu_executor.model.shapes import round_up

# A rule keeps so many of its latest samples, and besides them so many of jobs that had their GPU alone.
MAX_SAMPLES = 48
MAX_LONE_SAMPLES = 4

# Measured amounts are rounded to so many steps for each doubling, so that a slightly higher peak resizes no job.
USAGE_STEPS = 16

# A sharer may take this many times the GPU memory that is expected of it. A program that takes most of what is free
# then passes `USAGE_MARGIN` times the expected amount, and so is noticed.
HEADROOM = 2
# Of so many samples, the largest is taken for an exception. A rerun of such a job costs less than room for all.
SAMPLES_PER_EXCEPTION = 10
# A sharer has left the GPU unused if it held no more than a CUDA context, and less than this part of what is usual.
UNUSED_PART = 0.85
# The samples say nothing of a job whose input is more than this many times as large as any of theirs.
MAX_INPUT_GROWTH = 2
# A rule stops sharing once this part of its samples, and at least so many, ran again alone though they were small.
MAX_PART_RERUN = 0.25
MIN_RERUNS_TO_STOP = 3

# A GPU is not full while its throughput is at least this part of its sharers.
FULL_BELOW = 0.85
# Jobs that could each have had a GPU take at most about this many times as long for sharing one.
MAX_SLOWDOWN = 1.1
# A smaller throughput than this does not make up for each job's longer time.
MIN_THROUGHPUT = 1.1
# The last tenth of the throughput takes about this many times the sharers that fill the GPU.
OVERFILL = 2
# NVML counts the time in which any kernel runs. Under MPS kernels overlap, so at first more jobs are tried.
FIRST_MPS_GAIN = 2
# Samples count as having had the most sharers if they had this part of the most.
SAME_SHARERS = 0.7
# Sharers are slowed down only so far that the longest would take this part of its time limit.
MAX_PART_OF_LIMIT = 0.7

Amount = Annotated[int, msgspec.Meta(ge=0, le=10**9)]
Figure = Annotated[float, msgspec.Meta(ge=0, le=1e11)]


class Sample(msgspec.Struct, frozen=True, array_like=True):
    """One job's peaks and means. The history stores these fields in this order."""

    gpu_mb: Amount  # This includes the CUDA context, and is 0 if the job was never seen on its GPU.
    gpu_percent: Figure  # The GPU's utilisation over the job's whole time.
    mem_mb: Amount
    cpus: Figure
    seconds: Figure = 0.0  # This is 0 if it is not known.
    sharers: Figure = 1.0  # The mean number of jobs on the GPU, with this one.
    under_mps: bool = False
    input_bytes: Annotated[int, msgspec.Meta(ge=0)] | None = None
    job: str = ""  # The job's fingerprint.
    was_rerun: bool = False  # The job had failed as a sharer, or its success had been suspect.
    time: Figure = 0.0  # The history fills in the Unix time.

    @property
    def was_alone(self) -> bool:
        return self.sharers < MIN_THROUGHPUT


def kept(samples: Sequence[Sample]) -> tuple[Sample, ...]:
    """Return the latest samples, and a few older ones of lone jobs, with which throughput is compared."""
    latest = samples[-MAX_SAMPLES:]
    lone_wanted = MAX_LONE_SAMPLES - sum(sample.was_alone for sample in latest)
    older_lone = [sample for sample in samples[:-MAX_SAMPLES] if sample.was_alone]
    return (*older_lone[-lone_wanted:], *latest) if lone_wanted > 0 else tuple(latest)


class Sharers(NamedTuple):
    """How many of a rule's jobs one GPU should take."""

    to_fill: int = 1  # So many fill the GPU, and hardly slow each other down.
    worth_having: int = 1  # More than these add no throughput.
    # With up to `timed` sharers the longest job takes these seconds, or 0 if unknown. More may slow it in proportion.
    longest: float = 0.0
    timed: int = 1

    def number(self, jobs_per_gpu: float, time_limit: float) -> int:
        """Return the number, given how many jobs there are for each GPU that they could get."""
        wanted = self.to_fill
        if self.worth_having > 1:
            # Equal rounds of jobs end sooner than full ones and a last one that leaves the GPU nearly empty.
            rounds = max(round(jobs_per_gpu / self.worth_having), 1)
            wanted = max(wanted, math.ceil(jobs_per_gpu / rounds))
        if not self.longest or math.isinf(time_limit):
            return wanted
        slowdown = max(MAX_PART_OF_LIMIT * time_limit / round_up(self.longest, steps_per_doubling=4), 1)
        return min(wanted, int(slowdown * self.timed))


class ObservedUsage(NamedTuple):
    """What the next job of a rule is expected to use. Amounts are in MiB, and those of the GPU include the context."""

    gpu_mb: int
    min_gpu_mb: int  # With less than this, a job has left its GPU unused.
    mem_mb: int  # This has a margin.
    cpus: int
    max_input_bytes: float
    large_jobs: frozenset[str]  # These have taken far more than `gpu_mb`.
    needs_own_gpu: bool  # So many sharers had to run again alone that sharing costs more than it saves.
    sharers: Sharers

    @property
    def size_mb(self) -> int:
        """The size, as in gpus="2GB", with which such a job shares."""
        return max(HEADROOM * self.gpu_mb - CONTEXT_MB, self.suspect_above_mb)

    @property
    def suspect_above_mb(self) -> int:
        return math.ceil(USAGE_MARGIN * self.gpu_mb)

    def covers(self, job: str, input_bytes: int | None) -> bool:
        """Return whether the samples can stand for this job."""
        return job not in self.large_jobs and (input_bytes or 0) <= self.max_input_bytes


def observed_usage(samples: Sequence[Sample], under_mps: bool) -> ObservedUsage | None:
    """Sum up a rule's samples. Return None while none shows a job on its GPU."""
    on_gpu = [sample for sample in samples if sample.gpu_mb]
    if not on_gpu:
        return None
    sizes = sorted((sample.gpu_mb for sample in on_gpu), reverse=True)
    gpu_mb = round_up(sizes[len(sizes) // SAMPLES_PER_EXCEPTION], USAGE_STEPS)
    usual_mb = statistics.median(sample.gpu_mb for sample in samples)
    usual = [sample for sample in on_gpu if sample.gpu_mb <= USAGE_MARGIN * gpu_mb]
    inputs = [sample.input_bytes for sample in usual if sample.input_bytes is not None]

    reruns = sum(sample.was_rerun for sample in usual)
    return ObservedUsage(
        gpu_mb=gpu_mb,
        min_gpu_mb=min(int(UNUSED_PART * usual_mb), CONTEXT_MB),
        mem_mb=round_up(USAGE_MARGIN * max(sample.mem_mb for sample in samples), USAGE_STEPS),
        cpus=max(round(statistics.median(sample.cpus for sample in usual)), 1),
        max_input_bytes=MAX_INPUT_GROWTH * round_up(max(inputs), USAGE_STEPS) if inputs else math.inf,
        large_jobs=frozenset(sample.job for sample in on_gpu if sample.job and sample not in usual),
        needs_own_gpu=reruns >= max(MIN_RERUNS_TO_STOP, MAX_PART_RERUN * len(usual)),
        sharers=_sharers(usual, under_mps),
    )


def _sharers(samples: Sequence[Sample], under_mps: bool) -> Sharers:
    lone = [sample for sample in samples if sample.was_alone]
    if not lone:  # There is nothing to compare with, so the next jobs run alone.
        return Sharers()
    # Jobs that take turns on a GPU fill it when their utilisation adds up to 100 %.
    by_utilisation = min(100 / max(statistics.median(sample.gpu_percent for sample in lone), 1), MAX_SHARERS)
    hoped_for = FIRST_MPS_GAIN * by_utilisation if under_mps else by_utilisation
    lone_seconds = [sample.seconds for sample in lone if sample.seconds]
    fullest = _with_most_sharers([sample for sample in samples if sample.under_mps == under_mps])

    if not fullest or not lone_seconds:
        return Sharers(
            to_fill=int(MAX_SLOWDOWN * by_utilisation),
            worth_having=int(OVERFILL * hoped_for) if hoped_for >= MIN_THROUGHPUT else 1,
            longest=max(lone_seconds, default=0.0),
            timed=int(by_utilisation),
        )

    sharers = statistics.mean(sample.sharers for sample in fullest)
    slowdown = statistics.median(sample.seconds for sample in fullest) / statistics.median(lone_seconds)
    throughput = sharers / max(slowdown, 1)
    longest = max(sample.seconds for sample in fullest)
    if throughput < MIN_THROUGHPUT:
        return Sharers()
    if throughput < FULL_BELOW * sharers:
        return Sharers(int(MAX_SLOWDOWN * throughput), math.ceil(OVERFILL * throughput), longest, timed=round(sharers))
    # The GPU was not full, perhaps only because too few jobs were there.
    timed = max(round(sharers), int(by_utilisation))
    return Sharers(
        to_fill=max(round(2 * sharers), timed) if under_mps else timed,
        worth_having=round(OVERFILL * max(sharers, hoped_for)),
        longest=longest,
        timed=timed,
    )


def _with_most_sharers(samples: Sequence[Sample]) -> list[Sample]:
    """Return the samples of the most sharers for which at least half as many jobs have ended.

    The first jobs to end are the short ones, and would make any GPU look empty.
    """
    shared = [sample for sample in samples if sample.seconds and not sample.was_alone]
    for most in sorted((sample.sharers for sample in shared), reverse=True):
        alike = [sample for sample in shared if SAME_SHARERS * most <= sample.sharers <= most]
        if len(alike) >= min(most, MAX_SAMPLES) / 2:
            return alike
    return []
