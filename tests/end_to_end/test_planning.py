"""What is asked of a real Slurm for long jobs, and what one run teaches the next."""

import json
import os
import re

import pytest

from snakemake_gpu_executor.model.units import megabytes
from snakemake_gpu_executor.protocol.paths import HISTORY_FILE
from snakemake_gpu_executor.sandbox.config import Cluster, Node
from tests.harness import wait_for

SNAKEFILE = """
    rule all:
        input: expand("out/{i}", i=range(2))
    rule work:
        input: "in/{i}"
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
    assert "Jobs: 4 succeeded, in 4 allocations." in run.finish()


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


def remembered(project):
    """Return what the latest run knew of each job's earlier runtime, by its rounded input size."""
    lines = map(json.loads, project.journal().folder.recording.read_text().splitlines())
    return {line["input_bytes"]: bool(line["remembered"]) for line in lines if line.get("input_bytes")}


def test_an_earlier_run_is_used_until_its_code_parameters_or_input_sizes_change(local):
    project = local.write(SNAKEFILE).write("pass", "train.py")
    for index in range(2):
        project.write("x" * 1024 * (index + 1), f"in/{index}")
    project.run()
    assert remembered(project) == {1024: False, 2048: False}
    os.utime((first := project.journal().folder).journal, (0, 0))
    project.write("x" * 8192, "in/1").run("--forceall")
    assert not first.path.exists()
    assert remembered(project) == {1024: True, 8192: False}
    project.run("--forceall", "--config", "epochs=1000")
    assert not any(remembered(project).values())
    project.write("pass  # but slower", "train.py").run("--forceall")
    assert not any(remembered(project).values())


def test_a_trial_run_does_not_widen_the_real_one(slurm):
    project = slurm().rules(work=(4, "gpus=1, runtime=720", "true"))
    project.run()
    assert widths(project) == [1] * 4
    assert "may end far apart" in plan(project)[0]["why"]


def test_the_job_with_the_largest_input_starts_first(slurm):
    project = slurm().write("""
        rule all:
            input: expand("out/{i}", i=range(4))
        rule work:
            input: "in/{i}"
            output: touch("out/{i}")
            resources: gpus=1, runtime=720
            shell: "echo {wildcards.i} >> order"
    """)
    for index, size in enumerate((2000, 9000, 100, 2001)):
        project.write("x" * size, f"in/{index}")
    project.run("--gpu-max-gpus", "1")
    assert (project.path / "order").read_text().split() == ["1", "3", "0", "2"]


@pytest.mark.parametrize(
    ("flags", "rate"), [([], 8 + 2 + 16), (["PriorityFlags=MAX_TRES"], 16)], ids=["sum", "largest"]
)
def test_the_bill_is_the_sites_and_no_higher_than_that_of_a_plain_job(slurm, flags, rate):
    weights = [Cluster.partitions[0] + " TRESBillingWeights=CPU=2,Mem=4G,GRES/gpu=8"]
    project = slurm(partitions=weights, conf=["AccountingStorageTRES=gres/gpu", *flags], qos=["normal"])
    summary = project.rules(work=(1, "gpus=1, mem_mb=4096, runtime=5", "true")).run()
    (job,) = project.site.jobs()
    (allocation,) = project.journal().allocations.values()
    granted = job.get("AllocTRES") or job["TRES"]  # Slurm 22.05 has the shorter name.
    assert re.search(r"billing=(\d+)", granted)[1] == str(rate)
    assert allocation.billing == rate
    assert "By the site's billing weights: " in summary
    report = json.loads(project.tool("report", "--json"))
    assert report["one_allocation_for_each_job"]["billing_hours"] > 0


def test_a_damaged_memory_does_no_harm(local):
    output = local.rules(work=(1, "gpus=1", "probe")).write("{", str(HISTORY_FILE)).run()
    assert "cannot be read" in output
    assert len(json.loads((local.path / HISTORY_FILE).read_text())["jobs"]) == 1


@pytest.mark.parametrize(("prefer", "expected"), [("balanced", [4, 4]), (" Cost ", [1] * 8)])
def test_the_preference_decides_whether_short_jobs_share(slurm, prefer, expected):
    project = slurm().rules(work=(16, "gpus=1, runtime=2", "true")).write(f'gpu-prefer: "{prefer}"', "p/config.yaml")
    assert widths(project, "--profile", "p") == expected
