"""The recipes of docs/frameworks.md, with the real frameworks on their CPU back ends."""

import json
import re
import socket
from pathlib import Path

import pytest

from snakemake_gpu_executor.sandbox.config import Node
from tests.harness import PREEMPTIBLE, ROOT, allocations

pytestmark = pytest.mark.frameworks
HERE = Path(__file__).parent
BLOCKS = re.findall(r"```python\n(.*?)```", (ROOT / "docs/frameworks.md").read_text(), re.S)
JOBS = ("1", "100")


def documented(start):
    (block,) = (block for block in BLOCKS if block.startswith(start))
    return block


def prepare(project, rule, framework, ranks, jobs=JOBS):
    project.write(f"rule all:\n    input: {[f'models/{job}.pt' for job in jobs]}\n\n{rule}")
    project.write((HERE / f"with_{framework}.py").read_text(), "train.py")
    project.write((HERE / "witness.py").read_text(), "witness.py")
    project.write(f"import signal, sys, lightning\nfrom pathlib import Path\n{documented('class')}", "recipe.py")
    for name in ("python", "torchrun", "accelerate"):
        project.add_program(name, f'exec {ROOT}/.venv-frameworks/bin/{name} "$@"')
    project.environment |= {"TEST_RANKS": str(ranks * len(jobs)), "GLOO_SOCKET_IFNAME": "lo"}
    return project


def reports(project):
    return [json.loads(path.read_text()) for path in sorted(project.path.glob("models/*.json"))]


def run_as_neighbours(project, ranks, nodes):
    project.run("--gpu-nodes", str(nodes), "--gpu-gpus-per-node", "4", "--gpu-max-allocations", "1", "--cores", "16")
    assert [(one["job"], one["rank"], one["total"]) for one in reports(project)] == [
        (job, rank, ranks * int(job)) for job in JOBS for rank in range(ranks)
    ]
    assert len(allocations(project.seen())) == 1
    assert len({rank.node for rank in project.seen()}) == nodes


@pytest.mark.parametrize(
    ("rule", "framework"), [("lightning", "lightning"), ("torchrun", "torch"), ("accelerate", "accelerate")]
)
def test_on_one_node(anywhere, rule, framework):
    run_as_neighbours(prepare(anywhere, documented(f"rule {rule}:"), framework, 2), 2, 1)


@pytest.mark.parametrize(
    ("rule", "framework"),
    [("lightning_tasks", "lightning"), ("torchrun_nodes", "torch"), ("accelerate_nodes", "accelerate"), ("jax", "jax")],
)
def test_on_two_nodes(on_cluster, rule, framework):
    on_cluster.environment["TEST_NODES"] = "2"
    run_as_neighbours(prepare(on_cluster, documented(f"rule {rule}:"), framework, 4), 4, 2)


@pytest.mark.parametrize(
    ("resources", "command", "framework"),
    [
        ("tasks=2, gpus=2", "snakemake-gpu launch python", "lightning"),
        ('tasks=2, gpus=2, mpi="srun"', "srun python", "lightning"),
        ("gpus=2", "srun python", "lightning"),
        ("gpus=2", "torchrun --nproc-per-node 2", "lightning"),
        ("gpus=2", "torchrun --standalone --nproc-per-node 2", "torch"),
        ("gpus=2", "torchrun --rdzv-backend c10d --nproc-per-node 2", "torch"),
        ("gpus=2", "torchrun --master-port 29500 --nproc-per-node 2", "torch"),
        ('tasks=2, gpus=2, mpi="srun"', "srun python", "jax"),
    ],
)
def test_other_ways_to_write_it(slurm, resources, command, framework):
    rule = documented("rule lightning:").replace("gpus=2", resources).replace("python", command)
    project = prepare(slurm(), rule, framework, 2)
    if "mpi" in resources:  # the framework then looks up Slurm's name for the node
        project.write(f"127.0.0.1 localhost {socket.gethostname()} n1 n2\n", "hosts")
        program = f'mount --bind hosts /etc/hosts && exec {ROOT}/.venv-frameworks/bin/python "$@"'
        project.add_program("python", f"exec unshare --map-root-user --mount bash -c '{program}' - \"$@\"")
    run_as_neighbours(project, 2, 1)


@pytest.mark.parametrize("cause", ["time", "preemption"])
def test_lightning_stops_and_resumes_and_leaves_the_allocation_alone(slurm, cause):
    project = slurm(**PREEMPTIBLE, nodes=[Node(gpus=[("a100", 2)])])
    prepare(project, documented("rule lightning_resumes:"), "lightning", 2, jobs=["1"])
    project.environment["TEST_UNTIL_STOPPED"] = "1"
    advance = project.give_agents_a_clock()
    run = project.start("--default-resources", "runtime=20", "mem_mb=0", *["--retries", "1"] * (cause == "time"))
    run.wait_until(lambda: len(list(project.path.glob("models/*.trains"))) == 2, "both ranks trained")
    if cause == "time":
        advance(16 * 60)
    else:
        project.site.preempt()
    run.finish()
    assert [(one["total"], one["first_step"] > 0) for one in reports(project)] == [(2, True)] * 2
    assert not list(project.path.rglob("*.ckpt"))
    assert {job["Restarts"] for job in project.site.jobs()} == {"0"}


def test_a_second_job_finds_what_the_first_has_compiled(local):
    local.write(
        """
        import torch
        from torch._dynamo.utils import counters
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8))
        print(counters["inductor"]["fxgraph_cache_hit"])
        """,
        "compiles.py",
    )
    command = f"{ROOT}/.venv-frameworks/bin/python compiles.py > {{output}}"
    local.rules(first=(1, "gpus=1", command), second=(1, "gpus=1", command, "first")).run()
    assert local.contents() == {"first-0": "0", "second-0": "1"}
