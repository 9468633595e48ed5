"""Keeps each allocation's comment in the scheduler's queue up to date with the jobs that run in it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from snakemake_gpu_executor.controller.connection import AgentConnection
from snakemake_gpu_executor.controller.jobs import JobRunner
from snakemake_gpu_executor.controller.run import LiveRun
from snakemake_gpu_executor.controller.threads import CallQueue
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.job import label
from snakemake_gpu_executor.schedulers.scheduler import JobRef

# An allocation gets its first comment after these seconds, so that a short one costs the scheduler nothing.
FIRST_DELAY = 10.0
# The fewest seconds between two comments on one allocation.
MIN_INTERVAL = 60.0
# The fewest seconds between two comments of a run, however many allocations it has.
MIN_PAUSE = 1.0

# A comment names so many jobs, and gives each so many characters.
MAX_JOBS_NAMED = 4
MAX_LABEL_LENGTH = 100


@dataclass
class _Comment:
    due_at: float  # It may be changed from then on.
    text: str = ""


class Comments:
    def __init__(self, run: LiveRun, connections: Mapping[int, AgentConnection], jobs: JobRunner) -> None:
        self._scheduler = run.site.scheduler
        self._connections = connections
        self._jobs = jobs
        self._calls = CallQueue("comment", run.fail)
        self._comments: dict[int, _Comment] = {}
        self._due_at = 0.0
        self._is_sending = False

    def update_if_due(self, now: float) -> None:
        """Send the comment that has been due for longest, of those that have changed."""
        if now < self._due_at or self._is_sending:
            return
        self._due_at = now + MIN_PAUSE
        self._comments = {
            number: self._comments.get(number) or _Comment(now + FIRST_DELAY)
            for number, connection in self._connections.items()
            if connection.has_greeted and not connection.is_released
        }
        for number, comment in sorted(self._comments.items(), key=lambda item: item[1].due_at):
            if comment.due_at > now:
                return
            connection = self._connections[number]
            text = self._describe_jobs(connection)
            if text != comment.text:
                comment.text = text
                comment.due_at = now + MIN_INTERVAL
                self._is_sending = True
                self._calls.add(partial(self._send, connection.ref, comment))
                return

    def close(self) -> None:
        self._calls.close()

    def _describe_jobs(self, connection: AgentConnection) -> str:
        specs = [spec for spec in map(self._jobs.spec_of, connection.open_orders) if spec]
        labels = [label(spec.job_class.rule, spec.wildcards)[:MAX_LABEL_LENGTH] for spec in specs[:MAX_JOBS_NAMED]]
        if len(specs) > MAX_JOBS_NAMED:
            labels.append(f"and {len(specs) - MAX_JOBS_NAMED} more")
        return "; ".join(labels) or "between jobs"

    def _send(self, job: JobRef, comment: _Comment) -> None:
        try:
            if not self._scheduler.set_comment(job, comment.text):
                comment.due_at = math.inf
        except GpuError:
            comment.text = ""  # The comment is sent again when it is next due.
        self._is_sending = False
