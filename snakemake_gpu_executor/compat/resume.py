"""The hooks that make this process's Snakemake go on with a dead run, in place of starting a new one.

Snakemake has no way to attach to a job that is already running. So it is made to believe that the jobs that the run has
begun are yet to run, and those that it has concluded are not. The begun ones then show up as ready jobs, and can be
marked as running before the scheduler selects any.

The hooks are set on classes, since they are needed before any instance can be reached.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Collection, Iterator
from typing import Any, Protocol

from snakemake.io import is_flagged

from snakemake_gpu_executor.compat import internals, required_names


class ResumedRun(Protocol):
    """Tells what the dead run has done with Snakemake's single jobs, and is called at the steps of the start."""

    # Whether begun jobs are to be adopted, and concluded ones left alone, even if they seem to have changed.
    keeps_changed: bool

    def has_concluded(self, job: Any) -> bool:
        """Return whether the run's Snakemake has recorded the job's success."""

    def has_begun(self, job: Any) -> bool:
        """Return whether the run has begun the job and not concluded it."""

    def group_members(self, job: Any) -> Collection[str]:
        """Return the identities of the members of the group in which the job was begun, or none if it was not begun."""

    def before_locking(self, workflow: Any) -> None:
        """Lift the dead run's lock, or refuse to. Snakemake knows by now which jobs it would run."""

    def after_locking(self, workflow: Any) -> None:
        """Mark the lock that Snakemake has just taken."""

    def take_over(self, workflow: Any) -> None:
        """Adopt the run's jobs. The DAG is complete, and no job has been selected."""


def run_snakemake(words: list[str], run: ResumedRun, skips_onstart: bool) -> bool:
    """Run Snakemake with the hooks, and return whether it succeeded. The hooks stay, so no other run may follow."""
    parser, arguments = internals.parse_arguments(words)
    # Local jobs are not adopted, so what they have left incomplete is made again.
    arguments.rerun_incomplete = not arguments.ignore_incomplete
    _hook_dag(run, skips_onstart)
    _hook_scheduler(run)
    return internals.run_command_line(parser, arguments)


def mark_as_running(workflow: Any, jobs: Collection[Any]) -> None:
    """Do what Snakemake does for jobs that it selects. Left alone it might pick others, and exceed its limits."""
    scheduler = workflow.scheduler
    with scheduler._lock:
        scheduler.running.update(jobs)
        workflow.dag.register_running(set(jobs))
        scheduler.update_available_resources(jobs)


def _wrap_method(owner: Any, name: str, wrapper: Callable[[Any, Callable[[], Any]], Any]) -> None:
    """Replace a method by `wrapper(self, original)`, where `original()` makes the call that was asked for."""
    method = getattr(owner, name)

    def replacement(self: Any, *args: object, **kwargs: object) -> Any:
        return wrapper(self, functools.partial(method, self, *args, **kwargs))

    setattr(owner, name, replacement)


def _hook_dag(run: ResumedRun, skips_onstart: bool) -> None:
    """Set the hooks that act while Snakemake builds its DAG."""
    # These cannot be imported before `snakemake.cli`.
    from snakemake.dag import DAG
    from snakemake.jobs import Job

    async def init(dag: Any, original: Callable[[], Any]) -> None:
        _hook_lock(dag.workflow, run)
        if skips_onstart:
            dag.workflow._onstart = lambda log: None
        await original()

    async def update_needrun(dag: Any, original: Callable[[], Any]) -> None:
        _force_begun_jobs(dag, run)
        await original()

    def update_group_components(dag: Any, original: Callable[[], Any]) -> None:
        _group_as_before(dag, run, original)

    async def check_protected_output(job: Any, original: Callable[[], Any]) -> None:
        # A begun job may have protected its outputs itself.
        if not run.has_begun(job):
            await original()

    _wrap_method(DAG, "init", init)
    _wrap_method(DAG, "update_needrun", update_needrun)
    _wrap_method(DAG, "_update_group_components", update_group_components)
    _wrap_method(Job, "check_protected_output", check_protected_output)


def _hook_scheduler(run: ResumedRun) -> None:
    """Set the hooks that act when Snakemake begins to schedule, and the one that lasts only until then."""
    from snakemake.dag import DAG

    original_sanitize = DAG.sanitize_local_storage_copies

    async def keep_local_copies(dag: Any) -> None:
        """Leave the local copies of storage objects alone, since running jobs are writing some."""

    def schedule(scheduler: Any, original: Callable[[], Any]) -> Any:
        DAG.sanitize_local_storage_copies = original_sanitize
        _restore_deferred_temp_jobs(scheduler.workflow.dag, run)
        run.take_over(scheduler.workflow)
        return original()

    def job_selector(scheduler: Any, original: Callable[[], Any]) -> Any:
        # The adopted jobs may take more than --jobs or --resources allow. Nothing is selected until enough have ended.
        if any(isinstance(left, int) and left < 0 for left in scheduler.resources.values()):
            return set()
        return original()

    DAG.sanitize_local_storage_copies = keep_local_copies
    scheduler_class = required_names.scheduler_class()
    _wrap_method(scheduler_class, "schedule", schedule)
    _wrap_method(scheduler_class, "job_selector", job_selector)


def _hook_lock(workflow: Any, run: ResumedRun) -> None:
    """Have the dead run's lock lifted just before Snakemake locks. Any sooner, another Snakemake could get in."""
    persistence = workflow.persistence
    original_lock = persistence.lock

    @contextlib.contextmanager
    def lock() -> Iterator[None]:
        run.before_locking(workflow)
        # Another run removes the folder of lock files when it unlocks.
        if folder := getattr(persistence, "_lockdir", None):
            os.makedirs(folder, exist_ok=True)
        with original_lock():
            run.after_locking(workflow)
            yield

    persistence.lock = lock


def _force_begun_jobs(dag: Any, run: ResumedRun) -> None:
    """Force the begun jobs, whose outputs may look complete, and keep --force from running a concluded job again."""
    for job in dag.jobs:
        if run.has_begun(job):
            dag.forcefiles.update(job.output)
        elif run.has_concluded(job):
            dag.omitforce.add(job)
            dag.forcefiles.difference_update(job.output)
            # No file shows that a job without outputs has run.
            if not job.output and not job.is_norun:
                dag._finished.add(job)

    # A job can be adopted only if all jobs before it are done.
    if run.keeps_changed:
        begun = [job for job in dag.jobs if run.has_begun(job)]
        upstream = dag.bfs(dag.dependencies, *begun)
        dag._finished.update(job for job in upstream if not run.has_begun(job))
        # A param that is a time stamp would also have each concluded job run again.
        dag._finished.update(job for job in dag.jobs if _is_still_done(job, run))


def _is_still_done(job: Any, run: ResumedRun) -> bool:
    if run.has_begun(job) or not run.has_concluded(job):
        return False
    kept_outputs = (path for path in job.output if internals.is_plain_file(path) and not is_flagged(path, "temp"))
    return all(map(os.path.exists, kept_outputs))


def _group_as_before(dag: Any, run: ResumedRun, merge_other_groups: Callable[[], Any]) -> None:
    """Put begun jobs into the groups that they were begun in, and let Snakemake merge only the other groups.

    With --group-components, which jobs go together is otherwise a matter of chance.
    """
    # The key is the members with which a group was begun.
    restored_groups: dict[Collection[str], Any] = {}
    restored_group_of: dict[Any, Any] = {}
    for job, group in list(dag._group.items()):
        members = run.group_members(job)
        if not members:
            continue
        restored = restored_groups.setdefault(members, group)
        if restored is not group and not group.jobs <= restored.jobs:
            restored.merge(group)
        restored_group_of |= dict.fromkeys(group.jobs, restored)

    for job in restored_group_of:
        del dag._group[job]
    merge_other_groups()
    dag._group.update(restored_group_of)
    for group in restored_groups.values():
        group.finalize()


def _restore_deferred_temp_jobs(dag: Any, run: ResumedRun) -> None:
    """Remind Snakemake of the temp() files of concluded jobs that are still there.

    While a checkpoint is open, Snakemake puts off deleting them, and its list of those died with it. Not every release
    has that list.
    """
    deferred = getattr(dag, "_deferred_temp_jobs", [])
    for job in dag.jobs:
        if not run.has_concluded(job) or dag.needrun(job):
            continue
        if any(is_flagged(path, "temp") and os.path.exists(path) for path in job.output):
            deferred.append(job)
