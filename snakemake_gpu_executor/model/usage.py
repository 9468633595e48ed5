"""What the jobs of a rule with gpus="auto" have been seen to need, and the request that follows."""

from dataclasses import replace
from typing import Annotated

import msgspec
from msgspec import structs

from snakemake_gpu_executor.model.gpu_memory import CONTEXT_MB
from snakemake_gpu_executor.model.job import FailureCause, Outcome, Result
from snakemake_gpu_executor.model.request import Request
from snakemake_gpu_executor.model.shapes import Shape, round_up

MARGIN = 1.25  # samples miss peaks, and the next job may be larger
STEPS = 16  # for each doubling, so that a slightly higher peak does not reshape every job

Amount = Annotated[int, msgspec.Meta(ge=0, le=10**9)]


class ObservedUsage(msgspec.Struct, frozen=True):
    """It only ever rises."""

    gpu_mb: Amount
    gpu_percent: Amount
    mem_mb: Amount
    cpus: Amount

    def at_least(self, other: "ObservedUsage") -> "ObservedUsage":
        return ObservedUsage(*map(max, structs.astuple(self), structs.astuple(other)))

    def as_request(self, request: Request) -> Request:
        """Sharers split a GPU's default CPUs and memory, so a job that declares none is given what it uses."""
        return replace(
            request,
            gpu_mb=self.gpu_mb,
            max_sharers=min(request.max_sharers, 100 // max(self.gpu_percent, 1)),
            mem_mb=request.mem_mb if request.names_memory else self.mem_mb,
            cpus_per_task=request.cpus_per_task if request.names_cpus else max(self.cpus, 1),
            names_cpus=True,
        )


def after(result: Result, shape: Shape | None, known: ObservedUsage | None) -> ObservedUsage | None:
    """`shape` is None for a job that had the GPU to itself. Only then is the card's utilisation the job's own."""
    usage = result.usage
    if result.outcome is Outcome.SUCCEEDED and usage.get("gpu_processes") and (known or not shape):
        seen = ObservedUsage(
            gpu_mb=round_up(MARGIN * usage["gpu_mem_mb"], STEPS),
            gpu_percent=0 if shape else round(usage.get("gpu_percent_at_work", 100)),
            mem_mb=round_up(MARGIN * usage["mem_mb"], STEPS),
            cpus=round(usage["cpu_seconds"] / max(result.seconds, 1)),
        )
        return seen.at_least(known or seen)
    if not (known and shape and shape.fraction and shape.card_mb):
        return known
    # Twice what was too little.
    lacked = result.crowding
    return known.at_least(
        ObservedUsage(
            gpu_mb=max(int(2 * shape.fraction * shape.card_mb) - CONTEXT_MB, 0) * (lacked is FailureCause.GPU_MEMORY),
            gpu_percent=int(200 * shape.fraction) * (lacked is FailureCause.TIME),
            mem_mb=2 * shape.seat.mem_mb * (lacked is FailureCause.MAIN_MEMORY),
            cpus=0,
        )
    )
