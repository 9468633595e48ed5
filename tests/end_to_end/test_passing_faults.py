"""Faults that pass must cost nothing."""

import shutil

import pytest

from snakemake_gpu_executor.sandbox.config import Node
from tests.harness import allocations, wait_for

# In a Snakefile: Snakemake's clock can be put forward, and its own long sleeps do that in place of waiting.
SKIPPING_CLOCK = """
import threading, time
if workflow.is_main_process:
    true_clock, true_sleep, skipped = time.monotonic, time.sleep, []
    time.monotonic = lambda: true_clock() + sum(skipped)
    def sleep(seconds):
        if seconds < 1 or threading.current_thread() is not threading.main_thread():
            return true_sleep(seconds)
        skipped.append(seconds)
        open("skipped", "w").write(str(sum(skipped)))
    time.sleep = sleep
"""
# As sitecustomize: agents see their mailbox as it was seven seconds ago.
LATE_MAILBOX = """
import builtins, io, time
true_open, versions = open, [(-100, b"")]
def late_open(path, *arguments, **options):
    if not str(path).endswith("to-agent.jsonl"):
        return true_open(path, *arguments, **options)
    with true_open(path, "rb") as file:
        versions.append((time.monotonic(), file.read()))
    return io.BytesIO([data for at, data in versions if at < time.monotonic() - 7][-1])
builtins.open = late_open
"""


def amend(project, before="", after=""):
    return project.write(before + (project.path / "Snakefile").read_text() + after)


def squeue_answers_with_nothing_on_request(project):
    """Once, when the file `blank` is there."""
    blank, asked = project.path / "blank", project.path / "asked"
    project.add_program(
        "squeue", f'rm {blank} 2>/dev/null && > {asked} && exit; echo >> {asked}; exec {shutil.which("squeue")} "$@"'
    )
    return lambda: not blank.exists() and asked.stat().st_size


@pytest.mark.long_wait
def test_a_queue_that_reads_as_empty_once_changes_nothing(slurm):
    project = slurm(nodes=[Node()]).rules(work=(2, "gpus=4, gpu_pack=0", "probe until=go"))
    was_asked_again = squeue_answers_with_nothing_on_request(project)
    run = project.start()
    run.wait_until(lambda: project.seen() and len(project.site.live()) == 2)
    project.open_gate("blank")
    run.wait_until(was_asked_again)
    project.open_gate()
    run.finish()
    assert len(project.seen()) == len(project.site.jobs()) == 2


@pytest.mark.long_wait
def test_a_queue_that_reads_as_empty_once_does_not_let_a_new_run_race_a_dead_ones_jobs(slurm):
    project = slurm().rules(work=(1, "gpus=1", "probe until=go"))
    run = project.start()
    project.wait_for_probes(1)
    run.kill()
    squeue_answers_with_nothing_on_request(project)
    project.open_gate("blank")
    run = project.start("--nolock", "--rerun-incomplete")
    run.wait_until(lambda: "left allocations" in run.output or len(project.seen()) > 1)
    assert len(project.seen()) == 1
    assert not (project.path / "blank").exists()


def test_at_the_end_an_allocation_that_the_queue_leaves_out_is_cancelled_all_the_same(slurm):
    project = slurm().rules(work=(1, "gpus=1", "probe"), last=(1, "", "probe until=go", "work"))
    hangs = '[ "$INNER" ] || { INNER=1 bash "$0"; exec sleep 1000; }'  # once its agent has left
    run = amend(project, "localrules: last\n").start("--gpu-setup", hangs)
    project.wait_for_probes(2)
    project.add_program("squeue", "true")
    project.open_gate()
    run.finish()
    wait_for(lambda: not project.site.live(), "an empty queue", timeout=20)


def test_submissions_that_fail_for_two_seconds_in_unknown_words_are_tried_again(on_cluster):
    name = {"slurm": "sbatch", "lsf": "bsub"}[on_cluster.site.name]
    on_cluster.add_program(
        name,
        "now=$(date +%s%3N); echo $now >> tries\n"
        "(( now < $(head -1 tries) + 2000 || $(wc -l < tries) <= 4 )) &&\n"  # on a slow machine too
        "echo 'The filter lost its database.' >&2 && exit 1\n"
        f'exec {shutil.which(name, path=on_cluster.site.environment["PATH"])} "$@"',
    )
    output = on_cluster.rules(work=(2, "gpus=1, runtime=1", "probe")).run()
    assert "The filter lost its database." in output
    assert len(on_cluster.seen()) == 2


def test_three_allocations_lost_at_once_fail_no_job(slurm):
    project = slurm().rules(work=(3, "gpus=1, gpu_pack=0", "probe"))
    project.open_gate("outage")
    setup = "if [ -e outage ]; then touch hit-$SLURM_JOB_ID; while [ -e outage ]; do sleep 0.1; done; exit 1; fi"
    run = project.start("--gpu-setup", setup)
    run.wait_until(lambda: len(list(project.path.glob("hit-*"))) == 3)
    (project.path / "outage").unlink()
    run.finish()
    assert [job["JobState"] for job in project.site.jobs()][:3] == ["FAILED"] * 3
    assert len(project.outputs()) == 3


def test_a_request_made_smaller_after_a_refusal_is_full_again_hours_later(slurm):
    is_wide = "string.match(job.tres_per_node or '', '[2-9]$')"
    refusal = "slurm.log_user('QOSMaxGRESPerJob'); return slurm.ERROR"
    project = slurm(submit_filter=f"if {is_wide} and not io.open(job.work_dir .. '/lifted') then {refusal} end")
    project.rules(early=(4, "gpus=1, runtime=1", "probe"), late=(4, "gpus=2, runtime=1", "probe", "pause"))
    pause = """
rule pause:
    input: expand("out/early-{i}", i=range(4))
    output: touch(expand("out/pause-{i}", i=range(4)))
    localrule: True
    run:
        shell("until [ -e lifted ]; do sleep 0.1; done")
        skipped.append(7200)
"""
    run = amend(project, SKIPPING_CLOCK, pause).start("--force-use-threads", "--gpu-idle-timeout", "0")
    run.wait_until(lambda: len(project.outputs()) == 4 and not project.site.live())
    project.open_gate("lifted")
    assert "a smaller allocation, for fewer jobs" in run.finish()
    assert len(allocations(project.seen("late"))) <= 2


@pytest.mark.parametrize(
    ("words", "timeout"), [("Access/permission denied", 60), ("Unable to contact slurm controller", 240)]
)
def test_a_site_that_cannot_be_read_is_waited_for_once_and_the_reason_given(slurm, words, timeout):
    project = slurm().rules(one=(3, "gpus=1", "probe"), other=(3, 'gpus=2, slurm_account="lab"', "probe"))
    project.add_program("scontrol", f"echo '{words}' >&2; exit 1")
    output = amend(project, SKIPPING_CLOCK).run("--keep-going", ok=False)
    assert timeout / 2 < float((project.path / "skipped").read_text()) <= timeout + 31
    verdict, summary = (line for line in output.splitlines() if "does not describe the site" in line)
    assert "Refused: 6 jobs of rules one, other." in summary
    assert words in verdict


def test_one_failure_to_read_another_cluster_fails_no_job(slurm):
    project = slurm().rules(work=(2, 'gpus=1, clusters="other"', "probe"))
    for name in ("scontrol", "sbatch", "squeue", "scancel"):  # the sandbox stands in for the other cluster
        once = "mkdir failed 2>/dev/null && echo 'Socket timed out' >&2 && exit 1" * (name == "scontrol")
        project.add_program(name, f"{once}\nexec {shutil.which(name)} ${{@/--clusters=*/}}")
    assert "Socket timed out" in project.run()
    assert len(project.seen()) == 2


def test_a_prolog_that_prints_more_than_a_pipe_holds_blocks_nothing(slurm):
    project = slurm().rules(work=(1, "gpus=1", "probe until=never"))
    project.add_program("srun", f'yes "Welcome to this node" | head -c 1000000; exec {shutil.which("srun")} "$@"')
    run = project.start()
    project.wait_for_probes(1)
    (worker,) = project.processes("agent.worker")
    for action in ("suspend", "kill"):
        for process in (worker, *worker.children()):
            getattr(process, action)()
    assert "its step died" in run.finish(ok=False)


def test_a_worker_that_does_not_read_a_long_command_blocks_no_other_job(local):
    local.rules(
        first=(1, "gpus=1", "probe"),
        pause=(1, "", "probe until=stopped", "first"),
        long=(1, "gpus=1", "probe", "pause"),
        neighbour=(1, "gpus=2", "probe until=go"),
    )
    run = amend(local, "localrules: pause\n").start("--config", f"word={'x' * 100_000}")

    def state_of(rule):
        return next((job.state for job in local.journal().jobs.values() if job.rule == rule), None)

    local.wait_for_probes(3)
    mark = local.seen("first")[0].env["SNAKEMAKE_GPU_STEP"]
    (worker,) = (p for p in local.processes("agent.worker") if p.environ()["SNAKEMAKE_GPU_STEP"] == mark)
    worker.suspend()
    try:
        local.open_gate("stopped")
        run.wait_until(lambda: state_of("long") == "starting")
        local.open_gate()
        run.wait_until(lambda: state_of("neighbour") == "succeeded")
    finally:
        worker.resume()
    run.finish()


def test_a_fuse_mount_that_caches_attributes_delays_no_message(local, cleanup):
    setup = local.move_to_fuse(cleanup) or pytest.skip("two FUSE mounts need root, bindfs and /dev/fuse")
    local.rules(first=(1, "gpus=1", "probe"), then=(1, "gpus=1", "probe", "first"))
    output = local.run("--gpu-setup", setup)
    assert local.outputs() == ["first-0", "then-0"]
    assert "shows writes late" not in output


@pytest.mark.long_wait
def test_a_file_system_that_shows_writes_late_all_the_same_is_named(local):
    local.rules(work=(1, "gpus=1", "probe")).write(LATE_MAILBOX, "late/sitecustomize.py")
    setup = ("--gpu-setup", f"export PYTHONPATH={local.path}/late:$PYTHONPATH")
    doctor = local.spawn(["snakemake-gpu", "doctor", "--backend", "local", "--submit", "--", *local.site.flags, *setup])
    assert local.run(*setup).count("a FUSE mount caches attributes") == 1
    assert "a FUSE mount caches attributes" in doctor.finish(ok=False)
    wait_for(lambda: not local.processes("agent"))
