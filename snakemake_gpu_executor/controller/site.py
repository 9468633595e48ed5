"""The site that a run uses: its back end, the user's terms there, and where each request fits."""

import functools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import tenacity

from snakemake_gpu_executor.controller import config
from snakemake_gpu_executor.fit.candidates import fit
from snakemake_gpu_executor.model.cluster import Partition
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.gpu_memory import NO_CARDS, Cards
from snakemake_gpu_executor.model.request import Request, SubmitOptions
from snakemake_gpu_executor.model.shapes import NodeSet, Shape
from snakemake_gpu_executor.schedulers import registry
from snakemake_gpu_executor.schedulers.commands import Unavailable
from snakemake_gpu_executor.schedulers.settings import SchedulerSettings

# How long to ask for the site's description: if the scheduler is known to be down, and if it fails in other words.
OUTAGE_TIMEOUT, ERROR_TIMEOUT = 600.0, 60.0


class Unreadable(GpuError):
    """The scheduler does not describe the site, which is no fault of any one job."""


class Site:
    def __init__(
        self, settings: SchedulerSettings, jobs: float = math.inf, cores: int = 0, warn: Callable[[str], None] = print
    ) -> None:
        settings = settings.as_if_parsed()
        self.settings, self._warn = settings, warn
        self.backend, self.why = registry.choose(settings)
        self.config = self.backend.config(config.from_settings(settings, jobs))
        self.dialect = registry.dialect(self.backend)
        self.scheduler = self.backend.open(cores)
        self.partitions = functools.cache(self._partitions)
        self.cards = Cards(config.device_memory(settings))  # replaced as more is learned
        self._cached_fit = functools.lru_cache(maxsize=4096)(self._fit)
        self._unreadable: dict[str | None, tuple[float, str]] = {}  # for each cluster, until when and why

    def localise(self, request: Request) -> Request:
        """An allocation that is already there has made the choices of partition, account and so on."""
        if not self.config.is_single_allocation:
            return request
        model = request.options.gpu_model if self.backend.knows_granted_models else None
        return replace(request, options=SubmitOptions(gpu_model=model))

    def _partitions(self, options: SubmitOptions) -> Sequence[Partition]:
        until, message = self._unreadable.get(options.cluster, (-math.inf, ""))
        if time.monotonic() > until:
            asking = tenacity.Retrying(
                retry=tenacity.retry_if_exception_type(Unavailable),
                stop=self._is_hopeless,
                wait=tenacity.wait_exponential(max=30),
                before_sleep=lambda state: self._warn(f"The site cannot be read; trying again. {_said(state)}"),
                reraise=True,
            )
            try:
                return asking(self.scheduler.partitions, options)
            except Unavailable as error:
                message = f"The scheduler does not describe the site, so no job can be sent there. It said: {error}"
                self._unreadable[options.cluster] = time.monotonic() + OUTAGE_TIMEOUT, message
        raise Unreadable(message)

    def _is_hopeless(self, state: tenacity.RetryCallState) -> bool:
        timeout = OUTAGE_TIMEOUT if self.scheduler.is_outage(_said(state)) else ERROR_TIMEOUT
        return (state.seconds_since_start or 0) > timeout

    def fit(self, request: Request, exact_memory: bool = False) -> tuple[NodeSet, Shape]:
        return self._cached_fit(request, exact_memory, self.cards if request.gpu_mb else NO_CARDS)

    def _fit(self, request: Request, exact_memory: bool, cards: Cards) -> tuple[NodeSet, Shape]:
        partitions, advice = self.partitions(request.options), self.backend.without_gpus
        has_gpus = any(node_type.gpus for partition in partitions for node_type in partition.nodes)
        if request.gpus and not has_gpus and advice and not self.settings.current_allocation:
            raise GpuError(f"gpus={request.gpus}, but {advice}")
        return fit(request, partitions, self.config, exact_memory, cards)[0]


def _said(state: tenacity.RetryCallState) -> str:
    return f"The scheduler said: {state.outcome and state.outcome.exception()}"
