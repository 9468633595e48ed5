"""Devices and memory under cgroup v2. `make test-guest` runs these in a guest that has it."""

import subprocess
from pathlib import Path

import pytest

from snakemake_gpu_executor.sandbox import cgroups
from tests.end_to_end import test_alone_confined as under_v1
from tests.end_to_end.test_alone_confined import TOLD, causes, with_hog
from tests.harness import ONE_NODE, assert_no_gpu_held_twice

pytestmark = pytest.mark.guest


@pytest.fixture(params=[[], ["TaskPluginParam=OOMKillStep"]], ids=["default", "OOMKillStep"])
def confined(request, slurm):
    assert cgroups.is_v2()
    return lambda: with_hog(slurm, conf=request.param)


def test_two_sandboxes_confine_devices_side_by_side_and_leave_no_cgroup(slurm):
    project = slurm(confine=True)
    look = f"devices={project.site.sandbox.folder}"
    before = set(Path("/sys/fs/cgroup").iterdir())
    count_gpus = "for gpu in $(dirname $SLURM_CONF)/n1-gpu*; do cat $gpu 2>&1; done | grep -c 'No such device'"
    other = ["snakemake-gpu", "sandbox", "--confine", "--", "srun", "-w", "n1", "--gres=gpu:3", "sh", "-c", count_gpus]
    assert subprocess.check_output(other, text=True) == "3\n"
    assert set(Path("/sys/fs/cgroup").iterdir()) == before

    project.rules(
        one=(2, "gpus=1", f"probe meet=4 {look}"),
        two=(1, "gpus=2", f"probe meet=4 {look}"),
        none=(1, "", f"probe meet=4 {look}"),
    ).run(*ONE_NODE)
    seen = project.seen()
    assert {job.name: len(job.gpus) for job in seen} == {"one-0": 1, "one-1": 1, "two-0": 2, "none-0": 0}
    assert_no_gpu_held_twice(seen)


def test_of_the_jobs_with_whole_gpus_only_the_greedy_ones_fail_for_memory(confined):
    project = confined().rules(
        good=(1, "gpus=1, mem_mb=300", "hog 290 probe until=go"),
        greedy=(1, "gpus=1, mem_mb=300", "hog 900"),
        tasks=(1, "tasks=2, gpus=1, mem_mb=300", "snakemake-gpu launch hog 900"),
        bug=(1, "gpus=1, mem_mb=300", "exit 7"),
    )
    run = project.start("--keep-going", *ONE_NODE)
    for rule in ("greedy", "tasks", "bug"):
        run.wait_for_text(f"Error in rule {rule}")
    project.open_gate()
    found = causes(run.finish(ok=False))
    assert {rule: TOLD in cause for rule, cause in found.items()} == {"greedy": True, "tasks": True, "bug": False}
    assert project.outputs() == ["good-0"]
    assert len(project.seen()) == 1


def test_of_the_jobs_on_one_gpu_only_the_greedy_one_fails_for_memory(confined):
    under_v1.test_of_the_jobs_on_one_gpu_only_the_greedy_one_fails_for_memory(confined)


def test_a_sharer_that_the_kernel_kills_within_its_memory_is_run_again(confined, cleanup):
    under_v1.test_a_sharer_that_the_kernel_kills_within_its_memory_is_run_again(confined, cleanup)
