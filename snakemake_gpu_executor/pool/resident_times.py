"""Learns what a cold start costs each resident rule, from how much longer its cold jobs take than its warm ones."""

import statistics
from collections import defaultdict, deque

from snakemake_gpu_executor.model.results import ProcessUse, Result
from snakemake_gpu_executor.planner.snapshot import ResidentTimes

# The estimates rest on at most so many of a rule's latest cold jobs, and as many warm ones.
MAX_SAMPLES = 32


class ResidentStats:
    def __init__(self) -> None:
        self.times: dict[str, ResidentTimes] = {}  # The key is the rule.
        self._seconds: dict[tuple[str, ProcessUse], deque[float]] = defaultdict(lambda: deque(maxlen=MAX_SAMPLES))

    def record(self, rule: str, result: Result) -> None:
        if not result.process or not result.keeps_process:
            return
        self._seconds[rule, result.process].append(result.seconds)
        cold = self._seconds[rule, ProcessUse.COLD]
        warm = self._seconds[rule, ProcessUse.WARM]
        if cold:  # After a resume, the first jobs to end may be warm.
            self.times[rule] = ResidentTimes(statistics.median(cold), statistics.mean(warm) if warm else None)
