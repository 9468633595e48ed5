"""Holds a job to its part of a GPU, and reads from a failed job's log whether it failed for sharing that GPU."""

import re
from collections.abc import Collection, Iterable, Sequence

from snakemake_gpu_executor.agent import monitor
from snakemake_gpu_executor.agent.mps import MpsClient, MpsDaemon, WarnUser
from snakemake_gpu_executor.model.gpu_memory import CONTEXT_MB, RESERVED_MB
from snakemake_gpu_executor.model.results import FailureCause
from snakemake_gpu_executor.protocol.messages import RunJob
from snakemake_gpu_executor.schedulers import devices

# The part of a job's fraction that its framework may allocate. Each process's CUDA context needs memory too.
USABLE_PART_OF_FRACTION = 0.9


class SharedGpu:
    """A job's use of a GPU that it may share. For a job with whole GPUs, nearly nothing is done."""

    def __init__(self, job: RunJob, tokens: Sequence[str], daemon: MpsDaemon | None, warn: WarnUser) -> None:
        self._job = job
        self._tokens = tokens
        self._warn = warn
        self._client: MpsClient | None = None
        if daemon and daemon.takes_clients():
            self._client = MpsClient(daemon, warn)
        elif daemon:
            warn("An MPS daemon takes no clients, after a fault or its own end. Meanwhile jobs start without it.")

    def prepare(self, environ: dict[str, str]) -> None:
        """Add the variables that limit the job's GPU memory."""
        if self._job.gpu.is_measured:
            devices.allocate_on_demand(environ)
        fraction = self._job.layout.fraction
        if not fraction:
            return
        # The frameworks take their limit as a part of the card. MPS takes a size, which includes the CUDA context.
        own_mb = self._job.gpu.mb
        card_mb = self._card_mb() if own_mb or self._client else None
        if own_mb:
            mps_limit_mb = own_mb + CONTEXT_MB
            usable_part = own_mb / (card_mb or mps_limit_mb / fraction)
            devices.export(environ, {"SNAKEMAKE_GPU_MEMORY_MB": str(own_mb)})
        else:
            mps_limit_mb = int(fraction * (card_mb - RESERVED_MB)) if card_mb else 0
            usable_part = USABLE_PART_OF_FRACTION * fraction
        devices.share_memory(environ, fraction, usable_part)
        if self._job.gpu.limits_torch:
            self._limit_torch(environ, usable_part)
        if self._client:
            self._client.add_variables(environ, mps_limit_mb)

    def _card_mb(self) -> int | None:
        with monitor.opened_gpus(self._tokens) as gpus:
            return gpus[0].total_mb if gpus else None

    def _limit_torch(self, environ: dict[str, str], usable_part: float) -> None:
        hidden_by = devices.limit_torch(environ, usable_part)
        if hidden_by and not self._client:
            self._warn(
                f"${hidden_by} is set, so PyTorch is not held to its part of a shared GPU. "
                f"From PyTorch 2.10 on, put its options in ${devices.TORCH_OPTIONS} instead."
            )

    def check_mps(self, pids_on_gpu: Collection[int]) -> None:
        """Warn if the job should run under MPS and does not."""
        if self._client:
            self._client.check_connected(pids_on_gpu, self._job.rule)

    def disconnect(self) -> None:
        """Call this before the job's processes are killed, so that neighbours under MPS survive it."""
        if self._client:
            self._client.disconnect()

    def logged_cause(self, log_tails: Iterable[str]) -> FailureCause | None:
        """Return how sharing the GPU made the job fail, or None if nothing shows that it did."""
        if not self._job.layout.fraction:
            return None
        if self._client and self._client.saw_fault():
            return FailureCause.GPU_FAULT
        return cause_in_log(log_tails, is_under_mps=bool(self._client))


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


def cause_in_log(tails: Iterable[str], is_under_mps: bool) -> FailureCause | None:
    text = "\n".join(tails)
    if is_under_mps and _FATAL.search(text):
        return FailureCause.GPU_FAULT
    if _REFUSED.search(text):
        return FailureCause.GPU_REFUSED
    if _NO_MEMORY.search(text):
        return FailureCause.GPU_MEMORY
    return None
