"""Turns a process that was forked from a worker into the Snakemake that runs one job.

Where the worker's imports cannot be used, the process executes `python -m` of this module and imports Snakemake anew.
Either way the job ends with the interpreter's ordinary teardown, unless it is resident and that could have no effect.
"""

import atexit
import bz2
import contextlib
import gc
import gzip
import importlib
import inspect
import io
import json
import lzma
import os
import signal
import site
import sys
import tempfile
import threading
import time
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

from snakemake_gpu_executor.agent import compile_lock
from snakemake_gpu_executor.compat import in_job, in_resident_job
from snakemake_gpu_executor.protocol import visibility
from snakemake_gpu_executor.protocol.messages import Command
from snakemake_gpu_executor.schedulers import job_ids

_BUFFERED_FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
# These files are complete only once they are closed. An archive comes first, since it may lie in one of the others.
_COMPRESSED_FILES = (zipfile.ZipFile, gzip.GzipFile, bz2.BZ2File, lzma.LZMAFile)


def _package_folder_times() -> dict[str, int]:
    """Return when a package was last installed or removed, for each folder that holds packages."""
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    return {folder: os.stat(folder).st_mtime_ns for folder in folders if os.path.isdir(folder)}


_PACKAGE_FOLDER_TIMES_AT_START = _package_folder_times()
# The modules that were loaded when the job began. The set stays empty in a worker and a supervisor.
_modules_before_job: set[str] = set()
# The teardown would be a third of what a warm job takes beyond its program.
_may_skip_teardown = threading.Event()


def preload() -> None:
    """Import Snakemake in the worker, for all jobs that it will fork."""
    with _frozen_imports():
        in_job.preload()


def preload_for_resident_jobs() -> None:
    """Import more in a supervisor that will fork many jobs."""
    with _frozen_imports():
        in_resident_job.preload_for_scripts()


@contextlib.contextmanager
def _frozen_imports() -> Iterator[None]:
    """Hide all that exists by the end of the block from the garbage collector.

    What imports create lives on. Collections would cost a third of the imports' time, copy the pages of each fork,
    and more than double the CPU time of a trivial job as its interpreter exits.
    """
    gc.disable()
    yield
    gc.freeze()
    gc.enable()


def run(command: Command, log: str, environ: dict[str, str]) -> NoReturn:
    """Run the job in this process, which the supervisor has just forked."""
    os.setsid()
    _redirect(0, os.devnull, os.O_RDONLY)
    _redirect(1, log, os.O_WRONLY | os.O_APPEND)
    os.dup2(1, 2)
    os.environ.clear()
    os.environ.update(environ)
    _forget_worker_state()
    os.chdir(command.directory)
    _wait_for_inputs(command.inputs, command.timeout)

    # A precommand may change what Python would load, and so may a package that an earlier rule has installed.
    if command.precommand:
        script = f'{{\n{command.precommand}\n}} && exec "$@"'
        os.execvp("bash", ["bash", "-c", script, "bash", *_new_interpreter_argv(command)])
    if _package_folder_times() != _PACKAGE_FOLDER_TIMES_AT_START:
        os.execv(sys.executable, _new_interpreter_argv(command))
    importlib.invalidate_caches()  # The worker may have listed a folder before a rule built modules there.
    _run_snakemake(command.arguments, **_options(command))


def _redirect(descriptor: int, path: str, flags: int) -> None:
    opened = os.open(path, flags | os.O_CREAT, 0o600)
    os.dup2(opened, descriptor)
    os.close(opened)


def _forget_worker_state() -> None:
    """Reset what a fork inherits and a new interpreter would set up for itself."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    tempfile.tempdir = None
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()  # Otherwise every job would draw the same numbers.


def _wait_for_inputs(paths: Sequence[str], timeout: float) -> None:
    """Wait until this node sees the job's inputs. If some never show up, Snakemake says which."""
    give_up_at = time.monotonic() + timeout
    missing = visibility.unseen(dict.fromkeys(paths, 0.0))
    while missing and time.monotonic() < give_up_at:
        time.sleep(0.1)
        visibility.refresh(missing)
        missing = visibility.unseen(missing)


def _new_interpreter_argv(command: Command) -> list[str]:
    """Return the command line that the end of this module reads."""
    return [sys.executable, "-m", __name__, json.dumps(_options(command)), *command.arguments]


def _options(command: Command) -> dict[str, Any]:
    return {
        "library_threads": command.library_threads,
        "is_solo": command.is_solo,
        "is_resident": command.is_resident,
        "resource_factors": command.resource_factors,
    }


def _run_snakemake(
    arguments: Sequence[str],
    *,
    library_threads: int,
    is_solo: bool,
    is_resident: bool,
    resource_factors: Mapping[str, float],
) -> NoReturn:
    def to_private(folder: str) -> str:
        return folder if is_solo else job_ids.private(folder, os.environ)

    tmpdir = os.environ.get("TMPDIR")
    if tmpdir and not is_solo and not os.path.isdir(tmpdir):
        # A precommand has named the site's folder for the allocation by the job's own id.
        os.environ["TMPDIR"] = to_private(tmpdir)
        with contextlib.suppress(OSError):
            os.mkdir(os.environ["TMPDIR"])

    with _frozen_imports():
        main = in_job.entry_point()
        in_job.disable_retries()
        in_job.move_folders(to_private)
        if resource_factors:
            in_job.scale_resources(resource_factors)
        in_job.adapt_commands(library_threads, python_path=os.environ.pop(compile_lock.VARIABLE, None))
        if is_resident:
            in_resident_job.run_scripts_resident()
            in_resident_job.benchmark_resident_process()

    sys.argv = [in_job.main_file(), *arguments]
    _modules_before_job.update(sys.modules)
    try:
        sys.exit(main(list(arguments)))
    except SystemExit as ending:
        if is_resident and not ending.code:
            _may_skip_teardown.set()
        raise


@atexit.register  # Handlers run in reverse order, so this one follows those of Snakemake, `logging` and the job.
def _save_open_files() -> None:
    """Write out the files that a `run:` block or Snakefile has left open.

    The teardown may close a file before the buffer or compressor that wraps it, and what those hold is then lost.
    Whether it does depends on the order of destruction, which frozen imports change.
    """
    if not _modules_before_job:
        return
    leftovers = gc.get_objects()  # Frozen objects are not listed, so these are the job's.
    if _may_still_write(leftovers):
        gc.unfreeze()  # The job's objects are now destroyed in the same order as in a process of its own.
        return
    kinds = _BUFFERED_FILES + _COMPRESSED_FILES
    files = [item for item in leftovers if type(item) in kinds]
    # Buffers are flushed twice, since they lie both above and below a compressor.
    for kind in _BUFFERED_FILES + _COMPRESSED_FILES + _BUFFERED_FILES:
        for file in files:
            if type(file) is kind:
                _save(file)
    if _may_skip_teardown.is_set():
        _save(sys.stdout)
        _save(sys.stderr)
        os._exit(0)


def _save(file: Any) -> None:
    with contextlib.suppress(Exception):  # The file may be closed, or a broken pipe.
        if isinstance(file, _COMPRESSED_FILES):
            file.close()
        else:
            file.flush()


def _may_still_write(leftovers: list[Any]) -> bool:
    """Return whether a daemon thread or a destructor of the job's may yet use a file."""
    if threading.active_count() > 1:
        return True
    for name in sys.modules.keys() - _modules_before_job:
        # The destructors of a compiled module cannot be seen from Python.
        source = inspect.getattr_static(sys.modules[name], "__file__", "")
        if not str(source).endswith(".py"):
            return True
    for kind in set(map(type, leftovers)):
        destructor = getattr(kind, "__del__", None)
        if inspect.isfunction(destructor):
            package = str(destructor.__module__).partition(".")[0]
            if package not in sys.stdlib_module_names:
                return True
    return False


if __name__ == "__main__":
    _run_snakemake(sys.argv[2:], **json.loads(sys.argv[1]))
