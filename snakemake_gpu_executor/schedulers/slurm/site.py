"""Partitions as they are for this user, from what scontrol prints."""

import functools
import grp
import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from snakemake_gpu_executor.model import units
from snakemake_gpu_executor.model.cluster import UNLIMITED, NodeType, Partition
from snakemake_gpu_executor.model.limits import Limits
from snakemake_gpu_executor.model.request import SubmitOptions
from snakemake_gpu_executor.schedulers.settings import SchedulerSettings
from snakemake_gpu_executor.schedulers.slurm import nodes, text
from snakemake_gpu_executor.schedulers.slurm.accounting import Accounting, Standing

Fields = dict[str, str]
USUAL_STEPS = 40_000


class Site:
    """`partitions` and `nodes` are empty where the site hides them."""

    def __init__(
        self, config: str, partitions: str, listed: str, settings: SchedulerSettings, ask: Callable[..., str]
    ) -> None:
        self._config = dict(re.findall(r"^(\S+)\s*= *(.*?)\s*$", config, re.MULTILINE))
        self._partitions = [text.fields(line) for line in partitions.splitlines() if "PartitionName=" in line]
        self._nodes = [text.fields(line) for line in listed.splitlines() if "NodeName=" in line]
        self._settings, self.hides_nodes = settings, not self._nodes
        enforced = self._config.get("AccountingStorageEnforce", "none")
        self.accounting = Accounting(ask if enforced != "none" else lambda *_: "", self._config.get("ClusterName", ""))
        self._enforces_limits = bool(re.search("limits|safe|all", enforced))
        self.max_steps = text.number(self._config.get("MaxStepCount")) or USUAL_STEPS
        # Filters mostly change with the configuration, and the controller's start tells when that did.
        self.name = " ".join(self._config.get(key, "") for key in ("ClusterName", "SlurmctldPort", "BOOT_TIME"))
        self.partitions = functools.cache(self._described)

    @functools.cached_property
    def counts_gpus(self) -> bool:
        if self._settings.slurm_gpus:
            return self._settings.slurm_gpus != "none"
        if self._nodes:
            return any(text.gpus(node.get("Gres", "")) for node in self._nodes)
        return "gpu" in self._config.get("GresTypes", "").split(",")

    def for_agents(self) -> dict[str, str]:
        return {"most_steps": str(self.max_steps)} | ({"nodes": "hidden"} if self.hides_nodes else {})

    def chosen(self, options: SubmitOptions) -> list[Partition]:
        """Those that a request is for."""
        names = (options.partition or "").split(",")
        return [p for p in self.partitions(options) if p.name in names or (p.default and not options.partition)]

    def _described(self, options: SubmitOptions) -> list[Partition]:
        named = options.partition.split(",") if options.partition else self._settings.partition_names
        listed = self._partitions or [{"PartitionName": name} for name in named] or [{"Default": "YES"}]
        is_told = self._settings.gpus_per_node and not (self._nodes and self.counts_gpus)
        with_gpus = _likely_with_gpus(listed, named) if is_told else []
        return [self._partition(fields, options, fields in with_gpus) for fields in listed]

    def _partition(self, fields: Fields, options: SubmitOptions, has_unseen_gpus: bool) -> Partition:
        name, config = fields.get("PartitionName"), self._config
        own = [node for node in self._nodes if name in node.get("Partitions", "").split(",")]
        is_whole = (
            fields.get("OverSubscribe") == "EXCLUSIVE"
            or fields.get("Exclusive") in ("NODE", "TOPO")
            or config.get("SelectType") == "select/linear"
        )
        kinds = nodes.kinds(own, self._files.selecting_gres)
        if self.hides_nodes:
            kinds = (nodes.unseen(fields, is_whole, self._files.threads_per_core),)
        if has_unseen_gpus:
            models = [key.partition(":")[2] for key in text.tres(fields.get("TRES", "")) if key.startswith("gres/gpu:")]
            model = options.gpu_model or (models[0] if len(models) == 1 else "")
            kinds = tuple(replace(kind, gpus=((model, self._settings.gpus_per_node or 0),)) for kind in kinds)
        default_memory, max_memory = self._first_with(fields, "DefMemPer"), self._first_with(fields, "MaxMemPer")
        max_per_cpu = text.number(max_memory.get("MaxMemPerCPU")) or None
        caps = text.number(fields.get("MaxCPUsPerNode")), text.number(max_memory.get("MaxMemPerNode")), max_per_cpu
        kinds = tuple(within(kind, *caps) for kind in kinds)
        job_defaults = text.tres(f"{config.get('JobDefaults')},{fields.get('JobDefaults')}")
        per_node = text.number(default_memory.get("DefMemPerNode"))
        consumed = fields.get("SelectTypeParameters", "NONE").replace("NONE", "")
        account = options.account or os.environ.get("SBATCH_ACCOUNT") or self.accounting.default_account()
        asked_qos = options.qos or os.environ.get("SBATCH_QOS")
        qos = asked_qos or self.accounting.default_qos(account, name)
        is_allowed = _allows_qos(fields, qos)
        # A site whose default QOS does not suit a partition has a filter that picks another.
        standing = self.accounting.standing(account, qos if is_allowed else None, name, fields.get("QoS"))
        is_barred = asked_qos and not is_allowed
        job_qos = Standing(self.accounting.qos(qos))
        is_down = fields.get("State") == "DOWN" or (bool(own) and all(map(nodes.is_down, own)))
        is_default = name in (None, os.environ.get("SBATCH_PARTITION", name if fields.get("Default") == "YES" else ""))
        closed = self._why_closed(fields, options, account) or ("does not allow your QOS" if is_barred else None)
        shunned = "is down" if is_down else "is hidden" if fields.get("Hidden") == "YES" else None
        if for_others := self._for_other_accounts(fields, account):
            # A database that may not be asked can give the user a default account, or a parent, that is allowed.
            if self.accounting.own or "slurmdbd" not in config.get("AccountingStorageType", ""):
                closed = closed or for_others
            elif is_default:
                shunned = shunned or for_others
        return Partition(
            name=name,
            nodes=kinds,
            default=is_default,
            max_time=(not job_qos.has_flag("PartitionTimeLimit") and _seconds(fields.get("MaxTime"))) or math.inf,
            default_time=_seconds(fields.get("DefaultTime")) or _seconds(fields.get("MaxTime")),
            min_nodes=text.number(fields.get("MinNodes")) or 1,
            max_nodes=(not job_qos.has_flag("PartitionMaxNodes") and text.number(fields.get("MaxNodes"))) or UNLIMITED,
            whole_nodes=is_whole and all(kind.cpus < UNLIMITED for kind in kinds),
            preemptible=fields.get("PreemptMode", "OFF") != "OFF",
            restricted=not is_allowed or bool(for_others),
            tracks_memory="MEMORY" in (consumed or config.get("SelectTypeParameters", "")).upper(),
            default_mem_per_gpu=text.number(job_defaults.get("DefMemPerGPU")),
            default_mem_per_cpu=text.number(default_memory.get("DefMemPerCPU")) or (None if per_node else max_per_cpu),
            default_mem_per_node=per_node,
            closed=closed,
            shunned=shunned,
            default_cpus_per_gpu=text.number(job_defaults.get("DefCpuPerGPU")) if self.counts_gpus else None,
            max_mem_per_cpu=max_per_cpu,
            limits=self._limits(standing, kinds, options.gpu_model),
            hides_gpus=has_unseen_gpus and self.counts_gpus,
        )

    def caps_memory(self, name: str | None) -> bool:
        fields = next((fields for fields in self._partitions if fields["PartitionName"] == name), {})
        return bool(self._first_with(fields, "MaxMemPer"))

    def _first_with(self, partition: Fields, prefix: str) -> Fields:
        """A partition's setting, for a CPU or for a node, replaces both of the cluster's."""
        keys = (f"{prefix}CPU", f"{prefix}Node")
        return next((f for f in (partition, self._config) if any(text.number(f.get(key)) for key in keys)), {})

    @functools.cached_property
    def _files(self) -> nodes.Configuration:
        is_needed = self.hides_nodes or any(text.other_gres(node.get("Gres", "")) for node in self._nodes)
        return nodes.Configuration(self._config.get("SLURM_CONF", "") if is_needed else "")

    def _limits(self, standing: Standing, kinds: Sequence[NodeType], model: str | None) -> Limits:
        models = {model} if model else {name for kind in kinds for name, _ in kind.gpus}
        widest = max((kind.gpu_count() for kind in kinds), default=0)
        limits = self.accounting.limits(standing if self._enforces_limits else Standing(), models, widest)
        return replace(limits, steps=self.max_steps if self.max_steps < USUAL_STEPS else math.inf)

    def _why_closed(self, fields: Fields, options: SubmitOptions, account: str | None) -> str | None:
        if fields.get("State", "UP") not in ("UP", "DOWN"):
            return f"is {fields['State']}"
        if fields.get("ReqResv") == "YES" and not (options.reservation or os.environ.get("SBATCH_RESERVATION")):
            return "needs a reservation"
        if fields.get("RootOnly") == "YES" and os.geteuid():
            return "is for root"
        groups = fields.get("AllowGroups", "ALL")
        if groups != "ALL" and not any(map(_is_own_group, groups.split(","))):
            return f"is for the groups {groups}"
        name, is_known = fields.get("PartitionName"), any(row["Account"] == account for row in self.accounting.own)
        if name and is_known and not self.accounting.association(account, name):
            return f"is not among the partitions of your account {account}"
        if not self._accounts(account).isdisjoint(fields.get("DenyAccounts", "").split(",")):
            return "denies your account"
        return None

    def _for_other_accounts(self, fields: Fields, account: str | None) -> str | None:
        allowed = fields.get("AllowAccounts", "ALL")
        is_closed = allowed != "ALL" and self._accounts(account).isdisjoint(allowed.split(","))
        return f"is for the accounts {allowed}" if is_closed else None

    def _accounts(self, account: str | None) -> set[str | None]:
        """From 23.02, what holds for an account holds for those below it."""
        is_inherited = not re.match(r"(1\d|2[0-2])\.", self._config.get("SLURM_VERSION", ""))
        return {account, *(row["Account"] for row in self.accounting.lineage(account) if is_inherited)}


def within(kind: NodeType, cpus: int | None = None, mem_mb: int | None = None, per_cpu: int | None = None) -> NodeType:
    cpus = min(kind.cpus, cpus or kind.cpus)
    return replace(kind, cpus=cpus, mem_mb=min(kind.mem_mb, mem_mb or UNLIMITED, cpus * (per_cpu or UNLIMITED)))


def _likely_with_gpus(partitions: Sequence[Fields], named: Sequence[str]) -> list[Fields]:
    """For want of nodes that say so."""
    clues: tuple[Callable[[Fields], object], ...] = (
        lambda fields: "gres/gpu" in fields.get("TRES", ""),
        lambda fields: fields.get("PartitionName") in named,
        lambda fields: "gpu" in fields.get("PartitionName", "").lower(),
        lambda fields: fields.get("Default") == "YES",
    )
    return next(filter(None, (list(filter(clue, partitions)) for clue in clues)), list(partitions))


def _allows_qos(fields: Fields, qos: str | None) -> bool:
    allowed, denied = (fields.get(key, "").split(",") for key in ("AllowQos", "DenyQos"))
    return qos not in denied and (qos in allowed or allowed in (["ALL"], [""]))


def _is_own_group(name: str) -> bool:
    try:
        return grp.getgrnam(name).gr_gid in (os.getegid(), *os.getgroups())
    except KeyError:
        return False


def _seconds(value: str | None) -> float | None:
    return None if value in (None, "NONE", "N/A") else units.clock_seconds(value or "")
