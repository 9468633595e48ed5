"""What LSF's states, pending reasons and refusals mean to the pool.

To teach the plugin a new text of LSF's, add one line to a table below:

    The text is                              The table is
    the PEND_REASON of a job in bjobs        PENDING_REASONS
    what bsub says when it refuses a job     REFUSALS
    an EXIT_REASON, which begins with TERM_  EXIT_REASONS

In the first two, find the meaning that fits, and add a regular expression for
the part of the text that never varies. It is searched for anywhere in the text,
in any case. The first meaning that has a match counts, so check that no earlier
one matches. Then add the whole text to `test_pending_reasons` or
`test_refusals` in tests/unit/test_lsf_outputs.py.
"""

import math
import re

from snakemake_gpu_executor.model.scheduling import Excess, PendingReason, Phase, Refusal, Status, SubmitFailure
from snakemake_gpu_executor.schedulers.scheduler import failure_in

# A job may have a reason for each host, so the order matters. A text that is
# not here is `PendingReason.BUSY`: other jobs have what this one needs.
PENDING_REASONS = {
    # A quota on the number of running jobs, whatever their size.
    PendingReason.JOB_LIMIT: (
        r"JOBS limit defined",
        r"job group has reached",
        r"running jobs for SLA",
    ),
    # A quota that a smaller request might pass.
    PendingReason.LIMIT: (
        r"limit defined",
        r"has reached .*slot limit",
        r"per-(user|CPU|host) job slot",
        r"has not enough job slots",
    ),
    # The job was stopped with bstop before it started.
    PendingReason.ON_HOLD: (r"suspended .*while pending",),
    # A narrower request would wait just as long.
    PendingReason.OTHER: (
        r"^\s*$",
        r"waiting for scheduling",
        r"dependency condition",
        r"specified start time",
        r"queue is inactivated",
    ),
}

# A text that is not here is `SubmitFailure.UNKNOWN`, and its request is tried
# again. So add only texts after which the same request is useless for now.
REFUSALS = {
    # The user has too many pending jobs.
    SubmitFailure.QUEUE_FULL: (
        r"threshold reached",
        r"pending job.* limit",
    ),
    # The queue, the project or an option is refused, at any size.
    SubmitFailure.WRONG_OPTIONS: (
        r"No such queue",
        r"cannot use the queue",
        r"Invalid model",
        r"illegal option",
        r"non-LSF host",
        r"project\b[^.]* required",
        r"Bad (job name|resource requirement|project)",
        r"Error in \w+ section",
        r"duplicate section",
        r"Invalid GPU requirement",
    ),
    # A smaller request might be accepted.
    SubmitFailure.TOO_LARGE: (
        r"Cannot exceed",
        r"Too many (tasks|processors)",
        r"GPU num not valid",
        r"not enough",
        r"not satisfied",
    ),
}

# What the user is told of an allocation's end. Other reasons are shown as LSF gives them.
EXIT_REASONS = {
    "TERM_RUNLIMIT": "it reached its run limit",
    "TERM_MEMLIMIT": "it exceeded its memory limit",
    "TERM_PREEMPT": "it was preempted",
    "TERM_CWD_NOTEXIST": "the working directory is not visible on its host",
}

# The STAT column of bjobs. A state that is not here is taken for running.
PHASES = {
    "PEND": Phase.PENDING,
    "PSUSP": Phase.PENDING,
    "WAIT": Phase.PENDING,
    "PROV": Phase.PENDING,
    "RUN": Phase.RUNNING,
    # With contact lost the job may well be running, so its agent's silence decides.
    "UNKWN": Phase.RUNNING,
    "USUSP": Phase.SUSPENDED,
    "SSUSP": Phase.SUSPENDED,
    "DONE": Phase.ENDED,
    "EXIT": Phase.ENDED,
    "ZOMBI": Phase.ENDED,
}

# Any command may say this: LSF is down or busy.
UNREACHABLE = re.compile(r"Please wait|not responding|Cannot connect|LSF is down|Failed in an LSF library|[Tt]ime.?out")
# A query about the site that fails with this is not repeated at once.
FINAL = re.compile(r"denied|illegal option|[Uu]sage|No such|No .* found|Bad host|not a|Please wait|not responding")
# A refusal with this may be about the way in which memory is written.
_BAD_SYNTAX = re.compile(r"Error in rusage section|Bad resource requirement")
# A pending reason with this names a quota on memory, or a quota without its resource.
_MAY_BE_MEMORY = re.compile(r"\(mem\) limit|Resource: mem\b|Resource limit defined(?!.*Resource: )")
# These exit reasons have nothing to do with which jobs an allocation holds, as a limit on its memory or processes has.
_ENDS_ANY_JOB = re.compile("PREEMPT|RUNLIMIT|DEADLINE|WINDOW|CWD_NOTEXIST")
# The limits of a queue that a refusal may name.
_EXCEEDED_LIMITS = {"RUNLIMIT": Excess.TIME, "MEMLIMIT": Excess.MEMORY}


def status(job_id: str, state: str, reason: str) -> Status:
    """Interpret a job's STAT, with its EXIT_REASON or PEND_REASON."""
    phase = PHASES.get(state, Phase.RUNNING)
    if phase is Phase.PENDING:
        return Status(
            job_id,
            phase,
            reason=" ".join(reason.split()) or state,
            pending_reason=_pending_reason(reason),
            excess=Excess.MEMORY if _MAY_BE_MEMORY.search(reason) else Excess.UNCLEAR,
        )

    match = re.search(r"TERM_[A-Z_]+", reason)
    exit_reason = match[0] if match else ""
    message = f"{state} {reason}".strip()
    if exit_reason in EXIT_REASONS:
        message = f"{exit_reason}, {EXIT_REASONS[exit_reason]}"
    was_killed_by_person = "OWNER" in exit_reason or "ADMIN" in exit_reason
    return Status(
        job_id,
        phase,
        reason=message,
        taken_away=was_killed_by_person or state == "ZOMBI" or "PREEMPT" in exit_reason,
        was_cancelled=state == "EXIT" and not _ENDS_ANY_JOB.search(exit_reason),
    )


def _pending_reason(text: str) -> PendingReason:
    for pending_reason, patterns in PENDING_REASONS.items():
        if re.search("|".join(patterns), text, re.IGNORECASE):
            return pending_reason
    return PendingReason.BUSY


def seconds_left(time_left: str) -> float:
    """Parse a TIME_LEFT such as "2:30 L" or "02:30:00 L". Any other letter than L marks an estimate, and no limit."""
    match = re.fullmatch(r"(\d+):(\d+)(?::(\d+))? L", time_left.strip())
    if not match:
        return math.inf
    return 3600 * int(match[1]) + 60 * int(match[2]) + int(match[3] or 0)


def refusal(message: str) -> Refusal:
    """Interpret the message of a submission that gave no job id."""
    # Without a clear refusal, a submission that timed out may have gone through.
    is_refused = re.search("not submitted|rejected", message)
    if UNREACHABLE.search(message) and not is_refused:
        return Refusal(SubmitFailure.UNSURE, message)

    patterns = {failure: "|".join(texts) for failure, texts in REFUSALS.items()}
    limit = re.search(r"(RUNLIMIT|MEMLIMIT): Cannot exceed", message)
    excess = _EXCEEDED_LIMITS[limit[1]] if limit else Excess.UNCLEAR
    return Refusal(failure_in(message, patterns), message, excess)


def may_be_about_form(refused: Refusal) -> bool:
    """Return whether the job was surely refused, for a reason that another memory form might remove."""
    if "not submitted" not in refused.message:
        return False
    if refused.failure is SubmitFailure.UNKNOWN:
        return True
    return bool(_BAD_SYNTAX.search(refused.message))
