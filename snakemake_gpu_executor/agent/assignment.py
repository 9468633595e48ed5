"""A job inside the agent, and the cause of its end. What follows from the cause is the pool's to decide."""

import math
from dataclasses import dataclass

from snakemake_gpu_executor.agent.gpu_share import suspicion
from snakemake_gpu_executor.agent.processes import describe_exit
from snakemake_gpu_executor.agent.steps import Step
from snakemake_gpu_executor.model.results import FailureCause, ProcessUse, Result
from snakemake_gpu_executor.model.units import format_duration
from snakemake_gpu_executor.protocol.messages import Blame, Exited, RunJob

_OUT_OF_MEMORY = "killed for using more than its memory (raise mem_mb)"
_ABOUT_OWN_ID = (
    ". Its log has {}, the job id that the plugin made up for this packed job. The scheduler does not know that id, "
    "and the site has made no folder for it. If that is the cause, give the rule the resource gpu_pack=0, or use the "
    "real id in $SNAKEMAKE_GPU_ALLOCATION_ID"
)

# Each further cause that `log_evidence` can find has its words.
_LOGGED_CAUSES = {
    FailureCause.MAIN_MEMORY: "out of main memory (raise mem_mb)",
    FailureCause.HARDWARE: "after an error of its GPU's hardware",
    FailureCause.GPU_REFUSED: "its GPU admitted no further process",
    FailureCause.GPU_FAULT: "after a GPU fault, its own or another job's, which under MPS ends every job on the GPU",
}

# A diagnosis is a cause, or None for success, and the message for the user.
Diagnosis = tuple[FailureCause | None, str]


@dataclass(eq=False)
class Assignment:
    order: RunJob
    step: Step | None = None
    sent: bool = False  # The step's worker has the order.
    may_be_warm: bool = False  # The step had a resident process of the job's rule.
    has_lacked_step: bool = False  # A step for it has failed to start.
    started_at: float | None = None
    warn_at: float = math.inf  # The job gets its `gpu_signal` then.
    stop_at: float = math.inf
    warned_of_allocation_end: bool = False  # The signal came early, because the allocation ends before the runtime.
    overran: bool = False
    was_stopped: bool = False  # The controller or a command has asked for its end.
    has_cancelled_itself: bool = False
    card_mb: int | None = None  # The memory of its GPUs, as far as the agent knows it.
    leftovers_mb: int = 0  # Earlier jobs left so much in shared memory, under the same limit.
    end: Exited | str | None = None  # This is its supervisor's report, or why there will be none.
    killed_with_step: Blame | None = None  # The scheduler says that its whole step was killed for memory.
    report_at: float = math.inf

    def set_alarms(self, now: float, allocation_left: float, grace: float) -> None:
        runtime = self.order.runtime or math.inf
        self.started_at = now
        self.stop_at = now + runtime + grace
        if self.order.warning:
            _, seconds_before_end = self.order.warning
            self.warn_at = now + min(runtime, allocation_left) - seconds_before_end

    def result(self, now: float, allocation_is_ending: bool) -> Result:
        end = self.end
        assert end is not None
        cause, message = self._diagnose(end, allocation_is_ending)
        if isinstance(end, str):
            process = ProcessUse.WARM if self.may_be_warm else None
            return Result(cause, now - (self.started_at or now), message, process=process)
        return Result(
            cause=cause,
            seconds=end.seconds,
            message=message,
            devices=end.devices,
            usage=end.usage,
            outputs=end.outputs,
            launched_tasks=end.launched_tasks,
            card_mb=self._card_mb(end),
            process=end.process,
            keeps_process=end.keeps_process,
        )

    def _diagnose(self, end: Exited | str, allocation_is_ending: bool) -> Diagnosis:
        """The first rule that applies wins. Only a supervisor's report of exit code 0 can be a success."""
        if self.has_cancelled_itself:
            return FailureCause.ERROR, "it cancelled itself, through its own job id"
        if isinstance(end, Exited) and end.out_of_memory is Blame.OWN:
            # Even exit code 0 is no success here, since the kernel may have killed only a part of the job.
            return FailureCause.MAIN_MEMORY, self._describe_lack_of_memory(end)
        if isinstance(end, Exited) and end.code == 0:
            doubt = suspicion(end, self.order.gpu)
            return (FailureCause.SUSPECT_RESULT if doubt else None), doubt
        if self.was_stopped:
            return FailureCause.STOPPED, "it was stopped on request"
        if self.overran:
            limit = format_duration(self.order.runtime or math.inf)
            return FailureCause.TIME, f"it overran its runtime of {limit} and was stopped"
        if isinstance(end, Exited) and end.is_out_of_steps:
            return FailureCause.ALLOCATION_LOST, "its tasks could not start, since its allocation is at the step limit"
        if allocation_is_ending or (isinstance(end, Exited) and end.was_ended):
            return FailureCause.ALLOCATION_LOST, "its allocation is being ended"
        if self.warned_of_allocation_end:
            return FailureCause.ALLOCATION_LOST, "it stopped when warned that its allocation is ending"
        if isinstance(end, str):
            return self._diagnose_crash(end)
        if end.out_of_memory is Blame.NEIGHBOUR:
            message = "it was within its memory, but was killed when the memory that it shares with other jobs ran out"
            return FailureCause.NEIGHBOUR_MEMORY, message
        return self._diagnose_exit_code(end)

    def _diagnose_crash(self, message: str) -> Diagnosis:
        if self.killed_with_step is Blame.OWN:
            return FailureCause.MAIN_MEMORY, f"{_OUT_OF_MEMORY}; {message}"
        if self.killed_with_step is Blame.NEIGHBOUR:
            return FailureCause.NEIGHBOUR_MEMORY, f"the memory that it shares with other jobs ran out; {message}"
        return FailureCause.ERROR, message

    def _describe_lack_of_memory(self, end: Exited) -> str:
        message = _OUT_OF_MEMORY
        if end.code:
            message = f"{describe_exit(end.code)}, {message}"
        if self.leftovers_mb:
            message += f"; earlier jobs had left {self.leftovers_mb} MB in /dev/shm"
        return message

    def _diagnose_exit_code(self, end: Exited) -> Diagnosis:
        ending = describe_exit(end.code)
        if end.out_of_memory is Blame.MACHINE:
            return FailureCause.MAIN_MEMORY, f"{ending}, killed when its machine ran out of memory"
        if end.logged_cause is FailureCause.GPU_MEMORY:
            return FailureCause.GPU_MEMORY, f"{ending}, {self._describe_lack_of_gpu_memory(end)}"
        if end.logged_cause:
            return end.logged_cause, f"{ending}, {_LOGGED_CAUSES[end.logged_cause]}"
        if end.logged_id:
            return FailureCause.ERROR, ending + _ABOUT_OWN_ID.format(end.logged_id)
        return FailureCause.ERROR, ending

    def _describe_lack_of_gpu_memory(self, end: Exited) -> str:
        card_mb = self._card_mb(end)
        on_card = f" on a {card_mb / 1024:.0f} GB card" if card_mb else ""
        if self.order.layout.fraction:
            return f"out of its part of the GPU's memory{on_card} (raise gpus)"
        return f"out of GPU memory{on_card}"

    def _card_mb(self, end: Exited) -> int | None:
        return int(end.usage.get("gpu_total_mb", 0)) or self.card_mb
