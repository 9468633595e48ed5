"""What `status` and the scheduler's queue show of a live run."""

import fcntl
import os
import pty
import re
import struct
import subprocess
import termios
import time

import pyte
import pytest

from snakemake_gpu_executor.cli.status import POLL_INTERVAL
from tests import gpu_stand_in
from tests.harness import TIMEOUT, wait_for


def watch_in_terminal(project, cleanup, columns=80, rows=24):
    """Returns the process of `status --watch`, and a function that waits for its output and returns the screen."""
    ours, theirs = pty.openpty()
    cleanup.callback(os.close, ours)
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
    environment = {name: value for name, value in project.environment.items() if name not in ("COLUMNS", "LINES")}
    watch = subprocess.Popen(
        ["snakemake-gpu", "status", "--watch"],
        cwd=project.path,
        env=environment | {"TERM": "xterm"},
        stdin=theirs,
        stdout=theirs,
    )
    cleanup.callback(watch.wait)
    cleanup.callback(watch.kill)
    os.close(theirs)
    screen = pyte.Screen(columns, rows)
    stream = pyte.ByteStream(screen)

    def read_screen():
        stream.feed(os.read(ours, 1 << 16))
        return "\n".join(screen.display)

    return watch, read_screen


def test_the_end_is_not_promised_before_slurm_expects_the_start(slurm):
    project = slurm(queue_wait=3240).rules(work=(1, "gpus=1, runtime=9", "probe"))
    run = project.start()
    run.wait_for_text("requested")

    def status_with_start():
        status = project.status()
        return status if status["allocations"][0].get("expected_start") and status["end"] else None

    start = wait_for(status_with_start)["allocations"][0]["expected_start"]
    assert start == pytest.approx(time.time() + 3240, abs=120)
    wait_for(lambda: project.status()["end"]["earliest"] >= start, timeout=30)
    assert re.search(r"pending +starts in 5\d min +BeginTime", project.tool("status"))


def test_the_queue_shows_each_allocations_job_and_keeps_a_comment_of_the_users(slurm):
    project = slurm().rules(
        commented=(1, "gpus=1, runtime=60, slurm_extra='--comment=mine'", "probe until=go"),
        work=(2, "gpus=1, runtime=60", "probe until=go"),
    )
    project.add_program("scontrol", f'echo "$@" >> {project.path}/calls; PATH=${{PATH#*:}} exec scontrol "$@"')
    project.add_program("squeue", f'echo "$@" >> {project.path}/calls; PATH=${{PATH#*:}} exec squeue "$@"')
    run = project.start()
    expected = {job.allocation: f"snakemake: work (i={job.name[-1]})" for job in project.wait_for_probes(2, "work")}
    expected[project.wait_for_probes(1, "commented")[0].allocation] = "mine"

    def comments():
        return dict(line.split(" ", 1) for line in project.site.run("squeue", "-h", "-o", "%i %k").splitlines())

    wait_for(lambda: (project.path / "calls").read_text().count("%k") == 3 and comments() == expected, "the comments")
    project.open_gate()
    run.finish()
    assert (project.path / "calls").read_text().count("update") == 2


@pytest.mark.parametrize(
    ("columns", "rows", "resources", "launcher", "running"),
    [(80, 24, "tasks=2, gpus_per_task=1", "snakemake-gpu launch", 2), (60, 20, "gpus=1", "", 4)],
)
def test_the_live_screen_fits_a_terminal_and_shows_each_gpu(
    local, cleanup, columns, rows, resources, launcher, running
):
    project = gpu_stand_in.install(local).rules(
        train_a_model_with_a_long_name=(
            30,
            resources,
            f"echo 'epoch [bold]3'; {launcher} probe mb=20480 busy=87 until=go",
        )
    )
    run = project.start("--cores", "8")
    project.wait_for_probes(2)
    _, read_screen = watch_in_terminal(project, cleanup, columns, rows)

    def shown():
        text = read_screen()
        return text if text.count(" 87% ") >= 2 and re.search("GPU-hours|Allocations: ", text) else None

    text = wait_for(shown, timeout=60)
    assert text.startswith(f"0 of 30 jobs done, {running} running, {30 - running} waiting.")
    assert re.search(r"GPU \d +87% +2\d\.\d/80 GB", text), text
    assert text.index(">..") < text.index("jobs ready and waiting") < text.index("87%")
    loads = [load["percent"] for job in project.status()["jobs"] for load in job.get("gpu_loads", ())]
    assert 87 in loads
    run.interrupt()
    run.finish(ok=False)


def test_the_live_screen_waits_for_the_first_run_but_a_script_does_not(local, cleanup):
    project = local.rules(work=(1, "gpus=1", "probe until=go"))
    assert "No run of" in project.tool("status", "--watch", ok=False)
    watch, read_screen = watch_in_terminal(project, cleanup)
    wait_for(lambda: "Waiting for a run" in read_screen())
    run = project.start()
    wait_for(lambda: "0 of 1 job done, 1 running." in read_screen())
    project.open_gate()
    run.finish()
    wait_for(lambda: "is finished" in read_screen())
    assert watch.wait(TIMEOUT) == 0


def test_the_live_screen_does_not_take_a_run_that_is_being_submitted_for_ended(slurm, cleanup):
    project = slurm().rules(work=(1, "gpus=1, runtime=5", "probe until=go"))
    watch, read_screen = watch_in_terminal(project, cleanup)
    wait_for(lambda: "Waiting for a run" in read_screen())
    # The run is recorded before its batch job is submitted, and this sbatch is slower than a poll.
    delay = f'[[ "$*" == *-main* ]] && sleep {2 * POLL_INTERVAL}'
    project.add_program("sbatch", f'{delay}; PATH=${{PATH#*:}} exec sbatch "$@"')
    project.tool("submit", "--jobs", "100")
    wait_for(lambda: "0 of 1 job done, 1 running." in read_screen())
    project.open_gate()
    wait_for(lambda: "is finished" in read_screen())
    assert watch.wait(TIMEOUT) == 0
    wait_for(lambda: not project.site.live())
