"""Partitions and nodes, from what scontrol prints."""

import grp
import math
import os
import re
from collections import defaultdict
from dataclasses import replace

from snakemake_gpu_executor.model import units
from snakemake_gpu_executor.model.request import SubmitOptions
from snakemake_gpu_executor.model.site import UNLIMITED, NodeKind, Partition
from snakemake_gpu_executor.schedulers.slurm import text


class Site:
    def __init__(self, config: str, partitions: str, nodes: str) -> None:
        self._config = dict(re.findall(r"^(\w+)\s*= *(.*?)\s*$", config, re.MULTILINE))
        self._partitions = [text.fields(line) for line in partitions.splitlines() if "PartitionName=" in line]
        self._nodes = [text.fields(line) for line in nodes.splitlines() if "NodeName=" in line]

    def partitions(self, options: SubmitOptions) -> list[Partition]:
        return [self._partition(fields, options) for fields in self._partitions]

    def _partition(self, fields: dict[str, str], options: SubmitOptions) -> Partition:
        name = fields["PartitionName"]
        own_defaults = any(_number(fields.get(key)) for key in ("DefMemPerCPU", "DefMemPerNode"))
        memory = fields if own_defaults else self._config
        job_defaults = f"{fields.get('JobDefaults')} {self._config.get('JobDefaults')}"
        per_gpu = re.search(r"DefMemPerGPU=(\d+)", job_defaults)
        consumed = fields.get("SelectTypeParameters", "NONE").replace("NONE", "")
        return Partition(
            name=name,
            nodes=self._kinds(name, _number(fields.get("MaxCPUsPerNode")), _number(fields.get("MaxMemPerNode"))),
            default=name == os.environ.get("SBATCH_PARTITION", name if fields.get("Default") == "YES" else None),
            max_time=_seconds(fields.get("MaxTime")) or math.inf,
            default_time=_seconds(fields.get("DefaultTime")),
            min_nodes=_number(fields.get("MinNodes")) or 1,
            max_nodes=_number(fields.get("MaxNodes")) or UNLIMITED,
            whole_nodes=fields.get("OverSubscribe") == "EXCLUSIVE"
            or fields.get("Exclusive") in ("NODE", "TOPO")
            or self._config.get("SelectType") == "select/linear",
            preemptible=fields.get("PreemptMode", "OFF") != "OFF",
            restricted=not options.qos and fields.get("AllowQos", "ALL") != "ALL",
            tracks_memory="MEMORY" in (consumed or self._config.get("SelectTypeParameters", "")).upper(),
            default_mem_per_gpu=int(per_gpu[1]) if per_gpu else None,
            default_mem_per_cpu=_number(memory.get("DefMemPerCPU")),
            default_mem_per_node=_number(memory.get("DefMemPerNode")),
            closed=_why_closed(fields, options),
        )

    def _kinds(self, partition: str, max_cpus: int | None, max_memory: int | None) -> tuple[NodeKind, ...]:
        names = defaultdict(set)
        for node in self._nodes:
            if partition in node.get("Partitions", "").split(","):
                cpus = int(node.get("CPUEfctv") or node["CPUTot"])
                cores = int(node.get("Sockets", 1)) * int(node.get("CoresPerSocket", cpus))
                memory = int(node["RealMemory"]) - (_number(node.get("MemSpecLimit")) or 0)
                kind = NodeKind(
                    names=frozenset(),
                    cpus=min(cpus, max_cpus or cpus),
                    mem_mb=min(memory, max_memory or memory),
                    gpus=text.gpus(node.get("Gres", "")),
                    # Some sites count cores as CPUs although the nodes have two threads on each.
                    threads_per_core=int(node.get("ThreadsPerCore", 1)) if int(node["CPUTot"]) > cores else 1,
                    features=frozenset(node.get("AvailableFeatures", "").split(",")),
                )
                names[kind].add(node["NodeName"])
        return tuple(replace(kind, names=frozenset(alike)) for kind, alike in names.items())


def _why_closed(fields: dict[str, str], options: SubmitOptions) -> str | None:
    if fields.get("State", "UP") != "UP":
        return f"is {fields['State']}"
    if fields.get("ReqResv") == "YES" and not options.reservation:
        return "needs a reservation"
    if fields.get("RootOnly") == "YES" and os.geteuid():
        return "is for root"
    groups = fields.get("AllowGroups", "ALL")
    if groups != "ALL" and not any(map(_is_own_group, groups.split(","))):
        return f"is for the groups {groups}"
    account = options.account or os.environ.get("SBATCH_ACCOUNT")
    allowed = fields.get("AllowAccounts", "ALL")
    if allowed != "ALL" and account not in allowed.split(","):
        return f"is for the accounts {allowed}"
    if account in fields.get("DenyAccounts", "").split(",") or options.qos in fields.get("DenyQos", "").split(","):
        return "denies your account or QOS"
    if options.qos and not {"ALL", options.qos} & set(fields.get("AllowQos", "ALL").split(",")):
        return "does not allow your QOS"
    return None


def _is_own_group(name: str) -> bool:
    try:
        return grp.getgrnam(name).gr_gid in (os.getegid(), *os.getgroups())
    except KeyError:
        return False


def _number(value: str | None) -> int | None:
    return int(value) if value and value.isdigit() else None


def _seconds(value: str | None) -> float | None:
    return None if value in (None, "NONE", "N/A") else units.clock_seconds(value or "")
