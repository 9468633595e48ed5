"""The agent's end of the mailbox, which also tells when the run has been silent for too long.

`controller/connection.py` says how the two ends make up for a damaged line.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable

from snakemake_gpu_executor.protocol import jsonl
from snakemake_gpu_executor.protocol.messages import (
    BEAT_INTERVAL,
    Beat,
    Ended,
    FromAgent,
    FromUser,
    Garbled,
    Hello,
    Leaving,
    Linger,
    Release,
    Repeat,
    Started,
    ToAgent,
)
from snakemake_gpu_executor.protocol.paths import AllocationFolder

# Seconds that a run gets to answer `Hello`, however long it has been silent before.
MIN_HELLO_TIMEOUT = 3.0
# Seconds between reads of the file in which commands such as `snakemake-gpu exec` write to the agent.
USER_POLL_INTERVAL = 1.0


class RunConnection:
    """Sends and receives the agent's messages. `now` is a clock that stands still while the agent is suspended."""

    def __init__(self, folder: AllocationFolder, orphan_timeout: float, now: Callable[[], float]) -> None:
        self.active_at = 0.0  # The time of the last message in either direction that was no heartbeat.
        self.is_lingering = False
        self._folder = folder
        self._orphan_timeout = orphan_timeout
        self._now = now
        self._from_run = jsonl.Reader[ToAgent](folder.to_agent, ToAgent)
        self._from_user = jsonl.Reader[FromUser](folder.from_user, FromUser)
        self._unread: list[ToAgent] = []
        self._unsent: list[FromAgent] = []
        # These have been sent, and may have to be repeated. The key is a start's id.
        self._own_news: list[Hello | Leaving] = []
        self._job_news = defaultdict[str, list[Started | Ended]](list)
        self._next_heartbeat_at = 0.0
        self._next_user_poll_at = 0.0
        self._orphaned_at = orphan_timeout

    @property
    def is_orphaned(self) -> bool:
        """Whether the run has been silent for the orphan timeout, or the time to linger is over."""
        return self._now() > self._orphaned_at

    def send_hello(self, hello: Hello) -> None:
        """Send the first message. Time for which the run was silent before counts against the orphan timeout."""
        self.send(hello)
        # Both times are the file server's, so the hosts' clocks need not agree.
        hello_at = self._folder.to_pool.stat().st_mtime
        run_wrote_at = self._folder.to_agent.stat().st_mtime
        silence = max(hello_at - run_wrote_at, 0)
        self._orphaned_at = self._now() + max(MIN_HELLO_TIMEOUT, self._orphan_timeout - silence)

    def send(self, message: FromAgent) -> None:
        if isinstance(message, Hello | Leaving):
            self._own_news.append(message)
        elif isinstance(message, Started | Ended):
            self._job_news[message.start].append(message)
        self._unsent.append(message)
        self.active_at = self._now()
        self.flush()

    def flush(self) -> None:
        """Write the unsent messages, or a heartbeat if one is due. On a full disk they wait until there is room."""
        if self._now() >= self._next_heartbeat_at and not self._unsent:
            self._unsent.append(Beat())
        if self._unsent:
            with contextlib.suppress(OSError):
                jsonl.append(self._folder.to_pool, *self._unsent)
                self._unsent = []
                self._next_heartbeat_at = self._now() + BEAT_INTERVAL

    def is_released(self) -> bool:
        """Return whether the run has released the allocation before the agent began to serve.

        Other messages are kept for `receive`, since an allocation that was handed over has its first jobs by then.
        """
        self._read_from_run()
        return Release() in self._unread

    def receive(self) -> list[ToAgent | FromUser]:
        self._read_from_run()
        messages: list[ToAgent | FromUser] = list(self._unread)
        self._unread = []
        if self._now() >= self._next_user_poll_at:
            self._next_user_poll_at = self._now() + USER_POLL_INTERVAL
            messages += self._from_user.poll()
        if any(message != Beat() for message in messages):
            self.active_at = self._now()
        return messages

    def _read_from_run(self) -> None:
        damaged_before = self._from_run.damaged
        for message in self._from_run.poll():
            if isinstance(message, Repeat):
                self._repeat(message)
            self._unread.append(message)
            self.is_lingering = isinstance(message, Linger)
            timeout = message.seconds if isinstance(message, Linger) else self._orphan_timeout
            self._orphaned_at = self._now() + timeout
        if self._from_run.damaged > damaged_before:
            self.send(Garbled())

    def _repeat(self, request: Repeat) -> None:
        self._unsent += self._own_news
        for start in request.starts:
            self._unsent += self._job_news.get(start, [])
