"""Real Slurm sites that hide their nodes, do not count their GPUs, or have defaults that jobs should keep to."""

import json
import os
import shutil

import pytest

from snakemake_gpu_executor.sandbox.config import Cluster, Node
from tests.harness import allocations, assert_no_gpu_held_twice, max_at_once

SHORT = "gpus=1, runtime=1"
PARTITION = Cluster.partitions[0]
needs_root = pytest.mark.skipif(
    os.geteuid() != 0, reason="Slurm hides nothing from its own user; only root has another"
)


def run_scontrol_unprivileged(project):
    """Make scontrol run as a user from whom PrivateData hides things."""
    project.site.sandbox.folder.chmod(0o755)
    project.add_program("scontrol", f'exec setpriv --reuid=nobody {shutil.which("scontrol")} "$@"')


@needs_root
@pytest.mark.parametrize("hidden", ["nodes", "partitions"])
def test_a_site_that_hides_its_nodes_needs_one_setting_and_says_so_at_once(slurm, hidden):
    project = slurm(conf=[f"PrivateData={hidden}"], nodes=[Node(threads_per_core=2)] * 2)
    project.rules(work=(3, f"{SHORT}, cpus_per_task=7", "probe first=3"))
    run_scontrol_unprivileged(project)
    output = project.run(ok=False)
    assert "--gpu-gpus-per-node" in output
    assert "trying again" not in output
    project.run("--gpu-gpus-per-node", "4")
    assert max_at_once(project.seen()) == 3
    used = (job for job in project.site.jobs() if job["JobId"] in allocations(project.seen()))
    assert sum(int(job["TresPerNode"][-1]) for job in used) == 3
    assert_no_gpu_held_twice(project.seen())
    project.write(project.tool("doctor").partition("config.yaml:")[2], "suggested/config.yaml")
    project.snakemake("--profile", "suggested", "--force", "out/work-0").finish()


@needs_root
def test_nodes_that_cannot_be_counted_hold_no_job_back_and_get_no_number(slurm):
    project = slurm(conf=["PrivateData=nodes,partitions"]).rules(work=(100, "gpus=1, runtime=600", "probe"))
    run_scontrol_unprivileged(project)
    plan = json.loads(project.tool("plan", "--json", "--gpu-gpus-per-node", "1").splitlines()[-1])
    assert len(plan["allocations"]) == 100
    assert [row["nodes"] for row in json.loads(project.tool("doctor", "--json"))["nodes"]] == [None]


@pytest.mark.parametrize("sharing", ["EXCLUSIVE", "NO"])
def test_gpus_that_slurm_does_not_count_are_split_by_the_agent(slurm, sharing):
    partitions = [
        "PartitionName=normal Nodes=n1 Default=YES",
        f"PartitionName=gpu-big Nodes=n[2-3] OverSubscribe={sharing}",
    ]
    project = slurm(nodes=[Node(gpus=[])] * 3, partitions=partitions, conf=["GresTypes=nic"])
    project.add_program("nvidia-smi", "for index in 0 1 2; do echo $index, A100; done")
    project.rules(
        work=(6, SHORT, "probe meet=6"), pair=(1, "tasks=2, gpus_per_task=1", "snakemake-gpu launch probe", "work")
    )
    assert "--gpu-gpus-per-node" in project.run(ok=False)
    project.run("--gpu-gpus-per-node", "3")
    assert sorted((job.node, *job.gpus) for job in project.seen("work")) == [
        (n, g) for n in ("n2", "n3") for g in "012"
    ]
    assert len({task.gpus[0] for task in project.seen("pair")}) == 2


def test_no_hidden_or_dead_partition_and_no_slice_is_chosen(slurm):
    sliced = Node(gpus=[("a100_1g.10gb", 7)])
    partitions = [
        "PartitionName=hidden Nodes=n[1-4] Hidden=YES",
        "PartitionName=dead Nodes=n[1-2]",
        "PartitionName=mig Nodes=n3 Default=YES",
        "PartitionName=mixed Nodes=n[3-4]",
    ]
    project = slurm(nodes=[Node(), Node(), sliced, Node()], partitions=partitions)
    project.site.run("scontrol", "update", "nodename=n[1-2]", "state=drain", "reason=repairs")
    project.rules(whole=(6, SHORT, "probe first=4"), part=(1, 'gpu_model="a100_1g.10gb"', "probe")).run()
    assert {job.name[0]: job.node for job in project.seen()} == {"w": "n4", "p": "n3"}
    assert {job.node for job in project.seen("whole")} == {"n4"}


def test_a_gres_that_selects_or_comes_with_each_gpu_packs(slurm):
    nodes = [Node(gres="gpumem:no_consume:11G"), Node(gres="gpumem:no_consume:24G,fast:no_consume:1,vram:96G,disk:9")]
    project = slurm(nodes=nodes, conf=["GresTypes=gpu,gpumem,fast,vram,disk"])
    project.rules(
        selects=(2, f'{SHORT}, gres="gpumem:24g,fast"', "probe meet=2"),
        each=(4, f'{SHORT}, slurm_extra="--gres=vram:40G"', "probe first=2"),
        own=(1, f'{SHORT}, gres="disk:5"', "probe"),
    )
    assert "because of the gres disk:5, which each job uses up" in project.tool("plan")
    project.run("--until", "each")  # probes of different rules would meet each other
    project.run()
    assert {job.node for job in project.seen()} == {"n2"}
    assert len(allocations(project.seen("selects"))) == 1
    assert max_at_once(project.seen("each")) == 2
    assert len(allocations(project.seen("each"))) < 4


def test_the_sites_cpus_for_each_gpu_stay_and_padding_buys_none(slurm):
    project = slurm(partitions=[f"{PARTITION} DefCpuPerGPU=4 MaxMemPerCPU=2000"])
    rules = {"silent": "", "full": "cpus_per_task=2, mem_mb=4000", "hungry": "cpus_per_task=1, mem_mb=5000"}
    project.rules(**{name: (1, f"gpus=1, gpu_pack=0, {more}", "probe") for name, more in rules.items()}).run()
    billed = {job["JobId"]: job["NumCPUs"] for job in project.site.jobs()}
    assert {job.name: (job.env["SLURM_CPUS_PER_TASK"], billed[job.allocation]) for job in project.seen()} == {
        "silent-0": ("4", "4"),
        "full-0": ("2", "2"),
        "hungry-0": ("3", "3"),
    }


def test_the_controller_is_asked_only_about_the_users_own_jobs(slurm):
    project = slurm().rules(work=(2, "gpus=1, gpu_pack=0", "probe"))
    project.add_program("squeue", f'echo "$@" >> asked; exec {shutil.which("squeue")} "$@"')
    project.run()
    assert all(f"--user={os.getuid()}" in line.split() for line in (project.path / "asked").read_text().splitlines())
