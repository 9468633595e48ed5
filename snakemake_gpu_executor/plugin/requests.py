"""From Snakemake's jobs and groups to requests."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from snakemake_gpu_executor.compat import declarations
from snakemake_gpu_executor.controller.site import Site
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.gpu_memory import CONTEXT_MB
from snakemake_gpu_executor.model.request import Request
from snakemake_gpu_executor.plugin.as_if_alone import AsIfAlone
from snakemake_gpu_executor.plugin.submit_template import SubmitTemplate
from snakemake_gpu_executor.resources import other_names
from snakemake_gpu_executor.resources.collect import collect
from snakemake_gpu_executor.resources.declared import clean
from snakemake_gpu_executor.resources.parse import request_from


def members(job: Any) -> list[Any]:
    return [member for level in job.toposorted for member in level] if job.is_group() else [job]


def name_of(job: Any) -> str:
    """A pipe group's own name is random, and like groups should share their estimates."""
    return "+".join(sorted(job.rules))


def wildcards_of(job: Any) -> dict[str, str]:
    return {} if job.is_group() else {name: str(value) for name, value in (job.wildcards_dict or {}).items()}


class Requests:
    def __init__(self, site: Site, caps: dict[str, int], template: str, say_once: Callable[[str, bool], None]) -> None:
        self._site, self._caps, self._say = site, caps, say_once
        self._alone = AsIfAlone(site, self._warn)
        self._template = SubmitTemplate(template, site.dialect, say_once)
        self._parsed: dict[tuple[object, ...], Request] = {}

    def of(self, job: Any) -> Request:
        return self._of_group(job) if job.is_group() else self._of_job(job)

    def gpus_of_local(self, job: Any) -> int:
        """For a job that we do not run, so nothing is said about its resources."""
        resources, call = declarations.resources(job) | declarations.unrounded_gpus(job), self._template.call_for(job)
        dialect, defaults = self._site.dialect, declarations.defaults(job.rule)
        declared = collect(self._template.other_resources(job.rule, resources), dialect, defaults, call)
        return request_from(declared, job.threads, dialect).gpus

    def _warn(self, text: str) -> None:
        self._say(text, True)

    def _of_job(self, job: Any, group: Any = None) -> Request:
        rule, resources = job.rule, declarations.resources(job)
        for name, given in declarations.unrounded_gpus(job).items():
            resources[name] = given
            self._warn(
                f"Rule {rule.name}: Snakemake rounds {name}={given} to {job.resources[name]}. The plugin goes by "
                f'{given}, but {{resources.{name}}} does not. To keep it, make it a string: {name}="{given}".'
            )
        dialect, call = self._site.dialect, self._template.call_for(job, group)
        resources = self._template.other_resources(rule, resources)
        asking = (name for name, value in resources.items() if value)
        key = (rule.name, job.threads, call, *asking, *(item for item in resources.items() if item[0] in dialect.known))
        if key not in self._parsed:
            declared = collect(resources, dialect, declarations.defaults(rule), call)
            for text in declared.notices:
                self._say(text, False)
            for text in declared.warnings:
                self._warn(text)
            request = self._alone.request_of(rule, declared, job.threads)
            self._warn_of_unread(rule, resources, request)
            if dialect.program and (stated := declarations.lowered_threads(job)):
                self._warn(
                    f"Rule {rule.name}: Snakemake lowers its {stated} threads to {job.threads}, the value of --cores, "
                    "which before Snakemake 9.2 is this machine's cores unless you give it. Raise --cores."
                )
            if request.tasks > 1 and job.container_img_url:
                self._warn(
                    f"Rule {rule.name} has several tasks, but `container:` wraps its whole command in an image that "
                    "has no launcher. Drop it, and use `snakemake-gpu launch apptainer exec --nv IMAGE …`."
                )
            if len(self._parsed) > 10_000:
                self._parsed.clear()
            self._parsed[key] = self._site.localise(request)
        return self._parsed[key]

    def _warn_of_unread(self, rule: Any, resources: dict[str, Any], request: Request) -> None:
        dialect = self._site.dialect
        for name, value in resources.items():
            if name in dialect.spellings or name in dialect.aliases or clean(value).lower() in ("", "0", "none"):
                continue
            where = "default-resources" if name in declarations.defaults(rule) else f"Rule {rule.name}"
            meant, is_cap = other_names.probably_meant(name, dialect.known), name in self._caps
            if name not in dialect.known and other_names.is_about_gpus(name, value):
                if not (is_cap and request.gpus):  # where it only holds jobs back, as it should
                    fix = f"Did you mean {meant}?" if meant else "For GPUs, use gpus and gpu_model."
                    self._warn(f"{where}: the resource {name} requests nothing. {fix}")
            elif meant and not is_cap:
                self._warn(f"{where}: the resource {name} requests nothing. Did you mean {meant}?")
            elif dialect.program and not is_cap and (ours := other_names.to_use_instead(name, dialect)):
                self._warn(f"The resource {name} is not read. Use {ours}.")

    def _of_group(self, group: Any) -> Request:
        """Snakemake adds up every number over parallel members, which is wrong for counts per task or GPU."""
        levels = [[self._of_job(member, group) for member in level] for level in group.toposorted]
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
            needs_real_id=any(request.needs_real_id for request in requests),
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

        gpus = math.ceil(peak(lambda request: 0 if request.gpu_mb else float(request.fraction or request.gpus)))
        gpus = max(gpus, first.gpus)
        are_sized = all(request.gpu_mb for request in requests if request.gpus)
        with_contexts = peak(lambda request: request.gpu_mb + CONTEXT_MB if request.gpu_mb else 0)
        caps = (self._caps.get(name, gpus) for name in declarations.GPU_RESOURCES)
        beyond_threads = any(_cpus(self._of_job(member, group)) > member.threads for member in members(group))
        return replace(
            shared,
            gpus=min(gpus, *caps),
            fraction=None,
            gpu_mb=int(with_contexts) - CONTEXT_MB if gpus and are_sized else None,
            is_auto=False,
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
