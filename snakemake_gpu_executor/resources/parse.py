"""From a job's resources to its `Request`."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from fractions import Fraction

from snakemake_gpu_executor.model import hostlist, units
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.request import Request, SubmitOptions
from snakemake_gpu_executor.resources import raw_options
from snakemake_gpu_executor.resources.collect import MEMORY, collect
from snakemake_gpu_executor.resources.declared import (
    AUTO,
    MAX_COUNT,
    TIME_WITH_UNIT,
    Declared,
    Spelling,
    amount,
    count,
    count_or_off,
    flag,
    gpu_count,
    gpu_memory,
    text,
)
from snakemake_gpu_executor.resources.dialect import GPU_COUNTS, Dialect

WARNING_SIGNALS = ("USR1", "USR2", "URG")


def parse_request(
    resources: Mapping[str, object], threads: int, dialect: Dialect, defaults: Collection[str] = ()
) -> Request:
    """`defaults` names the resources that come from --default-resources and not from the rule."""
    return request_from(collect(resources, dialect, defaults, None), threads, dialect)


def request_from(declared: Declared, threads: int, dialect: Dialect, loner: str = "") -> Request:
    """`loner` is a reason, beyond its resources, for which the job must have no neighbours."""
    declared.drop_defaults("cpus_per_task", "cpus_per_gpu")
    declared.drop_defaults(*MEMORY)
    cpus_per_task = declared.get("cpus_per_task", count_or_off)
    cpus_per_task = dialect.translate(declared, cpus_per_task or threads) or cpus_per_task
    try:
        request = _layout(declared)
    except GpuError:  # a default that contradicts the rule gives way
        declared.drop_defaults("nodes", "tasks", "tasks_per_node")
        request = _layout(declared)
    cpus_per_gpu = declared.get("cpus_per_gpu", count_or_off)
    minutes = declared.get("runtime", _minutes)
    options = _options(declared, dialect, request.gpus > 0)
    unpacked_by = _unpacked_by(declared, loner)
    request = replace(
        request,
        cpus_per_task=cpus_per_task or max(threads, 1),
        cpus_per_gpu=cpus_per_gpu if cpus_per_gpu and request.gpus and not cpus_per_task else None,
        mem_mb=declared.get("mem_mb", amount) or None,
        mem_mb_per_cpu=declared.get("mem_mb_per_cpu", amount) or None,
        mem_mb_per_gpu=(declared.get("mem_mb_per_gpu", amount) or None) if request.gpus else None,
        runtime=minutes * 60.0 if minutes else None,
        pack=not unpacked_by,
        unpacked_by=unpacked_by,
        names_cpus=bool(cpus_per_task or cpus_per_gpu or threads > 1),
        reruns=declared.get("gpu_reruns", count),
        warning=declared.get("gpu_signal", _warning),
        options=options,
    )
    return dialect.complete(request, declared)


def _unpacked_by(declared: Declared, loner: str) -> str:
    """gpu_pack=1 overrules a wish to be alone, but cannot split what the scheduler grants once for each job."""
    is_packed = declared.get("gpu_pack", flag)
    if is_packed is False:
        return declared.sources("gpu_pack")
    return declared.sources("per_job") or ("" if is_packed else declared.sources("exclusive") or loner)


def _layout(declared: Declared) -> Request:
    """The GPUs, tasks and nodes, checked against each other."""
    declared.drop_defaults(*GPU_COUNTS)
    declared.drop_defaults("tasks", "tasks_per_node")
    total = declared.get("gpus", gpu_count)
    gpu_mb = declared.get("gpus", gpu_memory)
    is_auto = bool(declared.get("gpus", lambda given: given.value.lower() == AUTO))
    per_task = declared.get("gpus_per_task", count)
    per_node = declared.get("gpus_per_node", count)
    nodes = declared.get("nodes", count) or declared.get("one_host", count) or None
    tasks_per_node = declared.get("tasks_per_node", count_or_off) or None
    tasks_per_gpu = declared.get("tasks_per_gpu", count_or_off)
    mpi = bool(declared.all("mpi"))
    tasks = declared.get("tasks", count_or_off)
    if not tasks and mpi and tasks_per_gpu and total:
        tasks = tasks_per_gpu * math.ceil(total)
    if not nodes and total and per_node and (tasks or 1) > 1:
        nodes = math.ceil(total / per_node)
    tasks = tasks or (nodes or 1) * (tasks_per_node or 1)
    if tasks_per_node:
        nodes = nodes or math.ceil(tasks / tasks_per_node)
    elif per_node:
        nodes = nodes or math.ceil(tasks * (per_task or 0) / per_node) or 1

    shape = declared.sources("tasks", "nodes", "tasks_per_node") or "one task"
    if tasks > MAX_COUNT:
        raise GpuError(f"{shape} make {tasks:,} tasks, above the limit of {MAX_COUNT:,}. Ask for fewer.")
    if nodes and not nodes <= tasks <= nodes * (tasks_per_node or tasks):
        raise GpuError(f"{shape} disagree: each node needs a task, and a task cannot span nodes. Fix one.")
    totals = {total, None if per_task is None else per_task * tasks}
    totals |= {None if per_node is None else per_node * (nodes or 1)}
    counts = {Fraction(number) for number in totals if number is not None}
    if len(counts) > 1:
        raise GpuError(f"{declared.sources(*GPU_COUNTS)} disagree for {shape}. Keep one of them.")
    gpus = counts.pop() if counts else Fraction(0)
    if not gpus and _implies_a_gpu(declared):
        gpus = Fraction(nodes or 1)
    if (gpus.denominator > 1 or gpu_mb or is_auto) and (tasks > 1 or mpi):
        raise GpuError(f"{declared.sources('gpus')} is part of a GPU, which needs one task and no mpi.")
    if nodes and 0 < math.ceil(gpus) < nodes:
        raise GpuError(f"{declared.sources(*GPU_COUNTS)} leaves a node of {shape} without a GPU. Fix one.")
    return Request(
        gpus=math.ceil(gpus),
        fraction=gpus if gpus.denominator > 1 else None,
        gpus_per_task=per_task or None,
        tasks=tasks,
        nodes=nodes,
        tasks_per_node=tasks_per_node,
        mpi=mpi,
        gpu_mb=gpu_mb,
        is_auto=is_auto,
    )


def _implies_a_gpu(declared: Declared) -> bool:
    """A model, or a GPU option without a number, asks for a GPU on each node, unless a count of 0 overrules it."""
    zeros = [spelling for name in GPU_COUNTS for spelling in declared.all(name)]
    if any(not spelling.default for name in ("gpu_model", "some_gpu") for spelling in declared.all(name)):
        return all(spelling.default for spelling in zeros)
    return bool(declared.all("some_gpu")) and not zeros


def _options(declared: Declared, dialect: Dialect, has_gpus: bool) -> SubmitOptions:
    base, gpu_options = dialect.defaults, dialect.gpu_options(declared)
    if reserved := declared.get("gpu_mem_mb", amount):
        gpu_options["gmem"] = f"{reserved}M"
    return SubmitOptions(
        partition=declared.get("partition", lambda given: re.sub("[ ,]+", ",", text(given))) or base.partition,
        account=declared.get("account", text) or base.account,
        qos=declared.get("qos", text) or base.qos,
        reservation=declared.get("reservation", text) or base.reservation,
        constraint=declared.get("constraint", text),
        cluster=declared.get("cluster", text),
        gpu_model=declared.get("gpu_model", raw_options.single_name) if has_gpus else None,
        exclude=base.exclude.union(*(hostlist.expand(text(given)) for given in declared.all("exclude"))),
        gres=tuple(dict.fromkeys(map(text, declared.all("other_gres")))),
        gpu_options=tuple((key, value) for key, value in gpu_options.items() if value and has_gpus),
        extra=tuple(declared.passed),
        exclusive=bool(declared.all("exclusive")),
    )


def _minutes(spelling: Spelling) -> int:
    if match := re.fullmatch(r"(\d{1,6}):(\d\d)(?::(\d\d))?", spelling.value):
        return int(match[1]) * 60 + int(match[2]) + (int(match[3] or 0) > 0)
    if re.fullmatch(rf"\d+-[\d:]+|{TIME_WITH_UNIT}", spelling.value.lower()):
        return amount(
            raw_options.converted(spelling, lambda time: math.ceil(units.duration_seconds(time.lower()) / 60))
        )
    return amount(spelling)


def _warning(spelling: Spelling) -> tuple[str, float]:
    match = re.fullmatch(r"(?:SIG)?(\w+)@(\d+(?:\.\d+)?)", spelling.value.upper())
    if not match or match[1] not in WARNING_SIGNALS:
        raise spelling.error(f'must be SIGNAL@MINUTES, as in "USR1@5", with one of {", ".join(WARNING_SIGNALS)}.')
    return f"SIG{match[1]}", float(match[2]) * 60
