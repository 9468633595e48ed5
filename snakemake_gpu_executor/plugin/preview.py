"""Lets Snakemake build its DAG, asks the pool what it would request, and leaves before anything runs."""

import sys
from collections import Counter
from typing import Any

from snakemake_gpu_executor.compat import internals
from snakemake_gpu_executor.controller import housekeeping, submissions
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.plugin.executor import PREVIEW
from snakemake_gpu_executor.plugin.session import Session
from snakemake_gpu_executor.pool.actions import NoticeAction
from snakemake_gpu_executor.pool.events import Event, JobArrivedEvent
from snakemake_gpu_executor.pool.pool import Pool

# With these Snakemake would act on files without ever making an executor.
_ACTIONS = ("touch", "delete_all_output", "delete_temp_output", "cleanup_metadata", "cleanup_shadow", "unlock")


class _Planned(BaseException):
    """Carries the plan out past Snakemake's own error handling."""


def preview(words: list[str]) -> dict[str, Any]:
    sys.argv = ["snakemake", *words]  # some releases read this instead of what they are given
    parser, arguments = internals.parse_arguments(words)
    if action := next((name for name in _ACTIONS if getattr(arguments, name, None)), None):
        raise GpuError(f"plan changes nothing, so it does not take --{action.replace('_', '-')}. Leave that out.")
    # No lock is taken, so this works beside a live run, and no software is deployed.
    vars(arguments).update(executor="gpu", dryrun=False, nolock=True, rerun_incomplete=True)
    vars(arguments).update(software_deployment_method=set(), use_conda=False, use_apptainer=False)
    arguments.jobs = arguments.jobs or sys.maxsize
    hooked = PREVIEW.set(_plan)
    try:
        internals.run_command_line(parser, arguments)
    except _Planned as planned:
        return dict(planned.args[0])
    finally:
        PREVIEW.reset(hooked)
    raise GpuError("Snakemake stopped before it had jobs to plan; its message is above.")


def _plan(session: Session, workflow: Any) -> None:
    site, errors = session.site, []
    news: list[Event] = [session.dag.snapshot()] if session.looks_ahead else []
    ready = sorted((job for job in workflow.dag.ready_jobs if not job.is_local), key=lambda job: -job.priority)
    for job in ready[: workflow.nodes]:
        try:
            job.reset_params_and_resources()  # as the scheduler would, now that the inputs are there
            news.append(JobArrivedEvent(session.describe(job)))
        except GpuError as error:
            errors.append(f"Rule {job.name} cannot run. {error}")
    pool, news = Pool(site.config, session.earlier.waits), session.sizer.adapt(news, {})
    notes = [action.text for action in [*pool.handle(0.0, news), *pool.handle(1.0)] if isinstance(action, NoticeAction)]
    run, allocations = housekeeping.new_folder(), []
    for allocation in pool.state.allocations.values():
        rules = [job_class.rule for job_class in allocation.sized_for]
        submission = submissions.describe(allocation.number, allocation.spec, rules, run, site, {})
        allocations.append(
            {
                "allocation": allocation.number,
                "request": site.scheduler.in_words(allocation.spec),
                "gpus": allocation.spec.gpus,
                "jobs": Counter(rules),
                "why": allocation.why,
                "command": site.scheduler.command(submission),
                "script": submissions.script(submission, site),
            }
        )
    raise _Planned({"ready": len(ready), "allocations": allocations, "notes": notes, "errors": sorted(set(errors))})
