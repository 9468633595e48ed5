"""The resources as a rule declared them, with the spelling that each came from."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import TypeVar

import humanfriendly

from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.request import MAX_SHARERS

T = TypeVar("T")

MAX_COUNT = 100_000
MAX_AMOUNT = 10**9  # of megabytes or minutes
TBD = "<TBD>"  # Snakemake's value for a resource whose inputs are not there yet
AUTO = "auto"
TIME_WITH_UNIT = r"[\d.]+ ?(s|sec|m|min|h|d)"


@dataclass(frozen=True)
class Spelling:
    value: str
    source: str  # as the user wrote it, for messages
    default: bool = False

    def error(self, problem: str) -> GpuError:
        return GpuError(f"{self.source} {problem}")


def clean(value: object) -> str:
    """The value as text, without blanks or the second pair of quotes that profiles often add."""
    text = "" if value is None else str(value).strip()
    while len(text) > 1 and text[0] in "'\"" and text[0] == text[-1] and text[0] not in text[1:-1]:
        text = text[1:-1].strip()
    return "" if text == TBD else text


def text(spelling: Spelling) -> str:
    if not spelling.value.isprintable():
        raise spelling.error("holds a line break or another control character. Remove it.")
    return spelling.value


def count(spelling: Spelling, limit: int = MAX_COUNT) -> int:
    if not re.fullmatch(r"[+-]?[0-9]{1,30}(\.0*)?", spelling.value):
        raise spelling.error("is not a whole number. Give one, such as 1.")
    number = int(spelling.value.partition(".")[0])
    if number < 0:
        raise spelling.error("is negative. Give 0 or more.")
    if number > limit:
        raise spelling.error(f"is above the limit of {limit:,}. Ask for less.")
    return number


def amount(spelling: Spelling) -> int:
    return count(spelling, MAX_AMOUNT)


def count_or_off(spelling: Spelling) -> int:
    """For the resources where the official plugin reads a negative number as "leave it out"."""
    return 0 if re.fullmatch(r"-[0-9]+", spelling.value) else count(spelling)


def gpu_memory(spelling: Spelling) -> int | None:
    """In MiB, if it is a size as Snakemake reads them: GB are powers of 1000, and GiB of 1024."""
    unit = r"[mgt]i?b?|(mega|giga|tera|mebi|gibi|tebi)bytes?"
    if not re.fullmatch(rf"[0-9]{{1,30}}(\.[0-9]{{1,30}})?\s*({unit})", typed := spelling.value.lower()):
        return None
    size = math.ceil(humanfriendly.parse_size(re.sub("i$", "ib", typed)) / 2**20)
    if not 0 < size <= MAX_AMOUNT:
        raise spelling.error('is no size that a GPU can have. Give one such as "20GB".')
    return int(size)


def gpu_count(spelling: Spelling) -> Fraction:
    """A size and "auto" count as one."""
    if spelling.value.lower() == AUTO or gpu_memory(spelling):
        return Fraction(1)
    if not re.fullmatch(r"[0-9]{0,9}\.[0-9]{1,20}|[0-9]{1,9} ?/ ?[1-9][0-9]{0,8}", spelling.value):
        if re.search("[a-z]", spelling.value, re.IGNORECASE):
            raise spelling.error('is not a whole number. Give one such as 1, a part "1/4", a size "20GB" or "auto".')
        return Fraction(count(spelling))
    part = Fraction(spelling.value.replace(" ", "")).limit_denominator(10**6)
    if part.denominator > 1 and not Fraction(1, MAX_SHARERS) <= part < 1:
        raise spelling.error(f'must be whole GPUs, or a part of one from "1/{MAX_SHARERS}" up.')
    if part > MAX_COUNT:
        raise spelling.error(f"is above the limit of {MAX_COUNT:,}. Ask for less.")
    return part


def flag(spelling: Spelling) -> bool:
    word = spelling.value.lower()
    if word not in ("1", "true", "yes", "0", "false", "no"):
        raise spelling.error("must be 1 or 0.")
    return word in ("1", "true", "yes")


class Declared:
    """Every spelling found for each resource, and what else came of reading them."""

    def __init__(self) -> None:
        self._spellings: defaultdict[str, list[Spelling]] = defaultdict(list)
        self.passed: list[str] = []  # the scheduler's own options that are not read
        self.notices: list[str] = []
        self.warnings: list[str] = []

    def add(self, name: str, spelling: Spelling) -> None:
        self._spellings[name].append(spelling)

    def all(self, name: str) -> list[Spelling]:
        return self._spellings.get(name, [])

    def names(self) -> list[str]:
        return [name for name, spellings in self._spellings.items() if spellings]

    def forget(self, *names: str) -> None:
        for name in names:
            self._spellings.pop(name, None)

    def drop_defaults(self, *names: str) -> None:
        """Among resources that say the same thing, what the rule says beats a mere default."""
        if any(not spelling.default for name in names for spelling in self.all(name)):
            for name in names:
                self._spellings[name] = [spelling for spelling in self.all(name) if not spelling.default]

    def get(self, name: str, read: Callable[[Spelling], T]) -> T | None:
        if not self.all(name):
            return None
        self.drop_defaults(name)
        first, *others = self.all(name)
        value = read(first)
        for other in others:
            if read(other) != value:
                raise GpuError(f"{first.source} and {other.source} disagree. Keep one of them.")
        return value

    def sources(self, *names: str) -> str:
        return " and ".join(dict.fromkeys(spelling.source for name in names for spelling in self.all(name)))
