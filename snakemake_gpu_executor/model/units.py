"""Times, memory sizes and names, as people and schedulers write them."""

import itertools
import math
import re
from datetime import datetime

from snakemake_gpu_executor.model.errors import GpuError

_SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": 86400}

# Each letter stands for 1024 times the one before it.
_SIZE_LETTERS = "KMGTP"


def clock_seconds(text: str) -> float:
    """Read `M`, `M:S`, `H:M:S`, `D-H`, `D-H:M`, `D-H:M:S` or a word for "no limit".

    Anything else raises ValueError.
    """
    if text.lower() in ("unlimited", "infinite"):
        return math.inf
    days, dash, clock = text.rpartition("-")
    counts = [int(count) for count in clock.split(":")]
    starts_with_hours = bool(dash) or len(counts) == 3
    units = (3600, 60, 1) if starts_with_hours else (60, 1)
    seconds = sum(count * unit for count, unit in zip(counts, units[: len(counts)], strict=True))
    if dash:
        seconds += int(days) * 86400
    return seconds


def duration_seconds(text: str) -> float:
    """Read minutes (`90`), a time with a unit (`2h`) or a clock time (`1-12:00:00`)."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(s|sec|m|min|h|d)", text.strip().lower())
    if not match:
        return clock_seconds(text.strip())
    number, unit = match.groups()
    return float(number) * _SECONDS_IN[unit[0]]


def megabytes(text: str) -> int:
    """Read a scheduler's size such as `500`, `16G` or `1.5TB`. A bare number is megabytes."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([KMGTP]?)i?B?", text.strip(), re.IGNORECASE)
    if not match:
        raise ValueError(f"{text!r} is not a memory size")
    number, letter = match.groups()
    power = _SIZE_LETTERS.index(letter.upper() or "M") - _SIZE_LETTERS.index("M")
    return math.ceil(float(number) * 1024.0**power)


def name_and_count(text: str) -> tuple[str, int]:
    """Read a generic resource: `name`, `name:type:2` or `name:24G`, where the letters are powers of 1024."""
    match = re.fullmatch(r"(.+):(\d{1,30})(?:([KMGTP])B?)?", text, re.IGNORECASE)
    if not match:
        return text, 1
    name, number, letter = match.groups()
    power = _SIZE_LETTERS.index(letter.upper()) + 1 if letter else 0
    return name, int(number) * 1024**power


def format_moment(unix_time: float) -> str:
    """Return a text such as "Mon 05 Jan 14:30:00 CET", in the local time zone."""
    return f"{datetime.fromtimestamp(unix_time).astimezone():%a %d %b %H:%M:%S %Z}"


def format_duration(seconds: float) -> str:
    """Return a text such as "45 s", "2 h" or "1 h 30 min"."""
    if math.isinf(seconds):
        return "unlimited"
    if seconds < 90:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    parts = []
    if hours:
        parts.append(f"{hours} h")
    if minutes:
        parts.append(f"{minutes} min")
    return " ".join(parts)


def format_gpu_memory(mb: float) -> str:
    """Return a text such as "80 GiB" or "22.5 GiB"."""
    return f"{mb / 1024:.1f}".removesuffix(".0") + " GiB"


def plural(count: float, noun: str) -> str:
    """Return a text such as "1 GPU" or "2 GPUs"."""
    ending = "" if count == 1 else "s"
    return f"{count:g} {noun}{ending}"


def printable(text: str) -> str:
    """Spell out control characters, so that a wildcard cannot forge a line or steer a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


# The most names that one entry may stand for, so that a typo cannot fill the memory.
MAX_NAMES = 1_000_000

# An entry ends at a comma or a space, unless that is inside brackets.
_ENTRY = re.compile(r"(?:[^,\s\[]|\[[^\][]*\])+")
_BRACKETS = re.compile(r"\[([^\]]*)\]")
_RANGE = re.compile(r"(\d{1,9})(?:-(\d{1,9}))?")


def expand_hostlist(text: str) -> list[str]:
    """Return the names in order: `a[1-2]b[3,4]` is a1b3, a1b4, a2b3 and a2b4."""
    names: list[str] = []
    for entry in _ENTRY.findall(text):
        # Splitting leaves plain text at even positions, and the insides of brackets at odd ones.
        pieces = _BRACKETS.split(entry)
        choices = [expand_ranges(piece) if index % 2 else [piece] for index, piece in enumerate(pieces)]
        if math.prod(map(len, choices)) > MAX_NAMES:
            raise GpuError(f"{entry!r} names more than {MAX_NAMES:,} nodes. Narrow it.")
        names += map("".join, itertools.product(*choices))
    return names


def expand_ranges(ranges: str) -> list[str]:
    """Expand `01-03,7`, keeping leading zeros."""
    unusable = f"[{ranges}] is not a usable range of nodes. Write it as in gpu[01-03,7]."
    found = []
    for item in filter(None, ranges.split(",")):
        match = _RANGE.fullmatch(item)
        if not match:
            raise GpuError(unusable)
        first = int(match[1])
        last = int(match[2] or match[1])
        if last - first > MAX_NAMES:
            raise GpuError(unusable)
        digits = len(match[1])
        found += [str(number).zfill(digits) for number in range(first, last + 1)]
    return found
