"""Quotas, listings and memory rules of LSF sites. All of this runs against the stand-in only."""

import json

import pytest

from tests.harness import allocations, assert_no_gpu_held_twice, max_at_once

both_clients = pytest.mark.parametrize("client", ["cli", "api"])
SHORT = "gpus=1, runtime=1"


@pytest.mark.parametrize(
    ("client", "site"),
    [
        ("cli", {"quotas": {"ngpus_physical": 3}}),
        ("cli", {"quotas": {"SLOTS": 3}, "shows_quotas": False}),
        ("api", {"quotas": {"ngpus_physical": 3}, "shows_quotas": False}),
    ],
    ids=["read", "inferred", "inferred through the API"],
)
def test_a_quota_is_filled_and_not_waited_behind(lsf, client, site):
    project = lsf(**site).rules(work=(8, SHORT, "probe first=3"))
    project.run("--gpu-client", client)
    assert max_at_once(project.seen()) == 3
    # A hidden quota shows only once a request has exceeded it.
    never_exceeded = all(job["gpus"] <= 3 for job in project.site.jobs())
    assert never_exceeded == site.get("shows_quotas", True)


def test_under_a_hidden_quota_on_memory_a_job_that_declares_none_asks_for_none(lsf):
    project = lsf(quotas={"MEM": 4000}, shows_quotas=False).rules(work=(1, SHORT, "probe"))
    project.run()
    assert not project.site.jobs()[-1]["mem"]


@both_clients
def test_parts_of_a_gpu_get_it_in_shared_mode(lsf, client):
    project = lsf(gpu_mode="exclusive_process").rules(work=(4, 'gpus="1/4", runtime=1', "probe meet=4"))
    output = project.run("--gpu-client", client)
    assert [(job.gpus, job.env["TEST_GPU_MODE"]) for job in project.seen()] == [(["GPU-00"], "shared")] * 4
    assert ("submitted with bsub" in output) == (client == "api")


def test_long_names_groups_slots_and_the_users_default_queue_are_read(lsf):
    hosts = [f"farm-gpu-rack7-{number}" for number in range(3)]
    groups = {"old": hosts[:2], "new": hosts[2:]}
    project = lsf(hosts=hosts, groups=groups, slots=2, queue_hosts={"long": "all ~old"}, quotas={"JOBS": 5})
    project.environment["LSB_DEFAULTQUEUE"] = "long"
    found = json.loads(project.tool("doctor", "--backend", "lsf", "--json"))
    node_type, of_normal = found["nodes"]
    assert (of_normal["partition"], of_normal["nodes"]) == ("normal", 3)
    assert node_type["nodes"] == 1
    assert node_type["gpus"] == "4 NVIDIAA100_SXM4"
    assert node_type["free_gpus"] == 4
    assert node_type["cpus"] == 2
    assert found["limits"] == {"": ["5 running jobs"], "normal": ["5 running jobs"]}
    project.rules(work=(4, SHORT, "probe first=2")).run()
    assert {job.node for job in project.seen()} == {hosts[2]}


@pytest.mark.parametrize(
    ("client", "site"),
    [
        ("cli", {"conf": "LSB_MEMLIMIT_ENFORCE=y"}),
        ("api", {"default_mem_limit": 100}),
        ("cli", {"conf": 'LSB_RESOURCE_ENFORCE="memory"'}),
        ("api", {"conf": "LSF_UNIT_FOR_LIMITS=MB", "strict_esub": True}),
        ("cli", {"per_task": True, "default_mem_limit": 100}),
    ],
    ids=["enforced", "a queue's default", "cgroups", "demanded by an esub", "reserved for each task, unseen"],
)
def test_the_memory_limit_is_what_the_jobs_declare_together(lsf, client, site):
    project = lsf(**site).rules(work=(2, f"{SHORT}, cpus_per_gpu=2, mem_mb=8000", "probe meet=2"))
    project.run("--gpu-client", client)
    (job,) = project.site.jobs()
    assert 16000 <= job["mem"] < 17000
    assert int(project.seen()[0].env["TEST_MEMORY_LIMIT"]) == job["mem"]


def test_a_release_that_knows_no_scopes_is_found_out_once(lsf):
    project = lsf(knows_scopes=False).rules(work=(1, SHORT, "probe"))
    assert project.run().count("This site wants memory as rusage[mem=N];") == 1
    with project.site.stand_in.state() as state:
        state["calls"].clear()
    project.run("--forceall")
    with project.site.stand_in.state() as state:
        assert state["calls"].count("bsub") == 1


def test_a_rules_own_limit_is_not_shared_and_suits_a_strict_site(lsf):
    extra = """lsf_extra='-M8000 -qlong -R"select[mem>8000] rusage[mem=8000]"'"""
    project = lsf(conf="LSF_UNIT_FOR_LIMITS=MB", strict_esub=True).rules(work=(2, f"{SHORT}, {extra}", "probe meet=2"))
    project.run()
    assert len(allocations(project.seen())) == 2
    assert {job.env["TEST_MEMORY_LIMIT"] for job in project.seen()} == {"8000"}


def test_bsub_does_not_sleep_at_the_limit_on_pending_jobs(lsf):
    project = lsf(hosts=["n1", "n2"], max_pending=1).rules(work=(4, "gpus=4, gpu_pack=0", "probe until=go"))
    run = project.start()
    run.wait_for_text("Your submit limit is reached")
    project.open_gate()
    assert "does not answer" not in run.finish()
    assert_no_gpu_held_twice(project.seen())


def test_a_listing_that_fails_once_is_not_taken_for_a_site_without_gpus(lsf):
    project = lsf().rules(work=(1, SHORT, "probe"))
    for name in ("lshosts", "bhosts"):
        real = project.site.stand_in.folder / "bin" / name
        # mkdir succeeds only the first time for each command line.
        fail_once = f'mkdir "$TMPDIR/{name}$*" 2>/dev/null && echo hiccup >&2 && exit 1'
        project.add_program(name, f'{fail_once}; exec {real} "$@"')
    project.run()


def test_on_a_faster_host_a_job_is_told_the_shorter_run_limit(lsf):
    project = lsf(cpu_factor=2).rules(work=(1, "gpus=1", "probe"))
    project.run("--gpu-walltime", "60")
    (job,) = project.seen()
    share = json.loads(job.env["SNAKEMAKE_GPU_SHARE"])
    assert 25 * 60 < share["ends_at"] - share["started_at"] <= 30 * 60
