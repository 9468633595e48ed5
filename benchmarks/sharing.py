"""Small PyTorch trainings on one real GPU, with each way of asking for it. Takes about 20 minutes."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from snakemake_gpu_executor.protocol.paths import runs_in
from snakemake_gpu_executor.schedulers import devices
from snakemake_gpu_executor.store.records import RunRecord

SNAKEFILE = """
import json, os, sys

JOBS, GPUS, STEPS, PROGRAM = json.loads(os.environ["SHARING"])

rule all:
    input: [f"out/{kind}-{index}" for kind, count in JOBS.items() for index in range(count)]

for kind in JOBS:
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

    def start(self, folder, jobs, gpus, *flags, steps=None):
        """Runs in one folder learn from each other."""
        (path := self._root / folder).mkdir(exist_ok=True)
        (path / "Snakefile").write_text(SNAKEFILE)
        for output in path.glob("out/*"):
            output.unlink()
        described = [jobs, gpus, steps or self._steps, str(Path(__file__).with_name("training.py").resolve())]
        argv = [sys.executable, "-m", "snakemake", "--executor", "gpu", "--gpu-backend", "local", "--gpu-max-gpus", "1"]
        environ = os.environ | {"SHARING": json.dumps(described)}
        with (path / "log").open("w") as log:
            return path, subprocess.Popen([*argv, "-j", "100", "-k", *flags], cwd=path, env=environ, stderr=log)

    def run(self, folder, jobs, gpus, *flags, steps=None):
        began = time.monotonic()
        path, run = self.start(folder, jobs, gpus, *flags, steps=steps)
        run.wait()
        seconds, log = time.monotonic() - began, (path / "log").read_text()
        self.seen = seen = [json.loads(output.read_text()) for output in path.glob("out/*")]
        assert len(seen) == sum(count for kind, count in jobs.items() if kind not in ("greedy", "faulty")), log[-5000:]
        assert "MPS daemon" not in log and "whole GPUs" not in log, log[-5000:]
        self.jobs = list(RunRecord(runs_in(path)[-1]).jobs.values())
        at_once = max(sum(other["began"] <= one["began"] < other["ended"] for other in seen) for one in seen)
        each = statistics.median(job["ended"] - job["began"] for job in seen)
        print(f"{jobs} gpus={gpus} {' '.join(flags)}: {seconds:.1f} s, {at_once} at once, each {each:.1f} s")
        return seconds

    def starts(self):
        for job in self.jobs:
            print("  ", job.label, [(round(start.gpus, 3), start.outcome, start.message) for start in job.starts])
        return {(job.rule, *(start.outcome for start in job.starts)) for job in self.jobs}


def isolation(bench):
    bench.run("greedy", {"small": 4, "greedy": 1}, "2GB", "--gpu-mps")
    assert bench.starts() == {("small", "succeeded"), ("greedy", "failed")}
    bench.run("faulty", {"small": 3, "faulty": 1}, "2GB", "--gpu-mps", steps=8000)
    assert bench.starts() == {("small", "interrupted", "succeeded"), ("faulty", "interrupted", "failed")}


def compare(bench, name, choices, *flags):
    """Compare "auto" with the best of some ways to ask by hand, each with its own flags."""
    jobs = {"small": 24}
    bench.run(name, jobs, "auto", *flags)
    second = bench.run(name, jobs, "auto", *flags)
    reruns = sum(len(job.starts) - 1 for job in bench.jobs)
    by_hand = min(bench.run(f"{name}-by-hand", jobs, gpus, *flags) for gpus in choices)
    print(f"{name}, second run: {second / by_hand:.2f} times the best by hand, with {reruns} reruns")


def whole(bench):
    print(f"gpus=1, taken as eight times its 3 jobs: {8 * bench.run('whole', {'small': 3}, 1):.0f} s")


def mps(bench):
    compare(bench, "mps", ("2GB", "1/12"), "--gpu-mps")


def turns(bench):
    compare(bench, "turns", ("1/6", "1/8", "1/12"))


def busy(bench):
    jobs = {"busy": 4}
    alone = bench.run("busy", jobs, 1)
    for name, flags in (("busy-turns", ()), ("busy-mps", ("--gpu-mps",))):
        print(f"{name}: {bench.run(name, jobs, 'auto', *flags) / alone:.2f} times gpus=1")


def uneven(bench):
    """Input 11 needs 20 times the memory of the others. With gpus=1 it takes all of that, on the GPU."""
    for kind, flags in (("fails", ()), ("falls_back", ()), ("adapts", ("--gpu-mps",))):
        bench.run(kind, {kind: 1}, "auto", *flags)
        bench.run(kind, {kind: 12}, "auto", *flags)
        assert sorted(job["result"] for job in bench.seen) == [1] * 11 + [20], bench.seen
        print("  ", *(start.message for job in bench.jobs for start in job.starts if start.message))


def cancelling(bench):
    """Cancel ten jobs one after the other, each while six others keep kernels in flight beside it under MPS."""
    path, run = bench.start("cancelling", {"spins": 17}, "5GB", "--gpu-mps", "--jobs", "7")
    cancelled = set()
    while len(cancelled) < 10:
        at_work = {marker.stem for marker in path.glob("out/*.at-work")} - cancelled
        if len(at_work) < 7:
            assert run.poll() is None, (path / "log").read_text()
            time.sleep(0.2)
            continue
        time.sleep(0.5)
        cancelled.add(victim := min(at_work))
        cancel = ["snakemake-gpu", "cancel", "spins", f"index={victim.removeprefix('spins-')}"]
        subprocess.run(cancel, cwd=path, check=True, stdout=subprocess.DEVNULL)
    while len(list(path.glob("out/*.at-work"))) < 17 and run.poll() is None:
        time.sleep(0.2)
    (path / "stop").touch()
    run.wait()
    jobs = RunRecord(runs_in(path)[-1]).jobs.values()
    lost = sum(start.failure == "gpu_fault" for job in jobs for start in job.starts)
    print(*(line for line in (path / "log").read_text().splitlines() if "none of its retries" in line), sep="\n")
    print(f"cancelling: {lost} neighbours lost;", dict(Counter(job.cause or job.state for job in jobs)))


if __name__ == "__main__":
    cases = {case.__name__: case for case in (whole, mps, turns, busy, uneven, cancelling, isolation)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=cases, action="append")
    parser.add_argument("--steps", type=int, default=4000)
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    print("GPUs found:", devices.detect())
    with tempfile.TemporaryDirectory() as name:
        bench = Bench(Path(name), arguments.steps)
        bench.run("warm-up", {"small": 1}, 1, steps=10)  # reads the libraries into the file cache
        for case in arguments.only or cases:
            cases[case](bench)
