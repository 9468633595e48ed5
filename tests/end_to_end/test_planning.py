"""What is asked of a real Slurm for long jobs, and what one run teaches the next."""

import json
import os
import re

import pytest

from snakemake_gpu_executor.model.units import megabytes
from snakemake_gpu_executor.protocol.paths import HISTORY_FILE
from snakemake_gpu_executor.sandbox.config import Node
from tests.harness import wait_for

SNAKEFILE = """
    rule all:
        input: expand("out/{i}", i=range(4))
    rule work:
        output: touch("out/{i}")
        params: epochs=lambda wildcards: config.get("epochs", 1)
        resources: gpus=1, runtime=720
        script: "train.py"
"""


def plan(project, *flags):
    return json.loads(project.tool("plan", "--forceall", "--json", *flags).splitlines()[-1])["allocations"]


def widths(project, *flags):
    return [allocation["gpus"] for allocation in plan(project, *flags)]


def test_a_long_job_holds_no_gpu_of_those_that_ended(slurm):
    project = slurm().rules(work=(4, "gpus=1, runtime=720", "probe until=go{wildcards.i}"))
    run = project.start()
    last = max(project.wait_for_probes(4), key=lambda job: job.name)
    for index in range(3):
        project.open_gate(f"go{index}")
    wait_for(lambda: project.site.live() == [last.allocation])
    assert {job["TresPerNode"][-1] for job in project.site.jobs()} == {"1"}
    project.open_gate("go3")
    assert "One allocation for each job, an estimate" in run.finish()


def test_memory_asked_for_is_close_to_what_the_jobs_declare(slurm):
    resources = 'gpu=1, runtime=1440, mem_mb=lambda w: 80000 if w.i == "0" else 10000'
    project = slurm(nodes=[Node(memory=256000)] * 4).rules(fold=(12, resources, "true"))
    sizes = [re.search(r"--mem=(\w+)", " ".join(allocation["command"]))[1] for allocation in plan(project)]
    assert 190_000 <= sum(map(megabytes, sizes)) < 1.05 * 190_000


def test_resource_functions_are_worked_out_for_the_jobs_to_come(local):
    local.rules(first=(1, "gpus=1", "probe"), second=(1, "gpus=lambda wildcards: 2", "probe", "first")).run()
    lines = map(json.loads, local.journal().folder.recording.read_text().splitlines())
    assert {line["candidates"][0][1]["parts"][0][0] for line in lines if line.get("rule") == "second"} == {2}


def test_a_request_for_two_nodes_keeps_its_place(slurm):
    project = slurm().rules(
        wide=(1, "nodes=2, tasks=2, gpus_per_node=4, runtime=10", "probe"),
        narrow=(6, "gpus=1, runtime=1", "probe"),
    )
    other = project.site.occupy("-w", "n1", "--gres=gpu:1", "-t", "60")
    run = project.start()
    run.wait_until(lambda: len(project.outputs()) == 6 and len(project.site.live()) == 2)
    project.site.cancel(other)
    run.finish()
    assert [job["NumNodes"][0] for job in project.site.jobs()].count("2") == 1


def test_an_earlier_run_is_used_until_its_code_or_parameters_change(slurm):
    project = slurm().write(SNAKEFILE).write("pass", "train.py")
    assert "may end far apart" in project.tool("plan")
    project.run()
    os.utime((first := project.journal().folder).journal, (0, 0))
    project.run("--forceall")
    assert not first.path.exists()
    assert [job["TresPerNode"][-1] for job in project.site.jobs()] == ["1", "1", "1", "1", "4"]
    assert "known to end together" in plan(project)[0]["why"]
    assert widths(project, "--config", "epochs=1000") == [1] * 4
    assert widths(project.write("pass  # but slower", "train.py")) == [1] * 4


def test_a_damaged_memory_does_no_harm(local):
    output = local.rules(work=(1, "gpus=1", "probe")).write("{", str(HISTORY_FILE)).run()
    assert "cannot be read" in output
    assert len(json.loads((local.path / HISTORY_FILE).read_text())["jobs"]) == 1


@pytest.mark.parametrize(("prefer", "expected"), [("balanced", [4, 4]), (" Cost ", [1] * 8)])
def test_the_preference_decides_whether_short_jobs_share(slurm, prefer, expected):
    project = slurm().rules(work=(16, "gpus=1, runtime=2", "true")).write(f'gpu-prefer: "{prefer}"', "p/config.yaml")
    assert widths(project, "--profile", "p") == expected
