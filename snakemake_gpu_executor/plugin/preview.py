"""Lets Snakemake build its DAG and leaves before anything runs, for `snakemake-gpu plan` and `submit`."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from snakemake_gpu_executor.compat import internals
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.plugin.executor import PREVIEW
from snakemake_gpu_executor.plugin.session import Session

Answer = TypeVar("Answer")

# With these flags Snakemake would act on files without ever creating the executor.
_REFUSED_FLAGS = ("touch", "delete_all_output", "delete_temp_output", "cleanup_metadata", "cleanup_shadow", "unlock")


class _Leave(BaseException):
    """Carries an answer or an error out of Snakemake, whose own error handling would catch an `Exception`."""

    def __init__(self, answer: object = None, error: Exception | None = None) -> None:
        self.answer = answer
        self.error = error


def parse(words: list[str], command: str) -> tuple[Any, Any]:
    """Return Snakemake's parser and arguments."""
    parser, arguments = internals.parse_arguments(words)
    for name in _REFUSED_FLAGS:
        if getattr(arguments, name, None):
            raise GpuError(f"{command} does not take --{name.replace('_', '-')}. Run that with `snakemake` itself.")
    return parser, arguments


def deploys_software(arguments: Any) -> bool:
    return bool(arguments.software_deployment_method or arguments.use_conda or arguments.use_apptainer)


def with_dag(parser: Any, arguments: Any, look: Callable[[Session, Any], Answer]) -> Answer:
    """Return what `look` makes of the session and the workflow. It is called in the workflow's directory."""
    # A live run's lock must not be in the way.
    arguments.nolock = True
    # Snakemake would deploy software before it creates the executor. Without it, all jobs would seem to have changed.
    if deploys_software(arguments):
        arguments.rerun_triggers = {trigger for trigger in arguments.rerun_triggers if trigger.name != "SOFTWARE_ENV"}
    arguments.software_deployment_method = set()
    arguments.use_conda = False
    arguments.use_apptainer = False
    internals.hide_progress_messages()

    def look_and_leave(session: Session, workflow: Any) -> None:
        try:
            answer = look(session, workflow)
        except (GpuError, OSError) as error:
            raise _Leave(error=error) from None
        raise _Leave(answer)

    token = PREVIEW.set(look_and_leave)
    try:
        internals.run_command_line(parser, arguments)
    except _Leave as leaving:
        if leaving.error:
            raise leaving.error from None
        return cast(Answer, leaving.answer)
    finally:
        PREVIEW.reset(token)
    raise GpuError("Snakemake stopped before it had jobs to run. Its message is above.")
