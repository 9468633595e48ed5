"""What LSF prints, in the layouts of real sites."""

import getpass
import math

import pytest

from snakemake_gpu_executor.model.limits import Limits, Scope, ScopedLimits
from snakemake_gpu_executor.model.scheduling import PendingReason, Phase, SubmitFailure
from snakemake_gpu_executor.schedulers.lsf import site, states
from snakemake_gpu_executor.schedulers.lsf.site import Conventions, HostSettings, LsfQueue

LSHOSTS = """ HOST_NAME            type       model  cpuf ncpus maxmem maxswp server RESOURCES
rack12-gpu-001     X86_64 e5_2680v4_28   2.5    28 120000M  9999M    Yes (intel fast)
rack12-gpu-002     X86_64       EPYC  25.0    64  245.5G      -    Yes ()
rack12-cpu-001     X86_64       EPYC  25.0    64  245.5G      -    Dyn ()
"""
# A release that ignores -w cuts the names short.
LSHOSTS_GPU = """HOST_NAME   gpu_id       gpu_model   gpu_driver   gpu_factor      numa_id vendor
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
BLIMITS = f"""INTERNAL RESOURCE LIMITS:

    NAME   USERS   QUEUES   HOSTS   PROJECTS   SLOTS   MEM   TMP   SWP   JOBS
    mine   {getpass.getuser()}   urgent   -   -   3/9   0/64   -   -   -/4
anywhere   {getpass.getuser()}   -   -   -   3/40   -   -   -   1/20
  theirs   someone   -   -   -   0/1   -   -   -   -

EXTERNAL RESOURCE LIMITS:

    NAME   USERS   QUEUES   HOSTS   PROJECTS   ngpus_physical
   cards   -   -   -   p1   0/6
 by_host   -   -   rack12-gpu-001   -   1/1
"""


@pytest.mark.parametrize("gpu_listing", [LSHOSTS_GPU, BHOSTS_GPU])
def test_hosts_have_their_gpus_and_slots_even_if_names_are_cut_short(gpu_listing):
    hosts = site.node_types(LSHOSTS, gpu_listing, BHOSTS, HostSettings(), model=None)
    assert [(host.gpu_count(), host.cpus) for host in hosts.values()] == [(2, 20), (1, 64), (0, 64)]

    from_gpus_alone = site.node_types("", gpu_listing, "", HostSettings(), model=None)
    assert [host.gpu_count() for host in from_gpus_alone.values()] == [2, 1]


def test_sizes_and_free_gpus():
    sizes = site.host_sizes(LSHOSTS)
    assert sizes["rack12-gpu-001"] == (28, 120000)
    assert sizes["rack12-gpu-002"] == (64, 251392)
    assert site.free_gpus(BHOSTS_GPU) == {"rack12-gpu-001": 1, "rack12-gpu-002": 0}


def test_a_queues_limits_and_hosts():
    queue = LsfQueue(QUEUE)
    limits = queue.limits("", project=None)
    assert queue.default_mem_mb == 200
    assert limits.job == (math.inf, 10, 102400)
    assert limits.user == (math.inf, 12, math.inf)
    assert queue.partition("urgent", {}, limits).max_time == 12 * 3600
    assert queue.hosts() == (["fast", "slow"], ["retired"])
    assert LsfQueue("HOSTS:  all ~slow/").hosts() == ([], ["slow"])


def test_a_default_run_limit_is_no_maximum():
    queue = LsfQueue("DEFAULT LIMITS:\n RUNLIMIT\n 60.0 min\n")
    partition = queue.partition("q", {}, queue.limits("", project=None))
    assert partition.default_time == 3600
    assert partition.max_time == math.inf


def test_only_quotas_that_surely_hold_for_the_user_count():
    limits = LsfQueue(QUEUE).limits(BLIMITS, project="p1", unit_mb=1024)
    assert limits.user == (6, 9, 65536)
    assert limits.running_jobs == 4

    gpus_without_project, _, _ = LsfQueue(QUEUE).limits(BLIMITS, project=None).user
    assert gpus_without_project == math.inf


def test_limits_say_whose_jobs_they_count():
    of_queue = Limits(running_jobs=4, job=(math.inf, 10, 102400), user=(math.inf, 9, 65536))
    of_project = Limits(user=(6, math.inf, math.inf))
    of_user = Limits(running_jobs=20, user=(math.inf, 40, math.inf))
    users_own = ScopedLimits(Scope.USER, getpass.getuser(), of_user)

    assert LsfQueue(QUEUE).limits(BLIMITS, project="p1", unit_mb=1024).sources == (
        ScopedLimits(Scope.PARTITION, "urgent", of_queue),
        ScopedLimits(Scope.ACCOUNT, "p1", of_project),
        users_own,
    )
    # Another queue draws on the same allowance of the user's, and sets no limit itself.
    assert LsfQueue("QUEUE: other").limits(BLIMITS, project=None).sources == (users_own,)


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
        ("Job was suspended by the user while pending;", PendingReason.ON_HOLD),
        ("New job is waiting for scheduling;", PendingReason.OTHER),
        ("Job dependency condition not satisfied;", PendingReason.OTHER),
        ("Host's available GPU resources cannot meet the job's requirements: 4 hosts", PendingReason.BUSY),
    ],
)
def test_pending_reasons(reason, pending_reason):
    assert states.status("1", "PEND", reason).pending_reason is pending_reason


@pytest.mark.parametrize(
    ("message", "failure"),
    [
        ("User <u>: Pending job threshold reached. Job not submitted.", SubmitFailure.QUEUE_FULL),
        ("Your project is p1. RUNLIMIT: Cannot exceed queue's hard limit", SubmitFailure.TOO_LARGE),
        ("gpu: No such queue. Job not submitted.", SubmitFailure.WRONG_OPTIONS),
        ("Request aborted by esub. Job not submitted.", SubmitFailure.UNKNOWN),
        ("LSF is down. Please wait ...", SubmitFailure.UNSURE),
    ],
)
def test_refusals(message, failure):
    assert states.refusal(message).failure is failure


def test_only_a_run_limit_counts_as_time_left():
    texts = ("2:30 L", "00:01:32 L", "0:10 E", "-", "")
    assert [states.seconds_left(text) for text in texts] == [9000, 92, math.inf, math.inf, math.inf]


def test_a_job_that_its_owner_killed_was_taken_away():
    status = states.status("1", "EXIT", "TERM_OWNER: job killed by owner")
    assert status.phase is Phase.ENDED
    assert status.taken_away


def test_reservation_for_each_task_is_read_from_lsb_resources(tmp_path, monkeypatch):
    folder = tmp_path / "lsbatch/c/configdir"
    folder.mkdir(parents=True)
    (folder / "lsb.resources").write_text("Begin ReservationUsage\nRESOURCE METHOD\nmem  PER_TASK\nEnd\n")
    monkeypatch.setenv("LSF_ENVDIR", str(tmp_path))
    assert Conventions.read("gpu", unit=None, scope=None, limit=None).mem_scope == "slot"
