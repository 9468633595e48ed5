"""What Slurm's states, pending reasons and refusals mean for us."""

import re

from snakemake_gpu_executor.model.scheduling import Excess, PendingReason, Phase, Refusal, Status, SubmitFailure
from snakemake_gpu_executor.schedulers.scheduler import failure_in
from snakemake_gpu_executor.schedulers.slurm.text import UNREACHABLE

_PHASES = {
    Phase.PENDING: "PENDING REQUEUED REQUEUE_FED REQUEUE_HOLD RESV_DEL_HOLD SPECIAL_EXIT",
    Phase.BOOTING: "CONFIGURING POWER_UP_NODE",
    Phase.SUSPENDED: "SUSPENDED STOPPED",
    Phase.ENDING: "COMPLETING STAGE_OUT",
    Phase.ENDED: "BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED LAUNCH_FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED "
    "RECONFIG_FAIL TIMEOUT",
}
PHASES = {state: phase for phase, states in _PHASES.items() for state in states.split()}
_ENDINGS = {
    "CANCELLED": "it was cancelled",
    "NODE_FAIL": "a node failed",
    "OUT_OF_MEMORY": "it ran out of memory",
    "PREEMPTED": "it was preempted",
    "TIMEOUT": "it reached its time limit",
}
_NEVER = (
    r"Partition(Time|Node)Limit|PartitionConfig|BadConstraints|Invalid(Account|QOS)|Max\w*Per(Job|Node|Limit)|QOSMin"
    r"|(QOS|Account)NotAllowed|not.permitted.to.use|Reservation(Invalid|Deleted)"
)
# Slurm builds the name of a limit from its scope, its resource and its measure, as in AssocGrpCPURunMinutesLimit.
_LIMIT = r"\b(?:QOS|Assoc)?(?:Grp|Max|Min)[A-Z]\w+"
_EXCESSES = {
    r"QOSMin|Invalid|NotAllowed|permitted|Deleted": Excess.NOTHING,
    r"Minutes|RunMins|GrpWall": Excess.BUDGET,
    r"Wall|TimeLimit": Excess.TIME,
    r"GRES": Excess.GPUS,
    r"Mem|Billing|Unknown": Excess.MEMORY,
    r"Cpu|Node|Energy|License|BB": Excess.SIZE,
}
_NAMED_EXCESSES = {
    "Requested time limit is invalid": Excess.TIME,
    "CPU count per node can not be satisfied": Excess.SIZE,
    "Memory specification can not be satisfied": Excess.MEMORY,
}
_TROUBLES = {
    SubmitFailure.UNSURE: UNREACHABLE.pattern,
    SubmitFailure.WRONG_OPTIONS: r"invalid (account|partition|qos|feature|node name|license|wckey)|not permitted to use"
    r"|denied to requested reservation|reservation is invalid|unrecognized option|invalid option",
    SubmitFailure.TOO_LARGE: r"node configuration is not available|More processors requested|time limit is invalid"
    r"|count specification invalid|can not be satisfied|Invalid generic resource|Memory required by task",
}
_FULL_IN_OTHER_WORDS = re.compile("too many (submitted |pending )?jobs", re.IGNORECASE)
_VERDICT = r"(?:submission failed|allocation failure): |(?=cli_filter plugin terminated)"
_TOO_SMALL = ", since it is below the minimum of its QOS. Ask for more, or use another partition or QOS"
# A dry run says so of a request that would be accepted.
WOULD_WAIT = re.compile("nodes are busy|Required node not available|configuration not available now|not usable now")
NO_ACCOUNT = "AssocMaxSubmitJobLimit"
REVOKED = "REVOKED"  # in a federation, the copy of a job that another cluster has taken


def status(job_id: str, state: str, reason: str) -> Status:
    # Nothing is concluded from a state that we do not know: the allocation may still be alive.
    phase = PHASES.get(state, Phase.RUNNING)
    if phase is not Phase.PENDING:
        words = f"{state}, {_ENDINGS[state]}" if state in _ENDINGS else state
        taken_away = state in ("CANCELLED", "NODE_FAIL", "PREEMPTED")
        return Status(job_id, phase, words, taken_away=taken_away, was_cancelled=state == "CANCELLED")
    pending_reason = PendingReason.OTHER
    if re.search(_NEVER, reason):
        pending_reason = PendingReason.NEVER
    elif re.search(r"(Grp|Max)(SubmitJob|Jobs)|(QOS|Association)JobLimit", reason):
        pending_reason = PendingReason.JOB_LIMIT
    elif re.match(_LIMIT, reason) and reason != "MaxPoweredUpNodes":
        pending_reason = PendingReason.LIMIT
    elif reason.startswith(("Resources", "Priority", "Nodes required", "ReqNodeNotAvail", "MaxPoweredUpNodes")):
        pending_reason = PendingReason.BUSY
    excess = _excess(reason) if pending_reason in (PendingReason.NEVER, PendingReason.LIMIT) else Excess.UNCLEAR
    return Status(job_id, phase, _explained(reason), pending_reason, excess=excess)


def refusal(words: str) -> Refusal:
    """A filter may say anything, so only Slurm's own verdict and its names for limits count."""
    verdict = re.split(_VERDICT, words)[-1]
    if is_full(words) or _FULL_IN_OTHER_WORDS.search(words):
        return Refusal(SubmitFailure.QUEUE_FULL, words)
    if limit := _limit_in(words):
        return Refusal(SubmitFailure.TOO_LARGE, _explained(words), _excess(limit))
    excess = next((excess for said, excess in _NAMED_EXCESSES.items() if said in words), Excess.UNCLEAR)
    return Refusal(failure_in(verdict, _TROUBLES), words, excess)


def is_full(words: str) -> bool:
    return bool(re.search("(Max|Grp)Submit|MaxJobCount", words))


def may_be_about_form(refused: Refusal) -> bool:
    """A filter may return any of Slurm's errors, but then it adds words of its own."""
    if refused.failure is SubmitFailure.WRONG_OPTIONS:
        return not re.fullmatch(r"sbatch: error: Batch job submission failed: [^:]*", refused.words)
    return refused.failure in (SubmitFailure.UNKNOWN, SubmitFailure.TOO_LARGE) and not _limit_in(refused.words)


def _limit_in(words: str) -> str | None:
    match = re.search(rf"(?=QOS|Assoc|\w+Per(?:Account|User)){_LIMIT}", words)
    return match[0] if match else None


def _explained(words: str) -> str:
    return words + _TOO_SMALL * ("QOSMin" in words)


def _excess(reason: str) -> Excess:
    return next((excess for pattern, excess in _EXCESSES.items() if re.search(pattern, reason)), Excess.UNCLEAR)
