"""Submit filters on a real Slurm. Their messages give no hint, so the form has to be found by dry runs."""

import json
import shutil

import pytest

from snakemake_gpu_executor.sandbox.config import Cluster, Node
from tests.harness import allocations, assert_no_gpu_held_twice, max_at_once, needs_pyslurm

# Lua expressions about the job that the filter is given.
BY_NODE = "job.min_mem_per_node"
ANY_MEMORY = "job.min_mem_per_node or job.min_mem_per_cpu"
GRES = "string.find(job.tres_per_node or '', 'gpu')"
GPUS = "(job.tres_per_node or '') .. (job.tres_per_job or '')"
UNTYPED = f"string.find({GPUS}, 'gpu') and not string.find({GPUS}, 'a100')"
TIMED = "job.time_limit ~= slurm.NO_VAL"

WORK = (2, "gpus=1, cpus_per_task=3, mem_mb=2000, runtime=1", "probe meet=2")


def refusing(*conditions, message="Not like that, try again."):
    """Return a Lua filter that refuses a job for which any of the conditions holds."""
    return f"if ({') or ('.join(conditions)}) then slurm.log_user('{message}'); return slurm.ERROR end"


def record_sbatch(project):
    """Log the calls of sbatch. Return a function that gives those since it was last called."""
    log = project.path / "calls"
    project.add_program("sbatch", f'echo "$@" >> {log}; exec {shutil.which("sbatch")} "$@"')

    def calls():
        lines = log.read_text().splitlines()
        log.write_text("")
        return lines

    return calls


def forbid_in_steps(project, pattern):
    """Make srun refuse arguments that match the pattern, as a site's cli_filter would."""
    project.add_program("srun", f'[[ " $* " =~ {pattern} ]] && exit 1; exec {shutil.which("srun")} "$@"')


@pytest.mark.parametrize(
    ("conditions", "in_steps", "said"),
    [
        ([BY_NODE], "--mem=", "--mem-per-cpu"),
        ([ANY_MEMORY], "--mem", "no memory option"),
        ([GRES], "--gres", "--gpus"),
        ([UNTYPED], "--gres=gpu:[0-9]", "a GPU model"),
        ([TIMED], "--time", "no --time"),
        (["job.partition"], "--partition", "no --partition"),
        ([BY_NODE, GRES, UNTYPED], "(--mem=|--gres|--gpus=[1-9])", "--mem-per-cpu, --gpus, a GPU model"),
    ],
    ids=["memory by node", "any memory", "gres", "no model", "time", "partition", "three at once"],
)
def test_a_form_is_found_in_a_few_tries_said_once_and_remembered(slurm, conditions, in_steps, said):
    project = slurm(submit_filter=refusing(*conditions)).rules(work=WORK)
    calls = record_sbatch(project)
    forbid_in_steps(project, in_steps)
    assert project.run().count(f"This site wants requests with {said};") == 1
    assert len(calls()) <= 13
    assert (max_at_once(project.seen()), len(project.site.jobs())) == (2, 1)
    assert_no_gpu_held_twice(project.seen())
    plan = json.loads(project.tool("plan", "--json", "--forceall").splitlines()[-1])
    assert project.spawn([*plan["allocations"][0]["command"][:-1], "--test-only", "--wrap=true"]).finish()


@needs_pyslurm
@pytest.mark.parametrize(
    "conditions", [[BY_NODE, GRES, UNTYPED], [ANY_MEMORY], [TIMED], ["job.partition"]], ids=" ".join
)
def test_the_form_holds_through_pyslurm(slurm, conditions):
    project = slurm(submit_filter=refusing(*conditions)).rules(work=WORK)
    calls = record_sbatch(project)
    project.run("--gpu-client", "api")
    assert (max_at_once(project.seen()), len(project.site.jobs())) == (2, 1)
    assert all("--test-only" in call or call == "--version" for call in calls())


def test_the_form_holds_for_tasks_on_several_nodes_and_for_another_workflow(slurm):
    project = slurm(submit_filter=refusing(BY_NODE, GRES))
    project.rules(
        wide=(1, "tasks=2, gpus=6, mem_mb=1000", "snakemake-gpu launch probe"),
        mpi=(1, 'tasks=2, gpus=2, mpi="srun"', "srun -n2 probe", "wide"),
    )
    calls = record_sbatch(project)
    forbid_in_steps(project, "(--mem=|--gres)")
    project.run()
    assert sorted((task.node, len(task.gpus)) for task in project.seen("wide")) == [("n1", 3), ("n2", 3)]
    assert [len(task.gpus) for task in project.seen("mpi")] == [2, 2]
    calls()
    project.run("--directory", "elsewhere", "out/wide-0")
    assert len(calls()) == 1


def test_where_no_memory_may_be_asked_for_a_job_gets_it_with_cpus(slurm):
    project = slurm(submit_filter=refusing(ANY_MEMORY), confine=True, nodes=[Node()], conf=["DefMemPerCPU=200"])
    fill = "python -c \"b'x' * 500 * 2**20\""
    project.rules(hungry=(2, "gpus=1, mem_mb=800, runtime=1", f"probe meet=2 && {fill}"))
    for _ in ("learned", "remembered"):
        assert "Memory comes with CPUs here, 200 MB with each" in project.run("--forceall")
    assert {job.env["SLURM_CPUS_PER_TASK"] for job in project.seen()} == {"4"}


def test_jobs_do_not_share_a_default_that_each_would_get_alone(slurm):
    message = "Too many jobs ask for memory."
    project = slurm(
        submit_filter=refusing(ANY_MEMORY, message=message), partitions=[f"{Cluster.partitions[0]} DefMemPerNode=5000"]
    )
    project.rules(work=(2, "gpus=1, mem_mb=3000, runtime=1", "probe meet=2")).run()
    assert len(allocations(project.seen())) == 2


def test_a_form_is_found_while_the_queue_is_full_and_whatever_error_the_filter_returns(slurm):
    full = "if job.script:find('wrap') then slurm.log_user('QOSMaxSubmitJobPerUserLimit')"
    wrong = f"if {GRES} then slurm.log_user('No.'); return 2029 end"  # Slurm's code for an invalid feature
    project = slurm(submit_filter=f"{wrong}\n{full}; return slurm.ERROR end")  # for every dry run
    assert "wants requests with --gpus;" in project.rules(work=(1, "gpus=1", "probe")).run()


def test_a_declared_model_goes_unsaid_only_where_there_is_no_other(slurm):
    project = slurm(
        submit_filter=refusing(f"string.find({GPUS}, '100')"),
        nodes=[Node(), Node(gpus=[("v100", 4)])],
        partitions=["PartitionName=one Nodes=n1", "PartitionName=both Nodes=ALL"],
    )
    project.rules(work=(1, 'gpu_model="a100", slurm_partition="one"', "probe")).run()
    run = project.rules(work=(2, 'gpu_model="v100", slurm_partition="both"', "probe")).start()
    run.wait_for_text("[Tried for one job, in every combination: --mem or --mem-per-cpu or no memory option; --gres or")
    assert len(project.site.jobs()) == 1


def test_a_setting_pins_a_choice_and_a_refusal_shows_the_sites_words_and_what_was_tried(slurm):
    refusal = f"if {BY_NODE} then slurm.log_user('See the wiki.'); return 2044 end"  # Slurm's code for bad memory
    project = slurm(submit_filter=refusal).rules(work=(1, "gpus=1", "probe"))
    calls = record_sbatch(project)
    project.run("--gpu-slurm-memory", " MEM-PER-CPU", "--gpu-slurm-gpus", "gpus", "--gpu-slurm-time", "none")
    (call,) = calls()
    assert "--mem-per-cpu=" in call
    assert "--gpus=1" in call
    assert "--time" not in call
    output = project.run("--forceall", "--gpu-slurm-memory", "mem", ok=False)
    (error,) = (line for line in output.splitlines() if "cannot run" in line)
    assert all(words in error for words in ("See the wiki.", "--gres or --gpus", "set them: --gpu-slurm-memory"))


def test_a_limit_on_memory_is_not_got_round_by_leaving_memory_out(slurm):
    project = slurm(submit_filter="if (job.min_mem_per_node or 0) > 5000 then return 2044 end")
    output = project.rules(work=(1, "gpus=1, mem_mb=9000", "probe")).run(ok=False)
    assert "9000 MB" in output
    assert "This site wants" not in output
    assert project.site.jobs() == []


def test_a_filters_own_limits_on_width_and_time_are_found(slurm):
    too_wide = "tonumber(string.match(job.tres_per_node, '(%d+)$')) > 3"
    project = slurm(submit_filter=refusing(too_wide, "job.time_limit > 5"))
    project.rules(work=(24, "gpus=1, runtime=1", "probe first=6")).run()
    assert max(int(job["TresPerNode"][-1]) for job in project.site.jobs()) in (2, 3)
    assert len(allocations(project.seen())) <= 8


def test_a_missing_account_in_the_guise_of_a_full_queue_is_named_and_doctor_finds_it(slurm):
    refusal = refusing("job.account == nil", message="AssocMaxSubmitJobLimit")
    project = slurm(submit_filter=refusal + "\n" + refusing(BY_NODE), qos=["two MaxJobsPerUser=2 MaxWall=60"])
    project.rules(work=(2, "gpus=1", "probe"))
    assert "Set slurm_account to one of lab" in project.run(ok=False)
    output = project.tool("doctor")
    assert "Your limits in gpu: 1 h for each job, 2 running jobs." in output
    assert "--gpu-slurm-memory mem-per-cpu" in output
    project.write(output.partition("config.yaml:")[2], "suggested/config.yaml")
    project.snakemake("--profile", "suggested").finish()
    assert len(project.outputs()) == 2
