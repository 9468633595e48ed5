"""48 short inference jobs on one real GPU: in a loop, in resident processes and one process each. Takes 20 minutes.

Every run starts with empty compile caches. Ways that take long run a few jobs, and are scaled up.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from snakemake_gpu_executor.schedulers import devices

WORKFLOW = Path(__file__).with_name("inference").resolve()
RESIDENT = ("--set-resources", "predict:gpu_resident=1")
FEW_JOBS = 3
SHARERS = 12


class Bench:
    def __init__(self, root, model, jobs, flags):
        self._root = root
        self._model = model
        self._jobs = jobs
        self._flags = flags
        self._variants = defaultdict(list)  # Each input has the different results that it has given.
        self.seconds = {}

    def write_weights(self):
        self._call("weights", [sys.executable, WORKFLOW / "models.py", self._model])

    def loop(self):
        self._measure("loop", [sys.executable, WORKFLOW / "models.py", self._model, str(self._jobs)], self._jobs)

    def workflow(self, way, gpus, *flags, jobs=None, release=None):
        jobs = jobs or self._jobs
        argv = [sys.executable, "-m", "snakemake", "--snakefile", WORKFLOW / "Snakefile", "--jobs", "100"]
        argv += ["--executor", "gpu", "--gpu-backend", "local", "--gpu-max-gpus", "1", *self._flags, *flags]
        argv += ["--config", f"model={self._model}", f"jobs={jobs}", f"gpus={gpus}"]
        self._measure(way, argv, jobs, release, is_scaled=gpus == 1)

    def _call(self, way, argv, release=None):
        folder = self._root / f"{self._model}-{way}"
        for name in ("out", "tmp"):
            (folder / name).mkdir(parents=True)
        environ = os.environ | {"WEIGHTS": str(self._root), "TMPDIR": str(folder / "tmp")}
        if release:
            environ["PYTHONPATH"] = os.pathsep.join([str(release), *sys.path])
        finished = subprocess.run(argv, cwd=folder, env=environ, capture_output=True, text=True)
        assert finished.returncode == 0, finished.stderr[-6000:]
        for line in finished.stderr.splitlines():
            if any(words in line for words in ("anew", "none of its retries", "MPS", "whole GPUs")):
                print("  ", line)
        return folder

    def _measure(self, way, argv, jobs, release=None, is_scaled=False):
        began = time.monotonic()
        folder = self._call(way, argv, release)
        seconds = time.monotonic() - began
        results = [json.loads((folder / f"out/{index}").read_text()) for index in range(jobs)]
        ends = sorted(result["ended"] for result in results)
        gaps = [later - earlier for earlier, later in itertools.pairwise(ends)]
        each = statistics.mean(gaps)
        letters = "".join(self._letter(index // 3, result["digest"]) for index, result in enumerate(results))
        self.seconds[way] = seconds + (self._jobs - jobs) * each if is_scaled else seconds
        print(
            f"{self._model}, {way}: {jobs} jobs in {seconds:.1f} s, one every {each:.2f} s (longest {max(gaps):.2f}), "
            f"{len({result['pid'] for result in results})} processes, results {letters}"
        )

    def _letter(self, seed, digest):
        """Return A for the first result that this input has given in any way, B for the next other one, and so on."""
        if digest not in self._variants[seed]:
            self._variants[seed].append(digest)
        return chr(ord("A") + self._variants[seed].index(digest))

    def compare(self, way, other):
        if way in self.seconds and other in self.seconds:
            times = f"{self.seconds[way]:.1f} s, {other} {self.seconds[other]:.1f} s"
            print(f"{self._model}: {way} {times}, ratio {self.seconds[way] / self.seconds[other]:.2f}")


def run(bench, ways, release):
    calls = {
        "release": lambda: bench.workflow("release", 1, jobs=FEW_JOBS, release=release),
        "loop": bench.loop,
        "resident": lambda: bench.workflow("resident", 1, *RESIDENT),
        "no-edit": lambda: bench.workflow("no-edit", 1, jobs=FEW_JOBS),
        "mps": lambda: bench.workflow("mps", "5GB", "--gpu-mps", jobs=SHARERS),
        "resident-mps": lambda: bench.workflow("resident-mps", "1/2", "--gpu-mps", *RESIDENT),
        "resident-auto": lambda: bench.workflow("resident-auto", "auto", *RESIDENT),
    }
    bench.write_weights()
    for way, call in calls.items():
        if (not ways or way in ways) and (release or way != "release"):
            call()
    for way in ("resident", "resident-mps", "resident-auto"):
        bench.compare(way, "loop")
    bench.compare("release", "resident")
    bench.compare("release", "no-edit")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=("protein", "images", "tokens"), action="append")
    parser.add_argument("--only", action="append", metavar="WAY")
    parser.add_argument("--jobs", type=int, default=48)
    parser.add_argument("--release", type=Path, help="a checkout of an earlier release, to compare with")
    arguments, snakemake_flags = parser.parse_known_args()
    sys.stdout.reconfigure(line_buffering=True)
    print("GPUs found:", devices.detect())
    for model in arguments.model or ("protein", "images", "tokens"):
        with tempfile.TemporaryDirectory() as name:
            release = arguments.release and arguments.release.resolve()
            run(Bench(Path(name), model, arguments.jobs, snakemake_flags), arguments.only, release)
