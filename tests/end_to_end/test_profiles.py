"""The ready profiles of the manual, each on the kind of site that it is for."""

from tests.harness import ROOT, assert_no_gpu_held_twice, max_at_once


def run_with(project, profile):
    """Run four one-GPU jobs, and check that they ran at once and that the profile gave them no memory request."""
    project.rules(work=(4, "gpus=1, runtime=2", "probe first=4"))
    project.snakemake("--profile", str(ROOT / "docs/profiles" / profile)).finish()
    seen = project.seen()
    assert [len(job.gpus) for job in seen] == [1] * 4
    assert max_at_once(seen) == 4
    assert {job.mem_mb for job in project.journal().jobs.values()} == {None}
    assert_no_gpu_held_twice(seen)


def test_slurm_with_shared_nodes(slurm):
    project = slurm()
    run_with(project, "slurm-shared-nodes")
    assert len(project.site.jobs()) == 1


def test_slurm_with_whole_nodes(slurm):
    project = slurm(partitions=["PartitionName=gpu Nodes=ALL Default=YES MaxTime=24:00:00 OverSubscribe=EXCLUSIVE"])
    run_with(project, "slurm-whole-nodes")
    assert len(project.site.jobs()) == 1


def test_lsf(lsf):
    project = lsf()
    run_with(project, "lsf")
    assert len(project.site.jobs()) == 1


def test_a_time_that_yaml_turned_into_a_number_is_not_taken_for_minutes(local):
    local.rules(work=(1, "gpus=1", "probe")).write("gpu-walltime: 1:30:00", "typed/config.yaml")
    assert "put that in quotes" in local.run("--profile", "typed", ok=False)


def test_workstation(local):
    local.environment["CUDA_VISIBLE_DEVICES"] = "0,1,2,3"
    run_with(local, "workstation")
