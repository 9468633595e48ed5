"""Limits that a real Slurm enforces: read where sacctmgr answers, and inferred where it does not."""

import re

import pytest

from snakemake_gpu_executor.model.cluster import Size
from snakemake_gpu_executor.model.request import SubmitOptions
from snakemake_gpu_executor.sandbox.config import Cluster, Node
from snakemake_gpu_executor.schedulers.settings import SchedulerSettings
from snakemake_gpu_executor.schedulers.slurm.cli import SlurmCli
from tests.harness import allocations, assert_no_gpu_held_twice, max_at_once, wait_for

SHORT = "gpus=1, runtime=1"
DENY = "Flags=DenyOnLimit"


@pytest.fixture
def limited(slurm):
    """Yield a project under a QOS with those limits twice, each time with whether sacctmgr may read the limits."""

    def projects(limits, **cluster):
        project = slurm(qos=[f"tight {limits}"], **cluster)
        yield project, True
        project.forget()
        project.add_program("sacctmgr", "echo 'sacctmgr: error: Access/permission denied' >&2; exit 1")
        yield project, False

    return projects


def minutes(project):
    """Return the time limits of the allocations that ran jobs."""
    used = allocations(project.seen())
    limits = [job["TimeLimit"].split(":") for job in project.site.jobs() if job["JobId"] in used]
    return [60 * int(hour) + int(minute) for hour, minute, _ in limits]


def test_a_job_without_runtime_gets_the_time_of_its_qos(limited):
    for project, is_read in limited("MaxWall=90"):
        output = project.rules(work=(1, "gpus=1", "probe")).run()
        assert set(minutes(project)) == {90}
        assert ("will not run" in output) != is_read


def test_whole_node_jobs_of_hours_run_under_a_shorter_limit_than_the_partitions(limited):
    whole = [Cluster.partitions[0] + " OverSubscribe=EXCLUSIVE"]
    for project, _ in limited(f"MaxWall=4:00:00 {DENY}", partitions=whole):
        project.rules(**{f"r{time}": (2, f"gpus=4, runtime={time}", "probe") for time in (120, 150, 210)}).run()
        assert len(project.outputs()) == 6


def test_short_jobs_reuse_allocations_under_a_short_limit(limited):
    for project, _ in limited(f"MaxWall=5 {DENY}", nodes=[Node()]):
        project.rules(work=(12, SHORT, "probe first=4")).run()
        assert 1 < max(minutes(project)) <= 5
        assert len(minutes(project)) <= 3


def test_requests_fit_a_budget_in_gpu_minutes(limited):
    for project, is_read in limited("GrpTRESMins=gres/gpu=30"):
        at_once = 6 if is_read else 2  # If the budget is unknown, the first request may book more than its part.
        project.rules(work=(12, "gpus=1, runtime=5", f"probe first={at_once}")).run()
        assert max_at_once(project.seen()) >= at_once


@pytest.mark.parametrize(
    ("limits", "gpus"),
    [
        ("MaxJobsPerUser=2 MaxTRESPerJob=gres/gpu=3", 6),
        ("MaxTRESPerUser=gres/gpu=6", 6),
        ("MaxSubmitJobsPerUser=1", 4),
    ],
)
def test_all_the_gpus_that_are_allowed_work(limited, limits, gpus):
    for project, is_read in limited(limits):
        output = project.rules(work=(12, "gpus=1, runtime=10", f"probe first={gpus}")).run("--gpu-prefer", "time")
        assert max_at_once(project.seen()) == gpus
        assert_no_gpu_held_twice(project.seen())
        if is_read:
            assert not re.search("will not run|submit limit", output)


def test_memory_that_is_billed_is_not_padded_beyond_a_limit_on_billing(slurm):
    by_memory = [Cluster.partitions[0] + " TRESBillingWeights=Mem=0.01"]
    project = slurm(qos=["tight MaxTRESPerUser=billing=200"], partitions=by_memory)
    project.rules(work=(1, f"{SHORT}, mem_mb=20000", "probe")).run()
    assert [job["MinMemoryNode"] for job in project.site.jobs()] == ["20000M"]


def test_an_allocation_that_is_starting_is_kept_when_the_next_meets_the_cap(slurm):
    project = slurm(qos=["tight MaxTRESPerUser=gres/gpu=4"]).rules(work=(16, SHORT, "probe first=4"))
    project.add_program("sacctmgr", "exit 1")
    run = project.start("--gpu-setup", "until [ -e go ]; do sleep 0.1; done")
    run.wait_until(lambda: any(job["Reason"] == "QOSMaxGRESPerUser" for job in project.site.jobs()))
    run.wait_until(lambda: "QOSMaxGRESPerUser" in project.journal().folder.journal.read_text())
    project.open_gate()
    run.finish()
    assert allocations(project.seen()) == {project.site.jobs()[0]["JobId"]}


def test_an_idle_allocation_makes_way_for_the_runs_own_cpu_job(slurm):
    project = slurm(qos=["one MaxJobsPerUser=1"]).rules(
        first=(1, SHORT, "probe"),
        cpu=(1, "cpus_per_task=8, runtime=1", "probe", "first"),
        last=(1, SHORT, "probe", "cpu"),
    )
    project.run("--gpu-idle-timeout", "3600")
    assert len(project.outputs()) == 3


def test_jobs_with_tasks_move_on_when_an_allocation_has_no_steps_left(slurm):
    project = slurm(conf=["MaxStepCount=4"], nodes=[Node(gpus=[("a100", 2)])])
    project.rules(once=(5, "tasks=2, gpus=2, runtime=1, gpu_reruns=0", "snakemake-gpu launch probe")).run()
    assert len(project.seen()) == 10
    # The agent cannot count these steps, and does not see what srun says.
    project.rules(own=(2, 'tasks=2, gpus=2, runtime=1, mpi="srun"', "for _ in 1 2 3; do srun -n2 true 2>&-; done"))
    assert "is at the step limit" in project.run("--gpu-max-allocations", "1")


def test_limits_of_the_partition_and_the_accounts_count_and_a_job_that_breaks_one_is_told(slurm):
    partitions = [
        "PartitionName=quick Nodes=ALL Default=YES QOS=quick",
        "PartitionName=large Nodes=ALL QOS=large AllowAccounts=lab",
    ]
    qos = ["normal", "quick MaxTRESPerUser=gres/gpu=1", "large MinTRESPerJob=gres/gpu=2"]
    project = slurm(qos=qos, partitions=partitions)
    project.site.sandbox.administer("modify", "account", "lab", "set", "GrpTRES=cpu=6", "GrpTRESMins=gres/gpu=900")
    found = project.tool("doctor")
    assert "in quick: 1 GPU at once, 6 CPUs at once, 900 GPU-minutes left." in found
    assert "Set by QOS quick: 1 GPU at once." in found
    project.rules(
        wide=(1, "gpus=2, runtime=1", "probe"),
        over=(1, 'gpus=2, runtime=1, slurm_partition="quick"', "probe"),
        under=(1, 'gpus=1, runtime=1, slurm_partition="large"', "probe"),
    )
    output = project.run("--keep-going", ok=False)
    assert "QOSMaxGRESPerUser, since you may have 1 GPU at once" in output
    assert "below the minimum of its QOS" in output
    assert "Asking for" not in output
    assert "Using large for rule " in output


def test_limits_do_not_hold_once_a_filter_has_chosen_another_qos(slurm):
    project = slurm(
        qos=["first MaxSubmitJobsPerUser=1 MaxTRESPerUser=gres/gpu=1", "real"], submit_filter="job.qos = 'real'"
    )
    project.rules(work=(3, "gpus=1, gpu_pack=0", "probe meet=3")).run()
    assert max_at_once(project.seen()) == 3


def test_the_cap_on_cpus_holds_for_gpu_and_cpu_jobs_together(slurm):
    project = slurm().rules(
        gpu=(4, f"{SHORT}, cpus_per_task=2", "probe first=3 hold=0.3"),
        cpu=(4, "cpus_per_task=2, runtime=1", "probe hold=0.3"),
    )
    assert "--gpu-max-cpus 6 is reached" in project.run("--gpu-max-cpus", "6")
    assert max_at_once(project.seen()) == 3
    assert "--gpu-max-cpus" in project.run("--gpu-max-cpus", "1", "--forceall", ok=False).partition("cannot run")[2]


def test_an_account_and_a_qos_in_capitals_find_their_partition_and_their_limits(slurm):
    partition = f"{Cluster.partitions[0]} AllowQos=high AllowAccounts=lab"
    project = slurm(qos=["normal", f"high MaxTRESPerJob=gres/gpu=2 {DENY}"], partitions=[partition])
    output = project.rules(work=(4, f'{SHORT}, qos="HIGH", slurm_account="LAB"', "probe meet=4")).run()
    assert "will not run" not in output
    assert [job["QOS"] for job in project.site.jobs()] == ["high"] * 2


def test_usage_and_limit_factors_are_read_as_slurm_applies_them(slurm, monkeypatch):
    budget = "GrpTRESMins=gres/gpu=10"
    project = slurm(
        qos=[
            f"free {budget} UsageFactor=0 Flags=UsageFactorSafe",
            f"each {budget} UsageFactor=0",
            f"dear {budget} UsageFactor=2 Flags=UsageFactorSafe",
            "twice LimitFactor=2",
        ]
    )
    project.site.sandbox.administer("modify", "account", "lab", "set", "GrpTRES=gres/gpu=2")
    monkeypatch.setenv("SLURM_CONF", project.environment["SLURM_CONF"])
    client = SlurmCli(SchedulerSettings())

    def outcome(qos, gpus, minutes):
        """Return whether the plugin expects such a job to start, and whether Slurm starts it."""
        (partition,) = client.partitions(SubmitOptions(qos=qos))
        size = Size(gpus, 1, 100)
        is_expected = partition.limits.hold(size, 60 * minutes) and gpus <= partition.limits.user[0]
        job = project.site.occupy(f"--qos={qos}", f"--gres=gpu:{gpus}", f"--time={minutes}")
        state = wait_for(lambda: re.search("RUNNING|Grp", project.site.run("squeue", "-hj", job, "-o", "%T %r")))
        project.site.cancel(job)
        wait_for(lambda: not project.site.live())
        return is_expected, state[0] == "RUNNING"

    starting = [("free", 1, 60), ("each", 1, 10), ("dear", 1, 5), ("twice", 4, 5)]
    pending = [("each", 1, 11), ("dear", 1, 6), ("free", 3, 1)]
    assert [outcome(*job) for job in starting] == [(True, True)] * len(starting)
    assert [outcome(*job) for job in pending] == [(False, False)] * len(pending)
