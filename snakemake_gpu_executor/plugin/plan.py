"""`snakemake-gpu plan`: adds up what each rule of the DAG asks for, and asks a pool what it would request first."""

import statistics
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from snakemake_gpu_executor.compat import declarations, internals
from snakemake_gpu_executor.controller.run import new_run_folder
from snakemake_gpu_executor.controller.site import Site, Unreadable
from snakemake_gpu_executor.controller.submission import describe, script
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.request import Request
from snakemake_gpu_executor.plugin import preview
from snakemake_gpu_executor.plugin.dag import rules_in_order
from snakemake_gpu_executor.plugin.precheck import Checked
from snakemake_gpu_executor.plugin.session import Session
from snakemake_gpu_executor.pool.actions import NoticeAction
from snakemake_gpu_executor.pool.events import Event, JobArrivedEvent
from snakemake_gpu_executor.pool.pool import Pool


def plan(words: list[str]) -> dict[str, Any]:
    """Return the plan for these Snakemake arguments, in the form that `plan --json` prints."""
    parser, arguments = preview.parse(words, "plan")
    arguments.executor = "gpu"
    arguments.dryrun = False
    arguments.jobs = arguments.jobs or sys.maxsize
    arguments.rerun_incomplete = True  # A live run's incomplete files must not be in the way.
    return preview.with_dag(parser, arguments, _make_plan)


def _make_plan(session: Session, workflow: Any) -> dict[str, Any]:
    ready = set(workflow.dag.ready_jobs)
    checked_by_rule: dict[str, dict[Any, Checked]] = defaultdict(dict)
    for job in session.precheck.jobs():
        checked_by_rule[internals.name_of(job)][job] = session.precheck.check(job, is_ready=job in ready)
    rows = [_describe_rule(session, rule, checked) for rule, checked in checked_by_rule.items()]
    local_jobs = Counter(job.name for job in workflow.dag.needrun_jobs() if job.is_local and not job.is_norun)
    rows += [_describe_rule(session, rule, {}) | {"jobs": jobs, "is_local": True} for rule, jobs in local_jobs.items()]
    position = {rule: index for index, rule in enumerate(rules_in_order(workflow.dag))}
    rows.sort(key=lambda row: min(position.get(rule, 0) for rule in row["rule"].split("+")))

    refusals = {one.refusal for checked in checked_by_rule.values() for one in checked.values() if one.refusal}
    return {
        "rules": rows,
        "is_partial": any(job.is_checkpoint for job in workflow.dag.needrun_jobs()),
        "gpu_hours_declared": _sum_if_known(row["gpu_hours_declared"] for row in rows),
        "gpu_hours_expected": _sum_if_known(row["gpu_hours_expected"] for row in rows),
        "errors": sorted({refusal.in_words() for refusal in refusals if refusal.is_sure}),
        "warnings": sorted({refusal.in_words() for refusal in refusals if not refusal.is_sure}),
        **_first_requests(session, workflow),
    }


# The rules


def _describe_rule(session: Session, rule: str, checked: dict[Any, Checked]) -> dict[str, Any]:
    """Return a rule's row. Each amount is a list of the least and the most that its jobs ask for, or None."""
    requests = {job: one.request for job, one in checked.items() if one.request}
    candidates = [one.candidates for one in checked.values() if one.candidates]
    shapes = [of_job[0].shape for of_job in candidates]
    # A job without GPUs goes to further partitions only if the first refuses it.
    nodesets = (nodeset for of_job in candidates for nodeset, _ in (of_job if of_job[0].shape.gpus else of_job[:1]))
    refusals = [one.refusal for one in checked.values() if one.refusal]
    gpu_requests = {job: request for job, request in requests.items() if request.gpus}
    return {
        "rule": rule,
        "jobs": sum(len(internals.members(job)) for job in checked),
        "groups": sum(job.is_group() for job in checked),
        "is_local": False,
        "partitions": list(dict.fromkeys(name for nodeset in nodesets for name in nodeset.partitions)),
        "gpus": _extremes(shape.need[0] for shape in shapes),
        "cpus": _extremes(shape.need[1] for shape in shapes),
        "mem_mb": _extremes(_memory_of(session.site, request) for request in requests.values()),
        "seconds": _extremes(request.runtime for request in requests.values()),
        "refused": len(refusals),
        "is_refusal_sure": any(refusal.is_sure for refusal in refusals),
        "refusal": max(refusals, key=lambda refusal: refusal.is_sure).reason if refusals else None,
        "gpu_hours_declared": _gpu_hours(
            session.site, ((request, request.runtime) for request in gpu_requests.values())
        ),
        "gpu_hours_expected": _gpu_hours(
            session.site, ((request, _expected_seconds(session, job, request)) for job, request in gpu_requests.items())
        ),
    }


def _memory_of(site: Site, request: Request) -> float | None:
    """Return the megabytes that the job declares, over all its nodes."""
    if not request.names_memory:
        return None
    return site.fit(request, exact_memory=True)[0].shape.need[2]


def _expected_seconds(session: Session, job: Any, request: Request) -> float | None:
    """Return what the job took in an earlier run, or else the mean of its rule's jobs."""
    if job.is_group():
        return None
    with declarations.as_if_ready(job):
        job_class, fingerprint = session.dag.classify(job, request)
    if job_class.remembered:
        return job_class.remembered
    earlier = session.history.of_rule(fingerprint) if fingerprint else []
    return statistics.fmean(seconds for seconds, _ in earlier) if earlier else None


def _gpu_hours(site: Site, times: Iterable[tuple[Request, float | None]]) -> float | None:
    return _sum_if_known(
        site.fit(request)[0].shape.need[0] * seconds / 3600 if seconds else None for request, seconds in times
    )


def _sum_if_known(amounts: Iterable[float | None]) -> float | None:
    total = 0.0
    for amount in amounts:
        if amount is None:
            return None
        total += amount
    return total


def _extremes(amounts: Iterable[float | None]) -> list[float] | None:
    known = [amount for amount in amounts if amount]
    return [min(known), max(known)] if known else None


# The first allocations


def _first_requests(session: Session, workflow: Any) -> dict[str, Any]:
    """Give a new pool the DAG and the jobs that Snakemake would hand over first, and return what it requests."""
    events: list[Event] = [session.dag.snapshot()]
    ready = [job for job in workflow.dag.ready_jobs if not job.is_local]
    ready.sort(key=lambda job: -job.priority)
    # `workflow.nodes` is the value of --jobs.
    for job in ready[: workflow.nodes]:
        try:
            # Snakemake's scheduler does this too, once a job's inputs are there.
            job.reset_params_and_resources()
            events.append(JobArrivedEvent(session.describe(job)))
        except Unreadable:
            raise
        except GpuError:
            continue  # The rule's row has the reason.

    pool = Pool(session.site.config, session.known)
    actions = list(pool.handle(0.0, events))
    actions += pool.handle(1.0)
    return {
        "ready": len(ready),
        "allocations": _describe_allocations(pool, session.site),
        "notes": [action.text for action in actions if isinstance(action, NoticeAction)],
    }


def _describe_allocations(pool: Pool, site: Site) -> list[dict[str, Any]]:
    run = new_run_folder()
    allocations = []
    for allocation in pool.allocations:
        rules = [job_class.rule for job_class in allocation.sized_for]
        submission = describe(allocation.number, allocation.spec, rules, run, site, {})
        allocations.append(
            {
                "allocation": allocation.number,
                "request": site.scheduler.in_words(allocation.spec),
                "gpus": allocation.spec.gpus,
                "jobs": Counter(rules),
                "why": allocation.why,
                "command": site.scheduler.command(submission),
                "script": script(submission, site),
            }
        )
    return allocations
