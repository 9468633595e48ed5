"""Jobs of several tasks, started by `snakemake-gpu launch` or by the scheduler's own launcher."""

import pytest

from snakemake_gpu_executor.sandbox.config import Node
from tests.harness import allocations, assert_no_gpu_held_twice, is_running, max_at_once

TWO_NODES = ("--gpu-nodes", "2", "--gpu-gpus-per-node", "4", "--gpu-max-allocations", "1")


def test_tasks_learn_their_ranks_and_packed_jobs_get_different_ports(anywhere):
    twice = "snakemake-gpu launch probe meet=4 && snakemake-gpu launch echo again : rank"
    anywhere.rules(own=(1, "tasks=2, gpus_per_task=1", twice), shared=(1, "tasks=2, gpus=2", twice))
    anywhere.run("--cores", "4")
    for name, count in (("own", 1), ("shared", 2)):
        tasks = anywhere.seen(name)
        variables = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
        places = ["".join(task.env[variable] for variable in variables) for task in tasks]
        assert sorted(places) == ["0022", "1122"]
        assert [len(task.gpus) for task in tasks] == [count, count]
        assert len({gpu for task in tasks for gpu in task.gpus}) == 2
        assert len({(task.env["MASTER_ADDR"], task.env["MASTER_PORT"]) for task in tasks}) == 1
        assert anywhere.tool("logs", name).splitlines().count("again : rank") == 2
    assert len({task.env["MASTER_PORT"] for task in anywhere.seen()}) == 2
    assert_no_gpu_held_twice(anywhere.seen())


def test_an_uneven_step_leaves_its_neighbours_gpus_alone(on_cluster):
    on_cluster.rules(
        wide=(1, "tasks=2, gpus=5", "snakemake-gpu launch probe meet=5 && touch wide-ran"),
        narrow=(3, "gpus=1", "probe meet=5"),
    )
    # The hard order: placed one by one, these would fill a node that the wide job needs.
    on_cluster.run(*TWO_NODES, "--prioritize", "out/narrow-0", "out/narrow-1", "out/narrow-2")
    seen = on_cluster.seen()
    assert len({(job.node, gpu) for job in seen for gpu in job.gpus}) == 8
    assert sorted(len(task.gpus) for task in on_cluster.seen("wide")) == [2, 3]
    assert len(allocations(seen)) == 1
    assert not on_cluster.scratch_left()


@pytest.mark.since_snakemake(8, 29)
def test_one_failing_task_ends_the_others_and_fails_only_its_job(on_cluster):
    on_cluster.add_program(
        "task", "if [ $RANK = 1 ]; then exec probe bad meet=3 exit=5; fi; exec probe peer meet=3 until=never"
    )
    on_cluster.rules(
        wide=(1, "tasks=2, nodes=2, gpus=2", "snakemake-gpu launch task"),
        neighbour=(1, "gpus=1", "probe meet=3 until=go"),
    )
    run = on_cluster.start(*TWO_NODES)
    run.wait_for_text("exit code 5")
    assert not is_running(on_cluster.seen("peer")[0].pid)
    on_cluster.open_gate()
    run.finish(ok=False)
    assert on_cluster.outputs() == ["neighbour-0"]
    assert len(on_cluster.seen("neighbour")) == 1


def test_rules_for_the_official_plugin_stay_inside_their_share(slurm):
    command = "{resources.mpi} -n {resources.tasks} probe meet=7"
    project = slurm().rules(
        per_task=(1, 'mpi="srun", tasks=2, nodes=2, gpus_per_task=1', command),
        total=(1, 'mpi="srun", tasks=2, gpu=2', command),
        without=(1, 'mpi="srun", tasks=2', command),
        single=(1, 'mpi="srun", tasks=1, gpu=1', command),
    )
    output = project.run(*TWO_NODES)
    assert not any("SLURM_STEP_GPUS" in task.env for task in project.seen("without"))
    counts = {name: [len(task.gpus) for task in project.seen(name)] for name in ("per_task", "total", "single")}
    assert counts == {"per_task": [1, 1], "total": [2, 2], "single": [1]}
    assert len({task.node for task in project.seen("per_task")}) == 2
    assert_no_gpu_held_twice([task for task in project.seen() if task.name != "without-0"])
    assert "never started them" not in output


def test_a_rule_that_never_launches_its_tasks_is_warned(local):
    output = local.rules(forgetful=(1, "tasks=2, gpus=2", "probe")).run()
    assert len(local.seen()) == 1
    assert "Rule forgetful has several tasks but never started them" in output


def test_launch_outside_a_job_says_where_it_works(local):
    assert "works in a rule's command" in local.tool("launch", "true", ok=False)


def test_confined_devices_are_journalled_under_their_real_ids(slurm):
    project = slurm(confine=True, nodes=[Node()])
    command = f"snakemake-gpu launch probe meet=4 devices={project.site.sandbox.folder}"
    project.rules(single=(2, "gpus=1", command), pair=(1, "tasks=2, gpus_per_task=1", command)).run()
    assert [job.env["CUDA_VISIBLE_DEVICES"] for job in project.seen("single")] == ["0", "0"]
    assert sorted(task.env["CUDA_VISIBLE_DEVICES"] for task in project.seen("pair")) == ["0", "1"]
    assert_no_gpu_held_twice(project.seen())
    for job in project.journal().jobs.values():
        opened = project.seen(f"{job.rule}-{job.wildcards['i']}")[0].gpus
        assert [device for _, device in job.starts[0].devices] == opened


@pytest.mark.parametrize(
    "cluster",
    [{"nodes": [Node(threads_per_core=2)]}, {"nodes": [Node()], "conf": ["SelectTypeParameters=CR_Core"]}],
    ids=["two threads per core", "memory not tracked"],
)
def test_unusual_nodes_pack_fully(slurm, cluster):
    project = slurm(**cluster).rules(
        odd=(2, "gpus=1, cpus_per_task=3, mem_mb=2000", "probe meet=4"),
        pair=(1, "tasks=2, gpus_per_task=1", "snakemake-gpu launch probe meet=4"),
    )
    project.run("--gpu-gpus-per-node", "4")
    assert max_at_once(project.seen()) == 3
    assert len(project.site.jobs()) == 1
