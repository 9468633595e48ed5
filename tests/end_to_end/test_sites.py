"""Sites as they really are, and profiles written for the official Slurm plugin."""

import os
import shlex
import shutil
from pathlib import Path

import pytest

from snakemake_gpu_executor.sandbox.config import Cluster, Node
from tests.conftest import require
from tests.harness import ONE_NODE, SNAKEMAKE, allocations, assert_no_gpu_held_twice, max_at_once, wait_for

WHOLE = Cluster.partitions[0] + " OverSubscribe=EXCLUSIVE"
SMALL, CPU_ONLY = Node(gpus=[("v100", 2)], cpus=8, memory=32000), Node(gpus=[])
SEVERAL = {
    "nodes": [CPU_ONLY, SMALL, Node(), Node(gpus=[("h100", 8)])],
    "partitions": [
        "PartitionName=cpu Nodes=n1 Default=YES MaxTime=600",
        "PartitionName=closed Nodes=n[2-4] AllowAccounts=others",
        "PartitionName=short Nodes=n2 MaxTime=30",
        "PartitionName=long Nodes=n3 MaxTime=600",
    ],
}


def job_of(project, name):
    (job_id,) = allocations(project.seen(name))
    return next(job for job in project.site.jobs() if job["JobId"] == job_id)


def test_every_spelling_of_a_gpu_is_packed_together(slurm):
    spellings = [
        "gpu=1",
        "nvidia_gpu=1",
        'gpus=" 1 "',
        "gres=\"'gpu:1'\"",
        "slurm_extra=\"'--gres=gpu:1'\"",
        'slurm_extra="-G 1"',
        'slurm_extra="--gpus-per-node 1", tasks=-1',
        'lsf_extra="-gpu num=1", tasks_per_gpu=0',
    ]
    project = slurm().rules(**{f"r{i}": (1, f"{text}, runtime=1", "probe meet=8") for i, text in enumerate(spellings)})
    project.run()
    assert [len(job.gpus) for job in project.seen()] == [1] * 8
    assert len(project.site.jobs()) == 2
    assert_no_gpu_held_twice(project.seen())


def test_one_process_sees_its_two_gpus_and_four_threads_without_any_account(slurm):
    project = slurm().write(
        'rule r:\n output: "o"\n threads: 4\n resources: gpu=2\n shell: "probe r; echo {threads} > o"'
    )
    project.add_program(
        "sbatch", f'echo "Welcome, 2026 users"; echo 42; echo "$({shutil.which("sbatch")} "$@");sandbox"'
    )
    project.run(*["--cores", "4"] * (SNAKEMAKE < (9, 2)))  # whose default is this machine's cores
    (job,) = project.seen()
    assert (len(job.gpus), job.env["SLURM_CPUS_PER_TASK"], (project.path / "o").read_text()) == (2, "4", "4\n")
    assert [job["Account"] for job in project.site.jobs()] == ["(null)"]


def test_whole_nodes_are_filled_and_short_cpu_rules_use_their_spare_cores(slurm):
    project = slurm(partitions=[WHOLE]).write(
        """
        rule all:
            input: expand("wide{i}", i=range(4)), expand("cpu{i}", i=range(5))
        rule first:
            output: touch("first")
            resources: gpus=1
            shell: "probe first"
        rule wide:
            input: "first"
            output: touch("wide{i}")
            resources: gpus=1
            shell: "probe wide{wildcards.i} meet=4 until=cpu0"
        rule cpu:
            output: touch("cpu{i}")
            resources: runtime=1
            shell: "probe cpu{wildcards.i}"
        """
    )
    project.run()
    assert max_at_once(project.seen("wide")) == 4
    assert [job.gpus for job in project.seen("cpu")] == [[]] * 5
    assert len(project.site.jobs()) == 1


def test_a_partitions_minimum_node_count_is_honoured(slurm):
    project = slurm(partitions=[WHOLE + " MinNodes=2"]).rules(work=(8, "gpus=1", "probe meet=8"))
    project.run()
    assert [job["NumNodes"] for job in project.site.jobs()] == ["2"]


def test_a_partition_that_fits_and_is_open_is_chosen_and_named(slurm):
    project = slurm(**SEVERAL).rules(
        cpu=(1, "runtime=500", "probe"),
        slow=(1, "gpus=1, runtime=120", "probe"),
        old=(1, 'gpu_model="v100", runtime=10', "probe"),
        barred=(1, "gpus=8", "probe"),
    )
    output = project.run("--keep-going", ok=False)
    assert {job.name: job.node for job in project.seen()} == {"cpu-0": "n1", "slow-0": "n3", "old-0": "n2"}
    assert "Using long for rule " in output
    assert "Rule barred (i=0) cannot run" in output


def test_a_list_of_partitions_keeps_the_smaller_nodes_eligible(slurm):
    # Width pays only while many jobs wait, so there are more than the first six.
    project = slurm(**SEVERAL).rules(work=(18, 'gpus=1, runtime=29, slurm_partition="long,short"', "probe first=6"))
    project.add_program("sbatch", f'echo "$@" >> submitted; exec {shutil.which("sbatch")} "$@"')
    project.run("--gpu-max-allocations", "3", "--gpu-prefer", "time")
    assert {job.node for job in project.seen()} == {"n2", "n3"}
    for line in (project.path / "submitted").read_text().splitlines()[:3]:
        assert {"--partition=long,short", "--gres=gpu:2", "--time=30"} <= set(line.split())


def test_two_models_on_a_node_and_a_job_that_names_none(slurm):
    project = slurm(nodes=[Node(gpus=[("a100-80gb", 2), ("4090", 2)]), CPU_ONLY]).rules(
        new=(2, 'gres="gpu:a100-80gb:1", runtime=2', "probe meet=4"),
        old=(2, "gpu=1, gpu_model=4090, runtime=2", "probe meet=4"),
        any=(1, 'gpus=1, runtime=1, slurm_extra="--exclude=n2"', "probe", "new"),
    )
    project.run()
    assert sorted(job.gpus[0] for job in project.seen("new")) == ["0", "1"]
    assert sorted(job.gpus[0] for job in project.seen("old")) == ["2", "3"]
    assert len(project.site.jobs()) == 2


def test_a_strict_site_with_accounts_gres_only_and_limits_for_each_gpu(slurm):
    project = slurm(
        submit_filter="""
        local gpus = tonumber(string.match(job.tres_per_node or "", "(%d+)$"))
        if job.account == nil then return slurm.ESLURM_INVALID_ACCOUNT end
        if job.tres_per_job or not gpus then slurm.log_user("use --gres"); return slurm.ERROR end
        if job.cpus_per_task > 2 * gpus or job.min_mem_per_node > 8000 * gpus then
            slurm.log_user("at most 2 CPUs and 8000 MB of memory for each GPU"); return slurm.ERROR
        end"""
    )
    project.rules(work=(4, "gpus=1, cpus_per_gpu=2, mem_mb=8000, runtime=2", "probe meet=4"))
    output = project.run("--default-resources", "slurm_account=lab")
    assert "at most 2 CPUs and 8000 MB" in output
    assert [job["Account"] for job in project.site.jobs()] == ["lab"]


def test_amd_devices_are_narrowed_once(slurm):
    project = slurm(gres_flags="amd_gpu_env").rules(
        single=(2, "gpus=1", "probe meet=4"), pair=(1, "tasks=2, gpus_per_task=1", "snakemake-gpu launch probe meet=4")
    )
    project.run()
    assert sorted(job.env["ROCR_VISIBLE_DEVICES"] for job in project.seen()) == ["0", "1", "2", "3"]
    assert {job.env["HIP_VISIBLE_DEVICES"] for job in project.seen()} == {"0"}
    assert not any("CUDA_VISIBLE_DEVICES" in job.env for job in project.seen())


@pytest.mark.parametrize("vendor", ["nvidia", "amd"])
def test_the_tasks_of_a_plain_srun_have_their_gpus_in_containers_too(slurm, vendor):
    project = slurm(gres_flags=f"{vendor}_gpu_env")
    project.rules(work=(1, 'tasks=2, gpus_per_task=1, mpi="srun"', "srun probe")).run()
    lists = [{name: value for name, value in task.env.items() if "VISIBLE" in name} for task in project.seen()]
    expected = [
        {"CUDA_VISIBLE_DEVICES": gpu}
        if vendor == "nvidia"
        else {"ROCR_VISIBLE_DEVICES": gpu, "HIP_VISIBLE_DEVICES": "0"}
        for gpu in "01"
    ]
    for variables in expected:
        prefixes = ("", "APPTAINERENV_", "SINGULARITYENV_")
        assert {prefix + name: value for name, value in variables.items() for prefix in prefixes} in lists


def test_where_slurm_sets_no_device_variable_a_plain_srun_hides_no_gpu(slurm):
    project = slurm(gres_flags="no_gpu_env")
    project.rules(work=(1, 'tasks=2, gpus=2, mpi="srun"', "srun probe")).run()
    assert [[name for name in task.env if "VISIBLE" in name] for task in project.seen()] == [[], []]


def test_intel_devices_are_narrowed(slurm):
    project = slurm(gres_flags="intel_gpu_env").rules(
        single=(2, "gpus=1", "probe meet=4"), pair=(1, "tasks=2, gpus_per_task=1", "snakemake-gpu launch probe meet=4")
    )
    project.run(*ONE_NODE)
    assert sorted(job.env["ZE_AFFINITY_MASK"] for job in project.seen()) == ["0", "1", "2", "3"]


def test_a_token_in_the_environment_is_used_to_submit_and_not_to_start_steps(slurm, tmp_path):
    require(list(Path("/usr/lib").glob("*/slurm-wlm/auth_jwt.so")), "apt-get install slurm-wlm-jwt-plugin")
    key = tmp_path / "jwt.key"
    key.touch(mode=0o600)
    key.write_bytes(os.urandom(32))
    project = slurm(conf=["AuthAltTypes=auth/jwt", f"AuthAltParameters=jwt_key={key}"])
    project.environment["SLURM_JWT"] = project.site.run("scontrol", "token").strip().removeprefix("SLURM_JWT=")
    project.add_program("sbatch", f'[ "$SLURM_JWT" ] && exec {shutil.which("sbatch")} "$@"')
    project.rules(single=(1, "gpus=1", "probe"), pair=(1, "tasks=2, gpus=2", "snakemake-gpu launch probe")).run()
    assert len(project.seen()) == 3


@pytest.mark.parametrize("variable", ["SLURM_CLUSTERS", "SBATCH_CLUSTERS"])
def test_the_cluster_that_a_variable_names_for_sbatch_gets_the_jobs(slurm, variable):
    project = slurm().rules(work=(1, "gpus=1", "probe"))
    for name in ("scontrol", "sbatch", "squeue", "scancel"):  # The sandbox stands in for the other cluster.
        project.add_program(name, f'echo "$*" >> {name}.calls; exec {shutil.which(name)} ${{@/--clusters=*/}}')
    project.environment[variable] = "other"
    project.run()
    for name in ("sbatch", "squeue"):
        assert all("--clusters=other" in call for call in (project.path / f"{name}.calls").read_text().splitlines())


def test_a_job_that_may_outlast_the_sites_idle_limit_gets_no_further_gpu(slurm):
    project = slurm().rules(long=(1, "gpus=1, runtime=180", "probe"), short=(2, "gpus=1, runtime=30", "probe meet=2"))
    project.run("--gpu-gpus-per-node", "4", "--gpu-site-idle-limit", "2h")
    widths = {job["JobId"]: job["TresPerNode"][-1] for job in project.site.jobs()}
    assert [widths[job.allocation] for job in project.seen("long")] == ["1"]
    assert "4" in {widths[job.allocation] for job in project.seen("short")}


def test_unpacked_and_licensed_jobs_get_allocations_of_their_own(slurm):
    project = slurm(conf=["Licenses=solver:5"]).rules(
        alone=(2, "gpus=1, gpu_pack=0", "probe"),
        licensed=(2, 'gpus=1, slurm_extra="-L solver:2 --comment=hello"', "probe"),
    )
    project.run("--gpu-setup", "export TEST_MODULE=loaded", "--gpu-exclude", "n1", "--gpu-job-name-prefix", "my lab")
    assert len(allocations(project.seen())) == len(project.site.jobs()) == 4
    assert {(job.node, job.env["TEST_MODULE"]) for job in project.seen()} == {("n2", "loaded")}
    job = job_of(project, "licensed-0")
    assert (job["Licenses"], job["Comment"], job["JobName"][:7]) == ("solver:2", "hello", "my_lab-")


def test_the_official_plugins_profile_keys_are_honoured_or_flagged(slurm):
    project = slurm().rules(work=(1, "gpus=1", "probe"))
    # As much of the official plugin as Snakemake needs to accept its keys.
    project.write(
        """
        from dataclasses import field, make_dataclass
        from snakemake_executor_plugin_gpu import Executor, common_settings
        from snakemake_interface_executor_plugins.settings import ExecutorSettingsBase
        names = ("exclude_failed_nodes", "jobname_prefix", "array_jobs", "qos")
        fields = [(name, str, field(default=None, metadata={"help": name})) for name in names]
        ExecutorSettings = make_dataclass("Settings", fields, bases=(ExecutorSettingsBase,))
        """,
        "site/snakemake_executor_plugin_slurm/__init__.py",
    )
    project.write("slurm-exclude-failed-nodes: n1\nslurm-jobname-prefix: old\nslurm-array-jobs: all", "p/config.yaml")
    project.environment["PYTHONPATH"] = str(project.path / "site")
    output = project.spawn(project.command("--profile", "p", "--directory", "elsewhere")).finish()
    assert project.seen()[0].node == "n2"
    assert project.site.jobs()[0]["JobName"].startswith("old-")
    assert "--slurm-array-jobs has no effect" in output
    assert "--slurm-qos" not in output


def submit_snakemake(project, options, *flags):
    """Runs Snakemake itself as a job, and returns what it printed."""
    command = f"{shlex.join(project.command(*flags))} > outer.log 2>&1; echo $? > outer.code"
    if project.site.name == "slurm":
        project.spawn(["sbatch", "-o", "/dev/null", *options, "--wrap", command]).finish()
    else:
        project.spawn(["bsub", *options, command]).finish()
    wait_for((project.path / "outer.code").exists, "the outer job")
    print(output := (project.path / "outer.log").read_text())
    assert wait_for((project.path / "outer.code").read_text) == "0\n"
    return output


def test_the_current_allocation_is_used_across_its_nodes_and_nothing_is_submitted(on_cluster):
    options = {
        "slurm": ["-N2", "--gpus-per-node=2", "--ntasks-per-node=1", "-c4", "--mem=8000"],
        "lsf": ["-n", "8", "-R", "span[ptile=4]", "-gpu", "num=2/host:j_exclusive=yes"],
    }
    on_cluster.rules(
        work=(4, "gpus=1", "probe meet=4"),
        wide=(1, "tasks=4, gpus_per_task=1", "snakemake-gpu launch probe meet=4", "work"),
        cpu=(1, "", "probe", "wide"),
    )
    submit_snakemake(on_cluster, options[on_cluster.site.name], "--gpu-current-allocation")
    assert len({(job.node, *job.gpus) for job in on_cluster.seen("work")}) == 4
    assert len(allocations(on_cluster.seen())) == 1
    assert on_cluster.seen("cpu")[0].gpus == []
    assert_no_gpu_held_twice(on_cluster.seen())


def test_the_current_allocation_from_inside_an_srun_step(slurm):
    project = slurm().rules(work=(2, "gpus=1", "probe meet=2"))
    command = project.command("--gpu-current-allocation")
    project.spawn(["srun", "--gres=gpu:2", "--mem=4000", *command]).finish()
    assert sorted(job.gpus for job in project.seen()) == [["0"], ["1"]]
    assert len(project.site.jobs()) == 1
    on_two_nodes = ["salloc", "-N2", "--gres=gpu:2", "srun", "-N1", "-n1", *command, "--forceall"]
    assert "without srun" in project.spawn(on_two_nodes).finish(ok=False)


def test_inside_a_job_snakemake_submits_as_from_a_login_node_and_hints(slurm):
    project = slurm().rules(work=(2, "gpus=2, mem_mb=3000", "probe meet=2"))
    output = submit_snakemake(project, ["--gpus-per-task=1", "-n1", "--mem-per-cpu=500"])
    assert "--gpu-current-allocation" in output
    assert [len(job.gpus) for job in project.seen()] == [2, 2]
    assert "1" not in allocations(project.seen())


def test_the_flag_outside_a_job_says_what_it_needs(local):
    local.site.flags = ()
    assert "needs Snakemake to run inside" in local.rules(r=(1, "", "probe")).run("--gpu-current-allocation", ok=False)
