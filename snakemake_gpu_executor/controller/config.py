"""Reads the settings, as people type them, into the planner's configuration."""

import contextlib
import math
import re
from dataclasses import fields

from snakemake_gpu_executor.model import units
from snakemake_gpu_executor.model.config import PRICES, PlannerConfig
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.settings import Settings, flag
from snakemake_gpu_executor.resources.declared import Spelling, clean, gpu_memory

# Every other numeric setting must be more than 0.
MAY_BE_ZERO = ("idle_timeout", "max_reruns", "overrun_grace", "keep_days")

# These turn --gpu-linger off.
NO_TIME = ("none", "false", "", "0", "0s", "0m", "0h")


def from_settings(settings: Settings, max_jobs: float) -> PlannerConfig:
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
        idle_timeout=settings.idle_timeout,
        max_lifetime=_seconds(settings, "max_lifetime"),
        drain_after=_seconds(settings, "drain_after"),
        max_reruns=settings.max_reruns,
        agent_timeout=settings.agent_timeout,
        linger=_linger(settings),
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
