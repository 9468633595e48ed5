"""The planner's two integer programs, solved through PuLP.

`divide` assigns jobs to places. With n[o] jobs that take option o, and the run's end T:

    minimise    the sum of bill[o] * n[o], plus the cost of each second * T
    so that     each job takes one of its options, and the work under each limit fits before T.

`mix` chooses the widths of one place's allocations. A column is one way to fill an allocation.
With n[c] allocations of column c:

    minimise    the sum of cost[c] * n[c]
    so that     each job class has at least as many places as it has jobs.
"""

import contextlib
import logging
import warnings
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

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

Choice = TypeVar("Choice", bound=Hashable)


@dataclass(frozen=True)
class Row(Generic[Choice]):
    """A limit: the work of the jobs under it is at most `room_at_zero + width * T`."""

    work: Mapping[Choice, float]
    width: float
    room_at_zero: float


def divide(
    bills: Mapping[Choice, float],
    groups: Sequence[tuple[int, Sequence[Choice]]],
    rows: Sequence[Row[Choice]],
    earliest: float,
    per_second: float,
) -> dict[Choice, int]:
    """Return how many jobs take each option, or nothing. A group is a number of jobs with their options."""
    if len(bills) > MAX_COLUMNS:
        return {}
    with _guarded() as pulp:
        program = pulp.LpProblem("places", pulp.LpMinimize)
        counts = _counts(pulp, bills)
        end = pulp.LpVariable("end", earliest)
        program += pulp.LpAffineExpression(
            [*((counts[option], bill) for option, bill in bills.items()), (end, per_second)]
        )
        for jobs, options in groups:
            program += pulp.lpSum(counts[option] for option in options) == jobs
        for row in rows:
            if row.work:
                work = [(counts[option], amount) for option, amount in row.work.items()]
                program += pulp.LpAffineExpression([*work, (end, -row.width)]) <= row.room_at_zero
        return _answer(pulp, program, counts)
    return {}


def mix(costs: Mapping[Column, float], jobs: Counter[JobClass]) -> tuple[Column, ...]:
    """Return the jobs in groups, one for each allocation, in the order of `jobs`. Without an answer there is none."""
    if len(costs) > MAX_COLUMNS:
        return ()
    counts = _solve(costs, jobs)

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
    with _guarded() as pulp:
        program = pulp.LpProblem("allocations", pulp.LpMinimize)
        counts = _counts(pulp, costs)
        program += pulp.lpSum(costs[column] * count for column, count in counts.items())
        for job_class, wanted in jobs.items():
            places = [(count, column.count(job_class)) for column, count in counts.items() if job_class in column]
            program += pulp.LpAffineExpression(places) >= wanted
        return _answer(pulp, program, counts)
    return {}


@contextlib.contextmanager
def _guarded() -> Iterator[Any]:
    """Yield PuLP, and end the block quietly on an error. A missing or crashing solver must not stop a workflow."""
    import pulp

    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            yield pulp
    except Exception:
        logging.getLogger(__name__).debug("The solver failed; using the greedy plan.", exc_info=True)


def _counts(pulp: Any, choices: Iterable[Choice]) -> dict[Choice, Any]:
    return {choice: pulp.LpVariable(f"n{index}", 0, cat=pulp.LpInteger) for index, choice in enumerate(choices)}


def _answer(pulp: Any, program: Any, counts: Mapping[Choice, Any]) -> dict[Choice, int]:
    """Solve the program, and return the counts that are not 0."""
    if program.solve(_solver(pulp)) != pulp.LpStatusOptimal:
        return {}
    values = {choice: round(count.value() or 0) for choice, count in counts.items()}
    return {choice: value for choice, value in values.items() if value}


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
