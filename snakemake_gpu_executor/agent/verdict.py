"""A job inside the agent, and what its end means."""

import math
import signal
from dataclasses import dataclass

from snakemake_gpu_executor.agent.processes import describe_exit
from snakemake_gpu_executor.agent.steps import Step
from snakemake_gpu_executor.model.units import format_duration
from snakemake_gpu_executor.protocol.mailbox import Record


@dataclass(eq=False)
class Assignment:
    job: Record
    step: Step | None = None
    sent: bool = False
    started_at: float | None = None
    warn_at: float = math.inf
    stop_at: float = math.inf
    warned_of_allocation_end: bool = False
    overran: bool = False
    report: Record | None = None  # from its supervisor, or the cause of a crash
    report_at: float = math.inf

    def set_alarms(self, now: float, allocation_left: float, grace: float) -> None:
        runtime = self.job["runtime"] or math.inf
        self.started_at, self.stop_at = now, now + runtime + grace
        if self.job["warning"]:
            self.warn_at = now + min(runtime, allocation_left) - self.job["warning"][1]

    def verdict(self, now: float, allocation_is_ending: bool) -> Record:
        """The outcome and its cause. Only the supervisor's report of exit code 0 is a success."""
        report = self.report or {}
        code = report.get("code")
        if code == 0:
            return {"outcome": "succeeded"}
        if self.overran:
            limit = format_duration(self.job["runtime"])
            return {"outcome": "failed", "cause": f"it overran its runtime of {limit} and was stopped"}
        if allocation_is_ending or report.get("ending"):
            return {"outcome": "interrupted", "cause": "its allocation is being ended"}
        if self.warned_of_allocation_end:
            return {"outcome": "interrupted", "cause": "it stopped when warned that its allocation is ending"}
        if code is None:
            return {"outcome": "failed", "cause": report["crash"], "seconds": now - (self.started_at or now)}
        cause = describe_exit(code)
        if report["out_of_memory"]:
            cause += ", killed for using more than its memory (raise mem_mb)"
        elif code in (-signal.SIGKILL, 128 + signal.SIGKILL):
            cause += ", killed, most often for lack of memory (raise mem_mb)"
        return {"outcome": "failed", "cause": cause}
