"""The `snakemake-gpu` command, against a live run, a finished one and a killed one."""

import json
import os
import shutil
import sys

import pytest

from snakemake_gpu_executor.sandbox.daemons import missing_programs
from tests.harness import is_running

WORK = (3, "gpus=1, runtime=60, mem_mb=9000", "echo hello-{wildcards.i}; probe until=go && echo bye")


def as_json(project, *words):
    return json.loads(project.tool(*words, "--json").splitlines()[-1])


def use_every_command(project, state):
    assert f"is {state}" in project.tool("status")
    assert "hello-" in project.tool("logs", "work", project.seen()[0].name[-1])
    assert as_json(project, "report")["state"] == state
    assert "allocations" in as_json(project, "plan")
    assert as_json(project, "doctor")["backend"] == "slurm"
    return as_json(project, "status")


def test_on_a_live_and_then_finished_run(slurm):
    project = slurm().rules(work=WORK)
    run = project.start("--gpu-max-gpus", "2", "--gpu-gpus-per-node", "2")
    seen = project.wait_for_probes(2)
    status = use_every_command(project, "live")
    running = {f"work-{job['wildcards']['i']}": job["devices"] for job in status["jobs"] if job["state"] == "running"}
    assert running == {job.name: [[job.node, *job.gpus]] for job in seen}
    (waiting,) = (job for job in status["jobs"] if job["state"] == "waiting")
    assert "--gpu-max-gpus 2" in waiting["why"]
    assert status["allocations"][0]["seconds_left"] > 3600
    assert "3 jobs match" in project.tool("logs", "work", ok=False)

    followers = [
        project.spawn(["snakemake-gpu", "logs", waiting["jobid"], "--follow"]),
        project.spawn(["snakemake-gpu", "status", "--watch"]),
    ]
    followers[1].wait_for_text("is live")
    project.open_gate()
    assert "Jobs: 3 succeeded, in 1 allocation." in run.finish()
    assert followers[0].finish().startswith(f"hello-{waiting['wildcards']['i']}\nbye\n")
    assert "is finished" in followers[1].finish()
    status = use_every_command(project, "finished")
    assert 0 < status["totals"]["gpu_hours_used"] <= status["totals"]["gpu_hours_held"]
    assert "declared: try runtime=" in project.tool("report")
    assert len(project.site.jobs()) == 1


def test_on_a_killed_run(slurm):
    project = slurm().rules(work=WORK)
    run = project.start("--gpu-max-gpus", "2", "--gpu-gpus-per-node", "2")
    project.wait_for_probes(2)
    run.kill()
    with project.journal().folder.journal.open("a") as journal:
        journal.write('{"event":"done","ti')
    status = use_every_command(project, "dead")
    assert [allocation["state"] for allocation in status["allocations"]] == ["orphaned"]
    assert sorted(job["state"] for job in status["jobs"]) == ["not started", "running", "running"]
    assert len(as_json(project, "cancel")["cancelled"]) == 1
    assert [allocation["state"] for allocation in as_json(project, "status")["allocations"]] == ["ended"]


def test_plan_shows_the_exact_submission_and_changes_nothing(on_cluster):
    on_cluster.rules(work=(6, "gpus=1, runtime=1", "probe"), near=(1, "", "probe"))
    on_cluster.write("localrules: near\nonstart: open('started', 'w')\n" + (on_cluster.path / "Snakefile").read_text())
    on_cluster.write("precious", "out/work-0")
    plan = as_json(on_cluster, "plan", "--forceall", *on_cluster.site.flags)
    assert [allocation["gpus"] for allocation in plan["allocations"]] == [4, 2]
    first = plan["allocations"][0]
    assert {"--gres=gpu:4", "num=4/host:j_exclusive=yes"} & set(first["command"])
    assert first["script"].startswith("#!/bin/bash")
    assert sorted(os.listdir(on_cluster.path)) == [".snakemake", "Snakefile", "out", "seen"]
    assert (on_cluster.path / "out/work-0").read_text() == "precious"
    assert not on_cluster.site.live()
    assert not (on_cluster.path / ".snakemake/gpu").exists()


def test_doctor_checks_the_cluster(on_cluster):
    output = on_cluster.tool("doctor", "--backend", on_cluster.site.name, "--submit")
    assert "executor: gpu" in output
    assert "OK: two concurrent steps held" in output
    assert "a round trip took" in output
    assert not list(on_cluster.path.glob("gpu-doctor-*"))


def test_logs_of_successful_jobs_and_old_runs_are_cleaned_up(local):
    local.rules(good=(1, "", "probe"), bad=(1, "", "probe exit=1")).run("--keep-going", ok=False)
    first = local.journal().folder
    local.run("out/good-0", "--force", "--gpu-keep-successful-logs")
    kept = local.journal().folder
    assert [log.name[:3] for log in first.logs.iterdir()] == ["bad"]
    os.utime(first.journal, (0, 0))
    local.run("out/good-0")
    assert not first.path.exists()
    assert len(list(kept.logs.iterdir())) == 1


def test_commands_outside_a_workflow_say_so(local):
    assert "No run of `snakemake --executor gpu` is recorded" in local.tool("status", ok=False)


@pytest.mark.slurm
@pytest.mark.skipif(bool(missing_programs()), reason="Slurm is not installed")
def test_the_sandbox_listens_on_loopback_passes_the_exit_code_on_and_leaves_nothing(local):
    local.write(
        """
        import json, os, psutil, subprocess, sys
        subprocess.run(["sbatch", "-o", "/dev/null", "--wrap", "srun probe left until=never"])
        while not os.listdir("seen"):
            pass
        daemons = [p for p in psutil.Process().parent().children() if p.pid != os.getpid()]
        addresses = [c.laddr.ip for p in daemons for c in p.net_connections() if c.status == "LISTEN"]
        json.dump([addresses, [p.pid for p in daemons], os.environ["SLURM_CONF"]], open("found", "w"))
        sys.exit(3)
        """,
        "inside.py",
    )
    run = local.spawn(
        [shutil.which("snakemake-gpu", path=local.environment["PATH"]), "sandbox", "--", sys.executable, "inside.py"]
    )
    assert run.process.wait() == 3
    addresses, pids, conf = json.loads((local.path / "found").read_text())
    assert len(addresses) >= 3
    assert all(address.startswith("127.") for address in addresses)
    assert not any(map(is_running, [*pids, local.seen()[0].pid]))
    assert not os.path.exists(conf)
