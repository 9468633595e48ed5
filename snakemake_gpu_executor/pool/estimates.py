"""How long jobs take. Declared runtimes are generous bounds, so what this run has seen wins."""

from collections import defaultdict
from dataclasses import dataclass

UNKNOWN_RUNTIME = 600.0
USUAL_OVERSTATEMENT = 10


@dataclass
class _Seen:
    runs: int = 0
    seconds: float = 0.0
    longest: float = 0.0
    # Rules often scale their runtime with their input, so learn the part of it that they use.
    declared_seconds: float = 0.0
    used_seconds: float = 0.0
    largest_part: float = 0.0


class Estimates:
    def __init__(self) -> None:
        self._seen: dict[str, _Seen] = {}
        self._longest = 0.0

    def record(self, rule: str, declared: float | None, seconds: float) -> bool:
        """Learn from a successful run. True if that moved the rule's estimate by a third or more."""
        before = self.expected(rule, declared)
        seen = self._seen.setdefault(rule, _Seen())
        self._longest = max(self._longest, seconds)
        seen.runs += 1
        seen.seconds += seconds
        seen.longest = max(seen.longest, seconds)
        if declared:
            seen.declared_seconds += declared
            seen.used_seconds += seconds
            seen.largest_part = max(seen.largest_part, seconds / declared)
        return abs(self.expected(rule, declared) - before) > before / 3

    def observed(self, rule: str) -> bool:
        return rule in self._seen

    def expected(self, rule: str, declared: float | None) -> float:
        seen = self._seen.get(rule)
        if seen is None:
            # Knowing nothing of a rule, take it to be on the scale of the workflow's others.
            return declared or self._longest or UNKNOWN_RUNTIME
        if declared and seen.declared_seconds:
            return declared * seen.used_seconds / seen.declared_seconds
        return seen.seconds / seen.runs

    def hopeful(self, rule: str, declared: float | None) -> float:
        """For bets whose cost is bounded, such as waiting a while for a successor."""
        return self.expected(rule, declared) if rule in self._seen else (declared or 0) / USUAL_OVERSTATEMENT

    def longest(self, rule: str, declared: float | None) -> float | None:
        seen = self._seen.get(rule)
        return None if seen is None else max(seen.longest, seen.largest_part * (declared or 0))


def remaining(expected: float, elapsed: float) -> float:
    """A job that is already late will probably be later still."""
    return expected - elapsed if elapsed < expected else (elapsed - expected) / 2


class Workload:
    """The GPU-seconds of a changing set of jobs, under estimates that change too."""

    def __init__(self) -> None:
        self._sums: defaultdict[tuple[str, bool], list[float]] = defaultdict(lambda: [0.0, 0.0])

    def add(self, rule: str, declared: float | None, weight: float) -> None:
        sums = self._sums[rule, declared is None]
        sums[0] += weight
        sums[1] += weight * (declared or 0)

    def seconds(self, estimates: Estimates) -> float:
        return sum(
            weight * estimates.expected(rule, declared / weight)
            for (rule, _), (weight, declared) in self._sums.items()
            if weight > 1e-6
        )
