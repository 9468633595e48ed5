"""Improves on the greedy packing with an integer program.

A *pattern* is a way to fill a node with job sizes. The program picks how many allocations of
each pattern and horizon to request, so that every job has a place that lasts long enough.
"""

import itertools
import logging
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from snakemake_gpu_executor.cluster import Size
from snakemake_gpu_executor.planning.packing import Bin, Item, Problem, greedy, total

TIME_LIMIT = 0.4
MAX_COLUMNS = 600

Pattern = tuple[Size, ...]
Column = tuple[Pattern, float]


def best_packing(problem: Problem) -> list[Bin]:
    """The solver's packing if it is valid and cheaper, else the greedy one."""
    fallback = greedy(problem)
    if len({item[:2] for item in problem.items}) < 2:
        return fallback  # for equal items, filling each node in turn is optimal
    try:
        solved = _solve(problem, fallback)
    except Exception:  # a missing or crashing solver must not stop a workflow
        logging.getLogger(__name__).debug("The solver failed; using the greedy plan.", exc_info=True)
        return fallback
    return solved if problem.is_valid(solved) and problem.cost(solved) < problem.cost(fallback) else fallback


def _solve(problem: Problem, fallback: list[Bin]) -> list[Bin]:
    classes = _size_classes(problem)
    items: defaultdict[Size, list[Item]] = defaultdict(list)
    for item in sorted(problem.items, key=lambda item: item.horizon):
        items[classes[item.size]].append(item)
    horizons = sorted({item.horizon for item in problem.items})
    patterns = _patterns(sorted(items, reverse=True), Counter({s: len(i) for s, i in items.items()}), problem.node)
    columns = [(pattern, horizon) for pattern in itertools.islice(patterns, MAX_COLUMNS // len(horizons))
               for horizon in horizons]  # fmt: skip
    # With the greedy bins on the menu, there is always a solution.
    columns += [(tuple(sorted((classes[i.size] for i in bin), reverse=True)), bin[0].horizon) for bin in fallback]

    bins = []
    for pattern, _ in sorted(_choose(problem, list(dict.fromkeys(columns)), items), key=lambda c: -c[1]):
        bins.append([items[size].pop() for size in pattern if items[size]])
    return [bin for bin in bins if bin]


def _size_classes(problem: Problem) -> dict[Size, Size]:
    """Jobs within their GPUs' part of a node pack alike, whatever their CPUs and memory."""
    node = problem.node
    classes = {}
    for size in {item.size for item in problem.items}:
        fair = Size(size.gpus, *(amount * size.gpus // max(node.gpus, 1) for amount in node[1:]))
        classes[size] = fair if fair.holds(size) else size
    return classes


def _patterns(sizes: list[Size], available: Counter[Size], room: Size) -> Iterator[Pattern]:
    for index, size in enumerate(sizes):
        if available[size] and room.holds(size):
            yield (size,)
            for rest in _patterns(sizes[index:], available - Counter([size]), room.minus(size)):
                yield (size, *rest)


def _choose(problem: Problem, columns: list[Column], items: dict[Size, list[Item]]) -> list[Column]:
    import pulp

    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        program = pulp.LpProblem("allocations", pulp.LpMinimize)
        counts = {column: pulp.LpVariable(f"n{i}", 0, cat=pulp.LpInteger) for i, column in enumerate(columns)}
        program += pulp.lpSum(problem.bin_cost(total(p), h) * count for (p, h), count in counts.items())
        for size, alike in items.items():
            places = [(h, n, p.count(size)) for (p, h), n in counts.items() if size in p]
            for horizon in {item.horizon for item in alike}:
                lasting = pulp.LpAffineExpression([(n, each) for h, n, each in places if h >= horizon])
                program += lasting >= sum(item.horizon >= horizon for item in alike)
        program.solve(_solver(pulp))
    return [column for column, count in counts.items() for _ in range(round(count.value() or 0))]


def _solver(pulp: Any) -> Any:
    """PyPI's PuLP bundles CBC; conda's finds it on the PATH."""
    names = [name for name in ("PULP_CBC_CMD", "COIN_CMD", "HiGHS") if hasattr(pulp, name)]
    solvers = (getattr(pulp, name)(msg=False, timeLimit=TIME_LIMIT, gapRel=0.002) for name in names)
    return next(solver for solver in solvers if solver.available())
