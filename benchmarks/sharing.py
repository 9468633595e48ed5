"""Small PyTorch trainings on one real GPU, with each way of asking for it. Takes about a quarter of an hour."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from snakemake_gpu_executor.protocol.paths import runs_in
from snakemake_gpu_executor.schedulers import devices
from snakemake_gpu_executor.store.records import RunRecord

SNAKEFILE = """
import json, os, sys

JOBS, GPUS, STEPS, PROGRAM = json.loads(os.environ["SHARING"])

rule all:
    input: [f"out/{kind}-{index}" for kind, count in JOBS.items() for index in range(count)]

for kind in ("small", "busy", "greedy", "faulty"):
    rule:
        name: kind
        output: f"out/{kind}-{{index}}"
        resources: gpus=GPUS
        # Without PyTorch's own limit, only MPS can stop the greedy job.
        params: start=["env", *["-u", "PYTORCH_ALLOC_CONF"] * (kind == "greedy"), sys.executable, PROGRAM, kind]
        shell: "{params.start:q} {STEPS} {output}"
"""


class Bench:
    def __init__(self, root, steps):
        self._root, self._steps = root, steps

    def run(self, folder, jobs, gpus, *flags, steps=None):
        """Runs in one folder learn from each other."""
        (path := self._root / folder).mkdir(exist_ok=True)
        (path / "Snakefile").write_text(SNAKEFILE)
        for output in path.glob("out/*"):
            output.unlink()
        described = [jobs, gpus, steps or self._steps, str(Path(__file__).with_name("training.py").resolve())]
        argv = [sys.executable, "-m", "snakemake", "--executor", "gpu", "--gpu-backend", "local", "--gpu-max-gpus", "1"]
        environ, began = os.environ | {"SHARING": json.dumps(described)}, time.monotonic()
        done = subprocess.run([*argv, "-j", "100", "-k", *flags], cwd=path, env=environ, capture_output=True, text=True)
        seconds, seen = time.monotonic() - began, [json.loads(output.read_text()) for output in path.glob("out/*")]
        assert len(seen) == jobs.get("small", 0) + jobs.get("busy", 0), done.stderr[-5000:]
        assert "MPS daemon" not in done.stderr and "whole GPUs" not in done.stderr, done.stderr[-5000:]
        self.jobs = list(RunRecord(runs_in(path)[-1]).jobs.values())
        at_once = max(sum(other["began"] <= one["began"] < other["ended"] for other in seen) for one in seen)
        each = statistics.median(job["ended"] - job["began"] for job in seen)
        print(f"{jobs} gpus={gpus} {' '.join(flags)}: {seconds:.1f} s, {at_once} at once, each {each:.1f} s")
        print("   the first to end used", min((job.starts[-1] for job in self.jobs), key=lambda s: s.ended).usage)
        return seconds

    def starts(self):
        for job in self.jobs:
            print("  ", job.label, [(round(start.gpus, 3), start.outcome, start.message) for start in job.starts])
        return {(job.rule, *(start.outcome for start in job.starts)) for job in self.jobs}


def isolation(bench):
    bench.run("greedy", {"small": 4, "greedy": 1}, "2GB", "--gpu-mps")
    assert bench.starts() == {("small", "succeeded"), ("greedy", "failed")}
    bench.run("faulty", {"small": 1, "faulty": 1}, "2GB", "--gpu-mps", steps=12000)
    assert bench.starts() == {("small", "interrupted", "succeeded"), ("faulty", "interrupted", "failed")}


def small(bench):
    eight = {"small": 8}
    sized = bench.run("mps", eight, "2GB", "--gpu-mps")
    first, second = bench.run("auto", {"small": 32}, "auto"), bench.run("auto", eight, "auto")
    by_hand = min(bench.run("fraction", eight, part) for part in ("1/4", "1/8"))
    whole = bench.run("whole", eight, 1)
    print(f"A size under MPS: {whole / sized:.2f} times as fast as gpus=1")
    print(f"auto, second run: {second / by_hand:.2f} times the best fraction")
    print(f"auto, first run of 32: {4 * whole / first:.2f} times as fast as gpus=1, taken as four times its 8")


def busy(bench):
    auto, whole = (bench.run("busy", {"busy": 3}, gpus) for gpus in ("auto", 1))
    print(f"auto, a busy job: {auto / whole:.2f} times gpus=1")


if __name__ == "__main__":
    cases = {case.__name__: case for case in (small, busy, isolation)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=cases, action="append")
    parser.add_argument("--steps", type=int, default=8000)
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    print("GPUs found:", devices.detect())
    with tempfile.TemporaryDirectory() as name:
        bench = Bench(Path(name), arguments.steps)
        bench.run("warm-up", {"small": 1}, 1, steps=10)  # reads the libraries into the file cache
        for case in arguments.only or cases:
            cases[case](bench)
