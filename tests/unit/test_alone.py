"""The parts of the promise that a job gives the result it would give alone, which need no cluster."""

import math

import pytest

from snakemake_gpu_executor.agent.memory import MemoryCgroup
from snakemake_gpu_executor.schedulers import job_ids
from snakemake_gpu_executor.schedulers.job_ids import private
from snakemake_gpu_executor.schedulers.slurm.inside.submitting import remaining
from tests.unit.test_resources import parse


@pytest.mark.parametrize(
    ("backend", "resources", "is_packed"),
    [
        ("slurm", {"slurm_extra": "--exclusive"}, False),
        ("slurm", {"slurm_extra": "'--exclusiv'"}, False),
        ("slurm", {"slurm_extra": "--exclusive=user"}, True),
        ("slurm", {"slurm_extra": "--exclusive", "gpu_pack": 1}, True),
        ("slurm", {"slurm_extra": "--licenses=tool", "gpu_pack": 1}, False),
        ("lsf", {"lsf_extra": "-x"}, False),
        ("lsf", {"lsf_extra": "-x", "gpu_pack": "yes"}, True),
    ],
)
def test_gpu_pack_overrules_a_wish_to_be_alone_but_not_a_licence(backend, resources, is_packed):
    assert parse(backend, gpus=1, **resources).pack is is_packed


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("$WHO@site", "ada@site"),
        ('"${WHO} x"', "ada x"),
        ("'$WHO'", "$WHO"),
        (r"\$WHO", "$WHO"),
        ("$NOT_SET", "$NOT_SET"),
        ("$(id)", "$(id)"),
    ],
)
def test_variables_in_raw_options_are_expanded_as_by_a_shell(monkeypatch, typed, meant):
    monkeypatch.setenv("WHO", "ada")
    assert parse(slurm_extra=f"--comment={typed}").options.extra == (f"--comment={meant}",)


@pytest.mark.parametrize(
    ("folder", "own"),
    [
        ("/scratch/$SLURM_JOB_ID", "/scratch/4711/own"),
        ("/scratch/${SLURM_JOBID}/tmp", "/scratch/job/tmp/own"),
        ("/scratch/job.4711", "/scratch/job.4711/own"),
        ("/scratch/47110", "/scratch/47110"),
        ("/scratch/4711/own", "/scratch/4711/own"),
        ("/tmp/g4711abcd", "/tmp/g4711abcd"),
        ("/scratch/4711/g5123abcd/inner", "/scratch/4711/g5123abcd/inner"),
        ("/scratch/$SLURM_JOB_SLUID", "/scratch/4711/own"),
        ("/scratch/job.1234567890", "/scratch/job.4711/own"),
        ("", ""),
    ],
)
def test_a_folder_named_after_the_id_is_divided_once(folder, own):
    environ = dict.fromkeys(("SLURM_JOB_ID", "SLURM_JOB_SLUID"), "1234567890")
    environ |= {"SNAKEMAKE_GPU_ALLOCATION_ID": "4711", "SNAKEMAKE_GPU_JOB_ID": "own"}
    assert private(folder, environ) == own


def test_a_cgroup_of_version_2_has_the_lowest_limit_above_it(tmp_path):
    task = tmp_path / "job_7/step_0/task_0"
    task.mkdir(parents=True)
    (tmp_path / "membership").write_text("0::/job_7/step_0/task_0\n")
    for folder, limit in zip((task, *task.parents), ("max", 1000, 4000), strict=False):
        (folder / "memory.max").write_text(f"{limit}\n")
    (task / "memory.events").write_text("max 9\noom 3\noom_kill 2\noom_group_kill 1\n")
    (task / "memory.stat").write_text("anon 300\nfile 500\nshmem 40\nanon_thp 200\nshmem_thp 20\ninactive_anon 7\n")
    cgroup = MemoryCgroup(tmp_path / "membership", tmp_path)
    assert (cgroup.limit(), cgroup.kills(), cgroup.held(), cgroup.shared()) == (1000, 2, 340, 40)


def test_without_cgroups_there_is_no_limit(tmp_path):
    cgroup = MemoryCgroup(tmp_path / "missing", tmp_path)
    assert (cgroup.limit(), cgroup.kills(), cgroup.held()) == (math.inf, 0, 0)


@pytest.mark.parametrize(
    ("dependency", "after_success", "after_failure"),
    [
        ("afterok:77", "", None),
        ("afternotok:77", None, ""),
        ("77", "", ""),
        ("after:77+5", "", ""),
        ("afterok:12:77,singleton", "afterok:12,singleton", None),
        ("afterok:77?afterany:12", "", "afterany:12"),
        ("afterok:770,afterany:77", "afterok:770", "afterok:770"),
    ],
)
def test_what_a_submitted_job_still_waits_for_when_its_submitter_ends(dependency, after_success, after_failure):
    assert remaining(dependency, "77", True) == after_success
    assert remaining(dependency, "77", False) == after_failure


def test_no_id_repeats_in_a_run_and_runs_begin_far_apart():
    numbers = [job_ids.number(f"20260101-000000-{run:04x}", start) for run in range(20) for start in range(5000)]
    assert len(set(numbers)) == len(numbers)
    assert all(job_ids.FOLDER_NAME.fullmatch(job_ids.folder_name(number)) for number in (min(numbers), 2**31 - 1))
