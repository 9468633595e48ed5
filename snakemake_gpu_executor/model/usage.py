"""What the jobs of a rule with gpus="auto" have been seen to need."""

from typing import Annotated

import msgspec
from msgspec import structs

# Observed memory is multiplied by this, since samples miss peaks and the next job may be larger.
USAGE_MARGIN = 1.25

Amount = Annotated[int, msgspec.Meta(ge=0, le=10**9)]


class ObservedUsage(msgspec.Struct, frozen=True):
    """The most that one job needed, with a margin. The history stores these fields, and `pool/sizing.py` fills them."""

    gpu_mb: Amount
    gpu_percent: Amount  # This is the GPU's utilisation while a job that had it alone was at work.
    mem_mb: Amount
    cpus: Amount

    def at_least(self, other: "ObservedUsage") -> "ObservedUsage":
        return ObservedUsage(*map(max, structs.astuple(self), structs.astuple(other)))
