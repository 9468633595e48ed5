"""One contract for every client: sbatch, pyslurm, bsub and pythonlsf."""

import os
import resource
from dataclasses import replace

import pytest

from snakemake_gpu_executor.controller.site import Site
from snakemake_gpu_executor.model.cluster import Size
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.request import SubmitOptions
from snakemake_gpu_executor.model.scheduling import AllocationSpec, PendingReason, Phase, SubmitFailure
from snakemake_gpu_executor.plugin.executor import ExecutorSettings
from snakemake_gpu_executor.protocol.paths import AllocationFolder
from snakemake_gpu_executor.schedulers.commands import Unavailable
from snakemake_gpu_executor.schedulers.scheduler import JobRef, Submission, SubmitError
from tests.harness import ROOT, needs_pyslurm, wait_for

SPEC = AllocationSpec(SubmitOptions(), nodes=2, size=Size(4, 3, 5000), walltime=1800)
CLIENTS = [
    pytest.param(("slurm", "cli"), marks=pytest.mark.slurm, id="sbatch"),
    pytest.param(("slurm", "api"), marks=[pytest.mark.slurm, needs_pyslurm], id="pyslurm"),
    pytest.param(("lsf", "cli"), marks=pytest.mark.lsf, id="bsub"),
    pytest.param(("lsf", "api"), marks=pytest.mark.lsf, id="pythonlsf"),
]


class Client:
    """One scheduler client, used directly and without Snakemake."""

    def __init__(self, project, client, monkeypatch):
        for name, value in project.environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.chdir(project.path)
        self.project = project
        self.site = project.site
        self.scheduler = Site(ExecutorSettings(backend=project.site.name, client=client)).scheduler

    def submit(self, name, spec=SPEC, script="probe $0 until=go"):
        folder = AllocationFolder(self.project.path / name)
        folder.path.mkdir()
        folder.script.write_text(f"#!/bin/bash\n{script}\n")
        environ = self.project.environment | {"TEST_GIVEN": "a,b c"}
        return JobRef(name, self.scheduler.submit(Submission(name, spec, folder, environ)))

    def wait_for_phase(self, job, phase):
        """Return the job's status once it is in that phase."""

        def status_in_phase():
            status = self.scheduler.status([job])[job.name]
            return status if status.phase is phase else None

        return wait_for(status_in_phase, f"{job} {phase}")


@pytest.fixture(params=CLIENTS)
def client(request, monkeypatch):
    site, kind = request.param
    return Client(request.getfixturevalue(site)(), kind, monkeypatch)


def test_an_allocation_is_granted_as_described(client):
    job = client.submit("first")
    client.wait_for_phase(job, Phase.RUNNING)
    (seen,) = wait_for(client.project.seen)
    assert (len(seen.gpus), seen.allocation, seen.env["TEST_GIVEN"]) == (4, job.job_id, "a,b c")
    (record,) = client.site.jobs()
    if client.site.name == "slurm":
        names = ("JobName", "NumNodes", "NumCPUs", "MinMemoryNode", "TimeLimit", "Requeue")
        assert [record[name] for name in names] == ["first", "2", "6", "5000M", "00:30:00", "0"]
    else:
        assert [record[name] for name in ("hosts", "slots", "gpus", "mem")] == [2, 3, 4, 5000]
        assert (record["options"]["-W"], record["options"]["-rn"]) == ("30", True)
    client.project.open_gate()
    assert not client.wait_for_phase(job, Phase.ENDED).taken_away


@pytest.mark.parametrize("kind", ["cli", pytest.param("api", marks=needs_pyslurm)])
def test_an_allocation_has_the_users_umask_and_limits(slurm, monkeypatch, cleanup, kind):
    client = Client(slurm(), kind, monkeypatch)
    open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    cleanup.callback(resource.setrlimit, resource.RLIMIT_NOFILE, open_files)
    resource.setrlimit(resource.RLIMIT_NOFILE, (777, open_files[1]))
    cleanup.callback(os.umask, os.umask(0o027))
    job = client.submit("first", script="(umask; ulimit -n; echo $SLURM_SUBMIT_DIR) > has")
    client.wait_for_phase(job, Phase.ENDED)
    assert (client.project.path / "has").read_text().split() == ["0027", "777", str(client.project.path)]


def test_status_and_cancel_work_by_id_and_by_name(client):
    running = client.submit("running")
    pending = client.submit("pending")
    unknown = JobRef("unknown", "9999")
    client.wait_for_phase(running, Phase.RUNNING)
    without_id = pending._replace(job_id=None)
    statuses = client.scheduler.status([running, without_id, unknown])
    assert {name: status.phase for name, status in statuses.items()} == {
        "running": Phase.RUNNING,
        "pending": Phase.PENDING,
    }
    assert statuses["pending"].job_id == pending.job_id
    assert client.scheduler.status([unknown]) == {}
    assert list(client.scheduler.status([running, unknown])) == ["running"]
    client.scheduler.cancel([without_id, unknown])
    assert client.wait_for_phase(pending, Phase.ENDED).taken_away
    client.scheduler.cancel([running, pending])
    assert client.wait_for_phase(running, Phase.ENDED).taken_away


def test_refusals_are_told_apart(client):
    with pytest.raises(SubmitError) as wrong:
        client.submit("lost", replace(SPEC, options=SubmitOptions(partition="nope")))
    with pytest.raises(SubmitError) as large:
        client.submit("large", replace(SPEC, size=Size(9, 3, 5000)))
    assert wrong.value.refusal.failure is SubmitFailure.WRONG_OPTIONS
    assert large.value.refusal.failure is SubmitFailure.TOO_LARGE


def test_a_scheduler_that_is_down_is_never_taken_for_an_empty_queue(client):
    job = client.submit("first")
    if client.site.name == "slurm":
        client.site.sandbox.daemons["slurmctld"].kill()
    else:
        with client.site.stand_in.state() as state:
            state["site"]["down"] = True
    with pytest.raises(Unavailable):
        client.scheduler.status([job])


def test_a_request_over_the_time_limit_is_known_never_to_start(slurm, monkeypatch):
    client = Client(slurm(), "cli", monkeypatch)
    job = client.submit("endless", replace(SPEC, walltime=90000))
    wait_for(lambda: client.scheduler.status([job])["endless"].pending_reason is PendingReason.NEVER)


@needs_pyslurm
def test_a_workflow_runs_through_pyslurm(slurm):
    project = slurm(partitions=["PartitionName=gpu Nodes=ALL Default=YES OverSubscribe=EXCLUSIVE"]).rules(
        work=(8, 'gpus=1, gpu_model="a100", mem_mb=9000, slurm_extra="--comment=hi"', "probe meet=8"),
        odd=(1, 'gpus=1, slurm_extra="--spread-job"', "probe"),
    )
    project.add_program("sbatch", '[ "$1" = --version ] && exec squeue --version; exit 1')
    output = project.run("--gpu-client", "api", "--keep-going", ok=False)
    assert "pyslurm cannot express the option 'spread-job'" in output
    assert len(project.outputs()) == 8
    assert [job["Comment"] for job in project.site.jobs()] == ["hi", "hi"]


@pytest.mark.parametrize(
    ("module", "message"),
    [
        ("raise ImportError('libslurmfull.so')", "pyslurm cannot be imported"),
        ("__version__, JobSubmitDescription = '23.2.2', None", "pyslurm 23.2.2 does not match slurm"),
        ("__version__ = '22.5.1'", "too old"),
    ],
)
def test_an_unusable_pyslurm_is_a_clear_error(slurm, monkeypatch, module, message):
    project = slurm().write(module, "site/pyslurm.py")
    project.environment["PYTHONPATH"] = f"{project.path}/site:{ROOT}"
    with pytest.raises(GpuError, match=message):
        Client(project, "api", monkeypatch)
