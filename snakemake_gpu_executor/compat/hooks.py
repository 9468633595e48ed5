"""Where we step into a running Snakemake, which offers no hook there. `needs` checks each name."""

import contextlib
import functools
import inspect
import logging
import os
from collections.abc import Callable
from typing import Any


class _KeepGoing:
    """In place of the scheduler's flag: true for as long as only jobs have failed that the user has cancelled."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler, self.excused = scheduler, set[Any]()

    def __bool__(self) -> bool:
        return bool(self._scheduler.failed <= self.excused)


def excuse(workflow: Any, job: Any) -> None:
    """Its failure is not to stop other jobs, even without --keep-going."""
    scheduler = workflow.scheduler
    with scheduler._lock:
        if not isinstance(scheduler.keepgoing, _KeepGoing) and not scheduler.keepgoing:
            scheduler.keepgoing = _KeepGoing(scheduler)
        if isinstance(scheduler.keepgoing, _KeepGoing):
            scheduler.keepgoing.excused.add(job)


def on_conclusion(workflow: Any, note: Callable[[Any], None]) -> None:
    """Calls `note` with each job, local ones too, once its metadata is written and before any job can follow it."""
    finish = workflow.dag.finish

    async def noting(job: Any, *arguments: object, **options: object) -> object:
        note(job)
        return await finish(job, *arguments, **options)

    workflow.dag.finish = noting


def before_recording(workflow: Any, note: Callable[[], None]) -> None:
    """Calls `note` before Snakemake writes a finished job's metadata."""
    finished = workflow.persistence.finished

    async def noting(*arguments: object, **options: object) -> object:
        note()
        return await finished(*arguments, **options)

    workflow.persistence.finished = noting


def after_unlocking(workflow: Any, note: Callable[[], None]) -> None:
    """That comes after `onsuccess:` and `onerror:`, and never with --nolock."""
    unlock = workflow.persistence.unlock

    def noting(*arguments: object) -> None:
        unlock(*arguments)
        note()

    workflow.persistence.unlock = noting


def outlast_the_reader() -> None:
    """If nothing reads its output any more, as after a dropped connection, Snakemake would cancel every job."""
    handlers: list[Any] = logging.StreamHandler.__subclasses__()
    for handler in (handler for handler in handlers if handler.__module__ == "snakemake.logging"):
        handler.emit = _past_broken_pipes(inspect.unwrap(handler.emit))


def _past_broken_pipes(emit: Callable[[Any, object], None]) -> Callable[[Any, object], None]:
    @functools.wraps(emit)
    def emitting(self: Any, record: object) -> None:
        try:
            emit(self, record)
        except BrokenPipeError:
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self.stream.fileno())

    return emitting


def around_onstart(workflow: Any, context: Callable[[], contextlib.ContextDecorator]) -> None:
    workflow._onstart = context()(workflow._onstart)
