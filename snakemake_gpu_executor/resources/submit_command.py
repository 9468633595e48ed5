"""Finds the call of a scheduler's submit program in a shell command, without running any of it."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import PurePath

from snakemake_gpu_executor.resources.declared import TBD, Spelling
from snakemake_gpu_executor.resources.raw_options import split_words

SETTING = "cluster-generic-submit-cmd"

_BRACKETS = r"\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"
_PIECE = rf"""'[^']*'|"(?:\${_BRACKETS}|\\.|[^"\\])*+"|\${_BRACKETS}|`[^`]*`|{TBD}|\\.|[^\s;&|<>()\\]"""
_TOKEN = re.compile(rf"#[^\n]*|(?P<end>(?!{TBD})\d*[;&|<>()\n])|(?P<word>(?:{_PIECE})++)", re.DOTALL)
_BEFORE_PROGRAM = re.compile(r"\w+=.*|exec|env|command|eval|then|else|\{", re.DOTALL)
_OPEN = re.compile(rf"\$[({{\w]|`|{TBD}")


@dataclass(frozen=True)
class Call:
    program: str
    words: tuple[str, ...]
    unread: tuple[str, ...] = ()  # options whose value only a shell could work out


def find_call(command: str, programs: Collection[str]) -> Call | None:
    """None unless there is just one, since we cannot tell which of several would run."""
    calls: list[list[str]] = []
    words: list[str] = []
    for token in _TOKEN.finditer(re.sub(r"\\\r?\n|(?<=\s)\\ ", " ", command)):
        # The job script is appended to the command, so the lines after the call can only be more of it.
        if token["end"] and not (token["end"] == "\n" and calls and words is calls[-1]):
            words = []
        elif token["word"] and (words or not _BEFORE_PROGRAM.fullmatch(token["word"])):
            words.append(token["word"])
            if len(words) == 1 and PurePath(words[0]).name in programs:
                calls.append(words)
    if len(calls) != 1:
        return None
    program, *options = calls[0]
    return Call(PurePath(program).name, tuple(word for option in options for word in _unquoted(option)))


def _unquoted(word: str) -> list[str]:
    return [word] if re.search(r"\$\(|`", word) else list(split_words(Spelling(word, SETTING)))


def settled(call: Call) -> Call:
    """With the options that hold a command or an unset variable moved to `unread`."""
    words: list[str] = []
    unread = []
    for word in call.words:
        if not _OPEN.search(word):
            words.append(word)
            continue
        is_value = not word.startswith("-") and not re.search(r"(echo|printf)\W+-", word)
        if is_value and words and re.fullmatch(r"--?[\w-]+", words[-1]):
            unread.append(f"{words.pop()} {word}")
        else:
            unread.append(word)
    return Call(call.program, tuple(words), tuple(unread))
