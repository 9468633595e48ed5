"""A cluster's partitions and nodes as they are for this user, from what scontrol prints.

A site may hide its nodes or partitions (PrivateData), or may not count GPUs at all. The settings and the files beside
slurm.conf then stand in for what scontrol does not say.
"""

import functools
import grp
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from snakemake_gpu_executor.model import units
from snakemake_gpu_executor.model.cluster import ASSUMED_NODES, UNLIMITED, NodeType, Partition, matching_models
from snakemake_gpu_executor.model.limits import Limits, Scope, ScopedLimits
from snakemake_gpu_executor.model.request import SubmitOptions
from snakemake_gpu_executor.schedulers.settings import SchedulerSettings
from snakemake_gpu_executor.schedulers.slurm import text
from snakemake_gpu_executor.schedulers.slurm.accounting import SlurmAccounting, SlurmLimitRecords, has_flag
from snakemake_gpu_executor.schedulers.slurm.billing import billing_of
from snakemake_gpu_executor.schedulers.slurm.text import ScontrolFields

# Slurm's default for MaxStepCount, the steps that one allocation may start. Only a lower one counts as a site's limit.
DEFAULT_MAX_STEPS = 40_000
# A node with any of these states takes no jobs. One that is powered down to save energy does.
_OUT_OF_SERVICE = {"DOWN", "DRAIN", "DRAINED", "DRAINING", "FAIL", "FAILING", "FUTURE", "INVALID_REG"}


class _SlurmCharge(NamedTuple):
    """The account and QOS that a job would have in one partition, in lower case. None means unknown."""

    account: str | None
    qos: str | None
    is_qos_requested: bool  # The user has named the QOS. Otherwise it is the association's default.
    is_qos_allowed: bool  # The partition admits the QOS.


class _SlurmAccess(NamedTuple):
    """Whether the user may use a partition. The fields are those of `Partition`."""

    closed: str | None
    why_avoided: str | None
    restricted: bool


class _SlurmConfFacts(NamedTuple):
    """The little that no command tells, from the files beside slurm.conf."""

    selecting_gres: frozenset[str]  # The GRES with the flag no_consume, which Slurm 22.05 does not show.
    threads_per_core: int  # For nodes that are hidden.


class SlurmSiteInfo:
    """What one cluster says about itself."""

    def __init__(
        self,
        config: str,
        partitions: str,
        nodes: str,
        settings: SchedulerSettings,
        query: Callable[..., str],
    ) -> None:
        """Parse the output of `scontrol show config`, `show partition` and `show node`.

        The last two are empty where the site hides them. `query` is passed on to `SlurmAccounting`.
        """
        self._settings = settings
        self._config: ScontrolFields = dict(re.findall(r"^(\S+)\s*= *(.*?)\s*$", config, re.MULTILINE))
        self._partitions = [text.fields(line) for line in partitions.splitlines() if "PartitionName=" in line]
        self._nodes = [text.fields(line) for line in nodes.splitlines() if "NodeName=" in line]
        self.name = self._config.get("ClusterName", "")
        self._descriptions: dict[SubmitOptions, list[Partition]] = {}
        self._hides_nodes = not self._nodes
        self._max_steps = text.number(self._config.get("MaxStepCount")) or DEFAULT_MAX_STEPS

        enforced = self._config.get("AccountingStorageEnforce", "none")
        self._enforces_limits = bool(re.search("limits|safe|all", enforced))
        # Where nothing is enforced, the database has no say and is not asked.
        self.accounting = SlurmAccounting(
            query if enforced != "none" else lambda *_: "",
            cluster=self.name,
        )
        # Forms are remembered under this key. Filters mostly change with the configuration, and the start time of
        # slurmctld tells when that did.
        self.identity = " ".join(self._config.get(key, "") for key in ("ClusterName", "SlurmctldPort", "BOOT_TIME"))

    @functools.cached_property
    def counts_gpus(self) -> bool:
        """Whether GPUs are a GRES here, which Slurm hands out to jobs and steps."""
        if self._settings.slurm_gpus:
            return self._settings.slurm_gpus != "none"
        if self._nodes:
            return any(text.gpus(node.get("Gres", "")) for node in self._nodes)
        return "gpu" in self._config.get("GresTypes", "").split(",")

    def agent_settings(self) -> dict[str, str]:
        """Return what `SlurmHost` needs to know about the site."""
        agent_settings = {"max_steps": str(self._max_steps)}
        if self._hides_nodes:
            agent_settings["nodes"] = "hidden"
        return agent_settings

    def partitions(self, options: SubmitOptions) -> list[Partition]:
        """Return every partition, as it is for a job with these options."""
        if options not in self._descriptions:
            self._descriptions[options] = self._describe_partitions(options)
        return self._descriptions[options]

    def target_partitions(self, options: SubmitOptions) -> list[Partition]:
        """Return the partitions that the options name, or the default one if they name none."""
        names = (options.partition or "").split(",")
        return [
            partition
            for partition in self.partitions(options)
            if partition.name in names or (partition.default and not options.partition)
        ]

    def caps_memory(self, name: str | None) -> bool:
        """Return whether MaxMemPerCPU or MaxMemPerNode holds in that partition."""
        fields = next((fields for fields in self._partitions if fields["PartitionName"] == name), {})
        return any(self._memory_setting(fields, "MaxMemPer"))

    def _describe_partitions(self, options: SubmitOptions) -> list[Partition]:
        named = options.partition.split(",") if options.partition else self._settings.partition_names
        listed = self._partitions
        if not listed:
            # Partitions are hidden. Assume those that the user names, or else a default one without a name.
            listed = [{"PartitionName": name} for name in named] or [{"Default": "YES"}]
        with_unseen_gpus = []
        if self._settings.gpus_per_node and (self._hides_nodes or not self.counts_gpus):
            with_unseen_gpus = _guess_gpu_partitions(listed, named)
        return [self._with_preemptible_qos(fields, options, fields in with_unseen_gpus) for fields in listed]

    def _with_preemptible_qos(self, fields: ScontrolFields, options: SubmitOptions, has_unseen_gpus: bool) -> Partition:
        """Describe a partition, and also how it would be under each preemptible QOS, unless the user has named one."""
        partition = self._describe(fields, options, has_unseen_gpus)
        charge = self._charge(fields, options)
        # Where partitions preempt each other, another QOS helps only if the default one is not admitted.
        is_by_qos = self._config.get("PreemptType") == "preempt/qos"
        if charge.is_qos_requested or not (is_by_qos or (partition.preemptible and not charge.is_qos_allowed)):
            return partition
        found = []
        for qos in self.accounting.allowed_qos(charge.account, partition.name):
            if qos != charge.qos and _allows_qos(fields, qos) and self._is_preemptible(fields, qos):
                under_qos = self._describe(fields, replace(options, qos=qos), has_unseen_gpus)
                found.append(replace(under_qos, qos=qos, default=False))
        return replace(partition, under_preemptible_qos=tuple(found if is_by_qos else found[:1]))

    def _is_preemptible(self, fields: ScontrolFields, qos: str | None) -> bool:
        """Return whether other jobs can take the nodes of a job with this QOS.

        Every partition shows the cluster's PreemptMode, even one that nothing can preempt.
        """
        modes = [fields.get("PreemptMode", "OFF")]
        match self._config.get("PreemptType"):
            case "preempt/qos":
                if self.accounting.is_preempted(qos) is False:
                    return False
                # A QOS's own mode replaces the cluster's.
                own = (row.get("PreemptMode", "") for row in self.accounting.qos(qos))
                modes = [mode for mode in own if mode.lower() not in ("", "cluster")] or modes
            case "preempt/partition_prio":
                if not self._hides_nodes and not self._has_higher_tier(fields):
                    return False
        return bool(re.search("cancel|requeue|suspend", modes[0], re.IGNORECASE))

    def _has_higher_tier(self, fields: ScontrolFields) -> bool:
        """Return whether any of the partition's nodes is also in one of a higher tier, or in one that is not shown."""
        tiers = {other["PartitionName"]: text.number(other.get("PriorityTier")) or 0 for other in self._partitions}
        neighbours = {name for node in self._nodes_of(fields) for name in node["Partitions"].split(",")}
        return any(tiers.get(name, math.inf) > (text.number(fields.get("PriorityTier")) or 0) for name in neighbours)

    def _describe(self, fields: ScontrolFields, options: SubmitOptions, has_unseen_gpus: bool) -> Partition:
        """Describe one partition. With `has_unseen_gpus`, its nodes have the GPUs that the settings state."""
        name = fields.get("PartitionName")
        node_types = self._node_types(fields, options, has_unseen_gpus)
        charge = self._charge(fields, options)
        access = self._access(fields, options, charge)

        # A flag of the job's QOS can lift each of these limits of the partition.
        job_qos = self.accounting.qos(charge.qos)
        max_time = _seconds(fields.get("MaxTime")) or math.inf
        if has_flag(job_qos, "PartitionTimeLimit"):
            max_time = math.inf
        max_nodes = text.number(fields.get("MaxNodes")) or UNLIMITED
        if has_flag(job_qos, "PartitionMaxNodes"):
            max_nodes = UNLIMITED

        max_mem_per_cpu, _ = self._memory_setting(fields, "MaxMemPer")
        default_mem_per_cpu, default_mem_per_node = self._memory_setting(fields, "DefMemPer")
        if not default_mem_per_cpu and not default_mem_per_node:
            default_mem_per_cpu = max_mem_per_cpu or None
        # The partition's defaults come last, and so override the cluster's.
        job_defaults = text.tres(f"{self._config.get('JobDefaults')},{fields.get('JobDefaults')}")
        models = _gpu_models(node_types, options.gpu_model)

        return Partition(
            name=name,
            nodes=node_types,
            default=_is_default(fields),
            max_time=max_time,
            default_time=_seconds(fields.get("DefaultTime")) or _seconds(fields.get("MaxTime")),
            min_nodes=text.number(fields.get("MinNodes")) or 1,
            max_nodes=max_nodes,
            whole_nodes=self._is_exclusive(fields) and all(node_type.cpus < UNLIMITED for node_type in node_types),
            preemptible=self._is_preemptible(fields, charge.qos if charge.is_qos_allowed else None),
            restricted=access.restricted,
            tracks_memory=self._tracks_memory(fields),
            default_mem_per_gpu=text.number(job_defaults.get("DefMemPerGPU")),
            default_mem_per_cpu=default_mem_per_cpu,
            default_mem_per_node=default_mem_per_node,
            closed=access.closed,
            why_avoided=access.why_avoided,
            default_cpus_per_gpu=text.number(job_defaults.get("DefCpuPerGPU")) if self.counts_gpus else None,
            max_mem_per_cpu=max_mem_per_cpu or None,
            limits=self._limits(fields, charge, node_types, models, max_time),
            hides_gpus=has_unseen_gpus and self.counts_gpus,
            billing=billing_of(fields.get("TRESBillingWeights", ""), self._config.get("PriorityFlags", ""), models),
            usage_factor=SlurmLimitRecords(job_qos=job_qos).usage_factor,
        )

    # Nodes and memory

    def _nodes_of(self, fields: ScontrolFields) -> list[ScontrolFields]:
        name = fields.get("PartitionName")
        return [node for node in self._nodes if name in node.get("Partitions", "").split(",")]

    def _node_types(
        self, fields: ScontrolFields, options: SubmitOptions, has_unseen_gpus: bool
    ) -> tuple[NodeType, ...]:
        """Return the partition's types of node, cut down to what a job may use of one."""
        if self._hides_nodes:
            threads = self._conf_facts.threads_per_core
            node_types = [_hidden_node_type(fields, threads, is_exclusive=self._is_exclusive(fields))]
        else:
            node_types = _group_nodes(self._nodes_of(fields), self._conf_facts.selecting_gres)
        if has_unseen_gpus:
            model = options.gpu_model or _sole_gpu_model(fields)
            gpus = ((model, self._settings.gpus_per_node or 0),)
            node_types = [replace(node_type, gpus=gpus) for node_type in node_types]
        max_cpus = text.number(fields.get("MaxCPUsPerNode"))
        max_mb_per_cpu, max_mb = self._memory_setting(fields, "MaxMemPer")
        return tuple(
            capped(node_type, max_cpus=max_cpus, max_mb=max_mb, max_mb_per_cpu=max_mb_per_cpu)
            for node_type in node_types
        )

    @functools.cached_property
    def _conf_facts(self) -> _SlurmConfFacts:
        """The facts from the configuration files, which are read only at sites that need them."""
        is_needed = self._hides_nodes or any(text.other_gres(node.get("Gres", "")) for node in self._nodes)
        return _read_conf_files(self._config.get("SLURM_CONF", "") if is_needed else "")

    def _is_exclusive(self, fields: ScontrolFields) -> bool:
        """Return whether the partition hands out only whole nodes."""
        return (
            fields.get("OverSubscribe") == "EXCLUSIVE"
            or fields.get("Exclusive") in ("NODE", "TOPO")  # Slurm 26.05 says it this way.
            or self._config.get("SelectType") == "select/linear"
        )

    def _tracks_memory(self, fields: ScontrolFields) -> bool:
        of_partition = fields.get("SelectTypeParameters", "NONE").replace("NONE", "")
        parameters = of_partition or self._config.get("SelectTypeParameters", "")
        return "MEMORY" in parameters.upper()

    def _memory_setting(self, partition: ScontrolFields, prefix: str) -> tuple[int | None, int | None]:
        """Return the megabytes for each CPU and for each node of the setting DefMemPer... or MaxMemPer....

        A partition's setting, for a CPU or for a node, replaces both of the cluster's.
        """
        for fields in (partition, self._config):
            per_cpu = text.number(fields.get(f"{prefix}CPU"))
            per_node = text.number(fields.get(f"{prefix}Node"))
            if per_cpu or per_node:
                return per_cpu, per_node
        return None, None

    # Limits

    def _charge(self, fields: ScontrolFields, options: SubmitOptions) -> _SlurmCharge:
        requested_account = options.account or os.environ.get("SBATCH_ACCOUNT")
        account = requested_account.lower() if requested_account else self.accounting.default_account()
        requested_qos = text.names(options.qos or os.environ.get("SBATCH_QOS"))
        # From 24.11, a job may name several QOS and runs under any of them. It is planned within the first that may.
        allowed_qos = [name for name in requested_qos if _allows_qos(fields, name)]
        if requested_qos:
            qos: str | None = (allowed_qos or requested_qos)[0]
        else:
            qos = self.accounting.default_qos(account, fields.get("PartitionName"))
        return _SlurmCharge(
            account,
            qos,
            is_qos_requested=bool(requested_qos),
            is_qos_allowed=_allows_qos(fields, qos),
        )

    def _limits(
        self,
        fields: ScontrolFields,
        charge: _SlurmCharge,
        node_types: Sequence[NodeType],
        models: set[str],
        max_time: float,
    ) -> Limits:
        """Return the limits on a job in the partition, with their sources."""
        name = fields.get("PartitionName")
        records = SlurmLimitRecords()
        if self._enforces_limits:
            # A site whose default QOS does not suit a partition has a filter that picks another.
            job_qos = charge.qos if charge.is_qos_allowed else None
            records = self.accounting.limit_records(charge.account, job_qos, name, partition_qos=fields.get("QoS"))
        node_gpus = max((node_type.gpu_count() for node_type in node_types), default=0)
        limits = self.accounting.limits(records, models, node_gpus)

        if name and max_time < math.inf:
            # MaxTime is only listed as a source. It stays out of `limits.seconds`, since `Partition.max_time` has it.
            of_partition = ScopedLimits(Scope.PARTITION, name, Limits(seconds=max_time))
            limits = replace(limits, sources=(*limits.sources, of_partition))
        if self._max_steps < DEFAULT_MAX_STEPS:
            # MaxStepCount is the whole cluster's and holds for each allocation apart, so it has no source.
            limits = replace(limits, steps=self._max_steps)
        return limits

    # Access

    def _access(self, fields: ScontrolFields, options: SubmitOptions, charge: _SlurmCharge) -> _SlurmAccess:
        closed = self._why_closed(fields, options, charge)
        why_avoided = self._why_shunned(fields)
        allowed_accounts = fields.get("AllowAccounts", "ALL")
        is_for_others = allowed_accounts != "ALL" and not self._lists_account(allowed_accounts, charge.account)
        if is_for_others:
            reason = f"is for the accounts {allowed_accounts}"
            has_database = "slurmdbd" in self._config.get("AccountingStorageType", "")
            # A database that may not be asked can give the user a default account, or a parent, that is allowed.
            if self.accounting.user_associations or not has_database:
                closed = closed or reason
            elif _is_default(fields):
                why_avoided = why_avoided or reason
        return _SlurmAccess(closed, why_avoided, restricted=is_for_others or not charge.is_qos_allowed)

    def _why_closed(self, fields: ScontrolFields, options: SubmitOptions, charge: _SlurmCharge) -> str | None:
        """Return why the partition would refuse the job, as the rest of a sentence that begins with its name."""
        # A partition that is DOWN still queues jobs.
        if fields.get("State", "UP") not in ("UP", "DOWN"):
            return f"is {fields['State']}"
        has_reservation = options.reservation or os.environ.get("SBATCH_RESERVATION")
        if fields.get("ReqResv") == "YES" and not has_reservation:
            return "needs a reservation"
        if fields.get("RootOnly") == "YES" and os.geteuid() != 0:
            return "is for root"
        groups = fields.get("AllowGroups", "ALL")
        if groups != "ALL" and not any(map(_is_own_group, groups.split(","))):
            return f"is for the groups {groups}"
        name = fields.get("PartitionName")
        account = charge.account
        if name and account in self.accounting.user_accounts() and not self.accounting.association(account, name):
            return f"is not among the partitions of your account {account}"
        if self._lists_account(fields.get("DenyAccounts", ""), account):
            return "denies your account"
        if charge.is_qos_requested and not charge.is_qos_allowed:
            return "does not allow your QOS"
        return None

    def _why_shunned(self, fields: ScontrolFields) -> str | None:
        """Return why the plugin should not pick the partition by itself, though it would take the job."""
        nodes = self._nodes_of(fields)
        if fields.get("State") == "DOWN" or (nodes and all(map(_is_down, nodes))):
            return "is down"
        if fields.get("Hidden") == "YES":
            return "is hidden"
        return None

    def _lists_account(self, listed: str, account: str | None) -> bool:
        """Return whether a partition's AllowAccounts or DenyAccounts covers the account."""
        names = {account}
        # From 23.02 on, what holds for an account holds for those below it.
        if not re.match(r"(1\d|2[0-2])\.", self._config.get("SLURM_VERSION", "")):
            names.update(row["Account"] for row in self.accounting.account_and_parents(account))
        return not names.isdisjoint(text.names(listed))


# Partitions


def _is_default(fields: ScontrolFields) -> bool:
    """Return whether a job that names no partition goes to this one."""
    name = fields.get("PartitionName")
    if name is None:
        return True
    if "SBATCH_PARTITION" in os.environ:
        return name == os.environ["SBATCH_PARTITION"]
    return fields.get("Default") == "YES"


def _guess_gpu_partitions(partitions: Sequence[ScontrolFields], named: Sequence[str]) -> list[ScontrolFields]:
    """Return the partitions that probably have GPUs, where no node says so. The first clue that fits any decides."""
    clues: tuple[Callable[[ScontrolFields], bool], ...] = (
        lambda fields: "gres/gpu" in fields.get("TRES", ""),
        lambda fields: fields.get("PartitionName") in named,
        lambda fields: "gpu" in fields.get("PartitionName", "").lower(),
        lambda fields: fields.get("Default") == "YES",
    )
    for clue in clues:
        if matches := list(filter(clue, partitions)):
            return matches
    return list(partitions)


def _gpu_models(node_types: Sequence[NodeType], named: str | None) -> set[str]:
    """Return the GPU models that a job may get."""
    offered = {model for node_type in node_types for model, _ in node_type.gpus}
    if named:
        return set(matching_models(named, offered) or named.split(","))
    return offered


def _sole_gpu_model(fields: ScontrolFields) -> str:
    """Return the GPU model in the partition's TRES totals, or "" unless they name exactly one."""
    totals = text.tres(fields.get("TRES", ""))
    models = [resource.partition(":")[2] for resource in totals if resource.startswith("gres/gpu:")]
    return models[0] if len(models) == 1 else ""


def _allows_qos(fields: ScontrolFields, qos: str | None) -> bool:
    if qos in text.names(fields.get("DenyQos")):
        return False
    allowed = fields.get("AllowQos", "")
    return allowed in ("ALL", "") or qos in text.names(allowed)


def _is_own_group(name: str) -> bool:
    try:
        return grp.getgrnam(name).gr_gid in (os.getegid(), *os.getgroups())
    except KeyError:
        return False


def _seconds(value: str | None) -> float | None:
    """Parse a partition's time, or return None if it has none."""
    if value is None or value in ("NONE", "N/A"):
        return None
    return units.clock_seconds(value)


# Nodes


def capped(
    node_type: NodeType,
    *,
    max_cpus: int | None = None,
    max_mb: int | None = None,
    max_mb_per_cpu: int | None = None,
) -> NodeType:
    """Return the node type with only the CPUs and memory that one job may have of it."""
    cpus = min(node_type.cpus, max_cpus or node_type.cpus)
    mem_mb = min(node_type.mem_mb, max_mb or UNLIMITED, cpus * (max_mb_per_cpu or UNLIMITED))
    return replace(node_type, cpus=cpus, mem_mb=mem_mb)


def free_gpus(shown: str) -> dict[str, int]:
    """Return the unused GPUs of each node, from the output of `scontrol -d -o show node`."""

    def count(gres: str) -> int:
        return sum(count for _, count in text.gpus(gres))

    free = {}
    for node in map(text.fields, shown.splitlines()):
        if "GresUsed" in node:
            free[node["NodeName"]] = 0 if _is_down(node) else count(node["Gres"]) - count(node["GresUsed"])
    return free


def _is_down(node: ScontrolFields) -> bool:
    # A state is a base and its flags, as in IDLE+DRAIN.
    return not _OUT_OF_SERVICE.isdisjoint(re.findall(r"\w+", node.get("State", "")))


def _group_nodes(nodes: Iterable[ScontrolFields], selecting_gres: Collection[str]) -> list[NodeType]:
    """Return one node type for each group of nodes with the same hardware."""
    names_by_hardware = defaultdict(set)
    for node in nodes:
        # CPUEfctv and MemSpecLimit allow for what the site sets aside for the system.
        cpus = int(node.get("CPUEfctv") or node["CPUTot"])
        mem_mb = int(node["RealMemory"]) - (text.number(node.get("MemSpecLimit")) or 0)
        # Some sites count cores as CPUs although the nodes have two threads on each.
        cores = int(node.get("Sockets", 1)) * int(node.get("CoresPerSocket", cpus))
        counts_threads = int(node["CPUTot"]) > cores
        hardware = NodeType(
            names=frozenset(),
            cpus=cpus,
            mem_mb=mem_mb,
            gpus=text.gpus(node.get("Gres", "")),
            threads_per_core=int(node.get("ThreadsPerCore", 1)) if counts_threads else 1,
            features=frozenset(node.get("AvailableFeatures", "").split(",")),
            gres=text.other_gres(node.get("Gres", ""), selecting_gres),
            disk_mb=text.number(node.get("TmpDisk")) or 0,
        )
        names_by_hardware[hardware].add(node["NodeName"])
    return [replace(hardware, names=frozenset(names)) for hardware, names in names_by_hardware.items()]


def _hidden_node_type(partition: ScontrolFields, threads_per_core: int, is_exclusive: bool) -> NodeType:
    """Return a stand-in for the nodes of a partition, where the site hides them."""
    names = units.expand_hostlist(partition.get("Nodes", "")) or ASSUMED_NODES
    totals = text.tres(partition.get("TRES", ""))
    cpus = UNLIMITED
    mem_mb = UNLIMITED
    # An average would refuse a job that the largest node holds, so it is used only for whole nodes.
    if is_exclusive and "cpu" in totals and "mem" in totals:
        cpus = int(totals["cpu"]) // len(names)
        mem_mb = units.megabytes(totals["mem"]) // len(names)
    return NodeType(frozenset(names), cpus, mem_mb, threads_per_core=threads_per_core, features=None)


def _read_conf_files(slurm_conf: str) -> _SlurmConfFacts:
    """Read the `*.conf` files in the folder of that slurm.conf. With an empty path, none is read."""
    contents = []
    if slurm_conf:
        for path in Path(slurm_conf).parent.glob("*.conf"):
            if os.access(path, os.R_OK):
                contents.append(path.read_text(errors="replace"))
    conf = re.sub("#.*", "", "\n".join(contents))
    selecting_gres = re.findall(r"([\w.-]+)(?::[\w.-]+)?:no_consume", conf)
    # Too few threads would make steps wait for each other's cores, while too many only round up. So two are assumed
    # where no node's definition can be read.
    thread_counts = re.findall(r"ThreadsPerCore=(\d+)", conf, re.IGNORECASE)
    default_threads = 1 if "nodename=" in conf.lower() else 2
    return _SlurmConfFacts(frozenset(selecting_gres), max(map(int, thread_counts), default=default_threads))
