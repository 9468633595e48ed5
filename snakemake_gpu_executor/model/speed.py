"""How fast a rule's jobs run on one kind of card, compared with another."""

import math
from collections.abc import Collection
from typing import NamedTuple

from snakemake_gpu_executor.model.cluster import slice_parts
from snakemake_gpu_executor.model.gpu_memory import family

# Rough speeds in training, with the A100 as 1. They serve only until a rule's own jobs have been timed.
_SPEEDS = {
    "k80": 0.06, "p40": 0.2, "p100": 0.2, "v100": 0.5, "t4": 0.2, "l4": 0.3, "l40": 0.8,
    "a10": 0.45, "a30": 0.5, "a40": 0.55, "a100": 1, "a800": 1,
    "h100": 1.7, "h200": 2, "gh200": 2, "b200": 3,
    "a4000": 0.35, "a5000": 0.5, "a6000": 0.6, "rtx8000": 0.4,
    "1080ti": 0.2, "2080ti": 0.35, "3090": 0.55, "4090": 0.9, "5090": 1.3,
    "2000ada": 0.2, "4000ada": 0.35, "4500ada": 0.5, "5000ada": 0.65, "6000ada": 0.85,
    "mi100": 0.5, "mi210": 0.7, "mi250": 0.7, "mi300x": 1.7,
}  # fmt: skip

# A MIG slice has up to so many of a card's parts.
PARTS_OF_A_CARD = 7

# A speed counts as known once the error of its logarithm is at most this.
MAX_KNOWN_ERROR = 0.2


class Speed(NamedTuple):
    """The logarithm of a speed, with its standard error."""

    log: float = 0.0
    error: float = 0.0

    @property
    def mean(self) -> float:
        return math.exp(self.log)

    @property
    def is_known(self) -> bool:
        return self.error <= MAX_KNOWN_ERROR

    @property
    def low(self) -> float:
        """A speed to count on. Cards that are not known yet count as no faster, since many jobs wait for their CPUs."""
        low = math.exp(self.log - self.error)
        return low if self.is_known else min(low, 1)

    def combined(self, other: "Speed") -> "Speed":
        """Return the mean of two independent estimates, in which the more precise one weighs more."""
        own_weight = self.error**-2
        other_weight = other.error**-2
        total = own_weight + other_weight
        return Speed((own_weight * self.log + other_weight * other.log) / total, total**-0.5)


SAME_SPEED = Speed()

# Two variants of one model, such as a100 and a100_80gb, differ little.
_SAME_FAMILY = Speed(0, 0.1)
# Nothing is known of a card with an unknown name, so it may well be less than half as fast.
_UNKNOWN = Speed(math.log(0.7), 0.6)
# A guess from two names has this error, and so much more for each unit by which their logarithms differ.
_ERROR_OF_NAMES = 0.25


def guess_speed(cards: Collection[str], reference: Collection[str]) -> Speed:
    """Return what the names tell of the speed of the slowest of `cards`, with that of the slowest `reference` as 1."""
    own = min(map(_speed_by_name, cards))
    other = min(map(_speed_by_name, reference))
    if not own or not other:
        return _UNKNOWN
    if own == other:
        return _SAME_FAMILY
    log = math.log(own / other)
    return Speed(log, _ERROR_OF_NAMES * (1 + abs(log)))


def _speed_by_name(card: str) -> float:
    """Return 0 if the name tells nothing."""
    return _SPEEDS.get(family(card) or "", 0) * (slice_parts(card) or PARTS_OF_A_CARD) / PARTS_OF_A_CARD
