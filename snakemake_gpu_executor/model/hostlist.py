"""The notation for many names, such as `gpu[01-03,7],login`."""

import itertools
import math
import re

from snakemake_gpu_executor.model.errors import GpuError

MAX_NAMES = 1_000_000


def expand(text: str) -> list[str]:
    names: list[str] = []
    for entry in re.findall(r"(?:[^,\s\[]|\[[^\][]*\])+", text):
        pieces = re.split(r"\[([^\]]*)\]", entry)
        choices = [numbers(piece) if index % 2 else [piece] for index, piece in enumerate(pieces)]
        if math.prod(map(len, choices)) > MAX_NAMES:
            raise GpuError(f"{entry!r} names more than {MAX_NAMES:,} nodes. Narrow it.")
        names += map("".join, itertools.product(*choices))
    return names


def numbers(ranges: str) -> list[str]:
    """Expand `01-03,7`, keeping leading zeros."""
    found = []
    for item in filter(None, ranges.split(",")):
        match = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", item)
        if not match or int(match[2] or match[1]) - int(match[1]) > MAX_NAMES:
            raise GpuError(f"[{ranges}] is not a usable range of nodes. Write it as in gpu[01-03,7].")
        found += [str(n).zfill(len(match[1])) for n in range(int(match[1]), int(match[2] or match[1]) + 1)]
    return found
