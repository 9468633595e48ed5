"""The first four promises, with faults injected into a real Slurm and into the LSF stand-in."""

import os
import shutil
import signal

import psutil
import pytest

from snakemake_gpu_executor.sandbox.config import Node
from tests.harness import PREEMPTIBLE, ROOT, allocations, is_running, wait_for

ONE_GPU = ("--gpu-max-gpus", "1")
PATIENT = ("--gpu-orphan-timeout", "1000")  # for agents whose clock is put ahead
DIRTY = "test ! -e {output} && echo partial > {output} && probe until=go"


def finish_rerun(project, run, *old_copies):
    """Lets the second copy end, having checked that the first was dead when it began."""
    project.wait_for_probes(2 * len(old_copies))
    assert not any(is_running(old.pid) for old in old_copies), "a job ran twice at the same time"
    project.open_gate()
    return run.finish()


def real(program):
    return shutil.which(program)


# Allocations that are taken away


def test_a_cancelled_allocations_jobs_run_again_from_clean_outputs(on_cluster):
    run = on_cluster.rules(work=(2, "gpus=1", DIRTY)).start(*ONE_GPU)
    (old,) = on_cluster.wait_for_probes(1)
    on_cluster.site.cancel(old.allocation)
    output = finish_rerun(on_cluster, run, old)
    assert on_cluster.outputs() == ["work-0", "work-1"]
    assert len(on_cluster.seen()) == 3
    assert "again, which uses none of its retries" in output
    assert not on_cluster.scratch_left()


def test_a_job_that_is_cancelled_beside_idle_gpus_runs_again_without_them(slurm):
    project = slurm().rules(work=(1, "gpus=1", DIRTY))
    run = project.start("--gpu-gpus-per-node", "4")
    (old,) = project.wait_for_probes(1)
    project.site.cancel(old.allocation)
    finish_rerun(project, run, old)
    assert [job["TresPerNode"][-1] for job in project.site.jobs()] == ["4", "1"]


def test_why_an_allocation_ended_is_told_even_if_the_scheduler_says_it_after_the_last_job(slurm, tmp_path):
    # Slurm shows only COMPLETING for as long as the epilog runs.
    epilog = tmp_path / "epilog"
    epilog.write_text(f"#!/bin/sh\nuntil [ -e {tmp_path}/work/epilog-ends ]; do /bin/sleep 0.1; done\n")
    epilog.chmod(0o755)
    project = slurm(conf=[f"Epilog={epilog}"]).rules(work=(1, "gpus=1", DIRTY))
    run = project.start()
    (old,) = project.wait_for_probes(1)
    project.site.cancel(old.allocation)
    project.wait_for_probes(2)
    project.open_gate()
    run.wait_for_text("given back: the run is over")
    project.open_gate("epilog-ends")
    reason = "the scheduler is ending it; CANCELLED, it was cancelled"
    output = run.finish()
    assert f"Allocation {old.allocation} ended: {reason}." in output
    assert output.count(" ended: ") == 1
    assert project.journal().allocations[1].reason == reason


def test_reruns_are_bounded_and_a_rule_can_lower_the_bound(slurm):
    project = slurm().rules(work=(1, "gpus=1, gpu_reruns=1", DIRTY))
    run = project.start()
    for count in (1, 2):
        project.site.cancel(project.wait_for_probes(count)[-1].allocation)
    assert "its 1 rerun is used up" in run.finish(ok=False)
    assert project.outputs() == []
    assert {job["Requeue"] for job in project.site.jobs()} == {"0"}


def test_a_job_on_a_dead_node_is_fenced_before_it_runs_again(slurm):
    project = slurm().rules(work=(1, "gpus=1", DIRTY))
    run = project.start()
    (old,) = project.wait_for_probes(1)
    # Its processes live on, as they do when a node only loses the controller.
    project.site.sandbox.daemons[old.node].kill()
    project.site.run("scontrol", "update", f"nodename={old.node}", "state=down", "reason=test")
    assert "NODE_FAIL" in finish_rerun(project, run, old)
    assert project.seen()[1].node != old.node


@pytest.mark.parametrize("node", ["n1", "n2"])
def test_a_multi_node_job_runs_again_when_either_node_dies(slurm, node):
    project = slurm(nodes=[Node()] * 3).rules(work=(1, "nodes=2, gpus=2", "snakemake-gpu launch probe until=go"))
    run = project.start()
    old = project.wait_for_probes(2)
    project.site.sandbox.daemons[node].kill()
    project.site.run("scontrol", "update", f"nodename={node}", "state=down", "reason=test")
    finish_rerun(project, run, *old)
    assert project.outputs() == ["work-0"]


@pytest.mark.long_wait
def test_a_killed_agents_jobs_run_again(anywhere):
    run = anywhere.rules(work=(1, "gpus=1", DIRTY)).start()
    (old,) = anywhere.wait_for_probes(1)
    anywhere.processes("agent")[0].kill()
    finish_rerun(anywhere, run, old)


def test_a_hung_agent_is_noticed(slurm):
    project = slurm(conf=["KillWait=2"]).rules(work=(1, "gpus=1", DIRTY))
    run = project.start("--gpu-agent-timeout", "12")
    (old,) = project.wait_for_probes(1)
    project.processes("agent")[0].suspend()
    assert "nothing was heard from it" in finish_rerun(project, run, old)


@pytest.mark.parametrize("tasks", [1, 2])
def test_preemption_gives_a_training_its_grace_time_and_it_resumes(slurm, tasks):
    project = slurm(nodes=[Node(gpus=[("a100", 1)])] * tasks, **PREEMPTIBLE)
    shutil.copy(ROOT / "tests/resumable_training.py", project.path)
    resources = f"tasks={tasks}, gpus={tasks}, runtime=10"
    run = project.rules(train=(1, resources, "snakemake-gpu launch python3 resumable_training.py")).start()
    run.wait_until(lambda: len(list(project.path.glob("training*"))) == tasks)
    project.site.preempt()
    run.finish()
    assert [path.read_text() for path in project.path.glob("resumed*")] == ["SIGTERM"] * tasks


def test_a_warning_that_is_due_before_the_program_is_ready_still_arrives(local):
    shutil.copy(ROOT / "tests/resumable_training.py", local.path)
    local.rules(train=(1, 'gpus=1, runtime=2, gpu_signal="USR1@2"', "python3 resumable_training.py"))
    local.run("--retries", "1")
    assert (local.path / "resumed").read_text() == "SIGUSR1"


@pytest.mark.long_wait
def test_a_warning_reaches_every_task_and_a_training_resumes_after_its_allocation(slurm):
    project = slurm()
    shutil.copy(ROOT / "tests/resumable_training.py", project.path)
    # No runtime, so the warning comes 50 seconds before the allocation's one minute is up.
    resources = 'tasks=2, nodes=2, gpus_per_task=1, gpu_signal="USR1@0.8"'
    project.rules(train=(1, resources, "snakemake-gpu launch python3 resumable_training.py"))
    output = project.run("--gpu-walltime", "1")
    assert [(project.path / f"resumed{rank}").read_text() for rank in "01"] == ["SIGUSR1", "SIGUSR1"]
    assert "it stopped when warned" in output
    assert len(project.site.jobs()) == 2


def test_a_job_without_runtime_outlives_its_allocation_and_reruns_in_a_fresh_one(lsf):
    project = lsf().rules(work=(1, "gpus=1", DIRTY))
    run = project.start()
    (old,) = project.wait_for_probes(1)
    with project.site.stand_in.state() as state:
        state["jobs"][old.allocation]["began"] -= 86400
    assert "it reached its run limit" in finish_rerun(project, run, old)
    assert len(allocations(project.seen())) == 2


# Jobs that fail alone


def test_a_job_that_overruns_is_stopped_alone_and_retried_with_more_time(slurm):
    project = slurm().rules(
        slow=(1, "gpus=1, runtime=lambda wildcards, attempt: attempt", "probe until=attempt-{resources.runtime}"),
        neighbour=(1, "gpus=1, runtime=5", "probe until=go"),
    )
    project.open_gate("attempt-2")
    advance = project.give_agents_a_clock()
    run = project.start("--retries", "1", "--gpu-overrun-grace", "1", "--gpu-gpus-per-node", "2", *PATIENT)
    run.wait_until(lambda: run.output.count("[gpu] Started") == 2 and len(project.seen()) == 2)
    advance(57)
    run.wait_for_text("it overran its runtime of 60 s")
    project.open_gate()
    run.finish()
    first, second = project.seen("slow")
    assert 57 + second.start - first.start > 60
    assert len(project.seen("neighbour")) == 1


@pytest.mark.parametrize("victim", ["command", "supervisor", "worker", "all"])
@pytest.mark.since_snakemake(8, 29)
def test_a_killed_job_fails_alone_and_leaves_its_gpu_clean(anywhere, victim):
    if victim in ("command", "supervisor") and anywhere.site.name != "slurm":
        pytest.skip("the same on every backend")
    anywhere.rules(
        doomed=(1, "gpus=1", "(setsid probe until=never &) && probe until=never"),
        neighbour=(1, "gpus=1", "probe until=go"),
    )
    run = anywhere.start("--keep-going")
    anywhere.wait_for_probes(3)
    doomed = anywhere.seen("doomed")
    mark = doomed[0].env["SNAKEMAKE_GPU_STEP"]
    (worker,) = (p for p in anywhere.processes("agent.worker") if p.environ()["SNAKEMAKE_GPU_STEP"] == mark)
    (supervisor,) = worker.children()
    commands = [psutil.Process(job.pid) for job in doomed if os.getsid(job.pid) != job.pid]
    victims = {"command": commands, "supervisor": [supervisor], "worker": [worker], "all": [worker, supervisor]}[victim]
    for action in ("suspend", "kill"):
        for process in victims:
            getattr(process, action)()
    run.wait_for_text(
        {"command": "exit code 137.", "supervisor": "the process that watched it died"}.get(victim, "its step died")
    )
    assert not any(is_running(job.pid) for job in doomed)
    assert not os.path.exists(doomed[0].env["TMPDIR"])
    anywhere.open_gate()
    run.finish(ok=False)
    assert anywhere.outputs() == ["neighbour-0"]
    assert len(anywhere.seen()) == 3


def test_processes_left_by_a_successful_job_are_gone_before_the_next(local):
    local.add_program("litter", "(trap '' TERM; env -i setsid sleep 600 & echo $! > pid)")
    local.rules(first=(1, "gpus=1", "litter"), then=(1, "gpus=1", "! kill -0 $(cat pid)", "first")).run()
    assert local.outputs() == ["first-0", "then-0"]


@pytest.mark.parametrize(("broken", "what", "most"), [("n1:0", "GPU 0 of n1", 5), ("n1:*", "n1 failed", 16)])
def test_broken_hardware_does_not_eat_the_queue(slurm, broken, what, most):
    project = slurm()
    # Hardware is blamed only once the rule works elsewhere, so no job fails before one has succeeded.
    script = f"""
        case $SLURMD_NODENAME:$CUDA_VISIBLE_DEVICES in
            {broken}) until [ "$(ls out)" ]; do sleep 0.1; done; exit 1;;
        esac
        mkdir first 2>/dev/null || exec probe "$@"
    """
    project.add_program("compute", script)
    run = project.rules(work=(24, "gpus=1, runtime=5", "compute x until=go")).start("--keep-going")
    run.wait_for_text("looks broken")
    project.open_gate()
    assert what in run.finish(ok=False)
    assert len(project.outputs()) >= 24 - most


# Schedulers that fail or refuse


def test_a_step_that_never_starts_is_given_up_and_tried_again(slurm):
    project = slurm().rules(work=(1, "gpus=1", "probe"))
    project.add_program("srun", f'mkdir {project.path}/hung && exec sleep 1000; exec {real("srun")} "$@"')
    advance = project.give_agents_a_clock()
    run = project.start(*PATIENT)
    run.wait_until((project.path / "hung").exists)
    advance(300)
    output = run.finish()
    assert "A step is slow to start" in output
    assert "it had not answered after 5 min" in output
    assert len(project.seen()) == 1
    assert len(project.site.jobs()) == 2


def test_a_sweep_that_hangs_ends_its_allocation_and_the_job_runs_again(slurm):
    project = slurm().rules(work=(1, "gpus=1", DIRTY))
    project.add_program("srun", f'[[ "$*" = *sweeper* ]] && touch hung && exec sleep 1000; exec {real("srun")} "$@"')
    advance = project.give_agents_a_clock()
    run = project.start(*PATIENT)
    (old,) = project.wait_for_probes(1)
    (worker,) = project.processes("agent.worker")
    step = [worker, *worker.children(recursive=True)]
    for action in ("suspend", "kill"):
        for process in step:
            getattr(process, action)()
    run.wait_until((project.path / "hung").exists)
    advance(200)
    assert "it had not answered after 3 min" in finish_rerun(project, run, old)


def test_steps_that_keep_failing_in_words_of_an_outage_are_given_up_while_the_controller_answers(slurm):
    project = slurm().rules(work=(1, "gpus=1", "probe"))
    words = "srun: error: Task launch failed: Zero Bytes were transmitted or received"
    fail = f'[ $SLURM_JOB_ID = 1 ] && echo >> tries && echo "{words}" >&2 && exit 1'
    project.add_program("srun", f'{fail}\nexec {real("srun")} "$@"')
    advance = project.give_agents_a_clock()
    run = project.start(*PATIENT)
    run.wait_for_text(f"trying again. The scheduler said: {words}")
    advance(100)
    output = run.finish()
    tries = (project.path / "tries").read_text().count("\n")
    assert f"{tries} attempts to start a step failed; the last: {words}" in output
    assert len(project.site.jobs()) == 2


@pytest.mark.long_wait
def test_an_agent_that_cannot_start_stops_the_run_with_its_log(on_cluster):
    on_cluster.rules(work=(1, "gpus=1", "probe"))
    output = on_cluster.run("--gpu-setup", "echo no-such-python; false", ok=False)
    assert "3 allocations in a row ended before they ran a job" in output
    assert "| no-such-python" in output
    assert len(on_cluster.journal().allocations) == 3


@pytest.mark.long_wait
def test_jobs_go_on_while_the_controller_is_down(slurm):
    project = slurm(conf=["MessageTimeout=2"])
    project.rules(
        first=(1, "gpus=1", "probe until=go"), warm=(1, "gpus=1", "probe", "first"), new=(1, "gpus=2", "probe", "warm")
    )
    run = project.start()
    project.wait_for_probes(1)
    controller = project.site.sandbox.daemons["slurmctld"]
    controller.terminate()
    controller.wait()
    project.open_gate()
    run.wait_for_text("The scheduler does not answer")
    assert project.outputs() == ["first-0", "warm-0"]
    project.site.sandbox.start_daemon("slurmctld")
    run.finish()
    assert len(project.seen()) == 3
    assert len(project.site.jobs()) == 2


def test_a_submission_that_times_out_but_went_through_is_not_repeated(slurm):
    project = slurm(conf=["MessageTimeout=2"], queue_wait=5)
    controller = project.site.sandbox.daemons["slurmctld"].pid
    project.add_program(
        "sbatch", f'kill -STOP {controller}; {real("sbatch")} "$@"; code=$?; kill -CONT {controller}; exit $code'
    )
    assert "timed out" in project.rules(work=(1, "gpus=1", "probe")).run()
    assert len(project.site.jobs()) == 1


def test_a_submit_limit_holds_jobs_until_there_is_room(slurm):
    refusal = "slurm.log_user('QOSMaxSubmitJobPerUserLimit'); return slurm.ERROR"
    project = slurm(submit_filter=f"if not io.open(job.work_dir .. '/room') then {refusal} end")
    run = project.rules(work=(1, "gpus=1", "probe")).start()
    run.wait_for_text("Your submit limit is reached")
    project.open_gate("room")
    run.finish()


def test_a_permanent_refusal_fails_only_the_jobs_it_concerns(slurm):
    project = slurm(submit_filter="if job.account == 'wrong' then return slurm.ESLURM_INVALID_ACCOUNT end")
    project.rules(bad=(2, 'gpus=1, slurm_account="wrong"', "probe"), good=(1, "gpus=1", "probe"))
    output = project.run("--keep-going", ok=False)
    assert "Invalid account or account/partition combination" in output
    assert "trying again" not in output
    assert project.outputs() == ["good-0"]


# Stopping


def test_ctrl_c_cancels_running_and_pending_allocations(on_cluster):
    on_cluster.rules(
        work=(2, "gpus=4", "trap '' TERM; probe until=never"), queued=(1, "gpus=1, gpu_pack=0", "probe until=never")
    )
    run = on_cluster.start()
    run.wait_until(lambda: len(on_cluster.site.live()) == 3 and len(on_cluster.seen()) == 2)
    run.interrupt()
    run.finish(ok=False)
    wait_for(lambda: not on_cluster.site.live(), "an empty queue", timeout=20)
    assert not any(is_running(job.pid) for job in on_cluster.seen())
    assert not on_cluster.scratch_left()


def test_ctrl_c_during_a_submission_cancels_it_by_name(slurm):
    project = slurm(queue_wait=600).rules(work=(1, "gpus=1", "probe"))
    project.add_program("sbatch", f'{real("sbatch")} "$@" > /dev/null; touch sent; sleep 600')
    run = project.start()
    run.wait_until((project.path / "sent").exists)
    run.interrupt()
    run.finish(ok=False)
    assert [job["JobState"] for job in project.site.jobs()] == ["CANCELLED"]


@pytest.mark.parametrize("cause", ["SIGTERM", "failure"])
def test_stopping_finishes_running_jobs_and_leaves_waiting_ones_untouched(on_cluster, cause):
    on_cluster.rules(
        running=(1, "gpus=1, runtime=9", "probe until=go"),
        second=(1, "gpus=1, runtime=9", f"probe until=fail exit={int(cause == 'failure')}"),
        waiting=(2, "gpus=1, runtime=1", "probe"),
    )
    on_cluster.write("precious", "out/waiting-0")
    run = on_cluster.start("--forceall", "--gpu-max-gpus", "2")
    on_cluster.wait_for_probes(2)
    if cause == "SIGTERM":
        run.process.send_signal(signal.SIGTERM)
        run.wait_for_text("Will exit after finishing")
    on_cluster.open_gate("fail")
    run.wait_until(lambda: any(job.state == "withdrawn" for job in on_cluster.journal().jobs.values()))
    on_cluster.open_gate()
    run.finish(ok=False)
    assert not on_cluster.seen("waiting")
    assert "running-0" in on_cluster.outputs()
    assert (on_cluster.path / "out/waiting-0").read_text() == "precious"
    assert len(on_cluster.journal().allocations) == len(allocations(on_cluster.seen()))
    assert not on_cluster.site.live()


def test_after_kill_9_jobs_finish_agents_leave_and_a_new_run_does_not_race_them(anywhere):
    anywhere.rules(work=(2, "gpus=1", "probe until=go"))
    run = anywhere.start("--gpu-orphan-timeout", "4", *ONE_GPU)
    (old,) = anywhere.wait_for_probes(1)
    run.kill()
    refusal = anywhere.start("--nolock", "--rerun-incomplete").finish(ok=False)
    assert "left allocations whose jobs may still write outputs" in refusal
    assert f": {old.allocation or ''}" in refusal
    anywhere.open_gate()
    wait_for(lambda: not anywhere.processes("agent") and not anywhere.site.live(), "the agent to leave")
    assert anywhere.outputs() == [old.name]
    anywhere.run("--nolock", "--rerun-incomplete")
    assert anywhere.outputs() == ["work-0", "work-1"]


def test_an_agent_that_starts_after_its_run_died_exits_at_once(slurm):
    project = slurm(nodes=[Node()]).rules(work=(1, "gpus=1", "probe"))
    blocker = project.site.occupy("--gres=gpu:4")
    run = project.start()
    run.wait_for_text(" requested: ")
    run.kill()
    os.utime(project.journal().folder.allocation(1).to_agent, (0, 0))  # its last word was long ago
    project.site.cancel(blocker)
    wait_for(lambda: not project.site.live(), "the agent to leave", timeout=45)  # the orphan timeout is 60
    assert project.site.jobs()[1]["JobState"] == "COMPLETED"
    assert not project.seen()


def test_cancel_removes_a_dead_runs_allocations_and_spares_a_live_runs(anywhere):
    run = anywhere.rules(work=(1, "gpus=1", "probe until=never")).start()
    (old,) = anywhere.wait_for_probes(1)
    assert "is live" in anywhere.tool("cancel", ok=False)
    run.kill()
    assert "Cancelled" in anywhere.tool("cancel")
    assert not anywhere.site.live()
    assert not is_running(old.pid)
    assert "No allocation is left" in anywhere.tool("cancel")
