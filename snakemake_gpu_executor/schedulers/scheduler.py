"""The part of a back end that runs where Snakemake does: the scheduler's client.

In this module a job is one of the scheduler's jobs, which is to say an
allocation. A spelling is one way to write a request, such as --gres or --gpus,
where sites accept only some of the ways.
"""

import abc
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from snakemake_gpu_executor.model.cluster import Partition, Size
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.request import SubmitOptions
from snakemake_gpu_executor.model.scheduling import AllocationSpec, Refusal, Status, SubmitFailure
from snakemake_gpu_executor.protocol.paths import AllocationFolder
from snakemake_gpu_executor.schedulers.commands import Commands

# Our comments begin with this, so that a comment of the user's or the site's is never replaced.
COMMENT_PREFIX = "snakemake: "


class SubmitError(GpuError):
    """A submission gave no job id. `refusal` says why, and whether it may have gone through."""

    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal.message)
        self.refusal = refusal


@dataclass(frozen=True)
class Submission:
    """All that a client needs to submit one allocation."""

    # The job's name, which is unique, so that a submission without an answer can be found.
    name: str
    spec: AllocationSpec
    # The folder with the script to submit.
    folder: AllocationFolder
    environment: Mapping[str, str] = field(repr=False)
    # What `Scheduler.spelling` returned, which the agent gets too.
    spelling: Mapping[str, str] = field(default_factory=dict)


class JobRef(NamedTuple):
    """How to find a submitted job: by its id, or by its name while the id is unknown."""

    name: str
    job_id: str | None = None
    cluster: str | None = None


@dataclass(frozen=True)
class Findings:
    """What it takes to get a request accepted, as `doctor` reports it."""

    # The value for each setting that selects a spelling.
    spelling: Mapping[str, str] = field(default_factory=dict)
    # The resources that rules must have.
    resources: Mapping[str, str] = field(default_factory=dict)
    notes: Sequence[str] = ()


def statuses(
    jobs: Sequence[JobRef],
    rows: Sequence[Sequence[str]],
    interpret: Callable[[str, str, str], Status],
) -> dict[str, Status]:
    """Return the status of each job that has a row, by the job's name.

    A row holds id, state, reason and name, and `interpret` takes the first
    three. Sites may rename jobs, so a name counts only for a job without an id.
    """
    by_id = {row[0]: row for row in rows}
    by_name = {row[3]: row for row in rows}
    found = {}
    for job in jobs:
        row = by_id.get(job.job_id) if job.job_id else by_name.get(job.name)
        if row:
            job_id, state, reason = row[:3]
            found[job.name] = interpret(job_id, state, reason)
    return found


def failure_in(words: str, patterns: Mapping[SubmitFailure, str]) -> SubmitFailure:
    """Return the first failure whose pattern is found in the scheduler's message, in any case.

    A submission with an unknown message is tried again, so a pattern must mean
    that doing so is useless.
    """
    for failure, pattern in patterns.items():
        if re.search(pattern, words, re.IGNORECASE):
            return failure
    return SubmitFailure.UNKNOWN


class Scheduler(abc.ABC):
    """A scheduler's client. Every method may raise `Unavailable`."""

    # Without a queue there is one allocation, which is already there, and the
    # agent's process id is its job id.
    has_queue: ClassVar[bool] = True

    def __init__(self) -> None:
        self.commands = Commands()

    @abc.abstractmethod
    def partitions(self, options: SubmitOptions) -> Sequence[Partition]:
        """Return the partitions, with their nodes and limits, as a request with these options finds them."""

    @abc.abstractmethod
    def command(self, submission: Submission) -> list[str]:
        """Return the command line that submits this, for people to read."""

    @abc.abstractmethod
    def submit(self, submission: Submission) -> str:
        """Submit an allocation and return its job id. Raises `SubmitError`."""

    @abc.abstractmethod
    def status(self, jobs: Sequence[JobRef]) -> dict[str, Status]:
        """Return each job's status by its name, without the jobs that the scheduler does not know."""

    @abc.abstractmethod
    def cancel(self, jobs: Sequence[JobRef]) -> None:
        """Cancel the jobs, without waiting for them to end."""

    def sure_refusal(self, spec: AllocationSpec) -> str | None:
        """Return the scheduler's message if a dry run shows that it refuses these options at any size."""
        return None

    def set_comment(self, job: JobRef, comment: str) -> bool:
        """Show a text with a running job in the queue. Return False if that cannot be done for this job."""
        return False

    def options_to_follow(self, job_id: str) -> tuple[str, ...]:
        """Return the raw options that keep a submission waiting until that job has ended, in whatever way."""
        raise NotImplementedError

    def stop_following(self, job: JobRef) -> None:
        """Let a job that was submitted with `options_to_follow` start now."""
        raise NotImplementedError

    def options_for_mail(self, address: str) -> tuple[str, ...]:
        """Return the raw options with which the scheduler sends mail when the job ends."""
        raise NotImplementedError

    def spelling(self, spec: AllocationSpec) -> Mapping[str, str]:
        """Return how the site wants this request written, as far as is known."""
        return {}

    def negotiate(self, submission: Submission, alone: AllocationSpec, refusal: Refusal) -> Refusal:
        """Look for another spelling after a refusal, and return the refusal to act on.

        `alone` is what one of the allocation's jobs would ask for by itself.
        """
        return refusal

    def accepted(self, submission: Submission) -> list[str]:
        """Return what the user should know of the spelling that has worked."""
        return []

    def try_out(self, spec: AllocationSpec) -> Findings:
        """Find out what it takes to get this request accepted, without submitting anything."""
        return Findings()

    def free_gpus(self) -> Mapping[str, int]:
        """Return each node's idle GPUs. The counts are out of date at once, so they are only for people."""
        return {}

    def environment(self, environ: Mapping[str, str]) -> Mapping[str, str]:
        """Return the environment without what would mislead the scheduler, such as an outer job's variables."""
        return environ

    def version(self) -> str:
        """Return the scheduler's release, in its own words."""
        return ""

    def is_outage(self, words: str) -> bool:
        """Return whether the message says that the scheduler is down or busy."""
        return False

    def in_words(self, spec: AllocationSpec) -> str:
        """Describe an allocation for the user."""
        return spec.describe()

    def size_for_agent(self, spec: AllocationSpec) -> Size | None:
        """Return the size of each node that the agent is told, or None if its `Host` has to find out."""
        return spec.size
