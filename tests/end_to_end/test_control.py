"""Single jobs of a run: `cancel JOB`, `exec`, and what `status` says of them."""

import os
import time

import pytest

from tests.harness import ONE_NODE, is_running, wait_for


def test_cancel_stops_one_job_whether_it_runs_or_waits_and_all_others_go_on(anywhere):
    project = anywhere.rules(
        work=(4, 'gpus="1/2", runtime=60', "touch {output} && probe until=go"), then=(4, "", "true", "work")
    )
    flags = ("--gpu-devices", "0") if project.site.name == "local" else ("--gpu-max-gpus", "1")
    run = project.start("--retries", "2", "--cores", "4", *flags)
    doomed, neighbour = project.wait_for_probes(2)
    assert doomed.gpus == neighbour.gpus
    jobs = project.status()["jobs"]
    assert [job["last_line"] for job in jobs if job["state"] == "running"] == ["", ""]
    waiting, spared = (job for job in jobs if job["state"] == "waiting")
    assert "Cancelled job" in project.tool("cancel", waiting["jobid"])
    project.tool("cancel", "work", f"i={doomed.name[-1]}")
    assert not is_running(doomed.pid)
    assert is_running(neighbour.pid)
    assert "neither runs nor waits" in project.tool("cancel", waiting["jobid"], ok=False)
    project.open_gate()
    assert "2 failed" in run.finish(ok=False)
    assert "BUG" not in run.output
    survivors = neighbour.name[-1], spared["wildcards"]["i"]
    assert project.outputs() == sorted(f"{rule}-{i}" for rule in ("work", "then") for i in survivors)
    assert len(project.seen()) == 3
    assert not project.site.live()


def test_a_real_failure_after_a_cancel_still_stops_the_run(local):
    local.rules(work=(3, "gpus=4", "probe until=go exit=1"))
    run = local.start()
    (first,) = local.wait_for_probes(1)
    local.tool("cancel", "work", first.name[-1])
    local.open_gate()
    run.finish(ok=False)
    assert len(local.seen()) == 2


def test_the_jobs_of_a_dead_run_can_be_reached_but_only_by_its_owner(local):
    run = local.rules(work=(2, "gpus=1", "touch {output} && probe until=go")).start("--retries", "1")
    doomed, other = local.wait_for_probes(2)
    run.kill()
    folder, job = local.journal().folder.path, ("work", doomed.name[-1])
    if os.geteuid() == 0:  # anyone else cannot even open the folder
        os.chown(folder, 1, -1)
        for words in (["resume"], ["cancel"], ["cancel", *job], ["exec", *job, "--", "true"]):
            assert "another user's" in local.tool(*words, ok=False)
        os.chown(folder, 0, -1)
    assert local.tool("exec", *job, "--", "printenv", "CUDA_VISIBLE_DEVICES").split() == doomed.gpus
    local.tool("cancel", *job)
    assert not is_running(doomed.pid)
    local.open_gate()
    local.resume().finish(ok=False)
    assert (len(local.seen()), local.outputs()) == (2, [other.name])


@pytest.mark.parametrize("tasks", [1, 2])
def test_exec_runs_beside_a_job_and_status_shows_how_far_it_is(anywhere, tasks):
    chatter = "printf 'epoch 1\\repoch 2\\n\\n'; snakemake-gpu launch probe until=go"
    project = anywhere.rules(work=(2, f"gpus={tasks}, tasks={tasks}, runtime=60", chatter))
    run = project.start(*ONE_NODE)
    project.wait_for_probes(2 * tasks)
    own = project.seen("work-1")
    assert project.command_line("exec", "work", "1", "--", "probe", "beside", "exit=3").process.wait() == 3
    (beside,) = project.seen("beside")
    assert (beside.node, beside.allocation) == (own[0].node, own[0].allocation)
    assert set(beside.gpus) == {gpu for task in own for gpu in task.gpus}
    assert project.tool("exec", "work", "1", "--", "echo", "$(id) --", "--json") == "$(id) -- --json\n"
    assert "nothing cannot be run" in project.tool("exec", "work", "1", "--", "nothing", ok=False)

    caller = project.command_line("exec", "work", "0", "--", "probe", "abandoned", "until=never")
    (abandoned,) = project.wait_for_probes(1, "abandoned")
    caller.interrupt()
    wait_for(lambda: not is_running(abandoned.pid), timeout=25)
    status = run.wait_until(lambda: (status := project.status())["end"] and status)
    assert [(job["last_line"], job["seconds"] > 0) for job in status["jobs"]] == [("epoch 2", True)] * 2
    assert time.time() - 5 < status["end"]["earliest"] < status["end"]["latest"] < time.time() + 3600
    assert "Estimated end: in " in project.tool("status")

    caller = project.command_line("exec", "work", "0", "--", "probe", "outlived", "until=never")
    (outlived,) = project.wait_for_probes(1, "outlived")
    project.open_gate()
    run.finish()
    assert not is_running(outlived.pid)
    assert caller.process.wait(60) != 0
