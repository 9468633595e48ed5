"""Marks Snakemake's local jobs, which survive its `kill -9`, so that a resume can end them first."""

import contextlib
import os
from collections.abc import Iterator

from snakemake_gpu_executor.agent import sweeper
from snakemake_gpu_executor.protocol.paths import RunFolder


def mark(run: RunFolder) -> None:
    """Every process that Snakemake starts from now on inherits the mark."""
    os.environ[sweeper.STEP] = run.name


def unmark() -> None:
    os.environ.pop(sweeper.STEP, None)


@contextlib.contextmanager
def unmarked() -> Iterator[None]:
    """Spare what is meant to last as long as the run, such as a monitor that `onstart:` starts."""
    name = os.environ.pop(sweeper.STEP)
    yield
    os.environ[sweeper.STEP] = name


def end(run: RunFolder) -> None:
    """Kill the run's marked processes on this host."""
    sweeper.end(run.name)
