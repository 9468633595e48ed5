"""Runs a program in this process, as `python` does with the words that follow it."""

from __future__ import annotations

import builtins
import os
import sys
from importlib.machinery import SourceFileLoader

STANDARD_DESCRIPTORS = (0, 1, 2)

# Every job has this same `__main__`, so that a class of the script's that a module has kept sees the current job.
MAIN = type(sys)("__main__")


def set_up(words: list[str], search_path: list[str]) -> None:
    """Give the program its arguments, its search path and an empty `__main__`."""
    vars(MAIN).update(vars(type(sys)("__main__")), __builtins__=builtins)
    sys.modules["__main__"] = MAIN
    if words[0] in ("-m", "-c"):
        sys.argv[:] = [words[0], *words[2:]]
        first_folder = os.getcwd() if words[0] == "-m" else ""
    else:
        sys.argv[:] = words
        first_folder = os.path.dirname(os.path.realpath(words[0]))
    is_safe_path = sys.flags.isolated or getattr(sys.flags, "safe_path", False)
    sys.path[:] = search_path if is_safe_path else [first_folder, *search_path]


def run(words: list[str]) -> None:
    if words[0] == "-m":
        import runpy

        runpy._run_module_as_main(words[1])  # type: ignore[attr-defined]  # This is what `python -m` calls.
    elif words[0] == "-c":
        exec(compile(words[1], "<string>", "exec", dont_inherit=True), vars(MAIN))
    else:
        path = os.path.join(os.getcwd(), words[0])
        loader = SourceFileLoader("__main__", path)
        vars(MAIN).update(__file__=path, __cached__=None, __loader__=loader)
        exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(MAIN))


def open_descriptors() -> list[int]:
    # The list has the descriptor through which it was read, which is closed by now.
    return [int(name) for name in os.listdir("/proc/self/fd") if os.path.lexists(f"/proc/self/fd/{name}")]


def let_go_of(descriptors: list[int], keeps_errors: bool = False) -> None:
    """Close a job's files, so that a pipe's reader sees its end. The standard ones then lead nowhere."""
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in descriptors:
        if descriptor not in STANDARD_DESCRIPTORS:
            os.closerange(descriptor, descriptor + 1)  # The program may have closed it.
        elif not (descriptor == 2 and keeps_errors):
            os.dup2(nowhere, descriptor)
    if nowhere not in descriptors:
        os.close(nowhere)
