"""The ten ways to split an allocation, from Slurm's regression test 39.17, written as plain rules."""

import collections

import pytest

from tests.harness import allocations, assert_no_gpu_held_twice, max_at_once

# Nodes and GPUs on each; the steps, with the GPUs that each of their tasks sees; at once; delayed.
SCENARIOS = {
    1: (1, 2, [("gpus_per_node=1", [1])] * 3, 2, 1),
    2: (1, 2, [("gpus_per_task=1", [1])] * 2, 2, 0),
    3: (1, 2, [("gpus=1", [1])] * 2, 2, 0),
    4: (1, 3, [("gpus=2", [2]), ("gpus=1", [1])], 2, 0),
    5: (1, 3, [("gpus_per_task=2", [2])] * 3, 1, 2),
    6: (2, 2, [("tasks=2, nodes=2, gpus=2", [1, 1])] * 3, 2, 1),
    7: (2, 4, [("tasks=2, gpus=6", [3, 3]), ("tasks=2, gpus=7", [4, 3]), ("tasks=2, gpus=8", [4, 4])], 1, 2),
    8: (2, 4, [("tasks=3, gpus_per_task=2", [2, 2, 2])] * 2, 1, 1),
    9: (2, 4, [("gpus_per_task=2", [2])] * 5, 4, 1),
    10: (2, 3, [("tasks=4, tasks_per_node=2, gpus_per_task=1", [1, 1, 1, 1])] * 2, 1, 1),
}
GPUS_BY_NODE = {6: [1, 1], 8: [2, 4], 10: [2, 2]}


def check(project, number, *flags, declared=", runtime=2"):
    nodes, gpus, steps, at_once, delayed = SCENARIOS[number]
    first_tasks = sum(len(tasks) for _, tasks in steps[:at_once])
    command = f"snakemake-gpu launch probe first={first_tasks} hold=0.5"
    project.rules(**{f"step{i}": (1, resources + declared, command) for i, (resources, _) in enumerate(steps)})
    project.run("--gpu-nodes", str(nodes), "--gpu-gpus-per-node", str(gpus), "--gpu-max-allocations", "1", *flags)

    seen = project.seen()
    assert len(allocations(seen)) == 1
    assert_no_gpu_held_twice(seen)
    assert max_at_once(seen) == at_once
    jobs = [sorted(project.seen(f"step{i}-"), key=lambda task: task.env["RANK"]) for i in range(len(steps))]
    first_end = min(max(task.end for task in tasks) for tasks in jobs)
    assert sum(min(task.start for task in tasks) > first_end for tasks in jobs) == delayed
    for tasks, (_, expected) in zip(jobs, steps, strict=True):
        assert [len(task.gpus) for task in tasks] == expected
        held = {(task.node, gpu) for task in tasks for gpu in task.gpus}
        assert len(held) == sum(expected)
        if number in GPUS_BY_NODE:
            assert sorted(collections.Counter(node for node, _ in held).values()) == GPUS_BY_NODE[number]


@pytest.mark.parametrize("number", SCENARIOS)
def test_with_no_runtime_declared(slurm, number):
    check(slurm(), number, declared="")


@pytest.mark.parametrize("number", SCENARIOS)
@pytest.mark.parametrize("flags", [(), ("--gpu-fresh-steps",)], ids=["warm", "fresh"])
def test_on_slurm(slurm, number, flags):
    project = slurm()
    check(project, number, *flags)
    (job,) = project.site.jobs()
    assert (job["NumNodes"], job["TresPerNode"][-1]) == tuple(map(str, SCENARIOS[number][:2]))


@pytest.mark.parametrize("number", SCENARIOS)
def test_on_lsf(lsf, number):
    check(lsf(portable=True), number)
