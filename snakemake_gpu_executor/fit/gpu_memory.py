"""Turns a request for GPU memory into the cards that are large enough, and a part of the smallest."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

from snakemake_gpu_executor.model.cluster import NodeType
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.gpu_memory import CONTEXT_MB, Cards, Nodes
from snakemake_gpu_executor.model.request import MAX_SHARERS, Request, SubmitOptions
from snakemake_gpu_executor.model.units import format_gpu_memory

PART_STEPS = 128  # so that sizes which follow from the input make few kinds of job

Offered = dict[tuple[NodeType, str], Nodes]  # for each kind of node and model


class NoCard(GpuError):
    """No GPU is large enough."""

    def __init__(self, wanted_mb: int, largest_mb: float, model: str, cards: Cards) -> None:
        self.largest_mb = largest_mb
        source = "by --gpu-device-memory" if cards.given else f"({model})" if model else ""
        others = "" if cards.given else ", name other nodes, or if that figure is wrong, set --gpu-device-memory"
        largest = f"the largest GPU to be had has {format_gpu_memory(largest_mb)} {source}".strip()
        wanted = format_gpu_memory(wanted_mb)
        super().__init__(f"gpus asks for {wanted} of GPU memory, but {largest}. Ask for less{others}.")


def cards_of(node_types: Sequence[NodeType], options: SubmitOptions, partition: str | None, cards: Cards) -> Offered:
    return {
        (node_type, model): cards.of(node_type, model, options, partition)
        for node_type in node_types
        for model, _ in node_type.gpus
        if (options.gpu_model or model).lower() == model.lower()
    }


def on_cards(
    request: Request, node_types: Sequence[NodeType], partition: str | None, cards: Cards
) -> tuple[Request, int]:
    """The request with its nodes and its part, and the usable memory of which that is a part."""
    assert request.gpu_mb
    offered = cards_of(node_types, request.options, partition, cards)
    if not request.is_auto:  # which runs wherever a whole GPU would
        request, offered = _large_enough(request, request.gpu_mb, offered, cards)
    usable = min(card.usable for nodes in offered.values() for card in nodes)
    if not 0 < usable < math.inf:
        return request, 0
    return replace(request, fraction=_part(request, int(usable)) if request.max_sharers else None), int(usable)


def _large_enough(request: Request, wanted_mb: int, offered: Offered, cards: Cards) -> tuple[Request, Offered]:
    large = {
        key: holders
        for key, nodes in offered.items()
        if (holders := {card: names for card, names in nodes.items() if card.most >= wanted_mb})
    }
    if not large:
        most, model = max((card.most, model) for (_, model), nodes in offered.items() for card in nodes)
        raise NoCard(wanted_mb, most, model, cards)
    options = request.options
    small = frozenset().union(*(nodes[card] for nodes in offered.values() for card in nodes if card.most < wanted_mb))
    if any(small & names for nodes in large.values() for names in nodes.values()):  # which only a model tells apart
        counts = Counter[str]()
        for (node_type, model), nodes in large.items():
            counts[model] += node_type.gpu_count(model) * sum(map(len, nodes.values()))
        chosen = replace(request, options=replace(options, gpu_model=(commonest := counts.most_common(1)[0][0])))
        return _large_enough(chosen, wanted_mb, {k: v for k, v in offered.items() if k[1] == commonest}, cards)
    return replace(request, options=replace(options, exclude=options.exclude | small)), large


def _part(request: Request, usable_mb: int) -> Fraction | None:
    """Rounded up, but never so far that a card holds one job less."""
    assert request.gpu_mb
    exact = Fraction(request.gpu_mb + CONTEXT_MB, usable_mb)
    sharers = min(int(1 / exact), MAX_SHARERS)
    if request.is_auto:  # an estimate may be low, so the jobs get all of the card between them
        sharers = min(sharers, request.max_sharers)
        return Fraction(1, sharers) if sharers > 1 else None
    stepped = max(Fraction(math.ceil(exact * PART_STEPS), PART_STEPS), Fraction(1, MAX_SHARERS))
    part = min(stepped, Fraction(1, max(sharers, 1)))
    return part if part < 1 else None
