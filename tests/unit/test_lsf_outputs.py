"""What LSF prints, in the layouts of real sites."""

import getpass
import math

import pytest

from snakemake_gpu_executor.model.scheduling import PendingReason, Phase, SubmitFailure
from snakemake_gpu_executor.schedulers.lsf import hosts, states
from snakemake_gpu_executor.schedulers.lsf.conventions import Conventions
from snakemake_gpu_executor.schedulers.lsf.queues import Queue

LSHOSTS = """ HOST_NAME            type       model  cpuf ncpus maxmem maxswp server RESOURCES
rack12-gpu-001     X86_64 e5_2680v4_28   2.5    28 120000M  9999M    Yes (intel fast)
rack12-gpu-002     X86_64       EPYC  25.0    64  245.5G      -    Yes ()
rack12-cpu-001     X86_64       EPYC  25.0    64  245.5G      -    Dyn ()
"""
CUT_SHORT = """HOST_NAME   gpu_id       gpu_model   gpu_driver   gpu_factor      numa_id vendor
rack12-gpu-      0 NVIDIAL40S_48GB       550.10          8.9            0 Nvidia
                 1 NVIDIAL40S_48GB       550.10          8.9            1 Nvidia
rack12-gpu-      0 Instinct_MI210        6.2.4           -              0 AMD
"""
BHOSTS = """HOST_NAME          STATUS       JL/U    MAX  NJOBS    RUN  SSUSP  USUSP    RSV
rack12-gpu-001 ok           -     20      0      0      0      0      0
rack12-gpu-002 closed       -      -      0      0      0      0      0
"""
BHOSTS_GPU = """HOST_NAME            GPU_ID       MODEL     MUSED      MRSV  NJOBS    RUN   SUSP    RSV
rack12-gpu-001            0  NVIDIAL40S      301M        0M      0      0      0      0
                          1  NVIDIAL40S     11.2G        0M      2      2      0      0
rack12-gpu-002            0       MI210     30.0G        0M      1      1      0      0
"""
QUEUE = """QUEUE: urgent
  -- For what cannot wait

PARAMETERS/STATISTICS
PRIO NICE STATUS          MAX JL/U JL/P JL/H NJOBS  PEND   RUN SSUSP USUSP  RSV PJOBS
 90    0  Open:Active      64   12    -    -     0     0     0     0     0    0     0

DEFAULT LIMITS:
 MEMLIMIT
    200 M

MAXIMUM LIMITS:
   CPULIMIT
  9000.0 min of REF1

 RUNLIMIT
     720.0 min of REF1

 TASKLIMIT
 1 2 10

 CORELIMIT MEMLIMIT
      0 M     100 G

USERS: all
HOSTS:  fast/ slow+1 ~retired
"""


@pytest.mark.parametrize("with_gpus", [CUT_SHORT, BHOSTS_GPU])
def test_hosts_have_their_gpus_and_slots_even_if_names_are_cut_short(with_gpus):
    kinds = hosts.kinds(LSHOSTS, with_gpus, BHOSTS, hosts.HostShape(), None)
    assert [(kind.gpu_count(), kind.cpus) for kind in kinds.values()] == [(2, 20), (1, 64), (0, 64)]
    assert [kind.gpu_count() for kind in hosts.kinds("", with_gpus, "", hosts.HostShape(), None).values()] == [2, 1]


def test_sizes_and_free_gpus():
    assert list(hosts.sizes(LSHOSTS).values())[:2] == [(28, 120000), (64, 251392)]
    assert hosts.free_gpus(BHOSTS_GPU) == {"rack12-gpu-001": 1, "rack12-gpu-002": 0}


def test_a_queues_limits_and_hosts():
    queue = Queue(QUEUE)
    limits = queue.limits("", None)
    assert (queue.default_mem_mb, limits.job, limits.user[1]) == (200, (math.inf, 10, 102400), 12)
    assert queue.partition("urgent", {}, limits).max_time == 12 * 3600
    assert queue.hosts() == (["fast", "slow"], ["retired"])
    assert Queue("HOSTS:  all ~slow/").hosts() == ([], ["slow"])


def test_a_default_run_limit_is_no_maximum():
    partition = (queue := Queue("DEFAULT LIMITS:\n RUNLIMIT\n 60.0 min\n")).partition("q", {}, queue.limits("", None))
    assert (partition.default_time, partition.max_time) == (3600, math.inf)


def test_only_quotas_that_surely_hold_for_the_user_count():
    blimits = f"""INTERNAL RESOURCE LIMITS:

    NAME   USERS   QUEUES   HOSTS   PROJECTS   SLOTS   MEM   TMP   SWP   JOBS
    mine   {getpass.getuser()}   urgent   -   -   3/9   0/64   -   -   -/4
  theirs   someone   -   -   -   0/1   -   -   -   -

EXTERNAL RESOURCE LIMITS:

    NAME   USERS   QUEUES   HOSTS   PROJECTS   ngpus_physical
   cards   -   -   -   p1   0/6
 by_host   -   -   rack12-gpu-001   -   1/1
"""
    limits = Queue(QUEUE).limits(blimits, "p1", unit_mb=1024)
    assert (limits.user, limits.running_jobs) == ((6, 9, 65536), 4)
    assert Queue(QUEUE).limits(blimits, None).user[0] == math.inf


@pytest.mark.parametrize(
    ("reason", "pending_reason"),
    [
        ("Resource (slot) limit defined on project has been reached", PendingReason.LIMIT),
        (
            "Not enough job slot(s): 3 hosts; Resource (x) limit defined cluster wide has been reached",
            PendingReason.LIMIT,
        ),
        ("User has reached the per-user job slot limit of the queue;", PendingReason.LIMIT),
        ("The queue has not enough job slots for the parallel job", PendingReason.LIMIT),
        ("JOBS limit defined for the queue has been reached", PendingReason.JOB_LIMIT),
        ("Job slot limit reached: 12 hosts", PendingReason.BUSY),
        ("Job's requirements for reserving resource (mem) not satisfied", PendingReason.BUSY),
        ("New job is waiting for scheduling;", PendingReason.OTHER),
    ],
)
def test_pending_reasons(reason, pending_reason):
    assert states.status("1", "PEND", reason).pending_reason is pending_reason


def test_endings_and_refusals():
    status = states.status("1", "EXIT", "TERM_OWNER: job killed by owner")
    assert (status.phase, status.taken_away) == (Phase.ENDED, True)
    assert (
        states.refusal("User <u>: Pending job threshold reached. Job not submitted.").failure
        is SubmitFailure.QUEUE_FULL
    )
    assert (
        states.refusal("Your project is p1. RUNLIMIT: Cannot exceed queue's hard limit").failure
        is SubmitFailure.TOO_LARGE
    )


def test_reservation_for_each_task_is_read_from_lsb_resources(tmp_path, monkeypatch):
    (folder := tmp_path / "lsbatch/c/configdir").mkdir(parents=True)
    (folder / "lsb.resources").write_text("Begin ReservationUsage\nRESOURCE METHOD\nmem  PER_TASK\nEnd\n")
    monkeypatch.setenv("LSF_ENVDIR", str(tmp_path))
    assert Conventions.read("gpu", None, None, None).mem_scope == "slot"
