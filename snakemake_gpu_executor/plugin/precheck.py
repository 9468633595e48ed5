"""Finds out, before anything is submitted, which jobs of the whole DAG this site would refuse.

A refusal is *sure* if no file that an earlier job makes can change it. A resource function may read any file, so for a
job that is not ready, the refusal must also hold without the amounts that functions give.
"""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from snakemake_gpu_executor.compat import declarations, internals
from snakemake_gpu_executor.controller.site import Site, Unreadable
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.job import TIME_MARGIN
from snakemake_gpu_executor.model.request import Request
from snakemake_gpu_executor.model.scheduling import AllocationSpec
from snakemake_gpu_executor.model.shapes import Candidate
from snakemake_gpu_executor.model.units import plural
from snakemake_gpu_executor.plugin.requests import Requests
from snakemake_gpu_executor.schedulers.commands import Unavailable

# A job that lacks these resources needs no more than one that has them.
_AMOUNTS = {
    *("_cores", "cpus_per_task", "cpus_per_gpu"),
    *("mem", "mem_mb", "mem_mib", "mem_mb_per_cpu", "mem_mb_per_gpu"),
    *("disk", "disk_mb", "disk_mib"),
    "runtime",
}

# The scheduler is asked about at most so many sets of options, since a function may give each job its own.
MAX_DRY_RUNS = 20


class Refusal(NamedTuple):
    rule: str  # A group has the rules of its members, as in "align+sort".
    reason: str
    is_sure: bool
    is_ready: bool

    def in_words(self) -> str:
        if self.is_sure:
            return f"Rule {self.rule} cannot run. {self.reason}"
        return f"Rule {self.rule} will be refused, unless its resources change once its inputs exist. {self.reason}"


class Checked(NamedTuple):
    """What is known of a job or group. All is None if its resources cannot be worked out yet."""

    request: Request | None = None
    candidates: tuple[Candidate, ...] | None = None
    refusal: Refusal | None = None


class Precheck:
    def __init__(self, dag: Any, requests: Requests, site: Site) -> None:
        self._dag = dag
        self._requests = requests
        self._site = site
        self._computed_resources = functools.cache(self._find_computed_resources)
        self._dry_runs: dict[object, str | None] = {}

    def jobs(self) -> list[Any]:
        """Return the jobs and groups that the executor will be given, as far as the DAG is known."""
        jobs = (job for job in self._dag.needrun_jobs() if not job.is_local)
        return list(dict.fromkeys(self._dag.get_job_group(job) or job for job in jobs))

    def refusals_by_rule(self) -> list[Refusal]:
        """Return one refusal for each rule that has any, and a sure one if there is one."""
        ready = set(self._dag.ready_jobs)
        refusals: dict[str, Refusal] = {}
        # The jobs of a rule without functions all ask for the same, so one stands for all.
        kinds = {job if job.is_group() or self._computed_resources(job.rule) else job.rule: job for job in self.jobs()}
        for job in kinds.values():
            refusal = self.check(job, is_ready=job in ready).refusal
            if refusal and (refusal.is_sure or refusal.rule not in refusals):
                refusals[refusal.rule] = refusal
        return sorted(refusals.values())

    def check(self, job: Any, *, is_ready: bool) -> Checked:
        with contextlib.ExitStack() as stack:
            for member in internals.members(job):
                stack.enter_context(declarations.as_if_ready(member))
            try:
                with declarations.without_group_totals(job):
                    request = self._requests.of(job)
                    return Checked(request, self._fit_and_ask(job, request))
            except Unreadable:
                return Checked()
            except GpuError as error:
                is_sure = is_ready or self._is_refused_without_functions(job)
                return Checked(refusal=Refusal(internals.name_of(job), str(error), is_sure, is_ready))
            except Exception:
                # The user's functions may fail while inputs are missing. Snakemake reports an error that lasts.
                return Checked()

    def fit(self, job: Any, request: Request) -> tuple[Candidate, ...]:
        """Return where the request fits, or raise `GpuError`. A group that is too large is named as the cause."""
        try:
            return self._site.fit(request)
        except Unreadable:
            raise
        except GpuError as error:
            if not job.is_group() or not self._members_fit(job):
                raise
            raise GpuError(f"{_describe_group(job)} For the whole group: {error}") from None

    def _members_fit(self, group: Any) -> bool:
        try:
            for member in internals.members(group):
                self._site.fit(self._requests.of(member))
        except GpuError:
            return False
        return True

    def _fit_and_ask(self, job: Any, request: Request) -> tuple[Candidate, ...]:
        """Also raise if the scheduler refuses an option that only it can judge, such as an account."""
        candidates = self.fit(job, request)
        options = request.options
        names = {
            self._site.config.account_resource: options.account,
            "qos": options.qos,
            "reservation": options.reservation,
            "constraint": options.constraint,
        }
        given = [f"{name}={value!r}" for name, value in names.items() if value]
        if given and all(map(self._dry_run, candidates)):
            raise GpuError(f"The scheduler refuses {', '.join(given)}. It says: {self._dry_run(candidates[0])}")
        return candidates

    def _dry_run(self, candidate: Candidate) -> str | None:
        nodeset, shape = candidate
        options = replace(nodeset.options, partition=nodeset.partition)
        if options not in self._dry_runs and len(self._dry_runs) < MAX_DRY_RUNS:
            self._dry_runs[options] = None
            spec = AllocationSpec(options, nodeset.min_nodes, shape.largest, min(TIME_MARGIN, nodeset.longest_time))
            with contextlib.suppress(Unavailable):
                self._dry_runs[options] = self._site.scheduler.sure_refusal(spec)
        return self._dry_runs.get(options)

    def _find_computed_resources(self, rule: Any) -> set[str]:
        return declarations.computed_resources(rule) & {*self._site.dialect.known, *_AMOUNTS}

    def _is_refused_without_functions(self, job: Any) -> bool:
        members = internals.members(job)
        # A submit command may use any resource or param.
        if self._requests.has_submit_command or any(self._computed_resources(one.rule) - _AMOUNTS for one in members):
            return False
        try:
            with self._without_computed_resources(members), declarations.without_group_totals(job):
                self._fit_and_ask(job, self._requests.of(job))
        except Exception as error:
            return isinstance(error, GpuError)
        return False

    @contextlib.contextmanager
    def _without_computed_resources(self, members: list[Any]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for member in members:
                stack.enter_context(declarations.without_resources(member, self._computed_resources(member.rule)))
            yield


def _describe_group(group: Any) -> str:
    side_by_side = max(map(len, group.toposorted))
    jobs = plural(len(internals.members(group)), "job")
    if any(member.is_pipe or member.is_service for member in internals.members(group)):
        cause = f"Snakemake runs {jobs} as one group, since a pipe or service joins them"
        fix = "Have fewer jobs use one pipe or service, or lower what each asks for."
    else:
        cause = f"Snakemake runs {jobs} as the group {group.groupid}"
        fix = "Make the group smaller, as with --group-components, or remove it."
    if side_by_side == 1:
        return f"{cause}, and their times add up. Each alone would fit. {fix}"
    return f"{cause}. Up to {side_by_side} run side by side, and their needs add up. Each alone would fit. {fix}"
