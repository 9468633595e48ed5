"""The driver's `Owner`: takes its answers to Snakemake, and its words to the user."""

from typing import Any

from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo

from snakemake_gpu_executor.compat import hooks, internals
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.job import CANCELLED, JobSpec, Result, label
from snakemake_gpu_executor.plugin.as_if_alone import OTHER_LAUNCHERS
from snakemake_gpu_executor.plugin.fingerprints import identities
from snakemake_gpu_executor.plugin.requests import members, name_of, wildcards_of
from snakemake_gpu_executor.store.lease import RunLease


class Reporter:
    def __init__(self, executor: Any) -> None:
        self._executor, self._workflow = executor, executor.workflow
        self.in_hand: dict[str, tuple[Any, JobSpec]] = {}  # Snakemake's own job, by our key
        self.lease: RunLease | None = None
        self._said: set[str] = set()

    def is_cancelled(self, job: Any) -> bool:
        return bool(self.lease and self.lease.cancelled and identities(job) in self.lease.cancelled)

    def warn_once(self, text: str) -> None:
        self.say_once(text, True)

    def say_once(self, text: str, warning: bool) -> None:
        if text not in self._said:
            self._said.add(text)
            self.say(text, warning)

    def say(self, text: str, warning: bool = False) -> None:
        logger = self._executor.logger
        (logger.warning if warning else logger.info)(f"[gpu] {text}")

    def is_stopping(self) -> bool:
        return internals.is_stopping(self._workflow)

    def placed(self, job: JobSpec, job_id: str) -> None:
        self._executor.report_job_submission(SubmittedJobInfo(self.in_hand[job.key][0], job_id))

    def succeeded(self, job: JobSpec, result: Result, job_id: str) -> None:
        self._executor.report_job_success(SubmittedJobInfo(self._ran(job, result), job_id))

    def failed(self, job: JobSpec, result: Result, job_id: str, message: str, log: str) -> None:
        info = SubmittedJobInfo(self._ran(job, result), job_id)
        if self.is_cancelled(info.job):
            hooks.excuse(self._workflow, info.job)
        # Snakemake's own report leaves the message out for a group.
        self._executor.logger.error(f"[gpu] Error in {job.label}. {message}")
        self._executor.report_job_error(info, "see the [gpu] error above", aux_logs=[log])

    def rejected(self, job: JobSpec, message: str) -> None:
        self.reject(self.in_hand.pop(job.key)[0], message)

    def withdrawn(self, job: JobSpec) -> None:
        internals.take_back(self._workflow, self.in_hand.pop(job.key)[0], as_failed=False)

    def crashed(self, error: Exception) -> None:
        internals.abort(self._workflow, WorkflowError(str(error)) if isinstance(error, GpuError) else error)

    def _ran(self, spec: JobSpec, result: Result) -> Any:
        job, _ = self.in_hand.pop(spec.key)
        rule = spec.job_class.rule
        if result.launched_tasks == 0:
            shell = " ".join(str(member.rule.shellcmd or "") for member in members(job)).strip()
            if not any(name in shell for name in OTHER_LAUNCHERS) and (shell or not spec.request.mpi):
                self.say(
                    f"Rule {rule} has several tasks but never started them, so its command ran once and its "
                    "GPUs may have been idle. Put `snakemake-gpu launch` before the program, or set tasks=1.",
                    True,
                )
        return job

    def reject(self, job: Any, message: str, is_its_own_fault: bool = True) -> None:
        if self.is_cancelled(job):
            hooks.excuse(self._workflow, job)
            self._executor.logger.error(f"[gpu] {label(name_of(job), wildcards_of(job))} does not run: {CANCELLED}.")
        # A thousand jobs of one rule usually share one mistake.
        elif (said := f"{name_of(job)} " * is_its_own_fault + message) not in self._said:
            self._said.add(said)
            subject = f"Rule {label(name_of(job), wildcards_of(job))} cannot run. " * is_its_own_fault
            self._executor.logger.error(f"[gpu] {subject}{message}")
        internals.take_back(self._workflow, job, as_failed=True)
