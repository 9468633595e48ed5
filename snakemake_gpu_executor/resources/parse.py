"""Reads what a job declares into its `Request`, and checks that the values agree.

Besides the names in `dialect.COMMON_RESOURCES`, a dialect may declare these:

partition, account, qos, reservation, constraint, cluster, exclude
            The fields of `SubmitOptions` with those names.
other_gres  A generic resource other than GPUs.
some_gpu    A GPU option that need not have a number.
one_host    A number of nodes, which counts if `nodes` gives none.
exclusive   An option that asks for whole nodes.
per_job     An option for what the scheduler grants once for each submission, such
            as a licence. Packed jobs would have to share it.
"""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

from snakemake_gpu_executor.model import units
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.request import Request, SubmitOptions
from snakemake_gpu_executor.resources import raw_options
from snakemake_gpu_executor.resources.collect import MEMORY, collect
from snakemake_gpu_executor.resources.declared import (
    MAX_COUNT,
    TIME_WITH_UNIT,
    Declared,
    Spelling,
    amount,
    clean,
    count,
    count_or_off,
    flag,
    gpu_count,
    gpu_memory,
    is_auto,
    text,
)
from snakemake_gpu_executor.resources.dialect import GPU_COUNTS, Dialect

# The signals that `gpu_signal` may name.
WARNING_SIGNALS = ("USR1", "USR2", "URG")


class _DeclaredGpus(NamedTuple):
    """What a job says about its GPUs. None means not declared, which differs from 0."""

    total: Fraction | None
    memory_mb: int | None  # for gpus="20GB"
    is_auto: bool
    per_task: int | None
    per_node: int | None


class _TaskCounts(NamedTuple):
    """A job's tasks and nodes. None leaves the number for fitting to choose."""

    tasks: int
    nodes: int | None
    tasks_per_node: int | None


def parse_request(
    resources: Mapping[str, object], threads: int, dialect: Dialect, defaults: Collection[str] = ()
) -> Request:
    """Return the request of a job that has no submit command.

    `defaults` names the resources that come from --default-resources.
    """
    declared = collect(resources, dialect, defaults, call=None)
    return request_from(declared, threads, dialect)


def request_from(declared: Declared, threads: int, dialect: Dialect, why_solo: str = "") -> Request:
    """Return the request for what a job declares, or raise `GpuError`.

    `why_solo` is a reason outside its resources for which the job needs an allocation
    of its own, such as a job id in the rule's text.
    """
    declared.drop_defaults("cpus_per_task", "cpus_per_gpu")
    declared.drop_defaults(*MEMORY)
    cpus_per_task = declared.get("cpus_per_task", count_or_off)
    translated_cpus = dialect.translate(declared, cpus_per_task or threads)
    if translated_cpus:
        cpus_per_task = translated_cpus

    try:
        request = _read_gpus_and_tasks(declared)
    except GpuError:
        # A default such as nodes=1 holds beside the rule's tasks, unless the two conflict.
        declared.drop_defaults("nodes", "tasks", "tasks_per_node")
        request = _read_gpus_and_tasks(declared)
    has_gpus = request.gpus > 0

    cpus_per_gpu = declared.get("cpus_per_gpu", count_or_off) or None
    names_cpus = bool(cpus_per_task or cpus_per_gpu or threads > 1)
    if cpus_per_task or not has_gpus:
        cpus_per_gpu = None

    minutes = declared.get("runtime", _read_minutes)
    options = _read_submit_options(declared, dialect, has_gpus=has_gpus)
    why_solo = _reason_not_to_pack(declared, why_solo)

    # A memory of 0 counts as not declared, so that it can turn off a default.
    mem_mb = declared.get("mem_mb", amount) or None
    mem_mb_per_cpu = declared.get("mem_mb_per_cpu", amount) or None
    mem_mb_per_gpu = None
    if has_gpus:
        mem_mb_per_gpu = declared.get("mem_mb_per_gpu", amount) or None

    request = replace(
        request,
        cpus_per_task=cpus_per_task or max(threads, 1),
        cpus_per_gpu=cpus_per_gpu,
        names_cpus=names_cpus,
        mem_mb=mem_mb,
        mem_mb_per_cpu=mem_mb_per_cpu,
        mem_mb_per_gpu=mem_mb_per_gpu,
        runtime=minutes * 60.0 if minutes else None,
        pack=not why_solo,
        why_solo=why_solo,
        reruns=declared.get("gpu_reruns", count),
        warning=declared.get("gpu_signal", _read_signal),
        resumes=_read_resumes(declared),
        is_resident=bool(declared.get("gpu_resident", flag)),
        options=options,
    )
    return dialect.complete(request, declared)


def _read_resumes(declared: Declared) -> bool:
    resumes = bool(declared.get("gpu_preemptible", flag))
    if resumes and declared.get("gpu_reruns", count) == 0:
        if declared.is_set_by_rule("gpu_preemptible") == declared.is_set_by_rule("gpu_reruns"):
            sources = declared.sources("gpu_preemptible", "gpu_reruns")
            raise GpuError(f"{sources} disagree: a job that is preempted must run again. Keep one of them.")
        return declared.is_set_by_rule("gpu_preemptible")
    return resumes


def _reason_not_to_pack(declared: Declared, other_reason: str) -> str:
    """Return why the job needs an allocation of its own, or "" if it may be packed."""
    wants_packing = declared.get("gpu_pack", flag)
    if wants_packing is False:
        return declared.sources("gpu_pack")
    # Not even gpu_pack=1 can split what the scheduler grants once for each submission.
    if declared.all("per_job"):
        return declared.sources("per_job")
    if wants_packing:
        return ""
    return declared.sources("exclusive") or other_reason


def _read_gpus_and_tasks(declared: Declared) -> Request:
    """Return a request with only the GPUs, tasks and nodes, checked against each other."""
    declared.drop_defaults(*GPU_COUNTS)
    declared.drop_defaults("tasks", "tasks_per_node")
    gpus = _DeclaredGpus(
        total=declared.get("gpus", gpu_count),
        memory_mb=declared.get("gpus", gpu_memory),
        is_auto=bool(declared.get("gpus", is_auto)),
        per_task=declared.get("gpus_per_task", count),
        per_node=declared.get("gpus_per_node", count),
    )
    mpi = bool(declared.all("mpi"))
    counts = _read_task_counts(declared, gpus, mpi=mpi)
    _check_task_counts(declared, counts)

    total = _total_gpus(declared, gpus, counts)
    whole_gpus = math.ceil(total)
    is_fraction = total.denominator > 1
    shares_a_gpu = is_fraction or gpus.memory_mb or gpus.is_auto
    if shares_a_gpu and (counts.tasks > 1 or mpi):
        raise GpuError(f"{declared.sources('gpus')} is part of a GPU, which needs one task and no mpi.")
    if counts.nodes and 0 < whole_gpus < counts.nodes:
        raise GpuError(
            f"{declared.sources(*GPU_COUNTS)} leaves a node of {_task_sources(declared)} without a GPU. "
            "Ask for more GPUs or fewer nodes."
        )
    return Request(
        gpus=whole_gpus,
        fraction=total if is_fraction else None,
        gpus_per_task=gpus.per_task or None,
        gpu_mb=gpus.memory_mb,
        is_auto=gpus.is_auto,
        tasks=counts.tasks,
        nodes=counts.nodes,
        tasks_per_node=counts.tasks_per_node,
        mpi=mpi,
    )


def _read_task_counts(declared: Declared, gpus: _DeclaredGpus, *, mpi: bool) -> _TaskCounts:
    """Read the tasks and nodes, and derive those that follow from other numbers."""
    nodes = declared.get("nodes", count) or declared.get("one_host", count) or None
    tasks_per_node = declared.get("tasks_per_node", count_or_off) or None
    tasks_per_gpu = declared.get("tasks_per_gpu", count_or_off)
    tasks = declared.get("tasks", count_or_off)

    # gpus=2, tasks_per_gpu=2 is 4 tasks, but only for a job that uses mpi.
    if not tasks and mpi and tasks_per_gpu and gpus.total:
        tasks = tasks_per_gpu * math.ceil(gpus.total)
    # tasks=4, gpus=4, gpus_per_node=2 is 2 nodes.
    if not nodes and gpus.total and gpus.per_node and tasks and tasks > 1:
        nodes = math.ceil(gpus.total / gpus.per_node)
    # nodes=2 is 2 tasks, and with tasks_per_node=3 it is 6.
    if not tasks:
        tasks = (nodes or 1) * (tasks_per_node or 1)

    if not nodes and tasks_per_node:
        nodes = math.ceil(tasks / tasks_per_node)
    elif not nodes and gpus.per_node:
        # tasks=4, gpus_per_task=1, gpus_per_node=2 is 2 nodes. Without
        # gpus_per_task, it is 1.
        gpus_of_tasks = tasks * (gpus.per_task or 0)
        nodes = max(math.ceil(gpus_of_tasks / gpus.per_node), 1)
    return _TaskCounts(tasks, nodes, tasks_per_node)


def _check_task_counts(declared: Declared, counts: _TaskCounts) -> None:
    """Raise `GpuError` if there are too many tasks, or if they do not suit the nodes."""
    tasks, nodes, tasks_per_node = counts
    if tasks > MAX_COUNT:
        raise GpuError(
            f"{_task_sources(declared)} make {tasks:,} tasks, above the limit of {MAX_COUNT:,}. Ask for fewer."
        )
    if not nodes:
        return
    overfills_nodes = tasks_per_node is not None and tasks > nodes * tasks_per_node
    if tasks < nodes or overfills_nodes:
        raise GpuError(
            f"{_task_sources(declared)} disagree: each node needs a task, and a task cannot span nodes. "
            "Change one of them."
        )


def _total_gpus(declared: Declared, gpus: _DeclaredGpus, counts: _TaskCounts) -> Fraction:
    """Return the GPUs of the whole job, on which all of its GPU counts must agree."""
    nodes = counts.nodes or 1
    totals = set()
    if gpus.total is not None:
        totals.add(gpus.total)
    if gpus.per_task is not None:
        totals.add(Fraction(gpus.per_task * counts.tasks))
    if gpus.per_node is not None:
        totals.add(Fraction(gpus.per_node * nodes))
    if len(totals) > 1:
        raise GpuError(f"{declared.sources(*GPU_COUNTS)} disagree for {_task_sources(declared)}. Keep one of them.")

    total = totals.pop() if totals else Fraction(0)
    if total == 0 and _implies_a_gpu(declared):
        return Fraction(nodes)
    return total


def _implies_a_gpu(declared: Declared) -> bool:
    """Return whether a job with no GPU count, or a count of 0, still gets a GPU on each node.

    A model, or a GPU option without a number, asks for one. A count of 0 overrules
    that, unless the 0 is a default and the model or option is the rule's own.
    """
    if declared.is_set_by_rule("gpu_model", "some_gpu"):
        return not declared.is_set_by_rule(*GPU_COUNTS)
    # A default model only says which GPU the rules that ask for one should get.
    has_count = any(declared.all(name) for name in GPU_COUNTS)
    return bool(declared.all("some_gpu")) and not has_count


def _task_sources(declared: Declared) -> str:
    """Return what the user wrote about tasks and nodes, for an error message."""
    return declared.sources("tasks", "nodes", "tasks_per_node") or "one task"


def _read_submit_options(declared: Declared, dialect: Dialect, *, has_gpus: bool) -> SubmitOptions:
    """Read what the scheduler decides for a whole allocation.

    A job without GPUs gets no GPU model or GPU options, even if it declares some.
    """
    defaults = dialect.defaults
    gpu_options = _read_gpu_options(declared, dialect)
    return SubmitOptions(
        partition=declared.get("partition", _read_partitions) or defaults.partition,
        account=declared.get("account", text) or defaults.account,
        qos=declared.get("qos", text) or defaults.qos,
        reservation=declared.get("reservation", text) or defaults.reservation,
        constraint=declared.get("constraint", text),
        cluster=declared.get("cluster", text) or defaults.cluster,
        gpu_model=declared.get("gpu_model", _read_models) if has_gpus else None,
        exclude=defaults.exclude | _read_excluded_nodes(declared),
        gres=_read_other_gres(declared),
        gpu_options=gpu_options if has_gpus else (),
        extra=tuple(declared.passed),
        exclusive=bool(declared.all("exclusive")),
    )


def _read_gpu_options(declared: Declared, dialect: Dialect) -> tuple[tuple[str, str], ...]:
    """Return the key and value of each declared GPU option, in the back end's own terms."""
    options = dialect.gpu_options(declared)
    reserved_mb = declared.get("gpu_mem_mb", amount)
    if reserved_mb:
        options["gmem"] = f"{reserved_mb}M"
    return tuple((key, value) for key, value in options.items() if value)


def _read_excluded_nodes(declared: Declared) -> set[str]:
    """Return the nodes in all of the job's host lists, such as `n[1-2]`."""
    nodes: set[str] = set()
    for spelling in declared.all("exclude"):
        nodes.update(units.expand_hostlist(text(spelling)))
    return nodes


def _read_other_gres(declared: Declared) -> tuple[str, ...]:
    """Return the generic resources other than GPUs, in order and without repeats."""
    entries = [raw_options.other_gres(spelling) for spelling in declared.all("other_gres")]
    return tuple(dict.fromkeys(entries))


def _read_partitions(spelling: Spelling) -> str:
    """Read one or more partitions as a comma list. LSF separates its queues with blanks."""
    return re.sub("[ ,]+", ",", text(spelling))


def _read_models(spelling: Spelling) -> str:
    """Read one or more GPU models as a comma list, also from "[a|b]"."""
    names = re.split(r"[,|]", re.sub(r"^\[(.*)\]$", r"\1", text(spelling)))
    models = [raw_options.single_name(replace(spelling, value=clean(name))) for name in names if clean(name)]
    if not models:
        raise spelling.error("names no model. Name one, or remove it.")
    return ",".join(dict.fromkeys(models))


def _read_minutes(spelling: Spelling) -> int:
    """Read a time such as 90, "1:30", "1:30:00", "1-12" or "2h", rounded up to minutes."""
    # "1:30" is hours and minutes here, as in LSF. `units` would read it as Slurm
    # does, as minutes and seconds.
    clock = re.fullmatch(r"(\d{1,6}):(\d\d)(?::(\d\d))?", spelling.value)
    if clock:
        hours, minutes, seconds = map(int, clock.groups(default="0"))
        if seconds > 0:
            minutes += 1
        return hours * 60 + minutes
    if re.fullmatch(rf"\d+-[\d:]+|{TIME_WITH_UNIT}", spelling.value.lower()):
        spelling = raw_options.converted(spelling, _duration_minutes)
    return amount(spelling)


def _duration_minutes(duration: str) -> int:
    return math.ceil(units.duration_seconds(duration.lower()) / 60)


def _read_signal(spelling: Spelling) -> tuple[str, float]:
    """Read "USR1@5" as ("SIGUSR1", 300.0): a signal, and the seconds before the job's end."""
    match = re.fullmatch(r"(?:SIG)?(?P<signal>\w+)@(?P<minutes>\d+(?:\.\d+)?)", spelling.value.upper())
    if not match or match["signal"] not in WARNING_SIGNALS:
        choices = ", ".join(WARNING_SIGNALS)
        raise spelling.error(f'must be SIGNAL@MINUTES, as in "USR1@5", with one of {choices}.')
    return f"SIG{match['signal']}", float(match["minutes"]) * 60
