"""Reads a rule's text for what packing would change, and then adapts its request or tells the user.

A packed job should behave as it would in an allocation of its own. That is not so if it needs the allocation's real
job id, expects mail about itself, or starts tasks in a way that its resources do not announce. The text also shows
whether a rule uses a resident process.
"""

import functools
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from snakemake_gpu_executor.compat import rule_text
from snakemake_gpu_executor.controller.site import Site
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.request import Request
from snakemake_gpu_executor.resources.declared import Declared, count_or_off
from snakemake_gpu_executor.resources.parse import request_from
from snakemake_gpu_executor.resources.submit_command import SUBMIT_COMMAND_KEY
from snakemake_gpu_executor.schedulers import job_ids
from snakemake_gpu_executor.schedulers.registry import BACKENDS

_SCHEDULER_LAUNCHERS = tuple(name for backend in BACKENDS.values() for name in backend.launchers)

# With one of these in its command, a rule may start tasks without the agent's knowledge.
OTHER_LAUNCHERS = ("resources.mpi", "mpirun", "mpiexec", *_SCHEDULER_LAUNCHERS)

# How many characters of a launcher's command line a warning quotes, counted from its end.
MAX_QUOTED_LENGTH = 200

_RESIDENT_COMMAND = re.compile(r"snakemake-gpu\s+resident\b")


class RuleChecks:
    """Makes a rule's request from its declared resources and its text. Each rule's text is read once."""

    def __init__(self, site: Site, warn_once: Callable[[str], None], uses_containers: bool) -> None:
        self._site = site
        self._uses_containers = uses_containers
        self._warn = warn_once
        self._own_text = functools.cache(rule_text.own)
        self._all_text = functools.cache(rule_text.with_called_scripts)

    def request_of(self, rule: Any, declared: Declared, threads: int) -> Request:
        """Return the request. Raises `GpuError` if the rule cannot work as it is written."""
        for text in declared.rule_warnings:
            self._warn(f"Rule {rule.name}: {text}")
        request = self._request_with_job_id_needs(rule, declared, threads)
        if not self._site.scheduler.has_queue and request.options.exclusive and not request.pack:
            self._warn(f"Rule {rule.name}: {request.why_solo} has no effect here, since no allocation is requested.")
        self._warn_of_mail(rule, declared)
        if declared.sources("tasks", "tasks_per_node").startswith(SUBMIT_COMMAND_KEY) and request.tasks > 1:
            request = self._with_tasks_as_submitted(rule, request, declared)
        request = self._with_own_step(rule, request)
        return replace(request, is_resident=self._is_resident(rule, request, declared))

    def _is_resident(self, rule: Any, request: Request, declared: Declared) -> bool:
        """Return whether the rule's jobs get a resident process. A default applies only to rules that can use one."""
        if declared.all("gpu_resident") and not request.is_resident:
            return False
        is_own_wish = declared.is_set_by_rule("gpu_resident") or _RESIDENT_COMMAND.search(self._all_text(rule))
        if not is_own_wish and not (request.is_resident and str(rule.script).endswith(".py")):
            return False

        has_container = self._uses_containers and rule.container_img
        if has_container and is_own_wish:
            raise GpuError(
                "A resident process cannot outlast the `container:` that Snakemake starts for each job. Give the rule "
                "a conda environment or modules in its place, or gpu_resident=0 and no `snakemake-gpu resident`."
            )
        obstacles = {
            "it has a container": has_container,
            "it starts tasks": request.launched,
            f"each job has an allocation of its own, because of {request.why_solo}": (
                not request.pack and self._site.scheduler.has_queue
            ),
            "--gpu-fresh-steps ends every process with its job": self._site.settings.fresh_steps,
        }
        obstacle = next((words for words, holds in obstacles.items() if holds), None)
        if obstacle:
            self._warn(f"Rule {rule.name} gets no resident process, since {obstacle}.")
        return not obstacle

    def _request_with_job_id_needs(self, rule: Any, declared: Declared, threads: int) -> Request:
        """Parse the request. A rule that needs the scheduler's real job id is not packed, unless it has gpu_pack=1."""
        has_queue = self._site.scheduler.has_queue
        launcher = self._launcher_that_needs_real_id(rule)
        variable = self._job_id_variable(rule)
        if launcher:
            reason = f"`{launcher}` in its command"
        elif variable:
            reason = f"{variable} in its text"
        else:
            reason = ""

        # Without a queue there is only one allocation, so no job can have another to itself.
        request = request_from(declared, threads, self._site.dialect, reason if has_queue else "")
        request = replace(request, needs_real_id=bool(launcher))
        if launcher and (request.pack or not has_queue):
            self._warn(
                f"Rule {rule.name}: `{launcher}` needs the allocation's real job id, so jobs that run in one "
                f"allocation all see the same id. Name files after ${job_ids.START_ID}, which is unique to each job."
            )
        elif reason and request.why_solo == reason:
            fix = "" if launcher else " With gpu_pack=1 they are packed, and each gets a made-up id."
            self._warn(
                f"Rule {rule.name} has {reason}, so each of its jobs gets an allocation of its own, with a real job "
                f"id.{fix}"
            )
        return request

    def _launcher_that_needs_real_id(self, rule: Any) -> str | None:
        pattern = self._site.backend.needs_real_id
        if not pattern:
            return None
        found = pattern.search(self._all_text(rule))
        return found[0][-MAX_QUOTED_LENGTH:] if found else None

    def _job_id_variable(self, rule: Any) -> str | None:
        """Return the variable for the job id that the rule names, if any.

        A site may make a folder such as /lscratch/ID, which only the real id finds.
        """
        if not self._site.backend.job_variable:
            return None
        found = job_ids.MENTION.search(self._own_text(rule))
        return found[0] if found else None

    def _warn_of_mail(self, rule: Any, declared: Declared) -> None:
        source = declared.sources("mail")
        if not source:
            return
        # The submit command's options differ from job to job. Quoting them would repeat the warning for each.
        if source.startswith(SUBMIT_COMMAND_KEY):
            source = SUBMIT_COMMAND_KEY
        elif declared.is_set_by_rule("mail"):
            source = f"Rule {rule.name}: {source}"
        self._warn(
            f"{source} sends mail about allocations, which do not fail when a job in them does. For mail about "
            "jobs, put a mail command under `onerror:` or `onsuccess:` in the Snakefile."
        )

    def _with_tasks_as_submitted(self, rule: Any, request: Request, declared: Declared) -> Request:
        """Return the request with tasks as a cluster-generic submit command means them.

        Such tasks have one CPU each unless the command says otherwise. If the rule starts none, as is usual with
        `--ntasks={threads}`, they only stand for the CPUs of its one process.
        """
        cpus_per_task = declared.get("cpus_per_task", count_or_off) or 1
        if request.mpi or (request.nodes or 1) > 1 or self._names_launcher(rule):
            return replace(request, cpus_per_task=cpus_per_task)
        return replace(
            request,
            tasks=1,
            tasks_per_node=None,
            gpus_per_task=None,
            cpus_per_task=cpus_per_task * request.tasks,
            names_cpus=True,
        )

    def _with_own_step(self, rule: Any, request: Request) -> Request:
        """Return the request as one with tasks if the rule's command starts a step, and check how tasks are started."""
        pattern = self._site.backend.own_step
        found = None
        if pattern and not request.launched:
            found = pattern.search(self._all_text(rule))
        if not found:
            self._check_launcher(rule, request)
            return request
        if request.fraction:
            raise GpuError(
                f"`{found[0]}` needs a step of its own, which a job with {request.fraction} of a GPU cannot have. "
                "Leave it out, or ask for a whole GPU."
            )
        self._warn(f"Rule {rule.name}: `{found[0]}` gets the job's GPUs, and the rest of the command sees none.")
        return replace(request, mpi=True)

    def _check_launcher(self, rule: Any, request: Request) -> None:
        """Object to a rule whose GPUs belong to its tasks, and that names nothing to start those.

        A shell command may start them where its text does not show it, so it gets a warning. A script is refused.
        """
        if not (request.launched and request.gpus) or self._names_launcher(rule):
            return
        fix = "Start the program with `snakemake-gpu launch` in a `shell:` command, or ask for one task and no mpi."
        if rule.script or rule.notebook:
            raise GpuError(
                "It has several tasks or mpi, but Snakemake would run its script once, outside of its tasks and with "
                f"no GPU. {fix}"
            )
        self._warn(f"Rule {rule.name} names no launcher for its tasks, and its own command sees no GPU. {fix}")

    def _names_launcher(self, rule: Any) -> bool:
        text = self._all_text(rule)
        return any(name in text for name in ("snakemake-gpu", *OTHER_LAUNCHERS))
