"""Turns the command line of a Python program into that of a client."""

from __future__ import annotations

import hashlib
import os
import re
import shutil

CLIENT = os.path.join(os.path.dirname(__file__), "__main__.py")

_PYTHON = re.compile(r"python[\d.]*t?")
# Python's options that take no value, and those that take one.
_SWITCHES = re.compile(r"-[bBdEIOPqRsSuv]+")
_OPTION_WITH_VALUE = re.compile(r"-[WX](.*)")
# An installed command names its Python in its first line. Where that path is long, it has a shell start Python.
_FIRST_LINE = re.compile(r"#![ \t]*(?:\S*/env[ \t]+)?(\S+)[ \t]*(.*)")
_THROUGH_SHELL = re.compile(r"""#!/bin/sh\n'''exec' (['"]?)(.+?)\1 "\$0" "\$@\"""")


def identity(*parts: str | bytes) -> str:
    """Return a digest of what makes up a program. A process serves only jobs with the same one."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def as_client(command: list[str]) -> list[str] | None:
    """Return the client's command line, or None if the command is no Python script, module or installed command."""
    path = shutil.which(command[0])
    if not path:
        return None
    if not _is_python(path):
        command = [*_interpreter_of(path), path, *command[1:]]
    if not _is_python(command[0]):
        return None

    start = _end_of_options(command)
    interpreter = command[:start]
    program = command[start:]
    if len(program) > 1 and program[0] in ("-m", "-c"):  # Both look for modules in the working directory.
        return [*interpreter, CLIENT, identity(*interpreter, *program[:2], os.getcwd()), *program]
    if program and os.path.isfile(program[0]) and not program[0].endswith((".zip", ".pyz", ".pyc")):
        with open(program[0], "rb") as file:
            return [*interpreter, CLIENT, identity(*interpreter, os.path.realpath(file.name), file.read()), *program]
    return None


def _is_python(path: str) -> bool:
    return bool(_PYTHON.fullmatch(os.path.basename(path)))


def _interpreter_of(path: str) -> list[str]:
    """Return the program and option with which the kernel would run a file, or nothing for a binary."""
    with open(path, "rb") as file:
        start = os.fsdecode(file.read(8192))
    through_shell = _THROUGH_SHELL.match(start)
    if through_shell:
        return [through_shell[2]]
    first_line = _FIRST_LINE.match(start)
    return [first_line[1], *first_line[2].split()] if first_line else []


def _end_of_options(command: list[str]) -> int:
    """Return the position of the first word after `python` and its own options."""
    position = 1
    while position < len(command):
        with_value = _OPTION_WITH_VALUE.fullmatch(command[position])
        if with_value and not with_value[1]:
            position += 2
        elif with_value or _SWITCHES.fullmatch(command[position]):
            position += 1
        else:
            break
    return position
