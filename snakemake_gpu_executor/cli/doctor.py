import math
import os
import shutil
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from snakemake_gpu_executor.cli import common
from snakemake_gpu_executor.cli.common import Block, Table
from snakemake_gpu_executor.controller.site import Site
from snakemake_gpu_executor.model.cluster import ASSUMED_NODES, UNLIMITED, NodeType, Partition
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.request import Request, SubmitOptions
from snakemake_gpu_executor.model.scheduling import AllocationSpec
from snakemake_gpu_executor.model.settings import flag
from snakemake_gpu_executor.model.units import format_duration
from snakemake_gpu_executor.protocol import messages
from snakemake_gpu_executor.protocol.paths import runs_in
from snakemake_gpu_executor.resources.parse import parse_request
from snakemake_gpu_executor.schedulers.backend import Backend
from snakemake_gpu_executor.schedulers.scheduler import Findings
from snakemake_gpu_executor.schedulers.settings import SchedulerSettings
from snakemake_gpu_executor.store.records import RunRecord

SMALL_JOB = Request(gpus=1, runtime=180.0, names_cpus=False)


def main(arguments: Namespace) -> int:
    site = Site(SchedulerSettings(backend=arguments.backend))
    backend, name, why, scheduler = site.backend, site.backend.name, site.why, site.scheduler
    has_gpus = any(partition.gpus for partition in scheduler.partitions(SubmitOptions()))
    findings = _try_out(site if has_gpus else Site(SchedulerSettings(backend=name, gpus_per_node=1)))
    partitions = scheduler.partitions(parse_request(findings.resources, 1, site.dialect).options)
    free = scheduler.free_gpus()
    nodes = [_nodes(partition, node_type, free) for partition in partitions for node_type in partition.nodes]
    limits = {partition.name or "": words for partition in partitions if (words := [*partition.limits.in_words()])}
    profile = _profile(backend, partitions, findings)
    data: dict[str, Any] = {"backend": name, "version": scheduler.version(), "nodes": nodes, "profile": profile}
    data |= {"limits": limits, "spelling": findings.spelling, "notes": findings.notes}
    blocks: list[Block] = [f"Backend: {name} ({why}). {data['version']}".strip()]
    if (gpus := backend.gpus_here()) is not None:
        data["gpus"] = gpus
        blocks += [f"GPU {index}: {model}" for index, model in gpus.items()]
    if not has_gpus:
        blocks.append(f"A GPU rule cannot run yet: {backend.without_gpus}")
    rows = [[*list(row.values())[:-2], format_duration(row["max_seconds"] or math.inf), row["notes"]] for row in nodes]
    blocks += [Table(("partition", "nodes", "GPUs", "free", "CPUs", "MB", "time limit", "notes"), rows), ""]
    blocks += [f"Your limits{f' in {where}' * bool(where)}: {', '.join(words)}." for where, words in limits.items()]
    if site.scheduler.has_queue:
        blocks += ["No limits could be read. Any that there are will be learned during a run."] * (not limits)
    if findings.spelling:
        blocks.append(f"Spelling: {', '.join(f'{flag(key)} {value}' for key, value in findings.spelling.items())}.")
    blocks += [*findings.notes, "", "A profile to start from, as profiles/default/config.yaml:", "", profile]
    if not arguments.submit:
        common.show(blocks, data, arguments.json)
        return 0
    if not arguments.json:
        common.show([*blocks, "Submitting the check; it waits in the queue like any job."], None, False)
    data["check"] = check = _check(name, [*_flags(has_gpus or not site.scheduler.has_queue, findings), *arguments.rest])
    common.show(check["findings"], data, arguments.json)
    return 0 if check["ok"] else 1


def _try_out(site: Site) -> Findings:
    """With the smallest GPU job."""
    try:
        nodeset, shape = site.fit(SMALL_JOB)
    except GpuError as error:
        return Findings(notes=[f"PROBLEM: {error}"] * (site.scheduler.has_queue))
    options = replace(nodeset.options, partition=nodeset.partition)
    return site.scheduler.try_out(AllocationSpec(options, nodeset.min_nodes, shape.largest, SMALL_JOB.runtime or 0))


def _nodes(partition: Partition, node_type: NodeType, free: Mapping[str, int]) -> dict[str, Any]:
    notes = ["default"] * partition.default + ["whole nodes"] * partition.whole_nodes
    notes += [partition.closed or "", partition.shunned or ""]
    return {
        "partition": partition.name,
        "nodes": None if node_type.names == ASSUMED_NODES else len(node_type.names),
        "gpus": ", ".join(f"{count} {model}".strip() for model, count in node_type.gpus),
        "free_gpus": sum(free.get(name, 0) for name in node_type.names) if free and node_type.gpus else None,
        "cpus": node_type.cpus if node_type.cpus < UNLIMITED else None,
        "mem_mb": node_type.mem_mb if node_type.mem_mb < UNLIMITED else None,
        "max_seconds": None if math.isinf(partition.max_time) else partition.max_time,
        "notes": ", ".join(filter(None, notes)),
    }


def _profile(backend: Backend, partitions: Sequence[Partition], findings: Findings) -> str:
    gpus = {
        node: node_type.gpu_count()
        for p in partitions
        if not p.closed
        for node_type in p.nodes
        for node in node_type.names
    }
    # More jobs than GPUs, so that the next is always at hand.
    lines = ["executor: gpu", f"gpu-backend: {backend.name}", f"jobs: {min(max(100, 4 * sum(gpus.values())), 2000)}"]
    return "\n".join([*lines, *backend.profile_lines(any(p.gpus for p in partitions), findings.resources)]) + "\n"


def _flags(has_gpus: bool, findings: Findings) -> list[str]:
    """What the check needs of the suggested profile. The user's own come later, and win."""
    resources = [f"{name}={value!r}" for name, value in findings.resources.items()]
    return ["--gpu-gpus-per-node", "2"] * (not has_gpus) + ["--default-resources", *resources] * bool(resources)


def _check(name: str, extra: list[str]) -> dict[str, Any]:
    """Runs doctor.smk in a folder under this one, so that it tests this very file system."""
    folder = Path(tempfile.mkdtemp(prefix="gpu-doctor-", dir=Path.cwd()))
    shutil.copy(Path(__file__).with_suffix(".smk"), folder / "Snakefile")
    argv = [sys.executable, "-m", "snakemake", "--snakefile", str(folder / "Snakefile"), "--directory", str(folder)]
    argv += ["--executor", "gpu", "--gpu-backend", name, "--jobs", "2", "--gpu-max-allocations", "1", *extra]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as run:
        output = run.communicate()[0]
    if run.returncode:
        ours = [line for line in output.splitlines() if line.startswith("[gpu]")]
        kept = f"The check failed. Its files are in {os.path.relpath(folder)}."
        return {"ok": False, "findings": [*(ours or output.splitlines())[-15:], kept]}
    record = RunRecord(runs_in(folder)[-1])
    held = [job.starts[-1].devices for job in record.jobs.values()]
    seen = [(folder / f"met-{number}").read_text().strip() for number in range(2)]
    shutil.rmtree(folder, ignore_errors=True)
    ok = all(len(gpus) == 1 for gpus in held) and held[0] != held[1]
    where = " and ".join(", ".join(f"{node} GPU {device}" for node, device in gpus) or "no GPU" for gpus in held)
    findings = [f"{'OK' if ok else 'PROBLEM'}: two concurrent steps held {where}."]
    if ok and seen[0] == seen[1]:
        findings.append("Both saw their GPU under the same number, as they do where devices are confined.")
    seconds = record.round_trips[0]
    if is_slow := seconds > messages.SLOW_ROUND_TRIP:
        findings.append(
            f"PROBLEM: a round trip through the mailbox took {format_duration(seconds)}. {messages.WHY_SLOW}"
        )
    else:
        findings.append(f"OK: the mailbox works; a round trip took {1000 * seconds:.0f} ms.")
    return {"ok": ok and not is_slow, "devices": held, "round_trip_seconds": seconds, "findings": findings}
