"""Turns the resources of Snakemake's jobs and groups into requests."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from snakemake_gpu_executor.compat import declarations, internals
from snakemake_gpu_executor.controller.site import Site
from snakemake_gpu_executor.model import quantities
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.gpu_memory import CONTEXT_MB
from snakemake_gpu_executor.model.request import Request
from snakemake_gpu_executor.plugin.migration import SubmitTemplate
from snakemake_gpu_executor.plugin.reporter import Reporter
from snakemake_gpu_executor.plugin.rule_checks import RuleChecks
from snakemake_gpu_executor.resources import other_names
from snakemake_gpu_executor.resources.collect import collect
from snakemake_gpu_executor.resources.declared import clean
from snakemake_gpu_executor.resources.parse import request_from
from snakemake_gpu_executor.resources.submit_command import SubmitCall

# How many parsed requests are kept. Where a function gives each job other resources, the cache would grow with the run.
MAX_CACHED_REQUESTS = 10_000


class Requests:
    """Makes the request of each job, and warns of resources that do not do what they seem to."""

    def __init__(
        self, site: Site, caps: dict[str, int], submit_command: str, reporter: Reporter, uses_containers: bool
    ) -> None:
        """`caps` has the numbers given with --resources. `submit_command` is cluster-generic's, or empty."""
        self._site = site
        self._caps = caps
        self._reporter = reporter
        self._rule_checks = RuleChecks(site, reporter.warn_once, uses_containers)
        self._template = SubmitTemplate(submit_command, site.dialect, reporter)
        self.has_submit_command = bool(submit_command)
        self._cache: dict[tuple[object, ...], Request] = {}
        # Snakemake lowers a job's resources to these, so no retry may pass them either.
        self.ceilings = {name: caps[name] for name in quantities.MAIN_MEMORY if name in caps}
        if "runtime" in caps:
            self.ceilings[quantities.RUNTIME] = 60 * caps["runtime"]

    def of(self, job: Any) -> Request:
        """Return the request of a job or group. Raises `GpuError` if its resources make no sense."""
        if job.is_group():
            return self._of_group(job)
        return self._of_job(job)

    def with_first_quantities(self, job: Any, request: Request) -> Request:
        """Return a retry's request with no more memory or time than its first attempt had, which the site has granted.

        The pool raises those amounts again, as far as the site allows.
        """
        if job.attempt == 1:
            return request
        with declarations.at_first_attempt(job):
            first = quantities.of(self.of(job))
        lower = {
            name: first[name] for name, amount in quantities.of(request).items() if first.get(name, amount) < amount
        }
        return quantities.applied(request, lower)

    def gpus_of_local_job(self, job: Any) -> int:
        """Return the GPUs that a local job asks for. Snakemake runs that job, so its resources get no warnings."""
        dialect = self._site.dialect
        resources = declarations.resources(job) | declarations.unrounded_gpus(job)
        call = self._template.call_for(job)
        resources = self._template.other_resources(job.rule, resources)
        declared = collect(resources, dialect, declarations.defaults(job.rule), call)
        return request_from(declared, job.threads, dialect).gpus

    # Single jobs

    def _of_job(self, job: Any, group: Any = None) -> Request:
        """Return the request of a single job. `group` is the group that it runs in, if any."""
        resources = self._unrounded_resources(job)
        call = self._template.call_for(job, group)
        resources = self._template.other_resources(job.rule, resources)

        # Resources that the plugin does not read count only by name, so that like jobs share one entry.
        known = self._site.dialect.known
        names_in_use = tuple(name for name, value in resources.items() if value)
        known_values = tuple(item for item in resources.items() if item[0] in known)
        key = (job.rule.name, job.threads, call, names_in_use, known_values)
        if key not in self._cache:
            request = self._parse(job, resources, call)
            if len(self._cache) > MAX_CACHED_REQUESTS:
                self._cache.clear()
            self._cache[key] = self._site.localise(request)
        return self._cache[key]

    def _unrounded_resources(self, job: Any) -> dict[str, Any]:
        """Return the job's resources, with a part of a GPU as the user gave it."""
        resources = declarations.resources(job)
        for name, given in declarations.unrounded_gpus(job).items():
            resources[name] = given
            self._reporter.warn_once(
                f"Rule {job.rule.name}: Snakemake rounds {name}={given} to {job.resources[name]}. The plugin goes by "
                f'{given}, but {{resources.{name}}} does not. To keep it, make it a string: {name}="{given}".'
            )
        return resources

    def _parse(self, job: Any, resources: dict[str, Any], call: SubmitCall | None) -> Request:
        rule = job.rule
        dialect = self._site.dialect
        declared = collect(resources, dialect, declarations.defaults(rule), call)
        for text in declared.notices:
            self._reporter.say_once(text)
        for text in declared.warnings:
            self._reporter.warn_once(text)

        request = self._rule_checks.request_of(rule, declared, job.threads)
        for name, value in resources.items():
            self._warn_if_unread(rule, name, value, request)
        if dialect.program and (stated := declarations.lowered_threads(job)):
            self._reporter.warn_once(
                f"Rule {rule.name}: Snakemake lowers its {stated} threads to {job.threads}, the value of --cores, "
                "which before Snakemake 9.2 is this machine's cores unless you give it. Raise --cores."
            )
        if request.tasks > 1 and job.container_img_url:
            self._reporter.warn_once(
                f"Rule {rule.name} has several tasks, but `container:` wraps its whole command in an image that "
                "has no launcher. Drop it, and use `snakemake-gpu launch apptainer exec --nv IMAGE …`."
            )
        return request

    def _warn_if_unread(self, rule: Any, name: str, value: Any, request: Request) -> None:
        """Warn of a resource that looks like a request to the scheduler, and that the plugin does not read."""
        dialect = self._site.dialect
        if name in dialect.spellings or name in dialect.aliases:
            return
        if clean(value).lower() in ("", "0", "none"):
            return
        where = "default-resources" if name in declarations.defaults(rule) else f"Rule {rule.name}"
        meant = other_names.probably_meant(name, dialect.known)
        # A resource that --resources caps may be there only to hold jobs back.
        is_cap = name in self._caps

        if name not in dialect.known and other_names.is_about_gpus(name, value):
            if is_cap and request.gpus:
                return
            fix = f"Did you mean {meant}?" if meant else "For GPUs, use gpus and gpu_model."
            self._reporter.warn_once(f"{where}: the resource {name} requests nothing. {fix}")
        elif is_cap:
            return
        elif meant:
            self._reporter.warn_once(f"{where}: the resource {name} requests nothing. Did you mean {meant}?")
        elif dialect.program and (ours := other_names.to_use_instead(name, dialect)):
            self._reporter.warn_once(f"{where}: the resource {name} is not read. Use {ours}.")

    # Groups

    def _of_group(self, group: Any) -> Request:
        """Return one request that suits all members of a group.

        A group runs level by level, and the members of a level run side by side. Snakemake's own figures for the group
        add up every number over a level, which is wrong for counts per task or GPU: three members with
        `cpus_per_gpu=4` come to 12. So the request is made from those of the members.
        """
        levels = [[self._of_job(member, group) for member in level] for level in group.toposorted]
        requests = [request for level in levels for request in level]
        if _has_two_side_by_side(levels, lambda request: request.gpus > 0):
            self._reporter.warn_once(
                f"Group {group.groupid} runs GPU jobs side by side, and they will all see the same GPUs. "
                "Without the group, each would get GPUs of its own."
            )

        if any(request.is_resident for request in requests):
            self._reporter.warn_once(f"Jobs of group {group.groupid} get no resident process. Take the rule out of it.")

        # The member with tasks, or else with the most GPUs, gives the options such as the partition.
        leader = max(requests, key=lambda request: (request.launched, request.gpus))
        combined = replace(
            leader,
            runtime=_group_runtime(group, levels),
            pack=all(request.pack for request in requests),
            why_solo=next((request.why_solo for request in requests if request.why_solo), ""),
            needs_real_id=any(request.needs_real_id for request in requests),
            resumes=all(request.resumes for request in requests),
            is_resident=False,
            min_card_mb=max(request.min_card_mb or 0 for request in requests) or None,
            disk_mb=int(_peak(levels, lambda request: request.disk_mb or 0)) or None,
            names_cpus=group.threads > 1 or any(request.names_cpus for request in requests),
        )
        if leader.launched:
            _check_same_tasks(levels, leader)
            max_mem_mb = max(request.mem_mb or 0 for request in requests)
            return replace(combined, mem_mb=max_mem_mb or None)
        return self._with_peak_amounts(combined, group, levels)

    def _with_peak_amounts(self, combined: Request, group: Any, levels: list[list[Request]]) -> Request:
        """Return the group's request with the GPUs, CPUs and memory of the level that needs most of each."""
        gpus = max(math.ceil(_peak(levels, _counted_gpus)), combined.gpus)
        gpu_caps = [self._caps.get(name, gpus) for name in declarations.GPU_RESOURCES]

        gpu_requests = [request for level in levels for request in level if request.gpus]
        gpu_mb = None
        if gpus and all(request.gpu_mb for request in gpu_requests):
            # Each member has a CUDA context of its own. A request's size leaves one context out.
            gpu_mb = int(_peak(levels, _gpu_mb_with_context)) - CONTEXT_MB

        members = internals.members(group)
        if any(_cpus(self._of_job(member, group)) > member.threads for member in members):
            cpus = int(_peak(levels, _cpus))
        else:
            cpus = max(group.threads, 1)

        mem_mb = min(_peak(levels, _mem_mb), self._caps.get("mem_mb", math.inf))
        return replace(
            combined,
            gpus=min(gpus, *gpu_caps),
            fraction=None,
            gpu_mb=gpu_mb,
            is_auto=False,
            gpus_per_task=None,
            cpus_per_task=cpus,
            cpus_per_gpu=None,
            mem_mb=int(mem_mb) or None,
            mem_mb_per_cpu=None,
            mem_mb_per_gpu=None,
        )


def _group_runtime(group: Any, levels: list[list[Request]]) -> float | None:
    """Return the group's runtime in seconds, or None unless every member states one."""
    if not all(request.runtime for level in levels for request in level):
        return None
    minutes = group.resources.get("runtime")
    if not isinstance(minutes, int):
        return None
    level_by_level = sum(max(request.runtime or 0 for request in level) for level in levels)
    return max(60.0 * minutes, level_by_level)


def _check_same_tasks(levels: list[list[Request]], leader: Request) -> None:
    """Raise unless the members with GPUs ask for the leader's tasks, and no two members start tasks at once."""
    gpu_requests = [request for level in levels for request in level if request.gpus]
    differ = any(replace(request, runtime=leader.runtime, disk_mb=leader.disk_mb) != leader for request in gpu_requests)
    if differ or _has_two_side_by_side(levels, lambda request: request.launched):
        raise GpuError("A group's jobs must ask for the same tasks, and cannot start them side by side. Ungroup them.")


def _has_two_side_by_side(levels: list[list[Request]], matches: Callable[[Request], bool]) -> bool:
    return any(len(list(filter(matches, level))) > 1 for level in levels)


def _peak(levels: list[list[Request]], amount: Callable[[Request], float]) -> float:
    """Return the largest sum of an amount over one level."""
    return max(sum(map(amount, level)) for level in levels)


def _counted_gpus(request: Request) -> float:
    """Return the GPUs, or the part of one, that a member asks for. A member that gives a size counts as none."""
    if request.gpu_mb:
        return 0
    return float(request.fraction or request.gpus)


def _gpu_mb_with_context(request: Request) -> int:
    return request.gpu_mb + CONTEXT_MB if request.gpu_mb else 0


def _cpus(request: Request) -> int:
    if request.cpus_per_gpu and request.gpus:
        return request.cpus_per_gpu * request.gpus
    return request.cpus_per_task


def _mem_mb(request: Request) -> int:
    if request.mem_mb_per_cpu and _cpus(request):
        return request.mem_mb_per_cpu * _cpus(request)
    if request.mem_mb_per_gpu and request.gpus:
        return request.mem_mb_per_gpu * request.gpus
    return request.mem_mb or 0
