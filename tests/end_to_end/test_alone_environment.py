"""The fifth promise: a job finds the environment of a plain job of its shape."""

import fnmatch
import re
import shlex
import shutil
import sys

import pytest

from tests.harness import ONE_NODE, ROOT, allocations, assert_no_gpu_held_twice

TWO_NODES = ("--gpu-nodes", "2", *ONE_NODE)


def documented_differences(*headings):
    """The variables in the first column of those sections' tables."""
    sections = dict(re.findall(r"^## (.*)\n((?:(?!## ).*\n)*)", (ROOT / "docs/environment.md").read_text(), re.M))
    cells = re.findall(r"^\| ([^|]*)\|", "".join(sections[heading] for heading in headings), re.M)
    return re.findall(r"`([A-Z_*]+)`", " ".join(cells))


@pytest.mark.parametrize(
    ("resources", "options", "section"),
    [
        ("gpus=2, cpus_per_task=3, mem_mb=600", "--gpus=2 --ntasks=1 --cpus-per-task=3 --mem=600", "For every job"),
        (
            'gres="gpu:2", nodes=2, tasks_per_node=2, cpus_per_task=3, mem_mb=600, mpi="srun"',
            "--gres=gpu:2 --nodes=2 --ntasks-per-node=2 --cpus-per-task=3 --mem=600",
            "With several tasks",
        ),
    ],
    ids=["one task", "four tasks"],
)
def test_every_difference_from_plain_sbatch_is_in_the_manual(slurm, resources, options, section):
    project = slurm().rules(shows=(1, resources, "env -0 > environment"))

    def seen():
        return dict(entry.partition("=")[::2] for entry in (project.path / "environment").read_text().split("\0"))

    project.run(*TWO_NODES)
    ours = seen()
    snakemake = shlex.join([sys.executable, "-m", "snakemake", "--cores", "1", "--forceall"])
    project.spawn(["sbatch", "--wait", "-o", "/dev/null", *options.split(), "--wrap", snakemake]).finish()
    plain = seen()
    assert plain["SLURM_JOB_ID"] != ours["SLURM_JOB_ID"]
    listed = [*documented_differences("What the plugin adds", "For every job", section), "OLDPWD", "SHLVL", "_"]
    names = (name for name in {*ours, *plain} if ours.get(name) != plain.get(name))
    bare = {re.sub("^(APPTAINER|SINGULARITY)ENV_", "", name): (plain.get(name), ours.get(name)) for name in names}
    assert {name: pair for name, pair in bare.items() if not any(fnmatch.fnmatch(name, one) for one in listed)} == {}


def test_task_counts_are_those_of_a_plain_job_inside_and_outside_the_launcher(slurm):
    project = slurm().rules(
        counted=(1, 'tasks=2, gpus_per_task=1, mpi="srun"', 'srun -n "$SLURM_NTASKS" probe meet=8'),
        bare=(1, 'nodes=1, tasks_per_node=2, gres="gpu:2", mpi="srun"', "{resources.mpi} probe meet=8"),
        wide=(1, 'nodes=2, tasks_per_node=2, gres="gpu:1", mpi="srun"', "srun -n 1 true && srun probe meet=8"),
    )
    project.run(*TWO_NODES)
    assert sorted((task.name, task.env["SLURM_NTASKS"], task.env["SLURM_PROCID"]) for task in project.seen()) == [
        (f"{name}-0", str(size), str(rank))
        for name, size in (("bare", 2), ("counted", 2), ("wide", 4))
        for rank in range(size)
    ]
    assert {task.env["SLURM_NTASKS_PER_NODE"] for task in project.seen("bare") + project.seen("wide")} == {"2"}
    assert len({task.node for task in project.seen("wide")}) == 2
    assert_no_gpu_held_twice(project.seen())


def test_lsf_slots_are_the_jobs_and_not_the_allocations(lsf):
    project = lsf().rules(three=(2, "gpus=1, cpus_per_task=3", "probe meet=2 && cp $LSB_DJOB_HOSTFILE hosts"))
    project.run(*ONE_NODE)
    assert len(allocations(project.seen())) == 1
    for job in project.seen():
        assert (job.env["LSB_DJOB_NUMPROC"], job.env["LSB_MCPU_HOSTS"]) == ("3", f"{job.node} 3")
        assert (project.path / "hosts").read_text().split() == job.env["LSB_HOSTS"].split() == [job.node] * 3


@pytest.mark.parametrize("confine", [False, True], ids=["open", "confined"])
def test_srun_in_a_rule_with_one_task_runs_in_its_share(slurm, confine):
    project = slurm(confine=confine)
    where = f"meet=5 devices={project.site.sandbox.folder}" if confine else "meet=5"
    project.add_program("job-id", "echo $SLURM_JOB_ID")
    project.add_program("hidden", 'exec srun -K1 --export=ALL,TEST_GIVEN=yes -- "$@"')
    project.rules(
        bare=(1, "gpus=1", f"srun probe {where}"),
        options=(1, "gpus=1", f"srun -n1 -N 1 --gres gpu:1 --cpu-bind=none -u --no-kill -X probe {where}"),
        attached=(1, "gpus=1", f"srun -un1 --jobid=$(job-id) probe {where}"),
        shared=(2, 'gpus="1/2"', f"hidden probe {where}"),
    ).run(*ONE_NODE)
    assert len(allocations(project.seen())) == 1
    assert [len(job.gpus) for job in project.seen()] == [1] * 5
    assert len({gpu for job in project.seen() for gpu in job.gpus}) == 4
    assert {job.env["TEST_GIVEN"] for job in project.seen("shared")} == {"yes"}


def test_an_srun_that_cannot_run_in_the_share_fails_and_does_not_hang(slurm):
    output = (
        slurm()
        .rules(more=(1, "gpus=1", "srun -n 2 true"), by_path=(1, 'gpus="1/2"', f"{shutil.which('srun')} true"))
        .run("--keep-going", "--gpu-max-gpus", "1", ok=False)
    )
    assert 'give the rule the resource mpi="srun"' in output
    assert "needs a step of its own" in output


def test_libraries_get_the_tasks_cpus_unless_the_rule_names_threads(anywhere):
    anywhere.rules(
        per_gpu=(1, "gpus=2, cpus_per_gpu=2", "probe"),
        per_task=(1, "gpus=1, cpus_per_task=6", "probe"),
        tasks=(1, "tasks=2, gpus=2, cpus_per_gpu=3", "snakemake-gpu launch probe"),
        named=(1, "gpus=1, cpus_per_task=6", "probe"),
        silent=(1, "gpus=1", "probe"),
    ).run("--set-threads", "named=1", "--cores", "16")
    counts = {job.name[:-2]: (job.env["OMP_NUM_THREADS"], job.env["MKL_NUM_THREADS"]) for job in anywhere.seen()}
    expected = {"per_gpu": "4", "per_task": "6", "tasks": "3", "named": "1", "silent": "1"}
    assert counts == {name: (count, count) for name, count in expected.items()}


def test_a_script_with_several_tasks_starts_them_or_is_refused_beforehand(anywhere):
    anywhere.write("""
        rule all:
            input: "refused", "launched"
        rule once:
            output: touch("refused")
            resources: tasks=2, gpus=2
            script: "once.py"
        rule launches:
            output: touch("launched")
            resources: tasks=2, gpus=2
            script: "launches.py"
    """)
    anywhere.write("import os\nos.system('probe once')", "once.py")
    anywhere.write("import os\nos.system('snakemake-gpu launch probe task')", "launches.py")
    assert "Rule once cannot run. It has several tasks or mpi, but Snakemake" in anywhere.run("--keep-going", ok=False)
    assert [(task.name, len(task.gpus)) for task in anywhere.seen()] == [("task", 2)] * 2


def test_the_variables_that_frameworks_read(anywhere):
    """`make test-frameworks` shows that the frameworks do read them so."""
    anywhere.environment["MASTER_PORT"] = "29500"
    anywhere.rules(
        single=(2, "gpus=1", "probe meet=4"), pair=(1, "tasks=2, gpus=2", "snakemake-gpu launch probe meet=4")
    ).run(*ONE_NODE)
    assert len({job.env["MASTER_PORT"] for job in anywhere.seen()} - {"29500"}) == 3
    for job in anywhere.seen():
        port = job.env["MASTER_PORT"]
        assert (job.env["PET_RDZV_ENDPOINT"], job.env["JAX_COORDINATOR_PORT"]) == (f"127.0.0.1:{port}", port)
        assert job.env.get("SLURM_JOB_NAME") == ("interactive" if anywhere.site.name == "slurm" else None)
    assert not any("LOCAL_RANK" in job.env for job in anywhere.seen("single"))  # Lightning would not start its ranks
    names = ("RANK", "NODE_RANK", "PET_NODE_RANK", "PET_NNODES", "JAX_LOCAL_DEVICE_IDS")
    assert sorted("".join(task.env[name] for name in names) for task in anywhere.seen("pair")) == ["00020", "10121"]
    for task in anywhere.seen("pair") if anywhere.site.name == "slurm" else ():
        assert [task.env[f"SLURM_{name}"] for name in ("PROCID", "NTASKS", "NTASKS_PER_NODE")] == [
            task.env["RANK"],
            *"22",
        ]


def test_a_job_cannot_requeue_the_allocation_that_it_shares(slurm):
    project = slurm()
    project.add_program("framework", "scontrol show job $SLURM_JOB_ID && ! scontrol requeue $SLURM_JOB_ID 2> refusal")
    project.rules(train=(1, 'tasks=2, mpi="srun"', "srun framework")).run()
    assert "the allocation is shared" in (project.path / "refusal").read_text()
