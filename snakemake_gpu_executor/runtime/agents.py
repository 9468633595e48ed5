"""The pool's end of the mailboxes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from snakemake_gpu_executor.model.allocation import Allocation, Stage
from snakemake_gpu_executor.model.job import Outcome, Result
from snakemake_gpu_executor.model.scheduling import Grant, GrantedNode
from snakemake_gpu_executor.model.site import Size
from snakemake_gpu_executor.protocol import mailbox
from snakemake_gpu_executor.protocol.mailbox import Record
from snakemake_gpu_executor.runtime.retrying import Retrying
from snakemake_gpu_executor.schedulers.base import JobRef, Submission

QUEUED_POLL = 0.25


@dataclass(eq=False)
class Contact:
    """An allocation that has been submitted, and the way to its agent."""

    allocation: Allocation
    submission: Submission
    reader: mailbox.Reader
    retrying: Retrying
    submitted_at: float
    active_at: float
    polled_at: float = 0.0
    pinged_at: float = 0.0

    @property
    def ref(self) -> JobRef:
        return JobRef(self.submission.name, self.allocation.job_id, self.submission.spec.options.cluster)

    def send(self, now: float, *records: Record) -> None:
        self.retrying(lambda: mailbox.append(self.submission.folder.to_agent, *records))
        if any(record["type"] != "beat" for record in records):
            self.active_at = now

    def fence(self) -> None:
        self.retrying(lambda: mailbox.append(self.submission.folder.fence, {"type": "fence"}))

    def poll_due(self, crowd: int) -> float:
        """With many allocations each is polled less often, so that the total at rest stays small."""
        quiet = self.polled_at - self.active_at
        interval = mailbox.poll_interval(quiet)
        if self.allocation.stage is not Stage.RUNNING:
            interval = min(2 * interval, QUEUED_POLL)
        return self.polled_at + max(interval, min(quiet / 20, crowd / 50))

    def receive(self, now: float) -> Iterator[Record]:
        self.polled_at = now
        for record in self.reader.poll():
            if record["type"] != "beat":
                self.active_at = now
            yield record


def grant_from(hello: Record) -> Grant:
    nodes = tuple(GrantedNode(name, Size(*size), model) for name, size, model in hello["nodes"])
    return Grant(hello["job_id"], nodes, math.inf if hello["seconds_left"] is None else hello["seconds_left"])


def result_from(ended: Record) -> Result:
    return Result(
        outcome=Outcome(ended["outcome"]),
        seconds=ended.get("seconds", 0.0),
        cause=ended.get("cause", ""),
        devices=tuple((node, device) for node, device in ended.get("devices", ())),
        parked=ended.get("parked", False),
    )
