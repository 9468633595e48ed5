"""The hooks of every run: each replaces an attribute of Snakemake's, which offers no callback there.

This module imports nothing of Snakemake's, so it can be used before `required_names` has checked anything.
"""

import contextlib
import functools
import inspect
import logging
import os
import sys
from collections.abc import Callable
from typing import Any

# Before the executor exists


def add_advice_to_errors(advice: Callable[[], str]) -> None:
    """Append `advice()`, unless it is empty, to Snakemake's errors about a lock or about incomplete files.

    The advice is asked for when the error is raised, since only then has Snakemake entered the working directory.
    A second call replaces the first one's advice.
    """
    exceptions = sys.modules.get("snakemake.exceptions")
    for name in ("LockException", "IncompleteFilesException"):
        if error_class := getattr(exceptions, name, None):
            error_class.__init__ = _with_advice(inspect.unwrap(error_class.__init__), advice)


def _with_advice(original_init: Callable[..., None], advice: Callable[[], str]) -> Callable[..., None]:
    @functools.wraps(original_init)
    def init(error: Any, *args: object, **kwargs: object) -> None:
        original_init(error, *args, **kwargs)
        # Snakemake's own error must come through, whatever happens here.
        with contextlib.suppress(Exception):
            if text := advice():
                message, *others = error.args
                error.args = (f"{message}\n\n[gpu] {text}", *others)

    return init


# Steps of a run that the executor is not told of


def around_onstart(workflow: Any, context: Callable[[], contextlib.ContextDecorator]) -> None:
    """Run the Snakefile's `onstart:` inside a context."""
    workflow._onstart = context()(workflow._onstart)


def before_recording(workflow: Any, callback: Callable[[], None]) -> None:
    """Call back before Snakemake writes a finished job's metadata."""
    original_finished = workflow.persistence.finished

    async def finished(*args: object, **kwargs: object) -> object:
        callback()
        return await original_finished(*args, **kwargs)

    workflow.persistence.finished = finished


def on_conclusion(workflow: Any, callback: Callable[[Any], None]) -> None:
    """Call back with each job that has succeeded, once its metadata is written and before any job can follow it.

    The executor's public `handle_job_success` is called at about the same point, but never for a local job.
    """
    original_finish = workflow.dag.finish

    async def finish(job: Any, *args: object, **kwargs: object) -> object:
        callback(job)
        return await original_finish(job, *args, **kwargs)

    workflow.dag.finish = finish


def after_unlocking(workflow: Any, callback: Callable[[], None]) -> None:
    """Call back when Snakemake has unlocked. That comes after `onsuccess:` and `onerror:`, and never with --nolock."""
    original_unlock = workflow.persistence.unlock

    def unlock(*args: object) -> None:
        original_unlock(*args)
        callback()

    workflow.persistence.unlock = unlock


# Failures that are not to stop the run


class _KeepGoing:
    """Stands in for the scheduler's `keepgoing` flag, and is true for as long as only tolerated jobs have failed."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self.tolerated: set[Any] = set()

    def __bool__(self) -> bool:
        return bool(self._scheduler.failed <= self.tolerated)


def keep_going_after(workflow: Any, job: Any) -> None:
    """Have other jobs go on after this one's failure, even without --keep-going. This is for cancelled jobs."""
    scheduler = workflow.scheduler
    with scheduler._lock:
        if not isinstance(scheduler.keepgoing, _KeepGoing):
            if scheduler.keepgoing:
                return
            scheduler.keepgoing = _KeepGoing(scheduler)
        scheduler.keepgoing.tolerated.add(job)


def ignore_broken_log_pipe() -> None:
    """Discard Snakemake's output once nothing reads it, as after a dropped connection.

    The `BrokenPipeError` would otherwise make Snakemake cancel every job.
    """
    handler_classes: list[Any] = logging.StreamHandler.__subclasses__()
    for handler_class in handler_classes:
        if handler_class.__module__ == "snakemake.logging":
            handler_class.emit = _ignoring_broken_pipe(inspect.unwrap(handler_class.emit))


def _ignoring_broken_pipe(original_emit: Callable[[Any, object], None]) -> Callable[[Any, object], None]:
    @functools.wraps(original_emit)
    def emit(handler: Any, record: object) -> None:
        try:
            original_emit(handler, record)
        except BrokenPipeError:
            with open(os.devnull, "wb") as devnull:
                os.dup2(devnull.fileno(), handler.stream.fileno())

    return emit


# Groups


def keep_groups_disjoint(dag: Any) -> None:
    """Keep each job in exactly one group while Snakemake regroups its DAG.

    Snakemake forms its groups anew after each checkpoint. It takes them from a cache and merges them in place, also
    those that are ready or running, and leaves the old ones among the ready jobs. An executor then gets one job several
    times. This repairs the groups that Snakemake has formed so far, and has it form later ones soundly.
    """
    original_update_groups = dag.update_groups
    original_update_components = dag._update_group_components

    def update_groups() -> None:
        """Form the groups from new objects. Snakemake goes on to look for those that are ready."""
        dag.group_job_factory.cache.clear()
        ungrouped = [job for job in dag._ready_jobs if not job.is_group()]
        dag._ready_jobs.clear()
        dag._ready_jobs.update(ungrouped)
        original_update_groups()

    def update_components() -> None:
        """Merge groups as --group-components says, but leave the members of a running group in that group."""
        running_group_of = {}
        for job in dag._running:
            if job.is_group():
                running_group_of.update(dict.fromkeys(job.jobs, job))
        for member in running_group_of:
            if new_group := dag._group.pop(member, None):
                new_group.jobs = new_group.jobs - {member}
        original_update_components()
        dag._group.update(running_group_of)

    dag.update_groups = update_groups
    dag._update_group_components = update_components
    if dag._group and any(rule.is_checkpoint for rule in dag.workflow.rules):
        dag.update_groups()
        dag.update_ready()
