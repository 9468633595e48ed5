"""Where a job's processes meet, and the variables from which the frameworks learn that and their ranks."""

import random
import socket
from collections.abc import Sequence

from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.layout import Layout

PORTS = range(20000, 29400)  # below the ephemeral ports, and below PyTorch's defaults


def claim_port() -> tuple[int, socket.socket]:
    """A free port, and a lock on it that every job on this node respects until the socket is closed."""
    for port in random.SystemRandom().sample(PORTS, 500):
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0snakemake-gpu-port-{port}")
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
        except OSError:
            claim.close()
        else:
            return port, claim
    raise GpuError(f"No port from {PORTS.start} to {PORTS.stop - 1} is free on this node for MASTER_PORT.")


def master(layout: Layout) -> str:
    """Called on the job's first node."""
    return socket.gethostname() if len(layout.parts) > 1 else "127.0.0.1"


def job_variables(layout: Layout, port: int) -> dict[str, str]:
    """In place of defaults that are fixed, or derived from the allocation's id."""
    # Where the site's launcher orders the nodes, we cannot know which will be the first.
    endpoint = {"PET_RDZV_ENDPOINT": f"127.0.0.1:{port}"} if len(layout.parts) == 1 else {}
    return {**endpoint, **dict.fromkeys(("MASTER_PORT", "PET_MASTER_PORT", "JAX_COORDINATOR_PORT"), str(port))}


def task_variables(layout: Layout, rank: int, port: int, master: str, command: Sequence[str]) -> dict[str, str]:
    part, local_rank = layout.ranks()[rank]
    size, node_rank = len(layout.ranks()), layout.parts.index(part)
    values = {
        **job_variables(layout, port),
        "RANK": rank,
        "LOCAL_RANK": local_rank,
        "NODE_RANK": node_rank,
        "WORLD_SIZE": size,
        "LOCAL_WORLD_SIZE": part.tasks,
        "MASTER_ADDR": master,
        "PET_RDZV_ENDPOINT": f"{master}:{port}",
        "JAX_COORDINATOR_ADDRESS": f"{master}:{port}",
    }
    if "--standalone" not in command:  # which would wait for the other nodes, in a meeting of its own
        values |= {"PET_NNODES": size, "PET_NODE_RANK": rank}  # to torchrun, each of its copies is a node
    if own := layout.gpus_per_task:
        values["JAX_LOCAL_DEVICE_IDS"] = ",".join(map(str, range(own)))
    elif part.gpus:
        values["JAX_LOCAL_DEVICE_IDS"] = ",".join(map(str, range(local_rank % part.gpus, part.gpus, part.tasks)))
    return {name: str(value) for name, value in values.items()}
