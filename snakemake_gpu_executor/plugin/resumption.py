"""`snakemake-gpu resume`: runs Snakemake in this process, and finds the dead run's jobs in its DAG."""

import functools
import os
from collections.abc import Callable, Collection, Mapping
from typing import Any

from snakemake_gpu_executor.compat import locks, needs, resuming
from snakemake_gpu_executor.controller.takeover import Takeover
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.plugin import changes, fingerprints, later_runs
from snakemake_gpu_executor.plugin.executor import RESUME, as_workflow_errors
from snakemake_gpu_executor.plugin.session import PROFILE, Session
from snakemake_gpu_executor.store import invocation, lease
from snakemake_gpu_executor.store.invocation import Invocation
from snakemake_gpu_executor.store.records import PLACED, JobRecord, RunRecord

_identity = functools.cache(fingerprints.identity)


def resume(record: RunRecord, keep_changed: bool, may_stop: Callable[[], bool]) -> bool:
    """Whether Snakemake succeeded. `may_stop` is asked before running jobs that have changed are stopped."""
    name, anew = record.folder.name, "`snakemake-gpu cancel` and `snakemake --unlock`, and then start it again"
    lease.check_owner(record.folder)
    if record.finished and not record.is_cut_short():
        raise GpuError(f"Run {name} has finished, so there is nothing to resume. Start Snakemake as usual.")
    lease.check_location(record)
    if not (started := invocation.read(record.folder)):
        raise GpuError(
            f"Run {name} was started by another release, so it cannot be resumed. Once it is dead, run {anew}."
        )
    if started.arguments is None:
        raise GpuError(f"A program started run {name} through Snakemake's API, so it has no arguments. Run {anew}.")
    needs.check_resuming()
    os.chdir(started.directory)
    os.environ.pop(PROFILE, None)
    os.environ.update({PROFILE: started.profile} if started.profile else {})
    resumption = Resumption(takeover := Takeover(record), started, keep_changed, may_stop)
    RESUME.set(resumption.attach)
    has_run = bool(resumption.record.latest or resumption.record.concluded)
    has_succeeded = resuming.run(list(started.arguments), resumption, skips_onstart=has_run)
    if resumption.has_nothing_to_do:  # then Snakemake neither schedules nor shuts its executor down
        takeover.wind_up()
    return has_succeeded


class Resumption:
    def __init__(
        self, takeover: Takeover, started: Invocation, keep_changed: bool, may_stop: Callable[[], bool]
    ) -> None:
        self._started, self.keeps_changed, self._may_stop = started, keep_changed, may_stop
        self._takeover, self.record = takeover, takeover.record
        self._session: Session | None = None
        self.has_nothing_to_do = False

    def attach(self, session: Session, workflow: Any) -> None:
        header, site, folder = self.record.header, session.site, self.record.folder
        if (header.backend, header.embedded) != (site.backend.name, not site.scheduler.has_queue):
            raise GpuError(f"Run {folder.name} used the {header.backend} backend. Resume it on a host that has that.")
        if not folder.workdir.samefile("."):
            raise GpuError(f"Run {folder.name} is in {folder.workdir}, but its workflow now works in {os.getcwd()}.")
        self._session, self.has_nothing_to_do = session, not len(workflow.dag)

    def has_concluded(self, job: Any) -> bool:
        return _identity(job) in self.record.concluded

    def has_begun(self, job: Any) -> bool:
        return _identity(job) in self.record.begun

    def companions(self, job: Any) -> Collection[str]:
        return self.record.latest[_identity(job)].members if self.has_begun(job) else ()

    def before_locking(self, workflow: Any) -> None:
        lock = locks.Lock(workflow, self.record.folder.name)
        with as_workflow_errors():
            later_runs.check(self.record, workflow, lock)
        lock.lift()
        lock.sign_in_advance()

    def after_locking(self, workflow: Any) -> None:
        if workflow.execution_settings.lock:
            locks.Lock(workflow, self.record.folder.name).own()

    def take_over(self, workflow: Any) -> None:
        with as_workflow_errors():
            if not (session := self._session):
                raise GpuError("The run's arguments or profile no longer give --executor gpu. Restore that.")
            takeover, record = self._takeover, self.record
            takeover.catch_up()
            same, changed = changes.compare(record, workflow, self.keeps_changed)
            self._agree_to_stop(changed, changes.variables(self._started.variables, workflow), session)
            takeover.stop(changed)
            takeover.begin()
            adopted = {
                old: job for old, job in same.items() if old.starts and old.state in (*PLACED, "succeeded", "failed")
            }
            resuming.take_on(workflow, adopted.values())
            session.go_on(takeover, adopted)

    def _agree_to_stop(self, changed: Mapping[JobRecord, str], variables: list[str], session: Session) -> None:
        if variables:
            session.say(
                f"The run began with other values of {', '.join(variables)}, and its allocations still have those.",
                True,
            )
        for job, why in changed.items():
            session.say(f"Job {job.jobid}, {job.label}, is not adopted: {why}.", True)
        if changed and not self.keeps_changed and (variables or not self._may_stop()):
            restore = f"set {', '.join(variables)} as before" if variables else "undo the change"
            raise GpuError(f"Nothing was stopped. To keep those jobs, {restore}, or resume with --keep-changed.")
