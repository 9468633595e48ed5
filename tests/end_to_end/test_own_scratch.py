"""A job's scratch folders are its own, on every node and for as long as it runs."""

import getpass
import os
import shlex
import sys
from pathlib import Path

import pytest

from tests.end_to_end.test_own_id import TWO_NODES, in_allocation
from tests.harness import ONE_NODE, allocations

NAMES = ("SLURM_TMPDIR", "TMPDIR", "LOCAL", "JOBFS", "WORKSPACE", "UNMADE")
PROLOG = """#!/bin/bash
id=${SLURM_JOB_ID:-$LSB_JOBID}; here=$(dirname "$0"); node=$here/nodes/${SLURMD_NODENAME:-$STAND_IN_HOST}
give() { mkdir -p $2; echo "export $1=$2"; }
give SLURM_TMPDIR $node/user.$id.0
give TMPDIR $node/tmp/job_$id
give LOCAL $node/local/$id/
give JOBFS $node/jobfs/$id; [ -e $node/jobfs/$id/README ] || echo quota > $node/jobfs/$id/README
give WORKSPACE $node/$(echo $id | md5sum | tr 0-9 g-p | cut -c1-8)
give REFERENCE $here/reference
give WORK $here/work/$(id -un)
echo "export UNMADE=$node/unmade/$id"
"""
# It stages its argument to each folder unless something is there, and prints what it then finds.
STAGE = f"""
    [ "${{RANK:-${{SLURM_LOCALID:-0}}}}" = 0 ] || exit 0
    for name in {" ".join(NAMES)}; do
        folder=${{!name}}; mkdir -p $folder
        [ -e $folder/data ] || echo $1 > $folder/data; cat $folder/data
    done
"""


@pytest.fixture(params=[pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("slurm", "lsf")])
def with_scratch(request, tmp_path):
    """A project on a site that makes folders for each of its jobs, and also exports one that all of them share."""
    (tmp_path / "site/reference").mkdir(parents=True)
    (tmp_path / "site/reference/genome").write_text("ACGT\n")
    (prolog := tmp_path / "site/prolog").write_text(PROLOG)
    prolog.chmod(0o755)
    settings = {"slurm": {"conf": [f"TaskProlog={prolog}"]}, "lsf": {"starter": str(prolog)}}[request.param]
    project = request.getfixturevalue(request.param)(**settings)
    project.add_program("stage", STAGE)
    return project


def found(project):
    return {name: set(text.split()) for name, text in project.contents().items()}


def left_on_nodes(project):
    return [
        path for path in (project.path.parent / "site/nodes").rglob("*") if path.is_file() and path.name != "README"
    ]


def test_jobs_and_their_tasks_have_their_own_under_any_name(with_scratch):
    project = with_scratch
    theirs = {"slurm": "srun -n 2 --export=PATH", "lsf": "blaunch $SNAKEMAKE_GPU_NODE"}[project.site.name]
    launchers = {"one": "", "ours": "snakemake-gpu launch", "theirs": theirs}
    resources = {"one": "gpus=1", "ours": "gpus=1, tasks=2", "theirs": 'gpus=1, tasks=2, mpi="srun"'}
    stage = "probe; {} stage {}-{{wildcards.i}} > {{output}}; stage wrong >> {{output}}"
    project.rules(**{name: (2, resources[name], stage.format(how, name)) for name, how in launchers.items()})
    project.run(*ONE_NODE)
    assert found(project) == {name: {name} for name in project.outputs()}
    assert len(project.outputs()) == 6
    assert len(allocations(project.seen())) == 1
    assert left_on_nodes(project) == []


def test_the_next_run_finds_nothing_in_a_lingering_allocation(with_scratch):
    project = with_scratch.rules(work=(1, "gpus=1, runtime=5", "probe; stage $TEST_RUN > {output}"))
    for run in ("first", "second"):
        project.environment["TEST_RUN"] = run
        project.start("--forceall", "--gpu-linger", "10m").finish()
        assert found(project) == {"work-0": {run}}
        assert left_on_nodes(project) == []
    assert len(allocations(project.seen())) == 1


def test_jobs_in_the_current_allocation_have_their_own(with_scratch):
    in_allocation(with_scratch.rules(work=(4, "gpus=1", "stage work-{wildcards.i} > {output}")))
    assert found(with_scratch) == {f"work-{i}": {f"work-{i}"} for i in range(4)}


def test_shared_folders_and_what_was_staged_for_all_jobs_stay_in_sight(with_scratch):
    project = with_scratch
    setup = "echo staged > $JOBFS/input; export RESULTS=$PWD/results; mkdir $RESULTS"
    use = "cat $REFERENCE/genome $JOBFS/README $JOBFS/input > {output}; touch $REFERENCE/index $RESULTS/{wildcards.i}"
    in_task = "mkdir own; OWN=$PWD/own snakemake-gpu launch sh -c 'touch $OWN/$RANK'"
    project.rules(work=(2, "gpus=1", use), tasks=(1, "tasks=2", in_task)).run(
        "--gpu-setup", setup + " || true", *ONE_NODE
    )
    assert [text.split() for text in project.contents("work").values()] == [["ACGT", "quota", "staged"]] * 2
    assert (project.path.parent / "site/reference/index").exists()
    assert sorted(os.listdir(project.path / "results")) == sorted(os.listdir(project.path / "own")) == ["0", "1"]


@pytest.mark.parametrize("pack", [1, 0], ids=["packed", "alone"])
def test_on_a_further_node_it_lasts_until_the_job_ends(with_scratch, pack):
    project = with_scratch
    # On each node, one task has long ended when the other reads.
    early = """
        if [ $LOCAL_RANK = 1 ]; then echo $PPID > task-$NODE_RANK; exit; fi
        echo data > $SLURM_TMPDIR/file; echo data > $TMPDIR/other
        until [ -s task-$NODE_RANK ] && ! kill -0 $(cat task-$NODE_RANK) 2>/dev/null; do sleep 0.1; done
    """
    project.add_program("early", early)
    project.add_program("later", "cat $SLURM_TMPDIR/file $TMPDIR/other")
    command = "snakemake-gpu launch early; snakemake-gpu launch later >> {output}"
    project.rules(work=(1, f"nodes=2, tasks=4, gpus_per_task=1, gpu_pack={pack}", command)).run(*TWO_NODES)
    assert project.contents()["work-0"].split() == ["data"] * 8
    assert [path.name for path in left_on_nodes(project)] == ([] if pack else ["file"] * 2)


def test_a_socket_path_that_just_fits_alone_fits_here(anywhere):
    """A path may have 107 bytes."""
    (tmpdir := Path("/tmp") / f"tests-{os.getpid()}-".ljust(55, "x")).mkdir()
    anywhere.environment["TMPDIR"] = str(tmpdir)
    bind = f"import os, socket; socket.socket(socket.AF_UNIX).bind(os.environ['TMPDIR'] + '/' + 's' * {106 - 60})"
    anywhere.add_program("listen", f"{shlex.join([sys.executable, '-c', bind])} && find $TMPDIR -type s | wc -l")
    try:
        anywhere.rules(work=(2, "gpus=1", "probe meet=2 && listen > {output}")).run(*ONE_NODE)
    finally:
        tmpdir.rmdir()
    assert anywhere.contents() == {"work-0": "1", "work-1": "1"}
    assert {os.path.dirname(job.tmpdir) for job in anywhere.seen()} == {str(tmpdir)}
    assert not any(os.path.lexists(os.path.dirname(job.env["TMPDIR"])) for job in anywhere.seen())


def test_a_compile_cache_is_where_a_plain_job_would_find_it(anywhere):
    """`make test-frameworks` shows that PyTorch looks there."""
    anywhere.add_program("where", f"echo ${{TORCHINDUCTOR_CACHE_DIR:-$TMPDIR/torchinductor_{getpass.getuser()}}}")
    anywhere.rules(work=(2, "gpus=1", "where > {output}")).run()
    assert set(anywhere.contents().values()) == {f"{anywhere.tmp}/torchinductor_{getpass.getuser()}"}
    anywhere.environment["TORCHINDUCTOR_CACHE_DIR"] = "/users/own"
    anywhere.run("--forceall")
    assert set(anywhere.contents().values()) == {"/users/own"}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can mount a /dev/shm for each job, as a site does")
def test_where_the_site_mounts_one_for_each_job_no_job_finds_a_predecessors_fixed_path(lsf):
    project = lsf()
    project.add_program("contained", 'mount -t tmpfs tmpfs /dev/shm && CONTAINED=1 exec bash "$1"')
    setup = '[ "$CONTAINED" ] || exec unshare --mount contained "$0"'
    stage = "probe; [ -e /dev/shm/data ] || echo {wildcards.i} > /dev/shm/data; cat /dev/shm/data > {output}"
    project.rules(tidy=(2, "gpus=1, runtime=2", "probe"), work=(2, "gpus=1, runtime=2", stage, "tidy"))
    output = project.run("--gpu-setup", setup, "--gpu-max-gpus", "1", "--gpu-walltime", "1h", "--prioritize", "tidy")
    assert project.contents("work") == {"work-0": "0", "work-1": "1"}
    assert len(allocations(project.seen())) == 2
    assert "left /dev/shm/data" in output


def test_a_folder_that_an_option_exports_is_the_users(slurm):
    project = slurm()
    extra = f'slurm_extra="--export=ALL,RESULTS={project.path}/results"'
    (project.path / "results").mkdir()
    in_task = "mkdir own; srun --export=ALL,OWN=$PWD/own sh -c 'touch $OWN/task'"
    project.rules(work=(1, extra, "touch $RESULTS/job"), tasks=(1, 'mpi="srun"', in_task)).run()
    assert [os.listdir(project.path / name) for name in ("results", "own")] == [["job"], ["task"]]


def test_nothing_is_lost_in_a_lasting_folder_that_the_site_makes_for_a_users_first_job(with_scratch):
    project, work = with_scratch, with_scratch.path.parent / "site/work" / getpass.getuser()
    assert "$WORK seems to be scratch" in project.rules(first=(1, "gpus=1", "touch $WORK/first")).run()
    assert len(list(work.glob("*/first"))) == 1
    project.rules(later=(1, "gpus=1", "touch $WORK/later")).run()
    assert (work / "later").exists()


def test_a_tasks_tmpdir_shows_nothing_of_the_folder_around_it(on_cluster):
    on_cluster.environment["TMPDIR"] = "/tmp"
    command = "ALIAS=$TMPDIR snakemake-gpu launch sh -c 'find $ALIAS -type l' > {output}"
    on_cluster.rules(work=(1, "nodes=2, tasks=2", command)).run(*TWO_NODES)
    assert on_cluster.contents() == {"work-0": ""}


def test_a_results_folder_that_a_batch_script_names_after_the_id_stays_whole(slurm):
    project = slurm().write("""
        import os
        rule work:
            output: os.environ["RESULTS"] + "/model"
            shell: "touch $RESULTS/model"
    """)
    command = shlex.join(project.command("--gpu-current-allocation"))
    script = f"export RESULTS=$PWD/results/$SLURM_JOB_ID; mkdir -p $RESULTS; {command}"
    project.spawn(["sbatch", "--wait", "--wrap", script]).finish()
    assert len(list(project.path.glob("results/*/model"))) == 1
