"""Hosts and queues, from what lshosts and bqueues print."""

import contextlib
import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, replace

from snakemake_gpu_executor.model import units
from snakemake_gpu_executor.model.site import UNLIMITED, NodeKind, Partition

ASSUMED_HOSTS = 64
# LSF reserves memory that is free at the time, which is never all of a host's.
RESERVABLE = 0.9
UNDECLARED = 0.7  # of that, what jobs that declare no memory divide among them


@dataclass(frozen=True)
class HostShape:
    """From the settings, for what LSF does not say."""

    gpus: int | None = None
    cpus: int | None = None
    mem_mb: int | None = None


def hosts(lshosts: str, lshosts_gpu: str, shape: HostShape, model: str | None) -> dict[str, NodeKind]:
    """LSF prints model names cut short, so whether a host has `model` is left for bsub to say."""
    gpus: Counter[str] = Counter()
    host = ""
    for line in _rows(lshosts_gpu, "HOST_NAME"):
        words = line.split()
        if not line[0].isspace():
            host = words.pop(0)
        gpus[host] += bool(words) and words[0].isdigit()
    sizes = {}
    for words in map(str.split, _rows(lshosts, "HOST_NAME")):
        with contextlib.suppress(ValueError, IndexError):  # clients and unreachable hosts show "-"
            sizes[words[0]] = int(words[4]), int(RESERVABLE * units.megabytes(words[5]))
    # The GPU listing cuts long host names short too.
    counts = {name: gpus[name] or next((n for cut, n in gpus.items() if len(cut) > 14 and name.startswith(cut)), 0)
              for name in sizes or gpus}  # fmt: skip
    if not any(counts.values()):
        counts = dict.fromkeys(sizes or (f"host{n}" for n in range(ASSUMED_HOSTS)), shape.gpus or 0)
    kinds = {}
    for name, count in counts.items():
        cpus, memory = sizes.get(name, (UNLIMITED, UNLIMITED))
        on_host = ((model or "", count),) if count else ()
        kinds[name] = NodeKind(frozenset(), shape.cpus or cpus, shape.mem_mb or memory, on_host)
    return kinds


def partition(name: str | None, kinds: dict[str, NodeKind], bqueues: str, members: set[str]) -> Partition:
    names = defaultdict(set)
    for host, kind in kinds.items():
        if host in members or not members & kinds.keys():
            names[kind].add(host)
    known = [kind for kind in names if kind.mem_mb < UNLIMITED]
    per_gpu = [kind.mem_mb // kind.gpu_count() for kind in known if kind.gpus]
    per_cpu = [kind.mem_mb // kind.cpus for kind in known]
    limits = [60 * float(minutes) for minutes in re.findall(r"RUNLIMIT\s*\n\s*([\d.]+) min", bqueues)]
    return Partition(
        name=name,
        nodes=tuple(replace(kind, names=frozenset(alike)) for kind, alike in names.items()),
        max_time=max(limits, default=math.inf),
        default_time=min(limits, default=None),
        default_mem_per_gpu=int(UNDECLARED * min(per_gpu, default=0)) or None,
        default_mem_per_cpu=int(UNDECLARED * min(per_cpu, default=0)) or None,
    )


def queue_hosts(bqueues: str) -> list[str]:
    """The hosts and host groups that a queue uses; none if it uses all."""
    match = re.search(r"^HOSTS:\s*(.*)$", bqueues, re.MULTILINE)
    words = [re.sub(r"/?(\+\d+)?$", "", word) for word in (match[1].split() if match else [])]
    return [] if {"all", "others"} & set(words) else [word for word in words if re.fullmatch(r"\w[\w.-]*", word)]


def default_queue(bqueues: str) -> str:
    """The default queue's part of `bqueues -l`."""
    queues = re.split(r"^(?=QUEUE: )", bqueues, flags=re.MULTILINE)
    return next((queue for queue in queues if "default queue" in queue), "")


def _rows(table: str, header: str) -> list[str]:
    """The lines under the header. Messages such as "Please wait" may come before it."""
    _, found, rest = table.partition(header)
    return [line for line in rest.splitlines()[1:] if line.strip()] if found else []
