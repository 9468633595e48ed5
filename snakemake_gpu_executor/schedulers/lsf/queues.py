"""A queue and the user's quotas in it, from what bqueues and blimits print."""

import getpass
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from snakemake_gpu_executor.model import units
from snakemake_gpu_executor.model.cluster import UNLIMITED, NodeType, Partition
from snakemake_gpu_executor.model.limits import Limits

UNDECLARED = 0.7  # of a host's memory, what jobs that declare none divide among them
_CONSUMERS = ("NAME", "USERS", "QUEUES", "HOSTS", "PROJECTS", "APPS", "LIC_PROJECTS", "CLUSTER")


class Queue:
    """One queue's part of `bqueues -l`."""

    def __init__(self, text: str) -> None:
        self._text = text
        before, has_defaults, rest = text.partition("DEFAULT LIMITS:")
        defaults, _, rest = rest.partition("MAXIMUM LIMITS:")
        self._defaults, self._maxima = _limits(defaults), _limits(rest if has_defaults else before)
        self.name = next(iter(re.findall(r"^QUEUE: *(\S+)", text, re.MULTILINE)), None)
        self.default_mem_mb, self.max_mem_mb = _memory(self._defaults), _memory(self._maxima)

    @staticmethod
    def default_in(bqueues: str) -> "Queue":
        queues = re.split(r"^(?=QUEUE: )", bqueues, flags=re.MULTILINE)
        return Queue(next((queue for queue in queues if "default queue" in queue), ""))

    def hosts(self) -> tuple[list[str], list[str]]:
        """The hosts and groups that it uses, none if it uses all, and those that it leaves out."""
        match = re.search(r"^HOSTS:[ \t]*(.*)$", self._text, re.MULTILINE)
        words = [re.sub(r"/?(\+\d+)?$", "", word) for word in (match[1].split() if match else [])]
        used = [] if {"all", "others"} & set(words) else [word for word in words if re.fullmatch(r"\w[\w.-]*", word)]
        return used, [word[1:] for word in words if re.fullmatch(r"~\w[\w.-]*", word)]

    def limits(self, blimits: str, project: str | None, unit_mb: float = 1) -> Limits:
        quotas = defaultdict[str, list[float]](lambda: [math.inf])
        for name, most in _quotas(blimits, self.name, project):
            quotas[name].append(most)
        if table := re.search(r"^(PRIO .*)\n(.*)", self._text, re.MULTILINE):
            cells = dict(zip(table[1].split(), table[2].split(), strict=False))
            quotas["SLOTS"] += (int(cells[name]) for name in ("MAX", "JL/U") if cells.get(name, "").isdigit())
        tasks = (self._maxima.get("TASKLIMIT") or self._maxima.get("PROCLIMIT") or "inf").split()[-1]
        return Limits(
            running_jobs=min(quotas["JOBS"]),
            job=(math.inf, float(tasks), self.max_mem_mb or math.inf),
            user=(min(quotas["ngpus_physical"]), min(quotas["SLOTS"]), min(quotas["MEM"]) * max(unit_mb, 1)),
        )

    def partition(self, name: str | None, kinds: Mapping[str, NodeType], limits: Limits) -> Partition:
        names = defaultdict(set)
        for host, kind in kinds.items():
            names[kind].add(host)
        known = [kind for kind in names if kind.mem_mb < UNLIMITED]
        most = limits.largest[2]
        per_gpu = [min(kind.mem_mb, most) // kind.gpu_count() for kind in known if kind.gpus]
        per_cpu = [min(kind.mem_mb, most) // kind.cpus for kind in known]
        return Partition(
            name=name,
            nodes=tuple(replace(kind, names=frozenset(alike)) for kind, alike in names.items()),
            max_time=_seconds(self._maxima) or math.inf,
            default_time=_seconds(self._defaults),
            default_mem_per_gpu=int(UNDECLARED * min(per_gpu, default=0)) or None,
            default_mem_per_cpu=int(UNDECLARED * min(per_cpu, default=0)) or None,
            limits=limits,
            guesses_memory=not self.default_mem_mb,
        )


def _limits(text: str) -> dict[str, str]:
    """Names stand in one line, and their values in the next. A number may have a unit and a reference host."""
    found: dict[str, str] = {}
    for line, values in re.findall(r"^[ \t]*((?:[A-Z]+LIMIT[ \t]*)+)\n(.*)", text, re.MULTILINE):
        names = line.split()
        cells = (
            re.findall(r"[\d.]+(?: ?(?:min|[KMGTP]B?)\b)?(?: of \S+)?", values) if len(names) > 1 else [values.strip()]
        )
        found |= zip(names, cells, strict=False)
    return found


def _seconds(limits: Mapping[str, str]) -> float | None:
    return 60 * float(limits["RUNLIMIT"].split()[0]) if "RUNLIMIT" in limits else None


def _memory(limits: Mapping[str, str]) -> int | None:
    return units.megabytes(limits["MEMLIMIT"]) if "MEMLIMIT" in limits else None


def _quotas(blimits: str, queue: str | None, project: str | None) -> Iterator[tuple[str, float]]:
    """Those that surely hold for all of this user's jobs in the queue. Cells read `used/limit`."""
    header: list[str] = []
    ours = {"USERS": getpass.getuser(), "QUEUES": queue, "PROJECTS": project}
    for words in map(str.split, blimits.splitlines()):
        if words[:1] == ["NAME"]:
            header = words
        elif len(words) == len(header):
            row = dict(zip(header, words, strict=True))
            if all(row.get(name, "-") in ("-", "all", ours.get(name)) for name in _CONSUMERS[1:]):
                cells = ((name, re.fullmatch(r"\S+/([\d.]+)", cell)) for name, cell in row.items())
                yield from ((name, float(match[1])) for name, match in cells if match and name not in _CONSUMERS)
