"""The `--gpu-…` flags that mean the same on every back end.

Snakemake makes a flag and a profile key of each dataclass field: `max_gpus` becomes `--gpu-max-gpus`. Every Snakemake
start imports this module, so it stays light. `docs/settings.md` repeats each help text, and a test compares the two.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


def flag(setting: str) -> str:
    """Return the flag for a field's name."""
    return "--gpu-" + setting.replace("_", "-")


def option(parse: Callable[[str], object], metavar: str, help_text: str, default: object = None) -> Any:
    """Return the field for a flag that takes a value. Snakemake calls `parse` on what the user has typed."""
    if default is not None:
        help_text += f" Default: {default}."
    return field(default=default, metadata={"type": parse, "metavar": metavar, "help": help_text})


def choice(choices: str, help_text: str, default: str | None = None) -> Any:
    """Return the field for a flag that takes one of `choices`, as in "cli|api", in upper or lower case."""
    names = choices.split("|")

    def parse(typed: str) -> str:
        for name in names:
            if name.lower() == typed.strip().lower():
                return name
        # The argument parser refuses this value, and lists the choices.
        return typed

    metadata = option(parse, choices, help_text, default).metadata
    return field(default=default, metadata=metadata | {"choices": names})


def switch(help_text: str) -> Any:
    """Return the field for a flag without a value. Snakemake cannot handle one that is on by default."""
    return field(default=False, metadata={"help": help_text})


@dataclass(kw_only=True)
class Settings:
    """The settings as the user gave them. Times and sizes with a unit stay text until the controller parses them."""

    # Time or cost
    prefer: str = choice("balanced|time|cost", "How much idle GPU time an earlier end is worth.", "balanced")

    # Caps
    max_allocations: int | None = option(int, "N", "Most GPU allocations held or queued at once.")
    max_gpus: int | None = option(int, "N", "Most GPUs held or queued at once.")
    max_cpus: int | None = option(int, "N", "Most CPUs held or queued at once, by GPU and CPU allocations together.")
    max_pending: int | None = option(int, "N", "Most allocations queued at once, for GPU and CPU jobs each.")

    # An allocation's shape
    nodes: int | None = option(int, "N", "Nodes in each GPU allocation. Unset, the plugin picks.")
    gpus_per_node: int | None = option(
        int, "N", "GPUs on each node of an allocation. Needed only where the site does not show them."
    )
    walltime: str | None = option(str, "TIME", "Wall time of each GPU allocation. Unset, the plugin picks.")
    max_cpus_per_gpu: int | None = option(int, "N", "The site's limit on CPUs for each GPU.")
    max_mem_per_gpu: int | None = option(int, "MB", "The site's limit on memory for each GPU.")

    # How long allocations are kept
    linger: str | None = option(str, "TIME", "Keep the allocations this long for the next run here. Unset: none.")
    linger_gpus: int | None = option(int, "N", "Keep at most this many GPUs for the next run. Unset: all.")
    idle_timeout: float | None = option(
        float,
        "SECONDS",
        "Longest that an empty allocation waits for jobs that the DAG says are coming. "
        "Unset: up to twice the queue wait, as far as --gpu-prefer allows.",
    )
    max_lifetime: str = option(str, "TIME", "An allocation this old takes no new job.", "24h")
    drain_after: str = option(str, "TIME", "An allocation with a GPU idle for this long takes no new job.", "10m")
    site_idle_limit: str | None = option(
        str, "TIME", "The site cancels a job once one of its GPUs has been idle this long. Unset: it does not."
    )

    # Inside an allocation
    fresh_steps: bool = switch("Give each job a step and an interpreter of its own.")
    setup: str | None = option(str, "COMMAND", "Shell commands to run at the start of each allocation.")

    # Sharing GPUs
    device_memory: str | None = option(str, "SIZE", "Usable memory of each GPU, such as 80GB. Unset, it is found out.")
    mps: bool = switch("Run the jobs that share a GPU under NVIDIA's MPS, each held to its GPU memory.")

    # Failures
    max_reruns: int = option(
        int, "N", "How often a job is run again after a lost allocation or a failure on a shared GPU.", 3
    )
    overrun_grace: float = option(float, "SECONDS", "How far a job may overrun its runtime.", 30)
    orphan_timeout: float = option(float, "SECONDS", "How long an idle allocation stays after Snakemake has died.", 60)
    agent_timeout: float = option(float, "SECONDS", "How long an allocation may be silent before it is given up.", 300)

    # Where requests go
    partitions: str | None = option(
        str,
        "LIST",
        "Partitions or queues to use if a rule names none, the first preferred; or all. "
        "Unset: the plugin picks one, and adds those like it.",
    )
    qos: str | None = option(str, "NAME", "QOS for rules that name none.")
    reservation: str | None = option(str, "NAME", "Reservation for rules that name none.")
    exclude: str | None = option(str, "NODES", "Nodes to stay off, such as gpu[01-03].")
    job_name_prefix: str = option(str, "TEXT", "Start of each allocation's name.", "snakemake")

    # The batch job of `snakemake-gpu submit`
    submit_resources: str | None = option(
        str, "TEXT", "Resources of the batch job of snakemake-gpu submit, such as 'runtime=2d mem_mb=8000'."
    )
    submit_mail: str | None = option(
        str, "ADDRESS", "Where snakemake-gpu submit sends mail when the workflow has ended."
    )

    # Logs
    logdir: str | None = option(str, "DIR", "Keep job logs here, in a folder per run, and never delete them.")
    keep_successful_logs: bool = switch("Keep the logs of successful jobs as long as the run's folder.")
    keep_days: int = option(int, "DAYS", "Delete the folders of older runs; 0 keeps them.", 10)

    @property
    def partition_names(self) -> tuple[str, ...]:
        """The names in --gpu-partitions, which commas or blanks may separate. "all" is no name."""
        return () if self.uses_all_partitions else tuple((self.partitions or "").replace(",", " ").split())

    @property
    def uses_all_partitions(self) -> bool:
        return (self.partitions or "").strip().lower() == "all"
