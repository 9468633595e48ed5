"""The site that a run uses: its back end, the user's configuration there, and where each request fits."""

import contextlib
import functools
import math
import re
import time
from collections.abc import Callable
from dataclasses import fields, replace
from typing import NamedTuple

import tenacity

from snakemake_gpu_executor.fit.candidates import Survey, survey
from snakemake_gpu_executor.model import units
from snakemake_gpu_executor.model.cluster import Partition
from snakemake_gpu_executor.model.config import PRICES, PlannerConfig
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.gpu_memory import NO_CARDS, Cards
from snakemake_gpu_executor.model.job import Fingerprint, PartitionList, SharingRequest
from snakemake_gpu_executor.model.request import Request, SubmitOptions
from snakemake_gpu_executor.model.scheduling import AllocationSpec
from snakemake_gpu_executor.model.settings import Settings, flag
from snakemake_gpu_executor.model.shapes import Candidate
from snakemake_gpu_executor.pool.pool import SiteKnowledge
from snakemake_gpu_executor.resources.declared import Spelling, clean, gpu_memory
from snakemake_gpu_executor.schedulers import registry
from snakemake_gpu_executor.schedulers.commands import Unavailable
from snakemake_gpu_executor.schedulers.settings import SchedulerSettings
from snakemake_gpu_executor.store.history import History

# We keep asking for the site's description for these seconds if the scheduler says that it is down.
OUTAGE_TIMEOUT = 240.0
# Any other error is less likely to pass, and gets these.
ERROR_TIMEOUT = 60.0

# These settings shape the allocations that we request, and so mean nothing where none is requested.
_ONLY_WITH_A_QUEUE = ("nodes", "gpus_per_node", "walltime", "max_cpus_per_gpu", "max_mem_per_gpu")

_shared_partition_list = functools.cache(PartitionList)


class Unreadable(GpuError):
    """The scheduler does not describe the site, which is no fault of any one job."""


class _Outage(NamedTuple):
    until: float
    message: str


class Site:
    def __init__(
        self,
        settings: SchedulerSettings,
        max_jobs: float = math.inf,
        cores: int = 0,
        warn: Callable[[str], None] = print,
    ) -> None:
        self.settings = settings
        self._warn = warn
        self.backend, self.why = registry.choose(settings)
        self.config = self.backend.config(config_from(settings, max_jobs))
        self.dialect = registry.dialect(self.backend)
        self.scheduler = self.backend.open(cores)
        # The pool owns what is known of the cards. This is its latest copy, for fitting jobs as they arrive.
        self.cards = Cards(self.config.device_memory)
        self.partitions = functools.cache(self._read_partitions)
        self._cached_survey = functools.lru_cache(maxsize=4096)(self._survey)
        self._outages: dict[str | None, _Outage] = {}  # The key is the cluster.
        self._batch_job: AllocationSpec | None = None

    def count_batch_job(self, spec: AllocationSpec | None) -> None:
        """From now on, take from the user's limits what Snakemake's own batch job and its waiting successor use."""
        self._batch_job = spec
        self.partitions.cache_clear()
        self._cached_survey.cache_clear()

    def settings_without_effect(self) -> list[str]:
        if self.scheduler.has_queue:
            return []
        return [flag(name) for name in _ONLY_WITH_A_QUEUE if getattr(self.settings, name) is not None]

    def recall(self, history: History) -> SiteKnowledge:
        """Take in the cards that earlier runs have seen, and return what a pool should start with."""
        # Without a queue the agent reports the cards at once, so remembering them would gain nothing.
        cards = dict(history.cards) if self.scheduler.has_queue else {}
        self.cards = replace(self.cards, seen=cards, remembered=frozenset(cards))
        return SiteKnowledge(dict(history.waits), cards, dict(history.samples), dict(history.speeds))

    def localise(self, request: Request) -> Request:
        """Drop the choices of partition, account and so on, if the allocation is already there."""
        if self.scheduler.has_queue:
            return request
        model = request.options.gpu_model if self.backend.knows_granted_models else None
        return replace(request, options=SubmitOptions(gpu_model=model))

    def fit(self, request: Request, exact_memory: bool = False) -> tuple[Candidate, ...]:
        return self.survey(request, exact_memory).candidates

    def survey(self, request: Request, exact_memory: bool = False) -> Survey:
        return self._cached_survey(request, exact_memory, self._cards_for(request))

    def other_partitions(self, request: Request) -> tuple[str, ...]:
        """Return the partitions that only --gpu-partitions all would add for a GPU job."""
        if not request.gpus or request.options.partition or self.config.all_partitions:
            return ()
        used = {name for nodeset, _ in self.fit(request) for name in nodeset.partitions}
        config = replace(self.config, partitions=(), all_partitions=True)
        with contextlib.suppress(GpuError):
            found = survey(request, self.partitions(request.options).partitions, config, cards=self._cards_for(request))
            names = (name for nodeset, _ in found.candidates for name in nodeset.partitions if name not in used)
            return tuple(dict.fromkeys(names))
        return ()

    def _cards_for(self, request: Request) -> Cards:
        return self.cards if request.depends_on_cards else NO_CARDS

    def sharing(self, request: Request, fingerprint: Fingerprint | None) -> SharingRequest | None:
        """Return what the pool needs to fit the request again, or None if what it learns cannot change the fit."""
        if not request.may_share and not request.min_card_mb:
            return None
        usage_key = fingerprint.rule if fingerprint and (request.is_auto or request.fraction) else None
        return SharingRequest(request, self.partitions(request.options), usage_key)

    def _survey(self, request: Request, exact_memory: bool, cards: Cards) -> Survey:
        partitions = self.partitions(request.options).partitions
        has_gpus = any(node_type.gpus for partition in partitions for node_type in partition.nodes)
        advice = self.backend.without_gpus
        if request.gpus and not has_gpus and advice and not self.settings.current_allocation:
            raise GpuError(f"gpus={request.gpus}, but {advice}")
        return survey(request, partitions, self.config, exact_memory, cards)

    def _read_partitions(self, options: SubmitOptions) -> PartitionList:
        """Ask the scheduler. After giving up once, fail at once for a while, or every job would wait anew."""
        outage = self._outages.get(options.cluster)
        if outage and time.monotonic() <= outage.until:
            raise Unreadable(outage.message)
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(Unavailable),
            stop=self._has_timed_out,
            wait=tenacity.wait_exponential(max=30),
            before_sleep=lambda state: self._warn(f"The site cannot be read; trying again. {_error_of(state)}"),
            reraise=True,
        )
        try:
            return _shared_partition_list(retrying(self._partitions_beside_batch_job, options))
        except Unavailable as error:
            tries = retrying.statistics["attempt_number"]
            message = (
                "The scheduler does not describe the site, so no job can be sent there. "
                f"In the last of {tries} tries it said: {error}"
            )
            self._outages[options.cluster] = _Outage(time.monotonic() + OUTAGE_TIMEOUT, message)
            raise Unreadable(message) from None

    def _partitions_beside_batch_job(self, options: SubmitOptions) -> tuple[Partition, ...]:
        partitions = tuple(self.scheduler.partitions(options))
        spec = self._batch_job
        if not spec or spec.options.cluster != options.cluster:
            return partitions
        names = spec.options.partition.split(",") if spec.options.partition else [None]
        own_partitions = [one for one in self.scheduler.partitions(spec.options) if one.name in names]
        sources = [source for one in own_partitions for source in one.limits.sources]
        return tuple(
            replace(one, limits=one.limits.less(sources, running_jobs=1, submitted_jobs=2, amounts=spec.total))
            for one in partitions
        )

    def _has_timed_out(self, state: tenacity.RetryCallState) -> bool:
        timeout = OUTAGE_TIMEOUT if self.scheduler.is_outage(_error_of(state)) else ERROR_TIMEOUT
        return (state.seconds_since_start or 0) > timeout


def _error_of(state: tenacity.RetryCallState) -> str:
    assert state.outcome
    return f"The scheduler said: {state.outcome.exception()}"


# Every other numeric setting must be more than 0.
MAY_BE_ZERO = ("idle_timeout", "max_reruns", "overrun_grace", "keep_days")

# These turn --gpu-linger off.
NO_TIME = ("none", "false", "", "0", "0s", "0m", "0h")


def config_from(settings: Settings, max_jobs: float) -> PlannerConfig:
    _check_numbers(settings)
    return PlannerConfig(
        prices=PRICES[settings.prefer],
        max_allocations=settings.max_allocations,
        max_gpus=settings.max_gpus,
        max_cpus=settings.max_cpus,
        max_pending=settings.max_pending,
        max_jobs=max_jobs,
        nodes=settings.nodes,
        gpus_per_node=settings.gpus_per_node,
        walltime=None if settings.walltime is None else _seconds(settings, "walltime"),
        max_cpus_per_gpu=settings.max_cpus_per_gpu,
        max_mem_per_gpu=settings.max_mem_per_gpu,
        partitions=settings.partition_names,
        all_partitions=settings.uses_all_partitions,
        idle_timeout=settings.idle_timeout,
        max_lifetime=_seconds(settings, "max_lifetime"),
        drain_after=_seconds(settings, "drain_after"),
        site_idle_limit=math.inf if settings.site_idle_limit is None else _seconds(settings, "site_idle_limit"),
        max_reruns=settings.max_reruns,
        agent_timeout=settings.agent_timeout,
        linger=_linger(settings),
        linger_gpus=settings.linger_gpus,
        device_memory=device_memory(settings),
        mps=bool(settings.mps),
    )


def device_memory(settings: Settings) -> int | None:
    typed = clean(settings.device_memory)
    if not typed:
        return None
    spelling = Spelling(typed, f"{flag('device_memory')} {typed!r}")
    size = gpu_memory(spelling)
    if not size:
        raise spelling.error("is not a size. Give a number with its unit, such as 80GB.")
    return size


def _check_numbers(settings: Settings) -> None:
    for field in fields(settings):
        value = getattr(settings, field.name)
        if type(value) not in (int, float) or value > 0:
            continue
        if field.name not in MAY_BE_ZERO:
            raise GpuError(f"{flag(field.name)} is {value}. Give more than 0.")
        if value != 0:
            raise GpuError(f"{flag(field.name)} is {value}. Give 0 or more.")


def _linger(settings: Settings) -> float:
    if str(settings.linger).strip().lower() in NO_TIME:
        return 0
    seconds = _seconds(settings, "linger")
    if math.isinf(seconds):
        raise GpuError(f"{flag('linger')} is {settings.linger!r}, and idle GPUs are billed. Give a time, such as 30m.")
    return seconds


def _seconds(settings: Settings, name: str) -> float:
    text = str(getattr(settings, name)).strip()
    if clock := re.fullmatch(r"(\d+):(\d+)", text):  # Slurm reads minutes first, while LSF and YAML read hours.
        raise GpuError(
            f"{flag(name)} is {text}, which can mean hours and minutes, or minutes and seconds. "
            f'Write "{text}:00" for {int(clock[1])} hours, or "0:{text}" for {int(clock[1])} minutes.'
        )
    if text.isdecimal() and int(text) >= 3600:  # YAML reads an unquoted 1:30:00 as the number 5400.
        raise GpuError(
            f'{flag(name)} is {text}. If your profile says H:MM:SS, put that in quotes; for minutes, write "{text}m".'
        )
    with contextlib.suppress(ValueError):
        seconds = units.duration_seconds(text)
        if seconds > 0 and not text.startswith("-"):
            return seconds
    raise GpuError(
        f"{flag(name)} is {text!r}. Give minutes (90), a unit (2h, 1d) or days and a clock time (1-12:00:00)."
    )
