"""Gives a job more of what it, or a job like it, has lacked.

A *shortage* is an amount with which a job has failed for want of more. If Snakemake makes another attempt, and the rule
does not itself ask for more by then, that attempt gets twice the amount, or a larger card. So do the rule's other jobs
whose inputs are as large, until one as large turns out to need no more than it declares.

No job is refused for what is raised here. It gets as much as the site allows, and the user is told.
"""

import bisect
import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from msgspec import structs

from snakemake_gpu_executor.fit.gpu_memory import cards_of
from snakemake_gpu_executor.model import quantities
from snakemake_gpu_executor.model.cluster import Size, matching_models
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.gpu_memory import SMALLER_VARIANT, USAGE_MARGIN, Cards
from snakemake_gpu_executor.model.job import Job, JobSpec, PartitionList, SharingRequest, job_class_of
from snakemake_gpu_executor.model.request import Request
from snakemake_gpu_executor.model.results import Result
from snakemake_gpu_executor.model.scheduling import Excess
from snakemake_gpu_executor.pool.sizing import Sizer
from snakemake_gpu_executor.pool.turn import Turn

# Inputs count as being as large as others down to this part of their size.
SAME_SIZE = 0.99

# After a refusal an amount is halved toward what was granted before, until it is within this factor of that.
MIN_WORTHWHILE_RAISE = 1.3

_NAMES_BY_EXCESS = {Excess.MEMORY: quantities.MAIN_MEMORY, Excess.TIME: (quantities.RUNTIME,)}

# A rule, and the name of a quantity.
Key = tuple[str, str]


class Shortage(NamedTuple):
    lacked: int
    declared: int  # The job's rule gave it this much, or 0. Jobs that declare less are of another kind.


class Inputs(NamedTuple):
    """The sizes of input, in bytes, of the jobs that news concerns."""

    smallest: float = 0
    largest: float = math.inf

    def include(self, job: Job) -> bool:
        return self.smallest <= (job.spec.input_bytes or 0) <= self.largest


class Shortages:
    """Each method that learns returns the inputs of the rule's jobs that should be looked at again."""

    def __init__(self, turn: Turn, sizer: Sizer) -> None:
        self._turn = turn
        self._sizer = sizer
        self._smallest_inputs: dict[Key, dict[Shortage, int]] = {}  # The smallest input that has had each shortage.
        self._largest_enough: dict[Key, int] = {}  # A job with so large an input needed no more than it declared.
        self._raised_by_rule: set[Key] = set()  # The rule asks for more at each attempt, and so is left to that.
        self._capped = functools.lru_cache(maxsize=1024)(self._cap)

    # Learning

    def note_failure(self, job: Job) -> list[Inputs]:
        """Take in what a job lacked in an attempt that Snakemake will repeat."""
        input_bytes = job.spec.input_bytes or 0
        news = []
        for name, lacked in job.retries.lacked.items():
            shortage = Shortage(lacked, quantities.of(job.arrived_as.request).get(name, 0))
            smallest_inputs = self._smallest_inputs.setdefault((job.job_class.rule, name), {})
            before = smallest_inputs.get(shortage, math.inf)
            if input_bytes < before:
                smallest_inputs[shortage] = input_bytes
                news.append(Inputs(SAME_SIZE * input_bytes, SAME_SIZE * before))
        return news

    def note_arrival(self, spec: JobSpec) -> list[Inputs]:
        """Find out from a retry whether its rule raises a quantity itself."""
        declared = spec.declared_quantities
        keys = {
            (spec.job_class.rule, name)
            for name, lacked in spec.retries.lacked.items()
            if declared.get(name, 0) > lacked or not _applies(name, spec.request)
        }
        news = [] if keys <= self._raised_by_rule else [Inputs()]
        self._raised_by_rule |= keys
        return news

    def note_success(self, job: Job, result: Result) -> list[Inputs]:
        """Note of which quantities a first attempt needed no more than its rule declares."""
        if not job.spec.will_retry or job.spec.attempt > 1:
            return []
        declared = job.arrived_as.declared_quantities
        granted = quantities.of(job.spec.request)
        needed = _needed(job, result)
        input_bytes = job.spec.input_bytes or 0
        news = []
        for name in quantities.NAMES:
            key = (job.job_class.rule, name)
            least_lacked = min((shortage.lacked for shortage in self._smallest_inputs.get(key, ())), default=0)
            # A job that names no card may have had a large one by chance.
            ran_as_declared = granted.get(name) == declared.get(name) and name != quantities.CARD
            before = self._largest_enough.get(key, -1)
            if (ran_as_declared or needed[name] <= least_lacked) and input_bytes > before:
                self._largest_enough[key] = input_bytes
                if least_lacked:
                    news.append(Inputs(before, input_bytes))
        return news

    # Raising

    def spec_for(self, job: Job) -> JobSpec:
        """Return the job as it should wait from now on."""
        base = job.arrived_as
        if not base.partitions or not (base.attempt > 1 or self._smallest_inputs):
            return job.spec
        request = base.request
        for name in quantities.NAMES:
            if _applies(name, base.request):
                request = self._with_more(job, request, name)
        if request == job.spec.request:
            return job.spec
        return base if request == base.request else self._fitted(base, request)

    def _with_more(self, job: Job, request: Request, name: str) -> Request:
        """Return the request with as much of one quantity as the job should have and can get."""
        base = job.arrived_as
        assert base.partitions
        declared = base.declared_quantities.get(name, 0)
        lacked = max(job.retries.lacked.get(name, 0), self._lacked_by_others(base, name))
        wanted = declared if declared > lacked else _more_than(name, lacked)
        present = quantities.of(request).get(name, 0)
        if wanted <= present:
            return request

        allowed = int(min(wanted, base.ceilings.get(name, math.inf), job.refused_above.get(name, math.inf)))
        raised = request
        if name == quantities.CARD and wanted > declared:
            raised = _in_own_places(base, request)
            allowed = int(min(allowed, self._largest_card(raised, base.partitions)))
            if allowed < wanted and name not in job.retries.lacked:
                return request  # A sharer would give up sharing for nothing.
        granted = max(self._capped(raised, base.partitions, name, allowed, self._sizer.cards), present)
        self._announce(job, name, wanted, granted, lacked if declared <= lacked else 0)
        return quantities.applied(raised, {name: granted}) if granted > present else request

    def _largest_card(self, request: Request, listed: PartitionList) -> float:
        """Unseen nodes count as being like the seen ones here. Trying each would cost a wait in the queue."""
        names = (request.options.partition or "").split(",")
        options = replace(request.options, gpu_model=None)
        wanted_models = (request.options.gpu_model or "").split(",")
        sizes = []
        for partition in listed.partitions:
            if partition.name in names or not request.options.partition:
                for (_, model), nodes in cards_of(partition.nodes, options, partition.name, self._sizer.cards).items():
                    if any(not wanted or matching_models(wanted, [model]) for wanted in wanted_models):
                        sizes += [card.most for card in nodes]
        return max(sizes, default=math.inf)

    def _lacked_by_others(self, spec: JobSpec, name: str) -> int:
        key = (spec.job_class.rule, name)
        input_bytes = spec.input_bytes or 0
        if key in self._raised_by_rule or input_bytes <= self._largest_enough.get(key, -1):
            return 0
        declared = spec.declared_quantities.get(name, 0)
        lacked = (
            shortage.lacked
            for shortage, smallest_input in self._smallest_inputs.get(key, {}).items()
            if input_bytes >= SAME_SIZE * smallest_input and declared >= SAME_SIZE * shortage.declared
        )
        return max(lacked, default=0)

    def _cap(self, request: Request, partitions: PartitionList, name: str, wanted: int, cards: Cards) -> int:
        """Return the most up to `wanted` that the site grants, or 0. `cards` is only here to key the cache."""

        def is_granted(amount: int) -> bool:
            return self._is_granted(quantities.applied(request, {name: amount}), partitions)

        if is_granted(wanted):
            return wanted
        return _largest(is_granted, wanted, _step(name))

    def _is_granted(self, request: Request, partitions: PartitionList) -> bool:
        try:
            candidates, tight_shapes = self._sizer.fit_request(request, partitions)
        except GpuError:
            return False
        seconds = 0 if request.resumes else request.runtime or 0
        return any(
            nodeset.limits.hold(reduce(Size.plus, shape.parts) if shape.seats == 1 else shape.need, seconds)
            for (nodeset, _), shape in zip(candidates, tight_shapes, strict=True)
        )

    def _fitted(self, base: JobSpec, request: Request) -> JobSpec:
        assert base.partitions
        candidates, tight_shapes = self._sizer.fit_request(request, base.partitions)
        old = base.job_class
        job_class = job_class_of(
            old.rule,
            candidates,
            request.runtime,
            old.remembered,
            old.priority,
            input_bytes=old.input_bytes,
            resumes=old.resumes,
        )
        sharing = None
        if base.sharing or request.min_card_mb:
            usage_key = base.sharing.usage_key if base.sharing and request.may_share else None
            sharing = SharingRequest(request, base.partitions, usage_key)
        return structs.replace(base, job_class=job_class, request=request, tight_shapes=tight_shapes, sharing=sharing)

    def _announce(self, job: Job, name: str, wanted: int, granted: int, lacked: int) -> None:
        """Tell the user what a job gets. `lacked` is 0 if the rule itself has asked for `wanted`."""
        spec = job.arrived_as
        is_own = spec.attempt > 1 and (name in job.retries.lacked or not lacked)
        subject = f"Attempt {spec.attempt} of {spec.label},"
        if not is_own:
            subject = f"Each waiting job of rule {spec.job_class.rule} whose input is as large as one that failed"
        if name == quantities.CARD and lacked:
            text = "waits for a larger card."
            if granted < wanted:
                text = (
                    "gets no larger card, since the nodes that it may use have none. "
                    "To reach others, give the rule gpu_mem_mb, or use --gpu-partitions."
                )
        elif granted < wanted:
            why = "the site has refused more" if name in job.refused_above else "that is the most that it may have here"
            got = quantities.describe(name, granted or lacked)
            text = f"gets {got} in place of {quantities.describe(name, wanted)}, since {why}."
        elif lacked:
            text = f"gets {quantities.describe(name, granted)}, since half of that was too little."
        else:
            return
        self._turn.say_once(f"{subject} {text}", warning=granted < wanted)


def lowered_after_refusal(job: Job, excess: Excess) -> dict[str, int]:
    """Return the job's `refused_above` once the site has refused it for a limit that it does not publish."""
    first = quantities.of(job.arrived_as.request)
    lowered = {}
    for name, amount in quantities.of(job.spec.request).items():
        granted_before = max(first.get(name, 0), job.retries.lacked.get(name, 0))
        if amount <= granted_before:
            continue
        lowered[name] = granted_before
        if granted_before and amount > MIN_WORTHWHILE_RAISE * granted_before and name != quantities.CARD:
            step = _step(name)
            lowered[name] = (amount + granted_before) // (2 * step) * step
    blamed = {name: amount for name, amount in lowered.items() if name in _NAMES_BY_EXCESS.get(excess, ())}
    return {**job.refused_above, **(blamed or lowered)}


def quantities_of_start(job: Job) -> dict[str, int]:
    """Return what a job starts with. Where it declares no memory or time, that is what the site gives it."""
    request = job.spec.request
    place = job.spec.job_class.place_for(job.nodeset, nodes_are_known=True)
    defaults: Mapping[str, float] = {
        quantities.memory_name(request): place.shape.seat.mem_mb,
        quantities.RUNTIME: place.limit,
    }
    found = {name: int(amount) for name, amount in defaults.items() if 0 < amount < math.inf} | quantities.of(request)
    unused_names = set(quantities.MAIN_MEMORY) - {quantities.memory_name(request)}
    return {name: amount for name, amount in found.items() if name not in unused_names}


def _applies(name: str, request: Request) -> bool:
    """Return whether a request is written in that quantity. A rule may go from a size to a whole GPU by `attempt`."""
    if name in quantities.MAIN_MEMORY:
        return name == quantities.memory_name(request) or name in quantities.of(request)
    return name != quantities.GPU_SIZE or bool(request.gpu_mb)


def _needed(job: Job, result: Result) -> dict[str, float]:
    """Return what would have been enough for a job that has succeeded, or infinity where that is not known."""
    usage = result.usage
    mem_mb = USAGE_MARGIN * usage.get("mem_mb", math.inf)
    gpu_mb = USAGE_MARGIN * usage["gpu_mem_mb"] if usage.get("gpu_processes") else math.inf
    return {
        "mem_mb": mem_mb,
        "mem_mb_per_cpu": mem_mb / (job.shape.cpus_per_task * job.shape.tasks[0]),
        "mem_mb_per_gpu": mem_mb / (job.spec.request.fraction or job.shape.parts[0].gpus or 1),
        quantities.RUNTIME: USAGE_MARGIN * result.seconds,
        quantities.GPU_SIZE: gpu_mb,
        quantities.CARD: min(gpu_mb, result.card_mb or math.inf),
    }


def _step(name: str) -> int:
    return 60 if name == quantities.RUNTIME else 1


def _more_than(name: str, lacked: int) -> int:
    """Return twice the amount, or for a card the least that is no variant of the same size."""
    return math.ceil(lacked / SMALLER_VARIANT) if name == quantities.CARD else 2 * lacked


def _in_own_places(spec: JobSpec, request: Request) -> Request:
    """Keep a job in the partitions that it has. Others with larger cards may be dearer than the user would accept."""
    names = dict.fromkeys(name for nodeset, _ in spec.job_class.candidates for name in nodeset.partitions)
    if request.options.partition or not names:
        return request
    return replace(request, options=replace(request.options, partition=",".join(names)))


def _largest(is_granted: Callable[[int], bool], wanted: int, step: int) -> int:
    """Return the largest multiple of `step` up to `wanted` that is granted, or 0 if none is."""
    choices = range(step, wanted + 1, step)
    return step * bisect.bisect_left(choices, True, key=lambda amount: not is_granted(amount))
