"""Does for a program what Python's exit would: waits for its work, runs its exit handlers and writes out its files."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import fcntl
import functools
import gc
import io
import os
import stat
import sys
import threading
import time
import traceback
import weakref
from typing import Any, Callable, Collection, Dict

from snakemake_gpu_executor.resident import program
from snakemake_gpu_executor.resident.imports import Imports
from snakemake_gpu_executor.resident.settings import Settings

# Seconds for which a program's threads are awaited. Some end only at Python's exit, and cannot be told from slow ones.
THREAD_TIMEOUT = 1.0
# The same holds for the child processes of `multiprocessing`.
CHILD_TIMEOUT = 5.0

# Each descriptor has the status of its file.
OpenFiles = Dict[int, os.stat_result]

_BUFFERED_FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


class Ending:
    def __init__(self, imports: Imports) -> None:
        self._imports = imports
        self._exit_handlers: list[functools.partial[Any]] = []
        self._open_files: weakref.WeakSet[Any] = weakref.WeakSet()  # Frozen ones cannot be found again.
        self._frozen_modules = 0
        self._register = atexit.register
        self._unregister = atexit.unregister
        vars(atexit).update(register=self._register_for_job, unregister=self._unregister_for_job)

    def _register_for_job(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Callable[..., Any]:
        """Stand for `atexit.register`. The handlers of imports, and that of `weakref`, are for the whole process."""
        if self._imports.is_importing or getattr(function, "__self__", None) is weakref.finalize:
            return self._register(function, *arguments, **options)
        self._exit_handlers.append(functools.partial(function, *arguments, **options))
        return function

    def _unregister_for_job(self, function: Callable[..., Any]) -> None:
        self._unregister(function)
        self._exit_handlers = [handler for handler in self._exit_handlers if handler.func != function]

    def leave_to_exit(self) -> None:
        """Have Python's exit run the program's handlers, before those of the imports."""
        self._register(self._run_exit_handlers)

    def _run_exit_handlers(self) -> None:
        while self._exit_handlers:
            try:
                self._exit_handlers.pop()()
            except Exception:
                traceback.print_exc()

    def wait_for_work(self) -> str | None:
        """Wait for the program's threads, and run its exit handlers. Return what keeps the process from going on."""
        pool_threads = getattr(sys.modules.get("concurrent.futures.thread"), "_threads_queues", ())
        if any(thread.is_alive() for thread in list(pool_threads)):  # A pool's threads outlast their work.
            work_item = sys.modules["concurrent.futures.thread"]._WorkItem
            for future in [item.future for item in gc.get_objects() if type(item) is work_item]:
                with contextlib.suppress(BaseException):  # Nobody waits for this result, or for its error.
                    future.result()
        give_up_at = time.monotonic() + THREAD_TIMEOUT
        for thread in threading.enumerate():
            if not (thread.daemon or thread is threading.current_thread() or thread in pool_threads):
                thread.join(max(give_up_at - time.monotonic(), 0))
                if thread.is_alive():
                    return "its program leaves a thread or a pool of processes running"
        self._run_exit_handlers()
        if _is_program_running():
            return "its script leaves a thread running"
        return None

    def clean_up(self, settings: Settings, job_paths: Collection[str], handed_over: OpenFiles) -> str | None:
        """Drop all that the program has made, and write out the rest. Return what keeps the process from going on."""
        _reset_libraries()
        # The latest names go first, since their destructors may need earlier ones.
        for name in reversed(list(vars(program.MAIN))):
            vars(program.MAIN).pop(name, None)
        self._flush_files()
        settings.end_job()
        gc.collect()
        self._flush_files()
        if any(stream and stream.closed for stream in (sys.__stdout__, sys.__stderr__)):
            return "its program closes its standard output"
        give_up_at = time.monotonic() + CHILD_TIMEOUT
        for child in _children():
            child.join(0 if child.daemon else max(give_up_at - time.monotonic(), 0))
        if _children():
            return "its program leaves a pool of processes open"
        _stop_multiprocessing_helpers()
        if len(sys.modules) > self._frozen_modules:  # A pass over PyTorch's objects would take each job 0.2 s.
            self._frozen_modules = len(sys.modules)
            gc.freeze()
        still_open = _open_for_writing(job_paths, handed_over)
        return f"its program leaves {still_open} open for writing" if still_open else None

    def _flush_files(self) -> None:
        self._open_files.update(item for item in gc.get_objects() if type(item) in _BUFFERED_FILES)
        for kind in _BUFFERED_FILES:  # Text files come first, since they write into the others.
            for file in list(self._open_files):
                if type(file) is kind:
                    with contextlib.suppress(ValueError, BrokenPipeError):  # The file is closed, or has no reader.
                        file.flush()
        ctypes.CDLL(None).fflush(None)


def _is_program_running() -> bool:
    """Return whether another thread is in a function of the script, whose variables are about to go."""
    for frame in sys._current_frames().values():
        if any(caller.f_globals is vars(program.MAIN) for caller, _ in traceback.walk_stack(frame)):
            return True
    return False


def _children() -> list[Any]:
    """Return the children that `multiprocessing` has started. The supervisor ends all others."""
    module = sys.modules.get("multiprocessing")
    return list(module.active_children()) if module else []


def _reset_libraries() -> None:
    """Reset the libraries that keep a program's work where the next one would take it for its own."""
    modules = sys.modules
    if "matplotlib.pyplot" in modules:
        modules["matplotlib.pyplot"].close("all")
    if "absl.flags" in modules and modules["absl.flags"].FLAGS.is_parsed():
        flags = modules["absl.flags"].FLAGS
        flags.unparse_flags()
        for flag in flags.get_flags_for_module(program.MAIN):
            delattr(flags, flag.name)
    # PyTorch starts new compilers when it needs them, but would fail if they had been killed.
    compiling = modules.get("torch._inductor.async_compile")
    if hasattr(compiling, "shutdown_compile_workers"):
        compiling.shutdown_compile_workers()  # type: ignore[union-attr]


def _stop_multiprocessing_helpers() -> None:
    """Stop the two processes that `multiprocessing` starts anew when it needs them, and forget its $TMPDIR."""
    for module, helper in (("forkserver", "_forkserver"), ("resource_tracker", "_resource_tracker")):
        with contextlib.suppress(KeyError, AttributeError):
            getattr(sys.modules[f"multiprocessing.{module}"], helper)._stop()
    if "multiprocessing" in sys.modules:
        sys.modules["multiprocessing"].current_process()._config.pop("tempdir", None)


def _open_for_writing(paths: Collection[str], handed_over: OpenFiles) -> str | None:
    """Return a file that is or lies in one of the paths, or a copy of the client's. Only an exit would complete it."""
    of_client = [status for status in handed_over.values() if not stat.S_ISCHR(status.st_mode)]
    prefixes = tuple(os.path.join(os.path.realpath(path), "") for path in paths)
    for descriptor in set(program.open_descriptors()).difference(handed_over):
        with contextlib.suppress(OSError):  # A thread has closed it meanwhile.
            path = os.readlink(f"/proc/self/fd/{descriptor}")
            is_writable = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
            is_copy = any(os.path.samestat(os.fstat(descriptor), status) for status in of_client)
            if is_writable and (is_copy or os.path.join(path, "").startswith(prefixes)):
                return path
    return None
