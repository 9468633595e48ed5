"""The whole workflow is checked before anything is submitted, and no refused or failed job goes uncounted."""

import json
import re

import pytest

TYPO = "gpus=1, runtime=10, slurm_partition='shrt'"


def plan_of(project, *flags, ok=True):
    return json.loads(project.tool("plan", "--json", *project.site.flags, *flags, ok=ok).splitlines()[-1])


def test_a_later_rules_typo_stops_the_plan_and_the_run_and_is_counted_under_keep_going(slurm):
    project = slurm().rules(early=(2, "runtime=5", "probe"), late=(2, TYPO, "probe", "early"))
    printed = project.tool("plan", ok=False)
    assert re.search(r"^late +2 +REFUSED", printed, re.MULTILINE)
    assert "Rule late cannot run. slurm_partition='shrt'" in printed

    # With any default resource, Snakemake computes each job's memory from inputs that do not exist yet.
    output = project.run("--default-resources", "runtime=5", ok=False)
    assert "Rule late cannot run. slurm_partition='shrt'" in output
    assert 'File "' not in output
    assert project.site.jobs() == []

    output = project.run("--keep-going", ok=False)
    assert output.index("Rule late cannot run") < output.index("Allocation")
    assert "Jobs: 2 succeeded, 2 refused" in output
    status = project.tool("status")
    assert status.startswith("2 of 4 jobs done, 2 refused.")
    for text in (output, status):
        assert "Refused: 2 jobs of rule late. slurm_partition='shrt'" in text


@pytest.mark.parametrize(
    ("resource", "quoted"),
    [("late:slurm_partition=shrt", "'shrt'"), ("late:reservation=none-such", "reservation='none-such'")],
)
def test_so_does_a_value_from_the_profile_and_one_that_only_slurm_can_judge(slurm, resource, quoted):
    project = slurm().rules(early=(1, "", "probe"), late=(1, "gpus=1", "probe", "early"))
    assert re.search(f"Rule late cannot run.*{quoted}", project.run("--set-resources", resource, ok=False))
    assert project.site.jobs() == []


def test_a_function_that_will_change_its_answer_stops_nothing(local):
    local.write("""
        import os
        rule late:
            input: "size"
            output: touch("done")
            resources: gpus=lambda wildcards: 1 if os.path.exists("size") else 99
            shell: "true"
        rule larger:
            input: "size"
            output: touch("also-done")
            resources: mem_mb=lambda wildcards: 100 if os.path.exists("size") else 10**9
            shell: "true"
        rule early:
            output: touch("size")
    """)
    plan = plan_of(local, "done", "also-done")
    assert (len(plan["warnings"]), plan["errors"]) == (2, [])
    assert local.snakemake("done", "also-done", *local.command()[3:]).finish().count("will be refused, unless") == 2
    assert (local.path / "done").exists()


def test_a_group_that_is_too_large_is_named_as_the_cause(slurm):
    project = slurm().write("""
        rule all:
            input: expand("answer{i}", i=range(20))
        rule serve:
            input: "model"
            output: service("socket")
            resources: gpus=1
            shell: "probe serve"
        rule ask:
            input: "socket"
            output: "answer{i}"
            shell: "probe ask"
        rule fetch:
            output: "model"
            shell: "touch {output}"
    """)
    output = project.run("--cores", "64", ok=False)
    assert (
        "Snakemake runs 21 jobs as one group, since a pipe or service joins them. Up to 21 run side by side" in output
    )
    assert project.site.jobs() == []


def test_the_plan_has_every_rule_and_learns_the_gpu_hours_from_a_run(on_cluster):
    sized = "gpus=2, runtime=90, mem_mb=lambda wildcards: 1000 + 1000 * int(wildcards.i)"
    project = on_cluster.rules(prepare=(3, "runtime=1", "probe"), train=(3, sized, "probe", "prepare"))
    plan = plan_of(project)
    rows = [(rule["rule"], rule["jobs"], rule["gpus"], rule["mem_mb"], rule["seconds"]) for rule in plan["rules"]]
    assert rows == [("prepare", 3, None, None, [60, 60]), ("train", 3, [2, 2], [1000, 3000], [5400, 5400])]
    assert (plan["gpu_hours_declared"], plan["gpu_hours_expected"]) == (9, None)
    project.run()
    used = project.status()["totals"]["gpu_hours_used"]
    # The history rounds each of the six GPUs' times to a second.
    assert plan_of(project, "--forceall")["gpu_hours_expected"] == pytest.approx(used, rel=0.1, abs=6 / 3600)


def test_status_counts_each_job_once_with_groups_retries_local_jobs_and_checkpoints(local):
    local.write("""
        rule all:
            input: "piped", "flaky", "near-bad", lambda _: checkpoints.split.get() and expand("part{i}", i=range(3))
        checkpoint split:
            output: touch("split")
            shell: "true"
        rule part:
            output: touch("part{i}")
            shell: "true"
        rule source:
            output: pipe("stream")
            shell: "echo > {output}"
        rule sink:
            input: "stream"
            output: "piped"
            shell: "cat {input} > {output}"
        rule flaky:
            output: "flaky"
            retries: 2
            shell: "echo starting; echo 'the real cause' >&2; false"
        rule near:
            output: "near-bad"
            localrule: True
            shell: "false"
    """)
    output = local.run("--keep-going", "--cores", "4", ok=False)
    assert re.search(r"exit code 1.\nIts log, \S+ ends:\n  \| starting\n  \| the real cause\n[^ ]", output)
    counts = {rule["rule"]: (rule["done"], rule["failed"], rule["jobs"]) for rule in local.status()["rules"]}
    once = (1, 0, 1)
    assert counts == {
        "split": once,
        "source": once,
        "sink": once,
        "part": (3, 0, 3),
        "flaky": (0, 1, 1),
        "near": (0, 1, 1),
    }
    status = local.tool("status")
    assert status.startswith("6 of 8 jobs done, 2 failed.")
    assert "flaky, has failed in attempt 3: exit code 1.\n  | the real cause\n  snakemake-gpu logs flaky\n" in status
    assert local.tool("logs", "flaky") == "starting\nthe real cause\n"
    assert "Did you mean flaky?" in local.tool("logs", "flakey", ok=False)
    assert local.tool("status", "--all").count("flaky, attempt") == 1


def test_a_job_with_an_allocation_of_its_own_is_compared_with_nothing(slurm):
    output = slurm().rules(work=(1, "gpus=1, runtime=600", "probe")).run("--jobs", "1")
    assert "GPU-hours: " in output
    assert "one allocation for each job" not in output


def test_a_submit_command_may_use_any_function_so_it_stops_nothing_early(slurm):
    project = slurm().write("""
        import os
        rule late:
            input: "size"
            output: "done"
            resources: cards=lambda wildcards: 1 if os.path.exists("size") else 99
            shell: "touch {output}"
        rule early:
            output: "size"
            resources: cards=1
            shell: "touch {output}"
    """)
    project.run("--cluster-generic-submit-cmd", "sbatch --gres=gpu:{resources.cards}")
    assert (project.path / "done").exists()


def test_the_plan_names_what_a_typo_probably_meant(slurm):
    project = slurm().rules(
        names=(1, "gpsu=2, mem_bm=3000, runtme=60, slurm_partiton='gpu', licences=1, db=1", "probe"),
        right=(1, "mem='2GB', disk_mb=10, runtime=5", "probe"),
        model=(1, "gpu_model='a10'", "probe"),
    )
    meant = re.findall(r"Did you mean (\w+)", project.tool("plan", ok=False))
    assert sorted(meant) == ["a100", "gpus", "mem_mb", "runtime", "slurm_partition"]
