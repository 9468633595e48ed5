"""What Slurm's job states, pending reasons and refusals mean for the pool.

`status` reads a state and a reason from squeue, and `refusal` reads sbatch's error. Both only look the text up in the
tables below. In each table the first match counts, and a comment says what the pool then does.

To add a pending reason:

1. Add the reason to `test_pending_reasons` in tests/unit/test_slurm_outputs.py. A pattern may match it already.
2. If none does, add one to `_PENDING_REASONS`, under the `PendingReason` whose effect you want. For an effect that none
   of them has, see `pool/pending.py`.
3. For NEVER and LIMIT, see that `_EXCESS_BY_LIMIT` says what the request has too much of.

To add a refusal:

1. Add its pattern to `_FAILURES`. Use only Slurm's own texts, since a site's filter may print anything. A refusal that
   names a limit, such as QOSMaxGRESPerJob, needs no entry: it is TOO_LARGE, with the excess from `_EXCESS_BY_LIMIT`.
2. For TOO_LARGE, add the text to `_EXCESS_BY_MESSAGE` if it leaves no doubt about what is too large.
3. Add the text to `test_refusals` in the same test file.

To add a job state, list it in `_STATES_BY_PHASE`.
"""

import re
from collections.abc import Mapping
from typing import TypeVar

from snakemake_gpu_executor.model.scheduling import (
    NODE_FAILED,
    Excess,
    PendingReason,
    Phase,
    Refusal,
    Status,
    SubmitFailure,
)
from snakemake_gpu_executor.schedulers.scheduler import failure_in
from snakemake_gpu_executor.schedulers.slurm.text import UNREACHABLE

_Meaning = TypeVar("_Meaning")

# Job states

# A state that is not listed counts as RUNNING, since the allocation may still be alive.
_STATES_BY_PHASE = {
    Phase.PENDING: "PENDING REQUEUED REQUEUE_FED REQUEUE_HOLD RESV_DEL_HOLD SPECIAL_EXIT",
    Phase.BOOTING: "CONFIGURING POWER_UP_NODE",
    Phase.SUSPENDED: "SUSPENDED STOPPED",
    Phase.ENDING: "COMPLETING STAGE_OUT",
    Phase.ENDED: (
        "BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED LAUNCH_FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED "
        "RECONFIG_FAIL TIMEOUT"
    ),
}
_PHASES = {state: phase for phase, states in _STATES_BY_PHASE.items() for state in states.split()}
# The user is shown these explanations after the state's name.
_STATE_EXPLANATIONS = {
    "CANCELLED": "it was cancelled",
    "NODE_FAIL": NODE_FAILED,
    "OUT_OF_MEMORY": "it ran out of memory",
    "PREEMPTED": "it was preempted",
    "TIMEOUT": "it reached its time limit",
}
# In these states the allocation was ended from outside, through no fault of its own.
_TAKEN_AWAY_STATES = ("CANCELLED", "NODE_FAIL", "PREEMPTED")
# In these states a person or the site may have ended the allocation for what its jobs did together. FAILED is what
# Slurm says when a watchdog kills the batch script.
_CANCELLED_STATES = ("CANCELLED", "OUT_OF_MEMORY", "FAILED")
# In a federation, this is the state of a job's copy once another cluster has taken the job.
REVOKED = "REVOKED"

# Pending reasons

# Slurm builds the name of a limit from its scope, its resource and its measure, as in AssocGrpCPURunMinutesLimit.
_LIMIT_NAME = r"\b(?:QOS|Assoc)?(?:Grp|Max|Min)[A-Z]\w+"

# A reason that matches nothing is BUSY: the allocation waits, and if it is wide and other users keep it pending, narrow
# ones replace it. That is the default because Slurm puts free text in place of Resources, as its topology plugins do.
_PENDING_REASONS = {
    # The allocation is cancelled, and then handled like a refusal that is TOO_LARGE.
    PendingReason.NEVER: (
        r"Partition(Time|Node)Limit|PartitionConfig|BadConstraints|Invalid(Account|QOS)|Max\w*Per(Job|Node|Limit)"
        r"|QOSMin|(QOS|Account)NotAllowed|not.permitted.to.use|Reservation(Invalid|Deleted)"
    ),
    # The pool infers how many allocations may run at once, and so makes them wider.
    PendingReason.JOB_LIMIT: r"(Grp|Max)(SubmitJob|Jobs)|(QOS|Association)JobLimit",
    # The pool infers how much may run at once, and asks for less. MaxPoweredUpNodes only looks like such a limit.
    PendingReason.LIMIT: rf"^(?!MaxPoweredUpNodes\Z){_LIMIT_NAME}",
    # The allocation waits, and the pool learns nothing from how long.
    PendingReason.ON_HOLD: r"JobHeld|JobHold|requeued.(in.)?held",
    # The allocation waits for something other than free nodes, and the pool concludes nothing.
    PendingReason.OTHER: (
        r"^(None|BeginTime|Dependency\w*|Licenses|Prolog|Cleaning|SchedDefer|FedJobLock|BurstBuffer\w+"
        r"|Partition(Down|Inactive)|Reservation|(QOS|Association)(Resource|Time)Limit|QOSUsageThreshold"
        r"|AccountingPolicy|)$"
    ),
}

# The excess decides what the pool gives up in its next requests, and in which order. Padding is the CPUs and memory
# beyond what the jobs declare, and width is room for several jobs. When nothing is left to give up, the jobs fail.
# A name that matches nothing is UNCLEAR: the pool gives up padding, then time, then width.
_EXCESS_BY_LIMIT = {
    Excess.NOTHING: r"QOSMin|Invalid|NotAllowed|permitted|Deleted",  # The jobs fail at once.
    Excess.BUDGET: r"Minutes|RunMins|GrpWall",  # Time, then width.
    Excess.TIME: r"Wall|TimeLimit",  # Time.
    Excess.GPUS: r"GRES",  # Width.
    Excess.MEMORY: r"Mem|Billing|Unknown",  # Padding, then width. Padding goes even if the request only pends.
    Excess.SIZE: r"Cpu|Node|Energy|License|BB",  # Padding, then width.
}

# Refusals

# These are searched for in Slurm's own part of the error, in either case. A text that matches nothing is UNKNOWN: the
# pool submits again for up to about a minute, and then takes it for TOO_LARGE.
# MISSPELLED comes from no text. `negotiation` returns it when it has found a better form, and the pool submits anew.
_FAILURES = {
    # The job may have been queued all the same, so the pool looks for it by name before it submits again.
    SubmitFailure.UNSURE: UNREACHABLE.pattern,
    # The jobs that wait for such an allocation fail, since no smaller request would help.
    SubmitFailure.WRONG_OPTIONS: (
        r"invalid (account|partition|qos|feature|node name|license|wckey)|not permitted to use"
        r"|denied to requested reservation|reservation is invalid|unrecognized option|invalid option"
    ),
    # The pool asks for less, as the refusal's `Excess` says.
    SubmitFailure.TOO_LARGE: (
        r"node configuration is not available|More processors requested|time limit is invalid"
        r"|count specification invalid|can not be satisfied|Invalid generic resource|Memory required by task"
    ),
}
# These two mean QUEUE_FULL, and are tried before all others: the pool holds submissions back until there is room.
_SUBMIT_LIMIT_NAME = re.compile("(Max|Grp)Submit|MaxJobCount")
_TOO_MANY_JOBS = re.compile("too many (submitted |pending )?jobs", re.IGNORECASE)
# The excess of a refusal that names no limit.
_EXCESS_BY_MESSAGE = {
    Excess.TIME: "Requested time limit is invalid",
    Excess.GPUS: "Invalid generic resource",
    Excess.SIZE: "CPU count per node can not be satisfied",
    Excess.MEMORY: "Memory specification can not be satisfied",
}
# Slurm's own part of an error begins here. A filter has printed what comes before.
_START_OF_SLURM_ERROR = r"(?:submission failed|allocation failure): |(?=cli_filter plugin terminated)"
# A dry run fails with these texts for a request that would be accepted, and would then wait.
WOULD_WAIT = re.compile("nodes are busy|Required node not available|configuration not available now|not usable now")
# Sites that demand an account refuse a job without one by this limit.
NO_ACCOUNT = "AssocMaxSubmitJobLimit"


def status(job_id: str, state: str, reason: str) -> Status:
    """Interpret the state and the reason that squeue shows for an allocation."""
    phase = _PHASES.get(state, Phase.RUNNING)
    if phase is Phase.PENDING:
        return _pending_status(job_id, reason)
    description = state
    if state in _STATE_EXPLANATIONS:
        description = f"{state}, {_STATE_EXPLANATIONS[state]}"
    return Status(
        job_id,
        phase,
        description,
        taken_away=state in _TAKEN_AWAY_STATES,
        was_cancelled=state in _CANCELLED_STATES,
    )


def _pending_status(job_id: str, reason: str) -> Status:
    pending_reason = _look_up(_PENDING_REASONS, reason, default=PendingReason.BUSY)
    excess = Excess.UNCLEAR
    if pending_reason in (PendingReason.NEVER, PendingReason.LIMIT):
        excess = _look_up(_EXCESS_BY_LIMIT, reason, default=Excess.UNCLEAR)
    shown_reason = "not scheduled yet" if reason == "None" else _with_advice(reason)
    return Status(job_id, Phase.PENDING, shown_reason, pending_reason, excess=excess)


def refusal(message: str) -> Refusal:
    """Interpret the error of a submission.

    A filter may say anything, so only Slurm's own part of the error and its names for limits count.
    """
    if names_submit_limit(message) or _TOO_MANY_JOBS.search(message):
        return Refusal(SubmitFailure.QUEUE_FULL, message)
    if limit := _limit_named_in(message):
        excess = _look_up(_EXCESS_BY_LIMIT, limit, default=Excess.UNCLEAR)
        return Refusal(SubmitFailure.TOO_LARGE, _with_advice(message), excess)
    slurm_error = re.split(_START_OF_SLURM_ERROR, message)[-1]
    excess = _look_up(_EXCESS_BY_MESSAGE, message, default=Excess.UNCLEAR)
    return Refusal(failure_in(slurm_error, _FAILURES), message, excess)


def names_submit_limit(message: str) -> bool:
    """Return whether the error has Slurm's own name for a limit on the number of submitted jobs."""
    return bool(_SUBMIT_LIMIT_NAME.search(message))


def may_be_about_form(refused: Refusal) -> bool:
    """Return whether the same request might be accepted in another form."""
    if refused.failure is SubmitFailure.WRONG_OPTIONS:
        # A filter may return any of Slurm's errors, but then it adds text of its own.
        return not re.fullmatch(r"sbatch: error: Batch job submission failed: [^:]*", refused.message)
    if refused.failure in (SubmitFailure.UNKNOWN, SubmitFailure.TOO_LARGE):
        return not _limit_named_in(refused.message)
    return False


def _limit_named_in(message: str) -> str | None:
    """Return the name of the QOS or association limit that the error mentions, if any."""
    match = re.search(rf"(?=QOS|Assoc|\w+Per(?:Account|User)){_LIMIT_NAME}", message)
    return match[0] if match else None


def _with_advice(message: str) -> str:
    if "QOSMin" in message:
        return f"{message}, since it is below the minimum of its QOS. Ask for more, or use another partition or QOS"
    return message


def _look_up(patterns: Mapping[_Meaning, str], message: str, default: _Meaning) -> _Meaning:
    """Return the first meaning whose pattern occurs in the message."""
    for meaning, pattern in patterns.items():
        if re.search(pattern, message):
            return meaning
    return default
