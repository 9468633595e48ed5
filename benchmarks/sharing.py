"""The example's 16 trainings on one real GPU, each with all of it and then with a quarter. Needs CuPy."""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from snakemake_gpu_executor.journal.reader import RunRecord
from snakemake_gpu_executor.protocol.folders import runs_in
from snakemake_gpu_executor.report import rules
from snakemake_gpu_executor.schedulers import devices


def run(folder, gpus, epochs):
    shutil.rmtree(folder / "results", ignore_errors=True)
    argv = [sys.executable, "-m", "snakemake", "results/scores.json", "--profile", "profiles/local"]
    began = time.monotonic()
    argv += ["--gpu-max-gpus", "1", "--config", f"gpus={gpus}", f"epochs={epochs}", "--gpu-keep-successful-logs"]
    subprocess.run(argv, cwd=folder, check=True, capture_output=True)
    seconds, record = time.monotonic() - began, RunRecord(runs_in(folder)[-1])
    logs = [(record.folder.path / job.starts[-1].log).read_text() for job in record.jobs.values() if job.gpus]
    assert all("Computing with CuPy" in log for log in logs), "a job did not use the GPU"
    (train,) = (rule for rule in rules.summarise(record, time.time()) if rule["rule"] == "train")
    return seconds, train


if __name__ == "__main__":
    print("GPUs found:", devices.detect())
    with tempfile.TemporaryDirectory() as name:
        example = Path(shutil.copytree(Path(__file__).parent.parent / "example_workflow", Path(name, "example")))
        run(example, "1/4", epochs=1)  # fills CuPy's cache of compiled kernels
        walls = {}
        for gpus in ("1", "1/4"):
            walls[gpus], train = run(example, gpus, epochs=200)
            print(f"gpus={gpus}: {walls[gpus]:.1f} s", json.dumps(train), flush=True)
        print(f"Speed-up: {walls['1'] / walls['1/4']:.2f}")
