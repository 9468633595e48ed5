"""The controller's end of an allocation's mailbox.

A damaged line may have held anything, such as the only report of a job's end. So when either
side finds one, both repeat all that still matters. Orders and reports name the start that they
belong to, which makes a repetition harmless.
"""

import time
from collections import deque
from collections.abc import Iterator

import tenacity

from snakemake_gpu_executor.pool import events
from snakemake_gpu_executor.protocol import jsonl, messages
from snakemake_gpu_executor.schedulers.scheduler import JobRef, Submission

# The mailbox of an allocation that is queued or released is read at least this often.
MAX_IDLE_POLL_INTERVAL = 0.25
# All quiet mailboxes together are read at most so often in a second.
MAX_POLLS_PER_SECOND = 50

# An allocation is given up if its mailbox needs so many repetitions within so many seconds.
MAX_REPETITIONS = 10
REPETITION_WINDOW = 120.0


class AgentConnection:
    def __init__(
        self,
        number: int,
        submission: Submission,
        retrying: tenacity.Retrying,
        inbox: "jsonl.Reader[messages.FromAgent] | None" = None,
    ) -> None:
        """Recovery passes its `inbox`, so that reading goes on where it stopped."""
        self.number = number
        self.submission = submission
        self.job_id: str | None = None
        self.has_greeted = False
        self.is_released = False
        self.is_faulty = False
        self.has_spoken = False  # The loop clears this when it tells the pool.
        self.open_orders: dict[str, messages.RunJob] = {}  # These jobs have not been reported as ended.
        self._ended: set[str] = set()  # Further reports of these starts are repetitions.
        self._repeated_at: deque[float] = deque(maxlen=MAX_REPETITIONS)
        self._has_given_up = False
        self._stopped: set[str] = set()  # These starts have been told to stop.
        self._retrying = retrying
        self._inbox = inbox or jsonl.Reader[messages.FromAgent](submission.folder.to_pool, messages.FromAgent)
        self._damage_handled = 0
        self._active_at = time.monotonic()
        self._polled_at = 0.0
        self._pinged_at = 0.0

    @property
    def ref(self) -> JobRef:
        return JobRef(self.submission.name, self.job_id, self.submission.spec.options.cluster)

    # Sending

    def send(self, message: messages.ToAgent) -> None:
        self._retrying(jsonl.append, self.submission.folder.to_agent, message)
        if not isinstance(message, messages.Beat):
            self._active_at = time.monotonic()

    def start_job(self, order: messages.RunJob) -> None:
        self.open_orders[order.job] = order
        self.send(order)

    def stop_job(self, job: str) -> None:
        if job in self.open_orders:
            self._stopped.add(self.open_orders[job].id)
        self.send(messages.Kill(job))

    def fence(self) -> None:
        self._retrying(jsonl.append, self.submission.folder.fence, messages.Fence())

    def _repair(self, now: float) -> Iterator[events.Event]:
        """Make up for a damaged line. If that keeps failing, have the agent exit, so that its jobs run elsewhere."""
        if self._has_given_up:
            return
        self._repeated_at.append(now)
        if len(self._repeated_at) < MAX_REPETITIONS or now > self._repeated_at[0] + REPETITION_WINDOW:
            self._repeat()
            return
        self._has_given_up = True
        self.is_faulty = True
        self.send(messages.Release())
        why = f"the lines in {self.submission.folder.path} keep arriving damaged; check the file system"
        yield events.ReportedEvent(self.number, messages.Leaving(why))

    def _repeat(self) -> None:
        for order in self.open_orders.values():
            self.send(order)
            if order.id in self._stopped:
                self.send(messages.Kill(order.job))
        if self.is_released:
            self.send(messages.Release())
        self.send(messages.Repeat(tuple(order.id for order in self.open_orders.values())))

    # Receiving

    def poll_due(self, connections: int) -> float:
        """Return when to read the mailbox next: soon after activity, and rarely among many quiet ones."""
        quiet = self._polled_at - self._active_at
        interval = jsonl.poll_interval(quiet)
        if not self.has_greeted or self.is_released:
            interval = min(2 * interval, MAX_IDLE_POLL_INTERVAL)
        return self._polled_at + max(interval, min(quiet / 20, connections / MAX_POLLS_PER_SECOND))

    def receive(self) -> Iterator[events.Event]:
        now = time.monotonic()
        self._polled_at = now
        must_repeat = False
        for message in self._inbox.poll():
            self.has_spoken = True
            match message:
                case messages.Beat():
                    pass
                case messages.Garbled():
                    must_repeat = True
                case messages.Pong():
                    yield events.RoundTripEvent(self.number, round(now - self._pinged_at, 3))
                case messages.Started() | messages.Ended() if not self._is_open(message):
                    must_repeat |= message.start not in self._ended  # Damage can also leave a valid line.
                case _:
                    self._active_at = now
                    self._note(message)
                    yield events.ReportedEvent(self.number, message)
        if must_repeat or self._inbox.damaged > self._damage_handled:
            self._damage_handled = self._inbox.damaged
            yield from self._repair(now)

    def _is_open(self, report: messages.Started | messages.Ended) -> bool:
        order = self.open_orders.get(report.job)
        return order is not None and order.id == report.start

    def _note(self, news: messages.News) -> None:
        match news:
            case messages.Hello(grant) if not self.has_greeted:
                self.has_greeted = True
                self.job_id = self.job_id or grant.job_id
                self._pinged_at = time.monotonic()
                self.send(messages.Ping())
            case messages.Ended(job):
                self._ended.add(self.open_orders.pop(job).id)
            case messages.Leaving() if not self.is_released:
                self.is_faulty = True
