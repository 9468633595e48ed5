"""Adds to Snakemake's errors about a dead run's lock or files, which it raises before any executor exists."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any


def add(advice: Callable[[], str]) -> None:
    """Every Snakemake start calls this, so nothing is imported for it."""
    for name in ("LockException", "IncompleteFilesException"):
        if error := getattr(sys.modules.get("snakemake.exceptions"), name, None):
            error.__init__ = _with_advice(error.__init__, advice)


def _with_advice(construct: Callable[..., None], advice: Callable[[], str]) -> Callable[..., None]:
    def constructor(error: Any, *given: object, **named: object) -> None:
        construct(error, *given, **named)
        with contextlib.suppress(Exception):  # Snakemake's own error must come through
            if text := advice():
                error.args = (f"{error.args[0]}\n\n[gpu] {text}", *error.args[1:])

    return constructor
