"""The fifth promise under real cgroups: memory, the blame for its lack, devices and signals."""

import re
import shlex
import shutil
import sys
import uuid
from pathlib import Path

import pytest

from snakemake_gpu_executor.sandbox.config import Node
from tests import gpu_stand_in
from tests.harness import ONE_NODE, PREEMPTIBLE, ROOT, allocations

TOLD = "killed for using more than its memory"


def with_hog(slurm, **settings):
    project = slurm(confine=True, nodes=[Node()], **settings)
    project.add_program("hog", f'exec {shlex.join([sys.executable, "-S", str(ROOT / "tests/hog.py")])} "$@"')
    return project


@pytest.fixture
def confined(slurm):
    return lambda: with_hog(slurm)


def causes(output):
    return dict(re.findall(r"\[gpu\] Error in job \d+, (\w+).*?\): (.*)", output))


@pytest.mark.since_snakemake(8, 29)
def test_of_the_jobs_on_one_gpu_only_the_greedy_one_fails_for_memory(confined):
    resources = 'gpus="1/5", mem_mb=300'
    loaders = "for i in 1 2 3 4 5 6 7 8; do hog 260 sleep 100 & done; wait"
    project = confined().rules(
        good=(2, resources, "hog 290 probe first=5 until=go"),
        bug=(1, resources, "probe first=5 until=go exit=7"),
        killed=(1, resources, "probe first=5 until=go; kill -9 $$"),
        greedy=(1, resources, f"probe first=5; {loaders}"),
    )
    run = project.start("--keep-going", "--gpu-max-gpus", "1")
    run.wait_for_text("Error in rule greedy")
    project.open_gate()
    found = causes(run.finish(ok=False))
    assert TOLD in found.pop("greedy")
    assert found == {"bug": "exit code 7.", "killed": "signal SIGKILL."}
    assert project.outputs() == ["good-0", "good-1"]
    assert len(allocations(project.seen()[:5])) == 1
    assert sorted(job.name for job in project.seen()[5:]) == ["bug-0", "killed-0"]


@pytest.mark.since_snakemake(8, 29)
def test_a_sharer_that_the_kernel_kills_within_its_memory_is_run_again(confined, cleanup):
    """Files in /dev/shm belong to no process, so their writer is not seen to exceed anything."""
    cleanup.callback((file := Path(f"/dev/shm/{uuid.uuid4()}")).unlink, missing_ok=True)
    # The kernel may kill the writer too, so only the first two starts wait for each other.
    holds_memory = "[ -e again ] || {{ touch again; exec hog 400 probe first=2 until=never; }}"
    project = confined().rules(
        good=(1, 'gpus="1/2", mem_mb=400', holds_memory),
        writer=(1, 'gpus="1/2", mem_mb=400', f"probe first=2; head -c 850M /dev/zero > {file}; rm {file}"),
    )
    assert "it was within its memory" in project.run("--gpu-max-gpus", "1")
    assert project.outputs() == ["good-0", "writer-0"]


def test_a_job_of_many_small_processes_fails_for_memory_and_the_next_is_not_blamed(confined):
    small = "for i in $(seq 20); do hog 30 sleep 5 & done; wait"
    output = (
        confined()
        .rules(
            small=(1, "gpus=1, mem_mb=200", small),
            tasks=(1, "tasks=2, mem_mb=200", "snakemake-gpu launch hog 600"),
            bug=(1, "gpus=1, mem_mb=200", "exit 7"),
        )
        .run("--keep-going", "--gpu-max-gpus", "1", "--prioritize", "out/small-0", ok=False)
    )
    assert {rule: TOLD in cause for rule, cause in causes(output).items()} == {
        "small": True,
        "tasks": True,
        "bug": False,
    }


def test_a_job_that_has_lost_a_process_for_memory_is_not_left_waiting_for_it(confined):
    waits = "sh -c 'hog 600; sleep 1000'"
    project = confined().rules(
        single=(1, "gpus=1, mem_mb=200", waits), tasks=(1, "tasks=2, mem_mb=100", f"snakemake-gpu launch {waits}")
    )
    found = causes(project.run("--keep-going", ok=False))
    assert {rule: TOLD in cause for rule, cause in found.items()} == {"single": True, "tasks": True}


def test_a_step_that_is_killed_whole_for_memory_is_known_by_the_words_of_srun(slurm):
    """`make test-guest` has the real thing, OOMKillStep, which the plugin turns off for its steps."""
    project = slurm().rules(work=(1, "gpus=1", "probe until=never"))
    words = "srun: error: n1: task 0: Out Of Memory"
    project.add_program("srun", f'{shutil.which("srun")} "$@" || echo "{words}" >&2')
    run = project.start()
    project.wait_for_probes(1)
    (worker,) = project.processes("agent.worker")
    assert worker.environ()["SLURM_OOM_KILL_STEP"] == "0"
    step = [worker, *worker.children(recursive=True)]
    for action in ("suspend", "kill"):
        for process in step:
            getattr(process, action)()
    assert TOLD in causes(run.finish(ok=False))["work"]


@pytest.mark.since_snakemake(8, 29)
def test_under_mps_a_job_over_its_memory_is_taken_off_the_gpu_before_it_is_killed(confined):
    grows = "until [ -e grow ]; do sleep 0.1; done; hog 500 sleep 100"
    project = gpu_stand_in.install(confined()).rules(
        good=(1, 'gpus="1/4", mem_mb=300', "probe until=go"),
        greedy=(
            1,
            'gpus="1/4", mem_mb=300',
            f"probe until=never & {grows}",
        ),
    )
    run = project.start("--gpu-mps", "--keep-going", "--gpu-max-gpus", "1")
    project.wait_for_probes(2)
    project.open_gate("grow")
    run.wait_for_text("Error in rule greedy")
    project.open_gate()
    assert TOLD in causes(run.finish(ok=False))["greedy"]
    terminated = [path.name for path in project.path.with_name("gpus").glob("terminated-*")]
    assert terminated == [f"terminated-{project.seen('greedy')[0].pid}"]


def test_the_command_of_a_job_with_tasks_reaches_neither_the_gpus_nor_the_memory_of_its_neighbour(confined):
    project = confined()
    look = f"meet=2 devices={project.site.sandbox.folder}"
    run = project.rules(
        good=(1, "gpus=1, mem_mb=1000", f"hog 980 probe {look} until=go"),
        multi=(1, "tasks=2, gpus_per_task=1, mem_mb=300", f"probe {look}; hog 900 && snakemake-gpu launch true"),
    ).start("--keep-going", *ONE_NODE)
    run.wait_for_text("Error in rule multi")
    project.open_gate()
    assert TOLD in causes(run.finish(ok=False))["multi"]
    assert sorted((job.name, len(job.gpus)) for job in project.seen()) == [("good-0", 1), ("multi-0", 0)]
    assert project.outputs() == ["good-0"]
    assert len(allocations(project.seen())) == 1


@pytest.mark.parametrize("resources", ["gpus=1", "tasks=2, gpus=1"])
def test_what_a_job_leaves_in_shared_memory_does_not_kill_the_next(confined, cleanup, resources):
    cleanup.callback((file := Path(f"/dev/shm/{uuid.uuid4()}")).unlink, missing_ok=True)
    project = confined().rules(
        first=(1, f"{resources}, mem_mb=500", f"snakemake-gpu launch fallocate -l 400M {file}"),
        second=(1, f"{resources}, mem_mb=500", "hog 450 probe", "first"),
    )
    assert "left 400 MB in /dev/shm" in project.run("--gpu-max-gpus", "1")
    assert len(project.seen()) == 1
    assert file.exists()


@pytest.mark.since_snakemake(8, 29)
def test_the_last_sharer_to_end_is_not_blamed_for_what_another_left_in_shared_memory(confined, cleanup):
    cleanup.callback((file := Path(f"/dev/shm/{uuid.uuid4()}")).unlink, missing_ok=True)
    project = confined().rules(
        writer=(1, 'gpus="1/2", mem_mb=500', f"probe first=2; fallocate -l 400M {file}"),
        tidy=(1, 'gpus="1/2", mem_mb=500', "probe first=2 until=go"),
        later=(1, 'gpus="1/2", mem_mb=500', "probe", "tidy"),
    )
    run = project.start("--gpu-max-gpus", "1")
    run.wait_for_text("1 of 4 steps")
    project.open_gate()
    assert "jobs had left 400 MB in /dev/shm by the time that a job of rule tidy ended" in run.finish()


def test_a_site_without_limits_lets_sharers_exceed_their_memory_as_it_does_plain_jobs(anywhere):
    anywhere.rules(large=(1, 'gpus="1/4", mem_mb=10', f"{sys.executable} {ROOT}/tests/hog.py 400 sleep 1.5")).run()
    assert anywhere.outputs() == ["large-0"]


@pytest.mark.parametrize("confine", [True, False], ids=["cgroups", "none"])
def test_preemption_reaches_every_task_once_and_each_has_time_to_save(slurm, confine):
    project = slurm(confine=confine, nodes=[Node(gpus=[("a100", 5)])], **PREEMPTIBLE)
    project.add_program(
        "train",
        """name=$1$SLURM_PROCID; [ -e up-$name ] && exit 0
        trap 'echo TERM >> heard-$name; saving=1' TERM; touch up-$name
        until [ $saving ]; do sleep 0.2 & wait; done
        for i in $(seq 10); do sleep 0.2 & wait; done; touch saved-$name; exit 1""",
    )
    run = project.rules(
        single=(1, "gpus=1", "train single"),
        launched=(1, "tasks=2, gpus_per_task=1", "snakemake-gpu launch train launched"),
        bare=(1, 'tasks=2, gpus_per_task=1, mpi="srun"', "srun train bare"),
    ).start("--gpu-gpus-per-node", "5", "--gpu-max-allocations", "1")
    run.wait_until(lambda: len(list(project.path.glob("up-*"))) == 5)
    project.site.preempt()
    run.finish()
    assert len(list(project.path.glob("saved-*"))) == 5
    assert [path.read_text() for path in project.path.glob("heard-*")] == ["TERM\n"] * 5
