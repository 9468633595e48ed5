"""Reads from the end of a job's logs what made it fail.

Only the error that a program died of counts. One that it handled and went on from proves nothing.
"""

import re
from collections.abc import Iterable

from snakemake_gpu_executor.model.results import FailureCause

# Of a line, only so many characters are searched, since a log may hold a megabyte without a line end.
MAX_LINE_LENGTH = 2000
# An error without a traceback counts only among so many of the last lines. Programs add hints after their errors.
MAX_LINES_FROM_END = 8
# The message of an exception has at most so many lines. TensorFlow's are the longest.
MAX_LINES_OF_MESSAGE = 20

# A name such as gpu03 is a host's.
_GPU = r"(?:cuda|cupy|gpu(?![\w-]{0,20}\d)|\bhip|device)"
_OUT_OF = r"out.?of.?memory"

# The first pattern that matches an error gives its cause.
_PATTERNS = {
    FailureCause.HARDWARE: (
        r"uncorrectable (?:ECC|NVLink) error|(?:ECC|NVLINK)_?UNCORRECTABLE|fallen off the bus|GPU is lost"
    ),
    # Under MPS every client gets these, whichever of them was at fault.
    FailureCause.GPU_FAULT: (
        r"illegal (?:memory access|instruction)|CUDA_ERROR_ILLEGAL|misaligned address|unspecified launch failure"
        r"|cudaErrorMps|CUDA_ERROR_MPS|error(?: \d+)?:.{0,80}\bMPS (?:client|server)"
    ),
    # A GPU in exclusive mode admits one process.
    FailureCause.GPU_REFUSED: (
        r"devices?(?:\(s\))? (?:is/are|are) busy or unavailable"
        r"|cudaErrorDevicesUnavailable|CUDA_ERROR_DEVICE_UNAVAILABLE"
    ),
    # These are the errors of CUDA, ROCm, PyTorch, CuPy, JAX and TensorFlow.
    FailureCause.GPU_MEMORY: (
        rf"{_GPU}.{{0,80}}{_OUT_OF}|{_OUT_OF}.{{0,80}}{_GPU}|torch\.OutOfMemoryError|cudaErrorMemoryAllocation"
        r"|(?:RESOURCE_EXHAUSTED|ResourceExhaustedError).{0,200}(?:memory|OOM)|OOM when allocating"
        r"|CU\w{1,20}_ALLOC_FAILED|cudaMalloc.{0,40}failed|Failed to allocate memory for requested buffer"
    ),
    # These are the errors of Python, NumPy, C++, Java and R.
    FailureCause.MAIN_MEMORY: (
        r"(?:\b|Array)MemoryError\b|std::bad_alloc|java\.lang\.OutOfMemoryError|cannot allocate vector of size"
        r"|DefaultCPUAllocator: can.t allocate"
    ),
}
_CAUSES = {cause: re.compile(pattern, re.IGNORECASE) for cause, pattern in _PATTERNS.items()}

# Snakemake's report of a failed command quotes that command, which is no evidence of what happened.
_SNAKEMAKES_REPORT = re.compile(
    r"^(?:RuleException:\nCalledProcessError|(?:\[.{0,40}\]\n)?Error in (?:rule|group) )", re.M
)
# Launchers put the task's number before each line.
_TASK_PREFIX = re.compile(r"^(?:\[rank\d+\]|\d+): ?")
# Shells, launchers and loggers print these lines about a program, mostly when it has already died.
_NOT_OWN = re.compile(
    r"^(?:snakemake-gpu launch|wandb|Shell command):|torch[./]distributed[./]elastic|^\[W\d* .{0,40}\.cpp:"
    r"|^\w+: (?:error: [\w.-]+: tasks? \d|.{0,40}StepId=)|\bAborted\b|\(core dumped\)"
)

_TRACEBACK = re.compile(r"^(?:Traceback \(most recent call last\)|RuleException:|Exception in thread )")
_EXCEPTION = re.compile(r"^(?:[\w.]{0,200}(?:Error|Exception)\b|(?i:fatal|error)\b)")
# These exceptions only say that another process has failed, whose own error comes before them.
_PASSED_ON = re.compile(r"^[\w.]{0,200}(?:CalledProcessError|ChildFailedError)\b")
_DIRECT_CAUSE = "The above exception was the direct cause"
# Python prints a traceback after these words for a destructor that fails as the program exits.
_IGNORED = "Exception ignored "
# The frameworks add such lines to the messages of their errors.
_HINT = re.compile(r"CUDA|TORCH_|JAX|XLA|^(?:For|See|Search|Hint|Set|If) |^\W+$|^The above exception", re.IGNORECASE)
_HANDLED = re.compile(r"retry|trying again|fall(?:ing)? ?back|skipping|\bwarn|\bcaught\b", re.IGNORECASE)


def cause_of_failure(log_tails: Iterable[str], is_under_mps: bool) -> FailureCause | None:
    """Return the cause that the logs of a failed job show, or None if the error was the job's own or is unknown."""
    causes = [_cause_of(error, is_under_mps) for error in map(_fatal_error, log_tails) if error]
    return causes[0] if causes and all(causes) else None


def mentions_lack_of_gpu_memory(log_tails: Iterable[str]) -> bool:
    """Return whether a job has run out of GPU memory at any time, even if it went on."""
    pattern = _CAUSES[FailureCause.GPU_MEMORY]
    return any(pattern.search(line) for tail in log_tails for line in _own_lines(tail))


def _cause_of(error: str, is_under_mps: bool) -> FailureCause | None:
    for cause, pattern in _CAUSES.items():
        if pattern.search(error) and (is_under_mps or cause is not FailureCause.GPU_FAULT):
            return cause
    return None


def _own_lines(log_tail: str) -> list[str]:
    """Return the lines that the job's programs have printed, without blank ones."""
    text = _SNAKEMAKES_REPORT.split(log_tail, maxsplit=1)[0]
    # Snakemake's description of the job, which may quote its command too, ends with the resources.
    text = text.rpartition("\n    resources: ")[2]
    lines = (_TASK_PREFIX.sub("", line[:MAX_LINE_LENGTH]) for line in text.splitlines())
    return [line for line in lines if line.strip() and not _NOT_OWN.search(line)]


def _fatal_error(log_tail: str) -> str:
    """Return the text of the error that ended the program, or "" if the log shows none."""
    lines = _own_lines(log_tail)
    if uncaught := _uncaught_exception(lines):
        return uncaught
    last_lines = lines[-MAX_LINES_FROM_END:]
    if last_lines and _cause_of(last_lines[-1], is_under_mps=True):
        start = len(last_lines) - 1
    else:
        start = max(
            (index for index, line in enumerate(last_lines) if _EXCEPTION.search(line)), default=len(last_lines)
        )
    error = "\n".join(last_lines[start:])
    follows_traceback = 0 < start < len(last_lines) and last_lines[start - 1].startswith("  ")
    if _HANDLED.search(error) or (follows_traceback and _went_on(last_lines[start:])):
        return ""
    return error


def _uncaught_exception(lines: list[str]) -> str:
    """Return the exception of the last traceback, with those that it names as its cause. Quoted code is left out."""
    error: list[str] = []
    end = len(lines)
    for start in reversed([index for index, line in enumerate(lines) if _TRACEBACK.search(line)]):
        is_java = lines[start].startswith("Exception in thread ")
        message = [line for line in lines[start + (not is_java) : end] if not line.startswith(("  ", "\t"))]
        is_ignored = start > 0 and lines[start - 1].startswith(_IGNORED)
        end = start - 1 if is_ignored else start
        if is_ignored or not message or _PASSED_ON.search(message[0]):
            continue
        if not error and _went_on(message):
            return ""
        error += message
        if not (start and lines[start - 1].startswith(_DIRECT_CAUSE)):
            break
    return "\n".join(error)


def _went_on(message: list[str]) -> bool:
    """Return whether the lines from an exception on show that the program had only logged it."""
    first_line, *later_lines = message
    unexplained = [line for line in later_lines if not _cause_of(line, is_under_mps=True)]
    if _cause_of(first_line, is_under_mps=True):
        return not all(_HINT.search(line) for line in unexplained) or any(map(_HANDLED.search, later_lines[:1]))
    return len(later_lines) > MAX_LINES_OF_MESSAGE or any(map(_EXCEPTION.search, unexplained))
