"""Finds the call of a scheduler's submit program in a shell command, without running any of it.

A cluster-generic profile holds a command such as `mkdir -p logs && sbatch -p gpu`.
The patterns here know just enough of the shell's syntax to cut out `-p gpu`.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import PurePath

from snakemake_gpu_executor.resources.declared import TBD, Spelling
from snakemake_gpu_executor.resources.raw_options import split_words

# The key of a profile that holds the command.
SUBMIT_COMMAND_KEY = "cluster-generic-submit-cmd"

# Parentheses, nested up to three deep.
_PARENTHESES = r"\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"
_WORD_PIECE = "|".join(
    [
        r"'[^']*'",
        rf'"(?:\${_PARENTHESES}|\\.|[^"\\])*+"',
        rf"\${_PARENTHESES}",  # a command substitution or arithmetic
        r"`[^`]*`",
        TBD,  # whose angle brackets are no redirections
        r"\\.",
        r"[^\s;&|<>()\\]",
    ]
)
_COMMENT = r"#[^\n]*"
# An operator, redirection or line break, which ends the words of a command.
_SEPARATOR = rf"(?P<separator>(?!{TBD})\d*[;&|<>()\n])"
_WORD = rf"(?P<word>(?:{_WORD_PIECE})++)"
_TOKEN = re.compile(f"{_COMMENT}|{_SEPARATOR}|{_WORD}", re.DOTALL)

# A backslash at the end of a line, or the `\ ` that YAML leaves when it folds such lines.
_LINE_CONTINUATION = re.compile(r"\\\r?\n|(?<=\s)\\ ")
# A word that may stand before a program's name, as in `A=1 exec sbatch`.
_BEFORE_PROGRAM = re.compile(r"\w+=.*|exec|env|command|eval|then|else|\{", re.DOTALL)
# A command, an unset variable, or a resource whose value is not known yet.
_UNRESOLVED = re.compile(rf"\$[({{\w]|`|{TBD}")


@dataclass(frozen=True)
class SubmitCall:
    """A call of a submit program."""

    # The program's name, without its directory.
    program: str
    # The arguments, unquoted.
    words: tuple[str, ...]
    # The options whose value only a shell could work out.
    unread: tuple[str, ...] = ()


def find_call(command: str, programs: Collection[str]) -> SubmitCall | None:
    """Return the command's one call of any of the programs.

    Returns None if there is no call, or if there are several, since only running
    the command would tell which of them counts.
    """
    calls = _find_calls(command, programs)
    if len(calls) != 1:
        return None
    program, *arguments = calls[0]
    words: list[str] = []
    for argument in arguments:
        words += _unquote(argument)
    return SubmitCall(PurePath(program).name, tuple(words))


def _find_calls(command: str, programs: Collection[str]) -> list[list[str]]:
    """Return the words of each call of one of the programs, still quoted."""
    calls: list[list[str]] = []
    at_start = True  # The next word names a program.
    in_call = False
    for token in _TOKEN.finditer(_LINE_CONTINUATION.sub(" ", command)):
        separator = token["separator"]
        word = token["word"]
        if separator == "\n" and in_call:
            # cluster-generic appends the job script to the command, so the lines
            # after the call can only be more of its options.
            continue
        if separator:
            at_start = True
            in_call = False
        elif word and in_call:
            calls[-1].append(word)
        elif word and at_start and not _BEFORE_PROGRAM.fullmatch(word):
            at_start = False
            if PurePath(word).name in programs:
                in_call = True
                calls.append([word])
    return calls


def _unquote(word: str) -> list[str]:
    """Return the words that a shell would make of one: a variable may hold several."""
    if "$(" in word or "`" in word:
        # A command substitution stays whole, for `without_unresolved` to set aside.
        return [word]
    return list(split_words(Spelling(word, SUBMIT_COMMAND_KEY)))


def without_unresolved(call: SubmitCall) -> SubmitCall:
    """Return the call with the options that only a shell could work out moved to `unread`."""
    words: list[str] = []
    unread = []
    for word in call.words:
        if not _UNRESOLVED.search(word):
            words.append(word)
            continue
        # In `-p $(pick)` the word is a value, and its option must go with it.
        # `--mem=$M` and `$(echo -q long)` are options by themselves.
        is_option = word.startswith("-") or re.search(r"(echo|printf)\W+-", word)
        if not is_option and words and re.fullmatch(r"--?[\w-]+", words[-1]):
            option = words.pop()
            unread.append(f"{option} {word}")
        else:
            unread.append(word)
    return SubmitCall(call.program, tuple(words), tuple(unread))
