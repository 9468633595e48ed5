"""The agent's end of the mailbox."""

import contextlib

from snakemake_gpu_executor.agent.clock import Clock
from snakemake_gpu_executor.protocol import jsonl
from snakemake_gpu_executor.protocol.messages import (
    BEAT_INTERVAL,
    Beat,
    FromAgent,
    FromUser,
    Hello,
    Linger,
    Release,
    ToAgent,
)
from snakemake_gpu_executor.protocol.paths import AllocationFolder

FIRST_ANSWER = 3.0
USER_POLL = 1.0


class RunConnection:
    def __init__(self, folder: AllocationFolder, orphan_timeout: float, clock: Clock) -> None:
        self.active_at = 0.0
        self._folder, self._orphan_timeout, self._now = folder, orphan_timeout, clock.awake
        self._inbox = jsonl.Reader[ToAgent](folder.to_agent, ToAgent)
        self._from_user = jsonl.Reader[FromUser](folder.from_user, FromUser)
        self._unread: list[ToAgent] = []
        self.is_lingering = False
        self._unsent: list[FromAgent] = []
        self._beat_at = self._user_due = 0.0
        self._orphaned_at = orphan_timeout

    def greet(self, hello: Hello) -> None:
        self.send(hello)
        # Both times are the file server's. A run that has long been silent gets only a moment to answer.
        silence = self._folder.to_pool.stat().st_mtime - self._folder.to_agent.stat().st_mtime
        self._orphaned_at = self._now() + max(FIRST_ANSWER, self._orphan_timeout - max(silence, 0))

    def send(self, message: FromAgent) -> None:
        self._unsent.append(message)
        self.active_at = self._now()
        self.flush()

    def flush(self) -> None:
        """On a full disk, messages wait here until there is room."""
        if self._now() >= self._beat_at and not self._unsent:
            self._unsent.append(Beat())
        if self._unsent:
            with contextlib.suppress(OSError):
                jsonl.append(self._folder.to_pool, *self._unsent)
                self._unsent, self._beat_at = [], self._now() + BEAT_INTERVAL

    def is_released(self) -> bool:
        """Before the agent serves. An allocation that was handed over has its first jobs by then."""
        self._listen()
        return Release() in self._unread

    def receive(self) -> list[ToAgent | FromUser]:
        self._listen()
        messages: list[ToAgent | FromUser] = [*self._unread]
        self._unread = []
        if self._now() >= self._user_due:
            self._user_due = self._now() + USER_POLL
            messages += self._from_user.poll()
        if any(message != Beat() for message in messages):
            self.active_at = self._now()
        return messages

    def _listen(self) -> None:
        for message in self._inbox.poll():
            self._unread.append(message)
            self.is_lingering = isinstance(message, Linger)
            self._orphaned_at = self._now() + (message.seconds if isinstance(message, Linger) else self._orphan_timeout)

    @property
    def is_orphaned(self) -> bool:
        return self._now() > self._orphaned_at
