"""A partition's nodes: from what scontrol prints, or from the settings where it prints none."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from snakemake_gpu_executor.model import hostlist, units
from snakemake_gpu_executor.model.cluster import ASSUMED_NODES, UNLIMITED, NodeType
from snakemake_gpu_executor.schedulers.slurm import text

_OUT_OF_SERVICE = {"DOWN", "DRAIN", "DRAINED", "DRAINING", "FAIL", "FAILING", "FUTURE", "INVALID_REG"}


def kinds(nodes: Iterable[Mapping[str, str]], selecting: Collection[str]) -> tuple[NodeType, ...]:
    names = defaultdict(set)
    for node in nodes:
        cpus = int(node.get("CPUEfctv") or node["CPUTot"])
        cores = int(node.get("Sockets", 1)) * int(node.get("CoresPerSocket", cpus))
        kind = NodeType(
            names=frozenset(),
            cpus=cpus,
            mem_mb=int(node["RealMemory"]) - (text.number(node.get("MemSpecLimit")) or 0),
            gpus=text.gpus(node.get("Gres", "")),
            # Some sites count cores as CPUs although the nodes have two threads on each.
            threads_per_core=int(node.get("ThreadsPerCore", 1)) if int(node["CPUTot"]) > cores else 1,
            features=frozenset(node.get("AvailableFeatures", "").split(",")),
            gres=text.other_gres(node.get("Gres", ""), selecting),
        )
        names[kind].add(node["NodeName"])
    return tuple(replace(kind, names=frozenset(alike)) for kind, alike in names.items())


def is_down(node: Mapping[str, str]) -> bool:
    """Nodes that are powered down to save energy are not."""
    return not _OUT_OF_SERVICE.isdisjoint(re.findall(r"\w+", node.get("State", "")))


def free_gpus(listed: str) -> dict[str, int]:
    def count(gres: str) -> int:
        return sum(count for _, count in text.gpus(gres))

    nodes = (node for node in map(text.fields, listed.splitlines()) if "GresUsed" in node)
    return {node["NodeName"]: 0 if is_down(node) else count(node["Gres"]) - count(node["GresUsed"]) for node in nodes}


def unseen(partition: Mapping[str, str], is_whole: bool, threads_per_core: int) -> NodeType:
    """An average would refuse a job that the largest node holds, so it stands in only for whole nodes."""
    names = hostlist.expand(partition.get("Nodes", "")) or ASSUMED_NODES
    totals = text.tres(partition.get("TRES", ""))
    if is_whole and {"cpu", "mem"} <= totals.keys():
        cpus, memory = int(totals["cpu"]) // len(names), units.megabytes(totals["mem"]) // len(names)
        return NodeType(frozenset(names), cpus, memory, (), threads_per_core, features=None)
    return NodeType(frozenset(names), UNLIMITED, UNLIMITED, (), threads_per_core, features=None)


class Configuration:
    """The files beside slurm.conf, for the little that no command tells."""

    def __init__(self, conf: str) -> None:
        paths = (path for path in Path(conf).parent.glob("*.conf") if conf and os.access(path, os.R_OK))
        text = re.sub("#.*", "", "\n".join(path.read_text(errors="replace") for path in paths))
        # Slurm 22.05 does not show this flag.
        self.selecting_gres = frozenset(re.findall(r"([\w.-]+)(?::[\w.-]+)?:no_consume", text))
        # For hidden nodes. Too few would make steps wait for each other's cores, while too many only round up.
        threads = re.findall(r"ThreadsPerCore=(\d+)", text, re.IGNORECASE)
        self.threads_per_core = max(map(int, threads), default=1 if "nodename=" in text.lower() else 2)
