"""Each of the pool's state classes has one writer, a table of transitions, and invariants that are checked."""

import ast
import dataclasses

import pytest

from snakemake_gpu_executor.model.allocation import Allocation, Stage
from snakemake_gpu_executor.model.job import DagNode, Job, JobStage
from snakemake_gpu_executor.pool import allocations, jobs
from snakemake_gpu_executor.pool.inferred_limits import InferredLimits
from snakemake_gpu_executor.pool.queues import QueueState
from tests.harness import ROOT
from tests.unit.scripted import Scripted, job_spec

PACKAGE = ROOT / "snakemake_gpu_executor"


def field_names(state):
    if dataclasses.is_dataclass(state):
        return {field.name for field in dataclasses.fields(state)}
    return set(vars(state))


def assigned_on_other_objects(path):
    """Return the attributes that the file assigns to, other than on `self`."""
    return {
        node.attr
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) != "self"
    }


def test_a_module_of_the_pool_assigns_only_to_the_state_that_it_owns():
    nodeset = job_spec("0.1", Scripted().config).job_class.nodeset
    owned = {
        "allocations.py": field_names(Allocation) | {"closed"},
        "jobs.py": field_names(Job),
        "dag.py": field_names(DagNode),
        "queues.py": field_names(QueueState(nodeset, ())) | {"last_reduced"},
        "inferred_limits.py": field_names(InferredLimits()),
    }
    paths = list((PACKAGE / "pool").glob("*.py"))
    assert owned.keys() < {path.name for path in paths}
    for path in paths:
        assert assigned_on_other_objects(path) <= owned.get(path.name, set()), path.name


@pytest.mark.parametrize(("stages", "table"), [(Stage, allocations.TRANSITIONS), (JobStage, jobs.TRANSITIONS)])
def test_every_stage_is_in_its_table_and_can_be_reached(stages, table):
    first, *others = stages
    assert set(table) == set(stages)
    assert set().union(*table.values()) == set(others), first


def running_site():
    site = Scripted(max_gpus=1).add_jobs(2)
    site.start(1)
    (allocation,) = site.pool.allocations
    return site, allocation


def test_a_transition_that_is_not_in_the_table_is_refused():
    site, allocation = running_site()
    with pytest.raises(AssertionError, match=r"RUNNING to Stage\.SUBMITTING"):
        site.pool.allocations.submit(allocation)


@pytest.mark.parametrize(
    "damage",
    [
        lambda pool, allocation: allocation.jobs.clear(),
        lambda pool, allocation: allocation.jobs.update(other=pool.jobs.waiting_jobs()[0]),
        lambda pool, allocation: setattr(allocation, "stage", Stage.PENDING),
        lambda pool, allocation: setattr(allocation.jobs["0.1"], "stage", JobStage.DONE),
    ],
    ids=["a share without a job", "a job in two places", "a job before the start", "a finished job in a share"],
)
def test_validation_finds(damage):
    site, allocation = running_site()
    damage(site.pool, allocation)
    with pytest.raises(AssertionError):
        site.pool.validate()
