"""Why a job failed, what its retry gets, and what it is measured to use. The GPUs are stand-ins."""

import json
import shlex
import sys

import pytest

from snakemake_gpu_executor.sandbox.config import Node
from tests import gpu_stand_in
from tests.end_to_end.test_alone_confined import with_hog
from tests.harness import ROOT

# An agent whose clock is put ahead must not take the run for silent.
PATIENT = ("--gpu-agent-timeout", "3600", "--gpu-orphan-timeout", "3600", "--gpu-overrun-grace", "0")


def shown(project, name):
    return [record.env["TEST_SHOWN"] for record in project.seen(name)]


def causes(project):
    return [job.get("cause") for job in project.status()["jobs"]]


def test_memory_climbs_under_cgroups_and_jobs_that_wait_profit(slurm):
    project = with_hog(slurm).write(
        """
        rule all:
            input: expand("out/{i}", i=["big", "as-big", "small"])
        rule work:
            input: "in/{i}"
            output: touch("out/{i}")
            resources: gpus=1, mem_mb=200, runtime=5
            params: heap=lambda wildcards, resources: resources.mem_mb
            shell: "TEST_SHOWN={resources.mem_mb}/{params.heap} probe {wildcards.i}; hog $(wc -c < {input})"
        """
    )
    for name, size in (("big", 701), ("as-big", 700), ("small", 10)):
        project.write("x" * size, f"in/{name}")
    output = project.run("--retries", "2", "--gpu-max-gpus", "1")
    tries = sorted(shown(project, "big") + shown(project, "as-big"))
    assert tries == ["200/200", "400/400", "800/800", "800/800"]
    assert shown(project, "small") == ["200/200"]
    assert "Jobs: 3 succeeded" in output and "Failed attempts by cause: main memory (2)." in output
    assert sorted(filter(None, causes(project))) == ["main_memory"] * 2


def test_memory_climbs_on_lsf(lsf):
    project = lsf(default_mem_limit=500)
    project.add_program("needs", '[ "$TEST_MEMORY_LIMIT" -gt "$1" ] || { echo MemoryError; exit 1; }')
    project.rules(work=(1, 'gpus=1, mem="1GB"', "TEST_SHOWN={resources.mem_mb} probe; needs 3000")).run("-T", "2")
    first, *later = map(int, shown(project, "work"))
    assert later == [2 * first, 4 * first]


def test_time_climbs(anywhere):
    command = "TEST_SHOWN={resources.runtime} probe until=with-{resources.runtime}"
    project = anywhere.rules(work=(1, "gpus=1, runtime=1", command))
    project.open_gate("with-4")
    advance = project.give_agents_a_clock()
    run = project.start("--retries", "2", *PATIENT)
    for starts, minutes in ((1, 1), (2, 2)):
        project.wait_for_probes(starts)
        advance(60 * minutes - 2)
    run.finish()
    assert (shown(project, "work"), causes(project)) == (["1", "2", "4"], ["time", "time", None])


@pytest.mark.parametrize("site", ["slurm", "slurm without NVML", "lsf"])
def test_the_card_climbs(slurm, lsf, site):
    if site == "lsf":
        project = lsf(hosts=["n1", "n2", "n3"], model="")
    else:
        models = ("rtx_4090", "a40", "a100_80gb")
        project = slurm(nodes=[Node([(model, 1)]) for model in models], confine=site == "slurm")
    gpu_stand_in.install(project, {"n1": 24564, "n2": 46068, "n3": 81920}, no_nvml="NVML" in site)
    if site == "lsf":  # Only agents can tell its cards apart, so a first run has to meet them all.
        project.rules(look=(3, "gpus=4", "probe meet=3")).run()
    project.rules(fold=(1, "gpus=1, runtime=10", "echo $SNAKEMAKE_GPU_NODE >> tries; probe mb=60000"))
    output = project.run("--retries", "2")
    assert (project.path / "tries").read_text().split() == ["n1", "n2", "n3"]
    assert "exit code 1, out of GPU memory on a 24 GB card." in output
    assert "Jobs: 1 succeeded" in output
    report = json.loads(project.tool("report", "--json").splitlines()[-1])
    assert [(rule["jobs"], rule["failures"]) for rule in report["rules"]] == [(1, {"gpu_memory": 2})]
    assert "GPU memory (2)" in (project.path / "gpu-report.html").read_text()


def test_a_size_doubles_and_no_attempt_is_added(local):
    command = "echo {resources.gpus} >> tries; probe like=torch mb=30000"
    project = gpu_stand_in.install(local).rules(work=(1, 'gpus="10GB"', command), other=(1, 'gpus="2GB"', "true"))
    project.run("--retries", "1", ok=False)
    assert (project.path / "tries").read_text().split() == ["10GB", "20GB"]


def test_a_handled_error_is_no_cause_and_raises_nothing(local):
    local.add_program("train", "echo 'CUDA out of memory; retrying'; python3 -c '{}[0]'")
    project = gpu_stand_in.install(local).rules(work=(1, "gpus=1, mem_mb=300", "probe; train"))
    output = project.run("--retries", "1", ok=False)
    assert (causes(project), "Attempt 2" in output) == (["own_error"] * 2, False)


def test_a_rules_own_ladder_is_capped_at_the_sites_limit_but_not_its_first_attempt(slurm):
    resources = (
        "gpus=1, mem_mb=lambda wildcards, attempt: 1000 ** attempt, runtime=lambda wildcards, attempt: 50 * attempt"
    )
    command = "TEST_SHOWN={resources.mem_mb}/{resources.runtime} probe; [ -e failed ] || {{ touch failed; false; }}"
    project = slurm(nodes=[Node(memory=8000)], partitions=["PartitionName=p Nodes=ALL Default=YES MaxTime=60"])
    output = project.rules(work=(1, resources, command)).run("--retries", "1")
    assert shown(project, "work") == ["1000/50", "8000/60"]
    assert "gets mem_mb=8000 in place of mem_mb=1000000, since that is the most" in output
    assert "is more than the 8000 MB" in project.rules(big=(1, "mem_mb=9000", "probe")).run("-T", "1", ok=False)


def test_a_resumed_run_goes_on_from_what_a_job_has_lacked(slurm):
    command = "TEST_SHOWN={resources.mem_mb} probe until=with-{resources.mem_mb}; needs {resources.mem_mb}"
    project = slurm().rules(work=(1, "gpus=1, mem_mb=200", command))
    project.add_program("needs", '[ "$1" = 800 ] || { echo MemoryError; exit 1; }')
    project.open_gate("with-200")
    project.open_gate("with-800")
    run = project.start("--retries", "2")
    project.wait_for_probes(2)
    run.kill()
    project.open_gate("with-400")
    project.resume().finish()
    assert shown(project, "work") == ["200", "400", "800"]


# This holds 200 MB, which 8 forks share. Like the tasks below, it lasts for several samples.
FORKS = """
import os, time
held = b"x" * (200 << 20)
for _ in range(8):
    if not os.fork():
        break
time.sleep(8)
"""


def peaks(project):
    return {job.rule: job.starts[-1].usage.get("mem_mb", 0) for job in project.journal().jobs.values()}


def test_memory_counts_once_across_forks_and_tasks_add_up(slurm):
    project = slurm(nodes=[Node()]).write(FORKS, "forks.py")
    project.add_program("hog", f'exec {shlex.join([sys.executable, "-S", str(ROOT / "tests/hog.py")])} "$@"')
    project.rules(
        forks=(1, "mem_mb=1000", "python3 forks.py"),
        launched=(1, "tasks=3, mem_mb=1000", "snakemake-gpu launch hog 150 sleep 8"),
        srun=(1, 'tasks=3, mem_mb=1000, mpi="srun"', "srun -n 3 hog 150 sleep 8"),
    ).run()
    found = peaks(project)
    assert 200 <= found["forks"] < 330
    assert 450 <= found["launched"] < 750 and 450 <= found["srun"] < 750
