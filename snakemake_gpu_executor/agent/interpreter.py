"""Becomes Snakemake for one job, in a process forked from a warm worker."""

import contextlib
import gc
import importlib
import os
import signal
import site
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import NoReturn

from snakemake_gpu_executor.agent.teardown import Teardown
from snakemake_gpu_executor.compat import in_job, warm_start
from snakemake_gpu_executor.protocol import visibility
from snakemake_gpu_executor.protocol.messages import Command
from snakemake_gpu_executor.schedulers import job_ids


@contextlib.contextmanager
def _never_collected() -> Iterator[None]:
    """What imports create lives on. Collections would cost a third of their time, and copy the pages of a fork."""
    gc.disable()
    yield
    gc.freeze()
    gc.enable()


def _installed_at() -> dict[str, int]:
    """When a package was last installed or removed, in each folder for them."""
    folders = (*site.getsitepackages(), site.getusersitepackages())
    return {folder: os.stat(folder).st_mtime_ns for folder in folders if os.path.isdir(folder)}


_INSTALLED_AT = _installed_at()


@_never_collected()
def preload() -> None:
    warm_start.preload()


def run(command: Command, log: str, environ: dict[str, str]) -> NoReturn:
    os.setsid()
    for descriptor, path, flags in ((0, os.devnull, os.O_RDONLY), (1, log, os.O_WRONLY | os.O_APPEND)):
        opened = os.open(path, flags | os.O_CREAT, 0o600)
        os.dup2(opened, descriptor)
        os.close(opened)
    os.dup2(1, 2)
    os.environ.clear()
    os.environ.update(environ)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    tempfile.tempdir = None
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()  # or every job would draw the same numbers
    os.chdir(command.directory)
    _wait_for_inputs(command.inputs, command.timeout)

    # A precommand may change what Python would load, and so may a package that an earlier rule has installed.
    again = [sys.executable, "-m", __name__, str(command.library_threads), str(int(command.is_alone))]
    if command.precommand:
        script = f'{{\n{command.precommand}\n}} && exec "$@"'
        os.execvp("bash", ["bash", "-c", script, "bash", *again, *command.arguments])
    if _installed_at() != _INSTALLED_AT:
        os.execv(sys.executable, [*again, *command.arguments])
    importlib.invalidate_caches()  # The worker may have seen a folder before a rule built modules there.
    _be_snakemake(command.arguments, command.library_threads, command.is_alone)


def _be_snakemake(arguments: Sequence[str], library_threads: int, is_alone: bool) -> NoReturn:
    if not is_alone and (tmpdir := os.environ.get("TMPDIR")) and not os.path.isdir(tmpdir):
        # A precommand has named the site's folder for the allocation by the job's own id.
        os.environ["TMPDIR"] = job_ids.private(tmpdir, os.environ)
        with contextlib.suppress(OSError):
            os.mkdir(os.environ["TMPDIR"])
    with _never_collected():
        main = warm_start.entry_point()
        in_job.try_once()
        in_job.move_folders(lambda folder: folder if is_alone else job_ids.private(folder, os.environ))
        if library_threads:
            in_job.set_thread_counts(library_threads)

    sys.argv = [in_job.main_file(), *arguments]
    teardown = Teardown()
    try:
        code = main(list(arguments))
    except SystemExit as request:
        code = request.code
    teardown.exit(code)


def _wait_for_inputs(paths: Sequence[str], timeout: float) -> None:
    """If some never show up, Snakemake says which."""
    missing, give_up_at = dict.fromkeys(paths, 0.0), time.monotonic() + timeout
    while (missing := visibility.unseen(missing)) and time.monotonic() < give_up_at:
        time.sleep(0.1)
        visibility.refresh(missing)


if __name__ == "__main__":
    _be_snakemake(sys.argv[3:], int(sys.argv[1]), sys.argv[2] == "1")
