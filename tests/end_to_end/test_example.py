import json
import re
import shutil

import pytest

from snakemake_gpu_executor.model.units import megabytes
from snakemake_gpu_executor.sandbox import cgroups
from tests.harness import ROOT


def run_example(project, *flags):
    ignored = shutil.ignore_patterns("results", ".snakemake")
    shutil.copytree(ROOT / "example_workflow", project.path, ignore=ignored, dirs_exist_ok=True)
    profile = ("--profile", f"profiles/{project.site.name}", "--config", "epochs=10")
    project.snakemake(*flags, *profile).finish()
    final = json.loads((project.path / "results/final.json").read_text())
    assert final["test_accuracy"] > 0.9
    # Two tasks that add up their halves of each batch must arrive at the model that one task found.
    assert final["validation_accuracy"] == pytest.approx(final["accuracy"])
    assert (project.path / "results/summary.png").stat().st_size > 10_000
    assert {job.starts[-1].process for job in project.journal().jobs.values() if job.rule == "score"} <= {
        "cold",
        "warm",
    }
    assert not project.site.live()


def test_on_slurm(slurm):
    run_example(slurm())


def memory_of_trainings(project):
    """Return the most MB that a training held in the last run, and that Slurm granted for each GPU to run one."""
    record = project.journal()
    trainings = [job for job in record.jobs.values() if job.rule == "train"]
    submissions = {submission["JobId"]: submission for submission in project.site.jobs()}
    granted = []
    for job in trainings:
        allocation = record.allocations[job.starts[0].allocation]
        submission = submissions[allocation.job_id]
        tres = submission.get("AllocTRES") or submission["TRES"]  # Older releases of Slurm have the second name.
        granted.append(megabytes(re.search("mem=([^,]+)", tres)[1]) / allocation.granted_gpus)
    return max(job.held_mem_mb for job in trainings), max(granted)


def test_the_profile_that_the_report_writes_holds_less_memory_and_no_job_fails(slurm):
    # Where it can, Slurm kills a job that uses more memory than it was given.
    project = slurm(confine=not cgroups.obstacle())
    run_example(project)
    held_before, granted_before = memory_of_trainings(project)
    output = project.tool("report", "--resources", "profiles/measured/config.yaml")
    flags = re.search("add to Snakemake's command: (.*)", output)[1].split()

    run_example(project, *flags, "--forceall")
    held_after, granted_after = memory_of_trainings(project)
    print(f"A training held {held_before} MB, then {held_after}. For each GPU: {granted_before}, then {granted_after}.")
    assert held_after < 0.75 * held_before
    assert granted_after < 0.75 * granted_before
    jobs = project.journal().jobs.values()
    assert [start.outcome for job in jobs for start in job.starts] == ["succeeded"] * 34
    assert all(job.starts[0].usage["mem_mb"] < job.mem_mb for job in jobs if job.rule == "train")


def test_on_this_machine(local):
    run_example(local, *local.site.flags)


@pytest.mark.parametrize("client", ["cli", "api"])
def test_on_lsf(lsf, client):
    run_example(lsf(portable=True), "--gpu-client", client)
