"""Learns what a cold start costs each resident rule, from how much longer its cold jobs take than its warm ones."""

import statistics
from collections import defaultdict, deque

from snakemake_gpu_executor.model.results import ProcessUse, Result
from snakemake_gpu_executor.planner.snapshot import ResidentTimes

# The estimates rest on at most so many of a rule's latest cold jobs, and as many warm ones.
MAX_SAMPLES = 32
# A larger difference than these seconds more likely comes from the jobs' inputs than from starting.
MAX_COLD_START = 120.0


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
            warm_seconds = statistics.mean(warm) if warm else None
            cold_start = statistics.median(cold) - (warm_seconds or 0)
            self.times[rule] = ResidentTimes(min(max(cold_start, 0), MAX_COLD_START), warm_seconds)
