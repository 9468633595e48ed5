"""Finds and changes single options in a command line whose other options we do not know."""

import re
from collections.abc import Callable


def split_at_command(words: list[str], switch: re.Pattern[str]) -> tuple[list[str], list[str]]:
    """The leading options, and the command or script with its own arguments. A `switch` takes no value."""
    index = 0
    while index < len(words) and (word := words[index]).startswith("-") and word != "--":
        if word.startswith("--"):
            takes_next = "=" not in word and not switch.fullmatch(word)
        else:  # As in -N 2 and -lN 2, but not in -N2.
            is_last_letter_open = len(word) == 2 or bool(switch.fullmatch(word[:-1]))
            takes_next = is_last_letter_open and word[-1].isalpha() and not switch.fullmatch(word)
        has_value = takes_next and index + 1 < len(words) and not words[index + 1].startswith("--")
        index += 2 if has_value else 1
    return words[:index], words[index:]


def without_option(words: list[str], option: str) -> tuple[list[str], list[str]]:
    """The words without that long option, and its values."""
    kept, values = [], []
    remaining = iter(words)
    for word in remaining:
        name, equals, value = word.partition("=")
        if name == option:
            values.append(value if equals else next(remaining, ""))
        else:
            kept.append(word)
    return kept, values


def with_values(words: list[str], options: tuple[str, ...], change: Callable[[str], str]) -> list[str]:
    """The words, with the values of those options passed through `change`."""
    attached = [option + "=" if option.startswith("--") else option for option in options]
    changed = []
    for before, word in zip(["", *words], words, strict=False):
        if before in options:
            changed.append(change(word))
        elif start := next((start for start in attached if word.startswith(start) and word != start), None):
            changed.append(start + change(word.removeprefix(start)))
        else:
            changed.append(word)
    return changed


def without_switch(words: list[str], short: str, long: str, other_letters: str) -> list[str]:
    """The words without a switch, whose letter may be run together with those of other switches, as in -Xn."""
    shortest = long[:5]  # Long options may be cut short.
    kept = (word for word in words if not (word.startswith(shortest) and long.startswith(word)))
    without_letter = (re.sub(rf"^(-[{other_letters}]*){short[1]}", r"\1", word) for word in kept)
    return [word for word in without_letter if word != "-"]
