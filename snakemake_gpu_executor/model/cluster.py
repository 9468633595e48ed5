"""A site's nodes and partitions, as a back end describes them."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from snakemake_gpu_executor.model.billing import Billing
from snakemake_gpu_executor.model.limits import NO_LIMITS, Limits

# Stands for the CPUs or megabytes of a node where the site does not say.
UNLIMITED = 10**12

# Stands for the nodes of a site that does not list them. Assuming too few would
# hold jobs back, while requests for too many only wait.
ASSUMED_NODES = frozenset(f"host{number}" for number in range(2048))

# Matches a MIG profile, as in a100_3g.20gb or a100_3g, or the word "mig". A slice has 1 to 7 parts of a card.
_SLICE = re.compile(r"(?<![a-z0-9])(\d+g[._-]?\d+g|[1-7]g$)|(?<![a-z])mig(?![a-z])", re.IGNORECASE)

# Matches the names that sites give to partitions for tests, interactive work and teaching.
_FOR_TESTS = re.compile(
    r"debug|devel|(?<!la)(?<!fas)(?<!shor)test|interact|jupyter|teach|course"
    r"|(?<![a-z])(gpu)?(dev|dbg|int|inter|ood|vis|viz|login|class)(gpu)?(?![a-z])",
    re.IGNORECASE,
)


class Size(NamedTuple):
    """GPUs, CPUs and memory on one node.

    Sizes sort as tuples do, by GPUs first. Use `holds` to ask whether one fits in another.
    """

    gpus: int = 0
    cpus: int = 0
    mem_mb: int = 0  # 0 where the site does not track memory.

    def plus(self, other: "Size") -> "Size":
        return Size(self.gpus + other.gpus, self.cpus + other.cpus, self.mem_mb + other.mem_mb)

    def minus(self, other: "Size") -> "Size":
        return Size(self.gpus - other.gpus, self.cpus - other.cpus, self.mem_mb - other.mem_mb)

    def holds(self, other: "Size") -> bool:
        return self.gpus >= other.gpus and self.cpus >= other.cpus and self.mem_mb >= other.mem_mb

    def times(self, nodes: int) -> "Size":
        return Size(self.gpus * nodes, self.cpus * nodes, self.mem_mb * nodes)

    def at_most(self, other: "Size") -> "Size":
        """Return the smaller of the two in each resource."""
        return Size(*map(min, self, other))

    def at_least(self, other: "Size") -> "Size":
        """Return the larger of the two in each resource."""
        return Size(*map(max, self, other))


def is_slice(model: str) -> bool:
    """Return whether the model is a MIG slice, which sites count as a GPU."""
    return bool(_SLICE.search(model))


def slice_parts(model: str) -> int | None:
    """Return how many sevenths of a card a MIG slice has, or None for a whole card."""
    if not is_slice(model):
        return None
    parts = re.search(r"(?<![0-9])([1-7])g", model.lower())
    return int(parts[1]) if parts else 1


def matching_models(wanted: str, offered: Iterable[str]) -> list[str]:
    """Return the site's names for the models in a list such as "a100,h100", in the order of that list.

    A name finds itself in any letter case, and then the whole cards that have it as a word: a100 finds a100_80gb.
    """
    names = sorted(offered)
    found = []
    for model in wanted.split(","):
        found += [name for name in names if name.lower() == model.lower()]
        found += [name for name in names if _words(model) in _words(name) and is_slice(name) == is_slice(model)]
    return list(dict.fromkeys(found))


def _words(name: str) -> str:
    """Return a name in lower case, with a blank before and after each of its words."""
    return f" {' '.join(re.findall('[a-z0-9]+', name.lower()))} "


class Gres(NamedTuple):
    """A generic resource other than GPUs that a node offers."""

    name: str  # With its type if it has one, as in "name:type".
    amount: int
    only_selects: bool = False  # Asking for it picks nodes, and jobs do not use it up.

    def is_called(self, name: str) -> bool:
        """Return whether `name` means this resource, with or without its type."""
        return name in (self.name, self.name.partition(":")[0])


@dataclass(frozen=True)
class NodeType:
    """Nodes with the same hardware. The figures are those of one node."""

    names: frozenset[str]
    cpus: int
    mem_mb: int
    # Pairs of model and count. The model is "" where the site names none.
    gpus: tuple[tuple[str, int], ...] = ()
    threads_per_core: int = 1
    # None if the site does not say, so that no constraint rules the nodes out.
    features: frozenset[str] | None = frozenset()
    gres: tuple[Gres, ...] = ()
    disk_mb: int = 0  # The local disk, or 0 if the site does not say.
    # What the site's listing calls the GPUs, where that is no name to ask for.
    listed_model: str = ""

    def gpu_count(self, model: str | None = None) -> int:
        """Return a node's GPUs of one model, or with None of all models."""
        return sum(count for name, count in self.gpus if model is None or name.lower() == model.lower())

    def amount_of(self, name: str) -> int:
        """Return how much a node has of a generic resource."""
        return sum(gres.amount for gres in self.gres if gres.is_called(name))


@dataclass(frozen=True)
class Partition:
    """A partition or queue, as it looks to this user."""

    name: str | None  # None stands for whichever one the scheduler picks.
    nodes: tuple[NodeType, ...]
    default: bool = True  # A job that names no partition goes here.
    max_time: float = math.inf
    default_time: float | None = None
    min_nodes: int = 1
    max_nodes: int = UNLIMITED
    whole_nodes: bool = False  # Nodes are granted and billed whole.
    preemptible: bool = False  # Other jobs may take the nodes away.
    restricted: bool = False  # Only some QOS may use it, and the user's default may not be one.
    tracks_memory: bool = True
    default_mem_per_gpu: int | None = None
    default_mem_per_cpu: int | None = None
    default_mem_per_node: int | None = None
    # Why this user cannot use the partition, as far as can be told.
    closed: str | None = None
    # Why the plugin should not pick the partition unasked, though it may take jobs.
    why_avoided: str | None = None
    default_cpus_per_gpu: int | None = None
    # For more memory than this, the site adds CPUs and bills them.
    max_mem_per_cpu: int | None = None
    limits: Limits = NO_LIMITS
    # The site does not show its GPUs. --gpu-gpus-per-node then says how many a
    # node has, and an allocation may ask for any part of them.
    hides_gpus: bool = False
    # The default memory is our own guess. A job submitted by hand would ask for none.
    guesses_memory: bool = False
    billing: Billing | None = None  # None if the site publishes no weights.
    usage_factor: float = 1.0  # The site multiplies the charge by this.
    may_cost_more: bool = False  # The site publishes no price, and favours the partition over its default.
    is_interactive: bool = False  # The site says that it takes only interactive jobs.
    takes_lists: bool = True  # One request may wait here and in other partitions at once.
    is_routed: bool = False  # Requests leave the choice of a partition to the site.
    # The same partition under each preemptible QOS that the user has. Only those have a `qos`.
    under_preemptible_qos: tuple["Partition", ...] = ()
    qos: str | None = None

    @property
    def longest_time(self) -> float:
        """The most wall time that the partition and the user's limits there allow."""
        return min(self.max_time, self.limits.seconds or math.inf)

    @property
    def is_for_tests(self) -> bool:
        """Whether the partition is meant for tests or interactive work."""
        return self.is_interactive or bool(_FOR_TESTS.search(self.name or ""))

    @property
    def has_only_gpu_nodes(self) -> bool:
        return all(node_type.gpus for node_type in self.nodes)

    @property
    def gpus(self) -> int:
        """The GPUs of all nodes together."""
        return sum(node_type.gpu_count() * len(node_type.names) for node_type in self.nodes)
