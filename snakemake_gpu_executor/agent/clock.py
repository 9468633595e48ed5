import time
from collections.abc import Callable

LONGEST_PAUSE = 2.0  # between two readings by an agent that runs


class Clock:
    """The agent's only source of time."""

    def __init__(self, elapsed: Callable[[], float] = time.monotonic) -> None:
        self.elapsed = elapsed
        self._awake, self._read_at = 0.0, elapsed()

    def awake(self) -> float:
        """Seconds during which this process ran. A suspended allocation must not time anything out."""
        now = self.elapsed()
        self._awake += min(now - self._read_at, LONGEST_PAUSE)
        self._read_at = now
        return self._awake
