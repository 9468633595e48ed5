"""A back end's half where Snakemake runs."""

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


class SubmitError(GpuError):
    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal.words)
        self.refusal = refusal


@dataclass(frozen=True)
class Submission:
    name: str  # unique, so that a submission without an answer can be found
    spec: AllocationSpec
    folder: AllocationFolder
    environment: Mapping[str, str] = field(repr=False)
    spelling: Mapping[str, str] = field(default_factory=dict)  # the back end's own, which its agent gets too


class JobRef(NamedTuple):
    name: str
    job_id: str | None = None
    cluster: str | None = None


@dataclass(frozen=True)
class Findings:
    """What it takes to get a request accepted."""

    spelling: Mapping[str, str] = field(default_factory=dict)  # by setting
    resources: Mapping[str, str] = field(default_factory=dict)  # that rules must have
    notes: Sequence[str] = ()


def statuses(
    jobs: Sequence[JobRef], rows: Sequence[Sequence[str]], interpret: Callable[[str, str, str], Status]
) -> dict[str, Status]:
    """Rows are id, state, reason and name. Sites may rename jobs, so an id counts before a name."""
    by_id, by_name = {row[0]: row for row in rows}, {row[3]: row for row in rows}
    matches = {job.name: by_id.get(job.job_id) if job.job_id else by_name.get(job.name) for job in jobs}
    return {name: interpret(*row[:3]) for name, row in matches.items() if row}


def failure_in(words: str, patterns: Mapping[SubmitFailure, str]) -> SubmitFailure:
    """The first that matches. Other words are tried again, so a pattern must mean that doing so is useless."""
    matches = (failure for failure, pattern in patterns.items() if re.search(pattern, words, re.IGNORECASE))
    return next(matches, SubmitFailure.UNKNOWN)


class Scheduler(abc.ABC):
    """Every method may raise `Unavailable`."""

    # Without a queue there is one allocation, which is already there, and the agent's process id is its job id.
    has_queue: ClassVar[bool] = True

    def __init__(self) -> None:
        self.commands = Commands()

    @abc.abstractmethod
    def partitions(self, options: SubmitOptions) -> Sequence[Partition]: ...

    @abc.abstractmethod
    def command(self, submission: Submission) -> list[str]:
        """The command line that submits this, for people to read."""

    @abc.abstractmethod
    def submit(self, submission: Submission) -> str:
        """The job id. Raises `SubmitError`."""

    @abc.abstractmethod
    def status(self, jobs: Sequence[JobRef]) -> dict[str, Status]:
        """By name, without the jobs that the scheduler does not know."""

    @abc.abstractmethod
    def cancel(self, jobs: Sequence[JobRef]) -> None: ...

    def spelling(self, spec: AllocationSpec) -> Mapping[str, str]:
        """How the site wants this written, as far as is known."""
        return {}

    def negotiate(self, submission: Submission, alone: AllocationSpec, refusal: Refusal) -> Refusal:
        """Looks for another spelling. `alone` is what one of the allocation's jobs would ask for."""
        return refusal

    def accepted(self, submission: Submission) -> list[str]:
        """What the user should know of the spelling that has worked."""
        return []

    def try_out(self, spec: AllocationSpec) -> "Findings":
        """Without submitting anything."""
        return Findings()

    def free_gpus(self) -> Mapping[str, int]:
        """By node, for people: it is out of date at once."""
        return {}

    def environment(self, environ: Mapping[str, str]) -> Mapping[str, str]:
        """The environment without what would mislead the scheduler, such as an outer job's variables."""
        return environ

    def version(self) -> str:
        return ""

    def is_outage(self, words: str) -> bool:
        """Whether they say that the scheduler is down or busy."""
        return False

    def in_words(self, spec: AllocationSpec) -> str:
        return spec.describe()

    def size_for_agent(self, spec: AllocationSpec) -> Size | None:
        return spec.size
