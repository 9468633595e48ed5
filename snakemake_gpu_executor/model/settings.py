"""The `--gpu-…` flags that mean the same on every back end. Every Snakemake start imports this, so it stays light."""

import contextlib
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import Any, Self


def flag(setting: str) -> str:
    return "--gpu-" + setting.replace("_", "-")


def option(kind: Callable[[str], object], metavar: str, text: str, default: object = None) -> Any:
    shown = "" if default is None else f" Default: {default}."
    return field(default=default, metadata={"type": kind, "metavar": metavar, "help": text + shown})


def choice(choices: str, text: str, default: str | None = None) -> Any:
    def tidy(typed: str) -> str:
        return next((name for name in choices.split("|") if name.lower() == typed.strip().lower()), typed)

    metadata = option(tidy, choices, text, default).metadata | {"choices": choices.split("|")}
    return field(default=default, metadata=metadata)


def switch(text: str) -> Any:
    return field(default=False, metadata={"help": text})


@dataclass
class Settings:
    # These four get their choices and help in `schedulers.settings`, and only their place in the order here.
    backend: str = "auto"
    client: str = "cli"
    current_allocation: bool = False
    devices: str | None = None

    max_allocations: int | None = option(int, "N", "Most GPU allocations held or queued at once.")
    max_gpus: int | None = option(int, "N", "Most GPUs held or queued at once.")
    max_pending: int | None = option(int, "N", "Most allocations queued at once, for GPU and CPU jobs each.")

    nodes: int | None = option(int, "N", "Nodes in each GPU allocation. Unset, the planner picks.")
    gpus_per_node: int | None = option(
        int, "N", "GPUs on each of its nodes. Needed only where the site does not show them."
    )
    walltime: str | None = option(str, "TIME", "Wall time of each GPU allocation. Unset, the planner picks.")
    max_cpus_per_gpu: int | None = option(int, "N", "The site's limit on CPUs for each GPU.")
    max_mem_per_gpu: int | None = option(int, "MB", "The site's limit on memory for each GPU.")

    idle_timeout: float | None = option(
        float,
        "SECONDS",
        "Longest that an empty allocation waits for jobs that the DAG says are coming. "
        "Unset: as long as pays, up to twice the queue wait and what --gpu-prefer allows.",
    )
    max_lifetime: str = option(str, "TIME", "An allocation this old takes no new job.", "24h")
    drain_after: str = option(str, "TIME", "An allocation with a GPU idle for this long is drained.", "10m")

    fresh_steps: bool = switch("Give each job a step and an interpreter of its own.")
    setup: str | None = option(str, "COMMAND", "Shell commands to run at the start of each allocation.")

    max_reruns: int = option(int, "N", "How often a job is run again after a lost allocation or a crowded GPU.", 3)
    overrun_grace: float = option(float, "SECONDS", "How far a job may overrun its runtime.", 30)
    orphan_timeout: float = option(float, "SECONDS", "How long an idle agent outlives a silent run.", 60)
    agent_timeout: float = option(float, "SECONDS", "How long an agent may be silent.", 300)

    partitions: str | None = option(str, "LIST", "Partitions to choose from, best first, if a rule names none.")
    qos: str | None = option(str, "NAME", "QOS for rules that name none.")
    reservation: str | None = option(str, "NAME", "Reservation for rules that name none.")
    exclude: str | None = option(str, "NODES", "Nodes to stay off, such as gpu[01-03].")
    job_name_prefix: str = option(str, "TEXT", "Start of each allocation's name.", "snakemake")

    logdir: str | None = option(str, "DIR", "Keep job logs here, in a folder per run, and never delete them.")
    keep_successful_logs: bool = switch("Keep the logs of successful jobs as long as the run's folder.")
    keep_days: int = option(int, "DAYS", "Delete the folders of older runs; 0 keeps them.", 10)

    _: KW_ONLY  # so that the positions of the released ones stay
    prefer: str = choice("balanced|time|cost", "How much idle GPU time an earlier end is worth.", "balanced")
    max_cpus: int | None = option(int, "N", "Most CPUs held or queued at once, by GPU and CPU allocations together.")
    linger: str | None = option(str, "TIME", "Keep the allocations this long for the next run here. Unset: none.")
    device_memory: str | None = option(str, "SIZE", "Usable memory of each GPU, such as 80GB. Unset, it is found out.")
    mps: bool = switch("Run the jobs that share a GPU under NVIDIA's MPS, each held to its GPU memory.")

    @property
    def partition_names(self) -> tuple[str, ...]:
        return tuple((self.partitions or "").replace(",", " ").split())

    def as_if_parsed(self) -> Self:
        """With the plain types that flags give, where a program has passed 1 for True or a NumPy number."""
        plain = {}
        for setting in fields(self):
            value, kind = getattr(self, setting.name), setting.metadata.get("type", bool)
            if kind is bool or (value is not None and kind in (int, float, str)):
                with contextlib.suppress(ValueError, OverflowError):
                    plain[setting.name] = kind(value)
        return replace(self, **plain)
