"""No run can hurt another: not by resuming, by unlocking, or from a copy of the project."""

import copy
import os
import shutil

import pytest

from tests.harness import is_running, wait_for

WORK = "probe until=go-$TEST_RUN && echo $TEST_RUN >> {output}"
LINGER = ("--gpu-linger", "10m")
DATABASE = pytest.param(("--persistence-backend", "db"), marks=pytest.mark.since_snakemake(9, 20), id="database")


def start(project, name, *flags, executor="gpu"):
    project.environment["TEST_RUN"] = name
    return project.start(*flags) if executor == "gpu" else project.snakemake("--cores", "2", *flags)


def give_up_a_dead_run(project, *flags):
    """Returns its name."""
    run = start(project, "first", *flags)
    project.wait_for_probes(1)
    run.kill()
    project.tool("cancel")
    project.snakemake("--unlock").finish()
    return project.journal().folder.name


def elsewhere(project, name):
    other = copy.copy(project)
    other.path = project.path.with_name(name)
    return other


@pytest.mark.parametrize("executor", ["gpu", "local"])
def test_resume_refuses_what_a_later_run_holds_or_has_made(anywhere, executor):
    project = anywhere.rules(work=(1, "gpus=1", WORK))
    dead = give_up_a_dead_run(project)
    later = start(project, "later", "--rerun-incomplete", executor=executor)
    project.wait_for_probes(2)
    project.environment["TEST_RUN"] = "resumed"
    project.open_gate("go-resumed")
    assert "another run has locked out/work-0" in project.tool("resume", "--run", dead, ok=False)
    project.open_gate("go-later")
    later.finish()
    assert "a later run has made out/work-0" in project.tool("resume", "--run", dead, ok=False)
    assert project.contents() == {"work-0": "later"}
    assert len(project.seen()) == 2


def test_resume_refuses_while_the_job_of_a_later_run_without_a_lock_runs(local):
    dead = give_up_a_dead_run(local.rules(work=(1, "gpus=1", WORK)))
    later = start(local, "later", "--rerun-incomplete", "--nolock")
    local.wait_for_probes(2)
    later.kill()
    local.environment["TEST_RUN"] = "resumed"
    local.open_gate("go-resumed")
    assert "is making out/work-0" in local.tool("resume", "--run", dead, ok=False)


def test_a_forced_run_does_not_replace_what_it_had_not_begun(local):
    local.rules(work=(1, "gpus=1", WORK), then=(1, "gpus=1", WORK, "work"))
    dead = give_up_a_dead_run(local, "--forceall")
    local.open_gate("go-later")
    start(local, "later", "--rerun-incomplete", executor="local").finish()
    assert "a later run has made out/then-0 and 1 more" in local.tool("resume", "--run", dead, ok=False)


def test_resume_goes_on_after_an_unlock_and_a_run_on_other_targets(local):
    local.rules(work=(2, "gpus=1", WORK))
    dead = give_up_a_dead_run(local, "out/work-0")
    local.open_gate("go-later")
    start(local, "later", "out/work-1").finish()
    local.tool("resume", "--run", dead)
    assert local.contents() == {"work-0": "later", "work-1": "later"}


@pytest.mark.parametrize("backend", [pytest.param((), id="files"), DATABASE])
def test_only_a_runs_own_lock_is_lifted_when_it_resumes_and_when_it_ends(local, backend):
    local.rules(work=(2, "gpus=1", WORK))
    doomed = start(local, "doomed", "out/work-0", *backend)
    local.wait_for_probes(1)
    dead = local.journal().folder.name
    other = start(local, "other", "out/work-1", *backend)
    local.wait_for_probes(2)
    doomed.kill()
    local.open_gate("go-third")

    def is_locked(target):
        third = start(local, "third", target, "--rerun-incomplete", "--force", *backend, executor="local")
        return third.process.wait() != 0 and "cannot be locked" in third.output

    resumed = local.command_line("resume", "--run", dead)
    resumed.wait_for_text("1 job adopted")
    assert is_locked("out/work-0")
    assert is_locked("out/work-1")
    local.open_gate("go-doomed")
    resumed.finish()
    assert is_locked("out/work-1")
    local.open_gate("go-other")
    other.finish()
    assert local.contents() == {"work-0": "doomed", "work-1": "other"}
    assert not is_locked("out/work-0")


def test_a_copy_can_neither_take_nor_cancel_the_originals_allocation(on_cluster):
    project, twin = on_cluster.rules(work=(1, "gpus=1, runtime=5", WORK)), elsewhere(on_cluster, "copy")
    project.open_gate("go-first")
    start(project, "first", *LINGER).finish()
    shutil.copytree(project.path, twin.path, symlinks=True)
    run = start(project, "second", "--forceall")
    _, job = project.wait_for_probes(2)
    assert "is a copy of the one in" in twin.tool("cancel")
    start(twin, "first", "--forceall").finish()
    assert is_running(job.pid)
    assert project.seen()[-1].allocation != job.allocation
    project.open_gate("go-second")
    run.finish()
    assert (project.contents(), twin.contents()) == ({"work-0": "second"}, {"work-0": "first"})
    assert len(project.seen()) == 3


def test_a_copy_of_a_dead_run_owns_nothing(anywhere):
    project, twin = anywhere.rules(work=(1, "gpus=1", WORK)), elsewhere(anywhere, "copy")
    run = start(project, "first")
    (job,) = project.wait_for_probes(1)
    run.kill()
    shutil.copytree(project.path, twin.path, symlinks=True)
    twin.tool("cancel")
    assert is_running(job.pid)
    for words in (("resume",), ("cancel", "work")):
        assert "is a copy of the one in" in twin.tool(*words, ok=False)
    project.open_gate("go-first")
    project.resume().finish()
    assert len(project.seen()) == 1


def test_a_moved_project_with_a_dead_run_says_so_and_can_cancel(anywhere):
    project, moved = anywhere.rules(work=(1, "gpus=1", WORK)), elsewhere(anywhere, "moved")
    run = start(project, "first")
    (job,) = project.wait_for_probes(1)
    run.kill()
    project.path.rename(moved.path)
    assert f"began in {project.path}, and its jobs cannot follow" in moved.tool("resume", ok=False)
    assert "cannot follow" in moved.spawn(moved.command()).finish(ok=False)
    assert "Cancelled allocation" in moved.tool("cancel")
    assert not project.site.live()
    wait_for(lambda: not is_running(job.pid))


def test_a_moved_project_gives_back_what_lingers_and_runs_at_once(on_cluster):
    project, moved = on_cluster.rules(work=(1, "gpus=1, runtime=5", "true")), elsewhere(on_cluster, "moved")
    project.start(*LINGER).finish()
    project.path.rename(moved.path)
    run = moved.start("--forceall")
    run.wait_until(lambda: "has moved from" in run.output or "taken over" in run.output)
    assert "has moved from" in run.output
    run.finish()
    assert not project.site.live()


@pytest.mark.long_wait
def test_an_allocation_whose_agent_does_not_answer_is_not_taken_over(on_cluster):
    project = on_cluster.rules(work=(1, "gpus=1, runtime=5", "probe"))
    project.start(*LINGER).finish()
    (agent,), (kept,) = project.processes("agent"), project.site.live()
    agent.suspend()
    run = project.start("--forceall")
    run.wait_until(lambda: "taken over" in run.output)
    assert f"Allocation {kept} is not taken over" in run.output
    run.finish()
    assert project.site.live() == [kept]
    agent.resume()
    wait_for(lambda: not project.site.live())


def test_a_run_goes_on_if_another_lifts_every_lock_while_it_starts(local):
    """Between locking and making its executor, Snakemake may deploy software for minutes."""
    local.write("""
        import shutil
        from snakemake.dag import DAG
        postprocess = DAG.postprocess
        async def unlocking(dag, **options):
            if options.get("check_initial"):
                shutil.rmtree(".snakemake/locks", ignore_errors=True)
            await postprocess(dag, **options)
        DAG.postprocess = unlocking
        rule work:
            output: touch("out/work")
            shell: "true"
    """).run()
    assert local.outputs() == ["work"]


@pytest.mark.parametrize("backend", [pytest.param((), id="files"), DATABASE])
@pytest.mark.parametrize("flag", [("--until", "work"), ("--omit-from", "then")], ids=["until", "omit-from"])
def test_a_run_of_a_part_of_the_workflow_leaves_no_lock(local, backend, flag):
    local.rules(work=(1, "gpus=1", "true"), then=(1, "gpus=1", "true", "work"))
    local.run(*backend, *flag)
    local.run(*backend)
    assert local.outputs() == ["then-0", "work-0"]


@pytest.mark.parametrize("early", ["true", "touch {output}"], ids=["missing", "begun"])
def test_a_runs_own_failed_attempt_is_not_taken_for_a_later_run(local, early):
    """Snakemake records a failure by the submit host's clock, which may be ahead of the file server's."""
    work = f"test -e failed || ! touch failed || exit 1; {early}; probe until=go"
    run = local.rules(work=(1, "gpus=1", work)).start("--retries", "1")
    local.wait_for_probes(1)
    run.kill()
    os.utime(local.journal().folder.heartbeat_of(1), (1, 1))
    local.open_gate()
    local.tool("resume")
    assert local.outputs() == ["work-0"]
