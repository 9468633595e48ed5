"""What is left of a job's places, and its shapes there, after the site's refusals and the job's earlier starts."""

from collections.abc import Iterable
from dataclasses import replace

from snakemake_gpu_executor.model.config import PlannerConfig
from snakemake_gpu_executor.model.gpu_memory import SMALLER_VARIANT, by_name
from snakemake_gpu_executor.model.job import Job, JobClass
from snakemake_gpu_executor.model.ledger import HeldNode
from snakemake_gpu_executor.model.results import Need
from snakemake_gpu_executor.model.shapes import Candidate, NodeSet, Shape
from snakemake_gpu_executor.pool import retries
from snakemake_gpu_executor.pool.queues import Queues


def may_have_smaller_cards(job: Job, nodes: Iterable[HeldNode]) -> bool:
    """Return whether a job's nodes lie outside its first partition, and have the smaller variant of their model.

    A site may call both its 40 and its 80 GB cards a100, and only an agent can tell them apart.
    """
    if not job.shape.gpus or job.spec.request.options.partition:
        return False
    first = _first_partition(job)
    for node in nodes:
        card = by_name(node.gpu_model or "")
        if card and node.gpu_mb and node.gpu_mb <= SMALLER_VARIANT * card.most and node.name not in first.node_names:
            return True
    return False


def _first_partition(job: Job) -> NodeSet:
    return next(nodeset for nodeset, _ in job.spec.job_class.candidates if not nodeset.is_list)


def _in_first_partition(job: Job, candidates: Iterable[Candidate]) -> list[Candidate]:
    """Return the candidates on the nodes of the job's first partition, unless its rule names a list."""
    if job.spec.request.options.partition:
        return []
    names = _first_partition(job).node_names
    # A shape with a `card_mb` does not move into the held allocations of other partitions.
    return [
        Candidate(nodeset, replace(shape, card_mb=shape.card_mb or 0))
        for nodeset, shape in candidates
        if nodeset.node_names <= names
    ]


class OpenPlaces:
    def __init__(self, config: PlannerConfig, queues: Queues) -> None:
        self._config = config
        self._queues = queues

    def class_for_next_start(self, job: Job) -> JobClass:
        """Return the class with which a job waits. If all its places have refused, it tries them again."""
        needs = job.retries.needs
        # A job may start with less than its full time only while a rerun is left to make up for that.
        is_last_start = job.retries.reruns >= self._config.reruns(job.spec.request)
        needs_full_time = is_last_start or Need.FULL_TIME in needs
        candidates = self.open_candidates(job) or self._candidates(job)
        if is_last_start or Need.FIRST_CARDS in needs:  # Only a rerun can make up for a slower or smaller card.
            reference = job.spec.job_class.reference
            candidates = [one for one in candidates if one.nodeset.has_only_cards_of(reference)] or candidates
        if Need.FIRST_CARDS in needs:
            candidates = _in_first_partition(job, candidates) or candidates
        return job.spec.job_class.narrowed(tuple(candidates), needs_full_time)

    def _candidates(self, job: Job) -> list[Candidate]:
        job_class = job.spec.job_class
        if Need.OWN_ALLOCATION in job.retries.needs:
            job_class = job_class.as_solo(retries.WHY_OWN_ALLOCATION)
        tight_shapes = job.spec.tight_shapes or [shape for _, shape in job_class.candidates]
        return [
            Candidate(nodeset, self._shape_for_site(nodeset, shape, tight_shape))
            for (nodeset, shape), tight_shape in zip(job_class.candidates, tight_shapes, strict=True)
        ]

    def open_candidates(self, job: Job) -> list[Candidate]:
        """Return the job's candidates, without those that the site has refused."""
        return [one for one in self._candidates(job) if not self._why_refused(job, one.nodeset)]

    def _why_refused(self, job: Job, nodeset: NodeSet) -> str:
        return job.refused_in.get(nodeset) or self._queues.why_closed(nodeset)

    def _shape_for_site(self, nodeset: NodeSet, shape: Shape, tight_shape: Shape) -> Shape:
        """Return a job's shape, given what the site has refused so far."""
        mb_per_cpu = self._queues.default_memory(nodeset).per_cpu
        if self._queues.is_tight(nodeset) or mb_per_cpu:
            shape = tight_shape
        if mb_per_cpu:  # Memory cannot be asked for here, and comes only with CPUs.
            with_more_cpus = shape.paid_in_cpus(mb_per_cpu)
            if nodeset.node.holds(with_more_cpus.largest):
                return with_more_cpus
        return shape

    def refusals(self, job: Job) -> str:
        """Return why the site runs a job in none of its places."""
        nodesets = [nodeset for nodeset, _ in self._candidates(job) if not nodeset.is_list]
        if len(nodesets) == 1:
            return self._why_refused(job, nodesets[0])
        return " ".join(f"In {nodeset.label}: {self._why_refused(job, nodeset)}" for nodeset in nodesets)
