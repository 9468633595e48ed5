"""What a job was granted."""

import re
from collections.abc import Mapping

from snakemake_gpu_executor.model import hostlist, units
from snakemake_gpu_executor.model.cluster import Size
from snakemake_gpu_executor.model.scheduling import Grant, GrantedNode
from snakemake_gpu_executor.schedulers.slurm import text


def parse_grant(job_id: str, shown: str) -> Grant:
    """Read `scontrol -dd show job`, which has a line for each group of like nodes."""
    nodes = []
    for group in (text.fields(line) for line in shown.splitlines() if line.lstrip().startswith("Nodes=")):
        gpus = text.gpus(group.get("GRES", ""))
        size = Size(sum(count for _, count in gpus), text.range_size(group["CPU_IDs"]), int(group["Mem"]))
        model = (gpus[0][0] or None) if len(gpus) == 1 else None
        nodes += [GrantedNode(name, size, model) for name in hostlist.expand(group["Nodes"])]
    return Grant(job_id, tuple(nodes), _seconds_left(shown))


def from_variables(environ: Mapping[str, str], shown: str, asked: Size, model: str | None) -> Grant:
    """Where nodes are hidden, `-dd` counts cores for CPUs, and in 22.05 it crashes."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", environ["SLURM_JOB_CPUS_PER_NODE"])  # as in 4(x2),8
    cpus = [int(count) for count, times in runs for _ in range(int(times or 1))]
    gpus = asked.gpus or int(environ.get("SLURM_GPUS_ON_NODE", 0)) * (asked == Size())
    per_node, per_cpu = (int(environ.get(f"SLURM_MEM_PER_{what}", 0)) for what in ("NODE", "CPU"))
    nodes = (
        GrantedNode(name, Size(gpus, count, per_node or per_cpu * count or asked.mem_mb), model)
        for name, count in zip(hostlist.expand(environ["SLURM_JOB_NODELIST"]), cpus, strict=True)
    )
    return Grant(environ["SLURM_JOB_ID"], tuple(nodes), _seconds_left(shown))


def _seconds_left(shown: str) -> float:
    job = text.fields(shown)
    # scontrol counts by this node's clock, which may lag behind the controller's.
    elapsed = 0 if job["RunTime"] == "INVALID" else units.clock_seconds(job["RunTime"])
    return units.clock_seconds(job["TimeLimit"]) - elapsed
