"""The notations of schedulers and devices."""

import math
import sys

import pytest
from snakemake_interface_executor_plugins.utils import format_cli_arg

from snakemake_gpu_executor.agent.memory import MemoryCgroup
from snakemake_gpu_executor.model import units
from snakemake_gpu_executor.model.cluster import Size
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.scheduling import GrantedNode, PendingReason, Phase
from snakemake_gpu_executor.plugin import command
from snakemake_gpu_executor.schedulers import devices
from snakemake_gpu_executor.schedulers.commands import Commands, Unavailable
from snakemake_gpu_executor.schedulers.lsf import states as lsf_states
from snakemake_gpu_executor.schedulers.slurm import states as slurm_states
from snakemake_gpu_executor.schedulers.slurm.host import parse_grant
from snakemake_gpu_executor.schedulers.slurm.text import is_srun_step


def test_no_scheduler_command_blocks_for_ever():
    commands = Commands()
    commands.timeout = 0.2
    with pytest.raises(Unavailable, match="gave no answer"):
        commands.run([sys.executable, "-c", "import signal; signal.pause()"])


def test_snakemakes_own_arguments_survive_splitting(tmp_path):
    values = ["a=it's $(x)", 'b="q" \\ `y`', "c=line\nbreak", "d=both ' and \""]
    path = tmp_path / "it's a $dir"
    joined = f"--force {format_cli_arg('--config', values)} {format_cli_arg('--path', path)} --wait 5"
    assert command.split(joined) == ["--force", "--config", *values, "--path", str(path), "--wait", "5"]


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90", 5400),
        ("2:30", 150),
        ("1:00:00", 3600),
        ("1-12", 129600),
        ("1-00:01:05", 86465),
        ("2h", 7200),
        ("infinite", math.inf),
    ],
)
def test_durations(text, seconds):
    assert units.duration_seconds(text) == seconds


def test_host_lists():
    assert units.expand_hostlist("gpu[08-10,3],login,r[1-2]n[1]") == [
        "gpu08",
        "gpu09",
        "gpu10",
        "gpu3",
        "login",
        "r1n1",
        "r2n1",
    ]
    with pytest.raises(GpuError):
        units.expand_hostlist("n[1-999999999]")


def test_what_slurm_granted():
    shown = """JobId=7 JobName=x
   RunTime=00:01:00 TimeLimit=01:00:00 TimeMin=N/A
     Nodes=n[1-2] CPU_IDs=0-1,4 Mem=2000 GRES=gpu:a100:2(IDX:0,2),gpu:v100:0(IDX:)
     Nodes=n3 CPU_IDs=0-3 Mem=0 GRES=gpu:a100:2(IDX:0-1),gpu:v100:2(IDX:2-3)
     Nodes=n4 CPU_IDs=0 Mem=10 GRES=gpu(IDX:1-3),lscratch(CNT:20)"""
    grant = parse_grant("7", shown)
    assert grant.nodes[1:] == (
        GrantedNode("n2", Size(2, 3, 2000), "a100"),
        GrantedNode("n3", Size(4, 4, 0)),
        GrantedNode("n4", Size(3, 1, 10)),
    )
    assert grant.seconds_left == 3540
    assert parse_grant("7", shown.replace("00:01:00", "INVALID")).seconds_left == 3600


def test_every_state_has_a_meaning_and_an_unknown_one_ends_nothing():
    lsf = {
        state: lsf_states.status("1", state, "").phase.name
        for state in ["PSUSP", "WAIT", "PROV", "SSUSP", "UNKWN", "ZOMBI", "NEW"]
    }
    assert list(lsf.values()) == ["PENDING", "PENDING", "PENDING", "SUSPENDED", "RUNNING", "ENDED", "RUNNING"]
    assert slurm_states.status("1", "NOVEL", "").phase is Phase.RUNNING
    assert slurm_states.status("1", "COMPLETING", "").phase is Phase.ENDING
    reasons = ("QOSMaxGRESPerJob", "QOSMaxGRESPerUser", "Resources", "BeginTime", "QOSNotAllowed")
    pending_reasons = [slurm_states.status("1", "PENDING", reason).pending_reason for reason in reasons]
    assert pending_reasons == [
        PendingReason.NEVER,
        PendingReason.LIMIT,
        PendingReason.BUSY,
        PendingReason.OTHER,
        PendingReason.NEVER,
    ]


@pytest.mark.parametrize(
    ("environ", "tokens"),
    [
        ({}, None),
        ({devices.CUDA: ""}, []),
        ({devices.CUDA: "NoDevFiles"}, []),
        ({devices.CUDA: "2, MIG-x", devices.ROCR: "2,3"}, ["2", "MIG-x"]),
        ({devices.ROCR: "4,5,6", devices.HIP: "0,2"}, ["4", "6"]),
        ({devices.ROCR: "1,0", devices.HIP: "1,0"}, ["1", "0"]),
        ({devices.HIP: "3"}, ["3"]),
    ],
)
def test_visible_devices(environ, tokens):
    assert devices.visible(environ) == tokens


@pytest.mark.parametrize(
    ("membership", "counters"),
    [("0::/job/task", "job/task/memory.events"), ("4:memory:/job\n0::/", "memory/job/memory.oom_control")],
)
def test_kills_for_memory_are_counted_under_both_cgroup_versions(tmp_path, membership, counters):
    (tmp_path / "cgroup").write_text(membership)
    (tmp_path / counters).parent.mkdir(parents=True)
    (tmp_path / counters).write_text("oom_kill_disable 0\noom 5\noom_kill 2\n")
    assert MemoryCgroup(tmp_path / "cgroup", tmp_path).kills() == 2


def test_only_an_ordinary_step_number_means_srun():
    numbers = ["0", "17", "-5", "-6", "4294967290", "4294967291", "batch", ""]  # 26.05 gives a batch script -5
    assert [number for number in numbers if is_srun_step({"SLURM_STEP_ID": number})] == ["0", "17"]
    assert not is_srun_step({})


def test_a_packed_job_is_in_a_step_though_it_has_no_id_for_it():
    assert is_srun_step({"SLURM_STEP_NUM_TASKS": "1"})
    assert not is_srun_step({"SLURM_JOB_ID": "1"})
