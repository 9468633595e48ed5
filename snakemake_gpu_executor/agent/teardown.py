"""Ends a job's interpreter. Taking its modules apart costs as much as an empty job, and mostly has no effect."""

import atexit
import bz2
import contextlib
import ctypes
import gc
import gzip
import inspect
import io
import lzma
import sys
import threading
import tokenize
import weakref
import zipfile
from types import GeneratorType
from typing import Any, NoReturn

_PLAIN_FILES = {io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper}
_FILES = {*_PLAIN_FILES, gzip.GzipFile, bz2.BZ2File, lzma.LZMAFile, zipfile.ZipFile}
# Whose weak references only keep a container tidy. None is the interpreter itself.
_BOOKKEEPING = (None, "weakref", "_weakrefset", "logging")


class Teardown:
    """Create it after `gc.freeze()` and before the job, so that the collector lists only what the job made."""

    def __init__(self) -> None:
        self._earlier_modules = set(sys.modules)

    def exit(self, code: str | int | None) -> NoReturn:
        """Like `sys.exit`, which it is if the job left anything but files that may act on being destroyed."""
        if code in (0, 1) and threading.active_count() == 1:
            threading._shutdown()  # type: ignore[attr-defined]
            atexit._run_exitfuncs()
            with contextlib.suppress(Exception):  # the interpreter knows what to do about a broken stream
                if not self._is_needed():
                    for stream in filter(None, (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)):
                        stream.flush()
                    _close([leftover for leftover in gc.get_objects() if type(leftover) in _FILES])
                    ctypes.PyDLL(None).exit(code)  # unlike os._exit, it lets C and Fortran flush their files
        gc.unfreeze()  # or the job's objects would be destroyed in another order than in a process of its own
        sys.exit(code)

    def _is_needed(self) -> bool:
        new_modules = [sys.modules[name] for name in sys.modules.keys() - self._earlier_modules]
        if threading.active_count() > 1 or any(map(_may_be_compiled, new_modules)):
            return True
        leftovers = gc.get_objects()
        job_froze_some = id(self) not in map(id, leftovers)
        return job_froze_some or any(map(_acts_when_destroyed, leftovers))


def _may_be_compiled(module: object) -> bool:
    """The destructors of compiled types cannot be seen from Python."""
    return not inspect.getattr_static(module, "__file__", "").endswith(".py")


def _acts_when_destroyed(leftover: Any) -> bool:
    kind = type(leftover)
    if kind is GeneratorType:  # Snakemake abandons the one that read the Snakefile
        return bool(leftover.gi_suspended) and leftover.gi_code.co_filename != tokenize.__file__
    if issubclass(kind, weakref.ref) and leftover.__callback__:
        return getattr(leftover.__callback__, "__module__", "") not in _BOOKKEEPING
    if not (destructor := getattr(kind, "__del__", None)):
        return kind in weakref.ProxyTypes
    only_closes = issubclass(kind, io.IOBase) and not inspect.isfunction(destructor)
    is_part_of_a_file = kind.__module__ == gzip.__name__  # its write buffer, from Python 3.12 on
    return not (kind in _FILES or is_part_of_a_file or (only_closes and leftover.closed))


def _close(files: list[Any]) -> None:
    """From the outside in, since a wrapper's last words go to the file that it wraps."""
    wrapped = {id(part) for file in files for part in (*vars(file).values(), *gc.get_referents(file))}
    for file in files:
        if id(file) not in wrapped:
            file.close()
    if inner := [file for file in files if id(file) in wrapped]:
        _close(inner)
