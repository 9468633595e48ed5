"""A job inside the agent, and what its end means."""

import math
from dataclasses import dataclass

from snakemake_gpu_executor.agent.processes import describe_exit
from snakemake_gpu_executor.agent.steps import Step
from snakemake_gpu_executor.model.job import FailureCause, Outcome, Result
from snakemake_gpu_executor.model.units import format_duration
from snakemake_gpu_executor.protocol.messages import Blame, Exited, RunJob

_CROWDED = {
    FailureCause.GPU_MEMORY: "it ran out of memory on a shared GPU",
    FailureCause.MAIN_MEMORY: "it ran out of its part of the main memory that comes with a shared GPU",
    FailureCause.TIME: "it overran its runtime on a shared GPU",
    FailureCause.REFUSAL: "its shared GPU admitted no further process",
    FailureCause.FAULT: "a GPU fault, its own or a neighbour's, ended every job on its GPU under MPS",
}
_ABOUT_OWN_ID = (
    ". Its log has {}, the id that it got in place of its allocation's, which the scheduler and the site's folders do "
    "not know. If that is the cause, give the rule the resource gpu_pack=0, or use $SNAKEMAKE_GPU_ALLOCATION_ID"
)


@dataclass(eq=False)
class Assignment:
    order: RunJob
    step: Step | None = None
    sent: bool = False
    started_at: float | None = None
    warn_at: float = math.inf
    stop_at: float = math.inf
    warned_of_allocation_end: bool = False
    overran: bool = False
    was_stopped: bool = False  # on request
    has_cancelled_itself: bool = False
    leftovers_mb: int = 0  # of earlier jobs, under the same limit
    end: Exited | str | None = None  # its supervisor's report, or why there will be none
    report_at: float = math.inf

    def set_alarms(self, now: float, allocation_left: float, grace: float) -> None:
        runtime = self.order.runtime or math.inf
        self.started_at, self.stop_at = now, now + runtime + grace
        if self.order.warning:
            self.warn_at = now + min(runtime, allocation_left) - self.order.warning[1]

    def result(self, now: float, allocation_is_ending: bool) -> Result:
        assert self.end is not None
        end, (outcome, cause) = self.end, self._verdict(self.end, allocation_is_ending)
        if isinstance(end, str):
            return Result(outcome, now - (self.started_at or now), cause)
        is_own_failure = outcome is Outcome.FAILED and not self.has_cancelled_itself
        crowding = self._crowding(end) if is_own_failure and self.order.layout.fraction else None
        if crowding and crowding in self.order.gpu.excused:
            outcome, cause = Outcome.INTERRUPTED, _CROWDED[crowding]
        elif crowding is FailureCause.GPU_MEMORY:
            cause += ", out of its part of the GPU's memory (raise gpus)"
        elif is_own_failure and end.logged_id:
            cause += _ABOUT_OWN_ID.format(end.logged_id)
        return Result(
            outcome, end.seconds, cause, end.devices, False, end.usage, end.outputs, end.launched_tasks, crowding
        )

    def _crowding(self, end: Exited) -> FailureCause | None:
        if end.out_of_memory is Blame.OWN:
            return None if self.order.memory.is_declared else FailureCause.MAIN_MEMORY
        return FailureCause.TIME if self.overran else end.crowding

    def _verdict(self, end: Exited | str, allocation_is_ending: bool) -> tuple[Outcome, str]:
        """Only the supervisor's report of exit code 0 is a success."""
        if self.has_cancelled_itself:
            return Outcome.FAILED, "it cancelled itself, through its own job id"
        if isinstance(end, Exited) and end.out_of_memory is Blame.OWN:
            left = f"; earlier jobs had left {self.leftovers_mb} MB in /dev/shm" * bool(self.leftovers_mb)
            code = f"{describe_exit(end.code)}, " * bool(end.code)
            return Outcome.FAILED, f"{code}killed for using more than its memory (raise mem_mb){left}"
        if isinstance(end, Exited) and end.code == 0:
            return Outcome.SUCCEEDED, ""
        if self.was_stopped:
            return Outcome.INTERRUPTED, "it was stopped on request"
        if self.overran:
            limit = format_duration(self.order.runtime or math.inf)
            return Outcome.FAILED, f"it overran its runtime of {limit} and was stopped"
        if isinstance(end, Exited) and end.is_out_of_steps:
            return Outcome.INTERRUPTED, "its allocation had no step left for its tasks"
        if allocation_is_ending or (isinstance(end, Exited) and end.was_ended):
            return Outcome.INTERRUPTED, "its allocation is being ended"
        if self.warned_of_allocation_end:
            return Outcome.INTERRUPTED, "it stopped when warned that its allocation is ending"
        if isinstance(end, str):
            return Outcome.FAILED, end
        if end.out_of_memory is Blame.NEIGHBOUR:
            return Outcome.INTERRUPTED, "it was within its memory, but was killed when that which it shares ran out"
        why = ", killed when its machine ran out of memory" * (end.out_of_memory is Blame.MACHINE)
        return Outcome.FAILED, describe_exit(end.code) + why
