"""Tells a job's own output from the lines that its Snakemake prints around it, in the same log.

The *banner* is all that Snakemake prints before the job's command starts. It ends with the job's resources.
The *report* is what Snakemake prints after the command has failed.
"""

import re
from typing import IO

# A banner is looked for in so many bytes. It lists the job's inputs, of which there may be thousands.
MAX_BANNER_BYTES = 1 << 20
# A report is looked for in so many bytes. It quotes the command twice.
MAX_REPORT_BYTES = 1 << 16

# Matches the end of a banner. Some releases of Snakemake add an empty line.
_BANNER_END = r"\n    resources: .*\n\n?"

# Matches the start of a report. One that names another exception than a command's exit code is the job's own error.
_REPORT_START = re.compile(
    r"^(?:RuleException:\nCalledProcessError|(?:\[.{0,40}\]\n)?Error in (?:rule|group) |Shutting down, this might)",
    re.MULTILINE,
)

# Matches the end of the exception with which a report may begin.
_COMMAND_FAILED = re.compile(rb"(?:returned non-zero exit status \d+|died with <Signals\S+ \d+>)\.\n$")


def banner_length(log: IO[bytes]) -> int | None:
    """Return the bytes that the log's banner takes, or None if it has none yet."""
    log.seek(0)
    end = re.search(_BANNER_END.encode(), log.read(MAX_BANNER_BYTES))
    return end.end() if end else None


def length_without_report(log: IO[bytes], size: int, rule: str) -> int:
    """Return where the last report on this rule begins, or else the size. A job may print such reports itself."""
    start = max(size - MAX_REPORT_BYTES, 0)
    log.seek(start)
    tail = log.read(size - start)
    errors = list(re.finditer(rb"^\[.{0,40}\]\nError in rule %s:$" % re.escape(rule.encode()), tail, re.MULTILINE))
    if not errors:
        return size
    before = tail[: errors[-1].start()]
    exception_at = before.rfind(b"RuleException:\nCalledProcessError")
    return start + (exception_at if exception_at >= 0 and _COMMAND_FAILED.search(before[-200:]) else len(before))


def own_output(tail: str) -> str:
    """Return the end of a log without any part of its banner or its report."""
    before_report = _REPORT_START.split(tail, maxsplit=1)[0]
    return re.split(_BANNER_END, before_report)[-1].strip("\n")
