"""Chooses the mix of allocations with an integer program, solved through PuLP.

A column is one way to fill an allocation. With n[c] allocations of column c:

    minimise    the sum of cost[c] * n[c]
    so that     each job class has at least as many places as it has jobs.
"""

import logging
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any

from snakemake_gpu_executor.model.job import JobClass

# The most nodes of the solver's search tree. A bound on steps, unlike one on time,
# lets a replay find the same answer.
MAX_SEARCH_NODES = 50

# The seconds after which the solver is stopped. This only guards against a hang.
TIME_LIMIT = 10

# The solver stops at an answer that is within this fraction of the best possible.
RELATIVE_GAP = 0.002

# A program with more columns than this is not solved.
MAX_COLUMNS = 400

# A column has one entry for each of its jobs.
Column = tuple[JobClass, ...]


def mix(costs: Mapping[Column, float], jobs: Counter[JobClass]) -> tuple[Column, ...]:
    """Return the jobs in groups, one for each allocation, in the order of `jobs`. Without an answer there is none."""
    if len(costs) > MAX_COLUMNS:
        return ()
    try:
        counts = _solve(costs, jobs)
    except Exception:  # A missing or crashing solver must not stop a workflow.
        logging.getLogger(__name__).debug("The solver failed; using the greedy plan.", exc_info=True)
        return ()

    # The answer may have more places than there are jobs. The fullest allocations are filled first.
    unplaced = jobs.copy()
    groups = []
    for column in sorted(Counter(counts).elements(), key=len, reverse=True):
        if group := Counter(column) & unplaced:
            unplaced -= group
            groups.append(tuple(group.elements()))
    position = {job_class: index for index, job_class in enumerate(jobs)}
    return tuple(sorted(groups, key=lambda job_classes: position[job_classes[0]]))


def _solve(costs: Mapping[Column, float], jobs: Counter[JobClass]) -> dict[Column, int]:
    """Return how many allocations of each column to take, or nothing if the program was not solved."""
    import pulp

    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        program = pulp.LpProblem("allocations", pulp.LpMinimize)
        counts = {column: pulp.LpVariable(f"n{index}", 0, cat=pulp.LpInteger) for index, column in enumerate(costs)}
        program += pulp.lpSum(costs[column] * count for column, count in counts.items())
        for job_class, wanted in jobs.items():
            places = [(count, column.count(job_class)) for column, count in counts.items() if job_class in column]
            program += pulp.LpAffineExpression(places) >= wanted
        status = program.solve(_solver(pulp))
    if status != pulp.LpStatusOptimal:
        return {}
    return {column: round(count.value() or 0) for column, count in counts.items()}


def _solver(pulp: Any) -> Any:
    """Return the first solver that is available. PyPI's PuLP bundles CBC, and conda's finds it on the PATH."""
    cbc_options = {"options": [f"maxNodes {MAX_SEARCH_NODES}"]}  # PuLP 2.8 has no argument for this.
    options_by_name: dict[str, Any] = {
        "PULP_CBC_CMD": cbc_options,
        "COIN_CMD": cbc_options,
        "HiGHS": {"mip_max_nodes": MAX_SEARCH_NODES},
    }
    for name, options in options_by_name.items():
        if hasattr(pulp, name):
            solver = getattr(pulp, name)(msg=False, timeLimit=TIME_LIMIT, gapRel=RELATIVE_GAP, **options)
            if solver.available():
                return solver
    raise RuntimeError("PuLP has neither CBC nor HiGHS.")
