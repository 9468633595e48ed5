"""Undoes what a program has set in its process, and keeps what its imports have set.

An import runs only for the first job, and a later job needs its effects all the same. So the settings are read before
and after each of a program's imports.
"""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import sys
from typing import Any, Dict, Iterator, Mapping, Tuple

# A key is a kind of setting, and which one of that kind.
Values = Dict[Tuple[str, Any], Any]

STANDARD_LIBRARY = os.path.dirname(os.__file__)
_STREAMS = ("stdout", "stderr")
_SIGNALS = [number for number in signal.Signals if number not in (signal.SIGKILL, signal.SIGSTOP)]


class CurrentStream:
    """Stands for the file to which a script has set `sys.stderr` or `sys.stdout`, while it imports a module.

    A module that keeps the stream, as for a logging handler, then writes to each later job's own.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self.fixed: Any = getattr(sys, name)  # While this is set, the output goes there.

    def _stream(self) -> Any:
        return self.fixed or getattr(sys, self._name)

    def write(self, text: str) -> Any:
        return self._stream().write(text)

    def flush(self) -> None:
        self._stream().flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream(), name)


class Settings:
    def __init__(self) -> None:
        self.tied_to_job: str | None = None  # This says what an import has done that cannot be kept for later jobs.
        self._at_job_start: Values = {}
        self._set_by_imports: Values = {}  # None stands for a setting that an import has removed.

    def begin_job(self, variables: Mapping[str, str]) -> None:
        """Give the process the job's variables and standard input, and what earlier imports have set."""
        for name in set(os.environ).difference(variables):
            del os.environ[name]
        for name, value in variables.items():
            if os.environ.get(name) != value:
                os.environ[name] = value
        if "tempfile" in sys.modules:
            sys.modules["tempfile"].tempdir = None  # type: ignore[attr-defined]
        old_input = sys.__stdin__
        if old_input:  # Its buffer may hold the last job's input.
            new_input = open(0, encoding=old_input.encoding, errors=old_input.errors, newline="\n", closefd=False)  # noqa: SIM115
            vars(sys).update(stdin=new_input, __stdin__=new_input)
        _restore({**_read(), **self._set_by_imports})
        self._at_job_start = _read()

    def end_job(self) -> None:
        signal.setitimer(signal.ITIMER_REAL, 0)
        _restore({**self._at_job_start, **self._set_by_imports})

    @contextlib.contextmanager
    def during_import(self) -> Iterator[None]:
        """Keep for later jobs what the block changes."""
        redirected = [name for name in _STREAMS if getattr(sys, name) is not getattr(sys, f"__{name}__")]
        stand_ins = {name: CurrentStream(name) for name in redirected}
        vars(sys).update(stand_ins)
        before = _read()
        directory = os.stat(".")
        root_handlers = set(logging.root.handlers)
        try:
            yield
        finally:
            if not os.path.samestat(directory, os.stat(".")):
                self.tied_to_job = "a module changes the working directory when it is imported"
            # A later job's `logging.basicConfig` would find the module's handler, and so do nothing.
            has_script_handler = any(
                ("handler", (logging.root, one)) not in self._set_by_imports for one in root_handlers
            )
            if has_script_handler and set(logging.root.handlers) - root_handlers:
                self.tied_to_job = "a module adds a root logging handler after its script has. Import the module first"
            after = _read()
            self._set_by_imports.update({key: None for key in before if key not in after})
            self._set_by_imports.update({key: value for key, value in after.items() if before.get(key) != value})
            for name, stand_in in stand_ins.items():
                # A stand-in that a module has wrapped stays fixed, or it would write to its own wrapper.
                if getattr(sys, name) is stand_in:
                    setattr(sys, name, stand_in.fixed)
                    stand_in.fixed = None


def _read() -> Values:
    values: Values = {("variable", name): value for name, value in os.environ.items()}
    values.update({("signal", number): signal.getsignal(number) for number in _SIGNALS})
    values.update({("sys", name): getattr(sys, name) for name in (*_STREAMS, "excepthook")})
    side = "before the standard library"
    for entry in sys.path:
        if entry == STANDARD_LIBRARY:
            side = "after it"
        values.setdefault(("path", entry), side)
    for logger in (logging.root, *list(logging.root.manager.loggerDict.values())):
        for handler in getattr(logger, "handlers", ()):
            values["handler", (logger, handler)] = True
    with open("/proc/self/status", "rb") as status:  # `os.umask` would change it for a moment, for all threads.
        for line in status:
            if line.startswith(b"Umask:"):
                values["umask", None] = int(line.split()[1], 8)
    values["log level", None] = logging.root.level
    if hasattr(sys.modules.get("multiprocessing"), "get_start_method"):
        values["start method", None] = sys.modules["multiprocessing"].get_start_method(allow_none=True)
    return values


def _restore(wanted: Values) -> None:
    current = _read()
    for key in {**wanted, **current}:
        if current.get(key) != wanted.get(key):
            _set(*key, wanted.get(key))


def _set(kind: str, which: Any, value: Any) -> None:
    """Change one setting. The value None removes it."""
    if kind == "variable" and value is None:
        del os.environ[which]
    elif kind == "variable":
        os.environ[which] = value
    elif kind == "signal":
        signal.signal(which, signal.SIG_DFL if value is None else value)
    elif kind == "sys":
        setattr(sys, which, value)
    elif kind == "path" and value and which not in sys.path:
        sys.path.insert(len(sys.path) if value == "after it" else 0, which)
    elif kind == "handler" and value:
        logger, handler = which
        logger.addHandler(handler)
    elif kind == "handler":
        logger, handler = which
        logger.removeHandler(handler)
        handler.close()
    elif kind == "umask":
        os.umask(value)
    elif kind == "log level":
        logging.root.setLevel(value)
    elif kind == "start method":
        sys.modules["multiprocessing"].set_start_method(value, force=True)
