"""What Slurm prints, in the layouts of real sites, and what it means for a job."""

import getpass
import math
import time

import pytest

from snakemake_gpu_executor.fit.candidates import fit
from snakemake_gpu_executor.model.cluster import Gres, Size
from snakemake_gpu_executor.model.config import PlannerConfig
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.limits import Limits, Scope
from snakemake_gpu_executor.model.request import Request, SubmitOptions
from snakemake_gpu_executor.model.scheduling import Excess, PendingReason, Phase, SubmitFailure
from snakemake_gpu_executor.schedulers.scheduler import JobRef
from snakemake_gpu_executor.schedulers.settings import SchedulerSettings
from snakemake_gpu_executor.schedulers.slurm import states, text
from snakemake_gpu_executor.schedulers.slurm.cli import SlurmCli, SqueueRow
from snakemake_gpu_executor.schedulers.slurm.site import SlurmSiteInfo, free_gpus

ME = getpass.getuser()
CONFIG = """AccountingStorageEnforce = associations,limits,qos
ClusterName             = c
GresTypes               = gpu
SelectTypeParameters    = CR_CORE_MEMORY
SLURM_VERSION           = 24.05.3
"""
NODE = (
    "NodeName={} Arch=x86_64 CoresPerSocket=24 CPUAlloc=8 CPUTot=96 AvailableFeatures=ampere,80gb Gres={} "
    "OS=Linux 5.14.0 #1 SMP RealMemory=1500000 Sockets=2 State={} ThreadsPerCore=2 Partitions={}  CfgTRES=cpu=96"
)
PARTITION = "PartitionName={} {} AllowGroups=ALL Default=NO QoS=N/A DefaultTime=NONE MaxTime=2-00:00:00 State=UP"


def node(name="n1", gres="gpu:a40:4(S:0-1)", state="MIXED", partitions="p"):
    return NODE.format(name, gres, state, partitions)


def site(partitions=None, listed=None, qos="", associations=(), config=CONFIG, **settings):
    """Describe a made-up cluster. `qos` and `associations` are rows of sacctmgr, whose last cells may be left out."""

    def sacctmgr(*argv):
        if "qos" in argv:
            return qos
        wanted = dict(word.split("=") for word in argv if word.startswith(("user=", "account=")))
        rows = (row.split("|") + [""] * 17 for row in associations)
        found = (row for row in rows if row[1] == wanted["user"] and wanted.get("account", row[0]) == row[0])
        return "\n".join("|".join(row[:17]) for row in found)

    shown = "\n".join(PARTITION.format(*pair) for pair in (partitions or {"p": ""}).items())
    return SlurmSiteInfo(config, shown, "\n".join(listed or [node()]), SchedulerSettings(**settings), sacctmgr)


def fitted(described, options=None, **request):
    """Return the node set and the shape that a job with one GPU gets there."""
    options = options or SubmitOptions()
    return fit(Request(**{"gpus": 1, "options": options} | request), described.partitions(options), PlannerConfig())[0]


@pytest.mark.parametrize(
    ("gres", "gpus"),
    [
        ("gpu:2", (("", 2),)),
        ("gpu:(null):2(IDX:0-1)", (("", 2),)),
        ("gpu:(null):0(IDX:N/A)", ()),
        ("(null)", ()),
        ("gpu:l40:3(S:1,3,5),tmp:fast:no_consume:1,viz:no_consume:1", (("l40", 3),)),
        ("gpu:l40:2(IDX:0,2),viz:0,tmp:fast:0", (("l40", 2),)),
        ("tmp:fast:no_consume:1", ()),
    ],
)
def test_gpus_in_a_gres_list(gres, gpus):
    assert text.gpus(gres) == gpus


def test_other_gres_and_free_gpus():
    assert text.other_gres("gpu:4(S:0-1),gpumem:no_consume:2K,tmp:fast:9") == (
        Gres("gpumem", 2048, True),
        Gres("tmp:fast", 9),
    )
    listed = [node() + " GresUsed=gpu:(null):3(IDX:0-1,3)", node("n2", state="IDLE+DRAIN") + " GresUsed=gpu:0"]
    assert free_gpus("\n".join(listed)) == {"n1": 1, "n2": 0}


def test_a_partition_with_defaults_for_each_gpu_and_a_limit_for_each_cpu():
    described = site({"p": "MaxNodes=2 JobDefaults=DefCpuPerGPU=24 DefMemPerCPU=9000 MaxMemPerCPU=9000"})
    (partition,) = described.partitions(SubmitOptions())
    assert (partition.max_time, partition.max_nodes, partition.nodes[0].threads_per_core) == (48 * 3600, 2, 2)
    assert fitted(described, names_cpus=False)[1].largest == Size(1, 24, 24 * 9000)
    assert fitted(described, cpus_per_task=2, mem_mb=18000)[1].largest == Size(1, 2, 18000)
    assert fitted(described, cpus_per_task=2, mem_mb=20000)[1].largest.cpus == 4


QOS = """normal|||||||DenyOnLimit
brief|50||cpu=512,gres/gpu=10,mem=4T||04:00:00||DenyOnLimit
class||16|cpu=32,gres/gpu=3,mem=120G||||DenyOnLimit
boss|||gres/gpu=40||7-00:00:00||OverPartQOS,PartitionTimeLimit"""


def limits_of(described, **options):
    return described.partitions(SubmitOptions(**options))[0].limits


def test_a_partitions_qos_comes_first_unless_the_jobs_overrides_it():
    described = site({"p": "QoS=brief"}, qos=QOS, associations=[f"lab|{ME}|||class,boss|class"])
    limits = limits_of(described)
    assert limits.user == (10, 512, 4 * 2**20)
    assert (limits.seconds, limits.submitted_jobs, limits.running_jobs) == (4 * 3600, 50, 16)
    assert limits_of(described, qos="boss").user[:2] == (40, 512)
    assert fitted(described, SubmitOptions(qos="boss"), runtime=5 * 86400)[0].limits.seconds == 7 * 86400


def test_accounts_and_qos_compare_in_any_case_and_a_list_has_the_limits_of_its_first_allowed_qos():
    partitions = {"p": "AllowQos=Class,boss AllowAccounts=LAB", "q": "DenyQos=CLASS", "r": "DenyAccounts=Lab"}
    described = site(partitions, qos=QOS, associations=[f"lab|{ME}|||class,brief|class"])
    allowing, denying_qos, denying_account = described.partitions(SubmitOptions(account="Lab", qos="CLASS"))
    assert (allowing.closed, allowing.limits.user[0]) == (None, 3)
    assert (denying_qos.closed, denying_account.closed) == ("does not allow your QOS", "denies your account")
    listed = described.partitions(SubmitOptions(qos="brief,Class"))
    assert [(partition.closed, partition.limits.user[0]) for partition in listed[:2]] == [(None, 3), (None, 10)]


def test_a_limit_of_no_nodes_allows_nothing():
    assert limits_of(site(qos="shut|||node=0", associations=[f"lab|{ME}|||shut"])).user == (0, 0, 0)


def test_group_limits_hold_on_every_level_of_accounts():
    rows = [f"lab|{ME}|||normal||20|5", "lab|||dept|||||||||gres/gpu=12", "dept|||root|||||||||gres/gpu=8,cpu=99"]
    limits = limits_of(site(qos=QOS, associations=rows))
    assert (limits.user, limits.submitted_jobs, limits.running_jobs) == ((8, 99, math.inf), 20, 5)
    unenforced = site(qos=QOS, associations=rows, config=CONFIG.replace("limits,", ""))
    assert list(limits_of(unenforced).in_words()) == []


def sources_of(described, **options):
    """Return each partition's limits, by the scope and name of their source."""
    return {
        partition.name: {(source.scope, source.name): source.limits for source in partition.limits.sources}
        for partition in described.partitions(SubmitOptions(**options))
    }


def test_each_source_has_the_limits_that_hold_from_it_after_precedence():
    rows = [f"lab|{ME}|||class,boss|class|20|5", "lab|||dept||||9|||||gres/gpu=12", "dept|||root"]
    described = site({"p": "QoS=brief", "q": ""}, [node(partitions="p,q")], QOS, rows)
    user = (Scope.USER, f"{ME} in account lab")
    of_account = Limits(user=(12, math.inf, math.inf))
    assert sources_of(described) == {
        "p": {
            (Scope.QOS, "brief"): Limits(seconds=4 * 3600, submitted_jobs=50, user=(10, 512, 4 * 2**20)),
            (Scope.QOS, "class"): Limits(running_jobs=16),
            user: Limits(),  # Its limits are overridden here, but jobs in p still count against them in q.
            (Scope.ACCOUNT, "lab"): of_account,
            (Scope.PARTITION, "p"): Limits(seconds=48 * 3600),
        },
        "q": {
            (Scope.QOS, "class"): Limits(running_jobs=16, user=(3, 32, 120 * 1024)),
            user: Limits(submitted_jobs=20),
            (Scope.ACCOUNT, "lab"): of_account,
            (Scope.PARTITION, "q"): Limits(seconds=48 * 3600),
        },
    }
    overriding = sources_of(described, qos="boss")["p"]
    assert overriding[Scope.QOS, "boss"] == Limits(seconds=7 * 86400, user=(40, math.inf, math.inf))
    assert overriding[Scope.QOS, "brief"] == Limits(submitted_jobs=50, user=(math.inf, 512, 4 * 2**20))
    assert (Scope.PARTITION, "p") not in overriding


def test_allowances_that_slurm_counts_apart_have_different_names():
    rows = [f"lab|{ME}|p||team|||2", f"lab|{ME}|||team|||3", f"other|{ME}|||team"]
    described = site({"p": "", "q": ""}, [node(partitions="p,q")], "team||||||||||gres/gpu=6", rows)
    in_lab = sources_of(described, account="lab")
    assert in_lab["p"][Scope.USER, f"{ME} in account lab in partition p"] == Limits(running_jobs=2)
    assert in_lab["q"][Scope.USER, f"{ME} in account lab"] == Limits(running_jobs=3)
    assert in_lab["q"][Scope.ACCOUNT, "lab under QOS team"] == Limits(user=(6, math.inf, math.inf))
    assert (Scope.ACCOUNT, "other under QOS team") in sources_of(described, account="other")["q"]


@pytest.mark.parametrize(("version", "chosen"), [("24.05.3", "theirs,open"), ("22.05.8", "open")])
def test_allowed_accounts_include_those_below_them_from_23_02(version, chosen):
    listed = [node("n0", partitions="theirs,denied,open"), node("n1", partitions="theirs,denied")]
    partitions = {"denied": "DenyAccounts=lab", "open": "", "theirs": "AllowAccounts=dept"}
    rows = [f"lab|{ME}", "lab|||dept", "dept|||root"]
    assert fitted(site(partitions, listed, "", rows, CONFIG.replace("24.05.3", version)))[0].partition == chosen


def test_a_partition_is_not_closed_for_an_account_that_cannot_be_looked_up():
    hidden = CONFIG + "AccountingStorageType = accounting_storage/slurmdbd"
    theirs = {"p": "AllowAccounts=lab"}
    assert fitted(site(theirs, config=hidden))[0].partition == "p"
    both = site(theirs | {"open": ""}, [node(partitions="p,open"), node("n2")], config=hidden)
    assert fitted(both)[0].partition == "open"
    with pytest.raises(GpuError, match="is for the accounts lab"):
        fitted(site(theirs, associations=[f"other|{ME}"], config=hidden))


def test_padding_does_not_cost_a_job_its_place_under_a_limit_on_memory():
    described = site({"p": "QoS=class"}, qos=QOS)
    assert fitted(described, mem_mb=40 * 1024)[1].largest.mem_mb == 40 * 1024
    assert fitted(described, mem_mb=8000)[1].largest.mem_mb > 8000


def test_slices_are_never_taken_for_whole_gpus():
    sliced = "gpu:nvidia_a100_1g.10gb:28(S:0-1)"
    mixed = "gpu:a100:2(S:0),gpu:3g.40gb:4(S:1)"
    nodeset = fitted(site(listed=[node("s", sliced), node("a"), node("h", "gpu:h100:4")]))[0]
    assert (nodeset.options.exclude, nodeset.capacity) == ({"s"}, 8)
    nodeset = fitted(site(listed=[node("m", mixed)]))[0]
    assert (nodeset.options.gpu_model, nodeset.node.gpus) == ("a100", 2)
    with pytest.raises(GpuError, match="MIG slices"):
        fitted(site(listed=[node("s", sliced)]))
    assert fitted(site(listed=[node("s", sliced)]), SubmitOptions("p"))[0].capacity == 28


def test_sleeping_nodes_are_not_down_and_a_partition_that_is_must_be_named():
    assert fitted(site(listed=[node(state="IDLE+CLOUD+POWERED_DOWN")]))[0].partition == "p"
    dead = site(listed=[node(state="DOWN*+NOT_RESPONDING")])
    with pytest.raises(GpuError, match="p is down"):
        fitted(dead)
    assert fitted(dead, SubmitOptions("p"))[0].partition == "p"


@pytest.mark.parametrize(
    ("reasons", "pending_reason", "excess"),
    [
        ("QOSGrpCpuLimit MaxNodePerAccount", PendingReason.LIMIT, Excess.SIZE),
        ("QOSMaxGRESPerUser AssocGrpGRES MaxGRESPerAccount", PendingReason.LIMIT, Excess.GPUS),
        (
            "QOSMaxMemoryPerUser AssocGrpMemLimit QOSMaxBillingPerUser AssocGrpBilling",
            PendingReason.LIMIT,
            Excess.MEMORY,
        ),
        (
            "AssocGrpCPUMinutesLimit QOSGrpCPURunMinutesLimit AssocGrpBillingMinutes MaxGRESRunMinsPerUser "
            "QOSGrpWallLimit",
            PendingReason.LIMIT,
            Excess.BUDGET,
        ),
        (
            "QOSMaxJobsPerUserLimit AssocMaxJobsLimit MaxJobsPerAccount QOSJobLimit",
            PendingReason.JOB_LIMIT,
            Excess.UNCLEAR,
        ),
        ("QOSMaxCpuMinutesPerJobLimit AssocMaxGRESMinutesPerJob", PendingReason.NEVER, Excess.BUDGET),
        ("AssocMaxWallDurationPerJobLimit PartitionTimeLimit", PendingReason.NEVER, Excess.TIME),
        ("AssocMaxCpuPerNode PartitionNodeLimit", PendingReason.NEVER, Excess.SIZE),
        ("MaxMemPerLimit QOSMaxMemoryPerNode QOSMaxBillingPerJob", PendingReason.NEVER, Excess.MEMORY),
        ("QOSMinGRES QOSMinCpuNotSatisfied InvalidAccount QOSNotAllowed", PendingReason.NEVER, Excess.NOTHING),
        ("Resources Priority MaxPoweredUpNodes", PendingReason.BUSY, Excess.UNCLEAR),
        ("No_available_nodes_in_topology MpiPortsBusy ReasonOfNextYear", PendingReason.BUSY, Excess.UNCLEAR),
        ("JobHeldAdmin JobHeldUser JobHoldMaxRequeue", PendingReason.ON_HOLD, Excess.UNCLEAR),
        ("None BeginTime Licenses", PendingReason.OTHER, Excess.UNCLEAR),
    ],
)
def test_pending_reasons(reasons, pending_reason, excess):
    for reason in reasons.split():
        status = states.status("1", "PENDING", reason)
        assert (status.pending_reason, status.excess) == (pending_reason, excess), reason


@pytest.mark.parametrize(
    ("error", "failure", "excess"),
    [
        ("Socket timed out on send/recv operation", SubmitFailure.UNSURE, Excess.UNCLEAR),
        ("QOSMaxSubmitJobPerUserLimit", SubmitFailure.QUEUE_FULL, Excess.UNCLEAR),
        ("Invalid partition name specified", SubmitFailure.WRONG_OPTIONS, Excess.UNCLEAR),
        ("Requested node configuration is not available", SubmitFailure.TOO_LARGE, Excess.UNCLEAR),
        ("Requested time limit is invalid", SubmitFailure.TOO_LARGE, Excess.TIME),
        ("QOSMaxGRESPerJob", SubmitFailure.TOO_LARGE, Excess.GPUS),
    ],
)
def test_refusals(error, failure, excess):
    refusal = states.refusal(f"sbatch: error: Batch job submission failed: {error}")
    assert (refusal.failure, refusal.excess) == (failure, excess)


@pytest.mark.parametrize(
    "words",
    [
        "sbatch: error: lua: By node is not for us. sbatch: error: cli_filter plugin terminated with error",
        "sbatch: error: --gres is gone, please try again with --gpus",
        "sbatch: error: invalid partition for this time, timed out. Batch job submission failed: Unspecified error",
    ],
)
def test_a_filters_words_are_not_read(words):
    assert (states.refusal(words).failure, states.refusal(words).excess) == (SubmitFailure.UNKNOWN, Excess.UNCLEAR)


def test_a_revoked_copy_in_a_federation_ends_nothing():
    rows = [
        SqueueRow("7", "RUNNING", "None", "", "", "", "a"),
        SqueueRow("7", "REVOKED", "None", "", "", "", "a"),
        SqueueRow("8", "REVOKED", "", "", "", "", "b"),
    ]
    found = SlurmCli(SchedulerSettings()).read_rows([JobRef("a", "7"), JobRef("b", "8")], rows)
    assert {name: status.phase for name, status in found.items()} == {"a": Phase.RUNNING}


@pytest.mark.parametrize(("ahead", "starts_in"), [(3240, pytest.approx(3240, abs=600)), (None, None)])
def test_the_expected_start_of_a_pending_job_is_read(ahead, starts_in):
    start = time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(time.time() + ahead)) if ahead else "N/A"
    rows = [SqueueRow("7", "PENDING", "Resources", "", "", start, "a")]
    assert SlurmCli(SchedulerSettings()).read_rows([JobRef("a", "7")], rows)["a"].starts_in == starts_in


def test_a_partition_is_preemptible_only_below_another_on_its_nodes():
    tiers = {"low": 1, "high": 2, "apart": 1}
    partitions = {name: f"PriorityTier={tier} PreemptMode=REQUEUE" for name, tier in tiers.items()}
    listed = [node("n1", partitions="low,high"), node("n2", partitions="apart")]
    described = site(partitions, listed, config=f"{CONFIG}PreemptType = preempt/partition_prio")
    assert [one.name for one in described.partitions(SubmitOptions()) if one.preemptible] == ["low"]
