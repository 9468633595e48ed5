"""Makes this process's Snakemake go on with a run in place of starting one. `needs` checks each name."""

import contextlib
import os
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Protocol

from snakemake.io import is_flagged
from snakemake_interface_executor_plugins.scheduler import JobSchedulerExecutorInterface

from snakemake_gpu_executor.compat import internals


class Past(Protocol):
    """What the run has done with Snakemake's jobs so far."""

    keeps_changed: bool

    def has_concluded(self, job: Any) -> bool: ...

    def has_begun(self, job: Any) -> bool:
        """And not concluded it."""

    def companions(self, job: Any) -> Collection[str]:
        """The members of the group that it was begun in."""

    def before_locking(self, workflow: Any) -> None:
        """Called when Snakemake knows which jobs it would run."""

    def after_locking(self, workflow: Any) -> None: ...

    def take_over(self, workflow: Any) -> None:
        """Called when the DAG stands, before any job is selected."""


def run(words: list[str], past: Past, skips_onstart: bool) -> bool:
    """Whether Snakemake succeeded. The process is good for no other run afterwards."""
    from snakemake.dag import DAG  # which cannot be imported before the command line's module
    from snakemake.jobs import Job

    sys.argv = ["snakemake", *words]  # some releases read this instead of what they are given
    parser, arguments = internals.parse_arguments(words)
    arguments.rerun_incomplete = not arguments.ignore_incomplete  # for local jobs, which are not adopted
    scheduler: Any = JobSchedulerExecutorInterface.__subclasses__()[0]
    sanitize = DAG.sanitize_local_storage_copies

    async def init(dag: Any, as_usual: Callable[[], Any]) -> None:
        _around_locking(dag.workflow, past)
        if skips_onstart:
            dag.workflow._onstart = lambda log: None
        await as_usual()

    async def update_needrun(dag: Any, as_usual: Callable[[], Any]) -> None:
        _force_only_what_is_open(dag, past)
        await as_usual()

    async def check_protected_output(job: Any, as_usual: Callable[[], Any]) -> None:
        if not past.has_begun(job):  # which may have protected them itself
            await as_usual()

    async def leave_local_copies(dag: Any) -> None:
        """Running jobs are writing some."""

    def schedule(self: Any, as_usual: Callable[[], Any]) -> Any:
        DAG.sanitize_local_storage_copies = sanitize
        _recall_temporary_files(self.workflow.dag, past)
        past.take_over(self.workflow)
        return as_usual()

    _around(DAG, "init", init)
    _around(DAG, "update_needrun", update_needrun)
    _around(DAG, "_update_group_components", lambda dag, as_usual: _group_as_before(dag, past, as_usual))
    _around(Job, "check_protected_output", check_protected_output)
    _around(scheduler, "schedule", schedule)
    _around(scheduler, "job_selector", lambda self, as_usual: set() if _is_overdrawn(self.resources) else as_usual())
    DAG.sanitize_local_storage_copies = leave_local_copies
    return internals.run_command_line(parser, arguments)


def take_on(workflow: Any, jobs: Collection[Any]) -> None:
    """As if Snakemake had selected them. Left to itself it might pick others, and exceed --jobs and --resources."""
    scheduler = workflow.scheduler
    with scheduler._lock:
        scheduler.running.update(jobs)
        workflow.dag.register_running(set(jobs))
        scheduler.update_available_resources(jobs)


def _around(owner: Any, name: str, wrapper: Callable[[Any, Callable[[], Any]], Any]) -> None:
    method = getattr(owner, name)
    setattr(owner, name, lambda self, *given, **named: wrapper(self, lambda: method(self, *given, **named)))


def _is_overdrawn(resources: Mapping[str, Any]) -> bool:
    return any(isinstance(left, int) and left < 0 for left in resources.values())


def _around_locking(workflow: Any, past: Past) -> None:
    """The dead run's lock is lifted no sooner than this, or another Snakemake could get in between."""
    persistence = workflow.persistence
    lock = persistence.lock

    @contextlib.contextmanager
    def anew() -> Iterator[None]:
        past.before_locking(workflow)
        if folder := getattr(persistence, "_lockdir", None):  # Another run removes it when it unlocks.
            os.makedirs(folder, exist_ok=True)
        with lock():
            past.after_locking(workflow)
            yield

    persistence.lock = anew


def _recall_temporary_files(dag: Any, past: Past) -> None:
    """While a checkpoint is open, Snakemake only remembers to delete them."""
    makers = (job for job in dag.jobs if past.has_concluded(job) and not dag.needrun(job))
    left = (job for job in makers if any(is_flagged(path, "temp") and os.path.exists(path) for path in job.output))
    getattr(dag, "_deferred_temp_jobs", []).extend(left)


def _force_only_what_is_open(dag: Any, past: Past) -> None:
    """A begun job's outputs may look complete. And --force must not run a job twice in one run."""
    for job in dag.jobs:
        if past.has_begun(job):
            dag.forcefiles.update(job.output)
        elif past.has_concluded(job):
            dag.omitforce.add(job)
            dag.forcefiles.difference_update(job.output)
            if not job.output and not job.is_norun:
                dag._finished.add(job)
    if past.keeps_changed:  # a job can be adopted only if all before it is done
        dag._finished.update(
            job for job in dag.bfs(dag.dependencies, *filter(past.has_begun, dag.jobs)) if not past.has_begun(job)
        )


def _group_as_before(dag: Any, past: Past, as_usual: Callable[[], Any]) -> None:
    """With --group-components, which jobs go together is a matter of chance."""
    groups: dict[Collection[str], Any] = {}
    earlier = {job: (past.companions(job), group) for job, group in dag._group.items() if past.companions(job)}
    kept: dict[Any, Any] = {}
    for companions, group in earlier.values():
        if (first := groups.setdefault(companions, group)) is not group and not group.jobs <= first.jobs:
            first.merge(group)
        kept |= dict.fromkeys(group.jobs, first)
    for job in kept:
        del dag._group[job]
    as_usual()
    dag._group.update(kept)
    for group in groups.values():
        group.finalize()
