"""Planners to compare ours with: the simplest one, and ours without one of its mechanisms."""

import contextlib
import math
from unittest import mock

from benchmarks import simplest
from benchmarks.simulator import Packed
from snakemake_gpu_executor.model.allocation import Allocation, Balance
from snakemake_gpu_executor.planner import cost, placement, plan, requests
from snakemake_gpu_executor.planner.proposals import Proposal
from snakemake_gpu_executor.store.history import History

# Each name has the object to change, its attribute, and what takes that one's place.
_CHANGES = {
    "simplest": (plan, "decide", simplest.decide),
    "no-reuse": (placement, "would_take", lambda *_: False),
    "no-price-check": (cost, "is_worth_reusing", lambda *_: True),
    "no-asking-ahead": (cost, "lead", lambda *_: 0.0),
    "no-holding": (cost, "longest_hold", lambda *_: 0.0),
    "no-width": (requests, "planned_width", lambda *_: 1),
    "no-balance": (Allocation, "balance", lambda *_: Balance()),
    "no-headroom": (Proposal, "with_headroom", lambda proposal, *_: proposal),
    "no-keeping-free": (placement, "kept_free_for", lambda *_: ()),
    "no-fewer-nodes": (requests, "enough_width", lambda *_: math.inf),
    "no-input-sizes": (Packed, "knows_input_sizes", False),
    "no-history": (History, "of_job", lambda *_: None),
}
NAMES = ["ours", *_CHANGES]


def in_place(name: str) -> contextlib.AbstractContextManager:
    """Return a context in which the pool uses this planner."""
    return contextlib.nullcontext() if name == "ours" else mock.patch.object(*_CHANGES[name])
