"""Rides out a shared file system that fails for a while, since giving up would kill every running job."""

import time
from collections.abc import Callable
from dataclasses import dataclass

PAUSE = 0.25


@dataclass
class Retrying:
    patience: float
    is_closing: Callable[[], bool]
    warn: Callable[[str], None]

    def __call__(self, write: Callable[[], object]) -> None:
        give_up_at = None
        while True:
            try:
                write()
                return
            except OSError as error:
                if self.is_closing() or (give_up_at and time.monotonic() > give_up_at):
                    raise
                if give_up_at is None:
                    give_up_at = time.monotonic() + self.patience
                    self.warn(f"The run's files cannot be written ({error}). Trying for {self.patience:g} s.")
            time.sleep(PAUSE)
