"""The descriptor of a back end: all that the rest of the plugin may know about one scheduler."""

import abc
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar

from snakemake_gpu_executor.model import hostlist
from snakemake_gpu_executor.model.cluster import Partition
from snakemake_gpu_executor.model.config import PlannerConfig
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.request import SubmitOptions
from snakemake_gpu_executor.protocol.agent_config import AgentConfig
from snakemake_gpu_executor.resources.dialect import Dialect
from snakemake_gpu_executor.schedulers import devices, host_for
from snakemake_gpu_executor.schedulers.local.embedded import Embedded, as_partition
from snakemake_gpu_executor.schedulers.scheduler import Scheduler
from snakemake_gpu_executor.schedulers.settings import SchedulerSettings


@dataclass(frozen=True)
class OfficialPlugin:
    """Snakemake's own executor for the scheduler, whose keys a profile may still have."""

    prefix: str
    equivalents: Mapping[str, str]  # its settings, and ours
    always_so: tuple[str, ...]
    variables: Mapping[str, str] = field(default_factory=dict)  # that name a file for one of its settings


class Backend(abc.ABC):
    name: ClassVar[str]
    job_variable: ClassVar[str] = ""  # holds the job's id inside one of the scheduler's jobs
    launchers: ClassVar[tuple[str, ...]] = ()  # its own commands that start tasks
    # These match a command that cannot run within the step of a job with one task, and one that refuses its own id.
    own_step: ClassVar[re.Pattern[str] | None] = None
    needs_real_id: ClassVar[re.Pattern[str] | None] = None
    partition_resource: ClassVar[str] = ""
    account_resource: ClassVar[str] = ""
    without_gpus: ClassVar[str] = ""  # cause and fix, if it shows no GPU at all
    knows_granted_models: ClassVar[bool] = False
    official_plugin: ClassVar[OfficialPlugin | None] = None

    def __init__(self, settings: SchedulerSettings) -> None:
        self.settings = settings

    @abc.abstractmethod
    def detect(self) -> str | None:
        """What shows that this scheduler is the one to use here."""

    @abc.abstractmethod
    def client(self) -> Scheduler: ...

    def dialect(self) -> Dialect:
        return Dialect(self.default_options())

    def default_options(self) -> SubmitOptions:
        excluded = frozenset(hostlist.expand(self.settings.exclude or ""))
        return SubmitOptions(qos=self.settings.qos, reservation=self.settings.reservation, exclude=excluded)

    def config(self, given: PlannerConfig) -> PlannerConfig:
        if self.settings.current_allocation:
            return given.in_place()
        return replace(given, partition_resource=self.partition_resource, account_resource=self.account_resource)

    def open(self, cores: int) -> Scheduler:
        """What a run submits to."""
        if self.settings.devices is not None:
            raise GpuError(f"--gpu-devices is for the local backend, and this is {self.name}. Remove one of the two.")
        if self.settings.current_allocation:
            return Embedded(self.current_allocation(), "the allocation that Snakemake runs in")
        return self.client()

    def agent_settings(self) -> dict[str, str]:
        """For its `Host`."""
        return {}

    def current_allocation(self) -> Partition:
        grant, _ = host_for(AgentConfig(self.name, backend_settings=self.agent_settings())).granted()
        return as_partition(grant.nodes)

    def current_step(self) -> str | None:
        """Says so if Snakemake runs in a step that holds its job's GPUs, where no other step would ever start."""
        return None

    def is_in_job_with_gpus(self) -> bool:
        return self.job_variable in os.environ and bool(devices.visible(os.environ))

    def gpus_here(self) -> dict[str, str] | None:
        """With their models, if jobs run on this machine."""
        return None

    def profile_lines(self, has_gpus: bool, resources: Mapping[str, str]) -> list[str]:
        """For the profile that `doctor` suggests, with the resources that the site demands."""
        lines = ["gpu-gpus-per-node: 1  # raise this to what a node has"] * (not has_gpus)
        given = {name: json.dumps(repr(value)) for name, value in resources.items()}  # Snakemake evaluates them
        defaults = [
            "default-resources:",
            *(f"  {name}: {value}" for name, value in (given or {self.account_resource: "NAME"}).items()),
            "  mem_mb: 0  # or Snakemake would now give most jobs 1000 MB",
        ]
        return lines + (defaults if resources else ["# If your site needs one:", *(f"# {line}" for line in defaults)])
