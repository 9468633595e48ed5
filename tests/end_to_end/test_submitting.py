"""`snakemake-gpu submit` runs Snakemake in batch jobs, each of which goes on where the last has stopped."""

import contextlib
import json
import re

import psutil
import pytest

from snakemake_gpu_executor.sandbox.config import Node
from snakemake_gpu_executor.store import invocation
from snakemake_gpu_executor.store.batch_log import BatchLog
from tests.harness import allocations, max_at_once, wait_for

ONE_MINUTE = ("--gpu-submit-resources", "runtime=1")
LONG = "gpus=4, runtime=60"


def submit(project, *flags, ok=True):
    return project.tool("submit", "--jobs", "100", *project.site.flags, *flags, ok=ok)


def batch_log(project):
    return BatchLog(project.journal().folder)


def outcome(project):
    found = wait_for(lambda: batch_log(project).outcome, "the workflow's end")
    wait_for(lambda: not project.site.live(), "an empty queue")
    return found


def wait_for_session(project, count):
    log = project.journal().folder.snakemake_log
    wait_for(lambda: log.read_text().count("Resuming run") >= count, "the next Snakemake")


def batch_processes(project, module):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            words = process.cmdline()
            if words[3:4] == [f"snakemake_gpu_executor.{module}"] and str(project.path) in words[4]:
                found.append(process)
    return found


def lose_batch_job(project):
    """The program goes first, as it would with its node, so that it does not see its Snakemake end."""
    for process in [
        *batch_processes(project, "controller.batch_job"),
        *batch_processes(project, "plugin.in_batch_job"),
    ]:
        with contextlib.suppress(psutil.Error):
            process.kill()


def started_once(project, count):
    names = [job.name for job in project.seen()]
    return len(names) == len(set(names)) == count


@pytest.mark.long_wait
def test_a_workflow_outlasts_two_time_limits_and_no_job_restarts_or_loses_its_place(on_cluster):
    project = on_cluster.rules(
        work=(3, f"{LONG}, gpu_pack=0", "probe until=go"), last=(3, "runtime=5", "probe", "work")
    )
    project.environment["TEST_VALUE"] = "two 'lines'\n$(x)"
    assert "You can log off" in submit(project, *ONE_MINUTE)
    wait_for(lambda: len(project.seen()) == 2 and len(project.journal().unended()) == 3, "a third request")
    requested = {allocation.name for allocation in project.journal().unended()}
    wait_for_session(project, 3)  # That is two minutes after the first batch job's start.
    assert {allocation.name for allocation in project.journal().allocations.values()} == requested
    assert project.tool("status").startswith("0 of 6 jobs done, 2 running, 4 waiting.")
    project.open_gate()
    assert outcome(project).message == "The workflow has succeeded, with 6 of 6 jobs done."
    assert started_once(project, 6)
    assert {job.env["TEST_VALUE"] for job in project.seen()} == {"two 'lines'\n$(x)"}
    assert not any("SNAKEMAKE_GPU_SUBMITTED_ENVIRONMENT" in job.env for job in project.seen())
    assert project.tool("logs").count("The next batch job has started") >= 3


@pytest.mark.long_wait
def test_and_if_slurm_ends_each_batch_job_at_its_limit_since_the_next_has_no_room_beside_it(slurm):
    project = slurm(
        nodes=[Node([], cpus=2), Node()],
        partitions=["PartitionName=cpu Nodes=n1 Default=YES MaxTime=1", "PartitionName=gpu Nodes=n2 MaxTime=600"],
    ).rules(work=(2, LONG, "while [ ! -e go ]; do sleep 1; done"))
    assert "for 60 s in cpu" in submit(project)
    wait_for_session(project, 1)
    wait_for_session(project, 2)
    project.open_gate()
    assert outcome(project).state == "succeeded"
    assert [job["JobState"] for job in project.site.jobs() if "-main" in job["JobName"]][:2] == ["TIMEOUT"] * 2
    assert [len(job.starts) for job in project.journal().jobs.values() if job.starts] == [1, 1]


@pytest.mark.long_wait
def test_a_local_job_is_not_interrupted_for_a_successor_that_has_started(slurm):
    project = slurm().rules(near=(1, "", "probe until=go"), work=(1, "gpus=1", "probe until=then", "near"))
    project.write("localrules: near\n" + (project.path / "Snakefile").read_text())
    submit(project, "--gpu-submit-resources", "runtime=2")
    wait_for(lambda: 3 in batch_log(project).queued, "the successor's own successor")
    assert project.journal().session == 2
    project.open_gate()
    wait_for_session(project, 1)
    project.open_gate("then")
    assert outcome(project).state == "succeeded"
    assert started_once(project, 2)


def test_after_a_lost_batch_job_the_next_goes_on_without_what_the_site_set_for_the_last(slurm, tmp_path):
    prolog = tmp_path / "prolog"
    prolog.write_text('#!/bin/bash\ncase $SLURM_JOB_NAME in *-main*) echo "export TEST_SITE=batch";; esac\n')
    prolog.chmod(0o755)
    mailer = tmp_path / "mailer"
    mailer.write_text(f'#!/bin/bash\necho "$@" >> {tmp_path}/mail\n')
    mailer.chmod(0o755)
    project = slurm(conf=[f"TaskProlog={prolog}", f"MailProg={mailer}"])
    project.rules(work=(1, LONG, "probe until=go"), last=(1, "runtime=5", "probe", "work"))
    submit(project, "--gpu-submit-mail", " me@example.org ")
    wait_for(project.seen)
    assert "Another run in this directory has locked" in submit(project, "--rerun-incomplete", ok=False)
    (program,) = batch_processes(project, "controller.batch_job")
    assert program.environ()["TEST_SITE"] == "batch"
    lose_batch_job(project)
    wait_for_session(project, 1)
    project.open_gate()
    assert outcome(project).state == "succeeded"
    assert started_once(project, 2)
    assert not any("TEST_SITE" in job.env for job in project.seen())
    (mail,) = wait_for(lambda: (tmp_path / "mail").exists() and (tmp_path / "mail").read_text().splitlines())
    assert re.search(r"-work-succeeded Ended.* me@example.org$", mail)


def test_the_signal_of_a_time_limit_costs_no_place_in_the_queue_and_the_last_successor_never_starts(slurm):
    project = slurm().rules(work=(3, f"{LONG}, gpu_pack=0", "probe until=go"))
    submit(project)
    wait_for(lambda: len(project.seen()) == 2 and len(project.journal().unended()) == 3, "a third request")
    wait_for(lambda: all(allocation.job_id for allocation in project.journal().unended()), "its job id")
    (snakemake,) = batch_processes(project, "plugin.in_batch_job")
    snakemake.terminate()
    wait_for_session(project, 1)
    project.open_gate()
    assert outcome(project).state == "succeeded"
    assert started_once(project, 3)
    assert len(project.journal().allocations) == 3
    states = [job["JobState"] for job in project.site.jobs() if "-main" in job["JobName"]]
    assert states == ["COMPLETED", "COMPLETED", "CANCELLED"]


def test_a_failure_ends_it_and_the_commands_show_why(on_cluster):
    project = on_cluster.rules(work=(1, "gpus=1", "echo out-of-luck; probe exit=1"))
    submit(project, "--gpu-submit-mail", "me@example.org")
    assert "| out-of-luck" in project.spawn(["snakemake-gpu", "logs", "--follow"]).finish(ok=True)
    assert outcome(project).state == "failed"
    assert "The workflow has failed, with 0 of 1 job done." in project.tool("status")
    assert project.status()["batch"]["outcome"] == "failed"
    assert len(batch_log(project).began) == 1
    wait_for(lambda: re.search(r"work-failed.*me@example.org", json.dumps(project.site.jobs(), sort_keys=True)))


def test_cancel_stops_it_as_an_interrupt_would_so_that_it_can_simply_be_submitted_again(on_cluster):
    project = on_cluster.rules(work=(3, LONG, "probe until=go"))
    submit(project)
    wait_for(lambda: len(project.seen()) == 2)
    assert "Stopped the submitted run" in project.tool("cancel")
    assert outcome(project).state == "cancelled"
    assert project.tool("status").startswith("0 of 3 jobs done, 2 stopped, 1 not run.")
    assert "You have cancelled the workflow." in project.tool("logs", "--follow")
    assert "had ended before --watch began" in project.tool("status", "--watch")
    project.open_gate()
    submit(project, "--rerun-incomplete")
    assert outcome(project).state == "succeeded"
    assert "Nothing is to be done" in submit(project)


def test_while_it_waits_in_the_queue_it_is_not_taken_for_dead(slurm):
    project = slurm(queue_wait=3600).rules(work=(1, "gpus=1", "probe"))
    submit(project, "--directory", "elsewhere")
    assert "with the same arguments" in submit(project, "--directory", "elsewhere", ok=False)
    status = wait_for(lambda: "expected to start" in (text := project.tool("status", "-d", "elsewhere")) and text)
    assert re.search(r"is queued.\nSnakemake's batch job \d+ is pending: BeginTime, expected to start in", status)
    project.tool("cancel", "-d", "elsewhere")
    assert not project.site.live()
    assert "is finished.\nYou have cancelled" in project.tool("status", "-d", "elsewhere")


def test_it_stops_once_three_batch_jobs_have_got_no_further(slurm):
    project = slurm().write("""
        import os
        rule near:
            output: "never"
            localrule: True
            params: snakemake=os.getpid()
            shell: "probe near; kill -9 {params.snakemake}"
    """)
    submit(project)
    assert "no further in 3 batch jobs" in outcome(project).message
    assert len(project.seen()) == 3
    project.write((project.path / "Snakefile").read_text().replace("kill -9 {params.snakemake}", "touch {output}"))
    project.resume().finish()
    assert "no further" not in project.tool("status")


def test_its_own_job_counts_against_the_limit_on_jobs(slurm):
    project = slurm(qos=["few MaxJobsPerUser=2 MaxSubmitJobsPerUser=3"])
    project.rules(work=(4, "gpus=1, runtime=60", "probe hold=1"))
    submit(project, "--gpu-prefer", "cost")
    assert outcome(project).state == "succeeded"
    record = project.journal()
    assert {queue.max_jobs for queue in record.queues} == {1}
    assert all(allocation.job_id for allocation in record.allocations.values())
    assert max_at_once(project.seen()) == len(allocations(project.seen())) == 1

    project.site.run("sacctmgr", "-i", "modify", "qos", "few", "set", "MaxJobsPerUser=1")
    assert "leave no room for the workflow" in submit(project, "--forceall", ok=False)


def test_what_cannot_work_is_refused_before_the_queue(slurm):
    project = slurm(partitions=["PartitionName=gpu Nodes=ALL Default=YES OverSubscribe=EXCLUSIVE"])
    project.rules(work=(1, "gpus=1", "probe"))
    refusals = {
        (): "hands out whole nodes",
        ("--set-resources", "work:gpus=9"): "Rule work cannot run",
        ("--gpu-submit-resources", "time 2d"): "has 'time', which is no resource",
        ("--gpu-submit-resources", "slurm_partition=gpu, Mem = 1TB"): "own batch job cannot run",
        ("--gpu-submit-mail=-x",): "Give one address",
        ("--gpu-devices", "0"): "needs a scheduler's queue",
        ("--dry-run",): "needs no batch job",
    }
    for flags, words in refusals.items():
        assert words in submit(project, *flags, ok=False)
    assert project.site.jobs() == []
    assert not list(project.path.glob(".snakemake/gpu/*"))


def hand_over_now(project):
    log = wait_for(lambda: (log := batch_log(project)).queued[max(log.queued)].job_id and len(log.queued) > 1 and log)
    project.site.run("scontrol", "update", f"JobId={log.queued[max(log.queued)].job_id}", "Dependency=")
    wait_for(lambda: 2 in batch_log(project).began, "the successor's start")


def test_a_successor_that_has_started_lets_the_last_hook_finish(slurm):
    project = slurm().rules(work=(1, "gpus=1", "probe"))
    project.write('onsuccess: shell("probe hook until=go")\n' + (project.path / "Snakefile").read_text())
    submit(project)
    wait_for(lambda: project.seen("hook"))
    assert "is finished.\nSnakemake has yet to end" in project.tool("status")
    hand_over_now(project)
    wait_for(lambda: 3 in batch_log(project).queued and batch_log(project).queued[3].job_id)
    project.open_gate()
    assert outcome(project).state == "succeeded"
    assert [hook.end is not None for hook in project.seen("hook")] == [True]


def test_across_a_handover_finished_jobs_stay_done_and_a_mended_local_job_counts_once(slurm):
    project = slurm().write("""
        import time
        rule all:
            input: "quick", "slow", "fetched"
        rule work:
            output: "{name,quick|slow}"
            params: stamp=str(time.time())
            shell: "probe {wildcards.name} until=go-{wildcards.name}; touch {output}"
        rule fetch:
            output: "fetched"
            localrule: True
            shell: "test -e failed-once && touch {output} || {{ touch failed-once; false; }}"
    """)
    project.open_gate("go-quick")
    submit(project, "--keep-changed", "--keep-going")
    wait_for(lambda: project.seen("slow") and project.journal().concluded and (project.path / "failed-once").exists())
    hand_over_now(project)
    wait_for_session(project, 1)
    project.open_gate("go-slow")
    assert outcome(project).message == "The workflow has succeeded, with 3 of 3 jobs done."
    assert started_once(project, 2)


@pytest.mark.long_wait
def test_a_successor_that_is_lost_in_the_queue_is_replaced(slurm):
    project = slurm().rules(work=(1, "gpus=1", "probe until=go"))
    submit(project, "--cores", "all")
    lost = wait_for(lambda: 2 in batch_log(project).queued and batch_log(project).queued[2].job_id)
    assert invocation.read(project.journal().folder).arguments[-1].isdigit(), "`all` would be the batch job's CPUs"
    project.site.cancel(lost)
    wait_for(lambda: batch_log(project).queued[2].job_id not in (lost, None), "another successor")
    lose_batch_job(project)
    wait_for_session(project, 1)
    project.open_gate()
    assert outcome(project).state == "succeeded"
    assert started_once(project, 1)
