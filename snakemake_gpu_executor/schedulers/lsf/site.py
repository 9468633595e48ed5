"""What an LSF site says of itself, in three parts:

- its conventions for GPUs and memory, from its configuration files;
- its hosts, from what lshosts and bhosts print;
- its queues and the user's quotas, from what bqueues and blimits print.

The client runs those commands. A site may hide any of them, so every function
here takes an empty text. tests/unit/test_lsf_outputs.py has samples of each.
"""

import getpass
import math
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from snakemake_gpu_executor.model import units
from snakemake_gpu_executor.model.cluster import ASSUMED_NODES, UNLIMITED, NodeType, Partition
from snakemake_gpu_executor.model.limits import ANY, NO_LIMITS, Limits, Scope, ScopedLimits, each

# The part of a host's memory that can be asked for. LSF reserves memory that is
# free at the time, which is never all of it.
RESERVABLE = 0.9
# The part of the reservable memory that jobs which declare none divide among them.
UNDECLARED = 0.7
# The columns of blimits that say whose jobs a quota counts.
_CONSUMERS = ("USERS", "QUEUES", "HOSTS", "PROJECTS", "APPS", "LIC_PROJECTS", "CLUSTER")


# Conventions


@dataclass(frozen=True)
class Conventions:
    """How this site reads the GPUs and the memory of a request. The defaults are LSF's."""

    # How GPUs are asked for: a value of --gpu-lsf-syntax.
    syntax: str = "gpu"
    # The megabytes that a bare 1 stands for in rusage[mem=], and after -M.
    reserve_unit_mb: float = 1.0
    limit_unit_mb: float = 1 / 1024
    # The scope of rusage[mem=].
    mem_scope: str = "host"
    # The scope of -M, or "none" where LSF does not enforce one.
    mem_limit: str = "none"
    # Whether rusage[] and a bare count of GPUs count for each slot.
    reserves_per_task: bool = False
    # Whether cgroups enforce memory. They multiply -M by the slots on a host, unless -hl is given.
    has_cgroups: bool = False
    # False if `mem_scope` is only the default.
    is_scope_known: bool = False
    # False if the user has ruled out -M, with --gpu-lsf-mem-limit none.
    may_limit: bool = True

    @classmethod
    def read(cls, syntax: str, unit: str | None, scope: str | None, limit: str | None) -> "Conventions":
        """Read the site's configuration. Each argument is a setting that overrules it, unless None."""
        conf = _read_parameters()
        unit = unit or conf.get("LSF_UNIT_FOR_LIMITS")
        # `units.megabytes` gives whole numbers, which one KB is not.
        unit_mb = units.megabytes(f"1024{unit}") / 1024 if unit else None
        per_task = _is_on(conf, "RESOURCE_RESERVE_PER_TASK") or _is_on(conf, "RESOURCE_RESERVE_PER_SLOT")
        scope = scope or _configured_scope(reserves_per_task=per_task)

        has_cgroups = "memory" in conf.get("LSB_RESOURCE_ENFORCE", "")
        if has_cgroups:
            enforced_scope = "host"
        elif _is_on(conf, "LSB_JOB_MEMLIMIT") or _is_on(conf, "LSB_MEMLIMIT_ENFORCE"):
            enforced_scope = "job"
        else:
            enforced_scope = "none"

        return cls(
            syntax=syntax,
            reserve_unit_mb=unit_mb or cls.reserve_unit_mb,
            limit_unit_mb=unit_mb or cls.limit_unit_mb,
            mem_scope=scope or "host",
            mem_limit=limit or enforced_scope,
            reserves_per_task=per_task,
            has_cgroups=has_cgroups,
            is_scope_known=scope is not None,
            may_limit=limit != "none",
        )


def _configured_scope(reserves_per_task: bool) -> str | None:
    """Return the scope of rusage[mem=], or None if nothing says."""
    # This is the official LSF plugin's variable, which its users may have set.
    if os.environ.get("SNAKEMAKE_LSF_MEMFMT", "").lower() == "perjob":
        return "job"
    # The section ReservationUsage may have a line such as "mem PER_HOST".
    resources = _read_configuration("lsbatch/*/configdir/lsb.resources")
    match = re.search(r"^\s*mem\s+PER_(TASK|SLOT|HOST|JOB)\b", resources, re.MULTILINE)
    if match:
        return "slot" if match[1] == "TASK" else match[1].lower()
    return "slot" if reserves_per_task else None


def _read_parameters() -> dict[str, str]:
    """Return the lines NAME=VALUE of lsf.conf and lsb.params, without quotes and comments."""
    text = _read_configuration("lsf.conf", "lsbatch/*/configdir/lsb.params")
    assignment = r'^[ \t]*(\w+)[ \t]*=[ \t]*"?([^"#\n]*?)"?[ \t]*(?:#.*)?$'
    return dict(re.findall(assignment, text, re.MULTILINE))


def _read_configuration(*patterns: str) -> str:
    """Return the text of the readable files that match, in LSF's configuration folder."""
    folder = Path(os.environ.get("LSF_ENVDIR", "/etc"))
    texts = []
    for pattern in patterns:
        for path in folder.glob(pattern):
            if os.access(path, os.R_OK):
                texts.append(path.read_text(errors="replace"))
    return "\n".join(texts)


def _is_on(conf: Mapping[str, str], name: str) -> bool:
    return conf.get(name, "").lower() in ("y", "yes")


# Hosts


@dataclass(frozen=True)
class HostSettings:
    """What the settings say of each host.

    `cpus` and `mem_mb` overrule LSF. `gpus` counts only if LSF lists no GPU at all.
    """

    gpus: int | None = None
    cpus: int | None = None
    mem_mb: int | None = None


class HostSize(NamedTuple):
    cpus: int = UNLIMITED
    mem_mb: int = UNLIMITED


class HostGpus(NamedTuple):
    """One host's part of `lshosts -gpu` or `bhosts -gpu`."""

    name: str
    # The cells of each GPU's row, from the GPU's id on.
    rows: list[list[str]]


def node_types(
    lshosts: str,
    gpu_listing: str,
    bhosts: str,
    settings: HostSettings,
    model: str | None,
) -> dict[str, NodeType]:
    """Return the hardware of each host that has slots, by the host's name.

    LSF prints the names of models cut short, so every GPU is taken to be of the
    `model` that is asked for. Whether it is, is left for bsub to say.
    """
    sizes = host_sizes(lshosts)
    slots = _host_slots(bhosts)
    names = list(sizes or slots)
    gpu_counts = _gpu_counts(gpu_listing, names)
    if not any(gpu_counts.values()):
        gpu_counts = dict.fromkeys(names or ASSUMED_NODES, settings.gpus or 0)

    listed_models = {host.name: "".join(host.rows[0][1:2]) for host in gpus_by_host(gpu_listing) if host.rows}
    found = {}
    for name, gpu_count in gpu_counts.items():
        size = sizes.get(name, HostSize())
        cpus = settings.cpus or slots.get(name, size.cpus)
        if not cpus:
            continue
        mem_mb = size.mem_mb
        if mem_mb < UNLIMITED:
            mem_mb = int(RESERVABLE * mem_mb)
        found[name] = NodeType(
            names=frozenset(),
            cpus=cpus,
            mem_mb=settings.mem_mb or mem_mb,
            gpus=((model or "", gpu_count),) if gpu_count else (),
            listed_model=listed_models.get(name, ""),
        )
    return found


def _gpu_counts(gpu_listing: str, names: Sequence[str]) -> dict[str, int]:
    """Return the number of GPUs of each host that is in `names` or in the listing."""
    counts = dict.fromkeys(names, 0)
    for host in gpus_by_host(gpu_listing):
        # A release that ignores -w cuts names short, so several hosts may be
        # listed under one. Each is taken for the first that has no GPUs yet.
        for name in (host.name, *names):
            if name.startswith(host.name) and counts.get(name) == 0:
                counts[name] = len(host.rows)
                break
        else:
            counts[_unique_name(host.name, counts)] = len(host.rows)
    return counts


def host_sizes(lshosts: str) -> dict[str, HostSize]:
    """Return the columns ncpus and maxmem of `lshosts`, by host."""
    sizes: dict[str, HostSize] = {}
    for cells in _host_rows(lshosts):
        try:
            size = HostSize(cpus=int(cells[4]), mem_mb=units.megabytes(cells[5]))
        except (ValueError, IndexError):
            # Clients and unreachable hosts show "-".
            continue
        sizes[_unique_name(cells[0], sizes)] = size
    return sizes


def _host_slots(bhosts: str) -> dict[str, int]:
    """Return the column MAX of `bhosts`, for the hosts that have a number there."""
    slots = {}
    for cells in _host_rows(bhosts):
        if len(cells) > 3 and cells[3].isdigit():
            slots[cells[0]] = int(cells[3])
    return slots


def host_names(bhosts: str) -> set[str]:
    return {cells[0] for cells in _host_rows(bhosts)}


def gpus_by_host(gpu_listing: str) -> list[HostGpus]:
    """Read `lshosts -gpu` or `bhosts -gpu`, in which only the first of a host's rows names the host."""
    hosts: list[HostGpus] = []
    for cells in _host_rows(gpu_listing):
        if not cells[0].isdigit():
            hosts.append(HostGpus(name=cells.pop(0), rows=[]))
        if hosts and cells and cells[0].isdigit():
            hosts[-1].rows.append(cells)
    return hosts


def free_gpus(bhosts_gpu: str) -> dict[str, int]:
    """Return how many of each host's GPUs have no job."""
    free = {}
    for host in gpus_by_host(bhosts_gpu):
        # NJOBS is the fourth column from the right.
        idle = [row for row in host.rows if len(row) >= 4 and row[-4] == "0"]
        free[host.name] = len(idle)
    return free


def _unique_name(name: str, taken: Collection[str]) -> str:
    """Return the name, with a suffix if another host's was cut short to the same."""
    return f"{name}~{len(taken)}" if name in taken else name


def _host_rows(table: str) -> list[list[str]]:
    """Return the cells of each line under the header. Messages such as "Please wait" may come before it."""
    _, _, from_header = table.partition("HOST_NAME")
    lines = from_header.splitlines()[1:]
    return [line.split() for line in lines if line.strip()]


# Queues and quotas


class QueueHosts(NamedTuple):
    """The hosts, or groups of hosts, that a queue names."""

    # Empty if the queue uses all.
    used: list[str]
    excluded: list[str]


class LsfQueue:
    """One queue's part of `bqueues -l`."""

    def __init__(self, text: str) -> None:
        self._text = text
        match = re.search(r"^QUEUE: *(\S+)", text, re.MULTILINE)
        self.name = match[1] if match else None

        # Without defaults, the limits that are listed are the maxima.
        before, has_defaults, after = text.partition("DEFAULT LIMITS:")
        defaults, _, maxima = after.partition("MAXIMUM LIMITS:")
        self._defaults = _job_limits(defaults)
        self._maxima = _job_limits(maxima if has_defaults else before)
        self.default_mem_mb = _memory_limit_mb(self._defaults)
        self.max_mem_mb = _memory_limit_mb(self._maxima)

    @staticmethod
    def all_in(bqueues: str) -> list["LsfQueue"]:
        queues = map(LsfQueue, re.split(r"^(?=QUEUE: )", bqueues, flags=re.MULTILINE))
        return [queue for queue in queues if queue.name]

    @property
    def is_default(self) -> bool:
        return "default queue" in self._text

    @property
    def priority(self) -> int:
        return int(self._statistics().get("PRIO", 0))

    def _statistics(self) -> dict[str, str]:
        """Return the table under PARAMETERS/STATISTICS, by column."""
        table = re.search(r"^(PRIO .*)\n(.*)", self._text, re.MULTILINE)
        return dict(zip(table[1].split(), table[2].split(), strict=False)) if table else {}

    def _words_after(self, label: str) -> list[str]:
        match = re.search(rf"^{label}[ \t]*[:=](.*)$", self._text, re.MULTILINE)
        return match[1].split() if match else []

    def _suspends_jobs(self) -> bool:
        """Return whether jobs are stopped for other jobs, outside some hours, or under load."""
        return bool(re.search(r"PREEMPTABLE|^(RUN_WINDOWS?|STOP_COND)\b|^ *loadStop .*\d", self._text, re.MULTILINE))

    def _why_avoided(self) -> str | None:
        """Return why the plugin should not pick the queue by itself. The members of a user group are not looked up."""
        status = self._statistics().get("STATUS", "Open:Active")
        if status != "Open:Active":
            return f"is {status}"
        users = self._words_after("USERS") or ["all"]
        if {"all", getpass.getuser()}.isdisjoint(users) or f"~{getpass.getuser()}" in users:
            return f"is for the users {' '.join(users)}"
        return None

    def hosts(self) -> QueueHosts:
        """Read a line such as "HOSTS: fast/ slow+1 ~retired"."""
        entries = self._words_after("HOSTS")
        # A slash marks a group, and +N a preference.
        names = [re.sub(r"/?(\+\d+)?$", "", entry) for entry in entries]
        excluded = [name[1:] for name in names if re.fullmatch(r"~\w[\w.-]*", name)]
        if "all" in names or "others" in names:
            return QueueHosts(used=[], excluded=excluded)
        used = [name for name in names if re.fullmatch(r"\w[\w.-]*", name)]
        return QueueHosts(used, excluded)

    def limits(self, blimits: str, project: str | None, unit_mb: float = 1) -> Limits:
        """Return the tightest of the queue's limits and the user's quotas, with their sources.

        A quota is the queue's if it names the queue, since other queues do not
        draw on it. Otherwise it is the project's if it names that, or else the
        user's own. `unit_mb` is the site's unit of memory.
        """
        by_scope: defaultdict[Scope, list[Limits]] = defaultdict(list)
        by_scope[Scope.PARTITION].append(self._own_limits())
        for row in _quota_rows(blimits, self.name, project):
            if row.get("QUEUES", "-") not in ("-", "all"):
                scope = Scope.PARTITION
            elif row.get("PROJECTS", "-") not in ("-", "all"):
                scope = Scope.ACCOUNT
            else:
                scope = Scope.USER
            by_scope[scope].append(_quota_limits(row, unit_mb))

        names = {
            Scope.PARTITION: self.name or "",
            Scope.ACCOUNT: project or "",
            Scope.USER: getpass.getuser(),
        }
        sources = []
        for scope, name in names.items():
            limits = _tightest(by_scope[scope])
            if limits != NO_LIMITS:
                sources.append(ScopedLimits(scope, name, limits))
        combined = _tightest([source.limits for source in sources])
        return replace(combined, sources=tuple(sources))

    def _own_limits(self) -> Limits:
        """Return the limits that bqueues shows: on each job, and on the slots in use at once."""
        # TASKLIMIT, once called PROCLIMIT, may give a minimum and a default before the maximum.
        task_limit = self._maxima.get("TASKLIMIT") or self._maxima.get("PROCLIMIT") or "inf"
        job_slots = float(task_limit.split()[-1])

        # MAX is for the whole queue, and JL/U for each of its users.
        slots = math.inf
        cells = self._statistics()
        for column in ("MAX", "JL/U"):
            if cells.get(column, "").isdigit():
                slots = min(slots, int(cells[column]))
        return Limits(
            job=(math.inf, job_slots, self.max_mem_mb or math.inf),
            user=(math.inf, slots, math.inf),
        )

    def partition(self, name: str | None, hosts: Mapping[str, NodeType], limits: Limits) -> Partition:
        """Describe the queue as a partition. `name` is None if the request names no queue."""
        names_by_type: defaultdict[NodeType, set[str]] = defaultdict(set)
        for host, node_type in hosts.items():
            names_by_type[node_type].add(host)

        # The memory for a job that declares none must be there on every type of host.
        _, _, max_mem_mb = limits.largest
        mb_per_gpu = []
        mb_per_cpu = []
        nodes = []
        for node_type, names in names_by_type.items():
            nodes.append(replace(node_type, names=frozenset(names)))
            if node_type.mem_mb < UNLIMITED:
                mem_mb = min(node_type.mem_mb, max_mem_mb)
                mb_per_cpu.append(mem_mb // node_type.cpus)
                if node_type.gpus:
                    mb_per_gpu.append(mem_mb // node_type.gpu_count())

        return Partition(
            name=name,
            nodes=tuple(nodes),
            max_time=_run_limit_seconds(self._maxima) or math.inf,
            default_time=_run_limit_seconds(self._defaults),
            default_mem_per_gpu=int(UNDECLARED * min(mb_per_gpu, default=0)) or None,
            default_mem_per_cpu=int(UNDECLARED * min(mb_per_cpu, default=0)) or None,
            limits=limits,
            guesses_memory=not self.default_mem_mb,
            default=name is None,
            why_avoided=self._why_avoided() if name else None,
            preemptible=self._suspends_jobs(),
            is_interactive="ONLY_INTERACTIVE" in self._words_after("SCHEDULING POLICIES"),
            # Of a list, bsub takes the first queue that admits the job, however long the wait is there.
            takes_lists=False,
        )


def _job_limits(text: str) -> dict[str, str]:
    """Return the limits in a part of `bqueues -l`, by name.

    Names stand in one line, and their values in the next. A number may have a
    unit and a reference host, as in "720.0 min of REF1":

        CORELIMIT MEMLIMIT
             0 M     100 G
    """
    limits: dict[str, str] = {}
    for header, line in re.findall(r"^[ \t]*((?:[A-Z]+LIMIT[ \t]*)+)\n(.*)", text, re.MULTILINE):
        names = header.split()
        if len(names) == 1:
            limits[names[0]] = line.strip()
        else:
            values = re.findall(r"[\d.]+(?: ?(?:min|[KMGTP]B?)\b)?(?: of \S+)?", line)
            limits.update(zip(names, values, strict=False))
    return limits


def _run_limit_seconds(limits: Mapping[str, str]) -> float | None:
    if "RUNLIMIT" not in limits:
        return None
    minutes = float(limits["RUNLIMIT"].split()[0])
    return 60 * minutes


def _memory_limit_mb(limits: Mapping[str, str]) -> int | None:
    if "MEMLIMIT" not in limits:
        return None
    return units.megabytes(limits["MEMLIMIT"])


def _quota_rows(blimits: str, queue: str | None, project: str | None) -> Iterator[dict[str, str]]:
    """Yield the rows of `blimits` that surely hold for all of this user's jobs in the queue, by column.

    A row for a group, a host or an application may not hold, and is left out.
    """
    ours = {"USERS": getpass.getuser(), "QUEUES": queue, "PROJECTS": project}
    # Internal and external resources come in tables with different columns.
    header: list[str] = []
    for line in blimits.splitlines():
        cells = line.split()
        if cells and cells[0] == "NAME":
            header = cells
        elif cells and len(cells) == len(header):
            row = dict(zip(header, cells, strict=True))
            if all(row.get(column, "-") in ("-", "all", ours.get(column)) for column in _CONSUMERS):
                yield row


def _quota_limits(row: Mapping[str, str], unit_mb: float) -> Limits:
    """Read one row of `blimits`, in which a cell is "-" or has the form used/limit."""

    def limit(column: str) -> float:
        match = re.fullmatch(r"\S+/([\d.]+)", row.get(column, ""))
        return float(match[1]) if match else math.inf

    mem_mb = limit("MEM") * max(unit_mb, 1)
    return Limits(
        running_jobs=limit("JOBS"),
        user=(limit("ngpus_physical"), limit("SLOTS"), mem_mb),
    )


def _tightest(all_limits: Sequence[Limits]) -> Limits:
    """Combine limits that all hold, in the figures that LSF has."""
    running_jobs = math.inf
    job = ANY
    user = ANY
    for limits in all_limits:
        running_jobs = min(running_jobs, limits.running_jobs)
        job = each(min, job, limits.job)
        user = each(min, user, limits.user)
    return Limits(running_jobs=running_jobs, job=job, user=user)
