import math
import os
import shutil
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from snakemake_gpu_executor.cli import common
from snakemake_gpu_executor.cli.common import Block, Table
from snakemake_gpu_executor.journal.reader import RunRecord
from snakemake_gpu_executor.model.request import SubmitOptions
from snakemake_gpu_executor.model.site import UNLIMITED, Partition
from snakemake_gpu_executor.model.units import format_duration
from snakemake_gpu_executor.protocol import messages
from snakemake_gpu_executor.protocol.folders import runs_in
from snakemake_gpu_executor.runtime.site import Site
from snakemake_gpu_executor.schedulers.backend import Backend
from snakemake_gpu_executor.schedulers.settings import SchedulerSettings


def main(arguments: Namespace) -> int:
    site = Site(SchedulerSettings(backend=arguments.backend))
    backend, name, why, scheduler = site.backend, site.backend.name, site.why, site.scheduler
    partitions = scheduler.partitions(SubmitOptions())
    nodes = [_nodes(partition, index) for partition in partitions for index in range(len(partition.nodes))]
    profile = _profile(backend, partitions)
    data: dict[str, Any] = {"backend": name, "version": scheduler.version(), "nodes": nodes, "profile": profile}
    blocks: list[Block] = [f"Backend: {name} ({why}). {data['version']}".strip()]
    if (gpus := backend.gpus_here()) is not None:
        data["gpus"] = gpus
        blocks += [f"GPU {index}: {model}" for index, model in gpus.items()]
    if not any(row["gpus"] for row in nodes):
        blocks.append(f"A GPU rule cannot run yet: {backend.without_gpus or 'no partition has GPUs.'}")
    rows = [[*list(row.values())[:-2], format_duration(row["max_seconds"] or math.inf), row["notes"]] for row in nodes]
    blocks.append(Table(("partition", "nodes", "GPUs", "CPUs", "MB", "time limit", "notes"), rows))
    blocks += ["", "A profile to start from, as profiles/default/config.yaml:", "", profile]
    if not arguments.submit:
        common.show(blocks, data, arguments.json)
        return 0
    if not arguments.json:
        common.show([*blocks, "Submitting the check; it waits in the queue like any job."], None, False)
    data["check"] = check = _check(name, arguments.rest)
    common.show(check["findings"], data, arguments.json)
    return 0 if check["ok"] else 1


def _nodes(partition: Partition, index: int) -> dict[str, Any]:
    kind = partition.nodes[index]
    notes = ["default"] * partition.default + ["whole nodes"] * partition.whole_nodes + [partition.closed or ""]
    return {
        "partition": partition.name,
        "nodes": len(kind.names),
        "gpus": ", ".join(f"{count} {model}".strip() for model, count in kind.gpus),
        "cpus": kind.cpus if kind.cpus < UNLIMITED else None,
        "mem_mb": kind.mem_mb if kind.mem_mb < UNLIMITED else None,
        "max_seconds": None if math.isinf(partition.max_time) else partition.max_time,
        "notes": ", ".join(filter(None, notes)),
    }


def _profile(backend: Backend, partitions: Sequence[Partition]) -> str:
    gpus = {node: kind.gpu_count() for p in partitions if not p.closed for kind in p.nodes for node in kind.names}
    # More jobs than GPUs, so that the next is always at hand.
    lines = ["executor: gpu", f"gpu-backend: {backend.name}", f"jobs: {min(max(100, 4 * sum(gpus.values())), 2000)}"]
    return "\n".join([*lines, *backend.profile_lines(any(gpus.values()))]) + "\n"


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
