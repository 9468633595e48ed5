"""A job's id is its own, and the scheduler's commands answer for the job that has it."""

import collections
import json
import re
import shlex
import shutil

import pytest

from snakemake_gpu_executor.sandbox.config import Node
from tests.harness import ONE_NODE, allocations, wait_for

TWO_NODES = ("--gpu-nodes", "2", *ONE_NODE)
# The rules call programs, so that their own text does not name the id.
MY_ID = "echo ${SLURM_JOB_ID:-$LSB_JOBID}"
CHECKPOINTING = """
    folder=checkpoints/$1/$(my-id); mkdir -p $folder
    [ -e $folder/last ] || echo $2 > $folder/last
    cat $folder/last
"""


def with_programs(project, **programs):
    for name, script in {"my_id": MY_ID, "checkpointing": CHECKPOINTING, **programs}.items():
        project.add_program(name.replace("_", "-"), script)
    return project


def starts(project):
    return collections.Counter(job.name for job in project.seen())


def in_allocation(project, *flags):
    """Runs Snakemake as a batch job that holds four GPUs."""
    command = shlex.join(project.command("--gpu-current-allocation", *flags))
    if project.site.name == "slurm":
        options = ("--gres=gpu:4", "--cpus-per-task=8", "--time=30", "--output=snakemake.log")
        return project.spawn(["sbatch", "--wait", *options, "--wrap", command]).finish()
    options = ("-n", "8", "-R", "span[hosts=1]", "-gpu", "num=4", "-W", "30", "-o", project.path / "snakemake.log")
    project.spawn(["bsub", *options, command]).finish()
    wait_for(lambda: not project.site.live())
    assert project.site.jobs()[0]["stat"] == "DONE", (project.path / "snakemake.log").read_text()
    return None


def test_checkpoints_under_the_id_stay_apart_in_one_allocation_and_in_the_next_run(on_cluster):
    project = with_programs(on_cluster).write("import os\nos.system('checkpointing module ' + os.environ['I'])", "m.py")
    project.rules(
        program=(4, "gpus=1, runtime=5", "probe && checkpointing program {wildcards.i}$TEST_RUN > {output}"),
        module=(4, "gpus=1, runtime=5", "probe && I={wildcards.i}$TEST_RUN python -m m > {output}"),
    )
    for run in "ab":
        project.environment["TEST_RUN"] = run
        output = project.start("--forceall", "--gpu-linger", "10m", *ONE_NODE).finish()
        assert project.contents() == {f"{rule}-{i}": f"{i}{run}" for rule in ("module", "program") for i in range(4)}
        assert "real job id" not in output
    assert allocations(project.seen()) == {str(job_id) for job_id in project.site.live()}
    assert len(project.site.live()) == 1
    ids = {int(job.job_id) for job in project.seen()}
    assert len(ids) == 16
    assert all(2**26 < job_id < 2**31 for job_id in ids)
    for job in project.seen():
        assert {job.env[name] for name in job.env if re.fullmatch("(SLURM|LSB)_JOB_?ID", name)} == {job.job_id}


def test_ids_are_own_inside_the_current_allocation(on_cluster):
    project = with_programs(on_cluster)
    project.rules(
        hidden=(4, "gpus=1", "probe && checkpointing hidden {wildcards.i} > {output}"),
        visible=(2, "gpus=1", "probe && echo ${{SLURM_JOB_ID:-$LSB_JOBID}} > {output}"),
    )
    in_allocation(project)
    assert list(project.contents("hidden").values()) == ["0", "1", "2", "3"]
    assert len({job.job_id for job in project.seen()} - allocations(project.seen())) == 6


def test_tasks_have_their_jobs_id_however_they_are_started(on_cluster):
    launchers = {
        "slurm": {
            "plain": "srun",
            "clean": f"srun --export=PATH,PROBE_ROOT --task-prolog={on_cluster.bin}/prolog",
            "named": "srun --jobid=$(my-id) -n 2",
        },
        "lsf": {"host": "blaunch n2", "every_slot": "blaunch -no-shell"},
    }[on_cluster.site.name] | {"ours": "snakemake-gpu launch"}
    project = with_programs(on_cluster, prolog="echo export TEST_PROLOG=$SLURM_JOB_ID")
    resources = 'nodes=2, tasks=2, gpus_per_task=1, mpi="srun"'
    project.rules(**{name: (2, resources, f"my-id > {{output}}; {how} probe") for name, how in launchers.items()})
    project.run(*TWO_NODES)
    assert len(allocations(project.seen())) == 1
    assert {(task.name, task.job_id) for task in project.seen()} == set(project.contents().items())
    assert len(set(project.contents().values())) == 2 * len(launchers)
    assert all(task.env["TEST_PROLOG"] == task.job_id for task in project.seen("clean"))


def test_srun_names_its_files_after_the_jobs_id_and_leaves_the_programs_arguments(slurm):
    project = with_programs(slurm())
    command = "my-id > {output}; srun -o task-%j.log echo -o %j --jobid $(my-id)"
    project.rules(one=(2, "gpus=1", command), real=(2, 'gpus=1, mpi="srun"', command)).run(*ONE_NODE)
    logs = {path.name: path.read_text().strip() for path in project.path.glob("task-*.log")}
    assert logs == {f"task-{job_id}.log": f"-o %j --jobid {job_id}" for job_id in project.contents().values()}
    assert len(logs) == 4


def test_a_launcher_that_needs_the_real_id_gets_an_allocation_of_its_own(slurm):
    project = slurm().rules(by_path=(2, "gpus=1, runtime=2", f"{shutil.which('srun')} probe"))
    project.run(*ONE_NODE)
    assert [len(job.gpus) for job in project.seen()] == [1, 1]
    assert len({job.job_id for job in project.seen()} & allocations(project.seen())) == 2


@pytest.mark.parametrize("resources", ["gpus=1", 'gpus="1/2"', "gpus=1, gpu_pack=0"], ids=["whole", "part", "alone"])
def test_a_job_that_cancels_itself_ends_alone_and_fails_once(on_cluster, resources):
    cancel = {"slurm": "scancel", "lsf": "bkill"}[on_cluster.site.name]
    quitter = f"trap 'touch saved; exit 0' TERM; [ $1 != 0 ] || {{ {cancel} $(my-id); touch went-on; }}"
    project = with_programs(on_cluster, quitter=quitter)
    command = "probe first=4 && quitter {wildcards.i} && until [ -e go ]; do sleep 0.1; done"
    flags = () if "gpu_pack" in resources else ONE_NODE
    run = project.rules(work=(4, resources, command)).start("--keep-going", *flags)
    run.wait_until(lambda: "it cancelled itself" in run.output or len(project.seen()) > 4)
    project.open_gate()
    assert re.findall(r"Error in job.*: (.*)", run.finish(ok=False)) == ["it cancelled itself, through its own job id."]
    # A sharer may have given up because its part was too small, so it runs once more alone.
    own_starts = 2 if "1/2" in resources else 1
    assert starts(project) == {"work-0": own_starts, "work-1": 1, "work-2": 1, "work-3": 1}
    assert project.outputs() == ["work-1", "work-2", "work-3"]
    assert [(project.path / name).exists() for name in ("saved", "went-on")] == [True, False]


def test_a_signal_by_id_reaches_that_job_alone(on_cluster):
    send = {"slurm": "scancel --signal=USR1 -f", "lsf": "bkill -s USR1"}[on_cluster.site.name]
    listener = f"""
        trap 'touch got-$1' USR1; probe listener meet=2
        [ $1 != 0 ] || {send} $(my-id)
        until [ -e got-0 ]; do sleep 0.1; done
    """
    with_programs(on_cluster, listener=listener).rules(work=(2, "gpus=1", "listener {wildcards.i}")).run(*ONE_NODE)
    assert [path.name for path in on_cluster.path.glob("got-*")] == ["got-0"]


def test_jobs_that_lose_a_cancelled_allocation_together_are_not_packed_again(on_cluster):
    run = on_cluster.rules(work=(3, "gpus=1, runtime=5", "probe until=go")).start("--gpu-gpus-per-node", "4")
    (first,) = allocations(on_cluster.wait_for_probes(3))
    on_cluster.site.cancel(first)
    on_cluster.wait_for_probes(4)
    on_cluster.open_gate()
    run.finish()
    assert len(on_cluster.seen()) == 6
    assert len(allocations(on_cluster.seen()) - {first}) == 3


def seconds(clock):
    return sum(int(field) * 60**power for power, field in enumerate(reversed(clock.split(":"))))


TIME_LEFT = """
    id=$SLURM_JOB_ID
    echo "end $(($SLURM_JOB_END_TIME - $(date +%s)))"
    echo "end $(($(SLURM_TIME_FORMAT=%s squeue -h -j $id -o %e) - $(date +%s)))"
    echo "end $(($(date -d $(scontrol show job $id | grep -oP 'EndTime=\\K\\S+') +%s) - $(date +%s)))"
    echo "clock $(squeue -h -j $id -o %L)"
    echo "clock $(squeue -hj$id -O TimeLeft)"
    echo "clock $(squeue --noheader --me --format='%i %L' | grep "^$id " | cut -d' ' -f2)"
    echo "clock $(SQUEUE_FORMAT=%.12l squeue -h --jobs=$id)"
    echo "clock $(squeue -lj $id | tail -n 1 | awk '{print $7}')"
    echo "clock $(scontrol -u $(id -u) -o show jobid=$id | grep -oP 'TimeLimit=\\K\\S+')"
"""


@pytest.mark.parametrize(
    ("resources", "launcher"),
    [("", ""), (", gpu_pack=0", ""), (', mpi="srun"', "srun"), (", tasks=2", "snakemake-gpu launch")],
    ids=["packed", "alone", "srun", "launch"],
)
def test_slurm_never_promises_more_time_than_the_job_gets(slurm, resources, launcher):
    project = with_programs(slurm(), time_left=TIME_LEFT)
    project.rules(work=(1, f"gpus=1, runtime=2{resources}", f"{launcher} time-left >> {{output}}")).run()
    answers = [line.split() for line in project.contents()["work-0"].splitlines()]
    assert len(answers) % 9 == 0
    assert [answer for answer in answers if len(answer) != 2 or not 20 < seconds(answer[1]) <= 120] == []


def test_lsf_never_promises_more_time_than_the_job_gets(lsf):
    asking = """
        bjobs -noheader -o "jobid time_left delimiter='|'" $LSB_JOBID
        bjobs -o time_left -json $LSB_JOBID > answer.json
    """
    project = with_programs(lsf(), asking=asking).rules(work=(1, "gpus=1, runtime=5", "probe; asking > {output}"))
    project.run("--gpu-walltime", "2h")
    assert re.fullmatch(rf"{project.seen()[0].job_id}\|0:[34] L", project.contents()["work-0"])
    assert json.loads((project.path / "answer.json").read_text())["RECORDS"][0]["TIME_LEFT"] in ("0:3 L", "0:4 L")


def test_bjobs_itself_refuses_a_missing_format(lsf):
    asking = """
        bjobs $LSB_JOBID -o -noheader 2>&1 || echo refused
        bjobs $SNAKEMAKE_GPU_ALLOCATION_ID -o -noheader 2>&1 || echo refused
    """
    project = with_programs(lsf(), asking=asking).rules(work=(1, "gpus=1, runtime=5", "asking > {output}"))
    project.run()
    through_wrapper, direct, rest = project.contents()["work-0"].split("refused")
    assert (through_wrapper.strip(), rest) == (direct.strip(), "")


def test_slurms_queries_show_the_jobs_own_id_and_nodes(slurm):
    asking = """
        id=$SLURM_JOB_ID
        squeue -h -j $id -o '%i %T %D %N %C'
        squeue -j $id | awk 'NR == 2 {print $1, $5, $7, $8}'
        squeue -j $id -o %all | awk -F'|' 'NR == 1 {for (i = NF; i; i--) if ($i == "JOBID") c = i} END {print $c}'
        scontrol show job $id | grep -oP '(?<!\\S)(JobId|NodeList|NumNodes)=\\K\\S+' | xargs
        until sacct -nXj $id | grep -q RUNNING; do sleep 0.2; done
        sacct -nPX -j $id -o JobID,Timelimit,NodeList
        sacct -j $id -o JobID,State,NNodes | awk 'NR == 3 {print $1, $2, $3}'
        sstat -nP -j $id -o JobID
        squeue -h -j $SNAKEMAKE_GPU_ALLOCATION_ID -o '%i %D'
    """
    project = with_programs(slurm(accounting=True, conf=["JobAcctGatherType=jobacct_gather/linux"]), asking=asking)
    project.rules(work=(1, "gpus=1, runtime=7", "probe; asking > {output}")).run(*TWO_NODES)
    (job,) = project.seen()
    step = json.loads(job.env["SNAKEMAKE_GPU_SHARE"])["ids"]["step"].partition(".")[2]
    assert project.contents()["work-0"].splitlines() == [
        f"{job.job_id} RUNNING 1 {job.node} 1",
        f"{job.job_id} R 1 {job.node}",
        job.job_id,
        f"{job.job_id} {job.node} 1",
        f"{job.job_id}|00:07:00|{job.node}",
        f"{job.job_id} RUNNING 1",
        f"{job.job_id}.{step}",
        f"{job.allocation} 2",
    ]


def test_a_job_cannot_shorten_the_allocation_that_it_shares(slurm):
    updating = "scontrol update JobId=$(my-id) Comment=epoch-3 && ! scontrol update JobId=$(my-id) TimeLimit=1"
    project = with_programs(slurm(), updating=updating).rules(work=(1, "gpus=1", "updating 2> {output}"))
    project.run()
    assert "gpu_pack=0" in project.contents()["work-0"]
    (allocation,) = project.site.jobs()
    assert (allocation["Comment"], allocation["TimeLimit"]) == ("epoch-3", "1-00:00:00")


def test_a_failure_whose_log_has_the_id_names_the_way_out(on_cluster):
    project = with_programs(on_cluster, staging="cd /lscratch/$(my-id)")
    output = project.rules(site=(1, "gpus=1", "staging"), other=(1, "gpus=1", "false")).run("--keep-going", ok=False)
    (hint,) = [line for line in output.splitlines() if "gpu_pack=0" in line]
    assert ", site (i=0)" in hint


def test_a_submitted_job_starts_as_from_a_plain_job(slurm):
    project = with_programs(slurm(nodes=[Node()]), child="probe child && srun probe step")
    project.environment["TEST_USERS"] = "kept"
    submit = "TEST_RULES=kept sbatch --wait --mem-per-cpu=100 -o child.log $(which child)"
    project.rules(drive=(1, "runtime=3", f"probe && {submit}")).run()
    (parent,), (child,), _ = map(project.seen, ("drive", "child", "step"))
    assert child.job_id == child.allocation != parent.allocation
    ours = "SNAKEMAKE_GPU|MASTER|PET|JAX|.*VISIBLE_DEVICES|SLURM_STEP_NUM|SLURM_MEM_PER_NODE"
    assert [name for name in child.env if re.match(ours, name)] == []
    assert (child.env["TMPDIR"], child.env["TEST_USERS"], child.env["TEST_RULES"]) == (str(project.tmp), "kept", "kept")


def test_a_job_that_a_task_submits_to_lsf_starts_as_from_a_plain_job(lsf):
    submit = "MASTER_PORT=7 bsub $(which probe) child"
    project = with_programs(lsf(), submit=f'[ "$RANK" != 0 ] || {submit}')
    project.rules(drive=(1, "tasks=2, gpus=2", "snakemake-gpu launch submit")).start().finish()
    (child,) = wait_for(lambda: project.seen("child"))
    assert [name for name in child.env if re.match("SNAKEMAKE_GPU|PET|JAX|.*VISIBLE_DEVICES|.*RANK", name)] == []
    assert (child.env["TMPDIR"], child.env["MASTER_PORT"]) == (str(project.tmp), "7")


def test_a_submitted_job_waits_for_its_submitter_and_not_for_the_allocation(slurm):
    follow_up = """
        for kind in afterok afternotok; do
            sbatch -Q --mem=100 --dependency=$kind:$SLURM_JOB_ID -o /dev/null --wrap "probe $kind-$1"
        done
        printf '%s\\n' '#!/bin/sh' "#SBATCH -d afterany:$SLURM_JOB_ID" "probe afterany-$1" | sbatch --mem=100
    """
    project = with_programs(slurm(), follow_up=follow_up)
    project.rules(
        submits=(2, "gpus=1", "probe meet=3 && follow-up {wildcards.i} && probe hold=1 && [ {wildcards.i} = 0 ]"),
        stays=(1, "gpus=1", "probe meet=3 until=go"),
    )
    run = project.start("--keep-going", *ONE_NODE)
    children = project.wait_for_probes(4, "after")
    wait_for(lambda: len(project.site.live()) == 1)
    project.open_gate()
    run.finish(ok=False)
    assert sorted(child.name for child in project.seen("after")) == [
        "afterany-0",
        "afterany-1",
        "afternotok-1",
        "afterok-0",
    ]
    ended = {job.name[-1]: job.end for job in project.seen("submits")}
    assert all(ended[child.name[-1]] < child.start for child in children)


def test_on_lsf_an_mpi_launcher_gets_the_real_id(lsf):
    project = with_programs(lsf(), mpirun='exec "$@"').rules(mpi=(2, 'gpus=1, mpi="mpirun"', "{resources.mpi} probe"))
    project.run(*ONE_NODE)
    assert len({job.job_id for job in project.seen()} & allocations(project.seen())) == 2


def test_a_step_number_does_not_reach_a_neighbours_step(slurm):
    stopping = "! scancel $(my-id).0 && ! scontrol update StepId=$(my-id).0 TimeLimit=1 && touch go"
    project = with_programs(slurm(), stopping=stopping)
    project.rules(
        stays=(1, "gpus=1", "probe meet=2 until=go"), stops=(1, 'gpus=1, mpi="srun"', "probe meet=2; stopping")
    )
    project.run(*ONE_NODE)
    assert starts(project) == {"stays-0": 1, "stops-0": 1}


def test_squeues_json_has_the_jobs_id_and_end(slurm):
    project = with_programs(slurm(), asking="squeue --json -j $SLURM_JOB_ID")
    if project.spawn(["squeue", "--json"]).process.wait():
        pytest.skip("this Slurm has no plugin for JSON")
    project.rules(work=(1, "gpus=1, runtime=2", "probe; asking > {output}")).run()
    (job,), (shown,) = project.seen(), json.loads(project.contents()["work-0"])["jobs"]
    end = shown["end_time"]["number"] if isinstance(shown["end_time"], dict) else shown["end_time"]
    assert (str(shown["job_id"]), str(end)) == (job.job_id, job.env["SLURM_JOB_END_TIME"])
