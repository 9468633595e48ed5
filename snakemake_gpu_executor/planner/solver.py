"""Mixes classes of allocation with an integer program: so many of each, at least cost, that every job has a place."""

import logging
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from snakemake_gpu_executor.model.job import JobClass

# The search is bounded by its steps, so that a replay finds the same answer. The time only guards against a hang.
MAX_STEPS, TIME_LIMIT = 50, 10
MAX_COLUMNS = 400


class Column(NamedTuple):
    """One way to fill an allocation."""

    job_classes: tuple[JobClass, ...]
    width: int


def mix(
    costs: Mapping[Column, float], jobs: Counter[JobClass], max_allocations: float
) -> tuple[tuple[JobClass, ...], ...]:
    """The jobs in groups, in their order. None at all if there is no answer, so that the best single class is taken."""
    try:
        counts = _solve(costs, jobs, max_allocations) if len(costs) <= MAX_COLUMNS else {}
    except Exception:  # a missing or crashing solver must not stop a workflow
        logging.getLogger(__name__).debug("The solver failed; using the greedy plan.", exc_info=True)
        return ()
    left, groups, position = jobs.copy(), [], {job_class: index for index, job_class in enumerate(jobs)}
    for column in sorted(Counter(counts).elements(), key=lambda column: -column.width):
        groups.append(group := Counter(column.job_classes) & left)
        left -= group
    return tuple(
        sorted((tuple(group.elements()) for group in groups if group), key=lambda job_classes: position[job_classes[0]])
    )


def _solve(costs: Mapping[Column, float], jobs: Counter[JobClass], max_allocations: float) -> dict[Column, int]:
    import pulp

    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        program = pulp.LpProblem("allocations", pulp.LpMinimize)
        counts = {column: pulp.LpVariable(f"n{i}", 0, cat=pulp.LpInteger) for i, column in enumerate(costs)}
        program += pulp.lpSum(costs[column] * count for column, count in counts.items())
        for job_class, wanted in jobs.items():
            program += (
                pulp.LpAffineExpression(
                    [(n, c.job_classes.count(job_class)) for c, n in counts.items() if job_class in c.job_classes]
                )
                >= wanted
            )
        program += pulp.lpSum(counts.values()) <= min(max_allocations, jobs.total())
        is_solved = program.solve(_solver(pulp)) == pulp.LpStatusOptimal
    return {column: round(count.value() or 0) for column, count in counts.items() if is_solved}


def _solver(pulp: Any) -> Any:
    """PyPI's PuLP bundles CBC; conda's finds it on the PATH."""
    cbc = {"options": [f"maxNodes {MAX_STEPS}"]}  # for which PuLP 2.8 has no argument
    steps: dict[str, Any] = {"PULP_CBC_CMD": cbc, "COIN_CMD": cbc, "HiGHS": {"mip_max_nodes": MAX_STEPS}}
    solvers = (
        getattr(pulp, name)(msg=False, timeLimit=TIME_LIMIT, gapRel=0.002, **options)
        for name, options in steps.items()
        if hasattr(pulp, name)
    )
    return next(solver for solver in solvers if solver.available())
