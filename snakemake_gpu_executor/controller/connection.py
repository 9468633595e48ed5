"""The run's end of an allocation's mailbox."""

import time
from collections.abc import Iterator

import tenacity

from snakemake_gpu_executor.pool import events
from snakemake_gpu_executor.protocol import jsonl, messages
from snakemake_gpu_executor.schedulers.scheduler import JobRef, Submission

QUEUED_POLL = 0.25


class AgentConnection:
    def __init__(
        self,
        number: int,
        submission: Submission,
        retrying: tenacity.Retrying,
        inbox: "jsonl.Reader[messages.FromAgent] | None" = None,
    ) -> None:
        self.number, self.submission, self._retrying = number, submission, retrying
        self.job_id: str | None = None
        self.has_greeted = self.is_released = self.is_faulty = False
        self.has_spoken = False  # since the pool last heard of that
        self.jobs: set[str] = set()
        self._inbox = inbox or jsonl.Reader[messages.FromAgent](submission.folder.to_pool, messages.FromAgent)
        self._active_at, self._polled_at, self._pinged_at = time.monotonic(), 0.0, 0.0

    @property
    def ref(self) -> JobRef:
        return JobRef(self.submission.name, self.job_id, self.submission.spec.options.cluster)

    def send(self, message: messages.ToAgent) -> None:
        self._retrying(jsonl.append, self.submission.folder.to_agent, message)
        if isinstance(message, messages.RunJob):
            self.jobs.add(message.job)
        if message != messages.Beat():
            self._active_at = time.monotonic()

    def fence(self) -> None:
        self._retrying(jsonl.append, self.submission.folder.fence, messages.Fence())

    def poll_due(self, crowd: int) -> float:
        """With many allocations each is polled less often, so that the total at rest stays small."""
        quiet = self._polled_at - self._active_at
        interval = jsonl.poll_interval(quiet)
        if not self.has_greeted or self.is_released:
            interval = min(2 * interval, QUEUED_POLL)
        return self._polled_at + max(interval, min(quiet / 20, crowd / 50))

    def receive(self) -> Iterator[events.Event]:
        now = self._polled_at = time.monotonic()
        for message in self._inbox.poll():
            self.has_spoken = True
            if isinstance(message, messages.Pong):
                yield events.RoundTripEvent(self.number, round(now - self._pinged_at, 3))
            elif not isinstance(message, messages.Beat):
                self._active_at = now
                self._note(message)
                yield events.ReportedEvent(self.number, message)

    def _note(self, news: messages.News) -> None:
        match news:
            case messages.Hello(grant) if not self.has_greeted:
                self.has_greeted, self.job_id, self._pinged_at = True, self.job_id or grant.job_id, time.monotonic()
                self.send(messages.Ping())
            case messages.Ended(job):
                self.jobs.discard(job)
            case messages.Leaving() if not self.is_released:
                self.is_faulty = True
