"""What survives damaged lines, the death of Snakemake, and a view from another PID namespace."""

import collections
import json
import os
import signal
import subprocess

import pytest

from tests.harness import ONE_NODE, is_running, overlap, wait_for


def starts(project):
    return collections.Counter(job.name for job in project.seen())


def damage(path, text):
    """Overwrite the first line that has the text, in place. Return whether there was one."""
    content = path.read_bytes()
    found = content.find(text.encode())
    if found >= 0:
        with path.open("r+b") as file:
            file.seek(found)
            file.write(b"\xff{{")
    return found >= 0


def test_a_run_goes_on_after_garbage_in_all_its_files_and_so_does_the_next(local):
    run = local.rules(work=(1, "gpus=1", "probe until=go"), then=(1, "gpus=1", "probe", "work")).start()
    local.wait_for_probes(1)
    folder = local.journal().folder
    mailbox = folder.allocation(1)
    for path in (folder.journal, folder.control, mailbox.to_pool, mailbox.to_agent, mailbox.from_user):
        with path.open("ab") as file:
            file.write(b'{"type":"ended","job":"1.1","resu\xff\n')
    local.open_gate()
    run.finish()
    assert starts(local) == {"work-0": 1, "then-0": 1}
    local.run("--forceall")


def test_a_report_on_a_damaged_line_is_repeated(local):
    run = local.rules(work=(1, "gpus=1", "probe until=go")).start()
    local.wait_for_probes(1)
    run.process.send_signal(signal.SIGSTOP)
    local.open_gate()
    wait_for(lambda: damage(local.journal().folder.allocation(1).to_pool, '"type":"ended"'))
    run.process.send_signal(signal.SIGCONT)
    run.finish()
    assert (starts(local), local.outputs()) == ({"work-0": 1}, ["work-0"])


def test_an_order_on_a_damaged_line_is_repeated(local):
    local.write(
        """
        localrules: gate
        rule all:
            input: "first", "second"
        rule first:
            output: "first"
            resources: gpus=1
            shell: "probe first until=end && touch {output}"
        rule gate:
            output: "gate"
            shell: "probe gate until=go && touch {output}"
        rule second:
            input: "gate"
            output: "second"
            resources: gpus=1
            shell: "probe second && touch {output} end"
        """
    )
    run = local.start("--cores", "4")
    local.wait_for_probes(1, "first")
    (agent,) = local.processes("agent")
    agent.suspend()
    local.open_gate()
    wait_for(lambda: damage(local.journal().folder.allocation(1).to_agent, '"rule":"second"'))
    agent.resume()
    run.finish()
    assert starts(local) == {"first": 1, "gate": 1, "second": 1}


@pytest.mark.parametrize(
    ("file", "text", "count"),
    [
        ("journal.jsonl", '"event":"running"', 1),
        ("journal.jsonl", '"event":"granted"', 1),
        ("journal.jsonl", '"event":"requested"', 1),
        ("allocation-1/to-pool.jsonl", '"type":"started"', 1),
        ("journal.jsonl", '"event":"placed"', 1),
        ("journal.jsonl", '"event":"job"', 2),
        ("allocation-1/to-agent.jsonl", '"type":"runjob"', 2),
        ("allocation-1/to-pool.jsonl", '"type":"hello"', 2),
    ],
)
def test_a_resume_adopts_a_job_despite_a_damaged_line_or_stops_it_before_it_runs_again(slurm, file, text, count):
    project = slurm().rules(work=(1, "gpus=1", "probe until=go && echo once >> {output}"))
    run = project.start()
    (first,) = project.wait_for_probes(1)
    run.wait_until(lambda: project.journal().jobs["1.1"].state == "running")
    run.kill()
    assert damage(project.journal().folder.path / file, text)
    resumed = project.resume()
    resumed.wait_for_text("Resuming run")
    assert is_running(first.pid) == (count == 1)
    project.open_gate()
    resumed.finish()
    assert (starts(project), project.contents()) == ({"work-0": count}, {"work-0": "once"})
    assert not project.site.live()


def test_a_resume_hears_again_of_an_end_whose_line_is_damaged(local):
    run = local.rules(work=(1, "gpus=1", "probe until=go")).start()
    local.wait_for_probes(1)
    run.kill()
    local.open_gate()
    wait_for(lambda: damage(local.journal().folder.allocation(1).to_pool, '"type":"ended"'))
    local.resume().finish()
    assert (starts(local), local.outputs()) == ({"work-0": 1}, ["work-0"])


@pytest.mark.long_wait
def test_reruns_are_counted_across_resumes(slurm):
    project = slurm().rules(work=(1, "gpus=1, gpu_reruns=2", "probe until=never"))
    run = project.start()
    project.wait_for_probes(1)
    project.site.cancel(*project.site.live())  # Snakemake sees this loss.
    project.wait_for_probes(2)
    run.wait_until(lambda: project.status()["jobs"][0]["state"] == "running")
    run.kill()
    project.site.cancel(*project.site.live())  # Only the mailbox and the scheduler show this one.
    wait_for(lambda: not project.site.live())
    run = project.resume()
    project.wait_for_probes(3)
    project.site.cancel(*project.site.live())
    assert "its 2 reruns are used up" in run.finish(ok=False)
    assert starts(project) == {"work-0": 3}


def test_a_resume_stays_off_the_node_that_the_run_had_found_broken(slurm):
    project = slurm().rules(first=(1, "gpus=1", "probe until=go"), then=(2, "gpus=4", "probe", "first"))
    project.write((project.path / "Snakefile").read_text().replace('input: "out/first-{i}"', 'input: "out/first-0"'))
    run = project.start()
    (first,) = project.wait_for_probes(1)
    run.kill()
    learned = {"event": "learned", "time": first.start, "avoided_nodes": {first.node: 2e10}, "limits": [{"new": 1}]}
    with project.journal().folder.journal.open("a") as journal:
        print(json.dumps(learned), file=journal)
    resumed = project.resume()
    resumed.wait_for_text("1 job adopted")
    project.open_gate()
    resumed.finish()
    assert first.node not in {job.node for job in project.seen("then")}


def test_a_resume_does_not_ask_again_for_what_the_site_has_refused(slurm):
    project = slurm(qos=["tight MaxWall=90 Flags=DenyOnLimit"])
    project.add_program("sacctmgr", "exit 1")
    project.rules(first=(1, "gpus=1", "probe until=go"), then=(1, "gpus=2", "probe", "first"))
    run = project.start()
    project.wait_for_probes(1)
    assert "Asking for less time" in run.output
    run.wait_until(lambda: project.journal().learned)
    run.kill()
    resumed = project.resume()
    resumed.wait_for_text("1 job adopted")
    project.open_gate()
    output = resumed.finish()
    assert "requested: 1 node with 2 GPUs" in output
    assert "Asking for" not in output


def test_from_another_pid_namespace_a_live_run_and_its_agent_are_not_taken_for_dead(local):
    inside = ["unshare", "--pid", "--fork", "--mount-proc"]
    if os.geteuid() or subprocess.run([*inside, "true"]).returncode:
        pytest.skip("needs the right to make a PID namespace")
    run = local.rules(work=(1, "gpus=1", "probe until=go")).start()
    (job,) = local.wait_for_probes(1)
    assert "is live" in local.spawn([*inside, "snakemake-gpu", "cancel"]).finish(ok=False)
    run.kill()
    assert "with 1 job running" in local.spawn([*inside, "snakemake-gpu", "status"]).finish()
    assert "Resume it there" in local.spawn([*inside, "snakemake-gpu", "resume"]).finish(ok=False)
    assert is_running(job.pid)
    local.open_gate()
    local.resume().finish()
    assert starts(local) == {"work-0": 1}


@pytest.mark.parametrize("cap", ["--gpu-max-gpus", "--gpu-max-cpus"])
def test_the_caps_hold_inside_an_allocation_and_other_settings_say_that_they_do_not(slurm, cap):
    project = slurm().rules(work=(3, "gpus=1", "probe hold=1"))
    command = project.command("--gpu-current-allocation", cap, "1", *ONE_NODE)
    output = project.spawn(["salloc", "--gres=gpu:4", "--cpus-per-task=4", "--mem=4000", *command]).finish()
    seen = project.seen()
    assert len(seen) == 3
    assert not any(overlap(job, other) for job in seen for other in seen if job is not other)
    assert "--gpu-gpus-per-node has no effect" in output
