"""What Slurm's states, pending reasons and refusals mean for us."""

import re

from snakemake_gpu_executor.model.scheduling import Excess, Obstacle, Phase, Refusal, Status, Trouble
from snakemake_gpu_executor.schedulers.scheduler import trouble_in
from snakemake_gpu_executor.schedulers.slurm.text import UNREACHABLE

_PHASES = {
    Phase.PENDING: "PENDING CONFIGURING POWER_UP_NODE REQUEUED REQUEUE_FED REQUEUE_HOLD RESV_DEL_HOLD SPECIAL_EXIT",
    Phase.SUSPENDED: "SUSPENDED STOPPED",
    Phase.ENDING: "COMPLETING STAGE_OUT",
    Phase.ENDED: "BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED LAUNCH_FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED "
    "RECONFIG_FAIL REVOKED TIMEOUT",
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
    r"Partition(Time|Node)Limit|PartitionConfig|BadConstraints|Invalid(Account|QOS)|Max\w*Per(Job|Node)|QOSMin"
    r"|(QOS|Account)NotAllowed|not.permitted.to.use"
)
_TROUBLES = {
    Trouble.UNSURE: UNREACHABLE.pattern,
    Trouble.QUEUE_FULL: r"(Max|Grp)Submit|MaxJobCount|too many (submitted |pending )?jobs",
    Trouble.WRONG_OPTIONS: r"invalid (account|partition|qos|feature|node name|license|wckey)|not permitted to use"
    r"|denied to requested reservation|reservation is invalid|unrecognized option|invalid option",
    Trouble.TOO_LARGE: r"node configuration is not available|More processors requested|time limit is invalid"
    r"|count specification invalid|can not be satisfied|Invalid generic resource|Memory required by task"
    r"|(QOS|Assoc)(Max|Min|Grp)\w+",
}


def status(job_id: str, state: str, reason: str) -> Status:
    # Nothing is concluded from a state that we do not know: the allocation may still be alive.
    phase = PHASES.get(state, Phase.RUNNING)
    if phase is not Phase.PENDING:
        words = f"{state}, {_ENDINGS[state]}" if state in _ENDINGS else state
        return Status(job_id, phase, words, taken_away=state in ("CANCELLED", "NODE_FAIL", "PREEMPTED"))
    obstacle = Obstacle.OTHER
    if re.search(_NEVER, reason):
        obstacle = Obstacle.NEVER
    elif re.search(r"(Grp|Max)(GRES|Cpu|Mem|TRES)", reason):
        obstacle = Obstacle.LIMIT
    elif re.search(r"(Grp|Max)Jobs", reason):
        obstacle = Obstacle.JOB_LIMIT
    elif reason.startswith(("Resources", "Priority", "Nodes required", "ReqNodeNotAvail")):
        obstacle = Obstacle.BUSY
    return Status(job_id, phase, reason, obstacle, excess=_excess(reason))


def refusal(words: str) -> Refusal:
    return Refusal(trouble_in(words, _TROUBLES), words, _excess(words))


def _excess(words: str) -> Excess:
    if re.search(r"time limit is|wall|TimeLimit", words, re.IGNORECASE):
        return Excess.TIME
    if re.search(r"GRES|gpus? per (job|user)", words) and not re.search("mem|cpu", words, re.IGNORECASE):
        return Excess.GPUS
    return Excess.UNCLEAR
