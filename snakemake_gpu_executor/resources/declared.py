"""The values that a job declares, where each came from, and the readers that convert them."""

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

# The most GPUs, CPUs, tasks or nodes that a job may declare.
MAX_COUNT = 100_000
# The most megabytes or minutes that a job may declare.
MAX_AMOUNT = 10**9
# Snakemake's value for a resource whose inputs are not there yet.
TBD = "<TBD>"
# The value of `gpus` that asks for a measured part of a GPU.
AUTO = "auto"
# Matches a time such as "90 min" or "1.5h", in lower case.
TIME_WITH_UNIT = r"[\d.]+ ?(s|sec|m|min|h|d)"

_SIZE_UNIT = r"[mgt]i?b?|(mega|giga|tera|mebi|gibi|tebi)bytes?"
_SIZE_WITH_UNIT = rf"[0-9]{{1,30}}(\.[0-9]{{1,30}})?\s*({_SIZE_UNIT})"
_DECIMAL_OR_RATIO = r"[0-9]{0,9}\.[0-9]{1,20}|[0-9]{1,9} ?/ ?[1-9][0-9]{0,8}"
# Matches a word that is a command's option, such as -p or --gres.
_OPTION = re.compile(r"(?<![^\s,])--?[A-Za-z][\w-]*")


@dataclass(frozen=True)
class Spelling:
    """One declared value, as text that no reader has checked yet."""

    value: str
    # The resource as the user wrote it, for messages. The value "2" may have
    # the source `gres='gpu:2'`.
    source: str
    # Whether the value comes from --default-resources.
    default: bool = False

    def error(self, problem: str) -> GpuError:
        """Return an error whose sentence begins with the source and ends with `problem`."""
        return GpuError(f"{self.source} {problem}")


class Declared:
    """A job's spellings by canonical name, and the messages that collecting them produced."""

    def __init__(self) -> None:
        self._spellings: defaultdict[str, list[Spelling]] = defaultdict(list)
        # Raw options that the plugin does not read, and passes on to the scheduler.
        self.passed: list[str] = []
        self.notices: list[str] = []
        self.warnings: list[str] = []
        # These warnings are about the rule's own resources, and are shown with its name.
        self.rule_warnings: list[str] = []

    def warn(self, about: Spelling, warning: str) -> None:
        """Add a warning. One about a default holds for every rule, and so names none."""
        if about.default:
            self.warnings.append(warning)
        else:
            self.rule_warnings.append(warning)

    def add(self, name: str, spelling: Spelling) -> None:
        self._spellings[name].append(spelling)

    def all(self, name: str) -> list[Spelling]:
        """Return the name's spellings, in the order in which they were added."""
        return self._spellings.get(name, [])

    def names(self) -> list[str]:
        """Return the canonical names that have a spelling."""
        return [name for name, spellings in self._spellings.items() if spellings]

    def forget(self, *names: str) -> None:
        """Remove all spellings of these names."""
        for name in names:
            self._spellings.pop(name, None)

    def is_set_by_rule(self, *names: str) -> bool:
        """Return whether any of the names has a spelling that is not a default."""
        for name in names:
            for spelling in self.all(name):
                if not spelling.default:
                    return True
        return False

    def drop_defaults(self, *names: str) -> None:
        """Remove the defaults of all these names, if the rule sets any of them.

        The names are ways to say the same thing. A rule's `mem_mb`, for example,
        also replaces a default `mem_mb_per_cpu`.
        """
        if not self.is_set_by_rule(*names):
            return
        for name in names:
            self._spellings[name] = [spelling for spelling in self.all(name) if not spelling.default]

    def get(self, name: str, read: Callable[[Spelling], T]) -> T | None:
        """Return the name's value as `read` converts it, or None if it is not declared.

        Defaults that the rule overrides are removed. The other spellings must agree
        once they are converted, as "2" and "2.0" do.
        """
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
        """Return what the user wrote for these names, as in "gpus=1 and gpu=2", or ""."""
        sources: list[str] = []
        for name in names:
            for spelling in self.all(name):
                if spelling.source not in sources:
                    sources.append(spelling.source)
        return " and ".join(sources)


def clean(value: object) -> str:
    """Return a resource's value as text, or "" if it is not set.

    Blanks are removed, and so is the second pair of quotes that profiles often add.
    """
    if value is None:
        return ""
    cleaned = str(value).strip()
    while _is_quoted(cleaned):
        cleaned = cleaned[1:-1].strip()
    return "" if cleaned == TBD else cleaned


def _is_quoted(value: str) -> bool:
    """Return whether one pair of quotes encloses the whole value, unlike in `'a' 'b'`."""
    if len(value) < 2:
        return False
    quote = value[0]
    return quote in "'\"" and value[-1] == quote and quote not in value[1:-1]


# The readers. Each converts a spelling, or raises an error that says how to fix it.


def text(spelling: Spelling) -> str:
    """Read one line of printable text. An option is refused, since it would be sent as another option's value."""
    if not spelling.value.isprintable():
        raise spelling.error("holds a line break or another control character. Remove it.")
    if option := _OPTION.search(spelling.value):
        raise spelling.error(f"holds the option {option[0]}. Give only the value, without any option.")
    return spelling.value


def flag(spelling: Spelling) -> bool:
    """Read a yes or no."""
    word = spelling.value.lower()
    if word in ("1", "true", "yes"):
        return True
    if word in ("0", "false", "no"):
        return False
    raise spelling.error("must be 1 or 0.")


def count(spelling: Spelling, limit: int = MAX_COUNT) -> int:
    """Read a whole number from 0 to `limit`. "2.0" counts as whole."""
    if not re.fullmatch(r"[+-]?[0-9]{1,30}(\.0*)?", spelling.value):
        raise spelling.error("is not a whole number. Give one, such as 1.")
    number = int(spelling.value.partition(".")[0])
    if number < 0:
        raise spelling.error("is negative. Give 0 or more.")
    if number > limit:
        raise spelling.error(f"is above the limit of {limit:,}. Ask for less.")
    return number


def amount(spelling: Spelling) -> int:
    """Read a whole number of megabytes or minutes."""
    return count(spelling, limit=MAX_AMOUNT)


def count_or_off(spelling: Spelling) -> int:
    """Read a count, and a negative number as 0.

    For some resources, such as `tasks`, the official Slurm plugin takes a negative
    number to mean "leave the option out".
    """
    if re.fullmatch(r"-[0-9]+", spelling.value):
        return 0
    return count(spelling)


def gpu_memory(spelling: Spelling) -> int | None:
    """Read a size such as "20GB" in MiB, or return None if the value is no size.

    Units mean what they do to Snakemake: GB are powers of 1000, and GiB of 1024.
    """
    value = spelling.value.lower()
    if not re.fullmatch(_SIZE_WITH_UNIT, value):
        return None
    # humanfriendly takes a unit for binary only in full: "gib", not "gi".
    size_bytes: int = humanfriendly.parse_size(re.sub("i$", "ib", value))
    size_mib = math.ceil(size_bytes / 2**20)
    if not 0 < size_mib <= MAX_AMOUNT:
        raise spelling.error('is no size that a GPU can have. Give one such as "20GB".')
    return size_mib


def is_auto(spelling: Spelling) -> bool:
    """Read whether the value is "auto"."""
    return spelling.value.lower() == AUTO


def gpu_count(spelling: Spelling) -> Fraction:
    """Read whole GPUs, or a part of one such as "1/4" or "0.25".

    A size and "auto" count as one GPU here, since their part depends on the card.
    """
    if is_auto(spelling) or gpu_memory(spelling):
        return Fraction(1)
    if not re.fullmatch(_DECIMAL_OR_RATIO, spelling.value):
        if re.search("[a-z]", spelling.value, re.IGNORECASE):
            raise spelling.error('is not a whole number. Give one such as 1, a part "1/4", a size "20GB" or "auto".')
        return Fraction(count(spelling))
    # Limiting the denominator turns 0.3333333333333333 back into 1/3.
    gpus = Fraction(spelling.value.replace(" ", "")).limit_denominator(10**6)
    if gpus.denominator > 1 and not Fraction(1, MAX_SHARERS) <= gpus < 1:
        raise spelling.error(f'must be whole GPUs, or a part of one from "1/{MAX_SHARERS}" up.')
    if gpus > MAX_COUNT:
        raise spelling.error(f"is above the limit of {MAX_COUNT:,}. Ask for less.")
    return gpus
