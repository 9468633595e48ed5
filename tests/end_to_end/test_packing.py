"""Jobs share allocations and split their GPUs, on every backend."""

import collections
import os

import pytest

from tests.harness import SNAKEMAKE, allocations, assert_no_gpu_held_twice, max_at_once


def test_a_burst_fills_every_gpu_in_at_most_two_allocations(anywhere):
    width = anywhere.site.gpus
    anywhere.rules(work=(32, "gpus=1, runtime=2", f"probe meet={width}")).run()
    seen = anywhere.seen()
    assert len(seen) == 32
    assert all(len(job.gpus) == 1 for job in seen)
    assert max_at_once(seen) == width
    assert_no_gpu_held_twice(seen)
    assert len(allocations(seen)) <= 2
    if hasattr(anywhere.site, "jobs"):
        assert len(anywhere.site.jobs()) <= 2
    assert len({job.env["SNAKEMAKE_GPU_STEP"] for job in seen}) == width, "warm workers were not reused"
    assert len({job.env["TMPDIR"] for job in seen}) == len({job.env["SNAKEMAKE_GPU_JOB_ID"] for job in seen}) == 32
    assert {os.path.dirname(job.tmpdir) for job in seen} == {str(anywhere.tmp)}
    assert not anywhere.scratch_left()
    assert all(job.env["APPTAINERENV_CUDA_VISIBLE_DEVICES"] == job.gpus[0] for job in seen)
    assert not any("CUDA_VISIBLE_DEVICES1" in job.env for job in seen)


def test_chains_stay_in_the_allocations_already_held(slurm):
    stages = {f"s{n}": (8, "gpus=1, runtime=2", "probe", *[f"s{n - 1}"] * (n > 0)) for n in range(5)}
    project = slurm().rules(**stages)
    project.run()
    assert len(project.seen()) == 40
    assert len(project.site.jobs()) <= 2
    assert_no_gpu_held_twice(project.seen())


def test_jobs_get_exactly_the_gpus_they_asked_for(anywhere):
    widths = {"none": 0, "one": 1, "two": 2, "three": 3}
    rules = {name: (2, f"gpus={gpus}, runtime=2", "probe hold=0.3") for name, gpus in widths.items()}
    anywhere.rules(**rules).run()
    seen = anywhere.seen()
    assert sorted(len(job.gpus) for job in seen) == [0, 0, 1, 1, 2, 2, 3, 3]
    assert all(len(job.gpus) == widths[job.name.partition("-")[0]] for job in seen)
    assert_no_gpu_held_twice(seen)


def test_eight_quarter_jobs_run_at_once_on_two_gpus(anywhere):
    anywhere.environment["CUPY_GPU_MEMORY_LIMIT"] = "1%"
    anywhere.rules(small=(8, 'gpus="1/4", runtime=2', "probe meet=8")).run()
    seen = anywhere.seen()
    assert sorted(collections.Counter((job.node, *job.gpus) for job in seen).values()) == [4, 4]
    assert len({job.env["TMPDIR"] for job in seen}) == 8
    env = seen[0].env
    assert (env["SNAKEMAKE_GPU_FRACTION"], env["XLA_PYTHON_CLIENT_MEM_FRACTION"]) == ("0.25", "0.2250")
    assert (env["TF_FORCE_GPU_ALLOW_GROWTH"], env["CUPY_GPU_MEMORY_LIMIT"]) == ("true", "1%")


def test_a_whole_gpu_job_never_shares_and_rounded_fractions_are_caught(local):
    local.rules(
        whole=(1, "gpus=1", "probe meet=7"),
        literal=(2, "gpus=0.5" if SNAKEMAKE >= (9, 17) else "gpus='0.5'", "probe meet=7"),
        computed=(2, "gpus=lambda wildcards: 1 / 2", "probe meet=7"),
        flagged=(2, "gpus=1", "probe meet=7"),
    )
    output = local.run("--set-resources", "flagged:gpus=1/2")
    sharers = collections.Counter(job.gpus[0] for job in local.seen())
    assert sharers[local.seen("whole")[0].gpus[0]] == 1
    assert sorted(sharers.values()) == [1, 2, 2, 2]
    assert "Snakemake rounds gpus=0.5 to 0" in output


def test_fresh_steps_give_each_job_a_step(slurm):
    project = slurm().rules(work=(3, "gpus=1, runtime=2", "probe"))
    project.run("--gpu-fresh-steps", "--gpu-max-gpus", "1")
    assert len(allocations(project.seen())) == 1
    assert len({job.env["SNAKEMAKE_GPU_STEP"] for job in project.seen()}) == 3


@pytest.mark.parametrize(("flag", "value", "width"), [("--gpu-max-gpus", 3, 3), ("--gpu-max-allocations", 1, 4)])
def test_caps_bind_gpu_jobs_only_and_say_so(slurm, flag, value, width):
    project = slurm().rules(
        work=(2 * width, "gpus=1, runtime=2", f"probe meet={width} until=cpu-ran"),
        cpu=(1, "runtime=1", "probe && touch cpu-ran"),
    )
    output = project.run(flag, str(value))
    assert max_at_once(project.seen("work")) == width
    assert output.count(f"{flag} {value} is reached") == 1
    (cpu,) = project.seen("cpu")
    assert "TresPerNode" not in next(job for job in project.site.jobs() if job["JobId"] == cpu.allocation)


@pytest.mark.parametrize("flags", [("--jobs", "2"), ("--max-jobs-per-timespan", "2/1s")])
def test_a_limit_that_keeps_gpus_idle_is_named_once(local, flags):
    output = local.rules(work=(6, "gpus=1", "probe")).run(*flags)
    assert output.count("holds back GPU jobs") == 1
    assert f"[gpu] {flags[0]}" in output


def test_undeclared_time_and_memory_are_what_sbatch_would_give(slurm):
    partition = "PartitionName=gpu Nodes=ALL Default=YES MaxTime=600 DefaultTime=45 DefMemPerCPU=3000"
    project = slurm(partitions=[partition]).rules(work=(1, "gpus=1, cpus_per_gpu=2", "probe"))
    project.run()
    (job,) = project.site.jobs()
    assert job["TimeLimit"] == "00:45:00"
    assert job["NumCPUs"] == project.seen()[0].env["SLURM_CPUS_PER_TASK"] == "2"
    assert 6000 < int(job["MinMemoryNode"].removesuffix("M")) <= 6500


def test_a_job_whose_runtime_is_the_partitions_limit_runs_and_its_successor_follows(slurm):
    project = slurm().rules(
        first=(1, "gpus=1, runtime=1440", "probe"), then=(1, "gpus=1, runtime=1440", "probe", "first")
    )
    project.run()
    assert len(project.site.jobs()) == 1


def test_work_starts_on_single_free_gpus_of_a_busy_cluster(slurm):
    project = slurm().rules(work=(8, "gpus=1, runtime=2", "probe meet=2"))
    project.site.others = [project.site.occupy("-w", node, "--gres=gpu:3", "-t", "60") for node in ("n1", "n2")]
    project.run()
    assert {(job.node, *job.gpus) for job in project.seen()} == {("n1", "3"), ("n2", "3")}
