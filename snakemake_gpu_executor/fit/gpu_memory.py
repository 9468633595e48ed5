"""Turns a request for GPU memory into the cards that are large enough, and a part of the smallest."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

from snakemake_gpu_executor.model.cluster import NodeType
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.gpu_memory import CONTEXT_MB, Cards, NodesByCard
from snakemake_gpu_executor.model.request import MAX_SHARERS, Request, SubmitOptions
from snakemake_gpu_executor.model.units import format_gpu_memory

# A job's part of a GPU is rounded up to a multiple of 1/128, so that sizes which
# follow from the input make few job classes.
FRACTION_STEPS = 128

# The cards that a job may get, for each node type and GPU model.
AvailableCards = dict[tuple[NodeType, str], NodesByCard]


class NoCard(GpuError):
    """No GPU has as much memory as the job asks for."""

    def __init__(self, resource: str, wanted_mb: int, largest_mb: float, model: str, cards: Cards) -> None:
        self.largest_mb = largest_mb
        largest = format_gpu_memory(largest_mb)
        fix = "Ask for less"
        if cards.given:
            largest += " by --gpu-device-memory"
        else:
            fix += ", name other nodes, or if that figure is wrong, set --gpu-device-memory"
            if model:
                largest += f" ({model})"
        super().__init__(
            f"{resource} asks for {format_gpu_memory(wanted_mb)} of GPU memory, "
            f"but the largest available GPU has {largest}. {fix}."
        )


def cards_of(
    node_types: Sequence[NodeType], options: SubmitOptions, partition: str | None, cards: Cards
) -> AvailableCards:
    """Return what is known of the GPUs that a job with these options may get."""
    available = {}
    for node_type in node_types:
        for model, _ in node_type.gpus:
            if not options.gpu_model or options.gpu_model.lower() == model.lower():
                available[node_type, model] = cards.of(node_type, model, options, partition)
    return available


def on_large_cards(request: Request, node_types: Sequence[NodeType], partition: str | None, cards: Cards) -> Request:
    """Keep a job with `gpu_mem_mb` off the cards that are too small."""
    assert request.min_card_mb
    available = cards_of(node_types, request.options, partition, cards)
    options, _ = _without_small_cards(request.options, "gpu_mem_mb", request.min_card_mb, available, cards)
    return replace(request, options=options)


def on_cards(
    request: Request, node_types: Sequence[NodeType], partition: str | None, cards: Cards
) -> tuple[Request, int]:
    """Keep a sized job off cards that are too small, and work out its part of the smallest other one.

    Returns the changed request and the usable memory of that card. While the memory is
    unknown it is returned as 0, and the job keeps a whole GPU.
    """
    assert request.gpu_mb
    available = cards_of(node_types, request.options, partition, cards)
    if not request.is_auto:  # A job with "auto" runs wherever one with a whole GPU would.
        options, available = _without_small_cards(request.options, "gpus", request.gpu_mb, available, cards)
        request = replace(request, options=options)
    usable = min(card.usable for nodes in available.values() for card in nodes)
    if not 0 < usable < math.inf:
        return request, 0
    usable_mb = int(usable)
    return replace(request, fraction=_fraction(request, usable_mb)), usable_mb


def _without_small_cards(
    options: SubmitOptions, resource: str, wanted_mb: int, available: AvailableCards, cards: Cards
) -> tuple[SubmitOptions, AvailableCards]:
    """Return options that rule out the cards that are too small, and the cards that are left."""
    large: AvailableCards = {}
    nodes_with_large: set[str] = set()
    nodes_with_small: set[str] = set()
    for key, nodes in available.items():
        for card, names in nodes.items():
            if card.most >= wanted_mb:
                large.setdefault(key, {})[card] = names
                nodes_with_large |= names
            else:
                nodes_with_small |= names
    if not large:
        largest_mb, model = max((card.most, model) for (_, model), nodes in available.items() for card in nodes)
        raise NoCard(resource, wanted_mb, largest_mb, model, cards)
    if nodes_with_large.isdisjoint(nodes_with_small):
        return replace(options, exclude=options.exclude | nodes_with_small), large

    # Some node has both large and small cards, and only naming a model tells those apart.
    chosen = _commonest_model(large)
    of_that_model = {(node_type, model): nodes for (node_type, model), nodes in available.items() if model == chosen}
    return _without_small_cards(replace(options, gpu_model=chosen), resource, wanted_mb, of_that_model, cards)


def _commonest_model(available: AvailableCards) -> str:
    gpus = Counter[str]()
    for (node_type, model), nodes in available.items():
        node_count = sum(len(names) for names in nodes.values())
        gpus[model] += node_type.gpu_count(model) * node_count
    return gpus.most_common(1)[0][0]


def _fraction(request: Request, usable_mb: int) -> Fraction | None:
    """Return the job's part of a card, or None if it gets a whole one."""
    assert request.gpu_mb
    if not request.max_sharers:
        return None
    exact = Fraction(request.gpu_mb + CONTEXT_MB, usable_mb)
    sharers = min(int(1 / exact), MAX_SHARERS)
    if request.is_auto:
        # An estimate may be low, so the jobs get all of the card between them.
        sharers = min(sharers, request.max_sharers)
        return Fraction(1, sharers) if sharers > 1 else None
    rounded = Fraction(math.ceil(exact * FRACTION_STEPS), FRACTION_STEPS)
    rounded = max(rounded, Fraction(1, MAX_SHARERS))
    # Rounding up must not go so far that the card holds one job less.
    fraction = min(rounded, Fraction(1, max(sharers, 1)))
    return fraction if fraction < 1 else None
