"""Finds and changes single options in a command line whose other options we do not know.

A switch is an option that does not take the next word for its value.
"""

import re
from collections.abc import Callable


def split_at_command(words: list[str], switches: re.Pattern[str]) -> tuple[list[str], list[str]]:
    """Split the words into the leading options, and the command or script with its own arguments."""
    index = 0
    while index < len(words):
        word = words[index]
        if word == "--" or not word.startswith("-"):
            break
        index += 1
        may_be_value = index < len(words) and not words[index].startswith("--")
        if may_be_value and _takes_next_word(word, switches):
            index += 1
    return words[:index], words[index:]


def _takes_next_word(option: str, switches: re.Pattern[str]) -> bool:
    if switches.fullmatch(option):
        return False
    if option.startswith("--"):
        return "=" not in option
    # The last letter is an option if only switches come before it, as in -N 2 and -lN 2, but not in -N2 or -Jname.
    only_switches_before = len(option) == 2 or bool(switches.fullmatch(option[:-1]))
    return only_switches_before and option[-1].isalpha()


def without_option(words: list[str], option: str) -> tuple[list[str], list[str]]:
    """Return the words without that long option, and the values that it was given."""
    kept = []
    values = []
    remaining = iter(words)
    for word in remaining:
        name, equals, value = word.partition("=")
        if name != option:
            kept.append(word)
        elif equals:
            values.append(value)
        else:
            values.append(next(remaining, ""))
    return kept, values


def with_values(words: list[str], options: tuple[str, ...], change: Callable[[str], str]) -> list[str]:
    """Return the words with each value of those options passed through `change`.

    A value is the next word, or is attached as in `-oFILE` and `--output=FILE`.
    """
    prefixes = [f"{option}=" if option.startswith("--") else option for option in options]
    changed = []
    previous = ""
    for word in words:
        prefix = next((prefix for prefix in prefixes if word.startswith(prefix) and word != prefix), None)
        if previous in options:
            changed.append(change(word))
        elif prefix:
            changed.append(prefix + change(word.removeprefix(prefix)))
        else:
            changed.append(word)
        previous = word
    return changed


def without_switch(words: list[str], short: str, long: str, other_letters: str) -> list[str]:
    """Return the words without a switch. Its letter may be run together with the `other_letters`, as in -Xn."""
    # A long option may be abbreviated. Three letters are taken to be enough.
    shortest = long[:5]
    kept = []
    for word in words:
        if word.startswith(shortest) and long.startswith(word):
            continue
        without_letter = re.sub(rf"^(-[{other_letters}]*){short[1]}", r"\1", word)
        if without_letter != "-":
            kept.append(without_letter)
    return kept
