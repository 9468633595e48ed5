"""Decides what follows the end of a job: success, failure, or another start and what that needs.

The pool calls `next_attempt` during a run, and recovery calls it for jobs that ended while no run listened.
"""

import enum

from msgspec import structs

from snakemake_gpu_executor.model import quantities
from snakemake_gpu_executor.model.job import TIME_FLOOR, JobClass
from snakemake_gpu_executor.model.results import (
    CANCELLED,
    FailureCause,
    Need,
    Outcome,
    ProcessUse,
    Result,
    Retries,
    RetryPolicy,
    Verdict,
)
from snakemake_gpu_executor.model.scheduling import NODE_FAILED
from snakemake_gpu_executor.model.units import format_duration


class Response(enum.Enum):
    FAIL = enum.auto()  # Snakemake hears of the failure, and applies the rule's own `retries`.
    RERUN = enum.auto()  # The job starts again, up to --gpu-max-reruns times.
    RERUN_UNCOUNTED = enum.auto()  # The job starts again, and that does not count toward the limit.


# Every cause has a row. For a job that shared a GPU, `RetryPolicy.retry_on` turns some failures into reruns.
RESPONSES = {
    FailureCause.ERROR: Response.FAIL,
    FailureCause.MAIN_MEMORY: Response.FAIL,
    FailureCause.TIME: Response.FAIL,
    FailureCause.GPU_MEMORY: Response.FAIL,
    FailureCause.GPU_REFUSED: Response.FAIL,
    FailureCause.GPU_FAULT: Response.FAIL,
    FailureCause.HARDWARE: Response.FAIL,
    FailureCause.SUSPECT_RESULT: Response.FAIL,  # Only a sharer that may run again is ever suspected.
    FailureCause.NEIGHBOUR_MEMORY: Response.RERUN,
    FailureCause.ALLOCATION_LOST: Response.RERUN,
    FailureCause.ALLOCATION_CANCELLED: Response.RERUN,
    FailureCause.STOPPED: Response.RERUN_UNCOUNTED,
    FailureCause.NOT_STARTED: Response.RERUN_UNCOUNTED,
    FailureCause.NO_STEP: Response.RERUN_UNCOUNTED,  # `pool/jobs.py` has a limit of its own for these.
}

# The agent's message may advise raising a resource. A failure that we blame on sharing gets one of these instead.
SHARING_MESSAGES = {
    FailureCause.GPU_MEMORY: "it ran out of memory on a shared GPU",
    FailureCause.MAIN_MEMORY: "it ran out of main memory on a shared GPU",
    FailureCause.TIME: "it overran its runtime on a shared GPU",
    FailureCause.GPU_REFUSED: "its shared GPU admitted no further process",
    FailureCause.GPU_FAULT: "a GPU fault, its own or another job's, ended every job on its GPU under MPS",
}

# A card may be too slow, too small or too old for a job. Elsewhere than in its first place, these earn a rerun there.
MAY_COME_FROM_CARDS = (FailureCause.ERROR, FailureCause.TIME, FailureCause.GPU_MEMORY)

# An earlier job may have left a resident process short of memory, stuck or in a wrong state. These earn a new one.
MAY_COME_FROM_PROCESS = (
    FailureCause.ERROR,
    FailureCause.MAIN_MEMORY,
    FailureCause.GPU_MEMORY,
    FailureCause.TIME,
    FailureCause.SUSPECT_RESULT,
)

# A start of a job that resumes counts as headway after these seconds, or after this part of a slice if that is less.
MIN_HEADWAY = 300.0
MIN_PART_OF_SLICE = 0.25
# If such a job declares no runtime, it may run for these seconds in all before interruptions use up its reruns.
MAX_UNDECLARED_WORK = 7 * 86400.0

# The user is shown this as what gave a job `Need.OWN_ALLOCATION`. The message of the rerun has told the cause.
WHY_OWN_ALLOCATION = "the cancellation of an allocation in which it ran with other jobs"


def outcome_of(result: Result, policy: RetryPolicy) -> Outcome:
    """Say how the start counts, before a cancellation or the limit on reruns is considered."""
    if result.cause is None:
        return Outcome.SUCCEEDED
    if result.cause in (FailureCause.NOT_STARTED, FailureCause.NO_STEP):
        return Outcome.UNSTARTED
    if _response(result.cause, policy) is Response.FAIL and not _earns_new_process(result, policy):
        return Outcome.FAILED
    return Outcome.INTERRUPTED


def next_attempt(result: Result, policy: RetryPolicy, *, is_cancelled: bool, had_full_time: bool) -> Verdict:
    """Return the verdict on one start: the job starts again, or Snakemake hears that this attempt is over.

    `had_full_time` says that the start's allocation had the job's whole runtime left.
    """
    earlier = policy.earlier
    cause = result.cause
    if cause is None:  # A success stands even if a cancellation was on its way.
        return Verdict("succeeded", Outcome.SUCCEEDED, result, earlier)
    if is_cancelled:
        return failure(result, CANCELLED, earlier)

    if _earns_new_process(result, policy):
        message = f"it failed in a resident process that had served other jobs ({result.message}), and gets a new one"
        return _again_with(Need.NEW_PROCESS, result, message, earlier)
    if cause in policy.retry_on:
        return _after_sharing(result, earlier)

    response = _response(cause, policy)
    if policy.max_work and response is Response.RERUN:
        earlier = structs.replace(earlier, worked=earlier.worked + result.seconds)
        if cause is FailureCause.ALLOCATION_LOST and _has_made_headway(result, earlier, policy):
            return Verdict("waiting", Outcome.INTERRUPTED, result, earlier)
    if response is Response.FAIL:
        return failure(result, result.message, _with_shortage(earlier, result, policy))
    if response is Response.RERUN_UNCOUNTED:
        return Verdict("waiting", outcome_of(result, policy), result, earlier)

    if RESPONSES[cause] is Response.FAIL:
        result = structs.replace(result, message=f"{result.message}, on a GPU model that was not its first choice")
    if policy.is_last_start:
        if earlier.worked > policy.max_work > 0:
            had = f"it has run for {format_duration(earlier.worked)} in all, which is more than its runtime"
            result = structs.replace(result, message=f"{result.message}; {had}")
        used_up = "its 1 rerun is" if policy.max_reruns == 1 else f"its {policy.max_reruns} reruns are"
        result = _final_cause(result, policy)
        message = f"{result.message}, and {used_up} used up (--gpu-max-reruns, gpu_reruns)"
        return failure(result, message, _with_shortage(earlier, result, policy))
    needs = {*earlier.needs, *_needs(cause, policy, had_full_time)}
    retries = structs.replace(earlier, reruns=earlier.reruns + 1, needs=tuple(sorted(needs)))
    return Verdict("waiting", Outcome.INTERRUPTED, result, retries)


def min_headway(place: JobClass) -> float:
    """Return how long a start must last to count as headway."""
    return min(MIN_HEADWAY, MIN_PART_OF_SLICE * place.limit) if place.resumes else 0.0


def max_work(place: JobClass) -> float:
    """Return for how long a job may run in all before interruptions use up its reruns, or 0 if they always do."""
    return (place.stopped_after or MAX_UNDECLARED_WORK) if place.resumes else 0.0


def _has_made_headway(result: Result, retries: Retries, policy: RetryPolicy) -> bool:
    """Checkpoints cannot be seen from here, so time stands for headway. A job that never gains any runs out of it."""
    return result.seconds >= policy.min_headway and retries.worked <= policy.max_work


def failure(result: Result, message: str, retries: Retries) -> Verdict:
    return Verdict("failed", Outcome.FAILED, structs.replace(result, message=message), retries)


def _response(cause: FailureCause, policy: RetryPolicy) -> Response:
    if cause in policy.retry_on or (policy.on_other_cards and cause in MAY_COME_FROM_CARDS):
        return Response.RERUN
    return RESPONSES[cause]


def _needs(cause: FailureCause, policy: RetryPolicy, had_full_time: bool) -> list[Need]:
    needs = []
    if not had_full_time:
        needs.append(Need.FULL_TIME)
    if cause is FailureCause.ALLOCATION_CANCELLED:
        # A neighbour may have cancelled the allocation, or the site for an idle GPU. Either would happen again.
        needs.append(Need.OWN_ALLOCATION)
    if policy.on_other_cards and not (policy.max_work and cause is FailureCause.ALLOCATION_LOST):
        needs.append(Need.FIRST_CARDS)
    return needs


def _earns_new_process(result: Result, policy: RetryPolicy) -> bool:
    may_run_again = policy.max_reruns > 0 and Need.NEW_PROCESS not in policy.earlier.needs
    return may_run_again and result.process is ProcessUse.WARM and result.cause in MAY_COME_FROM_PROCESS


def _after_sharing(result: Result, retries: Retries) -> Verdict:
    assert result.cause
    message = SHARING_MESSAGES.get(result.cause, f"{result.message} on a shared GPU")
    if result.cause is FailureCause.SUSPECT_RESULT:
        message = f"it succeeded on a shared GPU, but {result.message}"
    # Without MPS, the jobs that a fault has ended can run side by side again, and the one at fault fails alone.
    need = Need.NO_MPS if result.cause is FailureCause.GPU_FAULT else Need.OWN_GPU
    return _again_with(need, result, message, retries)


def _again_with(need: Need, result: Result, message: str, retries: Retries) -> Verdict:
    """Run a job again, which uses up no rerun, since each need can be added only once."""
    retries = structs.replace(retries, needs=tuple(sorted({*retries.needs, need})))
    return Verdict("waiting", Outcome.INTERRUPTED, structs.replace(result, message=message), retries)


def _with_shortage(retries: Retries, result: Result, policy: RetryPolicy) -> Retries:
    """Add the amount that a failed job had too little of, if its cause shows one."""
    had = policy.quantities
    lacked: dict[str, int] = {}
    if result.cause is FailureCause.MAIN_MEMORY:
        lacked = {name: had[name] for name in quantities.MAIN_MEMORY if name in had}
    elif result.cause is FailureCause.TIME and quantities.RUNTIME in had:
        lacked = {quantities.RUNTIME: had[quantities.RUNTIME]}
    elif result.cause is FailureCause.GPU_MEMORY and quantities.GPU_SIZE in had:
        lacked = {quantities.GPU_SIZE: had[quantities.GPU_SIZE]}
    elif result.cause is FailureCause.GPU_MEMORY and result.card_mb and policy.has_whole_gpus:
        lacked = {quantities.CARD: result.card_mb}
    largest = {name: max(amount, retries.lacked.get(name, 0)) for name, amount in lacked.items()}
    return structs.replace(retries, lacked=retries.lacked | largest)


def _final_cause(result: Result, policy: RetryPolicy) -> Result:
    """Blame the time if a job with no rerun left has lost its allocation after nearly all that it may take."""
    limit = policy.quantities.get(quantities.RUNTIME)
    is_lost = result.cause is FailureCause.ALLOCATION_LOST
    if is_lost and limit and not policy.max_work and result.seconds >= TIME_FLOOR * limit:
        return structs.replace(result, cause=FailureCause.TIME)
    if is_lost and NODE_FAILED in result.message:
        return structs.replace(result, cause=FailureCause.HARDWARE)
    return result
