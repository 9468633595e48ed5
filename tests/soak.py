"""Runs many jobs on the sandbox under random faults, on FUSE mounts that cache attributes where it may."""

import argparse
import collections
import contextlib
import itertools
import random
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from snakemake_gpu_executor.resident.command import CLIENT
from snakemake_gpu_executor.sandbox.config import Cluster, Node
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
echo "$SLURM_JOB_PARTITION" >> partitions
echo -n "begun " >> "$2"
sleep 0.5
echo -n "$1" >> "$2"
"""

# A resident rule's program runs the same job, and notes whether its process has served another.
RESIDENT_MODULE = """
import os, subprocess

served = []

def run(name, output):
    with open("processes", "a") as file:
        file.write("warm\\n" if served else "cold\\n")
    if served and os.path.exists("doomed"):
        os.remove("doomed")
        os.kill(os.getpid(), 9)
    served.append(name)
    subprocess.run(["job", name, output], check=True)
"""
RESIDENT_RULE = """
rule scripted:
    output: "out/scripted-{i}"
    resources: gpus=1, runtime=5, gpu_resident=1
    script: "scripted.py"
"""

# The two partitions have different cards, so each job has two places, and gets a spare request while they are full.
TWO_PARTITIONS = Cluster(
    nodes=[Node(), Node(gpus=[("h100", 4)])],
    partitions=[
        "PartitionName=main Nodes=n1 Default=YES MaxTime=24:00:00",
        "PartitionName=other Nodes=n2 MaxTime=24:00:00",
    ],
)

# Each command misbehaves for as long as a file says so.
WRAPPERS = {
    "squeue": "rm $FAULTS/blank 2>/dev/null && exit",
    "sbatch": """[ -e $FAULTS/refuse ] && echo "The filter lost its database." >&2 && exit 1
        [[ $* == *gpu:[34]* ]] &&  # to refuse what one job needs would be final
            rm $FAULTS/shrink 2>/dev/null && echo "QOSMaxGRESPerJob" >&2 && exit 1""",
    "scontrol": '[ -e $FAULTS/hide ] && echo "Access denied." >&2 && exit 1',
    "srun": 'yes "Welcome to this node" | head -c 100000',
}
RULES = ("first", "then", "command", "scripted")
FAULTS = (
    *("cancel", "kill agent", "restart controller", "blank queue", "failing sbatch", "refusal", "lose all"),
    *("kill Snakemake", "kill its resume too", "kill warm process"),
)


@contextlib.contextmanager
def during(flag):
    flag.touch()
    yield
    flag.unlink()


def kill(agents):
    for agent in agents:
        with contextlib.suppress(psutil.Error):
            agent.kill()


def kill_and_resume(project, draw):
    project.runs[-1].kill()
    time.sleep(draw.uniform(0, 5))
    if project.journal().is_cut_short():
        project.spawn(["snakemake-gpu", "resume"])


def strike(project, fault, draw):
    site, flags = project.site, project.bin
    if fault == "cancel" and (live := site.live()):
        site.cancel(draw.choice(live))
    elif fault == "kill agent" and (agents := project.processes("agent")):
        kill([draw.choice(agents)])
    elif fault == "kill warm process":
        (project.path / "doomed").touch()
    elif fault == "restart controller":
        site.sandbox.daemons["slurmctld"].terminate()
        site.sandbox.daemons["slurmctld"].wait()
        time.sleep(draw.uniform(1, 15))
        site.sandbox.start_daemon("slurmctld")
    elif fault == "blank queue":
        (flags / "blank").touch()
    elif fault == "failing sbatch":
        with during(flags / "refuse"):
            strike(project, "cancel", draw)  # so that there is something to submit
            time.sleep(draw.uniform(2, 10))
    elif fault == "refusal":
        (flags / "shrink").touch()
        strike(project, "cancel", draw)
    elif fault == "lose all":
        with during(flags / "outage"):  # in which no agent can start either
            for job_id in site.live():
                site.cancel(job_id)
            time.sleep(draw.uniform(2, 10))
    elif fault in ("kill Snakemake", "kill its resume too"):
        kill_and_resume(project, draw)
        if fault == "kill its resume too":
            time.sleep(draw.uniform(0, 4))
            kill_and_resume(project, draw)
    else:
        return False
    return True


def write_workflow(project, each):
    resident = "snakemake-gpu resident -- python -c 'import sys, model; model.run(*sys.argv[1:])'"
    project.rules(
        first=(each, "gpus=1, runtime=5", "job first-{wildcards.i} {output}"),
        then=(each, "gpus=lambda w: 1 + (int(w.i) % 5 == 0), runtime=5", "job then-{wildcards.i} {output}", "first"),
        command=(each, "gpus=1, runtime=5", resident + " command-{wildcards.i} {output}", "first"),
    )
    scripted = [f"out/scripted-{index}" for index in range(each)]
    project.write(
        (project.path / "Snakefile").read_text().replace("input: ", f"input: {scripted} + ", 1) + RESIDENT_RULE
    )
    project.write(RESIDENT_MODULE, "model.py")
    project.write("import model\nmodel.run(f'scripted-{snakemake.wildcards.i}', snakemake.output[0])", "scripted.py")


def resident_processes(project):
    found = psutil.process_iter(["cmdline", "environ"])
    own = (one for one in found if (one.info["environ"] or {}).get("PROBE_ROOT") == str(project.path))
    return [one for one in own if CLIENT in one.info["cmdline"]]


def soak(project, jobs, seed, cleanup):
    fuse = project.move_to_fuse(cleanup)
    project.environment["FAULTS"] = str(project.bin)
    for name, misbehaviour in WRAPPERS.items():
        project.add_program(name, f'{misbehaviour}\nexec {shutil.which(name)} "$@"')
    project.add_program("job", JOB)
    (project.path / "locks").mkdir()
    each = jobs // len(RULES)
    write_workflow(project, each)
    with during(project.bin / "hide"):
        setup = f"{fuse or ''}\ntest ! -e $FAULTS/outage"
        run = project.start("--gpu-partitions", "all", "--gpu-max-reruns", "20", "--gpu-setup", setup)
        run.wait_for_text("The site cannot be read")
    draw, faults = random.Random(seed), collections.Counter()
    rounds = (fault for _ in itertools.count() for fault in draw.sample(FAULTS, len(FAULTS)))
    while (run := project.runs[-1]).process.poll() is None:
        try:
            run.process.wait(draw.uniform(5, 20))
        except subprocess.TimeoutExpired:
            fault = next(rounds)
            faults[fault] += strike(project, fault, draw)
    said = [line for line in run.output.splitlines() if line.startswith("[gpu]") and "Started job" not in line]
    assert run.process.returncode in (0, -signal.SIGKILL), "\n".join([*said, run.output[-2000:]])
    outputs = {path.name: path.read_text() for path in (project.path / "out").iterdir()}
    assert outputs == {f"{rule}-{i}": f"begun {rule}-{i}" for rule in RULES for i in range(each)}
    assert not (project.path / "violations").exists(), (project.path / "violations").read_text()
    # A controller that was down when the run ended hears from its nodes only when they next try, in about a minute.
    states = set(project.site.run("squeue", "-h", "-o", "%T").split())
    assert states <= {"COMPLETING"} or "has not confirmed the end" in run.output, "an allocation was leaked"
    wait_for(lambda: not project.site.live(), "an empty queue")
    wait_for(lambda: not resident_processes(project), "the resident processes to end")
    processes = collections.Counter((project.path / "processes").read_text().split())
    assert processes["warm"] > processes["cold"], f"the resident jobs' processes were {processes}"
    starts = len((project.path / "starts").read_text().split())
    partitions = collections.Counter((project.path / "partitions").read_text().split())
    assert set(partitions) == {"main", "other"}, f"jobs ran only in {set(partitions)}"
    placed = [start for job in project.journal().jobs.values() for start in job.starts]
    assert sum(start.outcome == "succeeded" for start in placed) == len(outputs), "a job succeeded twice"
    lost = sum(start.outcome != "succeeded" for start in placed)
    assert starts <= len(outputs) + lost, "a job started that no fault had interrupted"
    assert "Nothing to be done" in project.start("--dry-run").finish()
    project.assert_replays()
    print(f"{len(outputs)} outputs right after {starts} starts and {dict(faults)}, {'on' if fuse else 'without'} FUSE.")
    print(f"The starts by partition were {dict(partitions)}, and those of resident jobs {dict(processes)}.")
    print("No GPU was held twice, the queue is empty, and the pool's events replay.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with Sandbox(TWO_PARTITIONS) as sandbox, tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as cleanup:
        soak(Project(Path(folder), SlurmSite(sandbox)), arguments.jobs, arguments.seed, cleanup)
