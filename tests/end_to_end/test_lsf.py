"""What is particular to LSF. All of this runs against the stand-in only."""

import pytest

from tests.harness import assert_no_gpu_held_twice

RESOURCES = "gpus=1, cpus_per_gpu=2, mem_mb=16000, runtime=2"
# A rule with two jobs that must run at the same time.
WORK = (2, RESOURCES, "probe meet=2")


def bsub_options(project):
    """Return the options of the one job that the stand-in was given."""
    (job,) = project.site.jobs()
    return job["options"]


def test_a_submission_has_the_documented_form(lsf):
    extra = "lsf_extra=\"-G team -R 'select[mem>100]' -gpu num=1:mode=shared:aff=no\""
    gpu = 'gpu_model="NVIDIAA100_SXM4_80GB", gpu_mem_mb=20000'
    resources = f'{RESOURCES}, lsf_queue="long", lsf_project="p1", {gpu}, {extra}'
    project = lsf().rules(work=(2, resources, "probe meet=2"))
    project.run("--gpu-exclude", "n1")
    submitted = bsub_options(project)
    assert submitted.pop("-o").endswith("lsf.log")
    assert submitted.pop("-J").startswith("snakemake-")
    assert submitted == {
        "-rn": True,
        "-n": "4",
        "-R": ["select[(hname!='n1') && (mem>100)] span[hosts=1] rusage[mem=33168/host]"],
        "-gpu": "num=2/host:j_exclusive=yes:mode=shared:aff=no:gmem=20000M:gmodel=NVIDIAA100_SXM4_80GB",
        "-W": "4",
        "-q": "long",
        "-P": "p1",
        "-G": "team",
    }
    assert sorted(job.gpus for job in project.seen()) == [["GPU-10"], ["GPU-11"]]


@pytest.mark.parametrize("client", ["cli", "api"])
def test_the_older_rusage_form(lsf, client):
    project = lsf().rules(work=WORK)
    project.run("--gpu-lsf-syntax", "rusage", "--gpu-client", client)
    assert "-gpu" not in bsub_options(project)
    assert bsub_options(project)["-R"] == ["span[hosts=1] rusage[mem=33168:ngpus_physical=2]"]


def test_memory_follows_lsf_conf(lsf):
    conf = 'LSF_UNIT_FOR_LIMITS=GB  # sizes\nRESOURCE_RESERVE_PER_TASK=Y\nLSB_RESOURCE_ENFORCE="cpu memory"'
    project = lsf(conf=conf, unit_mb=1024, per_task=True).rules(work=WORK)
    project.run()
    assert bsub_options(project)["-R"] == ["span[hosts=1] rusage[mem=8.1]"]
    assert bsub_options(project)["-M"] == "33"
    assert project.site.jobs()[0]["gpus"] == 2
    assert {job.env["TEST_MEMORY_LIMIT"] for job in project.seen()} == {str(33 * 1024)}


def test_jobs_that_differ_in_gpu_options_do_not_share(lsf):
    project = lsf().rules(plain=(1, "gpus=1", "probe"), linked=(1, 'gpus=1, lsf_gpu_glink="yes"', "probe"))
    project.run()
    assert sorted(job["options"]["-gpu"] for job in project.site.jobs()) == [
        "num=1/host:j_exclusive=yes",
        "num=1/host:j_exclusive=yes:glink=yes",
    ]


def test_a_site_that_does_not_describe_itself_needs_one_setting(lsf):
    project = lsf(describes_itself=False).rules(work=(4, "gpus=1", "probe meet=4"))
    assert "--gpu-gpus-per-node" in project.run(ok=False)
    project.run("--gpu-gpus-per-node", "4")
    assert bsub_options(project)["-R"] == ["span[hosts=1]"]


def test_remote_devices_can_come_from_bjobs(lsf):
    project = lsf(blaunch_sets_devices=False).rules(wide=(1, "tasks=2, gpus=8", "snakemake-gpu launch probe"))
    project.run("--gpu-lsf-remote-devices", "bjobs")
    assert {task.node: task.gpus[0] for task in project.seen()} == {"n1": "GPU-00", "n2": "GPU-10"}


def test_a_bsub_that_prints_no_id_is_not_repeated(lsf):
    project = lsf(silent_bsub=True).rules(work=WORK)
    project.run()
    assert len(project.site.jobs()) == 1


@pytest.mark.parametrize("client", ["cli", "api"])
def test_a_rejection_is_passed_on_whatever_the_exit_code(lsf, client):
    project = lsf(needs_project=True, rejection_code=0).rules(work=WORK)
    assert "A project is required" in project.run("--gpu-client", client, ok=False)


def test_the_api_refuses_what_it_cannot_express(lsf):
    project = lsf().rules(work=(1, "gpus=1, gpu_mem_mb=1000", "probe"))
    output = project.run("--gpu-client", "api", ok=False)
    assert "cannot express the GPU option gmem=1000M with certainty. Use --gpu-client cli" in output

    # The stand-in's pythonlsf is found through this variable.
    del project.environment["PYTHONPATH"]
    assert "pythonlsf cannot be imported" in project.run("--gpu-client", "api", ok=False)
    assert not project.site.jobs()


def test_the_api_packs_a_burst(lsf):
    project = lsf().rules(work=(32, "gpus=1, runtime=2", "probe meet=8"))
    project.run("--gpu-client", "api")
    assert [job["options"]["api"] for job in project.site.jobs()] == [True, True]
    assert_no_gpu_held_twice(project.seen())


@pytest.mark.parametrize(
    ("reason", "explanation"),
    [("TERM_MEMLIMIT: job killed", "memory limit"), ("TERM_PREEMPT: job killed", "preempted")],
)
def test_limits_and_preemption_are_named_in_the_error(lsf, reason, explanation):
    project = lsf().rules(work=(1, "gpus=1", "probe until=never"))
    run = project.start("--gpu-max-reruns", "0")
    project.site.stand_in.kill(project.wait_for_probes(1)[0].allocation, reason)
    (error,) = (line for line in run.finish(ok=False).splitlines() if "[gpu] Error in job" in line)
    assert explanation in error
