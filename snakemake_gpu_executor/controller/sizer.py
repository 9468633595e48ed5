"""Keeps the shapes of jobs that share GPUs in step with what agents tell of the cards and of those jobs."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from msgspec import structs

from snakemake_gpu_executor.controller.site import Site
from snakemake_gpu_executor.fit.gpu_memory import cards_of
from snakemake_gpu_executor.model import gpu_memory, usage
from snakemake_gpu_executor.model.allocation import Allocation
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.job import FailureCause, Fingerprint, JobClass, JobSpec, Outcome, Result, job_class_of
from snakemake_gpu_executor.model.request import MAX_SHARERS, Request
from snakemake_gpu_executor.model.scheduling import Grant
from snakemake_gpu_executor.model.shapes import NodeSet, Shape
from snakemake_gpu_executor.pool import events
from snakemake_gpu_executor.protocol import messages
from snakemake_gpu_executor.store.history import History

MPS_CLIENTS = 48  # that one GPU takes
UNKNOWN_CARDS = (
    "The GPUs' memory is unknown, since NVML cannot be used on their node, so jobs that give a size get whole GPUs. "
    "To share them, set --gpu-device-memory."
)
WHOLE_GPUS = 'A rule with gpus="auto" keeps whole GPUs, since {}. To share, give a size: gpus="8GB".'
MIXED_CARDS = (
    "The GPUs of {} differ in memory, and all count as the smallest. To use the large ones, name them in gpu_model, "
    "or on a workstation in --gpu-devices."
)


class Wish(NamedTuple):
    """All that a job's shape depends on."""

    request: Request
    rule: str | None = None  # its fingerprint
    is_unshared: bool = False
    crowd: int = 1


class Fit(NamedTuple):
    nodeset: NodeSet
    shape: Shape
    tight_shape: Shape

    def of(self, job_class: JobClass) -> JobClass:
        return job_class_of(
            job_class.rule, (self.nodeset, self.shape), job_class.runtime, job_class.remembered, job_class.priority
        )


@dataclass
class _Job:
    spec: JobSpec
    wish: Wish
    share: Shape | None = None  # of its latest start, if it shared
    was_crowded: bool = False


class Sizer:
    """It stands between the pool and its events, and but for `foresee` belongs to the pool's thread."""

    def __init__(self, site: Site, earlier: History, say_once: Callable[[str, bool], None]) -> None:
        self._site, self._earlier, self._say = site, earlier, say_once
        self._seen = {} if site.config.is_single_allocation else earlier.cards  # here, the agent answers at once
        site.cards = replace(site.cards, seen=dict(self._seen))
        self._foreseen: dict[int, Wish] = {}
        self._coming: dict[int, JobClass] = {}
        self._jobs: dict[str, _Job] = {}
        self._fits: dict[Wish, Fit | str] = {}  # or why there is none
        self._crowds = Counter[str]()  # by rule, how many jobs may be there to share at once with one of its own

    def foresee(self, number: int, request: Request, fingerprint: Fingerprint | None) -> None:
        if request.may_share:
            self._foreseen[number] = _wish(request, fingerprint)

    def start(self, spec: JobSpec, shares: bool) -> tuple[JobSpec, messages.GpuShare]:
        """The job as it is shaped by now, and what its agent must know."""
        if not (job := self._jobs.get(spec.key)):
            return spec, messages.GpuShare()
        request, shape = spec.request, job.spec.job_class.shape
        job.share, own_mb = shape if shares else None, request.gpu_mb
        if request.gpu_mb and not shape.card_mb and not all(self._site.cards.seen.values()):
            self._say(UNKNOWN_CARDS, True)
        if request.is_auto and not self._site.config.reruns(request):
            self._say(WHOLE_GPUS.format("its jobs may not be run again (--gpu-max-reruns, gpu_reruns)"), True)
        excused = [FailureCause.FAULT, FailureCause.REFUSAL, *[FailureCause.MAIN_MEMORY] * request.is_sized]
        if request.is_auto and shape.fraction and shape.card_mb:
            own_mb = int(shape.fraction * shape.card_mb) - gpu_memory.CONTEXT_MB
            excused += [FailureCause.GPU_MEMORY, FailureCause.TIME]
        elif request.fraction and not self._site.settings.mps:  # where a job that passes its part has always run
            excused.append(FailureCause.GPU_MEMORY)
        limits_torch = FailureCause.GPU_MEMORY not in excused or self._site.config.reruns(request) > 0
        return job.spec, messages.GpuShare(own_mb, request.is_auto, tuple(excused), limits_torch)

    def forget(self, key: str) -> None:
        self._jobs.pop(key, None)

    def adapt(self, news: list[events.Event], allocations: Mapping[int, Allocation]) -> list[events.Event]:
        """The news, and after them what they change about jobs."""
        before, cards_before, crowds_before = dict(self._earlier.usage_by_rule), self._site.cards, self._crowds.copy()
        touched = list[str]()
        for event in news:
            touched += self._learn(event, allocations)
        if touched:
            self._count_on(dict.fromkeys((job.spec.job_class.rule for job in self._jobs.values()), len(self._jobs)))
        is_anew = self._crowds != crowds_before or any(isinstance(event, events.DagChangedEvent) for event in news)
        if self._crowds != crowds_before:
            self._fits = {}
        elif self._earlier.usage_by_rule != before or self._tell_more_than(cards_before):
            known, self._fits = self._fits, {}
            is_anew |= any(self._fit(wish) != fit for wish, fit in known.items())
        refitted = self._refit(self._jobs if is_anew else touched, self._coming if is_anew else ())
        return [*news, refitted] if refitted != events.RefittedEvent() else news

    def _count_on(self, crowds: Mapping[str, int]) -> None:
        self._crowds |= Counter({rule: min(count, MAX_SHARERS) for rule, count in crowds.items()})

    def _tell_more_than(self, before: gpu_memory.Cards) -> bool:
        """Most nodes turn out to be like the others, and thousands of sizes take seconds to fit anew."""
        now = self._site.cards
        asked = () if now is before else {wish.request.options for wish in self._fits if wish.request.is_sized}
        return any(
            cards_of(part.nodes, options, part.name, now) != cards_of(part.nodes, options, part.name, before)
            for options in asked
            for part in self._site.partitions(options)
        )

    def _learn(self, event: events.Event, allocations: Mapping[int, Allocation]) -> Iterable[str]:
        """Returns the jobs whose shape must be looked at even if nothing else has changed."""
        match event:
            case events.DagChangedEvent(dag_nodes):
                self._coming = {v.number: v.job_class for v in dag_nodes if v.number in self._foreseen}
                self._count_on(_abreast(dag_nodes, self._coming))
            case events.JobArrivedEvent(spec):
                return self._add(spec)
            case events.TookOverEvent(heirs):
                for heir in heirs:
                    if heir.grant:
                        self._see(heir.grant, heir.booked.nodeset)
                adopted = [job for heir in heirs for job in heir.jobs]
                return [key for job in adopted for key in self._add(job.spec, bool(job.layout.fraction))]
            case events.ReportedEvent(number, messages.Hello(grant)) if number in allocations:
                self._see(grant, allocations[number].nodeset)
            case events.ReportedEvent(_, messages.Ended(key, result)) if key in self._jobs:
                self._ended(self._jobs[key], result)
                return [key] if result.crowding else []
        return ()

    def _add(self, spec: JobSpec, shares: bool = False) -> list[str]:
        if not spec.request.may_share:
            return []
        self._jobs[spec.key] = _Job(
            spec, _wish(spec.request, spec.fingerprint), spec.job_class.shape if shares else None
        )
        return [spec.key]

    def _see(self, grant: Grant, nodeset: NodeSet) -> None:
        options, seen = nodeset.options, dict(self._site.cards.seen)
        for node in (node for node in grant.nodes if node.size.gpus):
            if node.name in nodeset.node_names:
                place = gpu_memory.place(replace(options, gpu_model=node.gpu_model or options.gpu_model), node.name)
                seen[place] = node.gpu_mb or seen.get(place, 0)
            else:
                for place, pick in zip(gpu_memory.hidden_places(options, nodeset.partition), (min, max), strict=True):
                    seen[place] = pick(filter(None, (node.gpu_mb, seen.get(place))), default=0)
            if node.gpus_differ and any(wish.request.is_sized for wish in (*self._foreseen.values(), *self._fits)):
                self._say(MIXED_CARDS.format(node.name), True)
        if seen != self._site.cards.seen:
            self._seen |= {place: total for place, total in seen.items() if total}
            self._site.cards = replace(self._site.cards, seen=seen)

    def _ended(self, job: _Job, result: Result) -> None:
        rule, usage_by_rule = job.wish.rule, self._earlier.usage_by_rule
        if rule and (learned := usage.after(result, job.share, usage_by_rule.get(rule))):
            usage_by_rule.pop(rule, None)
            usage_by_rule[rule] = learned
        elif rule and result.outcome is Outcome.SUCCEEDED:
            why = "NVML cannot be used on its node"
            if "gpu_total_mb" in result.usage:
                why = "NVML shows no GPU memory under its job's processes, as happens in some containers"
            self._say(WHOLE_GPUS.format(why), True)
        if result.crowding and result.outcome is Outcome.INTERRUPTED:
            # Each try may lose hours, so a second one that lacks memory gets all of it.
            has_tries = not job.was_crowded and self._site.config.reruns(job.wish.request) > 1
            gets_more = rule and result.crowding is FailureCause.GPU_MEMORY and has_tries
            job.wish, job.was_crowded = job.wish._replace(is_unshared=not gets_more), True

    def _refit(self, keys: Iterable[str], numbers: Iterable[int]) -> events.RefittedEvent:
        refitted = events.RefittedEvent()
        for job in filter(None, map(self._jobs.get, keys)):
            spec = job.spec
            if isinstance(fit := self._fit(job.wish._replace(crowd=self._crowds[spec.job_class.rule])), str):
                refitted.unfit[spec.key] = fit
            elif (job_class := fit.of(spec.job_class)) is not spec.job_class:
                job.spec = structs.replace(spec, job_class=job_class, tight_shape=fit.tight_shape)
                refitted.jobs[spec.key] = job_class, fit.tight_shape
        for number in numbers:
            fit = self._fit(self._foreseen[number]._replace(crowd=self._crowds[self._coming[number].rule]))
            if not isinstance(fit, str) and (job_class := fit.of(self._coming[number])) is not self._coming[number]:
                refitted.coming[number] = self._coming[number] = job_class
        return refitted

    def _fit(self, wish: Wish) -> Fit | str:
        if wish not in self._fits:
            try:
                self._fits[wish] = self._best_fit(wish)
            except GpuError as error:
                self._fits[wish] = str(error)
        return self._fits[wish]

    def _best_fit(self, wish: Wish) -> Fit:
        site, request = self._site, wish.request
        if wish.is_unshared or (request.is_auto and not site.config.reruns(request)):  # no bet without a second try
            return self._fitted(replace(request, fraction=None))
        if request.fraction:
            return self._fitted(request)
        most = min(wish.crowd, site.config.max_jobs, MPS_CLIENTS if site.settings.mps else MAX_SHARERS)
        sharing = replace(request, max_sharers=int(most))
        if known := self._earlier.usage_by_rule.get(wish.rule or ""):
            sharing = known.as_request(sharing)
        whole = self._fitted(request)
        if sharing.gpu_mb and not whole.nodeset.solo:
            with contextlib.suppress(GpuError):  # what was measured may be more than the site lets a job ask for
                shared = self._fitted(sharing)
                if shared.shape.fraction and not shared.nodeset.solo and (shared.shape.seats > 1 or not known):
                    return shared
        return whole

    def _fitted(self, request: Request) -> Fit:
        return Fit(*self._site.fit(request), self._site.fit(request, True)[1])


def _wish(request: Request, fingerprint: Fingerprint | None) -> Wish:
    return Wish(request, fingerprint.rule if fingerprint and request.is_auto else None)


def _abreast(dag_nodes: Iterable[events.DagNodeSpec], sharers: Mapping[int, JobClass]) -> Counter[str]:
    """For each rule, the most sharers that have as many before them as one of its jobs, and so do not wait for it."""
    depths: dict[int, int] = {}
    for dag_node in dag_nodes if sharers else ():
        depths[dag_node.number] = max((depths.get(n, 0) for n in dag_node.needs), default=0) + (
            dag_node.number in sharers
        )
    levels, most = Counter(depths[number] for number in sharers), Counter[str]()
    for number, job_class in sharers.items():
        most[job_class.rule] = max(most[job_class.rule], levels[depths[number]])
    return most
