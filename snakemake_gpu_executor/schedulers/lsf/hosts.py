"""Hosts and their GPUs, from what lshosts and bhosts print."""

import contextlib
from collections.abc import Collection
from dataclasses import dataclass

from snakemake_gpu_executor.model import units
from snakemake_gpu_executor.model.cluster import ASSUMED_NODES, UNLIMITED, NodeType

# LSF reserves memory that is free at the time, which is never all of a host's.
RESERVABLE = 0.9


@dataclass(frozen=True)
class HostShape:
    """From the settings, for what LSF does not say."""

    gpus: int | None = None
    cpus: int | None = None
    mem_mb: int | None = None


def kinds(lshosts: str, with_gpus: str, bhosts: str, shape: HostShape, model: str | None) -> dict[str, NodeType]:
    """LSF prints model names cut short, so whether a host has `model` is left for bsub to say."""
    known, slot_counts = sizes(lshosts), slots(bhosts)
    names = list(known or slot_counts)
    counts = dict.fromkeys(names, 0)
    for name, rows in gpu_rows(with_gpus):
        # A release that ignores -w cuts names short, so several hosts may be listed under one.
        meant = (host for host in (name, *names) if host.startswith(name) and counts.get(host) == 0)
        counts[next(meant, _unique(name, counts))] = len(rows)
    if not any(counts.values()):
        counts = dict.fromkeys(names or ASSUMED_NODES, shape.gpus or 0)
    found = {}
    for name, count in counts.items():
        cpus, memory = known.get(name, (UNLIMITED, UNLIMITED))
        memory = int(RESERVABLE * memory) if memory < UNLIMITED else memory
        on_host = ((model or "", count),) if count else ()
        found[name] = NodeType(frozenset(), shape.cpus or slot_counts.get(name, cpus), shape.mem_mb or memory, on_host)
    return {name: kind for name, kind in found.items() if kind.cpus}


def sizes(lshosts: str) -> dict[str, tuple[int, int]]:
    """CPUs and megabytes."""
    found: dict[str, tuple[int, int]] = {}
    for words in map(str.split, _rows(lshosts)):
        with contextlib.suppress(ValueError, IndexError):  # clients and unreachable hosts show "-"
            found[_unique(words[0], found)] = int(words[4]), units.megabytes(words[5])
    return found


def slots(bhosts: str) -> dict[str, int]:
    return {words[0]: int(words[3]) for words in map(str.split, _rows(bhosts)) if words[3:] and words[3].isdigit()}


def names_in(bhosts: str) -> set[str]:
    return {line.split()[0] for line in _rows(bhosts)}


def gpu_rows(listing: str) -> list[tuple[str, list[list[str]]]]:
    """Each host with a row for each GPU, from `lshosts -gpu` or `bhosts -gpu`. Only the first row names the host."""
    hosts: list[tuple[str, list[list[str]]]] = []
    for line in _rows(listing):
        words = line.split()
        if not words[0].isdigit():
            hosts.append((words.pop(0), []))
        if hosts and words and words[0].isdigit():
            hosts[-1][1].append(words)
    return hosts


def free_gpus(bhosts_gpu: str) -> dict[str, int]:
    """Those with no job, which is the fourth column from the right."""
    return {name: sum(row[-4:-3] == ["0"] for row in rows) for name, rows in gpu_rows(bhosts_gpu)}


def _unique(name: str, taken: Collection[str]) -> str:
    return f"{name}~{len(taken)}" if name in taken else name


def _rows(table: str) -> list[str]:
    """The lines under the header. Messages such as "Please wait" may come before it."""
    _, found, rest = table.partition("HOST_NAME")
    return [line for line in rest.splitlines()[1:] if line.strip()] if found else []
