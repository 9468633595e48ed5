"""Resident processes in the pool: which jobs get one, what ends it, and what is measured of it."""

import csv
import json
import os
import signal
import sys

import psutil
import pytest

from snakemake_gpu_executor.sandbox import cgroups
from tests import gpu_stand_in
from tests.harness import is_running, wait_for
from tests.resident_rules import ONE_GPU, results, served_before, starts, write

COLD = [("cold", "succeeded")]
WARM = [("warm", "succeeded")]
COMMAND = "snakemake-gpu resident -- python predict.py {wildcards.i} {output}"
# The process is on the stand-in GPU from its import on, and each job waits until NVML was asked about it.
ON_GPU = """
    import gpu_state
    daemon = gpu_state.daemon()
    gpu = daemon["gpu"] if daemon else gpu_state.uuid(os.environ["CUDA_VISIBLE_DEVICES"])
    neighbours = [user["pid"] for user in gpu_state.users(gpu=gpu)]
    record = {"pid": os.getpid(), "gpu": gpu, "mb": 3000, "busy": 20, "mps": daemon and daemon["folder"]}
    gpu_state.write(f"user-{os.getpid()}", record)

    def wait_for_sample():
        sampled = gpu_state.STATE / f"sampled-{os.getpid()}"
        sampled.unlink(missing_ok=True)
        while not sampled.exists():
            time.sleep(0.05)
"""


def test_each_job_has_all_its_own_in_one_process_that_ends_with_the_run(anywhere):
    script = """
        import ctypes, tempfile
        print("Python prints", index)
        ctypes.CDLL(None).printf(b"C prints %s\\n", index.encode())
        seen = {
            "log": snakemake.log[0],
            "id": os.environ["SNAKEMAKE_GPU_JOB_ID"],
            "scheduler_id": os.environ.get("SLURM_JOB_ID") or os.environ.get("LSB_JOBID"),
            "scratch": os.listdir(tempfile.gettempdir()),
            "tmpdir": tempfile.gettempdir(),
            "directory": os.getcwd(),
            "gpus": os.environ["CUDA_VISIBLE_DEVICES"],
        }
        tempfile.mkstemp(prefix="left-by-a-job")
    """
    project = write(anywhere, script, resources="gpus=1, gpu_resident=1, gpu_pack=1", more='shadow: "minimal"')
    project.environment.pop("PYTHONUNBUFFERED", None)  # With it, C would have nothing to flush.
    output = project.run(*ONE_GPU, "--gpu-keep-successful-logs")
    seen = results(project)
    assert served_before(project) == [0, 1, 2] and "anew" not in output
    assert starts(project) == [COLD, WARM, WARM]
    assert [one.log for one in seen] == ["logs/a-0", "logs/a-1", "logs/a-2"]
    for own in ("id", "tmpdir", "directory", *["scheduler_id"] * (project.site.name != "local")):
        assert len({getattr(one, own) for one in seen}) == 3, own
    assert not [name for one in seen for name in one.scratch if name.startswith("left-by-a-job")]
    assert len({one.gpus for one in seen}) == 1 and seen[0].gpus
    for index in range(3):
        printed = [line for line in project.tool("logs", "a", f"i={index}").splitlines() if " prints " in line]
        assert sorted(printed) == [f"C prints {index}", f"Python prints {index}"]
    wait_for(lambda: not is_running(seen[0].pid) and not project.scratch_left(), "the process and its folders to go")


@pytest.mark.parametrize("program", ["python -u predict.py", "python -m predict", "installed", "long-path"])
def test_a_shell_command_has_its_own_arguments_variables_and_files(local, program):
    script = """
        seen = {"variable": os.environ["SAMPLE"], "input": sys.stdin.readline(), "file": open(sys.argv[1]).read()}
        print("piped", index)
    """
    command = (
        "printf '{wildcards.i}\\nunread\\n' | SAMPLE={wildcards.i} snakemake-gpu resident -- "
        + program
        + " <(echo {wildcards.i}) {wildcards.i} {output} | cat > {log}"
    )
    project = write(local, script, resources="gpus=1", shell=command)
    body = f"import sys\nsys.path.insert(0, {str(project.path)!r})\n" + (project.path / "predict.py").read_text()
    first_lines = {
        "installed": f"#!{sys.executable}\n",
        "long-path": f"#!/bin/sh\n'''exec' \"{sys.executable}\" \"$0\" \"$@\"\n' '''\n",
    }
    for name, first_line in first_lines.items():
        (project.bin / name).write_text(first_line + body)
        (project.bin / name).chmod(0o755)
    project.run(*ONE_GPU)
    assert served_before(project) == [0, 1, 2]
    seen = [(one.variable, one.input, one.file) for one in results(project)]
    assert seen == [(f"{index}", f"{index}\n", f"{index}\n") for index in range(3)]
    assert [(project.path / f"logs/a-{index}").read_text() for index in range(3)] == [f"piped {i}\n" for i in range(3)]


def test_under_another_executor_the_same_workflow_just_runs(local):
    project = write(local, resources="gpus=1, gpu_resident=1", shell=COMMAND)
    project.snakemake("--cores", "1").finish()
    assert served_before(project) == [0, 0, 0]
    assert "no-such-program cannot be run" in project.tool("resident", "--", "no-such-program", ok=False)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"resources": "gpus=1"}, [0, 1]),
        ({"resources": "gpus=1, gpu_resident=0", "shell": COMMAND}, [0, 0]),
        ({"resources": "gpus=1", "shell": "python predict.py {wildcards.i} {output}"}, [0, 0]),
    ],
)
def test_a_default_holds_for_the_rules_that_can_use_it_and_do_not_decline(local, changes, expected):
    project = write(local, jobs=2, **changes)
    assert "resident process" not in project.run(*ONE_GPU, "--default-resources", "gpu_resident=1")
    assert served_before(project) == expected and "anew" not in project.runs[-1].output


def test_a_python_that_lacks_our_package_and_its_libraries_will_do(local, tmp_path):
    project = write(local, "seen['prefix'] = sys.prefix", resources="gpus=1", shell=COMMAND)
    assert os.spawnv(os.P_WAIT, sys.executable, [sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"]) == 0
    project.add_program("python", f'exec {tmp_path}/bare/bin/python "$@"')
    project.run(*ONE_GPU)
    assert served_before(project) == [0, 1, 2]
    assert {one.prefix for one in results(project)} == {str(tmp_path / "bare")}


def test_a_container_is_refused_before_anything_runs(local):
    project = write(local, more=f'container: "{local.tmp}"')
    project.add_program("apptainer", "echo apptainer version 1.3.0")
    project.add_program("singularity", "echo apptainer version 1.3.0")
    output = project.run("--sdm", "apptainer", ok=False)
    assert "Rule a cannot run. A resident process cannot outlast the `container:`" in output
    assert "Started job" not in output
    project.run(*ONE_GPU)  # Snakemake does not use the container here.
    assert served_before(project) == [0, 1, 2]


@pytest.mark.parametrize(
    ("flags", "changes", "words"),
    [
        (("--gpu-fresh-steps",), {}, "since --gpu-fresh-steps ends every process"),
        ((), {"shell": "python predict.py {wildcards.i} {output}"}, "ran no Python program through"),
        ((), {"shell": COMMAND.replace("python", "env python")}, "ran no Python program through"),
        (("--groups", "a=together"), {}, "get no resident process"),
    ],
)
def test_the_user_is_told_where_it_has_no_effect(local, flags, changes, words):
    project = write(local, jobs=2, **changes)
    assert words in project.run(*ONE_GPU, *flags)
    assert served_before(project) == [0, 0]


@pytest.mark.parametrize("failure", ["raise MemoryError", "sys.exit(3)", "os.kill(os.getpid(), 11)"])
def test_a_job_that_fails_in_a_used_process_gets_a_new_one_at_no_cost(local, failure):
    project = write(local, f"if earlier == 2: {failure}", jobs=4)
    assert "failed in a resident process that had served other jobs" in project.run(*ONE_GPU)
    assert starts(project) == [COLD, [("warm", "interrupted"), *COLD], WARM, WARM]


def test_a_job_that_fails_in_a_new_process_too_has_failed_with_its_own_code(anywhere):
    script = """
        if earlier == 1 or os.path.exists(f"doomed-{index}"):
            open(f"doomed-{index}", "w").close()
            sys.exit(7)
    """
    project = write(anywhere, script)
    assert "exit code 7" in project.run(*ONE_GPU, "--keep-going", ok=False)
    assert starts(project) == [COLD, COLD, [("warm", "interrupted"), ("cold", "failed")]]


def test_a_job_that_must_not_run_twice_does_not(local):
    project = write(local, "assert not earlier", jobs=2, resources="gpus=1, gpu_resident=1, gpu_reruns=0")
    project.run(*ONE_GPU, ok=False)
    assert starts(project) == [COLD, [("warm", "failed")]]


def test_a_leak_of_main_memory_costs_no_job(slurm):
    if obstacle := cgroups.obstacle():
        pytest.skip(obstacle)
    resources = "gpus=1, gpu_resident=1, mem_mb=600"
    project = write(slurm(confine=True), "model.served[-1] = b'x' * (400 << 20)", resources=resources)
    project.run(*ONE_GPU)
    failures = [start.failure for job in project.journal().jobs.values() for start in job.starts if start.failure]
    assert set(failures) == {"main_memory"} and len(results(project)) == 3


def test_an_overrun_ends_the_process(local):
    resources = "gpus=1, gpu_resident=1, runtime=10"
    project = write(local, "if earlier: model.probe('stuck', 'until=never')", jobs=2, resources=resources)
    advance = project.give_agents_a_clock()
    run = project.start(*ONE_GPU)
    project.wait_for_probes(1)
    advance(700)
    assert "overran its runtime" in run.finish()
    assert starts(project) == [COLD, [("warm", "interrupted"), *COLD]]
    assert not is_running(project.seen()[0].pid)


def test_exec_and_cancel_work_on_a_warm_job_and_the_next_gets_a_new_process(anywhere):
    project = write(anywhere, "if earlier: model.probe(index, 'until=never')")
    run = project.start(*ONE_GPU, "--keep-going")
    (stuck,) = project.wait_for_probes(1)
    (first,) = results(project)
    job = ("a", f"i={stuck.name}")
    run.wait_until(lambda: run.output.count("Started job") == 2)
    shown = project.tool("exec", *job, "--", "printenv", "SNAKEMAKE_GPU_JOB_ID")
    assert stuck.env["SNAKEMAKE_GPU_JOB_ID"] in shown
    project.tool("cancel", *job)
    run.finish(ok=False)
    assert starts(project) == [COLD, COLD, [("warm", "failed")]]
    assert not is_running(first.pid) and not is_running(stuck.pid)


def test_a_resumed_run_goes_on_with_the_process(on_cluster):
    project = write(on_cluster, "if earlier == 1: model.probe('held', 'until=go')")
    run = project.start(*ONE_GPU)
    project.wait_for_probes(1)
    run.kill()
    resumed = project.resume()
    resumed.wait_for_text("1 job adopted")
    resumed.wait_until(lambda: any(job["state"] == "waiting" for job in project.status()["jobs"]))
    project.open_gate()
    resumed.finish()
    assert served_before(project) == [0, 1, 2]


@pytest.mark.parametrize("victim", ["supervisor", "worker", "both"])
def test_an_idle_process_does_not_outlive_those_that_hold_it(local, victim):
    project = write(local, jobs=1)
    waiting = 'rule wait:\n    input: "out/a-0"\n    output: touch("end")\n    shell: "probe wait until=go"\n'
    project.write((project.path / "Snakefile").read_text() + waiting)
    run = project.start("end", "--cores", "4")
    project.wait_for_probes(1)
    process = psutil.Process(results(project)[0].pid)
    supervisor = process.parent()
    victims = {"supervisor": [supervisor], "worker": [supervisor.parent()], "both": [supervisor.parent(), supervisor]}
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for one in victims[victim]:
            one.send_signal(number)
    wait_for(lambda: not is_running(process.pid), "the resident process to end")
    project.open_gate()
    run.finish()


def test_the_process_is_gone_before_another_rule_gets_the_gpu(anywhere):
    project = write(gpu_stand_in.install(anywhere, total_mb=4000), module=ON_GPU, jobs=2)
    other = 'rule b:\n    input: "out/a-0", "out/a-1"\n    output: touch("end")\n    resources: gpus=1\n'
    project.write((project.path / "Snakefile").read_text() + other + '    shell: "probe b mb=3000"\n')
    project.run("end", *ONE_GPU)
    assert starts(project) == [[("", "succeeded")], COLD, WARM]


def test_a_shared_gpu_never_has_more_processes_than_parts(local):
    resources = 'gpus="35GB", gpu_resident=1'
    project = write(
        gpu_stand_in.install(local),
        "seen['others'] = model.neighbours",
        module=ON_GPU,
        rules="abc",
        resources=resources,
    )
    project.run(*ONE_GPU, "--cores", "4")
    assert max(len(one.others) for one in results(project)) == 1
    rules_and_processes = {(one.name[0], one.pid) for one in results(project)}
    assert len(rules_and_processes) == len({pid for _, pid in rules_and_processes}) < 9


def test_sharers_under_mps_each_have_a_process(anywhere):
    script = "if not earlier: model.probe('first', 'first=2')\nseen['mps'] = bool(model.daemon)"
    project = write(
        gpu_stand_in.install(anywhere), script, module=ON_GPU, jobs=6, resources='gpus="1/2", gpu_resident=1'
    )
    project.run(*ONE_GPU, "--gpu-mps", "--cores", "4")
    assert len({one.pid for one in results(project)}) == 2
    assert all(one.mps for one in results(project))
    wait_for(lambda: not gpu_stand_in.leftovers(project), "the daemon to end")


def test_auto_and_the_report_see_the_process(local):
    script = "model.wait_for_sample()\nseen['part'] = os.environ.get('SNAKEMAKE_GPU_FRACTION')"
    module = ON_GPU + "\n    weights = b'x' * (300 << 20)"
    project = write(gpu_stand_in.install(local), script, module=module, jobs=8, resources='gpus="auto", gpu_resident=1')
    project.run(*ONE_GPU, "--cores", "4")
    assert sum(bool(one.part) for one in results(project)) == 6  # The second job was the first that could be measured.
    usages = [start.usage for job in project.journal().jobs.values() for start in job.starts]
    assert len(usages) == 8
    assert all(
        usage["gpu_mem_mb"] == 3000 and usage["gpu_processes"] == 1 and usage["mem_mb"] > 300 for usage in usages
    )
    (rule,) = json.loads(project.tool("report", "--json"))["rules"]
    assert rule["resident_cold"] + rule["resident_warm"] == 8 and rule["resident_warm"] > 0


def test_the_report_names_it_for_a_rule_whose_jobs_mostly_start_up(local):
    project = gpu_stand_in.install(local).rules(
        slow_start=(4, "gpus=1", "sleep 9 && probe sampled=1 busy=90"),
        steady=(4, "gpus=1", "probe sampled=1 busy=90 hold=9"),
    )
    project.run("--gpu-devices", "0,1,2,3,4,5,6,7", "--cores", "8")
    advice = {rule["rule"]: " ".join(rule["advice"]) for rule in json.loads(project.tool("report", "--json"))["rules"]}
    assert "gpu_resident=1" in advice["slow_start"] and "gpu_resident" not in advice["steady"]


def test_cpu_time_and_snakemakes_benchmark_are_each_jobs_own(local):
    module = """
        weights = b"x" * (300 << 20)

        def work(seconds):
            until = time.process_time() + seconds
            while time.process_time() < until:
                pass
    """
    project = write(local, "model.work(2 if earlier else 8)", module=module, jobs=2, more='benchmark: "bench/a-{i}"')
    project.run(*ONE_GPU)
    (warm,) = (one for one in results(project) if one.earlier)
    (row,) = csv.DictReader((project.path / "bench" / warm.name).read_text().splitlines(), delimiter="\t")
    assert float(row["max_rss"]) > 300
    assert 0.3 < float(row["cpu_time"]) < 5
    seconds = {job.starts[0].process: job.starts[0].usage["cpu_seconds"] for job in project.journal().jobs.values()}
    assert 2 < seconds["warm"] < 5 and seconds["cold"] > 8
