"""What LSF's states, reasons and refusals mean for us."""

import re

from snakemake_gpu_executor.model.scheduling import Excess, PendingReason, Phase, Refusal, Status, SubmitFailure
from snakemake_gpu_executor.schedulers.scheduler import failure_in

_PHASES = {
    Phase.PENDING: "PEND PSUSP WAIT PROV",
    # With contact lost (UNKWN) the job may well be running; its agent's silence decides.
    Phase.RUNNING: "RUN UNKWN",
    Phase.SUSPENDED: "USUSP SSUSP",
    Phase.ENDED: "DONE EXIT ZOMBI",
}
PHASES = {state: phase for phase, states in _PHASES.items() for state in states.split()}
_ENDINGS = {
    "TERM_RUNLIMIT": "it reached its run limit",
    "TERM_MEMLIMIT": "it exceeded its memory limit",
    "TERM_PREEMPT": "it was preempted",
    "TERM_CWD_NOTEXIST": "the working directory is not visible on its host",
}
_TROUBLES = {
    SubmitFailure.QUEUE_FULL: r"threshold reached|pending job.* limit",
    SubmitFailure.WRONG_OPTIONS: r"No such queue|cannot use the queue|Invalid model|illegal option|non-LSF host"
    r"|project\b[^.]* required"
    r"|Bad (job name|resource requirement|project)|Error in \w+ section|duplicate section|Invalid GPU requirement",
    SubmitFailure.TOO_LARGE: r"Cannot exceed|Too many (tasks|processors)|GPU num not valid|not enough|not satisfied",
}
# A job may have a reason for each host, and the first of these that any of them matches counts.
_OBSTACLES = {
    PendingReason.JOB_LIMIT: r"JOBS limit defined|job group has reached|running jobs for SLA",
    PendingReason.LIMIT: r"limit defined|has reached .*slot limit|"
    r"per-(user|CPU|host) job slot|has not enough job slots",
    PendingReason.BUSY: r"not satisfied|Not enough|slot limit reached",
}
_MAY_BE_MEMORY = re.compile(r"\(mem\) limit|Resource: mem\b|Resource limit defined(?!.*Resource: )")
FINAL = re.compile(r"denied|illegal option|[Uu]sage|No such|No .* found|Bad host|not a|Please wait|not responding")
BAD_SYNTAX = re.compile(r"Error in rusage section|Bad resource requirement")
UNREACHABLE = re.compile(r"Please wait|not responding|Cannot connect|LSF is down|Failed in an LSF library|[Tt]ime.?out")


def status(job_id: str, state: str, reason: str) -> Status:
    phase = PHASES.get(state, Phase.RUNNING)
    if phase is Phase.PENDING:
        found = (
            pending_reason for pending_reason, words in _OBSTACLES.items() if re.search(words, reason, re.IGNORECASE)
        )
        excess = Excess.MEMORY if _MAY_BE_MEMORY.search(reason) else Excess.UNCLEAR
        return Status(job_id, phase, " ".join(reason.split()) or state, next(found, PendingReason.OTHER), excess=excess)
    term = next(iter(re.findall(r"TERM_[A-Z_]+", reason)), "")
    words = f"{term}, {_ENDINGS[term]}" if term in _ENDINGS else f"{state} {reason}".strip()
    was_cancelled = "OWNER" in term or "ADMIN" in term
    taken_away = was_cancelled or state == "ZOMBI" or "PREEMPT" in term
    return Status(job_id, phase, words, taken_away=taken_away, was_cancelled=was_cancelled)


def refusal(words: str) -> Refusal:
    if UNREACHABLE.search(words) and not re.search("not submitted|rejected", words):
        return Refusal(SubmitFailure.UNSURE, words)
    limit = re.search(r"(RUN|MEM)LIMIT: Cannot exceed", words)
    excess = {"RUN": Excess.TIME, "MEM": Excess.MEMORY}[limit[1]] if limit else Excess.UNCLEAR
    return Refusal(failure_in(words, _TROUBLES), words, excess)
