"""Rides out a shared file system that fails for a while, since giving up would kill every running job."""

from collections.abc import Callable

import tenacity


def for_writes(timeout: float, is_closing: Callable[[], bool], warn: Callable[[str], None]) -> tenacity.Retrying:
    def warn_once(state: tenacity.RetryCallState) -> None:
        if state.attempt_number == 1 and state.outcome:
            warn(f"The run's files cannot be written ({state.outcome.exception()}). Trying for {timeout:g} s.")

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda error: isinstance(error, OSError) and not is_closing()),
        stop=tenacity.stop_after_delay(timeout),
        wait=tenacity.wait_fixed(0.25),
        before_sleep=warn_once,
        reraise=True,
    )
