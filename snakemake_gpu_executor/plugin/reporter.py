"""Takes the controller's results to Snakemake, and its messages to the user."""

from typing import Any

from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo

from snakemake_gpu_executor.compat import hooks, internals
from snakemake_gpu_executor.controller.run import TrackedJob
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.job import label
from snakemake_gpu_executor.model.results import CANCELLED, Result, Retries
from snakemake_gpu_executor.plugin.executor import GpuWorkflowError
from snakemake_gpu_executor.plugin.fingerprints import identities
from snakemake_gpu_executor.plugin.rule_checks import OTHER_LAUNCHERS
from snakemake_gpu_executor.store.lease import RunLease


class Reporter:
    """The controller's `Owner`. The controller calls it from its own threads."""

    def __init__(self, executor: Any) -> None:
        self._executor = executor
        self._workflow = executor.workflow
        self._already_said: set[str] = set()
        # Snakemake will hand these jobs over again, and each then brings what its earlier starts have left.
        self.earlier_retries: dict[Any, Retries] = {}
        self.reported_as_failed: set[Any] = set()  # The journal knows why these jobs have failed.
        # The lease is None until the run has a folder.
        self.lease: RunLease | None = None

    # Messages

    def say(self, text: str, warning: bool = False) -> None:
        if warning:
            self._executor.logger.warning(f"[gpu] {text}")
        else:
            self._executor.logger.info(f"[gpu] {text}")

    def say_once(self, text: str, warning: bool = False) -> None:
        if text not in self._already_said:
            self._already_said.add(text)
            self.say(text, warning)

    def warn(self, text: str) -> None:
        self.say(text, warning=True)

    def warn_once(self, text: str) -> None:
        self.say_once(text, warning=True)

    def _log_error(self, text: str) -> None:
        self._executor.logger.error(f"[gpu] {text}")

    # What the controller asks and reports

    def is_stopping(self) -> bool:
        return internals.is_stopping(self._workflow)

    def placed(self, job: TrackedJob, allocation_id: str) -> None:
        """Report a job as submitted, which makes Snakemake mark its outputs as incomplete."""
        self._executor.report_job_submission(SubmittedJobInfo(job.handle, allocation_id))

    def succeeded(self, job: TrackedJob, result: Result) -> None:
        self._warn_of_unused_tasks(job, result)
        self.reported_as_failed.discard(job.handle)
        self._executor.report_job_success(SubmittedJobInfo(job.handle, job.allocation_id))

    def failed(self, job: TrackedJob, result: Result, message: str) -> None:
        self._warn_of_unused_tasks(job, result)
        self.reported_as_failed.add(job.handle)
        if self.is_cancelled(job.handle):
            hooks.keep_going_after(self._workflow, job.handle)
        if job.spec.will_retry:
            self.earlier_retries[job.handle] = job.retries.for_next_attempt()
        # The message is logged here, since Snakemake's own report leaves it out for a group.
        self._log_error(f"Error in {job.spec.label}. {message}")
        info = SubmittedJobInfo(job.handle, job.allocation_id)
        self._executor.report_job_error(info, "see the [gpu] error above", aux_logs=[job.log])

    def rejected(self, job: TrackedJob, message: str) -> None:
        """Fail a job that the controller could not start."""
        self.reject(job.handle, message)

    def withdrawn(self, job: TrackedJob) -> None:
        """Give Snakemake back a job that has neither started nor failed."""
        internals.take_back(self._workflow, job.handle, as_failed=False)

    def crashed(self, error: Exception) -> None:
        """Have Snakemake raise an error from one of the controller's threads on its own thread."""
        if isinstance(error, GpuError):
            error = GpuWorkflowError(str(error))
        internals.abort(self._workflow, error)

    # Snakemake's own jobs

    def is_cancelled(self, job: Any) -> bool:
        """Return whether the user has cancelled the job with `snakemake-gpu cancel JOB`."""
        if not self.lease or not self.lease.cancelled:
            return False
        return identities(job) in self.lease.cancelled

    def reject(self, job: Any, message: str, blames_rule: bool = True) -> None:
        """Fail a job that has not started, and say why. `blames_rule` is false where the site is at fault."""
        self.reported_as_failed.add(job)
        if self.is_cancelled(job):
            hooks.keep_going_after(self._workflow, job)
            self._log_error(f"{_label_of(job)} does not run: {CANCELLED}.")
        else:
            self._log_rejection_once(job, message, blames_rule)
        internals.take_back(self._workflow, job, as_failed=True)

    def _log_rejection_once(self, job: Any, message: str, blames_rule: bool) -> None:
        """Log the message only for a rule's first job, since a thousand of them usually share one mistake."""
        key = f"{internals.name_of(job)} {message}" if blames_rule else message
        if key in self._already_said:
            return
        self._already_said.add(key)
        if blames_rule:
            self._log_error(f"Rule {_label_of(job)} cannot run. {message}")
        else:
            self._log_error(message)

    def _warn_of_unused_tasks(self, job: TrackedJob, result: Result) -> None:
        """Warn if a job with several tasks has ended without starting them."""
        if result.launched_tasks != 0:
            return
        commands = [str(member.rule.shellcmd or "") for member in internals.members(job.handle)]
        shell = " ".join(commands).strip()
        # Another launcher's tasks are not counted, and an MPI rule that has no `shell:` may call one unseen.
        if any(name in shell for name in OTHER_LAUNCHERS):
            return
        if not shell and job.spec.request.mpi:
            return
        self.warn(
            f"Rule {job.spec.job_class.rule} has several tasks but never started them, so its command ran once and "
            "its GPUs may have been idle. Put `snakemake-gpu launch` before the program, or set tasks=1."
        )


def _label_of(job: Any) -> str:
    return label(internals.name_of(job), internals.wildcards_of(job))
