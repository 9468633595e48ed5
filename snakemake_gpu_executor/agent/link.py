"""The agent's end of the mailbox."""

import contextlib
import time

from snakemake_gpu_executor.protocol import mailbox
from snakemake_gpu_executor.protocol.folders import AllocationFolder
from snakemake_gpu_executor.protocol.mailbox import Record

BEAT = 5.0
FIRST_ANSWER = 3.0


class AwakeClock:
    """Seconds during which this process ran. A suspended allocation must not time anything out."""

    def __init__(self) -> None:
        self._seconds, self._read_at = 0.0, time.monotonic()

    def __call__(self) -> float:
        now = time.monotonic()
        self._seconds += min(now - self._read_at, 2.0)
        self._read_at = now
        return self._seconds


class Link:
    def __init__(self, folder: AllocationFolder, orphan_timeout: float) -> None:
        self.clock = AwakeClock()
        self.active_at = 0.0
        self._folder, self._orphan_timeout = folder, orphan_timeout
        self._inbox = mailbox.Reader(folder.to_agent)
        self._unsent: list[Record] = []
        self._beat_at = 0.0
        self._orphaned_at = orphan_timeout

    def greet(self, **hello: object) -> None:
        self.send(type="hello", **hello)
        # Both times are the file server's. A run that was already silent gets only a moment to answer.
        silence = self._folder.to_pool.stat().st_mtime - self._folder.to_agent.stat().st_mtime
        self._orphaned_at = self.clock() + max(FIRST_ANSWER, self._orphan_timeout / 4 - max(silence, 0))

    def send(self, **record: object) -> None:
        self._unsent.append(record)
        self.active_at = self.clock()
        self.flush()

    def flush(self) -> None:
        """On a full disk, records wait here until there is room."""
        if self.clock() >= self._beat_at and not self._unsent:
            self._unsent.append({"type": "beat"})
        if self._unsent:
            with contextlib.suppress(OSError):
                mailbox.append(self._folder.to_pool, *self._unsent)
                self._unsent, self._beat_at = [], self.clock() + BEAT

    def receive(self) -> list[Record]:
        records = self._inbox.poll()
        if records:
            self._orphaned_at = self.clock() + self._orphan_timeout
        if any(record["type"] != "beat" for record in records):
            self.active_at = self.clock()
        return records

    @property
    def is_orphaned(self) -> bool:
        return self.clock() > self._orphaned_at
