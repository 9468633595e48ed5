"""How much memory a site's GPUs have. Amounts are in MiB, as NVML counts."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from snakemake_gpu_executor.model.cluster import NodeType, is_slice
from snakemake_gpu_executor.model.request import SubmitOptions

CONTEXT_MB = 768  # of each job; on an H200, CUDA takes 514 and cuBLAS 200 more
RESERVED_MB = 1024  # of each GPU; on an H200, the driver takes 616 and an MPS server 66

# The gigabytes with which each model is sold.
_MODELS = {
    "k80": (12,), "p40": (24,), "p100": (12, 16), "v100": (16, 32), "t4": (16,), "l4": (24,), "l40": (48,),
    "a10": (24,), "a30": (24,), "a40": (48,), "a100": (40, 80), "a800": (40, 80),
    "h100": (80, 94, 96), "h200": (141,), "gh200": (96, 144), "b200": (180, 192),
    "a4000": (16,), "a5000": (24,), "a6000": (48,), "rtx6000": (24, 48, 96), "rtx8000": (48,),
    "1080ti": (11,), "2080ti": (11,), "3090": (24,), "4090": (24,), "5090": (32,),
    "mi100": (32,), "mi210": (64,), "mi250": (64,), "mi300x": (192,),
}  # fmt: skip
_MODEL = re.compile(f"({'|'.join('[ _-]?'.join(name) for name in _MODELS)})(?![0-9])(?:.*?([0-9]+))?")


class Card(NamedTuple):
    """What is known of some GPUs' memory."""

    usable: float  # that each surely has for jobs
    most: float = math.inf  # that one may have


Nodes = dict[Card, frozenset[str]]
UNKNOWABLE = Card(0)
UNSEEN = Card(math.inf)  # it bounds nothing, since its agent will speak before any job starts there


def by_name(model: str) -> Card | None:
    """Makers count loosely: "24 GB" is between 24 billion bytes and 24 GiB."""
    name = model.lower()
    if stated := re.findall(r"(?<![0-9])([1-9][0-9]{0,2}) ?" + ("g" if is_slice(name) else "gi?b"), name):
        sizes: tuple[int, ...] = (int(stated[-1]),)
    elif (known := _MODEL.search(name)) and not is_slice(name):
        sizes = _MODELS[re.sub("[ _-]", "", known[1])]
        sizes = tuple(size for size in sizes if str(size) == known[2]) or sizes
    else:
        return None
    return Card((min(sizes) * 10**9 >> 20) - RESERVED_MB, max(sizes) << 10)


def place(options: SubmitOptions, node: str) -> str:
    """A node may have several models, and two clusters a node of one name."""
    return f"{options.cluster or ''}/{node}/{(options.gpu_model or '').lower()}"


def hidden_places(options: SubmitOptions, partition: str | None) -> tuple[str, str]:
    """These stand for the smallest and the largest card of a site that does not list its nodes."""
    asked = f"{options.partition or partition or ''} {options.constraint or ''}"
    return place(options, f"least {asked}"), place(options, f"most {asked}")


@dataclass(frozen=True, eq=False)
class Cards:
    given: int | None = None  # as usable, by the user
    seen: Mapping[str, int] = field(default_factory=dict)  # by place; 0 where an agent could not tell

    @functools.lru_cache(maxsize=1024)  # noqa: B019
    def of(self, node_type: NodeType, model: str, options: SubmitOptions, partition: str | None) -> Nodes:
        """A node that no agent has seen is taken to be like the others of its kind."""
        if self.given:
            return {Card(self.given, self.given): node_type.names}
        typed = SubmitOptions(cluster=options.cluster, gpu_model=model)
        # On a node of one model, what was seen without asking for any was that.
        askings = [typed, SubmitOptions(cluster=options.cluster)] if len(node_type.gpus) == 1 else [typed]
        seen = {
            node: self.seen[key]
            for node in node_type.names
            for asked in askings
            if (key := place(asked, node)) in self.seen
        }
        hidden = [self.seen[key] for key in hidden_places(options, partition) if key in self.seen]
        if told := [total for total in (*seen.values(), *hidden) if total]:
            alike = Card(min(told) - RESERVED_MB, max(told))
        else:
            alike = by_name(model) or (UNKNOWABLE if seen or hidden else UNSEEN)
        nodes = defaultdict(list)
        for node in node_type.names:
            nodes[Card(total - RESERVED_MB, total) if (total := seen.get(node)) else alike].append(node)
        return {card: frozenset(names) for card, names in nodes.items()}


NO_CARDS = Cards()
