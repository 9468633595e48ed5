"""Works out the part of a GPU that a sharer gets, from what agents report of the cards and of earlier jobs.

    gpus="0.5"    The part is as stated.
    gpus="20GB"   The part is that size over the smallest card that the job may get. A card's
                  memory is guessed from its name until an agent has seen it.
    gpus="auto"   The rule's first jobs get whole GPUs. Their samples then give a size, and a number of
                  sharers, as `model/usage.py` explains.

A part is never smaller than the number of sharers calls for, since a step holds CPUs and memory
for each of its seats. A job whose `Retries` need a GPU of its own gets a whole one.
"""

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from snakemake_gpu_executor.fit.candidates import fit, tight_shapes
from snakemake_gpu_executor.fit.gpu_memory import cards_of
from snakemake_gpu_executor.model.allocation import Allocation, Stage
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.gpu_memory import CONTEXT_MB, NO_CARDS, Cards, hidden_places, place
from snakemake_gpu_executor.model.job import Job, JobClass, PartitionList, SharingRequest
from snakemake_gpu_executor.model.request import MAX_SHARERS, Request
from snakemake_gpu_executor.model.results import FailureCause, Need, RetryPolicy
from snakemake_gpu_executor.model.scheduling import Grant, GrantedNode
from snakemake_gpu_executor.model.shapes import Candidate, NodeSet, Shape
from snakemake_gpu_executor.model.usage import ObservedUsage
from snakemake_gpu_executor.pool.dag import Dag
from snakemake_gpu_executor.pool.events import DagNodeSpec
from snakemake_gpu_executor.pool.samples import WHOLE_GPUS, Samples
from snakemake_gpu_executor.pool.turn import Turn
from snakemake_gpu_executor.protocol.messages import GpuShare

# An MPS server takes at most so many clients on one GPU.
MAX_MPS_CLIENTS = 48

UNKNOWN_CARDS = (
    "The GPUs' memory is unknown, since NVML cannot be used on their node, so jobs with a size such as "
    'gpus="8GB" get whole GPUs. To share them, set --gpu-device-memory.'
)
UNCHECKED_CARDS = (
    "NVML cannot be used on a node, so gpu_mem_mb is checked there only if the GPUs' model name tells their memory."
)
TOO_MANY_RERUNS = (
    "Many jobs of rule {} had to run again on a GPU of their own after sharing one, so for a while all get a whole GPU."
)
MIXED_CARDS = (
    "The GPUs of {} differ in memory, and all count as the smallest. To use the large ones, name them in gpu_model, "
    "or on a workstation in --gpu-devices."
)


class Fit(NamedTuple):
    job_class: JobClass
    tight_shapes: tuple[Shape, ...]


class _Question(NamedTuple):
    """All of a job that its shape depends on."""

    sharing: SharingRequest
    needs_own_gpu: bool
    concurrent_sharers: int


class Answer(NamedTuple):
    candidates: tuple[Candidate, ...]
    tight_shapes: tuple[Shape, ...]


class Sizer:
    def __init__(self, turn: Turn, cards_seen: Mapping[str, int], samples: Samples) -> None:
        self._turn = turn
        self._samples = samples
        # This is replaced, and never changed.
        self.cards = Cards(turn.config.device_memory, dict(cards_seen), remembered=frozenset(cards_seen))
        self._sharers_in_pool = Counter[str]()  # The key is the rule, here and in the next.
        self._concurrent_sharers = Counter[str]()  # So many sharers may run at once with a job of the rule.
        self._answers: dict[_Question, Answer | str] = {}  # A text says why no card can hold the job.
        self._cached_fit = functools.lru_cache(maxsize=4096)(self._fit_on_cards)
        self._has_sizes = False  # Some job asks for a size or "auto".

        # These say what has happened since `refresh` was last called.
        self._cards_before = self.cards
        self._has_new_sharers = False
        self._has_new_dag = False

    # Learning

    def note_dag(self, dag_nodes: Sequence[DagNodeSpec]) -> None:
        sharers = [dag_node for dag_node in dag_nodes if dag_node.sharing]
        if sharers:
            self._has_new_dag = True
            self._has_sizes |= any(dag_node.sharing and dag_node.sharing.request.is_sized for dag_node in sharers)
            self._expect_sharers(_sharers_by_level(dag_nodes))

    def note_arrival(self, job: Job) -> None:
        self._sharers_in_pool[job.job_class.rule] += 1
        self._has_new_sharers = True
        self._has_sizes |= job.spec.request.is_sized

    def note_departure(self, job: Job) -> None:
        self._sharers_in_pool[job.job_class.rule] -= 1

    def note_grant(self, grant: Grant, nodeset: NodeSet) -> None:
        measured = self.cards.measured
        for node in grant.nodes:
            if node.size.gpus:
                _note_card(measured, node, nodeset)
                if node.gpus_differ and self._has_sizes:
                    self._turn.say_once(MIXED_CARDS.format(node.name), warning=True)
        if measured != self.cards.measured:
            self.cards = self.cards.with_measured(measured)

    def _expect_sharers(self, counts: Mapping[str, int]) -> bool:
        """Raise the number of concurrent sharers for each rule. Return whether any has risen."""
        has_risen = False
        for rule, count in counts.items():
            if min(count, MAX_SHARERS) > self._concurrent_sharers[rule]:
                self._concurrent_sharers[rule] = min(count, MAX_SHARERS)
                has_risen = True
        return has_risen

    def refresh(self) -> bool:
        """Take in the turn's news. Return whether sharers that were sized before must be sized again."""
        news = self._samples.take_news()
        is_stale = self._has_new_dag or news.has_new_coverage
        if self._has_new_sharers:
            rules = +self._sharers_in_pool
            is_stale |= self._expect_sharers(dict.fromkeys(rules, rules.total()))
        if is_stale:
            self._answers = {}
        elif news.has_new_usage or self._do_cards_differ():
            before = self._answers
            self._answers = {}
            is_stale = any(self._answer(question) != answer for question, answer in before.items())
        self._cards_before = self.cards
        self._has_new_sharers = self._has_new_dag = False
        return is_stale

    def _do_cards_differ(self) -> bool:
        """Most nodes turn out to be like the others, and thousands of sizes take seconds to fit again."""
        if self.cards is self._cards_before:
            return False
        asked = (question.sharing for question in self._answers)
        sized = (sharing for sharing in asked if sharing.request.is_sized or sharing.request.depends_on_cards)
        pairs = ((self._cards_before, self.cards), (self._cards_before.certain, self.cards.certain))
        # A rule may name several models, so the cards of all are compared.
        for options, listed in {(replace(one.request.options, gpu_model=None), one.partitions) for one in sized}:
            for partition in listed.partitions:
                for old, new in pairs:
                    before = cards_of(partition.nodes, options, partition.name, old)
                    if before != cards_of(partition.nodes, options, partition.name, new):
                        return True
        return False

    # Sizing

    def fit_job(self, job: Job) -> Fit | str:
        """Return the sharer's class as of now, or why no card can hold it."""
        assert job.spec.sharing
        needs_own_gpu = Need.OWN_GPU in job.retries.needs or (job.spec.request.is_auto and job.spec.updates_outputs)
        usage = self._samples.usage_of(job.spec.sharing.usage_key)
        if usage and usage.needs_own_gpu:
            needs_own_gpu = True
            self._turn.say_once(TOO_MANY_RERUNS.format(job.job_class.rule), warning=True)
        elif usage and job.spec.request.is_auto:
            needs_own_gpu |= not usage.covers(job.spec.job_key, job.spec.input_bytes)
        return self._fit(job.spec.job_class, job.spec.sharing, needs_own_gpu)

    def resize_dag(self, dag: Dag) -> bool:
        """Size the sharers of the DAG again, so that the planner requests ahead rightly. Return whether any changed."""
        has_changed = False
        for dag_node in dag.dag_nodes.values():
            if dag_node.sharing:
                found = self._fit(dag_node.job_class, dag_node.sharing, needs_own_gpu=False)
                if isinstance(found, Fit) and found.job_class is not dag_node.job_class:
                    dag.set_class(dag_node, found.job_class)
                    has_changed = True
        return has_changed

    def _fit(self, job_class: JobClass, sharing: SharingRequest, needs_own_gpu: bool) -> Fit | str:
        answer = self._answer(_Question(sharing, needs_own_gpu, self._concurrent_sharers[job_class.rule]))
        if isinstance(answer, str):
            return answer
        return Fit(job_class.placed(answer.candidates), answer.tight_shapes)

    def _answer(self, question: _Question) -> Answer | str:
        if question not in self._answers:
            try:
                self._answers[question] = self._choose_part(question)
            except GpuError as error:
                self._answers[question] = str(error)
        return self._answers[question]

    def _choose_part(self, question: _Question) -> Answer:
        config = self._turn.config
        request = question.sharing.request
        partitions = question.sharing.partitions
        # A part under "auto" is an estimate, so it is used only if a rerun can make up for a wrong one.
        if question.needs_own_gpu or (request.is_auto and not config.reruns(request)):
            return self.fit_request(replace(request, fraction=None), partitions)
        if not request.is_sized:
            return self.fit_request(request, partitions)

        whole = self.fit_request(request, partitions)
        max_sharers = min(question.concurrent_sharers, config.max_jobs, MAX_MPS_CLIENTS if config.mps else MAX_SHARERS)
        shared_request = replace(request, max_sharers=int(max_sharers))
        usage = self._samples.usage_of(question.sharing.usage_key)
        if usage:
            nodeset = whole.candidates[0].nodeset
            gpus = min(nodeset.capacity, config.max_gpus or math.inf, nodeset.limits.user[0])
            jobs_per_gpu = min(question.concurrent_sharers, config.max_jobs) / max(gpus, 1)
            sharers = usage.sharers.number(jobs_per_gpu, time_limit=request.runtime or nodeset.default_time)
            shared_request = _with_usage(shared_request, usage, sharers)
        if not shared_request.gpu_mb or whole.candidates[0].nodeset.solo:
            return whole
        with contextlib.suppress(GpuError):  # What was observed may be more than the site lets a job ask for.
            shared = self.fit_request(shared_request, partitions)
            nodeset, shape = shared.candidates[0]
            if shape.fraction and not nodeset.solo and (shape.seats > 1 or not usage):
                return shared
        return whole

    def fit_request(self, request: Request, listed: PartitionList) -> Answer:
        """Fit a request to the cards as they are known now. Raise `GpuError` if it fits nowhere."""
        return self._cached_fit(request, listed, self.cards if request.depends_on_cards else NO_CARDS)

    def _fit_on_cards(self, request: Request, listed: PartitionList, cards: Cards) -> Answer:
        config = self._turn.config
        candidates = fit(request, listed.partitions, config, cards=cards)
        tight = fit(request, listed.partitions, config, exact_memory=True, cards=cards)
        return Answer(candidates, tight_shapes(candidates, tight))

    # Starting

    def retry_on(self, job: Job) -> tuple[FailureCause, ...]:
        """Return the failures that may come from sharing a GPU, or from a limit that the rule did not state."""
        request = job.spec.request
        if not job.shape.fraction or not self._turn.config.reruns(request) or Need.OWN_GPU in job.retries.needs:
            return ()
        causes = [FailureCause.GPU_FAULT, FailureCause.GPU_REFUSED]
        # We have divided the GPU's default memory among its sharers. Alone, a job with "auto" has padding too.
        if request.is_auto or not request.names_memory:
            causes.append(FailureCause.MAIN_MEMORY)
        if not request.gpu_mb:  # No log can be relied on to show that the job's part was too small.
            causes += [FailureCause.ERROR, FailureCause.GPU_MEMORY, FailureCause.TIME]
        if not request.gpu_mb and not job.spec.updates_outputs:
            causes.append(FailureCause.SUSPECT_RESULT)
        return tuple(causes)

    def gpu_share(self, job: Job, policy: RetryPolicy) -> GpuShare:
        """Return what the agent must know of the job's part, and warn if a job that could share gets a whole GPU."""
        request = job.spec.request
        shape = job.shape
        if request.gpu_mb and not shape.card_mb and not all(self.cards.seen.values()):
            self._turn.say_once(UNKNOWN_CARDS, warning=True)
        if request.min_card_mb and not all(self.cards.seen.values()):
            self._turn.say_once(UNCHECKED_CARDS, warning=True)
        if request.is_auto and not policy.max_reruns:
            why = "its jobs may not be run again (--gpu-max-reruns, gpu_reruns)"
            self._turn.say_once(WHOLE_GPUS.format(job.job_class.rule, why), warning=True)
        if not request.may_share:
            return GpuShare()
        own_mb = request.gpu_mb
        if request.is_auto and shape.fraction and shape.card_mb:
            own_mb = int(shape.fraction * shape.card_mb) - CONTEXT_MB
        usage = self._samples.usage_of(job.spec.sharing.usage_key) if job.spec.sharing else None
        is_checked = FailureCause.SUSPECT_RESULT in policy.retry_on
        return GpuShare(
            mb=own_mb,
            is_measured=request.is_auto,
            # A limit that the rule did not state must not fail a job that cannot run again.
            limits_torch=bool(request.gpu_mb or policy.max_reruns),
            uses_mps=Need.NO_MPS not in job.retries.needs,
            min_mb=usage.min_gpu_mb if usage and is_checked else 0,
            max_mb=usage.suspect_above_mb if usage and is_checked and request.is_auto else None,
            checks_logs=is_checked,
        )


def places_to_keep(allocations: Iterable[Allocation], changes: Mapping[JobClass, JobClass]) -> Counter[JobClass]:
    """Count the waiting jobs that should keep their old class, given the new class for each old one.

    A job keeps its old shape if an allocation was already requested for it that cannot hold the new
    one, as when more sharers need more CPUs. Resubmitting would lose its place in the queue.
    """
    kept = Counter[JobClass]()
    for allocation in allocations:
        if not _has_place_in_queue(allocation):
            continue
        for old in allocation.sized_for:
            new = changes.get(old)
            if not new or new.nodeset.options != old.nodeset.options:
                continue
            if _is_enough(old.shape, new.shape) and not allocation.ledger.could_hold(new.shape, new.nodeset.options):
                kept[old] += 1
    return kept


def _has_place_in_queue(allocation: Allocation) -> bool:
    """Whether the allocation is submitted and unused, and waits for other users rather than for our own jobs."""
    if not allocation.takes_work or allocation.stage is Stage.PLANNED or allocation.placements:
        return False
    return allocation.has_begun or not (allocation.waits_for_us or allocation.has_skewed_wait)


def _is_enough(old: Shape, new: Shape) -> bool:
    if not old.fraction:
        return True
    return old.fraction >= (new.fraction or 1) and old.seat.holds(new.seat)


def _note_card(seen: dict[str, int], node: GrantedNode, nodeset: NodeSet) -> None:
    """Enter the memory of a node's cards, or 0 if its agent could not tell and nothing is known."""
    options = nodeset.options
    if node.name in nodeset.node_names:
        key = place(replace(options, gpu_model=node.gpu_model or options.gpu_model), node.name)
        seen[key] = node.gpu_mb or seen.get(key, 0)
        return
    # The site hides its nodes, so only the smallest and the largest card can be kept.
    for key, pick in zip(hidden_places(options, nodeset.partition), (min, max), strict=True):
        known = [mb for mb in (node.gpu_mb, seen.get(key)) if mb]
        seen[key] = pick(known, default=0)


def _sharers_by_level(dag_nodes: Sequence[DagNodeSpec]) -> Counter[str]:
    """Estimate how many sharers can run at once: for each rule, the widest DAG level that holds one of its jobs."""
    levels: dict[int, int] = {}
    for dag_node in dag_nodes:
        levels[dag_node.number] = max((levels.get(number, 0) for number in dag_node.needs), default=0)
        if dag_node.sharing:
            levels[dag_node.number] += 1
    sharers = [dag_node for dag_node in dag_nodes if dag_node.sharing]
    widths = Counter(levels[dag_node.number] for dag_node in sharers)
    widest = Counter[str]()
    for dag_node in sharers:
        rule = dag_node.job_class.rule
        widest[rule] = max(widest[rule], widths[levels[dag_node.number]])
    return widest


def _with_usage(request: Request, usage: ObservedUsage, sharers: int) -> Request:
    """Sharers split a GPU's default CPUs and memory, so a job that declares none is given what it uses."""
    return replace(
        request,
        gpu_mb=usage.size_mb,
        max_sharers=min(request.max_sharers, sharers),
        mem_mb=request.mem_mb if request.names_memory else usage.mem_mb,
        cpus_per_task=request.cpus_per_task if request.names_cpus else usage.cpus,
        names_cpus=True,
    )
