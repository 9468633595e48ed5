"""Reads a rule's text for what packing would change, and then adapts its request or tells the user."""

import functools
import os
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from snakemake_gpu_executor.compat import rule_text
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.request import Request
from snakemake_gpu_executor.plugin import shared_ids
from snakemake_gpu_executor.resources.declared import Declared, count_or_off
from snakemake_gpu_executor.resources.parse import request_from
from snakemake_gpu_executor.resources.submit_command import SETTING
from snakemake_gpu_executor.runtime.site import Site
from snakemake_gpu_executor.schedulers import job_ids
from snakemake_gpu_executor.schedulers.registry import BACKENDS

# With one of these in its command, a rule may start tasks that we never hear of.
OTHER_LAUNCHERS = ("resources.mpi", "mpirun", "mpiexec", *(name for b in BACKENDS.values() for name in b.launchers))


class AsIfAlone:
    def __init__(self, site: Site, warn_once: Callable[[str], None]) -> None:
        self._site, self._warn = site, warn_once
        self._id_use = functools.cache(shared_ids.use_by)
        self._all_text = functools.cache(rule_text.with_called)

    def request_of(self, rule: Any, declared: Declared, threads: int) -> Request:
        site, is_embedded = self._site, self._site.terms.embedded
        use = self._id_use(rule) if site.backend.job_variable or job_ids.is_set(os.environ) else None
        loner = f"{use.variable} in its {use.where}" if use and use.is_certain else ""
        request = request_from(declared, threads, site.dialect, loner)
        if use and not declared.all("gpu_pack"):
            fact = f"Rule {rule.name} names {use.variable} in its {use.where}, which all jobs of an allocation share"
            instead = f"${job_ids.OWN_ID}, which is unique to each job"
            if is_embedded:
                self._warn(f"{fact}, and this run has only one. Name files after {instead}.")
            elif loner:
                self._warn(f"{fact}, so each of its jobs gets its own. To pack them, use {instead}, or set gpu_pack=1.")
            elif request.pack:
                self._warn(f"{fact}. If files are named after it, use {instead}. If not, gpu_pack=1 ends this warning.")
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
        if own_step and not request.launched and (found := re.search(own_step, text)):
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
