"""Workflows that run under any other executor, and that take an unusual way through ours."""

import collections
import json
import site
import subprocess
import sys
import zipfile

import pytest

from tests.harness import ROOT

GROUPED = """
    def fits(wildcards):
        folder = checkpoints.cut.get().output[0]
        return expand("out/{i}", i=glob_wildcards(folder + "/{i}.txt").i)
    rule all:
        input: fits, config.get("early", "").split()
    checkpoint cut:
        output: directory("cut")
        shell: "probe cut until=go-cut; mkdir {output}; touch {output}/{{1,2,3,4}}.txt"
    rule fit:
        input: lambda wildcards: f"cut/{wildcards.i}.txt" if wildcards.i.isdigit() else []
        output: touch("out/{i}")
        group: "g"
        resources: gpus=1
        shell: "probe fit-{wildcards.i} until=go"
"""
PAIRS = ("--group-components", "g=2", "--cores", "8")


def assert_each_ran_once_in_a_pair(project, names):
    assert collections.Counter(job.name for job in project.seen("fit")) == {f"fit-{name}": 1 for name in names}
    assert {len(job.gpus) for job in project.seen("fit")} == {2}
    assert project.outputs() == sorted(names)


def test_groups_after_a_checkpoint_that_had_run_before(anywhere):
    anywhere.write(GROUPED).open_gate("go-cut"), anywhere.open_gate()
    anywhere.snakemake("--cores", "1", "--until", "cut").finish()
    anywhere.run(*PAIRS)
    assert_each_ran_once_in_a_pair(anywhere, "1234")


def test_groups_that_run_or_wait_while_a_checkpoint_ends(local):
    run = local.write(GROUPED).start(*PAIRS, "--jobs", "3", "--config", "early=out/a out/b out/c out/d out/e out/f")
    run.wait_until(lambda: len(local.seen("fit")) >= 4)
    local.open_gate("go-cut")
    if local.seen("cut"):  # Snakemake may have chosen a third group in its place.
        run.wait_until(lambda: local.journal().concluded)
    local.open_gate()
    run.finish()
    assert_each_ran_once_in_a_pair(local, "1234abcdef")


@pytest.mark.parametrize("config", ['["small", "large"]', '"small"', "7", "{1: 2, None: {(3, 4): 5}}", "LOOP"])
def test_a_modules_config_may_be_of_any_type(local, config):
    local.write('rule note:\n    output: "out/note"\n    params: c=[config]\n    shell: "touch {output}"', "lib.smk")
    if config == "LOOP":
        local.write('rule note:\n    output: touch("out/note")\n    run: print(config["again"])', "lib.smk")
    local.write(f"""
        LOOP = dict()
        LOOP["again"] = LOOP
        module lib:
            snakefile: "lib.smk"
            config: {config}
        use rule * from lib
    """).run()
    assert local.outputs() == ["note"]


def test_a_module_that_an_earlier_rule_built_is_found_by_a_warm_worker(anywhere):
    anywhere.environment["PYTHONPATH"] = f"{anywhere.path}/build:{anywhere.environment.get('PYTHONPATH', ROOT)}"
    anywhere.write("""
        import os
        rule use:
            input: "built"
            output: "out/used"
            resources: gpus=1, runtime=2
            run:
                import kernels
                shell("probe use; echo {kernels.X} > {output}")
        rule build:
            output: touch("built")
            resources: gpus=1, runtime=2
            shell: "probe build; mkdir build; echo X = 42 > build/kernels.py"
    """).run("--gpu-max-gpus", "1", "--gpu-walltime", "1h", "--gpu-idle-timeout", "60")
    assert anywhere.contents() == {"used": "42"}
    assert len({job.env["SNAKEMAKE_GPU_STEP"] for job in anywhere.seen()}) == 1


def test_a_package_that_an_earlier_rule_installed_is_found_by_a_warm_worker(local):
    """As `pip install --editable` does it, in an environment of the test's own."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", local.path / "env"], check=True)
    (packages,) = local.path.glob("env/lib/python*/site-packages")
    (packages / "outer.pth").write_text(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")
    local.write("X = 42", "source/kernels.py").write(f"""
        rule use:
            input: "built"
            output: "out/used"
            run:
                import kernels
                shell("probe use; echo {{kernels.X}} > {{output}}")
        rule install:
            output: touch("built")
            shell: "probe install; echo $PWD/source > {packages}/kernels.pth"
    """)
    local.spawn([local.path / "env/bin/python", *local.command()[1:]]).finish()
    assert local.contents() == {"used": "42"}
    assert len({job.env["SNAKEMAKE_GPU_STEP"] for job in local.seen()}) == 1


@pytest.mark.parametrize(
    ("options", "variables", "expected"),
    [((), {}, "1"), (("--apptainer-args=--no-nv",), {}, None), ((), {"APPTAINER_NV": "0"}, "0")],
    ids=["default", "option", "variable"],
)
def test_containers_get_the_jobs_gpus_unless_the_user_chose(anywhere, options, variables, expected):
    """`make test-software` shows that Apptainer acts on the variable."""
    anywhere.environment |= variables
    anywhere.rules(
        gpu=(1, "gpus=1", "probe"), tasks=(1, "tasks=2, gpus=2", "snakemake-gpu launch probe"), cpu=(1, "", "probe")
    ).run(*options)
    chosen = {job.name: job.env.get("APPTAINER_NV") for job in anywhere.seen()}
    assert chosen == {"gpu-0": expected, "tasks-0": expected, "cpu-0": variables.get("APPTAINER_NV")}


def test_containers_on_amd_get_rocm(slurm):
    project = slurm(gres_flags="amd_gpu_env")
    project.rules(gpu=(1, "gpus=1", "probe"), tasks=(1, "tasks=2, gpus=2", "snakemake-gpu launch probe")).run()
    assert {(job.env.get("APPTAINER_ROCM"), job.env.get("APPTAINER_NV")) for job in project.seen()} == {("1", None)}


@pytest.mark.parametrize("flag", ["--gpu-walltime", "--gpu-linger", "--gpu-max-lifetime", "--gpu-drain-after"])
def test_a_time_with_one_colon_is_refused(local, flag):
    output = local.rules(work=(1, "gpus=1", "probe")).run(flag, "12:00", ok=False)
    assert f'{flag} is 12:00, which can mean hours and minutes, or minutes and seconds. Write "12:00:00"' in output
    assert not local.seen()


@pytest.mark.long_wait
def test_a_job_that_declares_the_sites_limit_is_not_started_in_a_used_allocation(slurm):
    project = slurm(partitions=["PartitionName=short Nodes=ALL Default=YES MaxTime=2"])
    project.add_program("left", "date -d $(scontrol show job $SLURM_JOB_ID | grep -oP 'EndTime=\\K\\S+') +%s")
    project.rules(work=(4, "gpus=1, runtime=2", "echo $(($(left) - $(date +%s))) > {output}; probe hold=12"))
    project.run("--gpu-max-gpus", "1")
    assert min(map(int, project.contents().values())) > 100
    assert len({job.allocation for job in project.seen()}) == 4


def test_a_long_word_in_a_param_a_notebook_or_the_config_does_not_stall_the_plan(slurm):
    """At a megabyte, a pattern that takes quadratic time would pass the test's limit many times over."""
    words = ["A" * 10**6, "a/" * 10**6, "srun " * 10**6, "\n" * 10**6, " " * 10**6, "'a" * 10**6]
    metadata = {"language_info": {"name": "python"}, "plots": words}
    notebook = {"nbformat": 4, "nbformat_minor": 4, "metadata": metadata, "cells": []}
    project = slurm().write(json.dumps(notebook), "plot.py.ipynb")
    project.write(json.dumps({"words": words}), "config.json").write("""
        configfile: "config.json"
        rule all:
            input: "drawn", "given"
        rule plot:
            output: "drawn"
            resources: gpus=1
            notebook: "plot.py.ipynb"
        rule give:
            output: "given"
            params: *config["words"]
            resources: gpus=1
            shell: "echo {config[words]}"
    """)
    assert '"ready": 2' in project.tool("plan", "--json")


@pytest.mark.since_snakemake(9, 0)
def test_a_node_local_output_is_not_waited_for(local):
    local.write("""
        rule use:
            input: "scratch/part"
            output: "out/whole"
            shell: "cat {input} > {output}"
        rule make:
            output: flag("scratch/part", "nodelocal")
            shell: "echo part > {output}"
    """).run()
    sent = zipfile.Path(local.journal().folder.packed_allocations, "allocation-1/to-pool.jsonl").read_text()
    assert "out/whole" in sent
    assert "scratch/part" not in sent
