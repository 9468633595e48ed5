"""Snakemake's plugin interface. Every Snakemake start imports this, so the rest is imported on use."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.real import RealExecutor
from snakemake_interface_executor_plugins.settings import ExecMode

from snakemake_gpu_executor.compat import advice
from snakemake_gpu_executor.model.errors import GpuError

if TYPE_CHECKING:
    from snakemake_gpu_executor.plugin.session import Session

# `snakemake-gpu plan` sets this, to look at the built DAG and leave before anything runs.
PREVIEW: "ContextVar[Callable[[Session, Any], None]]" = ContextVar("preview")
# `snakemake-gpu resume` sets this, to go on with a run in place of beginning one.
RESUME: "ContextVar[Callable[[Session, Any], None]]" = ContextVar("resume")


def _advice_on_dead_run() -> str:
    from snakemake_gpu_executor.controller import housekeeping

    return housekeeping.advice_on_dead_run()


advice.add(_advice_on_dead_run)


class Executor(RealExecutor):
    def __post_init__(self) -> None:
        from snakemake_gpu_executor.compat import needs

        with as_workflow_errors():
            support = needs.check()  # before the imports that depend on it
            from snakemake_gpu_executor.plugin.session import Session

            self._session = Session(self, support, is_resumed=RESUME.get(None) is not None)
            if preview := PREVIEW.get(None):
                preview(self._session, self.workflow)
            if resume := RESUME.get(None):
                resume(self._session, self.workflow)
            else:
                self._session.begin()

    def run_jobs(self, jobs: list[Any]) -> None:
        for job in jobs:
            self.run_job_pre(job)
        with as_workflow_errors():
            self._session.run(jobs)

    def run_job(self, job: Any) -> None:
        with as_workflow_errors():
            self._session.run([job])

    def shutdown(self) -> None:
        self._session.close(hurry=False)

    def cancel(self) -> None:
        with _ignoring_interrupts():
            self._session.close(hurry=True)

    @property
    def cores(self) -> str:
        return "all"

    def get_exec_mode(self) -> Any:
        return ExecMode.REMOTE

    def get_python_executable(self) -> str:
        return sys.executable


@contextlib.contextmanager
def as_workflow_errors() -> Iterator[None]:
    """Snakemake prints its own kind of error without a traceback."""
    try:
        yield
    except (GpuError, OSError) as error:
        raise WorkflowError(str(error)) from None


@contextlib.contextmanager
def _ignoring_interrupts() -> Iterator[None]:
    """A second Ctrl-C must not cut the few seconds of cancelling short."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGINT, lambda *_: None)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
