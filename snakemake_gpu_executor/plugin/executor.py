"""Snakemake's plugin interface: the executor and its settings.

Every Snakemake start imports this module, also for other executors and for each job. So the rest of the plugin is
imported only when it is used.
"""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.real import RealExecutor
from snakemake_interface_executor_plugins.settings import CommonSettings, ExecMode, ExecutorSettingsBase

from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.schedulers.settings import SchedulerSettings

if TYPE_CHECKING:
    from snakemake_gpu_executor.plugin.session import Session

# `snakemake-gpu plan` and `submit` set this, to look at the built DAG and leave before anything runs.
PREVIEW: "ContextVar[Callable[[Session, Any], None]]" = ContextVar("preview")

# `snakemake-gpu resume` sets this, to go on with a run in place of beginning one.
RESUME: "ContextVar[Callable[[Session, Any], None]]" = ContextVar("resume")

common_settings = CommonSettings(
    non_local_exec=True,
    implies_no_shared_fs=False,
    job_deploy_sources=False,
    # With either of these, Snakemake would put shell commands before a job's own, which then needs a shell.
    pass_envvar_declarations_to_cmd=False,
    auto_deploy_default_storage_provider=False,
)


@dataclass(kw_only=True)
class ExecutorSettings(SchedulerSettings, ExecutorSettingsBase):
    """The settings that Snakemake turns into `--gpu-…` flags and profile keys."""

    def __post_init__(self) -> None:
        """Have Snakemake's errors about a dead run's lock or incomplete files say how to resume that run.

        Snakemake raises those errors before it creates an executor. It creates the settings earlier, and only those
        of the chosen executor, so this is the one place that is early enough and leaves other executors alone.
        """
        from snakemake_gpu_executor.compat import hooks

        hooks.add_advice_to_errors(_advice_on_dead_run)


def _advice_on_dead_run() -> str:
    from snakemake_gpu_executor.controller import cleanup

    return cleanup.advice_on_dead_run()


class Executor(RealExecutor):
    """Passes Snakemake's calls on to a `Session`."""

    def __post_init__(self) -> None:
        from snakemake_gpu_executor.compat import required_names

        with as_workflow_errors():
            # The check comes first, since importing the session already needs some of the names.
            required_names.check_workflow(self.workflow)
            from snakemake_gpu_executor.plugin.session import Session

            preview = PREVIEW.get(None)
            resume = RESUME.get(None)
            self._session = Session(self, is_resumed=resume is not None)
            if preview:
                preview(self._session, self.workflow)
            if resume:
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
        # A second Ctrl-C must not cut the few seconds of cancelling short.
        with _ignoring_interrupts():
            self._session.close(hurry=True)

    @property
    def cores(self) -> str:
        return "all"

    def get_exec_mode(self) -> Any:
        return ExecMode.REMOTE

    def get_python_executable(self) -> str:
        return sys.executable


class GpuWorkflowError(WorkflowError):
    # Snakemake would list this plugin's frames below the message, as if they were the user's code.
    __traceback__: Any = property(lambda error: None, lambda error, traceback: None)


@contextlib.contextmanager
def as_workflow_errors() -> Iterator[None]:
    """Turn the plugin's errors into Snakemake's own kind, which it prints without a traceback."""
    try:
        yield
    except (GpuError, OSError) as error:
        raise GpuWorkflowError(str(error)) from None


@contextlib.contextmanager
def _ignoring_interrupts() -> Iterator[None]:
    """Ignore SIGINT, if this is the main thread. No other thread may set a signal handler."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGINT, lambda *_: None)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
