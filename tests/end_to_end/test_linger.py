"""--gpu-linger keeps a run's allocations for the next."""

import json
import re
import time

from snakemake_gpu_executor.sandbox.config import Node
from tests.harness import allocations, wait_for

LINGER = ("--gpu-linger", "10m")
OURS = "TEST_(CHANGED|DROPPED|SAME|ADDED|.*SETUP)"
CODE = """
    import helper
    rule work:
        output: "out/work"
        resources: gpus=1, runtime=5
        params: word=helper.WORD
        shell: "probe work && echo {params.word} > {output} && test {params.word} != wrong"
"""


def linger(project, *flags, ok=True):
    return project.start(*LINGER, *flags).finish(ok)


def test_the_next_runs_use_the_allocation_with_their_own_code_and_environment(on_cluster):
    project = on_cluster.write(CODE).write("WORD = 'wrong'", "helper.py")
    project.environment |= {"TEST_CHANGED": "old", "TEST_DROPPED": "old", "TEST_SAME": "old"}
    output = linger(project, "--gpu-setup", "export TEST_SETUP=old TEST_OLD_SETUP=old", ok=False)
    (held,) = project.site.live()
    assert f"Allocation {held}, with 1 GPU on" in output
    assert "is held for the next run here until" in output
    assert "To give it back now: snakemake-gpu cancel" in output
    assert [allocation["state"] for allocation in project.status()["allocations"]] == ["lingering"]

    project.write("WORD = 'mended'", "helper.py")
    del project.environment["TEST_DROPPED"]
    project.environment |= {"TEST_CHANGED": "a 'secret'\n$(x)", "TEST_ADDED": "new"}
    linger(project, "--gpu-setup", 'export TEST_SETUP="new$TEST_SETUP"')
    first, second = project.seen()
    assert (project.path / "out/work").read_text() == "mended\n"
    ours = {name: value for name, value in second.env.items() if re.fullmatch(OURS, name)}
    assert ours == {"TEST_CHANGED": "a 'secret'\n$(x)", "TEST_ADDED": "new", "TEST_SAME": "old", "TEST_SETUP": "new"}
    assert (second.gpus, second.env.keys() - ours.keys()) == (
        first.gpus,
        {n for n in first.env if not re.fullmatch(OURS, n)},
    )
    assert not [path for path in project.path.glob(".snakemake/gpu/**/*.*") if b"secret" in path.read_bytes()]

    assert "held for the next run" not in project.run("--force")
    assert allocations(project.seen()) == {str(held)}
    assert len(project.seen()) == 3
    assert len(project.site.jobs()) == 1


def test_the_agent_keeps_the_deadline_and_the_report_counts_the_wait(on_cluster):
    run = on_cluster.rules(work=(1, "gpus=1", "probe")).start("--gpu-linger", "6S", "--gpu-orphan-timeout", "2")
    run.finish()
    until = on_cluster.journal().allocations[1].lingers_until
    wait_for(lambda: not on_cluster.site.live(), "the agent to leave", timeout=60)
    assert time.time() > until
    report = json.loads(on_cluster.tool("report", "--json"))
    assert 3600 * (report["totals"]["gpu_hours_held"] - report["totals"]["gpu_hours_used"]) >= 6
    assert "0.002 lingered after the run" in on_cluster.tool("report")
    assert [allocation["state"] for allocation in on_cluster.status()["allocations"]] == ["ended"]
    on_cluster.run("--forceall")
    assert len(allocations(on_cluster.seen())) == 2


def test_one_that_is_in_the_way_goes_and_cancel_gives_the_rest_back(slurm):
    project = slurm(nodes=[Node()]).rules(small=(1, "gpus=1", "probe"), large=(1, "gpus=4", "probe"))
    linger(project, "out/small-0")
    assert "waiting jobs need another allocation instead" in linger(project, "out/large-0")
    assert project.site.live() == [project.seen("large")[0].allocation]
    assert "Cancelled allocation" in project.tool("cancel")
    assert not project.site.live()


def test_an_interrupt_keeps_nothing(slurm):
    project = slurm().rules(work=(2, "gpus=1, runtime=60", "probe until=go-{wildcards.i}"))
    project.open_gate("go-0")
    run = project.start(*LINGER)
    run.wait_for_text("1 of 3 steps")
    run.interrupt()
    run.finish(ok=False)
    wait_for(lambda: not project.site.live(), timeout=60)


def test_a_run_that_took_an_allocation_over_can_be_resumed(on_cluster):
    on_cluster.rules(work=(2, "gpus=1, runtime=5", "probe until=go-{wildcards.i}")).open_gate("go-0")
    linger(on_cluster, "out/work-0")
    run = on_cluster.start(*LINGER)
    on_cluster.wait_for_probes(2)
    run.kill()
    resumed = on_cluster.resume()
    resumed.wait_for_text("1 job adopted")
    on_cluster.open_gate("go-1")
    assert "is held for the next run" in resumed.finish()
    on_cluster.run("--force", "out/work-0")
    assert (len(on_cluster.seen()), len(on_cluster.site.jobs())) == (3, 1)


def test_where_nothing_is_submitted_it_says_that_it_has_no_effect(local):
    assert "--gpu-linger has no effect here" in local.rules(work=(1, "gpus=1", "probe")).run(*LINGER)
    assert not local.processes("agent")


def test_a_job_without_a_runtime_does_not_start_in_an_allocation_with_little_time_left(slurm):
    project = slurm().rules(short=(1, "gpus=1, runtime=2", "probe"), open_ended=(1, "gpus=1", "probe"))
    linger(project, "out/short-0")
    project.run("out/open_ended-0")
    assert len(allocations(project.seen())) == 2
