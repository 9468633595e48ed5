"""Times, memory sizes and names, as people and schedulers write them."""

import math
import re
from datetime import datetime


def clock_seconds(text: str) -> float:
    """Read `M`, `M:S`, `H:M:S`, `D-H`, `D-H:M`, `D-H:M:S` or a word for "no limit"."""
    if text.lower() in ("unlimited", "infinite"):
        return math.inf
    days, dash, clock = text.rpartition("-")
    fields = [int(field) for field in clock.split(":")]
    units = (3600, 60, 1) if dash or len(fields) == 3 else (60, 1)
    counted = zip(fields, units[: len(fields)], strict=True)
    return (int(days) * 86400 if dash else 0) + sum(count * unit for count, unit in counted)


def duration_seconds(text: str) -> float:
    """Read minutes (`90`), a time with a unit (`2h`) or on a clock (`1-12:00:00`)."""
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)\s*(s|sec|m|min|h|d)", text.strip().lower()):
        return float(match[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[match[2][0]]
    return clock_seconds(text.strip())


def megabytes(text: str) -> int:
    """Read a scheduler's size such as `500`, `16G` or `1.5TB`. A bare number is megabytes."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([KMGTP]?)i?B?", text.strip(), re.IGNORECASE)
    if not match:
        raise ValueError(f"{text!r} is not a memory size")
    power: int = "KMGTP".index(match[2].upper() or "M") - 1
    return math.ceil(float(match[1]) * 1024.0**power)


def name_and_count(text: str) -> tuple[str, int]:
    """Read `name`, `name:type:2` or `name:24G`, where the letters are powers of 1024."""
    if match := re.fullmatch(r"(.+):(\d{1,30})(?:([KMGTP])B?)?", text, re.IGNORECASE):
        return match[1], int(match[2]) << 10 * " KMGTP".index((match[3] or " ").upper())
    return text, 1


def format_moment(unix_time: float) -> str:
    return f"{datetime.fromtimestamp(unix_time).astimezone():%a %d %b %H:%M:%S %Z}"


def format_duration(seconds: float) -> str:
    if math.isinf(seconds):
        return "unlimited"
    if seconds < 90:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return " ".join(f"{count} {unit}" for count, unit in ((hours, "h"), (minutes, "min")) if count)


def format_gpu_memory(mb: float) -> str:
    return f"{mb / 1024:.1f} GiB".replace(".0 ", " ")


def plural(count: float, noun: str) -> str:
    return f"{count:g} {noun}" + ("" if count == 1 else "s")


def printable(text: str) -> str:
    """With control characters spelled out, so that a wildcard cannot forge a line or steer a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
