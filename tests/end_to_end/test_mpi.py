"""A real MPI program, with Debian's Open MPI and mpi4py."""

import functools
import socket
import subprocess
import sys

import pytest

from tests.conftest import require
from tests.harness import ONE_NODE, ROOT, allocations, assert_no_gpu_held_twice

PYTHON = "/usr/bin/python3"
RUN_PROGRAM = f'exec {PYTHON} -m mpi4py program.py "$@"'
# Each rank writes down what it saw, and the first prints the number of ranks and their sum.
PROGRAM = f"""
import os, subprocess, sys
from mpi4py import MPI

world = MPI.COMM_WORLD
subprocess.run([{sys.executable!r}, "-S", {str(ROOT / "tests/probe.py")!r}, *sys.argv[1:]], check=True)
total = world.allreduce(world.rank)
if world.rank == 0:
    print(world.size, total)
"""


@pytest.fixture
def with_mpi(slurm):
    is_installed = subprocess.run(["env", PYTHON, "-c", "import mpi4py"], capture_output=True).returncode == 0
    require(is_installed, "MPI IS NOT INSTALLED (apt-get install python3-mpi4py)")

    def make(**settings):
        project = slurm(**settings).write(PROGRAM, "program.py")
        project.add_program("mpi-probe", RUN_PROGRAM)
        project.environment |= {
            "OMPI_ALLOW_RUN_AS_ROOT": "1",
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
            # The sandbox's nodes are one machine, so ranks must not take each other's shared memory for their own.
            "OMPI_MCA_pml": "ob1",
            "OMPI_MCA_btl": "self,tcp",
            "OMPI_MCA_btl_tcp_if_include": "lo",
            "PMIX_MCA_gds": "hash",
        }
        return project

    return make


def in_a_network_namespace(test):
    """Run the test with an interface for each node, and no way out. The daemons of mpirun refuse to use loopback."""
    setup = """
        ip link set lo up
        ip link add n1 type veth peer name n2
        for i in 1 2; do
            ip address add 10.0.0.$i/24 dev n$i
            ip link set n$i up
        done
        exec "$@"
    """
    in_namespace = ["unshare", "--net", "sh", "-ec", setup, "sh"]

    @functools.wraps(test)
    def run(**fixtures):
        if "n1" in dict(socket.if_nameindex()).values():
            test(**fixtures)
            return
        if subprocess.run([*in_namespace, "true"]).returncode:
            pytest.skip("a network namespace needs root and iproute2")
        again = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", f"{__file__}::{test.__name__}"]
        output = subprocess.run([*in_namespace, *again], stdout=subprocess.PIPE, text=True).stdout
        assert " 1 passed" in output.splitlines()[-1], output

    return run


def test_in_a_rule_with_one_task(with_mpi):
    project = with_mpi().rules(
        bare=(1, "gpus=1", "mpi-probe > {output}"),
        srun=(1, "gpus=1", "srun --mpi=pmix mpi-probe > {output}"),
    )
    project.run(*ONE_NODE)
    assert project.contents() == {"bare-0": "1 0", "srun-0": "1 0"}


def test_on_two_nodes_beside_another_job(with_mpi):
    resources = 'nodes=2, tasks=4, gpus_per_task=1, mpi="srun"'
    project = with_mpi(conf=["MpiDefault=pmix"]).rules(
        named=(1, resources, "{resources.mpi} --mpi=pmix mpi-probe meet=8 > {output}"),
        launched=(1, resources, "snakemake-gpu launch mpi-probe meet=8 > {output}"),
    )
    offered = project.site.run("srun", "--mpi=list")
    assert "pmi2" in offered
    if "pmix" not in offered:
        pytest.skip("this Slurm was built without PMIx")
    project.run("--gpu-nodes", "2", *ONE_NODE)
    assert project.contents() == {"named-0": "4 6", "launched-0": "4 6"}
    seen = project.seen()
    assert len({(rank.name, rank.node) for rank in seen}) == 4
    assert len(allocations(seen)) == 1
    assert_no_gpu_held_twice(seen)


@in_a_network_namespace
def test_under_mpirun_the_ranks_of_a_node_see_the_jobs_gpus_there(with_mpi):
    project = with_mpi().rules(
        alone=(1, "gpus=1", "mpirun mpi-probe > {output}"),
        near=(1, 'nodes=1, tasks=2, gpus=2, mpi="mpirun"', "as-node {resources.mpi} mpi-probe meet=6 > {output}"),
        far=(1, 'nodes=2, tasks=4, gpus_per_task=1, mpi="mpirun"', "as-node mpirun mpi-probe meet=6 > {output}"),
    )
    # On a cluster the host has its node's name, and mpirun then needs no daemon for it.
    project.write(f"127.0.0.1 localhost n1 n2 {socket.gethostname()}\n", "hosts")
    script = 'mount --bind hosts /etc/hosts && hostname $SLURMD_NODENAME && exec "$@"'
    project.add_program("as-node", f"exec unshare --uts --mount sh -c '{script}' sh \"$@\"")
    # Open MPI 6 sends nothing to another node that has the same address.
    project.add_program("mpi-probe", f"export OMPI_MCA_btl_tcp_if_include=$SLURMD_NODENAME; {RUN_PROGRAM}")
    project.environment["OMPI_MCA_reachable"] = "weighted"
    project.run("--gpu-nodes", "2", *ONE_NODE)
    assert project.contents() == {"alone-0": "1 0", "near-0": "2 1", "far-0": "4 6"}
    seen = project.seen()
    assert sorted((rank.name, len(rank.gpus)) for rank in seen) == [
        ("alone-0", 1),
        *[("far-0", 2)] * 4,
        *[("near-0", 2)] * 2,
    ]
    assert len({rank.node for rank in project.seen("far")}) == 2
    assert_no_gpu_held_twice(seen)


def test_the_daemons_of_any_mpirun_get_the_jobs_gpus_and_no_neighbours(slurm):
    """From 23.11 on, Slurm has every mpirun pass this option, which stands for all GPUs of the allocation."""
    command = "srun --external-launcher --nodes=2 --ntasks=2 probe meet=4"
    project = slurm().rules(work=(2, 'nodes=2, tasks=4, gpus_per_task=1, mpi="mpirun"', command))
    project.run("--gpu-nodes", "2", *ONE_NODE)
    seen = project.seen()
    assert len(allocations(seen)) == 1
    assert [len(daemon.gpus) for daemon in seen] == [2] * 4
    assert len({(daemon.node, gpu) for daemon in seen for gpu in daemon.gpus}) == 8
