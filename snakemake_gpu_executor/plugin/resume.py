"""`snakemake-gpu resume`: runs Snakemake in this process, and finds the dead run's jobs in its DAG.

1. `resume` checks that the run can be resumed, takes its lease, and starts Snakemake with the run's arguments.
2. While Snakemake builds its DAG, `compat.resume` asks the `Resumption` which jobs the run has begun or concluded.
3. Before Snakemake locks, the `Resumption` checks that no other run has the outputs, and lifts the dead run's lock.
4. Snakemake creates the executor, whose session is attached to the `Resumption`.
5. Before Snakemake selects a job, the `Resumption` stops the jobs that have changed and adopts the others.
"""

import functools
import os
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from snakemake_gpu_executor.compat import internals, locks, required_names
from snakemake_gpu_executor.compat.resume import mark_as_running, run_snakemake
from snakemake_gpu_executor.controller import cleanup
from snakemake_gpu_executor.controller.recovery import find_survivors, retries_of
from snakemake_gpu_executor.controller.takeover import Takeover
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.units import printable
from snakemake_gpu_executor.plugin import fingerprints
from snakemake_gpu_executor.plugin.executor import RESUME, as_workflow_errors
from snakemake_gpu_executor.plugin.reporter import Reporter
from snakemake_gpu_executor.plugin.session import PROFILE_VARIABLE, Session
from snakemake_gpu_executor.protocol import visibility
from snakemake_gpu_executor.protocol.variables import digests
from snakemake_gpu_executor.store import invocation, lease
from snakemake_gpu_executor.store.invocation import Invocation
from snakemake_gpu_executor.store.records import PLACED, JobRecord, RunRecord

# A job in one of these states is not started again: it still runs, or its result only has to be reported.
_ADOPTED_STATES = (*PLACED, "succeeded", "failed")

# Why a running job is not adopted if Snakemake has no ready job for it.
_NOT_READY = "a job before it is to run again, or it is no longer needed"

# Every job's identity is asked for again whenever Snakemake updates its DAG.
_identity = functools.cache(fingerprints.identity)


Preparation = Callable[[Session, Any], None]


def resume(
    record: RunRecord, keep_changed: bool, may_stop: Callable[[], bool], prepare: Preparation | None = None
) -> bool:
    """Resume a run, and return whether Snakemake succeeded.

    `may_stop` is asked before running jobs that have changed are stopped. With `keep_changed` they are adopted.
    `prepare` is called with the session and the workflow, just before the jobs are adopted.
    """
    started = _read_invocation(record)
    required_names.check_resume()
    os.chdir(started.directory)
    if started.profile:
        os.environ[PROFILE_VARIABLE] = started.profile
    else:
        os.environ.pop(PROFILE_VARIABLE, None)

    takeover = Takeover(record)
    resumption = Resumption(takeover, started, keep_changed, may_stop, prepare)
    RESUME.set(resumption.attach)
    has_had_jobs = bool(takeover.record.latest or takeover.record.concluded)
    has_succeeded = run_snakemake(list(started.arguments or ()), resumption, skips_onstart=has_had_jobs)
    # With nothing to do, Snakemake neither schedules nor shuts its executor down.
    if resumption.has_nothing_to_do:
        takeover.finish()
    return has_succeeded


def _read_invocation(record: RunRecord) -> Invocation:
    """Return how the run's Snakemake was started. Raises `GpuError` if this user cannot resume the run here."""
    name = record.folder.name
    lease.check_owner(record.folder)
    if record.finished and not record.is_cut_short():
        raise GpuError(f"Run {name} has finished, so there is nothing to resume. Start Snakemake as usual.")
    lease.check_location(record)

    fix = "`snakemake-gpu cancel` and `snakemake --unlock`, and then start it again"
    started = invocation.read(record.folder)
    if not started:
        raise GpuError(
            f"Run {name} was started by another release, so it cannot be resumed. Once it is dead, run {fix}."
        )
    if started.arguments is None:
        raise GpuError(f"A program started run {name} through Snakemake's API, so it has no arguments. Run {fix}.")
    return started


class Resumption:
    """The `ResumedRun` that `compat.resume` calls while Snakemake starts up."""

    def __init__(
        self,
        takeover: Takeover,
        started: Invocation,
        keep_changed: bool,
        may_stop: Callable[[], bool],
        prepare: Preparation | None,
    ) -> None:
        self._prepare = prepare
        self._takeover = takeover
        self._record = takeover.record
        self._started = started
        self._may_stop = may_stop
        self._session: Session | None = None
        self.keeps_changed = keep_changed
        self.has_nothing_to_do = False

    def has_concluded(self, job: Any) -> bool:
        return _identity(job) in self._record.concluded

    def has_begun(self, job: Any) -> bool:
        return _identity(job) in self._record.begun

    def group_members(self, job: Any) -> Collection[str]:
        if not self.has_begun(job):
            return ()
        return self._record.latest[_identity(job)].members

    def before_locking(self, workflow: Any) -> None:
        lock = locks.run_lock(workflow, self._record.folder.name)
        with as_workflow_errors():
            _check_other_runs(self._record, workflow, lock)
            if not self._takeover.is_first:
                _check_later_outputs(self._record, workflow)
        lock.lift()
        lock.mark_next_lock()

    def after_locking(self, workflow: Any) -> None:
        if workflow.execution_settings.lock:
            locks.run_lock(workflow, self._record.folder.name).mark_as_own()

    def attach(self, session: Session, workflow: Any) -> None:
        """Keep the executor's session, if it has the run's back end and directory."""
        header = self._record.header
        folder = self._record.folder
        site = session.site
        is_embedded = not site.scheduler.has_queue
        if header.backend != site.backend.name or header.embedded != is_embedded:
            raise GpuError(f"Run {folder.name} used the {header.backend} backend. Resume it on a host that has that.")
        if not folder.workdir.samefile("."):
            raise GpuError(f"Run {folder.name} is in {folder.workdir}, but its workflow now works in {os.getcwd()}.")
        self._session = session
        self.has_nothing_to_do = len(workflow.dag) == 0

    def take_over(self, workflow: Any) -> None:
        with as_workflow_errors():
            session = self._session
            if not session:
                raise GpuError("The run's arguments or profile no longer give --executor gpu. Restore that.")
            required_names.check_scheduler(workflow)
            if self._prepare:
                self._prepare(session, workflow)
            takeover = self._takeover
            if takeover.is_first:  # `submit` has checked the rules, but without their containers.
                session.check_rules()
            takeover.catch_up()
            unchanged, to_stop = _compare_jobs(takeover, workflow, self.keeps_changed)
            # A run that has yet to begin has no allocation with other values.
            variables = [] if takeover.is_first else _changed_variables(self._started.variables, workflow)
            self._confirm_stopping(to_stop, variables, session.reporter)
            takeover.stop_all_but(unchanged)
            takeover.begin()
            adopted = {old: job for old, job in unchanged.items() if old.starts and old.state in _ADOPTED_STATES}
            mark_as_running(workflow, adopted.values())
            retries = {job: retries_of(old) for old, job in unchanged.items() if old not in adopted}
            session.resume(takeover, adopted, retries)

    def _confirm_stopping(self, to_stop: Mapping[JobRecord, str], variables: list[str], reporter: Reporter) -> None:
        """Say what has changed, and raise unless the jobs in `to_stop` may be stopped."""
        names = ", ".join(variables)
        if variables:
            reporter.warn(f"The run began with other values of {names}, and its allocations still have those.")
        for job, reason in to_stop.items():
            reporter.warn(f"Job {job.jobid}, {job.label}, cannot be kept: {reason}.")
        if not to_stop or self.keeps_changed:
            return
        # The jobs may only seem changed because this shell has other variables, so then the user is not even asked.
        if variables:
            fix = f"set {names} as before"
        elif self._may_stop():
            return
        else:
            fix = "undo the change"
        raise GpuError(f"Nothing was stopped. To keep those jobs, {fix}, or resume with --keep-changed.")


# What has changed since the run's Snakemake died


class _JobComparison(NamedTuple):
    # Snakemake's job for each recorded job that it would still run in the same way.
    unchanged: dict[JobRecord, Any]
    # The reason for each running job that cannot be adopted.
    to_stop: dict[JobRecord, str]


def _compare_jobs(takeover: Takeover, workflow: Any, keep_changed: bool) -> _JobComparison:
    """Compare the run's jobs with Snakemake's ready ones. An unchanged job gets the attempt that it had reached."""
    record = takeover.record
    signatures = fingerprints.Signatures()
    unchanged = {}
    reasons = {old: _NOT_READY for old in record.jobs.values() if old.state in PLACED}
    ready = [job for job in workflow.dag.ready_jobs if not job.is_local]
    for job in ready:
        old = _find_record(record, job)
        if not old:
            continue
        # Params and resources may depend on the attempt.
        job.attempt = old.attempt
        job.reset_params_and_resources()
        changed = fingerprints.changed_parts(old.signature, signatures.of(job))
        if old.state in PLACED and not takeover.can_adopt(old):
            reasons[old] = "a line that describes its start is damaged"
        elif not changed or (keep_changed and "outputs" not in changed):
            unchanged[old] = job
        else:
            job.attempt = 1
            reasons[old] = f"its {' and '.join(changed)} changed"
    to_stop = {old: reason for old, reason in reasons.items() if old.state in PLACED and old not in unchanged}
    return _JobComparison(unchanged, to_stop)


def _find_record(record: RunRecord, job: Any) -> JobRecord | None:
    """Return the recorded job that has exactly this job's members, if it is the latest for each of them."""
    members = fingerprints.identities(job)
    old = record.latest.get(members[0])
    if old and old.members == members and all(record.latest.get(member) is old for member in members):
        return old
    return None


def _changed_variables(old_digests: Mapping[str, str], workflow: Any) -> list[str]:
    """Return the variables that a Snakefile names in quotes, and that have another value than when the run began."""
    new_digests = digests(os.environ)
    quoted = set(re.findall(r"""["'](\w+)["']""", internals.snakefiles_text(workflow)))
    return sorted(name for name in quoted if old_digests.get(name) != new_digests.get(name))


# What other runs have done meanwhile


def _check_other_runs(record: RunRecord, workflow: Any, lock: locks.RunLock) -> None:
    """Raise if another run, of any executor, holds this run's outputs.

    Call this when Snakemake knows which jobs it would run, and before any of them is touched.
    """
    refusal = f"Run {record.folder.name} cannot go on"
    jobs = list(workflow.dag.needrun_jobs())
    if locked := lock.held_by_others():
        raise GpuError(
            f"{refusal}: another run has locked {_summarize(locked)}, and both would write. Let that run finish. If it "
            "has died, resume it, or run `snakemake-gpu cancel` and `snakemake --unlock`."
        )

    # Any Snakemake that ends may lift every lock, so this plugin's runs are also known by their journals.
    outputs = {fingerprints.identity(job): job.output for job in jobs}
    for other in map(RunRecord, cleanup.unsettled_runs()):
        if other.folder == record.folder:
            continue
        in_both = other.begun & outputs.keys()
        if in_both and (other.is_alive() or find_survivors(other)):
            paths = [str(path) for member in in_both for path in outputs[member]]
            making = _summarize(paths) if paths else "the same jobs"
            raise GpuError(f"{refusal}: run {other.folder.name} is making {making}. Go on with that run instead.")


def _check_later_outputs(record: RunRecord, workflow: Any) -> None:
    """Raise if another run has made this run's outputs since this run died."""
    made = [path for job in workflow.dag.needrun_jobs() for path in _made_by_later_run(job, record, workflow)]
    if made:
        raise GpuError(
            f"Run {record.folder.name} cannot go on: a later run has made {_summarize(made)}, which this one would "
            "replace. `snakemake-gpu cancel` ends what it left; then start Snakemake as usual."
        )


def _made_by_later_run(job: Any, record: RunRecord, workflow: Any) -> list[str]:
    """Return the job's outputs that a Snakemake has recorded since this run last could.

    All times here are the file server's, so the clocks of the hosts do not matter.
    """
    finished_at = {str(path): locks.finished_at(workflow.persistence, path) for path in job.output}
    if not any(finished_at.values()):
        return []
    last_own_write = record.last_heartbeat_at()
    old = record.latest.get(fingerprints.identity(job))
    if old and old.starts and locks.jobs_record_outputs():
        # The job may have recorded its outputs after the run died. It writes to its log after that.
        log = record.folder.path / old.starts[-1].log
        last_own_write = max([last_own_write, *visibility.stamps([str(log)]).values()])
    return [path for path, time in finished_at.items() if time and time > last_own_write]


def _summarize(paths: list[str]) -> str:
    """Return a phrase such as "a.txt and 3 more"."""
    first = printable(min(paths))
    if len(paths) == 1:
        return first
    return f"{first} and {len(paths) - 1} more"
