"""What LSF's states, reasons and refusals mean for us."""

import re

from snakemake_gpu_executor.model.scheduling import Excess, Obstacle, Phase, Refusal, Status, Trouble
from snakemake_gpu_executor.schedulers.scheduler import trouble_in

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
    Trouble.QUEUE_FULL: r"threshold reached|pending job.* limit",
    Trouble.WRONG_OPTIONS: r"No such queue|cannot use the queue|project|Invalid model|illegal option|non-LSF host"
    r"|Bad (job name|resource requirement)|Error in \w+ section|duplicate section|Invalid GPU requirement",
    Trouble.TOO_LARGE: r"Cannot exceed|Too many (tasks|processors)|GPU num not valid|not enough|not satisfied",
}
UNREACHABLE = re.compile(r"Please wait|not responding|Cannot connect|LSF is down|Failed in an LSF library|[Tt]ime.?out")


def status(job_id: str, state: str, reason: str) -> Status:
    phase = PHASES.get(state, Phase.RUNNING)
    if phase is Phase.PENDING:
        is_busy = re.search(r"not satisfied|Not enough|slot limit reached", reason)
        return Status(job_id, phase, reason or state, Obstacle.BUSY if is_busy else Obstacle.OTHER)
    term = next(iter(re.findall(r"TERM_[A-Z_]+", reason)), "")
    words = f"{term}, {_ENDINGS[term]}" if term in _ENDINGS else f"{state} {reason}".strip()
    taken_away = state == "ZOMBI" or any(by in term for by in ("OWNER", "ADMIN", "PREEMPT"))
    return Status(job_id, phase, words, taken_away=taken_away)


def refusal(words: str) -> Refusal:
    if UNREACHABLE.search(words) and not re.search("not submitted|rejected", words):
        return Refusal(Trouble.UNSURE, words)
    excess = Excess.TIME if re.search("RUNLIMIT|wall", words, re.IGNORECASE) else Excess.UNCLEAR
    return Refusal(trouble_in(words, _TROUBLES), words, excess)
