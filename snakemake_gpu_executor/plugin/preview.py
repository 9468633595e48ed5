"""`snakemake-gpu plan`: lets Snakemake build its DAG, asks a pool what it would request, and leaves."""

import sys
from collections import Counter
from typing import Any

from snakemake_gpu_executor.compat import internals
from snakemake_gpu_executor.controller.run import new_run_folder
from snakemake_gpu_executor.controller.site import Site
from snakemake_gpu_executor.controller.submission import describe, script
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.plugin.executor import PREVIEW
from snakemake_gpu_executor.plugin.session import Session
from snakemake_gpu_executor.pool.actions import NoticeAction
from snakemake_gpu_executor.pool.events import Event, JobArrivedEvent
from snakemake_gpu_executor.pool.pool import Pool

# With these flags Snakemake would act on files without ever creating the executor.
_REFUSED_FLAGS = ("touch", "delete_all_output", "delete_temp_output", "cleanup_metadata", "cleanup_shadow", "unlock")


class _PlanReady(BaseException):
    """Carries the plan out of Snakemake. An `Exception` would be caught by Snakemake's own error handling."""

    def __init__(self, plan: dict[str, Any]) -> None:
        self.plan = plan


def preview(words: list[str]) -> dict[str, Any]:
    """Return what a run with these Snakemake arguments would submit first, in the form that `plan --json` prints."""
    parser, arguments = internals.parse_arguments(words)
    for name in _REFUSED_FLAGS:
        if getattr(arguments, name, None):
            raise GpuError(f"plan changes nothing, so it does not take --{name.replace('_', '-')}. Leave that out.")

    arguments.executor = "gpu"
    arguments.dryrun = False
    arguments.jobs = arguments.jobs or sys.maxsize
    # A live run's lock and incomplete files must not be in the way.
    arguments.nolock = True
    arguments.rerun_incomplete = True
    # Snakemake would deploy software before it creates the executor.
    arguments.software_deployment_method = set()
    arguments.use_conda = False
    arguments.use_apptainer = False

    token = PREVIEW.set(_raise_plan)
    try:
        internals.run_command_line(parser, arguments)
    except _PlanReady as ready:
        return ready.plan
    finally:
        PREVIEW.reset(token)
    raise GpuError("Snakemake stopped before it had jobs to plan; its message is above.")


def _raise_plan(session: Session, workflow: Any) -> None:
    """Give a new pool the DAG and the jobs that Snakemake would hand over first, and raise what it requests."""
    events: list[Event] = [session.dag.snapshot()]
    errors = set()
    ready = [job for job in workflow.dag.ready_jobs if not job.is_local]
    ready.sort(key=lambda job: -job.priority)
    # `workflow.nodes` is the value of --jobs.
    for job in ready[: workflow.nodes]:
        try:
            # Snakemake's scheduler does this too, once a job's inputs are there.
            job.reset_params_and_resources()
            events.append(JobArrivedEvent(session.describe(job)))
        except GpuError as error:
            errors.add(f"Rule {job.name} cannot run. {error}")

    pool = Pool(session.site.config, session.known)
    actions = list(pool.handle(0.0, events))
    actions += pool.handle(1.0)
    plan = {
        "ready": len(ready),
        "allocations": _describe_allocations(pool, session.site),
        "notes": [action.text for action in actions if isinstance(action, NoticeAction)],
        "errors": sorted(errors),
    }
    raise _PlanReady(plan)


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
