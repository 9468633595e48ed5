"""Runs many jobs on the sandbox while allocations are cancelled, agents killed and the controller restarted."""

import argparse
import collections
import contextlib
import random
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from snakemake_gpu_executor.sandbox.config import Cluster
from snakemake_gpu_executor.sandbox.daemons import Sandbox
from tests.harness import Project, SlurmSite, wait_for

# The kernel keeps each lock for as long as any process of the job lives, so a second holder is caught in the act.
JOB = """
exec 9> "locks/job-$1"
flock -n 9 || echo "job $1 ran twice at once" >> violations
for gpu in ${CUDA_VISIBLE_DEVICES//,/ }; do
    exec {lock}> "locks/$SLURMD_NODENAME-$gpu"
    flock -n $lock || echo "GPU $gpu of $SLURMD_NODENAME was held twice" >> violations
done
echo "$1" >> starts
echo -n "begun " >> "$2"
sleep 0.5
echo -n "$1" >> "$2"
"""


def strike(project, fault, draw):
    site = project.site
    if fault == "cancel" and (live := site.live()):
        site.cancel(draw.choice(live))
    elif fault == "kill agent" and (agents := project.processes("agent")):
        with contextlib.suppress(psutil.Error):
            draw.choice(agents).kill()
    elif fault == "restart controller":
        site.sandbox.daemons["slurmctld"].terminate()
        site.sandbox.daemons["slurmctld"].wait()
        time.sleep(draw.uniform(1, 15))
        site.sandbox.start_daemon("slurmctld")
    else:
        return False
    return True


def soak(project, jobs, seed):
    project.add_program("job", JOB)
    (project.path / "locks").mkdir()
    half = jobs // 2
    project.rules(
        first=(half, "gpus=1, runtime=5", "job first-{wildcards.i} {output}"),
        then=(half, "gpus=lambda w: 1 + (int(w.i) % 5 == 0), runtime=5", "job then-{wildcards.i} {output}", "first"),
    )
    run, draw, faults = project.start("--gpu-max-reruns", "20"), random.Random(seed), collections.Counter()
    while run.process.poll() is None:
        try:
            run.process.wait(draw.uniform(5, 20))
        except subprocess.TimeoutExpired:
            fault = draw.choice(["cancel", "kill agent", "restart controller"])
            faults[fault] += strike(project, fault, draw)
    assert run.process.returncode == 0, run.output[-5000:]
    outputs = {path.name: path.read_text() for path in (project.path / "out").iterdir()}
    assert outputs == {f"{rule}-{i}": f"begun {rule}-{i}" for rule in ("first", "then") for i in range(half)}
    assert not (project.path / "violations").exists(), (project.path / "violations").read_text()
    # A controller that was down when the run ended hears from its nodes only when they next try, in about a minute.
    states = set(project.site.run("squeue", "-h", "-o", "%T").split())
    assert states <= {"COMPLETING"} or "has not confirmed the end" in run.output, "an allocation was leaked"
    wait_for(lambda: not project.site.live(), "an empty queue")
    starts = len((project.path / "starts").read_text().split())
    print(f"{len(outputs)} outputs right after {starts} starts and {dict(faults)}; no GPU held twice; queue empty.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with Sandbox(Cluster()) as sandbox, tempfile.TemporaryDirectory() as folder:
        soak(Project(Path(folder), SlurmSite(sandbox)), arguments.jobs, arguments.seed)
