"""The descriptor of a back end: all that the rest of the plugin may know about one scheduler."""

import abc
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar

from snakemake_gpu_executor.model import units
from snakemake_gpu_executor.model.cluster import Partition
from snakemake_gpu_executor.model.config import PlannerConfig
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.request import SubmitOptions
from snakemake_gpu_executor.protocol.agent_config import AgentConfig
from snakemake_gpu_executor.resources.dialect import Dialect
from snakemake_gpu_executor.schedulers import devices, host_for
from snakemake_gpu_executor.schedulers.embedded import Embedded, as_partition
from snakemake_gpu_executor.schedulers.scheduler import Scheduler
from snakemake_gpu_executor.schedulers.settings import SchedulerSettings


@dataclass(frozen=True)
class OfficialPlugin:
    """Snakemake's own executor for a scheduler, whose keys a profile may still have."""

    # What the names of its settings begin with.
    prefix: str
    # For each of its settings that we take over, the name of ours.
    equivalents: Mapping[str, str]
    # The settings that are needless, because this plugin always behaves that way.
    needless_settings: tuple[str, ...]
    # Environment variables that name a file for one of its settings, with that setting.
    variables: Mapping[str, str] = field(default_factory=dict)


class Backend(abc.ABC):
    """One scheduler, under the settings of one run."""

    # The value of --gpu-backend.
    name: ClassVar[str]
    # The variable that holds the job's id inside one of the scheduler's jobs.
    job_variable: ClassVar[str] = ""
    # The scheduler's own commands that start tasks.
    launchers: ClassVar[tuple[str, ...]] = ()
    # Matches a rule's command that cannot run within the step of a job with one task.
    own_step: ClassVar[re.Pattern[str] | None] = None
    # Matches a rule's command that would refuse the job's own id (see job_ids.py).
    needs_real_id: ClassVar[re.Pattern[str] | None] = None
    # The resources with which a rule names its partition and its account.
    partition_resource: ClassVar[str] = ""
    account_resource: ClassVar[str] = ""
    # The cause and the fix that the user is given if the scheduler shows no GPU at all.
    without_gpus: ClassVar[str] = ""
    # Whether an agent can tell which model of GPU its allocation was granted.
    knows_granted_models: ClassVar[bool] = False
    official_plugin: ClassVar[OfficialPlugin | None] = None

    def __init__(self, settings: SchedulerSettings) -> None:
        self.settings = settings

    @abc.abstractmethod
    def detect(self) -> str | None:
        """Return what shows that this scheduler is the one to use here, or None."""

    @abc.abstractmethod
    def client(self) -> Scheduler:
        """Return the client that --gpu-client names."""

    def dialect(self) -> Dialect:
        """Return the reader of this scheduler's resources."""
        return Dialect(self.default_options())

    def default_options(self) -> SubmitOptions:
        """Return the options that the settings give to a rule that leaves them open."""
        excluded = units.expand_hostlist(self.settings.exclude or "")
        return SubmitOptions(
            qos=self.settings.qos,
            reservation=self.settings.reservation,
            exclude=frozenset(excluded),
        )

    def config(self, given: PlannerConfig) -> PlannerConfig:
        """Adapt the planner's configuration to this back end."""
        if self.settings.current_allocation:
            return given.in_place()
        return replace(
            given,
            partition_resource=self.partition_resource,
            account_resource=self.account_resource,
        )

    def open(self, cores: int) -> Scheduler:
        """Return what a run submits to. Only the local back end uses Snakemake's `cores`."""
        if self.settings.devices is not None:
            raise GpuError(f"--gpu-devices is for the local backend, and this is {self.name}. Remove one of the two.")
        if self.settings.current_allocation:
            partition = self.current_allocation()
            return Embedded(partition, "the allocation that Snakemake runs in")
        return self.client()

    def agent_settings(self) -> dict[str, str]:
        """Return the settings that this back end's `Host` needs."""
        return {}

    def current_allocation(self) -> Partition:
        """Describe the allocation that Snakemake runs in, as a partition of its nodes."""
        config = AgentConfig(self.name, backend_settings=self.agent_settings())
        grant, _ = host_for(config).granted()
        return as_partition(grant.nodes)

    def current_step(self) -> str | None:
        """Return a message if Snakemake runs in a step that holds its job's GPUs.

        No other step would ever start there, so the local back end is used.
        """
        return None

    def is_in_job_with_gpus(self) -> bool:
        """Return whether Snakemake itself runs in one of the scheduler's jobs that has GPUs."""
        if self.job_variable not in os.environ:
            return False
        return bool(devices.visible(os.environ))

    def gpus_here(self) -> dict[str, str] | None:
        """Return this machine's GPUs with their models, or None if jobs run elsewhere."""
        return None

    def profile_lines(self, has_gpus: bool, resources: Mapping[str, str]) -> list[str]:
        """Return this back end's lines of the profile that `doctor` suggests.

        `resources` are those that the site demands. Without any, the lines
        show in a comment how an account is given.
        """
        lines = []
        if not has_gpus:
            lines.append("gpu-gpus-per-node: 1  # raise this to what a node has")

        defaults = ["default-resources:"]
        for name, value in resources.items():
            # Snakemake evaluates the value, so it needs Python's quotes inside YAML's.
            defaults.append(f"  {name}: {json.dumps(repr(value))}")
        if not resources:
            defaults.append(f"  {self.account_resource}: NAME")
        defaults.append("  mem_mb: 0  # the site's default, in place of Snakemake's 1000 MB")

        if resources:
            return lines + defaults
        lines.append("# If your site needs one:")
        return lines + [f"# {line}" for line in defaults]
