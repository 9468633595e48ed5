"""Several partitions, models and preemptible queues at once, judged by where the jobs ran."""

import json
from dataclasses import replace

import pytest

from snakemake_gpu_executor.sandbox.config import Node
from tests import gpu_stand_in
from tests.harness import max_at_once

ONE_GPU = Node(gpus=[("a100", 1)])
TWINS = ["PartitionName=a Nodes=n1 Default=YES MaxTime=600", "PartitionName=b Nodes=n2 MaxTime=600"]
REFUSES_LISTS = """
if job.partition and job.partition:find(",") then slurm.log_user("Name one partition.") return slurm.ERROR end
"""
BY_MODEL = {
    "nodes": [Node(gpus=[]), Node(gpus=[("rtx_4090", 4)]), Node(gpus=[("a100_80gb", 4)])],
    "partitions": [
        "PartitionName=cpu Nodes=n1 Default=YES MaxTime=600",
        "PartitionName=short Nodes=n2 MaxTime=60 TRESBillingWeights=CPU=2.5",
        "PartitionName=long Nodes=n3 MaxTime=600 TRESBillingWeights=CPU=3",
    ],
    "conf": ["NodeName=DEFAULT TmpDisk=400000"],
}

# Each start adds a line to its checkpoint, and waits to be ended. The fifth finishes.
TRAINING = """
import os, pathlib, signal, sys, time
checkpoint = pathlib.Path("checkpoint")
earlier = checkpoint.read_text().split() if checkpoint.exists() else []
if len(earlier) == 4:
    sys.exit(0)
def save(number, _):
    checkpoint.write_text(" ".join([*earlier, f"{signal.Signals(number).name}@{os.environ['SLURM_JOB_PARTITION']}"]))
    sys.exit(1)
for number in (signal.SIGUSR1, signal.SIGTERM):
    signal.signal(number, save)
pathlib.Path(f"training-{len(earlier)}").touch()
time.sleep(200)
"""


def fill(project, *options):
    project.site.others = [project.site.occupy(*options)]


def nodes(project, prefix=""):
    return {job.node for job in project.seen(prefix)}


def ours(project):
    return [job for job in project.site.jobs() if job["JobName"].startswith("snakemake")]


@pytest.mark.parametrize("submit_filter", ["", REFUSES_LISTS], ids=["takes lists", "refuses lists"])
def test_jobs_start_in_a_like_partition_while_the_first_is_full(slurm, submit_filter):
    project = slurm(partitions=TWINS, submit_filter=submit_filter)
    fill(project, "-p", "a", "--gres=gpu:4")
    output = project.rules(work=(2, "gpus=1, runtime=10", "probe meet=2")).run()
    assert nodes(project) == {"n2"}
    assert "Using a,b for rule " in output
    # A list takes one request for each job. Without it, each has a spare one, and the loser is withdrawn.
    assert len(ours(project)) == (4 if submit_filter else 2)


def test_caps_of_two_and_three_gpus_give_five(slurm):
    project = slurm(
        partitions=[f"{TWINS[0]} QOS=two", f"{TWINS[1]} QOS=three"],
        qos=["normal", "two MaxTRESPerUser=gres/gpu=2", "three MaxTRESPerUser=gres/gpu=3"],
    )
    project.rules(work=(6, "gpus=1, runtime=10", "probe first=5")).run()
    assert max_at_once(project.seen()) == 5


def test_a_preemptible_qos_adds_to_the_cap_only_for_a_job_that_resumes(slurm):
    project = slurm(
        qos=["normal MaxTRESPerUser=gres/gpu=1 Preempt=scavenge", "scavenge UsageFactor=0.5"],
        conf=["PreemptType=preempt/qos", "PreemptMode=REQUEUE"],
    )
    project.rules(plain=(3, "gpus=1, runtime=10", "probe"))
    assert "scavenge" not in project.tool("plan")
    assert "under QOS scavenge" in project.command_line("doctor").finish()
    project.rules(work=(2, "gpus=1, runtime=10, gpu_preemptible=1", "probe meet=2")).run()
    assert "scavenge" in {job.env["SLURM_JOB_QOS"] for job in project.seen()}


@pytest.mark.long_wait
def test_a_training_ends_rightly_through_two_preemptions_and_two_slices(slurm):
    project = slurm(
        nodes=[ONE_GPU, ONE_GPU],
        partitions=[
            TWINS[0],
            "PartitionName=scavenge Nodes=n2 MaxTime=1 GraceTime=60 PriorityTier=1",
            "PartitionName=owner Nodes=n2 PriorityTier=2 Hidden=YES",
        ],
        conf=["PreemptType=preempt/partition_prio", "PreemptMode=CANCEL"],
    )
    fill(project, "-p", "a", "--gres=gpu:1")
    # The two reruns are for the preemptions, which come too soon to count as headway. The slices need none.
    resources = 'gpus=1, runtime=10, gpu_preemptible=1, gpu_signal="USR1@0.5", gpu_reruns=2'
    run = project.write(TRAINING, "train.py").rules(train=(1, resources, "python3 train.py")).start()
    for start in range(2):
        run.wait_until((project.path / f"training-{start}").exists, f"start {start}")
        project.site.preempt()
    run.wait_until((project.path / "training-3").exists, "the second slice")
    run.finish()
    assert (project.path / "checkpoint").read_text().split() == ["SIGTERM@scavenge"] * 2 + ["SIGUSR1@scavenge"] * 2
    assert project.outputs() == ["train-0"]


def test_jobs_go_on_to_the_second_named_partition_and_cpu_jobs_to_neither(slurm):
    project = slurm(**BY_MODEL)
    project.rules(work=(2, "gpus=1, runtime=10", "probe"), count=(1, "runtime=10", "probe"))
    plan = project.tool("plan", "--gpu-partitions", "short,long")
    assert "It goes to short, the job's first choice" in plan
    assert "--partition=long" not in plan

    fill(project, "-p", "short", "--gres=gpu:4", "-t", "55")
    project.run("--gpu-partitions", "short,long")
    assert (nodes(project, "work"), nodes(project, "count")) == ({"n3"}, {"n1"})


def test_a_job_gets_the_cards_that_its_memory_or_models_ask_for(slurm):
    project = slurm(**BY_MODEL).rules(
        memory=(1, "gpus=1, gpu_mem_mb=40000, runtime=10", "probe"),
        model=(1, 'gpu_model="[H100|A100]", runtime=10, disk_mb=900000', "probe"),
    )
    output = project.run()
    assert nodes(project) == {"n3"}
    assert not any("FRACTION" in name for job in project.seen() for name in job.env)
    assert "Rule model: disk_mb is more than the 400000 MB of local disk" in output

    rows = json.loads(project.command_line("doctor", "--json").finish().splitlines()[-1])["nodes"]
    shown = {row["partition"]: (row["gpu_mem_mb"], row["gpu_price"], row["preemptible"]) for row in rows}
    assert shown == {"cpu": ([], None, False), "short": ([24576], 10, False), "long": ([81920], 12, False)}


def test_a_card_that_turns_out_too_small_is_left_before_the_job_starts(slurm):
    project = gpu_stand_in.install(
        slurm(nodes=[ONE_GPU, replace(ONE_GPU, memory=128000)]), total_mb={"n1": 40960, "n2": 81920}
    )
    project.rules(work=(1, "gpus=1, gpu_mem_mb=60000, runtime=10", "probe")).run()
    assert nodes(project) == {"n2"}
    assert [job["NodeList"] for job in ours(project)] == ["n1", "n2"]


def test_one_partitions_refusal_removes_only_that_partition(slurm):
    refuses_a = 'if job.partition and job.partition:find("a") then return slurm.ESLURM_INVALID_ACCOUNT end'
    project = slurm(partitions=TWINS, submit_filter=refuses_a)
    output = project.rules(work=(2, "gpus=1, runtime=10", "probe")).run("--gpu-partitions", "a,b")
    assert nodes(project) == {"n2"}
    assert "Leaving out a for jobs that can run elsewhere" in output


@pytest.mark.parametrize("flags", [(), ("--gpu-partitions", "missing,normal,long")], ids=["no setting", "named"])
def test_on_lsf_jobs_use_several_queues_at_once(lsf, flags):
    project = lsf(gpus=1, priorities={}, queue_hosts={"normal": "n1", "long": "n2"})
    project.rules(work=(2, "gpus=1, runtime=10", "probe meet=2")).run(*flags)
    assert nodes(project) == {"n1", "n2"}
    assert not any(" " in job["options"].get("-q", "") for job in project.site.jobs())


def test_on_lsf_a_list_of_models_takes_the_one_that_is_there(lsf):
    project = lsf().rules(work=(1, 'gpu_model="TeslaV100,NVIDIAA100_SXM4_80GB", runtime=10', "probe"))
    project.run()
    assert ["gmodel=NVIDIAA100_SXM4_80GB" in job["options"]["-gpu"] for job in project.site.jobs()] == [True]
