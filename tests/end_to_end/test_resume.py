"""A run outlives its Snakemake, and `snakemake-gpu resume` goes on with it."""

import collections
import contextlib
import os
import pty
import random
import shutil
import signal
import subprocess
import time

import pytest
from msgspec import structs

from snakemake_gpu_executor.controller import recording
from snakemake_gpu_executor.protocol import jsonl
from snakemake_gpu_executor.protocol.messages import RunJob, ToAgent
from snakemake_gpu_executor.sandbox.config import Node
from tests.harness import (
    ONE_NODE,
    ROOT,
    SNAKEMAKE,
    assert_no_gpu_held_twice,
    is_running,
    max_at_once,
    overlap,
    wait_for,
)

GATED = "probe until=go-{wildcards.i}"


def starts(project):
    return collections.Counter(job.name for job in project.seen())


def states(project):
    return {job["wildcards"]["i"]: job["state"] for job in project.status()["jobs"]}


def assert_nothing_is_left(project, *flags):
    assert not project.site.live()
    assert "Nothing to be done" in project.run(*flags)
    assert "provenance" not in project.start("--dry-run", *flags).finish()
    assert not project.processes("agent")


@contextlib.contextmanager
def on_a_terminal(project, argv):
    """Which hangs up at the end."""
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(["setsid", "--ctty", *argv], cwd=project.path, env=project.environment, **streams) as process:
        os.close(theirs)
        try:
            yield process, ours
        finally:
            os.close(ours)


def kill_at_a_random_moment(project, run, draw):
    """Counted in what the run has done, so that a slow machine is hit in the same places. False if it ended first."""
    journal = project.journal().folder.journal
    # A resume writes its jobs down again, which is no progress. So each one is let run a little longer.
    further_lines = draw.choice([1, 2, 3, 5, 8, 13, 21]) + len(project.runs) // 2
    lines = len(journal.read_bytes().splitlines()) + further_lines
    wait_for(lambda: run.process.poll() is not None or len(journal.read_bytes().splitlines()) >= lines)
    time.sleep(draw.uniform(0, 0.2))
    if run.process.poll() is not None:
        return False
    run.kill()
    return project.journal().is_cut_short()


@pytest.mark.long_wait
@pytest.mark.parametrize("seed", range(3))
def test_whenever_snakemake_is_killed_each_job_starts_once(anywhere, seed):
    project, draw = anywhere, random.Random(seed)
    work = "echo -n {wildcards.i} >> {output} && probe hold=0.{wildcards.i}"
    project.rules(
        first=(6, 'gpus="1/2", runtime=5', work),
        then=(6, "gpus=1, runtime=5", "cat {input} > {output} && " + work, "first"),
    )
    run = project.start("--forceall", "--jobs", "5", "--cores", "4")
    run.wait_until(lambda: list(project.path.glob(".snakemake/gpu/*/journal.jsonl")) and project.journal().header.pid)
    while kill_at_a_random_moment(project, run, draw):
        run = project.resume()
        if len(project.runs) % 3 == 2:  # this one is killed as it takes over
            run.wait_until(lambda pid=run.process.pid: project.journal().holder.pid == pid)
            time.sleep(draw.uniform(0, 0.3))
            run.kill()
            run = project.resume() if project.journal().is_cut_short() else run
    assert run.process.returncode in (0, -signal.SIGKILL)
    assert len(project.runs) >= 4
    assert starts(project) == {f"{rule}-{i}": 1 for rule in ("first", "then") for i in range(6)}
    outputs = {path.name: path.read_text() for path in (project.path / "out").iterdir()}
    assert outputs == {f"{rule}-{i}": str(i) * n for rule, n in (("first", 1), ("then", 2)) for i in range(6)}
    assert max_at_once(project.seen()) <= 5
    assert_no_gpu_held_twice(project.seen("then"))
    assert_nothing_is_left(project)


def test_running_jobs_are_adopted_and_ended_ones_reported_as_they_ended(anywhere):
    project = anywhere.rules(work=(4, "gpus=1, runtime=60", GATED + " && test {wildcards.i} != 1"))
    project.write("onstart: print(1, file=open('onstart', 'a'))\n" + (project.path / "Snakefile").read_text())
    run = project.start("--keep-going", *ONE_NODE)
    project.wait_for_probes(4)
    refusal = project.resume().finish(ok=False)
    assert f"is live: process {run.process.pid}" in refusal
    run.kill()
    project.open_gate("go-0"), project.open_gate("go-1")
    wait_for(lambda: states(project) == {"0": "succeeded", "1": "failed", "2": "running", "3": "running"})
    status = project.tool("status")
    assert "is dead" in status
    assert "with 2 jobs running. `snakemake-gpu resume`" in status
    plain = project.spawn(project.command()).finish(ok=False)
    assert "`snakemake-gpu resume`" in plain
    assert "`snakemake-gpu cancel`" in plain

    rivals = [project.spawn(["snakemake-gpu", "resume"]) for _ in range(2)]
    (loser,) = wait_for(lambda: [rival for rival in rivals if rival.process.poll() is not None])
    assert "is live" in loser.finish(ok=False) or "has just taken" in loser.output
    rivals.remove(loser)
    rivals[0].wait_for_text("2 jobs adopted, and 2 ended meanwhile")
    assert project.status()["state"] == "live"
    project.open_gate("go-2"), project.open_gate("go-3")
    output = rivals[0].finish(ok=False)
    assert "work (i=1). Failed on" in output
    assert "Jobs: 3 succeeded, 1 failed, in 1 allocation." in output.replace(
        "1 failed, 3 succeeded", "3 succeeded, 1 failed"
    )
    assert set(starts(project).values()) == {1}
    assert (project.path / "onstart").read_text() == "1\n"
    turns = recording.read(project.journal().folder.recording_of(2))[1]
    assert [declared for _, declared in turns[0].events[0].earlier_runs["work"]] == [3600], "the planner starts anew"
    assert "has finished" in project.resume().finish(ok=False)
    assert_nothing_is_left(project, "out/work-0", "out/work-2", "out/work-3")


def test_a_pending_allocation_keeps_its_place_and_a_silent_snakemake_elsewhere_gives_way(slurm):
    project = slurm(nodes=[Node()]).rules(work=(2, "gpus=1, runtime=60", "probe"))
    blocker = project.site.occupy("--gres=gpu:4")
    run = project.start()
    queued = run.wait_until(lambda: len(project.site.live()) == 3 and project.site.live())
    project.move_to_another_host()
    assert "is live" in project.resume().finish(ok=False)
    run.process.send_signal(signal.SIGSTOP)
    resumed = project.resume()
    resumed.wait_for_text("Resuming run")
    run.process.send_signal(signal.SIGCONT)
    assert "has been taken over" in run.finish(ok=False)
    resumed.wait_until(lambda: project.journal().forecast and project.journal().forecast.time > time.time() - 1)
    project.site.cancel(blocker)
    resumed.finish()
    assert {job["JobId"] for job in project.site.jobs()} == set(queued)
    assert {job.allocation for job in project.seen()} <= set(queued)
    assert_nothing_is_left(project)


CHANGING = """
    rule all:
        input: expand("out/{name}", name=["same", "code", "params", "input", "ended", "dropped"])
    for name in ["same", "code", "params", "input", "ended", "dropped"]:
        rule:
            name: "make_" + name
            input: "in-" + name
            output: "out/" + name
            params:
                name=name, rate=1 if name in ("params", "ended") else 0,
                plain=object(), source=workflow.source_path("helper")
            resources: gpus="1/8"
            shell:
                "probe {params.name} until=go-{params.name} && echo {params.rate} $(cat {input}) > {output}"
                + " # one" * (name == "code")
"""


def test_a_job_that_has_changed_is_stopped_and_then_run_afresh(local):
    names = ["same", "code", "params", "input", "ended", "dropped"]
    for name in ("helper", *(f"in-{name}" for name in names)):
        local.write("old", name)
    run = local.write(CHANGING).start("--cores", "8")
    old = {job.name: job for job in local.wait_for_probes(6)}
    run.kill()
    local.open_gate("go-ended")
    wait_for(lambda: "succeeded" in [job["state"] for job in local.status()["jobs"]])
    local.write(CHANGING.replace("rate=1", "rate=2").replace("# one", "# two").replace(', "dropped"])', "])"))
    local.write("new", "in-input")
    os.utime(local.path / "in-same", (0, 0))
    resumed = local.resume()
    local.wait_for_probes(10)
    assert [name for name in names if is_running(old[name].pid)] == ["same"]
    for name in names:
        local.open_gate(f"go-{name}")
    assert "make_code, cannot be kept: its code changed" in resumed.finish()
    assert starts(local) == {"same": 1, "code": 2, "params": 2, "input": 2, "ended": 2, "dropped": 1}
    written = [(local.path / "out" / name).read_text().strip() for name in names[:-1]]
    assert written == ["0 old", "0 old", "2 old", "0 new", "2 old"]
    assert_nothing_is_left(local, "--rerun-triggers", "code", "input", "mtime")  # the source's path is a new param


FORGETFUL = """
    import os
    localrules: near
    onstart: shell("probe monitor until=go > /dev/null &")
    rule all:
        input: "model", "near"
    rule prepare:
        input: "raw"
        output: "data"
        shell: "probe prepare && touch {output}"
    rule train:
        input: "data"
        output: "model"
        params: rate=os.environ.get("TEST_RATE")
        shell: "probe train until=go && touch {output}"
    rule near:
        output: "near"
        shell: "touch {output} && probe near until=go"
"""
FEATURES = """
    localrules: near
    def parts(wildcards):
        return expand("joined-{i}", i=sorted(glob_wildcards(checkpoints.split.get().output[0] + "/{i}.txt").i))
    rule all:
        input: parts, "tried", "drunk"
    rule pour:
        output: pipe("stream")
        shell: "(probe pour until=go-split && echo water) > {output}"
    rule drink:
        input: "stream"
        output: "drunk"
        shell: "cat {input} > {output}"
    rule near:
        output: temp("near")
        shell: "probe near && touch {output}"
    checkpoint split:
        input: "near"
        output: directory("parts")
        shell: "mkdir {output} && touch {output}/0.txt && probe split until=go-split && touch {output}/{{1,2,3}}.txt"
    rule inner:
        input: "parts/{i}.txt"
        output: temp("inner-{i}")
        group: "pair"
        shell: "probe inner-{wildcards.i} && touch {output}"
    rule outer:
        input: "inner-{i}"
        output: protected("joined-{i}")
        group: "pair"
        shell: "probe outer-{wildcards.i} until=go-outer && touch {output}"
    rule tried:
        output: "tried"
        retries: 1
        shadow: "minimal"
        resources: gpus=1, turn=lambda wildcards, attempt: attempt
        shell: "probe tried-{resources.turn} && [ {resources.turn} = 2 ] && probe wait until=go-end && touch {output}"
"""


def test_checkpoints_groups_retries_and_marked_files_go_on_as_they_were(local):
    (local.path / "elsewhere").mkdir()
    flags = ("--directory", "elsewhere", "--forceall", "--group-components", "pair=2", "--cores", "8")
    run = local.write(FEATURES).start(*flags)
    run.wait_until(lambda: local.seen("split") and local.seen("pour") and local.seen("wait"))
    run.kill()

    def resume():
        return local.command_line("resume", "--directory", "elsewhere")

    run = resume()
    run.wait_for_text("3 jobs adopted")
    local.open_gate("go-split")
    local.wait_for_probes(4, "outer")
    run.wait_until(lambda: len(local.journal("elsewhere").begun) == 9)
    run.kill()
    local.open_gate("go-outer")
    status = ("status", "--directory", "elsewhere")
    wait_for(lambda: "with 1 job running" in local.command_line(*status).finish())
    run = resume()
    run.wait_for_text("1 job adopted, and 2 ended meanwhile")
    local.open_gate("go-end")
    run.finish()
    assert set(starts(local).values()) == {1}
    assert len(starts(local)) == 14
    assert not (local.path / "elsewhere/near").exists() or SNAKEMAKE < (9, 11)  # which forgets it by itself
    assert_nothing_is_left(local, "--directory", "elsewhere")


def test_a_job_whose_allocation_was_lost_meanwhile_runs_again_and_the_gap_is_not_billed(on_cluster):
    run = on_cluster.rules(work=(1, "gpus=1", "echo once >> {output} && probe until=go")).start()
    (old,) = on_cluster.wait_for_probes(1)
    run.kill()
    on_cluster.site.cancel(old.allocation)
    wait_for(lambda: not on_cluster.site.live() and states(on_cluster) == {"0": "interrupted"})
    held = on_cluster.status()["totals"]["gpu_hours_held"]
    resumed = on_cluster.resume()
    on_cluster.wait_for_probes(2)
    assert not is_running(old.pid)
    first = on_cluster.journal().allocations[1]
    assert first.held_until(0) - first.started == pytest.approx(3600 * held)
    on_cluster.open_gate()
    resumed.finish()
    assert (on_cluster.path / "out/work-0").read_text() == "once\n"
    assert_nothing_is_left(on_cluster)


def test_a_hang_up_cancels_nothing(anywhere):
    anywhere.rules(work=(1, "gpus=1", "probe until=go"))
    with on_a_terminal(anywhere, anywhere.command()) as (run, _):
        (job,) = wait_for(anywhere.seen)
    assert run.returncode == -signal.SIGHUP
    resumed = anywhere.resume()
    resumed.wait_for_text("1 job adopted")
    assert is_running(job.pid)
    anywhere.open_gate()
    resumed.finish()
    assert starts(anywhere) == {"work-0": 1}


def test_a_reader_that_goes_away_cancels_nothing(local):
    """As when a connection without a terminal drops."""
    local.rules(work=(2, "gpus=1", GATED))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(local.command(), cwd=local.path, env=local.environment, **pipes) as run:
        wait_for(lambda: len(local.seen()) == 2)
        run.stdout.close()
        local.open_gate("go-0")
        wait_for(lambda: run.poll() is not None or local.journal().concluded)
        local.open_gate("go-1")
    assert run.returncode == 0
    assert starts(local) == {"work-0": 1, "work-1": 1}
    assert local.outputs() == ["work-0", "work-1"]


def test_a_death_in_the_last_hook_leaves_no_lock(local):
    local.rules(work=(1, "gpus=1", "probe"))
    local.write((local.path / "Snakefile").read_text() + 'onsuccess: shell("probe hook until=go")')
    run = local.start()
    local.wait_for_probes(1, "hook")
    assert "has finished" in local.resume().finish(ok=False)
    run.kill()
    local.open_gate()
    local.resume().finish()
    assert "has finished" in local.resume().finish(ok=False)
    assert starts(local)["work-0"] == 1
    local.run("--forceall")


def test_nothing_is_stopped_for_a_variable_that_was_forgotten_and_local_jobs_never_run_twice_at_once(local):
    local.environment["TEST_RATE"] = "0.1"
    run = local.write(FORGETFUL).write("old", "raw").start("--cores", "2")
    run.wait_until(lambda: local.seen("train") and local.seen("near"))
    (monitor,), (train,), (near,) = map(local.seen, ("monitor", "train", "near"))
    run.kill()
    del local.environment["TEST_RATE"]
    refusal = local.resume().finish(ok=False)
    assert "train, cannot be kept: its params changed" in refusal
    assert "Nothing was stopped. To keep those jobs, set TEST_RATE as before, or resume with --keep-changed" in refusal
    assert [is_running(job.pid) for job in (monitor, train, near)] == [True, True, False]
    local.write("newer", "raw")
    resumed = local.command_line("resume", "--keep-changed")
    resumed.wait_for_text("1 job adopted")
    local.open_gate()
    resumed.finish()
    assert starts(local) == {"monitor": 1, "prepare": 1, "train": 1, "near": 2}


def test_on_a_terminal_it_asks_before_it_stops_a_job(local):
    run = local.rules(work=(1, "gpus=1", "probe until=go")).start()
    (job,) = local.wait_for_probes(1)
    run.kill()
    local.rules(work=(1, "gpus=1", "probe"))
    for answer, code in (b"n\n", 1), (b"y\n", 0):
        assert is_running(job.pid)
        with on_a_terminal(local, ["snakemake-gpu", "resume"]) as (resume, terminal):
            os.write(terminal, answer)
            with contextlib.suppress(OSError):
                while os.read(terminal, 1000):
                    pass
            assert resume.wait() == code
    assert not is_running(job.pid)


def test_an_order_from_a_snakemake_that_was_taken_for_dead_does_not_count(local):
    run = local.rules(work=(1, "gpus=1", "probe until=go")).start()
    local.wait_for_probes(1)
    run.kill()
    resumed, folder = local.resume(), local.journal().folder.allocation(1)
    resumed.wait_for_text("1 job adopted")
    (order,) = (m for m in jsonl.Reader(folder.to_agent, ToAgent).read() if isinstance(m, RunJob))
    jsonl.append(folder.to_agent, structs.replace(order, job="late", id="late"))
    wait_for(lambda: local.journal().forecast and local.journal().forecast.time > time.time() - 1)
    local.open_gate()
    resumed.finish()
    assert starts(local) == {"work-0": 1}


def test_adopted_jobs_count_against_snakemakes_limits(local):
    run = local.rules(work=(6, "gpus=1, licence=1", "probe until=go")).start("--resources", "licence=1")
    local.wait_for_probes(1)
    run.kill()
    resumed = local.resume()
    resumed.wait_until(lambda: local.journal().session == 2 and local.journal().forecast)
    assert len(local.journal().jobs) == 1
    local.open_gate()
    resumed.finish()
    assert not any(overlap(job, other) for job in local.seen() for other in local.seen() if job.id != other.id)


def test_a_run_of_the_first_release_cannot_be_resumed(local):
    (folder := local.path / ".snakemake/gpu/20250101-000000-0000").mkdir(parents=True)
    shutil.copy(ROOT / "tests/journals/format-1.jsonl", folder / "journal.jsonl")
    lines = (folder / "journal.jsonl").read_text().splitlines(keepends=True)
    (folder / "journal.jsonl").write_text("".join(lines[:-1]))
    assert "another release, so it cannot be resumed. Once it is dead, run `snakemake-gpu cancel`" in (
        local.resume().finish(ok=False)
    )
