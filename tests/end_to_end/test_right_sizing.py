"""Sizes, "auto" and MPS. The schedulers are as elsewhere, and the GPUs are stand-ins."""

import json
import signal
from collections import Counter

import psutil
import pytest

from snakemake_gpu_executor.sandbox.config import Node
from tests import gpu_stand_in
from tests.harness import allocations, assert_no_gpu_held_twice, max_at_once, wait_for

ONE_GPU = ("--gpu-max-gpus", "1", "--cores", "16")


def parts(seen):
    return [round(float(record.env.get("SNAKEMAKE_GPU_FRACTION", 1)), 2) for record in seen]


def sharers(seen):
    """The most jobs at once on each GPU."""
    return sorted(max_at_once([r for r in seen if r.gpus == [gpu]]) for gpu in {r.gpus[0] for r in seen})


def test_sizes_fill_a_device_and_leave_room_for_each_context(anywhere):
    # Without their contexts, four would fit.
    project = anywhere.rules(work=(6, 'gpus="20 gb", mem_mb=200', "probe meet=3"))
    project.run("--gpu-device-memory", "80GB", *ONE_GPU)
    seen = project.seen()
    assert sharers(seen) == [3]
    limits = {(r.env["SNAKEMAKE_GPU_MEMORY_MB"], r.env["PYTORCH_ALLOC_CONF"]) for r in seen}
    assert len(limits) == 1 and limits.pop()[0] == "19074"
    assert [round(start.gpus, 2) for job in project.journal().jobs.values() for start in job.starts] == parts(seen)


def test_the_agent_tells_the_memory_and_sizes_share_with_fractions(local):
    project = gpu_stand_in.install(local).rules(
        sized=(2, 'gpus=lambda wildcards, attempt: f"{17 * attempt}GiB"', "probe like=jax mb=17000 meet=4"),
        part=(2, 'gpus="1/4"', "probe like=jax meet=4"),
    )
    project.run("--cores", "8")
    assert sharers(project.seen()) == [4]
    for record in project.seen("sized"):  # the frameworks get all of the size
        assert float(record.env["XLA_PYTHON_CLIENT_MEM_FRACTION"]) * 81559 == pytest.approx(17 * 1024, abs=10)


def test_while_the_memory_is_unknown_a_job_gets_a_whole_gpu(local):
    output = gpu_stand_in.install(local, no_nvml=True).rules(work=(4, 'gpus="2GB"', "probe meet=4")).run()
    assert_no_gpu_held_twice(local.seen())
    assert output.count("set --gpu-device-memory") == 1


def test_a_size_that_this_machine_lacks_fails_before_the_job_starts(local):
    output = gpu_stand_in.install(local, 24564).rules(work=(2, 'gpus="30GiB"', "probe")).run(ok=False)
    assert "asks for 30 GiB of GPU memory, but the largest available GPU has 24 GiB" in output
    assert local.seen() == []


def test_the_names_of_models_choose_the_nodes_and_refuse_what_none_holds(slurm):
    project = slurm(nodes=[Node([("v100", 4)]), Node([("h200", 4)])]).rules(
        first=(1, "gpus=1", "probe"), huge=(1, 'gpus="1TB"', "probe", "first")
    )
    assert "the largest available GPU has 141 GiB (h200)" in project.run(ok=False)
    assert project.site.jobs() == []
    project.rules(work=(4, 'gpus="60GB", mem_mb=200', "probe meet=4")).run()
    assert ({record.node for record in project.seen()}, sharers(project.seen())) == ({"n2"}, [2, 2])


def test_a_card_that_turns_out_too_small_is_left_and_the_next_run_knows(slurm):
    project = gpu_stand_in.install(slurm(nodes=[Node(), Node(cpus=32)]), {"n1": 40960, "n2": 81920})
    project.rules(work=(1, 'gpus="60GB"', "probe mb=57000")).run()
    asked = len(project.site.jobs())
    project.run("--forceall")
    assert ([record.node for record in project.seen()], asked, len(project.site.jobs())) == (["n2"] * 2, 2, 3)


def test_a_request_that_was_queued_before_the_memory_was_known_is_used_and_the_next_run_shares(slurm):
    project = gpu_stand_in.install(slurm(nodes=[Node([("tesla", 4)])])).rules(
        work=(3, 'gpus="9GB", mem_mb=200', "probe meet=3")
    )
    project.run("--gpu-prefer", "cost")
    assert (sharers(project.seen()), len(project.site.jobs())) == ([1, 1, 1], len(allocations(project.seen())))
    project.run("--forceall")
    assert sharers(project.seen()[3:]) == [3]


def test_auto_measures_on_a_whole_gpu_and_then_shares(anywhere):
    # The first is measured at 8 GB, however much JAX would grab, so that four could share.
    command = "probe like=jax mb=8000 sampled=1 $(mkdir once 2>/dev/null || echo meet=4)"
    project = gpu_stand_in.install(anywhere).rules(work=(5, 'gpus="auto", mem_mb=200', command))
    project.run(*ONE_GPU)
    assert parts(project.seen()) == [1, *[0.25] * 4]


UNEVEN = """
rule all:
    input: expand("out/{i}", i=config["jobs"])
rule prepare:
    output: temp(touch("in/{i}"))
    localrule: True
rule work:
    input: "in/{i}"
    output: protected("out/{i}")
    resources: gpus="auto"
    shell: "cat {input}; probe {wildcards.i} like=torch sampled=1 $(options {wildcards.i}) 2> e; echo ok >> {output}"
"""


@pytest.mark.parametrize(
    ("how", "flags", "said"),
    [
        ("", (), "exit code 1 on a shared GPU"),
        ("adapts=cpu", (), "it left the GPU unused"),
        ("adapts=batch", ("--gpu-mps",), "far more than its rule's earlier jobs"),
    ],
    ids=["fails unseen", "falls back", "sizes its batch"],
)
def test_an_uneven_job_has_the_result_that_it_has_on_a_whole_gpu(local, how, flags, said):
    local.add_program("options", f"case $1 in big) echo mb=20000 {how};; *) echo mb=1000 {how};; esac")
    gpu_stand_in.install(local).write(UNEVEN).run(*ONE_GPU, *flags, "--config", "jobs=[first]")
    output = local.run(*ONE_GPU, *flags, "--config", "jobs=[big,a,b,c,d,e]")
    last = local.seen("big")[-1]
    assert (parts([last]), last.env["TEST_GPU_MB"]) == ([1], "20000")
    assert (output.count("uses none of its retries"), said in output) == (1, True)
    assert set(local.contents().values()) == {"ok"}


def test_a_suspect_result_does_not_pass_for_finished_when_the_run_dies(local):
    local.add_program("options", "case $1 in big) echo mb=70000 adapts=cpu until=go;; *) echo mb=1000;; esac")
    gpu_stand_in.install(local).write(UNEVEN).run(*ONE_GPU, "--config", "jobs=[first]")
    run = local.start(*ONE_GPU, "--config", "jobs=[big,a]")
    local.wait_for_probes(1, "big")
    run.kill()
    local.open_gate()
    wait_for(lambda: "left the GPU unused" in json.dumps(local.status()), "its end")
    assert "big" not in local.outputs()
    local.resume().finish()
    assert [record.env["TEST_GPU_MB"] for record in local.seen("big")] == ["0", "70000"]


@pytest.mark.parametrize("gpus", ["auto", "1/2"])
def test_an_output_is_not_updated_twice(local, gpus):
    gpu_stand_in.install(local).write(
        f"""
        rule all:
            input: expand("out/{{i}}", i=list("abc"))
        rule work:
            output: update("out/{{i}}")
            resources: gpus="{gpus}"
            shell: "probe {{wildcards.i}} sampled=1; echo 'CUDA out of memory; retrying'; echo more >> {{output}}"
        """
    )
    for name in "abc":
        local.write("old ", f"out/{name}")
    local.run(*ONE_GPU, "--forceall")
    assert set(local.contents().values()) == {"old more"}
    assert set(parts(local.seen())) == {1 if gpus == "auto" else 0.5}


@pytest.mark.parametrize(("gpus", "tries"), [("1/4", [0.25, 1]), ("10GB", [0.13])])
def test_any_failure_under_a_limit_that_is_no_size_earns_one_run_alone(local, gpus, tries):
    gpu_stand_in.install(local).rules(work=(1, f'gpus="{gpus}"', "probe exit=3")).run(ok=False)
    assert parts(local.seen()) == tries


def test_a_fraction_that_met_its_limit_runs_again_alone_and_after_three_such_the_rest_start_so(local):
    command = "probe sampled=1; [ -z ${{SNAKEMAKE_GPU_FRACTION-}} ] || echo 'CUDA out of memory; using the CPU'"
    project = gpu_stand_in.install(local).rules(work=(8, 'gpus="1/2"', command))
    output = project.run(*ONE_GPU, "--jobs", "1")
    assert parts(project.seen()) == [0.5, 1] * 3 + [1] * 5
    assert "Many jobs of rule work had to run again" in output


def test_two_jobs_at_a_time_get_half_the_card_each(local):
    project = gpu_stand_in.install(local).rules(work=(7, 'gpus="auto"', "probe mb=1000 sampled=1"))
    project.run(*ONE_GPU, "--jobs", "2")
    # On a busy machine the first sharers can be so slow that later jobs rightly get the whole card.
    later_parts = parts(project.seen()[1:])
    assert later_parts[0] == min(later_parts) == 0.5


def test_a_job_that_ends_at_once_brings_no_warning_about_nvml(local):
    assert "NVML" not in gpu_stand_in.install(local).rules(work=(2, 'gpus="auto"', "true")).run()


@pytest.mark.parametrize("how", ["cancel", "overrun", "self-cancel"])
def test_under_mps_a_job_is_taken_off_the_gpu_and_paused_before_we_kill_it(slurm, how):
    project = gpu_stand_in.install(slurm()).rules(
        neighbour=(1, 'gpus="10GB", mem_mb=200, runtime=10', "probe until=go"),
        victim=(1, 'gpus="10GB", mem_mb=200, runtime=1', "end_me & probe until=never"),
    )
    project.add_program("end_me", "until [ -e end ]; do sleep 0.1; done; scancel $SLURM_JOB_ID")
    stand_ins = project.environment["PYTHONPATH"]
    advance = project.give_agents_a_clock()
    project.environment["PYTHONPATH"] += f":{stand_ins}"
    run = project.start("--gpu-mps", "-k", "--gpu-device-memory", "80GB", "--gpu-overrun-grace", "5", *ONE_GPU)
    project.wait_for_probes(2)
    if how == "cancel":
        project.command_line("cancel", "victim")
    elif how == "overrun":
        advance(60)
    else:
        project.open_gate("end")
    victim = psutil.Process(project.seen("victim")[0].pid)
    terminated = project.path.with_name("gpus") / f"terminated-{victim.pid}"
    run.wait_until(lambda: terminated.exists() and victim.status() == psutil.STATUS_STOPPED, "the victim's pause")
    run.wait_for_text("Error in job")
    project.open_gate()
    run.finish(ok=False)
    assert (len(project.seen()), project.outputs()) == (2, ["neighbour-0"])


@pytest.mark.parametrize(
    ("faults", "options", "said"),
    [
        ({"no_nvml": True}, "", "on its node, where NVML cannot be used"),
        ({"foreign_pids": True}, "sampled=1", "NVML shows no GPU memory under its job's processes"),
    ],
    ids=["no NVML", "container"],
)
def test_auto_keeps_whole_gpus(local, faults, options, said):
    output = gpu_stand_in.install(local, **faults).rules(work=(3, 'gpus="Auto"', f"probe {options}")).run(*ONE_GPU)
    assert parts(local.seen()) == [1, 1, 1]
    assert output.count("keeps whole GPUs") == 1 and said in output


def test_a_job_that_passes_its_fraction_still_runs_and_one_that_passes_its_size_does_not(local):
    project = gpu_stand_in.install(local).rules(
        part=(1, 'gpus="1/8"', "probe like=torch mb=20000"), sized=(1, 'gpus="10GB"', "probe like=torch mb=20000")
    )
    assert "out of its part of the GPU's memory on a 80 GB card (raise gpus)" in project.run("--keep-going", ok=False)
    assert (project.outputs(), parts(project.seen())) == (["part-0"], [1])


def test_under_mps_a_greedy_job_fails_alone_and_those_lost_to_a_fault_run_again_side_by_side(anywhere):
    project = gpu_stand_in.install(anywhere).rules(
        modest=(2, 'gpus="10GB", mem_mb=200', "probe mb=9000 sampled=1 until=go"),
        greedy=(1, 'gpus="10GB", mem_mb=200', "probe mb=11000"),
        faulty=(1, 'gpus="10GB", mem_mb=200', "until [ -e fault ]; do sleep 0.1; done; probe fault=3 until=go"),
    )
    run = project.start("--gpu-mps", "--keep-going", "--gpu-device-memory", "80GB", *ONE_GPU)
    run.wait_for_text("out of its part of the GPU's memory")
    (daemon,), seen = gpu_stand_in.daemons(project), project.wait_for_probes(2)
    assert [(r.env["TEST_MPS"], r.gpus, r.end) for r in seen] == [(daemon["folder"], [daemon["gpu"]], None)] * 2
    project.open_gate("fault")
    run.wait_until(lambda: run.output.count("ended every job on its GPU under MPS") == 3)
    project.wait_for_probes(5)
    project.open_gate()
    assert "do not reach the MPS daemon" not in run.finish(ok=False)
    assert project.outputs() == ["faulty-0", "modest-0", "modest-1"]
    again = project.seen()[2:]
    assert ([r.env["TEST_MPS"] for r in again], sharers(again)) == ([""] * 3, [3])
    assert gpu_stand_in.leftovers(project) == []


@pytest.mark.parametrize("end", ["interrupt", "worker", "agent", "scancel"])
def test_each_shared_device_has_a_daemon_that_ends_with_the_allocation(slurm, request, end):
    project = gpu_stand_in.install(slurm() if end == "scancel" else request.getfixturevalue("local"))
    run = project.rules(work=(4, 'gpus="1/2"', "probe until=go")).start("--gpu-mps", "--gpu-max-reruns", "0")
    seen = project.wait_for_probes(4)
    assert sorted(Counter((r.gpus[0], r.env["TEST_MPS"]) for r in seen).values()) == [2, 2]
    assert sorted(daemon["gpu"] for daemon in gpu_stand_in.daemons(project)) == sorted({r.gpus[0] for r in seen})
    if end == "interrupt":
        run.interrupt()
    for process in project.processes({"worker": "agent.worker", "agent": "agent"}.get(end)):
        process.send_signal(signal.SIGKILL)
    for job_id in allocations(seen) if end == "scancel" else ():
        project.site.cancel(job_id)
    run.finish(ok=False)
    wait_for(lambda: not gpu_stand_in.leftovers(project), "the daemons' end")


@pytest.mark.parametrize(
    ("failure", "said"),
    [
        ("site", "since the site runs its own"),
        ("missing", "since nvidia-cuda-mps-control is not on the node's PATH"),
        ("no_daemon", "does not start. It said: Failed to start the MPS control daemon"),
        ("no_nvml", "since NVML does not show the GPU"),
        ("container", "Jobs of rule work do not reach the MPS daemon"),
    ],
)
def test_where_mps_cannot_be_had_jobs_share_without_it_and_the_user_is_told_once(local, failure, said):
    project = gpu_stand_in.install(local, **{failure: True})
    if failure == "site":
        project.environment["CUDA_MPS_PIPE_DIRECTORY"] = str(project.tmp)
    if failure == "missing":
        (project.bin / "nvidia-cuda-mps-control").unlink()
    command = "env -u CUDA_MPS_PIPE_DIRECTORY probe" if failure == "container" else "probe"
    run = project.rules(work=(4, 'gpus="1/2"', f"{command} meet=4 until=go")).start("--gpu-mps")
    run.wait_for_text(said)
    project.open_gate()
    output = run.finish()
    assert (sharers(project.seen()), output.count(said)) == ([2, 2], 1)
    assert (len(gpu_stand_in.daemons(project)), gpu_stand_in.leftovers(project)) == (2 * (failure == "container"), [])


@pytest.mark.parametrize(("train", "own_mb"), [("gpu=1", None), ('gpu="8GiB"', "8192")])
def test_a_group_shares_only_if_each_member_gives_a_size(local, train, own_mb):
    project = gpu_stand_in.install(local).rules(train=(1, train, "probe"), test=(1, 'gpus="2GB"', "probe", "train"))
    project.run("--groups", "train=both", "test=both")
    assert [record.env.get("SNAKEMAKE_GPU_MEMORY_MB") for record in project.seen()] == [own_mb] * 2


@pytest.mark.parametrize(("gpus", "own_mb"), [("20GB", {"19074"}), ("auto", {None})])
def test_a_profile_or_the_command_line_may_give_the_size(local, gpus, own_mb):
    project = gpu_stand_in.install(local).rules(work=(2, "gpus=1", "probe"), other=(2, "runtime=5", "probe"))
    (project.path / "sizes").mkdir()
    (project.path / "sizes/config.yaml").write_text(f"set-resources:\n  work:\n    gpus: {gpus}\ngpu-mps: true\n")
    project.run("--workflow-profile", "sizes", "--default-resources", f"gpus={gpus}")
    seen = project.seen()
    assert ({r.env.get("SNAKEMAKE_GPU_MEMORY_MB") for r in seen}, {len(r.gpus) for r in seen}) == (own_mb, {1})
    assert {(job.gpu_mb, job.is_auto) for job in project.journal().jobs.values()} == {
        (None, True) if gpus == "auto" else (19074, False)
    }


def test_a_resumed_run_adopts_sharers_and_their_daemon(slurm):
    project = gpu_stand_in.install(slurm()).rules(work=(4, 'gpus="20GB", mem_mb=200', "probe until=go"))
    run = project.start("--gpu-mps", "--gpu-device-memory", "80GB", *ONE_GPU)
    project.wait_for_probes(3)
    run.kill()
    run = project.resume()
    run.wait_until(lambda: project.journal().holder.pid == run.process.pid)
    project.open_gate()
    run.finish()
    assert (len(project.seen()), sharers(project.seen()), len(project.outputs())) == (4, [3], 4)
    wait_for(lambda: not gpu_stand_in.leftovers(project), "the daemons' end")
