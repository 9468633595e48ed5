"""From Snakemake's jobs and groups to requests."""

import functools
import math
import os
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from snakemake_gpu_executor.compat import internals, rule_text
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.request import Request
from snakemake_gpu_executor.plugin import shared_ids
from snakemake_gpu_executor.resources.declared import clean
from snakemake_gpu_executor.resources.parse import mail_options, near_misses, parse_request
from snakemake_gpu_executor.runtime.site import Site
from snakemake_gpu_executor.schedulers import job_ids
from snakemake_gpu_executor.schedulers.registry import BACKENDS

# With one of these in its command, a rule may start tasks that we never hear of.
OTHER_LAUNCHERS = ("resources.mpi", "mpirun", "mpiexec", *(name for b in BACKENDS.values() for name in b.launchers))


def members(job: Any) -> list[Any]:
    return [member for level in job.toposorted for member in level] if job.is_group() else [job]


def name_of(job: Any) -> str:
    """A pipe group's own name is random, and like groups should share their estimates."""
    return "+".join(sorted(job.rules))


class Requests:
    def __init__(self, site: Site, caps: dict[str, int], warn_once: Callable[[str], None]) -> None:
        self._site, self._caps, self._warn = site, caps, warn_once
        self._id_use = functools.cache(shared_ids.use_by)
        self._all_text = functools.cache(rule_text.with_called)
        self._parsed: dict[tuple[object, ...], Request] = {}

    def of(self, job: Any) -> Request:
        return self._of_group(job) if job.is_group() else self._of_job(job)

    def _of_job(self, job: Any) -> Request:
        rule, resources = job.rule, dict(job.resources.items())
        for name, given in internals.unrounded_gpus(job).items():
            resources[name] = given
            self._warn(
                f"Rule {rule.name}: Snakemake rounds {name}={given} to {job.resources[name]}. The plugin goes by "
                f'{given}, but {{resources.{name}}} does not. To keep it, make it a string: {name}="{given}".'
            )
        key = (rule.name, job.threads, *(item for item in resources.items() if item[0] in self._site.dialect.known))
        if key not in self._parsed:
            for name, meant in near_misses((name for name in resources if name not in self._caps), self._site.dialect):
                self._warn(f"Rule {rule.name}: the resource {name} requests nothing. Did you mean {meant}?")
            request = self._parse(rule, resources, job.threads)
            if request.tasks > 1 and job.container_img_url:
                self._warn(
                    f"Rule {rule.name} has several tasks, but `container:` wraps its whole command in an image that "
                    "has no launcher. Drop it, and use `snakemake-gpu launch apptainer exec --nv IMAGE …`."
                )
            if len(self._parsed) > 10_000:
                self._parsed.clear()
            self._parsed[key] = self._site.localise(request)
        return self._parsed[key]

    def _parse(self, rule: Any, resources: dict[str, object], threads: int) -> Request:
        """With a word about all that would be different from a job of the rule's own."""
        site, is_embedded = self._site, self._site.terms.embedded
        use = self._id_use(rule) if site.backend.job_variable or job_ids.is_set(os.environ) else None
        loner = f"{use.variable} in its {use.where}" if use and use.is_certain else ""
        request = parse_request(resources, threads, site.dialect, internals.default_resources(rule), loner)
        if use and not clean(resources.get("gpu_pack")):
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
        if source := mail_options(resources, site.dialect):
            self._warn(
                f"{source} sends mail about allocations, which do not fail when a job in them does. For mail about "
                "jobs, put a mail command under `onerror:` or `onsuccess:` in the Snakefile."
            )
        return self._with_launcher(rule, request)

    def _with_launcher(self, rule: Any, request: Request) -> Request:
        """The GPUs are the tasks'. A command may start those out of our sight, so only a script is refused."""
        text, own_step = self._all_text(rule), self._site.backend.own_step
        if own_step and not request.launched and (found := re.search(own_step, text)):
            if request.fraction:
                raise GpuError(f"`{found[0]}` needs a step of its own, which part of a GPU is not. Leave it out.")
            self._warn(f"Rule {rule.name}: `{found[0]}` gets the job's GPUs, and the rest of the command sees none.")
            return replace(request, mpi=True)
        if not (request.launched and request.gpus) or any(name in text for name in ("snakemake-gpu", *OTHER_LAUNCHERS)):
            return request
        fix = "Start the program with `snakemake-gpu launch` in a `shell:` command, or ask for one task and no mpi."
        if rule.script or rule.notebook:
            raise GpuError(f"Snakemake would run its script once, outside of its tasks and with no GPU. {fix}")
        self._warn(f"Rule {rule.name} names no launcher for its tasks, and its own command sees no GPU. {fix}")
        return request

    def _of_group(self, group: Any) -> Request:
        """Snakemake adds up every number over parallel members, which is wrong for counts per task or GPU."""
        levels = [[self._of_job(member) for member in level] for level in group.toposorted]
        requests = [request for level in levels for request in level]
        if any(sum(request.gpus > 0 for request in level) > 1 for level in levels):
            self._warn(
                f"Group {group.groupid} runs GPU jobs side by side, and they will all see the same GPUs. "
                "Without the group, each would get GPUs of its own."
            )
        first = max(requests, key=lambda request: (request.launched, request.gpus))
        runtime = group.resources.get("runtime") if all(request.runtime for request in requests) else None
        serial = sum(max(request.runtime or 0 for request in level) for level in levels)
        shared = replace(
            first,
            runtime=max(60.0 * runtime, serial) if isinstance(runtime, int) else None,
            pack=all(request.pack for request in requests),
            unpacked_by=max(request.unpacked_by for request in requests),
            names_cpus=group.threads > 1 or any(request.names_cpus for request in requests),
        )
        if first.launched:
            if any(request.gpus and replace(request, runtime=first.runtime) != first for request in requests) or any(
                sum(request.launched for request in level) > 1 for level in levels
            ):
                raise GpuError("A group has one share, which cannot suit members with different tasks. Ungroup them.")
            return replace(shared, mem_mb=max(request.mem_mb or 0 for request in requests) or None)

        def peak(amount: Callable[[Request], float]) -> float:
            return max(sum(map(amount, level)) for level in levels)

        gpus = math.ceil(peak(lambda request: float(request.fraction or request.gpus)))
        caps = (self._caps.get(name, gpus) for name in internals.GPU_RESOURCES)
        beyond_threads = any(_cpus(self._of_job(member)) > member.threads for member in members(group))
        return replace(
            shared,
            gpus=min(gpus, *caps),
            fraction=None,
            gpus_per_task=None,
            cpus_per_task=int(peak(_cpus)) if beyond_threads else max(group.threads, 1),
            cpus_per_gpu=None,
            mem_mb=int(min(peak(_memory), self._caps.get("mem_mb", math.inf))) or None,
            mem_mb_per_cpu=None,
            mem_mb_per_gpu=None,
        )


def _cpus(request: Request) -> int:
    return (request.cpus_per_gpu or 0) * request.gpus or request.cpus_per_task


def _memory(request: Request) -> int:
    per_unit = (request.mem_mb_per_cpu or 0) * _cpus(request) or (request.mem_mb_per_gpu or 0) * request.gpus
    return per_unit or request.mem_mb or 0
