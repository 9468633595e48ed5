"""Decides when an agent tries again to start steps, and when it gives up."""

import math
from collections.abc import Callable

from snakemake_gpu_executor.model.units import plural
from snakemake_gpu_executor.schedulers.host import Host

# The agent gives up after so many failures in a row that count.
MAX_FAILURES = 3
# Seconds without a new step after one has failed to start.
RETRY_DELAY = 2.0
# Of the failures in words that may pass, at most one in these seconds counts.
TRANSIENT_INTERVAL = 30.0


class StartFailures:
    """The tries that have failed in a row. Steps that fail together are one try.

    srun has the same words for a controller that is down as for a lasting fault on the node. So such a failure counts
    only while the scheduler answers. Without the scheduler, the allocation could not be given back anyway.
    """

    def __init__(self, host: Host, warn: Callable[[str], None]) -> None:
        self.next_try_at = 0.0
        self._host = host
        self._warn = warn
        self._tries = 0
        self._counted = 0
        self._transient_counts_at = -math.inf
        self._words = ""

    @property
    def is_final(self) -> bool:
        return self._counted >= MAX_FAILURES

    def describe(self) -> str:
        return f"{plural(self._tries, 'attempt')} to start a step failed; the last: {self._words}"

    def note_failure(self, words: str, now: float) -> None:
        if now >= self.next_try_at:
            self._tries += 1
            self._words = words or "no message"
            if not self._host.is_transient(words):
                self._counted += 1
            elif now >= self._transient_counts_at:
                self._note_transient(now)
        self.next_try_at = now + RETRY_DELAY

    def _note_transient(self, now: float) -> None:
        if math.isinf(self._transient_counts_at):
            self._warn(f"A step does not start; trying again. The scheduler said: {self._words}")
        self._transient_counts_at = now + TRANSIENT_INTERVAL
        if self._host.scheduler_answers():
            self._counted += 1

    def note_timeout(self, words: str, now: float) -> None:
        """Note a step that never got ready. It has had all the time that the agent spends on trying."""
        if now >= self.next_try_at:
            self._tries += 1
            self._words = words
            if self._host.scheduler_answers():
                self._counted = MAX_FAILURES
        self.next_try_at = now + RETRY_DELAY

    def note_success(self) -> None:
        """Call this when what had failed has worked. That another job's step starts proves nothing."""
        self._tries = 0
        self._counted = 0
        self._transient_counts_at = -math.inf
