"""Reads from the end of a failed job's log whether it failed for sharing its GPU. Exit codes do not say."""

import re
from collections.abc import Iterable

from snakemake_gpu_executor.model.results import FailureCause

_GPU = r"(?:cuda|cupy|gpu|\bhip|device)"
_OUT_OF = r"out.?of.?memory"
# These are the out-of-memory errors of CUDA, ROCm, PyTorch, CuPy, JAX and TensorFlow.
_NO_MEMORY = re.compile(
    rf"{_GPU}.{{0,80}}{_OUT_OF}|{_OUT_OF}.{{0,80}}{_GPU}|torch\.OutOfMemoryError|cudaErrorMemoryAllocation"
    r"|(?:RESOURCE_EXHAUSTED|ResourceExhaustedError).{0,200}(?:memory|OOM)|OOM when allocating"
    r"|CU\w+_ALLOC_FAILED|cudaMalloc.{0,40}failed|Failed to allocate memory for requested buffer",
    re.IGNORECASE,
)
# These come from a GPU that admits one process, and from an MPS server that takes no more.
_REFUSED = re.compile(
    r"devices?(?:\(s\))? (?:is/are|are) busy or unavailable|cudaErrorDevicesUnavailable|CUDA_ERROR_DEVICE_UNAVAILABLE"
    r"|cudaErrorMps|CUDA_ERROR_MPS|error(?: \d+)?:.{0,80}\bMPS (?:client|server)",
    re.IGNORECASE,
)
# Under MPS every client gets these, whichever of them was at fault.
_FATAL = re.compile(
    r"illegal (?:memory access|instruction)|CUDA_ERROR_ILLEGAL|misaligned address|unspecified launch failure",
    re.IGNORECASE,
)


def cause_in(tails: Iterable[str], is_under_mps: bool) -> FailureCause | None:
    text = "\n".join(tails)
    if is_under_mps and _FATAL.search(text):
        return FailureCause.GPU_FAULT
    if _REFUSED.search(text):
        return FailureCause.GPU_REFUSED
    if _NO_MEMORY.search(text):
        return FailureCause.GPU_MEMORY
    return None
