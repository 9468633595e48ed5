"""When the run should end, as the list scheduler plays it."""

from typing import NamedTuple

from snakemake_gpu_executor.policy.drafts import Offer
from snakemake_gpu_executor.policy.future import Future
from snakemake_gpu_executor.policy.play import Play
from snakemake_gpu_executor.policy.snapshot import Snapshot


class Forecast(NamedTuple):
    """In seconds from now, over the samples."""

    earliest: float
    latest: float
    is_partial: bool  # a checkpoint hides further jobs, or they lie beyond what a plan looks at


def forecast(snapshot: Snapshot) -> Forecast:
    future = Future(snapshot)
    offers = {nodeset: Offer(width=queue.width) for nodeset, queue in snapshot.queues.items()}
    ends = [Play(future, sample, offers).run().finish for sample in range(future.samples)]
    vertices = snapshot.vertices.values()
    is_partial = any(vertex.checkpoint or (vertex.unmet and vertex not in future.coming) for vertex in vertices)
    return Forecast(min(ends), max(ends), is_partial or snapshot.dag_is_changing)
