"""Runs the workloads in the sandbox, under this plugin and under the official Slurm plugin."""

import argparse
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.workloads import WORKLOADS, Workload
from snakemake_gpu_executor.model.units import megabytes
from snakemake_gpu_executor.sandbox.config import Cluster, Node
from snakemake_gpu_executor.sandbox.daemons import Sandbox

TUNED = (
    "--executor slurm --slurm-no-account --slurm-init-seconds-before-status-checks 2 "
    "--seconds-between-status-checks 1 --max-jobs-per-timespan 10000/1s"
)


def command(contender: str, workload: Workload, official: Path) -> list[str]:
    if contender == "gpu":
        return [sys.executable, "-m", "snakemake", "--executor", "gpu"]
    groups = ["--groups", "work=g", "--group-components", f"g={workload.group_size}"] * (contender == "groups")
    return [str(official / "bin/python"), "-m", "snakemake", *groups, *TUNED.split()]


def measure(workload: Workload, argv: list[str]) -> tuple[float, int, float, float, float]:
    """Wall time, allocations, GPU-seconds held and used, and megabyte-seconds held."""
    partition = Cluster.partitions[0] + " OverSubscribe=EXCLUSIVE" * workload.whole_nodes
    cluster = Cluster(
        nodes=[Node()] * workload.nodes, partitions=[partition], queue_wait=workload.queue_wait, accounting=True
    )
    with Sandbox(cluster) as sandbox, tempfile.TemporaryDirectory() as name:
        folder, environ = Path(name), dict(sandbox.environment)
        (folder / "Snakefile").write_text(workload.snakefile())
        if "slurm" in argv:  # the official plugin drops SLURM_CONF before it calls srun
            srun = shlex.join(["env", f"SLURM_CONF={environ['SLURM_CONF']}", str(shutil.which("srun"))])
            (folder / "srun").write_text(f'#!/bin/sh\nexec {srun} "$@"\n')
            (folder / "srun").chmod(0o755)
            environ["PATH"] = f"{folder}:{environ['PATH']}"
        began = time.monotonic()
        run = subprocess.run([*argv, "--jobs", "100"], cwd=folder, env=environ, capture_output=True, text=True)
        wall = time.monotonic() - began
        if run.returncode:
            sys.exit(run.stderr)
        query = ("sacct", "-X", "-n", "-P", "-S", "now-1days", "-o", "State,ElapsedRaw,AllocTRES")
        while re.search("RUNNING|PENDING", records := sandbox.run(*query)) or not records:
            time.sleep(1)
        held = sum(int(seconds) * int(gpus) for seconds, gpus in re.findall(r"\|(\d+)\|.*gres/gpu=(\d+)", records))
        memory = sum(int(seconds) * megabytes(size) for seconds, size in re.findall(r"\|(\d+)\|.*mem=(\w+)", records))
        spans = (map(float, path.read_text().split()) for path in (folder / "out").iterdir())
        return wall, len(records.splitlines()), held, sum(gpus * (end - start) for start, end, gpus in spans), memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", default=["gpu", "slurm", "groups"])
    parser.add_argument("--official", type=Path, default=Path(".venv-official"), help="its virtual environment")
    arguments = parser.parse_args()
    print(f"{'workload':12}{'executor':9}{'wall s':>8}{'bound s':>9}{'allocations':>13}{'held/used':>11}{'memory':>8}")
    for name in arguments.workloads:
        workload = WORKLOADS[name]
        for contender in arguments.contenders:
            if contender == "groups" and not workload.group_size:
                continue
            wall, count, held, used, memory = measure(
                workload, command(contender, workload, arguments.official.absolute())
            )
            ratio = f"{held / used:.2f}" if workload.bound() else "-"
            declared = workload.rules[0].mem_mb
            ratio += f"{memory / (declared * used):8.2f}" if declared else " " * 8
            print(f"{name:12}{contender:9}{wall:8.1f}{workload.bound():9.0f}{count:13}{ratio:>19}", flush=True)


if __name__ == "__main__":
    main()
