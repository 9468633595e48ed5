"""How much memory a site's GPUs have. Amounts are in MiB, as NVML counts.

The figure comes from the first of these that knows it: --gpu-device-memory, what an
agent has measured in this run or an earlier one, and the model's name.
"""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from snakemake_gpu_executor.model.cluster import NodeType, is_slice
from snakemake_gpu_executor.model.request import SubmitOptions

# What each job needs beyond its own data. On an H200, CUDA takes 514 and cuBLAS 200 more.
CONTEXT_MB = 768

# What jobs cannot use of each GPU. On an H200, the driver takes 616 and an MPS server 66.
RESERVED_MB = 1024

# A card is a smaller variant of its model if it has at most this part of the memory of the largest.
SMALLER_VARIANT = 0.9

# A job is refused for the cards of unseen nodes only once this run has measured so many nodes of their type.
MIN_NODES_TO_REFUSE = 3

# The gigabytes with which each model is sold.
_MODELS = {
    "k80": (12,), "p40": (24,), "p100": (12, 16), "v100": (16, 32), "t4": (16,), "l4": (24,), "l40": (48,),
    "a10": (24,), "a30": (24,), "a40": (48,), "a100": (40, 80), "a800": (40, 80),
    "h100": (80, 94, 96), "h200": (141,), "gh200": (96, 144), "b200": (180, 192),
    "a4000": (16,), "a5000": (24,), "a6000": (48,), "rtx6000": (24, 48, 96), "rtx8000": (48,),
    "1080ti": (11,), "2080ti": (11,), "3090": (24,), "4090": (24,), "5090": (32,),
    "mi100": (32,), "mi210": (64,), "mi250": (64,), "mi300x": (192,),
}  # fmt: skip

_SEPARATOR = "[ _-]"
_ANY_MODEL = "|".join(f"{_SEPARATOR}?".join(name) for name in _MODELS)
# The last letter of one word and the next word are no model: "nvidia_5000" is not an A5000.
_NO_END_OF_WORD = f"(?!(?<=[a-z])[a-z]{_SEPARATOR})"
# Matches a known model, with separators anywhere in it, and the next number, as in "a100_80".
_MODEL = re.compile(f"{_NO_END_OF_WORD}({_ANY_MODEL})(?![0-9])(?:.*?([0-9]+))?")

# The gigabytes of the RTX cards of the Ada generation, whose names have the word "ada" before or after the number.
_ADA_MODELS = {"2000": 16, "4000": 20, "4500": 24, "5000": 32, "6000": 48}
_ADA = re.compile(f"(?<![a-z])ada(?:{_SEPARATOR}?rtx)?{_SEPARATOR}?([0-9]+)|([0-9]+){_SEPARATOR}?ada(?![a-z])")


class Card(NamedTuple):
    """The bounds that are known for the memory of some GPUs."""

    usable: float  # Each of the GPUs has at least this much for jobs.
    most: float = math.inf  # None of the GPUs has more than this in total.


# The names of nodes, grouped by what is known of their GPUs.
NodesByCard = dict[Card, frozenset[str]]

# An agent has run there and could not tell, so jobs get whole GPUs.
UNKNOWABLE = Card(0)

# No agent has run there. This bounds nothing, since an agent reports before any job starts.
UNSEEN = Card(math.inf)


def by_name(model: str) -> Card | None:
    """Return what a model's name tells of its memory, or None if it tells nothing."""
    gigabytes = _gigabytes_by_name(model.lower())
    if not gigabytes:
        return None
    # Makers count loosely: "24 GB" is between 24 billion bytes and 24 GiB.
    min_mb = min(gigabytes) * 10**9 // 2**20
    max_mb = max(gigabytes) * 1024
    return Card(min_mb - RESERVED_MB, max_mb)


def size_by_name(model: str) -> int | None:
    """Return a model's memory, if it comes in only one size."""
    gigabytes = _gigabytes_by_name(model.lower())
    return gigabytes[0] * 1024 if len(gigabytes) == 1 else None


def family(model: str) -> str | None:
    """Return the known model in a site's name for it, as "a100" in "NVIDIA_A100-SXM4", or None."""
    if ada := _ADA.search(model.lower()):
        return f"{ada[1] or ada[2]}ada"
    known = _MODEL.search(model.lower())
    return re.sub(_SEPARATOR, "", known[1]) if known else None


def _gigabytes_by_name(name: str) -> tuple[int, ...]:
    """Return the sizes in which a GPU of this name may come."""
    if is_slice(name):
        return _gigabytes_of_slice(name)
    known = _MODEL.search(name)
    model = re.sub(_SEPARATOR, "", known[1]) if known else None
    stated = re.findall(r"(?<![0-9])([1-9][0-9]{0,2}) ?gi?b", name)
    # The size in a name such as gh200_480gb is that of the CPU's memory.
    if stated and model != "gh200":
        return (int(stated[-1]),)
    if ada := _ADA.search(name):
        size = _ADA_MODELS.get(ada[1] or ada[2])
        if size:
            return (size,)
    if not known or not model:
        return ()
    sizes = _MODELS[model]
    named_sizes = tuple(size for size in sizes if str(size) == known[2])
    return named_sizes or sizes


def _gigabytes_of_slice(name: str) -> tuple[int, ...]:
    """Return the last number with a "g", as in 3g.20gb or 1g.5g. The one in a100_3g counts parts, and is no size."""
    stated = re.findall(r"(?<![0-9])([1-9][0-9]{0,2}) ?g", name)
    ends_with_parts = re.search(r"(?<![0-9])(?<![0-9]g[._-])(?<![0-9]g)[1-7]g$", name)
    return (int(stated[-1]),) if stated and not ends_with_parts else ()


def place(options: SubmitOptions, node: str) -> str:
    """Return the key under which a node's measured GPU memory is stored.

    A node may have several models, and two clusters may have a node of the same name.
    """
    return f"{options.cluster or ''}/{node}/{(options.gpu_model or '').lower()}"


def hidden_places(options: SubmitOptions, partition: str | None) -> tuple[str, str]:
    """Return the keys for the smallest and the largest card of a site that does not list its nodes."""
    asked = f"{options.partition or partition or ''} {options.constraint or ''}"
    return place(options, f"least {asked}"), place(options, f"most {asked}")


@dataclass(frozen=True, eq=False)
class Cards:
    """All that is known of a site's GPU memory. News makes a new object, so answers can be cached."""

    # The value of --gpu-device-memory, which counts as usable on every card.
    given: int | None = None
    # The measured total for each `place`, or 0 where an agent could not tell.
    seen: Mapping[str, int] = field(default_factory=dict)
    # These places of `seen` are only known from earlier runs, and their cards may have been replaced since.
    remembered: frozenset[str] = frozenset()
    # So many nodes of a type must have been seen before the others are taken to be like them.
    min_nodes_seen: int = 1

    @property
    def measured(self) -> dict[str, int]:
        """What the agents of this run have reported."""
        return {key: total for key, total in self.seen.items() if key not in self.remembered}

    def with_measured(self, measured: Mapping[str, int]) -> "Cards":
        """Take in what agents have reported. One that could not tell leaves a remembered size standing."""
        news = {key: total for key, total in measured.items() if total or key not in self.remembered}
        return replace(self, seen={**self.seen, **news}, remembered=self.remembered - news.keys())

    @functools.cached_property
    def certain(self) -> "Cards":
        """What is sure enough to refuse a job for."""
        return replace(self, seen=self.measured, remembered=frozenset(), min_nodes_seen=MIN_NODES_TO_REFUSE)

    @functools.lru_cache(maxsize=1024)  # noqa: B019
    def of(self, node_type: NodeType, model: str, options: SubmitOptions, partition: str | None) -> NodesByCard:
        """Group the nodes of one type by the memory of their GPUs of one model.

        A node that no agent has seen is taken to be like the others of its type.
        """
        if self.given:
            return {Card(self.given, self.given): node_type.names}
        seen = self._seen_by_node(node_type, model, options.cluster)
        hidden = [self.seen[key] for key in hidden_places(options, partition) if key in self.seen]
        alike = list(seen.values()) if len(seen) >= self.min_nodes_seen else []
        assumed = _assumed_card(model, [*alike, *hidden])
        nodes = defaultdict(list)
        for node in node_type.names:
            total = seen.get(node)
            card = Card(total - RESERVED_MB, total) if total else assumed
            nodes[card].append(node)
        return {card: frozenset(names) for card, names in nodes.items()}

    def _seen_by_node(self, node_type: NodeType, model: str, cluster: str | None) -> dict[str, int]:
        ways_to_ask = [SubmitOptions(cluster=cluster, gpu_model=model)]
        if len(node_type.gpus) == 1:
            # On a node with one model, an allocation that named none got that model.
            ways_to_ask.append(SubmitOptions(cluster=cluster))
        seen = {}
        for node in node_type.names:
            for options in ways_to_ask:
                key = place(options, node)
                if key in self.seen:
                    seen[node] = self.seen[key]
        return seen


def _assumed_card(model: str, reported: list[int]) -> Card:
    """Return the bounds for an unmeasured node, given what agents reported for nodes like it."""
    totals = [total for total in reported if total]
    if totals:
        return Card(min(totals) - RESERVED_MB, max(totals))
    if card := by_name(model):
        return card
    return UNKNOWABLE if reported else UNSEEN


NO_CARDS = Cards()


# Observed memory is multiplied by this, since samples miss peaks and the next job may be larger.
USAGE_MARGIN = 1.25
