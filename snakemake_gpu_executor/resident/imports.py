"""Watches what a program's imports depend on, so that no job gets modules that differ from what it would import.

A module depends on its file, on the search path that has led to it, and on the variables and arguments that it has read
while it was imported. A module is *own* if it is not installed in the Python environment.
"""

from __future__ import annotations

import contextlib
import importlib._bootstrap
import os
import sys
import threading
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, Collection, Iterator, List, Tuple

from snakemake_gpu_executor.resident.program import MAIN
from snakemake_gpu_executor.resident.settings import STANDARD_LIBRARY, Settings

# A file's time, size and inode.
Stamp = Tuple[int, int, int]

# Snakemake sets these to the job's $TMPDIR.
_TMPDIR_NAMES = ("TMPDIR", "TMP", "TEMP", "TEMPDIR")


class Imports:
    def __init__(self, settings: Settings) -> None:
        self.tied_to_job: str | None = None  # This says how a module has kept something of one job's.
        self._settings = settings
        self._importing: list[ModuleSpec] = []  # The main thread is in these imports, the innermost last.
        self._stamps: dict[str, Stamp | None] = {}
        self._known_modules = set(sys.modules)
        self._own_modules: list[str] = []  # These are in no package.
        self._variables: dict[str, bool] = {}  # Each that an import has read says whether an own module did.
        self._only_listed: set[str] = set()  # A library is going through these variables.
        self._set_by_script: dict[str, str] = {}  # The current job's script has given these variables these values.
        self._as_before: dict[str, str | None] = {}  # See `check_after_program`.

        # Python has no hook for the end of an import. Every import of a new module goes through this function.
        machinery: Any = importlib._bootstrap
        self._load = machinery._load_unlocked
        machinery._load_unlocked = self._load_and_watch
        os.environ.__class__ = self._watched_environment()
        sys.argv = self._watched_arguments()
        self._watched_main = self._watched_module()

    @property
    def is_importing(self) -> bool:
        return bool(self._importing)

    @property
    def has_own_modules(self) -> bool:
        return any(map(_is_own, self._stamps))

    def _load_and_watch(self, spec: ModuleSpec) -> Any:
        if spec.has_location and spec.origin:
            self._note_file(spec.origin)
            if _is_own(spec.origin) and "." not in spec.name:
                self._own_modules.append(spec.name)
        if threading.current_thread() is not threading.main_thread():
            return self._load(spec)
        with contextlib.nullcontext() if self._importing else self._settings.during_import(), self._inside(spec):
            return self._load(spec)

    @contextlib.contextmanager
    def _inside(self, spec: ModuleSpec) -> Iterator[None]:
        self._importing.append(spec)
        MAIN.__class__ = self._watched_main
        try:
            yield
        finally:
            self._importing.pop()
            self._only_listed.clear()
            if not self._importing:  # Libraries that pickle a script's functions expect a plain module.
                MAIN.__class__ = ModuleType

    def _note_file(self, path: str) -> None:
        # `os.environb` is not watched, so this does not count as the module's reading.
        tmpdir = os.path.join(os.fsdecode(os.environb.get(b"TMPDIR", b"")), "")
        is_jobs_own = os.path.isabs(tmpdir) and path.startswith(tmpdir)  # Such a file goes with the job.
        if path not in self._stamps and not is_jobs_own:
            self._stamps[path] = _stamp(path)

    def _watched_environment(self) -> type:
        imports = self

        class WatchedEnvironment(type(os.environ)):  # type: ignore[misc]
            def __getitem__(self, name: str) -> Any:
                imports.note_variable(name)
                return super().__getitem__(name)

            def __iter__(self) -> Any:
                imports.note_listing(super().__iter__())
                return super().__iter__()

            def __setitem__(self, name: str, value: str) -> None:
                super().__setitem__(name, value)
                imports.note_setting(name, value)

        return WatchedEnvironment

    def note_setting(self, name: str, value: str) -> None:
        frame = sys._getframe(2)
        if frame.f_back and frame.f_code.co_name in ("setdefault", "update"):
            frame = frame.f_back
        if frame.f_globals is vars(MAIN):
            self._set_by_script[name] = value

    def note_listing(self, names: Iterator[str]) -> None:
        """Libraries such as PyTorch copy all variables for a command that they run, and depend on few of them."""
        if self._importing and not self._is_in_own_module():
            self._only_listed = set(names)

    def note_variable(self, name: str) -> None:
        if name in self._only_listed:
            self._only_listed.remove(name)
        elif self._importing:
            self._variables[name] = self._variables.get(name) or self._is_in_own_module()

    def _is_in_own_module(self) -> bool:
        return self.is_importing and _is_own(self._importing[-1].origin or "")

    def _watched_arguments(self) -> list[str]:
        imports = self

        class WatchedArguments(List[str]):
            def __getitem__(self, index: Any) -> Any:
                found = super().__getitem__(index)
                if found and index != 0:
                    imports.note_reading("the arguments")
                return found

            def __iter__(self) -> Iterator[str]:
                self._note_search()
                return super().__iter__()

            def __contains__(self, word: object) -> bool:
                self._note_search()
                return super().__contains__(word)

            def _note_search(self) -> None:
                # Libraries search the arguments to learn whether a test runner or a notebook has started them.
                if len(self) > 1 and imports._is_in_own_module():
                    imports.note_reading("the arguments")

            def __reduce__(self) -> Any:
                return list, (list(self),)

        return WatchedArguments(sys.argv)

    def _watched_module(self) -> type:
        imports = self

        class WatchedModule(ModuleType):
            def __getattribute__(self, name: str) -> Any:
                found = super().__getattribute__(name)
                if name == "snakemake":
                    imports.note_reading("`snakemake`")
                return found

        return WatchedModule

    def note_reading(self, what: str) -> None:
        if self._importing:
            name = self._importing[-1].name
            self.tied_to_job = f"module {name} reads {what} when it is imported. Do that in a function"

    def depend_on(self, variable: str, plugin_variables: Collection[str]) -> bool:
        """Return whether the modules would differ for another value. Libraries may read the job's id or $TMPDIR."""
        if variable in plugin_variables or variable in _TMPDIR_NAMES:
            return self._variables.get(variable, False)
        return variable in self._variables

    def changed_file(self) -> str | None:
        return next((path for path, stamp in self._stamps.items() if _stamp(path) != stamp), None)

    def check_after_program(self) -> str | None:
        """Return how the program would have imported other modules than it got, or None.

        A script may set a variable or the search path from its job's parameters, which shows only once it has run.
        """
        for name in set(sys.modules) - self._known_modules:  # Some modules are loaded by their path, with no import.
            path = getattr(sys.modules[name], "__dict__", {}).get("__file__")
            if isinstance(path, str):
                self._note_file(path)
            self._known_modules.add(name)

        found = {f"sets ${name} differently for each job": self._set_by_script.get(name) for name in self._variables}
        self._set_by_script.clear()
        for name in self._own_modules:
            spec = PathFinder.find_spec(name)
            if spec and spec.origin:
                found[f"finds module {name} in different places"] = os.path.realpath(spec.origin)
        for what, value in found.items():
            if self._as_before.setdefault(what, value) != value:
                return f"its script {what}"
        return None


def _is_own(path: str) -> bool:
    is_installed = path.startswith(STANDARD_LIBRARY + os.sep) or "/site-packages/" in path or "/dist-packages/" in path
    return os.path.isabs(path) and not is_installed


def _stamp(path: str) -> Stamp | None:
    try:
        if _is_own(path):  # NFS shows another host's change at once only to one who opens the file.
            os.close(os.open(path, os.O_RDONLY))
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size, status.st_ino
