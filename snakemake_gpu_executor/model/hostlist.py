"""The notation for many names, such as `gpu[01-03,7],login`."""

import itertools
import math
import re

from snakemake_gpu_executor.model.errors import GpuError

# The most names that one entry may stand for, so that a typo cannot fill the memory.
MAX_NAMES = 1_000_000

# An entry ends at a comma or a space, unless that is inside brackets.
_ENTRY = re.compile(r"(?:[^,\s\[]|\[[^\][]*\])+")
_BRACKETS = re.compile(r"\[([^\]]*)\]")
_RANGE = re.compile(r"(\d{1,9})(?:-(\d{1,9}))?")


def expand(text: str) -> list[str]:
    """Return the names in order: `a[1-2]b[3,4]` is a1b3, a1b4, a2b3 and a2b4."""
    names: list[str] = []
    for entry in _ENTRY.findall(text):
        # Splitting leaves plain text at even positions, and the insides of brackets at odd ones.
        pieces = _BRACKETS.split(entry)
        choices = [numbers(piece) if index % 2 else [piece] for index, piece in enumerate(pieces)]
        if math.prod(map(len, choices)) > MAX_NAMES:
            raise GpuError(f"{entry!r} names more than {MAX_NAMES:,} nodes. Narrow it.")
        names += map("".join, itertools.product(*choices))
    return names


def numbers(ranges: str) -> list[str]:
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
