"""Holds a job to its part of a GPU, and keeps its end from harming its neighbours there."""

from collections.abc import Collection, Iterable, Sequence

from snakemake_gpu_executor.agent import log_evidence, processes, usage
from snakemake_gpu_executor.agent.mps import MpsClient, MpsDaemon, WarnUser
from snakemake_gpu_executor.model.gpu_memory import CONTEXT_MB, RESERVED_MB
from snakemake_gpu_executor.model.results import FailureCause
from snakemake_gpu_executor.model.units import format_gpu_memory
from snakemake_gpu_executor.protocol.messages import Exited, GpuShare, RunJob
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
            warn("An MPS daemon has ended or had a GPU fault. Until it works again, jobs start without MPS.")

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
        with usage.opened_gpus(self._tokens) as gpus:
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

    def disconnect(self, find: processes.Finder) -> None:
        """Call this before processes of the job are killed, so that neighbours under MPS survive it."""
        if self._client:
            self._client.disconnect(find)

    def cause_of_failure(self, log_tails: Iterable[str]) -> FailureCause | None:
        """Return what MPS or the logs show of why the job has failed, or None if they show nothing."""
        if self._client and self._client.saw_fault():
            return FailureCause.GPU_FAULT
        return log_evidence.cause_of_failure(log_tails, is_under_mps=bool(self._client))


def suspicion(end: Exited, share: GpuShare) -> str:
    """Return why a job that has exited with 0 may have another result on a GPU of its own, or "" if nothing says so.

    Programs fall back to the CPU when memory runs out, or fit their batches to what is free, and say nothing.
    """
    if end.logged_gpu_shortage:
        return "its log shows that it ran out of GPU memory and went on"
    if "gpu_total_mb" not in end.usage:  # Nothing could be measured.
        return "NVML could not measure its GPU memory" if share.max_mb else ""
    peak_mb = end.usage.get("gpu_mem_mb", 0)
    if peak_mb < share.min_mb:
        return "it left the GPU unused, unlike its rule's other jobs"
    if share.max_mb and peak_mb > share.max_mb:
        return f"it took {format_gpu_memory(peak_mb)} of GPU memory, far more than its rule's earlier jobs"
    return ""
