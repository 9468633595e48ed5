"""Holds a job to its part of a GPU, as far as its frameworks or MPS allow."""

from collections.abc import Collection, Iterable, Sequence

from snakemake_gpu_executor.agent import crowding, mps, nvml
from snakemake_gpu_executor.model.gpu_memory import CONTEXT_MB, RESERVED_MB
from snakemake_gpu_executor.model.job import FailureCause
from snakemake_gpu_executor.protocol.messages import RunJob
from snakemake_gpu_executor.schedulers import devices


class SharedGpu:
    def __init__(self, job: RunJob, tokens: Sequence[str], daemon: mps.Daemon | None, say: mps.Say) -> None:
        self._job, self._tokens, self._say = job, tokens, say
        self._client = mps.Client(daemon, say) if daemon and daemon.takes_clients() else None
        if daemon and not self._client:
            say("An MPS daemon takes no clients, after a fault or its own end. Meanwhile jobs start without it.")

    def prepare(self, environ: dict[str, str]) -> None:
        fraction, own_mb = self._job.layout.fraction, self._job.gpu.mb
        if self._job.gpu.is_measured:
            devices.allocate_on_demand(environ)
        if not fraction:
            return
        with nvml.looking_at(self._tokens if own_mb or self._client else ()) as gpus:
            total_mb = gpus[0].total_mb if gpus else None
        if own_mb:
            limit_mb = own_mb + CONTEXT_MB
            usable = own_mb / (total_mb or limit_mb / fraction)
            devices.export(environ, {"SNAKEMAKE_GPU_MEMORY_MB": str(own_mb)})
        else:
            limit_mb = int(fraction * (total_mb - RESERVED_MB)) if total_mb else 0
            usable = 0.9 * fraction  # each process's CUDA context needs some too
        devices.share_memory(environ, fraction, usable)
        if self._job.gpu.limits_torch and not devices.limit_torch(environ, usable) and not self._client:
            self._say(
                f"${devices.OLDER_TORCH_OPTIONS} is set, so PyTorch is not held to its part of a shared GPU. "
                f"From PyTorch 2.10 on, put its options in ${devices.TORCH_OPTIONS} instead."
            )
        if self._client:
            self._client.join(environ, limit_mb)

    def check(self, on_gpu: Collection[int]) -> None:
        if self._client:
            self._client.check(on_gpu, self._job.rule)

    def leave(self) -> None:
        if self._client:
            self._client.leave()

    def crowding(self, last_words: Iterable[str]) -> FailureCause | None:
        """For a job that has failed."""
        if not self._job.layout.fraction:
            return None
        if self._client and self._client.saw_fault():
            return FailureCause.FAULT
        return crowding.read(last_words, is_under_mps=bool(self._client))
