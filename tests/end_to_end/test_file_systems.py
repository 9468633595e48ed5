"""File systems that lag or fail, and clocks that jump."""

from snakemake_gpu_executor.controller import recording


def test_success_waits_for_outputs_that_become_visible_late(local):
    """The job's output is hidden between the worker's report and Snakemake's look, as NFS would hide it."""
    local.write(
        """
        import os, threading
        if workflow.is_main_process:
            real, hidden = {"stat": os.stat, "lstat": os.lstat}, threading.Event()
            def hide(name):
                def look(path, **options):
                    if str(path).endswith("late") and not os.access("visible", os.F_OK):
                        if os.access("late", os.F_OK):
                            open("looks", "a").write("x")
                        raise FileNotFoundError(2, "hidden", str(path))
                    return real[name](path, **options)
                return look
            os.stat, os.lstat = hide("stat"), hide("lstat")
        rule work:
            output: "late"
            shell: "touch {output}"
        """
    )
    run = local.start("--latency-wait", "0")
    run.wait_until(lambda: (local.path / "looks").exists() and (local.path / "looks").stat().st_size > 20)
    local.open_gate("visible")
    run.finish()
    assert (local.path / "late").exists()


def test_a_full_disk_ends_the_run_clearly_and_leaks_nothing(slurm):
    project = slurm().rules(work=(1, "gpus=1", "probe until=never"))
    run = project.start("--gpu-orphan-timeout", "8")
    project.wait_for_probes(1)
    (project.path / "full").symlink_to("/dev/full")
    (project.path / "full").replace(project.journal().folder.heartbeat)
    assert "No space left on device" in run.finish(ok=False)
    assert not project.site.live()
    assert project.outputs() == []


def test_a_file_system_that_fails_for_a_while_kills_nothing(local):
    run = local.rules(work=(1, "gpus=1", "probe until=go")).start()
    local.wait_for_probes(1)
    heartbeat = local.journal().folder.heartbeat
    (local.path / "full").symlink_to("/dev/full")
    (local.path / "full").replace(heartbeat)
    run.wait_for_text("cannot be written")
    heartbeat.unlink()
    local.open_gate()
    run.finish()
    assert len(local.seen()) == 1


def test_clocks_that_jump_kill_nothing(local):
    """The wall clock of all our own code jumps while a job runs: in Snakemake, the agent, and the job's supervisor."""
    local.write(
        """
        import os, sys, time
        true_time, days = time.time, os.path.join(os.path.dirname(__file__), "days")
        def jumping():
            is_ours = sys._getframe(1).f_globals["__name__"].startswith(("snakemake_gpu_executor", "__main__"))
            return true_time() + 86400 * int(os.readlink(days)) * is_ours
        time.time = jumping
        open(f"{days}-{os.getpid()}", "w").close()
        """,
        "skew/sitecustomize.py",
    )

    def jump_to(days):
        (local.path / "skew/next").symlink_to(str(days))
        (local.path / "skew/next").replace(local.path / "skew/days")

    jump_to(0)
    local.environment["PYTHONPATH"] = str(local.path / "skew")
    local.rules(first=(1, "gpus=1, runtime=5", "probe until=go"), then=(1, "gpus=1", "probe until=end", "first"))
    run = local.spawn(local.command("--gpu-orphan-timeout", "8"))
    local.wait_for_probes(1)
    assert (local.path / f"skew/days-{local.processes('agent')[0].pid}").exists()
    beats = local.journal().folder.allocation(1).to_pool
    for number, (days, gate) in enumerate([(5, "go"), (-3, "end")], start=1):
        local.wait_for_probes(number)
        jump_to(days)
        size = beats.stat().st_size
        run.wait_until(lambda size=size: beats.stat().st_size > size, "a sign of life")
        local.open_gate(gate)
    run.finish()
    record = local.journal()
    jumps = [record.jobs["2.1"].queued, record.finished]
    assert [round((at - record.header.time) / 86400) for at in jumps] == [5, -3]
    turns = [turn.now for turn in recording.read(record.folder.recording)[1]]
    assert max(turns) - min(turns) < 86400
    assert (len(record.allocations), len(local.seen())) == (1, 2)
