"""Reads a rule's text for what packing would change, and then adapts its request or tells the user."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from snakemake_gpu_executor.compat import rule_text
from snakemake_gpu_executor.controller.site import Site
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.request import Request
from snakemake_gpu_executor.resources.declared import Declared, count_or_off
from snakemake_gpu_executor.resources.parse import request_from
from snakemake_gpu_executor.resources.submit_command import SETTING
from snakemake_gpu_executor.schedulers import job_ids
from snakemake_gpu_executor.schedulers.registry import BACKENDS

# With one of these in its command, a rule may start tasks that we never hear of.
OTHER_LAUNCHERS = ("resources.mpi", "mpirun", "mpiexec", *(name for b in BACKENDS.values() for name in b.launchers))


class AsIfAlone:
    def __init__(self, site: Site, warn_once: Callable[[str], None]) -> None:
        self._site, self._warn = site, warn_once
        self._own_text = functools.cache(rule_text.own)
        self._all_text = functools.cache(rule_text.with_called)

    def request_of(self, rule: Any, declared: Declared, threads: int) -> Request:
        site, is_embedded = self._site, not self._site.scheduler.has_queue
        launcher = self._launcher_with_real_id(rule)
        # A site may make a folder such as /lscratch/ID, which only the real id finds.
        variable = job_ids.MENTION.search(self._own_text(rule)) if site.backend.job_variable else None
        loner = f"`{launcher}` in its command" if launcher else f"{variable[0]} in its text" if variable else ""
        request = request_from(declared, threads, site.dialect, "" if is_embedded else loner)
        request = replace(request, needs_real_id=bool(launcher))
        if launcher and (is_embedded or request.pack):
            self._warn(
                f"Rule {rule.name}: `{launcher}` needs the allocation's real job id, so its jobs all have the same. "
                f"Name files after ${job_ids.START_ID}, which is unique to each job."
            )
        elif loner and request.unpacked_by == loner:
            fix = "" if launcher else " With gpu_pack=1 they are packed, each with an id of its own."
            self._warn(f"Rule {rule.name} has {loner}, so each of its jobs gets an allocation with the real id.{fix}")
        if is_embedded and request.options.exclusive and not request.pack:
            self._warn(f"Rule {rule.name}: {request.unpacked_by} has no effect in an allocation that is already there.")
        if source := declared.sources("mail"):
            source = SETTING if source.startswith(SETTING) else source  # whose other options differ from job to job
            self._warn(
                f"{source} sends mail about allocations, which do not fail when a job in them does. For mail about "
                "jobs, put a mail command under `onerror:` or `onsuccess:` in the Snakefile."
            )
        if declared.sources("tasks", "tasks_per_node").startswith(SETTING) and request.tasks > 1:
            request = self._with_tasks_as_submitted(rule, request, declared)
        return self._with_launcher(rule, request)

    def _launcher_with_real_id(self, rule: Any) -> str | None:
        pattern = self._site.backend.needs_real_id
        found = pattern and pattern.search(self._all_text(rule))
        return found[0][-200:] if found else None

    def _with_tasks_as_submitted(self, rule: Any, request: Request, declared: Declared) -> Request:
        """A submit command's tasks have one CPU each, and if the rule starts none, they only stand for its CPUs."""
        request = replace(request, cpus_per_task=declared.get("cpus_per_task", count_or_off) or 1)
        if request.mpi or (request.nodes or 1) > 1 or self._names_launcher(rule):
            return request
        cpus = request.cpus_per_task * request.tasks
        return replace(request, tasks=1, tasks_per_node=None, gpus_per_task=None, cpus_per_task=cpus, names_cpus=True)

    def _names_launcher(self, rule: Any) -> bool:
        return any(name in self._all_text(rule) for name in ("snakemake-gpu", *OTHER_LAUNCHERS))

    def _with_launcher(self, rule: Any, request: Request) -> Request:
        """The GPUs are the tasks'. A command may start those out of our sight, so only a script is refused."""
        text, own_step = self._all_text(rule), self._site.backend.own_step
        if own_step and not request.launched and (found := own_step.search(text)):
            if request.fraction:
                raise GpuError(f"`{found[0]}` needs a step of its own, which part of a GPU is not. Leave it out.")
            self._warn(f"Rule {rule.name}: `{found[0]}` gets the job's GPUs, and the rest of the command sees none.")
            return replace(request, mpi=True)
        if not (request.launched and request.gpus) or self._names_launcher(rule):
            return request
        fix = "Start the program with `snakemake-gpu launch` in a `shell:` command, or ask for one task and no mpi."
        if rule.script or rule.notebook:
            raise GpuError(f"Snakemake would run its script once, outside of its tasks and with no GPU. {fix}")
        self._warn(f"Rule {rule.name} names no launcher for its tasks, and its own command sees no GPU. {fix}")
        return request
