"""The quantities of a request that a job can have too little of, and that a retry may get more of.

Each goes by the name of its field in `Request`. The journal stores these names.
"""

from collections.abc import Mapping
from dataclasses import replace

from snakemake_gpu_executor.model.request import Request
from snakemake_gpu_executor.model.units import format_duration, format_gpu_memory

MAIN_MEMORY = ("mem_mb", "mem_mb_per_cpu", "mem_mb_per_gpu")
RUNTIME = "runtime"  # This is in seconds.
GPU_SIZE = "gpu_mb"  # This is for gpus="20GB".
CARD = "min_card_mb"  # This is the memory of each whole GPU.
NAMES = (*MAIN_MEMORY, RUNTIME, GPU_SIZE, CARD)


def of(request: Request) -> dict[str, int]:
    """Return the quantities that a request declares."""
    return {name: int(value) for name in NAMES if (value := getattr(request, name))}


def applied(request: Request, quantities: Mapping[str, int]) -> Request:
    """Return the request with these quantities. A job that needs a large card needs it whole."""
    changed = replace(request, **quantities)  # type: ignore[arg-type]
    if CARD in quantities and quantities[CARD] != request.min_card_mb:
        return replace(changed, fraction=None, is_auto=False)
    return changed


def memory_name(request: Request) -> str:
    """Return the name of the quantity that decides the job's main memory."""
    if request.mem_mb_per_cpu:
        return "mem_mb_per_cpu"
    return "mem_mb_per_gpu" if request.mem_mb_per_gpu else "mem_mb"


def describe(name: str, amount: int) -> str:
    """Return a text such as "mem_mb=4000" or "a runtime of 2 h"."""
    if name == RUNTIME:
        return f"a runtime of {format_duration(amount)}"
    if name == GPU_SIZE:
        return f"{format_gpu_memory(amount)} of GPU memory"
    if name == CARD:
        return f"a card of at least {format_gpu_memory(amount)}"
    return f"{name}={amount}"
